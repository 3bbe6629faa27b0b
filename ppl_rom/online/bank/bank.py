"""A *bank* is many filters run side by side. Their weights and disagreement show when it needs repair.

Filter i, called a *member*, runs at static parameters θᵢ drawn from a proposal q. Its importance weight is
p(θᵢ) Ẑᵢ / q(θᵢ), where p is the prior and Ẑᵢ is the filter's estimate of the evidence.

A bank keeps only the latest filtering distributions, called *beliefs*. Its random numbers depend on the seed
and the step alone, so it can get earlier ones back by filtering the data again.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from math import isqrt
from typing import NamedTuple

import jax
import numpy as np

from ppl_rom.diagnostics.weights import log_mean_weight, normalise, resample
from ppl_rom.memory import require_memory
from ppl_rom.online.bank.members import BankMove, Members
from ppl_rom.online.bank.particles import ROW
from ppl_rom.online.engine import START, Engine, Lost, RecentSteps
from ppl_rom.results import layout
from ppl_rom.types import Arrays, PyTree

_PEAK_WORK = 2**23  # numbers that the particles of one step may hold
_GRACE = 32  # the work budget starts with credit for this many steps
_HISTORY_BYTES = 2**28  # a longer record is smoothed in segments
_WORKING_COPIES = 8  # of the filtering distributions, which one step holds at once
HOPELESS = 3  # attempts in which every particle fails, after which the data is refused


class Snapshot(NamedTuple):
    """The log evidence and the filtering distribution of each of many filters, just before time step `t`."""

    t: int
    log_evidence: np.ndarray  # (members,), of all the data before it
    beliefs: PyTree


class BankState(NamedTuple):
    """All that a weighted set of filters needs to go on to the next step.

    Saved files hold its arrays in the order of these fields.
    """

    thetas: np.ndarray  # (members, parameter_dim)
    log_shares: np.ndarray  # log (prior / proposal), N(θ; 0, I) / q(θ), at each filter's parameters θ
    sizes: np.ndarray  # (changes, 2): rows of (first step, particles in each filter from then on)
    attempt: int  # counts the proposals so far, each of which has random numbers of its own
    before: Snapshot
    now: Snapshot
    marks: tuple[Snapshot, ...] = ()  # checkpoints, from which `Islands` reruns recent steps
    slack: float = np.inf  # the least factor by which the ESS checks have passed since the last checkpoint

    @property
    def origin(self) -> Snapshot:
        """A snapshot of the filters before the initial state is drawn, from which they can be run again."""
        return Snapshot(START, np.zeros(len(self.thetas)), None)

    @property
    def log_weights(self) -> np.ndarray:
        """The filters' log importance weights. The mean of the weights estimates the evidence."""
        return self.log_shares + self.now.log_evidence

    def size_at(self, t: int | np.ndarray) -> np.ndarray:
        """The number of particles that each filter has at time step `t`."""
        return self.sizes[np.searchsorted(self.sizes[:, 0], t, "right") - 1, 1]


