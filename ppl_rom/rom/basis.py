"""A reduced basis, in the state's own units."""

import operator
from dataclasses import dataclass
from typing import cast

import numpy as np

from ppl_rom.types import Array, SameArray


def product(left: SameArray, right: Array) -> SameArray:
    """Compute ``left @ right`` in NumPy or in JAX, where an accelerator would otherwise round the factors."""
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        return cast(SameArray, left @ right)
    from ppl_rom.device import precise

    return precise(operator.matmul)(left, right)


@dataclass(frozen=True)
class Basis:
    """A reduced basis of k modes for states of n cells.

    A state x has the reduced state z = (x - center) encoderᵀ, and is approximated by center + z modes.

    Its methods work on NumPy and JAX arrays alike.
    """

    center: np.ndarray  # (n,)
    modes: np.ndarray  # (k, n), orthonormal in the inner product
    encoder: np.ndarray  # (k, n), the modes times the inner product's matrix

    def encode(self, states: SameArray) -> SameArray:
        """Project flat states (..., cells) on the basis, giving reduced states (..., modes)."""
        return cast(SameArray, product(states - self.center, self.encoder.T))

    def decode(self, reduced: SameArray) -> SameArray:
        """Reconstruct flat states (..., cells) from reduced states (..., modes)."""
        return cast(SameArray, product(reduced, self.modes) + self.center)

    def truncate(self, rank: int) -> "Basis":
        """Keep the first `rank` modes."""
        return Basis(self.center, self.modes[:rank], self.encoder[:rank])
