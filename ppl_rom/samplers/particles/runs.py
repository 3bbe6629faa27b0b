"""Run many independent particle filters over a whole time series, compiled once for each size."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import batch_size, block_size, jit, lanes
from ppl_rom.diagnostics.weights import pick
from ppl_rom.program.statespace import ChainArgs, StateSpace
from ppl_rom.samplers.particles import backward, forward
from ppl_rom.threads import thread_map
from ppl_rom.transport.batching import Batched
from ppl_rom.transport.sequential.inverse_step import noise_directions
from ppl_rom.transport.sequential.whole_path import Moves
from ppl_rom.types import Array, Arrays, PyTree, SameArray

HISTORY_BYTES = 2**28  # for the filters that run side by side

_BLOCK_ELEMENTS = 2**14  # their particles should stay in the cache
_MAX_BLOCK = 32
_HEAVY_WORK = 10**6
_ACCELERATOR_ELEMENTS = 2**24
_AXIS = "filters"


class Runs(NamedTuple):
    """The log evidence and the smoothed paths of several particle filters, along a first axis of filters."""

    log_evidence: np.ndarray  # log of an unbiased estimate of p(data | θ) p(θ) / N(θ; 0, I), at parameters θ
    rounding: np.ndarray  # its error from the precision alone
    paths: np.ndarray  # (filters, paths, size); see `unpack`

    def join(self, other: "Runs") -> "Runs":
        return Runs(*map(np.concatenate, zip(self, other, strict=True)))


@dataclass(frozen=True)
class Filters:
    """Runs particle filters on one experiment, whose data is in `args`."""

    space: StateSpace
    args: ChainArgs
    rng: np.random.Generator  # or under a trace, a `device.Random` in its place
    check: Callable[[], None] = lambda: None  # called between blocks, and may raise

    def run(self, thetas: np.ndarray, particles: int, paths: int = 0, twists: Moves | None = None) -> Runs:
        """Run a filter at each row of static parameters `thetas`, and draw `paths` smoothed paths from each.

        Without `twists`, which steer them towards the later data, they are bootstrap filters. They run in
        blocks of one compiled size. With no paths to draw, they keep no history.
        """
        space, history = self.space, self.history_bytes(particles)
        elements = batch_size(_ACCELERATOR_ELEMENTS, on_cpu=_BLOCK_ELEMENTS)
        most = batch_size(2 * len(thetas) - 1, on_cpu=_MAX_BLOCK)
        if paths:
            most = min(most, HISTORY_BYTES // history)
        fitting = min(elements // (particles * max(space.state_dim, 1)), most)
        block = 2 ** int(np.log2(max(fitting, 1)))
        kind = "particles", particles, paths, block, twists is None
        compiled, heavy = kind in space.kernels, self.work(particles) > _HEAVY_WORK
        kernel = space.kernels.once(kind, lambda: jit(_together(space, particles, paths), heavy))
        side_by_side = np.clip(HISTORY_BYTES // (block * history), 1, lanes())
        shape = -(-len(thetas) // block), block, space.parameter_dim
        waiting = list(np.resize(thetas, shape).astype(space.dtype))  # repeats fill the last block
        blocks: list[tuple[np.ndarray, np.ndarray]] = []
        while waiting:
            self.check()
            count = side_by_side if compiled or blocks else 1
            tasks = [(own, self._random(block, paths)) for own in waiting[:count]]
            blocks += thread_map(lambda task: jax.device_get(kernel(*task, self.args, twists)), tasks)
            del waiting[:count]
        terms, drawn = (np.concatenate(parts)[: len(thetas)] for parts in zip(*blocks, strict=True))
        rounding = 2 * np.finfo(space.dtype).eps * (1 + np.abs(terms)).sum(axis=1, dtype=np.float64)
        return Runs(terms.sum(axis=1, dtype=np.float64), rounding, drawn)

    def log_evidence(self, thetas: Array, particles: int) -> Array:
        """Estimate the log evidence at each row of static parameters `thetas`, by one particle filter each.

        JAX can trace this if `rng` is a `device.Random`.
        """
        if isinstance(thetas, np.ndarray):
            return self.run(thetas, particles).log_evidence
        kernel = _together(self.space, particles, 0)
        return kernel(thetas, self._random(len(thetas), 0), self.args, None)[0].sum(axis=1)

    def _random(self, filters: int, paths: int) -> tuple[Array, Array, Array]:
        """Draw the filters' random numbers here, as JAX's generators are slow to compile.

        For each filter, and for each time step and the initial state, they are a key for the noise, an offset
        for resampling, and uniform numbers ``(paths, 1 + RIVALS)`` for backward sampling.
        """
        moves = filters, self.space.length + 1
        keys = self.rng.integers(2**32, size=(*moves, 2), dtype=np.uint32)
        offsets = self.rng.random(moves, np.float32)
        return keys, offsets, self.rng.random((*moves, paths, 1 + backward.RIVALS), np.float32)

    def history_bytes(self, particles: int) -> int:
        """The memory in which one filter keeps its particles for backward sampling."""
        space = self.space
        return particles * (space.length + 1) * (space.state_dim + space.noise_dim + 3) * space.dtype.itemsize

    def work(self, particles: int) -> int:
        """Estimate the cost of one filter, as the number of state and noise values that it computes."""
        return particles * (self.space.length + 1) * (self.space.state_dim + self.space.noise_dim)

    def sites(self, paths: np.ndarray) -> dict[str, Arrays]:
        """Evaluate the sites' values and log-likelihoods along packed `paths`, like `Program.evaluate`."""
        size = paths.shape[1]
        block = block_size(2 ** int(np.log2(np.clip(2**18 // size, 4, 256))), 32 * size)
        evaluate = self.space.kernels.once("path sites", lambda: Batched(partial(_sites, self.space), block))
        return evaluate(paths, self.args)


class SampledPath(NamedTuple, Generic[SameArray]):
    """A trajectory's static parameters, initial noise, states and step noise, after any batch axes."""

    theta: SameArray
    first: SameArray  # the noise that drew the initial state
    states: SameArray  # (length + 1, state_dim)
    noise: SameArray  # (length, noise_dim)


def unpack(space: StateSpace, paths: SameArray) -> SampledPath[SameArray]:
    """Split packed paths ``(..., size)`` into static parameters, initial noise, states and step noise.

    The states are stored, since a chaotic model wouldn't reproduce them from the noise.
    """
    ends = np.cumsum([space.parameter_dim, space.start_dim, (space.length + 1) * space.state_dim])
    theta, first, states, noise = paths.__array_namespace__().split(paths, ends, axis=-1)
    states = states.reshape(*paths.shape[:-1], space.length + 1, space.state_dim)
    return SampledPath(theta, first, states, noise.reshape(*paths.shape[:-1], space.length, space.noise_dim))


def _together(space: StateSpace, particles: int, paths: int) -> Callable[..., tuple[jax.Array, jax.Array]]:
    """Build the function that runs a block of particle filters, one for each row of static parameters."""

    def one(theta: jax.Array, random: PyTree, args: ChainArgs, twists: Moves | None) -> PyTree:
        """Run one particle filter forwards, and then sample its paths backwards.

        Returns the log evidence ``(length + 1,)`` of the initial state and of each step, and the packed paths
        ``(paths, size)``.
        """
        keys, offsets, levels = random
        twists, move_at = twists or Moves(None, None), forward.propagators(space, theta, args)
        times, keys = jnp.arange(space.length), jax.random.wrap_key_data(keys, impl="threefry2x32")
        first, first_term = forward.move(move_at(None), forward.origin(particles), keys[-1], twists.first)

        def advance(before: forward.Cloud, inputs: PyTree) -> PyTree:
            t, key, offset, twist = inputs
            after, term = forward.move(move_at(t), forward.resample(before, offset, (_AXIS,)), key, twist)
            link = before._replace(noise=after.noise, parents=after.parents)  # all that going back needs
            return after.without_noise(), (term, link if paths else None)

        inputs = times, keys[:-1], offsets[:-1], twists.steps
        last, (terms, links) = jax.lax.scan(advance, first.without_noise(), inputs)
        terms = jnp.append(first_term, terms)
        if not paths:
            return terms, jnp.zeros((0, 0))

        best = first.log_weights.argmax()
        directions = noise_directions(move_at(0).transition, first.states[best], links.noise[0, best])

        def back(later: tuple[jax.Array, jax.Array], inputs: PyTree) -> PyTree:
            (indices, states), (t, levels, link) = later, inputs
            own = backward.Lineage(states, link.noise[indices], link.parents[indices])
            _, noise, parents = backward.choose_parents(move_at(t).transition, directions, link, own, levels)
            return (parents, link.states[parents]), (states, noise)

        ends = pick(last.weights, levels[-1, :, 0]).astype("int32")
        history = times, levels[:-1], links
        (starts, first_states), along = jax.lax.scan(back, (ends, last.states[ends]), history, reverse=True)
        steps = [part.swapaxes(0, 1).reshape(paths, -1) for part in along]
        return terms, jnp.hstack([jnp.tile(theta, (paths, 1)), first.noise[starts], first_states, *steps])

    return jax.vmap(one, (0, 0, None, None), axis_name=_AXIS)


def _sites(space: StateSpace, packed: jax.Array, args: ChainArgs) -> PyTree:
    """Evaluate the program's sites along one packed path."""
    theta, first, states, noise = unpack(space, packed)
    steps = jax.vmap(space.chain(theta, args).step)(jnp.arange(space.length), states[:-1], noise).outputs
    return space.sites_along(theta, first, noise, states[-1], steps, args)
