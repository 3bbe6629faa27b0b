"""MCMC moves of a whole population, which leave the tempered density q^(1-β) π^β unchanged.

Each is a function ``(stage, walk) -> walk``, in NumPy or under a JAX trace.
"""

from typing import Any, NamedTuple

import numpy as np

from ppl_rom.device import Array, either, namespace, repeat
from ppl_rom.samplers.mcmc.surrogate import Surrogate
from ppl_rom.samplers.proposal import Proposal
from ppl_rom.transport.gaussian import Gaussian
from ppl_rom.transport.quality import HostDensity

LEAST_LEAPFROG_STEP = 1e-3
_MAX_LEAPFROGS = 48


class Population(NamedTuple):
    z: Array  # (N, dim)
    log_target: Array  # log π
    log_proposal: Array  # log q

    @property
    def log_ratio(self) -> Array:
        return self.log_target - self.log_proposal

    def tempered(self, beta: Any) -> Array:
        return self.log_proposal + beta * self.log_ratio

    def take(self, indices: np.ndarray) -> "Population":
        return Population(*(field[indices] for field in self))


class Stage(NamedTuple):
    """What stays fixed from move to move."""

    target: HostDensity
    proposal: Proposal
    beta: Any
    rng: Any  # NumPy's generator, or a `device.Random`
    surrogate: Surrogate | None = None  # steers Hamiltonian moves

    def at(self, z: Array, log_target: Array = None) -> Population:
        log_target = self.target.log_density(z) if log_target is None else log_target
        return Population(z, log_target, self.proposal.log_prob(z))


class Walk(NamedTuple):
    population: Population
    step: Any  # of the leapfrog, or the angle of the Crank-Nicolson rotation
    acceptance: Any = 1.0  # of the last move
    works: Any = True  # whether this kind of move is worth going on with


def independent(stage: Stage, walk: Walk) -> Walk:
    """Fresh draws from q."""
    current = walk.population
    proposed = stage.at(stage.proposal.sample(stage.rng, len(current.z)))
    walk = _accept(stage, walk, proposed, stage.beta * (proposed.log_ratio - current.log_ratio))
    return walk._replace(works=walk.acceptance >= 0.3)


def differential(stage: Stage, walk: Walk) -> Walk:
    """A step along the difference of two particles, in all coordinates or in one.

    It goes the whole way, which can change mode, or any small part of it.
    """
    current, rng = walk.population, stage.rng
    count, dim = current.z.shape
    first, second = current.z[rng.integers(count, size=(2, count))]
    axis = rng.integers(2 * dim, size=(count, 1))
    share = (10 ** rng.uniform(-2.5, 0.7, (count, 1))).clip(max=1) * (
        (axis >= dim) | (axis == np.arange(dim))
    )
    proposed = stage.at(current.z + share * (first - second))
    return _accept(stage, walk, proposed, proposed.tempered(stage.beta) - current.tempered(stage.beta))


def crank_nicolson(stage: Stage, walk: Walk) -> Walk:
    """Ten rotations towards fresh noise, which need no gradient."""
    xp, frame = namespace(walk.population.z), _frame(stage.proposal, walk.population.z)

    def rotate(walk: Walk) -> Walk:
        current = walk.population
        u = frame.inv(current.z)
        angle = walk.step * _jitter(stage.rng, len(u))
        rotated = xp.cos(angle) * u + xp.sin(angle) * stage.rng.standard_normal(u.shape)
        proposed = stage.at(frame(rotated))
        gain = proposed.tempered(stage.beta) - current.tempered(stage.beta) + _energy(rotated) - _energy(u)
        walk = _accept(stage, walk, proposed, gain)
        return walk._replace(step=xp.minimum(walk.step * xp.exp(walk.acceptance - 0.3), np.pi / 2))

    return repeat(xp, 10, rotate, walk, stage.rng)


def hamiltonian(stage: Stage, walk: Walk) -> Walk:
    """A trajectory on the target's gradient, with a step that tunes itself; or on the surrogate's."""
    current, beta, surrogate = walk.population, stage.beta, stage.surrogate
    xp, frame = namespace(current.z), _frame(stage.proposal, current.z)

    def force(z: Array) -> tuple[Array, Array]:
        value, gradient = (surrogate or stage.target).value_and_grad(z)
        tempered = either(
            beta < 1, lambda: beta * gradient + (1 - beta) * stage.proposal.score(z), lambda: gradient
        )
        return value, frame.pull(tempered)

    def leapfrog(state: tuple[Array, ...]) -> tuple[Array, ...]:
        z, momentum, _, push = state
        momentum = momentum + step / 2 * push
        z = z + step * frame.stretch(momentum)
        value, push = force(z)
        return z, momentum + step / 2 * push, value, push

    first_momentum = stage.rng.standard_normal(current.z.shape)
    step, start = walk.step * _jitter(stage.rng, len(current.z)), force(current.z)
    count = xp.minimum(xp.ceil(2 / walk.step), _MAX_LEAPFROGS)
    z, momentum, value, _ = repeat(xp, count, leapfrog, (current.z, first_momentum, *start))
    proposed = stage.at(z, None if surrogate else value)
    gain = proposed.tempered(beta) - current.tempered(beta) + _energy(first_momentum) - _energy(momentum)
    walk = _accept(stage, walk, proposed, xp.where(xp.isfinite(start[0]), gain, -np.inf))
    if surrogate:
        return walk._replace(works=(walk.acceptance > 0.4) & surrogate.matches(*walk.population[:2]))
    tuned = xp.minimum(walk.step * xp.exp(1.5 * (walk.acceptance - 0.75)), 1.5)
    return walk._replace(step=tuned, works=tuned > LEAST_LEAPFROG_STEP)


def _accept(stage: Stage, walk: Walk, proposed: Population, log_odds: Array) -> Walk:
    xp = namespace(log_odds)
    accepted = (-stage.rng.standard_exponential(len(log_odds)) < log_odds) & (log_odds < np.inf)
    fields = (xp.where(accepted, new.T, old.T).T for new, old in zip(proposed, walk.population, strict=True))
    return walk._replace(population=Population(*fields), acceptance=accepted.mean(dtype=float))


def _frame(proposal: Proposal, z: Array) -> Gaussian:
    """The population's mean and spread, shrunk towards the main fit by as much as N can't resolve.

    With several modes that spread would span them all, so the fit stands.
    """
    xp, (count, dim) = namespace(z), z.shape
    fit = proposal.gaussians[0] if proposal.gaussians else Gaussian.standard(np.zeros(dim))
    if len(proposal.gaussians) > 1 or count < 2 * dim:
        return fit
    u = fit.inv(z)
    covariance, shrink = xp.atleast_2d(xp.cov(u.T)), min(4 * dim / count, 1)
    covariance = (1 - shrink) * covariance + xp.diag(shrink * xp.diag(covariance) + 1e-12)
    return Gaussian.from_factor(z.mean(axis=0), fit.stretch(xp.linalg.cholesky(covariance).T).T)


def _jitter(rng: Any, count: int) -> Array:
    """Step multipliers, a few of them small, so that particles in a narrow neck or mode move too."""
    short = rng.random(count) < 0.15
    return namespace(short).where(short, 0.2, 1)[:, None] * rng.uniform(0.6, 1.2, (count, 1))


def _energy(v: Array) -> Array:
    return (v**2).sum(axis=-1) / 2
