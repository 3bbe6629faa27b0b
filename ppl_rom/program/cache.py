"""The one compile cache. It keeps the most recently used traced functions, with their compiled code."""

import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from threading import Lock
from typing import Any, TypeVar
from uuid import uuid4

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import on_accelerator, retire_traces
from ppl_rom.internals import of_jax
from ppl_rom.program.jaxpr.closures import Describer
from ppl_rom.program.jaxpr.fingerprint import as_array, exact
from ppl_rom.program.jaxpr.graph import Graph

T = TypeVar("T")

_KEPT = 8
_LARGEST_HASHED = 2**24  # bytes; past this, tracing again is quicker than proving that nothing has changed
_recent: dict[Hashable, tuple[Graph, Any]] = {}  # the least recently used comes first
_last_read: dict[int, tuple[weakref.ref, str]] = {}  # the hashes of live objects, by their identity
_lock = Lock()


class Kernels:
    """A cache of compiled functions and other costly results for one traced program, whatever its data."""

    def __init__(self) -> None:
        self._built: dict[Hashable, Any] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._built

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        """Return ``build()``, or the result that an earlier call stored under `key`.

        `key` must cover all that the result depends on, apart from the program that this cache belongs to.
        """
        if key not in self:
            self._built.setdefault(key, build())  # of threads that build at once, all get the first result
        return self._built[key]


def compiled_once(build: Callable[..., T], graph: Graph, *args: Hashable) -> T:
    """Return ``build(graph, *args)``, or what that gave for an equal graph among the most recent ones.

    `build` gets the graph without its constants. Reuse goes by what the model computes, and not by which
    Python function it is, so a changed global is noticed.
    """
    key = (build, graph.key, on_accelerator(), *args)
    with _lock:
        entry = _recent.pop(key, None)
        # JAX traces derivative rules late, so the known graph is of use only if what they read is unchanged.
        if entry is None or replace(entry[0]).key != graph.key:
            bare = graph.without_constants()
            entry = bare, build(bare, *args)
        _recent[key] = entry
        if len(_recent) > _KEPT:
            del _recent[next(iter(_recent))]
    return entry[1]


def refresh_constants(*roots: object) -> None:
    """Call before tracing the functions among `roots`, so that the trace sees what they read as it is now.

    JAX keeps its trace of whatever was given to `jit`, `lax.scan` or `odeint`, no matter what becomes of the
    values that it read. So those traces are retired unless each object met before is provably unchanged.
    """
    _start_afresh(jnp.result_type(float))
    unknown = uuid4().hex  # it differs from call to call, so what can't be read counts as changed
    describer = Describer(partial(_describe_array, unknown), blank=unknown)
    describer(roots)
    for key, (value, text) in describer.described().items():
        if key in _last_read and _last_read[key][1] != text:
            retire_traces()
        with suppress(TypeError):  # a list or a dict has no weak references, and counts through its holder
            _last_read[key] = weakref.ref(value, partial(_last_read.pop, key)), text


def _describe_array(unknown: str, value: object) -> str | None:
    """Hash an array, or give `unknown` if that can't be done quickly. JAX's copy of it is refreshed too."""
    if not isinstance(value, np.ndarray | np.generic | jax.Array):
        return None
    # Each array that JAX has converted has a weak reference besides ours.
    converted = type(value) is np.ndarray and weakref.getweakrefcount(value) > (id(value) in _last_read)
    if converted and value.dtype.kind in "fiuc":
        of_jax.refresh_conversion(np.asarray(value))
    readable = value.nbytes <= _LARGEST_HASHED and value.dtype != object and not np.ma.isMaskedArray(value)
    return exact(as_array(value)) if readable else unknown


@lru_cache(maxsize=1)  # so it runs whenever the precision has changed
def _start_afresh(dtype: np.dtype) -> None:
    """Drop the traces that keep JAX's copies of NumPy arrays alive in the other precision."""
    if _recent:
        _recent.clear()
        of_jax.forget_conversions()
