"""What a chain's derivatives depend on, read from their jaxprs. Nothing is compiled."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr

from ppl_rom.transport.sequential.chain import Chain
from ppl_rom.transport.sequential.quadratic import expand


def is_linear_gaussian(make_chain: Callable[[Any, Any], Chain], theta: Any, args: Any) -> bool:
    """Whether, given θ, states are linear in the noise and log weights are linear least squares."""

    def derivatives(number: jax.Array, theta: jax.Array, args: Any) -> Any:
        chain = make_chain(theta, args)
        size = chain.state_dim
        first = expand(lambda u: chain.start(jnp.zeros(0), u), jnp.full(chain.start_dim, number))
        step = expand(lambda w: chain.step(0, w[:size], w[size:]), jnp.full(size + chain.noise_dim, number))
        # Only least squares have no gradient part. A constant curvature alone could be that of |x|.
        return [(near.jacobian, near.change.root, near.change.gradient) for near in (first, step)]

    jaxpr = jax.make_jaxpr(derivatives)(0.0, theta, args).jaxpr
    return not dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][0]
