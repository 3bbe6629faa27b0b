"""Polynomials as a table of monomials and a matrix of weights, and roll-outs of a step in few dimensions.

Variables run along the first axis, with any batch behind it, which suits small ranks. Variable 0 is the
constant 1. A table (D, F) names D variables for each of F monomials, so a lower degree is padded with zeros.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache, partial, reduce
from itertools import combinations_with_replacement, product
from math import comb, prod
from operator import mul
from time import perf_counter
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import jit

Block = list[range]  # the monomials that take one variable from each range

BLOCK_VALUES = 2**18  # batches are cut so that their largest arrays hold about this many numbers
# For one state and for a batch: NumPy is done with so many evaluations long before a compiler would be.
_UNCOMPILED_CALLS = (20, 100)
_POLL_SECONDS = 3e-4


class ReducedStep(Protocol):
    """A pytree of arrays. It steps states (k, ...) under known values (K, ...), in NumPy or in JAX."""

    @property
    def calls(self) -> int:
        """Evaluations in one step."""

    @property
    def width(self) -> int:
        """Numbers in the largest array that one state needs."""

    def __call__(self, reduced: Any, known: Any) -> Any: ...


def count_monomials(blocks: Iterable[Block]) -> int:
    return sum(prod(comb(len(each) + n - 1, n) for each, n in Counter(block).items()) for block in blocks)


def monomial_table(blocks: list[Block]) -> np.ndarray:
    """Each distinct monomial once, by rising degree, and those of one variable in the variables' order."""
    degree, rows = max(map(len, blocks)), set()
    for block in blocks:
        choices = [combinations_with_replacement(each, n) for each, n in Counter(block).items()]
        rows |= {tuple(sorted(sum(parts, (0,) * (degree - len(block))))) for parts in product(*choices)}
    return np.array(sorted(rows), np.int32).T.copy()


def features(variables: Any, table: Any) -> Any:
    """(F, ...): the monomials of variables (V, ...)."""
    if isinstance(variables, np.ndarray):
        return reduce(mul, variables[table])
    return reduce(
        mul, [variables.at[row].get(mode="promise_in_bounds", wrap_negative_indices=False) for row in table]
    )


def taylor_weights(fn: Callable[[Any, Any], Any], arrays: Any, table: np.ndarray, width: int) -> np.ndarray:
    """(M, F): the weights of the polynomial ``fn(variables, arrays)``, by nested derivatives at zero.

    `width` is the size of the largest array that `fn` computes.
    """
    origin = np.zeros(table.max() + 1)

    def derivative(monomial: Any, arrays: Any) -> Any:
        def along(inner: Callable[[Any], Any], variable: Any, point: Any) -> Any:
            value, slope = jax.jvp(inner, (point,), (jax.nn.one_hot(variable, len(origin)),))
            return jnp.where(variable == 0, value, slope)

        nested: Callable[[Any], Any] = lambda point: fn(point, arrays)  # noqa: E731
        for variable in monomial:
            nested = partial(along, nested, variable)
        return nested(jnp.asarray(origin))

    count, compiled = table.shape[1], jit(jax.vmap(derivative, (1, None), 1))
    size, arrays = int(np.clip(BLOCK_VALUES // width, 1, min(count, 256))), jax.device_put(arrays)
    parts = [np.asarray(compiled(table[:, rows], arrays)) for rows in padded_blocks(count, size)]
    # The derivative along (i, i, j) is 2! 1! times its weight.
    repeats = [((table[: at + 1] == row) & (row > 0)).sum(axis=0).clip(1) for at, row in enumerate(table)]
    return np.hstack(parts, dtype=np.float64)[:, :count] / np.prod(repeats, axis=0)


def padded_blocks(count: int, size: int) -> list[np.ndarray]:
    """The numbers below `count` in blocks of one size. The last number fills up the last block."""
    return [np.minimum(np.arange(first, first + size), count - 1) for first in range(0, count, size)]


def block_size(count: int, most: int) -> int:
    """A power of two near the smaller of the two: there are few, and each is compiled."""
    return 1 << (max(1, min(count, most)) - 1).bit_length()


def roll_out(
    step: ReducedStep, on_device: Callable[[], ReducedStep], starts: np.ndarray, known: np.ndarray, steps: int
) -> np.ndarray:
    """States (B, k) to (B, steps, k), under `known` (B, steps or 1, K). Short jobs stay in NumPy.

    `step` holds NumPy arrays, and `on_device()` gives it with JAX's.
    """
    (count, rank), times = starts.shape, known.shape[1]
    compiled = steps * step.calls > _UNCOMPILED_CALLS[count > 1]
    given = np.concatenate(
        [starts, known.reshape(count, times * known.shape[2])], axis=1
    )  # one transfer is quicker
    if compiled and count == 1:
        return _fetch(_compiled()(on_device(), given[0], rank, times, steps))[None]
    path, size = np.empty((count, steps, rank)), block_size(count, BLOCK_VALUES // step.width)
    for rows in padded_blocks(count, size):
        job = given[rows].T, rank, times, steps
        found = _compiled()(on_device(), *job) if compiled else _in_numpy(step, *job)
        path[rows] = np.asarray(found).transpose(2, 0, 1)
    return path


def _fetch(result: Any) -> np.ndarray:
    """Poll for a moment before sleeping, since waking up takes a third as long as a small roll-out."""
    deadline = perf_counter() + _POLL_SECONDS
    while not result.is_ready() and perf_counter() < deadline:
        pass
    return np.array(result, np.float64)


def _unpack(given: Any, rank: int, times: int) -> tuple[Any, Any]:
    return given[:rank], given[rank:].reshape(times, (len(given) - rank) // times, *given.shape[1:])


def _in_numpy(step: ReducedStep, given: np.ndarray, rank: int, times: int, steps: int) -> np.ndarray:
    reduced, known = _unpack(given, rank, times)
    with np.errstate(all="ignore"):
        return np.array([reduced := step(reduced, known[at % times]) for at in range(steps)])


def _scanned(step: ReducedStep, given: jax.Array, rank: int, times: int, steps: int) -> jax.Array:
    start, known = _unpack(given, rank, times)

    def advance(reduced: jax.Array, now: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        reduced = step(reduced, known[0] if now is None else now)
        return reduced, reduced

    return jax.lax.scan(advance, start, known if times > 1 else None, steps)[1]


@cache
def _compiled() -> Callable[..., jax.Array]:
    # Wide vectors, where the CPU has them, make the step a tenth faster. XLA's options come and go.
    known_to_work = jax.default_backend() == "cpu" and jax.__version_info__ < (0, 13)
    options = {"xla_cpu_prefer_vector_width": 512} if known_to_work else None
    return jax.jit(_scanned, static_argnums=(2, 3, 4), compiler_options=options)
