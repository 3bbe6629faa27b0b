"""A map of the whole path covers one mode, and its weights can't see another. A few bootstrap filters can."""

from functools import partial

import jax
import numpy as np

from ppl_rom.diagnostics.weights import normalise
from ppl_rom.infer.job import Draws, Job
from ppl_rom.infer.particles.runs import Filters, unpack
from ppl_rom.infer.particles.twisting import twister
from ppl_rom.program.statespace import StateSpace
from ppl_rom.results import layout
from ppl_rom.transport.gaussian import standard_normal_log_density

MAX_NOISE = 8  # components a step; beyond it bootstrap filters collapse

_PARTICLES, _PATHS, _REPEATS, _PRIOR_DRAWS = 512, 16, 8, 96
_LOST = 15  # in log evidence: filters this far behind the map have lost the track
_MISSED = 0.02


def finds_other_modes(space: StateSpace, job: Job, draws: Draws) -> bool:
    """Whether filters find weight far from all the draws, at a draw's parameters θ or at others.

    Filters that have lost the track can't be weighed, but they are independent starts for the map's own fit.
    """
    program, data = job.experiment.program, job.experiment.data
    sites = partial(draws.evaluate, job.experiment)
    own = job.experiment.crop(sites(draws.z[:: -(-len(draws.z) // 500)])["values"], leading=1)
    filters = Filters(space, jax.device_put(space.args(data)), job.rng, partial(job.advance, 0))

    def far(paths: np.ndarray) -> np.ndarray:
        other = job.experiment.crop(filters.sites(paths)["values"], leading=1)
        beyond = np.zeros(len(paths), bool)
        for site in program.latents:
            low, high = own[site.name].min(axis=0), own[site.name].max(axis=0)
            outside = np.abs(other[site.name] - (low + high) / 2) > 1.2 * (high - low)
            beyond |= outside.reshape(len(paths), -1).any(axis=1)
        return beyond

    thetas = _candidates(space, job, {name: own[name][0] for name in space.parameters})
    runs = filters.run(thetas, _PARTICLES, _PATHS)
    log_weights = runs.log_evidence + standard_normal_log_density(thetas)
    if log_weights.max() > np.nan_to_num(draws.stats[layout.LOG_EVIDENCE], nan=-np.inf) - _LOST:
        weights = normalise(log_weights)
        heavy = np.flatnonzero(weights > 1e-4)
        shares = far(runs.paths[heavy].reshape(len(heavy) * _PATHS, -1)).reshape(-1, _PATHS).mean(axis=1)
        return bool(weights[heavy] @ shares > _MISSED)
    alive = runs.paths[:_REPEATS, 0][np.isfinite(log_weights[:_REPEATS])]
    theta = thetas[0].astype(space.dtype)
    modes = [
        np.hstack([theta, first.noise, steps.before.ravel(), steps.before[-1], steps.noise.ravel()])
        for first, steps in jax.device_get(twister(space).refit(filters.args, unpack(space, alive), theta))
    ]  # as `unpack` reads them; no latent depends on the last state
    return bool(modes) and bool(far(np.array(modes)).any())


def _candidates(space: StateSpace, job: Job, values: dict[str, np.ndarray]) -> np.ndarray:
    """A draw's θ several times, its mirror images about the prior's centre and zero, and prior draws."""
    program, data, size = job.experiment.program, job.experiment.data, space.parameter_dim
    theta = space.parameter_coordinates(program, values, data)
    if not size:
        return np.zeros((_REPEATS, 0))
    negated = space.parameter_coordinates(program, {name: -value for name, value in values.items()}, data)
    flips = np.vstack([np.eye(size), np.ones(size)]) > 0
    mirrors = [np.where(flips & np.isfinite(image), image, theta) for image in (-theta, negated)]
    return np.vstack([np.tile(theta, (_REPEATS, 1)), *mirrors, job.rng.standard_normal((_PRIOR_DRAWS, size))])
