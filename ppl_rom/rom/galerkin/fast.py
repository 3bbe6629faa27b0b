"""A Galerkin model whose step needs neither the program nor any array of the state's size."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from ppl_rom.program.dynamics import ProgramStep
from ppl_rom.rom.basis import Basis
from ppl_rom.rom.forcing import arrange, known_values, overridden
from ppl_rom.rom.galerkin.exact import GalerkinDynamics
from ppl_rom.rom.galerkin.fast_step import FastStep
from ppl_rom.rom.states import BatchLabels, StateLayout
from ppl_rom.types import Array, Model

_compiled_step = jax.jit(FastStep.__call__)


@dataclass(frozen=True)
class FastDynamics:
    """Dynamics that take a `FastStep` where it holds, and otherwise fall back on the `exact` projection.

    The program's stored arguments are part of the weights, so it doesn't hold where `params` changes one.
    Nor does it for a roll-out that leaves the box in which interpolated terms are `trusted`.
    """

    form: FastStep
    operators: dict[str, Array]  # "weights" stands in for those of `form`, so that refinement can move them
    exact: GalerkinDynamics
    trusted: np.ndarray | None = None  # (2, k + K): the least and the most of each of (z, known)

    @classmethod
    def of(cls, form: FastStep, exact: GalerkinDynamics, trusted: np.ndarray | None = None) -> "FastDynamics":
        """Make the dynamics with the step's own weights."""
        return cls(form, {"weights": form.weights}, exact, trusted)

    @property
    def transition(self) -> ProgramStep:
        return self.exact.transition

    def step(self, reduced: Array, params: Mapping | None, inputs: object) -> Array:
        """Step reduced states (..., k) once. JAX may trace it."""
        if self._needs_program(params):
            return self.exact.step(reduced, params, inputs)
        shape = reduced.shape[:-1]
        batch = BatchLabels(tuple(range(len(shape))), shape, {})
        given = arrange(self.transition, batch, None, params, inputs, jnp)
        known = known_values(self.transition, *given, prod(shape), None, jnp)
        if not shape:
            return _compiled_step(self._step, reduced.astype(float), known[0])
        columns = reduced.reshape(prod(shape), reduced.shape[-1]).T
        return _compiled_step(self._step, columns.astype(float), known.T).T.reshape(reduced.shape)

    def roll_out(
        self, reduced: np.ndarray, batch: BatchLabels, steps: int, params: Mapping | None, inputs: object
    ) -> np.ndarray:
        """Follow reduced states (B, k) for `steps` steps, to give (B, steps, k)."""
        if self._needs_program(params):
            return self.exact.roll_out(reduced, batch, steps, params, inputs)
        transition, merged = self.transition, self.form.merged
        given = arrange(transition, batch, steps, params, inputs, np)
        known = known_values(transition, *given, len(reduced), steps if transition.inputs else 1, np)
        step = self._unmerged if merged and steps > merged.horizon else self._step
        path = step.roll_out(reduced, known, steps)
        if self.trusted is None:
            return path
        of_states, of_known = np.hsplit(self.trusted, [reduced.shape[1]])
        inside = _within(of_states, reduced[:, None]) & _within(of_states, path) & _within(of_known, known)
        if not inside.all() and transition.model is None:
            warnings.warn(
                f"{np.sum(~inside)} of {len(inside)} roll-outs reach states or parameters far from the "
                "draws', where the ROM's interpolated terms may be wrong. After load_rom(path, model=...), "
                "such roll-outs take the program's own step.",
                stacklevel=3,
            )
        elif not inside.all():
            path[~inside] = self.exact.roll_out(reduced, batch, steps, params, inputs)[~inside]
        return path

    def with_basis(self, basis: Basis) -> "FastDynamics":
        """Restrict the dynamics to `basis`, which holds the leading modes."""
        dropped = np.s_[len(basis.modes) : len(self.form.weights)]
        trusted = None if self.trusted is None else np.delete(self.trusted, dropped, axis=1)
        return self.of(self._step.truncate(len(basis.modes)), self.exact.with_basis(basis), trusted)

    def to_dataset(self) -> xr.Dataset:
        """Give what a file must hold of the dynamics, the exact projection's parts included."""
        saved = self.exact.to_dataset().merge(self._step.to_dataset(), combine_attrs="no_conflicts")
        return saved if self.trusted is None else saved.assign(trusted=(("bound", "bounded"), self.trusted))

    @cached_property
    def _step(self) -> FastStep:
        return replace(self.form, weights=self.operators["weights"])

    @cached_property
    def _unmerged(self) -> FastStep:
        return replace(self._step, merged=None)

    def _needs_program(self, params: Mapping | None) -> bool:
        """Tell whether `params` changes a value that is built into the weights."""
        names = overridden(self.transition, params)
        if names and self.transition.model is None:
            raise ValueError(
                f"The values of {names} are part of this ROM's operators. Others take the program's own "
                "step: use load_rom(path, model=...)."
            )
        return bool(names)


def load_dynamics(
    saved: xr.Dataset, layout: StateLayout, basis: Basis, model: Model | None
) -> GalerkinDynamics | FastDynamics:
    """Read what the `to_dataset` of any Galerkin model gave."""
    exact = GalerkinDynamics.from_dataset(saved, layout, basis, model)
    if "fast_step" not in saved.attrs:
        return exact
    form = FastStep.from_dataset(saved, len(basis.modes), exact.full_step.sizes.sum())
    return FastDynamics.of(form, exact, saved["trusted"].values if "trusted" in saved else None)


def _within(box: np.ndarray, series: np.ndarray) -> np.ndarray:
    """Tell which of the series (B, T, m) stay between the two rows of `box` (2, m)."""
    return ((box[0] <= series) & (series <= box[1])).all(axis=(1, 2))
