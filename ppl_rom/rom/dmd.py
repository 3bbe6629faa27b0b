"""Optimal low-rank DMD (31): u = p pᵀ b a⁺, with the pseudo-inverse's cut-off chosen on held-out data."""

from dataclasses import dataclass

import numpy as np

from ppl_rom.results.read import Draws
from ppl_rom.rom.linalg import compress_rows
from ppl_rom.rom.subsample import subsample
from ppl_rom.rom.subspace import Subspace

FOLDS = 5
HORIZON, WINDOWS = 4, 256  # each fold is judged on so many roll-outs of so many steps
CUTOFFS = 10 ** (-np.arange(1, 65) / 4)
PATIENCE = 100  # the search goes on until the cut-off is this many times below the best one
MOST_DIRECTIONS = 512  # that the search will resolve, unless the rank asks for more


@dataclass(frozen=True)
class LowRankMap:
    """u = basisᵀ reader, in the subspace's coordinates. Both are (k, l), and `basis` is orthonormal."""

    basis: np.ndarray
    reader: np.ndarray
    cutoff: float
    directions: int  # of a, that the pseudo-inverse kept


class _Regression:
    """The least-squares problem b ≈ a uᵀ, for weighted pairs in rows, in a's singular coordinates."""

    def __init__(self, a: np.ndarray, b: np.ndarray, floor: float) -> None:
        a, b = compress_rows(a, b)
        left, self.singular_values, self.axes = np.linalg.svd(a, full_matrices=False)
        self.explained = left.T @ b  # its first r rows are what r directions of a can predict
        self._floor = floor

    def directions(self, cutoff: float) -> int:
        threshold = max(cutoff * self.singular_values.max(initial=0), self._floor)
        return int(np.count_nonzero(self.singular_values > threshold))

    def solve(self, rank: int, cutoff: float) -> LowRankMap:
        """The best map of at most that rank."""
        count = self.directions(cutoff)
        left, strengths, basis = np.linalg.svd(self.explained[:count], full_matrices=False)
        reader = ((left * strengths)[:, :rank].T / self.singular_values[:count]) @ self.axes[:count]
        return LowRankMap(basis[:rank], reader, cutoff, count)


def fit_dmd(subspace: Subspace, draws: Draws, rank: int, cutoff: float | None) -> LowRankMap:
    """The rank-`rank` map. Singular values of a below `cutoff` times the largest are left out."""
    starts = pair_starts(draws)
    if cutoff is None:
        cutoff = _held_out_cutoff(subspace, draws, starts, rank)
    else:
        _resolve_down_to(subspace, starts, cutoff, rank)
    fit = _regression(subspace, starts).solve(rank, cutoff)

    if not subspace.complete:
        a, b = _pairs(subspace, starts)
        residual = np.square(b - (a @ fit.reader.T) @ fit.basis).sum()
        if not subspace.covers(residual):
            # What a predicts of b may be weak among the snapshots, and so outside. Take it in exactly.
            regression = _Regression(a, b, subspace.noise_floor)
            mixing = np.zeros((len(subspace.weights), fit.directions))
            mixing[starts + 1] = np.sqrt(subspace.weights[starts, None]) * (
                a @ regression.axes[: fit.directions].T
            )
            subspace.extend(mixing)
            fit = _regression(subspace, starts).solve(rank, cutoff)
    return _padded(fit, subspace, rank)


def pair_starts(draws: Draws) -> np.ndarray:
    """The snapshots that have a successor in their own trajectory."""
    followed = np.zeros((len(draws.weights), draws.n_times), bool)
    followed[:, :-1] = draws.snapshot_weights[:, 1:] > 0
    return np.flatnonzero(followed)


