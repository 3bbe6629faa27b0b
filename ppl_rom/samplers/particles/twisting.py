"""Twists from the map of the whole path: its rules are the proposals, and its backward pass gives ψ."""

from typing import Any

import numpy as np

from ppl_rom.device import jit
from ppl_rom.program.statespace import StateSpace
from ppl_rom.samplers.particles.forward import Twist
from ppl_rom.samplers.particles.runs import SampledPath
from ppl_rom.samplers.path import path_fitter
from ppl_rom.transport.derivatives import if_differentiable
from ppl_rom.transport.sequential.path_fit import PathFit
from ppl_rom.transport.sequential.whole_path import Moves, Visit, plan_ahead

_NEGLIGIBLE = 4.0  # a mode's log evidence, below the first one's


class Twister:
    """What is compiled for a chain without parameters."""

    def __init__(self, space: StateSpace, args: Any) -> None:
        self.space, self.fitter = space, path_fitter(space, args)
        self.theta: Any = np.zeros(0, space.dtype)
        self._twists = jit(self._around)

    def fit(self, args: Any) -> Moves | None:
        """The twists around the most probable path that the fit finds; None if it finds none."""
        fit = self.fitter.affine(self.theta, args)
        return self._twists(self.theta, fit.path, args) if np.isfinite(fit.log_evidence) else None

    def likely_modes(self, args: Any, starts: SampledPath) -> np.ndarray:
        """``(modes, length, state_dim)``: where fits from other `starts` end, if they have any real mass."""
        theta, modes = self.theta, []
        least = self.fitter.affine(theta, args).log_evidence - _NEGLIGIBLE
        zeros: Any = np.zeros(self.space.length, self.space.dtype)
        for _, first, states, noise in zip(*starts, strict=True):
            path = Moves(Visit(zeros[:0], first, zeros[0]), Visit(states[:-1], noise, zeros))
            rules = Moves(*(twist.rule for twist in self._twists(theta, path, args)))
            fit = self.fitter.affine(theta, args, PathFit(rules, path, -np.inf))
            if fit.log_evidence > least:
                modes.append(fit.path.steps.before)
        return np.reshape(modes, (len(modes), self.space.length, self.space.state_dim))

    def _around(self, theta: np.ndarray, path: Moves, args: Any) -> Moves:
        chain = self.space.chain(theta, args)
        last = chain.step(chain.length - 1, path.steps.before[-1], path.steps.noise[-1]).state
        rules, _, futures = plan_ahead(chain, last, path)
        return Moves(*(Twist(rule, *future) for rule, future in zip(rules, futures, strict=True)))


def twister(space: StateSpace, args: Any) -> Twister:
    return space.kernels.once("twister", lambda: Twister(space, args))


def fit_twists(space: StateSpace, args: Any) -> Moves | None:
    """None where the chain has discrete latents or no derivatives, or the fit fails."""
    if any(site.discrete for site in space.sites):
        return None
    with if_differentiable():
        return twister(space, args).fit(args)
    return None
