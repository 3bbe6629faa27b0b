"""The time axis: whether its steps are even, and the labels of a prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom import times as axis
from ppl_rom.results.layout import STEP_TIMES, TIME
from ppl_rom.rom.states import Batch


@dataclass(frozen=True)
class Clock:
    dim: str
    times: np.ndarray  # the draws' plain labels if they are numbers or dates, and otherwise empty
    attrs: dict[str, Any] = field(default_factory=dict)  # those that are text: units, the time zone, …

    @classmethod
    def of(cls, times: xr.DataArray) -> "Clock":
        labels = axis.plain(times)
        usable = times.name in times.coords and axis.kind(labels.values) != "text"
        attrs = {name: value for name, value in labels.attrs.items() if isinstance(value, str)}
        return cls(str(times.name), labels.values if usable else np.empty(0), attrs)

    def to_dataset(self) -> xr.Dataset:
        return xr.Dataset({"labels": axis.packed("step", self.times, self.attrs)}, attrs={"dim": self.dim})

    @classmethod
    def from_dataset(cls, saved: xr.Dataset) -> "Clock":
        return cls(saved.attrs["dim"], *axis.unpacked(saved["labels"].variable))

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
        """Times that only fall are in order too: they may count down."""
        index = pd.Index(labels)
        ordered = index.is_unique and (index.is_monotonic_increasing or index.is_monotonic_decreasing)
        if not ordered and len(self.times) and self.attrs.get(axis.STEP) != axis.ROW:
            raise ValueError(
                f"The {self.dim!r} labels of {owner} are unsorted or repeated, so neighbours aren't one step "
                f"apart. Use .sortby({self.dim!r}) and .drop_duplicates({self.dim!r})."
            )

    def time_first(self, inputs: Any) -> Any:
        """A prediction's `inputs`, with those that are labelled checked, and their time axis in front."""
        if isinstance(inputs, Mapping):
            return {name: self.time_first(value) for name, value in inputs.items()}
        if isinstance(inputs, pd.Series | pd.DataFrame) and not isinstance(inputs.index, pd.MultiIndex):
            self.require_order(inputs.index, "the inputs")
        names = self.dim, self.attrs.get(axis.DATA_DIM)
        for dim in set(names) & set(inputs.dims) if isinstance(inputs, xr.DataArray) else ():
            self.require_order(inputs.get_index(dim), "the inputs")
            return inputs.transpose(dim, ...)
        return inputs

    def ahead(self, batch: Batch, steps: int) -> Batch:
        """`batch` followed by the time axis, which is labelled if the start is one known time."""
        if self.dim in batch.dims:
            renamed = f"start_{self.dim}"
            coords = xr.Dataset(coords=batch.coords)
            coords = coords.rename({self.dim: renamed}) if self.dim in coords else coords
            dims = tuple(renamed if dim == self.dim else dim for dim in batch.dims)
            return Batch(dims, batch.shape, coords.coords).then(self.dim, steps)
        names = self.dim, self.attrs.get(axis.DATA_DIM), TIME  # in the draws, the data, or a table's row
        name = next((name for name in names if name in batch.coords and not batch.coords[name].ndim), None)
        later = None if name is None else self._after(axis.plain(batch.coords[name]).values, steps)
        labels = None if later is None else axis.own_form(self.dim, later, self.attrs).variable
        kept = {key: coord.variable for key, coord in batch.coords.items() if key not in (name, STEP_TIMES)}
        return replace(batch, coords=kept).then(self.dim, steps, labels)

    def _after(self, start: np.ndarray, steps: int) -> np.ndarray | None:
        """The draws' own labels as far as they go, since xarray aligns on exact values; then even steps."""
        if len(self.times) < 2 or axis.kind(start) != axis.kind(self.times):
            return None
        at = np.flatnonzero(self.times == start)
        known = self.times[at[0] :][: steps + 1] if len(at) else start[None]
        if len(known) > steps:
            return known[1:]
        later = axis.following(self.times, self.attrs, known[-1], steps + 1 - len(known))
        return None if later is None else np.concatenate([known[1:], later])
