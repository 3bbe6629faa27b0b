"""The closed form of optimal low-rank DMD (Héas and Herzet's equation 31).

The columns of a are weighted snapshots, and those of b are their successors. The map u of rank k that
minimises ‖b - u a‖ is u = p pᵀ b a⁺, where p holds the k leading left singular vectors of b a⁺ a. The
pseudo-inverse a⁺ leaves out the singular values of a below a cut-off. The code holds snapshots in rows.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ppl_rom.rom.dmd.dynamics import powers
from ppl_rom.rom.subspace.linalg import complement, compress_blocks, row_blocks
from ppl_rom.rom.subspace.subspace import Subspace
from ppl_rom.rom.validation.folds import counted_steps, fold_steps, without_each
from ppl_rom.rom.validation.windows import Windows


class LowRankMap(NamedTuple):
    """A linear map of rank k on the l coordinates x of a subspace: x' = basisᵀ reader x."""

    basis: np.ndarray  # (k, l), orthonormal; or only its leading columns
    reader: np.ndarray  # (k, l)

    @property
    def matrix(self) -> np.ndarray:
        """The matrix (k, k) that advances a reduced state, the coefficients of the k rows of `basis`."""
        return self.reader[:, : self.basis.shape[1]] @ self.basis.T

    def forecast(self, starts: np.ndarray, windows: Windows) -> np.ndarray:
        """Forecast H steps of W `windows`, as reduced states (W, H, k), from subspace coordinates (W, l)."""
        return powers(self.matrix, starts @ self.reader.T, windows.horizon)


class Regression:
    """DMD's least-squares problem b ≈ a uᵀ for the map u, from snapshots a to their successors b, as rows.

    It is held as the SVD of a, so that it is quick to solve at any rank and cut-off.
    """

    def __init__(self, parts: Iterable[Sequence[np.ndarray]], noise_floor: float) -> None:
        """Factorise the problem. Each of `parts` holds a block of snapshots and one of their successors."""
        a, b = compress_blocks(parts)
        left, self.singular_values, self.axes = np.linalg.svd(a, full_matrices=False)
        self._explained = left.T @ b  # its first r rows are what r directions of a can predict
        self._noise_floor = noise_floor
        self._solved: dict[tuple[int, int | None], tuple[np.ndarray, np.ndarray]] = {}

    def directions(self, cutoff: float) -> int:
        """Count the snapshots' singular values that exceed `cutoff` times the largest, and rounding."""
        threshold = max(cutoff * self.singular_values.max(initial=0), self._noise_floor)
        return int(np.count_nonzero(self.singular_values > threshold))

    def solve(self, rank: int, count: int, leading: int | None = None) -> LowRankMap:
        """Find the best map of at most `rank` that uses the snapshots' first `count` singular directions.

        It predicts the `leading` coordinates of their successors, or by default all of them.
        """
        if (count, leading) not in self._solved:
            left, strengths, basis = np.linalg.svd(self._explained[:count, :leading], full_matrices=False)
            self._solved[count, leading] = (left * strengths).T / self.singular_values[:count], basis
        mixing, basis = self._solved[count, leading]
        return LowRankMap(basis[:rank], mixing[:rank] @ self.axes[:count])


class Pairs:
    """DMD's training data: weighted pairs of a snapshot and its successor, in a subspace's coordinates.

    Each cross-validation fold's pairs are compressed to at most as many rows as the subspace has directions.
    """

    def __init__(self, subspace: Subspace) -> None:
        self.subspace, self.folds = subspace, fold_steps(subspace.snapshots.draws)

    def within(self, subspace: Subspace) -> "Pairs":
        """Give the snapshot pairs in another subspace. If it is the same one, nothing is computed again."""
        return self if subspace is self.subspace else Pairs(subspace)

    @cached_property
    def parts(self) -> list[list[np.ndarray]]:
        """For each fold, its snapshots and their successors, as two matrices compressed to a few rows."""
        return [compress_blocks(_pair_blocks(self.subspace, steps)) for steps in self.folds]

    @cached_property
    def without_each_fold(self) -> list[Regression]:
        """For each cross-validation fold, DMD's least-squares problem on the other folds' snapshot pairs."""
        return [Regression(others, self.subspace.noise_floor) for others in without_each(self.parts)]


def fit_dmd(pairs: Pairs, rank: int, cutoff: float) -> tuple[Subspace, LowRankMap, int]:
    """Fit DMD of this rank to all snapshot pairs, without singular values below `cutoff` times the largest.

    Returns the subspace whose coordinates it is in, the map, and the number of singular values that it kept.
    """
    subspace = pairs.subspace
    steps, regression = counted_steps(subspace.snapshots.draws), Regression(pairs.parts, subspace.noise_floor)
    count = regression.directions(cutoff)
    fit = regression.solve(rank, count)
    gaps = (a @ fit.reader.T @ fit.basis - b for a, b in _pair_blocks(subspace, steps))
    if not subspace.complete and not subspace.covers(sum(np.vdot(gap, gap) for gap in gaps)):
        # The successors' predictable part may be weak, and so outside the subspace. Add it exactly.
        subspace = subspace.extend(_predicted_mixing(subspace, steps, regression.axes[:count]))
        subspace = subspace.measure_outside()
        regression = Regression(_pair_blocks(subspace, steps), subspace.noise_floor)
        count = regression.directions(cutoff)
        fit = regression.solve(rank, count)
    if missing := rank - len(fit.basis):  # the cut-off lowered the rank, so add the POD of what is missed
        rest = complement(fit.basis)
        extra = np.linalg.svd(subspace.singular_values[:, None] * rest).Vh[:missing] @ rest.T
        fit = LowRankMap(np.vstack([fit.basis, extra]), np.vstack([fit.reader, np.zeros_like(extra)]))
    return subspace, fit, count


def _predicted_mixing(subspace: Subspace, steps: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Give the coefficients (N, r) of r combinations of the N snapshots that span what DMD can predict.

    Each snapshot is weighted by its predecessor's coordinates along the r `axes`.
    """
    mixing = np.zeros((len(subspace.weights), len(axes)))
    for starts in _start_blocks(steps):
        mixing[starts + 1] = subspace.weights[starts, None] * (subspace.coordinates[starts] @ axes.T)
    return mixing


def _pair_blocks(subspace: Subspace, steps: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the weighted coordinates of snapshots and of their successors, one block of rows at a time.

    `steps` (trajectories, times) marks the snapshots to take.
    """
    for starts in _start_blocks(steps):
        roots = np.sqrt(subspace.weights[starts, None])
        yield roots * subspace.coordinates[starts], roots * subspace.coordinates[starts + 1]


def _start_blocks(steps: np.ndarray) -> list[np.ndarray]:
    starts = np.flatnonzero(steps)
    return [starts[rows] for rows in row_blocks(len(starts))]
