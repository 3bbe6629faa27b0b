"""Keep a fit from giving up a hard tail.

KL(map ‖ target) charges little for mass that the map misses, and the map's own draws can't show it. So tail
points that earlier maps reached are kept, and a map pays a penalty for each one at which its density has
fallen far below the target's. That is the tail of KL(target ‖ map), and is zero for a good map.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ppl_rom.device import Condition, loop, namespace
from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.transport.triangular import Linearisation, TriangularMap
from ppl_rom.types import PyTree

_FREE_EXCESS = 0.5  # log(target / map) up to this costs nothing
_PRICE = 2.0
_MAX_MASS = 0.02  # of one point, since importance weights can be wild


class TailPoints(NamedTuple):
    """Points in the target's tails, which every later map must go on covering."""

    z: np.ndarray  # (N, dim)
    log_density: np.ndarray  # (N,), the target's
    log_mass: np.ndarray  # (N,), of the unnormalised target that each stands for

    @classmethod
    def none(cls, dim: int) -> "TailPoints":
        return cls(np.empty((0, dim)), np.empty(0), np.empty(0))

    def join(self, other: "TailPoints") -> "TailPoints":
        return TailPoints(*map(np.concatenate, zip(self, other, strict=True)))


class TailPenalty:
    """The penalty Σ mass · (e - log(1 + e)), over the tail points whose log(target / map) has an excess e."""

    def __init__(self, transport: TriangularMap, tails: TailPoints, log_evidence: float) -> None:
        x, log_det = transport.inverse(tails.z)
        excess = tails.log_density - log_evidence - standard_normal_log_density(x) - log_det - _FREE_EXCESS
        xp, missed, log_mass = namespace(excess), excess > 0, tails.log_mass
        if xp is np:
            x, excess, log_mass, missed = (part[missed] for part in (x, excess, log_mass, missed))
        self._map, self._missed = transport, missed
        self._x = xp.where(missed[:, None], x, 0)
        self._excess = xp.where(missed, excess, 0)
        self._mass = _PRICE * xp.exp(xp.minimum(log_mass - log_evidence, np.log(_MAX_MASS)))
        with np.errstate(invalid="ignore"):  # at a hard edge the excess is infinite, and the step is refused
            self.value = self._mass @ (self._excess - xp.log1p(self._excess))

    @cached_property
    def _jacobian(self) -> np.ndarray:
        """The derivatives ``(terms, missed)`` of the excess by the coefficients, with z held fixed."""
        if not len(self._x):
            return np.empty((len(self._map.terms), 0))
        xp, local = namespace(self._x), Linearisation(self._map, self._x)

        # The map's own score pulls back to -x. That system is triangular: each sweep settles a level.
        def sweep(state: PyTree) -> PyTree:
            sweeps, score, _ = state
            correction = (local.point_gradient(score) + self._x) / local.slope.T
            return sweeps + 1, score - correction, abs(correction).max()

        def unsettled(state: PyTree) -> Condition:
            sweeps, _, change = state
            return (sweeps < self._map.dim) & (change >= 1e-3)

        start = 0, -self._x / local.slope.T, np.inf
        _, score, _ = loop(xp, unsettled, sweep, start)
        return xp.where(self._missed, local.coefficient_gradient(score), 0)

    def gradient(self) -> np.ndarray:
        """Find the penalty's derivatives ``(terms,)`` by the map's coefficients."""
        return self._jacobian @ (self._mass * self._excess / (1 + self._excess))

    def curvature(self) -> np.ndarray:
        """Find Gauss-Newton's approximation ``(terms, terms)`` to the penalty's Hessian."""
        return self._jacobian * (self._mass / (1 + self._excess)) @ self._jacobian.T
