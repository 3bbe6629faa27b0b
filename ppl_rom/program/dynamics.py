"""A program's step as a pure function of (state, parameters, inputs), with its noise at the mean.

`rom.galerkin.analysis.carry` reads a `ProgramStep` off a program. It holds what it takes to run the program
up to its scan again: values where the step needs them, and only shapes for the rest, observations included.

The arrays that a scan's step receives are numbered: first the leaves of the carry, then those of one row of
the scan's xs. Such a position is called a *slot*.
"""

import json
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from ppl_rom.internals.of_numpyro import ScanCall, Trace
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.jaxpr.nodes import FlatGraph
from ppl_rom.program.scan import run_step, run_to_scan
from ppl_rom.types import Array, Arrays, Model, PyTree

NamedArrays = Mapping[str, Array]  # by site, argument or variable; they may be traced

_KINDS = {"f": float, "i": int, "u": int, "b": bool, "c": complex}


class Spec(NamedTuple):
    """An array's shape and kind of number, such as "f" for floats. JAX's setting gives the precision."""

    shape: tuple[int, ...]
    kind: str

    @classmethod
    def of(cls, array: Array | jax.ShapeDtypeStruct) -> "Spec":
        return cls(tuple(array.shape), np.dtype(array.dtype).kind)

    @property
    def dtype(self) -> np.dtype:
        return jax.dtypes.canonicalize_dtype(_KINDS[self.kind])


class Input(NamedTuple):
    """A known value that changes from step to step: a leaf of the scan's xs, or a counter in its carry.

    `slot` is its position among the arrays that a step receives: the carry's leaves, then one row of xs.
    """

    slot: int
    spec: Spec
    path: tuple[str | int, ...] | None  # the keys that lead to it in xs, or None for a counter
    parameters: tuple[str, ...] = ()  # the sampled sites that the program computes it from

    @property
    def may_index(self) -> bool:
        """Whether the step might use it as an index, as it can a counter or a single integer."""
        return not self.spec.shape and (self.path is None or self.spec.kind in "iu")


