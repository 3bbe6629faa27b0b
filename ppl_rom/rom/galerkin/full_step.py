"""The program's step on full states, frozen as it was when the ROM was built or loaded."""

from collections.abc import Iterable, Mapping
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from ppl_rom.device import precise
from ppl_rom.internals import of_jax
from ppl_rom.program.cache import refresh_constants
from ppl_rom.program.dynamics import ProgramStep, Spec
from ppl_rom.program.jaxpr.fingerprint import Hasher
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.rates import marking
from ppl_rom.rom.forcing import Forcing, known_specs
from ppl_rom.rom.galerkin.analysis.unrolled import Unsupported
from ppl_rom.rom.states import StateLayout
from ppl_rom.types import Array

_CHANGED = "has changed since this ROM was built"
NO_FORCING = Forcing({}, {})


class ReferenceStep(NamedTuple):
    """One step from a made-up state, by which a program is recognised later. It holds no data."""

    states: np.ndarray  # (2, n): before and after
    known: np.ndarray  # (K,): the required parameters and then the inputs, end to end


class FullStep:
    """The program's step on full states, flattened to vectors. Every rank shares its compilations.

    The program is traced once, and that graph runs from then on, whatever becomes of the program's globals.

    Attributes:
        fills: what the scan's carry holds in the cells that the state masks, variable by variable.
        specs: the shape and kind of each required parameter, and then of each input.
        sizes: how many numbers each of those holds.
        batched: the step of states (B, n), given a `Forcing` with a value for each and one that all share.
    """

    def __init__(self, transition: ProgramStep, layout: StateLayout, fills: np.ndarray) -> None:
        self.transition, self.layout, self.fills = transition, layout, fills
        self.specs = [spec for _, _, spec in known_specs(transition)]
        self.sizes = np.array([prod(spec.shape) for spec in self.specs], int)
        self.batched = jax.jit(jax.vmap(precise(self._single), in_axes=(0, 0, None)))
        checked = checkify.checkify(self._single, checkify.index_checks)
        self._index_errors = jax.jit(lambda *given: checked(*given)[0])  # so the step itself isn't computed
        self._graphs: dict[tuple[np.dtype, ...], Graph] = {}  # by the types of their arguments
        self._source = Hasher().describe(transition.model)
        self._pinned: tuple[ReferenceStep, str | None] | None = None

    def __reduce__(self) -> tuple[type, tuple[ProgramStep, StateLayout, np.ndarray]]:
        self._require_same_source("copy it")
        return FullStep, (self.transition, self.layout, self.fills)

    @property
    def graph(self) -> Graph:
        """The traced step, as a function of the state and of each parameter and input in its own type."""
        given = self._by_name(np.zeros(spec.shape, spec.dtype) for spec in self.specs)
        return self._graph_for(Forcing(self._stored() | given.params, given.inputs))

    def marked_graph(self) -> Graph:
        """Trace the step so that calls of a function marked by `right_hand_side` show in the graph.

        The graph's arguments are the state and each parameter and input, all as floats.
        """
        if any(spec.kind == "c" for spec in self.specs):
            raise Unsupported("it takes complex parameters or inputs")

        def step(state: jax.Array, *values: jax.Array) -> jax.Array:
            pairs = zip(self.specs, values, strict=True)
            given = self._by_name(value != 0 if spec.kind == "b" else value for spec, value in pairs)
            return self._run_program(state, given)

        shapes = [(self.layout.size,), *(spec.shape for spec in self.specs)]
        arguments = [jax.ShapeDtypeStruct(shape, jnp.result_type(float)) for shape in shapes]
        with marking(True):
            return Graph.trace(step, *arguments).select()  # without the observations

    def _by_name(self, values: Iterable[Array]) -> Forcing:
        """Give the parameters and inputs their names. `values` come in the order of `specs`."""
        given = Forcing({}, {})
        for (part, name, _), value in zip(known_specs(self.transition), values, strict=True):
            given[part][name] = value
        return given

    def _run_program(self, vector: jax.Array, given: Forcing) -> jax.Array:
        """Step one state (n,) by the program as it is now. For use under tracing, while the ROM is built."""
        fields, state, fills = self.layout.fields, {}, self.fills
        for name, field in fields.items():
            state[name] = vector[field.columns]
            if field.masked:
                masked = np.isnan(field.template.values).ravel()
                cells = np.zeros(len(masked))
                cells[masked], fills = np.split(fills, [masked.sum()])
                state[name] = jnp.asarray(cells).at[field.live].set(state[name])
        after = self.transition.step(state, *given)
        for name, field in fields.items():
            if field.masked:
                after[name] = after[name][field.live]
        return jnp.concatenate([after[name] for name in fields])

    def successor(self, state: np.ndarray, known: np.ndarray) -> np.ndarray:
        """Step one full state (n,), given its parameters and inputs end to end in `known` (K,)."""
        pairs = zip(np.split(known, self.sizes.cumsum()), self.specs, strict=False)  # the last part is empty
        given = self._by_name(part.reshape(spec.shape).astype(spec.dtype) for part, spec in pairs)
        return np.asarray(self.batched(state[None], NO_FORCING, given), float)[0]

    def reproduces(self, reference: ReferenceStep) -> bool:
        """Tell whether the program still gives the result recorded in `reference`, but for rounding."""
        found = self.successor(reference.states[0], reference.known)
        before, after, found = np.nan_to_num([*reference.states, found], posinf=0, neginf=0)
        allowed = 1e-3 * np.linalg.norm(after - before) + 1e-5 * np.linalg.norm(after)
        return bool(np.linalg.norm(found - after) <= allowed)

    def pin_callbacks(self, reference: ReferenceStep) -> None:
        """Note the state of any Python code that the step calls, since a traced graph can't freeze it."""
        if self.graph.hasher.callbacks:
            first, second = self._callbacks_after(reference), self._callbacks_after(reference)
            # Code whose state moves on with every call is known by its answer alone.
            self._pinned = reference, first if first == second else None

    def require_pinned(self) -> None:
        """Raise if Python code that the step calls has changed since `pin_callbacks`."""
        if self._pinned is None:
            return
        reference, expected = self._pinned
        with of_jax.eval_context():  # this may be called under the user's own trace
            found = self._callbacks_after(reference)
        if found is None or expected not in (None, found):
            raise ValueError(
                f"The program's step calls Python code that {_CHANGED}, or reads values that have. Restore "
                "them, or build the ROM again."
            )

    def require_counters_in_range(self, state: np.ndarray, own: Forcing, shared: Forcing) -> None:
        """Refuse a roll-out in which an input, such as a time index, indexes an array past its end.

        JAX would silently repeat the last entry. `own` holds values for each roll-out, and `shared` for all.
        """
        inputs = {**shared.inputs, **own.inputs}
        counters = [name for name, each in self.transition.inputs.items() if each.may_index]
        if not counters or not inputs[counters[0]].size:
            return
        first = jax.tree.map(lambda values: values[0], own).at_step(0)
        common = shared.at_step(0)

        def overruns(values: np.ndarray) -> bool:
            now = Forcing(first.params, first.inputs | dict(zip(counters, values, strict=True)))
            return self._index_errors(state, now, common).get() is not None

        table = np.stack(np.broadcast_arrays(*(inputs[name] for name in counters)), axis=-1)
        distinct = np.unique(table.reshape(-1, len(counters)), axis=0)
        beyond = next(filter(overruns, distinct), None)
        if beyond is not None and not overruns(0 * beyond):  # otherwise the counters aren't the cause
            where = dict(zip(counters, beyond.tolist(), strict=True))
            raise ValueError(
                f"At the inputs {where}, the program's step indexes an array past its end. Predict fewer "
                "steps, or pass that array through the scan's xs."
            )

    def _single(self, vector: jax.Array, own: Forcing, shared: Forcing) -> jax.Array:
        """Step one full state (n,) by the traced program, given its `own` and `shared` params and inputs."""
        params = _typed(self._stored() | shared.params | own.params, self.transition.specs)
        specs = {name: each.spec for name, each in self.transition.inputs.items()}
        given = Forcing(params, _typed(shared.inputs | own.inputs, specs))
        return self._graph_for(given)(vector.astype(float), given)

    def _callbacks_after(self, reference: ReferenceStep) -> str | None:
        """Run the step recorded in `reference`, and hash the state of the Python callbacks that it calls.

        Returns None if the step no longer gives the recorded result.
        """
        callbacks = next(iter(self._graphs.values())).hasher.callbacks
        return Hasher().describe(callbacks) if self.reproduces(reference) else None

    def _stored(self) -> dict[str, Array]:
        """Copy the program's stored arguments that `params` may override."""
        step = self.transition
        names = [name for name in step.stored if name not in step.concrete]
        return {name: step.stored[name].astype(step.specs[name].dtype) for name in names}

    def _graph_for(self, given: Forcing) -> Graph:
        """Trace the program for arguments of these types, unless that has been done."""
        state = jax.ShapeDtypeStruct((self.layout.size,), jnp.result_type(float))
        shapes = state, jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), given)
        key = tuple(leaf.dtype for leaf in jax.tree.leaves(shapes))
        if key not in self._graphs:
            if self._graphs:
                self._require_same_source("run it in another precision, or on floats in place of integers")
            refresh_constants(self.transition.model)
            # Selecting the outputs drops the observations.
            self._graphs[key] = Graph.trace(self._run_program, *shapes).select()
        return self._graphs[key]

    def _require_same_source(self, purpose: str) -> None:
        """Raise ValueError if the program has changed since it was read. `purpose` goes in the message."""
        if Hasher().describe(self.transition.model) != self._source:
            raise ValueError(
                f"The program, or a value that it reads, {_CHANGED}. To {purpose}, the ROM must read the "
                "program again: restore it, or build the ROM again."
            )


def _typed(values: Mapping[str, Array], specs: Mapping[str, Spec]) -> dict[str, Array]:
    """Cast each value to its spec's type, unless that would lose something, as a float to an integer does."""
    arrays: dict[str, Array] = {name: jnp.asarray(value) for name, value in values.items()}
    for name, array in arrays.items():
        if np.can_cast(array.dtype, specs[name].dtype, "same_kind"):
            arrays[name] = array.astype(specs[name].dtype)
    return arrays
