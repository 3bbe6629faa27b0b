"""Particle filters that run side by side, and keep unlikely hypotheses alive.

A bootstrap filter that has no particle where the state has jumped looks healthy, since all its weights are
equally small. So some particles draw their noise from far wider tails than the prior's, and resampling spares
some of little weight. A jump then shows as a few heavy particles, and the step is tried again with more noise
like theirs. The importance weights allow for all three.
"""

from functools import partial
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.diagnostics.weights import pick
from ppl_rom.online.bank.members import BankMove, Picks, check_failures
from ppl_rom.online.bank.noise import Aim, Tails, log_density_ratio, propose
from ppl_rom.online.compiled import MoveKernel, random_keys
from ppl_rom.program.statespace import StateSpace
from ppl_rom.samplers.particles.backward import RIVALS, choose_parent
from ppl_rom.samplers.particles.forward import Propagator, prior_draw_weights
from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.transport.sequential.inverse_step import NoiseDirections, noise_directions
from ppl_rom.types import PyTree

ROW = 32  # particles that share parameters in a compiled block. Every filter's size is a multiple of it.

_ROWS, _PATHS = 128, 512  # rows in a compiled call of a forward step, and paths in one of a backward step
_EVEN = 0.1  # the share of its ESS that a time step should keep
_JUMPED = 0.2  # a share of the squared weights in the wide tails, which shows that they need more particles
_SETTLED = 10  # an ESS below which the weights can't tell one try from another
_AIMS = 12  # the most tries at one time step
_SPARED = 0.25  # about the chance that resampling keeps a particle of almost no weight


class Clouds(NamedTuple):
    """The weighted particles of many particle filters. Arrays start with the axes (filters, particles)."""

    states: np.ndarray
    log_weights: np.ndarray  # whose weights have the mean 1 in each filter
    noise: np.ndarray  # of the last step; it and `parents` are empty unless kept for smoothing
    parents: np.ndarray  # flat indices into the previous step's particles
    failed: np.ndarray  # (members,)


class _Try(NamedTuple):
    """The particles after one try at a time step. Each array starts with the axes (filters, particles)."""

    states: np.ndarray
    noise: np.ndarray
    terms: np.ndarray  # what the step adds to the log weights
    broken: np.ndarray  # where the simulator wasn't finite
    wide: np.ndarray  # where the noise isn't from its prior


