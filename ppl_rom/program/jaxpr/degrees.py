"""Which polynomial a graph computes, read from its operations. No sample of points could prove as much.

Any value that isn't a polynomial in its arguments becomes a *factor* of its own, as the state and each
parameter are. So r u / (1 + u) + ν Δu has the monomials (q,) and (u, ν), where q is the quotient.
"""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp

from ppl_rom.program.jaxpr.unrolled import Level, Loop, Node, ancestors

Monomial = tuple[Node, ...]  # its factors, with repeats
Monomials = frozenset[Monomial]

SMALL = 64  # a factor of up to this many numbers is computed whole; a larger one must be interpolated
_MOST_FACTORS, _MOST_MONOMIALS = 6, 64
_CONSTANT: Monomials = frozenset([()])

# Operations, with the arguments that hold the data. They are linear in those, if the others are constant.
_ALL, _FIRST = slice(None), slice(1)
MOVING = {
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "tile"), _ALL),
    **dict.fromkeys(("concatenate", "stack", "split", "unstack", "pad"), _ALL),
    "gather": _FIRST,
    "dynamic_slice": _FIRST,
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
    "select_n": slice(1, None),
}
_LINEAR = {
    **MOVING,
    **dict.fromkeys(("add", "add_any", "sub", "neg", "reduce_sum", "reduce_window_sum", "cumsum"), _ALL),
    **dict.fromkeys(("fft", "real", "imag", "conj", "complex", "convert_element_type"), _ALL),
    **dict.fromkeys(("scatter-add", "scatter-sub"), slice(0, 3, 2)),
    **dict.fromkeys(("triangular_solve", "tridiagonal_solve", "custom_linear_solve"), slice(-1, None)),
    "div": _FIRST,
}
_BILINEAR = ("mul", "dot_general", "conv_general_dilated")


def expand(
    targets: Sequence[Node], state: Node, degree: int, given: Mapping[Node, Monomials] | None = None
) -> dict[Node, Monomials]:
    """The monomials that the targets and their ancestors may hold, of at most `degree` in the state.

    Every leaf that depends on the state counts as `state`, unless its monomials are `given`.
    """
    found = dict(given or {})
    for node in ancestors(targets):
        if node in found:
            continue
        if node.level == Level.CONSTANT:
            found[node] = _CONSTANT
        elif node.primitive is None:
            found[node] = frozenset([(state if node.level == Level.STATE else node,)])
        else:
            args = [found[arg] for arg in node.args]
            monomials = _repeat(node, node.loop, args, state, degree) if node.loop else _combine(node, args)
            fits = 0 < len(monomials) <= _MOST_MONOMIALS and all(_fits(m, state, degree) for m in monomials)
            found[node] = monomials if fits else frozenset([(node,)])
    return found


def is_affine(monomials: Monomials) -> bool:
    """In the state, the parameters and the inputs together."""
    return all(len(each) <= 1 and not any(factor.primitive for factor in each) for each in monomials)


def is_interpolated(factor: Node) -> bool:
    return factor.primitive is not None and factor.aval.size > SMALL


def moved_arguments(node: Node, table: dict[str, slice] = MOVING) -> range:
    """The positions of the data, if the node is in `table` and its other arguments are constant."""
    data = range(len(node.args))[table.get(node.name, slice(0))]
    return range(0) if any(arg.level for at, arg in enumerate(node.args) if at not in data) else data


def _combine(node: Node, args: list[Monomials]) -> Monomials:
    """Empty if the operation is no polynomial."""
    if not all(each.is_a(jnp.inexact) for each in (node, *node.args) if each.level):
        return frozenset()
    if node.name in _BILINEAR:
        return _multiply(*args)
    if node.name in ("square", "integer_pow") and 0 <= (power := node.params.get("y", 2)) <= _MOST_FACTORS:
        result = _CONSTANT
        for _ in range(power):
            result = _multiply(result, args[0]) if len(result) <= _MOST_MONOMIALS else result
        return result
    return frozenset().union(*(args[at] for at in moved_arguments(node, _LINEAR)))


def _repeat(node: Node, loop: Loop, args: list[Monomials], state: Node, degree: int) -> Monomials:
    """Of a scan, by going round until nothing is added. Empty if its body makes factors of its own."""
    factors = {factor for monomials in args for each in monomials for factor in each}
    given, result = dict(zip(loop.inputs, args, strict=True)), frozenset[Monomial]()
    for _ in range(node.params["length"]):
        found, before = expand(loop.outputs, state, degree, given), dict(given)
        if any(factor not in factors for output in loop.outputs for each in found[output] for factor in each):
            return frozenset()
        result |= found[loop.outputs[node.result]]
        for at, output in zip(loop.carry, loop.outputs, strict=False):
            given[loop.inputs[at]] |= found[output]
        if given == before:
            break
    return result


def _multiply(left: Monomials, right: Monomials) -> Monomials:
    return frozenset(tuple(sorted(a + b, key=lambda factor: factor.number)) for a in left for b in right)


def _fits(monomial: Monomial, state: Node, degree: int) -> bool:
    """An interpolated factor may have coefficients, but times another field it is interpolated anew."""
    power, interpolated = monomial.count(state), sum(map(is_interpolated, monomial))
    return (
        len(monomial) <= _MOST_FACTORS and power <= degree and (not interpolated or power + interpolated == 1)
    )
