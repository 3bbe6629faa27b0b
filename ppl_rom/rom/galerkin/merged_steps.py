"""A few 3-stage Runge-Kutta steps that stand in for a program's many sub-steps, wherever they are as good."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from ppl_rom.device import namespace, repeat
from ppl_rom.rom.galerkin.analysis.integrator import RungeKutta
from ppl_rom.types import Array


class MergedSteps(NamedTuple):
    """A few large Runge-Kutta steps that replace the program's many sub-steps, unless a state is too stiff.

    The stiffness of a step of size h from z is h ‖k₁ - 2 k₂ + k₃‖ / ‖z‖, with its three slopes kᵢ. That is
    (2/9) |λ h|³ for dz/dt = λ z, so it shows stiffness from any cause: parameters, inputs or the state.
    States have the shape (k, ...), and `rate` gives their dz/dt.
    """

    repeats: int  # the number of large steps in one step of the program
    limit: float  # of the stiffness
    horizon: float  # in a roll-out of more steps, the merged steps' small errors could add up

    def advance(self, integrator: RungeKutta, rate: Callable[[Array], Array], state: Array) -> Array:
        """Take one step of the program: in a few large steps, or by its own `integrator` where stiff."""
        after, stiffness = self.attempt(integrator, rate, state)
        smooth = stiffness <= self.limit

        def fall_back(state: Array, after: Array) -> Array:
            return namespace(state).where(smooth, after, integrator.advance(rate, state))

        if isinstance(state, np.ndarray):
            return after if smooth.all() else fall_back(state, after)
        # Without the checkpoint, a gradient would make room for every sub-step even when none is taken.
        return jax.lax.cond(_all(smooth), lambda _, after: after, jax.checkpoint(fall_back), state, after)

    def attempt(
        self, method: RungeKutta, rate: Callable[[Array], Array], state: Array
    ) -> tuple[Array, Array]:
        """Cover one step of `method` in `repeats` 3-stage Runge-Kutta steps of dz/dt = rate(z).

        Returns the new states, and the largest stiffness that each met. A state stops advancing once that
        exceeds `limit`.
        """
        merged, xp = method.merged(self.repeats), namespace(state)
        size = abs(merged.duration) / self.repeats

        def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            """Take one large step, and update the largest stiffness so far."""
            state, stiffness = carry
            after, (first, second, third) = merged.sub_step(rate, state)
            curvature = xp.abs(first - 2 * second + third).max(axis=0)
            length = xp.abs(state).max(axis=0)
            stiffness = xp.maximum(stiffness, size * curvature / (length + xp.finfo(length.dtype).tiny))
            return xp.where(stiffness <= self.limit, after, state), stiffness  # stop short of overflow

        start = state, xp.zeros_like(state[0])
        if xp is np:
            return repeat(np, self.repeats, step, start)
        return jax.lax.fori_loop(0, self.repeats, lambda _, carry: step(carry), start)  # has a gradient


@custom_vmap
def _all(flags: jax.Array) -> jax.Array:
    """Tell whether all `flags` are true, across a `vmap`'s batch too.

    A `lax.cond` whose condition differs within the batch would run both branches.
    """
    return jnp.all(flags)


_all.def_vmap(lambda _size, _batched, flags: (_all(flags), False))
