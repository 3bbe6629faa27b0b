"""Marking a program's right-hand side, so that Galerkin projection can find it inside an integrator."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import jaxprs_in_params
from jax.flatten_util import ravel_pytree

STATE, RATE = "ppl_rom_state", "ppl_rom_rate"  # the names that the marks have in a jaxpr

# Part of the key of JAX's caches, so a function that was traced without the marks is traced again.
marking = jax.make_user_context(False)

_Function = TypeVar("_Function", bound=Callable[..., Any])


def right_hand_side(f: _Function) -> _Function:
    """Mark `f(state, ...)` as the dx/dt that a program's sub-steps or Runge-Kutta stages evaluate.

    `build_rom` then projects `f`, and runs the program's integrator in reduced coordinates. Anywhere else the
    result is `f` itself in effect, so the program stays plain NumPyro.

    Args:
        f: Takes the whole state first, as an array or a pytree, and returns its rate of change in the same
            form. Parameters and inputs may be further arguments, or be closed over. For a method, mark the
            bound one: `right_hand_side(self.rate)`.
    """

    @wraps(f)
    def marked(*args: Any, **kwargs: Any) -> Any:
        return _call(f, args, kwargs)  # apart, so that cloudpickle needn't take `marking` to a worker

    return cast(_Function, marked)


def _call(f: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    if not marking.value:
        return f(*args, **kwargs)
    try:
        state = _named(args[0], STATE)
    except (IndexError, TypeError) as error:
        raise TypeError(
            "A function marked by right_hand_side must take the state as its first argument, by position. "
            "For a method, mark the bound one: right_hand_side(self.rate)."
        ) from error
    return _named(f(state, *args[1:], **kwargs), RATE)


def has_marks(jaxpr: Any) -> bool:
    """Of a jaxpr that was traced under ``marking(True)``."""
    return any(
        eqn.params.get("name") == RATE or any(map(has_marks, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _named(tree: Any, name: str) -> Any:
    flat, restore = ravel_pytree(tree)
    return restore(checkpoint_name(flat, name))
