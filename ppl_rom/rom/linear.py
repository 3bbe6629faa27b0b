"""The paper's ROM-2: a rank-k linear map, run in k dimensions (27)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from ppl_rom.rom.basis import Basis


@dataclass(frozen=True)
class LinearDynamics:
    """x' - center = modesᵀ reader (x - center)."""

    basis: Basis
    reader: np.ndarray  # (k, n)

    @cached_property
    def matrix(self) -> np.ndarray:
        """(k, k): z' = matrix z."""
        return self.reader @ self.basis.modes.T

    def step(self, reduced: Any, params: Any, inputs: Any) -> Any:
        _refuse(params, inputs)
        return reduced @ self.matrix.T

    def roll_out(self, states: np.ndarray, batch: Any, steps: int, params: Any, inputs: Any) -> np.ndarray:
        """(B, n) to (B, steps, k). The first step reads the whole state, not its projection."""
        _refuse(params, inputs)
        return powers(self.matrix, (states - self.basis.center) @ self.reader.T, steps)

    def spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """Eigenvalues (k,) by falling modulus, and eigenvectors (k, n) of unit norm."""
        values, vectors = np.linalg.eig(self.matrix)
        order = np.lexsort((-values.imag, -np.abs(values)))
        return values[order].astype(complex), vectors[:, order].T.astype(complex) @ self.basis.modes

    def with_basis(self, basis: Basis) -> "LinearDynamics":
        """On the leading modes, which is the optimal map of that rank at the same cut-off."""
        return LinearDynamics(basis, self.reader[: len(basis.modes)])

    def to_dataset(self) -> xr.Dataset:
        return xr.Dataset({"reader": (("mode", "cell"), self.reader)})


def powers(matrix: np.ndarray, first: np.ndarray, steps: int) -> np.ndarray:
    """(B, steps, k): `first`, then `matrix` applied again and again."""
    path = np.empty((len(first), steps, len(matrix)))
    path[:, 0] = first
    for step in range(1, steps):
        path[:, step] = path[:, step - 1] @ matrix.T
    return path


def _refuse(params: Any, inputs: Any) -> None:
    if params is not None or inputs is not None:
        raise ValueError("A DMD model takes no params or inputs. Build a Galerkin one, with model=.")
