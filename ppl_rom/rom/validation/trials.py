"""Held-out roll-outs: stretches of the draws, each predicted by a model that was fitted without it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl_rom.rom.basis import Basis
from ppl_rom.rom.dmd.dynamics import follow
from ppl_rom.rom.dynamics import ForcingOf, Predictor
from ppl_rom.rom.states import BatchLabels
from ppl_rom.rom.subsample import subsample
from ppl_rom.rom.subspace.subspace import Subspace
from ppl_rom.rom.validation.folds import step_folds
from ppl_rom.rom.validation.windows import Windows, counted_steps, steps_ahead

WINDOWS = 128
LEADS = 12  # at most so many lead times are kept, in geometric steps

ReducedModel = tuple[
    np.ndarray, Predictor
]  # orthonormal rows of the subspace's coordinates (k, l), and dynamics on them


class Outcome(NamedTuple):
    """For W windows and G lead times. All but `reduced` are in the subspace's coordinates."""

    left_out: np.ndarray  # (W, l): what the basis misses of the start
    reduced: np.ndarray  # (W, G, k): the prediction
    errors: np.ndarray  # (W, G, l): not finite after a blow-up


class Trials:
    """Windows of up to `horizon` steps, none leaving its fold. Half start as early as they can."""

    def __init__(self, subspace: Subspace, forcing: ForcingOf, horizon: int) -> None:
        draws = subspace.snapshots.draws
        folds, self.subspace = step_folds(draws), subspace
        room = steps_ahead(np.where(counted_steps(draws), folds[:, :-1], -1))
        self.rows, weights = _choose_starts(room, draws.snapshot_weights, draws.experiment)
        self.steps = min(horizon, int(room.ravel()[self.rows].max()))  # a rare long stretch may get no start
        self.leads = np.unique(np.geomspace(1, self.steps, LEADS).round().astype(int))
        trajectory, first = np.divmod(self.rows, draws.n_times)
        windows = Windows.starting(trajectory, first, weights, room, self.steps)
        self.weights = windows.weights[:, self.leads - 1]  # (W, G)
        self.later = windows.snapshots(draws)[:, self.leads]
        self.folds, self._forcing = folds[trajectory, first], windows.forcing(forcing)

    def run(self, models: Sequence[ReducedModel]) -> Outcome:
        """With one model for each fold."""
        groups = [np.flatnonzero(self.folds == fold) for fold in range(len(models))]
        with np.errstate(over="ignore", invalid="ignore"):
            parts = [self._run(*model, own) for model, own in zip(models, groups, strict=True) if len(own)]
        order = np.argsort(np.concatenate(groups))
        return Outcome(*(np.concatenate(each)[order] for each in zip(*parts, strict=True)))

    def error_share(self, outcome: Outcome) -> float:
        """The roll-outs' squared error, as a share of the squared norm of what they predict."""
        with np.errstate(over="ignore", invalid="ignore"):
            squares = np.square(outcome.errors).sum(axis=-1) + self.subspace.outside[self.later]
            total = np.vdot(self.weights, np.where(self.weights > 0, squares, 0))
        typical = self.subspace.total_energy / self.subspace.weights.sum()
        return float(np.nan_to_num(total / self.weights.sum() / typical, nan=np.inf, posinf=np.inf))

    def _run(self, axes: np.ndarray, predictor: Predictor, own: np.ndarray) -> Outcome:
        starts, truth = (self.subspace.coordinates[rows[own]] for rows in (self.rows, self.later))
        params, inputs = ({name: each[own] for name, each in part.items()} or None for part in self._forcing)
        basis, batch = Basis.within(axes), BatchLabels(("window",), (len(own),), {})
        reduced = follow(predictor, basis, starts, batch, self.steps, params, inputs)[:, self.leads - 1]
        return Outcome(starts - starts @ axes.T @ axes, reduced, truth - reduced @ axes)


def _choose_starts(
    room: np.ndarray, weights: np.ndarray, experiment: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of the snapshots, and their weights."""
    earliest = np.diff(room, axis=1, prepend=0) >= 0
    shares = [weights * (room > 0) * kind for kind in (earliest, ~earliest)]
    mixed = np.sum([share / share.sum() for share in shares if share.any()], axis=0).ravel()
    shuffled = np.random.default_rng(0).permutation(room.size)  # a regular stride could hit one time only
    order = shuffled[np.argsort(experiment[shuffled // room.shape[1]], kind="stable")]
    return subsample(order, mixed[order], WINDOWS)
