"""Call compiled functions of one time step of a model, from the NumPy code that drives the online filters."""

from collections.abc import Callable

import jax
import numpy as np

from ppl_rom.device import jit
from ppl_rom.program.statespace import ChainArgs, StateSpace
from ppl_rom.samplers.particles.forward import propagators
from ppl_rom.types import PyTree


class MoveKernel:
    """Compiles a function of one model transition, batched over rows that each have their own parameters.

    The function is ``fn(mover, *row, *shared)``, where `mover` is the transition, as a `Propagator`, at that
    row's static parameters. Set `heavy` if it runs for long enough to repay a slower, optimised compilation.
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
        """Apply the function along the first axis of `rows`, whose first array holds the static parameters.

        That array is ``(rows, parameter_dim)``. The transition is the time step whose data is in `args`, or
        the draw of the initial state if `later` is False. With `block`, that many rows go in each call, so
        that one compilation serves any number, and the results are NumPy arrays.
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
    """Batch and compile `fn`, a module-level function of one transition, once for each model structure."""
    return space.kernels.once(fn, lambda: MoveKernel(space, fn))


def random_keys(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Draw raw JAX keys ``(*shape, 2)`` in NumPy, which is quicker than a call to split a key."""
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)
