"""A function traced once, so that its parts can be compiled, and questioned, without running it again."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from ppl_rom.device import current_traces, precise
from ppl_rom.program.jaxpr.closures import sha
from ppl_rom.program.jaxpr.fingerprint import Hasher, as_array, exact
from ppl_rom.program.jaxpr.rewriting import detached


@dataclass(frozen=True)
class Graph:
    """The jaxpr of ``fn(*args)``. Calling it touches no NumPyro handler, so threads may share it."""

    jaxpr: core.Jaxpr
    constants: list[Any]  # the arrays that fn closed over
    in_tree: Any
    out_tree: Any

    @classmethod
    def trace(cls, fn: Callable[..., Any], *args: Any) -> "Graph":
        """`args` are pytrees of arrays or of ``jax.ShapeDtypeStruct``. Nothing is compiled."""
        with current_traces():  # `precise` makes a new function, so the outermost trace is always new
            closed, shapes = jax.make_jaxpr(precise(fn), return_shape=True)(*args)
        closed = detached(closed)
        constants = [value if isinstance(value, jax.Array) else np.asarray(value) for value in closed.consts]
        return cls(closed.jaxpr, constants, jax.tree.structure(args), jax.tree.structure(shapes))

    def __call__(self, *args: Any, constants: list[Any] | None = None) -> Any:
        """Evaluate, under any JAX transformation. Passing `constants` keeps them out of compiled code."""
        constants = self.constants if constants is None else constants
        outputs = jax.core.eval_jaxpr(self.jaxpr, constants, *self.in_tree.flatten_up_to(args))
        return self.out_tree.unflatten(outputs)

    @property
    def shapes(self) -> Any:
        """The outputs' pytree, with a ``jax.ShapeDtypeStruct`` at each leaf."""
        avals: Any = (var.aval for var in self.jaxpr.outvars)
        return self.out_tree.unflatten([jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals])

    def select(self, pick: Callable[[Any], Any]) -> "Graph":
        """The graph of ``pick(outputs)`` alone, where `pick` only rearranges leaves."""
        indices, out_tree = self._pick(pick)
        jaxpr = self.jaxpr.replace(outvars=[self.jaxpr.outvars[index] for index in indices])
        return Graph(dce_jaxpr(jaxpr, True, instantiate=True)[0], self.constants, self.in_tree, out_tree)

    def needs(self, pick: Callable[[Any], Any] = lambda outputs: outputs) -> Any:
        """The pytree of `args`, True at each leaf that ``pick(outputs)`` depends on."""
        wanted = set(self._pick(pick)[0])
        used = [index in wanted for index in range(len(self.jaxpr.outvars))]
        return self.in_tree.unflatten(dce_jaxpr(self.jaxpr, used)[1])

    def computed_for(self, pick: Callable[[Any], Any]) -> set[int]:
        """The identities of the values that are computed on the way to ``pick(outputs)``."""
        return {id(var) for eqn in self.select(pick).jaxpr.eqns for var in eqn.outvars}

    def _pick(self, pick: Callable[[Any], Any]) -> tuple[list[int], Any]:
        return jax.tree.flatten(pick(self.out_tree.unflatten(range(len(self.jaxpr.outvars)))))

    def largest_array(self) -> int:
        """Elements in the largest value that is computed outside inner loops."""
        return max(
            (getattr(var.aval, "size", 1) for eqn in self.jaxpr.eqns for var in eqn.outvars), default=1
        )

    def work(self) -> int:
        """Elements computed in one evaluation, counting each step of a scan."""
        return _work(self.jaxpr)

    def used_constants(self) -> list[np.ndarray]:
        atoms = [*self.jaxpr.outvars, *(atom for eqn in self.jaxpr.eqns for atom in eqn.invars)]
        used = set(map(id, atoms))
        return [
            as_array(c)
            for var, c in zip(self.jaxpr.constvars, self.constants, strict=True)
            if id(var) in used
        ]

    def fingerprint(self) -> str:
        """Equal for graphs that compute the same thing from their arguments and `constants`."""
        return self._hashed[0]

    @property
    def hasher(self) -> Hasher:
        """The walk that made the fingerprint, with what it met."""
        return self._hashed[1]

    @property
    def key(self) -> Hashable:
        """Equal for graphs that can share compiled code: the fingerprint, and the callbacks by identity."""
        return self.fingerprint(), *map(_Identity, self.hasher.live_objects)

    @cached_property
    def _hashed(self) -> tuple[str, Hasher]:
        hasher = Hasher(exact)
        constants = [f"constant {at} {var.aval}" for at, var in enumerate(self.jaxpr.constvars)]
        return sha(self.in_tree, self.out_tree, *constants, hasher.jaxpr(self.jaxpr, constants)), hasher

    def digest(self, hasher: Hasher) -> str:
        """Like `fingerprint`, with the values of the `constants`. It is the same in every process."""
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


def _work(jaxpr: core.Jaxpr) -> int:
    return sum(
        sum(getattr(var.aval, "size", 1) for var in eqn.outvars)
        + eqn.params.get("length", 1) * sum(map(_work, core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )
