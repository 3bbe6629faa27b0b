"""Particle filters that keep unlikely hypotheses alive, as the `Members` of a bank.

A bootstrap filter that has no particle where the state has jumped looks healthy, since all its weights are
equally small. So some particles draw their noise from far wider tails than the prior's, and resampling spares
some of little weight. A jump then shows as a few heavy particles, and the move is tried again with more noise
like theirs. The importance weights allow for all three.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import jit
from ppl_rom.diagnostics.weights import pick
from ppl_rom.online.bank.members import check_failures, in_blocks
from ppl_rom.online.bank.noise import Aim, Tails, log_density_ratio, propose
from ppl_rom.online.series import TracedStep
from ppl_rom.online.stretches import keys
from ppl_rom.program.statespace import StateSpace
from ppl_rom.samplers.particles import backward, forward
from ppl_rom.transport.gaussian import standard_normal_log_density

ROW = 32  # particles that share a θ in a compiled block. Every filter's size is a multiple of it.

_ROWS, _PATHS = 128, 512  # in a block of a move, and of a backward step
_EVEN = 0.1  # the share of its ESS that a move should keep
_JUMPED = 0.2  # a share of the squared weights in the wide tails, which shows that they need more particles
_SETTLED = 10  # an ESS below which the weights can't tell one try from another
_AIMS = 12  # tries at it, at most
_SPARED = 0.25  # about the chance that resampling keeps a particle of almost no weight
_RIVALS = backward.LEVELS - 1


class Clouds(NamedTuple):
    """Each array starts with the axes (members, particles)."""

    states: np.ndarray
    log_weights: np.ndarray  # whose weights have the mean 1 in each member
    noise: np.ndarray  # of the last move; empty unless linked, as is the next
    parents: np.ndarray  # flat indices into the clouds before
    failed: np.ndarray  # (members,)


class Particles:
    """A cursor is a flat index into the clouds."""

    random, approximate, count = True, False, 384

    def __init__(self, stepper: TracedStep) -> None:
        self.space = space = stepper.space
        self.width = space.state_dim + space.noise_dim
        self._tails = [Tails.of(stepper, shapes) for shapes in (space.initial, space.noise)]
        self._unaimed = [Aim.none(dim, space.dtype) for dim in (space.start_dim, space.noise_dim)]
        movers = partial(forward.first_mover, space), partial(_step_mover, space)
        self._moves = [jit(partial(_move_rows, *pair)) for pair in zip(movers, self._tails, strict=True)]
        self._steering, self._parents = jit(partial(_steering, space)), jit(partial(_choose_parents, space))

    def move(
        self, thetas: np.ndarray, beliefs: Any, args: Any, size: int, rng: np.random.Generator, linked: bool
    ) -> tuple[Clouds, np.ndarray]:
        space, shape, later = self.space, (len(thetas), size), beliefs is not None
        if later:
            parents, log_weights = _resample(beliefs.log_weights, size, rng)
            before = _flat(beliefs.states).take(parents, axis=0)
        else:
            parents, log_weights = np.zeros(shape, int), np.zeros(shape, space.dtype)
            before = np.zeros((*shape, 0), space.dtype)
        states, noise, terms, broken, wide = self._aimed(later, thetas, before, log_weights, args, rng)
        if broken.any() and not space.parameter_dim:  # otherwise it is θ that is checked
            usual = ~wide & (log_weights > -np.inf)
            check_failures(np.dstack([before, noise])[usual], log_weights[usual], terms[usual], broken[usual])
        log_weights, broken = log_weights + terms, broken & (log_weights > -np.inf)
        top = np.nan_to_num(log_weights.max(axis=1, keepdims=True), neginf=0)
        with np.errstate(divide="ignore"):
            log_mean = np.log(np.exp(log_weights - top).mean(axis=1, keepdims=True))
        log_weights = log_weights - top - np.nan_to_num(log_mean, neginf=0)
        failed = (broken.any(axis=1) & (log_mean[:, 0] == -np.inf)) | (later and beliefs.failed)
        kept = slice(None if linked else 0)
        clouds = Clouds(states, log_weights, noise[:, kept].copy(), parents[:, kept].astype(np.int32), failed)
        return clouds, (top.astype(float) + log_mean)[:, 0]

    def _aimed(
        self,
        later: bool,
        thetas: np.ndarray,
        before: np.ndarray,
        log_weights: np.ndarray,
        args: Any,
        rng: np.random.Generator,
    ) -> list[np.ndarray]:
        """What `_tried` gives for a move, which is aimed anew for as long as that evens it.

        The first move is judged by a trial of the step after it, whose reading may be far sharper than it.
        """
        tails, wanted = self._tails[later], _EVEN * _evenness(_weights(log_weights))
        aim, reached = self._unaimed[later], 0.0
        best: list[np.ndarray] = []
        for _ in range(_AIMS):
            moved = self._tried(later, thetas, before, aim, args, rng)
            judged = log_weights + moved[2]
            if not later:
                judged += self._tried(True, thetas, moved[0], self._unaimed[True], args, rng)[2]
            weights = _weights(judged)
            if tails is None or not tails.can_aim or not weights.any():
                return best or moved
            squares, evenness = np.square(weights).ravel(), _evenness(weights)
            settled = weights.sum() ** 2 > _SETTLED * squares.sum()
            if evenness < 0.3 * reached:  # an aim takes only half the particles from the prior
                return best
            jumped = not best and squares @ moved[-1].ravel() > _JUMPED * squares.sum()
            if not (jumped or 1.5 * reached < evenness < wanted):
                return moved
            best, reached = moved, evenness * settled
            aim = Aim.at(_flat(moved[1]), judged.ravel())
        return best

    def _tried(
        self,
        later: bool,
        thetas: np.ndarray,
        before: np.ndarray,
        aim: Aim,
        args: Any,
        rng: np.random.Generator,
    ) -> list[np.ndarray]:
        """States, noise and log weights; where the simulator failed; and which noise isn't the prior's."""
        count, size, width = before.shape
        rows = count * size // ROW
        noise, wide = propose(self._tails[later], aim, (rows, ROW), rng)
        inputs = (
            thetas.repeat(size // ROW, axis=0),
            before.reshape(rows, ROW, width),
            noise,
            wide,
            keys(rng, rows),
        )
        moved = in_blocks(self._moves[later], _ROWS, inputs, aim, args)
        return [part.reshape(count, size, *part.shape[2:]) for part in (*moved, wide)]

    def misfit(self, thetas: np.ndarray, before: Any, after: Any, args: Any, weights: np.ndarray) -> float:
        return 0.0

    def draw(self, beliefs: Clouds, chosen: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """By weight, within the `chosen` members."""
        count, size = beliefs.log_weights.shape
        weights = np.exp(beliefs.log_weights, dtype=float)
        weights[~weights.any(axis=1)] = 1  # so that failed members take up their share of the levels
        weights /= weights.sum(axis=1, keepdims=True)
        index = pick(weights.ravel(), (chosen + rng.random(chosen.shape)) / count)
        return index.clip(chosen * size, (chosen + 1) * size - 1)

    def states(self, beliefs: Clouds, chosen: np.ndarray, cursor: np.ndarray) -> np.ndarray:
        return _flat(beliefs.states)[cursor]

    def back(
        self,
        thetas: np.ndarray,
        before: Clouds | None,
        after: Clouds,
        args: Any,
        chosen: np.ndarray,
        cursor: np.ndarray,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each path's parent competes with a few others, as `backward` describes."""
        parents, noise = after.parents.ravel()[cursor], _flat(after.noise)[cursor]
        if before is None or not self.space.noise_dim:
            return parents, noise
        rivals = np.column_stack([parents, self.draw(before, chosen[:, None].repeat(_RIVALS, axis=1), rng)])
        starts, levels = _flat(before.states)[rivals], rng.random(len(chosen), np.float32)
        steering = self._steering(thetas[chosen[0]], starts[0, 0], noise[0], args)
        inputs = thetas[chosen], starts, noise, self.states(after, chosen, cursor), levels
        winners, noise = in_blocks(self._parents, _PATHS, inputs, steering, args)
        return rivals[np.arange(len(rivals)), winners], noise


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(prod(array.shape[:2]), array.shape[2])


