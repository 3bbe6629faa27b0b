"""Choosing the cut-off of DMD's pseudo-inverse, by cross-validation on short roll-outs."""

from collections.abc import Callable
from functools import cache

import numpy as np

from ppl_rom.rom.dmd.dmd import LowRankMap, Pairs
from ppl_rom.rom.subspace.subspace import Subspace
from ppl_rom.rom.validation.windows import cut_windows, squared_errors

HORIZON, WINDOWS = 4, 256  # each fold is judged on so many roll-outs of so many steps
PER_DECADE = 4
CUTOFFS = 10 ** (-np.arange(1, 16 * PER_DECADE + 1) / PER_DECADE)
DIRECTIONS = 200  # singular directions that are always tried, since a weak one may predict a strong one
WORTH_KEEPING = 0.99  # more directions must lower the squared error to this share
WORTH_WIDENING = 0.8  # and the last decade of cut-offs to this share, for the search to go on past DIRECTIONS


def settle_cutoff(pairs: Pairs, rank: int, cutoff: float | None) -> tuple[Pairs, float]:
    """Choose the relative cut-off of DMD's pseudo-inverse, and enlarge the subspace to suit it.

    Returns the snapshot pairs in a subspace that holds all the directions above the cut-off, and the cut-off.
    If none is given, it is the one with the least error on held-out steps. Of near ties, it is the largest.
    """
    subspace, starts = pairs.subspace, np.flatnonzero(np.any(pairs.folds, axis=0))
    if cutoff is None and len(starts) > 1:
        most = max(DIRECTIONS, 2 * rank)
        pairs = pairs.within(subspace.widen(most))
        cutoff, at_edge = _search(pairs, rank, most)
        if at_edge:
            pairs = pairs.within(pairs.subspace.widen(3 * most))
            cutoff, _ = _search(pairs, rank, 3 * most)
        pairs.subspace = pairs.subspace.measure_outside()  # which leaves the coordinates as they are
        return pairs, cutoff
    # The steps' starts have smaller singular values than the snapshots, so none above the cut-off is missed.
    leading = np.sqrt(subspace.weights[starts, None]) * subspace.coordinates[starts, :rank]
    largest = np.sqrt(np.linalg.norm(leading.T @ leading, 2))
    threshold = max((cutoff or 0) * largest, subspace.noise_floor)
    subspace = subspace.resolve(lambda grown: max(rank, int(np.sum(grown.singular_values > threshold))), rank)
    return pairs.within(subspace), cutoff or 0.0


def held_out_maps(pairs: Pairs, subspace: Subspace, rank: int, cutoff: float) -> list[LowRankMap]:
    """Fit one DMD map for each cross-validation fold, on the snapshot pairs of the other folds.

    The maps are in the coordinates of `subspace`, which contains that of the `pairs`. Their factors are
    (rank, subspace.size), with rows of zeros if a map's own rank is lower.
    """
    frame = pairs.subspace.frame
    onward = frame @ subspace.frame[:, : frame.shape[1]].T

    def converted(rows: np.ndarray) -> np.ndarray:
        padded = np.zeros((rank, subspace.size))
        padded[: len(rows)] = rows @ onward[: rows.shape[1]]
        return padded

    fits = (each.solve(rank, each.directions(cutoff), _leading(rank)) for each in pairs.without_each_fold)
    return [LowRankMap(converted(basis), converted(reader)) for basis, reader in fits]


def _leading(rank: int) -> int:
    """Choose how many leading subspace coordinates a cross-validation fit of this rank predicts.

    Weaker ones would hardly move the error. Neighbouring ranks get the same number, and so share their
    factorisations.
    """
    doublings = ((rank - 1) // 30).bit_length()  # that take 30 to at least the rank
    return 20 + 60 * 2**doublings


def _search(pairs: Pairs, rank: int, most: int) -> tuple[float, bool]:
    """Find the cut-off of least held-out error among those that keep at most `most` singular values.

    Also tell whether keeping more might do better.
    """
    subspace = pairs.subspace
    scorers = [_fold_scorer(pairs, fold, rank) for fold, steps in enumerate(pairs.folds) if steps.any()]
    spectrum = subspace.singular_values / subspace.singular_values[0]
    best = 0
    errors: dict[int, float] = {}
    for at, cutoff in enumerate(CUTOFFS):
        if errors and not subspace.complete and np.count_nonzero(spectrum > cutoff) > most:
            earlier = [error for when, error in errors.items() if when < at - PER_DECADE]
            return float(CUTOFFS[best]), errors[best] < WORTH_WIDENING * min(earlier, default=errors[0])
        if at > best + PER_DECADE and at % PER_DECADE:  # well past the best, once a decade will do
            continue
        errors[at] = sum(scorer(cutoff) for scorer in scorers)
        if errors[at] < WORTH_KEEPING * errors[best]:
            best = at
    return float(CUTOFFS[best]), False


def _fold_scorer(pairs: Pairs, fold: int, rank: int) -> Callable[[float], float]:
    """Return a function from a cut-off to the squared error on one fold of a map fitted to the others."""
    subspace, regression = pairs.subspace, pairs.without_each_fold[fold]
    windows = cut_windows(subspace.snapshots.draws, pairs.folds[fold], HORIZON, WINDOWS, overlap=True)
    rows, leading = windows.rows(subspace.snapshots.draws), _leading(rank)
    first, later = rows[:, 0], rows[:, 1:]
    starts, truth = subspace.coordinates[first], subspace.coordinates[later, :leading]

    @cache
    def error(directions: int) -> float:
        fit = regression.solve(rank, directions, leading)
        return squared_errors(fit.forecast(starts, windows) @ fit.basis, truth, windows.weights).sum()

    return lambda cutoff: error(regression.directions(cutoff))
