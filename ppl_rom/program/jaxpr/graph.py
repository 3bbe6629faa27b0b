"""A function traced once, so that its parts can be compiled and analysed without running it again."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from ppl_rom.device import current_traces, precise
from ppl_rom.internals.of_jax import (
    LENGTH,
    Jaxpr,
    JaxprEqn,
    atoms,
    dce_jaxpr,
    eval_jaxpr,
    inner_jaxprs,
    type_of,
)
from ppl_rom.program.jaxpr.closures import sha
from ppl_rom.program.jaxpr.fingerprint import Hasher, as_array, exact
from ppl_rom.program.jaxpr.rewriting import detached
from ppl_rom.types import Array, PyTree

Pick = Callable[[PyTree], PyTree]  # chooses some of a function's outputs, by rearranging their leaves


@dataclass(frozen=True)
class Graph:
    """The operations of ``fn(*args)``, as a jaxpr. Calling it runs no Python code of `fn`'s but callbacks.

    So it touches no NumPyro handler, and threads may share it.
    """

    jaxpr: Jaxpr
    constants: list[Array]  # the arrays that fn closed over
    in_tree: PyTreeDef
    out_tree: PyTreeDef

    @classmethod
    def trace(cls, fn: Callable[..., PyTree], *args: PyTree) -> "Graph":
        """Trace `fn` on pytrees of arrays or of ``jax.ShapeDtypeStruct``. Nothing is compiled."""
        with current_traces():  # `precise` makes a new function, so the outermost trace is always new
            closed, shapes = jax.make_jaxpr(precise(fn), return_shape=True)(*args)
        closed = detached(closed)
        constants = [value if isinstance(value, jax.Array) else np.asarray(value) for value in closed.consts]
        return cls(closed.jaxpr, constants, jax.tree.structure(args), jax.tree.structure(shapes))

    def __call__(self, *args: PyTree, constants: list[Array] | None = None) -> PyTree:
        """Evaluate, under any JAX transformation. Passing `constants` keeps them out of compiled code."""
        constants = self.constants if constants is None else constants
        outputs = eval_jaxpr(self.jaxpr, constants, *self.in_tree.flatten_up_to(args))
        return self.out_tree.unflatten(outputs)

    @property
    def shapes(self) -> PyTree:
        """The outputs' pytree, with a ``jax.ShapeDtypeStruct`` at each leaf."""
        avals = map(type_of, self.jaxpr.outvars)
        return self.out_tree.unflatten([jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals])

    def without_constants(self) -> "Graph":
        """Give the same operations without the constants' values, which each call must then pass."""
        return replace(self, constants=[])

    def select(self, pick: Pick = lambda outputs: outputs) -> "Graph":
        """Give the graph of ``pick(outputs)`` alone, without the operations that those don't need."""
        indices, out_tree = self._pick(pick)
        jaxpr = self.jaxpr.replace(outvars=[self.jaxpr.outvars[index] for index in indices])
        return replace(self, jaxpr=dce_jaxpr(jaxpr, True, instantiate=True)[0], out_tree=out_tree)

    def needs(self, pick: Pick = lambda outputs: outputs) -> PyTree:
        """Give the pytree of the arguments, with True at each leaf that ``pick(outputs)`` depends on."""
        wanted = set(self._pick(pick)[0])
        used = [index in wanted for index in range(len(self.jaxpr.outvars))]
        return self.in_tree.unflatten(dce_jaxpr(self.jaxpr, used)[1])

    def needed_keys(self, pick: Pick = lambda outputs: outputs) -> list[set]:
        """For each argument, a dict or a list of arrays, give the keys that ``pick(outputs)`` depends on."""
        items = [part.items() if isinstance(part, dict) else enumerate(part) for part in self.needs(pick)]
        return [{key for key, used in each if used} for each in items]

    def computed_for(self, pick: Pick) -> set[int]:
        """Give the identities of the variables that are computed on the way to ``pick(outputs)``."""
        return {id(var) for eqn in self.select(pick).jaxpr.eqns for var in eqn.outvars}

    def _pick(self, pick: Pick) -> tuple[list[int], PyTreeDef]:
        return jax.tree.flatten(pick(self.out_tree.unflatten(range(len(self.jaxpr.outvars)))))

    def largest_array(self) -> int:
        """Count the elements of the largest array that is computed outside inner loops and calls."""
        return max((size for eqn in self.jaxpr.eqns for size in _sizes(eqn)), default=1)

    def work(self) -> int:
        """Count the elements that one evaluation computes, with every step of each scan."""
        return _work(self.jaxpr)

    def used_constants(self) -> list[np.ndarray]:
        """Give those of the constants that the operations read or return."""
        used = set(map(id, atoms(self.jaxpr)))
        pairs = zip(self.jaxpr.constvars, self.constants, strict=True)
        return [as_array(value) for var, value in pairs if id(var) in used]

    def fingerprint(self) -> str:
        """Give a hash that is equal for graphs that compute the same from their arguments and constants."""
        return self._hashed[0]

    @property
    def hasher(self) -> Hasher:
        """The `Hasher` that hashed this graph, which records the callbacks and tracers that it met."""
        return self._hashed[1]

    @property
    def key(self) -> Hashable:
        """A key that is equal for graphs that can share compiled code. It compares callbacks by identity."""
        return self.fingerprint(), *map(_Identity, self.hasher.live_objects)

    @cached_property
    def _hashed(self) -> tuple[str, Hasher]:
        hasher = Hasher()
        constants = [f"constant {at} {var.aval}" for at, var in enumerate(self.jaxpr.constvars)]
        return sha(self.in_tree, self.out_tree, *constants, hasher.jaxpr(self.jaxpr, constants)), hasher

    def digest(self, array: Callable[[np.ndarray], str] = exact) -> str:
        """Give a hash of the operations and of the constants' values, which is the same in every process.

        `array` hashes each array: every bit of it by default.
        """
        hasher = Hasher(array)
        constants = [hasher.describe(value) for value in self.constants]
        return sha(self.in_tree, self.out_tree, hasher.jaxpr(self.jaxpr, constants))


@dataclass(frozen=True, eq=False)
class _Identity:
    """Compares `value` by identity, and keeps it alive so that no other object takes its address."""

    value: object

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _sizes(eqn: JaxprEqn) -> list[int]:
    return [getattr(var.aval, "size", 1) for var in eqn.outvars]


def _work(jaxpr: Jaxpr) -> int:
    """Count the array elements that one evaluation of a jaxpr computes, with every step of each scan."""
    total = 0
    for eqn in jaxpr.eqns:
        inner = sum(map(_work, inner_jaxprs(eqn.params)))
        total += sum(_sizes(eqn)) + eqn.params.get(LENGTH, 1) * inner
    return total
