"""Minimise KL(T♯ρ ‖ π) = log Z - E[ℓ] over a triangular map's coefficients, where ℓ is the log weight.

The objective is λ log Ẑ - mean ℓ, where Ẑ is the mean of exp ℓ over the same points. Far from the optimum Ẑ
is too noisy to use, so λ = 0, and the steps are quasi-Newton. Near it λ tends to 1, and the steps are
Gauss-Newton. The two sampling errors then cancel: the objective is about ½ Var ℓ, and zero at an exact map
whatever the points. With λ = 1 throughout, a map could lower it by shrinking onto a part of the target;
while λ > 0, the charge of `coverage` is added against that too.
"""

from functools import cached_property

import numpy as np

from ppl_rom.transport.coverage import Shortfall, Witnesses
from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.transport.points import Points
from ppl_rom.transport.quality import HostDensity
from ppl_rom.transport.triangular import Linearisation, TriangularMap

_MIN_STIFFNESS = 0.3
_MEMORY = 12  # secant pairs
_SECANT_LIMIT = 0.9  # above this λ, Gauss-Newton does better alone
_MAX_SLOPE_STEP = 0.5  # in a coefficient of h: longer steps can jump across h = 0, to a poor local minimum


class Trial:
    """A map on the training points, for one batch of the target's gradients.

    If some points have no density, the objective is that of the map cut down to the target's support.
    """

    def __init__(
        self, transport: TriangularMap, target: HostDensity, points: Points, witnesses: Witnesses
    ) -> None:
        self.map, self.target, self.points, self.witnesses = transport, target, points, witnesses
        self._local = Linearisation(transport, points.x)
        values, gradient = target.value_and_grad(self._local.z)
        self._values, self.inside = values, np.isfinite(values)
        # Points outside stand for the flow across the support's edge, with about the map's own score.
        self._gradient = np.where(self.inside[:, None], gradient, -points.x / self._local.slope.T)
        share = points.weights[self.inside].sum()
        self._all_weights = points.weights / (share or 1)
        self.weights = self.inside * self._all_weights
        self.errors, self.divergence, self._log_evidence = np.zeros_like(values), np.inf, 0.0
        if share:
            log_weights = values + self._local.log_det - standard_normal_log_density(points.x)
            peak = log_weights.max()
            level = peak + np.log(self.weights @ np.exp(log_weights - peak))
            self.errors = np.where(self.inside, log_weights - level, 0)
            self.divergence = float(self.weights @ (np.expm1(self.errors) - self.errors))
            self._log_evidence = level + np.log(share)

    def as_witnesses(self, count: int) -> Witnesses:
        """The `count` images of highest log weight."""
        rows = np.argsort(np.where(self.inside, -self.errors, np.inf))[: min(count, self.inside.sum())]
        log_mass = self._log_evidence + self.errors[rows] + np.log(self.weights[rows])
        return Witnesses(self._local.z[rows], self._values[rows], log_mass)

    @cached_property
    def shortfall(self) -> Shortfall:
        return Shortfall(self.map, self.witnesses, self._log_evidence)

    @property
    def trust(self) -> float:
        """λ: zero unless the importance weights are even enough to estimate Z and its gradient."""
        effective = 1 / np.sum((self.weights * np.exp(self.errors)) ** 2)
        return max(1 - self.divergence**0.5, 0) if effective > 1.5 * len(self.map.terms) else 0.0

    @cached_property
    def jacobian(self) -> np.ndarray:
        """``(terms, N)``: the derivatives of ℓ by the coefficients."""
        return self._local.coefficient_gradient(self._gradient)

    def residuals(self) -> np.ndarray:
        """``(N, dim)``: ∇ₓℓ, which is zero if the map is exact."""
        return self._local.point_gradient(self._gradient) + self.points.x

    def loss(self, trust: float) -> float:
        loss = self.divergence - (1 - trust) * self._log_evidence
        return loss + self.shortfall.value if trust and loss < np.inf else loss

    def gradient(self, trust: float) -> np.ndarray:
        gradient = self.jacobian @ (self._all_weights * (trust * np.expm1(self.errors) + trust - 1))
        return gradient + self.shortfall.gradient() if trust else gradient

    def curvature(self, trust: float) -> np.ndarray:
        """A positive definite stand-in for the Hessian."""
        matrix = np.zeros((len(self.map.terms),) * 2)
        if (doubt := (1 - trust) ** 2) > 1e-3:
            matrix += doubt * self._block_curvature()
        if trust:
            matrix += (1 - doubt) * self._gauss_newton() + self.shortfall.curvature()
        return matrix + np.diag(1e-6 * np.diag(matrix) + 1e-9)

    def _gauss_newton(self) -> np.ndarray:
        """That of reweighted least squares on ℓ, in which very low log weights count linearly."""
        errors = np.where(self.errors == 0, 1e-20, self.errors)
        weights = self.weights * np.expm1(errors) / errors
        scaled = (self.jacobian - (self.jacobian @ weights / weights.sum())[:, None]) * np.sqrt(weights)
        return scaled @ scaled.T

    def _block_curvature(self) -> np.ndarray:
        """The Hessian if each component stood alone, with the target's mean curvature by Stein's identity."""
        slope, component = self._local.slope.T, self.map.terms.component
        stiffness = (self.weights @ (-self._gradient * slope * self.points.x)).clip(_MIN_STIFFNESS)
        by_log_det = self._local.coefficient_gradient(np.zeros_like(slope))
        by_move = self._local.coefficient_gradient(np.sqrt(stiffness) / slope) - by_log_det
        scaled = np.hstack([by_move, by_log_det]) * np.tile(np.sqrt(self._all_weights), 2)
        matrix = np.zeros((len(component),) * 2)
        for k in range(self.map.dim):
            own = np.flatnonzero(component == k)
            block = scaled[own]
            matrix[own[:, None], own] = block @ block.T
        return matrix


