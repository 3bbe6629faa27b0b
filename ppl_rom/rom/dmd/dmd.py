"""Optimal low-rank DMD (31): u = p pᵀ b a⁺, for a given cut-off of the pseudo-inverse."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from ppl_rom.results.read import Trajectories
from ppl_rom.rom.subspace.linalg import compress_blocks, compress_rows, row_blocks
from ppl_rom.rom.subspace.subspace import Subspace
from ppl_rom.rom.validation.folds import step_folds


@dataclass(frozen=True)
class LowRankMap:
    """u = basisᵀ reader, in the subspace's coordinates. Both are (k, l), and `basis` is orthonormal."""

    basis: np.ndarray
    reader: np.ndarray
    cutoff: float
    directions: int  # of a, that the pseudo-inverse kept


class Regression:
    """The least-squares problem b ≈ a uᵀ, for weighted pairs in rows, in a's singular coordinates."""

    def __init__(self, a: np.ndarray, b: np.ndarray, floor: float) -> None:
        a, b = compress_rows(a, b)
        left, self.singular_values, self.axes = np.linalg.svd(a, full_matrices=False)
        self.explained = left.T @ b  # its first r rows are what r directions of a can predict
        self._floor = floor
        self._solved: dict[tuple[int, int | None], tuple[np.ndarray, np.ndarray]] = {}

    def directions(self, cutoff: float) -> int:
        threshold = max(cutoff * self.singular_values.max(initial=0), self._floor)
        return int(np.count_nonzero(self.singular_values > threshold))

    def solve(self, rank: int, cutoff: float, leading: int | None = None) -> LowRankMap:
        """The best map of at most that rank. Its basis is in the coordinates of b, or the `leading` ones."""
        count = self.directions(cutoff)
        if (count, leading) not in self._solved:
            left, strengths, basis = np.linalg.svd(self.explained[:count, :leading], full_matrices=False)
            self._solved[count, leading] = (left * strengths).T / self.singular_values[:count], basis
        mixing, basis = self._solved[count, leading]
        return LowRankMap(basis[:rank], mixing[:rank] @ self.axes[:count], cutoff, count)


class Pairs:
    """The weighted pairs (a, b) of each fold, compressed to at most l rows, as the subspace stood."""

    def __init__(self, subspace: Subspace) -> None:
        draws = subspace.snapshots.draws
        starts = pair_starts(draws)
        folds = step_folds(draws).ravel()
        self.starts = [starts[folds[starts] == fold] for fold in range(folds.max() + 1)]
        self.frame, self.sought, self._floor = subspace.frame, subspace.sought, subspace.noise_floor
        self._parts = [compress_blocks(_in_blocks(subspace, each)) for each in self.starts]

    @cached_property
    def regression(self) -> Regression:
        return self._regression_on(self._parts)

    @cached_property
    def without_each_fold(self) -> list[Regression]:
        """A lone fold has no others, and gets the regression on everything."""
        parts = self._parts
        return [self._regression_on(parts[:at] + parts[at + 1 :] or parts) for at in range(len(parts))]

    def _regression_on(self, parts: Sequence[Sequence[np.ndarray]]) -> Regression:
        a, b = map(np.vstack, zip(*parts, strict=True))
        return Regression(a, b, self._floor)


_PAIRS: WeakKeyDictionary[Subspace, Pairs] = WeakKeyDictionary()


def pairs_of(subspace: Subspace, *, exact: bool = True) -> Pairs:
    """The subspace's pairs, made once. Unless `exact`, they may date from before it was last refined."""
    pairs = _PAIRS.get(subspace)
    if pairs is None or (pairs.frame is not subspace.frame if exact else pairs.sought != subspace.sought):
        pairs = _PAIRS[subspace] = Pairs(subspace)
    return pairs


def fit_dmd(subspace: Subspace, rank: int, cutoff: float) -> LowRankMap:
    """The rank-`rank` map. Singular values of a below `cutoff` times the largest are left out."""
    starts, regression = pair_starts(subspace.snapshots.draws), pairs_of(subspace).regression
    fit = regression.solve(rank, cutoff)
    if not subspace.complete:
        gaps = (b - (a @ fit.reader.T) @ fit.basis for a, b in _in_blocks(subspace, starts))
        if not subspace.covers(sum(np.square(gap).sum() for gap in gaps)):
            # What a predicts of b may be weak among the snapshots, and so outside. Take it in exactly.
            subspace.extend(_predicted_mixing(subspace, starts, regression.axes[: fit.directions]))
            a, b = compress_blocks(_in_blocks(subspace, starts))
            fit = Regression(a, b, subspace.noise_floor).solve(rank, cutoff)
    return _padded(fit, subspace, rank)


def _predicted_mixing(subspace: Subspace, starts: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """(N, r): mixes each snapshot by its predecessor's coordinates along `axes`."""
    mixing = np.zeros((len(subspace.weights), len(axes)))
    for block in (starts[rows] for rows in row_blocks(len(starts))):
        mixing[block + 1] = subspace.weights[block, None] * (subspace.coordinates[block] @ axes.T)
    return mixing


def pair_starts(draws: Trajectories) -> np.ndarray:
    """The snapshots that have a successor in their own trajectory."""
    followed = np.zeros((len(draws.weights), draws.n_times), bool)
    followed[:, :-1] = draws.snapshot_weights[:, 1:] > 0
    return np.flatnonzero(followed)


def weighted_pairs(subspace: Subspace, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    roots = np.sqrt(subspace.weights[starts, None])
    return roots * subspace.coordinates[starts], roots * subspace.coordinates[starts + 1]


def _in_blocks(subspace: Subspace, starts: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    return (weighted_pairs(subspace, starts[rows]) for rows in row_blocks(len(starts)))


def _padded(fit: LowRankMap, subspace: Subspace, rank: int) -> LowRankMap:
    """Where the cut-off leaves u a lower rank, fill the basis with the POD of what it misses."""
    missing = rank - len(fit.basis)
    if missing == 0:
        return fit
    complement = np.linalg.qr(fit.basis.T, mode="complete")[0][:, len(fit.basis) :]
    extra = np.linalg.svd(subspace.singular_values[:, None] * complement)[2][:missing] @ complement.T
    reader = np.vstack([fit.reader, np.zeros_like(extra)])
    return LowRankMap(np.vstack([fit.basis, extra]), reader, fit.cutoff, fit.directions)
