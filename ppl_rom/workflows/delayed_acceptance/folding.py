"""Speed up a traced function by multiplying out affine maps that pass through large intermediate arrays.

In ``sensors @ (modes.T @ z)`` only the state is large, and the product of the two matrices replaces it. The
function may spell such a map in any way: with slices, transposes, FFTs or sums.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from ppl_rom.program.jaxpr.degrees import is_affine
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.jaxpr.nodes import FlatGraph, Level, Node, ancestors, evaluate
from ppl_rom.types import Array, PyTree

_COLUMNS_AT_ONCE = 8  # each holds a copy of the large values


class Folded(FlatGraph):
    """A traced ``fn(known, varying)``, with affine maps through large arrays replaced by small matrices.

    An array is large if it has over `limit` elements. Only those that depend on `varying` are avoided.

    Compute `matrices` once for each value of `known`, and then call this with ``(constants, known, varying,
    matrices)``, where `constants` are the graph's. It keeps none of the graph's data alive.
    """

    def __init__(self, graph: Graph, limit: int) -> None:
        super().__init__(graph.select().without_constants(), (Level.CONSTANT, Level.STATE))
        self._shortcuts: list[tuple[Node, list[Node]]] = []  # each replaced node as it was, and its sources
        # For each varying value, the small ones that it comes from through large values alone.
        origins = {leaf: [leaf] for leaf in self.inputs if leaf.level}
        for node in (each for each in ancestors(self.outputs) if each.level and each.primitive):
            varying = [arg for arg in node.args if arg.level]
            sources = list(dict.fromkeys(source for arg in varying for source in origins[arg]))
            origins[node] = sources if node.aval.size > limit else [node]
            small = all(each.aval.size <= limit and each.is_a(jnp.floating) for each in (node, *sources))
            if small and any(arg.aval.size > limit for arg in varying) and is_affine([node], sources):
                self._bypass(node, sources)

    def matrices(self, constants: list[Array], known: PyTree) -> list[jax.Array]:
        """Compute the matrix of each affine map that bypasses large arrays, for these `known` arguments.

        Each has shape (1 + the number of input elements, *the output's shape), and its first row is the
        offset.
        """
        given = dict(zip(self.leaves, jax.tree.leaves((constants, known)), strict=False))
        return [_matrix(node, sources, given) for node, sources in self._shortcuts]

    def _bypass(self, node: Node, sources: list[Node]) -> None:
        """Let `node` be computed straight from its `sources`, with a matrix that becomes a new last leaf."""
        self._shortcuts.append((replace(node), sources))
        rows = 1 + sum(source.aval.size for source in sources)
        matrix = Node(node.aval.update(shape=(rows, *node.aval.shape)), Level.CONSTANT, number=-1)
        self.leaves.append(matrix)
        node.args, node.result = (matrix, *sources), 0
        node.primitive = partial(_apply)  # a new object, since `evaluate` tells operations apart by it


def _matrix(node: Node, sources: list[Node], given: dict[Node, Array]) -> jax.Array:
    """Compute the affine map from `sources` to `node`, as its offset and a row for each input element."""
    origin, unravel = ravel_pytree([jnp.zeros(source.aval.shape, source.aval.dtype) for source in sources])

    def value_at(point: jax.Array) -> Array:
        return next(evaluate([node], given | dict(zip(sources, unravel(point), strict=True))))

    offset, linear = jax.linearize(value_at, origin)
    columns = jax.lax.map(linear, jnp.eye(len(origin), dtype=origin.dtype), batch_size=_COLUMNS_AT_ONCE)
    return jnp.concatenate([offset[None], columns])


def _apply(matrix: jax.Array, *sources: jax.Array) -> list[jax.Array]:
    point, _ = ravel_pytree(sources)
    return [matrix[0] + jnp.tensordot(point, matrix[1:], 1).astype(matrix.dtype)]
