"""Copies of a jaxpr with some of its parts replaced, at any depth."""

import weakref
from collections.abc import Callable

import numpy as np

from ppl_rom.internals.of_jax import CALLBACK, ClosedJaxpr, Jaxpr, JaxprEqn, Literal, opened, type_of
from ppl_rom.program.jaxpr.fingerprint import Hasher, exact
from ppl_rom.types import PyTree


def detached(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Give a jaxpr its own copies of the user's NumPy arrays, so that later edits in place can't reach it.

    A trace holds views of those arrays, or conversions that JAX hands to later traces too.
    """

    def copy(part: object) -> object:
        if isinstance(part, Literal) and weakref.getweakrefcount(part.val):  # JAX remembers it
            return Literal(part.val.copy(), part.aval)
        return part.copy() if isinstance(part, np.ndarray) else part

    return _rewritten(closed, copy)


def without_callbacks(jaxpr: Jaxpr) -> Jaxpr:
    """Replace each callback by a cheap function whose results change whenever its inputs do.

    That shows what a result depends on, without running a user's simulator on made-up values.
    """

    def stand_in(part: object) -> object:
        """Give a callback's equation a function that fills its results from a hash of its inputs."""
        if not (isinstance(part, JaxprEqn) and CALLBACK in part.params):
            return part
        own = Hasher().describe(part.params[CALLBACK])
        results = [type_of(var) for var in part.outvars]

        def callback(*args: np.ndarray) -> list[np.ndarray]:
            arrays = [np.asarray(array) for array in args]
            size = max([1, *(np.abs(np.nan_to_num(array * 1.0)).max(initial=0) for array in arrays)])
            number = size * (1 + int(exact([own, arrays])[:8], 16) / 2**32)
            return [np.full(each.shape, number).astype(each.dtype) for each in results]

        return part.replace(params=part.params | {CALLBACK: callback})

    return _rewritten(jaxpr, stand_in)


def _rewritten(part: PyTree, change: Callable[[object], object]) -> PyTree:
    """Copy a jaxpr, or any part of one, with each part replaced by what `change` returns for it.

    What holds no change is returned itself, and not copied, since JAX's caches go by identity.
    """
    if (changed := change(part)) is not part:
        return changed
    if isinstance(part, JaxprEqn):
        parts: tuple = part.invars, [*part.params.values()]
        if (new := _rewritten(parts, change)) is parts:
            return part
        return part.replace(invars=new[0], params=dict(zip(part.params, new[1], strict=True)))
    if isinstance(part, ClosedJaxpr | Jaxpr):
        jaxpr, constants = opened(part)
        parts = jaxpr.eqns, jaxpr.outvars, constants
        if (new := _rewritten(parts, change)) is parts:
            return part
        jaxpr = jaxpr.replace(eqns=new[0], outvars=new[1])
        return ClosedJaxpr(jaxpr, new[2]) if hasattr(part, "consts") else jaxpr
    if isinstance(part, list | tuple):
        items = [_rewritten(item, change) for item in part]
        if any(new is not old for new, old in zip(items, part, strict=True)):
            return type(part)(*items) if hasattr(part, "_fields") else type(part)(items)
    return part
