"""Held-out roll-outs: stretches of the draws, each forecast by a model that was fitted without its fold."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from ppl_rom.results.read import Trajectories
from ppl_rom.rom.dynamics import ForcingOf
from ppl_rom.rom.subsample import subsample
from ppl_rom.rom.subspace.subspace import Subspace
from ppl_rom.rom.validation.folds import counted_steps, step_folds
from ppl_rom.rom.validation.windows import Windows, squared_errors, steps_ahead

WINDOWS = 128
LEADS = 12  # at most so many lead times are kept, in geometric steps
HORIZON = 8  # of the roll-outs that choose a rank. On long ones, a chaotic system defeats every rank alike.


class HeldOutModel(Protocol):
    """A basis and dynamics that were fitted without one cross-validation fold, to be tested on it."""

    @property
    def basis(self) -> np.ndarray:
        """The model's k modes, as orthonormal rows (k, l) of coordinates in the snapshots' subspace."""

    def forecast(self, starts: np.ndarray, windows: Windows) -> np.ndarray:
        """Forecast H steps of W `windows`, as reduced states (W, H, k), from subspace coordinates (W, l)."""


# The models are indexed by the fold that each was fitted without.
HeldOutModels = Sequence[HeldOutModel] | Mapping[int, HeldOutModel]


class Trials:
    """The test cases of cross-validation: W stretches (windows) of the draws, scored at G lead times.

    Each has up to `horizon` steps and stays within one fold. States are coordinates in the l directions of
    `subspace`.

    Attributes:
        leads: (G,), the numbers of steps after the start at which forecasts are scored.
        states: (W, 1 + G, l), the true coordinates at the start and at those leads.
        outside: (W, 1 + G), the squared norm of what the subspace misses of those snapshots.
        weights: (W, G), which are zero past the end of a window.
        folds: (W,), each window's fold.
    """

    def __init__(self, subspace: Subspace, forcing: ForcingOf, horizon: int = HORIZON) -> None:
        self.subspace, draws = subspace, subspace.snapshots.draws
        folds = step_folds(draws)
        room = steps_ahead(np.where(counted_steps(draws), folds, -1))
        starts, weights = _choose_starts(draws, room)
        self.steps = min(horizon, int(room.take(starts).max()))  # a rare long stretch may get no start
        self.leads = np.unique(np.geomspace(1, self.steps, LEADS).round().astype(int))
        self._windows = Windows.starting(starts, weights, room, self.steps).driven_by(forcing)
        rows = self._windows.rows(draws)[:, [0, *self.leads]]
        self.states, self.outside = subspace.coordinates[rows], subspace.outside[rows]
        self.weights = self._windows.weights[:, self.leads - 1]
        self.folds = folds.take(starts)

    @np.errstate(over="ignore", invalid="ignore")
    def run(self, models: HeldOutModels) -> np.ndarray:
        """Forecast each test window by the model that was fitted without its fold.

        The result has the shape of `states`: (windows, 1 + lead times, subspace coordinates). The first entry
        of each window is the projection of its start on the model's basis.
        """
        forecasts = np.empty_like(self.states)
        for fold in np.unique(self.folds):
            own, basis = self.folds == fold, models[fold].basis
            path = models[fold].forecast(self.states[own, 0], self._windows.part(own))
            forecasts[own, 0] = self.states[own, 0] @ basis.T @ basis
            forecasts[own, 1:] = path[:, self.leads - 1] @ basis
        return forecasts

    def error_share(self, forecasts: np.ndarray) -> float:
        """Give the forecasts' mean squared error, as a share of a snapshot's mean squared norm."""
        total = squared_errors(forecasts[:, 1:], self.states[:, 1:], self.weights).sum()
        total += np.vdot(self.weights, self.outside[:, 1:])
        typical = self.subspace.total_energy / self.subspace.weights.sum()
        return float(total) / float(self.weights.sum() * typical)


def _choose_starts(draws: Trajectories, room: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pick the snapshots that held-out roll-outs start from, as rows of the snapshot matrix and weights.

    `room` (trajectories, times) counts the steps that follow each snapshot within its fold. Half of the
    weight goes to starts that are the first of such a run of steps.
    """
    earliest = np.diff(room, axis=1, prepend=0) >= 0
    shares = [draws.snapshot_weights * (room > 0) * kind for kind in (earliest, ~earliest)]
    mixed = np.sum([share / share.sum() for share in shares if share.any()], axis=0).ravel()
    shuffled = np.random.default_rng(0).permutation(room.size)  # a regular stride could hit one time only
    order = shuffled[np.argsort(draws.experiment[shuffled // draws.n_times], kind="stable")]
    return subsample(order, mixed[order], WINDOWS)
