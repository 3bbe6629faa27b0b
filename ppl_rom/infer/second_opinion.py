"""A map of the whole path covers one mode, and its weights can't see another. A few bootstrap filters can."""

from functools import partial
from typing import Any

import jax
import numpy as np

from ppl_rom.diagnostics.weights import normalise
from ppl_rom.infer.job import Draws, Job
from ppl_rom.infer.particles.runs import Filters, unpack
from ppl_rom.infer.particles.twisting import twister
from ppl_rom.infer.path import path_fitter
from ppl_rom.program.statespace import StateSpace
from ppl_rom.results import layout
from ppl_rom.transport.gaussian import standard_normal_log_density

MAX_NOISE = 8  # components a step; beyond it bootstrap filters collapse

_PARTICLES, _PATHS, _REPEATS, _PRIOR_DRAWS = 512, 16, 8, 96
_LOST = 15  # in log evidence: filters this far behind the map have lost the track
_MISSED = 0.02
_LOCATED = 100  # draws whose θ is worked out


def finds_other_modes(space: StateSpace, job: Job, draws: Draws) -> bool:
    """Whether filters find weight far from all the draws, at a draw's parameters θ or at others.

    Filters that have lost the track can't be weighed, but they are independent starts for the map's own fit.
    """
    program, data = job.experiment.program, job.experiment.data
    sites = partial(draws.evaluate, job.experiment)
    own = job.experiment.crop(sites(draws.z[:: -(-len(draws.z) // 500)])["values"], leading=1)
    args = jax.device_put(space.args(data))
    thetas = _candidates(space, job, {name: own[name][0] for name in space.parameters})
    if space.is_linear_gaussian(args):
        return _finds_other_parameters(space, job, thetas, own, args)
    filters = Filters(space, args, job.rng, partial(job.advance, 0))

    def far(paths: np.ndarray) -> np.ndarray:
        other = job.experiment.crop(filters.sites(paths)["values"], leading=1)
        return np.any([_beyond(own[site.name], other[site.name]) for site in program.latents], axis=0)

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
        for first, steps in jax.device_get(twister(space, args).refit(args, unpack(space, alive), theta))
    ]  # as `unpack` reads them; no latent depends on the last state
    return bool(modes) and bool(far(np.array(modes)).any())


def _finds_other_parameters(
    space: StateSpace, job: Job, thetas: np.ndarray, own: dict[str, np.ndarray], args: Any
) -> bool:
    """Given θ, a linear-Gaussian chain has one mode and an exact evidence. So only θ is in question."""
    program, data, fitter = job.experiment.program, job.experiment.data, path_fitter(space, args)
    values = [own[name][:: -(-len(own[name]) // _LOCATED)] for name in space.parameters]
    drawn = [
        space.parameter_coordinates(program, dict(zip(space.parameters, draw, strict=True)), data)
        for draw in zip(*values, strict=True)
    ]
    first = thetas[:1].astype(space.dtype)
    far = thetas[_beyond(np.array(drawn), thetas)].astype(space.dtype)
    evidence = [fitter.quick_evidence(theta, args) for theta in np.vstack([first, far])]
    log_weights = evidence + standard_normal_log_density(np.vstack([first, far]))
    log_weights[0] += np.log(_REPEATS)
    return bool(1 - normalise(log_weights)[0] > _MISSED)


def _beyond(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """For each of the `other` draws, whether any entry lies well outside the range of the `own` ones."""
    low, high = own.min(axis=0), own.max(axis=0)
    return (np.abs(other - (low + high) / 2) > 1.2 * (high - low)).reshape(len(other), -1).any(axis=1)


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
