"""Look for modes that the draws of a state-space model miss, by a method with other blind spots.

Draws made through a transport map are checked by particle filters, and the filters' draws by a search for the
path's modes.

A transport map's weights can't see mass that lies away from its modes, but bootstrap particle filters can.
The filters can't see a mode that needs a step far out in the prior's tail, but the search for modes can.
"""

from contextlib import suppress
from functools import partial
from math import ceil

import jax
import numpy as np

from ppl_rom.diagnostics.weights import log_mean_weight, normalise
from ppl_rom.program.markov import NotMarkovError
from ppl_rom.program.statespace import ChainArgs, StateSpace
from ppl_rom.results import layout
from ppl_rom.samplers.experiment import Experiment
from ppl_rom.samplers.job import Draws, Job
from ppl_rom.samplers.particles.runs import Filters, unpack
from ppl_rom.samplers.path import path_fitter
from ppl_rom.transport.derivatives import if_differentiable
from ppl_rom.transport.sequential.path_modes import search_paths

_MAX_NOISE = 8  # With more noise components in a step, bootstrap filters collapse.
_PARTICLES, _PATHS, _FILTERS = 512, 16, 8
_LOCATED = 64  # The static parameters' coordinates are worked out for this many draws.
_FEWEST = 10  # With fewer draws than this, their range says nothing about the posterior's.
_MISSED = 0.02  # the share of the posterior that may lie far from the draws
CHANCE_SURPLUS = 6.0  # By Markov's inequality, an unbiased evidence is e⁶ times too large in under 0.25%.


def filters_find_more(job: Job, draws: Draws) -> bool:
    """True if bootstrap particle filters find posterior mass that the draws miss.

    The filters run at one draw's static parameters. They find more if their evidence is far above the draws',
    or if paths with appreciable weight lie far from all the draws.

    It is False where they can't tell: without noisy steps, with many noise components, or without the draws'
    evidence to weigh their findings against. A linear-Gaussian model has one mode, and needs no check.
    """
    experiment, space = job.experiment, noisy_space(job.experiment)
    log_evidence = draws.stats[layout.LOG_EVIDENCE]
    if space is None or space.noise_dim > _MAX_NOISE or np.isnan(log_evidence):
        return False
    if is_linear(space, args := jax.device_put(space.args(experiment.data))):
        return False
    thinned = draws.z[:: ceil(len(draws.z) / 500)]
    own = experiment.crop(draws.evaluate(experiment, thinned)["values"], leading=1)
    rows = range(0, len(thinned), ceil(len(thinned) / _LOCATED))
    values = ({name: own[name][row] for name in space.parameters} for row in rows)
    thetas = np.array([space.parameter_coordinates(experiment.program, v, experiment.data) for v in values])
    filters = Filters(space, args, job.rng, partial(job.advance, 0))
    runs = filters.run(np.tile(thetas[0], (_FILTERS, 1)), _PARTICLES, _PATHS)
    if not np.isfinite(runs.log_evidence).any():
        return False
    surplus = log_mean_weight(runs.log_evidence) + _log_volume(thetas) - log_evidence
    # If θ's draws spread over several modes, that overstates their volume, and so the surplus.
    if surplus > CHANCE_SURPLUS and not (draws.multimodal and space.parameter_dim):
        return True
    paths = np.concatenate(runs.paths)
    other = experiment.crop(filters.sites(paths)["values"], leading=1)
    far = np.hstack([_outside(own[site.name], other[site.name]) for site in experiment.program.latents])
    # Filters that have lost the track are far from the draws too, but they hold little of the evidence.
    shares = np.exp(min(surplus, 0)) * normalise(runs.log_evidence)[:, None]
    shares = shares * far.reshape(_FILTERS, _PATHS, -1).mean(axis=1)
    # A long path with heavy tails is always far somewhere, so two filters must be far at the same entry.
    return bool((shares.sum(axis=0) - shares.max(axis=0)).max() > _MISSED)


def _log_volume(thetas: np.ndarray) -> float:
    """Estimate log (prior / posterior) at the first of the static parameters' draws `thetas` (N, dim).

    The prior is standard normal, and the posterior is taken to be Gaussian. Adding this to the log evidence
    given those parameters estimates the whole model's log evidence.
    """
    deviations = (thetas - thetas.mean(axis=0)) / np.sqrt(len(thetas))
    scales = np.linalg.svd(deviations, compute_uv=False).clip(1e-9)
    log_prior = -thetas[0] @ thetas[0] / 2
    return float(log_prior + np.log(scales).sum() + len(scales) / 2)


def search_finds_more(job: Job, draws: Draws) -> bool:
    """True if optimisation finds a mode of the path that the particle filters' draws miss.

    The search runs at one draw's static parameters. Modes far from all the draws must hold over 2% of the
    mass. Models with discrete sites, and linear-Gaussian ones, aren't searched.
    """
    space = job.experiment.noisy_space()
    args = jax.device_put(space.args(job.experiment.data))
    if any(site.discrete for site in space.sites) or is_linear(space, args):
        return False
    own, modes = unpack(space, draws.z), []
    with if_differentiable():
        theta = np.asarray(own.theta[0], space.dtype)
        modes = search_paths(path_fitter(space, args), theta, args, job.rng, partial(job.advance, 0)).fits
    if not modes:
        return False
    log_evidence = np.array([mode.log_evidence for mode in modes])
    states = np.array([mode.path.steps.before for mode in modes])
    far = _outside(np.asarray(own.states[:, :-1]), states).any(axis=1)
    # Without parameters, the filters' evidence also counts the mass that the search didn't find.
    found = np.logaddexp.reduce(log_evidence)
    total = found if space.parameter_dim else np.fmax(found, draws.stats[layout.LOG_EVIDENCE])
    return bool(np.exp(log_evidence - total) @ far > _MISSED)


def noisy_space(experiment: Experiment) -> StateSpace | None:
    """Return the experiment as a state-space model whose steps draw noise, or None if it isn't one."""
    with suppress(NotMarkovError):
        return experiment.noisy_space()
    return None


def is_linear(space: StateSpace, args: ChainArgs) -> bool:
    """True if the model is known to be linear and Gaussian given its parameters, so its path has one mode."""
    with if_differentiable():
        return space.is_linear_gaussian(args)
    return False


def _outside(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Mark the entries (draws, entries) where the `other` draws lie well outside the range of `own`."""
    low, high = own.min(axis=0), own.max(axis=0)
    reach = 1.2 * (high - low) + 1e-4 * abs(high)  # An entry without noise still has rounding errors.
    far = np.abs(other - (low + high) / 2) > reach
    return far.reshape(len(other), -1) & (len(own) >= _FEWEST)
