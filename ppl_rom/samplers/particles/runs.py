"""Many independent filters over a whole record, compiled once for each size."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import Array, block_size, jit, on_accelerator
from ppl_rom.diagnostics.weights import pick
from ppl_rom.program.statespace import StateSpace
from ppl_rom.samplers.particles import backward, forward
from ppl_rom.threads import CORES, thread_map
from ppl_rom.transport.sequential.whole_path import Moves
from ppl_rom.transport.target import Batched

HISTORY_BYTES = 2**28  # for the filters that run side by side

_BLOCK_ELEMENTS = 2**14  # their clouds should stay in the cache
_MAX_BLOCK = 32
_HEAVY_WORK = 10**6
_ACCELERATOR_ELEMENTS = 2**24
_AXIS = "filters"


class Runs(NamedTuple):
    """Each array starts with the axis of filters."""

    log_evidence: np.ndarray  # unbiased for p(data | θ) p(θ) / N(θ; 0, I), before the logarithm
    rounding: np.ndarray  # its error from the precision alone
    paths: np.ndarray  # (filters, paths, size); see `unpack`

    def join(self, other: "Runs") -> "Runs":
        return Runs(*map(np.concatenate, zip(self, other, strict=True)))


class _Chance(NamedTuple):
    """A filter's randomness, by move. It comes from outside, as JAX's generators are slow to compile."""

    keys: Any
    offsets: Any
    levels: Any

    @classmethod
    def draw(cls, rng: Any, filters: int, length: int, paths: int) -> "_Chance":
        moves = filters, length + 1
        return cls(
            rng.integers(2**32, size=(*moves, 2), dtype=np.uint32),
            rng.random(moves, np.float32),
            rng.random((*moves, paths, backward.LEVELS), np.float32),
        )


@dataclass(frozen=True)
class Filters:
    """The filters of one experiment."""

    space: StateSpace
    args: Any
    rng: Any
    check: Callable[[], None] = lambda: None  # called between blocks, and may raise

    def run(self, thetas: np.ndarray, particles: int, paths: int = 0, twists: Moves | None = None) -> Runs:
        """A filter for each row of `thetas`, and `paths` smoothed draws from each. No paths, no history."""
        space = self.space
        elements, most = _BLOCK_ELEMENTS, _MAX_BLOCK
        if on_accelerator():
            elements, most = _ACCELERATOR_ELEMENTS, 2 * len(thetas) - 1
        fitting = min(
            elements // (particles * max(space.state_dim, 1)),
            HISTORY_BYTES // self.history_bytes(particles) if paths else most,
        )
        block = 2 ** int(np.log2(np.clip(fitting, 1, most)))
        kind = "particles", particles, paths, block, twists is None
        side_by_side = np.clip(HISTORY_BYTES // (block * self.history_bytes(particles)), 1, CORES)
        compiled = kind in space.kernels
        heavy = self.work(particles) > _HEAVY_WORK
        kernel = space.kernels.once(kind, lambda: jit(_together(space, particles, paths), heavy))
        padded = np.pad(thetas, ((0, -len(thetas) % block), (0, 0)), "wrap").astype(space.dtype)
        waiting = list(padded.reshape(len(padded) // block, block, space.parameter_dim))
        blocks: list[Any] = []
        while waiting:
            self.check()
            count = side_by_side if (compiled or blocks) and not on_accelerator() else 1
            tasks = [(own, _Chance.draw(self.rng, block, space.length, paths)) for own in waiting[:count]]
            blocks += thread_map(lambda task: jax.device_get(kernel(*task, self.args, twists)), tasks)
            del waiting[:count]
        terms, drawn = (np.concatenate(parts)[: len(thetas)] for parts in zip(*blocks, strict=True))
        rounding = 2 * np.finfo(space.dtype).eps * (1 + np.abs(terms)).sum(axis=1, dtype=np.float64)
        return Runs(terms.sum(axis=1, dtype=np.float64), rounding, drawn)

    def log_evidence(self, thetas: Array, particles: int) -> Array:
        """That of `run`. With a `device.Random` for `rng`, it can be traced."""
        if isinstance(thetas, np.ndarray):
            return self.run(thetas, particles).log_evidence
        chance = _Chance.draw(self.rng, len(thetas), self.space.length, 0)
        return _together(self.space, particles, 0)(thetas, chance, self.args, None)[0].sum(axis=1)

    def history_bytes(self, particles: int) -> int:
        space = self.space
        return particles * (space.length + 1) * (space.state_dim + space.noise_dim + 3) * space.dtype.itemsize

    def work(self, particles: int) -> int:
        """About how many numbers one filter computes."""
        return particles * (self.space.length + 1) * (self.space.state_dim + self.space.noise_dim)

    def sites(self, paths: np.ndarray) -> dict[str, Any]:
        """What `Program.evaluate` gives, for rows of `Runs.paths`."""
        block = block_size(2 ** int(np.log2(np.clip(2**18 // paths.shape[1], 4, 256))), 32 * paths.shape[1])
        evaluate = self.space.kernels.once("path sites", lambda: Batched(partial(_sites, self.space), block))
        return evaluate(paths, self.args)


class SampledPath(NamedTuple):
    theta: Any
    first: Any  # the first move's noise
    states: Any  # (length + 1, state_dim)
    noise: Any  # (length, noise_dim)


def unpack(space: StateSpace, paths: Any) -> SampledPath:
    """The parts of paths ``(..., size)``. States are kept: chaos spoils a rerun from the noise."""
    ends = np.cumsum([space.parameter_dim, space.start_dim, (space.length + 1) * space.state_dim])
    theta, first, states, noise = paths.__array_namespace__().split(paths, ends, axis=-1)
    states = states.reshape(*paths.shape[:-1], space.length + 1, space.state_dim)
    return SampledPath(theta, first, states, noise.reshape(*paths.shape[:-1], space.length, space.noise_dim))


def _together(space: StateSpace, particles: int, paths: int) -> Callable[..., Any]:
    return jax.vmap(partial(_filter, space, particles, paths), (0, 0, None, None), axis_name=_AXIS)


def _filter(
    space: StateSpace,
    particles: int,
    paths: int,
    theta: jax.Array,
    chance: _Chance,
    args: Any,
    twists: Moves | None,
) -> tuple[jax.Array, jax.Array]:
    """Each move's log evidence, and the paths."""
    twists, movers = twists or Moves(None, None), forward.step_movers(space, theta, args)
    times = jnp.arange(space.length)
    keys = jax.random.wrap_key_data(chance.keys, impl="threefry2x32")
    first, first_term = forward.start(
        forward.first_mover(space, theta, args), particles, keys[-1], twists.first
    )

    def advance(before: forward.Cloud, inputs: Any) -> Any:
        t, key, offset, twist = inputs
        after, term = forward.advance(movers(t), before, key, offset, twist, _AXIS)
        link = before._replace(noise=after.noise, parents=after.parents)
        return after.without_noise(), (term, link if paths else None)

    last, (terms, links) = jax.lax.scan(
        advance, first.without_noise(), (times, keys[:-1], chance.offsets[:-1], twists.steps)
    )
    terms = jnp.append(first_term, terms)
    if not paths:
        return terms, jnp.zeros((0, 0))

    best = first.log_weights.argmax()
    steering = backward.find_steering(movers(0).transition, first.states[best], links.noise[0, best])

    def back(later: tuple[jax.Array, jax.Array], inputs: Any) -> Any:
        (indices, states), (t, levels, link) = later, inputs
        own = backward.Moved(link.parents[indices], link.noise[indices], states)
        parents, noise = backward.choose_parents(movers(t).transition, steering, link, own, levels)
        return (parents, link.states[parents]), (states, noise)

    ends = pick(last.weights, chance.levels[-1, :, 0]).astype("int32")
    (starts, first_states), along = jax.lax.scan(
        back, (ends, last.states[ends]), (times, chance.levels[:-1], links), reverse=True
    )
    steps = [part.swapaxes(0, 1).reshape(paths, -1) for part in along]
    return terms, jnp.hstack([jnp.tile(theta, (paths, 1)), first.noise[starts], first_states, *steps])


def _sites(space: StateSpace, packed: jax.Array, args: Any) -> dict[str, Any]:
    theta, first, states, noise = unpack(space, packed)
    steps = jax.vmap(space.chain(theta, args).step)(jnp.arange(space.length), states[:-1], noise).outputs
    return space.sites_along(theta, first, noise, states[-1], steps, args)
