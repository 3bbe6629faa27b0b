"""Choosing how many modes of the weighted POD a ROM keeps. The POD is Héas and Herzet's Proposition 2."""

import warnings
from collections.abc import Callable
from functools import cache

import numpy as np

from ppl_rom.rom.subspace.linalg import squared_lengths, tail_sums
from ppl_rom.rom.subspace.subspace import Subspace
from ppl_rom.rom.validation.folds import fold_factors, held_out_axes

DEFAULT_LOSS = 1e-3  # the share of the variance that a ROM may miss
DEFAULT_MOST = 200  # modes
NEAR_BEST = 1.1  # a squared error within this factor of the best is near it: 5% of the error
SPACING = 1.5  # the ratio between the ranks that are tried first


def resolve_rank(
    subspace: Subspace, rank: int | None, energy: float | None = None, stacklevel: int = 3
) -> tuple[Subspace, int]:
    """Choose the number of POD modes, and enlarge `subspace` until it holds them accurately. Returns both.

    The number is `rank`; or else enough to capture the share `energy` of the variance; or else enough to miss
    only the share `DEFAULT_LOSS`. `stacklevel` takes its warnings to the user's call.
    """

    def needed(grown: Subspace) -> int:
        allowed = _default_loss(grown) if energy is None else (1 - energy) * grown.total_energy
        return max(1, int(np.count_nonzero(grown.discarded() > allowed)))

    def wanted(grown: Subspace) -> int:
        if rank is not None:
            return rank
        return min(needed(grown), DEFAULT_MOST) if energy is None else needed(grown)

    subspace = subspace.resolve(wanted, guess=rank or 30)
    available = subspace.numerical_rank
    if available == 0:
        raise ValueError(
            "The snapshots differ from their centre by rounding alone: there is nothing to reduce."
        )
    if rank is not None and rank > available:
        warnings.warn(
            f"rank={rank} is above the draws' numerical rank, so the ROM has rank {available}.",
            stacklevel=stacklevel,
        )
    elif rank is None and energy is None and needed(subspace) > DEFAULT_MOST:
        warnings.warn(
            f"The spectrum falls slowly: {DEFAULT_MOST} modes miss more than {DEFAULT_LOSS:.1%} of the "
            "variance. The ROM keeps at most that many; choose with rank= or energy=.",
            stacklevel=stacklevel,
        )
    return subspace, min(wanted(subspace), available)


def _default_loss(subspace: Subspace) -> float:
    """Return the weighted squared error that a ROM of the default rank may leave.

    It is a share of the variance about the mean. Otherwise one mode would do for temperatures in kelvin.
    """
    inside = subspace.weights.sum() * subspace.spread().typical ** 2
    return DEFAULT_LOSS * (inside + subspace.outside_energy)


def default_rank(subspace: Subspace, held_out_share: Callable[[int], float] | None, highest: int) -> int:
    """Find the least rank up to `highest` that misses only 0.1% of the variance, or is near the best.

    `held_out_share(rank)` is a model's held-out squared error, as a share of the snapshots' squared norm. It
    is None for a basis alone. Where the dynamics' own error hides what more modes add, the basis still gets
    the modes that it needs, if they do no harm.
    """
    enough = _default_loss(subspace) / subspace.total_energy
    basis_shares = held_out_loss(subspace) / subspace.total_energy
    for_basis, _ = _least_good(basis_shares.item, enough, highest)
    error = cache(held_out_share or basis_shares.item)
    for_dynamics, allowed = _least_good(error, enough, highest)
    return for_basis if for_basis > for_dynamics and error(for_basis) <= allowed else for_dynamics


def _least_good(error: Callable[[int], float], enough: float, highest: int) -> tuple[int, float]:
    """Find the least rank whose error is below `enough`, or else near the best. Also give that threshold."""
    ranks = [highest]
    while ranks[0] > 1:
        ranks.insert(0, min(ranks[0] - 1, round(ranks[0] / SPACING)))
    # Errors needn't fall with the rank, so a coarse scan comes first, and bisection only within one gap.
    is_reached = any(error(rank) <= enough for rank in ranks)
    allowed = enough if is_reached else NEAR_BEST * min(map(error, ranks))
    high = next(rank for rank in ranks if error(rank) <= allowed)
    low = max(rank for rank in (0, *ranks) if rank < high)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if error(middle) <= allowed else (middle, high)
    return high, allowed


def held_out_loss(subspace: Subspace) -> np.ndarray:
    """Return POD's cross-validated squared projection error at each rank, from 0 to the subspace's size.

    Each fold's snapshots are projected on modes that were computed without them, and the errors are summed.
    """
    loss = np.full(subspace.size + 1, subspace.outside_energy)
    factors = fold_factors(subspace)
    for factor, axes in zip(factors, held_out_axes(subspace, factors), strict=True):
        by_mode = factor @ axes.T
        beyond = np.square(factor - by_mode @ axes).sum()
        loss += tail_sums(np.append(squared_lengths(by_mode.T), beyond))
    return loss
