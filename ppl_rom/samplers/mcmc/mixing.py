"""Which of `moves` a population makes, and for how long. Each run of one kind is one loop."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl_rom.device import Array, Random, jit_once, loop, namespace, on_accelerator
from ppl_rom.samplers.mcmc import moves
from ppl_rom.samplers.mcmc.moves import Population, Stage, Walk
from ppl_rom.samplers.mcmc.surrogate import Surrogate
from ppl_rom.samplers.proposal import Proposal
from ppl_rom.transport.quality import HostDensity

MAX_MOVES = 40
_SURROGATE_STEP = 0.25  # its steps cost no solve, so they can be short

PopulationMove = Callable[[Stage, Walk], Walk]


class _Goal(NamedTuple):
    """Move from `least` to `most` times, until the correlation with `start` is below `memory`."""

    most: int
    least: int = 0
    memory: float = -np.inf
    start: Population | None = None


class _Progress(NamedTuple):
    walk: Walk
    count: Any
    memory: Any

    def short_of(self, goal: _Goal) -> Any:
        return (self.count < goal.most) & ((self.count < goal.least) | (self.memory >= goal.memory))


@dataclass
class Mixer:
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
            goal = _Goal(min(3 * population.z.shape[1], MAX_MOVES))
            return self._run(moves.differential, population, beta, goal).walk.population, 0.0
        goal = _Goal(MAX_MOVES, 0, memory, population)
        if not local or len(self.proposal.gaussians) != 1:
            fresh = self._run(
                moves.independent, population, beta, goal._replace(most=1 if local else MAX_MOVES)
            )
            population = fresh.walk.population
            if not local and fresh.walk.works and fresh.memory < memory:
                return population, float(fresh.memory)
        end = self._move_locally(population, beta, goal._replace(least=2))
        return end.walk.population, float(end.memory)

    def explore(self, z: np.ndarray, count: int) -> Population:
        """The points z after `count` local moves on the target itself."""
        population = Stage(self.target, self.proposal, 1.0, self.rng).at(z)
        return self._move_locally(population, 1.0, _Goal(count)).walk.population

    def _move_locally(self, population: Population, beta: float, goal: _Goal) -> _Progress:
        if self.surrogate and not self.surrogate.matches(population.z, population.log_target):
            self.surrogate = None
        done = _Progress(Walk(population, 0.0), 0, np.inf)
        while done.short_of(goal):
            run = partial(self._run, population=done.walk.population, beta=beta, goal=goal, count=done.count)
            if self.surrogate:
                done = run(moves.hamiltonian, step=_SURROGATE_STEP, surrogate=self.surrogate)
                self.surrogate = self.surrogate if done.walk.works else None
            elif self.leapfrog_step > moves.LEAST_LEAPFROG_STEP and self.differentiable():
                done = run(moves.hamiltonian, step=self.leapfrog_step)
                self.leapfrog_step = done.walk.step
            else:
                done = run(moves.crank_nicolson, step=self.angle)
                self.angle = done.walk.step
        return done

    def _run(
        self,
        move: PopulationMove,
        population: Population,
        beta: float,
        goal: _Goal,
        count: int = 0,
        step: float = 0.0,
        surrogate: Surrogate | None = None,
    ) -> _Progress:
        stage = Stage(self.target, self.proposal, float(beta), self.rng, surrogate)
        done = _Progress(Walk(population, float(step)), int(count), np.inf)
        if on_accelerator():
            offset = self.target.offset
            goal = goal._replace(start=goal.start and _raised(goal.start, -offset))
            done = done._replace(walk=done.walk._replace(population=_raised(population, -offset)))
            sweep = jit_once(_sweep, static_argnums=0)
            done = jax.device_get(sweep(move, stage._replace(rng=Random(self.rng)), done, goal))
            done = done._replace(walk=done.walk._replace(population=_raised(done.walk.population, offset)))
        else:
            with np.errstate(all="ignore"):  # proposals reach far, and are then refused
                done = _sweep(move, stage, done, goal)
        self.acceptance = float(done.walk.acceptance)
        return done


def _raised(population: Population, offset: float) -> Population:
    z, log_target, log_proposal = (np.asarray(field, np.float64) for field in population)
    return Population(z, log_target + offset, log_proposal)


def _sweep(move: PopulationMove, stage: Stage, done: _Progress, goal: _Goal) -> _Progress:
    """Make one kind of move while it works, or until the goal is reached."""

    def step(done: _Progress) -> _Progress:
        walk = move(stage, done.walk)
        return _Progress(walk, done.count + 1, _memory(goal.start, walk.population) if goal.start else np.inf)

    xp = namespace(done.walk.population.z)
    return loop(xp, lambda done: done.walk.works & done.short_of(goal), step, done, stage.rng)


def _memory(start: Population, now: Population) -> Array:
    """The largest correlation of a coordinate, or the log density, with its start, less sampling noise."""
    xp = namespace(now.z)
    first, second = (xp.column_stack([p.z, p.log_target]) for p in (start, now))
    first, second = first - first.mean(axis=0), second - second.mean(axis=0)
    norms = xp.linalg.norm(first, axis=0) * xp.linalg.norm(second, axis=0)
    largest = ((first * second).sum(axis=0) / xp.maximum(norms, np.finfo(norms.dtype).tiny)).max()
    count, columns = first.shape
    return xp.nan_to_num(largest - np.sqrt(2 * np.log(columns) / count) * (1 - largest**2), nan=1.0)
