"""A penalty that stops a fitted map from dropping a tail of the target that is hard to fit.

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
    """Points in the target's tails that earlier maps reached, and that later maps must go on covering."""

    z: np.ndarray  # (N, dim)
    log_density: np.ndarray  # (N,), the target's
    log_mass: np.ndarray  # (N,), of the unnormalised target that each stands for

    @classmethod
    def none(cls, dim: int) -> "TailPoints":
        return cls(np.empty((0, dim)), np.empty(0), np.empty(0))

    def join(self, other: "TailPoints") -> "TailPoints":
        return TailPoints(*map(np.concatenate, zip(self, other, strict=True)))


class TailPenalty:
    """A penalty on a map whose density is far below the target's at known points in the target's tails.

    It is proportional to Σ mass · (e - log(1 + e)), where mass is the target's probability that a point
    stands for, and e is the amount by which log(target / map) there exceeds a free allowance.
    """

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
        """The derivatives ``(terms, points)`` of log(target / map) by the map's coefficients.

        They are taken at the penalised tail points, which stay fixed in the target's space.
        """
        if not len(self._x):
            return np.empty((len(self._map.terms), 0))
        xp, local = namespace(self._x), Linearisation(self._map, self._x)

        # Solve for the gradient of the map's own log density, which pulls back to -x. That system is
        # triangular, so each sweep settles at least one more variable.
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
        """Find the derivatives ``(terms,)`` of the penalty for missed tails, by the map's coefficients."""
        return self._jacobian @ (self._mass * self._excess / (1 + self._excess))

    def curvature(self) -> np.ndarray:
        """Find the Gauss-Newton Hessian ``(terms, terms)`` of the penalty for missed tails."""
        return self._jacobian * (self._mass / (1 + self._excess)) @ self._jacobian.T
