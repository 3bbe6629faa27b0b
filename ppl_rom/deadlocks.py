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
from functools import partial, wraps
from math import prod
from typing import Any

import jax
import numpy as np

_QUEUED_WORK = 200_000  # jaxlib queues a batch of several matrices from this many operations up
# Bounds on jaxlib's count of operations for an m x n matrix, in units of m n min(m, n).
_WEIGHTS = {
    **dict.fromkeys(("cholesky", "lu", "triangular_solve"), 3),
    **dict.fromkeys(("geqp3", "geqrf", "householder_product", "ormqr", "tridiagonal_solve"), 12),
    **dict.fromkeys(("eig", "eigh", "hessenberg", "schur", "svd", "tridiagonal"), 100),
}
_ALIGNMENT = 64  # bytes: JAX takes an array that starts at a multiple of this without copying it


def prevent_deadlocks() -> None:
    """Call once, before anything is compiled. It doesn't start JAX's back end."""
    if jax.__version_info__ >= (0, 12):
        return
    from jax._src import callback
    from jax._src.interpreters import mlir

    for primitive, entry in list(mlir._platform_specific_lowerings["cpu"].items()):
        if primitive.name in _WEIGHTS:
            mlir.register_lowering(primitive, partial(_lower_in_chunks, primitive, entry.rule), "cpu")
    callback.pure_callback_impl = _with_aligned_arguments(callback.pure_callback_impl)
    callback.io_callback_impl = _with_aligned_arguments(callback.io_callback_impl)


def _lower_in_chunks(
    primitive: Any, rule: Callable[..., Any], ctx: Any, *operands: Any, **params: Any
) -> Any:
    """A LAPACK call's lowering `rule`, in a loop over chunks of the batch that are too small to be queued."""
    from jax.interpreters import mlir

    shapes = [aval.shape for aval in ctx.avals_in]
    symbolic = not all(isinstance(size, int) for shape in shapes for size in shape)
    if symbolic or any(
        any(aval.sharding.spec) for aval in ctx.avals_in
    ):  # not ours, and can't be looped over
        return rule(ctx, *operands, **params)
    batch = max(shapes, key=len)[:-2]
    items = [shape[len(batch) :] for shape in shapes]
    work = _WEIGHTS[primitive.name] * max(map(prod, items)) * min(items[0])
    if prod(batch) <= 1 or prod(batch) * work < _QUEUED_WORK:
        return rule(ctx, *operands, **params)

    def in_chunks(*arrays: jax.Array) -> Any:
        stacks = [array.reshape(-1, *item) for array, item in zip(arrays, items, strict=True)]
        chunk = max((_QUEUED_WORK - 1) // work, 1)
        results = jax.lax.map(lambda one: primitive.bind(*one, **params), stacks, batch_size=chunk)
        return jax.tree.map(lambda result: result.reshape(*batch, *result.shape[1:]), results)

    return mlir.lower_fun(in_chunks, multiple_results=primitive.multiple_results)(ctx, *operands)


def _with_aligned_arguments(call: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(call)
    def with_aligned_arguments(*arrays: np.ndarray, **params: Any) -> Any:
        return call(*map(_aligned_copy, arrays), **params)

    return with_aligned_arguments


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, offset=-memory.ctypes.data % _ALIGNMENT)
    copy[...] = array
    return copy
