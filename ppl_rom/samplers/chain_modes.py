"""Find the modes of a state-space model: those of its static parameters θ, and at each, those of its path."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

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
from ppl_rom.types import PyTree

_Marginal = Callable[[np.ndarray], np.ndarray]  # from θ (N, dim) to its log posterior (N,), up to a constant

_SCAN_WORK = 2**35  # arithmetic operations, in the filters that scan the lines through one mode of θ
_STEP_WORK = 3000  # what any step of a filter costs, on top of the cube of its size


class ChainMode(NamedTuple):
    """One mode of the joint posterior of the parameters θ and the path."""

    parameters: Gaussian  # the Laplace fit to θ's marginal, which has no dimensions if there is no θ
    path: PathFit  # at that fit's mean

    @property
    def log_evidence(self) -> float:
        """The Laplace estimate of the mode's log mass, up to a constant that all modes share."""
        return self.path.log_evidence - np.sum(self.parameters.mean**2) / 2 + self.parameters.log_det


def find_chain_modes(
    job: Job, space: StateSpace, fitter: PathFitter, args: PyTree
) -> tuple[list[ChainMode], bool]:
    """Return the modes with appreciable mass, the heaviest first, and whether those are all of them.

    The list is empty if no fit has a finite density.
    """

    def marginal(thetas: np.ndarray, near: PathFit | None = None) -> np.ndarray:
        """Integrate the path out: by a filter, or by the Laplace fit within the mode of the path `near`."""

        def log_evidence(theta: np.ndarray) -> float:
            job.advance(0)
            return (
                fitter.affine(theta, args, near).log_evidence if near else fitter.quick_evidence(theta, args)
            )

        return thread_map(log_evidence, thetas.astype(space.dtype)) + standard_normal_log_density(thetas)

    fits, complete = _parameter_modes(job, space, marginal)
    modes = []
    for fit in fits[:MOST_MODES]:
        theta = fit.gaussian.mean.astype(space.dtype)
        paths = search_paths(fitter, theta, args, job.rng, partial(job.advance, 0))
        complete &= paths.complete
        for path in paths.fits:
            parameters = fit.gaussian
            if space.parameter_dim and paths.rugged and complete:
                # The filter may have followed another path, which favours another θ. So θ climbs again.
                mean, factor = laplace_frame(partial(marginal, near=path), parameters.mean)
                parameters = Gaussian.from_factor(mean, factor)
                path = fitter.affine(mean.astype(space.dtype), args, path)
            modes.append(ChainMode(parameters, path))
    modes.sort(key=lambda mode: -mode.log_evidence)
    return modes[:MOST_MODES], complete and max(len(modes), len(fits)) <= MOST_MODES


def _parameter_modes(job: Job, space: StateSpace, marginal: _Marginal) -> Modes:
    """Search the marginal posterior of the static parameters for its modes."""
    size = space.parameter_dim
    if not size:
        return Modes([LaplaceFit(Gaussian.standard(np.zeros(0)), 0.0)], True)
    given = {name: value for name, value in job.settings.init.items() if name in space.parameters}

    def draw_starts() -> np.ndarray:
        """Start from the user's values, or else from the best two of the prior's centre and a few draws."""
        if given:
            return space.parameter_coordinates(job.experiment.program, given, job.experiment.data)[None]
        points = np.vstack([np.zeros(size), job.rng.standard_normal((7, size))])
        return points[np.argsort(-marginal(points))[:2]]

    work = space.length * (_STEP_WORK + (space.state_dim + space.noise_dim) ** 3)
    budget = int(np.clip(_SCAN_WORK // work, 64 * size, 2**14))
    landscape = Landscape(marginal, partial(_climb, marginal), draw_starts, range(size), 2 * size, budget)
    return search_modes(landscape, draw_starts(), job.rng)


def _climb(marginal: _Marginal, starts: np.ndarray, known: Sequence[LaplaceFit]) -> list[LaplaceFit]:
    """Add the modes above `starts` to the `known` ones, by finite differences, and sort them by mass.

    Two climbs whose ends have no valley between them have found the same mode.
    """
    fits = list(known)

    def near_known_mode(theta: np.ndarray, value: float) -> bool:
        return any(value < fit.log_peak and np.linalg.norm(fit.gaussian.inv(theta)) < 1.5 for fit in fits)

    for start in starts[np.isfinite(marginal(starts))]:
        mean, factor = laplace_frame(marginal, start, near_known_mode)
        new = LaplaceFit(Gaussian.from_factor(mean, factor), float(marginal(mean[None])[0]))
        for index, fit in enumerate(fits):
            between = np.linspace(mean, fit.gaussian.mean, 5)[1:-1]
            if marginal(between).min() > min(new.log_peak, fit.log_peak) - 1:
                better = new if new.log_peak > fit.log_peak + 1 else fit
                fits[index] = better._replace(reached=fit.reached + 1)
                break
        else:
            fits.append(new)
    return sorted(fits, key=lambda fit: -fit.log_evidence)
