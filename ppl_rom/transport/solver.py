"""Minimise KL(T♯ρ ‖ π) = log Z - E[ℓ] over a triangular map's coefficients, where ℓ is the log weight.

The objective is λ log Ẑ - mean ℓ, where Ẑ is the mean of exp ℓ over the same points. Far from the optimum Ẑ
is too noisy to use, so λ = 0, and the steps are quasi-Newton. Near it λ tends to 1, and the steps are
Gauss-Newton. The two sampling errors then cancel: the objective is about ½ Var ℓ, and zero at an exact map
whatever the points. With λ = 1 throughout, a map could lower it by shrinking onto a part of the target.
"""

from functools import cached_property

import numpy as np

from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.transport.points import Points
from ppl_rom.transport.quality import HostDensity
from ppl_rom.transport.triangular import Linearisation, TriangularMap

_MEMORY = 6  # secant pairs
_EXACT = 1e-13  # a divergence that is only rounding error
_MAX_SLOPE_STEP = 0.5  # in a coefficient of h: longer steps can jump across h = 0, to a poor local minimum


class Trial:
    """A map on the training points, for one batch of gradients. Points of no density get no weight."""

    def __init__(self, transport: TriangularMap, target: HostDensity, points: Points) -> None:
        self.map, self.target, self.points = transport, target, points
        self._local = Linearisation(transport, points.x)
        values, self._gradient = target.value_and_grad(self._local.z)
        self.inside = np.isfinite(values)
        share = points.weights[self.inside].sum()
        self.weights = self.inside * points.weights / (share or 1)
        if not share:
            self.errors, self.divergence, self._log_evidence, self._waste = self.weights, np.inf, 0.0, 0.0
            return
        log_weights = values + self._local.log_det - standard_normal_log_density(points.x)
        peak = log_weights.max()
        log_evidence = peak + np.log(self.weights @ np.exp(log_weights - peak))
        self.errors = np.where(self.inside, log_weights - log_evidence, 0)
        self.divergence = float(self.weights @ (np.expm1(self.errors) - self.errors))
        self._log_evidence, self._waste = log_evidence + np.log(share), -np.log(share)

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
        return (self._local.point_gradient(self._gradient) + self.points.x) * self.inside[:, None]

    def loss(self, trust: float) -> float:
        return self.divergence + self._waste - (1 - trust) * self._log_evidence

    def gradient(self, trust: float) -> np.ndarray:
        return self.jacobian @ (self.weights * (trust * np.expm1(self.errors) + trust - 1))

    def curvature(self, trust: float) -> np.ndarray:
        """The Gauss-Newton matrix of reweighted least squares, in which very low weights count linearly."""
        errors = np.where(self.errors == 0, 1e-20, self.errors if trust else self.errors.clip(max=-1e-20))
        weights = self.weights * np.expm1(errors) / errors
        centre = self.jacobian @ weights / weights.sum() if trust else np.zeros(len(self.jacobian))
        scaled = (self.jacobian - centre[:, None]) * np.sqrt(weights)
        matrix = scaled @ scaled.T
        return matrix + np.diag(1e-6 * np.diag(matrix) + 1e-9)


def minimise(trial: Trial, max_steps: int, precision: float) -> Trial:
    """Step until the next step promises to gain less than `precision` times min(divergence, 1)."""
    pairs: list[tuple[np.ndarray, np.ndarray]] = []
    for _ in range(max_steps):
        if not _EXACT < trial.divergence < np.inf:
            break
        trust = trial.trust
        with np.errstate(over="ignore", invalid="ignore"):
            gradient, curvature = trial.gradient(trust), trial.curvature(trust)
        if not np.isfinite(curvature).all():
            break
        step = -_solve(curvature, [] if trust else pairs, gradient)
        if -gradient @ step / 2 < precision * min(trial.divergence, 1):
            break
        better = _line_search(trial, step, gradient, trust)
        if better is None:
            break
        moved = better.map.coefficients - trial.map.coefficients
        if not trust and moved @ (change := better.gradient(trust) - gradient) > 0:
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
        other = Trial(TriangularMap(terms, start + length * step), trial.target, trial.points)
        if other.loss(trust) < trial.loss(trust) + 0.01 * length * gradient @ step:
            return other
    return None
