"""A graph's nonlinear values at a few cells, as a short list of named operations that a file can hold."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np

from ppl_rom.program.jaxpr.degrees import Monomials, is_affine, is_interpolated, moved_arguments
from ppl_rom.program.jaxpr.unrolled import Level, Node, Unsupported, evaluate

# A step is a name and the numbers of earlier steps; or "read" or "constant", and a range of rows.
Operations = tuple[tuple[str, tuple[int, ...]], ...]

MOST_STEPS = 200


def _named(name: str) -> Callable[..., Any]:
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
OPERATIONS: dict[str, Callable[..., Any]] = {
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


def run_steps(steps: Operations, reads: Any, constants: Any, xp: Any) -> list[Any]:
    """Every step's value. Cells run along the first axis of `reads` and `constants`."""
    values: list[Any] = []
    for name, args in steps:
        if name in ("read", "constant"):
            values.append((reads if name == "read" else constants)[slice(*args)])
        else:
            values.append(OPERATIONS[name](xp, *(values[at] for at in args)))
    return values


def checked_steps(saved: Sequence[Any], n_reads: int, n_constants: int) -> Operations:
    """Steps from a file."""
    steps = tuple((str(name), tuple(map(int, args))) for name, args in saved)
    rows = {"read": n_reads, "constant": n_constants}
    if unknown := {name for name, _ in steps} - {*rows, *OPERATIONS}:
        raise ValueError(f"it asks for the unknown operations {sorted(unknown)}")
    for number, (name, args) in enumerate(steps):
        if not all(0 <= at <= rows.get(name, number - 1) for at in args) or (name in rows and len(args) != 2):
            raise ValueError(f"its operation {name!r} takes values that it lacks")
    return steps


class CellTracer:
    """Follows cells back through a graph, until it meets values that are affine in the state and forcing.

    Those are the `reads`: whatever linear work lies behind them, stencils or transforms, becomes a matrix.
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
        """The step that gives these flat cells of `node`, or one value for all of them."""
        cells = cells[:1] if (cells == cells[0]).all() else cells
        if (key := (node, cells.tobytes())) not in self._found:
            self._visits += 1
            if self._visits > MOST_STEPS:
                raise Unsupported(f"its nonlinear part takes over {MOST_STEPS} operations for each cell")
            self._found[key] = self._derive(node, cells)
        return self._found[key]

    def _derive(self, node: Node, cells: np.ndarray) -> int:
        if node.is_a(jnp.complexfloating):
            raise Unsupported("its nonlinear part takes complex numbers")
        if node.level == Level.CONSTANT:
            return self._constant(_value(node).ravel()[cells])
        if is_affine(self._monomials[node]):
            start = sum(len(each) for _, each in self.reads)
            self.reads.append((node, cells))
            return self._step("read", start, start + len(cells))
        if data := moved_arguments(node):
            return self._moved(node, data, cells)
        name = _operation(node)
        if name in _SWITCHES and is_interpolated(node):
            raise Unsupported(f"it switches cell by cell ({name}), which a few cells can't stand for")
        labels = np.arange(node.aval.size).reshape(node.aval.shape)
        args = [self.at(arg, _broadcast_cells(arg, labels, cells)) for arg in node.args]
        if node.name == "integer_pow":
            args.append(self._constant([node.params["y"]]))
        elif node.name == "convert_element_type" and name == "ne":
            args.append(self._constant([0]))
        return self._step(name, *args) if name else args[0]

    def _moved(self, node: Node, data: range, cells: np.ndarray) -> int:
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

    def _constant(self, values: Any) -> int:
        start, self.constants = len(self.constants), np.append(self.constants, values)
        return self._step("constant", start, len(self.constants))

    def _step(self, name: str, *args: int) -> int:
        self.steps.append((name, args))
        return len(self.steps) - 1


def _operation(node: Node) -> str:
    """The name under which `OPERATIONS` has a node's work; empty if there is none to do."""
    name = "pow" if node.name == "integer_pow" else node.name
    if name == "convert_element_type":
        return "" if node.is_a(jnp.floating) else "ne" if node.is_a(jnp.bool_) else "trunc"
    if (
        name not in OPERATIONS
        or (node.is_a(jnp.integer) and name not in _ON_INTEGERS)
        or (name == "select_n" and len(node.args) != 3)
    ):
        raise Unsupported(f"its nonlinear part uses {node.name!r}, which can't be computed cell by cell")
    return name


def _value(node: Node) -> np.ndarray:
    return np.asarray(next(evaluate([node], {})))


def _broadcast_cells(arg: Node, labels: np.ndarray, cells: np.ndarray) -> np.ndarray:
    own = labels.ravel()[: arg.aval.size].reshape(arg.aval.shape)
    return np.broadcast_to(own, labels.shape).flat[cells]


def _origins(node: Node, data: range) -> np.ndarray:
    """Where each cell of the result comes from, with the data arguments laid end to end."""
    args, start, dtype = [], 0, jnp.result_type(float)
    for at, arg in enumerate(node.args):
        if at in data:
            args.append(
                np.arange(start, start := start + arg.aval.size).astype(dtype).reshape(arg.aval.shape)
            )
        else:
            args.append(_value(arg))
    if start > 2 / jnp.finfo(dtype).eps:
        raise Unsupported("it has more cells than float32 can number; call numpyro.enable_x64()")
    return np.asarray(node.apply(args)).ravel()
