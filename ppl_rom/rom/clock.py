"""The time axis: whether its steps are even, and the labels of a prediction."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom.data import times as axis
from ppl_rom.results.layout import STEP_TIMES, TIME
from ppl_rom.results.read import Trajectories
from ppl_rom.rom.states import BatchLabels


def in_order(labels: Any) -> bool:
    """Times that only fall are in order too: they may count down."""
    index = pd.Index(labels)
    return index.is_unique and (index.is_monotonic_increasing or index.is_monotonic_decreasing)


class StartTimes(NamedTuple):
    """A coordinate that tells when the states of a batch are."""

    name: Hashable
    times: xr.Variable  # plain labels: one, or along some of the batch's dims
    clock: "Clock"  # that they are read on

    def ahead(self, steps: int) -> np.ndarray | None:
        """(*times.shape, steps): the labels that follow, if they are known."""
        starts, which = np.unique(self.times.values.ravel(), return_inverse=True)
        later = [self.clock.after(starts[at, ...], steps) for at in range(len(starts))]
        known = [labels for labels in later if labels is not None]
        return np.stack(known)[which].reshape(*self.times.shape, steps) if len(known) == len(later) else None


@dataclass(frozen=True)
class Clock:
    dim: str
    times: np.ndarray  # the draws' plain labels if they are numbers or dates, and otherwise empty
    attrs: dict[str, Any] = field(default_factory=dict)  # those that are text: units, the time zone, …
    real: "Clock | None" = None  # where `times` only count steps: one experiment's, if all have its step

    @classmethod
    def of(cls, times: xr.DataArray) -> "Clock":
        labels = axis.plain(times)
        usable = times.name in times.coords and axis.kind(labels.values) != "text"
        attrs = {name: value for name, value in labels.attrs.items() if isinstance(value, str)}
        return cls(str(times.name), labels.values if usable else np.empty(0), attrs)

    @classmethod
    def of_draws(cls, draws: Trajectories) -> "Clock":
        clock = cls.of(draws.group[draws.time_dim][: draws.lengths.max()])
        if STEP_TIMES not in draws.group.coords:
            return clock
        attrs = {key: text for key, text in draws.group[STEP_TIMES].attrs.items() if isinstance(text, str)}
        clocks = [axis.plain(xr.Variable(clock.dim, times)).values for times in draws.clocks]
        step, stated = axis.step_of(clocks, attrs), axis.is_stated(attrs)
        if step is None or any((axis.whole_counts(step, times, stated) != 1).any() for times in clocks):
            return clock
        return replace(clock, real=cls(clock.dim, max(clocks, key=len), attrs))

    @property
    def names(self) -> list[str]:
        """What time is called in the draws, in the data, or in a table's row."""
        own = [each.attrs.get(axis.DATA_DIM) for each in (self, self.real) if each]
        return list(dict.fromkeys(filter(None, [self.dim, *own, TIME, STEP_TIMES])))

    def to_dataset(self) -> xr.Dataset:
        labels = {"labels": axis.packed("step", self.times, self.attrs)}
        if self.real:
            labels["real_labels"] = axis.packed("real_step", self.real.times, self.real.attrs)
        return xr.Dataset(labels, attrs={"dim": self.dim})

    @classmethod
    def from_dataset(cls, saved: xr.Dataset) -> "Clock":
        dim = saved.attrs["dim"]
        real = cls(dim, *axis.unpacked(saved["real_labels"].variable)) if "real_labels" in saved else None
        return cls(dim, *axis.unpacked(saved["labels"].variable), real)

    def require_even_steps(self, clocks: Sequence[np.ndarray]) -> None:
        """One map stands for one length of time. Calendar months and years count as even."""
        if self.attrs.get(axis.STEP) == axis.ROW:
            return
        clocks = [axis.plain(xr.Variable(self.dim, times)).values for times in clocks]
        axis.refuse_text(self.dim, clocks[0])
        if axis.kind(clocks[0]) == "text":
            return
        step = axis.step_of(clocks, self.attrs)
        for times in clocks:
            even = np.zeros(len(times) - 1, bool)
            if step is not None:
                even = axis.whole_counts(step, times, axis.is_stated(self.attrs)) == 1
            if not even.all():
                before, after = (axis.shown(time, self.attrs) for time in times[np.argmin(even) :][:2])
                raise ValueError(
                    f"Dynamics fitted to draws need even, increasing time steps, but {self.dim!r} goes from "
                    f"{before} to {after}. Resample or sort it, or use method='pod' or 'galerkin'."
                )

    def require_order(self, labels: Any, owner: str) -> None:
        if not in_order(labels) and len(self.times) and self.attrs.get(axis.STEP) != axis.ROW:
            raise ValueError(
                f"The {self.dim!r} labels of {owner} are unsorted or repeated, so neighbours aren't one step "
                f"apart. Use .sortby({self.dim!r}) and .drop_duplicates({self.dim!r})."
            )

    def starts(self, batch: BatchLabels) -> list[StartTimes]:
        found = []
        for name in (name for name in self.names if name in batch.coords):
            coord = batch.coords[name].variable
            labels = axis.plain(coord if coord.ndim < 2 else xr.Variable(TIME, coord.values.ravel())).values
            if labels.size and axis.kind(labels) != "text" and not np.any(pd.isnull(labels)):
                counts = name == self.dim and labels.dtype.kind in "iu" and np.isin(labels, self.times).all()
                clock = self.real if self.real and not counts else self
                found.append(StartTimes(name, xr.Variable(coord.dims, labels.reshape(coord.shape)), clock))
        return found

    def ahead(self, batch: BatchLabels, steps: int) -> BatchLabels:
        """`batch` followed by the time axis, which is labelled if the start is one known time.

        Starts at several times get theirs in the coordinate `STEP_TIMES`.
        """
        if self.dim in batch.dims:
            renamed = f"start_{self.dim}"
            coords = xr.Dataset(coords=batch.coords)
            coords = coords.rename({self.dim: renamed}) if self.dim in coords else coords
            dims = tuple(renamed if dim == self.dim else dim for dim in batch.dims)
            return BatchLabels(dims, batch.shape, coords.coords).then(self.dim, steps)
        starts = self.starts(batch)
        used = {STEP_TIMES, *(start.name for start in starts if not start.times.ndim)}
        kept = {key: coord.variable for key, coord in batch.coords.items() if key not in used}
        ahead, labels = replace(batch, coords=kept).then(self.dim, steps), {}
        for start in starts:
            if (later := start.ahead(steps)) is None:
                continue
            if start.times.ndim:
                labels[STEP_TIMES] = xr.Variable((*start.times.dims, self.dim), later, start.clock.attrs)
            else:
                labels.setdefault(self.dim, axis.own_form(self.dim, later, start.clock.attrs).variable)
        return replace(ahead, coords=xr.Dataset(coords=ahead.coords).assign_coords(labels).coords)

    def after(self, start: np.ndarray, steps: int) -> np.ndarray | None:
        """The draws' own labels as far as they go, since xarray aligns on exact values; then even steps."""
        if len(self.times) < 2 or axis.kind(start) != axis.kind(self.times):
            return None
        at = np.flatnonzero(self.times == start)
        known = self.times[at[0] :][: steps + 1] if len(at) else start[None]
        if len(known) > steps:
            return known[1:]
        later = axis.following(self.times, self.attrs, known[-1], steps + 1 - len(known))
        return None if later is None else np.concatenate([known[1:], later])
