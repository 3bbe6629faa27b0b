"""Choose which kind of MCMC move a population of particles makes, and how many times."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ppl_rom.device import Condition, fused, loop, namespace
from ppl_rom.samplers.mcmc import moves
from ppl_rom.samplers.mcmc.tempering import Population, Walk
from ppl_rom.types import Array

PopulationMove = Callable[[moves.Setup, Walk], Walk]

_MAX_MOVES = 40
_CORRELATION, _FINAL_CORRELATION = 0.3, 0.15  # allowed after a stage's moves, and after the last stage's


class _Goal(NamedTuple):
    """When to stop making MCMC moves on a population of particles.

    Between `least` and `most` moves are made. They stop once the particles' correlation with their values at
    the `start` is under `correlation`.
    """

    most: int
    least: int = 0
    correlation: float = -np.inf
    start: Array | None = None  # as `_standardise` gives it

    def unmet(self, walk: Walk) -> Condition:
        wanted = (walk.moves < self.least) | (walk.correlation >= self.correlation)
        return wanted & (walk.moves < self.most)


@dataclass
class Mixer:
    """Applies MCMC to particles until they decorrelate from their starts, by the cheapest move that works.

    Independent draws from the proposal come first. Once those are too often rejected, Hamiltonian moves take
    over, or Crank-Nicolson moves where there are no gradients.

    Attributes:
        differentiable: says whether the target has a gradient. It is called late, since that traces one.
        rugged: True for a target with many narrow modes. No one step size fits those, and no particle can
            forget its start, so a fixed number of differential evolution moves is made.
    """

    setup: moves.Setup
    differentiable: Callable[[], bool] = lambda: True
    rugged: bool = False

    def mix(self, walk: Walk, local: bool) -> Walk:
        """Make the MCMC moves of one tempering stage, on the particles in `walk`.

        Independence moves may be enough. `local` insists on Hamiltonian or Crank-Nicolson moves, which reach
        tails that the proposal misses.
        """
        if self.rugged:
            goal = _Goal(min(3 * self.setup.target.dim, _MAX_MOVES))
            return self._run(moves.differential, walk, goal)._replace(correlation=0.0)
        correlation = _CORRELATION if walk.beta < 1 else _FINAL_CORRELATION
        goal = _Goal(_MAX_MOVES, 0, correlation, _standardise(walk.population))
        if not local:
            walk = self._run(moves.independent, walk, goal)
            if walk.efficient and walk.correlation < correlation:
                return walk
        elif len(self.setup.proposal.gaussians) != 1:  # Only independent draws cross between modes.
            walk = self._run(moves.independent, walk, goal._replace(most=1))
        return self._move_locally(walk.restart(), goal._replace(least=2))

    def explore(self, z: Array, count: int) -> Walk:
        """Make `count` Hamiltonian or Crank-Nicolson moves on the untempered target, from z (N, dim)."""
        return self._move_locally(Walk(self.setup.at(z)), _Goal(count))

    def _move_locally(self, walk: Walk, goal: _Goal) -> Walk:
        """Make Hamiltonian moves until `goal` is met, or Crank-Nicolson moves if no gradient is of use.

        The surrogate, a cheap approximation that supplies gradients, is dropped for good once it stops
        matching the target or too few of its moves are accepted.
        """
        if self.setup.surrogate and not self.setup.surrogate.matches(*walk.population[:2]):
            self.setup = self.setup._replace(surrogate=None)
        while goal.unmet(walk):
            smooth = walk.leapfrog_step > moves.LEAST_LEAPFROG_STEP
            guided = self.setup.surrogate or (smooth and self.differentiable())
            walk = self._run(moves.hamiltonian if guided else moves.pcn, walk, goal)
            if not walk.efficient:
                self.setup = self.setup._replace(surrogate=None)
        return walk

    def _run(self, move: PopulationMove, walk: Walk, goal: _Goal) -> Walk:
        """Repeat one kind of MCMC move until `goal` is met or it turns inefficient, compiled if it can be."""
        offset = self.setup.target.offset  # A traced target's log density is lower by this.
        walk = _shift(walk._replace(efficient=np.True_), -offset)
        return _shift(fused(_repeat_move, static=(0,))(move, self.setup, walk, goal), offset)


def _shift(walk: Walk, offset: float) -> Walk:
    z, log_target, log_proposal = walk.population
    return walk._replace(population=Population(z, log_target + offset, log_proposal))


def _repeat_move(move: PopulationMove, setup: moves.Setup, walk: Walk, goal: _Goal) -> Walk:
    """Repeat one kind of MCMC move on the particles, until `goal` is met or it stops being efficient."""

    def step(walk: Walk) -> Walk:
        walk = move(setup, walk)._replace(moves=walk.moves + 1)
        return walk if goal.start is None else walk._replace(correlation=_correlation(goal.start, walk))

    xp = namespace(walk.population.z)
    return loop(xp, lambda walk: walk.efficient & goal.unmet(walk), step, walk, setup.rng)


def _standardise(population: Population) -> Array:
    """Stack the particles' coordinates and log target density as centred unit-length columns (N, dim + 1)."""
    xp = namespace(population.z)
    columns = xp.column_stack([population.z, population.log_target])
    columns = columns - columns.mean(axis=0)
    return columns / xp.maximum(xp.linalg.norm(columns, axis=0), np.finfo(columns.dtype).tiny)


def _correlation(start: Array, walk: Walk) -> Array:
    """Measure how correlated the particles still are with their values before the MCMC moves.

    `start` holds those values, standardised. The result is the largest correlation of any coordinate or of
    the log target density, less what chance would give. By chance alone, the largest of m correlations over N
    particles is about √(2 log(m) / N).
    """
    largest = (start * _standardise(walk.population)).sum(axis=0).max()
    chance = np.sqrt(2 * np.log(start.shape[1]) / len(start))
    return namespace(largest).nan_to_num(largest - chance * (1 - largest**2), nan=1.0)
