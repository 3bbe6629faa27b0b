"""The compilations that were used last, which programs and their replays share."""

import gc
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from ppl_rom.device import on_accelerator
from ppl_rom.program.graph import Graph

T = TypeVar("T")

_KEPT = 8
_recent: OrderedDict[Hashable, Any] = OrderedDict()


def compiled_once(build: Callable[..., T], graph: Graph, fingerprint: str, *args: Hashable) -> T:
    """``build(graph, *args)``, or what it gave for an equal graph. It gets the graph without its constants.

    Reuse goes by what the model computes, not by which function it is: a changed global is noticed.
    """
    key = (build, fingerprint, on_accelerator(), *args)
    bare = Graph(graph.jaxpr, [], graph.in_tree, graph.out_tree)  # keeps no data alive
    _recent[key] = compiled = _recent.pop(key, None) or build(bare, *args)
    while len(_recent) > _KEPT:
        _recent.popitem(last=False)
    return compiled


def forget_other_precision() -> None:
    """Call before tracing. While any old trace of a NumPy constant lives, JAX reuses it, in its precision."""
    _start_afresh(jnp.result_type(float))


@lru_cache(maxsize=1)  # so it runs whenever the precision has changed
def _start_afresh(dtype: Any) -> None:
    if _recent:
        _recent.clear()
        jax.clear_caches()
        gc.collect()
