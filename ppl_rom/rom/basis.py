"""A reduced basis, in the state's own units."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_rom.rom.subspace.subspace import Subspace


def product(left: Any, right: Any) -> Any:
    """left @ right, in NumPy or in JAX, where an accelerator would otherwise round the factors."""
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        return left @ right
    from ppl_rom.device import precise

    return precise(operator.matmul)(left, right)


@dataclass(frozen=True)
class Basis:
    """x ≈ center + z modes, with z = (x - center) encoderᵀ. Works on NumPy and JAX arrays alike."""

    center: np.ndarray  # (n,)
    modes: np.ndarray  # (k, n), orthonormal in the inner product
    encoder: np.ndarray  # (k, n), the modes times the inner product's matrix

    @classmethod
    def spanning(cls, subspace: Subspace, axes: np.ndarray) -> "Basis":
        """From orthonormal rows of coordinates, (k, l)."""
        geometry, vectors = subspace.snapshots.geometry, subspace.lift(axes)
        center = np.zeros(vectors.shape[1]) if geometry.center is None else geometry.center
        return cls(center, geometry.directions(vectors), geometry.functionals(vectors))

    @classmethod
    def within(cls, axes: np.ndarray) -> "Basis":
        """For states that are themselves coordinates of a subspace."""
        return cls(np.zeros(axes.shape[1]), axes, axes)

    def encode(self, states: Any) -> Any:
        return product(states - self.center, self.encoder.T)

    def decode(self, reduced: Any) -> Any:
        return product(reduced, self.modes) + self.center

    def truncate(self, rank: int) -> "Basis":
        return Basis(self.center, self.modes[:rank], self.encoder[:rank])
