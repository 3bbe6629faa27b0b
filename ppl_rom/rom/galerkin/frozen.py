"""The program's step as it was when the ROM was built or loaded, whatever its globals become later."""

from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from ppl_rom.device import precise
from ppl_rom.program.cache import refresh_constants
from ppl_rom.program.dynamics import ProgramStep, Spec
from ppl_rom.program.jaxpr.fingerprint import Hasher, exact
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.rom.forcing import Forcing, known_specs
from ppl_rom.rom.states import StateLayout

_CHANGED = "has changed since this ROM was built"


class FullStep:
    """The program's step on flat states (B, n). It knows no basis, so every rank shares its compilations.

    The program is traced once, and that graph is what runs from then on.
    """

    def __init__(self, transition: ProgramStep, layout: StateLayout, fills: np.ndarray) -> None:
        self.transition, self.layout, self.fills = transition, layout, fills
        self._compiled = jax.jit(jax.vmap(precise(self.single), in_axes=(0, 0, None)))
        self._index_errors = jax.jit(self._check_indices)
        self._graphs: dict[tuple[np.dtype, ...], Graph] = {}  # by the types of their arguments
        self._source = _describe(transition.model)
        self._pinned: tuple[np.ndarray, np.ndarray, str | None] | None = None

    def __call__(self, states: Any, own: Forcing, shared: Forcing) -> jax.Array:
        """`own` has a value for each state, and `shared` one for all."""
        return self._compiled(states, own, shared)

    def __reduce__(self) -> tuple[Any, ...]:
        self._require_same_source("copy it")
        return FullStep, (self.transition, self.layout, self.fills)

    @property
    def graph(self) -> Graph:
        """Of the state, and of each parameter and input in its own type."""
        given = Forcing({}, {})
        for part, name, spec in known_specs(self.transition):
            given[part][name] = jax.ShapeDtypeStruct(spec.shape, spec.dtype)
        return self._graph_for(Forcing(self._stored() | given.params, given.inputs))

    def single(self, vector: jax.Array, own: Forcing, shared: Forcing) -> jax.Array:
        params, inputs = self._stored() | shared.params | own.params, shared.inputs | own.inputs
        specs = self.transition.specs, {name: each.spec for name, each in self.transition.inputs.items()}
        given = Forcing(*map(_typed, (params, inputs), specs))
        return self._graph_for(given)(vector.astype(float), given)

    def afresh(self, vector: jax.Array, given: Forcing) -> jax.Array:
        """The step from the program as it is now. For use under tracing, while the ROM is built."""
        fields, state, filled = self.layout.fields, {}, 0
        for name, field in fields.items():
            state[name] = vector[field.columns]
            if field.masked:
                masked = np.isnan(field.template.values).ravel()
                cells = np.zeros(len(masked))
                cells[masked] = self.fills[filled : (filled := filled + int(masked.sum()))]
                state[name] = jnp.asarray(cells).at[field.live].set(state[name])
        after = self.transition.step(state, *given)
        return jnp.concatenate([after[n][f.live] if f.masked else after[n] for n, f in fields.items()])

    def successor(self, state: np.ndarray, flat_forcing: np.ndarray) -> np.ndarray:
        """One step of one state, with the required parameters and then the inputs laid end to end."""
        given, start = Forcing({}, {}), 0
        for part, name, spec in known_specs(self.transition):
            values = flat_forcing[start : (start := start + prod(spec.shape))]
            given[part][name] = values.reshape(spec.shape).astype(spec.dtype)
        return np.asarray(self(state[None], Forcing({}, {}), given), np.float64)[0]

    def repeats(self, signature: np.ndarray, flat_forcing: np.ndarray) -> bool:
        """Whether the step takes ``signature[0]`` to ``signature[1]``, but for rounding."""
        found = self.successor(signature[0], flat_forcing)
        before, after, found = np.nan_to_num([*signature, found], posinf=0, neginf=0)
        allowed = 1e-3 * np.linalg.norm(after - before) + 1e-5 * np.linalg.norm(after)
        return bool(np.linalg.norm(found - after) <= allowed)

    def pin_callbacks(self, signature: np.ndarray, flat_forcing: np.ndarray) -> None:
        """A graph can't freeze Python code, so note how it stands after this step, for `require_pinned`."""
        if self.graph.hasher.callbacks:
            first, second = (self._callbacks_after(signature, flat_forcing) for _ in range(2))
            # Code whose state moves on with every call is known by its answer alone.
            self._pinned = signature, flat_forcing, first if first == second else None

    def require_pinned(self) -> None:
        if self._pinned is None:
            return
        signature, flat_forcing, expected = self._pinned
        with jax.core.eval_context():  # this may be called under the user's own trace
            found = self._callbacks_after(signature, flat_forcing)
        if found is None or expected not in (None, found):
            raise ValueError(
                f"The program's step calls Python code that {_CHANGED}, or reads values that have. Restore "
                "them, or build the ROM again."
            )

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
        return checkify.checkify(lambda: self.single(*args), checkify.index_checks)()[0]

    def _callbacks_after(self, signature: np.ndarray, flat_forcing: np.ndarray) -> str | None:
        """A hash of the callbacks once they have repeated this step, and None if they don't."""
        callbacks = next(iter(self._graphs.values())).hasher.callbacks
        return _describe(callbacks) if self.repeats(signature, flat_forcing) else None

    def _stored(self) -> dict[str, Any]:
        """The stored values that `params` may override."""
        transition = self.transition
        values = {name: v.copy() for name, v in transition.stored.items() if name not in transition.concrete}
        return {name: value.astype(transition.specs[name].dtype) for name, value in values.items()}

    def _graph_for(self, given: Forcing) -> Graph:
        state = jax.ShapeDtypeStruct((self.layout.size,), jnp.result_type(float))
        shapes = state, jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), given)
        key = tuple(leaf.dtype for leaf in jax.tree.leaves(shapes))
        if key not in self._graphs:
            if self._graphs:
                self._require_same_source("run it in another precision, or on floats in place of integers")
            refresh_constants(self.transition.model)
            # Selecting the outputs drops the observations.
            self._graphs[key] = Graph.trace(self.afresh, *shapes).select(lambda state: state)
        return self._graphs[key]

    def _require_same_source(self, purpose: str) -> None:
        if _describe(self.transition.model) != self._source:
            raise ValueError(
                f"The program, or a value that it reads, {_CHANGED}. To {purpose}, the ROM must read the "
                "program again: restore it, or build the ROM again."
            )


def _describe(code: object) -> str:
    return Hasher(exact).describe(code)


def _typed(values: dict[str, Any], specs: dict[str, Spec]) -> dict[str, jax.Array]:
    """Each value in its spec's type, unless that would lose something, as of a float for an integer."""
    arrays = {name: jnp.asarray(value) for name, value in values.items()}
    fits = {name: np.can_cast(array.dtype, specs[name].dtype, "same_kind") for name, array in arrays.items()}
    return {name: array.astype(specs[name].dtype) if fits[name] else array for name, array in arrays.items()}
