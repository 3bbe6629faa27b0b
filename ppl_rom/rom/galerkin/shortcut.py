"""A few 3-stage steps in place of a program's many sub-steps, wherever they are as good."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from ppl_rom.device import namespace
from ppl_rom.rom.galerkin.analysis.integrator import RungeKutta

Rate = Callable[[Any], Any]  # of states (k, ...)


class Shortcut(NamedTuple):
    """`repeats` merged steps. A state whose `roughness` is over `limit` takes the program's own sub-steps.

    The roughness of a merged step of size h from z is h ‖k₁ - 2 k₂ + k₃‖ / ‖z‖, with its three slopes. That
    is (2/9) |λ h|³ for dz/dt = λ z, so it shows stiffness from any cause: parameters, inputs or the state.
    """

    repeats: int
    limit: float
    horizon: float  # in a roll-out of more steps, the merged steps' small errors could add up

    def advance(self, integrator: RungeKutta, rate: Rate, state: Any) -> Any:
        after, roughness = self.attempt(integrator, rate, state)
        smooth = roughness <= self.limit

        def mend(state: Any, after: Any) -> Any:
            return namespace(state).where(smooth, after, integrator.advance(rate, state))

        if isinstance(state, np.ndarray):
            return after if smooth.all() else mend(state, after)
        # Without the checkpoint, a gradient would make room for every sub-step even when none is taken.
        return jax.lax.cond(_all(smooth), lambda _, after: after, jax.checkpoint(mend), state, after)

    def attempt(self, integrator: RungeKutta, rate: Rate, state: Any) -> tuple[Any, Any]:
        """The states after the merged steps, and the largest roughness of each on the way."""
        merged, xp = integrator.merged(self.repeats), namespace(state)
        size = abs(merged.duration) / self.repeats

        def step(carry: tuple[Any, Any]) -> tuple[Any, Any]:
            state, roughness = carry
            after, (first, second, third) = merged.sub_step(rate, state)
            bend, length = (abs(each).max(axis=0) for each in (first - 2 * second + third, state))
            roughness = xp.maximum(roughness, size * bend / (length + xp.finfo(length.dtype).tiny))
            return xp.where(roughness <= self.limit, after, state), roughness  # stop short of overflow

        carry = state, xp.zeros_like(state[0])
        if isinstance(state, jax.Array):
            return jax.lax.fori_loop(0, self.repeats, lambda _, carry: step(carry), carry)
        for _ in range(self.repeats):
            carry = step(carry)
        return carry


@custom_vmap
def _all(flags: jax.Array) -> jax.Array:
    """Over a `vmap`'s batch too, since a condition that differs within it would run both branches."""
    return jnp.all(flags)


_all.def_vmap(lambda _size, _batched, flags: (_all(flags), False))
