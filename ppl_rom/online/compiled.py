"""Call compiled functions from the NumPy code that drives the online filters."""

from collections.abc import Callable

import jax
import numpy as np

from ppl_rom.device import jit
from ppl_rom.types import PyTree


class RowWise:
    """Compiles ``fn(row, *shared)`` to run on many rows at once.

    `static` numbers the arguments of a call that aren't arrays, and `heavy` is as in `device.jit`.
    """

    def __init__(self, fn: Callable[..., PyTree], static: tuple[int, ...] = (), heavy: bool = False) -> None:
        def on_rows(rows: PyTree, *shared: PyTree) -> PyTree:
            return jax.vmap(lambda row: fn(row, *shared))(rows)

        self._kernel = jit(on_rows, heavy, static_argnums=static)

    def __call__(self, rows: PyTree, *shared: PyTree, block: int | None = None) -> PyTree:
        """Apply it along the first axis of the arrays in the tuple `rows`.

        With `block`, that many rows go in each call, so that one compilation serves any number of them.
        """
        if block is None:
            return self._kernel(rows, *shared)
        count = len(rows[0])

        def part(start: int) -> PyTree:
            stop = start + block
            index = slice(start, stop) if stop <= count else np.arange(start, stop).clip(max=count - 1)
            some = jax.tree.map(lambda leaf: leaf[index], rows)
            return jax.tree.map(np.asarray, self._kernel(some, *shared))

        parts = map(part, range(0, count, block))
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *parts)


def random_keys(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Draw raw JAX keys ``(*shape, 2)`` in NumPy, which is quicker than a call to split a key."""
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)
