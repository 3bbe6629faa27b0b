"""A function traced once, so that its parts can be compiled, and questioned, without running it again."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr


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
        closed, shapes = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*args)  # never cached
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

    def _pick(self, pick: Callable[[Any], Any]) -> tuple[list[int], Any]:
        return jax.tree.flatten(pick(self.out_tree.unflatten(range(len(self.jaxpr.outvars)))))

    def largest_array(self) -> int:
        """Elements in the largest value that is computed outside inner loops."""
        return max(
            (getattr(var.aval, "size", 1) for eqn in self.jaxpr.eqns for var in eqn.outvars), default=1
        )

    def fingerprint(self) -> str:
        """Equal for graphs that compute the same thing from their arguments and `constants`."""
        digest = hashlib.sha256(f"{self.in_tree}{self.out_tree}{self.jaxpr}".encode())
        for value in _embedded_values(self.jaxpr):
            digest.update(np.asarray(value).tobytes() if hasattr(value, "dtype") else repr(value).encode())
        return digest.hexdigest()


def _embedded_values(jaxpr: core.Jaxpr) -> list[Any]:
    """What a jaxpr's text leaves out: its literals, its callbacks, and the constants of its inner jaxprs."""
    atoms = [atom for eqn in jaxpr.eqns for atom in eqn.invars] + list(jaxpr.outvars)
    values = [atom.val for atom in atoms if isinstance(atom, core.Literal)]
    for eqn in jaxpr.eqns:
        if "callback" in eqn.params:
            values.append(id(eqn.params["callback"]))
        for param in jax.tree.leaves(eqn.params):
            if isinstance(param, core.ClosedJaxpr):
                values += [*param.consts, *_embedded_values(param.jaxpr)]
            elif isinstance(param, core.Jaxpr):
                values += _embedded_values(param)
    return values
