"""What a chain's derivatives depend on, read from their jaxprs. Nothing is compiled."""

from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from ppl_rom.device import precise
from ppl_rom.transport.sequential.chain import Chain
from ppl_rom.transport.sequential.quadratic import expand

_STEPS = ("sign", "floor", "ceil", "round", "rem", "stop_gradient")


def is_linear_gaussian(make_chain: Callable[[Any, Any], Chain], theta: Any, args: Any) -> bool:
    """Whether, given θ, states are linear in the noise and log weights are linear least squares."""

    def derivatives(number: jax.Array, theta: jax.Array, args: Any) -> Any:
        chain = make_chain(theta, args)
        size = chain.state_dim
        first = expand(lambda u: chain.start(jnp.zeros(0), u), jnp.full(chain.start_dim, number))
        step = expand(lambda w: chain.step(0, w[:size], w[size:]), jnp.full(size + chain.noise_dim, number))
        # Only least squares have no gradient part. A constant curvature alone could be that of |x|.
        return [(near.jacobian, near.change.root, near.change.gradient) for near in (first, step)]

    def values(number: jax.Array, theta: jax.Array, args: Any) -> Any:
        chain = make_chain(theta, args)
        first = chain.start(jnp.zeros(0), jnp.full(chain.start_dim, number))
        step = chain.step(0, jnp.full(chain.state_dim, number), jnp.full(chain.noise_dim, number))
        return [(move.state, move.residuals) for move in (first, step)]

    slopes, heights = (jax.make_jaxpr(precise(fn))(0.0, theta, args).jaxpr for fn in (derivatives, values))
    heights = dce_jaxpr(heights, True, instantiate=True)[0]
    return not dce_jaxpr(slopes, True)[1][0] and not _jumps(heights, heights.invars[:1])


def _jumps(jaxpr: core.Jaxpr, inputs: Iterable[Any]) -> bool:
    """Whether what `inputs` reach can jump with them, as a threshold does: no derivative shows it."""
    reached = set(map(id, inputs))
    for eqn in jaxpr.eqns:
        moving = [id(var) in reached for var in eqn.invars]
        if not any(moving):
            continue
        whole = any(
            not jnp.issubdtype(getattr(var.aval, "dtype", float), jnp.floating) for var in eqn.outvars
        )
        inner = list(core.jaxprs_in_params(eqn.params))
        if eqn.primitive.name in _STEPS or (whole and not inner):  # comparisons and casts give whole numbers
            return True
        for body in inner:
            if _jumps(body, compress(body.invars, moving) if eqn.primitive.name == "jit" else body.invars):
                return True
        reached.update(map(id, eqn.outvars))
    return False
