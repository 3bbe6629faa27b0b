"""The importance proposal for static parameters: a Gaussian mixture fitted to weighted draws of them."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ppl_rom.diagnostics.weights import normalise, pick, weight_ess
from ppl_rom.transport.gaussian import standard_normal_log_density

_CENTRES = 12  # of the local components, for each size of neighbourhood
_PRIMES = np.array([n for n in range(2, 320) if all(n % k for k in range(2, n))])
MAX_PARAMETERS = len(_PRIMES)


class Mixture(NamedTuple):
    """A mixture of Gaussians, as an importance proposal for the static parameters."""

    shares: np.ndarray  # (components,)
    means: np.ndarray  # (components, dim)
    factors: np.ndarray  # (components, dim, dim), lower triangular

    @classmethod
    def around_prior(cls, dim: int) -> "Mixture":
        """Return the first proposal: N(0, I), which is about the standardised prior, and a wider Gaussian."""
        factors = np.multiply.outer([1, 2], np.eye(dim))
        return cls(np.array([0.8, 0.2]), np.zeros((2, dim)), factors)

    @classmethod
    def fit(cls, points: np.ndarray, log_weights: np.ndarray, rng: np.random.Generator) -> "Mixture":
        """Fit a proposal to weighted `points` ``(N, dim)``.

        It has a component for the whole cloud, wider ones for its tails, and local ones for separate modes
        and curved ridges. Components around the prior take half of the weight, for a mode that only later
        data will show.
        """
        dim, weights = points.shape[1], normalise(log_weights)
        mean, factor = moments(points, weights)
        widths = 1 + np.array([0.2, 1.5, 5]) / dim**0.5
        whole = cls(np.array([0.21, 0.05, 0.02]), np.tile(mean, (3, 1)), np.multiply.outer(widths, factor))
        prior = cls.around_prior(dim)
        parts = [whole, prior._replace(shares=0.5 * prior.shares)]
        whitened = np.linalg.solve(factor, (points - mean).T).T
        order = whitened[:, 0].argsort()
        for share, size in ((0.135, len(points) // 8), (0.085, max(len(points) // 32, 4 * dim))):
            picked = pick(weights[order], (rng.random() + np.arange(_CENTRES)) / _CENTRES)
            centres = whitened[order][picked, None]
            offsets = whitened - centres
            near = np.square(offsets).sum(axis=2).argsort(axis=1)[:, :size]
            means, factors = moments(points[near], normalise(log_weights[near]))
            parts.append(cls(np.full(_CENTRES, share / _CENTRES), means, (1 + 0.7 / dim**0.5) * factors))
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw by a randomly shifted Kronecker sequence: more even than independent draws, yet unbiased."""
        index, dim = np.arange(count), self.means.shape[1]
        component = pick(self.shares, (rng.random() + index) / count)
        levels = (rng.random(dim) + np.outer(index, np.sqrt(_PRIMES[:dim]))) % 1
        return self.means[component] + np.einsum("nij,nj->ni", self.factors[component], ndtri(levels))

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """The mixture's log density at `points` ``(N, dim)``."""
        means, whitening = self.means[:, None], np.linalg.inv(self.factors).mT
        whitened = (points - means) @ whitening
        log_heights = np.log(self.shares) - np.log(np.linalg.diagonal(self.factors)).sum(axis=1)
        return np.logaddexp.reduce(log_heights[:, None] + standard_normal_log_density(whitened), axis=0)


def flattened(log_weights: np.ndarray, ess: float) -> np.ndarray:
    """Temper the weights just enough to give them an ESS of `ess`, so that a fit to them moves by stages."""
    alive = np.isfinite(log_weights)
    powers = 0.7 ** np.arange(60)[:, None]
    enough = weight_ess(powers * log_weights[alive]) >= min(ess, 0.7 * alive.sum())
    return powers[enough.argmax() if enough.any() else -1] * log_weights


def moments(points: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The means and covariance factors of weighted clouds of `points` ``(..., N, dim)``.

    Where a few points have all the weight, the others' spread keeps the covariance from vanishing.
    """
    means = np.einsum("...p,...pi->...i", weights, points)
    deviations = points - means[..., None, :]
    weights = weights + np.square(weights).sum(axis=-1, keepdims=True) ** 3 / weights.shape[-1]
    covariances = (weights[..., None] * deviations).mT @ deviations
    floor = 1e-6 * np.linalg.diagonal(covariances) + 1e-24
    return means, np.linalg.cholesky(covariances + floor[..., None] * np.eye(points.shape[-1]))
