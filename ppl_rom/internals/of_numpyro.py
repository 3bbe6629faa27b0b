"""All that the package uses of NumPyro beyond its documented interface.

NumPyro runs a program by sending a *message* for each site, scan and cond through a global stack of
*handlers*, innermost first. The handlers outside a scan or a cond see the sites in its body only when it has
ended, and it sends their messages again with the values of all steps stacked.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any, NamedTuple, TypedDict

import jax
from numpyro import handlers
from numpyro.contrib.control_flow.cond import cond_wrapper
from numpyro.contrib.control_flow.scan import scan_wrapper
from numpyro.distributions import Distribution, MaskedDistribution, constraints, transforms
from numpyro.distributions.batch_util import promote_batch_shape
from numpyro.infer.importance import _psis_khat
from numpyro.ops.pytree import PytreeTrace
from numpyro.primitives import _PYRO_STACK, Messenger
from numpyro.util import is_prng_key

from ppl_rom.types import Array, PyTree

pareto_shape = _psis_khat  # of log weights: the shape of a generalised Pareto fit to the weights' upper tail
is_single_key = is_prng_key  # false for a batch of JAX keys
after_stacking = promote_batch_shape.register  # registers how a distribution gains a scan's time axis

# An ordinary message lacks this key, so a rename would make every site pass for one outside all scans.
_REPLAYED = "_control_flow_done"
_EXAMPLE = PytreeTrace({"site": {"type": "deterministic"}})
if _REPLAYED not in jax.tree.map(id, _EXAMPLE).trace["site"]:
    raise ImportError(f"This NumPyro doesn't mark a scan's sites with {_REPLAYED!r}, as ppl_rom needs.")


class Message(TypedDict, total=False):
    """What NumPyro tells handlers about a site, a scan or a cond. A trace keeps one for each site."""

    type: str  # "sample", "deterministic", "param", "plate", "control_flow", ...
    name: str
    fn: Distribution  # at a sample site
    value: PyTree  # at a sample site an array, or None until something sets it
    is_observed: bool
    scale: Array | None  # the factor by which `scale` handlers and plates multiply the log density
    infer: dict[str, object]  # free-form notes, which scans pass on as they are
    intermediates: PyTree  # see `attach`
    args: tuple[PyTree, ...]
    kwargs: dict[str, Any]


Trace = dict[str, Message]
Substitution = tuple[str, Mapping[str, Array] | Callable[[Message], Array | None]]  # see `substitutions`


def is_latent(site: Message) -> bool:
    """Tell whether a message comes from a sample site without data."""
    return site["type"] == "sample" and not site["is_observed"]


def is_replayed(site: Message) -> bool:
    """Tell whether a message comes from the body of a scan or a cond that has just ended."""
    return _REPLAYED in site


def value_shape(site: Message) -> tuple[int, ...]:
    """Return the shape of a draw at a sample site."""
    return site["fn"].shape(site["kwargs"]["sample_shape"])


def replace_distribution(site: Message, fn: Distribution) -> None:
    """Give a sample site a distribution that has its value's whole shape, so no ``sample_shape=`` is left."""
    site["fn"], site["kwargs"] = fn, site["kwargs"] | {"sample_shape": ()}


def draw_value(site: Message, key: jax.Array) -> jax.Array:
    """Draw a value for a sample site from its distribution."""
    return site["fn"].sample(key, site["kwargs"]["sample_shape"])


def constraint_of(site: Message) -> constraints.Constraint:
    """Return the constraint that was given to `numpyro.param`, which by default is the real line."""
    return site["kwargs"].get("constraint", constraints.real)


def attach(site: Message, arrays: PyTree) -> None:
    """Let `arrays` travel with a sample site into the trace. Scans stack them, as they do its value."""
    site["intermediates"] = arrays


def attached(site: Message) -> PyTree:
    """Return the arrays that `attach` gave a site."""
    return site["intermediates"]


class ScanCall(NamedTuple):
    """The arguments of one ``scan(step, init, xs, length, reverse)``. `step` closes over the parameters."""

    step: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]
    init: PyTree
    xs: PyTree
    length: int
    reverse: bool


def scan_call(msg: Message) -> ScanCall | None:
    """Return the scan that a message announces, or None for any other message, a cond's included."""
    if msg["type"] != "control_flow" or msg["fn"] is not scan_wrapper:
        return None
    step, init, xs, length, reverse = msg["args"]
    if length is None:
        length = len(jax.tree.leaves(xs)[0])
    return ScanCall(step, init, xs, length, reverse)


