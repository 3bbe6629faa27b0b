"""How many modes of the weighted POD (Héas and Herzet, Proposition 2) to keep, judged on all the draws."""

import warnings

import numpy as np

from ppl_rom.rom.subspace.subspace import Subspace

DEFAULT_LOSS = 1e-3  # the share of the variance that a ROM may miss
DEFAULT_MOST = 200  # modes


def resolve_rank(subspace: Subspace, rank: int | None, energy: float | None = None) -> tuple[Subspace, int]:
    """Return the subspace grown to resolve the POD modes that are kept, and their number.

    That is `rank`; or else enough to capture the share `energy`; or else enough to miss only `DEFAULT_LOSS`.
    """

    def wanted(grown: Subspace) -> int:
        if rank is not None:
            return rank
        if energy is not None:
            return _rank_losing(grown, (1 - energy) * grown.total_energy)
        return min(_rank_losing(grown, default_loss(grown)), DEFAULT_MOST)

    subspace = subspace.resolve(wanted, guess=rank or 30)
    count, available = wanted(subspace), subspace.numerical_rank
    if available == 0:
        raise ValueError(
            "The snapshots differ from their centre by rounding alone: there is nothing to reduce."
        )
    if rank is not None and rank > available:
        warnings.warn(
            f"rank={rank} is above the draws' numerical rank, so the ROM has rank {available}.", stacklevel=4
        )
    elif rank is None and energy is None and _rank_losing(subspace, default_loss(subspace)) > DEFAULT_MOST:
        warnings.warn(
            f"The spectrum falls slowly: {DEFAULT_MOST} modes miss more than {DEFAULT_LOSS:.1%} of the "
            "variance. The ROM keeps at most that many; choose with rank= or energy=.",
            stacklevel=4,
        )
    return subspace, min(count, available)


def default_loss(subspace: Subspace) -> float:
    """Give the energy that a ROM of the default rank may miss.

    It is a share of the variance about the mean. Otherwise one mode would do for temperatures in kelvin.
    """
    inside = subspace.weights.sum() * subspace.spread().typical ** 2
    return DEFAULT_LOSS * (inside + subspace.outside_energy)


def _rank_losing(subspace: Subspace, allowed: float) -> int:
    return max(1, int(np.count_nonzero(subspace.discarded() > allowed)))
