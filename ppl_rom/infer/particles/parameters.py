"""A proposal for static parameters θ, by SMC² with tempering.

Each θ carries a filter's unbiased evidence Ẑ. The population follows q₀^(1-β) (prior · Ẑ)^β, and is renewed
by particle Metropolis-Hastings moves.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from ppl_rom.diagnostics import weights
from ppl_rom.infer.particles.runs import Filters
from ppl_rom.infer.smc import next_step
from ppl_rom.transport.gaussian import standard_normal_log_density

_FREEDOM = 5  # of the Student-t proposals
_MAX_STAGES = 100
_MAX_MOVES = 8
_RENEWED = 0.5  # the share of the population that a stage's moves should replace


class StudentT(NamedTuple):
    mean: np.ndarray
    factor: np.ndarray  # lower triangular

    @classmethod
    def fit(cls, points: np.ndarray) -> "StudentT":
        covariance = np.atleast_2d(np.cov(points.T))
        floor = 1e-4 * np.diag(covariance) + 1e-12
        return cls(points.mean(axis=0), np.linalg.cholesky(covariance + np.diag(floor)))

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        stretch = np.sqrt(_FREEDOM / rng.chisquare(_FREEDOM, (count, 1)))
        return self.mean + stretch * rng.standard_normal((count, len(self.mean))) @ self.factor.T

    def log_density(self, points: np.ndarray) -> np.ndarray:
        dim, power = len(self.mean), (_FREEDOM + len(self.mean)) / 2
        squares = np.square(np.linalg.solve(self.factor, (points - self.mean).T)).sum(axis=0)
        log_volume = np.log(np.diag(self.factor)).sum() + dim / 2 * np.log(_FREEDOM * np.pi)
        return gammaln(power) - gammaln(_FREEDOM / 2) - log_volume - power * np.log1p(squares / _FREEDOM)


def log_weights(proposal: StudentT, thetas: np.ndarray, log_evidence: np.ndarray) -> np.ndarray:
    """log (prior · Ẑ / proposal)."""
    return log_evidence + standard_normal_log_density(thetas) - proposal.log_density(thetas)


def temper(filters: Filters, first: StudentT, particles: int) -> np.ndarray:
    """Rough draws of θ's posterior, starting from q₀ = `first`. None at all if no filter survives."""
    rng, count = filters.rng, max(256, 32 * len(first.mean))

    def weigh(thetas: np.ndarray) -> np.ndarray:
        return log_weights(first, thetas, filters.run(thetas, particles).log_evidence)

    thetas, beta = first.draw(rng, count), 0.0
    log_ratio = weigh(thetas)
    if not np.isfinite(log_ratio).any():
        return thetas[:0]
    for _ in range(_MAX_STAGES):
        step = next_step(log_ratio, 1 - beta)
        beta = 1.0 if step == 1 - beta else beta + step
        chosen = weights.resample(rng, step * log_ratio, count)
        thetas, log_ratio, renewed = thetas[chosen], log_ratio[chosen], np.zeros(count, bool)
        for move in range(_MAX_MOVES):
            fitted = StudentT.fit(thetas)
            if move % 2:  # a random walk still moves where the posterior is curved, or has several modes
                steps = rng.standard_normal(thetas.shape) @ fitted.factor.T / np.sqrt(thetas.shape[1])
                trials, log_odds = thetas + 2 ** rng.uniform(-3, 1, (count, 1)) * steps, np.zeros(count)
            else:
                trials = fitted.draw(rng, count)
                log_odds = fitted.log_density(thetas) - fitted.log_density(trials)
            trial_ratio = weigh(trials)
            log_odds += (
                beta * (trial_ratio - log_ratio) + first.log_density(trials) - first.log_density(thetas)
            )
            accepted = -rng.exponential(size=count) < log_odds
            thetas[accepted], log_ratio[accepted] = trials[accepted], trial_ratio[accepted]
            renewed |= accepted
            if renewed.mean() > _RENEWED:
                break
        if beta == 1:
            break
    return thetas
