"""A hidden Markov chain as functions of its noise.

    s₋₁ = start(u₋₁),    sₜ = step(t, sₜ₋₁, uₜ),    t = 0 … length - 1

Each move also has a log weight wₜ, and the posterior of the noise is Π N(uₜ; 0, I) exp(wₜ), whose integral is
the evidence. No transition density is needed, so a state may be partly deterministic.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax


class Move(NamedTuple):
    state: jax.Array  # (state_dim,)
    log_weight: jax.Array  # the log-likelihood, plus log p(u) - log N(u; 0, I) where the noise isn't normal
    residuals: jax.Array | None  # r, if the log weight is -½|r|² plus a constant
    outputs: Any = None  # whatever else the move makes
    kinks: jax.Array | None = None  # k, where -½|k|² has about the curvature that kinks hide from derivatives


Transition = Callable[[jax.Array, jax.Array], Move]  # (state, noise) -> Move


class Chain(NamedTuple):
    start: Transition  # takes an empty state
    step: Callable[[Any, jax.Array, jax.Array], Move]  # (t, state, noise)
    draw_noise: Callable[[Any, jax.Array, jax.Array], jax.Array]  # (t, state, key) -> a step's, by its prior
    length: int
    start_dim: int  # of the first move's noise
    state_dim: int
    noise_dim: int
