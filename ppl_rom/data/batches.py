"""Read the data that an `Assimilator` is given, one step or several at a time, to match what came before."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom.data import axes, dates, frames, rows, tables
from ppl_rom.data.arguments import Arguments
from ppl_rom.data.containers import Dims, arguments_of, check_precision, read_arguments
from ppl_rom.data.names import EXPERIMENT, TIME, as_list
from ppl_rom.data.sensors import aligned
from ppl_rom.data.steps import StatedStep
from ppl_rom.data.tables import Table
from ppl_rom.types import Model


@dataclass(frozen=True)
class Delivery:
    """The data that an `Assimilator` is given in one call, for one or more time steps."""

    rows: dict[str, xr.Variable]  # the arguments that run along time, with that dimension first
    constants: dict[str, xr.Variable]  # labelled arguments that have no time dimension
    times: xr.Variable | None  # rising times, in the form that `dates.plain` gives
    labels: xr.Dataset  # the coordinates, and one step of the other variables, which label sites
    filled: frozenset[str] = frozenset()  # the arrays that were given NaN for labels that they lacked
    selected: bool = False  # whether it is one step of an xarray, whose time xarray gives in UTC with no zone

    @property
    def length(self) -> int:
        return len(next(iter(self.rows.values())))


@dataclass(frozen=True)
class BatchReader:
    """Reads new data for an `Assimilator`, and matches its labels to those of the earlier data.

    If `single`, the data is one time step. Otherwise it is several, along time or a plain array's first axis.
    """

    single: bool
    dims: Dims
    roles: axes.Roles
    step: StatedStep | None  # the user's time_step=
    labels: xr.Dataset  # of the earlier data, which fix the sensors' order
    row_dims: Mapping[str, Sequence[Hashable]]  # the dims that each time series had in the earlier data
    time_name: Hashable  # what the user called time in the earlier data

    def read(self, model: Model, data: object) -> Delivery:
        """Read `data` as `sample` would, but as the next steps of one experiment."""
        if self.single and isinstance(data, pd.Series):
            data = _as_frame(data)
        data = axes.with_time_labels(data, self.roles, {})
        given = arguments_of(model, data, self.roles)
        arrays = {name: self._as_array(name, value, data) for name, value in given.items()}
        record = read_arguments(arrays, data, {}, {}, self.roles)
        # Whole numbers stay arrays here, since they may be the readings of one step.
        record = replace(record, arrays=record.arrays | {name: arrays[name] for name in record.others})
        record = self._along_time(record)
        record = record.renamed(self._earlier_names(record))
        known = {dim: self.labels[dim] for dim in self.labels.indexes if dim in record.sizes}
        (record,) = aligned([record], known, TIME, "the earlier labels")
        record = rows.in_order(record, TIME, self.step)

        variables = {name: array.variable for name, array in record.arrays.items()}
        constants = {name: each for name, each in variables.items() if TIME not in each.dims}
        series = {name: each.transpose(TIME, ...) for name, each in variables.items() if TIME in each.dims}
        self._check(series)
        labels = record.labels.assign_coords(record.coords).isel({TIME: 0}, missing_dims="ignore")
        labels = labels.drop_vars(TIME, errors="ignore")
        selected = self.single and any(isinstance(value, xr.DataArray) for value in given.values())
        return Delivery(series, constants, record.coords.get(TIME), labels, record.filled, selected)

    def _as_array(self, name: str, value: object, source: object) -> xr.DataArray:
        """Label a table or a plain array. Its first axis is time, unless its labels show otherwise."""
        if isinstance(value, xr.DataArray):
            return value
        dims = [dim for dim in as_list(self.dims.get(name, ())) if dim not in (TIME, *self.roles)]
        if not isinstance(value, Table):
            values = tables.numbers(value, name)
            values = values[None] if self.single else np.atleast_1d(values)
            unnamed = [f"{name}_dim_{axis}" for axis in range(values.ndim - 1 - len(dims))]
            return xr.DataArray(values, dims=[TIME, *unnamed, *dims])
        if self.single and isinstance(value, pd.Series) and not isinstance(source, Table):
            value = _as_frame(value)
        array = frames.labelled(value, name, dims, self.labels.indexes, self.roles, shared=True)
        time = axes.time_axis(array.dims, array.coords.variables, (*self.roles, TIME), likely=True)
        return Arguments({name: array}).renamed({time or array.dims[0]: TIME}).arrays[name]

    def _along_time(self, record: Arguments) -> Arguments:
        """Find the time of xarray's arrays, and make it a labelled dimension named `TIME`."""
        known, coords = (*self.roles, self.time_name, TIME), record.coords
        if self.single:
            named = [name for name in known if name in (*record.sizes, *coords)]
            dated = [
                name for name, coord in coords.items() if not coord.ndim and dates.is_dated(coord.values)
            ]
            time = next(iter(named), dated[0] if len(dated) == 1 else None)
        else:
            time = record.time_axis(likely=True, known=known)
        record = record.renamed({time: TIME})
        for name, array in record.arrays.items():
            before = array.dims[: array.dims.index(TIME)] if TIME in array.dims else ()
            several = EXPERIMENT in array.dims or axes.experiment_axes(before, {})
            if several or (self.single and array.sizes.get(TIME, 1) != 1):
                raise ValueError(
                    f"{name!r} has dims {array.dims}. An Assimilator follows one experiment: `update` takes "
                    "one of its steps, and `extend` several."
                )
        if self.single:
            return record.map(lambda item: item if TIME in item.dims else item.expand_dims(TIME))
        if record.arrays and TIME not in record.sizes:
            raise ValueError(
                f"Which of the dims {list(record.sizes)} is time? Give the Assimilator time_dim=."
            )
        return rows.on_clock(record, TIME, axes.clock_along(record.coords, TIME, self.step))

    def _earlier_names(self, record: Arguments) -> dict[Hashable, Hashable]:
        """Pair newly named dimensions with the earlier ones by position, so that labels are compared."""
        pairs: dict[Hashable, Hashable] = {}
        for name, array in record.arrays.items():
            earlier = self.row_dims.get(name, array.dims)
            new = [dim for dim in array.dims if dim not in earlier]
            old = [dim for dim in earlier if dim not in array.dims]
            if len(new) == len(old):
                pairs.update(zip(new, old, strict=True))
        return pairs

    def _check(self, series: dict[str, xr.Variable]) -> None:
        """Raise ValueError unless the time series hold real numbers, and have one length that isn't zero."""
        lengths = sorted({len(each) for each in series.values()})
        if len(lengths) > 1:
            raise ValueError(f"The data must have one length along {TIME!r}, not {lengths}.")
        if not self.single and not any(lengths):
            raise ValueError(f"The data is empty: it must have a length of at least 1 along {TIME!r}.")
        for name, each in series.items():
            if each.dtype.kind not in "fiub":
                raise ValueError(f"{name!r} must hold real numbers, with NaN for a gap.")
            if not self.single:
                check_precision(name, each.values)


def _as_frame(row: pd.Series) -> pd.DataFrame:
    """Turn a frame's row back into a frame. pandas names a row by its label, which is the time."""
    frame = row.to_frame().T.infer_objects()
    is_timed = row.name is not None and not isinstance(row.name, str)
    return frame.rename_axis(TIME) if is_timed else frame.reset_index(drop=True)
