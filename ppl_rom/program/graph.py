"""A function traced once, so that its parts can be compiled, and questioned, without running it again."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from ppl_rom.device import precise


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
        closed, shapes = jax.make_jaxpr(precise(fn), return_shape=True)(*args)  # a new function: never cached
        # While its own view of a NumPy constant lives, JAX reuses it, even after a change of precision.
        constants = [value if isinstance(value, jax.Array) else np.array(value) for value in closed.consts]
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

    def fingerprint(self) -> str:
        """Equal for graphs that compute the same thing from their arguments and `constants`."""
        digest = hashlib.sha256(f"{self.in_tree}{self.out_tree}".encode())
        for part in _describe(self.jaxpr):
            digest.update(part.encode() if isinstance(part, str) else part.tobytes())
        return digest.hexdigest()


def _work(jaxpr: core.Jaxpr) -> int:
    return sum(
        sum(getattr(var.aval, "size", 1) for var in eqn.outvars)
        + eqn.params.get("length", 1) * sum(map(_work, core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _describe(jaxpr: core.Jaxpr) -> Iterator[Any]:
    """Strings and arrays that fix a jaxpr. Its own text is slow to make, and leaves out constants."""
    numbers: dict[Any, int] = {}

    def atoms(*variables: Any) -> Iterator[Any]:
        for var in variables:
            literal = isinstance(var, core.Literal)
            yield f"{'=' if literal else numbers.setdefault(var, len(numbers))}{_type_text(var.aval)}"
            if literal:
                yield as_array(var.val)

    yield from atoms(*jaxpr.constvars, *jaxpr.invars)
    for eqn in jaxpr.eqns:
        yield eqn.primitive.name
        yield from atoms(*eqn.invars, *eqn.outvars)
        for name, param in eqn.params.items():
            yield name
            for item in param if name == "branches" else [param]:
                if isinstance(item, core.ClosedJaxpr | core.Jaxpr):
                    yield from map(as_array, getattr(item, "consts", ()))
                    yield from _describe(item.jaxpr if isinstance(item, core.ClosedJaxpr) else item)
                elif name == "callback":  # the graph in the cache keeps it alive, so its address is its own
                    yield hex(id(item))
                elif eqn.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):  # rules made anew
                    yield repr(item)
    yield from atoms(*jaxpr.outvars)


@cache
def _type_text(aval: Any) -> str:
    return repr(aval)


def as_array(value: Any) -> np.ndarray:
    """A constant of a jaxpr, which may be a random key."""
    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value)
