"""Backward sampling of paths, at a cost that doesn't grow with the number of particles.

A path's parent competes with a few *rivals*, other particles drawn by the filter's weights, in proportion to
the transition density from each to the path's state. Starting from the true parent, that keeps the backward
kernel invariant.

A program gives no such density. So the noise that takes a rival s' to the path's state s is solved for, by
changing the path's own noise u along the fixed `NoiseDirections` V, with coefficients a:

    step(s', u + V a) = s,    density = N(u + V a) exp(log weight) / volume(∂step/∂a)

N is the standard normal density. Discrete latents keep their values. A rival that can't reach the state has
density zero.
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
    """One time step of several sampled paths: the states that they reached, their noise and their parents."""

    states: jax.Array  # (paths, state_dim)
    noise: jax.Array  # (paths, noise_dim)
    parents: jax.Array  # (paths,): indices into the particles before the step


def choose_parents(
    step: Transition, directions: NoiseDirections | None, before: Cloud, moved: Lineage, levels: jax.Array
) -> Lineage:
    """Take one step of backward sampling: redraw each path's parent among the particles `before`.

    `directions` are those in which the noise moves the state; without them, each path keeps its parent.
    `levels` ``(paths, 1 + RIVALS)`` are uniform numbers: one to choose by, and one to draw each other
    candidate.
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
    """Choose which of the candidate states `starts` led to the state `after`, by their transition densities.

    `starts` is ``(1 + RIVALS, state_dim)``, and its first row is the true parent, which got there by the
    noise `own`. `level` is the uniform number to choose by. `log_bias` is by how much each start was favoured
    over the filtering distribution when it was drawn, as by a twisted filter's look-ahead.

    Returns the winner's index, and the noise of the step from there.
    """
    basis, row_scales = directions
    guess = own - basis @ (own @ basis)  # the same from every start, whichever is the parent
    allowed = jnp.where(row_scales > 0, NOISE_TOLERANCE / row_scales, 0)
    allowed += 4 * jnp.finfo(after.dtype).eps * abs(after)

    def reach(before: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Solve for the noise that takes `before` to `after`, and give that transition's log density."""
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
