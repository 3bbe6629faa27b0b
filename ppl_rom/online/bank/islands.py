"""A bank of independent particle filters, for a program without static parameters."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import maximum_filter1d

from ppl_rom.diagnostics.weights import normalise
from ppl_rom.online.bank.bank import HOPELESS, Bank, BankState, Snapshot, origin_of
from ppl_rom.online.engine import START, Lost, RecentSteps, Track, zero_density_error
from ppl_rom.online.series import Rows

_COUNT, _SIZE = 8, 1024  # islands, and the particles of each when all is well
_GROWTH = 4
_WINDOW = 16  # steps between marks
_LEAST_WEIGHTS = 400  # the ESS of all the particles' weights
_LEAST_AGREEMENT = 150  # the ESS of the worst state, by how the islands differ: a noisy estimate
_PATHS, _LEAST_PATHS = 512, 40  # smoothed draws that are checked at least, and the worst of their many ESS


class Islands(Bank):
    """Where the weights are uneven or the islands disagree, the steps since the last mark but one are run
    again with more particles, and if that doesn't help, the whole record. Spare particles are let go."""

    def path(
        self, track: Track, rows: Sequence[Rows], length: int, count: int, rng: np.random.Generator
    ) -> RecentSteps:
        """Filters that agree may have smoothers that don't, since later data can favour a rare past."""
        if length < 2:
            return super().path(track, rows, length, count, rng)
        state = track.state
        while True:
            chosen = self._choose(state, max(count, _PATHS), rng)
            path = self._path(state, rows, length, chosen, rng)
            weights = np.equal.outer(np.arange(_COUNT), chosen) / len(chosen)
            bulk = (np.clip(each, *np.quantile(each, [0.025, 0.975], axis=0)) for each in path.states)
            poor = np.array([_agreement(weights, each[None]) < _LEAST_PATHS for each in bulk])
            if not poor.any():
                first = None if path.first is None else path.first[:count]
                states, noise = ([each[:count] for each in part] for part in (path.states, path.noise))
                return RecentSteps(path.theta[:count], first, states, noise)
            state = self._redone(state, origin_of(_COUNT), _grown(state.sizes, poor), rows, length - 1)

    def _log_weights(self, state: BankState) -> np.ndarray:
        """The filters forget their older errors. So do the weights, or one island would get them all."""
        return state.now.log_evidence - state.marks[0].log_evidence

    def _advance(self, state: BankState | None, rows: Sequence[Rows], t: int) -> tuple[BankState, float]:
        if state is None:
            origin, thetas = origin_of(_COUNT), np.zeros((_COUNT, 0), self.space.dtype)
            state = BankState(thetas, np.zeros(_COUNT), np.array([[START, _SIZE]]), 0, origin, origin)
        if t % _WINDOW == 0:
            size = state.sizes[-1, 1]
            if size > _SIZE and state.slack > 3:
                state = state._replace(sizes=np.vstack([state.sizes, [t, size // 2]]))
            state = state._replace(slack=np.inf)
        state, ess, slack = self._repaired(self._run(state, state.now, rows, t), rows, t)
        return state._replace(slack=min(float(state.slack), slack)), ess

    def _repaired(self, state: BankState, rows: Sequence[Rows], t: int) -> tuple[BankState, float, float]:
        """Also the weights' ESS, and the factor by which the checks pass."""
        failures = disagreements = 0
        while True:
            ess, agreement = self._measure(state)
            if (slack := min(ess / _LEAST_WEIGHTS, agreement / _LEAST_AGREEMENT)) >= 1:
                return state, ess, slack
            dead = not np.isfinite(state.now.log_evidence).any()
            failures, disagreements = failures + dead, disagreements + (ess >= _LEAST_WEIGHTS)
            if failures > HOPELESS:
                raise zero_density_error(t)
            start = origin_of(_COUNT) if disagreements > 2 else state.marks[0]
            size = state.sizes[-1, 1] * (1 if disagreements == 3 else _GROWTH)
            sizes = np.vstack([state.sizes[state.sizes[:, 0] < start.t], [start.t, size]])
            try:
                state = self._redone(state, start, sizes, rows, t)
            except Lost:
                if dead:
                    raise zero_density_error(t) from None
                raise

    def _redone(
        self, state: BankState, start: Snapshot, sizes: np.ndarray, rows: Sequence[Rows], t: int
    ) -> BankState:
        self._check_affordable(_COUNT, sizes, t + 1, "the particles collapse")
        return self._run(state._replace(sizes=sizes, marks=()), start, rows, t)

    def _after(self, state: BankState, before: Snapshot) -> BankState:
        if not state.marks:
            return state._replace(marks=(before, before))
        return state if before.t % _WINDOW else state._replace(marks=(state.marks[1], before))

    def _measure(self, state: BankState) -> tuple[float, float]:
        """The ESS of the weights, and that of the worst state."""
        if not np.isfinite(state.now.log_evidence).all():
            return 0.0, 0.0
        clouds = state.now.beliefs
        weights = np.exp(clouds.log_weights) * normalise(self._log_weights(state))[:, None]
        weights /= weights.sum()
        return float(1 / np.vdot(weights, weights)), _agreement(weights, clouds.states)


def _grown(sizes: np.ndarray, poor: np.ndarray) -> np.ndarray:
    """`sizes` with more particles within a window of the moves that are `poor`, which start at `START`."""
    moves = np.arange(len(poor)) + START
    near = maximum_filter1d(poor, 2 * _WINDOW + 1)
    each = sizes[np.searchsorted(sizes[:, 0], moves, "right") - 1, 1] * np.where(near, _GROWTH, 1)
    return np.column_stack([moves, each])[np.diff(each, prepend=0) != 0]


def _agreement(weights: np.ndarray, states: np.ndarray) -> float:
    """The least ESS of any component's mean, by the jackknife over islands.

    `weights` ``(islands, points)`` sum to one, and `states` is ``(islands or 1, points, components)``.
    """
    shares, states = weights.sum(axis=1), states.astype(float)
    if shares.max() > 0.9:
        return 1.0
    sums = (weights[:, None] @ states)[:, 0]
    mean = sums.sum(axis=0)
    variance = (weights[:, None] @ np.square(states - mean)).sum(axis=(0, 1))
    shifts = (sums - shares[:, None] * mean) / (1 - shares)[:, None]
    error = np.square(shifts).sum(axis=0) * (1 - 1 / len(shares))
    varies = (variance > np.square(1e-6 * mean)) & (error > 0)
    return float((variance[varies] / error[varies]).min(initial=np.inf))
