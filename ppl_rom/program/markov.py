"""The Markov form of a program: p(θ) Π p(step t | carry, θ), and the terms that sites add to it."""

from collections.abc import Callable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import jax

from ppl_rom.program.coordinates import IMPUTED, KEY
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.likelihood.distributions import log_prob
from ppl_rom.program.likelihood.missing import is_observation
from ppl_rom.program.scan import run_step, run_to_scan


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
