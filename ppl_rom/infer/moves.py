"""MCMC moves of a whole population, which leave the tempered density q^(1-β) π^β unchanged."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ppl_rom.infer.proposal import Proposal
from ppl_rom.infer.surrogate import Surrogate
from ppl_rom.transport.gaussian import Gaussian
from ppl_rom.transport.quality import HostDensity

MAX_MOVES = 40
_MAX_LEAPFROGS = 48
_SURROGATE_STEP = 0.25  # its steps cost no solve, so they can be short


class Population(NamedTuple):
    z: np.ndarray  # (N, dim)
    log_target: np.ndarray  # log π
    log_proposal: np.ndarray  # log q

    @property
    def log_ratio(self) -> np.ndarray:
        return self.log_target - self.log_proposal

    def tempered(self, beta: float) -> np.ndarray:
        return self.log_proposal + beta * self.log_ratio

    def take(self, indices: np.ndarray) -> "Population":
        return Population(*(field[indices] for field in self))


@dataclass
class Mover:
    """Moves a population until it forgets where it was, with the cheapest kind of move that works.

    Fresh draws from q come first. Once they are too often refused, Hamiltonian moves take over, or
    Crank-Nicolson moves where there are no gradients. Step sizes carry over from one temperature to the next.
    """

    target: HostDensity
    proposal: Proposal
    rng: np.random.Generator
    differentiable: Callable[[], bool]  # asked late, since asking traces the gradient
    surrogate: Surrogate | None = None  # steers Hamiltonian moves while it is close to π
    rugged: bool = False  # many narrow modes: no one step size fits, and no particle can forget its start
    leapfrog_step: float = 0.5
    angle: float = 0.5  # of the Crank-Nicolson rotation
    acceptance: float = 1.0  # of the last move

    def mix(
        self, population: Population, beta: float, local: bool, memory: float
    ) -> tuple[Population, float]:
        """Move until no coordinate's correlation with its start exceeds `memory`, and return it too.

        `local` insists on local moves, which reach tails that q misses.
        """
        if self.rugged:
            for _ in range(min(3 * population.z.shape[1], MAX_MOVES)):
                population = self._accept(population, *self._differential(population, beta))
            return population, 0.0
        start = population
        for _ in range(0 if local and len(self.proposal.gaussians) == 1 else MAX_MOVES):
            population = self._accept(population, *self._independent(population, beta))
            if local or self.acceptance < 0.3:
                break
            if (remembered := _memory(start, population)) < memory:
                return population, remembered
        for move in range(MAX_MOVES):
            population = self.move_locally(population, beta)
            if (remembered := _memory(start, population)) < memory and move > 0:
                break
        return population, remembered

    def move_locally(self, population: Population, beta: float) -> Population:
        frame = self._frame(population.z)
        if self.surrogate and not self.surrogate.matches(population.z, population.log_target):
            self.surrogate = None
        if self.surrogate:
            population = self._accept(population, *self._hamiltonian(population, beta, frame))
            self.surrogate = self.surrogate if self.acceptance > 0.4 else None
        elif self.leapfrog_step > 1e-3 and self.differentiable():
            population = self._accept(population, *self._hamiltonian(population, beta, frame))
            self.leapfrog_step = min(self.leapfrog_step * np.exp(1.5 * (self.acceptance - 0.75)), 1.5)
        else:
            for _ in range(10):
                population = self._accept(population, *self._crank_nicolson(population, beta, frame))
                self.angle = min(self.angle * np.exp(self.acceptance - 0.3), np.pi / 2)
        return population

    def at(self, z: np.ndarray, log_target: np.ndarray | None = None) -> Population:
        log_target = self.target.log_density(z) if log_target is None else log_target
        return Population(z, log_target, self.proposal.log_prob(z))

    def _accept(self, current: Population, proposed: Population, log_odds: np.ndarray) -> Population:
        accepted = -self.rng.standard_exponential(len(log_odds)) < log_odds
        self.acceptance = float(accepted.mean())
        return Population(
            *(np.where(accepted, new.T, old.T).T for new, old in zip(proposed, current, strict=True))
        )

    def _independent(self, current: Population, beta: float) -> tuple[Population, np.ndarray]:
        proposed = Population(*self.proposal.weigh(self.target, self.rng, len(current.z))[:3])
        return proposed, beta * (proposed.log_ratio - current.log_ratio)

    def _differential(self, current: Population, beta: float) -> tuple[Population, np.ndarray]:
        """A step along the difference of two particles, in all coordinates or in one.

        It goes the whole way, which can change mode, or any small part of it.
        """
        count, dim = current.z.shape
        first, second = current.z[self.rng.integers(count, size=(2, count))]
        axis = self.rng.integers(2 * dim, size=(count, 1))
        share = np.minimum(10 ** self.rng.uniform(-2.5, 0.7, (count, 1)), 1) * (
            (axis >= dim) | (axis == np.arange(dim))
        )
        proposed = self.at(current.z + share * (first - second))
        return proposed, proposed.tempered(beta) - current.tempered(beta)

    def _frame(self, z: np.ndarray) -> Gaussian:
        """The population's mean and spread, shrunk towards the main fit by as much as N can't resolve.

        With several modes that spread would span them all, so the fit stands.
        """
        count, dim = z.shape
        fit = self.proposal.gaussians[0] if self.proposal.gaussians else Gaussian.standard(np.zeros(dim))
        if len(self.proposal.gaussians) > 1 or count < 2 * dim:
            return fit
        u = fit.inv(z)
        covariance, shrink = np.atleast_2d(np.cov(u.T)), min(4 * dim / count, 1)
        covariance = (1 - shrink) * covariance + np.diag(shrink * np.diag(covariance) + 1e-12)
        return Gaussian.from_factor(z.mean(axis=0), fit.stretch(np.linalg.cholesky(covariance).T).T)

    def _crank_nicolson(
        self, current: Population, beta: float, frame: Gaussian
    ) -> tuple[Population, np.ndarray]:
        u = frame.inv(current.z)
        angle = self.angle * self._jitter(len(u))
        rotated = np.cos(angle) * u + np.sin(angle) * self.rng.standard_normal(u.shape)
        proposed = self.at(frame(rotated))
        return proposed, proposed.tempered(beta) - current.tempered(beta) + _energy(rotated) - _energy(u)

    def _hamiltonian(
        self, current: Population, beta: float, frame: Gaussian
    ) -> tuple[Population, np.ndarray]:
        def force(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            value, gradient = (self.surrogate or self.target).value_and_grad(z)
            if beta < 1:
                gradient = beta * gradient + (1 - beta) * self.proposal.score(z)
            return value, frame.stretch(gradient)

        z, first_momentum = current.z, self.rng.standard_normal(current.z.shape)
        usual = _SURROGATE_STEP if self.surrogate else self.leapfrog_step
        step = usual * self._jitter(len(z))
        value, push = force(z)
        reversible, momentum = np.isfinite(value), first_momentum
        with np.errstate(over="ignore", invalid="ignore"):
            for _ in range(min(int(np.ceil(2 / usual)), _MAX_LEAPFROGS)):
                momentum = momentum + step / 2 * push
                z = z + step * frame.stretch(momentum)
                value, push = force(z)
                momentum = momentum + step / 2 * push
            proposed = self.at(z, None if self.surrogate else value)
            gain = (
                proposed.tempered(beta) - current.tempered(beta) + _energy(first_momentum) - _energy(momentum)
            )
        return proposed, np.where(reversible & np.isfinite(gain), gain, -np.inf)

    def _jitter(self, count: int) -> np.ndarray:
        """Step multipliers, a few of them small, so that particles in a narrow neck or mode move too."""
        return np.where(self.rng.random(count) < 0.15, 0.2, 1)[:, None] * self.rng.uniform(
            0.6, 1.2, (count, 1)
        )


def _energy(v: np.ndarray) -> np.ndarray:
    return np.square(v).sum(axis=-1) / 2


def _memory(start: Population, now: Population) -> float:
    """The largest correlation of a coordinate, or the log density, with its start, less sampling noise."""
    first, second = (np.column_stack([p.z, p.log_target]) for p in (start, now))
    first, second = first - first.mean(axis=0), second - second.mean(axis=0)
    norms = np.sqrt(np.square(first).sum(axis=0) * np.square(second).sum(axis=0))
    correlations = (first * second).sum(axis=0) / np.maximum(norms, np.finfo(float).tiny)
    count, columns = first.shape
    noise = np.sqrt(2 * np.log(columns) / count) * (1 - correlations.max() ** 2)
    return float(correlations.max() - noise)
