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
    """The linear map u = basisᵀ reader, in a subspace's coordinates."""

    basis: np.ndarray  # (k, l), orthonormal; or only its leading columns
    reader: np.ndarray  # (k, l)

    @property
    def matrix(self) -> np.ndarray:
        """The same map on reduced states, (k, k)."""
        return self.reader[:, : self.basis.shape[1]] @ self.basis.T

    def forecast(self, starts: np.ndarray, windows: Windows) -> np.ndarray:
        """Give the reduced states (W, H, k) that follow the windows' first snapshots (W, l)."""
        return powers(self.matrix, starts @ self.reader.T, windows.horizon)


class Regression:
    """The least-squares problem b ≈ a uᵀ for pairs of rows, held in the singular coordinates of a."""

    def __init__(self, parts: Iterable[Sequence[np.ndarray]], noise_floor: float) -> None:
        """`parts` are blocks of rows (a, b)."""
        a, b = compress_blocks(parts)
        left, self.singular_values, self.axes = np.linalg.svd(a, full_matrices=False)
        self._explained = left.T @ b  # its first r rows are what r directions of a can predict
        self._noise_floor = noise_floor
        self._solved: dict[tuple[int, int | None], tuple[np.ndarray, np.ndarray]] = {}

    def directions(self, cutoff: float) -> int:
        """Count the singular values of a that are above `cutoff` times the largest, and above rounding."""
        threshold = max(cutoff * self.singular_values.max(initial=0), self._noise_floor)
        return int(np.count_nonzero(self.singular_values > threshold))

    def solve(self, rank: int, count: int, leading: int | None = None) -> LowRankMap:
        """Find the best map of at most that rank which reads `count` directions of a.

        It predicts the `leading` coordinates of b, or by default all of them.
        """
        if (count, leading) not in self._solved:
            left, strengths, basis = np.linalg.svd(self._explained[:count, :leading], full_matrices=False)
            self._solved[count, leading] = (left * strengths).T / self.singular_values[:count], basis
        mixing, basis = self._solved[count, leading]
        return LowRankMap(basis[:rank], mixing[:rank] @ self.axes[:count])


class Pairs:
    """A subspace's weighted pairs of a snapshot and its successor, compressed to at most l rows a fold."""

    def __init__(self, subspace: Subspace) -> None:
        self.subspace, self.folds = subspace, fold_steps(subspace.snapshots.draws)

    def within(self, subspace: Subspace) -> "Pairs":
        """Give the pairs in another subspace. If it is the same one, nothing is computed again."""
        return self if subspace is self.subspace else Pairs(subspace)

    @cached_property
    def parts(self) -> list[list[np.ndarray]]:
        """Each fold's compressed (a, b)."""
        return [compress_blocks(_pair_blocks(self.subspace, steps)) for steps in self.folds]

    @cached_property
    def without_each_fold(self) -> list[Regression]:
        """For each fold, the regression on the pairs of the others."""
        return [Regression(others, self.subspace.noise_floor) for others in without_each(self.parts)]


def fit_dmd(pairs: Pairs, rank: int, cutoff: float) -> tuple[Subspace, LowRankMap, int]:
    """Fit the map of this rank to all the pairs, without singular values below `cutoff` times the largest.

    Returns the subspace whose coordinates it is in, the map, and the number of singular values that it kept.
    """
    subspace = pairs.subspace
    steps, regression = counted_steps(subspace.snapshots.draws), Regression(pairs.parts, subspace.noise_floor)
    count = regression.directions(cutoff)
    fit = regression.solve(rank, count)
    gaps = (a @ fit.reader.T @ fit.basis - b for a, b in _pair_blocks(subspace, steps))
    if not subspace.complete and not subspace.covers(sum(np.vdot(gap, gap) for gap in gaps)):
        # What a predicts of b may be weak among the snapshots, and so outside. Take it in exactly.
        subspace = subspace.extend(_predicted_mixing(subspace, steps, regression.axes[:count]))
        subspace = subspace.measure_outside()
        regression = Regression(_pair_blocks(subspace, steps), subspace.noise_floor)
        count = regression.directions(cutoff)
        fit = regression.solve(rank, count)
    if missing := rank - len(fit.basis):  # the cut-off left u a lower rank, so add the POD of what it misses
        rest = complement(fit.basis)
        extra = np.linalg.svd(subspace.singular_values[:, None] * rest).Vh[:missing] @ rest.T
        fit = LowRankMap(np.vstack([fit.basis, extra]), np.vstack([fit.reader, np.zeros_like(extra)]))
    return subspace, fit, count


def _predicted_mixing(subspace: Subspace, steps: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Make the matrix (N, r) that weights each snapshot by its predecessor's coordinates along `axes`."""
    mixing = np.zeros((len(subspace.weights), len(axes)))
    for starts in _start_blocks(steps):
        mixing[starts + 1] = subspace.weights[starts, None] * (subspace.coordinates[starts] @ axes.T)
    return mixing


def _pair_blocks(subspace: Subspace, steps: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the weighted rows (a, b) of the `steps` (P, T), one block at a time."""
    for starts in _start_blocks(steps):
        roots = np.sqrt(subspace.weights[starts, None])
        yield roots * subspace.coordinates[starts], roots * subspace.coordinates[starts + 1]


def _start_blocks(steps: np.ndarray) -> list[np.ndarray]:
    starts = np.flatnonzero(steps)
    return [starts[rows] for rows in row_blocks(len(starts))]