def _weights(log_weights: np.ndarray) -> np.ndarray:
    return np.exp(log_weights - np.nan_to_num(log_weights.max(), neginf=0))


def _evenness(weights: np.ndarray) -> float:
    """The ESS of all the particles, as a share of what the members' own weights allow."""
    sums = weights.sum(axis=1)
    return float(sums @ sums / max(np.vdot(weights, weights), 1) / weights.shape[1])


def _resample(log_weights: np.ndarray, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Parents ``(members, size)`` and their new log weights: systematic, in members that need it."""
    count, old = log_weights.shape
    weights, index = np.exp(log_weights), np.arange(count * old)
    uneven = (np.square(weights).mean(axis=1) > 2) | (size != old)
    if not uneven.any():
        return index.reshape(count, size), log_weights
    shares = weights.astype(float) + _SPARED * (log_weights > -np.inf)
    shares[~uneven | ~shares.any(axis=1)] = 1
    shares /= shares.mean(axis=1, keepdims=True)
    ends = (shares.cumsum(axis=1) * (size / old) + rng.random((count, 1))).astype(int).clip(max=size)
    ends[:, -1] = size
    parents = index.repeat(np.diff(ends, prepend=0).ravel()).reshape(count, size)
    log_shares = np.log(np.maximum(shares.ravel()[parents], 1e-30), dtype=log_weights.dtype)
    return parents, log_weights.ravel()[parents] - log_shares


def _step_mover(space: StateSpace, theta: jax.Array, args: Any) -> forward.Propagator:
    return forward.step_movers(space, theta, args)(0)


def _move_rows(
    make_mover: Callable[..., forward.Propagator], tails: Tails | None, rows: Any, aim: Aim, args: Any
) -> tuple[jax.Array, ...]:
    """The states, noise, log weights and failures. `wide` marks the noise that isn't from the prior."""

    def one(mover: forward.Propagator, before: jax.Array, noise: jax.Array, wide: jax.Array, key: Any) -> Any:
        if mover.drawn and not (tails and tails.stands_in):
            noise = jnp.where(wide, noise, mover.draw(before, key))
        move = mover.transition(before, noise)
        log_weight, drawn = forward.prior_draw_weights(mover, move)
        if tails is not None:
            log_prior = standard_normal_log_density(noise) + drawn
            log_bulk = tails.log_stand_in(noise) if tails.stands_in else log_prior
            log_weight += log_prior - log_bulk - log_density_ratio(tails, aim, noise, log_bulk)
        finite = jnp.isfinite(move.state).all()
        alive = finite & jnp.isfinite(log_weight)
        return jnp.where(alive, move.state, 0), noise, jnp.where(alive, log_weight, -jnp.inf), ~finite

    def row(theta: jax.Array, before: jax.Array, noise: jax.Array, wide: jax.Array, key: jax.Array) -> Any:
        return jax.vmap(partial(one, make_mover(theta, args)))(
            before, noise, wide, jax.random.split(key, ROW)
        )

    return jax.vmap(row)(*rows)


def _steering(space: StateSpace, theta: jax.Array, before: jax.Array, noise: jax.Array, args: Any) -> Any:
    return backward.find_steering(_step_mover(space, theta, args).transition, before, noise)


def _choose_parents(space: StateSpace, paths: Any, steering: Any, args: Any) -> tuple[jax.Array, jax.Array]:
    """For each path, which of its `starts` becomes its parent, and the noise from there. Its own is first."""
    each_rival = (np.arange(1, backward.LEVELS) + 0.5) / backward.LEVELS

    def one(theta: jax.Array, starts: jax.Array, noise: jax.Array, after: jax.Array, level: jax.Array) -> Any:
        zeros = jnp.zeros(len(starts))
        cloud = forward.Cloud(starts, zeros, zeros, zeros + 1, zeros, zeros)
        moved = backward.Moved(jnp.zeros(1, "int32"), noise[None], after[None])
        step, levels = _step_mover(space, theta, args).transition, jnp.append(level, each_rival)[None]
        winner, noise = backward.choose_parents(step, steering, cloud, moved, levels)
        return winner[0], noise[0]

    return jax.vmap(one)(*paths)
