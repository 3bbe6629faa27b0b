"""Two ways in which JAX's CPU back end, before 0.12, waits for ever on its own thread pools.

Each pool has a worker for each core, and compiled code runs on those workers.

- A batched LAPACK call (a solve, Cholesky, eigh, SVD, ...) queues its matrices on the pool, and blocks its
  own worker until they are done. With such a call on every worker, none is left to do them.
- A callback's larger arguments are copied by a task on the pool, while the callback holds a worker and waits.

A lock around our threads wouldn't do: one call with a few independent solves fills the pool alone, and so
does one callback on one core. Instead, both are kept from queueing anything. The change is for the whole
process, since NumPyro compiles our kernel itself, and it alters no result.
"""

from collections.abc import Callable
from math import prod

import jax
import numpy as np

from ppl_rom.internals import of_jax
from ppl_rom.types import PyTree

_QUEUED_WORK = 200_000  # jaxlib queues a batch of several matrices from this many operations up
_ALIGNMENT = 64  # bytes: JAX takes an array that starts at a multiple of this without copying it


def prevent_deadlocks() -> None:
    """Keep LAPACK calls and callbacks from queueing work. Call this once, before anything is compiled.

    It doesn't start JAX's back end.
    """
    if jax.__version_info__ < (0, 12):
        of_jax.rewrite_on_cpu(of_jax.LAPACK_WORK, _in_chunks)
        of_jax.convert_callback_arguments(_aligned_copy)


def _in_chunks(name: str, function: Callable, shapes: list[tuple[int, ...]]) -> Callable | None:
    """Turn a batched LAPACK call into a loop over chunks too small to be queued, if it is any larger."""
    batch = max(shapes, key=len)[:-2]
    items = [shape[len(batch) :] for shape in shapes]
    work = of_jax.LAPACK_WORK[name] * max(map(prod, items)) * min(items[0])
    if prod(batch) <= 1 or prod(batch) * work < _QUEUED_WORK:
        return None

    def in_chunks(*arrays: jax.Array) -> PyTree:
        stacks = [array.reshape(-1, *item) for array, item in zip(arrays, items, strict=True)]
        chunk = max((_QUEUED_WORK - 1) // work, 1)
        results = jax.lax.map(lambda one: function(*one), stacks, batch_size=chunk)
        return jax.tree.map(lambda result: result.reshape(*batch, *result.shape[1:]), results)

    return in_chunks


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, offset=-memory.ctypes.data % _ALIGNMENT)
    copy[...] = array
    return copy
