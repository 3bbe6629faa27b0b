"""A step's nonlinear terms at a few cells, as a short list of named operations that a file can hold.

Empirical interpolation (DEIM) needs each such term at a few cells only, and so never forms the whole state.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ppl_rom.internals.of_jax import CONVERT, EXPONENT, INTEGER_POWER, MOVING
from ppl_rom.program.jaxpr.degrees import Monomials, data_arguments, is_interpolated
from ppl_rom.program.jaxpr.nodes import Level, Node, evaluate
from ppl_rom.rom.galerkin.analysis.unrolled import Unsupported
from ppl_rom.types import Array, Namespace

# A step is a name and the numbers of earlier steps; or "read" or "constant", and a range of rows.
Operations = tuple[tuple[str, tuple[int, ...]], ...]

MOST_STEPS = 200


def _named(name: str) -> Callable[..., Array]:
    return lambda xp, *args: getattr(xp, name)(*args) * 1.0  # truth values are numbers too


_SAME_NAME = "add abs sign floor ceil square sqrt cbrt exp exp2 expm1 log log1p sin cos tan sinh cosh tanh"
_COMPARISONS = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal"}
_OTHER_NAME = {
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative", "pow": "power"},
    **{"max": "maximum", "min": "minimum", "rem": "fmod", "trunc": "trunc", "ne": "not_equal"},
    **{"and": "logical_and", "or": "logical_or", "not": "logical_not"},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
# All that a file can ask for, by the name of JAX's primitive. `xp` is NumPy or `jax.numpy`.
OPERATIONS: dict[str, Callable[..., Array]] = {
    **{name: _named(name) for name in _SAME_NAME.split()},
    **{name: _named(other) for name, other in (_OTHER_NAME | _COMPARISONS).items()},
    "rsqrt": lambda xp, x: 1 / xp.sqrt(x),
    "logistic": lambda xp, x: xp.exp(-xp.logaddexp(0, -x)),
    "clamp": lambda xp, low, x, high: xp.clip(x, low, high),
    "select_n": lambda xp, which, no, yes: xp.where(which != 0, yes, no),
}
_SWITCHES = {"abs", "sign", "floor", "ceil", "trunc", "rem", "max", "min", "clamp", "select_n", "ne"}
_SWITCHES |= set(_COMPARISONS)
_ON_INTEGERS = {"add", "sub", "mul", "neg", "square", *_SWITCHES}  # where floats give the same result


def run_steps(steps: Operations, reads: Array, constants: Array, xp: Namespace) -> list[Array]:
    """Evaluate a list of pointwise operations at a few cells, and return the value of each operation.

    `reads` holds the inputs that are affine in the state and forcing, and `constants` the fixed ones. Cells
    run along the first axis of both. `xp` is NumPy or `jax.numpy`.
    """
    values: list[Array] = []
    for name, args in steps:
        if name in ("read", "constant"):
            values.append((reads if name == "read" else constants)[slice(*args)])
        else:
            values.append(OPERATIONS[name](xp, *(values[at] for at in args)))
    return values


def checked_steps(saved: Sequence[Sequence], n_reads: int, n_constants: int) -> Operations:
    """Validate a list of pointwise operations that was read from a ROM's file, and return it as tuples.

    Raises ValueError if one is unknown, or uses a value that isn't there.
    """
    steps = tuple((str(name), tuple(map(int, args))) for name, args in saved)
    rows = {"read": n_reads, "constant": n_constants}
    if unknown := {name for name, _ in steps} - {*rows, *OPERATIONS}:
        raise ValueError(f"it asks for the unknown operations {sorted(unknown)}")
    for number, (name, args) in enumerate(steps):
        in_range = all(0 <= at <= rows.get(name, number - 1) for at in args)
        if not in_range or (name in rows and len(args) != 2):
            raise ValueError(f"its operation {name!r} takes values that it lacks")
    return steps


class CellTracer:
    """Builds the list of pointwise operations, `steps`, that computes a nonlinear term at a few cells.

    It follows those cells back through the graph, until it meets values that are affine in the state and
    forcing. Those are the `reads`: whatever linear work lies behind them, stencils or transforms, becomes a
    matrix.
    """

    def __init__(self, monomials: Mapping[Node, Monomials]) -> None:
        self.steps: list[tuple[str, tuple[int, ...]]] = []
        self.reads: list[tuple[Node, np.ndarray]] = []
        self.constants = np.empty(0)
        self._monomials = monomials
        self._found: dict[tuple[Node, bytes], int] = {}
        self._visits = 0
        self._origins = cache(_origins)

    def at(self, node: Node, cells: np.ndarray) -> int:
        """Add the operations that compute `node` at the flat indices `cells`, and give the last one's index.

        If the cells are all the same, that operation computes a single value.
        """
        cells = cells[:1] if (cells == cells[0]).all() else cells
        if (key := (node, cells.tobytes())) not in self._found:
            self._visits += 1
            if self._visits > MOST_STEPS:
                raise Unsupported(f"its nonlinear part takes over {MOST_STEPS} operations for each cell")
            self._found[key] = self._derive(node, cells)
        return self._found[key]

    def _derive(self, node: Node, cells: np.ndarray) -> int:
        """Add the operation that computes `node` at `cells`, after those it needs, and give its index.

        Raises `Unsupported` if the node can't be computed, or interpolated, from a few cells.
        """
        if node.is_a(jnp.complexfloating):
            raise Unsupported("its nonlinear part takes complex numbers")
        if node.level == Level.CONSTANT:
            return self._constant(_value(node).ravel()[cells])
        terms = self._monomials[node]
        if all(len(term) <= 1 and not any(factor.primitive for factor in term) for term in terms):
            start = sum(len(each) for _, each in self.reads)
            self.reads.append((node, cells))
            return self._step("read", start, start + len(cells))
        if data := data_arguments(node, MOVING):
            return self._moved(node, data, cells)
        if node.name == CONVERT and node.is_a(jnp.floating):
            return self.at(node.args[0], cells)
        name, extra = _operation(node)
        if name in _SWITCHES and is_interpolated(node):
            raise Unsupported(f"it switches cell by cell ({name}), which a few cells can't stand for")
        args = [self.at(arg, np.broadcast_to(_labels(arg), node.aval.shape).flat[cells]) for arg in node.args]
        return self._step(name, *args, *map(self._constant, extra))

    def _moved(self, node: Node, data: range, cells: np.ndarray) -> int:
        """Follow cells through an operation that only moves entries, such as a slice or a concatenation."""
        origins, start, result = self._origins(node, data)[cells], 0, None
        if not np.isfinite(origins).all():
            raise Unsupported("it reads past the end of an array")
        for arg in (node.args[at] for at in data):
            own = (start <= origins) & (origins < start + arg.aval.size)
            if own.any():
                part = self.at(arg, np.where(own, origins, origins[own][0]).astype(int) - start)
                result = part if result is None else self._step("select_n", self._constant(own), result, part)
            start += arg.aval.size
        return result or 0

    def _constant(self, values: ArrayLike) -> int:
        start, self.constants = len(self.constants), np.append(self.constants, values)
        return self._step("constant", start, len(self.constants))

    def _step(self, name: str, *args: int) -> int:
        self.steps.append((name, args))
        return len(self.steps) - 1


def _operation(node: Node) -> tuple[str, list[int]]:
    """Give the name in `OPERATIONS` of a node's operation, and any extra constant arguments that it takes."""
    if node.name == INTEGER_POWER and not node.is_a(jnp.integer):
        return "pow", [node.params[EXPONENT]]
    if node.name == CONVERT:
        return ("ne", [0]) if node.is_a(jnp.bool_) else ("trunc", [])
    known = _ON_INTEGERS if node.is_a(jnp.integer) else OPERATIONS
    if node.name not in known or (node.name == "select_n" and len(node.args) != 3):
        raise Unsupported(f"its nonlinear part uses {node.name!r}, which can't be computed cell by cell")
    return node.name, []


def _value(node: Node) -> np.ndarray:
    return np.asarray(next(evaluate([node], {})))


def _labels(node: Node) -> np.ndarray:
    """Number a node's cells, in its own shape."""
    return np.arange(node.aval.size).reshape(node.aval.shape)


def _origins(node: Node, data: range) -> np.ndarray:
    """Find where each cell of a result comes from, among the cells of its data arguments laid end to end."""
    args, start, dtype = [], 0, jnp.result_type(float)
    for at, arg in enumerate(node.args):
        args.append((start + _labels(arg)).astype(dtype) if at in data else _value(arg))
        start += arg.aval.size if at in data else 0
    if start > 2 / jnp.finfo(dtype).eps:
        raise Unsupported("it has more cells than float32 can number; call numpyro.enable_x64()")
    return np.asarray(node.apply(args)).ravel()
