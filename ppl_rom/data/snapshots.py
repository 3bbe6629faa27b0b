"""Read the states that a ROM's methods are given, as arrays on the cells of the ROM's own state."""

import pandas as pd
import xarray as xr

from ppl_rom.data import dates, tables
from ppl_rom.data.names import TIME
from ppl_rom.data.tables import Table


def read_states(values: object, template: xr.DataArray) -> xr.DataArray:
    """Arrange one variable's states as (*batch, *template.dims), with their cells in the template's order."""
    name = str(template.name)
    if isinstance(values, Table):
        values = _from_table(values, template)
    numbers = tables.numbers(values, name)
    if numbers.dtype.kind == "c":
        raise TypeError(f"{name!r} is complex, but a ROM's states are real.")
    if numbers.dtype.kind not in "fiub":
        raise TypeError(f"{name!r} holds {numbers.dtype} values, not numbers.")
    array = xr.DataArray(numbers)
    if isinstance(values, xr.DataArray):
        array = _with_its_dim(values.copy(False, numbers), template)
    if set(template.dims) <= set(array.dims):
        array = tables.in_order_of(array, template.indexes, f"the ROM's {name!r}")
        array = array.transpose(..., *template.dims)
    elif set(template.dims) & set(array.dims) and isinstance(values, xr.DataArray):
        raise ValueError(f"{name!r} needs the dims {template.dims}, but has {array.dims}.")
    check_state_shape(array.shape, template)
    return array


def check_state_shape(shape: tuple[int, ...], template: xr.DataArray) -> None:
    """Raise ValueError unless `shape` is (*batch, *template.shape)."""
    if shape[max(len(shape) - template.ndim, 0) :] != template.shape:
        raise ValueError(
            f"{template.name!r} has shape {shape}, which must end in the state's: {template.shape}."
        )


def _with_its_dim(array: xr.DataArray, template: xr.DataArray) -> xr.DataArray:
    """Rename the last dimension to that of a one-dimensional state, if it has the state's labels."""
    if template.ndim != 1 or not array.ndim or template.dims[0] in array.dims:
        return array
    wanted, last = template.indexes.get(template.dims[0]), array.indexes.get(array.dims[-1])
    matches = wanted is not None and last is not None and last.nlevels == 1 and set(last) == set(wanted)
    return array.rename({array.dims[-1]: template.dims[0]}) if matches else array


def _from_table(table: Table, template: xr.DataArray) -> xr.DataArray:
    """Match a table's levels to the state's dimensions by name, or else take its last levels for them."""
    names = tables.level_names(table)
    last = table.axes[-1]
    if template.ndim == 1 and last.nlevels > 1 and template.dims[0] not in names:
        table = table.set_axis(last.to_flat_index(), axis=table.ndim - 1)  # a stacked dimension
        names = tables.level_names(table)
    if not set(template.dims) <= set(names) and template.ndim <= len(names):
        names[len(names) - template.ndim :] = template.dims
    if names[0] is None and dates.is_dated(table.index):
        names[0] = TIME
    dims = [f"dim_{axis}" if name is None else name for axis, name in enumerate(names)]
    array = tables.from_pandas(table, str(template.name), dims, orders=dims)
    return _at_its_time(array, table) if array.ndim == template.ndim else array


def column(table: Table, name: str) -> Table | xr.DataArray:
    """Take one variable from a frame, or from a frame's row."""
    part = table[name]
    return part if isinstance(part, Table) else _at_its_time(xr.DataArray(part), table)


def _at_its_time(array: xr.DataArray, row: Table) -> xr.DataArray:
    """Give a state that was a frame's row its time, which pandas keeps as the row's name."""
    if isinstance(row, pd.DataFrame) or row.name is None or isinstance(row.name, tuple):
        return array
    time = dates.plain(xr.Variable(TIME, pd.Index([row.name])))[0]
    return array if dates.kind(time.values) == "text" else array.assign_coords({TIME: time})
