"""The bootstrap filter as a `Filter`, for `Assimilator`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppl_rom.checks import check_counts
from ppl_rom.diagnostics.weights import pick
from ppl_rom.program.statespace import StateSpace
from ppl_rom.samplers.particles import backward, forward
from ppl_rom.transport.sequential.filtering import Filter, Update

_PARENTS = 2  # as in Olsson and Westerborn's PaRIS: with one, the paths would merge


class CloudRecord(NamedTuple):
    """A cloud, with backward draws for each particle. A cursor is a particle's index."""

    states: jax.Array
    weights: jax.Array
    parents: jax.Array  # (particles, draws)
    noise: jax.Array  # (particles, draws, noise_dim)


def particle_filter(space: StateSpace, args: Any, *, particles: int = 4000) -> Filter:
    check_counts(particles=(particles, 16))
    if space.parameter_dim:
        raise ValueError(
            f"The steps use the static parameters {list(space.parameters)}, which a particle filter can't "
            "learn at a constant cost per step. Use method='transport', or `sample` with method='smc'."
        )
    theta = jnp.zeros(0)

    def settle(cloud: forward.Cloud, parents: jax.Array, noise: jax.Array, log_evidence: jax.Array) -> Update:
        record = CloudRecord(cloud.states, cloud.weights, parents, noise)
        return Update(cloud.without_noise(), record, log_evidence, particles**2 / (cloud.weights**2).sum())

    def start(args: Any, key: jax.Array) -> Update:
        cloud, log_evidence = forward.start(forward.first_mover(space, theta, args), particles, key)
        return settle(cloud, cloud.parents[:, None], cloud.noise[:, None], log_evidence)

    def update(before: forward.Cloud, args: Any, t: Any, key: jax.Array) -> Update:
        mover, (key, other) = forward.step_movers(space, theta, args)(t), jax.random.split(key)
        levels = jax.random.uniform(other, (1 + particles * _PARENTS, backward.LEVELS), "float32")
        cloud, log_evidence = forward.advance(mover, before, key, levels[0, 0])
        best = cloud.log_weights.argmax()
        steering = backward.find_steering(
            mover.transition, before.states[cloud.parents[best]], cloud.noise[best]
        )
        moved = backward.Moved(
            *(part.repeat(_PARENTS, 0) for part in (cloud.parents, cloud.noise, cloud.states))
        )
        parents, noise = backward.choose_parents(mover.transition, steering, before, moved, levels[1:])
        shape = particles, _PARENTS
        return settle(cloud, parents.reshape(shape), noise.reshape(*shape, space.noise_dim), log_evidence)

    def draw(record: CloudRecord, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        levels = (jax.random.uniform(key) + jnp.arange(count)) / count
        return jnp.zeros((count, 0)), pick(record.weights, levels)

    def states(record: CloudRecord, _: jax.Array, cursor: jax.Array) -> jax.Array:
        return record.states[cursor]

    def back(
        record: CloudRecord, _: jax.Array, cursor: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        which = jax.random.randint(key, cursor.shape, 0, record.parents.shape[1])
        return record.parents[cursor, which], record.noise[cursor, which]

    def log_weights(before: CloudRecord, record: CloudRecord, args: Any, key: jax.Array) -> jax.Array:
        return jnp.log(record.weights)

    return Filter(start, update, draw, states, back, log_weights)
