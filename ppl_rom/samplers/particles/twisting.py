"""Steer (*twist*) particle filters towards the later data, by a Gaussian fit to the whole trajectory.

The fit's distribution of each step's noise, given the state, is the proposal. Its backward pass gives the
look-ahead function, which approximates p(later data | state). Only models without static parameters are
twisted.
"""

from functools import partial

import numpy as np

from ppl_rom.device import jit
from ppl_rom.program.statespace import ChainArgs, StateSpace
from ppl_rom.samplers.particles.forward import Twist
from ppl_rom.samplers.particles.runs import SampledPath
from ppl_rom.samplers.path import path_fitter
from ppl_rom.transport.derivatives import if_differentiable
from ppl_rom.transport.sequential.path_fit import zero_path
from ppl_rom.transport.sequential.whole_path import Moves, plan_ahead

_NEGLIGIBLE = 4.0  # a mode's log evidence, below the first one's


def fit_twists(space: StateSpace, args: ChainArgs) -> Moves | None:
    """Fit a noise proposal and a look-ahead likelihood for each time step, around the most probable path.

    Returns None if the model has discrete latents or no derivatives, or if the fit fails.
    """
    if any(site.discrete for site in space.sites):
        return None
    with if_differentiable():
        fit = path_fitter(space, args).affine(np.zeros(0, space.dtype), args)
        if np.isfinite(fit.log_evidence):
            return space.kernels.once("twists", lambda: jit(partial(_twists, space)))(fit.path, args)
    return None


def likely_modes(space: StateSpace, args: ChainArgs, starts: SampledPath) -> np.ndarray:
    """Climb from each of the paths `starts` to a posterior mode, and return ``(modes, length, state_dim)``.

    A mode is dropped if its Gaussian fit's evidence is negligible beside that of the fit from the default
    start.
    """
    fitter, theta = path_fitter(space, args), np.zeros(0, space.dtype)
    first_visit, visits = zero_path(space, space.dtype)[1]
    least, modes = fitter.affine(theta, args).log_evidence - _NEGLIGIBLE, []
    for _, first, states, noise in zip(*starts, strict=True):
        path = Moves(first_visit._replace(noise=first), visits._replace(before=states[:-1], noise=noise))
        fit = fitter.affine(theta, args, fitter.around(theta, args, states[-1], path))
        if fit.log_evidence > least:
            modes.append(fit.path.steps.before)
    return np.reshape(modes, (len(modes), space.length, space.state_dim))


def _twists(space: StateSpace, path: Moves, args: ChainArgs) -> Moves:
    """Compute each step's noise proposal and look-ahead likelihood around `path`, by one backward pass."""
    chain = space.chain(np.zeros(0, space.dtype), args)
    last = chain.step(chain.length - 1, path.steps.before[-1], path.steps.noise[-1]).state
    rules, _, futures = plan_ahead(chain, last, path)
    return Moves(*(Twist(rule, *future) for rule, future in zip(rules, futures, strict=True)))
