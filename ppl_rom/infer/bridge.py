"""The evidence from posterior draws, by bridge sampling (Meng and Wong, 1996)."""

import numpy as np

from ppl_rom.diagnostics.chains import worst_ess
from ppl_rom.diagnostics.weights import log_mean_error, log_mean_weight
from ppl_rom.transport.gaussian import Gaussian
from ppl_rom.transport.laplace import laplace_fits
from ppl_rom.transport.target import Target

_USABLE_ERROR = 0.5  # beyond this the two densities barely overlap, and the error estimate itself fails


def bridge_evidence(
    target: Target, z: np.ndarray, gradients: np.ndarray, chains: int, rng: np.random.Generator
) -> tuple[float, float]:
    """log ∫target and its standard error, or NaN for both if the draws ``(chains * draws, dim)`` can't tell.

    The first half of each chain places a Gaussian, and the second half bridges to it.
    """
    early = np.tile(np.arange(len(z) // chains) < len(z) // chains // 2, chains)
    gaussian = _place_gaussian(target, z[early], gradients[early]) if early.sum() >= 4 * chains else None
    if gaussian is None:
        return np.nan, np.nan
    fresh = gaussian(rng.standard_normal(z.shape))
    posterior_ratio, fresh_ratio = (target.log_density(x) - gaussian.log_prob(x) for x in (z[~early], fresh))
    count = len(posterior_ratio)
    ess = np.fmin(worst_ess(posterior_ratio[:, None], chains), count)
    log_shares = np.log([ess, len(fresh)]) - np.log(ess + len(fresh))
    estimate = float(np.median(posterior_ratio))
    for _ in range(200):
        above = fresh_ratio - np.logaddexp(log_shares[0] + fresh_ratio, log_shares[1] + estimate)
        below = -np.logaddexp(log_shares[0] + posterior_ratio, log_shares[1] + estimate)
        previous, estimate = estimate, float(log_mean_weight(above) - log_mean_weight(below))
        if not abs(estimate - previous) > 1e-8:
            break
    if not np.isfinite(estimate):
        return np.nan, np.nan
    error = float(np.hypot(log_mean_error(above), log_mean_error(below) * np.sqrt(count / ess)))
    return (estimate, error) if error < _USABLE_ERROR else (np.nan, np.nan)


def _place_gaussian(target: Target, z: np.ndarray, gradients: np.ndarray) -> Gaussian | None:
    """The Σ with Σ Cov(∇log π) Σ = Cov(z): unlike Cov(z), it is exact for a Gaussian from d + 1 draws."""
    if len(np.unique(z, axis=0)) < 2 * target.dim:
        return next((fit.gaussian for fit in laplace_fits(target, z[-1:])), None)
    root = np.linalg.qr(z - z.mean(axis=0), mode="r")  # Cov(z) ∝ rootᵀ root
    _, singular_values, axes = np.linalg.svd(
        (gradients - gradients.mean(axis=0)) @ root.T, full_matrices=False
    )
    if not singular_values.min() > 1e-6 * singular_values.max():  # a constant gradient says nothing of scale
        return Gaussian.from_factor(z.mean(axis=0), root.T / np.sqrt(len(z)))
    gaussian = Gaussian.from_factor(z.mean(axis=0), root.T @ axes.T / np.sqrt(singular_values))
    return Gaussian(
        gaussian.mean + gaussian.stretch(gradients.mean(axis=0), 2), gaussian.directions, gaussian.scales
    )
