"""Call compiled functions of one move of a chain, from the NumPy code that drives the online filters."""

from collections.abc import Callable

import jax
import numpy as np

from ppl_rom.device import jit
from ppl_rom.program.statespace import ChainArgs, StateSpace
from ppl_rom.samplers.particles.forward import propagators
from ppl_rom.types import PyTree


class MoveKernel:
    """Compiles ``fn(mover, *row, *shared)`` for many rows at once, each with static parameters θ of its own.

    `mover` is the `Propagator` of the move at that row's θ. For `heavy`, see `device.jit`.
    """

    def __init__(self, space: StateSpace, fn: Callable[..., PyTree], heavy: bool = False) -> None:
        def on_rows(rows: tuple, args: ChainArgs, shared: tuple, later: bool) -> PyTree:
            def one(theta: jax.Array, *row: jax.Array) -> PyTree:
                return fn(propagators(space, theta, args)(0 if later else None), *row, *shared)

            return jax.vmap(one)(*rows)

        self._kernel = jit(on_rows, heavy, static_argnums=3)

    def __call__(
        self, rows: tuple, args: ChainArgs, *shared: PyTree, later: bool = True, block: int = 0
    ) -> PyTree:
        """Map along the first axis of the arrays `rows`. The first of them is θ ``(rows, parameter_dim)``.

        The move is the step whose data is in `args`, or unless `later` the chain's first. With `block`, that
        many rows go in each call, so that one compilation serves any number, and the results are NumPy's.
        """
        if not block:
            return self._kernel(rows, args, shared, later)
        count, parts = len(rows[0]), []
        for start in range(0, count, block):
            stop = start + block
            index = slice(start, stop) if stop <= count else np.arange(start, stop).clip(max=count - 1)
            results = self._kernel([part[index] for part in rows], args, shared, later)
            parts.append(jax.tree.map(np.asarray, results))
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *parts)


def compiled(space: StateSpace, fn: Callable[..., PyTree]) -> MoveKernel:
    """Make the `MoveKernel` of a module's function `fn`, or reuse the one that was made for this chain."""
    return space.kernels.once(fn, lambda: MoveKernel(space, fn))


def random_keys(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Draw raw JAX keys ``(*shape, 2)`` in NumPy, which is quicker than a call to split a key."""
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)