def replace_step(msg: Message, step: Callable[[PyTree, PyTree], PyTree], rows: PyTree) -> None:
    """Let the scan that `msg` announces run ``step(carry, (row, x))``, where `row` is a slice of `rows`."""
    _, init, xs, length, reverse = msg["args"]
    msg["args"] = step, init, (rows, xs), length, reverse


def skip_scan(carry: PyTree, stacked: PyTree, msg: Message) -> None:
    """If `msg` announces a scan, let it return `carry` and `stacked` without running."""
    if call := scan_call(msg):
        msg["value"] = (call.length, None, carry), (PytreeTrace({}), stacked)


def wrap_bodies(msg: Message, run: Callable[..., PyTree], rows: PyTree = None) -> None:
    """If `msg` announces a scan or a cond, let each of its bodies run as ``run(body, row)``.

    This is how a handler gets inside a body. `row` is a step's slice of `rows`, or all of `rows` in a cond.
    """
    if call := scan_call(msg):

        def step(carry: PyTree, inputs: PyTree) -> PyTree:
            row, x = inputs
            return run(partial(call.step, carry, x), row)

        replace_step(msg, step, rows)
    elif msg["type"] == "control_flow" and msg["fn"] is cond_wrapper:
        predicate, *branches, operand = msg["args"]
        wrapped = [lambda x, branch=branch: run(partial(branch, x), rows) for branch in branches]
        msg["args"] = predicate, *wrapped, operand


def substitutions(msg: Message) -> list[Substitution]:
    """Return the list of handlers that a scan or a cond will apply in its body, innermost first.

    Each is its kind ("condition", "substitute" or "replay") with its data or function. Edits take effect.
    """
    return msg["kwargs"]["substitute_stack"]


def handlers_inside(handler: Messenger) -> list[Messenger]:
    """Return the active handlers that were entered after `handler`, outermost first."""
    return _PYRO_STACK[_PYRO_STACK.index(handler) + 1 :]


@contextmanager
def outside_of(handler: Messenger) -> Iterator[None]:
    """Suspend an active `handler` and those inside it, so that new sites reach only the outer ones."""
    suspended = [handler, *handlers_inside(handler)]
    del _PYRO_STACK[-len(suspended) :]
    try:
        yield
    finally:
        _PYRO_STACK.extend(suspended)


def weights_of(handler: Messenger) -> Array | None:
    """Return the array of a `mask` or `scale` handler, or None for any other handler."""
    if type(handler) is handlers.mask:
        return handler.mask
    return handler.scale if type(handler) is handlers.scale else None


def mask_of(fn: MaskedDistribution) -> Array | bool:
    """Return the mask of a masked distribution, over its batch axes."""
    return fn._mask


def with_batch_shape(fn: Distribution, shape: tuple[int, ...]) -> Distribution:
    """Return a copy of a distribution that reports another batch shape."""
    fn = copy(fn)
    fn._batch_shape = shape
    return fn


def refuses_validation(fn: Distribution) -> bool:
    """Tell whether a distribution was made with ``validate_args=False``."""
    return fn._validate_args is False and "_validate_args" in vars(fn)  # the class holds the global default


def set_validation(fn: Distribution, enabled: bool) -> None:
    """Set whether a distribution's `log_prob` is -inf outside its support."""
    fn._validate_args = enabled


def undeclared_attributes(fn: Distribution) -> dict[str, object]:
    """Return the attributes that a distribution loses when it passes through a JAX transformation."""
    declared = (*fn.gather_pytree_data_fields(), *fn.gather_pytree_aux_fields())
    return {name: value for name, value in vars(fn).items() if name not in declared}


class FunctionTransform(transforms.Transform):
    """A transform made of functions: y = forward(x), x = inverse(y), and log_jacobian(x, y) = log |dy/dx|.

    It acts on each number, or on each vector along the last axis if `domain` is ``real_vector``.
    """

    domain = codomain = constraints.real

    def __init__(
        self,
        forward: Callable[[jax.Array], jax.Array],
        inverse: Callable[[jax.Array], jax.Array],
        log_jacobian: Callable[[jax.Array, jax.Array], jax.Array],
        domain: constraints.Constraint = constraints.real,
    ) -> None:
        self._forward, self._inverse, self._log_jacobian = forward, inverse, log_jacobian
        self.domain = self.codomain = domain

    def __call__(self, x: jax.Array) -> jax.Array:
        return self._forward(x)

    def log_abs_det_jacobian(self, x: jax.Array, y: jax.Array, intermediates: None = None) -> jax.Array:
        return self._log_jacobian(x, y)
