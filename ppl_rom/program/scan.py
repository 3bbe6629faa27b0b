"""Running a program up to its scan, running one step of that scan, and ending a scan early."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
from numpyro import handlers

from ppl_rom.internals import of_numpyro
from ppl_rom.internals.of_numpyro import Message, Messenger, ScanCall, Substitution, Trace, value_shape
from ppl_rom.program.centres import centre
from ppl_rom.program.running import intercept, run_model
from ppl_rom.types import Array, Model, PyTree, Scalar


class _Stop(Exception):
    """Unwinds a program that has reached its scan."""


def reach_scan(run: Callable[[], object]) -> tuple[ScanCall, list[Substitution], list[Messenger]] | None:
    """Call `run` and stop it at its first scan. Returns None if it has none outside other control flow.

    Otherwise returns the scan's call, the `condition`, `substitute` and `replay` handlers that `run` put
    around it (innermost first), and all the handlers that it did (outermost first).
    """

    def stop(msg: Message) -> None:
        if call := of_numpyro.scan_call(msg):
            raise _Stop(call, of_numpyro.substitutions(msg), of_numpyro.handlers_inside(handler))

    try:
        with (handler := intercept(stop)):
            run()
    except _Stop as stopped:
        return stopped.args
    return None


def substituted(step: Callable, stack: list[Substitution], on_series: Callable) -> Callable:
    """Return `step` under the `condition` and `substitute` handlers that were around its scan.

    A single step can't use a series with a value for each step. A site that is given one gets
    ``on_series(name)`` instead.
    """

    def value_for(source: PyTree, site: Message) -> Array | None:
        if site["type"] != "sample":
            return None
        value = source(site) if callable(source) else source.get(site["name"])
        if value is None or jnp.ndim(value) == len(value_shape(site)):
            return value
        return on_series(site["name"])

    for kind, source in stack:
        if kind != "replay":
            handler = handlers.condition if kind == "condition" else handlers.substitute
            step = handler(step, None, partial(value_for, source))
    return step


def run_to_scan(
    model: Model, arguments: Mapping[str, object], values: Mapping[str, Array]
) -> tuple[ScanCall | None, Trace]:
    """Run the code before the first scan, with latents at `values` or else at their centre. Traceable.

    A latent's centre is its mean, or if it has none, its location or median. Returns the scan's call (None if
    the program has none) and the sites passed on the way.
    """
    reached, trace = run_model(lambda: reach_scan(partial(model, **arguments)), _given_or_centre(values))
    if reached is None:
        return None, trace
    call, stack, _ = reached
    return call._replace(step=substituted(call.step, stack, lambda _: None)), trace


def run_step(call: ScanCall, carry: PyTree, x: PyTree, values: PyTree) -> tuple[PyTree, PyTree, Trace]:
    """Run one scan step on the input `x`, with latents at `values` or else at their mean or median.

    `values` is by site name. This function is traceable.

    Returns the next carry, the output that the scan would stack, and the step's sites.
    """
    (carry, output), trace = run_model(partial(call.step, carry, x), _given_or_centre(values))
    return carry, output, trace


def _given_or_centre(values: Mapping[str, Array]) -> Messenger:
    """Return a handler that sets each latent to its entry in `values`, or else to its mean or median."""

    def choose(site: Message) -> Array | None:
        if not of_numpyro.is_latent(site) or site["value"] is not None:
            return None
        if site["name"] in values:
            return values[site["name"]]
        with suppress(NotImplementedError):
            return jnp.broadcast_to(centre(site["fn"]), value_shape(site))
        raise ValueError(f"Site {site['name']!r} needs a value: its distribution has no centre.")

    return handlers.substitute(substitute_fn=choose)


def limit_steps(length: int, n_steps: Scalar) -> Messenger:
    """Return a handler that lets scans of `length` steps run for `n_steps` only.

    Later steps keep the carry and observe nothing. Their latents still follow the prior, so they leave the
    posterior and the evidence as they were.
    """

    def limit(msg: Message) -> None:
        call = of_numpyro.scan_call(msg)
        if call and call.length == length:
            of_numpyro.replace_step(msg, partial(_step_if, call), jnp.arange(length) < n_steps)

    return intercept(limit)


def _step_if(call: ScanCall, carry: PyTree, inputs: PyTree) -> PyTree:
    """Run a scan step on ``inputs = (active, x)``. If inactive, it keeps the carry and observes nothing."""
    active, x = inputs

    def mask(msg: Message) -> None:
        if msg["type"] == "sample" and msg["is_observed"]:
            msg["fn"] = msg["fn"].mask(active)

    with intercept(mask):
        advanced, output = call.step(carry, x)
    return jax.tree.map(partial(jnp.where, active), advanced, carry), output
