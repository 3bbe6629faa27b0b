"""What an `Assimilator` asks of a filter, and the loop that takes one along a record."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ppl_rom.memory import require_memory
from ppl_rom.online.series import Rows

START = -1  # the number of the chain's first move, which comes before step 0


class Lost(Exception):
    """An engine failed its checks and can't repair itself. The message says why."""


class FilterStep(NamedTuple):
    state: Any  # what the next step needs: a pytree of arrays
    record: Any  # what is kept of every step: a pytree of arrays whose shapes stay the same
    log_evidence: float  # of this step's data, given all before it


class Track(NamedTuple):
    """One engine's way along the record. The lists have an entry for the first move, then for each step."""

    engine: str
    state: Any
    records: list[Any]
    log_evidence: list[float]


class RecentSteps(NamedTuple):
    """Joint draws of the last few steps. Each array starts with the axis of draws."""

    theta: np.ndarray
    first: np.ndarray | None  # the first move's noise, if the steps reach back to it
    states: list[np.ndarray]  # before each step, and after the last
    noise: list[np.ndarray]  # of each step


class Engine(Protocol):
    """`rows` is always the whole record. Any method may raise `Lost`."""

    def advance(self, state: Any, rows: Sequence[Rows], t: int) -> FilterStep:
        """Assimilate step `t`. At `START` there is no state yet."""

    def path(
        self, track: Track, rows: Sequence[Rows], length: int, count: int, rng: np.random.Generator
    ) -> RecentSteps:
        """`count` draws of the last `length` steps, which are none, one or all."""

    def history(
        self, track: Track, rows: Sequence[Rows], count: int, rng: np.random.Generator
    ) -> Iterator[RecentSteps]:
        """Draws of each step, given the data up to it."""

    def figures(self, track: Track, rows: Sequence[Rows], rng: np.random.Generator) -> Mapping[str, Any]:
        """Its health at each step, by the names in `layout`."""

    def bytes_for(self, steps: int) -> float:
        """About how much memory it needs to take so many more steps."""


def follow(engine: Engine, track: Track, rows: Sequence[Rows]) -> Track:
    """`track`, taken on to the end of `rows`. Its lists grow in place, and only if every step succeeds."""
    steps = range(len(track.records) + START, len(rows))
    require_memory(
        engine.bytes_for(len(steps)),
        f"Filtering {len(rows) - max(steps.start, 0):,} step(s) of this program",
        "Reduce its state, for instance with a ROM, or use `sample`.",
    )
    state, records, log_evidence = track.state, [], []
    for t in steps:
        state, record, term = engine.advance(state, rows, t)
        records.append(record)
        log_evidence.append(term)
    track.records.extend(records)
    track.log_evidence.extend(log_evidence)
    return track._replace(state=state)


def place(t: int) -> str:
    return "the start" if t == START else f"step {t}"


def zero_density_error(t: int) -> ValueError:
    return ValueError(
        f"The data of {place(t)} was refused, since the model gives it a zero or NaN density. Check that it "
        "lies in its distribution's support, and that the inputs and the simulator are finite."
    )
