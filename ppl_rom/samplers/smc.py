"""Adaptive tempering from the Gaussian fits q to the posterior π, along q^(1-β) π^β."""

from dataclasses import replace
from typing import Any

import numpy as np

from ppl_rom.diagnostics import weights
from ppl_rom.diagnostics.chains import worst_ess
from ppl_rom.results import layout
from ppl_rom.samplers.evidence import evidence_stats
from ppl_rom.samplers.experiment import zero_density_error
from ppl_rom.samplers.job import Draws, Job
from ppl_rom.samplers.mcmc.mixing import Mixer
from ppl_rom.samplers.mcmc.moves import Population
from ppl_rom.samplers.mcmc.surrogate import Surrogate
from ppl_rom.samplers.modes import Modes, find_modes
from ppl_rom.samplers.proposal import Prior, Proposal, Weighed
from ppl_rom.samplers.pullback import pull_back

MAX_STAGES = 200
_POOR_SHARE = 0.1  # of the ESS, below which the Gaussian fit gives way to a nonlinear map
_MAP_EVALUATIONS = 30  # per particle: about what tempering without that map would cost
_RUNS = (6, 12, 24)  # from the prior, until their pooled ESS fixes a mode's weight to about 0.02
_POOLED_ESS = 600
_KEPT_SHARE = 0.5  # of the ESS, at each stage
_MEMORY, _FINAL_MEMORY = 0.3, 0.15  # correlation with the resampled points that moves may leave
_STUCK = 0.7  # such a correlation fails the check


def _start(job: Job, found: Modes) -> tuple[Mixer, Weighed, Any]:
    """The Gaussian fits mixed with the prior; or, where one such fit is poor, a nonlinear map from it."""
    target, program, count = job.experiment.target, job.experiment.program, job.settings.particles
    modes = found.fits
    proposal = Proposal.mix(modes, Prior(program.normal_coordinates))
    weighed = proposal.weigh(target, job.rng, count)
    if not np.isfinite(weighed.log_target).any():
        raise zero_density_error(job.experiment, weighed.z)
    levelled = target.near(modes[0].gaussian.mean) if modes else target
    mover = Mixer(levelled, proposal, job.rng, lambda: target.differentiable)
    if len(modes) != 1:
        return mover, weighed, None
    if program.uniform_coordinates.any() and np.abs(modes[0].gaussian.mean).max() < 8:
        surrogate = Surrogate(modes[0].gaussian, np.flatnonzero(program.uniform_coordinates))
        likely = weights.resample(job.rng, weighed.log_weights, count)
        mover.surrogate = (
            surrogate if surrogate.matches(weighed.z[likely], weighed.log_target[likely]) else None
        )
    poor = weights.weight_ess(weighed.log_weights) < _POOR_SHARE * count
    if poor and not mover.surrogate and target.differentiable:
        pulled, merit = pull_back(job, found, max_evaluations=_MAP_EVALUATIONS * count)
        if merit > 1:
            mover = Mixer(pulled.host, pulled.proposal, job.rng, lambda: True)
            return mover, pulled.proposal.weigh(pulled.host, job.rng, count), pulled.sites
    return mover, weighed, None


def sample_smc(job: Job) -> Draws:
    found = find_modes(job, job.experiment.target)
    job.advance(0.3)
    mover, weighed, sites = _start(job, found)
    several = len(found.fits) > 1
    simple = len(found.fits) <= 2 and weights.well_covered(weighed.log_weights, 0.7)
    if not found.complete or (several and not simple):
        draws = _from_prior(job)
        if draws.stats[layout.LOG_EVIDENCE] < found.fits[0].log_evidence - 3:
            draws.failed_checks.append(
                "tempering missed a narrow mode that the optimiser found; raise particles="
            )
        if draws.failed_checks and found.complete:
            draws = temper(job, mover, weighed, sites)
    else:
        draws = temper(job, mover, weighed, sites)
    draws.multimodal = several or not found.complete
    return draws