@dataclass(frozen=True)
class ProgramStep:
    """One step of a program's scan, as a function of the state variables, parameters and inputs."""

    model: Model | None
    static: dict[str, object]  # arguments that are plain Python values
    concrete: list[str]  # array arguments that the program can't take as tracers
    traced: list[str]  # the other array arguments
    specs: dict[str, Spec]  # of array arguments, and of the parameters sampled before the scan
    stored: Arrays  # values for some of those; the others are zeros unless `required`
    required: list[str] = field(default_factory=list)  # the parameters that each call must pass
    states: dict[str, int] = field(default_factory=dict)  # each state variable's slot
    inputs: dict[str, Input] = field(default_factory=dict)
    sites: list[str] = field(default_factory=list)  # every name that the draws have

    def reach_scan(self, values: NamedArrays) -> tuple[ScanCall, Trace]:
        """Run the program up to its scan, with `values` in place of what is stored. For use under tracing."""
        if self.model is None:
            raise ValueError("A Galerkin ROM runs the program's own step: use load_rom(path, model=...).")
        known = {}
        for name, spec in self.specs.items():
            library = np if name in self.concrete else jnp
            # A copy, since JAX remembers the precision at which it last traced a NumPy array.
            value = values[name] if name in values else copy(self.stored.get(name))
            known[name] = library.zeros(spec.shape, spec.dtype) if value is None else library.asarray(value)
        arguments = {name: known.pop(name) for name in (*self.concrete, *self.traced)}
        call, trace = run_to_scan(self.model, {**self.static, **arguments}, known)
        if call is None or call.reverse:
            raise ValueError(
                "Galerkin projection needs the program's dynamics in a forward "
                "numpyro.contrib.control_flow.scan, and it has none. DMD needs only the draws."
            )
        return call, trace

    def step(
        self, state: NamedArrays, params: NamedArrays, inputs: NamedArrays, noise: NamedArrays | None = None
    ) -> dict[str, jax.Array]:
        """Compute the next state, by variable, in the shapes of `state`. For use under `jax.jit`."""
        call, _ = self.reach_scan(params)
        slots = first_slots(call)
        given = [(slot, state[name]) for name, slot in self.states.items()]
        for slot, value in given + [(each.slot, inputs[name]) for name, each in self.inputs.items()]:
            slots[slot] = jnp.reshape(value, slots[slot].shape).astype(slots[slot].dtype)
        carry, _ = advance(call, slots, noise)
        return {name: jnp.reshape(carry[slot], jnp.shape(state[name])) for name, slot in self.states.items()}

    def schedule(self, values: NamedArrays) -> dict[str, jax.Array]:
        """Compute the step's time-varying inputs over a whole run, time first. For use under `jit`.

        `values` gives the run's parameters and array arguments by name.
        """
        call, _ = self.reach_scan(values)

        def step(carry: list, x: list) -> tuple[list, dict]:
            slots = carry + x
            return advance(call, slots)[0], {name: slots[each.slot] for name, each in self.inputs.items()}

        return jax.lax.scan(step, array_leaves(call.init), jax.tree.leaves(call.xs), call.length)[1]

    def to_dataset(self) -> xr.Dataset:
        """Pack everything but the program itself, for a ROM's file."""
        plain = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "model"}
        description = json.dumps({**plain, "stored": list(self.stored)})
        arrays = {
            f"stored_{number}": ([f"stored_{number}_{axis}" for axis in range(value.ndim)], value)
            for number, value in enumerate(self.stored.values())
        }
        return xr.Dataset(arrays, attrs={"transition": description})

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset, model: Model | None) -> "ProgramStep":
        """Unpack what `to_dataset` gave. Without the `model`, the step is described but can't be run."""
        saved = json.loads(dataset.attrs["transition"])
        saved["stored"] = {name: dataset[f"stored_{i}"].values for i, name in enumerate(saved["stored"])}
        saved["specs"] = {name: Spec(tuple(shape), kind) for name, (shape, kind) in saved["specs"].items()}
        for name, (slot, (shape, kind), path, *parameters) in saved["inputs"].items():
            path = None if path is None else tuple(path)
            saved["inputs"][name] = Input(slot, Spec(tuple(shape), kind), path, *map(tuple, parameters))
        return cls(model, **saved)


def array_leaves(tree: PyTree) -> list[jax.Array]:
    """Give the leaves of a scan's first carry, or of its xs, as JAX arrays."""
    return [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree)]


def first_slots(call: ScanCall) -> list[jax.Array]:
    """Give the arrays that a scan's first step receives: its first carry, and the first row of its xs."""
    return array_leaves(call.init) + [leaf[0] for leaf in array_leaves(call.xs)]


def advance(call: ScanCall, slots: list, noise: NamedArrays | None = None) -> tuple[list, Trace]:
    """Run one step of a scan, and return the next carry's leaves and the trace of the step's sites.

    `slots` holds the carry's leaves and then those of one row of xs. Latents not in `noise` take their mean.
    """
    carry, x = jax.tree.unflatten(jax.tree.structure((call.init, call.xs)), slots)
    carry, _, trace = run_step(call, carry, x, noise or {})
    return jax.tree.leaves(carry), trace


def advance_to(call: ScanCall, slots: list, noise: NamedArrays, after: dict, read: Callable) -> PyTree:
    """Run one step of a scan as if it had computed the next carry's leaves given in `after`, by position.

    `slots` holds the carry's leaves and then those of one row of xs. Returns the next carry's leaves, and
    `read` applied to the trace of the step's sites.

    A step that advances and then observes reads a state that no site or handler can reach. Here it observes
    `after` instead, so its simulator drops out. A leaf that the step only passes on is left as it is.
    """

    def step() -> tuple[list, PyTree]:
        carry, trace = advance(call, slots, noise)
        return carry, read(trace)

    graph = Graph.trace(step)
    flat = FlatGraph(graph.without_constants())
    given = {flat.outputs[slot]: after[slot] for slot in after if flat.outputs[slot].primitive}
    return flat(graph.constants, given=given)
