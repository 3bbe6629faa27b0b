"""A ROM's memory of the draws' times, with which it labels its predictions."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom.data import dates
from ppl_rom.data.names import STEP_TIMES, TIME
from ppl_rom.data.steps import ROW
from ppl_rom.data.timeline import STEP, Timeline
from ppl_rom.results.read import Trajectories
from ppl_rom.rom.states import BatchLabels


def is_ordered(labels: np.ndarray | pd.Index) -> bool:
    """Return True if the labels only rise, or only fall, as times that count down do."""
    index = pd.Index(labels)
    return index.is_unique and (index.is_monotonic_increasing or index.is_monotonic_decreasing)


class StartTimes(NamedTuple):
    """The times of the states from which forecasts start, as one coordinate of their batch gives them."""

    name: Hashable
    times: xr.Variable  # one time label, or labels along some of the batch's dims
    clock: "Clock"  # the time axis that continues them

    def ahead(self, steps: int) -> np.ndarray | None:
        """Return the `steps` time labels after each start, (*times.shape, steps), or None if unknown."""
        starts, which = np.unique(self.times.values.ravel(), return_inverse=True)
        later = [self.clock.after(starts[at, ...], steps) for at in range(len(starts))]
        known = [labels for labels in later if labels is not None]
        if len(known) < len(later):
            return None
        return np.stack(known)[which].reshape(*self.times.shape, steps)


@dataclass(frozen=True)
class Clock:
    """The time axis of the draws that a ROM was built from."""

    dim: str
    times: np.ndarray  # the draws' plain labels if they are numbers or dates, and otherwise empty
    attrs: dict[str, str] = field(default_factory=dict)  # those that are text: units, the time zone, …
    # Where `times` only count steps: the longest experiment's own times, if all experiments share its step.
    real: "Clock | None" = None

    @classmethod
    def of(cls, times: xr.DataArray) -> "Clock":
        """Record a time coordinate: its name, its text attributes, and its labels unless they are text."""
        labels = dates.plain(times)
        usable = times.name in times.coords and dates.kind(labels.values) != "text"
        return cls(str(times.name), labels.values if usable else np.empty(0), dates.text_attrs(labels.attrs))

    @classmethod
    def of_draws(cls, draws: Trajectories) -> "Clock":
        """Record the draws' time axis.

        If experiments have times of their own, all with one even step, the longest one's are kept as `real`.
        """
        clock = cls.of(draws.group[draws.time_dim][: draws.lengths.max()])
        if STEP_TIMES not in draws.group.coords:
            return clock
        series, attrs = draws.clocks, dates.text_attrs(draws.group[STEP_TIMES].attrs)
        real = cls(clock.dim, max(series, key=len), attrs)
        return replace(clock, real=real) if Timeline(series, attrs).is_even else clock

    @property
    def names(self) -> list[Hashable]:
        """The names that the time axis may have: in the draws, in the user's data, or in a table's row."""
        own = [dates.called(self.dim, each.attrs) for each in (self, self.real) if each]
        return list(dict.fromkeys([self.dim, *own, TIME, STEP_TIMES]))

    def to_dataset(self) -> xr.Dataset:
        labels = {"labels": dates.packed("step", self.times, self.attrs)}
        if self.real:
            labels["real_labels"] = dates.packed("real_step", self.real.times, self.real.attrs)
        return xr.Dataset(labels, attrs={"dim": self.dim})

    @classmethod
    def from_dataset(cls, saved: xr.Dataset) -> "Clock":
        dim = saved.attrs["dim"]
        real = cls(dim, *dates.unpacked(saved["real_labels"].variable)) if "real_labels" in saved else None
        return cls(dim, *dates.unpacked(saved["labels"].variable), real)

    def require_even_steps(self, series: Sequence[np.ndarray]) -> None:
        """Raise ValueError for uneven times, since a map fitted to them stands for one length of time."""
        timeline = Timeline(series, self.attrs)
        if self.attrs.get(STEP) != ROW:
            dates.refuse_text(self.dim, series[0])
        for times in series:
            if not timeline.by_row and (jump := timeline.jump(times)):
                raise ValueError(
                    f"Dynamics fitted to draws need even, increasing time steps, but {self.dim!r} goes "
                    f"{jump}. Resample or sort it, or use method='pod' or 'galerkin'. If separate runs are "
                    "laid end to end, pass them as a list."
                )

    def require_order(self, labels: np.ndarray | pd.Index, owner: str) -> None:
        """Raise ValueError if the time `labels` of `owner` are unsorted or repeated.

        They pass if the draws had no usable times, or were sampled with time_step="row".
        """
        if not is_ordered(labels) and len(self.times) and self.attrs.get(STEP) != ROW:
            raise ValueError(
                f"The {self.dim!r} labels of {owner} are unsorted or repeated, so neighbours aren't one step "
                f"apart. Use .sortby({self.dim!r}) and .drop_duplicates({self.dim!r})."
            )

    def starts(self, batch: BatchLabels) -> list[StartTimes]:
        """List the batch's coordinates that tell the times of its states."""
        found = []
        for name in (name for name in self.names if name in batch.coords):
            times = dates.plain(batch.coords[name])
            labels = times.values
            if labels.size and dates.kind(labels) != "text" and not np.any(pd.isnull(labels)):
                counts = name == self.dim and labels.dtype.kind in "iu" and np.isin(labels, self.times).all()
                found.append(StartTimes(name, times, self.real if self.real and not counts else self))
        return found

    def ahead(self, batch: BatchLabels, steps: int) -> BatchLabels:
        """Append a prediction's time axis to `batch`. It is labelled if the start is one known time.

        Starts at several times get their later times in the coordinate `STEP_TIMES`.
        """
        coords = xr.Dataset(coords=batch.coords)
        if self.dim in batch.dims:
            renamed = f"start_{self.dim}"
            coords = coords.rename({self.dim: renamed}) if self.dim in coords else coords
            dims = tuple(renamed if dim == self.dim else dim for dim in batch.dims)
            return BatchLabels(dims, batch.shape, coords.coords).then(self.dim, steps)
        starts, labels = self.starts(batch), {}
        for start in starts:
            if (later := start.ahead(steps)) is None:
                continue
            if start.times.ndim:
                labels[STEP_TIMES] = xr.Variable((*start.times.dims, self.dim), later, start.clock.attrs)
            else:
                labels.setdefault(self.dim, dates.own_form(self.dim, later, start.clock.attrs).variable)
        used = [self.dim, STEP_TIMES, *(start.name for start in starts if not start.times.ndim)]
        coords = coords.drop_vars(used, errors="ignore").assign_coords(labels)
        return BatchLabels((*batch.dims, self.dim), (*batch.shape, steps), coords.coords)

    def after(self, start: np.ndarray, steps: int) -> np.ndarray | None:
        """Return the labels of the `steps` times after `start`, or None if they aren't known.

        They are the draws' own labels as far as those go, since xarray aligns on exact values. Later ones
        continue at the draws' even step.
        """
        if len(self.times) < 2 or dates.kind(start) != dates.kind(self.times):
            return None
        at: list[int] = np.flatnonzero(self.times == start).tolist()
        known: np.ndarray = self.times[at[0] :] if at else start[None]
        own = known[1 : steps + 1]
        if len(own) == steps:
            return own
        later = Timeline([self.times], self.attrs).following(known[-1], steps - len(own))
        return None if later is None else np.concatenate([own, later])
