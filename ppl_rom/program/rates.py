"""Marking the dx/dt of a program's ODE, so that Galerkin projection can find it inside an integrator."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.flatten_util import ravel_pytree

from ppl_rom.internals.of_jax import LABEL, ClosedJaxpr, Jaxpr, equations
from ppl_rom.types import PyTree

STATE, RATE = "ppl_rom_state", "ppl_rom_rate"  # the names that the marks have in a jaxpr

# Part of the key of JAX's caches, so a function that was traced without the marks is traced again.
marking = jax.make_user_context(False)

_Arguments = ParamSpec("_Arguments")


def right_hand_side(f: Callable[_Arguments, PyTree]) -> Callable[_Arguments, PyTree]:
    """Mark `f(state, ...)` as the dx/dt that a program's sub-steps or Runge-Kutta stages evaluate.

    `build_rom` then projects `f`, and runs the program's integrator in reduced coordinates. Anywhere else the
    result is `f` itself in effect, so the program stays plain NumPyro.

    Args:
        f: Takes the whole state first, as an array or a pytree, and returns its rate of change in the same
            form. Parameters and inputs may be further arguments, or be closed over. For a method, mark the
            bound one: `right_hand_side(self.rate)`.
    """

    @wraps(f)
    def marked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> PyTree:
        return _call(f, args, kwargs)  # apart, so that cloudpickle needn't take `marking` to a worker

    return marked


def _call(f: Callable, args: tuple, kwargs: dict[str, object]) -> PyTree:
    """Call the right-hand side `f`. While `marking` is on, label its state and its result in the jaxpr."""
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


def has_marks(jaxpr: Jaxpr | ClosedJaxpr) -> bool:
    """Tell whether a jaxpr, traced under ``marking(True)``, calls a function marked by `right_hand_side`."""
    return any(eqn.params.get(LABEL) == RATE for eqn in equations(jaxpr))


def _named(tree: PyTree, name: str) -> PyTree:
    """Return `tree` with the same values, passed as one vector through an operation labelled `name`."""
    flat, restore = ravel_pytree(tree)
    return restore(checkpoint_name(flat, name))
