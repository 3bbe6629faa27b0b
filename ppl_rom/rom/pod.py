"""Weighted POD (Proposition 2), and the rule that sets every ROM's rank."""

import warnings

import numpy as np

from ppl_rom.rom.subspace.linalg import row_blocks, squared_lengths
from ppl_rom.rom.subspace.subspace import Subspace

DEFAULT_LOSS, DEFAULT_MOST = 1e-3, 200


def choose_rank(subspace: Subspace, rank: int | None, energy: float | None) -> int:
    """The rank to keep, with `subspace` grown to resolve that many POD modes."""

    def wanted(subspace: Subspace) -> int:
        if rank is not None:
            return rank
        if energy is not None:
            return _rank_losing(subspace, (1 - energy) * subspace.total_energy)
        return min(_default_rank(subspace), DEFAULT_MOST)

    subspace.resolve(wanted, guess=rank or 30)
    available = subspace.numerical_rank
    if available == 0:
        raise ValueError(
            "The snapshots differ from their centre by rounding alone: there is nothing to reduce."
        )
    if rank is not None and rank > available:
        warnings.warn(
            f"rank={rank} is above the draws' numerical rank, so the ROM has rank {available}.", stacklevel=3
        )
    elif rank is None and energy is None and _default_rank(subspace) > DEFAULT_MOST:
        warnings.warn(
            f"The spectrum falls slowly: {DEFAULT_MOST} modes miss more than {DEFAULT_LOSS:.1%} of the "
            "variance. The ROM keeps at most that many; choose with rank= or energy=.",
            stacklevel=3,
        )
    return min(wanted(subspace), available)


def variance_about_mean(subspace: Subspace) -> float:
    """The snapshots' weighted squared distance from their mean."""
    weights, coordinates = subspace.weights, subspace.coordinates
    mean = weights @ coordinates / weights.sum()
    inside = sum(
        weights[rows] @ squared_lengths(coordinates[rows] - mean) for rows in row_blocks(len(weights))
    )
    return float(inside) + subspace.outside_energy


def _default_rank(subspace: Subspace) -> int:
    """Judged against the variance about the mean, or one mode would do for temperatures in kelvin."""
    return _rank_losing(subspace, DEFAULT_LOSS * variance_about_mean(subspace))


def _rank_losing(subspace: Subspace, allowed: float) -> int:
    return max(1, int(np.count_nonzero(subspace.discarded() > allowed)))


def resolve_rank(subspace: Subspace, rank: int | None, energy: float | None = None) -> tuple[Subspace, int]:
    """Return the subspace grown to resolve the POD modes that are kept, and their number."""
    return subspace, choose_rank(subspace, rank, energy)
