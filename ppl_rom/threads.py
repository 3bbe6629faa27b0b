"""Work on all cores. Compiled code and NumPy release Python's lock, so threads are enough."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import TypeVar

import scipy.linalg  # noqa: F401  (loads the LAPACK that JAX calls, so that it is found and limited too)
from threadpoolctl import ThreadpoolController

from ppl_rom.cgroups import limit_cores

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# A container, a batch scheduler or `taskset` may grant fewer cores than the machine has. Only Linux says so.
CORES = limit_cores(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)

_libraries = cache(ThreadpoolController)  # looking for them is slow
_undo_limits: list[Callable[[], None]] = []
_LIMITING = Lock()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread, so that our threads get the cores, and results are the same on any number."""
    with _LIMITING:
        _undo_limits.append(_libraries().limit(limits=1, user_api="blas").restore_original_limits)
    try:
        yield
    finally:
        with _LIMITING:  # threads leave in any order: only the last to go undoes the first one's limit
            _undo_limits.pop()()


def thread_map(fn: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Map `fn` over `items` in new threads, which have the caller's precision but none of its JAX traces."""
    import jax  # POD and DMD use this module, and don't wait for JAX to load

    x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def call(item: _Item) -> _Result:
        with jax.enable_x64(x64):
            return fn(item)

    pool = ThreadPoolExecutor(CORES)
    try:
        return list(pool.map(call, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def run_together(*calls: Callable[[], _Result]) -> list[_Result]:
    """Make the `calls` in threads, side by side, and return their results in order."""
    return thread_map(lambda call: call(), calls)
