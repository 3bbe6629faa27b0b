"""The table of samplers, and the order in which ``method="auto"`` tries them.

To add a sampler, write a function from a `Job` to `Draws` in a file of its own, and list it in `SAMPLERS`.
It then gets the checks that all methods share. To have "auto" use it, add it to a list in `_choose_order`.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ppl_rom.results import layout
from ppl_rom.samplers.checks.cross_check import CHANCE_SURPLUS, is_linear, noisy_space
from ppl_rom.samplers.checks.failed_solves import check_failures, only_cut_off
from ppl_rom.samplers.checks.precision import check_factorisations
from ppl_rom.samplers.experiment import Experiment
from ppl_rom.samplers.job import Draws, Job, Sampler
from ppl_rom.samplers.nuts import sample_nuts
from ppl_rom.samplers.sis import sample_sis
from ppl_rom.samplers.smc import sample_smc
from ppl_rom.samplers.transport import sample_transport
from ppl_rom.transport.modes.laplace import DENSE_LIMIT
from ppl_rom.types import InferenceData

logger = logging.getLogger("ppl_rom")

SAMPLERS: dict[str, Sampler] = {
    "nuts": sample_nuts,
    "sis": sample_sis,
    "smc": sample_smc,
    "transport": sample_transport,
}
METHODS = ("auto", *SAMPLERS)


class SamplingError(RuntimeError):
    """No method that "auto" tried passed its checks.

    `idata` has the best draws so far of every experiment, and `failed` the positions of the unreliable ones.
    """

    def __init__(self, message: str, idata: InferenceData | None = None, failed: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.idata, self.failed = idata, list(failed)


def choose_sampler(method: str, experiments: list[Experiment]) -> tuple[str, Sampler]:
    """Return the name of the first method that will run, and a sampler for any one of the experiments."""
    if method != "auto":
        return method, partial(_run_checked, method)
    order, reason = _choose_order(experiments[0])
    logger.info("Sampling with %r, since %s.", order[0][0], reason)
    return order[0][0], partial(_try_in_order, order)


def _choose_order(experiment: Experiment) -> tuple[list[tuple[str, int]], str]:
    """List the methods that "auto" tries in turn, and give the reason for the first.

    Each method is paired with its effort: ``("smc", 4)`` means SMC with four times the particles and draws.
    """
    program, space = experiment.program, noisy_space(experiment)
    if any(site.discrete for site in program.latents):
        return [("smc", 1), ("smc", 4)], "only particle filters can draw its discrete latents"
    if space is None and program.dim <= DENSE_LIMIT:
        reason = f"a Gaussian fit to its {program.dim} latent values is cheap, and tempering corrects it"
        return [("smc", 1), ("nuts", 4), ("smc", 4)], reason
    if space is None:
        reason = f"its {program.dim} latent values call for a map on the directions that the data informs"
        return [("transport", 1), ("nuts", 4), ("smc", 1)], reason
    if space.uniform_readings:
        return [("smc", 1), ("smc", 4), ("transport", 1)], "derivatives don't see the edges of its readings"
    if space.noise_dim <= 2 and not space.parameter_dim and not is_linear(space, space.args(experiment.data)):
        return [("smc", 1), ("transport", 1), ("smc", 4)], "particle filters keep every mode of its state"
    return [("transport", 1), ("smc", 1), ("nuts", 4)], "its noisy steps suit a map of the whole path"


def _try_in_order(order: list[tuple[str, int]], job: Job) -> Draws:
    """Try each (method, effort) in `order`, and return the first draws that pass their checks.

    If none do, return those with the largest effective sample size. Draws whose only fault is that the
    simulator fails near them are returned at once, since no other method would mend that.
    """
    failures: list[Draws] = []
    for position, (method, effort) in enumerate(order):
        attempt = replace(job, thorough=method not in dict(order[position + 1 :]))
        if method == "nuts":
            # Among several modes, a chain that stays in one would pass every check.
            if any(draws.multimodal for draws in failures) or not job.experiment.target.differentiable:
                continue
            attempt = _start_at_best(attempt, failures)
        draws = _run_with_effort(method, attempt, effort)
        known = max((earlier.least_log_evidence for earlier in failures), default=-np.inf)
        found = draws.stats[layout.LOG_EVIDENCE] + 3 * draws.stats[layout.LOG_EVIDENCE_ERROR]
        if found < known - CHANCE_SURPLUS:
            draws.fail("its evidence is below what an earlier method found, so it missed a mode")
        if not draws.failed_checks or only_cut_off(draws):
            return draws
        reasons = "; ".join(draws.failed_checks)
        logger.info("%r failed its checks%s: %s.", method, job.experiment.where, reasons)
        failures.append(draws)
        job = job.without_progress()
    return max(failures, key=lambda draws: np.nan_to_num(draws.stats[layout.ESS]))


def _start_at_best(job: Job, failures: list[Draws]) -> Job:
    """Return the job with its `init` set to a draw of the failed method that found the most evidence.

    NUTS needs such a start, since it doesn't search for modes.
    """
    best = max(failures, key=lambda draws: draws.least_log_evidence)
    values = best.evaluate(job.experiment, best.z[-1:])["values"]
    init = {site.name: values[site.name][0] for site in job.experiment.program.latents}
    return replace(job, settings=replace(job.settings, init=init))


def _run_with_effort(method: str, job: Job, effort: int) -> Draws:
    """Run a method with `effort` times the draws, warm-up and particles, and thin its draws back."""
    asked = job.settings
    more = {name: getattr(asked, name) * effort for name in ("draws", "warmup", "particles")}
    draws = _run_checked(method, replace(job, settings=replace(asked, **more)))
    draws.z = draws.z[::effort]
    draws.draw_stats = {name: values[::effort] for name, values in draws.draw_stats.items()}
    draws.stats |= {layout.METHOD: method, layout.ESS: np.minimum(draws.stats[layout.ESS], asked.total)}
    return draws


def _run_checked(method: str, job: Job) -> Draws:
    """Run one sampler, between the checks that all methods share."""
    check_factorisations(job.experiment)
    draws = SAMPLERS[method](job)
    if not draws.failed_checks and (ess := draws.stats[layout.ESS]) < job.settings.least_ess:
        draws.fail(f"the worst ESS is {ess:.0f} of {job.settings.total} draws")
    check_posterior(job, draws)
    return draws


def check_posterior(job: Job, draws: Draws) -> None:
    """Fail the draws if failed simulations cut the posterior off, or if a second method finds a new mode."""
    check_failures(job.experiment, draws)
    if not draws.failed_checks and draws.cross_check and draws.cross_check(job, draws):
        draws.multimodal = True
        draws.fail("a second method found a mode that the draws miss")
