"""What a ROM method adds to a basis: a map of reduced states from one time to the next."""

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np
import xarray as xr

from ppl_rom.rom.basis import Basis
from ppl_rom.rom.states import BatchLabels
from ppl_rom.types import Array, Arrays

# From the numbers (B,) of trajectories to their params {name: (B, ...)} and inputs {name: (B, T - 1, ...)}.
ForcingOf = Callable[[np.ndarray], tuple[dict, dict]]


def unforced(chosen: np.ndarray) -> tuple[Arrays, Arrays]:
    """Return empty parameters and inputs for the `chosen` trajectories, for dynamics that take neither."""
    return {}, {}


class Stepper(Protocol):
    """A map that advances a ROM's reduced states in time.

    Its methods take `params` and `inputs` as users give them, or None if there are none.
    """

    def step(self, reduced: Array, params: Mapping | None, inputs: object) -> Array:
        """Advance reduced states (..., modes) by one step. JAX can trace it."""

    def roll_out(
        self, reduced: np.ndarray, batch: BatchLabels, steps: int, params: Mapping | None, inputs: object
    ) -> np.ndarray:
        """Return the reduced states (starts, steps, modes) that follow those given, (starts, modes)."""


class Dynamics(Stepper, Protocol):
    """The dynamics that a ROM holds.

    One that takes parameters or inputs describes them in the attribute `transition`, a `ProgramStep`. A
    linear one has the attribute `matrix`, (k, k). For `refine=True` to work, it must be a frozen dataclass
    whose `step` is differentiable in the field `operators`, a dict of arrays.
    """

    def with_basis(self, basis: Basis) -> "Dynamics":
        """Return the same dynamics on `basis`, which holds the leading modes of the present one."""

    def to_dataset(self) -> xr.Dataset:
        """Return all that a saved ROM needs to rebuild these dynamics."""