@dataclass
class Bank(Engine):
    """The base class of online filters that consist of many importance-weighted filters run side by side.

    `members` gives their kind, Gaussian or particle. For each step this records the effective sample size,
    and how far a Gaussian approximation is off in probability (its `misfit`).
    """

    members: Members
    allowance: float = 0  # the mean work a step, in numbers held, beyond which particles are given up

    @abstractmethod
    def _advance(self, state: BankState | None, t: int) -> tuple[BankState, float]:
        """Assimilate step `t`, and repair the filters if need be. Returns their new state and the ESS."""

    def _log_weights(self, state: BankState) -> np.ndarray:
        """The log weights by which posterior draws are shared out among the filters."""
        return state.log_weights

    def _mark(self, state: BankState, before: Snapshot) -> BankState:
        """A hook called after each step, with which a subclass may keep `before` as a checkpoint."""
        return state

    @np.errstate(over="ignore", invalid="ignore")  # in members that have failed
    def advance(self, state: BankState | None, t: int) -> tuple[BankState, np.ndarray, float]:
        new, ess = self._advance(state, t)
        weights = normalise(self._log_weights(new))
        misfit = self.members.misfit(self._move_from(new, new.before), new.now.beliefs, weights)
        earlier = 0 if state is None else log_mean_weight(state.log_weights)
        return new, np.array([ess, misfit]), float(log_mean_weight(new.log_weights) - earlier)

    def path(self, length: int, count: int, rng: np.random.Generator) -> RecentSteps:
        return self._path(self.state, length, self._choose(self.state, count, rng), rng)

    def history(self, count: int, rng: np.random.Generator) -> Iterator[RecentSteps]:
        state = self._advance(None, START)[0]
        for t in range(len(self.rows)):
            state = self._advance(state, t)[0]
            yield self._path(state, 1, self._choose(state, count, rng), rng)

    def figures(self, rng: np.random.Generator) -> Arrays:
        ess, misfit = np.array(self.records[1:]).T
        # A shift of δ standard deviations is a divergence of δ²/2, and moves a CDF by δ/√(2π) at most.
        divergence = {layout.VARIANCE_DIAGNOSTIC: 0.5 / ess + np.pi * misfit**2}
        return divergence | ({layout.WEIGHT_ESS: ess} if np.isfinite(ess).all() else {})

    def bytes_for(self, steps: int) -> float:
        return self._bytes(self.members.count if self.space.parameter_dim else 1, ROW)

    def _bytes(self, count: int, size: int) -> float:
        """Estimate the working memory of `count` filters, with `size` particles each if they have any."""
        points = size if self.members.random else 1
        return _WORKING_COPIES * count * points * self.members.width * self.space.dtype.itemsize

    def _check_memory(self, count: int, size: int) -> None:
        require_memory(self._bytes(count, size), f"A bank of {count:,} filters", "Use `sample`.")

    def _check_affordable(self, count: int, sizes: np.ndarray, steps: int, reason: str) -> None:
        """Raise `Lost(reason)` if running `count` particle filters for `steps` steps is too much work.

        Each row of `sizes` is a step, and the number of particles in a filter from that step on. Memory is
        checked too, for any kind of filter.
        """
        work = count * self.members.width * sizes[:, 1]
        total = work @ np.diff(sizes[:, 0], append=steps)
        if self.members.random and (work.max() > _PEAK_WORK or total > self.allowance * (steps + _GRACE)):
            raise Lost(reason)
        self._check_memory(count, sizes[:, 1].max())

    def _move_from(self, state: BankState, at: Snapshot) -> BankMove:
        """Gather the filters' inputs for the step after `at`, with the same random numbers on every call."""
        t = int(at.t)
        rng = np.random.default_rng([self.seed, int(state.attempt), t - START])
        return BankMove(state.thetas, None if t == START else at.beliefs, self.args(t), rng)

    @np.errstate(over="ignore", invalid="ignore")
    def _next(self, state: BankState, at: Snapshot, linked: bool = False) -> Snapshot:
        """Advance all the filters one step from `at`. If `linked`, keep what backward sampling needs."""
        beliefs, terms = self.members.advance(self._move_from(state, at), int(state.size_at(at.t)), linked)
        return Snapshot(int(at.t) + 1, at.log_evidence + terms, beliefs)

    def _run(self, state: BankState, at: Snapshot, t: int) -> BankState:
        """Run all the filters from the snapshot `at` to the end of step `t`."""
        while at.t <= t:
            before, at = at, self._next(state, at)
            if before.beliefs is None:  # a stand-in that is never read, so that all states have one structure
                before = before._replace(beliefs=at.beliefs)
            state = self._mark(state, before)
        return state._replace(before=before, now=at)

    def _choose(self, state: BankState, count: int, rng: np.random.Generator) -> np.ndarray:
        """Choose a filter for each of `count` draws, in proportion to the filters' weights."""
        return rng.permutation(resample(rng, self._log_weights(state), count))

    def _path(
        self, state: BankState, length: int, chosen: np.ndarray, rng: np.random.Generator
    ) -> RecentSteps:
        """Sample the last `length` steps backwards, once from each filter whose index is in `chosen`."""
        members, theta, last = self.members, state.thetas[chosen], state.now.beliefs
        if not length:
            return RecentSteps(theta, None, [members.states(last, members.draw(last, chosen, rng))], [])
        whole = length == state.now.t
        start = state.origin if whole else state.before
        if not members.random:  # only the chosen ones need to run
            kept, chosen = np.unique(chosen, return_inverse=True)
            state = state._replace(thetas=state.thetas[kept])
            start = Snapshot(start.t, *jax.tree.map(lambda leaf: leaf[kept], start[1:]))
        states: list[np.ndarray] = []
        noise = []
        for before, after in self._backwards(state, start):
            if not states:
                picks = members.draw(after.beliefs, chosen, rng)
            states.append(members.states(after.beliefs, picks))
            move = BankMove(state.thetas, before.beliefs, self.args(before.t), rng)
            picks, own = members.back(move, after.beliefs, picks)
            noise.append(own)
        if whole:
            return RecentSteps(theta, noise.pop(), states[::-1], noise[::-1])
        return RecentSteps(theta, None, [members.states(start.beliefs, picks), *states], noise)

    def _backwards(self, state: BankState, start: Snapshot) -> Iterator[tuple[Snapshot, Snapshot]]:
        """Rerun the filters from `start`, and yield their snapshots before and after each step, last first.

        The snapshots keep what backward sampling needs. If they don't fit in memory together, only the first
        of each segment of steps is kept, and the segments are run again.
        """
        end = int(state.now.t)
        size = self._bytes(len(state.thetas), state.sizes[:, 1].max()) / _WORKING_COPIES
        length = max(isqrt(end), int(_HISTORY_BYTES / max(size, 1)))
        moves = end - int(start.t)
        kept = min(length, moves) + moves // length
        require_memory(kept * size, f"Smoothing {end:,} steps", "Ask for `filtered`, or use `sample`.")

        def run(at: Snapshot, stop: int) -> Iterator[Snapshot]:
            yield at
            while at.t < stop:
                at = self._next(state, at, linked=True)
                yield at

        last_start = end - 1 - (moves - 1) % length
        for first in reversed(list(islice(run(start, last_start), 0, None, length))):
            yield from reversed(list(pairwise(run(first, min(first.t + length, end)))))

    def _start(
        self, thetas: np.ndarray, log_shares: np.ndarray, size: int, attempt: int, t: int
    ) -> BankState:
        """Start a new filter at each row of parameters `thetas`, and run them all through step `t`.

        `log_shares` is the log of prior over proposal density at each row, `size` the number of particles in
        a filter, and `attempt` picks the random numbers.
        """
        origin = Snapshot(START, np.zeros(len(thetas)), None)
        state = BankState(thetas, log_shares, np.array([[START, size]]), attempt, origin, origin)
        return self._run(state, origin, t)
