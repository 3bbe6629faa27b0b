"""Find the modes of a state-space model: those of its static parameters θ, and at each, those of its path."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ppl_rom.program.statespace import ChainArgs, StateSpace
from ppl_rom.samplers.job import Job
from ppl_rom.threads import thread_map
from ppl_rom.transport.gaussian import Gaussian, standard_normal_log_density
from ppl_rom.transport.modes.laplace import DerivativeFree, LaplaceFit, laplace_fits
from ppl_rom.transport.modes.search import MOST_MODES, Landscape, Modes, search_modes
from ppl_rom.transport.sequential.path_fit import PathFit, PathFitter
from ppl_rom.transport.sequential.path_modes import search_paths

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
    job: Job, space: StateSpace, fitter: PathFitter, args: ChainArgs
) -> tuple[list[ChainMode], bool]:
    """Find a state-space model's posterior modes, jointly in its static parameters θ and its path.

    Returns those with appreciable mass, the heaviest first, and whether they are all of them.

    The list is empty if no fit has a finite density.
    """

    def marginal(log_evidence: Callable[[np.ndarray], float]) -> DerivativeFree:
        """Make the static parameters' log posterior, up to a constant, from the log evidence given them."""

        def at(theta: np.ndarray) -> float:
            job.advance(0)
            return log_evidence(theta.astype(space.dtype))

        return DerivativeFree(lambda thetas: thread_map(at, thetas) + standard_normal_log_density(thetas))

    def climb_again(parameters: Gaussian, path: PathFit) -> ChainMode:
        """Optimise the static parameters again, while the path stays in the mode of `path`.

        The filter that gave their first fit may have followed another mode of the path.
        """
        given_path = marginal(lambda theta: fitter.affine(theta, args, path).log_evidence)
        for fit in laplace_fits(given_path, parameters.mean[None]):
            return ChainMode(fit.gaussian, fitter.affine(fit.gaussian.mean.astype(space.dtype), args, path))
        return ChainMode(parameters, path)

    fits, complete = _parameter_modes(job, space, marginal(partial(fitter.quick_evidence, args=args)))
    modes = []
    for fit in fits[:MOST_MODES]:
        theta = fit.gaussian.mean.astype(space.dtype)
        paths = search_paths(fitter, theta, args, job.rng, partial(job.advance, 0))
        complete &= paths.complete
        make_mode = climb_again if space.parameter_dim and paths.rugged and complete else ChainMode
        modes += [make_mode(fit.gaussian, path) for path in paths.fits]
    modes.sort(key=lambda mode: -mode.log_evidence)
    return modes[:MOST_MODES], complete and max(len(modes), len(fits)) <= MOST_MODES


def _parameter_modes(job: Job, space: StateSpace, marginal: DerivativeFree) -> Modes:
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
        return points[np.argsort(-marginal.log_density(points))[:2]]

    work = space.length * (_STEP_WORK + (space.state_dim + space.noise_dim) ** 3)
    budget = int(np.clip(_SCAN_WORK // work, 64 * size, 2**14))
    climb = partial(laplace_fits, marginal)
    landscape = Landscape(marginal.log_density, climb, draw_starts, range(size), 2 * size, budget)
    return search_modes(landscape, draw_starts(), job.rng)
