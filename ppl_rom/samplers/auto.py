"""Which samplers to run: the one that was named, or a ladder from the cheapest that fits to the strongest."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from ppl_rom.program.markov import NotMarkovError
from ppl_rom.program.scan import HANDLER_LOCK
from ppl_rom.program.statespace import StateSpace
from ppl_rom.results import layout
from ppl_rom.samplers.checks.cross_check import (
    CHANCE_SURPLUS,
    filters_find_more,
    is_linear,
    search_finds_more,
)
from ppl_rom.samplers.checks.failed_solves import check_failures, only_cut_off
from ppl_rom.samplers.checks.precision import check_factorisations
from ppl_rom.samplers.experiment import Experiment
from ppl_rom.samplers.job import Draws, Job
from ppl_rom.samplers.nuts import sample_nuts
from ppl_rom.samplers.particles import prepare_particles
from ppl_rom.samplers.path import prepare_paths
from ppl_rom.samplers.sis import first_data_targets, sample_sis
from ppl_rom.samplers.smc import sample_smc
from ppl_rom.samplers.transport import sample_transport
from ppl_rom.transport.modes.laplace import DENSE_LIMIT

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
    """A sampler for each experiment, which adds to its draws' `failed_checks` whatever check they fail."""
    samplers: list[Sampler]
    opinion = filters_find_more if method == "transport" else None
    if method == "sis":
        samplers = [partial(sample_sis, first_data=target) for target in first_data_targets(experiments)]
    elif method == "transport" and (fits := prepare_paths(experiments)):
        samplers = [partial(sample_transport, fit=fit) for fit in fits]
    elif method == "smc" and (sampler := prepare_particles(experiments)):
        samplers, opinion = [sampler] * len(experiments), search_finds_more
    else:
        flat: dict[str, Sampler] = {"nuts": sample_nuts, "smc": sample_smc, "transport": sample_transport}
        samplers = [flat[method]] * len(experiments)
    return [partial(_checked, sampler, opinion) for sampler in samplers]


def _checked(sampler: Sampler, opinion: Callable[[StateSpace, Job, Draws], bool] | None, job: Job) -> Draws:
    """The sampler's draws, after the checks that all methods share."""
    check_factorisations(job.experiment)
    draws, total = sampler(job), job.settings.chains * job.settings.draws
    if not draws.failed_checks and (ess := draws.stats[layout.ESS]) < min(
        _LEAST_ESS, _LEAST_ESS_SHARE * total
    ):
        draws.failed_checks.append(f"the worst ESS is {ess:.0f} of {total} draws")
    check_failures(job.experiment, draws)
    space = _noisy_space(job.experiment) if opinion and not draws.failed_checks else None
    if opinion and space and opinion(space, job, draws):
        draws.multimodal = True
        draws.failed_checks.append("a second method found a mode that the draws miss")
    return draws


def auto_samplers(experiments: list[Experiment]) -> tuple[str, list[Sampler]]:
    """The ladder's first method, and for each experiment a sampler that climbs until a rung passes."""
    ladder, reason = _ladder(experiments[0], _noisy_space(experiments[0]))
    logger.info("Sampling with %r, since %s.", ladder[0][0], reason)
    prepared = cache(lambda method: named_samplers(method, experiments))

    def climb(index: int, job: Job) -> Draws:
        failures: list[Draws] = []
        for rung, (method, effort) in enumerate(ladder):
            if method == "nuts" and not _nuts_may_help(job.experiment, failures):
                continue
            own = _starting_at(job, failures) if method == "nuts" else job
            with HANDLER_LOCK:
                sampler = prepared(method)[index]
            thorough = all(method != later for later, _ in ladder[rung + 1 :])
            draws = _run(sampler, replace(own, thorough=thorough), effort)
            draws.stats[layout.METHOD] = method
            if _misses_known_mass(draws, failures):
                draws.failed_checks.append(
                    "its evidence is below what an earlier method found, so it missed a mode"
                )
            if not draws.failed_checks or only_cut_off(draws):
                return draws
            logger.info(
                "%r failed its checks%s: %s.", method, job.experiment.where, "; ".join(draws.failed_checks)
            )
            failures.append(draws)
            job = replace(job, advance=lambda _, advance=job.advance: advance(0))  # type: ignore[misc]
        return max(failures, key=lambda draws: np.nan_to_num(draws.stats[layout.ESS]))

    return ladder[0][0], [partial(climb, index) for index in range(len(experiments))]


def _nuts_may_help(experiment: Experiment, failures: list[Draws]) -> bool:
    """It needs gradients; and among several modes, a chain that stays in one would pass every check."""
    return not any(draws.multimodal for draws in failures) and experiment.target.differentiable


def _starting_at(job: Job, failures: list[Draws]) -> Job:
    """NUTS has no search of its own, so it starts at a draw of the method that found the most evidence."""
    best = max(failures, key=lambda draws: draws.least_log_evidence)
    values = best.evaluate(job.experiment, best.z[-1:])["values"]
    init = {site.name: values[site.name][0] for site in job.experiment.program.latents}
    return replace(job, settings=replace(job.settings, init=init))


def _misses_known_mass(draws: Draws, earlier: list[Draws]) -> bool:
    least = max((each.least_log_evidence for each in earlier), default=-np.inf) - CHANCE_SURPLUS
    return bool(draws.stats[layout.LOG_EVIDENCE] + 3 * draws.stats[layout.LOG_EVIDENCE_ERROR] < least)


def _noisy_space(experiment: Experiment) -> StateSpace | None:
    try:
        return experiment.noisy_space()
    except NotMarkovError:
        return None


def _ladder(experiment: Experiment, space: StateSpace | None) -> tuple[list[tuple[str, int]], str]:
    """Methods, each with the multiple of the requested effort that it gets, and why the first is first."""
    program = experiment.program
    if any(site.discrete for site in program.latents):
        return [("smc", 1), ("smc", 4)], "only particle filters can draw its discrete latents"
    if space and space.uniform_readings:
        return [("smc", 1), ("smc", 4), ("transport", 1)], "derivatives don't see the edges of its readings"
    small = space and space.noise_dim <= 2 and not space.parameter_dim
    if space and small and not is_linear(space, space.args(experiment.data)):
        return [("smc", 1), ("transport", 1), ("smc", 4)], "particle filters keep every mode of its state"
    if space:
        return [("transport", 1), ("smc", 1), ("nuts", 4)], "its noisy steps suit a map of the whole path"
    if program.dim <= DENSE_LIMIT:
        reason = f"a Gaussian fit to its {program.dim} latent values is cheap, and tempering corrects it"
        return [("smc", 1), ("nuts", 4), ("smc", 4)], reason
    reason = f"its {program.dim} latent values call for a map on the directions that the data informs"
    return [("transport", 1), ("nuts", 4), ("smc", 1)], reason


def _run(sampler: Sampler, job: Job, effort: int) -> Draws:
    """`effort` times the work, thinned back to the draws that were asked for."""
    asked = job.settings
    more = replace(
        asked, draws=asked.draws * effort, warmup=asked.warmup * effort, particles=asked.particles * effort
    )
    draws = sampler(replace(job, settings=more))
    draws.z = draws.z[::effort]
    draws.draw_stats = {name: values[::effort] for name, values in draws.draw_stats.items()}
    draws.stats[layout.ESS] = np.minimum(draws.stats[layout.ESS], asked.chains * asked.draws)
    return draws