def _pairs(subspace: Subspace, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    roots = np.sqrt(subspace.weights[starts, None])
    return roots * subspace.coordinates[starts], roots * subspace.coordinates[starts + 1]


def _regression(subspace: Subspace, starts: np.ndarray) -> _Regression:
    return _Regression(*_pairs(subspace, starts), subspace.noise_floor)


def _resolve_down_to(subspace: Subspace, starts: np.ndarray, cutoff: float, rank: int) -> None:
    """a's singular values are below the snapshots', so this resolves every one above the cut-off."""
    leading = subspace.coordinates[starts] @ subspace.axes[:rank].T
    largest = np.sqrt(np.linalg.norm(leading.T @ (subspace.weights[starts, None] * leading), 2))
    threshold = max(cutoff * largest, subspace.noise_floor)
    subspace.resolve(lambda grown: max(rank, np.count_nonzero(grown.singular_values > threshold)), rank)


def _padded(fit: LowRankMap, subspace: Subspace, rank: int) -> LowRankMap:
    """Where the cut-off leaves u a lower rank, fill the basis with the POD of what it misses."""
    missing = rank - len(fit.basis)
    if missing == 0:
        return fit
    factor = subspace.singular_values[:, None] * subspace.axes
    complement = np.linalg.qr(fit.basis.T, mode="complete")[0][:, len(fit.basis) :]
    extra = np.linalg.svd(factor @ complement, full_matrices=False)[2][:missing] @ complement.T
    reader = np.vstack([fit.reader, np.zeros_like(extra)])
    return LowRankMap(np.vstack([fit.basis, extra]), reader, fit.cutoff, fit.directions)


def _held_out_cutoff(subspace: Subspace, draws: Draws, starts: np.ndarray, rank: int) -> float:
    if len(starts) < 2:
        return 0.0
    folds = _folds(draws, starts)
    most = 2 * rank + 10
    while True:
        subspace.resolve(lambda _: most, most)  # noqa: B023
        cutoff, at_edge = _search(subspace, starts, folds, rank, most)
        if not at_edge or most >= MOST_DIRECTIONS:
            return cutoff
        most *= 2


def _folds(draws: Draws, starts: np.ndarray) -> np.ndarray:
    """Each pair's fold: whole experiments; with one, blocks of time; if that is too short, of draws."""
    trajectory, time = np.divmod(starts, draws.n_times)
    experiment = draws.experiment[trajectory]
    long_enough = time.max() + 1 >= 2 * FOLDS or np.ptp(trajectory) == 0
    unit = experiment if np.ptp(experiment) else time if long_enough else trajectory
    units, number = np.unique(unit, return_inverse=True)
    return number * min(FOLDS, len(units)) // len(units)


def _search(
    subspace: Subspace, starts: np.ndarray, folds: np.ndarray, rank: int, most: int
) -> tuple[float, bool]:
    """The cut-off with the least held-out roll-out error, and whether more directions might do better."""
    held_out = [starts[folds == fold] for fold in range(folds.max() + 1)]
    parts = [compress_rows(*_pairs(subspace, each)) for each in held_out]

    def regression_on(chosen: list[list[np.ndarray]]) -> _Regression:
        a, b = (np.vstack(side) for side in zip(*chosen, strict=True))
        return _Regression(a, b, subspace.noise_floor)

    whole = regression_on(parts)
    trials = [
        _Trial(regression_on(parts[:fold] + parts[fold + 1 :]), subspace, each)
        for fold, each in enumerate(held_out)
    ]
    best, least = CUTOFFS[0], np.inf
    for cutoff in CUTOFFS:
        if not subspace.complete and whole.directions(cutoff) > most:
            return float(best), best < 4 * cutoff
        error = sum(trial.error(rank, cutoff) for trial in trials)
        if error < 0.999 * least:
            best, least = cutoff, error
        elif best > PATIENCE * cutoff and whole.directions(cutoff) > whole.directions(best) + 4:
            break
    return float(best), False


class _Trial:
    """One fold: a regression on the other folds, and short roll-outs to judge it on."""

    def __init__(self, regression: _Regression, subspace: Subspace, held_out: np.ndarray) -> None:
        shuffled = np.random.default_rng(0).permutation(held_out)  # a regular stride could hit one time only
        starts, weights = subsample(shuffled, subspace.weights[shuffled], WINDOWS)
        steps = starts + np.arange(HORIZON)[:, None]
        inside = np.logical_and.accumulate(np.isin(steps, held_out))
        self._regression = regression
        self._starts = subspace.coordinates[starts]
        self._targets = subspace.coordinates[np.where(inside, steps + 1, 0)]
        self._weights = inside * weights
        self._errors: dict[int, float] = {}

    def error(self, rank: int, cutoff: float) -> float:
        count = self._regression.directions(cutoff)
        if count not in self._errors:
            fit, states, total = self._regression.solve(rank, cutoff), self._starts, 0.0
            for targets, weights in zip(self._targets, self._weights, strict=True):
                states = (states @ fit.reader.T) @ fit.basis
                total += weights @ np.square(targets - states).sum(axis=1)
            self._errors[count] = total
        return self._errors[count]
