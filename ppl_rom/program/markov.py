"""The Markov form of a program: p(θ) Π p(step t | carry, θ), and the check that a program has it."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.util import compute_log_probs

from ppl_rom.program.missing import Gappy, is_observation, mask_missing
from ppl_rom.program.scan import HANDLER_LOCK, Trace, run_step, run_to_scan


class NotMarkovError(ValueError):
    """The program's density is not the code before one scan times that scan's steps."""


def site_log_prob(site: dict[str, Any]) -> jax.Array:
    """The pointwise log density of a sample site, as NumPyro scales it."""
    log_prob = site["fn"].log_prob(site["value"])
    return log_prob if site["scale"] is None else site["scale"] * log_prob


def _log_density(trace: Trace) -> Any:
    sites = [site for site in trace.values() if site["type"] == "sample"]
    sites = [{**site, "fn": Gappy(site["fn"])} if is_observation(site) else site for site in sites]
    return sum((site_log_prob(site).sum() for site in sites), jnp.zeros(()))


def markov_log_terms(
    model: Callable[..., Any], arguments: Mapping[str, Any], values: Mapping[str, Any]
) -> tuple[jax.Array, jax.Array]:
    """The log density of the sites before the scan, and ``(time,)`` that of each step. Traceable.

    `values` has every latent by site name, with a leading time axis for those inside the scan.
    """
    call, before = run_to_scan(model, arguments, values)
    if call is None:
        raise NotMarkovError("it has no numpyro.contrib.control_flow.scan")
    series = {
        name: value
        for name, value in values.items()
        if name not in before and jnp.shape(value)[:1] == (call.length,)
    }

    def step(carry: Any, inputs: tuple[Any, Any]) -> tuple[Any, jax.Array]:
        carry, _, trace = run_step(call, carry, *inputs)
        return carry, _log_density(trace)

    _, steps = jax.lax.scan(step, call.init, (call.xs, series), call.length, call.reverse)
    return _log_density(before), steps


def check_markov(model: Callable[..., Any], arguments: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    """Raise `NotMarkovError` unless the pieces add up to NumPyro's own log density at the draw `values`.

    This catches what reading the scan alone misses: handlers around it, sites after it, and a second scan.
    """

    @jax.jit
    def both(values: dict[str, Any]) -> Any:
        with HANDLER_LOCK:
            whole, _ = compute_log_probs(mask_missing(model), (), dict(arguments), values)
        return markov_log_terms(model, arguments, values), list(whole.values())

    (start, steps), sites = jax.device_get(both(dict(values)))
    pieces, whole = start + steps.sum(dtype=np.float64), np.sum(sites, dtype=np.float64)
    rounding = 100 * np.finfo(steps.dtype).eps * (1 + abs(start) + np.abs(steps).sum())
    if not abs(pieces - whole) <= rounding:
        raise NotMarkovError(
            f"its steps add up to a log density of {pieces:.6g} where NumPyro gives {whole:.6g}: there are "
            "sites after the scan, a second scan, or a handler around it"
        )
