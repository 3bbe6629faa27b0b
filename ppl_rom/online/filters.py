"""Any `Filter` of a program, compiled once, and the draws of its sites that its records give."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.checks import check_counts
from ppl_rom.device import jit
from ppl_rom.online.bootstrap import particle_filter
from ppl_rom.program.sites import refuse_discrete
from ppl_rom.program.statespace import StateSpace
from ppl_rom.transport.sequential.chain import Transition
from ppl_rom.transport.sequential.filtering import Filter, lag_one_filter, lag_one_filter_with_parameters
from ppl_rom.transport.sequential.lag_one import Recursion
from ppl_rom.transport.sequential.parameters import nodes_for

MAX_PARAMETERS = 12  # beyond it, the quadratics in θ need too many nodes
MAX_STATE = 1000
_SMALL_STATE = 3  # up to here, polynomial terms cost little


def transport_filter(
    space: StateSpace,
    args: Any,
    *,
    order: int | None = None,
    rank: int | None = None,
    data_rank: int | None = None,
    sparsity: Any = None,
) -> Filter:
    """The lag-1 recursion; see `Recursion`. By default the order is 2 for small nonlinear chains, else 1."""
    refuse_discrete(space.sites)
    if names := space.uniform_readings:
        raise ValueError(f"The readings {names} are uniform, which maps can't follow. Use method='smc'.")
    size = space.state_dim
    sizes = {"order": order, "rank": rank, "data_rank": data_rank}
    check_counts(**{name: (value, 1) for name, value in sizes.items() if value is not None})
    if space.parameter_dim > MAX_PARAMETERS or size + space.noise_dim > 2 * MAX_STATE:
        raise ValueError(
            f"The program has {space.parameter_dim} static parameters, {size} states and {space.noise_dim} "
            f"noise components a step; the limits are {MAX_PARAMETERS} parameters and {2 * MAX_STATE:,} of "
            "the others together. Use `sample`."
        )
    if sparsity is not None and (np.shape(sparsity) != (size, size) or rank is not None):
        raise ValueError(f"sparsity= must have the shape {(size, size)}, and can't be combined with rank=.")
    if rank is not None and space.parameter_dim:
        raise ValueError("rank= can't be used with static parameters, since its subspaces jump as they vary.")
    if space.carried and not space.is_linear_gaussian(args):
        raise ValueError(
            f"{space.carried} ride in the scan's carry unchanged, where a filter can't learn them. Take them "
            "out of the carry, and let the step use them directly."
        )
    if order is None:
        wanted = rank is not None or sparsity is not None
        small = 0 < size == space.noise_dim <= _SMALL_STATE
        order = 2 if wanted or (small and not space.is_linear_gaussian(args)) else 1
    if order > 1 and size != space.noise_dim:
        raise ValueError(
            f"Orders above 1 need a transition density, but the step draws {space.noise_dim} noise "
            f"components for {size} states. Use order=1."
        )
    recursion = Recursion(size, order, rank, data_rank, sparsity)
    if space.parameter_dim:
        nodes = nodes_for(space.parameter_dim, 6 if space.parameter_dim <= 2 else 4)
        return lag_one_filter_with_parameters(space.chain, recursion, nodes)
    return lag_one_filter(space.chain, recursion)


# Each takes (space, args, **options).
METHODS: dict[str, Callable[..., Filter]] = {"transport": transport_filter, "smc": particle_filter}


class Stretch(NamedTuple):
    """Draws of consecutive steps. Arrays have the axes (draw, ...), or (draw, time, ...) for steps."""

    theta: np.ndarray
    first: np.ndarray  # the first move's noise; zero if the stretch doesn't reach back to it
    noise: np.ndarray
    last: np.ndarray  # the state at its end
    steps: dict[str, Any]  # the steps' outputs
    valid: np.ndarray  # whether the model stayed finite


class Runner:
    """`functions`, compiled for one-step data. Nothing depends on how many steps there have been."""

    def __init__(self, space: StateSpace, functions: Filter) -> None:
        self.space, self.start, self.update = space, jit(functions.start), jit(functions.update)
        self._draw, self._back = jit(functions.draw, static_argnums=2), jit(functions.back)
        self._states = jit(functions.states)
        self.log_weights = jit(functions.log_weights)
        self._between = jit(jax.vmap(self._step_between, (0, 0, 0, 0, None)))
        self._ahead = jit(jax.vmap(self._step_ahead, (0, 0, 0, None)))

    def past(
        self, records: Sequence[Any], args: Sequence[Any], count: int, rng: np.random.Generator
    ) -> Stretch:
        """The last ``len(args)`` steps, given all the data. `records` starts with the first move's."""
        theta, cursor = self._draw(records[-1], _keys(rng), count)
        last = after = self._states(records[-1], theta, cursor)

        def visits() -> Iterator[tuple[int, Any]]:
            nonlocal cursor, after
            for back in range(1, len(args) + 1):
                cursor, noise = self._back(records[-back], theta, cursor, _keys(rng))
                before = self._states(records[-back - 1], theta, cursor)
                yield -back, self._between(theta, before, noise, after, args[-back])
                after = before

        noise, steps, valid = _stack(visits(), len(args))
        first = np.zeros((count, self.space.start_dim), self.space.dtype)
        if len(records) == len(args) + 1:
            first = self._back(records[0], theta, cursor, _keys(rng))[1]
        return Stretch(*jax.device_get((theta, first, noise, last, steps, valid.all(axis=1))))

    def future(self, record: Any, args: Sequence[Any], count: int, rng: np.random.Generator) -> Stretch:
        """``len(args)`` steps on from `record`, by the model's own transition and without their readings."""
        theta, cursor = self._draw(record, _keys(rng), count)
        state = self._states(record, theta, cursor)

        def visits() -> Iterator[tuple[int, Any]]:
            nonlocal state
            for t, own in enumerate(args):
                state, visit = self._ahead(theta, state, _keys(rng, count), own)
                yield t, visit

        noise, steps, valid = _stack(visits(), len(args))
        first = np.zeros((count, self.space.start_dim), self.space.dtype)
        return Stretch(*jax.device_get((theta, first, noise, state, steps, valid.all(axis=1))))

    def _step_between(
        self, theta: jax.Array, before: jax.Array, noise: jax.Array, after: jax.Array, args: Any
    ) -> Any:
        step = partial(self.space.chain(theta, args).step, 0)
        return _visit(step, before, _steer(step, before, noise, after))[1]

    def _step_ahead(self, theta: jax.Array, before: jax.Array, key: jax.Array, args: Any) -> Any:
        chain = self.space.chain(theta, args)
        return _visit(partial(chain.step, 0), before, chain.draw_noise(0, before, key))


