"""The one compile cache. It keeps the graphs that were used last, each with what was compiled for it."""

import gc
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import lru_cache
from threading import Lock
from types import FunctionType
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
_last_read: weakref.WeakKeyDictionary[FunctionType, str] = weakref.WeakKeyDictionary()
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
        entry = _recent.pop(key, None)
        # JAX traces derivative rules late, so the known graph is of use only if what they read is unchanged.
        if entry is None or replace(entry[0]).key != graph.key:
            bare = replace(graph, constants=[])
            entry = bare, build(bare, *args)
        _recent[key] = entry
        while len(_recent) > _KEPT:
            _recent.popitem(last=False)
    return entry[1]


def refresh_constants(*roots: object) -> None:
    """Call before tracing the functions among `roots`, so that the trace sees what they read as it is now.

    JAX keeps its trace of a function that was given to `jit`, `lax.scan` or `odeint`, whatever becomes of
    that function's globals. So its caches are cleared if a function reads other values than last time.
    """
    _start_afresh(jnp.result_type(float))
    describer = Describer(_refresh_array)
    describer(roots)
    # JAX never keeps the trace of a function that has sample sites.
    now = {fn: text for fn, text in describer.functions().items() if "sample" not in fn.__code__.co_names}
    if any(_last_read.get(function, text) != text for function, text in now.items()):
        jax.clear_caches()
    _last_read.update(now)


def _refresh_array(value: object) -> str | None:
    """Bring JAX's copy of a NumPy array up to date. Arrays are described by their identity.

    JAX converts an array once, and reuses the result for as long as any trace holds it, even after an edit in
    place. Nothing clears that cache, so its entry is overwritten.
    """
    if type(value) is np.ndarray and value.dtype.kind in "fiuc" and weakref.getweakrefcount(value):
        traced = jax.make_jaxpr(lambda: value)()
        converted = traced.consts[0] if traced.consts else traced.jaxpr.outvars[0].val
        if isinstance(converted, np.ndarray) and not np.may_share_memory(converted, value):
            converted[...] = value
    if isinstance(value, np.generic):
        return repr(value)
    return str(id(value)) if isinstance(value, np.ndarray | jax.Array) else None


@lru_cache(maxsize=1)  # so it runs whenever the precision has changed
def _start_afresh(dtype: np.dtype) -> None:
    """Drop the traces that keep JAX's copies of NumPy arrays alive in the other precision."""
    if _recent:
        _recent.clear()
        jax.clear_caches()
        gc.collect()
