"""The base of an `Assimilator`'s filters, which are called its engines.

A program's chain makes one *move* for each step of the data, and a first move that draws the first state.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

import numpy as np

from ppl_rom.memory import require_memory
from ppl_rom.online.series import Rows
from ppl_rom.program.statespace import ChainArgs, StateSpace
from ppl_rom.types import Array, Arrays, PyTree

START = -1  # the number of the chain's first move, which comes before step 0

_ZERO_DENSITY = (
    "the model gives it a zero or NaN density. Check that it lies in its distribution's support, and that "
    "the inputs and the simulator are finite."
)


class Lost(Exception):
    """An engine failed its checks and can't repair itself. The message says why."""


class RecentSteps(NamedTuple):
    """Joint draws of the last few steps. Each array starts with the axis of draws."""

    theta: Array  # the static parameters
    first: Array | None  # the first move's noise, if the steps reach back to it
    states: Sequence[Array]  # before each step, and after the last
    noise: Sequence[Array]  # of each step


@dataclass
class Engine(ABC):
    """One filter, and how far it has come along an experiment's data. Any method may raise `Lost`."""

    name: str
    space: StateSpace
    rows: list[Rows]  # each step's data, to which the Assimilator appends
    seed: int
    _: KW_ONLY
    state: PyTree = None  # what the next step needs
    # These have an entry for the first move, and then one for each step.
    records: list[PyTree] = field(default_factory=list)  # arrays whose shapes stay the same
    log_evidence: list[float] = field(default_factory=list)  # log p(the step's data | earlier data)

    def follow(self) -> None:
        """Assimilate the steps that are new in `rows`. Nothing changes unless all of them succeed."""
        steps = range(len(self.records) + START, len(self.rows))
        require_memory(
            self.bytes_for(len(steps)),
            f"Filtering {steps.stop - max(steps.start, 0):,} step(s) of this program",
            "Reduce its state, for instance with a ROM, or use `sample`.",
        )
        state, records, log_evidence = self.state, [], []
        for t in steps:
            state, record, term = self.advance(state, t)
            records.append(record)
            log_evidence.append(term)
        self.state = state
        self.records += records
        self.log_evidence += log_evidence

    def args(self, t: int) -> ChainArgs:
        """The chain's arguments for move `t`. The first move takes those of step 0."""
        return self.space.args(self.rows[max(t, 0)])

    def last_states(self, count: int, rng: np.random.Generator) -> Array:
        """Draw the state after the last step, even if that is too rough an approximation for `path`."""
        return self.path(0, count, rng).states[0]

    @abstractmethod
    def advance(self, state: PyTree, t: int) -> tuple[PyTree, PyTree, float]:
        """Assimilate move `t`, and return its state, record and log evidence. At `START`, `state` is None."""

    @abstractmethod
    def path(self, length: int, count: int, rng: np.random.Generator) -> RecentSteps:
        """Draw the last `length` steps, which are none, one or all, given all the data."""

    @abstractmethod
    def history(self, count: int, rng: np.random.Generator) -> Iterator[RecentSteps]:
        """Draw each step in turn, given only the data up to it."""

    @abstractmethod
    def figures(self, rng: np.random.Generator) -> Arrays:
        """The diagnostics of each step, by their names in `results.layout`."""

    @abstractmethod
    def bytes_for(self, steps: int) -> float:
        """About how much memory the filter needs to take so many more steps."""


def refusal(t: int, reason: str = _ZERO_DENSITY) -> ValueError:
    """The error for data that move `t` can't take."""
    place = "the start" if t == START else f"step {t}"
    return ValueError(f"The data of {place} was refused, since {reason}")