def _from_prior(job: Job) -> Draws:
    """Among many modes, fits would mislead. Pool independent runs instead, each tempered from the prior.

    Moves seldom cross between modes, so only the runs' agreement shows whether the modes' weights are right.
    """
    total = job.settings.chains * job.settings.draws
    each = replace(job.settings, chains=1, draws=total, particles=4 * max(job.settings.particles, 1000))
    own = replace(job, settings=each, advance=lambda _: job.advance(0))
    parts: list[Draws] = []
    for runs in _RUNS:
        while len(parts) < runs:
            mover, weighed, _ = _start(own, Modes([], True))
            parts.append(temper(own, replace(mover, rugged=True), weighed, None))
        evidence = np.array([part.stats[layout.LOG_EVIDENCE] for part in parts])
        z = np.concatenate([part.z for part in parts])
        spread = np.var([part.z.mean(axis=0) for part in parts], axis=0, ddof=1) / weights.weight_ess(
            evidence
        )
        pooled_ess = np.nan_to_num(z.var(axis=0) / spread, nan=1).min()
        if pooled_ess > _POOLED_ESS or evidence.std(ddof=1) > 2:  # enough, or hopeless
            break
    job.advance(0.7)
    error = evidence.std(ddof=3) / np.sqrt(runs)  # the sd of Student's t, since so few runs give the spread
    stats = evidence_stats(float(weights.log_mean_weight(evidence)), error)
    stats[layout.ESS] = 1 / (1 / pooled_ess + 1 / total)
    stats[layout.STAGES] = max(part.stats[layout.STAGES] for part in parts)
    failed_checks = [f"independent runs differ by {np.ptp(evidence):.1f} in log evidence; raise particles="]
    chosen = weights.resample(job.rng, np.repeat(evidence, total), total)  # by the mass that each run found
    return Draws(z[chosen], stats, failed_checks=failed_checks if evidence.std(ddof=1) > 0.5 else [])


def temper(job: Job, mover: Mixer, weighed: Weighed, sites: Any) -> Draws:
    settings, count = job.settings, job.settings.particles
    population = Population(weighed.z, weighed.log_target, weighed.log_proposal)
    # Fresh draws from q suffice only if q covers the posterior; otherwise they stick in its tails.
    local = not weights.well_covered(weighed.log_weights, 0.5)
    beta, log_evidence, variance, stages, worst_memory = 0.0, 0.0, 0.0, 0, 0.0
    origins = np.arange(count)
    while beta < 1:
        if (stages := stages + 1) > MAX_STAGES:
            raise RuntimeError(
                f"SMC reached only β = {beta:.2g} in {MAX_STAGES} stages{job.experiment.where}. Try "
                "method='nuts', or give a start near the posterior with init=."
            )
        give_up = worst_memory > _STUCK and not job.thorough  # the check has failed, whatever follows
        step = 1 - beta if give_up else next_step(population.log_ratio, 1 - beta)
        beta = 1.0 if step == 1 - beta else beta + step
        log_weights = step * population.log_ratio
        log_evidence += (log_mean := float(weights.log_mean_weight(log_weights)))
        # The spread of the final weight over first ancestors also sees moves that failed to mix.
        by_origin = np.bincount(origins, weights.normalise(log_weights), count)
        chosen = weights.resample(job.rng, log_weights, count)
        population, origins = population.take(chosen), origins[chosen]
        if give_up:
            break
        population, memory = mover.mix(population, beta, local, _FINAL_MEMORY if beta == 1 else _MEMORY)
        worst_memory = max(worst_memory, memory)
        # The weights' relative variance is their mean after the stage, less 1; and moves reach more tails.
        after = np.expm1(weights.log_mean_weight(step * population.log_ratio) - log_mean) / count
        variance += max(weights.log_mean_error(log_weights) ** 2, min(after, 1))
        job.advance(0.7 * step)
    variance = max(variance, np.square(by_origin - 1 / count).sum())
    z = population.z[np.linspace(0, count - 1, settings.chains * settings.draws).astype(int)]
    stats = {
        layout.LOG_EVIDENCE: log_evidence,
        layout.LOG_EVIDENCE_ERROR: np.sqrt(variance),
        layout.ESS: worst_ess(z, settings.chains),
        layout.ACCEPTANCE: mover.acceptance,
        layout.STAGES: stages,
        **weighed.summary(),
    }
    draws = Draws(z, stats, least_log_evidence=log_evidence, sites=sites)
    if worst_memory > _STUCK:
        draws.failed_checks.append(f"SMC's moves left a correlation of {worst_memory:.2f}; try method='nuts'")
    return draws


def next_step(log_ratio: np.ndarray, remaining: float) -> float:
    """The rise in β that keeps `_KEPT_SHARE` of the feasible particles' ESS, by bisection in log β."""
    log_ratio = log_ratio[np.isfinite(log_ratio)]

    def keeps_enough(step: float) -> bool:
        return bool(weights.weight_ess(step * log_ratio) >= _KEPT_SHARE * len(log_ratio))

    if keeps_enough(remaining):
        return remaining
    low, high = 1e-100, remaining
    for _ in range(16):
        middle = np.sqrt(low * high)
        low, high = (middle, high) if keeps_enough(middle) else (low, middle)
    return float(low)
