"""Backward sampling of paths, at a cost that doesn't grow with the number of particles.

A path's parent competes with a few rivals, drawn by the filter's weights, in proportion to the density of the
move from each to the path's state. Starting from the true parent, that keeps the backward kernel invariant.

A program gives no such density, so each rival's noise is solved for, along the fixed `NoiseDirections` V:

    step(s', u + V a) = s,    density = N(u + V a) exp(log weight) / volume(∂step/∂a)

Discrete latents keep their values. A rival that can't reach the state has density zero.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppl_rom.diagnostics.weights import pick
from ppl_rom.samplers.particles.forward import Cloud
from ppl_rom.transport.sequential.chain import Transition
from ppl_rom.transport.sequential.inverse_step import (
    NOISE_TOLERANCE,
    NoiseDirections,
    newton_step,
    solve_for_noise,
)

RIVALS = 3


class Lineage(NamedTuple):
    """One move of several paths: the states that it reached, and where they came from."""

    states: jax.Array  # (paths, state_dim)
    noise: jax.Array  # (paths, noise_dim)
    parents: jax.Array  # (paths,): indices into the particles before the move


def choose_parents(
    step: Transition, directions: NoiseDirections | None, before: Cloud, moved: Lineage, levels: jax.Array
) -> Lineage:
    """Give each path that has `moved` a new parent in `before`. Without `directions`, it keeps its own.

    `levels` ``(paths, 1 + RIVALS)`` are uniform numbers: one to choose by, and one for each rival.
    """
    if directions is None:
        return moved

    def one(path: Lineage, levels: jax.Array) -> Lineage:
        parents = jnp.append(path.parents, pick(before.weights, levels[1:]).astype("int32"))
        log_bias = jnp.where(before.weights[parents] > 0, before.log_ahead[parents], jnp.inf)
        starts = before.states[parents]
        winner, noise = choose_parent(step, starts, path.noise, path.states, levels[0], directions, log_bias)
        return Lineage(path.states, noise, parents[winner])

    return jax.vmap(one)(moved, levels)


def choose_parent(
    step: Transition,
    starts: jax.Array,
    own: jax.Array,
    after: jax.Array,
    level: jax.Array,
    directions: NoiseDirections,
    log_bias: jax.Array | float = 0.0,
) -> tuple[jax.Array, jax.Array]:
    """Choose which of `starts` ``(1 + RIVALS, state_dim)`` the state `after` came from, by a uniform `level`.

    The first is the true parent, which got there by the noise `own`. `log_bias` is by how much each start was
    favoured over the filtering distribution when it was drawn, as by a twist.

    Returns the winner's index, and the noise of the move from there.
    """
    basis, row_scales = directions
    guess = own - basis @ (own @ basis)  # the same from every start, whichever is the parent
    allowed = jnp.where(row_scales > 0, NOISE_TOLERANCE / row_scales, 0)
    allowed += 4 * jnp.finfo(after.dtype).eps * abs(after)

    def reach(before: jax.Array) -> tuple[jax.Array, jax.Array]:
        last = solve_for_noise(step, before, after, guess, directions.solve)
        noise, _, log_volume = newton_step(step, before, after, last.noise + last.change, directions.solve)
        move = step(before, noise)
        log_density = move.log_weight - (noise - own) @ (noise + own) / 2 - log_volume
        return noise, jnp.where((abs(move.state - after) <= allowed).all(), log_density, -jnp.inf)

    noise, log_density = jax.vmap(reach)(starts)
    log_density -= log_bias
    usable = jnp.isfinite(log_density)
    log_density = jnp.where(usable, log_density, -jnp.inf)
    # Unless the solver finds the path's own noise too, the exchange couldn't be undone.
    reversible = usable[0] & (abs(noise[0] - own) < 50 * NOISE_TOLERANCE).all()
    shares = jnp.exp(log_density - log_density.max()).cumsum()
    winner = jnp.where(reversible, (shares < level * shares[-1]).sum(), 0)
    return winner, jnp.where(winner == 0, own, noise[winner])
