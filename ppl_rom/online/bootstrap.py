"""`Assimilator(method="smc")`: the bootstrap filter of `samplers.particles`, in the form of a `Filter`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppl_rom.checks import check_counts
from ppl_rom.diagnostics.weights import pick
from ppl_rom.program.statespace import ChainArgs, StateSpace
from ppl_rom.samplers.particles import backward, forward
from ppl_rom.transport.sequential.filtering import Filter, Update
from ppl_rom.transport.sequential.inverse_step import noise_directions
from ppl_rom.types import PyTree

_PARENTS = 2  # backward draws a particle, as in Olsson and Westerborn's PaRIS: with one, paths would merge


class CloudRecord(NamedTuple):
    """One step's weighted particles, as kept for smoothing.

    Each has a few parents, drawn by backward sampling, and the noise that leads to it from each parent.
    """

    states: jax.Array
    weights: jax.Array
    parents: jax.Array  # (particles, draws)
    noise: jax.Array  # (particles, draws, noise_dim)


def particle_filter(space: StateSpace, args: ChainArgs, *, particles: int = 4000) -> Filter:
    """Build a bootstrap particle filter and its backward-sampling smoother, for a model without parameters.

    The smoother's functions identify each draw by the index of its particle.
    """
    check_counts(particles=(particles, 16))
    if space.parameter_dim:
        raise ValueError(
            f"The steps use the static parameters {list(space.parameters)}, which a particle filter can't "
            "learn at a constant cost per step. Use method='transport', or `sample` with method='smc'."
        )

    def update(before: forward.Cloud | None, args: ChainArgs, key: jax.Array) -> Update:
        """Resample, propagate and reweight the particles for one step, and draw parents for smoothing."""
        move_at = forward.propagators(space, jnp.zeros(0), args)
        if before is None:
            cloud, log_evidence = forward.move(move_at(None), forward.origin(particles), key, None)
            parents, noise, each = cloud.parents, cloud.noise, 1
        else:
            step, each, (key, other) = move_at(0).transition, _PARENTS, jax.random.split(key)
            levels = jax.random.uniform(other, (1 + particles * each, 1 + backward.RIVALS), "float32")
            cloud, log_evidence = forward.move(move_at(0), forward.resample(before, levels[0, 0]), key, None)
            best = cloud.log_weights.argmax()
            directions = noise_directions(step, before.states[cloud.parents[best]], cloud.noise[best])
            copies = backward.Lineage(*(part.repeat(each, 0) for part in cloud[:3]))
            _, noise, parents = backward.choose_parents(step, directions, before, copies, levels[1:])
        noise = noise.reshape(particles, each, noise.shape[1])
        record = CloudRecord(cloud.states, cloud.weights, parents.reshape(particles, each), noise)
        return Update(cloud.without_noise(), record, log_evidence, particles**2 / (cloud.weights**2).sum())

    def draw(record: CloudRecord, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        levels = (jax.random.uniform(key) + jnp.arange(count)) / count
        return jnp.zeros((count, 0)), pick(record.weights, levels)

    def states(record: CloudRecord, _: jax.Array, index: jax.Array) -> jax.Array:
        return record.states[index]

    def back(record: CloudRecord, _: jax.Array, index: jax.Array, key: jax.Array) -> PyTree:
        which = jax.random.randint(key, index.shape, 0, record.parents.shape[1])
        return record.parents[index, which], record.noise[index, which]

    def log_weights(_: CloudRecord, record: CloudRecord, *unused: PyTree) -> jax.Array:
        return jnp.log(record.weights)

    return Filter(update, draw, states, back, log_weights)
