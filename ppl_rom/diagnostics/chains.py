"""How well MCMC chains mix in their worst coordinate. Draws are ``(chains * draws, dim)``, chain by chain."""

import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

_SCREENED = 64


def worst_ess(z: np.ndarray, chains: int) -> float:
    """The smallest effective sample size (ESS) of any coordinate, from its autocorrelation.

    It is capped at the number of draws, and a coordinate that never moves counts as 1.
    """
    if len(z) < 4 * chains:
        return np.nan
    with np.errstate(all="ignore"):
        ess = effective_sample_size(_slowest(z).reshape(chains, len(z) // chains, -1))
    ess = np.where(ess < 0, len(z), np.nan_to_num(ess, nan=1))  # antithetic chains give negative values
    return float(ess.min(initial=len(z)))


def _slowest(z: np.ndarray) -> np.ndarray:
    """Keep the coordinates with the largest lag-1 autocorrelation, since thousands of ESSs take seconds."""
    if z.shape[-1] > _SCREENED:
        mean_square = z.mean(axis=0) ** 2
        autocovariance = np.einsum("nd,nd->d", z[1:], z[:-1]) / (len(z) - 1) - mean_square
        variance = np.einsum("nd,nd->d", z, z) / len(z) - mean_square
        slowest = np.argsort(autocovariance / variance)[-_SCREENED:]
        z = z[:, slowest]
    return z.astype(np.float64)


def worst_r_hat(z: np.ndarray, chains: int) -> float:
    """The largest split R-hat of any coordinate. It is near 1 when the chains agree."""
    if len(z) < 4 * chains:
        return np.nan
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(split_gelman_rubin(z.reshape(chains, -1, z.shape[-1])), nan=np.inf).max())
