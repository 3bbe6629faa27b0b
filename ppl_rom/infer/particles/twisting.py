"""Twists from the map of the whole path: its rules are the proposals, and its backward pass gives ψ."""

from typing import Any

import jax
import numpy as np

from ppl_rom.infer.particles.backward import NO_DERIVATIVE
from ppl_rom.infer.particles.forward import Twist
from ppl_rom.program.statespace import StateSpace
from ppl_rom.transport.sequential.whole_path import Moves, PathFitter, plan_ahead


class Twister:
    """What is compiled for a chain without parameters."""

    def __init__(self, space: StateSpace) -> None:
        self.space, self.fitter = space, PathFitter(space.chain)
        self.theta = np.zeros(0, space.dtype)
        self._twists = jax.jit(self._around)

    def fit(self, args: Any) -> Moves | None:
        """The twists around the most probable path that the fit finds; None if it finds none."""
        fit = self.fitter.affine(self.theta, args)
        return self._twists(fit.path, args) if np.isfinite(fit.log_evidence) else None

    def _around(self, path: Moves, args: Any) -> Moves:
        chain = self.space.chain(self.theta, args)
        last = chain.step(chain.length - 1, path.steps.before[-1], path.steps.noise[-1]).state
        rules, _, futures = plan_ahead(chain, last, path)
        return Moves(*(Twist(rule, *future) for rule, future in zip(rules, futures, strict=True)))


def fit_twists(space: StateSpace, args: Any) -> Moves | None:
    """None where the chain has discrete latents or no derivatives, or the fit fails."""
    if any(site.discrete for site in space.sites):
        return None
    try:
        return space.kernels.setdefault("twister", Twister(space)).fit(args)
    except NO_DERIVATIVE:
        return None
