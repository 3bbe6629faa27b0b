"""DMD's cut-off: choosing it by cross-validation on short roll-outs, and resolving what it keeps."""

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
WORTH_KEEPING = 0.99  # more directions must lower the squared error to this share
WORTH_WIDENING = 0.8  # and the last decade of cut-offs to this share, for the search to go on past DIRECTIONS


def settle_cutoff(subspace: Subspace, rank: int, cutoff: float | None) -> float:
    """The given cut-off or else the best one, with `subspace` grown to hold the directions above it."""
    starts = pair_starts(subspace.snapshots.draws)
    if cutoff is None and len(starts) > 1:
        return _held_out_cutoff(subspace, starts, rank)
    # a's singular values are below the snapshots', so this resolves every one above the cut-off.
    leading = np.sqrt(subspace.weights[starts, None]) * subspace.coordinates[starts, :rank]
    threshold = max((cutoff or 0) * np.sqrt(np.linalg.norm(leading.T @ leading, 2)), subspace.noise_floor)
    subspace.resolve(lambda grown: max(rank, int(np.sum(grown.singular_values > threshold))), rank)
    return cutoff or 0.0


def _held_out_cutoff(subspace: Subspace, starts: np.ndarray, rank: int) -> float:
    """The cut-off with the least error on held-out data. Of near ties, the largest."""
    folds = _folds(subspace.snapshots.draws, starts)
    held_out = [starts[folds == fold] for fold in range(folds.max() + 1)]

    def search(most: int) -> tuple[float, bool]:
        subspace.widen(most)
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
    leading = slice(2 * rank + 20)  # of b: what is weaker hardly moves the error
    parts = [
        compress_rows(a, b[:, leading]) for a, b in (weighted_pairs(subspace, each) for each in held_out)
    ]

    def regression_on(chosen: list[list[np.ndarray]]) -> Regression:
        a, b = (np.vstack(side) for side in zip(*chosen, strict=True))
        return Regression(a, b, subspace.noise_floor)

    trials = [
        _Trial(regression_on(parts[:fold] + parts[fold + 1 :]), subspace, each, leading)
        for fold, each in enumerate(held_out)
    ]
    spectrum = subspace.singular_values / subspace.singular_values[0]
    best = 0
    errors: dict[int, float] = {}
    for at, cutoff in enumerate(CUTOFFS):
        if errors and not subspace.complete and np.count_nonzero(spectrum > cutoff) > most:
            earlier = [error for when, error in errors.items() if when < at - PER_DECADE]
            return float(CUTOFFS[best]), errors[best] < WORTH_WIDENING * min(earlier, default=errors[0])
        if at > best + PER_DECADE and at % PER_DECADE:  # well past the best, once a decade will do
            continue
        errors[at] = sum(trial.error(rank, cutoff) for trial in trials)
        if errors[at] < WORTH_KEEPING * errors[best]:
            best = at
    return float(CUTOFFS[best]), False


class _Trial:
    """One fold: a regression on the other folds, and short roll-outs to judge it on."""

    def __init__(
        self, regression: Regression, subspace: Subspace, held_out: np.ndarray, leading: slice
    ) -> None:
        shuffled = np.random.default_rng(0).permutation(held_out)  # a regular stride could hit one time only
        starts, weights = subsample(shuffled, subspace.weights[shuffled], WINDOWS)
        steps = starts + np.arange(HORIZON)[:, None]
        inside = np.logical_and.accumulate(np.isin(steps, held_out))
        truth = subspace.coordinates[np.where(inside, steps + 1, 0), leading]
        self._regression, self._leading = regression, leading
        self._starts, self._truth = subspace.coordinates[starts], truth
        self._weights = inside * weights
        self._errors: dict[int, float] = {}

    def error(self, rank: int, cutoff: float) -> float:
        count = self._regression.directions(cutoff)
        if count not in self._errors:
            fit = self._regression.solve(rank, cutoff)
            path = powers(fit.reader[:, self._leading] @ fit.basis.T, self._starts @ fit.reader.T, HORIZON)
            gaps = self._truth - path.swapaxes(0, 1) @ fit.basis
            self._errors[count] = float(np.vdot(self._weights, np.vecdot(gaps, gaps)))
        return self._errors[count]