def minimise(trial: Trial, tolerance: float, max_steps: int, precision: float) -> Trial:
    """Step until the next step promises to gain less than `precision` times min(divergence, 1).

    Below `tolerance`, go on only while the steps head for an exact map, and to a millionth of it at most.
    """
    pairs: list[tuple[np.ndarray, np.ndarray]] = []
    for _ in range(max_steps):
        if not 1e-6 * tolerance < trial.divergence < np.inf:
            break
        trust = trial.trust
        gradient = trial.gradient(trust)
        step = -_solve(trial.curvature(trust), pairs if trust < _SECANT_LIMIT else [], gradient)
        worthwhile = 0.25 if trial.divergence < tolerance else precision
        if -gradient @ step / 2 < worthwhile * min(trial.divergence, 1):
            break
        better = _line_search(trial, step, gradient, trust)
        if better is None:
            break
        moved = better.map.coefficients - trial.map.coefficients
        if moved @ (change := better.gradient(trust) - gradient) > 0:
            pairs = [*pairs, (moved, change)][-_MEMORY:]
        trial = better
    return trial


def _solve(
    curvature: np.ndarray, pairs: list[tuple[np.ndarray, np.ndarray]], vector: np.ndarray
) -> np.ndarray:
    """B⁻¹ vector, where B is `curvature` rescaled and updated by BFGS with (step, gradient change) pairs."""
    if not pairs:
        return np.linalg.solve(curvature, vector)
    shares = []
    for step, change in reversed(pairs):
        shares.append(step @ vector / (step @ change))
        vector = vector - shares[-1] * change
    step, change = pairs[-1]
    result, reply = np.linalg.solve(curvature, np.stack([vector, change], axis=1)).T
    result = result * (step @ change) / (change @ reply)
    for (step, change), share in zip(pairs, reversed(shares), strict=True):
        result = result + step * (share - change @ result / (step @ change))
    return result


def _line_search(trial: Trial, step: np.ndarray, gradient: np.ndarray, trust: float) -> Trial | None:
    terms, start = trial.map.terms, trial.map.coefficients
    step = step / max(1, np.abs(step[terms.part > 0]).max() / _MAX_SLOPE_STEP)
    for length in 0.3 ** np.arange(3 if trust else 6):
        other = Trial(
            TriangularMap(terms, start + length * step), trial.target, trial.points, trial.witnesses
        )
        if other.loss(trust) < trial.loss(trust) + 0.01 * length * gradient @ step:
            return other
    return None