class Particles:
    """Particle filters that run side by side, with a wide noise proposal that can follow sudden jumps.

    The methods are described in `Members`. A draw is held as a flat index into all the filters' particles.
    """

    random, approximate, count = True, False, 384

    def __init__(self, space: StateSpace) -> None:
        self.space = space
        self.width = space.state_dim + space.noise_dim
        # These pairs are for the initial state and for a time step.
        self._tails = [Tails.of(space, shapes) for shapes in (space.initial, space.noise)]
        self._unaimed = [Aim.none(dim, space.dtype) for dim in (space.start_dim, space.noise_dim)]
        self._moves = [MoveKernel(space, partial(_move_row, tails)) for tails in self._tails]
        self._directions = MoveKernel(space, lambda mover, *at: noise_directions(mover.transition, *at))
        self._parents = MoveKernel(space, lambda mover, *path: choose_parent(mover.transition, *path))

    def advance(self, move: BankMove, size: int, linked: bool) -> tuple[Clouds, np.ndarray]:
        space, shape = self.space, (len(move.thetas), size)
        if move.later:
            parents, log_weights = _resample(move.before.log_weights, size, move.rng)
            before = _flat(move.before.states).take(parents, axis=0)
        else:
            parents, log_weights = np.zeros(shape, int), np.zeros(shape, space.dtype)
            before = np.zeros((*shape, 0), space.dtype)
        states, noise, terms, broken, wide = self._aim(move, before, log_weights)
        alive = log_weights > -np.inf
        if broken.any() and not space.parameter_dim:  # otherwise it is θ that is checked
            usual = alive & ~wide
            check_failures(np.dstack([before, noise])[usual], log_weights[usual], terms[usual], broken[usual])
        log_weights = log_weights + terms
        top = np.nan_to_num(log_weights.max(axis=1, keepdims=True), neginf=0)
        with np.errstate(divide="ignore"):
            log_mean = np.log(np.exp(log_weights - top).mean(axis=1, keepdims=True))
        log_weights = log_weights - top - np.nan_to_num(log_mean, neginf=0)
        failed = (broken & alive).any(axis=1) & (log_mean[:, 0] == -np.inf)
        if move.later:
            failed |= move.before.failed
        kept = slice(None if linked else 0)
        clouds = Clouds(states, log_weights, noise[:, kept].copy(), parents[:, kept].astype(np.int32), failed)
        return clouds, (top.astype(float) + log_mean)[:, 0]

    def _aim(self, move: BankMove, before: np.ndarray, log_weights: np.ndarray) -> _Try:
        """Propagate the particles, and retry with noise like the heaviest ones' while that evens the weights.

        Draws of the initial state are judged by a trial of the first time step, whose reading may be far
        sharper than their prior.
        """
        tails, aim = self._tails[move.later], self._unaimed[move.later]
        wanted = _EVEN * _evenness(_weights(log_weights))
        best, reached = None, 0.0
        for _ in range(_AIMS):
            tried = self._try(move, move.later, before, aim)
            judged = log_weights + tried.terms
            if not move.later:
                judged += self._try(move, True, tried.states, self._unaimed[True]).terms
            weights = _weights(judged)
            if tails is None or not tails.can_aim or not weights.any():
                break
            squares, evenness = np.square(weights).ravel(), _evenness(weights)
            settled = weights.sum() ** 2 > _SETTLED * squares.sum()
            if evenness < 0.3 * reached:  # a retry takes only half the particles from the prior
                break
            jumped = not best and squares @ tried.wide.ravel() > _JUMPED * squares.sum()
            if not (jumped or 1.5 * reached < evenness < wanted):
                return tried
            best, reached = tried, evenness * settled
            aim = Aim.at(_flat(tried.noise), judged.ravel())
        return best or tried

    def _try(self, move: BankMove, later: bool, before: np.ndarray, aim: Aim) -> _Try:
        """Propagate the particles `before` ``(filters, particles, state_dim)`` once, with fresh noise."""
        count, size, width = before.shape
        rows = count * size // ROW
        noise, wide = propose(self._tails[later], aim, (rows, ROW), move.rng)
        thetas = move.thetas.repeat(size // ROW, axis=0)
        inputs = thetas, before.reshape(rows, ROW, width), noise, wide, random_keys(move.rng, rows)
        moved = self._moves[later](inputs, move.args, aim, later=later, block=_ROWS)
        return _Try(*(part.reshape(count, size, *part.shape[2:]) for part in (*moved, wide)))

    def misfit(self, move: BankMove, after: Clouds, weights: np.ndarray) -> float:
        return 0.0

    def draw(self, beliefs: Clouds, members: np.ndarray, rng: np.random.Generator) -> Picks:
        count, size = beliefs.log_weights.shape
        weights = np.exp(beliefs.log_weights, dtype=float)
        weights[~weights.any(axis=1)] = 1  # so that failed filters take up their share of the unit interval
        weights /= weights.sum(axis=1, keepdims=True)
        index = pick(weights.ravel(), (members + rng.random(members.shape)) / count)
        return Picks(members, index.clip(members * size, (members + 1) * size - 1))

    def states(self, beliefs: Clouds, picks: Picks) -> np.ndarray:
        return _flat(beliefs.states)[picks.positions]

    def back(self, move: BankMove, after: Clouds, picks: Picks) -> tuple[Picks, np.ndarray]:
        """Take one step of backward sampling, and return the draws' earlier particles and the noise since.

        Each draw's own parent competes with a few others, drawn by weight, in proportion to the transition
        density; see `samplers.particles.backward`.
        """
        members, index = picks
        parents, noise = after.parents.ravel()[index], _flat(after.noise)[index]
        if not move.later or not self.space.noise_dim:
            return Picks(members, parents), noise
        others = self.draw(move.before, members[:, None].repeat(RIVALS, axis=1), move.rng)
        rivals = np.column_stack([parents, others.positions])
        starts, thetas = _flat(move.before.states)[rivals], move.thetas[members]
        levels = move.rng.random(len(members), np.float32)
        if found := self._directions((thetas[:1], starts[:1, 0], noise[:1]), move.args, block=1):
            directions = NoiseDirections(found.basis[0], found.row_scales[0])
            inputs = thetas, starts, noise, self.states(after, picks), levels
            winners, noise = self._parents(inputs, move.args, directions, block=_PATHS)
            parents = rivals[np.arange(len(rivals)), winners]
        return Picks(members, parents), noise


def _move_row(tails: Tails | None, mover: Propagator, *row: PyTree) -> PyTree:
    """Propagate `ROW` particles that share static parameters through one time step.

    `row` holds their states, their proposed noise, a mask of the noise that isn't from the prior, a random
    key, and the Gaussian proposal for retries. Returns the new states, the noise used, what the step adds to
    the log weights, and a mask of the states that weren't finite.
    """
    states, proposed, is_wide, row_key, aim = row

    def one(before: jax.Array, noise: jax.Array, wide: jax.Array, key: jax.Array) -> PyTree:
        if mover.drawn and not (tails and tails.stands_in):
            noise = jnp.where(wide, noise, mover.draw(before, key))
        move = mover.transition(before, noise)
        log_weight, drawn = prior_draw_weights(mover, move)
        if tails is not None:
            log_prior = standard_normal_log_density(noise) + drawn
            log_bulk = tails.log_stand_in(noise) if tails.stands_in else log_prior
            log_weight += log_prior - log_bulk - log_density_ratio(tails, aim, noise, log_bulk)
        finite = jnp.isfinite(move.state).all()
        alive = finite & jnp.isfinite(log_weight)
        return jnp.where(alive, move.state, 0), noise, jnp.where(alive, log_weight, -jnp.inf), ~finite

    return jax.vmap(one)(states, proposed, is_wide, jax.random.split(row_key, ROW))


def _flat(array: np.ndarray) -> np.ndarray:
    """Merge an array's first two axes, which run over filters and over their particles."""
    return array.reshape(prod(array.shape[:2]), array.shape[2])


def _weights(log_weights: np.ndarray) -> np.ndarray:
    """Turn log weights into weights whose largest is 1, unless all are zero."""
    return np.exp(log_weights - np.nan_to_num(log_weights.max(), neginf=0))


def _evenness(weights: np.ndarray) -> float:
    """Measure how even the `weights` ``(filters, particles)`` are within the filters, from 0 to 1.

    This is the ESS of all the particles, as a share of the most that the filters' total weights allow.
    """
    sums = weights.sum(axis=1)
    return float(sums @ sums / max(np.vdot(weights, weights), 1) / weights.shape[1])


def _resample(log_weights: np.ndarray, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Resample systematically in the filters that need it, with a little extra chance for light particles.

    Returns the parents ``(filters, size)``, as flat indices, and their new log weights.
    """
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
