"""Engines made of many filters, whose weights and disagreement show their error, so that it can be repaired.

Member i runs at θᵢ, a draw from a proposal q, and has the weight p(θᵢ) Ẑᵢ / q(θᵢ), where Ẑᵢ is its evidence.
A bank keeps only its latest beliefs. Its random numbers depend on the seed and the step alone, so a reader
that needs earlier ones runs the record again.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from math import isqrt
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl_rom.diagnostics.weights import log_mean_weight, normalise, resample
from ppl_rom.memory import require_memory
from ppl_rom.online.bank.members import Members
from ppl_rom.online.bank.particles import ROW
from ppl_rom.online.engine import START, FilterStep, Lost, RecentSteps, Track
from ppl_rom.online.series import Rows
from ppl_rom.program.statespace import StateSpace
from ppl_rom.results import layout

_PEAK_WORK = 2**23  # numbers that the particles of one step may hold
_GRACE = 32  # steps' allowance of work that a bank has to start with
_HISTORY_BYTES = 2**28  # a longer record is smoothed in segments
HOPELESS = 3  # attempts in which every particle fails, after which the data is refused


class Snapshot(NamedTuple):
    """The members before step `t`."""

    t: Any
    log_evidence: np.ndarray  # (members,), of all the data before it
    beliefs: Any


class BankState(NamedTuple):
    thetas: np.ndarray  # (members, parameter_dim)
    log_shares: np.ndarray  # log N(θ; 0, I) / q(θ)
    sizes: np.ndarray  # (changes, 2): from which step on each member has how many particles
    attempt: Any  # counts the proposals so far, each of which has random numbers of its own
    before: Snapshot
    now: Snapshot
    marks: tuple[Snapshot, ...] = ()  # from which `Islands` redo recent steps
    slack: Any = np.inf  # the least factor by which their checks have passed since the last of those


class Bank(ABC):
    """An `Engine`. A step's record is its effective sample size, and its members' `misfit`.

    Args:
        allowance: the mean work a step, in numbers held, beyond which particles give way to another engine.
    """

    def __init__(self, space: StateSpace, seed: int, members: Members, allowance: float) -> None:
        self.space, self.seed, self.members, self.allowance = space, seed, members, allowance

    @abstractmethod
    def _advance(self, state: BankState | None, rows: Sequence[Rows], t: int) -> tuple[BankState, float]:
        """The state after step `t` and any repair, and its effective sample size."""

    def _log_weights(self, state: BankState) -> np.ndarray:
        return state.log_shares + state.now.log_evidence

    @np.errstate(over="ignore", invalid="ignore")  # in members that have failed
    def advance(self, state: BankState | None, rows: Sequence[Rows], t: int) -> FilterStep:
        new, ess = self._advance(state, rows, t)
        before, weights = None if t == START else new.before.beliefs, normalise(self._log_weights(new))
        misfit = self.members.misfit(new.thetas, before, new.now.beliefs, self._args(rows, t), weights)
        log_evidence = _log_evidence(new) - (0 if state is None else _log_evidence(state))
        return FilterStep(new, np.array([ess, misfit]), log_evidence)

    def path(
        self, track: Track, rows: Sequence[Rows], length: int, count: int, rng: np.random.Generator
    ) -> RecentSteps:
        return self._path(track.state, rows, length, self._choose(track.state, count, rng), rng)

    def history(
        self, track: Track, rows: Sequence[Rows], count: int, rng: np.random.Generator
    ) -> Iterator[RecentSteps]:
        state = self._advance(None, rows, START)[0]
        for t in range(len(rows)):
            state = self._advance(state, rows, t)[0]
            yield self._path(state, rows, 1, self._choose(state, count, rng), rng)

    def figures(self, track: Track, rows: Sequence[Rows], rng: np.random.Generator) -> Mapping[str, Any]:
        """A shift of δ standard deviations is a divergence of δ²/2, and moves a CDF by δ/√(2π) at most."""
        ess, misfit = np.array(track.records[1:]).T
        divergence = {layout.VARIANCE_DIAGNOSTIC: 0.5 / ess + np.pi * misfit**2}
        return divergence | ({layout.WEIGHT_ESS: ess} if np.isfinite(ess).all() else {})

    def bytes_for(self, steps: int) -> float:
        return self._bytes(self.members.count if self.space.parameter_dim else 1, ROW)

    def _bytes(self, count: int, size: int) -> float:
        return (
            8 * count * (size if self.members.random else 1) * self.members.width * self.space.dtype.itemsize
        )

    def _check_affordable(self, count: int, sizes: np.ndarray, steps: int, reason: str) -> None:
        lengths = np.diff(sizes[:, 0], append=steps)
        work = count * self.members.width * sizes[:, 1]
        if self.members.random and (
            work.max() > _PEAK_WORK or work @ lengths > self.allowance * (steps + _GRACE)
        ):
            raise Lost(reason)
        require_memory(self._bytes(count, sizes[:, 1].max()), f"A bank of {count:,} filters", "Use `sample`.")

    def _args(self, rows: Sequence[Rows], t: int) -> Any:
        return self.space.args(rows[max(t, 0)])

    @np.errstate(over="ignore", invalid="ignore")
    def _moved(self, state: BankState, at: Snapshot, rows: Sequence[Rows], linked: bool = False) -> Snapshot:
        t = int(at.t)
        size = int(state.sizes[np.searchsorted(state.sizes[:, 0], t, "right") - 1, 1])
        rng = np.random.default_rng([self.seed, int(state.attempt), t - START])
        beliefs = None if t == START else at.beliefs
        beliefs, terms = self.members.move(state.thetas, beliefs, self._args(rows, t), size, rng, linked)
        return Snapshot(t + 1, at.log_evidence + terms, beliefs)

    def _run(self, state: BankState, at: Snapshot, rows: Sequence[Rows], t: int) -> BankState:
        """From `at` to the end of step `t`."""
        while at.t <= t:
            before, at = at, self._moved(state, at, rows)
            if before.beliefs is None:  # a stand-in that is never read, so that all states have one structure
                before = before._replace(beliefs=at.beliefs)
            state = self._after(state, before)
        return state._replace(before=before, now=at)

    def _after(self, state: BankState, before: Snapshot) -> BankState:
        """Called after each move from `before`."""
        return state

    def _choose(self, state: BankState, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.permutation(resample(rng, self._log_weights(state), count))

    def _path(
        self,
        state: BankState,
        rows: Sequence[Rows],
        length: int,
        chosen: np.ndarray,
        rng: np.random.Generator,
    ) -> RecentSteps:
        members, theta = self.members, state.thetas[chosen]
        if not length:
            cursor = members.draw(state.now.beliefs, chosen, rng)
            return RecentSteps(theta, None, [members.states(state.now.beliefs, chosen, cursor)], [])
        whole = length == state.now.t
        start = origin_of(len(state.thetas)) if whole else state.before
        if not members.random:  # only the chosen ones need to run
            kept, chosen = np.unique(chosen, return_inverse=True)
            state = state._replace(thetas=state.thetas[kept])
            start = Snapshot(start.t, *jax.tree.map(lambda leaf: leaf[kept], start[1:]))
        states: list[np.ndarray] = []
        noise: list[np.ndarray] = []
        for before, after in self._backwards(state, start, rows):
            if not states:
                cursor = members.draw(after.beliefs, chosen, rng)
            states.append(members.states(after.beliefs, chosen, cursor))
            args = self._args(rows, int(before.t))
            cursor, own = members.back(state.thetas, before.beliefs, after.beliefs, args, chosen, cursor, rng)
            noise.append(own)
        if whole:
            return RecentSteps(theta, noise.pop(), states[::-1], noise[::-1])
        return RecentSteps(theta, None, [members.states(start.beliefs, chosen, cursor), *states], noise)

    def _backwards(
        self, state: BankState, start: Snapshot, rows: Sequence[Rows]
    ) -> Iterator[tuple[Snapshot, Snapshot]]:
        """The linked snapshots around each move since `start`, the last first. If they don't fit in memory
        together, only the first of each segment is kept, and the segments are run again."""
        end, size = int(state.now.t), self._bytes(len(state.thetas), state.sizes[:, 1].max()) / 8
        length = max(isqrt(end), int(_HISTORY_BYTES / max(size, 1)))
        moves = end - int(start.t)
        kept = min(length, moves) + moves // length
        require_memory(kept * size, f"Smoothing {end:,} steps", "Ask for `filtered`, or use `sample`.")
        starts = [start]
        while starts[-1].t + length < end:
            at = starts[-1]
            for _ in range(length):
                at = self._moved(state, at, rows, linked=True)
            starts.append(at)
        while starts:
            segment = [starts.pop()]
            while segment[-1].t < end:
                segment.append(self._moved(state, segment[-1], rows, linked=True))
            yield from zip(segment[-2::-1], segment[:0:-1], strict=True)
            end = segment[0].t


def origin_of(count: int) -> Snapshot:
    return Snapshot(START, np.zeros(count), None)


def _log_evidence(state: BankState) -> float:
    return float(log_mean_weight(state.log_shares + state.now.log_evidence))
