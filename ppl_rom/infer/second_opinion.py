"""A map of the whole path covers one mode, and its weights can't see another. A few bootstrap filters can."""

from functools import partial

import jax
import numpy as np

from ppl_rom.diagnostics.weights import normalise
from ppl_rom.infer.job import Draws, Job
from ppl_rom.infer.particles.runs import Filters
from ppl_rom.program.statespace import StateSpace
from ppl_rom.results import layout
from ppl_rom.transport.gaussian import standard_normal_log_density

MAX_NOISE = 8  # components a step; beyond it bootstrap filters collapse

_PARTICLES, _PATHS, _REPEATS = 512, 16, 4
_LOST = 15  # in log evidence: filters this far behind the map have lost the track
_MISSED = 0.02


def finds_other_modes(space: StateSpace, job: Job, draws: Draws) -> bool:
    """Whether filters find weight far from all the draws: at a draw's parameters or their mirror images."""
    program, data = job.experiment.program, job.experiment.data
    sites = draws.sites or partial(program.evaluate, data=data)
    own = sites(draws.z[:: -(-len(draws.z) // 500)])["values"]
    theta = space.parameter_coordinates(program, {name: own[name][0] for name in space.parameters}, data)
    size = len(theta)
    thetas = theta * np.vstack(
        [np.ones((_REPEATS, size)), 1 - 2 * np.eye(size), -np.ones((int(size > 1), size))]
    )
    filters = Filters(space, jax.device_put(space.args(data)), job.rng, partial(job.advance, 0))
    runs = filters.run(thetas, _PARTICLES, _PATHS)
    log_weights = runs.log_evidence + standard_normal_log_density(thetas)
    if not np.isfinite(log_weights).any() or log_weights.max() < draws.stats[layout.LOG_EVIDENCE] - _LOST:
        return False
    other = job.experiment.crop(
        filters.sites(runs.paths.reshape(-1, runs.paths.shape[-1]))["values"], leading=1
    )
    far = np.zeros(len(thetas) * _PATHS, bool)
    own = job.experiment.crop(own, leading=1)
    for site in program.latents:
        low, high = own[site.name].min(axis=0), own[site.name].max(axis=0)
        far |= (
            (np.abs(other[site.name] - (low + high) / 2) > 1.2 * (high - low))
            .reshape(len(far), -1)
            .any(axis=1)
        )
    return bool(normalise(log_weights) @ far.reshape(-1, _PATHS).mean(axis=1) > _MISSED)
