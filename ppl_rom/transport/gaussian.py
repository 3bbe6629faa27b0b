"""The order-1 map: it takes N(0, I) to a Gaussian."""

from typing import Any

import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform

from ppl_rom.device import namespace, precise

LOG_TWO_PI = float(np.log(2 * np.pi))


def standard_normal_log_density(u: Any) -> Any:
    """log N(u; 0, I) over the last axis, for NumPy or JAX arrays."""
    return -(u.__array_namespace__().vecdot(u, u) + u.shape[-1] * LOG_TWO_PI) / 2


class Gaussian(Transform):
    """x = mean + S u, with the symmetric S = I + V (diag(scales) - I) Vᵀ.

    The orthonormal columns of V = `directions` ``(d, r)`` have the standard deviations `scales` ``(r,)``, and
    all other directions have 1. With r = d this is any Gaussian; with r ≪ d nothing is d x d.
    NumPy arrays in give NumPy arrays out, with no compilation.
    """

    domain = constraints.real_vector
    codomain = constraints.real_vector

    def __init__(self, mean: Any, directions: Any, scales: Any) -> None:
        self.mean, self.directions, self.scales = mean, directions, scales

    @classmethod
    def standard(cls, mean: np.ndarray) -> "Gaussian":
        """N(mean, I)."""
        return cls(mean, np.empty((len(mean), 0)), np.empty(0))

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
        return self.scales.__array_namespace__().log(self.scales).sum()

    @precise
    def stretch(self, v: Any, power: float = 1) -> Any:
        """S^power v, over the last axis."""
        along = v @ self.directions
        if len(self.scales) == self.dim:  # the general form would lose tiny scales to cancellation
            return (along * self.scales**power) @ self.directions.T
        return v + (along * (self.scales**power - 1)) @ self.directions.T

    def cholesky(self) -> np.ndarray:
        """The lower-triangular L ``(d, d)`` with L Lᵀ = S²: the same Gaussian as a triangular map."""
        upper: Any = np.linalg.qr(self.stretch(np.eye(self.dim)), mode="r")
        return upper.T * np.sign(np.diag(upper))

    def log_prob(self, x: Any) -> Any:
        """The log density of N(mean, S²) at x ``(..., d)``."""
        return standard_normal_log_density(self._inverse(x)) - self.log_det

    def __call__(self, x: Any) -> Any:
        return self.mean + self.stretch(x)

    def _inverse(self, y: Any) -> Any:
        return self.stretch(y - self.mean, -1)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        return x.__array_namespace__().zeros_like(x[..., 0]) + self.log_det

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.mean, self.directions, self.scales), (("mean", "directions", "scales"), {})
