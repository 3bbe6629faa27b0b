"""Shortcuts through a traced function: small values that are affine in small values, by way of large ones.

In ``sensors @ (modes.T @ z)`` only the state is large, and the product of the two matrices replaces it. The
function may spell such a map in any way: with slices, transposes, FFTs or sums.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.flatten_util import ravel_pytree

from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.transport.derivatives import if_differentiable

Shortcuts = Mapping[Any, tuple[Sequence[Any], Callable[..., Any]]]  # variable: its inputs, and their function

_COLUMNS_AT_ONCE = 8  # each holds a copy of the large values


def evaluate(
    graph: Graph, given: Mapping[Any, Any], wanted: Sequence[Any], shortcuts: Shortcuts
) -> list[Any]:
    """The `wanted` variables of a graph from the `given` ones, computing only what lies between them."""
    needed, plan = set(_variables(wanted)), []
    for eqn in reversed(graph.jaxpr.eqns):
        outputs = [var for var in eqn.outvars if var in needed and var not in given]
        stages = [(*shortcuts[var], [var]) for var in outputs if var in shortcuts]
        if others := [var for var in outputs if var not in shortcuts]:
            inputs = _variables(eqn.invars)
            piece = graph.jaxpr.replace(constvars=[], invars=inputs, outvars=others, eqns=[eqn])
            stages.append((inputs, partial(jax.core.eval_jaxpr, piece, []), others))
        needed.update(var for inputs, _, _ in stages for var in inputs)
        plan += stages
    values = dict(given)
    for sources, fn, outputs in reversed(plan):
        values.update(zip(outputs, jax.tree.leaves(fn(*(values[var] for var in sources))), strict=True))
    return [var.val if isinstance(var, core.Literal) else values[var] for var in wanted]


def bind(graph: Graph, constants: Sequence[Any], *args: Any) -> dict[Any, Any]:
    """A graph's input variables, with their values."""
    inputs = [*graph.jaxpr.constvars, *graph.jaxpr.invars]
    return dict(zip(inputs, [*constants, *graph.in_tree.flatten_up_to(args)], strict=True))


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, core.Literal)))


class Folded:
    """A graph of ``fn(known, varying)`` that avoids varying arrays of over `limit` elements where it can.

    `matrices` is computed once for each value of `known`, and calls then take its result.
    """

    def __init__(self, graph: Graph, limit: int) -> None:
        graph = graph.select(lambda outputs: outputs)
        self.graph = Graph(graph.jaxpr, [], graph.in_tree, graph.out_tree)  # keeps no data alive
        varying = graph.in_tree.unflatten(graph.jaxpr.invars)[1]
        # For each varying value, the small ones that it comes from through large values alone.
        origins = {var: [var] for var in jax.tree.leaves(varying)}
        self.sources: dict[Any, list[Any]] = {}
        for eqn in graph.jaxpr.eqns:
            inputs = [var for var in _variables(eqn.invars) if var in origins]
            sources = _variables([source for var in inputs for source in origins[var]])
            from_large = any(var.aval.size > limit for var in inputs)
            for var in eqn.outvars if inputs else ():
                large = getattr(var.aval, "size", 0) > limit
                origins[var] = sources if large else [var]
                if from_large and not large and self._is_affine(var, sources, limit):
                    self.sources[var] = sources

    def matrices(self, constants: Sequence[Any], known: Any) -> list[tuple[jax.Array, jax.Array]]:
        """Each shortcut's offset, and its matrix (sources' elements, *value's shape)."""
        varying = jax.tree.map(_zeros, self.graph.in_tree.unflatten(self.graph.jaxpr.invars)[1])
        given, found = bind(self.graph, constants, known, varying), []
        for var, sources in self.sources.items():
            origin = ravel_pytree([_zeros(source) for source in sources])[0]
            offset, linear = jax.linearize(partial(self._from_sources, var, sources, given), origin)
            axes = jnp.eye(len(origin), dtype=origin.dtype)
            found.append((offset, jax.lax.map(linear, axes, batch_size=_COLUMNS_AT_ONCE)))
        return found

    def __call__(self, constants: Sequence[Any], matrices: Sequence[Any], known: Any, varying: Any) -> Any:
        shortcuts = {
            var: (sources, partial(_apply, *own))
            for (var, sources), own in zip(self.sources.items(), matrices, strict=True)
        }
        given = bind(self.graph, constants, known, varying)
        return self.graph.out_tree.unflatten(evaluate(self.graph, given, self.graph.jaxpr.outvars, shortcuts))

    def _from_sources(self, var: Any, sources: list[Any], given: Mapping[Any, Any], flat: Any) -> Any:
        values = ravel_pytree([_zeros(source) for source in sources])[1](flat)
        return evaluate(self.graph, {**given, **dict(zip(sources, values, strict=True))}, [var], {})[0]

    def _is_affine(self, var: Any, sources: list[Any], limit: int) -> bool:
        """Whether its derivative is the same everywhere, by the structure of the computation."""
        if not all(jnp.issubdtype(each.aval.dtype, jnp.floating) for each in (var, *sources)):
            return False
        if any(source.aval.size > limit for source in sources):
            return False
        inputs = [*self.graph.jaxpr.constvars, *self.graph.jaxpr.invars]

        def slope(point: Any, direction: Any) -> Any:
            fn = partial(self._from_sources, var, sources, {each: _zeros(each) for each in inputs})
            return jax.jvp(fn, (point,), (direction,))[1]

        size = sum(source.aval.size for source in sources)
        flat = jax.ShapeDtypeStruct((size,), jnp.result_type(*(source.aval.dtype for source in sources)))
        with if_differentiable():
            return not Graph.trace(slope, flat, flat).needs()[0]
        return False


def _zeros(var: Any) -> jax.Array:
    return jnp.zeros(var.aval.shape, var.aval.dtype)


def _apply(offset: jax.Array, matrix: jax.Array, *sources: Any) -> jax.Array:
    return offset + jnp.tensordot(ravel_pytree(sources)[0], matrix, 1).astype(offset.dtype)
