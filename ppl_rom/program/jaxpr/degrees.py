"""Which polynomial a flat graph computes, read from its operations. This is the one proof of linearity.

No sample of points could prove as much, and nor could a constant derivative, which x + floor(x) has too.

Any value that isn't a polynomial in its arguments becomes a *factor* of its own, as the state and each
parameter are. So r u / (1 + u) + ν Δu has the monomials (q,) and (u, ν), where q is the quotient.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from ppl_rom.internals import of_jax
from ppl_rom.internals.of_jax import BILINEAR, COND, EXPONENT, LENGTH, LINEAR, WHOLE_POWERS, ShapedArray
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.jaxpr.nodes import Body, FlatGraph, Level, Node, ancestors
from ppl_rom.transport.derivatives import if_differentiable
from ppl_rom.types import PyTree

Monomial = tuple[Node, ...]  # its factors, with repeats
Monomials = frozenset[Monomial]

SMALL = 64  # a factor of up to this many numbers is computed whole; a larger one must be interpolated
_MOST_FACTORS, _MOST_MONOMIALS = 6, 64
_CONSTANT: Monomials = frozenset([()])


def expand(
    targets: Sequence[Node], state: Node, degree: int, given: Mapping[Node, Monomials] = {}
) -> dict[Node, Monomials]:
    """Find the monomials, of at most `degree` in the state, that the targets and their ancestors may hold.

    A monomial is a tuple of the nodes that it multiplies. A node that is no such polynomial becomes a factor
    of its own. Every leaf that depends on the state counts as `state`. The search goes no further back than
    the nodes whose monomials are `given`.
    """
    found = dict(given)
    for node in ancestors(targets, given):
        if node in found:
            continue
        if node.level == Level.CONSTANT:
            found[node] = _CONSTANT
        elif node.primitive is None:
            found[node] = frozenset([(state if node.level == Level.STATE else node,)])
        else:
            monomials = _combine(node, [found[arg] for arg in node.args], state, degree)
            fits = 0 < len(monomials) <= _MOST_MONOMIALS and all(_fits(m, state, degree) for m in monomials)
            found[node] = monomials if fits else frozenset([(node,)])
    return found


def is_affine(targets: Sequence[Node], sources: Sequence[Node] = ()) -> bool:
    """Tell whether each target is provably A x + b, with constant A and b.

    Here x holds the graph's inputs that are marked `Level.STATE`, and the `sources`, which are treated alike.
    """
    x = Node(ShapedArray((), jnp.float32), Level.STATE)
    monomials = expand(targets, x, 1, dict.fromkeys(sources, frozenset([(x,)])))
    return all(monomials[target] <= {(), (x,)} for target in targets)


def is_interpolated(factor: Node) -> bool:
    """Tell whether a monomial's factor is a computed array so large that a ROM must interpolate it (DEIM)."""
    return factor.primitive is not None and factor.aval.size > SMALL


def data_arguments(node: Node, table: Mapping[str, slice]) -> range:
    """Give the positions of a node's data arguments, as opposed to others such as indices.

    `table` holds a slice of positions for each operation's name. The range is empty if the operation isn't
    listed, or if any other argument isn't constant.
    """
    data = range(len(node.args))[table.get(node.name, slice(0))]
    return range(0) if any(arg.level for at, arg in enumerate(node.args) if at not in data) else data


def _combine(node: Node, args: list[Monomials], state: Node, degree: int) -> Monomials:
    """Find an operation's monomials from those of its arguments. There are none if it is no polynomial."""
    if node.bodies and not (node.name == COND and node.args[0].level):  # a varying choice is a jump
        branches = [_through_body(node, body, args, state, degree) for body in node.bodies]
        return frozenset().union(*branches) if all(branches) else frozenset()
    if not all(each.is_a(jnp.inexact) for each in (node, *node.args) if each.level):
        return frozenset()
    if node.name == of_jax.CUSTOM_JVP and _has_affine_body(node) and _has_constant_slope(node):
        return _CONSTANT.union(*args)
    if node.name in BILINEAR:
        return _multiply(*args)
    power = node.params.get(EXPONENT, 2)
    if node.name in WHOLE_POWERS and 0 <= power <= _MOST_FACTORS:
        result = _CONSTANT
        for _ in range(power):
            result = _multiply(result, args[0]) if len(result) <= _MOST_MONOMIALS else result
        return result
    return frozenset().union(*(args[at] for at in data_arguments(node, LINEAR)))


def _through_body(node: Node, body: Body, args: list[Monomials], state: Node, degree: int) -> Monomials:
    """Find the monomials of a branch, or of a scan by fixed-point iteration on its carry.

    There are none if the body computes a non-polynomial factor, since its node doesn't exist outside it.
    """
    factors = {factor for monomials in args for each in monomials for factor in each}
    operands = args[1:] if node.name == COND else args  # a cond's first argument chooses the branch
    given = dict(zip(body.inputs, operands, strict=True))
    result: Monomials = frozenset()
    for _ in range(node.params.get(LENGTH, 1)):
        found, before = expand(body.outputs, state, degree, given), dict(given)
        if any(factor not in factors for output in body.outputs for each in found[output] for factor in each):
            return frozenset()
        result |= found[body.outputs[node.result]]
        for at, output in zip(body.carry, body.outputs, strict=False):
            given[body.inputs[at]] |= found[output]
        if given == before:
            break
    return result


def _has_affine_body(node: Node) -> bool:
    """Tell whether a function with its own derivative rule is affine, provided that its callbacks are.

    The rule can't show this, since it may be a rough one, such as a frozen Jacobian.
    """
    (jaxpr,) = of_jax.inner_jaxprs(node.params)
    graph = Graph(jaxpr, [], jax.tree.structure(node.args), jax.tree.structure(jaxpr.outvars))
    outputs = FlatGraph(graph, tuple(arg.level for arg in node.args)).outputs
    callbacks = [each for each in ancestors(outputs) if each.level and of_jax.CALLBACK in each.params]
    return is_affine([*outputs, *(arg for each in callbacks for arg in each.args)], callbacks)


def _has_constant_slope(node: Node) -> bool:
    """Tell whether a function's custom derivative rule gives the same derivative everywhere.

    Only that rule can speak for a simulator that runs outside JAX, behind a callback.
    """
    args = {at: jax.ShapeDtypeStruct(arg.aval.shape, arg.aval.dtype) for at, arg in enumerate(node.args)}
    varying = {at: args[at] for at in args if node.args[at].level}

    def slope(args: dict, point: dict, direction: dict) -> PyTree:
        return jax.jvp(lambda given: node.apply((args | given).values()), [point], [direction])[1]

    with if_differentiable():
        return not Graph.trace(slope, args, varying, varying).needed_keys()[1]
    return False


def _multiply(left: Monomials, right: Monomials) -> Monomials:
    return frozenset(tuple(sorted(a + b, key=lambda factor: factor.number)) for a in left for b in right)


def _fits(monomial: Monomial, state: Node, degree: int) -> bool:
    """Tell whether a monomial has few enough factors, and at most `degree` in the state.

    A large nonlinear factor, which a ROM interpolates from a few cells, may be multiplied by coefficients,
    but not by the state or by another such factor. Where a monomial fails, its whole node becomes a new
    factor.
    """
    power, interpolated = monomial.count(state), sum(map(is_interpolated, monomial))
    has_one_field = not interpolated or power + interpolated == 1
    return len(monomial) <= _MOST_FACTORS and power <= degree and has_one_field
