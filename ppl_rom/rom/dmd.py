"""Optimal low-rank DMD (31): u = p pᵀ b a⁺, for a given cut-off of the pseudo-inverse."""

from dataclasses import dataclass

import numpy as np

from ppl_rom.results.read import Draws
from ppl_rom.rom.linalg import compress_rows
from ppl_rom.rom.subspace import Subspace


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

    def directions(self, cutoff: float) -> int:
        threshold = max(cutoff * self.singular_values.max(initial=0), self._floor)
        return int(np.count_nonzero(self.singular_values > threshold))

    def solve(self, rank: int, cutoff: float) -> LowRankMap:
        """The best map of at most that rank. Its basis is in the coordinates of b."""
        count = self.directions(cutoff)
        left, strengths, basis = np.linalg.svd(self.explained[:count], full_matrices=False)
        reader = ((left * strengths)[:, :rank].T / self.singular_values[:count]) @ self.axes[:count]
        return LowRankMap(basis[:rank], reader, cutoff, count)


def fit_dmd(subspace: Subspace, rank: int, cutoff: float) -> LowRankMap:
    """The rank-`rank` map. Singular values of a below `cutoff` times the largest are left out."""
    starts = pair_starts(subspace.snapshots.draws)
    fit = _regression(subspace, starts).solve(rank, cutoff)

    if not subspace.complete:
        a, b = weighted_pairs(subspace, starts)
        residual = np.square(b - (a @ fit.reader.T) @ fit.basis).sum()
        if not subspace.covers(residual):
            # What a predicts of b may be weak among the snapshots, and so outside. Take it in exactly.
            regression = Regression(a, b, subspace.noise_floor)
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


def weighted_pairs(subspace: Subspace, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    roots = np.sqrt(subspace.weights[starts, None])
    return roots * subspace.coordinates[starts], roots * subspace.coordinates[starts + 1]


def _regression(subspace: Subspace, starts: np.ndarray) -> Regression:
    return Regression(*weighted_pairs(subspace, starts), subspace.noise_floor)


def _padded(fit: LowRankMap, subspace: Subspace, rank: int) -> LowRankMap:
    """Where the cut-off leaves u a lower rank, fill the basis with the POD of what it misses."""
    missing = rank - len(fit.basis)
    if missing == 0:
        return fit
    complement = np.linalg.qr(fit.basis.T, mode="complete")[0][:, len(fit.basis) :]
    extra = np.linalg.svd(subspace.singular_values[:, None] * complement)[2][:missing] @ complement.T
    reader = np.vstack([fit.reader, np.zeros_like(extra)])
    return LowRankMap(np.vstack([fit.basis, extra]), reader, fit.cutoff, fit.directions)