def _visit(step: Transition, before: jax.Array, noise: jax.Array) -> Any:
    move = step(before, noise)
    outputs = {"values": move.outputs["values"], "log_likelihood": {}, "stacks": move.outputs["stacks"]}
    return move.state, (noise, outputs, jnp.isfinite(move.state).all())


def _steer(step: Transition, before: jax.Array, noise: jax.Array, after: jax.Array) -> jax.Array:
    """`noise`, corrected by least squares so that the step reaches `after`. For additive noise, it does."""
    jacobian, reached = jax.jacfwd(lambda noise: (step(before, noise).state,) * 2, has_aux=True)(noise)
    lengths = jnp.linalg.norm(jacobian, axis=1)
    weights = jnp.where(lengths > 0, 1 / lengths, 0)
    jacobian = weights[:, None] * jacobian
    gram = jacobian.T @ jacobian + 100 * jnp.finfo(noise.dtype).eps * jnp.eye(len(noise))
    return noise + jnp.linalg.solve(gram, jacobian.T @ (weights * (after - reached)))


def _stack(visits: Iterator[tuple[int, Any]], length: int) -> Any:
    """Each visit's arrays ``(draws, ...)`` go to their place in ``(draws, length, ...)``."""
    stacked: list[np.ndarray] = []
    for t, visit in visits:
        leaves, tree = jax.tree.flatten(visit)
        stacked = stacked or [np.empty((len(leaf), length, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
        for whole, leaf in zip(stacked, leaves, strict=True):
            whole[:, t] = leaf
    return jax.tree.unflatten(tree, stacked)


def _keys(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)
