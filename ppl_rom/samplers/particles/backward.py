"""Backward sampling, at a cost that doesn't grow with the number of particles.

A path's parent competes with a few others, drawn by the filter's weights, in proportion to the density of the
move from each to the path's state. Starting from the true parent, that keeps the backward kernel invariant.

A program gives no such density, so each rival's noise is steered to the state along fixed directions V:

    step(s', u + V a) = s,    density = N(u + V a) exp(log weight) / volume(∂step/∂a)

Discrete latents keep their values. A rival that can't reach the state has density zero.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve

from ppl_rom.diagnostics.weights import pick
from ppl_rom.samplers.particles.forward import Cloud
from ppl_rom.transport.derivatives import if_differentiable
from ppl_rom.transport.sequential.chain import Transition

LEVELS = 4  # uniform numbers for a path's move: one to choose by, and one for each rival

_MAX_ITERATIONS = 10
_TOLERANCE = 1e-3  # of the noise, in standard deviations


class Steering(NamedTuple):
    directions: jax.Array  # V: columns that are orthonormal or zero
    row_scales: jax.Array  # one over how far the noise moves each component of the state; zero if it doesn't


class Moved(NamedTuple):
    """One move of several paths."""

    parents: jax.Array
    noise: jax.Array
    states: jax.Array  # after it


def find_steering(step: Transition, before: jax.Array, noise: jax.Array) -> Steering | None:
    """The directions in which the noise moves the state, at one typical move; None without derivatives."""
    jacobian = None
    with if_differentiable():
        jacobian = jax.jacfwd(lambda noise: step(before, noise).state)(noise)
    if jacobian is None:
        return None
    jacobian = jnp.nan_to_num(jacobian, posinf=0, neginf=0)
    lengths = jnp.linalg.norm(jacobian, axis=1)
    row_scales = jnp.where(lengths > 0, 1 / lengths, 0)
    scaled = row_scales[:, None] * jacobian
    squares, directions = jnp.linalg.eigh(scaled.T @ scaled)
    return Steering(directions * (squares > 1e-5) * (jacobian != 0).any(axis=0)[:, None], row_scales)


def choose_parents(
    step: Transition, steering: Steering | None, before: Cloud, moved: Moved, levels: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """New parents in `before` for the paths, and the noise of the moves from them.

    `levels` ``(paths, LEVELS)`` are uniform.
    """
    if steering is None:
        return moved.parents, moved.noise
    rivals = pick(before.weights, levels[:, 1:]).astype("int32")

    def one(path: Moved, rivals: jax.Array, level: jax.Array) -> tuple[jax.Array, jax.Array]:
        parents, own = jnp.append(path.parents, rivals), path.noise
        noise, log_density = jax.vmap(lambda state: _reach(step, steering, state, own, path.states))(
            before.states[parents]
        )
        log_density -= before.log_ahead[parents]
        usable = jnp.isfinite(log_density) & (before.weights[parents] > 0)
        log_density = jnp.where(usable, log_density, -jnp.inf)
        # Unless steering finds the path's own noise too, the exchange couldn't be undone.
        reversible = usable[0] & (abs(noise[0] - own) < 50 * _TOLERANCE).all()
        shares = jnp.exp(log_density - log_density.max()).cumsum()
        winner = jnp.where(reversible, (shares < level * shares[-1]).sum(), 0)
        return parents[winner], jnp.where(winner == 0, own, noise[winner])

    return jax.vmap(one)(moved, rivals, levels[:, 0])


def _reach(
    step: Transition, steering: Steering, before: jax.Array, own: jax.Array, target: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """By Gauss-Newton, the noise in `own` + span V that takes `before` to `target`, and its log density."""
    directions, row_scales = steering
    unused = jnp.diag((directions == 0).all(axis=0).astype(float))

    def linearise(noise: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        jacobian, state = jax.jacfwd(lambda noise: (step(before, noise).state,) * 2, has_aux=True)(noise)
        jacobian = row_scales[:, None] * jacobian @ directions
        return state, jacobian, jnp.linalg.cholesky(jacobian.T @ jacobian + unused)

    def iterate(search: Any) -> Any:
        iteration, noise, _ = search
        state, jacobian, factor = linearise(noise)
        solver = directions @ cho_solve((factor, True), jacobian.T * row_scales)
        change = solver @ (target - state)
        return iteration + 1, noise + change, abs(change).max()

    noise = jax.lax.while_loop(
        lambda search: (search[0] < _MAX_ITERATIONS) & (search[2] > _TOLERANCE),
        iterate,
        (jnp.array(0), own - directions @ (own @ directions), jnp.array(jnp.inf, float)),
    )[1]
    move, miss = step(before, noise), jnp.where(row_scales > 0, _TOLERANCE / row_scales, 0)
    reached = (abs(move.state - target) <= miss + 4 * jnp.finfo(target.dtype).eps * abs(target)).all()
    log_volume = jnp.log(jnp.diag(linearise(noise)[2])).sum()
    log_density = move.log_weight - (noise - own) @ (noise + own) / 2 - log_volume
    return noise, jnp.where(reached, log_density, -jnp.inf)
