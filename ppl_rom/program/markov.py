"""The Markov form of a program: p(θ) Π p(step t | carry, θ), and the check that a program has it."""

from collections.abc import Callable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.util import compute_log_probs

from ppl_rom.device import jit
from ppl_rom.program.coordinates import IMPUTED, KEY
from ppl_rom.program.distributions import Gappy, log_prob
from ppl_rom.program.graph import Graph
from ppl_rom.program.missing import is_observation, mask_missing
from ppl_rom.program.scan import HANDLER_LOCK, Trace, run_step, run_to_scan


class NotMarkovError(ValueError):
    """The program's density is not the code before one scan times that scan's steps."""


def site_log_prob(site: dict[str, Any]) -> jax.Array:
    """The pointwise log density of a sample site, as NumPyro masks and scales it.

    The unused entries of an imputed site keep their density, so that they integrate to one.
    """
    infer, scale = site.get("infer", {}), site["scale"]
    score = partial(log_prob, site["fn"], site["value"], inside=KEY in infer)
    if infer.get(IMPUTED):
        return score(masks=False) if scale is None else score(masks=False) + (scale - 1) * score()
    return score() if scale is None else scale * score()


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


def observes_after_advancing(model: Callable[..., Any], arguments: Mapping[str, Any]) -> bool | None:
    """Whether a step observes the carry that it passes on, or the one that it was given. None if unclear."""
    answer: list[bool | None] = [None]

    def one_step() -> None:
        call, _ = run_to_scan(model, arguments, {})
        if call is None:
            return

        def step(carry: Any) -> Any:
            advanced, _, trace = run_step(call, carry, jax.tree.map(lambda xs: xs[0], call.xs), {})
            return advanced, [site["fn"] for site in trace.values() if is_observation(site)]

        graph = Graph.trace(step, call.init)
        advancing, observing = (graph.computed_for(itemgetter(part)) for part in (0, 1))
        carries = graph.jaxpr.outvars[: len(jax.tree.leaves(call.init))]
        if observing & set(map(id, carries)):
            answer[0] = True
        elif any(jax.tree.leaves(graph.needs(itemgetter(1)))) and not advancing & observing:
            answer[0] = False

    jax.eval_shape(one_step)
    return answer[0]


def check_markov(model: Callable[..., Any], arguments: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    """Raise `NotMarkovError` unless the pieces add up to NumPyro's own log density at the draw `values`.

    This catches what reading the scan alone misses: handlers around it, sites after it, and a second scan.
    """

    @jit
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
