"""A program's step as a pure function of (state, parameters, inputs), with noise at its mean.

`rom.galerkin.analysis.carry` reads a `ProgramStep` off a program. It holds what it takes to run the program
up to its scan again: values where the step needs them, and only shapes for the rest, observations included.
"""

import json
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from ppl_rom.program.scan import ScanCall, Trace, run_step, run_to_scan

_KINDS = {"f": float, "i": int, "u": int, "b": bool, "c": complex}


class Spec(NamedTuple):
    """An array's shape and kind of number; its width follows JAX's precision setting."""

    shape: tuple[int, ...]
    kind: str

    @classmethod
    def of(cls, array: Any) -> "Spec":
        return cls(tuple(array.shape), np.dtype(array.dtype).kind)

    @property
    def dtype(self) -> Any:
        return jax.dtypes.canonicalize_dtype(_KINDS[self.kind])


class Input(NamedTuple):
    """Something known that changes from step to step: a leaf of the scan's xs, or a counter in its carry."""

    slot: int
    spec: Spec
    path: tuple[str | int, ...] | None  # the keys that lead to it in xs
    parameters: tuple[str, ...] = ()  # the sampled sites that the program computes it from

    @property
    def may_index(self) -> bool:
        return not self.spec.shape and (self.path is None or self.spec.kind in "iu")


@dataclass(frozen=True)
class ProgramStep:
    """A *slot* is a position among the leaves of (carry, one step's xs)."""

    model: Callable[..., Any] | None
    static: dict[str, Any]  # arguments that are plain Python values
    concrete: list[str]  # array arguments that the program can't take as tracers
    traced: list[str]  # the other array arguments
    specs: dict[str, Spec]  # of array arguments, and of the parameters sampled before the scan
    stored: dict[str, np.ndarray]  # values for some of those; the others are zeros unless `required`
    required: list[str] = field(default_factory=list)
    states: dict[str, int] = field(default_factory=dict)  # each state variable's slot
    inputs: dict[str, Input] = field(default_factory=dict)
    sites: list[str] = field(default_factory=list)  # every name that the draws have

    def reach_scan(self, values: Mapping[str, Any]) -> tuple[ScanCall, Trace]:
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
        self, state: Mapping[str, Any], params: Mapping[str, Any], inputs: Mapping[str, Any]
    ) -> dict[str, jax.Array]:
        """The next state, by variable, in the shapes of `state`. For use under `jax.jit`."""
        call, _ = self.reach_scan(params)
        slots = first_slots(call)
        given = [(slot, state[name]) for name, slot in self.states.items()]
        for slot, value in given + [(each.slot, inputs[name]) for name, each in self.inputs.items()]:
            slots[slot] = jnp.reshape(value, slots[slot].shape).astype(slots[slot].dtype)
        carry, _ = advance(call, slots, {})
        return {name: jnp.reshape(carry[slot], jnp.shape(state[name])) for name, slot in self.states.items()}

    def schedule(self, values: Mapping[str, Any]) -> dict[str, jax.Array]:
        """The `inputs` of every step of one run of the program, time first. For use under `jax.jit`."""
        call, _ = self.reach_scan(values)
        size = len(jax.tree.leaves(call.init))

        def step(carry: list, x: list) -> tuple[list, dict]:
            slots = carry + x
            return advance(call, slots, {})[0], {name: slots[each.slot] for name, each in self.inputs.items()}

        return jax.lax.scan(step, first_slots(call)[:size], jax.tree.leaves(call.xs), call.length)[1]

    def to_dataset(self) -> xr.Dataset:
        plain = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "model"}
        description = json.dumps({**plain, "stored": list(self.stored)})
        arrays = {
            f"stored_{number}": ([f"stored_{number}_{axis}" for axis in range(value.ndim)], value)
            for number, value in enumerate(self.stored.values())
        }
        return xr.Dataset(arrays, attrs={"transition": description})

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset, model: Callable[..., Any] | None) -> "ProgramStep":
        saved = json.loads(dataset.attrs["transition"])
        saved["stored"] = {name: dataset[f"stored_{i}"].values for i, name in enumerate(saved["stored"])}
        saved["specs"] = {name: Spec(tuple(shape), kind) for name, (shape, kind) in saved["specs"].items()}
        saved["inputs"] = {
            name: Input(
                slot, Spec(tuple(shape), kind), None if path is None else tuple(path), *map(tuple, rest)
            )
            for name, (slot, (shape, kind), path, *rest) in saved["inputs"].items()
        }
        return cls(model, **saved)


def first_slots(call: ScanCall) -> list[jax.Array]:
    """The slots as the first step finds them."""
    carry = [jnp.asarray(leaf) for leaf in jax.tree.leaves(call.init)]
    return carry + [jnp.asarray(leaf)[0] for leaf in jax.tree.leaves(call.xs)]


def advance(call: ScanCall, slots: list, noise: Mapping[str, Any]) -> tuple[list, Trace]:
    """The next carry's leaves, and the step's sites. Latents that `noise` lacks are at their mean."""
    carry, x = jax.tree.unflatten(jax.tree.structure((call.init, call.xs)), slots)
    carry, _, trace = run_step(call, carry, x, noise)
    return jax.tree.leaves(carry), trace
