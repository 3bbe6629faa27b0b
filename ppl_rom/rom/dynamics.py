"""What each method adds to a basis."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import xarray as xr

from ppl_rom.rom.basis import Basis
from ppl_rom.rom.states import BatchLabels

# Trajectories' numbers (B,) to their params {name: (B, ...)} and inputs {name: (B, T - 1, ...)}.
ForcingOf = Callable[[np.ndarray], tuple[dict[str, Any], dict[str, Any]]]


class Predictor(Protocol):
    """A map of reduced states. `params` and `inputs` are as users give them, and None if there are none."""

    def roll_out(
        self, reduced: np.ndarray, batch: BatchLabels, steps: int, params: Any, inputs: Any
    ) -> np.ndarray:
        """Reduced states (B, k) to those that follow them, (B, steps, k)."""


class Stepper(Predictor, Protocol):
    def step(self, reduced: Any, params: Any, inputs: Any) -> Any:
        """One step of reduced states (..., k), traceable by JAX."""


class Dynamics(Stepper, Protocol):
    """One that takes params or inputs describes them in `transition`, a `program.dynamics.Transition`."""

    def with_basis(self, basis: Basis) -> "Dynamics":
        """The same dynamics on the leading modes."""

    def to_dataset(self) -> xr.Dataset:
        """What a file must hold of it."""


class Refinable(Stepper, Protocol):
    """A frozen dataclass whose `step` is differentiable in the field `operators`."""

    @property
    def operators(self) -> dict[str, Any]: ...
