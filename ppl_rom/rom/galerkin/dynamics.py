"""The dynamics of a Galerkin ROM: a fast reduced step where one holds, and otherwise the exact projection."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from ppl_rom.program.dynamics import ProgramStep
from ppl_rom.rom.basis import Basis, product
from ppl_rom.rom.forcing import Forcing, arrange, known_values, overridden
from ppl_rom.rom.galerkin.fast_step import FastStep, power_of_two_blocks
from ppl_rom.rom.galerkin.full_step import FullStep, ReferenceStep
from ppl_rom.rom.states import BatchLabels, StateLayout
from ppl_rom.types import Array, Model

_BLOCK_VALUES = 2**20  # full states are stepped in blocks of about this many numbers
_compiled_step = jax.jit(FastStep.__call__)


@dataclass(frozen=True)
class GalerkinDynamics:
    """The step z' = encode(f(decode(z))) + z C of a reduced state z, where f is the program's own step.

    This exact projection is Héas and Herzet's ROM-1 (equation 21), and costs as much as the full program. A
    `FastStep`, made of small precomputed operators, stands in for it if there is one. The exceptions are
    where `params` changes a stored argument of the program, which is part of that step's weights, and a
    roll-out that leaves the bounds `trusted`.

    Attributes:
        operators: what refinement may change. That is the "weights" of the fast step if there is one, and
            otherwise the "closure" C (k, k), a correction that starts at zero.
        form: the fast step as it was before any refinement.
        trusted: (2, k + K), the bounds on z and on the K parameters and inputs, within which interpolated
            terms hold.
    """

    basis: Basis
    operators: dict[str, Array]
    full_step: FullStep
    reference: ReferenceStep
    form: FastStep | None = None
    trusted: np.ndarray | None = None

    @property
    def transition(self) -> ProgramStep:
        return self.full_step.transition

    def with_fast_step(self, form: FastStep, trusted: np.ndarray | None = None) -> "GalerkinDynamics":
        """Return dynamics that run the cheap step `form` in place of the exact projection.

        `trusted` bounds the states, parameters and inputs at which its interpolated terms hold.
        """
        return replace(self, operators={"weights": form.weights}, form=form, trusted=trusted)

    def step(self, reduced: Array, params: Mapping | None, inputs: object) -> Array:
        """Step reduced states (..., k) once. JAX may trace it."""
        shape, fast = reduced.shape[:-1], self._fast_step_for(params)
        own, shared = arrange(self.transition, BatchLabels.unlabelled(shape), None, params, inputs, jnp)
        rows = reduced.reshape(prod(shape), reduced.shape[-1])
        if fast is None:
            self.full_step.require_pinned()
            after = self.full_step.batched(self.basis.decode(rows), own, shared)
            return self.basis.encode(after).reshape(reduced.shape) + product(reduced, self._closure)
        known = known_values(self.transition, own, shared, len(rows), None, jnp)
        if not shape:
            return _compiled_step(fast, reduced.astype(float), known[0])
        return _compiled_step(fast, rows.T.astype(float), known.T).T.reshape(reduced.shape)

    def roll_out(
        self, reduced: np.ndarray, batch: BatchLabels, steps: int, params: Mapping | None, inputs: object
    ) -> np.ndarray:
        """Follow reduced states (B, k) for `steps` steps, to give (B, steps, k)."""
        transition, fast = self.transition, self._fast_step_for(params)
        own, shared = arrange(transition, batch, steps, params, inputs, np)
        if fast is None:
            return self._roll_out_exactly(reduced, own, shared, steps)
        times = steps if transition.inputs else 1
        known = np.asarray(known_values(transition, own, shared, len(reduced), times, np))
        path = fast.roll_out(reduced, known, steps)
        if self.trusted is None:
            return path
        rank = reduced.shape[1]
        of_states, of_known = self.trusted[:, :rank], self.trusted[:, rank:]
        inside = _within(of_states, reduced[:, None]) & _within(of_states, path) & _within(of_known, known)
        if not inside.all() and transition.model is None:
            warnings.warn(
                f"{np.sum(~inside)} of {len(inside)} roll-outs reach states or parameters far from the "
                "draws', where the ROM's interpolated terms may be wrong. After load_rom(path, model=...), "
                "such roll-outs take the program's own step.",
                stacklevel=3,
            )
        elif not inside.all():
            path[~inside] = self._roll_out_exactly(reduced, own, shared, steps)[~inside]
        return path

    def with_basis(self, basis: Basis) -> "GalerkinDynamics":
        """Restrict the dynamics to `basis`, which holds the leading modes."""
        rank = len(basis.modes)
        smaller = replace(self, basis=basis, operators={"closure": self._closure[:rank, :rank]})
        if self._fast is None:
            return smaller
        dropped = np.s_[rank : len(self.basis.modes)]
        trusted = None if self.trusted is None else np.delete(self.trusted, dropped, axis=1)
        return smaller.with_fast_step(self._fast.truncate(rank), trusted)

    def to_dataset(self) -> xr.Dataset:
        """Give what a file must hold of the dynamics: no code, but enough to recognise the program."""
        saved = self.transition.to_dataset().assign(
            closure=(("mode_before", "mode_after"), self._closure),
            fills=("masked_cell", self.full_step.fills),
            signature=(("before_after", "cell"), self.reference.states),
            signature_forcing=("forcing", self.reference.known),
        )
        if self._fast:
            saved = saved.merge(self._fast.to_dataset(), combine_attrs="no_conflicts")
        if self.trusted is not None:
            saved["trusted"] = ("bound", "bounded"), self.trusted
        return saved

    @classmethod
    def from_dataset(
        cls, saved: xr.Dataset, layout: StateLayout, basis: Basis, model: Model | None
    ) -> "GalerkinDynamics":
        """Rebuild saved dynamics. A `model` must be the program that the ROM was built with."""
        full_step = FullStep(ProgramStep.from_dataset(saved, model), layout, saved["fills"].values)
        reference = ReferenceStep(saved["signature"].values, saved["signature_forcing"].values)
        if model is not None:
            try:
                if not full_step.reproduces(reference):
                    raise ValueError("its step gives another result.")
            except (TypeError, ValueError, IndexError) as error:
                message = f"`model` is not the program that this ROM was built with: {error}"
                raise ValueError(message) from error
            full_step.pin_callbacks(reference)
        rank = len(basis.modes)
        closure = saved["closure"].values if "closure" in saved else np.zeros((rank, rank))
        exact = cls(basis, {"closure": closure}, full_step, reference)
        if "fast_step" not in saved.attrs:
            return exact
        form = FastStep.from_dataset(saved, rank, full_step.sizes.sum())
        return exact.with_fast_step(form, saved["trusted"].values if "trusted" in saved else None)

    @cached_property
    def _fast(self) -> FastStep | None:
        return self.form and replace(self.form, weights=self.operators["weights"])

    @property
    def _closure(self) -> Array:
        rank = len(self.basis.modes)
        return np.zeros((rank, rank)) if self.form else self.operators["closure"]

    def _fast_step_for(self, params: Mapping | None) -> FastStep | None:
        """Give the precomputed step, unless there is none or `params` changes a value built into it."""
        if not self.form or not (names := overridden(self.transition, params)):
            return self._fast
        if self.transition.model is None:
            raise ValueError(
                f"The values of {names} are part of this ROM's operators. Others take the program's own "
                "step: use load_rom(path, model=...)."
            )
        return None

    def _roll_out_exactly(self, starts: np.ndarray, own: Forcing, shared: Forcing, steps: int) -> np.ndarray:
        """Roll out the exact projection. `own` has values for each start, and `shared` for all of them."""
        self.full_step.require_pinned()
        self.full_step.require_counters_in_range(self.reference.states[0], own, shared)
        path = np.empty((len(starts), steps, starts.shape[1]))
        for rows in power_of_two_blocks(len(starts), _BLOCK_VALUES // len(self.basis.center)):
            z, block = starts[rows], jax.tree.map(itemgetter(rows), own)
            for step in range(steps):
                now = block.at_step((slice(None), step)), shared.at_step(step)
                with np.errstate(over="ignore", invalid="ignore"):
                    after = np.asarray(self.full_step.batched(self.basis.decode(z), *now))
                    path[rows, step] = z = self.basis.encode(after) + z @ self._closure
        return path


def _within(box: np.ndarray, series: np.ndarray) -> np.ndarray:
    """Tell which of the series (B, T, m) stay between the two rows of `box` (2, m)."""
    least, most = box
    return ((least <= series) & (series <= most)).all(axis=(1, 2))
