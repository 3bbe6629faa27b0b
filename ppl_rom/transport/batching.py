"""Run a JAX function of one point over any number of points, with a single compilation."""

from collections.abc import Callable
from itertools import chain
from threading import RLock

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import jit, lanes
from ppl_rom.internals import of_jax
from ppl_rom.threads import thread_map
from ppl_rom.transport.derivatives import lacks_derivative
from ppl_rom.types import Array, PyTree


class Batched:
    """Maps ``fn(point, args)`` over the rows of an array, `block` rows to a compiled call.

    The last block is padded, so new numbers of points compile nothing. Threads may share an instance, and
    `args` must keep their shapes from call to call. A `heavy` function runs for long enough to repay a
    slower, fully optimised compilation.
    """

    def __init__(self, fn: Callable[[jax.Array, PyTree], PyTree], block: int, heavy: bool = False) -> None:
        self._fn, self.block = fn, block
        self._jitted = jit(jax.vmap(fn, in_axes=(0, None)), heavy)
        self._lowered: jax.stages.Lowered | Exception | None = None
        self._compiled: jax.stages.Compiled | None = None
        self._lock = RLock()

    def traces(self, points: Array, args: PyTree) -> bool:
        """Return False if the batched function needs a derivative that JAX lacks. Other errors are raised."""
        return not isinstance(self._lower(points, args), Exception)

    def _lower(self, points: Array, args: PyTree) -> jax.stages.Lowered | Exception:
        """Trace the batched function once, and keep the result, or the error if JAX lacks a derivative."""
        with self._lock:
            if self._lowered is None:
                block = jax.ShapeDtypeStruct((self.block, *points.shape[1:]), jnp.result_type(points))
                try:
                    self._lowered = self._jitted.lower(block, args)
                except Exception as error:
                    if not lacks_derivative(error):
                        raise
                    self._lowered = error
            return self._lowered

    def compile(self, points: Array, args: PyTree) -> jax.stages.Compiled:
        """Compile the batched function for one block of points like these, unless that is done already."""
        with self._lock:
            if isinstance(lowered := self._lower(points, args), Exception):
                raise lowered
            self._compiled = self._compiled or lowered.compile()
            return self._compiled

    def __call__(self, points: Array, args: PyTree) -> PyTree:
        """Evaluate the function at each row of `points` ``(N, ...)``, and stack the results.

        They are NumPy arrays, unless JAX is tracing the points.
        """
        if isinstance(points, of_jax.Tracer):
            return jax.lax.map(lambda point: self._fn(point, args), points, batch_size=self.block)
        compiled = self.compile(points, args)
        count = len(points)
        shape = (count + -count % self.block, *points.shape[1:])
        padded = np.empty(shape, jax.dtypes.canonicalize_dtype(points.dtype))
        with np.errstate(over="ignore"):
            padded[:count], padded[count:] = points, points[0]
        blocks = padded.reshape(-1, self.block, *shape[1:])

        def run(share: np.ndarray) -> list[PyTree]:
            return jax.device_get([compiled(block, args) for block in share])

        spread = 1 < lanes() <= len(blocks) / 2
        shares = thread_map(run, np.array_split(blocks, lanes())) if spread else [run(blocks)]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *chain.from_iterable(shares))
