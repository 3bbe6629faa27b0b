"""A state-space model (a hidden Markov chain), with its states s written as functions of its noise u.

    s₋₁ = start(u₋₁),    sₜ = step(t, sₜ₋₁, uₜ),    t = 0 … length - 1

The start and each step are called moves. A move also has a log weight wₜ, and the posterior of the noise is
Π N(uₜ; 0, I) exp(wₜ), whose integral is the evidence. No transition density is needed, so a state may be
partly deterministic.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax

from ppl_rom.types import PyTree, Scalar


class Move(NamedTuple):
    """The result of one transition of a state-space model, or of drawing its initial state.

    It holds the new state, and the log weight that says how well that state explains the observations.
    """

    state: jax.Array  # (state_dim,)
    log_weight: jax.Array  # the log-likelihood, plus log p(u) - log N(u; 0, I) where the noise isn't normal
    residuals: jax.Array | None  # r, if the log weight is -½|r|² plus a constant
    outputs: PyTree = None  # whatever else the transition computes
    kinks: jax.Array | None = None  # k, where -½|k|² has about the curvature that kinks hide from derivatives


Transition = Callable[[jax.Array, jax.Array], Move]  # (state, noise) -> Move


class Chain(NamedTuple):
    """A state-space model with its observations, as JAX functions of the state and of standardised noise."""

    start: Transition  # takes an empty state
    step: Callable[[Scalar, jax.Array, jax.Array], Move]  # (t, state, noise)
    draw_noise: Callable[[Scalar, jax.Array, jax.Array], jax.Array]  # (t, state, key) -> noise, by its prior
    length: int
    start_dim: int  # the length of the noise that makes the initial state
    state_dim: int
    noise_dim: int
