"""Solve a chain's step for its noise: find the u with step(s', u) = s, for two given states s' and s.

A program states how noise moves the state, and gives no transition density. Whatever needs that density gets
it by a change of variables, from the noise u that makes the move:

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
    """One step of Newton's method, from `noise` to ``noise + change``."""

    noise: jax.Array  # (noise_dim,)
    change: jax.Array  # δ (noise_dim,)
    log_volume: jax.Array  # of J at `noise`


def newton_step(
    step: Transition, before: jax.Array, after: jax.Array, noise: jax.Array, solver: LinearSolver
) -> NewtonStep:
    """Linearise the step at `noise`, and find the change in it that would take `before` to `after`."""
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
    """Take Newton steps from `guess`, and return the last. The caller judges whether it has converged.

    By default it stops at `NOISE_TOLERANCE`. A fixed number of `iterations` allows reverse-mode derivatives.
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
    """The `LinearSolver` for a step with as many noise components as states, and an invertible J."""
    return jnp.linalg.inv(jacobian) @ miss, jnp.linalg.slogdet(jacobian)[1]


def solve_damped(jacobian: jax.Array, miss: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The `LinearSolver` for any J, by least squares with a slight ridge. It gives no volume."""
    scales = _row_scales(jacobian)
    scaled = scales[:, None] * jacobian
    ridge = 100 * jnp.finfo(miss.dtype).eps * jnp.eye(jacobian.shape[1])
    return jnp.linalg.solve(scaled.T @ scaled + ridge, scaled.T @ (scales * miss)), jnp.zeros(())


class NoiseDirections(NamedTuple):
    """The directions V in which the noise moves the state. Discrete latents have no part in them."""

    basis: jax.Array  # V (noise_dim, noise_dim), whose columns are orthonormal or zero
    row_scales: jax.Array  # one over how far the noise moves each component of the state; zero if it doesn't

    def solve(self, jacobian: jax.Array, miss: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The `LinearSolver` that changes the noise along V alone, by least squares.

        Its volume is that of the scaled J V, so volumes with the same `row_scales` can be compared.
        """
        scaled = self.row_scales[:, None] * jacobian @ self.basis
        unused = jnp.diag((self.basis == 0).all(axis=0).astype(float))
        factor = jnp.linalg.cholesky(scaled.T @ scaled + unused)
        inverse = self.basis @ cho_solve((factor, True), scaled.T * self.row_scales)
        return inverse @ miss, jnp.log(jnp.diag(factor)).sum()


def noise_directions(step: Transition, before: jax.Array, noise: jax.Array) -> NoiseDirections | None:
    """Find the `NoiseDirections` at one typical move. None if the step has no derivatives."""
    with if_differentiable():
        jacobian = jnp.nan_to_num(_linearise(step, before, noise)[0], posinf=0, neginf=0)
        scales = _row_scales(jacobian)
        scaled = scales[:, None] * jacobian
        squares, basis = jnp.linalg.eigh(scaled.T @ scaled)
        return NoiseDirections(basis * (squares > 1e-5) * (jacobian != 0).any(axis=0)[:, None], scales)
    return None


def _linearise(step: Transition, before: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
    """J, and the state that the step reaches."""
    return jax.jacfwd(lambda noise: (step(before, noise).state,) * 2, has_aux=True)(noise)


def _row_scales(jacobian: jax.Array) -> jax.Array:
    """One over the length of each row of J, which evens out the states' units; zero for an empty row."""
    lengths = jnp.linalg.norm(jacobian, axis=1)
    return jnp.where(lengths > 0, 1 / lengths, 0)
