"""The rows of a user's `inputs` that drive a forecast's steps, picked by their time labels."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom.data import times as axis
from ppl_rom.program.dynamics import Input
from ppl_rom.results.layout import PATH_TIME
from ppl_rom.rom.clock import Clock, StartTimes, in_order
from ppl_rom.rom.forcing import in_batch_order, inputs_by_name
from ppl_rom.rom.states import BatchLabels

_STEP = "_step"  # the picked rows' dim, since the batch may have one called time
_SLACK = 0.1  # the share of a step by which a label may be off
_BY_POSITION = "or pass .values, with one row for each step, to go by position"


@dataclass(frozen=True)
class Timetable:
    """The steps of one forecast."""

    clock: Clock
    batch: BatchLabels
    steps: int
    lead: int | None  # 0 if an input drives the step from its time, 1 if the step to it; None if unknown

    def pick(self, wanted: Mapping[str, Input], inputs: Any) -> dict[str, Any]:
        """By name. Those that are labelled in time become (*batch, steps, ...); the others are as given."""
        if isinstance(inputs, pd.DataFrame) and all(
            name in inputs.columns and not each.spec.shape for name, each in wanted.items()
        ):
            inputs = {name: inputs[name] for name in wanted}
        given = inputs_by_name(wanted, inputs)
        return {name: self._pick(name, value, len(wanted[name].spec.shape)) for name, value in given.items()}

    def _pick(self, name: str, value: Any, ndim: int) -> Any:
        """`ndim` counts the input's own axes, at one step."""
        if isinstance(value, pd.Series | pd.DataFrame):
            value = self._from_table(value, ndim)
        if not isinstance(value, xr.DataArray) or (times := self._times_of(value)) is None:
            return value
        (dim,) = times.dims
        own = [each for each in value.dims if each not in (*self.batch.dims, dim)]
        if dim in self.batch.dims and len(own) > ndim:
            return value  # its times name the starts, and its steps have an axis of their own
        labels = axis.plain(times).values if times.name in value.coords else None
        rows = None if labels is None else self._rows(name, labels)
        value = value.drop_vars([key for key, coord in value.coords.items() if dim in coord.dims])
        value = value.rename({dim: _STEP})
        if rows is not None:
            value = in_batch_order(value, self.batch).isel({_STEP: rows})
        return value.transpose(..., _STEP, *own[max(len(own) - ndim, 0) :])

    def _from_table(self, table: pd.Series | pd.DataFrame, ndim: int) -> Any:
        timed = [each.name in self.clock.names or axis.is_dated(each) for each in table.axes]
        if table.shape[1:] == (1,) and not ndim and (timed[0] or len(table) == self.steps):
            table, timed = table.iloc[:, 0], timed[:1]
        if not any(timed):
            if not isinstance(table.index, pd.MultiIndex):
                self.clock.require_order(table.index, "the inputs")
            return table
        array, at = xr.DataArray(table.to_numpy()), timed.index(True)
        labels = axis.plain(xr.Variable((array.dims[at],), table.axes[at]))
        return array.assign_coords({self.clock.dim: labels})

    def _times_of(self, value: xr.DataArray) -> xr.DataArray | None:
        """Its time axis, with or without labels. Dates beside a bare or counting axis come first."""
        lines: dict[Hashable, xr.DataArray] = {
            key: value[key] for key in (*value.dims, *value.coords) if value[key].ndim == 1
        }
        named = [lines[key] for key in self.clock.names if key in lines]
        dated = [
            line
            for line in lines.values()
            if (line.dims == named[0].dims if named else line.dims[0] not in self.batch.dims)
            and axis.is_dated(line.values)
        ]
        return next(iter([*dated, *named]), None)

    def _rows(self, name: str, labels: np.ndarray) -> xr.Variable | None:
        """(*starts, steps); or None to take the rows as they come, where the labels can't be compared."""
        if axis.kind(labels) == "text" or not len(labels):
            return None
        self.clock.require_order(labels, "the inputs")
        if not in_order(labels):
            return None
        own = (self.clock.real or self.clock).times
        if len(labels) > 1 and (labels[-1] < labels[0]) != (len(own) > 1 and own[-1] < own[0]):
            raise ValueError(
                f"The times of the input {name!r} run the other way from the draws'. "
                f"Sort them, {_BY_POSITION}."
            )
        starts = [
            each
            for each in self.clock.starts(self.batch)
            if axis.kind(each.times.values) == axis.kind(labels)
        ]
        if not starts:
            return None
        start = starts[0]
        times, rows = self._locate(start, labels)
        # A path's first state has no row of its own, so the draws don't say which label goes with a state.
        lead = None if self.clock.dim == PATH_TIME else self.lead
        if lead is None:
            fits = ((rows[..., at : at + self.steps] == np.arange(self.steps)).all() for at in (0, 1))
            if len(labels) != self.steps or not any(fits):
                raise ValueError(
                    f"This ROM doesn't record whether {name!r} drives the step from its time or the step "
                    f"to it, so it can't pick rows by label. Give just the {self.steps} rows that drive the "
                    f"steps after the start, {_BY_POSITION}."
                )
            return None
        rows = rows[..., lead : lead + self.steps]
        if (rows < 0).any():
            *which, step = np.argwhere(rows < 0)[0]
            first = axis.shown(start.times.values[*which], start.clock.attrs)
            when = (
                f"step {step + 1}"
                if times is None
                else axis.shown(times[*which, lead + step], start.clock.attrs)
            )
            raise ValueError(
                f"The input {name!r} has no row for {when}. In this ROM an input drives the step "
                f"{('from', 'to')[lead]} its time, so it needs the {self.steps} times "
                f"{('from', 'after')[lead]} the start, {first}. Give those or a longer series, "
                f"{_BY_POSITION}."
            )
        return xr.Variable((*start.times.dims, _STEP), rows)

    def _locate(self, start: StartTimes, labels: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """The start's time and those that follow, (*starts, 1 + steps), and their rows, or -1.

        Where the draws don't tell the times that follow, each row after the start is one step.
        """
        index, first = pd.Index(axis.elapsed(labels, labels[:1])), start.times.values[..., None]
        if (later := start.ahead(self.steps)) is not None:
            times = np.concatenate([first, later], axis=-1)
            places = axis.elapsed(times, labels[:1])
            slack = _SLACK * np.abs(np.diff(places)).min()
            return times, index.get_indexer(places.ravel(), "nearest", tolerance=slack).reshape(times.shape)
        places = axis.elapsed(first, labels[:1]).ravel()
        slack = _SLACK * np.abs(np.diff(index)).min() if len(index) > 1 else 0
        at = index.get_indexer(places, "nearest", tolerance=slack)
        precedes = (at < 0) & (index.get_indexer(places, "backfill") == 0)  # the first row follows the start
        rows = at[:, None] + np.arange(self.steps + 1)
        rows = np.where(((at >= 0) | precedes)[:, None] & (rows < len(labels)), rows, -1)
        return None, rows.reshape(*start.times.shape, -1)
