"""A program's step as the flat graph that Galerkin projection reads, with its integrator's loops unrolled."""

from collections.abc import Callable, Iterable
from functools import cache

import jax
import jax.numpy as jnp
from jax import lax

from ppl_rom.internals import of_jax
from ppl_rom.internals.of_jax import COND, LABEL, LENGTH, REVERSE, SCAN, JaxprEqn, bodies, carry_positions
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.jaxpr.nodes import FlatGraph, Level, Node
from ppl_rom.program.rates import RATE, STATE, has_marks

MOST_OPERATIONS = 300_000  # met while unrolling, which takes a few seconds
HIDDEN_MARKS = "it is called inside a while loop or a branch"


class Unsupported(Exception):
    """The step has no fast reduced form. The message is a clause that says why."""


class Unrolled(FlatGraph):
    """The flat graph of ``output = step(state, *forcing)``, rewritten to show the polynomial in it.

    Custom derivative rules are dropped on purpose, since only the step's values matter.

    With `cut`, the calls of a function marked by `right_hand_side` are taken out, and the loops around them
    are unrolled. Call j is given `stages[j]`, and the step goes on with the leaf `slopes[j]`. What the call
    computes is `rates[j]`, from the leaf `marked`, which all calls share. So two calls are the same function
    if their rates are the same node.
    """

    def __init__(self, graph: Graph, cut: bool) -> None:
        self._cut, self._operations_met, self._rows = cut, 0, cache(self._unstack)
        self.stages: list[Node] = []
        self.rates: list[Node] = []
        self.slopes: list[Node] = []
        forcing = [Level.FORCING for _ in graph.jaxpr.invars[1:]]
        super().__init__(graph, (Level.STATE, *forcing))
        (self.state, *self.forcing), (self.output,) = self.inputs, self.outputs

    def _equation(self, eqn: JaxprEqn, args: list[Node]) -> list[Node]:
        """Give the nodes of an equation's results, rewriting operations that would hide a polynomial.

        Custom derivatives are inlined, a division by a parameter or input becomes a product, and a whole
        exponent becomes an integer power. If asked, calls of the marked right-hand side are taken out too.
        """
        name = eqn.primitive.name
        self._operations_met += 1
        if self._operations_met > MOST_OPERATIONS:
            raise Unsupported(f"its loops take over {MOST_OPERATIONS:,} operations")
        if name in of_jax.CUSTOM_DERIVATIVES:
            return self._call(bodies(eqn)[0], args)
        if name == of_jax.STOP_GRADIENT:
            return args
        if self._cut and name == of_jax.NAMED and eqn.params[LABEL] in (STATE, RATE):
            return [self._mark(eqn.params[LABEL], args[0])]
        to_cut = self._cut and name in (SCAN, COND) and any(arg.level for arg in args)
        if to_cut and any(map(has_marks, bodies(eqn))):
            return self._unroll(eqn, args)
        by_forcing = name == of_jax.DIVIDE and args[0].level > args[1].level == Level.FORCING
        if by_forcing and args[1].is_a(jnp.floating):  # x / Re is linear in x, with the coefficient 1 / Re
            return self._traced(_times_reciprocal, *args)
        exponent = args[1].value if name == of_jax.POWER else None
        if exponent is not None and not exponent.shape and exponent % 1 == 0:
            power = eqn.replace(primitive=lax.integer_pow_p, params={of_jax.EXPONENT: int(exponent)})
            return super()._equation(power, args[:1])
        results = super()._equation(eqn, args)
        if name == of_jax.SOLVE:  # even an iterative one counts as linear, since the projection is checked
            results[0].name = name
        return results

    def _traced(self, fn: Callable, *args: Node) -> list[Node]:
        shapes = [jax.ShapeDtypeStruct(arg.aval.shape, arg.aval.dtype) for arg in args]
        return self._call(jax.make_jaxpr(fn)(*shapes), args)

    def _unroll(self, scan: JaxprEqn, args: list[Node]) -> list[Node]:
        """Inline every iteration of a scan that calls the marked right-hand side. A cond is `Unsupported`.

        Only such loops are unrolled, since a long loop of stencils would take for ever to compile.
        """
        if scan.primitive.name == COND:
            raise Unsupported(HIDDEN_MARKS)
        (body,), length, places = bodies(scan), scan.params[LENGTH], carry_positions(scan)
        if not 0 < length <= MOST_OPERATIONS:
            raise Unsupported(f"it has a loop of {length:,} steps")
        fixed, carry, stacked = args[: places.start], args[places.start : places.stop], []
        order = slice(None, None, -1 if scan.params[REVERSE] else 1)
        for at in range(length)[order]:
            row = [self._rows(xs)[at] for xs in args[places.stop :]]
            results = self._call(body, fixed + carry + row)
            carry = results[: len(places)]
            stacked.append(results[len(places) :])
        outputs = zip(*stacked[order], strict=True)
        return carry + [self._traced(lambda *rows: jnp.stack(rows), *each)[0] for each in outputs]

    def _unstack(self, array: Node) -> list[Node]:
        if array.value is None:
            return self._traced(jnp.unstack, array)
        return [self._constant(row, array.aval.update(shape=row.shape)) for row in array.value]

    def _mark(self, label: str, given: Node) -> Node:
        """Record an argument or result of the marked right-hand side, and give the leaf that replaces it."""
        if not self.stages:
            self.marked = Node(given.aval, Level.STATE)
        if (given.aval.shape, given.aval.dtype) != (self.marked.aval.shape, self.marked.aval.dtype):
            raise Unsupported("the marked function's arguments and results differ in size or dtype")
        if label == STATE:
            self.stages.append(given)
            return self.marked
        self.rates.append(given)
        self.slopes.append(Node(given.aval, Level.STATE))
        return self.slopes[-1]


def _times_reciprocal(x: jax.Array, divisor: jax.Array) -> jax.Array:
    return lax.mul(x, lax.integer_pow(divisor, -1))


def rounding(nodes: Iterable[Node]) -> float:
    """Give the machine epsilon of the coarsest floating-point type among the nodes that the state reaches."""
    dtypes = {node.aval.dtype for node in nodes if node.level == Level.STATE and node.is_a(jnp.inexact)}
    return max(float(jnp.finfo(dtype).eps) for dtype in {*dtypes, jnp.result_type(float)})
