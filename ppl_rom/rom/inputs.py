"""Pick, by their time labels, the rows of a user's `inputs` that drive the steps of a forecast."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom.data import axes, dates
from ppl_rom.data.tables import Table, at_labels
from ppl_rom.program.dynamics import Input
from ppl_rom.results.layout import PATH_TIME
from ppl_rom.rom.clock import Clock, StartTimes, is_ordered
from ppl_rom.rom.forcing import inputs_by_name
from ppl_rom.rom.states import BatchLabels

_STEP = "_step"  # the picked rows' dim, since the batch may have one called time
_SLACK = 0.1  # the share of a step by which a label may be off
_BY_POSITION = "or pass .values, with one row for each step, to go by position"


@dataclass(frozen=True)
class Timetable:
    """The times of one forecast's steps from a batch of states, by which rows of its inputs are picked."""

    clock: Clock
    batch: BatchLabels
    steps: int
    lead: int | None  # 0 if an input drives the step from its time, 1 if the step to it; None if unknown

    def pick(self, wanted: Mapping[str, Input], inputs: object) -> dict[str, object]:
        """Return the `wanted` inputs by name, cut to the rows that drive the forecast's steps.

        Those that are labelled in time become (*batch, steps, ...). The others keep all their rows.
        """
        are_scalars = not any(each.spec.shape for each in wanted.values())
        if isinstance(inputs, pd.DataFrame) and are_scalars and set(wanted) <= set(inputs.columns):
            inputs = {name: inputs[name] for name in wanted}
        given = inputs_by_name(wanted, inputs)
        return {name: self._pick(name, value, len(wanted[name].spec.shape)) for name, value in given.items()}

    def _pick(self, name: str, value: object, ndim: int) -> object:
        """Pick the rows of one input, which has `ndim` axes of its own at each step."""
        if isinstance(value, Table):
            value = self._from_table(value, ndim)
        if not isinstance(value, xr.DataArray):
            return value
        if (times := axes.time_coordinate(value, self.clock.names, self.batch.dims)) is None:
            return value
        (dim,) = times.dims
        own = [each for each in value.dims if each not in (*self.batch.dims, dim)]
        if dim in self.batch.dims and len(own) > ndim:
            return value  # its times name the starts, and its steps have an axis of their own
        rows = self._rows(name, dates.plain(times).values) if times.name in value.coords else None
        array = value.drop_vars([key for key, coord in value.coords.items() if dim in coord.dims])
        array = array.rename({dim: _STEP})
        if rows is not None:
            array = at_labels(array, self.batch.dims, self.batch.coords).isel({_STEP: rows})
        return array.transpose(..., _STEP, *own[max(len(own) - ndim, 0) :])

    def _from_table(self, table: Table, ndim: int) -> Table | xr.DataArray:
        """Convert a table to an array with time labels, if one of its axes holds times."""
        timed = [each.name in self.clock.names or dates.is_dated(each) for each in table.axes]
        if table.shape[1:] == (1,) and not ndim and (timed[0] or len(table) == self.steps):
            table, timed = table.iloc[:, 0], timed[:1]
        if not any(timed):
            if not isinstance(table.index, pd.MultiIndex):
                self.clock.require_order(table.index, "the inputs")
            return table
        array, at = xr.DataArray(table.to_numpy()), timed.index(True)
        labels = dates.plain(xr.Variable((array.dims[at],), table.axes[at]))
        return array.assign_coords({self.clock.dim: labels})

    def _rows(self, name: str, labels: np.ndarray) -> xr.Variable | None:
        """Find the row of an input, with these time `labels`, that drives each step from each start.

        Returns row numbers (*starts, steps). Returns None where the labels can't be compared with the starts'
        times, so that rows are taken as they come.
        """
        kind = dates.kind(labels)
        if kind == "text" or not len(labels):
            return None
        self.clock.require_order(labels, "the inputs")
        if not is_ordered(labels):
            return None
        own = (self.clock.real or self.clock).times
        counts_down = len(own) > 1 and own[-1] < own[0]
        if len(labels) > 1 and (labels[-1] < labels[0]) != counts_down:
            raise ValueError(
                f"The times of the input {name!r} run the other way from the draws'. "
                f"Sort them, {_BY_POSITION}."
            )
        starts = [each for each in self.clock.starts(self.batch) if dates.kind(each.times.values) == kind]
        if not starts:
            return None
        times, rows = self._locate(starts[0], labels)
        # A path's first state has no row of its own, so the draws don't say which label goes with a state.
        if self.lead is None or self.clock.dim == PATH_TIME:
            fits = (np.all(part == np.arange(self.steps)) for part in (rows[..., :-1], rows[..., 1:]))
            if len(labels) == self.steps and any(fits):
                return None
            raise ValueError(
                f"This ROM doesn't record whether {name!r} drives the step from its time or the step "
                f"to it, so it can't pick rows by label. Give just the {self.steps} rows that drive the "
                f"steps after the start, {_BY_POSITION}."
            )
        rows, attrs = rows[..., self.lead : self.lead + self.steps], starts[0].clock.attrs
        if (rows < 0).any():
            *which, step = np.argwhere(rows < 0)[0]
            when = f"step {step + 1}"
            if times is not None:
                when = dates.shown(times[*which, self.lead + step], attrs)
            drives, needed = ("to", "after") if self.lead else ("from", "from")
            raise ValueError(
                f"The input {name!r} has no row for {when}. In this ROM an input drives the step {drives} "
                f"its time, so it needs the {self.steps} times {needed} the start, "
                f"{dates.shown(starts[0].times.values[*which], attrs)}. Give those or a longer series, "
                f"{_BY_POSITION}."
            )
        return xr.Variable((*starts[0].times.dims, _STEP), rows)

    def _locate(self, start: StartTimes, labels: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """Find each start's time, and the times of the steps after it, among an input's time `labels`.

        Returns those times and their row numbers, both (*starts, 1 + steps), with -1 for no row. Where the
        draws don't tell the later times, None is returned for them, and each row after the start is one step.
        """
        index = pd.Index(dates.elapsed(labels, labels[:1]))
        first = start.times.values[..., None]
        if (later := start.ahead(self.steps)) is not None:
            times = np.concatenate([first, later], axis=-1)
            places = dates.elapsed(times, labels[:1])
            slack = _SLACK * np.abs(np.diff(places)).min()
            return times, index.get_indexer(places.ravel(), "nearest", tolerance=slack).reshape(times.shape)
        places = dates.elapsed(first, labels[:1]).ravel()
        slack = _SLACK * np.abs(np.diff(index)).min() if len(index) > 1 else 0
        at = index.get_indexer(places, "nearest", tolerance=slack)
        precedes = (at < 0) & (index.get_indexer(places, "backfill") == 0)  # the first row follows the start
        rows = at[:, None] + np.arange(self.steps + 1)
        rows[(at < 0) & ~precedes] = -1
        rows[rows >= len(labels)] = -1
        return None, rows.reshape(*start.times.shape, -1)
