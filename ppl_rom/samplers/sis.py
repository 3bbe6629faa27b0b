"""``method="sis"``: sequential importance sampling, as in section 3.2 of Héas and Herzet.

The paper's footnote 7 draws the first state near the first reading y₁, and then weights by y₁ again. Here the
proposal is the Gaussian fit to p(z | y₁), mixed with the prior, and the weights divide by it. Later steps
follow the prior. With no resampling, the product of the steps' weights is one evaluation of the density.
"""

import logging
from functools import partial

import numpy as np

from ppl_rom.diagnostics import weights
from ppl_rom.program.flat import N_STEPS, Program
from ppl_rom.program.markov import NotMarkovError
from ppl_rom.program.running import exclusive
from ppl_rom.results import layout
from ppl_rom.samplers.evidence import LEAST_ESS, importance_evidence
from ppl_rom.samplers.experiment import Experiment
from ppl_rom.samplers.job import Draws, Job
from ppl_rom.samplers.modes import draw_around, find_modes
from ppl_rom.transport.target import Target

logger = logging.getLogger("ppl_rom")


def sample_sis(job: Job) -> Draws:
    """Sample by importance sampling, from a proposal that is fitted to the first observed step.

    The particles are resampled once, at the end. The draws fail their check if the weights collapse.
    """
    _, weighed = draw_around(job, find_modes(job, _first_reading_target(job.experiment)).fits)
    z, log_weights = weighed.z, weighed.log_weights
    job.advance(1)
    stats = weighed.summary() | importance_evidence(log_weights)
    ess = stats[layout.ESS] = stats[layout.WEIGHT_ESS]
    chosen = weights.resample(job.rng, log_weights, job.settings.total)
    draws = Draws(z[chosen], stats, particles=z, log_weights=log_weights)
    if ess < LEAST_ESS:
        draws.fail(f"the weights collapsed onto {ess:.1f} particles; try method='smc'")
    return draws


@exclusive
def _first_reading_target(experiment: Experiment) -> Target:
    """Return the posterior given the first observed step, or the whole posterior if there are no steps."""
    program = experiment.program
    try:
        experiment.state_space()
    except NotMarkovError as reason:
        logger.info("The program is sampled as a flat density, since %s.", reason)
        return experiment.target
    if not all(site.proper for site in program.latents if site.in_scan):  # Later steps must integrate to 1.
        return experiment.target
    in_scan = {site.name for site in program.sites if site.in_scan}
    series = [value for name, value in experiment.observations.items() if name in in_scan]
    seen = [step for value in series for step in np.nonzero(~np.isnan(value))[0][:1]]
    data = experiment.data | {N_STEPS: np.array(min(seen, default=0) + 1, np.int32)}
    build = partial(Program, program.model, program.fixed, data, stoppable=program.scan_lengths[0])
    return program.derived.once("stoppable", build).target(data)
