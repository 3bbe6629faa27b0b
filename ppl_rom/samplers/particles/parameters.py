"""Find a proposal for a state-space model's static parameters θ, by SMC² with tempering.

Each θ carries a particle filter's unbiased estimate Ẑ of the evidence. The population starts from a first
proposal q, and follows q^(1-β) (prior · Ẑ)^β as the inverse temperature β rises from 0 to 1. It is moved by
particle marginal Metropolis-Hastings.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ppl_rom.device import Condition, Generator, either, fusable, fused, loop, namespace
from ppl_rom.samplers.mcmc import tempering
from ppl_rom.samplers.mcmc.tempering import Population, Walk
from ppl_rom.samplers.particles.runs import Filters
from ppl_rom.samplers.proposal import StudentT
from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.types import Array, PyTree

_DEGREES = 5
_MAX_MOVES = 8
_RENEWED = 0.5  # A stage's moves go on until they have replaced this share of the population.


class ParameterProposal(NamedTuple):
    """A multivariate Student's t proposal for the static parameters: mean + factor t, for a standard t."""

    mean: Array  # (dim,)
    factor: Array  # (dim, dim), lower triangular

    @classmethod
    def fit(cls, points: Array) -> "ParameterProposal":
        """Take the location and scale from the mean and covariance of `points` (N, dim)."""
        xp = namespace(points)
        covariance = xp.atleast_2d(xp.cov(points.T))
        floor = 1e-4 * xp.diag(covariance) + 1e-12
        return cls(points.mean(axis=0), xp.linalg.cholesky(covariance + xp.diag(floor)))

    def draw(self, rng: Generator, count: int) -> Array:
        """Draw points (count, dim)."""
        scales = StudentT(len(self.mean), _DEGREES).scales(rng, count)
        return self.mean + scales * rng.standard_normal((count, len(self.mean))) @ self.factor.T

    def log_prob(self, points: Array) -> Array:
        """Return the log density at `points` (N, dim)."""
        xp = namespace(points)
        whitened = xp.linalg.solve(self.factor, (points - self.mean).T).T
        return StudentT(len(self.mean), _DEGREES).log_prob(whitened) - xp.log(xp.diag(self.factor)).sum()

    def weigh(self, thetas: Array, log_evidence: Array) -> Population:
        """Pair the parameter draws `thetas` (N, dim) with their posterior and proposal log densities.

        `log_evidence` is a particle filter's estimate at each. The result's `log_weights` are log (prior ·
        evidence / proposal).
        """
        log_target = log_evidence + standard_normal_log_density(thetas)
        return Population(thetas, log_target, self.log_prob(thetas))


def temper(filters: Filters, first: ParameterProposal, particles: int) -> np.ndarray:
    """Return rough posterior draws (N, dim) of the static parameters, by tempered SMC².

    Each likelihood is estimated by a filter of `particles` particles. Tempering starts from the proposal
    `first`. If no filter survives there, N is 0.
    """
    thetas = first.draw(filters.rng, max(256, 32 * len(first.mean)))
    population = first.weigh(thetas, filters.log_evidence(thetas, particles))
    if not np.isfinite(np.asarray(population.log_weights)).any():
        return np.asarray(thetas[:0])

    def renew(args: PyTree, rng: np.random.Generator, *rest: PyTree) -> Walk:
        return _renew(replace(filters, args=args, rng=rng), particles, *rest)

    # An accelerator compiles the function, so it reuses the first one that was made for this program.
    shared = fusable(renew, lambda: filters.space.kernels.once(("renew", particles), lambda: renew))
    move = partial(fused(shared), filters.args, filters.rng, first)
    tempered = tempering.temper(filters.rng, population, move, lambda _: filters.check())
    return np.asarray(tempered.walk.population.z)


def _renew(filters: Filters, particles: int, first: ParameterProposal, start: Walk) -> Walk:
    """Move the parameter draws by particle marginal Metropolis-Hastings, at one stage of tempering.

    Independence proposals alternate with a random walk, which still moves where the posterior is curved or
    has several modes. It stops once over half of the draws have changed, or after `_MAX_MOVES` moves.
    """
    xp, rng = namespace(start.population.z), filters.rng
    count, dim = start.population.z.shape

    def move(walk: Walk) -> Walk:
        thetas = walk.population.z
        fitted = ParameterProposal.fit(thetas)

        def random_walk() -> tuple[Array, Array]:
            steps = rng.standard_normal(thetas.shape) @ fitted.factor.T / np.sqrt(dim)
            return thetas + 2 ** rng.uniform(-3, 1, (count, 1)) * steps, xp.zeros(count)

        def jump() -> tuple[Array, Array]:
            trials = fitted.draw(rng, count)
            return trials, fitted.log_prob(thetas) - fitted.log_prob(trials)

        trials, correction = either(walk.moves % 2 == 1, random_walk, jump)
        proposed = first.weigh(trials, filters.log_evidence(trials, particles))
        return walk.accept(rng, proposed, correction)._replace(moves=walk.moves + 1)

    def unfinished(walk: Walk) -> Condition:
        renewed = (walk.population.z != start.population.z).any(axis=1)
        return (renewed.mean() <= _RENEWED) & (walk.moves < _MAX_MOVES)

    return loop(xp, unfinished, move, start, rng)
