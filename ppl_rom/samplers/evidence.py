"""Estimate the evidence, which is the marginal likelihood of the data, from a sampler's draws.

Each function returns the log evidence and its standard error, under their names in ``sample_stats``. Both
are NaN where the draws can't support an estimate.
"""

import numpy as np

from ppl_rom.diagnostics.chains import worst_ess
from ppl_rom.diagnostics.weights import log_mean_error, log_mean_weight, weight_ess
from ppl_rom.results import layout
from ppl_rom.samplers.job import Job
from ppl_rom.samplers.proposal import Proposal
from ppl_rom.transport import Gaussian, Target, laplace_fits
from ppl_rom.transport.quality import HostDensity

LEAST_ESS = 15  # Below this, importance sampling underestimates by far more than its standard error.
_USABLE_ERROR = 0.5  # Above this, bridge sampling's two samples barely overlap, and its error is wrong.


def evidence_stats(estimate: float = np.nan, error: float = np.nan) -> dict[str, float]:
    """Name a log evidence and its standard error as ``sample_stats`` does."""
    return {layout.LOG_EVIDENCE: estimate, layout.LOG_EVIDENCE_ERROR: error}


def importance_evidence(log_weights: np.ndarray) -> dict[str, float]:
    """Estimate the evidence as the mean of independent importance weights."""
    if weight_ess(log_weights) < LEAST_ESS:
        return evidence_stats()
    return evidence_stats(float(log_mean_weight(log_weights)), log_mean_error(log_weights))


def evidence_from_draws(job: Job, z: np.ndarray) -> dict[str, float]:
    """Estimate the log evidence and its standard error from MCMC draws z (chains * draws, dim).

    A Gaussian is fitted to the first half of each chain, and bridge sampling links the second half to it.
    """
    target, length = job.experiment.target, job.settings.draws
    early = np.tile(np.arange(length) < length // 2, job.settings.chains)
    if length < 8 or not (gaussian := _fit_gaussian(target, z[early])):
        return evidence_stats()
    return bridge_evidence(job, target, z[~early], Proposal.around(gaussian, defence=1e-300))


def bridge_evidence(job: Job, target: HostDensity, z: np.ndarray, proposal: Proposal) -> dict[str, float]:
    """Estimate the evidence Z by Meng and Wong's (1996) optimal bridge sampling.

    z (chains * draws, dim) are MCMC draws of the target π, and as many fresh draws come from the proposal q.
    With w = π / q, it iterates Z ← mean_q[w / (a w + b Z)] / mean_π[1 / (a w + b Z)], where a and b are the
    two samples' shares of their total effective size.
    """
    count = len(z)
    fresh, _ = proposal.sample(job.rng, count)
    posterior_ratio, fresh_ratio = (target.log_density(x) - proposal.log_prob(x) for x in (z, fresh))
    ess = np.fmin(worst_ess(np.asarray(posterior_ratio)[:, None], job.settings.chains), count)
    log_a, log_b = np.log([ess, count]) - np.log(ess + count)
    estimate = float(np.median(posterior_ratio))
    for _ in range(200):
        above = fresh_ratio - np.logaddexp(log_a + fresh_ratio, log_b + estimate)
        below = -np.logaddexp(log_a + posterior_ratio, log_b + estimate)
        previous, estimate = estimate, float(log_mean_weight(above) - log_mean_weight(below))
        if not np.isfinite(estimate):
            return evidence_stats()
        if abs(estimate - previous) <= 1e-8:
            break
    error = float(np.hypot(log_mean_error(above), log_mean_error(below) * np.sqrt(count / ess)))
    return evidence_stats(estimate, error) if error < _USABLE_ERROR else evidence_stats()


def _fit_gaussian(target: Target, z: np.ndarray) -> Gaussian | None:
    """Fit a Gaussian to draws z (N, dim) of the target π, by matching its gradients there.

    The covariance Σ solves Σ Cov(∇log π) Σ = Cov(z). Unlike Cov(z), that is exact for a Gaussian target from
    dim + 1 draws. With too few distinct draws, the Laplace fit is used, or None if there isn't one.
    """
    if len(np.unique(z, axis=0)) < 2 * target.dim:
        return next((fit.gaussian for fit in laplace_fits(target, z[-1:])), None)
    mean = z.mean(axis=0)
    gradients = target.value_and_grad(z)[1]
    root = np.asarray(np.linalg.qr(z - mean, mode="r"))  # Cov(z) ∝ rootᵀ root
    slope = gradients.mean(axis=0)
    _, singular_values, axes = np.linalg.svd((gradients - slope) @ root.T, full_matrices=False)
    if not singular_values.min() > 1e-6 * singular_values.max():  # A constant gradient says nothing of scale.
        return Gaussian.from_factor(mean, root.T / np.sqrt(len(z)))
    gaussian = Gaussian.from_factor(mean, root.T @ axes.T / np.sqrt(singular_values))
    return gaussian.centred_at(mean + gaussian.stretch(slope, 2))
