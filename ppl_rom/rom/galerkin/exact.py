"""The paper's ROM-1 (21): z' = encode(f(decode(z))), where f is the step of the program's own scan."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from ppl_rom.program.dynamics import ProgramStep
from ppl_rom.rom.basis import Basis, product
from ppl_rom.rom.forcing import arrange
from ppl_rom.rom.galerkin.fast import FastDynamics
from ppl_rom.rom.galerkin.frozen import FullStep
from ppl_rom.rom.galerkin.polynomial import block_size, padded_blocks
from ppl_rom.rom.states import BatchLabels, StateLayout

BLOCK_VALUES = 2**20  # states are stepped in blocks of about this many numbers


@dataclass(frozen=True)
class GalerkinDynamics:
    """The exact projection, plus a linear closure z @ operators["closure"] that is zero until refined."""

    basis: Basis
    operators: dict[str, Any]
    full_step: FullStep
    signature: np.ndarray  # (2, n): a made-up state and its successor, by which to know the program again
    signature_forcing: np.ndarray  # the parameters and inputs of that step, flat

    @property
    def transition(self) -> ProgramStep:
        return self.full_step.transition

    def step(self, reduced: Any, params: Any, inputs: Any) -> Any:
        self.full_step.require_pinned()
        shape = reduced.shape[:-1]
        batch = BatchLabels(tuple(range(len(shape))), shape, {})
        own, shared = arrange(self.transition, batch, None, params, inputs, jnp)
        states = self.basis.decode(reduced.reshape(prod(shape), -1))
        after = self.basis.encode(self.full_step(states, own, shared)).reshape(reduced.shape)
        return after + product(reduced, self.operators["closure"])

    def roll_out(
        self, reduced: np.ndarray, batch: BatchLabels, steps: int, params: Any, inputs: Any
    ) -> np.ndarray:
        own, shared = arrange(self.transition, batch, steps, params, inputs, np)
        self.full_step.require_pinned()
        self.full_step.require_counters_in_range(self.signature[0], own, shared)
        starts, (count, rank) = reduced, reduced.shape
        path = np.empty((count, steps, rank))
        for rows in padded_blocks(count, block_size(count, BLOCK_VALUES // len(self.basis.center))):
            reduced, block = starts[rows], jax.tree.map(lambda values, rows=rows: values[rows], own)
            for step in range(steps):
                now = block.at_step((slice(None), step)), shared.at_step(step)
                with np.errstate(over="ignore", invalid="ignore"):
                    after = np.asarray(self.full_step(self.basis.decode(reduced), *now))
                    reduced = self.basis.encode(after) + reduced @ self.operators["closure"]
                path[rows, step] = reduced
        return path

    def with_basis(self, basis: Basis) -> "GalerkinDynamics":
        rank = len(basis.modes)
        return replace(self, basis=basis, operators={"closure": self.operators["closure"][:rank, :rank]})

    def to_dataset(self) -> xr.Dataset:
        return self.transition.to_dataset().assign(
            closure=(("mode_before", "mode_after"), self.operators["closure"]),
            fills=("masked_cell", self.full_step.fills),
            signature=(("before_after", "cell"), self.signature),
            signature_forcing=("forcing", self.signature_forcing),
        )

    @classmethod
    def from_dataset(
        cls, saved: xr.Dataset, layout: StateLayout, basis: Basis, model: Callable | None
    ) -> "GalerkinDynamics":
        full_step = FullStep(ProgramStep.from_dataset(saved, model), layout, saved["fills"].values)
        signature, forcing = saved["signature"].values, saved["signature_forcing"].values
        if model is not None:
            _require_same_program(full_step, signature, forcing)
        closure = saved["closure"].values if "closure" in saved else np.zeros(2 * basis.modes.shape[:1])
        return cls(basis, {"closure": closure}, full_step, signature, forcing)


def load_dynamics(
    saved: xr.Dataset, layout: StateLayout, basis: Basis, model: Callable | None
) -> GalerkinDynamics | FastDynamics:
    """Read what the `to_dataset` of any Galerkin model wrote."""
    exact = GalerkinDynamics.from_dataset(saved, layout, basis, model)
    return FastDynamics.from_dataset(saved, exact) if "fast_step" in saved.attrs else exact


def _require_same_program(full_step: FullStep, signature: np.ndarray, forcing: np.ndarray) -> None:
    problem = "`model` is not the program that this ROM was built with"
    try:
        same = full_step.repeats(signature, forcing)
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(f"{problem}: {error}") from error
    if not same:
        raise ValueError(f"{problem}: its step gives another result.")
    full_step.pin_callbacks(signature, forcing)
