"""Checks of a chain's draws by the other family of samplers, which is blind in other ways.

A map's weights can't see mass that lies away from its modes, and bootstrap filters can. The filters can't see
a mode that needs a step far out in the prior's tail, and the search for modes can.
"""

from functools import partial
from typing import Any

import jax
import numpy as np

from ppl_rom.diagnostics.weights import log_mean_weight, normalise
from ppl_rom.program.statespace import StateSpace
from ppl_rom.results import layout
from ppl_rom.samplers.job import Draws, Job
from ppl_rom.samplers.particles.runs import Filters, unpack
from ppl_rom.samplers.path import path_fitter
from ppl_rom.transport.derivatives import if_differentiable
from ppl_rom.transport.sequential.path_modes import search_paths

_MAX_NOISE = 8  # components a step; beyond it bootstrap filters collapse
_PARTICLES, _PATHS, _FILTERS = 512, 16, 8
_LOCATED = 64  # draws whose θ is worked out
_FEWEST = 10  # draws whose range says anything
_MISSED = 0.02
CHANCE_SURPLUS = 6.0  # an unbiased evidence is e⁶ times too large in under 0.25% of runs (Markov)


def filters_find_more(space: StateSpace, job: Job, draws: Draws) -> bool:
    """Whether bootstrap filters, at one draw's parameters θ, find weight far from all the draws."""
    program, data = job.experiment.program, job.experiment.data
    args = jax.device_put(space.args(data))
    log_evidence = draws.stats[layout.LOG_EVIDENCE]  # without it, what the filters find can't be weighed
    if space.noise_dim > _MAX_NOISE or np.isnan(log_evidence) or is_linear(space, args):
        return False
    thinned = draws.z[:: -(-len(draws.z) // 500)]
    own = job.experiment.crop(draws.evaluate(job.experiment, thinned)["values"], leading=1)
    rows = range(0, len(thinned), -(-len(thinned) // _LOCATED))
    values = ({name: own[name][row] for name in space.parameters} for row in rows)
    thetas = np.array([space.parameter_coordinates(program, each, data) for each in values])
    filters = Filters(space, args, job.rng, partial(job.advance, 0))
    runs = filters.run(np.tile(thetas[0], (_FILTERS, 1)), _PARTICLES, _PATHS)
    if not np.isfinite(runs.log_evidence).any():
        return False
    other = filters.sites(runs.paths.reshape(_FILTERS * _PATHS, -1))["values"]
    other = job.experiment.crop(other, leading=1)
    far = np.hstack([_beyond(own[site.name], other[site.name]) for site in program.latents])
    # Filters that have lost the track are far from the draws too, but hold little of the evidence.
    surplus = log_mean_weight(runs.log_evidence) + _log_volume(thetas) - log_evidence
    shares = np.exp(min(surplus, 0)) * normalise(runs.log_evidence)[:, None]
    shares = shares * far.reshape(_FILTERS, _PATHS, -1).mean(axis=1)
    # The spread of θ's draws over several modes overstates its volume, and so the surplus.
    if surplus > CHANCE_SURPLUS and not (draws.multimodal and space.parameter_dim):
        return True
    # A long path with heavy tails is always far somewhere, so two filters must be far at the same entry.
    return bool((shares.sum(axis=0) - shares.max(axis=0)).max() > _MISSED)


def _log_volume(thetas: np.ndarray) -> float:
    """log (prior / posterior) at the first of θ's draws, were the posterior Gaussian."""
    deviations = (thetas - thetas.mean(axis=0)) / np.sqrt(len(thetas))
    scales = np.linalg.svd(deviations, compute_uv=False).clip(1e-9)
    return float(np.log(scales).sum() + (len(scales) - thetas[0] @ thetas[0]) / 2)


def search_finds_more(space: StateSpace, job: Job, draws: Draws) -> bool:
    """Whether the path has a mode with weight far from all the filters' draws, at one draw's θ."""
    args = jax.device_put(space.args(job.experiment.data))
    if any(site.discrete for site in space.sites) or is_linear(space, args):
        return False
    own, modes = unpack(space, draws.z), []
    with if_differentiable():
        theta, check = own.theta[0].astype(space.dtype), partial(job.advance, 0)
        modes = search_paths(path_fitter(space, args), theta, args, job.rng, check).fits
    if not modes:
        return False
    log_evidence = np.array([mode.log_evidence for mode in modes])
    far = _beyond(own.states[:, :-1], np.array([mode.path.steps.before for mode in modes])).any(axis=1)
    # Without parameters, the filters' evidence also counts the mass that the search didn't find.
    found = np.logaddexp.reduce(log_evidence)
    total = found if space.parameter_dim else np.fmax(found, draws.stats[layout.LOG_EVIDENCE])
    return bool(np.exp(log_evidence - total) @ far > _MISSED)


def is_linear(space: StateSpace, args: Any) -> bool:
    """Whether the chain is known to be linear and Gaussian given θ, and so to have one mode."""
    with if_differentiable():
        return space.is_linear_gaussian(args)
    return False


def _beyond(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """``(draws, entries)``: where the `other` draws lie well outside the range of the `own` ones."""
    low, high = own.min(axis=0), own.max(axis=0)
    reach = 1.2 * (high - low) + 1e-4 * abs(high)  # an entry without noise still has rounding
    return (np.abs(other - (low + high) / 2) > reach).reshape(len(other), -1) & (len(own) >= _FEWEST)
