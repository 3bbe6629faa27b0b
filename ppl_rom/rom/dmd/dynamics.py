"""DMD's dynamics: a low-rank linear map, run on the reduced state (Héas and Herzet's ROM-2, equation 27)."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr

from ppl_rom.rom.basis import Basis, product
from ppl_rom.rom.dynamics import Stepper
from ppl_rom.rom.states import BatchLabels
from ppl_rom.types import Array, Arrays, PyTree


@dataclass(frozen=True)
class LinearDynamics:
    """DMD's step from the state x to the next one: x' - center = modesᵀ reader (x - center)."""

    basis: Basis
    reader: np.ndarray  # (k, n)

    @cached_property
    def matrix(self) -> np.ndarray:
        """The step of a reduced state z, (k, k): z' = matrix z."""
        return self.reader @ self.basis.modes.T

    def step(self, reduced: Array, params: Mapping | None, inputs: object) -> Array:
        _refuse(params, inputs)
        return product(reduced, self.matrix.T)

    def roll_out(
        self, reduced: np.ndarray, batch: BatchLabels, steps: int, params: Mapping | None, inputs: object
    ) -> np.ndarray:
        return powers(self.matrix, self.step(reduced, params, inputs), steps)

    def with_basis(self, basis: Basis) -> "LinearDynamics":
        """Keep the leading modes, which gives the optimal map of that rank at the same cut-off."""
        return LinearDynamics(basis, self.reader[: len(basis.modes)])

    def to_dataset(self) -> xr.Dataset:
        return xr.Dataset({"reader": (("mode", "cell"), self.reader)})


@dataclass(frozen=True)
class FactoredMap:
    """DMD's step x' = writerᵀ reader x on a subspace's coordinates x, whose factors gradients can tune."""

    operators: Arrays  # "reader" and "writer", both (k, l)

    def step(self, reduced: Array, params: Mapping | None, inputs: object) -> Array:
        return product(product(reduced, self.operators["reader"].T), self.operators["writer"])

    def roll_out(self, reduced: np.ndarray, batch: BatchLabels, steps: int, *_: object) -> np.ndarray:
        reader, writer = self.operators["reader"], self.operators["writer"]
        return powers(reader @ writer.T, reduced @ reader.T, steps) @ writer


def follow(
    dynamics: Stepper, basis: Basis, states: np.ndarray, batch: BatchLabels, steps: int, *forcing: PyTree
) -> np.ndarray:
    """Forecast reduced states (B, steps, k) from full `states` (B, n). `forcing` is the params and inputs.

    DMD's first step reads the whole state. Any other model starts from its projection on the basis.
    """
    if not isinstance(dynamics, LinearDynamics):
        return dynamics.roll_out(basis.encode(states), batch, steps, *forcing)
    _refuse(*forcing)
    return powers(dynamics.matrix, (states - basis.center) @ dynamics.reader.T, steps)


def powers(matrix: np.ndarray, first: Array, steps: int) -> np.ndarray:
    """Give the path (B, steps, k) that begins with `first` (B, k) and applies `matrix` at each later step."""
    path = np.empty((len(first), steps, len(matrix)))
    path[:, 0] = first
    for step in range(1, steps):
        path[:, step] = path[:, step - 1] @ matrix.T
    return path


def spectrum(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the complex eigenvalues (k,) by falling modulus, and their eigenvectors as rows of unit norm."""
    values, vectors = np.linalg.eig(matrix)
    order = np.lexsort((-values.imag, -np.abs(values)))
    return values[order].astype(complex), vectors[:, order].T.astype(complex)


def _refuse(params: Mapping | None, inputs: object) -> None:
    if params is not None or inputs is not None:
        raise ValueError(
            "This DMD model takes no params or inputs. Name them when you build it, as in "
            "build_rom(..., params=['nu']), or build a Galerkin one with model=."
        )
