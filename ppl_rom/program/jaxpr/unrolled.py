"""A traced step as one flat graph: calls inlined, loops around marks unrolled, and equal values merged."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.rates import RATE, STATE, has_marks

MOST_OPERATIONS = 300_000  # met while unrolling, which takes a few seconds

# Each of these only wraps the jaxpr under the given key. Custom derivatives are dropped on purpose.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_IDENTITIES = {"name", "copy", "stop_gradient", "optimization_barrier"}


class Unsupported(Exception):
    """The step has no fast form. The message is a clause that says why."""


class Level(IntEnum):
    """What a value depends on. FORCING is parameters and inputs."""

    CONSTANT = 0
    FORCING = 1
    STATE = 2


class Loop(NamedTuple):
    """The body of a scan that stays whole. `inputs` stand for its arguments, some of which are the carry."""

    inputs: list["Node"]
    outputs: list["Node"]  # the carry first
    carry: range


@dataclass(eq=False, repr=False)
class Node:
    """An array. Its `number` is higher than its arguments'. A leaf has no `primitive`."""

    number: int
    aval: Any
    level: Level
    primitive: Any = None
    args: tuple["Node", ...] = ()
    params: dict[str, Any] = field(default_factory=dict)
    result: int = 0  # which of the primitive's results this is
    value: Any = None  # of a constant leaf
    loop: Loop | None = None

    @property
    def name(self) -> str:
        return self.primitive.name if self.primitive else ""

    def is_a(self, kind: Any) -> bool:
        return jnp.issubdtype(self.aval.dtype, kind)

    def apply(self, args: Sequence[Any]) -> Any:
        results = self.primitive.bind(*args, **self.primitive.get_bind_params(self.params))
        return results[self.result] if self.primitive.multiple_results else results


class Unrolled:
    """The graph of ``output = step(state, *forcing)``.

    With `cut`, marked right-hand sides are taken out. Call j is given `stages[j]`, and the step goes on with
    the leaf `slopes[j]`. What the call computes is `rates[j]`, from the leaf `marked`, which all calls share:
    so two calls are the same function if their rates are the same node.
    """

    def __init__(self, graph: Graph, cut: bool) -> None:
        self._cut, self._count, self._met = cut, 0, 0
        self._known: dict[Any, Any] = {}
        self._arrays: dict[int, tuple[Any, Node]] = {}
        self.stages: list[Node] = []
        self.rates: list[Node] = []
        self.slopes: list[Node] = []
        state, *forcing = (var.aval for var in graph.jaxpr.invars)
        self.state = self.marked = self._node(state, Level.STATE)
        self.forcing = [self._node(aval, Level.FORCING) for aval in forcing]
        (self.output,) = self._inline(graph.jaxpr, graph.constants, [self.state, *self.forcing])

    def _node(self, aval: Any, level: Level, *rest: Any, **named: Any) -> Node:
        self._count += 1
        return Node(self._count, aval, level, *rest, **named)

    def _constant(self, value: Any, aval: Any) -> Node:
        if jnp.issubdtype(aval.dtype, jax.dtypes.extended):
            return self._node(aval, Level.CONSTANT, value=value)
        if id(value) not in self._arrays or self._arrays[id(value)][1].aval != aval:
            array = np.array(value, aval.dtype)
            key = (array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest())
            self._arrays[id(value)] = (
                value,
                self._known.setdefault(key, self._node(aval, Level.CONSTANT, value=array)),
            )
        return self._arrays[id(value)][1]

    def _inline(self, jaxpr: Any, constants: Sequence[Any], args: Sequence[Node]) -> list[Node]:
        nodes = dict(zip(jaxpr.invars, args, strict=True))
        closed_over = dict(zip(jaxpr.constvars, constants, strict=True))

        def read(var: Any) -> Node:
            if isinstance(var, core.Literal):
                return self._constant(var.val, var.aval)
            return nodes[var] if var in nodes else self._constant(closed_over[var], var.aval)

        for eqn in jaxpr.eqns:
            self._met += 1
            if self._met > MOST_OPERATIONS:
                raise Unsupported(f"its loops take over {MOST_OPERATIONS:,} operations")
            nodes.update(zip(eqn.outvars, self._equation(eqn, list(map(read, eqn.invars))), strict=True))
        return list(map(read, jaxpr.outvars))

    def _call(self, inner: Any, args: Sequence[Node]) -> list[Node]:
        return self._inline(getattr(inner, "jaxpr", inner), getattr(inner, "consts", ()), args)

    def _equation(self, eqn: Any, args: list[Node]) -> list[Node]:
        name, avals = eqn.primitive.name, [var.aval for var in eqn.outvars]
        if name in _CALLS:
            return self._call(eqn.params[_CALLS[name]], args)
        if name == "scan" and any(arg.level for arg in args):
            marked = self._cut and has_marks(eqn.params["jaxpr"])
            return self._unroll(eqn, args) if marked else self._keep_whole(eqn, args, avals)
        if name == "name" and self._cut and eqn.params["name"] in (STATE, RATE):
            return [self._mark(eqn.params["name"], args[0])]
        if name in _IDENTITIES:
            return args
        if name == "div" and args[0].level > args[1].level == Level.FORCING and args[1].is_a(jnp.floating):
            inverse = self._apply(lax.integer_pow_p, args[1:], {"y": -1}, [args[1].aval])
            return self._traced(lax.mul, args[0], *inverse)  # x / Re is linear in x, with a coefficient
        if (
            name == "pow"
            and (exponent := args[1].value) is not None
            and not exponent.shape
            and exponent % 1 == 0
        ):
            return self._apply(lax.integer_pow_p, args[:1], {"y": int(exponent)}, avals)
        return self._apply(eqn.primitive, args, eqn.params, avals)

    def _apply(self, primitive: Any, args: Sequence[Node], params: dict, avals: Sequence[Any]) -> list[Node]:
        key = (primitive, *args, *params.items())
        if key not in self._known:
            level = max((arg.level for arg in args), default=Level.CONSTANT)
            self._known[key] = [
                self._node(aval, level, primitive, tuple(args), params, result)
                for result, aval in enumerate(avals)
            ]
        return self._known[key]

    def _traced(self, fn: Callable[..., Any], *args: Node) -> list[Node]:
        shapes = [jax.ShapeDtypeStruct(arg.aval.shape, arg.aval.dtype) for arg in args]
        return self._call(jax.make_jaxpr(fn)(*shapes), args)

    def _keep_whole(self, eqn: Any, args: list[Node], avals: list[Any]) -> list[Node]:
        """Unrolled, a long loop of stencils would take XLA for ever."""
        body, carry = eqn.params["jaxpr"], _carry(eqn)
        levels, before = [arg.level for arg in args], None
        while levels != before:  # a carry that starts constant may not stay so
            before = list(levels)
            places = enumerate(zip(body.in_avals, levels, strict=True))
            inputs = [self._known.setdefault(("input", at, *kind), self._node(*kind)) for at, kind in places]
            outputs = self._call(body, inputs)
            for at, output in zip(carry, outputs, strict=False):
                levels[at] = max(levels[at], output.level)
        # Bodies share their inputs, so that a loop that was traced twice is known by its outputs.
        key = ("loop", *args, *outputs, carry, eqn.params["length"], eqn.params["reverse"])
        results = self._known.setdefault(key, self._apply(eqn.primitive, args, eqn.params, avals))
        for result in results:
            result.loop = Loop(inputs, outputs, carry)
        return results

    def _unroll(self, eqn: Any, args: list[Node]) -> list[Node]:
        params, carried = eqn.params, _carry(eqn)
        body, length, n_carry, end = params["jaxpr"], params["length"], len(carried), carried.stop
        fixed, carry, stacked = args[: carried.start], args[carried.start : end], []
        if not 0 < length <= MOST_OPERATIONS:
            raise Unsupported(f"it has a loop of {length:,} steps")
        rows = [self._rows(each) for each in args[end:]]
        order = slice(None, None, -1 if params["reverse"] else 1)
        for at in range(length)[order]:
            results = self._call(body, [*fixed, *carry, *(each[at] for each in rows)])
            carry = results[:n_carry]
            stacked.append(results[n_carry:])
        outputs = zip(*stacked[order], strict=True)
        return carry + [self._traced(lambda *rows: jnp.stack(rows), *each)[0] for each in outputs]

    def _rows(self, array: Node) -> list[Node]:
        if array.value is not None:
            return [self._constant(row, array.aval.update(shape=row.shape)) for row in array.value]
        if (key := ("rows", array)) not in self._known:
            self._known[key] = self._traced(jnp.unstack, array)
        return self._known[key]

    def _mark(self, name: str, given: Node) -> Node:
        if not self.stages:
            self.marked = self._node(given.aval, Level.STATE)
        if (given.aval.shape, given.aval.dtype) != (self.marked.aval.shape, self.marked.aval.dtype):
            raise Unsupported("the marked function's arguments and results differ in size or dtype")
        if name == STATE:
            self.stages.append(given)
            return self.marked
        self.rates.append(given)
        self.slopes.append(self._node(given.aval, Level.STATE))
        return self.slopes[-1]


