"""A traced function as one flat graph of arrays, and the one evaluator of such graphs.

Calls are inlined and equal values are merged. Each array is a `Node`, which knows the arrays that it is
computed from, so any part of the function can be analysed, computed alone, or given another value.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from itertools import count, zip_longest
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ppl_rom.internals import of_jax
from ppl_rom.internals.of_jax import COND, SCAN, Jaxpr, JaxprEqn, Literal, ShapedArray, Var, type_of
from ppl_rom.program.jaxpr.fingerprint import exact
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.types import Array, PyTree


class Level(IntEnum):
    """What a value depends on: nothing that varies, the parameters and inputs (forcing), or the state too."""

    CONSTANT = 0
    FORCING = 1
    STATE = 2


class Body(NamedTuple):
    """The body of a scan, or one branch of a cond. Its `inputs` are leaves that stand for its arguments."""

    inputs: list["Node"]
    outputs: list["Node"]  # a scan's next carry comes first
    carry: range  # the positions of a scan's carry among the inputs


@dataclass(eq=False, repr=False)
class Node:
    """One array in a flat graph: either a result of an operation, or a leaf (an argument or a constant)."""

    aval: ShapedArray  # its shape and dtype
    level: Level
    name: str = ""  # of the operation
    primitive: Callable[..., Sequence[Array]] | None = None  # gives all of the operation's results
    args: tuple["Node", ...] = ()
    params: of_jax.Parameters = field(default_factory=dict)
    result: int = 0  # which of the operation's results this is
    value: Array | None = None  # of a constant leaf, if it is known
    bodies: Sequence[Body] = ()  # of a scan or a cond whose arguments aren't all constant
    number: int = field(default_factory=count().__next__)  # it is higher than its arguments' numbers

    def is_a(self, kind: DTypeLike) -> bool:
        """Tell whether the array's dtype is of this kind, such as `jnp.floating`."""
        return jnp.issubdtype(self.aval.dtype, kind)

    def apply(self, args: Iterable[Array]) -> Array:
        """Compute this array from other values of its arguments."""
        return self.primitive(*args)[self.result]  # type: ignore[misc]


class FlatGraph:
    """A traced function with its calls inlined, as a graph with one `Node` for each distinct array.

    Scans, conds and functions with custom derivative rules stay whole, as one operation each.

    Args:
        graph: the traced function. If it comes without its constants, they are leaves with no value.
        levels: whether each argument counts as constant, forcing or state. It is a tuple with a `Level`, or a
            pytree of them, for each argument.

    Attributes:
        leaves: the nodes of the graph's constants, and then of its arguments.
        outputs: the nodes of its results.
    """

    def __init__(self, graph: Graph, levels: PyTree = Level.CONSTANT) -> None:
        self._out_tree, jaxpr = graph.out_tree, graph.jaxpr
        self._operations: dict[Hashable, list[Node]] = {}
        self._shared: dict[Hashable, Node] = {}  # constants by their hash, and bodies' inputs by their place
        self._arrays: dict[Hashable, tuple[Array, Node]] = {}  # by identity, so that each is hashed once
        levels = jax.tree.leaves(jax.tree.broadcast(levels, graph.in_tree.unflatten(jaxpr.invars)))
        self.inputs = [Node(type_of(var), level) for var, level in zip(jaxpr.invars, levels, strict=True)]
        self.leaves = self._constants(jaxpr, graph.constants) + self.inputs
        self.outputs = self._inline(jaxpr, self.leaves)

    def __call__(self, *values: PyTree, given: Mapping[Node, Array] = {}) -> PyTree:
        """Compute the outputs from the `values` of all leaves. The nodes in `given` take those values."""
        bound = dict(zip(self.leaves, jax.tree.leaves(values), strict=True))
        return self._out_tree.unflatten(evaluate(self.outputs, {**given, **bound}))

    def _constants(self, jaxpr: Jaxpr, values: Sequence[Array]) -> list[Node]:
        return [self._constant(value, type_of(var)) for var, value in zip_longest(jaxpr.constvars, values)]

    def _constant(self, value: Array | None, aval: ShapedArray) -> Node:
        """Give the leaf node for a constant. Known arrays with equal values share one node."""
        if value is None or jnp.issubdtype(aval.dtype, jax.dtypes.extended):  # a random key has no NumPy form
            return Node(aval, Level.CONSTANT, value=value)
        if (key := (id(value), aval)) not in self._arrays:
            array = np.array(value, aval.dtype)
            node = self._shared.setdefault(exact(array), Node(aval, Level.CONSTANT, value=array))
            self._arrays[key] = value, node
        return self._arrays[key][1]

    def _inline(self, jaxpr: Jaxpr, leaves: Sequence[Node]) -> list[Node]:
        """Add a jaxpr's equations, given the nodes of its constants and inputs, and give its output nodes."""
        if any(eqn.primitive.name in of_jax.NEW_REFS for eqn in jaxpr.eqns):  # a write has no node of its own
            return self._call(of_jax.without_refs(jaxpr), leaves)
        nodes = dict(zip([*jaxpr.constvars, *jaxpr.invars], leaves, strict=True))

        def read(atom: Var | Literal) -> Node:
            return nodes[atom] if isinstance(atom, Var) else self._constant(atom.val, type_of(atom))

        for eqn in jaxpr.eqns:
            results = self._equation(eqn, list(map(read, eqn.invars)))
            nodes.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _call(self, body: Jaxpr | of_jax.ClosedJaxpr, args: Sequence[Node]) -> list[Node]:
        jaxpr, constants = of_jax.opened(body)
        return self._inline(jaxpr, [*self._constants(jaxpr, constants), *args])

    def _equation(self, eqn: JaxprEqn, args: list[Node]) -> list[Node]:
        """Give the nodes of an equation's results. Subclasses override this to rewrite operations."""
        name = of_jax.operation_name(eqn)
        if name in of_jax.CALLS:
            return self._call(of_jax.bodies(eqn)[0], args)
        if name in of_jax.IDENTITIES:
            return args
        level = max((arg.level for arg in args), default=Level.CONSTANT)
        bodies = self._bodies(eqn, args) if level and name in (SCAN, COND) else []
        key = (eqn.primitive, *args, *eqn.params.items())
        if bodies:  # a loop that was traced twice has two jaxprs, so it is known by its bodies' outputs
            options = map(eqn.params.get, of_jax.CONTROL_OPTIONS)
            key = (eqn.primitive, *args, *options, *((body.carry, *body.outputs) for body in bodies))
        if key not in self._operations:
            primitive = partial(of_jax.apply_primitive, eqn.primitive, eqn.params)
            self._operations[key] = [
                Node(type_of(var), level, name, primitive, tuple(args), eqn.params, result, bodies=bodies)
                for result, var in enumerate(eqn.outvars)
            ]
        return self._operations[key]

    def _bodies(self, eqn: JaxprEqn, args: list[Node]) -> list[Body]:
        """Flatten the bodies of a scan or a cond. All bodies share their inputs, so equal ones merge."""
        carry, bodies = of_jax.carry_positions(eqn), []
        operands = args[1:] if eqn.primitive.name == COND else args  # a cond's first one chooses the branch
        for body in of_jax.bodies(eqn):
            avals = list(map(type_of, of_jax.opened(body)[0].invars))
            levels, before = [arg.level for arg in operands], None
            while levels != before:  # a carry that starts constant may not stay so
                before = list(levels)
                places = enumerate(zip(avals, levels, strict=True))
                inputs = [self._shared.setdefault((at, *kind), Node(*kind)) for at, kind in places]
                outputs = self._call(body, inputs)
                for at, output in zip(carry, outputs, strict=False):
                    levels[at] = max(levels[at], output.level)
            bodies.append(Body(inputs, outputs, carry))
        return bodies


