"""Proving, from its operations, that a state-space program is linear and Gaussian. Nothing is compiled."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from ppl_rom.program.jaxpr.degrees import is_affine
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.jaxpr.nodes import FlatGraph, Level
from ppl_rom.transport.sequential.chain import Chain, Move
from ppl_rom.transport.sequential.quadratic import expand
from ppl_rom.types import Array, PyTree


def is_linear_gaussian(make_chain: Callable[..., Chain], theta: Array, args: PyTree) -> bool:
    """Tell whether, for fixed parameters θ, the chain ``make_chain(θ, args)`` is provably linear-Gaussian.

    The initial state and each next state must be affine in the state before and the noise. Where a step's log
    weight (its log-likelihood, plus a correction for non-normal noise) is -½|r|² plus a constant, the
    residuals r must be affine too. Otherwise the log weight itself must be.

    Raises JAX's own error if the chain has no derivatives, so that callers can turn to other methods.
    """

    def on_moves(examine: Callable, number: jax.Array, theta: jax.Array, args: PyTree) -> PyTree:
        """Apply `examine` to the chain's start and first step, at inputs whose entries all equal `number`."""
        chain = make_chain(theta, args)
        size = chain.state_dim
        first = examine(lambda u: chain.start(jnp.zeros(0), u), jnp.full(chain.start_dim, number))
        state_and_noise = jnp.full(size + chain.noise_dim, number)
        return first, examine(lambda w: chain.step(0, w[:size], w[size:]), state_and_noise)

    # Even a linear chain may lack derivatives, as when a deterministic site calls back to NumPy.
    jax.eval_shape(partial(on_moves, expand), 0.0, theta, args)
    graph = Graph.trace(partial(on_moves, _state_and_weight), 0.0, theta, args).select().without_constants()
    return is_affine(FlatGraph(graph, (Level.STATE, Level.CONSTANT, Level.CONSTANT)).outputs)


def _state_and_weight(make_move: Callable[[jax.Array], Move], at: jax.Array) -> PyTree:
    """Return the state that ``make_move(at)`` reaches, with its residuals, or else its log weight."""
    move = make_move(at)
    return move.state, move.log_weight if move.residuals is None else move.residuals