def _carry(scan: Any) -> range:
    """The positions of the carry among the arguments. What is scanned has one more axis outside the body."""
    body = scan.params["jaxpr"]
    n_xs = sum(var.aval.ndim > inner.ndim for var, inner in zip(scan.invars, body.in_avals, strict=True))
    size = sum(var.aval.ndim == inner.ndim for var, inner in zip(scan.outvars, body.out_avals, strict=True))
    return range(len(scan.invars) - n_xs - size, len(scan.invars) - n_xs)


def ancestors(targets: Iterable[Node], given: Iterable[Node] = ()) -> list[Node]:
    """The targets and what they are computed from, in order, going no further back than `given`."""
    stops, waiting, found = set(given), list(targets), set()
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += () if node in stops else node.args
    return sorted(found, key=lambda node: node.number)


def evaluate(targets: Sequence[Node], given: Mapping[Node, Callable[[], Any]]) -> Iterator[Any]:
    """Each target's value in turn, under any JAX transformation. Values are dropped after their last use."""
    order = ancestors(targets, given)
    uses = Counter([*targets, *(arg for node in order if node not in given for arg in node.args)])
    values: dict[Node, Any] = {}

    def take(node: Node) -> Any:
        uses[node] -= 1
        return values[node] if uses[node] else values.pop(node)

    pending = iter(order)
    for target in targets:
        while target not in values:
            node = next(pending)
            if node in given:
                values[node] = jnp.asarray(given[node](), node.aval.dtype).reshape(node.aval.shape)
            else:
                values[node] = node.apply(list(map(take, node.args))) if node.primitive else node.value
        yield take(target)


def rounding(nodes: Iterable[Node]) -> float:
    """The machine epsilon of the coarsest floating-point type among `nodes` that depend on the state."""
    dtypes = {node.aval.dtype for node in nodes if node.level == Level.STATE and node.is_a(jnp.inexact)}
    return max(float(jnp.finfo(dtype).eps) for dtype in {*dtypes, jnp.result_type(float)})
