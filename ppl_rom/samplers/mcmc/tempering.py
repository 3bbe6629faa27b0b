"""Adaptive tempering: sequential Monte Carlo from a proposal q to a target π, along q^(1-β) π^β.

Particles follow that density as the inverse temperature β rises from 0 to 1, in steps that are chosen by the
effective sample size.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ppl_rom.device import Condition, Generator, namespace
from ppl_rom.diagnostics import weights
from ppl_rom.samplers.mcmc.metropolis import metropolis
from ppl_rom.types import Array, Scalar

_MAX_STAGES = 200
_KEPT_SHARE = 0.5  # Each stage keeps this share of the effective sample size.


class Population(NamedTuple):
    """N particles, with the log densities of the target π and the proposal q at each."""

    z: Array  # (N, dim)
    log_target: Array  # (N,)
    log_proposal: Array  # (N,)

    @property
    def log_weights(self) -> Array:
        """The particles' log importance weights (N,): the target's log density minus the proposal's."""
        return self.log_target - self.log_proposal


class Walk(NamedTuple):
    """The state of MCMC on a population: its particles, inverse temperature β, step sizes and progress.

    The defaults are NumPy scalars, so that a compiled loop sees the same types on every call.
    """

    population: Population
    beta: Scalar = np.float64(1)
    leapfrog_step: Scalar = np.float64(0.5)
    angle: Scalar = np.float64(0.5)  # of the Crank-Nicolson proposal
    acceptance: Scalar = np.float64(1)  # the share of particles that accepted the last proposal
    efficient: Condition = np.True_  # False once this kind of move is no longer worth repeating
    moves: Scalar = np.float64(0)  # how many have been made
    correlation: Scalar = np.float64(np.inf)  # of the particles with their positions before the moves

    def restart(self) -> "Walk":
        """Reset the count of MCMC moves and the particles' correlation with their starts; keep step sizes."""
        return self._replace(moves=np.float64(0), correlation=np.float64(np.inf))

    def accept(self, rng: Generator, proposed: Population, correction: Scalar = 0) -> "Walk":
        """Accept or reject each `proposed` particle, by Metropolis-Hastings on the tempered density.

        That density is q^(1-β) π^β, for the proposal q, the target π and the inverse temperature β.
        `correction` (N,) is the log density of proposing the reverse move, minus that of the move itself.
        """
        current = self.population
        log_odds = proposed.log_proposal - current.log_proposal + correction
        weight_gain = proposed.log_weights - current.log_weights
        log_odds += self.beta * weight_gain
        log_odds = namespace(log_odds).where(log_odds < np.inf, log_odds, -np.inf)  # overflow is rejected
        population, accepted = metropolis(
            log_odds, rng.standard_exponential(len(log_odds)), proposed, current
        )
        return self._replace(population=population, acceptance=accepted.mean(dtype=float))


class Tempered(NamedTuple):
    """The final particles of a tempered SMC run, in `walk`, with its estimate of the evidence.

    If the inverse temperature `walk.beta` is under 1, the run used up its stages before it reached the
    target.
    """

    walk: Walk
    log_evidence: float  # the log of the target's integral
    error: float  # the standard error of `log_evidence`
    stages: int
    correlation: float  # of the particles before and after a stage's moves, in the worst stage


def temper(
    rng: np.random.Generator,
    population: Population,
    move: Callable[[Walk], Walk],
    advance: Callable[[float], None],
    give_up_above: float = np.inf,
) -> Tempered:
    """Turn draws from a proposal q into draws from a target π, by sequential Monte Carlo on q^(1-β) π^β.

    Each stage raises the inverse temperature β, resamples the particles, and moves them by MCMC.

    Args:
        move: makes MCMC moves that leave q^(1-β) π^β unchanged.
        advance: is called with each stage's rise in β, to report progress.
        give_up_above: once the moves leave a higher correlation than this, the next stage goes straight to
            β = 1 and makes no moves. That saves time in a run that will be discarded anyway.
    """
    walk = Walk(population, np.float64(0))
    count = len(population.z)
    log_evidence = variance = correlation = 0.0
    ancestors, stages = np.arange(count), 0
    while walk.beta < 1 and stages < _MAX_STAGES:
        step, give_up = float(1 - walk.beta), correlation > give_up_above
        log_ratios = np.asarray(walk.population.log_weights)
        if not give_up:
            step = _next_step(log_ratios, step)
        log_weights = step * log_ratios
        log_mean = float(weights.log_mean_weight(log_weights))
        by_ancestor = np.bincount(ancestors, weights.normalise(log_weights), count)
        chosen = weights.resample(rng, log_weights, count)
        population = Population(*(field[chosen] for field in walk.population))
        walk = walk._replace(population=population, beta=walk.beta + step)  # β + (1 - β) rounds to exactly 1
        ancestors, stages = ancestors[chosen], stages + 1
        log_evidence += log_mean
        if give_up:
            break
        # An accelerator rounds β to float32, and the evidence needs the steps to add up to exactly 1.
        walk = move(walk.restart())._replace(beta=walk.beta)
        correlation = max(correlation, float(walk.correlation))
        # The weights' relative variance is also their relative mean after the stage, minus 1. That second
        # estimate can be larger, because the moves reach more of the tails.
        log_mean_after = weights.log_mean_weight(step * walk.population.log_weights)
        after = np.expm1(log_mean_after - log_mean) / count
        variance += max(weights.log_mean_error(log_weights) ** 2, min(after, 1))
        advance(step)
    # The spread of the final weight over the first ancestors also reveals moves that failed to mix.
    variance = max(variance, np.square(by_ancestor - 1 / count).sum())
    return Tempered(walk, log_evidence, np.sqrt(variance), stages, correlation)


def _next_step(log_weights: np.ndarray, remaining: float) -> float:
    """Find the rise in inverse temperature, up to `remaining`, that halves the effective sample size.

    It bisects the rise's logarithm. Particles of zero density are left out, since no step can keep them.
    """
    log_weights = log_weights[np.isfinite(log_weights)]

    def keeps_enough(step: float) -> bool:
        return bool(weights.weight_ess(step * log_weights) >= _KEPT_SHARE * len(log_weights))

    if keeps_enough(remaining):
        return remaining
    low, high = 1e-100, remaining
    for _ in range(16):
        middle = np.sqrt(low * high)
        low, high = (middle, high) if keeps_enough(middle) else (low, middle)
    return float(low)
