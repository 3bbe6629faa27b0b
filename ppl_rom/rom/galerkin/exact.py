"""The exact Galerkin projection, which decodes a state, takes the program's step and encodes the result."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from ppl_rom.program.dynamics import ProgramStep
from ppl_rom.rom.basis import Basis, product
from ppl_rom.rom.forcing import arrange
from ppl_rom.rom.galerkin.fast_step import power_of_two_blocks
from ppl_rom.rom.galerkin.full_step import FullStep, ReferenceStep
from ppl_rom.rom.states import BatchLabels, StateLayout
from ppl_rom.types import Array, Model

_BLOCK_VALUES = 2**20  # states are stepped in blocks of about this many numbers


@dataclass(frozen=True)
class GalerkinDynamics:
    """The reduced step z' = encode(f(decode(z))) + z C, where f is the step of the program's own scan.

    C (k, k) is ``operators["closure"]``, a correction that is zero until the ROM is refined. This is the
    paper's ROM-1 (21). Each step costs as much as one of the full program.
    """

    basis: Basis
    operators: dict[str, Array]
    full_step: FullStep
    reference: ReferenceStep

    @property
    def transition(self) -> ProgramStep:
        return self.full_step.transition

    def step(self, reduced: Array, params: Mapping | None, inputs: object) -> Array:
        """Step reduced states (..., k) once. JAX may trace it."""
        self.full_step.require_pinned()
        shape = reduced.shape[:-1]
        batch = BatchLabels(tuple(range(len(shape))), shape, {})
        own, shared = arrange(self.transition, batch, None, params, inputs, jnp)
        states = self.basis.decode(reduced.reshape(prod(shape), -1))
        after = self.full_step.batched(states, own, shared)
        return self.basis.encode(after).reshape(reduced.shape) + product(reduced, self.operators["closure"])

    def roll_out(
        self, reduced: np.ndarray, batch: BatchLabels, steps: int, params: Mapping | None, inputs: object
    ) -> np.ndarray:
        """Follow reduced states (B, k) for `steps` steps, to give (B, steps, k)."""
        own, shared = arrange(self.transition, batch, steps, params, inputs, np)
        self.full_step.require_pinned()
        self.full_step.require_counters_in_range(self.reference.states[0], own, shared)
        path = np.empty((len(reduced), steps, reduced.shape[1]))
        for rows in power_of_two_blocks(len(reduced), _BLOCK_VALUES // len(self.basis.center)):
            z, block = reduced[rows], jax.tree.map(itemgetter(rows), own)
            for step in range(steps):
                now = block.at_step((slice(None), step)), shared.at_step(step)
                with np.errstate(over="ignore", invalid="ignore"):
                    after = np.asarray(self.full_step.batched(self.basis.decode(z), *now))
                    path[rows, step] = z = self.basis.encode(after) + z @ self.operators["closure"]
        return path

    def with_basis(self, basis: Basis) -> "GalerkinDynamics":
        """Restrict the dynamics to `basis`, which holds the leading modes."""
        rank = len(basis.modes)
        return replace(self, basis=basis, operators={"closure": self.operators["closure"][:rank, :rank]})

    def to_dataset(self) -> xr.Dataset:
        """Give what a file must hold of the dynamics: no code, but enough to recognise the program."""
        return self.transition.to_dataset().assign(
            closure=(("mode_before", "mode_after"), self.operators["closure"]),
            fills=("masked_cell", self.full_step.fills),
            signature=(("before_after", "cell"), self.reference.states),
            signature_forcing=("forcing", self.reference.known),
        )

    @classmethod
    def from_dataset(
        cls, saved: xr.Dataset, layout: StateLayout, basis: Basis, model: Model | None
    ) -> "GalerkinDynamics":
        """Read what `to_dataset` gave. A `model` must be the program that the ROM was built with."""
        full_step = FullStep(ProgramStep.from_dataset(saved, model), layout, saved["fills"].values)
        reference = ReferenceStep(saved["signature"].values, saved["signature_forcing"].values)
        if model is not None:
            try:
                if not full_step.reproduces(reference):
                    raise ValueError("its step gives another result.")
            except (TypeError, ValueError, IndexError) as error:
                raise ValueError(
                    f"`model` is not the program that this ROM was built with: {error}"
                ) from error
            full_step.pin_callbacks(reference)
        rank = len(basis.modes)
        closure = saved["closure"].values if "closure" in saved else np.zeros((rank, rank))
        return cls(basis, {"closure": closure}, full_step, reference)
