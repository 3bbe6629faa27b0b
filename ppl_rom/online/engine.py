"""The base class of the filters that an `Assimilator` can run, which the code calls its *engines*.

A *move* is one transition of the state-space model. The first move draws the initial state, and there is then
one for each time step of the data.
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

START = -1  # the time index of the draw of the initial state, which comes before step 0

_ZERO_DENSITY = (
    "the model gives it a zero or NaN density. Check that it lies in its distribution's support, and that "
    "the inputs and the simulator are finite."
)


class Lost(Exception):
    """Raised when a filter fails its accuracy checks and can't repair itself. The message says why."""


class RecentSteps(NamedTuple):
    """Joint draws of the parameters, states and noise over the last few time steps.

    Each array starts with the axis of draws.
    """

    theta: Array  # the static parameters
    first: Array | None  # the noise that drew the initial state, if the steps reach back to it
    states: Sequence[Array]  # before each step, and after the last
    noise: Sequence[Array]  # of each step


@dataclass
class Engine(ABC):
    """The base class of online filters: one filter, and how far it has come along an experiment's data.

    Any method may raise `Lost`, which means that the filter has failed its accuracy checks.
    """

    name: str
    space: StateSpace
    rows: list[Rows]  # each step's data, to which the Assimilator appends
    seed: int
    _: KW_ONLY
    state: PyTree = None  # what the next step needs
    # These have an entry for the initial state, and then one for each step.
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
        """Return the model's data and constants for time step `t`. The initial state uses step 0's."""
        return self.space.args(self.rows[max(t, 0)])

    def last_states(self, count: int, rng: np.random.Generator) -> Array:
        """Draw the state after the last step, even from an approximation that `path` refuses as too rough."""
        return self.path(0, count, rng).states[0]

    @abstractmethod
    def advance(self, state: PyTree, t: int) -> tuple[PyTree, PyTree, float]:
        """Assimilate time step `t`, and return the filter's new state, its record and the log evidence.

        The record is what the filter keeps of each step. At ``t = START`` this handles the model's initial
        state, and `state` is None.
        """

    @abstractmethod
    def path(self, length: int, count: int, rng: np.random.Generator) -> RecentSteps:
        """Draw the last `length` time steps jointly, given all the data.

        `length` is 0 (for the last state alone), 1, or the number of steps so far.
        """

    @abstractmethod
    def history(self, count: int, rng: np.random.Generator) -> Iterator[RecentSteps]:
        """Yield `count` draws of each time step in turn, given only the data up to that step."""

    @abstractmethod
    def figures(self, rng: np.random.Generator) -> Arrays:
        """Return the filter's diagnostics for each time step, keyed by their names in `results.layout`."""

    @abstractmethod
    def bytes_for(self, steps: int) -> float:
        """Estimate the bytes of memory that the filter needs to assimilate `steps` more time steps."""


def refusal(t: int, reason: str = _ZERO_DENSITY) -> ValueError:
    """Build the error which says that the data of time step `t` can't be assimilated, and why."""
    place = "the start" if t == START else f"step {t}"
    return ValueError(f"The data of {place} was refused, since {reason}")
