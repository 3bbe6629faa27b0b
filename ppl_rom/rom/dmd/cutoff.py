"""DMD's cut-off: choosing it by cross-validation on short roll-outs, and resolving what it keeps."""

import numpy as np

from ppl_rom.rom.dmd.dmd import LowRankMap, Regression, pair_starts, pairs_of
from ppl_rom.rom.dmd.dynamics import powers
from ppl_rom.rom.subsample import subsample
from ppl_rom.rom.subspace.subspace import Subspace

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
        return _held_out_cutoff(subspace, rank)
    # a's singular values are below the snapshots', so this resolves every one above the cut-off.
    leading = np.sqrt(subspace.weights[starts, None]) * subspace.coordinates[starts, :rank]
    threshold = max((cutoff or 0) * np.sqrt(np.linalg.norm(leading.T @ leading, 2)), subspace.noise_floor)
    subspace.resolve(lambda grown: max(rank, int(np.sum(grown.singular_values > threshold))), rank)
    return cutoff or 0.0


def held_out_maps(subspace: Subspace, rank: int, cutoff: float) -> list[LowRankMap]:
    """For each fold, the map fitted without it: (rank, l), with rows of zeros if its own rank is lower."""
    pairs = pairs_of(subspace, exact=False)
    onward = pairs.frame @ subspace.frame[:, : pairs.frame.shape[1]].T  # to the present coordinates

    def padded(rows: np.ndarray) -> np.ndarray:
        return np.pad(rows @ onward[: rows.shape[1]], [(0, rank - len(rows)), (0, 0)])

    fits = (regression.solve(rank, cutoff, _leading(rank)) for regression in pairs.without_each_fold)
    return [LowRankMap(padded(fit.basis), padded(fit.reader), cutoff, fit.directions) for fit in fits]


def _leading(rank: int) -> int:
    """The coordinates of b that held-out fits predict, since weaker ones hardly move the error.

    Neighbouring ranks get the same number, and so share their factorisations.
    """
    return 20 + 60 * 2 ** max(0, int(np.ceil(np.log2(rank / 30))))


def _held_out_cutoff(subspace: Subspace, rank: int) -> float:
    """The cut-off with the least error on held-out data. Of near ties, the largest."""

    def search(most: int) -> tuple[float, bool]:
        subspace.widen(most)
        return _search(subspace, rank, most)

    most = max(DIRECTIONS, 2 * rank)
    cutoff, at_edge = search(most)
    return search(3 * most)[0] if at_edge else cutoff


def _search(subspace: Subspace, rank: int, most: int) -> tuple[float, bool]:
    """The best cut-off that keeps at most `most` directions, and whether more might do better."""
    pairs = pairs_of(subspace)
    trials = [
        _Trial(regression, subspace, held_out, _leading(rank))
        for regression, held_out in zip(pairs.without_each_fold, pairs.starts, strict=True)
        if len(held_out)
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
        self, regression: Regression, subspace: Subspace, held_out: np.ndarray, leading: int
    ) -> None:
        shuffled = np.random.default_rng(0).permutation(held_out)  # a regular stride could hit one time only
        starts, weights = subsample(shuffled, subspace.weights[shuffled], WINDOWS)
        steps = starts + np.arange(HORIZON)[:, None]
        inside = np.logical_and.accumulate(np.isin(steps, held_out))
        truth = subspace.coordinates[np.where(inside, steps + 1, 0), :leading]
        self._regression, self._leading = regression, leading
        self._starts, self._truth = subspace.coordinates[starts], truth
        self._weights = inside * weights
        self._errors: dict[int, float] = {}

    def error(self, rank: int, cutoff: float) -> float:
        count = self._regression.directions(cutoff)
        if count not in self._errors:
            fit = self._regression.solve(rank, cutoff, self._leading)
            path = powers(fit.reader[:, : self._leading] @ fit.basis.T, self._starts @ fit.reader.T, HORIZON)
            gaps = self._truth - path.swapaxes(0, 1) @ fit.basis
            self._errors[count] = float(np.vdot(self._weights, np.vecdot(gaps, gaps)))
        return self._errors[count]
