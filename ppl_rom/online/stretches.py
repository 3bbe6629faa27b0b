"""The sites of consecutive steps, from draws of their states and noise."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import jit
from ppl_rom.online.bank.members import in_blocks
from ppl_rom.online.engine import RecentSteps
from ppl_rom.program.statespace import StateSpace
from ppl_rom.transport.derivatives import if_differentiable
from ppl_rom.transport.sequential.chain import Transition

_JACOBIANS = 2**24  # numbers in those of the draws that are steered together


class Stretch(NamedTuple):
    """Draws of consecutive steps. Arrays have the axes (draw, ...), or (draw, time, ...) for steps."""

    theta: np.ndarray
    first: np.ndarray  # the first move's noise; zero if the stretch doesn't reach back to it
    noise: np.ndarray
    last: np.ndarray  # the state at its end
    steps: dict[str, Any]  # the steps' outputs
    valid: np.ndarray  # whether the model stayed finite


class Visitor:
    """Runs one step at a time, so nothing is compiled for a stretch's length. `args` has each step's."""

    def __init__(self, space: StateSpace) -> None:
        self.space = space
        self._between = jit(jax.vmap(self._step_between, (0, None)))
        self._ahead = jit(jax.vmap(self._step_ahead, (0, 0, 0, None)))

    def past(self, path: RecentSteps, args: Sequence[Any], one_jacobian: bool) -> Stretch:
        """The steps of `path`. Unless its draws share `one_jacobian`, a large state's go in blocks."""
        block = _JACOBIANS // (max(self.space.state_dim, self.space.noise_dim, 1) ** 2) + 1

        def visit(*move: Any, own: Any) -> Any:
            if one_jacobian or block >= len(path.theta):
                return self._between(move, own)
            return in_blocks(self._between, block, move, own)

        moves = zip(path.states[:-1], path.noise, path.states[1:], args, strict=True)
        visits = (visit(path.theta, *move, own=own) for *move, own in moves)
        return self._stretch(path, *_stack(visits, len(args)))

    def future(self, path: RecentSteps, args: Sequence[Any], rng: np.random.Generator) -> Stretch:
        """The steps after `path`, by the model's own transition and without their readings."""
        states = path.states[-1:]

        def visits() -> Iterator[Any]:
            for own in args:
                states[0], visit = self._ahead(path.theta, states[0], keys(rng, len(path.theta)), own)
                yield visit

        noise, steps, valid = _stack(visits(), len(args))
        return self._stretch(path._replace(first=None, states=states), noise, steps, valid)

    def _stretch(self, path: RecentSteps, noise: np.ndarray, steps: Any, valid: np.ndarray) -> Stretch:
        first = path.first
        if first is None:
            first = np.zeros((len(noise), self.space.start_dim), self.space.dtype)
        return Stretch(*jax.device_get((path.theta, first, noise, path.states[-1], steps, valid.all(axis=1))))

    def _step_between(self, move: Sequence[jax.Array], args: Any) -> Any:
        theta, before, noise, after = move
        step = partial(self.space.chain(theta, args).step, 0)
        with if_differentiable():
            noise = _steer(step, before, noise, after)
        return _visit(step, before, noise)[1]

    def _step_ahead(self, theta: jax.Array, before: jax.Array, key: jax.Array, args: Any) -> Any:
        chain = self.space.chain(theta, args)
        return _visit(partial(chain.step, 0), before, chain.draw_noise(0, before, key))


def keys(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)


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
    change = jnp.linalg.solve(gram, jacobian.T @ (weights * (after - reached)))
    return noise + jnp.where(jnp.isfinite(change), change, 0)


def _stack(visits: Iterator[Any], length: int) -> Any:
    """Each visit's arrays ``(draws, ...)`` go to their place in ``(draws, length, ...)``."""
    stacked: list[np.ndarray] = []
    for t, visit in enumerate(visits):
        leaves, tree = jax.tree.flatten(visit)
        stacked = stacked or [np.empty((len(leaf), length, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
        for whole, leaf in zip(stacked, leaves, strict=True):
            whole[:, t] = leaf
    return jax.tree.unflatten(tree, stacked)
