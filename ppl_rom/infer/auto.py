"""Which samplers to run: the one that was named, or a ladder from the cheapest that fits to the strongest."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from ppl_rom.infer.experiments import Experiment
from ppl_rom.infer.job import Draws, Job
from ppl_rom.infer.nuts import sample_nuts
from ppl_rom.infer.particles import prepare_particles
from ppl_rom.infer.path import prepare_paths
from ppl_rom.infer.second_opinion import MAX_NOISE, finds_other_modes
from ppl_rom.infer.sis import first_data_targets, sample_sis
from ppl_rom.infer.smc import sample_smc
from ppl_rom.infer.transport import sample_transport
from ppl_rom.program.markov import NotMarkovError
from ppl_rom.program.scan import HANDLER_LOCK
from ppl_rom.program.statespace import StateSpace
from ppl_rom.results import layout
from ppl_rom.transport.laplace import DENSE_LIMIT
from ppl_rom.transport.target import NO_DERIVATIVE

logger = logging.getLogger("ppl_rom")

Sampler = Callable[[Job], Draws]

METHODS = ("auto", "nuts", "sis", "smc", "transport")
_LEAST_ESS, _LEAST_ESS_SHARE = 100, 0.05  # either is enough


class SamplingError(RuntimeError):
    """No method that "auto" tried passed its checks.

    `idata` has the best draws so far of every experiment, and `failed` the positions of the unreliable ones.
    """

    def __init__(self, message: str, idata: Any = None, failed: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.idata, self.failed = idata, list(failed)


def named_samplers(method: str, experiments: list[Experiment]) -> list[Sampler]:
    """A sampler for each experiment."""
    if method == "sis":
        return [partial(sample_sis, first_data=target) for target in first_data_targets(experiments)]
    if method == "transport" and (fits := prepare_paths(experiments)):
        return [partial(sample_transport, fit=fit) for fit in fits]
    if method == "smc" and (sampler := prepare_particles(experiments)):
        return [sampler] * len(experiments)
    return [{"nuts": sample_nuts, "smc": sample_smc, "transport": sample_transport}[method]] * len(
        experiments
    )


def auto_samplers(experiments: list[Experiment]) -> tuple[str, list[Sampler]]:
    """The ladder's first method, and for each experiment a sampler that climbs until a rung passes."""
    ladder, reason = _ladder(experiments[0], _noisy_space(experiments[0]))
    logger.info("Sampling with %r, since %s.", ladder[0][0], reason)
    prepared = cache(lambda method: named_samplers(method, experiments))

    def climb(index: int, job: Job) -> Draws:
        failures: list[Draws] = []
        for method, effort in ladder:
            if method != "smc" and any(draws.multimodal for draws in failures):
                break
            with HANDLER_LOCK:
                sampler = prepared(method)[index]
            draws = _run(sampler, job, effort)
            draws.stats[layout.METHOD] = method
            space = _noisy_space(job.experiment) if method == "transport" else None
            if space and _may_have_modes(space, job) and not draws.doubts:
                draws.multimodal = finds_other_modes(space, job, draws)
                draws.doubts += ["particle filters found a mode that the map misses"] * draws.multimodal
            if not draws.doubts:
                return draws
            logger.info("%r failed its checks%s: %s.", method, job.experiment.where, "; ".join(draws.doubts))
            failures.append(draws)
            job = replace(job, advance=lambda _, advance=job.advance: advance(0))  # type: ignore[misc]
        return max(failures, key=lambda draws: np.nan_to_num(draws.stats[layout.ESS]))

    return ladder[0][0], [partial(climb, index) for index in range(len(experiments))]


def _noisy_space(experiment: Experiment) -> StateSpace | None:
    try:
        return experiment.noisy_space()
    except NotMarkovError:
        return None


def _may_have_modes(space: StateSpace, job: Job) -> bool:
    """Whether filters can, and need to, look for more: a linear-Gaussian chain with no parameters has one."""
    return space.noise_dim <= MAX_NOISE and bool(space.parameter_dim or not _is_linear(space, job.experiment))


def _is_linear(space: StateSpace, experiment: Experiment) -> bool:
    with suppress(*NO_DERIVATIVE):
        return space.is_linear_gaussian(space.args(experiment.data))
    return False


def _ladder(experiment: Experiment, space: StateSpace | None) -> tuple[list[tuple[str, int]], str]:
    """Methods, each with the multiple of the requested effort that it gets, and why the first is first."""
    program = experiment.program
    if any(site.discrete for site in program.latents):
        return [("smc", 1), ("smc", 4)], "only particle filters can draw its discrete latents"
    if space and space.noise_dim <= 2 and not space.parameter_dim and not _is_linear(space, experiment):
        return [("smc", 1), ("smc", 4), ("transport", 1)], "particle filters keep every mode of its state"
    if space:
        return [("transport", 1), ("smc", 1), ("nuts", 4)], "its noisy steps suit a map of the whole path"
    if program.dim <= DENSE_LIMIT:
        reason = f"a Gaussian fit to its {program.dim} latent values is cheap, and tempering corrects it"
        return [("smc", 1), ("smc", 4), ("nuts", 4)], reason
    reason = f"its {program.dim} latent values call for a map on the directions that the data informs"
    return [("transport", 1), ("nuts", 4)], reason


def _run(sampler: Sampler, job: Job, effort: int) -> Draws:
    """`effort` times the work, thinned back to the draws that were asked for, and checked for its ESS."""
    asked = job.settings
    more = replace(
        asked, draws=asked.draws * effort, warmup=asked.warmup * effort, particles=asked.particles * effort
    )
    draws, total = sampler(replace(job, settings=more)), asked.chains * asked.draws
    draws.z = draws.z[::effort]
    draws.draw_stats = {name: values[::effort] for name, values in draws.draw_stats.items()}
    ess = draws.stats[layout.ESS] = np.minimum(draws.stats[layout.ESS], total)
    if ess < min(_LEAST_ESS, _LEAST_ESS_SHARE * total):
        draws.doubts.append(f"the worst ESS is {ess:.0f} of {total} draws")
    return draws
