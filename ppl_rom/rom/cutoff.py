"""Choosing DMD's cut-off by cross-validation on short roll-outs."""

import numpy as np

from ppl_rom.results.read import Draws
from ppl_rom.rom.dmd import Regression, pair_starts, weighted_pairs
from ppl_rom.rom.linalg import compress_rows
from ppl_rom.rom.linear import powers
from ppl_rom.rom.subsample import subsample
from ppl_rom.rom.subspace import Subspace

FOLDS = 5
HORIZON, WINDOWS = 4, 256  # each fold is judged on so many roll-outs of so many steps
PER_DECADE = 4
CUTOFFS = 10 ** (-np.arange(1, 16 * PER_DECADE + 1) / PER_DECADE)
DIRECTIONS = 200  # that are always tried, since a weak direction may predict a strong one


def held_out_cutoff(subspace: Subspace, rank: int) -> float:
    """The cut-off with the least error on held-out data. Of near ties, the largest."""
    draws = subspace.snapshots.draws
    starts = pair_starts(draws)
    if len(starts) < 2:
        return 0.0
    folds = _folds(draws, starts)
    held_out = [starts[folds == fold] for fold in range(folds.max() + 1)]

    def search(most: int) -> tuple[float, bool]:
        subspace.resolve(lambda _: most, most)
        return _search(subspace, held_out, rank, most)

    most = max(DIRECTIONS, 2 * rank)
    cutoff, at_edge = search(most)
    return search(3 * most)[0] if at_edge else cutoff


def _folds(draws: Draws, starts: np.ndarray) -> np.ndarray:
    """Each pair's fold: whole experiments; with one, blocks of time; if that is too short, of draws."""
    trajectory, time = np.divmod(starts, draws.n_times)
    experiment = draws.experiment[trajectory]
    long_enough = time.max() + 1 >= FOLDS or np.ptp(trajectory) == 0
    unit = experiment if np.ptp(experiment) else time if long_enough else trajectory
    units, number = np.unique(unit, return_inverse=True)
    return number * min(FOLDS, len(units)) // len(units)


def _search(subspace: Subspace, held_out: list[np.ndarray], rank: int, most: int) -> tuple[float, bool]:
    """The best cut-off that keeps at most `most` directions, and whether more might do better."""
    targets = subspace.axes[: 2 * rank + 20]  # what is weaker than these hardly moves the error
    parts = [
        compress_rows(a, b @ targets.T) for a, b in (weighted_pairs(subspace, each) for each in held_out)
    ]

    def regression_on(chosen: list[list[np.ndarray]]) -> Regression:
        a, b = (np.vstack(side) for side in zip(*chosen, strict=True))
        return Regression(a, b, subspace.noise_floor)

    trials = [
        _Trial(regression_on(parts[:fold] + parts[fold + 1 :]), subspace, each, targets)
        for fold, each in enumerate(held_out)
    ]
    spectrum = subspace.singular_values / subspace.singular_values[0]
    best, least = 0, np.inf
    for at, cutoff in enumerate(CUTOFFS):
        if not subspace.complete and np.count_nonzero(spectrum > cutoff) > most:
            return float(CUTOFFS[best]), at - best <= 2
        if at > best + PER_DECADE and at % PER_DECADE:  # well past the best, once a decade will do
            continue
        error = sum(trial.error(rank, cutoff) for trial in trials)
        if error < 0.999 * least:
            best, least = at, error
    return float(CUTOFFS[best]), False


class _Trial:
    """One fold: a regression on the other folds, and short roll-outs to judge it on."""

    def __init__(
        self, regression: Regression, subspace: Subspace, held_out: np.ndarray, targets: np.ndarray
    ) -> None:
        shuffled = np.random.default_rng(0).permutation(held_out)  # a regular stride could hit one time only
        starts, weights = subsample(shuffled, subspace.weights[shuffled], WINDOWS)
        steps = starts + np.arange(HORIZON)[:, None]
        inside = np.logical_and.accumulate(np.isin(steps, held_out))
        truth = subspace.coordinates[np.where(inside, steps + 1, 0)]
        self._regression, self._targets = regression, targets
        self._starts, self._truth = subspace.coordinates[starts], truth @ targets.T
        self._weights = inside * weights
        self._errors: dict[int, float] = {}

    def error(self, rank: int, cutoff: float) -> float:
        count = self._regression.directions(cutoff)
        if count not in self._errors:
            fit = self._regression.solve(rank, cutoff)
            path = powers(fit.reader @ (fit.basis @ self._targets).T, self._starts @ fit.reader.T, HORIZON)
            gaps = self._truth - path.swapaxes(0, 1) @ fit.basis
            self._errors[count] = float(np.vdot(self._weights, np.vecdot(gaps, gaps)))
        return self._errors[count]