def ancestors(targets: Iterable[Node], given: Iterable[Node] = ()) -> list[Node]:
    """List the targets and all that they are computed from, in order, going no further back than `given`."""
    stops, waiting, found = set(given), list(targets), set()
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += () if node in stops else node.args
    return sorted(found, key=lambda node: node.number)


def evaluate(targets: Sequence[Node], given: Mapping[Node, Array | Callable[[], Array]]) -> Iterator[Array]:
    """Yield each target's value in turn, computing only what lies between it and the `given` nodes.

    A node is given as an array, or as a function that makes the array when it is first needed. Values are
    dropped after their last use. This works under any JAX transformation.
    """
    order = ancestors(targets, given)
    uses = Counter([*targets, *(arg for node in order if node not in given for arg in node.args)])
    values: dict[Node, PyTree] = {}

    def take(node: Node) -> Array:
        uses[node] -= 1
        return values[node] if uses[node] else values.pop(node)

    pending, applied = iter(order), None
    for target in targets:
        while target not in values:
            node = next(pending)
            if node in given:
                value = given[node]
                array = jnp.asarray(value() if callable(value) else value, node.aval.dtype)
                values[node] = array.reshape(node.aval.shape)
            elif node.primitive is None:
                values[node] = node.value
            else:
                args = list(map(take, node.args))
                if node.primitive is not applied:  # an operation's results are next to each other in order
                    applied, results = node.primitive, node.primitive(*args)
                values[node] = results[node.result]
        yield take(target)


def tests_for_nan(graph: Graph, marked: Sequence[bool]) -> bool:
    """Tell whether a function asks if something is NaN that it computes from its `marked` arguments.

    `marked` has an entry for each leaf of the arguments. Functions with derivative rules of their own, such
    as softplus, test for NaN only to pass it on, so their tests don't count.
    """
    levels = graph.in_tree.unflatten([Level.STATE if mark else Level.CONSTANT for mark in marked])
    return _NanSearch(graph.without_constants(), levels).found


class _NanSearch(FlatGraph):
    """A flat graph that, as it is built, sets `found` if a state-dependent value is tested for NaN.

    The tests that count are ``isfinite(x)`` and a comparison of x with itself.
    """

    found = False

    def _equation(self, eqn: JaxprEqn, args: list[Node]) -> list[Node]:
        name, results = eqn.primitive.name, super()._equation(eqn, args)
        if name == of_jax.IS_FINITE or (name in of_jax.EQUALITIES and args[0] is args[1]):
            self.found |= args[0].level == Level.STATE
        if name == SCAN:  # not every result of a scan need depend on the marked arguments
            for result in (each for each in results if each.bodies):
                result.level = result.bodies[0].outputs[result.result].level
        return results
