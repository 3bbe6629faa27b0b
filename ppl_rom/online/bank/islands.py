"""Independent particle filters, called *islands*, for a program without static parameters."""

import jax
import numpy as np
from scipy.ndimage import maximum_filter1d

from ppl_rom.diagnostics.weights import normalise
from ppl_rom.online.bank.bank import HOPELESS, Bank, BankState, Snapshot
from ppl_rom.online.engine import START, Lost, RecentSteps, refusal
from ppl_rom.samplers.particles.pool import jackknife_ess

_COUNT, _SIZE = 8, 1024  # filters, and the particles of each when all is well
_GROWTH = 4
_WINDOW = 16  # steps between checkpoints
_LEAST_WEIGHTS = 400  # the ESS of all the particles' weights
_LEAST_AGREEMENT = 150  # the ESS of the worst state, by how the filters differ: a noisy estimate
_PATHS, _LEAST_PATHS = 512, 40  # smoothed draws that are checked at least, and the worst of their many ESS


class Islands(Bank):
    """Independent particle filters that check each other, and take more particles where they need to.

    A checkpoint, or *mark*, is kept every few steps. Where the weights are uneven or the filters disagree,
    the steps since the last checkpoint but one are run again with more particles, and if that doesn't help,
    all the steps. Particles that have become spare are let go.
    """

    def path(self, length: int, count: int, rng: np.random.Generator) -> RecentSteps:
        if length < 2:
            return super().path(length, count, rng)
        # Filters that agree may have smoothers that don't, since later data can favour a rare past.
        state = self.state
        while True:
            chosen = self._choose(state, max(count, _PATHS), rng)
            path = self._path(state, length, chosen, rng)
            weights = np.equal.outer(np.arange(_COUNT), chosen) / len(chosen)
            bulk = (np.clip(each, *np.quantile(each, [0.025, 0.975], axis=0)) for each in path.states)
            poor = np.array([_agreement(weights, each[None]) < _LEAST_PATHS for each in bulk])
            if not poor.any():
                return jax.tree.map(lambda leaf: leaf[:count], path)
            state = self._redo(state, state.origin, _grown(state, poor), length - 1)

    def _log_weights(self, state: BankState) -> np.ndarray:
        """Weigh each filter by its evidence since the older checkpoint alone.

        The filters forget their older errors, so the weights must too, or one filter would get them all.
        """
        return state.now.log_evidence - state.marks[0].log_evidence

    def _mark(self, state: BankState, before: Snapshot) -> BankState:
        """Keep as checkpoints the last two snapshots whose step is a multiple of `_WINDOW`."""
        if not state.marks:
            return state._replace(marks=(before, before))
        return state if before.t % _WINDOW else state._replace(marks=(state.marks[1], before))

    def _advance(self, state: BankState | None, t: int) -> tuple[BankState, float]:
        if state is None:
            thetas = np.zeros((_COUNT, 0), self.space.dtype)
            return self._repair(self._start(thetas, np.zeros(_COUNT), _SIZE, 0, t), t)
        if t % _WINDOW == 0:
            size = state.sizes[-1, 1]
            if size > _SIZE and state.slack > 3:
                state = state._replace(sizes=np.vstack([state.sizes, [t, size // 2]]))
            state = state._replace(slack=np.inf)
        return self._repair(self._run(state, state.now, t), t)

    def _repair(self, state: BankState, t: int) -> tuple[BankState, float]:
        """Redo steps with more particles until step `t` passes its checks. Also returns the weights' ESS."""
        failures = disagreements = 0
        while True:
            ess, agreement = self._measure(state)
            if (slack := min(ess / _LEAST_WEIGHTS, agreement / _LEAST_AGREEMENT)) >= 1:
                return state._replace(slack=min(float(state.slack), slack)), ess
            dead = not np.isfinite(state.now.log_evidence).any()
            failures += dead
            disagreements += ess >= _LEAST_WEIGHTS
            if failures > HOPELESS:
                raise refusal(t)
            start = state.origin if disagreements > 2 else state.marks[0]
            size = state.sizes[-1, 1] * (1 if disagreements == 3 else _GROWTH)
            is_earlier = state.sizes[:, 0] < start.t
            earlier = state.sizes[is_earlier]
            sizes = np.append(earlier, [[start.t, size]], axis=0)
            try:
                state = self._redo(state, start, sizes, t)
            except Lost as reason:
                raise (refusal(t) if dead else reason) from None

    def _redo(self, state: BankState, start: Snapshot, sizes: np.ndarray, t: int) -> BankState:
        """Run again from `start` through step `t`, with new numbers of particles, if that is affordable."""
        self._check_affordable(_COUNT, sizes, t + 1, "the particles collapse")
        return self._run(state._replace(sizes=sizes, marks=()), start, t)

    def _measure(self, state: BankState) -> tuple[float, float]:
        """Return the ESS of all the particles' weights, and the least ESS of any state component's mean.

        The second is estimated from how much the independent filters disagree.
        """
        if not np.isfinite(state.now.log_evidence).all():
            return 0.0, 0.0
        clouds = state.now.beliefs
        weights = np.exp(clouds.log_weights) * normalise(self._log_weights(state))[:, None]
        weights /= weights.sum()
        return float(1 / np.vdot(weights, weights)), _agreement(weights, clouds.states)


def _grown(state: BankState, poor: np.ndarray) -> np.ndarray:
    """Plan more particles for the time steps within `_WINDOW` of any that the mask `poor` flags.

    `poor` starts with the initial state. Returns rows of (first step, particles in each filter from then on).
    """
    moves = np.arange(len(poor)) + START
    near = maximum_filter1d(poor, 2 * _WINDOW + 1)
    sizes = state.size_at(moves) * np.where(near, _GROWTH, 1)
    changes = np.diff(sizes, prepend=0) != 0
    return np.column_stack([moves, sizes])[changes]


def _agreement(weights: np.ndarray, states: np.ndarray) -> float:
    """The least ESS of any state component's mean, by the jackknife over independent particle filters.

    `weights` ``(filters, points)`` sum to one, and `states` is ``(filters or 1, points, components)``.
    """
    shares: np.ndarray = weights.sum(axis=1)
    if shares.max() > 0.9:
        return 1.0
    sums: np.ndarray = (weights[:, None] @ states.astype(float))[:, 0]
    mean: np.ndarray = sums.sum(axis=0)
    variance = (weights[:, None] @ np.square(states - mean)).sum(axis=(0, 1))
    ess = jackknife_ess(sums - np.outer(shares, mean), shares, variance)
    return float(ess[variance > np.square(1e-6 * mean)].min(initial=np.inf))
