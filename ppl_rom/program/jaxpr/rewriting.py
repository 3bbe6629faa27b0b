"""Copies of a jaxpr with some of its parts replaced, at any depth."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend import core

from ppl_rom.program.jaxpr.fingerprint import Hasher, exact


def detached(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """`closed` with its own copies of the user's NumPy arrays.

    A trace holds views of those arrays, or conversions that JAX hands to later traces too.
    """

    def copy(part: object) -> object:
        if isinstance(part, core.Literal) and weakref.getweakrefcount(part.val):  # JAX remembers it
            return core.Literal(part.val.copy(), part.aval)
        return part.copy() if isinstance(part, np.ndarray) else part

    return _rewritten(closed, copy)


def without_callbacks(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """`jaxpr` with each callback replaced by a function whose results change whenever its inputs do.

    That shows what a result depends on, without running a user's simulator on made-up values.
    """

    def stand_in(part: object) -> object:
        if not (isinstance(part, core.JaxprEqn) and "callback" in part.params):
            return part
        own = Hasher(exact).describe(part.params["callback"])
        results: list[Any] = [var.aval for var in part.outvars]

        def callback(*args: Any) -> list[np.ndarray]:
            arrays = [np.asarray(array) for array in args]
            size = max([1, *(np.abs(np.nan_to_num(array * 1.0)).max(initial=0) for array in arrays)])
            number = size * (1 + int(exact([own, arrays])[:8], 16) / 2**32)
            return [np.full(each.shape, number).astype(each.dtype) for each in results]

        return part.replace(params=part.params | {"callback": callback})

    return _rewritten(jaxpr, stand_in)


def _rewritten(part: Any, change: Callable[[object], object]) -> Any:
    """`part` itself, if `change` returns everything in it as it is. JAX's caches go by identity."""
    if (changed := change(part)) is not part:
        return changed
    if isinstance(part, core.JaxprEqn):
        parts: tuple = part.invars, [*part.params.values()]
        if (new := _rewritten(parts, change)) is parts:
            return part
        return part.replace(invars=new[0], params=dict(zip(part.params, new[1], strict=True)))
    if isinstance(part, core.ClosedJaxpr | core.Jaxpr):
        jaxpr: Any = getattr(part, "jaxpr", part)
        parts = jaxpr.eqns, jaxpr.outvars, getattr(part, "consts", ())
        if (new := _rewritten(parts, change)) is parts:
            return part
        jaxpr = jaxpr.replace(eqns=new[0], outvars=new[1])
        return core.ClosedJaxpr(jaxpr, new[2]) if hasattr(part, "consts") else jaxpr
    if isinstance(part, list | tuple):
        items = [_rewritten(item, change) for item in part]
        if any(new is not old for new, old in zip(items, part, strict=True)):
            return type(part)(*items) if hasattr(part, "_fields") else type(part)(items)
    return part
