"""Twists for particle filters, from the Gaussian fit to a chain's whole path.

The fit's rule for each move's noise is the proposal, and its backward pass gives ψ ≈ p(later data | state).
Only chains without static parameters are twisted.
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
    """Fit a `Twist` for each move, around the most probable path.

    None where the chain has discrete latents or no derivatives, or the fit fails.
    """
    if any(site.discrete for site in space.sites):
        return None
    with if_differentiable():
        fit = path_fitter(space, args).affine(np.zeros(0, space.dtype), args)
        if np.isfinite(fit.log_evidence):
            return space.kernels.once("twists", lambda: jit(partial(_twists, space)))(fit.path, args)
    return None


def likely_modes(space: StateSpace, args: ChainArgs, starts: SampledPath) -> np.ndarray:
    """Climb from the paths `starts` to modes ``(modes, length, state_dim)``, and keep those with mass."""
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
    """The twists around `path`, by one backward pass."""
    chain = space.chain(np.zeros(0, space.dtype), args)
    last = chain.step(chain.length - 1, path.steps.before[-1], path.steps.noise[-1]).state
    rules, _, futures = plan_ahead(chain, last, path)
    return Moves(*(Twist(rule, *future) for rule, future in zip(rules, futures, strict=True)))
