"""The modes of a program with noisy dynamics: those of its parameters θ, and at each, those of its path."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ppl_rom.program.statespace import StateSpace
from ppl_rom.samplers.job import Job
from ppl_rom.threads import thread_map
from ppl_rom.transport.gaussian import Gaussian, standard_normal_log_density
from ppl_rom.transport.modes.laplace import LaplaceFit
from ppl_rom.transport.modes.search import MOST_MODES, Landscape, Modes, search_modes
from ppl_rom.transport.sequential.parameters import laplace_frame
from ppl_rom.transport.sequential.path_fit import PathFit, PathFitter
from ppl_rom.transport.sequential.path_modes import search_paths

LogDensity = Callable[[np.ndarray], np.ndarray]

_SCAN_WORK = 2**35  # arithmetic, in the filters that scan the lines through one mode of θ
_STEP_WORK = 3000  # what any step of a filter costs, before the cube of its size


class ChainMode(NamedTuple):
    parameters: Gaussian  # the Laplace fit to θ's marginal, which has no dimensions if there is no θ
    path: PathFit  # at that fit's mean


def find_chain_modes(
    job: Job, space: StateSpace, fitter: PathFitter, args: Any
) -> tuple[list[ChainMode], bool]:
    """The modes that matter, and whether those are all. No modes if no fit has a finite density."""
    found = _parameter_modes(job, space, _marginal(job, space, partial(fitter.quick_evidence, args=args)))
    modes, complete = [], found.complete
    for fit in found.fits[:MOST_MODES]:
        theta = fit.gaussian.mean.astype(space.dtype)
        paths = search_paths(fitter, theta, args, job.rng, partial(job.advance, 0))
        complete &= paths.complete
        for path in paths.fits:
            mode = ChainMode(fit.gaussian, path)
            # The filter's evidence may have been that of another path, which favours another θ.
            misled = space.parameter_dim and paths.rugged and complete
            modes.append(_climb_with_path(job, space, fitter, args, mode) if misled else mode)
    modes.sort(key=lambda mode: -_log_evidence(mode))
    return modes[:MOST_MODES], complete and max(len(modes), len(found.fits)) <= MOST_MODES


def _log_evidence(mode: ChainMode) -> float:
    return mode.path.log_evidence - np.sum(mode.parameters.mean**2) / 2 + mode.parameters.log_det


def _marginal(job: Job, space: StateSpace, log_evidence: Callable[[np.ndarray], float]) -> LogDensity:
    """θ's log posterior, up to a constant, from the chain's evidence given θ."""

    def at(theta: np.ndarray) -> float:
        job.advance(0)
        return log_evidence(theta)

    return lambda thetas: thread_map(at, thetas.astype(space.dtype)) + standard_normal_log_density(thetas)


def _parameter_modes(job: Job, space: StateSpace, marginal: LogDensity) -> Modes:
    size = space.parameter_dim
    if not size:
        return Modes([LaplaceFit(Gaussian.standard(np.zeros(0)), 0.0)], True)
    given = {name: value for name, value in job.settings.init.items() if name in space.parameters}

    def draw_starts() -> np.ndarray:
        """The user's values, or else the best two of the prior's centre and a few draws."""
        if given:
            return space.parameter_coordinates(job.experiment.program, given, job.experiment.data)[None]
        points = np.vstack([np.zeros(size), job.rng.standard_normal((7, size))])
        return points[np.argsort(-marginal(points))[:2]]

    work = space.length * (_STEP_WORK + (space.state_dim + space.noise_dim) ** 3)
    landscape = Landscape(
        marginal,
        partial(_climb, marginal),
        draw_starts,
        axes=range(size),
        candidates=2 * size,
        scan_budget=int(np.clip(_SCAN_WORK // work, 64 * size, 2**14)),
    )
    return search_modes(landscape, draw_starts(), job.rng)


def _climb(marginal: LogDensity, starts: np.ndarray, known: Sequence[LaplaceFit]) -> list[LaplaceFit]:
    """As `laplace_fits`, by differences. Two ends with no valley between them are one mode."""
    fits = list(known)

    def in_a_bulk(theta: np.ndarray, value: float) -> bool:
        return any(value < fit.log_peak and np.linalg.norm(fit.gaussian.inv(theta)) < 1.5 for fit in fits)

    for start in starts[np.isfinite(marginal(starts))]:
        mean, factor = laplace_frame(marginal, start, in_a_bulk)
        new = LaplaceFit(Gaussian.from_factor(mean, factor), float(marginal(mean[None])[0]))
        for index, fit in enumerate(fits):
            way = np.linspace(mean, fit.gaussian.mean, 5)[1:-1]
            if marginal(way).min() > min(new.log_peak, fit.log_peak) - 1:
                fits[index] = (new if new.log_peak > fit.log_peak + 1 else fit)._replace(
                    reached=fit.reached + 1
                )
                break
        else:
            fits.append(new)
    return sorted(fits, key=lambda fit: -fit.log_evidence)


def _climb_with_path(
    job: Job, space: StateSpace, fitter: PathFitter, args: Any, mode: ChainMode
) -> ChainMode:
    """Move θ to its mode, while the path stays in its own."""
    marginal = _marginal(job, space, lambda theta: fitter.affine(theta, args, mode.path).log_evidence)
    mean, factor = laplace_frame(marginal, mode.parameters.mean)
    return ChainMode(
        Gaussian.from_factor(mean, factor), fitter.affine(mean.astype(space.dtype), args, mode.path)
    )
