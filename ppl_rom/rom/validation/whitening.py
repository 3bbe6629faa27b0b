"""A preconditioner for an array of unknowns, from random gradients whose covariance is the curvature.

That covariance is taken as a Kronecker product with one factor for each axis. For weights (k, F) that
multiply features, the factors are the roll-outs' sensitivity to each mode, and the features' Gram matrix.
"""

from math import prod
from typing import NamedTuple

import numpy as np

LONGEST_AXIS = 1500  # longer ones are only rescaled
DAMPING = 1e-3  # of correlation matrices
FEWEST_PROBES, MOST_PROBES = 16, 128


def probes_needed(shape: tuple[int, ...]) -> int:
    """Count the random gradients that give about three samples for each dimension of a Kronecker factor."""
    longest = max((size for size in shape if size <= LONGEST_AXIS), default=1)
    return int(np.clip(3 * longest**2 // max(prod(shape), 1), FEWEST_PROBES, MOST_PROBES))


class Whitening(NamedTuple):
    """A preconditioner for one array of unknowns, with one Kronecker factor for each of its axes.

    It is a linear map from coordinates in which the objective's curvature is about the identity.
    """

    factors: list[np.ndarray]  # for each axis a matrix, or a vector that is its diagonal
    gain: float = 1.0

    @classmethod
    def of(cls, probes: np.ndarray) -> "Whitening":
        """Fit the preconditioner to random gradients (count, *shape) whose covariance is the curvature."""
        factors = []
        for axis in range(1, probes.ndim):
            rows = np.moveaxis(probes, axis, 0).reshape(probes.shape[axis], -1)
            lengths = np.linalg.norm(rows, axis=1)
            factor = np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)
            if len(rows) <= LONGEST_AXIS:
                rows = rows * factor[:, None]
                values, axes = np.linalg.eigh(rows @ rows.T)
                unsampled = (len(rows) / rows.shape[1]) ** 4  # with few samples, small eigenvalues are chance
                factor = factor[:, None] * axes / np.sqrt(values + DAMPING + unsampled)
            factors.append(factor)
        whitened = [cls(factors).pull(each) for each in probes[:FEWEST_PROBES]]
        variance = np.square(whitened).mean()
        return cls(factors, 1 / np.sqrt(variance) if variance > 0 else 0.0)

    def push(self, whitened: np.ndarray) -> np.ndarray:
        """Turn a step in whitened coordinates into the change of the array."""
        return self._apply([factor.T for factor in self.factors], whitened)

    def pull(self, gradient: np.ndarray) -> np.ndarray:
        """Turn a gradient in the array's entries into the gradient in whitened coordinates."""
        return self._apply(self.factors, gradient)

    def _apply(self, factors: list[np.ndarray], array: np.ndarray) -> np.ndarray:
        """Multiply each axis of `array` by its factor, and the whole by `gain`."""
        for factor in factors:  # each turn takes the first axis and leaves it last
            array = np.moveaxis(array, 0, -1)
            array = array @ factor if factor.ndim == 2 else array * factor
        return self.gain * array
