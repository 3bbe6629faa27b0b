"""``method="smc"``: tempering from Gaussian fits to the posterior, or particle filters for noisy dynamics."""

from dataclasses import replace
from functools import partial

import numpy as np

from ppl_rom.diagnostics import weights
from ppl_rom.diagnostics.chains import worst_ess
from ppl_rom.results import layout
from ppl_rom.samplers.checks.cross_check import search_finds_more
from ppl_rom.samplers.evidence import evidence_stats
from ppl_rom.samplers.job import Draws, Job
from ppl_rom.samplers.mcmc.mixing import Mixer
from ppl_rom.samplers.mcmc.moves import Setup
from ppl_rom.samplers.mcmc.surrogate import Surrogate
from ppl_rom.samplers.mcmc.tempering import Population, temper
from ppl_rom.samplers.modes import Modes, draw_around, find_modes
from ppl_rom.samplers.particles.sampler import sample_particles
from ppl_rom.samplers.proposal import Proposal, Weighed
from ppl_rom.samplers.pullback import pull_back

_POOR_EFFICIENCY = 0.1  # Below this ESS per draw, a nonlinear map is tried in place of the Gaussian fit.
_MAP_EVALUATIONS = 30  # A map's fit gets this many density evaluations a particle, about tempering's cost.
_RUNS = (6, 12, 24)  # the numbers of independent runs from the prior, at which their agreement is checked
_POOLED_ESS = 600  # Pooled runs with this ESS give a mode's weight to within about 0.02.
_MAX_CORRELATION = 0.7  # Draws fail if a stage's moves leave particles more correlated with their starts.


def sample_smc(job: Job) -> Draws:
    """Sample by sequential Monte Carlo.

    A program with noisy dynamics goes to particle filters. Any other is tempered from Gaussian fits at its
    modes, or from the prior if it has too many modes for the fits to be trusted.
    """
    if filtered := sample_particles(job):
        return replace(filtered, cross_check=search_finds_more)
    found = find_modes(job, job.experiment.target)
    job.advance(0.3)
    proposal, weighed = draw_around(job, found.fits)
    several = len(found.fits) > 1
    covered = len(found.fits) <= 2 and weights.well_covered(weighed.log_weights, 0.7)
    draws = None
    if not found.complete or (several and not covered):
        draws = _temper_prior(job, found.fits[0].gaussian.mean)
        if draws.stats[layout.LOG_EVIDENCE] < found.fits[0].log_evidence - 3:
            draws.fail("tempering missed a narrow mode that the optimiser found; raise particles=")
    if draws is None or (draws.failed_checks and found.complete):
        draws = _temper_fits(job, found, proposal, weighed)
    return replace(draws, multimodal=several or not found.complete)


def _temper_fits(job: Job, found: Modes, proposal: Proposal, weighed: Weighed) -> Draws:
    """Run tempered SMC to the posterior, from the draws `weighed` of the Gaussians fitted at its modes.

    With one mode and some uniform priors, Hamiltonian moves follow a cheap surrogate's gradient if it is
    accurate. Otherwise, if the one Gaussian fits poorly, a nonlinear transport map is tried in its place.
    """
    target, count = job.experiment.target, job.settings.particles
    uniform = np.flatnonzero(job.experiment.program.uniform_coordinates)
    lone = found.fits[0].gaussian if len(found.fits) == 1 else None
    surrogate = None
    if lone and len(uniform) and np.abs(lone.mean).max() < 8:
        likely = weights.resample(job.rng, weighed.log_weights, count)
        if Surrogate(lone, uniform).matches(weighed.z[likely], weighed.log_target[likely]):
            surrogate = Surrogate(lone, uniform)
    if lone and not surrogate and weighed.efficiency < _POOR_EFFICIENCY and target.differentiable:
        pulled = pull_back(job, found, max_evaluations=_MAP_EVALUATIONS * count)
        if pulled.merit > 1:
            weighed = pulled.proposal.weigh(pulled.density, job.rng, count)
            return replace(temper_draws(job, pulled.mixer(job.rng), weighed), sites=pulled.sites)
    levelled = target.near(found.fits[0].gaussian.mean) if found.fits else target
    setup = Setup(levelled, proposal, job.rng, surrogate)
    return temper_draws(job, Mixer(setup, lambda: target.differentiable), weighed)


