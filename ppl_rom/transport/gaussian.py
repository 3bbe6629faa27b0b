"""The Gaussian as a map from N(0, I), in forms that need no d x d matrix where the dimension d is large."""

from typing import NamedTuple

import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform

from ppl_rom.device import namespace, precise
from ppl_rom.types import Array, PyTree, SameArray

LOG_TWO_PI = float(np.log(2 * np.pi))


def standard_normal_log_density(u: SameArray) -> SameArray:
    """Evaluate log N(u; 0, I) over the last axis, for NumPy or JAX arrays."""
    return -(u.__array_namespace__().vecdot(u, u) + u.shape[-1] * LOG_TWO_PI) / 2


def upper_root(matrix: SameArray) -> SameArray:
    """For a matrix M, find the upper trapezoidal R with RᵀR = MᵀM and no negative entry on its diagonal."""
    xp = namespace(matrix)
    root = xp.linalg.qr(matrix, mode="r")
    return root * xp.where(xp.diag(root) < 0, -1, 1)[:, None]


class Factor(NamedTuple):
    """A covariance's lower-triangular factor L ``(d, d)``, and its inverse.

    If L is diagonal, only the two diagonals ``(d,)`` are stored.
    """

    matrix: np.ndarray
    inverse: np.ndarray

    @classmethod
    def diagonal(cls, widths: np.ndarray) -> "Factor":
        return cls(widths, 1 / widths)

    @property
    def is_dense(self) -> bool:
        return self.matrix.ndim == 2

    @property
    def dense(self) -> np.ndarray:
        """The triangular factor as a full matrix ``(d, d)``, even if only its diagonal is stored."""
        return self.matrix if self.is_dense else np.diag(self.matrix)

    def times(self, v: SameArray, power: int = 1, transposed: bool = False) -> SameArray:
        """Multiply the last axis of v by this factor, by its inverse if `power` is -1, or by a transpose."""
        matrix = self.matrix if power > 0 else self.inverse
        matrix = matrix if transposed else matrix.T
        return v @ matrix if self.is_dense else v * matrix  # type: ignore[return-value]


class Gaussian(Transform):
    """The map x = mean + L S u from N(0, I) to a Gaussian, with S = I + V (diag(scales) - I) Vᵀ.

    The orthonormal columns of V = `directions` ``(d, r)`` have the standard deviations `scales` ``(r,)``, and
    all other directions have 1. With r = d this is any Gaussian; with r ≪ d nothing is d x d.
    L = `factor` is the identity by default. It serves where d is too large to find every direction.
    NumPy arrays in give NumPy arrays out, with no compilation.
    """

    domain = codomain = constraints.real_vector

    def __init__(
        self, mean: np.ndarray, directions: np.ndarray, scales: np.ndarray, *, factor: Factor | None = None
    ) -> None:
        self.mean, self.directions, self.scales, self.factor = mean, directions, scales, factor

    @classmethod
    def standard(cls, mean: np.ndarray, factor: Factor | None = None) -> "Gaussian":
        """Make N(mean, I), or N(mean, L Lᵀ) for the `factor` L."""
        return cls(mean, np.empty((len(mean), 0)), np.empty(0), factor=factor)

    @classmethod
    def from_factor(cls, mean: np.ndarray, factor: np.ndarray) -> "Gaussian":
        """Make N(mean, factor factorᵀ), for a factor ``(d, d or more)``."""
        directions, scales, _ = namespace(factor).linalg.svd(factor, full_matrices=False)
        return cls(mean, directions, scales)

    @property
    def dim(self) -> int:
        return self.directions.shape[0]

    @property
    def log_det(self) -> float:
        """The log-determinant of the map from N(0, I), which is half that of the covariance."""
        log_det = namespace(self.scales).log(self.scales).sum()
        if not self.factor:
            return log_det
        widths = self.factor.matrix.diagonal() if self.factor.is_dense else self.factor.matrix
        return log_det + namespace(widths).log(widths).sum()

    def centred_at(self, mean: np.ndarray) -> "Gaussian":
        """Make the Gaussian of the same covariance about another mean."""
        return Gaussian(mean, self.directions, self.scales, factor=self.factor)

    @precise
    def stretch(self, v: SameArray, power: int = 1) -> SameArray:
        """Multiply the last axis of v by the covariance's square root, or by the covariance if `power` is 2.

        The square root is the linear part of the map from N(0, I). The powers -1 and -2 give the inverses.
        """
        if not self.factor:
            return self._along_directions(v, power)
        if power > 0:
            v = self.factor.times(v, transposed=True) if power == 2 else v
            return self.factor.times(self._along_directions(v, power))
        u = self._along_directions(self.factor.times(v, -1), power)
        return self.factor.times(u, -1, transposed=True) if power == -2 else u

    @precise
    def pull(self, gradient: SameArray) -> SameArray:
        """Turn a gradient in the Gaussian's variables into one in its standard normal coordinates.

        This multiplies the last axis by the transpose of the covariance's square root.
        """
        gradient = self.factor.times(gradient, transposed=True) if self.factor else gradient
        return self._along_directions(gradient, 1)

    def _along_directions(self, v: SameArray, power: int) -> SameArray:
        """Scale the component of v along each of the `directions` by its entry of ``scales**power``."""
        if self.factor and not len(self.scales):
            return v
        along = v @ self.directions
        if len(self.scales) == self.dim:  # the general form would lose tiny scales to cancellation
            return (along * self.scales**power) @ self.directions.T
        return v + (along * (self.scales**power - 1)) @ self.directions.T

    def cholesky(self) -> np.ndarray:
        """Find the covariance's Cholesky factor ``(d, d)``: the same Gaussian, as a triangular map."""
        return upper_root(self.stretch(np.eye(self.dim))).T

    def log_prob(self, x: SameArray) -> SameArray:
        """Evaluate the log density at x ``(..., d)``."""
        return standard_normal_log_density(self._inverse(x)) - self.log_det  # type: ignore[return-value]

    def __call__(self, x: SameArray) -> SameArray:
        return self.mean + self.stretch(x)

    def _inverse(self, y: SameArray) -> SameArray:
        return self.stretch(y - self.mean, -1)  # type: ignore[return-value]

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: PyTree = None) -> Array:
        return namespace(x).zeros_like(x[..., 0]) + self.log_det

    def tree_flatten(self) -> tuple[PyTree, PyTree]:
        names = "mean", "directions", "scales", "factor"
        return tuple(getattr(self, name) for name in names), (names, {})
