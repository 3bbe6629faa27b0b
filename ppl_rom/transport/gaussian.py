"""The order-1 map: it takes N(0, I) to a Gaussian."""

from typing import Any, NamedTuple

import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform

from ppl_rom.device import Array, namespace, precise

LOG_TWO_PI = float(np.log(2 * np.pi))


def standard_normal_log_density(u: Any) -> Any:
    """log N(u; 0, I) over the last axis, for NumPy or JAX arrays."""
    return -(u.__array_namespace__().vecdot(u, u) + u.shape[-1] * LOG_TWO_PI) / 2


class Factor(NamedTuple):
    """A lower-triangular matrix L ``(d, d)`` and its inverse; or their diagonals ``(d,)``, if that is all."""

    matrix: Array
    inverse: Array

    @classmethod
    def diagonal(cls, widths: np.ndarray) -> "Factor":
        return cls(widths, 1 / widths)

    @property
    def is_dense(self) -> bool:
        return bool(self.matrix.ndim == 2)

    @property
    def log_det(self) -> Array:
        return namespace(self.matrix).log(self.matrix.diagonal() if self.is_dense else self.matrix).sum()

    def times(self, v: Array, power: int = 1, transposed: bool = False) -> Array:
        """L v or L⁻¹ v, over the last axis."""
        matrix = self.matrix if power > 0 else self.inverse
        if not self.is_dense:
            return v * matrix
        return v @ (matrix if transposed else matrix.T)


class Gaussian(Transform):
    """x = mean + L S u, with the symmetric S = I + V (diag(scales) - I) Vᵀ.

    The orthonormal columns of V = `directions` ``(d, r)`` have the standard deviations `scales` ``(r,)``, and
    all other directions have 1. With r = d this is any Gaussian; with r ≪ d nothing is d x d.
    L = `factor` is the identity by default. It serves where d is too large to find every direction.
    NumPy arrays in give NumPy arrays out, with no compilation.
    """

    domain = constraints.real_vector
    codomain = constraints.real_vector

    def __init__(self, mean: Any, directions: Any, scales: Any, *, factor: Factor | None = None) -> None:
        self.mean, self.directions, self.scales, self.factor = mean, directions, scales, factor

    @classmethod
    def standard(cls, mean: np.ndarray, factor: Factor | None = None) -> "Gaussian":
        """N(mean, I), or N(mean, L Lᵀ)."""
        return cls(mean, np.empty((len(mean), 0)), np.empty(0), factor=factor)

    @classmethod
    def from_factor(cls, mean: np.ndarray, factor: np.ndarray) -> "Gaussian":
        """N(mean, factor factorᵀ), for a factor ``(d, d or more)``."""
        directions, scales, _ = namespace(factor).linalg.svd(factor, full_matrices=False)
        return cls(mean, directions, scales)

    @property
    def dim(self) -> int:
        return self.directions.shape[0]

    @property
    def log_det(self) -> Any:
        log_det = self.scales.__array_namespace__().log(self.scales).sum()
        return log_det + self.factor.log_det if self.factor else log_det

    def centred_at(self, mean: Array) -> "Gaussian":
        return Gaussian(mean, self.directions, self.scales, factor=self.factor)

    @precise
    def stretch(self, v: Any, power: int = 1) -> Any:
        """Over the last axis, L S v or its inverse for a `power` of ±1; the covariance's for ±2."""
        if not self.factor:
            return self._along_directions(v, power)
        if power > 0:
            v = self.factor.times(v, transposed=True) if power == 2 else v
            return self.factor.times(self._along_directions(v, power))
        u = self._along_directions(self.factor.times(v, -1), power)
        return self.factor.times(u, -1, transposed=True) if power == -2 else u

    @precise
    def pull(self, gradient: Any) -> Any:
        """(L S)ᵀ gradient: a gradient in x, as one in u."""
        gradient = self.factor.times(gradient, transposed=True) if self.factor else gradient
        return self._along_directions(gradient, 1)

    def _along_directions(self, v: Any, power: int) -> Any:
        """S^power v."""
        if self.factor and not len(self.scales):
            return v
        along = v @ self.directions
        if len(self.scales) == self.dim:  # the general form would lose tiny scales to cancellation
            return (along * self.scales**power) @ self.directions.T
        return v + (along * (self.scales**power - 1)) @ self.directions.T

    def cholesky(self) -> np.ndarray:
        """The covariance's Cholesky factor ``(d, d)``: the same Gaussian as a triangular map."""
        upper: Any = np.linalg.qr(self.stretch(np.eye(self.dim)), mode="r")
        return upper.T * np.sign(np.diag(upper))

    def log_prob(self, x: Any) -> Any:
        """The log density at x ``(..., d)``."""
        return standard_normal_log_density(self._inverse(x)) - self.log_det

    def __call__(self, x: Any) -> Any:
        return self.mean + self.stretch(x)

    def _inverse(self, y: Any) -> Any:
        return self.stretch(y - self.mean, -1)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        return x.__array_namespace__().zeros_like(x[..., 0]) + self.log_det

    def tree_flatten(self) -> tuple[Any, Any]:
        names = "mean", "directions", "scales", "factor"
        return tuple(getattr(self, name) for name in names), (names, {})
