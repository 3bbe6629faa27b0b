"""The one compile cache. It keeps the graphs that were used last, each with what was compiled for it."""

import gc
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import lru_cache
from threading import Lock
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import on_accelerator
from ppl_rom.program.closures import Describer
from ppl_rom.program.graph import Graph

T = TypeVar("T")

_KEPT = 8
_recent: OrderedDict[Hashable, tuple[Graph, Any]] = OrderedDict()
_lock = Lock()


class Kernels(dict[Hashable, Any]):
    """What has been built for one graph, whatever the values of its data and constants."""

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        """``build()``, or what it gave before. `key` must name all that it depends on, besides the graph."""
        if key not in self:
            self.setdefault(key, build())  # of threads that build at once, all get the first result
        return self[key]


def compiled_once(build: Callable[..., T], graph: Graph, *args: Hashable) -> T:
    """``build(graph, *args)``, or what it gave for an equal graph. It gets the graph without its constants.

    Reuse goes by what the model computes, not by which function it is: a changed global is noticed.
    """
    key = (build, graph.key, on_accelerator(), *args)
    with _lock:
        known, compiled = _recent.pop(key, (None, None))
        # JAX traces derivative rules late, so the known graph is of use only if what they read is unchanged.
        if known is None or replace(known).key != graph.key:
            known = replace(graph, constants=[])
            compiled = build(known, *args)
        _recent[key] = known, compiled
        while len(_recent) > _KEPT:
            _recent.popitem(last=False)
    return compiled


def refresh_constants(*roots: object) -> None:
    """Call before tracing the functions among `roots`, so that the trace sees their arrays as they are now.

    JAX converts a NumPy array once, and reuses the result for as long as any trace holds it: after an edit in
    place, and after a change of precision. Nothing clears that cache, so its entries are overwritten.
    """
    _start_afresh(jnp.result_type(float))

    def refresh(value: object) -> str | None:
        if type(value) is np.ndarray and value.dtype.kind in "fiuc" and weakref.getweakrefcount(value):
            traced = jax.make_jaxpr(lambda: value)()
            converted = traced.consts[0] if traced.consts else traced.jaxpr.outvars[0].val
            if isinstance(converted, np.ndarray) and not np.may_share_memory(converted, value):
                converted[...] = value
        return "an array" if isinstance(value, np.ndarray | jax.Array) else None

    Describer(refresh)(roots)


@lru_cache(maxsize=1)  # so it runs whenever the precision has changed
def _start_afresh(dtype: np.dtype) -> None:
    if _recent:
        _recent.clear()
        jax.clear_caches()
        gc.collect()
