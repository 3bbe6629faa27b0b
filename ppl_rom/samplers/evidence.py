"""Estimates of the log evidence with their standard errors, under their names in ``sample_stats``."""

from typing import Any

import numpy as np

from ppl_rom.diagnostics.chains import worst_ess
from ppl_rom.diagnostics.weights import log_mean_error, log_mean_weight, weight_ess
from ppl_rom.results import layout
from ppl_rom.samplers.job import Job
from ppl_rom.samplers.proposal import HeavyTails, Proposal
from ppl_rom.transport.gaussian import Gaussian
from ppl_rom.transport.modes.laplace import laplace_fits
from ppl_rom.transport.quality import HostDensity
from ppl_rom.transport.target import Target

LEAST_ESS = 15  # below it, importance sampling falls far shorter than its standard error shows
_USABLE_ERROR = 0.5  # beyond it a bridge's two ends barely overlap, and the error estimate itself fails


def evidence_stats(estimate: float, error: float) -> dict[str, float]:
    return {layout.LOG_EVIDENCE: estimate, layout.LOG_EVIDENCE_ERROR: error}


def importance_evidence(log_weights: np.ndarray) -> dict[str, float]:
    if weight_ess(log_weights) < LEAST_ESS:
        return evidence_stats(np.nan, np.nan)
    return evidence_stats(float(log_mean_weight(log_weights)), log_mean_error(log_weights))


def evidence_from_draws(job: Job, target: Target, z: np.ndarray) -> dict[str, float]:
    """The first half of each chain in z places a Gaussian, and the second half bridges to it."""
    early = np.tile(np.arange(job.settings.draws) < job.settings.draws // 2, job.settings.chains)
    gaussian = _place_gaussian(target, z[early]) if job.settings.draws >= 8 else None
    if gaussian is None:
        return evidence_stats(np.nan, np.nan)
    return bridge_evidence(
        job, target, z[~early], Proposal([gaussian], HeavyTails(target.dim), np.array([1, 1e-300]))
    )


def bridge_evidence(job: Job, target: HostDensity, z: np.ndarray, proposal: Proposal) -> dict[str, float]:
    """Meng and Wong's (1996) optimal bridge between the chains z and `proposal`; NaN if they can't tell."""
    chains, fresh = job.settings.chains, proposal.sample(job.rng, len(z))
    posterior_ratio, fresh_ratio = (target.log_density(x) - proposal.log_prob(x) for x in (z, fresh))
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
        return evidence_stats(np.nan, np.nan)
    error = float(np.hypot(log_mean_error(above), log_mean_error(below) * np.sqrt(count / ess)))
    return evidence_stats(estimate, error) if error < _USABLE_ERROR else evidence_stats(np.nan, np.nan)


def _place_gaussian(target: Target, z: np.ndarray) -> Gaussian | None:
    """The Σ with Σ Cov(∇log π) Σ = Cov(z): unlike Cov(z), it is exact for a Gaussian from d + 1 draws."""
    if len(np.unique(z, axis=0)) < 2 * target.dim:
        return next((fit.gaussian for fit in laplace_fits(target, z[-1:])), None)
    gradients = target.value_and_grad(z)[1]
    root: Any = np.linalg.qr(z - z.mean(axis=0), mode="r")  # Cov(z) ∝ rootᵀ root
    _, singular_values, axes = np.linalg.svd(
        (gradients - gradients.mean(axis=0)) @ root.T, full_matrices=False
    )
    if not singular_values.min() > 1e-6 * singular_values.max():  # a constant gradient says nothing of scale
        return Gaussian.from_factor(z.mean(axis=0), root.T / np.sqrt(len(z)))
    gaussian = Gaussian.from_factor(z.mean(axis=0), root.T @ axes.T / np.sqrt(singular_values))
    return Gaussian(
        gaussian.mean + gaussian.stretch(gradients.mean(axis=0), 2), gaussian.directions, gaussian.scales
    )
