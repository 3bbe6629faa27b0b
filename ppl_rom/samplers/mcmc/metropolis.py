"""The Metropolis acceptance rule and the Crank-Nicolson proposal, which every sampler here shares.

The functions take their random numbers as arguments, and run in NumPy or under a JAX trace.
"""

from typing import TypeVar

import jax
import numpy as np

from ppl_rom.device import Condition, namespace
from ppl_rom.types import Array, Scalar

_State = TypeVar("_State")


def accepts(log_odds: Scalar, exponential: Scalar) -> Condition:
    """Decide whether to accept a proposal, which happens with probability min(1, exp(`log_odds`)).

    `log_odds` is log [π(z') q(z | z')] - log [π(z) q(z' | z)] for the target π, the proposal density q, the
    current point z and the proposed point z'. `exponential` is a standard exponential draw. NaN is rejected.
    """
    return -exponential < log_odds


def metropolis(
    log_odds: Array, exponential: Array, proposed: _State, current: _State
) -> tuple[_State, Array]:
    """Accept or reject proposals, and return the chains' next states and whether each accepted.

    `log_odds` is the log Metropolis-Hastings ratio, and `exponential` is a standard exponential draw.

    The states are pytrees of arrays. If `log_odds` has shape (N,), each array has N rows, one for each chain.
    """
    xp = namespace(log_odds)
    accepted = xp.asarray(accepts(log_odds, exponential))

    def select(new: Array, old: Array) -> Array:
        return old if new is old else xp.where(accepted, new.T, old.T).T

    return jax.tree.map(select, proposed, current), accepted


def crank_nicolson(u: Array, angle: Scalar, noise: Array) -> Array:
    """Make the preconditioned Crank-Nicolson (pCN) proposal u cos(angle) + noise sin(angle).

    With standard normal `noise` it is reversible for N(0, I). An angle of π/2 gives an independent draw.
    """
    xp = namespace(u)
    return xp.cos(angle) * u + xp.sin(angle) * noise


def tune_angle(angle: Scalar, log_factor: Scalar) -> Array:
    """Scale the step size of a Crank-Nicolson proposal, its `angle`, by exp(`log_factor`), up to π/2.

    Callers make `log_factor` proportional to the acceptance rate minus the rate that they aim for.
    """
    xp = namespace(angle, log_factor)
    return xp.minimum(angle * xp.exp(log_factor), np.pi / 2)
