"""The worst coordinate's mixing, for draws ``(chains * draws, dim)`` that are stored chain by chain."""

import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin


def worst_ess(z: np.ndarray, chains: int) -> float:
    """The smallest autocorrelation ESS, capped at the number of draws. A stuck coordinate counts as 1."""
    if len(z) < 4 * chains:
        return np.nan
    with np.errstate(all="ignore"):
        ess = effective_sample_size(z.reshape(chains, -1, z.shape[-1]))
    return float(np.where(ess < 0, len(z), np.nan_to_num(ess, nan=1)).min(initial=len(z)))  # < 0: antithetic


def worst_r_hat(z: np.ndarray, chains: int) -> float:
    """The largest split R-hat."""
    if len(z) < 4 * chains:
        return np.nan
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(split_gelman_rubin(z.reshape(chains, -1, z.shape[-1])), nan=np.inf).max())
