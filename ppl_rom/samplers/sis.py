"""Sequential importance sampling (Héas and Herzet, section 3.2), from a proposal that saw the first data.

The paper's footnote 7 draws the first state near y₁ and then weights by y₁ again. Here the proposal is the
Gaussian fit to p(z | y₁), mixed with the prior, and the weights divide by it. Later steps follow the prior.
Without resampling, the product of the steps' weights is one evaluation of the whole density.
"""

import logging

import numpy as np

from ppl_rom.diagnostics import weights
from ppl_rom.program.flat import N_STEPS, Program
from ppl_rom.program.markov import NotMarkovError
from ppl_rom.results import layout
from ppl_rom.samplers.evidence import LEAST_ESS, importance_evidence
from ppl_rom.samplers.experiment import Experiment, zero_density_error
from ppl_rom.samplers.job import Draws, Job
from ppl_rom.samplers.modes import find_modes
from ppl_rom.samplers.proposal import Prior, Proposal
from ppl_rom.transport.target import Target

logger = logging.getLogger("ppl_rom")


def first_data_targets(experiments: list[Experiment]) -> list[Target]:
    """Each posterior up to the first observed step; the whole one, if there are no Markov steps."""
    stoppable: dict[Program, Program | None] = {}
    targets = []
    for experiment in experiments:
        if experiment.program not in stoppable:
            stoppable[experiment.program] = _stoppable(experiment)
        program = stoppable[experiment.program]
        if program is None:
            targets.append(experiment.target)
            continue
        series = [
            value
            for site in program.sites
            if site.in_scan and (value := experiment.observations.get(site.name)) is not None
        ]
        seen = [step for value in series for step in np.nonzero(~np.isnan(value))[0][:1]]
        targets.append(program.target(experiment.data | {N_STEPS: np.int32(min(seen, default=0) + 1)}))
    return targets


def _stoppable(experiment: Experiment) -> Program | None:
    program = experiment.program
    try:
        experiment.state_space()
    except NotMarkovError as reason:
        logger.info("The program is sampled as a flat density, since %s.", reason)
        return None
    if not all(site.proper for site in program.latents if site.in_scan):  # later steps must integrate to one
        return None
    example = experiment.data | {N_STEPS: np.int32(0)}
    return Program(program.model, program.fixed, example, stoppable=program.scan_lengths[0])


def sample_sis(job: Job, first_data: Target) -> Draws:
    settings = job.settings
    proposal = Proposal.mix(
        find_modes(job, first_data).fits, Prior(job.experiment.program.normal_coordinates)
    )
    weighed = proposal.weigh(job.experiment.target, job.rng, settings.particles)
    z, log_weights = weighed.z, weighed.log_weights
    if not np.isfinite(log_weights).any():
        raise zero_density_error(job.experiment, z)
    job.advance(1)
    stats = weighed.summary() | importance_evidence(log_weights)
    ess = stats[layout.ESS] = stats[layout.WEIGHT_ESS]
    failed_checks = [f"the weights collapsed onto {ess:.1f} particles; try method='smc'"] * (ess < LEAST_ESS)
    chosen = weights.resample(job.rng, log_weights, settings.chains * settings.draws)
    return Draws(z[chosen], stats, particles=z, log_weights=log_weights, failed_checks=failed_checks)
