"""The paper's ROM-1 (21): z' = encode(f(decode(z))), where f is the step of the program's own scan."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax.experimental import checkify

from ppl_rom.device import precise
from ppl_rom.program.dynamics import Transition
from ppl_rom.program.graph import Graph
from ppl_rom.rom.basis import Basis, product
from ppl_rom.rom.forcing import Forcing, arrange, known_specs
from ppl_rom.rom.galerkin.fast import FastDynamics
from ppl_rom.rom.galerkin.polynomial import block_size, padded_blocks
from ppl_rom.rom.states import Batch, StateLayout

BLOCK_VALUES = 2**20  # states are stepped in blocks of about this many numbers


class FullStep:
    """The program's step on flat states (B, n). It knows no basis, so every rank shares its compilations."""

    def __init__(self, transition: Transition, layout: StateLayout, fills: np.ndarray) -> None:
        self.transition, self.layout, self.fills = transition, layout, fills
        self._compiled = jax.jit(jax.vmap(precise(self.single), in_axes=(0, 0, None)))
        self._index_errors = jax.jit(self._check_indices)

    def __call__(self, states: Any, own: Forcing, shared: Forcing) -> jax.Array:
        """`own` has a value for each state, and `shared` one for all."""
        return self._compiled(states, own, shared)

    def require_counters_in_range(self, state: np.ndarray, own: Forcing, shared: Forcing) -> None:
        """Refuse a roll-out that reads `forcing[t]` past its end, where JAX would repeat the last entry."""
        inputs = {**shared.inputs, **own.inputs}
        counters = [name for name, each in self.transition.inputs.items() if each.may_index]
        if not counters or not inputs[counters[0]].size:
            return
        first, common = jax.tree.map(lambda values: values[0], own).at_step(0), shared.at_step(0)

        def overruns(values: np.ndarray) -> bool:
            now = Forcing(first.params, first.inputs | dict(zip(counters, values, strict=True)))
            return self._index_errors(state, now, common).get() is not None

        table = np.stack(np.broadcast_arrays(*(inputs[name] for name in counters)), axis=-1)
        beyond = next(filter(overruns, np.unique(table.reshape(-1, len(counters)), axis=0)), None)
        if beyond is not None and not overruns(0 * beyond):  # otherwise the counters aren't the cause
            values = dict(zip(counters, beyond.tolist(), strict=True))
            raise ValueError(
                f"At the inputs {values}, the program's step indexes an array past its end. "
                "Predict fewer steps, or pass that array through the scan's xs."
            )

    def _check_indices(self, *args: Any) -> checkify.Error:
        step = Graph.trace(self.single, *args).select(lambda state: state)  # without the observations
        return checkify.checkify(lambda: step(*args), checkify.index_checks)()[0]

    def single(self, vector: jax.Array, own: Forcing, shared: Forcing) -> jax.Array:
        fields, state, filled = self.layout.fields, {}, 0
        for name, field in fields.items():
            state[name] = vector[field.columns]
            if field.masked:
                masked = np.isnan(field.template.values).ravel()
                cells = np.zeros(len(masked))
                cells[masked] = self.fills[filled : (filled := filled + int(masked.sum()))]
                state[name] = jnp.asarray(cells).at[field.live].set(state[name])
        params, inputs = {**shared.params, **own.params}, {**shared.inputs, **own.inputs}
        after = self.transition.step(state, params, inputs)
        return jnp.concatenate([after[n][f.live] if f.masked else after[n] for n, f in fields.items()])


@dataclass(frozen=True)
class GalerkinDynamics:
    """The exact projection, plus a linear closure z @ operators["closure"] that is zero until refined."""

    basis: Basis
    operators: dict[str, Any]
    full_step: FullStep
    signature: np.ndarray  # (2, n): a made-up state and its successor, by which to know the program again
    signature_forcing: np.ndarray  # the parameters and inputs of that step, flat

    @property
    def transition(self) -> Transition:
        return self.full_step.transition

    def step(self, reduced: Any, params: Any, inputs: Any) -> Any:
        shape = reduced.shape[:-1]
        batch = Batch(tuple(range(len(shape))), shape, {})
        own, shared = arrange(self.transition, batch, None, params, inputs, jnp)
        states = self.basis.decode(reduced.reshape(prod(shape), -1))
        after = self.basis.encode(self.full_step(states, own, shared)).reshape(reduced.shape)
        return after + product(reduced, self.operators["closure"])

    def roll_out(self, reduced: np.ndarray, batch: Batch, steps: int, params: Any, inputs: Any) -> np.ndarray:
        own, shared = arrange(self.transition, batch, steps, params, inputs, np)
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
        full_step = FullStep(Transition.from_dataset(saved, model), layout, saved["fills"].values)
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


def successor(full_step: FullStep, state: np.ndarray, flat_forcing: np.ndarray) -> np.ndarray:
    """One step of one state, with the required parameters and then the inputs laid end to end."""
    given, start = Forcing({}, {}), 0
    for part, name, spec in known_specs(full_step.transition):
        values = flat_forcing[start : (start := start + prod(spec.shape))]
        given[part][name] = values.reshape(spec.shape).astype(spec.dtype)
    after = full_step(state[None], Forcing({}, {}), given)
    return np.asarray(after, np.float64)[0]


def _require_same_program(full_step: FullStep, signature: np.ndarray, forcing: np.ndarray) -> None:
    problem = "`model` is not the program that this ROM was built with"
    try:
        found = successor(full_step, signature[0], forcing)
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(f"{problem}: {error}") from error
    before, after, found = np.nan_to_num([*signature, found], posinf=0, neginf=0)
    allowed = 1e-3 * np.linalg.norm(after - before) + 1e-5 * np.linalg.norm(after)
    if np.linalg.norm(found - after) > allowed:
        raise ValueError(f"{problem}: its step gives another result.")
