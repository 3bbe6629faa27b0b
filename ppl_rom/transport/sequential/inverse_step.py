"""Solve a state-space model's transition for its noise: find the u that takes the state s' to the state s.

A program states how noise moves the state, and gives no transition density. Whatever needs that density gets
it by a change of variables, from the noise u that makes the transition:

    p(s | s') = N(u; 0, I) exp(log weight) / volume(J),    J = ∂step/∂u  (state_dim, noise_dim)

u is found by Newton's method, which for additive noise ends in one step. A `LinearSolver` says how J δ = miss
is solved at each step, since J may be square, singular or rectangular.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve

from ppl_rom.transport.derivatives import if_differentiable
from ppl_rom.transport.sequential.chain import Transition

NOISE_TOLERANCE = 1e-3  # in standard deviations
_MAX_ITERATIONS = 10

LinearSolver = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]  # (J, miss) -> δ, log volume(J)


class NewtonStep(NamedTuple):
    """One Newton step in solving a transition for its noise, from `noise` to ``noise + change``."""

    noise: jax.Array  # (noise_dim,)
    change: jax.Array  # δ (noise_dim,)
    log_volume: jax.Array  # of the state's Jacobian by the noise, at `noise`


def newton_step(
    step: Transition, before: jax.Array, after: jax.Array, noise: jax.Array, solver: LinearSolver
) -> NewtonStep:
    """Linearise a transition at `noise`, and find the change in noise that takes `before` to `after`."""
    jacobian, reached = _linearise(step, before, noise)
    return NewtonStep(noise, *solver(jacobian, after - reached))


def solve_for_noise(
    step: Transition,
    before: jax.Array,
    after: jax.Array,
    guess: jax.Array,
    solver: LinearSolver,
    iterations: int | None = None,
) -> NewtonStep:
    """Find the noise with which the transition `step` takes the state `before` to `after`.

    It takes Newton steps from `guess` and returns the last, from which the caller judges convergence. By
    default it stops at `NOISE_TOLERANCE`. A fixed number of `iterations` allows reverse-mode derivatives.
    """

    def iterate(search: tuple[int, NewtonStep]) -> tuple[int, NewtonStep]:
        count, last = search
        return count + 1, newton_step(step, before, after, last.noise + last.change, solver)

    def unfinished(search: tuple[int, NewtonStep]) -> jax.Array:
        count, last = search
        return (count == 0) | ((count < _MAX_ITERATIONS) & (abs(last.change) > NOISE_TOLERANCE).any())

    start = 0, NewtonStep(guess, jnp.zeros_like(guess), jnp.zeros(()))
    if iterations is None:
        return jax.lax.while_loop(unfinished, iterate, start)[1]
    return jax.lax.fori_loop(0, iterations, lambda _, search: iterate(search), start)[1]


def solve_square(jacobian: jax.Array, miss: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Find the change in noise that moves the state by `miss`, and log |det| of the `jacobian`.

    The Jacobian, of the state by the noise, must be square and invertible.
    """
    return jnp.linalg.inv(jacobian) @ miss, jnp.linalg.slogdet(jacobian)[1]


def solve_damped(jacobian: jax.Array, miss: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Find the change in noise that best moves the state by `miss`, by least squares with a slight ridge.

    The `jacobian` may have any shape or rank. Zero is returned in place of its log volume.
    """
    scales = _row_scales(jacobian)
    scaled = scales[:, None] * jacobian
    ridge = 100 * jnp.finfo(miss.dtype).eps * jnp.eye(jacobian.shape[1])
    return jnp.linalg.solve(scaled.T @ scaled + ridge, scaled.T @ (scales * miss)), jnp.zeros(())


class NoiseDirections(NamedTuple):
    """The directions of a transition's noise that change the state. Discrete latents have no part in them."""

    basis: jax.Array  # V (noise_dim, noise_dim), whose columns are orthonormal or zero
    row_scales: jax.Array  # one over how far the noise moves each component of the state; zero if it doesn't

    def solve(self, jacobian: jax.Array, miss: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Find by least squares the change in noise, within these directions, that moves the state by `miss`.

        It also returns the log volume of the row-scaled `jacobian` on these directions, so volumes with the
        same `row_scales` can be compared.
        """
        scaled = self.row_scales[:, None] * jacobian @ self.basis
        unused = jnp.diag((self.basis == 0).all(axis=0).astype(float))
        factor = jnp.linalg.cholesky(scaled.T @ scaled + unused)
        inverse = self.basis @ cho_solve((factor, True), scaled.T * self.row_scales)
        return inverse @ miss, jnp.log(jnp.diag(factor)).sum()


def noise_directions(step: Transition, before: jax.Array, noise: jax.Array) -> NoiseDirections | None:
    """Find the directions of the noise that change the state, at one typical state and noise.

    Returns None if the transition has no derivatives.
    """
    with if_differentiable():
        jacobian = jnp.nan_to_num(_linearise(step, before, noise)[0], posinf=0, neginf=0)
        scales = _row_scales(jacobian)
        scaled = scales[:, None] * jacobian
        squares, basis = jnp.linalg.eigh(scaled.T @ scaled)
        return NoiseDirections(basis * (squares > 1e-5) * (jacobian != 0).any(axis=0)[:, None], scales)
    return None


def _linearise(step: Transition, before: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Give the Jacobian of the next state with respect to the noise, and that next state."""
    return jax.jacfwd(lambda noise: (step(before, noise).state,) * 2, has_aux=True)(noise)


def _row_scales(jacobian: jax.Array) -> jax.Array:
    """Give one over the length of each row of a Jacobian, to even out the states' units; 0 for a zero row."""
    lengths = jnp.linalg.norm(jacobian, axis=1)
    return jnp.where(lengths > 0, 1 / lengths, 0)
