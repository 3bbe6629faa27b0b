"""The paper's ROM-2: a rank-k linear map, run in k dimensions (27)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from ppl_rom.rom.basis import Basis, product
from ppl_rom.rom.dynamics import Predictor
from ppl_rom.rom.states import BatchLabels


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
        return product(reduced, self.matrix.T)

    def roll_out(
        self, reduced: np.ndarray, batch: BatchLabels, steps: int, params: Any, inputs: Any
    ) -> np.ndarray:
        return powers(self.matrix, self.step(reduced, params, inputs), steps)

    def with_basis(self, basis: Basis) -> "LinearDynamics":
        """On the leading modes, which is the optimal map of that rank at the same cut-off."""
        return LinearDynamics(basis, self.reader[: len(basis.modes)])

    def to_dataset(self) -> xr.Dataset:
        return xr.Dataset({"reader": (("mode", "cell"), self.reader)})


@dataclass(frozen=True)
class FactoredMap:
    """u = writerᵀ reader on all l coordinates of a subspace, so that refinement moves the basis too."""

    operators: dict[str, Any]  # "reader" and "writer", both (k, l)

    def step(self, reduced: Any, params: Any, inputs: Any) -> Any:
        return product(product(reduced, self.operators["reader"].T), self.operators["writer"])

    def roll_out(
        self, reduced: np.ndarray, batch: BatchLabels, steps: int, params: Any, inputs: Any
    ) -> np.ndarray:
        reader, writer = self.operators["reader"], self.operators["writer"]
        return powers(reader @ writer.T, reduced @ reader.T, steps) @ writer


def follow(
    predictor: Predictor,
    basis: Basis,
    states: np.ndarray,
    batch: BatchLabels,
    steps: int,
    params: Any,
    inputs: Any,
) -> np.ndarray:
    """Full states (B, n) to the reduced ones that follow, (B, steps, k). DMD reads the whole first state."""
    if not isinstance(predictor, LinearDynamics):
        return predictor.roll_out(basis.encode(states), batch, steps, params, inputs)
    _refuse(params, inputs)
    return powers(predictor.matrix, (states - basis.center) @ predictor.reader.T, steps)


def powers(matrix: np.ndarray, first: np.ndarray, steps: int) -> np.ndarray:
    """(B, steps, k): `first`, then `matrix` applied again and again."""
    path = np.empty((len(first), steps, len(matrix)))
    path[:, 0] = first
    for step in range(1, steps):
        path[:, step] = path[:, step - 1] @ matrix.T
    return path


def spectrum(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Complex eigenvalues (k,) by falling modulus, and their eigenvectors in rows of unit norm."""
    values, vectors = np.linalg.eig(matrix)
    order = np.lexsort((-values.imag, -np.abs(values)))
    return values[order].astype(complex), vectors[:, order].T.astype(complex)


def _refuse(params: Any, inputs: Any) -> None:
    if params is not None or inputs is not None:
        raise ValueError(
            "This DMD model takes no params or inputs. Name them when you build it, as in "
            "build_rom(..., params=['nu']), or build a Galerkin one with model=."
        )