def _temper_prior(job: Job, mode: np.ndarray) -> Draws:
    """Pool independent runs, each tempered from the prior, in proportion to the evidence that each found.

    Moves seldom cross between modes, so only the runs' agreement shows whether the modes' weights are right.
    An accelerator measures the log density from its value at the main `mode`, to keep float32's precision.
    """
    total, target = job.settings.total, job.experiment.target.near(mode)
    particles = 4 * max(job.settings.particles, 1000)
    settings = replace(job.settings, chains=1, draws=total, particles=particles)
    each = replace(job.without_progress(), settings=settings)
    runs: list[Draws] = []
    for count in _RUNS:
        while len(runs) < count:
            prior, weighed = draw_around(each, [])
            mixer = Mixer(Setup(target, prior, job.rng), rugged=True)
            runs.append(temper_draws(each, mixer, weighed))
        evidence = np.array([run.stats[layout.LOG_EVIDENCE] for run in runs])
        z = np.concatenate([run.z for run in runs])
        between = np.var([run.z.mean(axis=0) for run in runs], axis=0, ddof=1)
        pooled_ess = np.nan_to_num(z.var(axis=0) / between * weights.weight_ess(evidence), nan=1).min()
        if pooled_ess > _POOLED_ESS or evidence.std(ddof=1) > 2:  # More runs are needless, or hopeless.
            break
    job.advance(0.7)
    error = evidence.std(ddof=3) / np.sqrt(count)  # This is the sd of Student's t, since the runs are few.
    stats = evidence_stats(float(weights.log_mean_weight(evidence)), error)
    stats[layout.ESS] = 1 / (1 / pooled_ess + 1 / total)
    stats[layout.STAGES] = max(run.stats[layout.STAGES] for run in runs)
    draws = Draws(z[weights.resample(job.rng, np.repeat(evidence, total), total)], stats)
    if evidence.std(ddof=1) > 0.5:
        draws.fail(f"independent runs differ by {np.ptp(evidence):.1f} in log evidence; raise particles=")
    return draws


def temper_draws(job: Job, mixer: Mixer, weighed: Weighed) -> Draws:
    """Run tempered SMC from the draws `weighed` of a proposal to the posterior, and estimate the evidence.

    `mixer` holds both densities and makes the MCMC moves. The draws fail their check if those moves don't
    mix.
    """
    # Independence moves suffice only if the proposal covers the posterior. Otherwise they stick in its tails.
    move = partial(mixer.mix, local=not weights.well_covered(weighed.log_weights, 0.5))
    give_up_above = np.inf if job.thorough else _MAX_CORRELATION
    walk, log_evidence, error, stages, correlation = temper(
        job.rng, Population(*weighed[:3]), move, lambda step: job.advance(0.7 * step), give_up_above
    )
    if walk.beta < 1:
        raise RuntimeError(
            f"SMC reached only β = {walk.beta:.2g} in {stages} stages{job.experiment.where}. Try "
            "method='nuts', or give a start near the posterior with init=."
        )
    rows = np.linspace(0, len(weighed.z) - 1, job.settings.total).astype(int)
    z = np.asarray(walk.population.z[rows])
    stats = evidence_stats(log_evidence, error) | {layout.ESS: worst_ess(z, job.settings.chains)}
    stats |= {layout.ACCEPTANCE: float(walk.acceptance), layout.STAGES: stages}
    draws = Draws(z, stats | weighed.summary(), least_log_evidence=log_evidence)
    if correlation > _MAX_CORRELATION:
        draws.fail(f"SMC's moves left a correlation of {correlation:.2f}; try method='nuts'")
    return draws
