"""The default rank: the least whose held-out error is small enough, or about as small as it gets."""

from collections.abc import Callable
from functools import cache

import numpy as np

from ppl_rom.rom.pod import DEFAULT_LOSS, DEFAULT_MOST, choose_rank, variance_about_mean
from ppl_rom.rom.subspace.linalg import squared_lengths
from ppl_rom.rom.subspace.subspace import Subspace
from ppl_rom.rom.validation.folds import axes_of_others, fold_factors

NEAR_BEST = 1.1  # of squared errors: 5% of the error
SPACING = 1.5  # between the ranks that are tried first


def highest_candidate(subspace: Subspace) -> int:
    """Some way past the rank that fits the draws themselves, since held-out ones need more."""
    fitting = choose_rank(subspace, None, None)
    return min(max(3 * fitting // 2, fitting + 8), subspace.numerical_rank, DEFAULT_MOST)


def default_rank(
    subspace: Subspace,
    basis_share: Callable[[int], float],
    held_out_share: Callable[[int], float],
    highest: int,
) -> int:
    """The least rank up to `highest` that misses `DEFAULT_LOSS` of the variance, or is near the best.

    `held_out_share(rank)` is a held-out squared error, as a share of the snapshots' squared norm, and
    `basis_share(rank)` is that of the basis alone. Where the dynamics' own error hides what more modes add,
    the basis still gets those that it needs, if they do no harm.
    """
    error = cache(held_out_share)
    enough = DEFAULT_LOSS * variance_about_mean(subspace) / subspace.total_energy
    for_basis, _ = _least_good(basis_share, enough, highest)
    for_dynamics, allowed = _least_good(error, enough, highest)
    return for_basis if for_basis > for_dynamics and error(for_basis) <= allowed else for_dynamics


def _least_good(error: Callable[[int], float], enough: float, highest: int) -> tuple[int, float]:
    """That rank, and the error that it had to meet."""
    ranks = [highest]
    while ranks[0] > 1:
        ranks.insert(0, min(ranks[0] - 1, round(ranks[0] / SPACING)))
    # Errors needn't fall with the rank, so a coarse scan comes first, and bisection only within one gap.
    tried = next((ranks[: at + 1] for at, rank in enumerate(ranks) if error(rank) <= enough), ranks)
    best = min(map(error, tried))
    allowed = enough if best <= enough else NEAR_BEST * best
    at = next(at for at, rank in enumerate(ranks) if error(rank) <= allowed)
    low, high = ranks[at - 1] if at else 0, ranks[at]
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if error(middle) <= allowed else (middle, high)
    return high, allowed


def held_out_loss(subspace: Subspace) -> np.ndarray:
    """The energy that POD misses of snapshots that it hasn't seen, at ranks 0, 1, 2, …"""
    loss = np.full(subspace.size + 1, subspace.outside_energy)
    factors = fold_factors(subspace)
    for factor, axes in zip(factors, axes_of_others(factors, subspace.noise_floor), strict=True):
        by_mode = factor @ axes.T
        beyond = np.square(factor - by_mode @ axes).sum()
        loss += np.cumsum(np.append(squared_lengths(by_mode.T), beyond)[::-1])[::-1]
    return loss
