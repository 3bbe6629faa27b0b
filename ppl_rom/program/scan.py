"""Handlers that reach into NumPyro's `scan`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro import handlers
from numpyro.contrib.control_flow.cond import cond_wrapper
from numpyro.contrib.control_flow.scan import scan_wrapper
from numpyro.primitives import Messenger

from ppl_rom.device import current_traces
from ppl_rom.program import running
from ppl_rom.program.centres import centre

Trace = dict[str, dict[str, Any]]

HANDLER_LOCK = running._LOCK


@contextmanager
def isolated() -> Iterator[None]:
    """Around a run of a model: apart from other threads, outer handlers and JAX's outdated traces."""
    with HANDLER_LOCK, handlers.block(), current_traces():
        yield


class ScanCall(NamedTuple):
    """The arguments of one ``scan(step, init, xs, length, reverse)``. `step` closes over the parameters."""

    step: Callable[[Any, Any], tuple[Any, Any]]
    init: Any
    xs: Any
    length: int
    reverse: bool


def scan_call(msg: dict[str, Any]) -> ScanCall | None:
    """The call that a message announces, if it is a scan (`cond` sends the same type)."""
    if msg["type"] != "control_flow" or msg["fn"] is not scan_wrapper:
        return None
    step, init, xs, length, reverse = msg["args"]
    return ScanCall(step, init, xs, len(jax.tree.leaves(xs)[0]) if length is None else length, reverse)


def wrap_bodies(msg: dict[str, Any], run: Callable[[Callable[[], Any], Any], Any], rows: Any = None) -> None:
    """If `msg` announces a scan or a cond, let its bodies run as ``run(body, row)``.

    NumPyro hides a body's sites from the handlers outside until it has ended; `run` can put one inside.
    `row` is a step's slice of the pytree `rows`, or all of it in a cond.
    """
    if call := scan_call(msg):

        def step(carry: Any, inputs: Any) -> Any:
            row, x = (None, inputs) if rows is None else inputs
            return run(partial(call.step, carry, x), row)

        msg["args"] = call._replace(step=step, xs=call.xs if rows is None else (rows, call.xs))
    elif msg["type"] == "control_flow" and msg["fn"] is cond_wrapper:
        predicate, *branches, operand = msg["args"]
        wrapped = [lambda x, branch=branch: run(partial(branch, x), rows) for branch in branches]
        msg["args"] = predicate, *wrapped, operand


def substituted(
    step: Callable[..., Any], stack: Sequence[tuple[str, Any]], on_series: Callable[[str], Any]
) -> Any:
    """`step` under the `condition` and `substitute` handlers that were around its scan.

    `stack` has each one's kind, and its data or function. Where it gives a site a value for each step, the
    site gets ``on_series(name)`` instead.
    """

    def value_for(source: Any, site: dict[str, Any]) -> Any:
        if site["type"] != "sample":
            return None
        value = source(site) if callable(source) else source.get(site["name"])
        single = value is None or jnp.ndim(value) == len(site["fn"].shape(site["kwargs"]["sample_shape"]))
        return value if single else on_series(site["name"])

    for kind, source in stack:
        if kind != "replay":
            handler = handlers.condition if kind == "condition" else handlers.substitute
            step = handler(step, None, partial(value_for, source))
    return step


def is_latent(site: dict[str, Any]) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def _given_or_centre(values: Mapping[str, Any]) -> Messenger:
    def choose(site: dict[str, Any]) -> Any:
        if not is_latent(site) or site["value"] is not None:
            return None
        if site["name"] in values:
            return values[site["name"]]
        shape = site["fn"].shape(site["kwargs"]["sample_shape"])
        try:
            return jnp.broadcast_to(centre(site["fn"]), shape)
        except NotImplementedError:
            raise ValueError(
                f"Site {site['name']!r} needs a value: its distribution has no centre."
            ) from None

    return handlers.substitute(substitute_fn=choose)


class _ReachedScan(Exception):
    pass


class _stop_at_scan(Messenger):
    def process_message(self, msg: dict[str, Any]) -> None:
        if call := scan_call(msg):
            *users, _ = msg["kwargs"]["substitute_stack"]  # the last is that of `run_to_scan`
            raise _ReachedScan(call._replace(step=substituted(call.step, users, lambda _: None)))


def run_to_scan(
    model: Callable[..., Any], arguments: Mapping[str, Any], values: Mapping[str, Any]
) -> tuple[ScanCall | None, Trace]:
    """Run the code before the first scan, with latents at `values` or else at their centre. Traceable.

    Returns the scan's call (None if the program has none) and the sites passed on the way.
    """
    tracer = handlers.trace()
    try:
        with isolated(), _stop_at_scan(), tracer, _given_or_centre(values):
            model(**arguments)
    except _ReachedScan as reached:
        return reached.args[0], tracer.trace
    return None, tracer.trace


def run_step(call: ScanCall, carry: Any, x: Any, values: Mapping[str, Any]) -> tuple[Any, Any, Trace]:
    """One step with input `x`, with latents at `values` or else at their centre. Traceable.

    Returns the next carry, the step's stacked output, and its sites.
    """
    with isolated(), handlers.trace() as trace, _given_or_centre(values):
        carry, output = call.step(carry, x)
    return carry, output, trace


class limit_steps(Messenger):
    """Let scans of length `length` run for `n_steps` only: later steps keep the carry and observe nothing.

    Their latents still follow the prior, so they leave the posterior and the evidence as they were.
    """

    def __init__(self, length: int, n_steps: Any) -> None:
        self.length, self.n_steps = length, n_steps
        super().__init__()

    def process_message(self, msg: dict[str, Any]) -> None:
        call = scan_call(msg)
        if call is None or call.length != self.length:
            return

        def step(carry: Any, inputs: tuple[Any, Any]) -> tuple[Any, Any]:
            active, x = inputs
            with _observe_if(active):
                advanced, output = call.step(carry, x)
            return jax.tree.map(lambda new, old: jnp.where(active, new, old), advanced, carry), output

        active = jnp.arange(call.length) < self.n_steps
        msg["args"] = call._replace(step=step, xs=(active, call.xs))


class _observe_if(Messenger):
    def __init__(self, active: Any) -> None:
        self.active = active
        super().__init__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["is_observed"]:
            msg["fn"] = msg["fn"].mask(self.active)
