"""Kullback-Leibler divergences of Gaussians, and the paper's Proposition 1 in closed form."""

from typing import NamedTuple

import numpy as np


class Moments(NamedTuple):
    """The mean and covariance of a Gaussian in d dimensions."""

    mean: np.ndarray  # (d,)
    covariance: np.ndarray  # (d, d)


def gaussian_kl(p: Moments, q: Moments) -> float:
    """The Kullback-Leibler divergence of two Gaussians, KL(p ‖ q) = E_p[log p - log q]."""
    root_p, root_q = np.linalg.cholesky(p.covariance), np.linalg.cholesky(q.covariance)
    whitened = np.linalg.solve(root_q, np.column_stack([root_p, np.subtract(p.mean, q.mean)]))
    log_ratio = np.log(np.diag(root_q) / np.diag(root_p)).sum()
    return float((np.square(whitened).sum() - len(root_p)) / 2 + log_ratio)


def observed(x: Moments, sensors: np.ndarray, noise_covariance: np.ndarray) -> Moments:
    """The Gaussian distribution of the readings y = sensors x + noise."""
    return Moments(sensors @ x.mean, sensors @ x.covariance @ sensors.T + noise_covariance)


def enhanced_prior(
    truth: Moments, prior: Moments, sensors: np.ndarray, noise_covariance: np.ndarray
) -> Moments:
    """The posterior under `prior`, averaged over the readings of states drawn from `truth`.

    It is what a ROM's draws sample: Héas and Herzet's data-enhanced surrogate (7). Their Proposition 1 is
    KL(truth ‖ enhanced) ≤ KL(truth ‖ prior) - KL(observed(truth) ‖ observed(prior)).
    """
    actual, expected = observed(truth, sensors, noise_covariance), observed(prior, sensors, noise_covariance)
    gain = np.linalg.solve(expected.covariance, sensors @ prior.covariance).T
    covariance = prior.covariance + gain @ (actual.covariance - expected.covariance) @ gain.T
    return Moments(prior.mean + gain @ (actual.mean - expected.mean), covariance)
