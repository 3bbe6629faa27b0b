"""The time axis of the data: its step, the one check that its times are even, and the times that follow."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ppl_rom.data import dates
from ppl_rom.data.steps import JITTER, ROW, StatedStep, TimeStep, find_step
from ppl_rom.memory import require_memory

STEP = "time_step"  # an attribute of time labels: the user's time_step=, as text

_SNAP = 0.2  # the share of a step by which a label may be off, where the user has said what the step is


def step_attrs(stated: StatedStep | None) -> dict[str, str]:
    """Return the attribute that records the user's time_step= on time labels, which may not show it."""
    return {} if stated is None else {STEP: str(stated)}


@dataclass(frozen=True)
class Timeline:
    """The time labels of one or more experiments, and the time step that they are meant to share.

    The labels are in the form that `dates.plain` gives.
    """

    series: Sequence[np.ndarray]
    attrs: dates.TimeAttrs
    stated: StatedStep | None = None  # the user's time_step=

    @property
    def by_row(self) -> bool:
        """True if each row is one step whatever its label: the user said so, or the labels are names."""
        return (self.stated or self.attrs.get(STEP)) == ROW or dates.kind(self.series[0]) == "text"

    @cached_property
    def step(self) -> TimeStep | None:
        """The time step: as the user stated it, else as recorded in `attrs` if that fits, else inferred."""
        if self.stated is None and self._is_stated:
            with suppress(ValueError):  # the labels may have been replaced since, or thinned
                text = str(self.attrs[STEP])
                earlier = replace(
                    self, stated=float(text) if dates.kind(self.series[0]) == "numbers" else text
                )
                if earlier.is_even:
                    return earlier.step
        zone = str(self.attrs.get(dates.ZONE, ""))
        return find_step(self.series, zone, None if self.stated == ROW else self.stated)

    @property
    def is_even(self) -> bool:
        """True if there is a step, and all neighbours are one step apart."""
        return self.step is not None and all((self.counts(times) == 1).all() for times in self.series)

    def counts(self, times: np.ndarray) -> np.ndarray:
        """Count the time steps between neighbouring labels; 0 where that isn't a positive whole number."""
        if self.step is None:
            return np.zeros(len(times[1:]), int)
        counts, slack = self.step.counts(times), _SNAP if self._is_stated else JITTER
        if times.dtype.kind == "f" and len(times) > 1:  # large labels in float32 are coarse
            resolution = np.array([0, np.spacing(abs(times).max())])
            slack += min(0.2, 2 * abs(self.step.counts(resolution)[0]))
        errors = counts - counts.round()
        errors = errors.cumsum() if self._is_stated else errors  # a step that is slightly wrong must not pass
        return np.where(abs(errors) <= slack, counts.round(), 0).clip(0).astype(int)

    def jump(self, times: np.ndarray, may_skip: bool = False) -> str:
        """Describe the first neighbours that aren't one step apart, as "from … to …"; "" if there are none.

        With `may_skip`, any whole number of steps passes.
        """
        counts = self.counts(times)
        wrong = np.flatnonzero(counts == 0 if may_skip else counts != 1)
        if not len(wrong):
            return ""
        before, after = (dates.shown(time, self.attrs) for time in times[wrong[0] :][:2])
        return f"from {before} to {after}"

    def following(self, last: object, count: int) -> np.ndarray | None:
        """Give the `count` labels after the label `last`, or None if the times aren't even."""
        if self.step is None or not self.is_even:
            return None
        return self.step.after(np.array([last]), np.arange(1, count + 1))

    def filled(self, times: np.ndarray, row_bytes: int) -> np.ndarray:
        """Insert the labels of the skipped steps into `times`, if their rows of `row_bytes` fit in memory."""
        if self.step is None:
            return times
        counts = np.append(self.counts(times), 1)
        what = f"The {counts.sum() - 1:,} steps of time_step={self.step}"
        require_memory(
            int(counts.sum()) * (2 * row_bytes + 64), what, "Is it in the unit of the data's times?"
        )
        ahead = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        grid, skipped = np.repeat(times, counts), ahead > 0
        between = self.step.after(grid[skipped], ahead[skipped])
        grid = grid.astype(np.result_type(grid, between))
        grid[skipped] = between
        return grid

    @property
    def _is_stated(self) -> bool:
        return (self.stated or self.attrs.get(STEP, ROW)) != ROW
