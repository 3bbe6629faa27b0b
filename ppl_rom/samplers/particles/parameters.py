"""A proposal for static parameters θ, by SMC² with tempering.

Each θ carries a filter's unbiased evidence Ẑ. The population follows q₀^(1-β) (prior · Ẑ)^β, and is renewed
by particle Metropolis-Hastings moves.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import gammaln

from ppl_rom.device import Array, Random, either, jit, loop, namespace, on_accelerator
from ppl_rom.diagnostics import weights
from ppl_rom.samplers.particles.runs import Filters
from ppl_rom.samplers.smc import next_step
from ppl_rom.transport.gaussian import standard_normal_log_density

_FREEDOM = 5  # of the Student-t proposals
_MAX_STAGES = 100
_MAX_MOVES = 8
_RENEWED = 0.5  # the share of the population that a stage's moves should replace


class StudentT(NamedTuple):
    mean: Array
    factor: Array  # lower triangular

    @classmethod
    def fit(cls, points: Array) -> "StudentT":
        xp = namespace(points)
        covariance = xp.atleast_2d(xp.cov(points.T))
        floor = 1e-4 * xp.diag(covariance) + 1e-12
        return cls(points.mean(axis=0), xp.linalg.cholesky(covariance + xp.diag(floor)))

    def draw(self, rng: Any, count: int) -> Array:
        stretch = namespace(self.mean).sqrt(_FREEDOM / rng.chisquare(_FREEDOM, (count, 1)))
        return self.mean + stretch * rng.standard_normal((count, len(self.mean))) @ self.factor.T

    def log_density(self, points: Array) -> Array:
        xp, dim, power = namespace(points), len(self.mean), (_FREEDOM + len(self.mean)) / 2
        squares = xp.square(xp.linalg.solve(self.factor, (points - self.mean).T)).sum(axis=0)
        log_volume = xp.log(xp.diag(self.factor)).sum() + dim / 2 * np.log(_FREEDOM * np.pi)
        return gammaln(power) - gammaln(_FREEDOM / 2) - log_volume - power * xp.log1p(squares / _FREEDOM)


def log_weights(proposal: StudentT, thetas: Array, log_evidence: Array) -> Array:
    """log (prior · Ẑ / proposal)."""
    return log_evidence + standard_normal_log_density(thetas) - proposal.log_density(thetas)


def temper(filters: Filters, first: StudentT, particles: int) -> np.ndarray:
    """Rough draws of θ's posterior, starting from q₀ = `first`. None at all if no filter survives."""
    rng, space, count = filters.rng, filters.space, max(256, 32 * len(first.mean))

    def renew(args: Any, rng: Any, *rest: Any) -> tuple[Array, Array]:
        return _renew(Filters(space, args, rng), particles, *rest)

    thetas, beta = first.draw(rng, count), 0.0
    log_ratio = log_weights(first, thetas, filters.log_evidence(thetas, particles))
    if not np.isfinite(log_ratio).any():
        return thetas[:0]
    for _ in range(_MAX_STAGES):
        step = next_step(log_ratio, 1 - beta)
        beta = 1.0 if step == 1 - beta else beta + step
        chosen = weights.resample(rng, step * log_ratio, count)
        stage = first, beta, thetas[chosen], log_ratio[chosen]
        if on_accelerator():
            filters.check()
            compiled = space.kernels.once(("renew", particles), lambda: jit(renew))
            moved = jax.device_get(compiled(filters.args, Random(rng), *stage))
            thetas, log_ratio = (part.astype(np.float64) for part in moved)
        else:
            thetas, log_ratio = _renew(filters, particles, *stage)
        if beta == 1:
            break
    return thetas


def _renew(
    filters: Filters, particles: int, first: StudentT, beta: Any, thetas: Array, log_ratio: Array
) -> tuple[Array, Array]:
    """One stage's moves, in NumPy or under a JAX trace."""
    xp, rng, (count, dim) = namespace(thetas), filters.rng, thetas.shape

    def move(state: tuple[Any, Array, Array, Array]) -> tuple[Any, Array, Array, Array]:
        number, thetas, log_ratio, renewed = state
        fitted = StudentT.fit(thetas)

        def walk() -> tuple[Array, Array]:
            """It still moves where the posterior is curved, or has several modes."""
            steps = rng.standard_normal(thetas.shape) @ fitted.factor.T / np.sqrt(dim)
            return thetas + 2 ** rng.uniform(-3, 1, (count, 1)) * steps, xp.zeros(count)

        def jump() -> tuple[Array, Array]:
            trials = fitted.draw(rng, count)
            return trials, fitted.log_density(thetas) - fitted.log_density(trials)

        trials, log_odds = either(number % 2 == 1, walk, jump)
        trial_ratio = log_weights(first, trials, filters.log_evidence(trials, particles))
        log_odds += beta * (trial_ratio - log_ratio) + first.log_density(trials) - first.log_density(thetas)
        accepted = -rng.standard_exponential(count) < log_odds
        thetas, log_ratio = (
            xp.where(accepted[:, None], trials, thetas),
            xp.where(accepted, trial_ratio, log_ratio),
        )
        return number + 1, thetas, log_ratio, renewed | accepted

    start = 0, thetas, log_ratio, xp.zeros(count, bool)
    return loop(xp, lambda at: (at[0] < _MAX_MOVES) & (at[3].mean() <= _RENEWED), move, start, rng)[1:3]
