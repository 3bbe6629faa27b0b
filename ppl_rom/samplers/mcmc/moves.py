"""MCMC moves of a whole population of particles, which leave the tempered density q^(1-β) π^β unchanged.

Here π is the target density, q the proposal density and β the inverse temperature. Each move is a function
``(setup, walk) -> walk`` that runs in NumPy or under a JAX trace. `setup` holds the densities, and `walk` the
particles with their step sizes.
"""

from typing import NamedTuple

import numpy as np

from ppl_rom.device import Generator, either, namespace, repeat
from ppl_rom.samplers.mcmc.metropolis import crank_nicolson, tune_angle
from ppl_rom.samplers.mcmc.surrogate import Surrogate
from ppl_rom.samplers.mcmc.tempering import Population, Walk
from ppl_rom.samplers.proposal import Proposal, refit_gaussian
from ppl_rom.transport.gaussian import Gaussian
from ppl_rom.transport.quality import HostDensity
from ppl_rom.types import Array

LEAST_LEAPFROG_STEP = 1e-3
_SURROGATE_STEP = 0.25  # Leapfrog steps on a surrogate cost no simulation, so they can be short.
_MAX_LEAPFROGS = 48


class Setup(NamedTuple):
    """What all MCMC moves of a population share: the target, the proposal and the random number generator."""

    target: HostDensity
    proposal: Proposal
    rng: Generator
    surrogate: Surrogate | None = None  # If given, Hamiltonian moves follow its gradient.

    def at(self, z: Array) -> Population:
        """Return the points z (N, dim) as particles, with the target's and the proposal's log densities."""
        return Population(z, self.target.log_density(z), self.proposal.log_prob(z))


def independent(setup: Setup, walk: Walk) -> Walk:
    """Make an independence Metropolis move: offer each particle a fresh draw from the proposal.

    The move is marked as inefficient, and so isn't repeated, if under 30% of the particles accept.
    """
    current = walk.population
    proposed = setup.at(setup.proposal.sample(setup.rng, len(current.z))[0])
    walk = walk.accept(setup.rng, proposed, current.log_proposal - proposed.log_proposal)
    return walk._replace(efficient=walk.acceptance >= 0.3)


def differential(setup: Setup, walk: Walk) -> Walk:
    """Make a differential evolution move: a step along the difference between two random particles.

    Half of the steps change one coordinate, and half change all. A step covers either the whole difference,
    which can reach another mode, or a random small part of it.
    """
    z, rng = walk.population.z, setup.rng
    count, dim = z.shape
    first, second = z[rng.integers(count, size=(2, count))]
    axis = rng.integers(2 * dim, size=(count, 1))
    changed = (axis >= dim) | (axis == np.arange(dim))
    share = 10 ** rng.uniform(-2.5, 0.7, (count, 1)).clip(max=0)
    return walk.accept(rng, setup.at(z + share * changed * (first - second)))


def pcn(setup: Setup, walk: Walk) -> Walk:
    """Take ten preconditioned Crank-Nicolson (pCN) steps about a Gaussian fit to the particles.

    They need no gradient. The step size is tuned towards 30% acceptance.
    """
    rng, frame = setup.rng, _preconditioner(setup.proposal, walk.population.z)

    def step(walk: Walk) -> Walk:
        u = frame.inv(walk.population.z)
        rotated = crank_nicolson(u, walk.angle * _jitter(rng, len(u)), rng.standard_normal(u.shape))
        walk = walk.accept(rng, setup.at(frame(rotated)), _energy(rotated) - _energy(u))
        return walk._replace(angle=tune_angle(walk.angle, walk.acceptance - 0.3))

    return repeat(namespace(walk.population.z), 10, step, walk, rng)


def hamiltonian(setup: Setup, walk: Walk) -> Walk:
    """Make one Hamiltonian Monte Carlo move, preconditioned by a Gaussian fit to the population.

    The leapfrog step is tuned towards 75% acceptance. If `setup` has a surrogate, a cheap approximation of
    the target, the trajectory follows its gradient at a fixed step, and the true target decides on
    acceptance.
    """
    z, beta, surrogate = walk.population.z, walk.beta, setup.surrogate
    xp, frame = namespace(z), _preconditioner(setup.proposal, z)

    def tempered(gradient: Array, z: Array) -> Array:
        of_proposal = (1 - beta) * setup.proposal.score(z)
        return beta * gradient + of_proposal

    def value_and_force(z: Array) -> tuple[Array, Array]:
        value, gradient = (surrogate or setup.target).value_and_grad(z)
        return value, frame.pull(either(beta < 1, lambda: tempered(gradient, z), lambda: gradient))

    def leapfrog(state: tuple) -> tuple:
        z, momentum, _, force = state
        momentum = momentum + step / 2 * force
        z = z + step * frame.stretch(momentum)
        value, force = value_and_force(z)
        return z, momentum + step / 2 * force, value, force

    size = _SURROGATE_STEP if surrogate else walk.leapfrog_step
    first_momentum = setup.rng.standard_normal(z.shape)
    step = size * _jitter(setup.rng, len(z))
    start = value_and_force(z)
    count = xp.minimum(xp.ceil(2 / size), _MAX_LEAPFROGS)
    z, momentum, value, _ = repeat(xp, count, leapfrog, (z, first_momentum, *start))
    proposed = setup.at(z) if surrogate else Population(z, value, setup.proposal.log_prob(z))
    # No trajectory can end where there is no gradient, so one that starts there can't be reversed.
    correction = xp.where(xp.isfinite(start[0]), _energy(first_momentum) - _energy(momentum), -np.inf)
    walk = walk.accept(setup.rng, proposed, correction)
    if surrogate:
        return walk._replace(efficient=(walk.acceptance > 0.4) & surrogate.matches(*walk.population[:2]))
    size = xp.minimum(size * xp.exp(1.5 * (walk.acceptance - 0.75)), 1.5)
    return walk._replace(leapfrog_step=size, efficient=size > LEAST_LEAPFROG_STEP)


def _preconditioner(proposal: Proposal, z: Array) -> Gaussian:
    """Return the Gaussian that sets the scales of local moves: the proposal's, refitted to the particles z.

    With several modes, a fit to the particles would span them all, so the main mode's Gaussian is kept.
    """
    fit = proposal.gaussians[0] if proposal.gaussians else Gaussian.standard(np.zeros(z.shape[1]))
    return fit if len(proposal.gaussians) > 1 else refit_gaussian(fit, z, shrinkage=4, floor=1e-12)


def _jitter(rng: Generator, count: int) -> Array:
    """Draw a random factor (count, 1) for each particle's step size.

    A few are small, so that particles in narrow regions move too.
    """
    short = rng.random((count, 1)) < 0.15
    return namespace(short).where(short, 0.2, 1) * rng.uniform(0.6, 1.2, (count, 1))


def _energy(v: Array) -> Array:
    return (v**2).sum(axis=-1) / 2
