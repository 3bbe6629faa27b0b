"""Each way to solve a step for its noise must find the noise that made the move."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from ppl_rom.samplers.particles.backward import choose_parent
from ppl_rom.transport.sequential.chain import Move
from ppl_rom.transport.sequential.inverse_step import (
    noise_directions,
    solve_damped,
    solve_for_noise,
    solve_square,
)

BEFORE, NOISE = np.array([1.0, 200.0]), np.array([0.7, -1.2])


def log_normal_step(before, noise):
    return Move(before * jnp.exp(0.3 * noise), jnp.zeros(()), None)


@pytest.mark.parametrize("kind", ["square", "damped", "along directions"])
def test_noise_that_is_not_additive_is_found(kind):
    guess, after = jnp.zeros(2), log_normal_step(BEFORE, NOISE).state
    along = noise_directions(log_normal_step, BEFORE, guess).solve
    solver = {"square": solve_square, "damped": solve_damped, "along directions": along}[kind]
    found = solve_for_noise(log_normal_step, BEFORE, after, guess, solver)
    np.testing.assert_allclose(found.noise + found.change, NOISE, atol=1e-4)
    # The Jacobian is diag(0.3 after), and the directions scale its rows by those at the guess.
    volume = {"square": 0.3 * after, "damped": 1, "along directions": after / BEFORE}[kind]
    assert found.log_volume == pytest.approx(np.log(volume).sum(), abs=1e-3)


def test_noise_that_does_not_move_the_state_keeps_its_value():
    def step(before, noise):
        return Move(before + jnp.array([1.0, 0.0]) * noise[0], jnp.zeros(()), None)

    solver = noise_directions(step, BEFORE, jnp.zeros(2)).solve
    found = solve_for_noise(step, BEFORE, BEFORE + np.array([0.5, 0]), jnp.asarray(NOISE), solver)
    np.testing.assert_allclose(found.noise + found.change, [0.5, NOISE[1]], atol=1e-6)


def test_backward_sampling_weighs_parents_by_their_exact_densities():
    """Every start reaches the state with the same volume, so only the noises' normal densities differ."""
    own, rivals = jnp.asarray(NOISE), np.random.default_rng(0).standard_normal((50, 2))
    after, directions = log_normal_step(BEFORE, own).state, noise_directions(log_normal_step, BEFORE, own)

    def winner(rival, level):
        starts = jnp.stack([BEFORE, after * jnp.exp(-0.3 * rival)])
        return choose_parent(log_normal_step, starts, own, after, level, directions)[0]

    own_share = special.expit((np.square(rivals).sum(axis=1) - NOISE @ NOISE) / 2)
    winners = jax.jit(jax.vmap(winner))
    assert not winners(rivals, own_share - 5e-6).any()
    assert winners(rivals, own_share + 5e-6).all()
