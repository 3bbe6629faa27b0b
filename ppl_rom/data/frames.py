"""Read pandas' tables as a model's data: find which columns are labels, and name the tables' axes."""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom.data import dates, names, tables
from ppl_rom.data.axes import Roles, experiment_axes
from ppl_rom.data.names import EXPERIMENT, TIME
from ppl_rom.data.tables import Table
from ppl_rom.data.timeline import Timeline

UNNAMED = "unnamed"  # an attribute of whole numbers that may be times, or only pandas' row numbers

_ROWS = "row"  # the dimension of a frame's rows, where its index has no name
_DATE = re.compile(r"\s*(\d{4}[-/]\d\d?\b|\d\d?[-/. ]\w{1,9}[-/. ]\d\d|[A-Z][a-z]{2,8} \d\d?, \d{4})")


def indexed(table: Table, roles: Roles, wanted: Collection[str] = ()) -> Table:
    """Move a frame's columns of times and experiments into its index.

    `wanted` names the model's arguments, which are less readily taken for labels.
    """
    if not isinstance(table, pd.DataFrame) or table.columns.nlevels > 1:
        return table
    levels = list(table.index.names)
    moved = [name for name in dict.fromkeys((EXPERIMENT, *roles)) if name in table and name not in levels]
    runs = experiment_axes(moved, roles)
    if EXPERIMENT not in (*levels, *moved):
        likely = [name for name in experiment_axes(table, roles) if name not in wanted]
        runs = runs or [
            name for name in likely if table[name].dtype.kind != "f" and not table[name].is_unique
        ]
    if TIME not in roles.values() and not any(map(_holds_times, _levels(table.index))):
        moved += _time_column(table, runs, wanted)
    row_labels = [*_levels(table.index), *map(table.get, moved)]
    if any(_may_be_time(labels, roles) for labels in row_labels):
        moved += [name for name in runs[:1] if name not in moved]
    if not moved:
        return table
    table = table[table.notna().any(axis=1)]  # without a spreadsheet's empty rows
    has_times = any(_may_be_time(table[name], roles) for name in moved)
    if levels == [None] and not has_times and _holds_times(table.index):
        table = table.rename_axis(TIME)
    index, table = table.index, table.set_index(moved, append=True)
    # An unnamed index only numbers the rows. So does the last level that pd.concat(keys=) makes of it.
    only_counts = index.nlevels == 1 or (has_times and index.is_unique)
    return table.droplevel(index.nlevels - 1) if index.names[-1] is None and only_counts else table


def _time_column(frame: pd.DataFrame, runs: list[Hashable], wanted: Collection[str]) -> list[Hashable]:
    """Return a list of the one column that holds the times, or an empty list if none does.

    `runs` starts with the column that labels experiments, if any. `wanted` names the model's arguments.
    """

    def counts_time(name: Hashable) -> bool:
        """Tell whether a column that is named like time also has values like times."""
        # A column such as "t" or "month" may hold anything, so its values must rise or lie on an even grid.
        column = frame[name].dropna()
        if np.all((column.groupby(frame[runs[0]]) if runs else column).is_monotonic_increasing):
            return column.nunique() > 1
        if name in wanted or column.dtype.kind not in "fiu":
            return False
        values = np.unique(column.to_numpy(float))
        return not Timeline([values], {}).jump(values, may_skip=True) and len(values) > 1

    timed = [TIME] if TIME in frame else [name for name, column in frame.items() if _holds_times(column)]
    if not timed and (frame.index.names == [None] or frame.index.has_duplicates):
        timed = [name for name in frame if names.may_mean_time(name) and counts_time(name)]
    if len(timed) > 1:
        raise ValueError(
            f"The columns {timed} all hold times. Say which counts with time_dim=, or make dates of them."
        )
    return timed


def _levels(index: pd.Index) -> list[pd.Index]:
    return [index.get_level_values(level) for level in range(index.nlevels)]


def _holds_times(labels: pd.Index | pd.Series) -> bool:
    """Return True for labels that are named as time, or hold dates, even as text."""
    first = pd.Index(labels).dropna()[:1]
    as_text = len(first) and isinstance(first[0], str) and _DATE.match(first[0])
    return bool(names.means_time(labels.name) or as_text or dates.is_dated(first))


def _may_be_time(labels: pd.Index | pd.Series, roles: Roles) -> bool:
    return roles.get(labels.name) == TIME or names.may_mean_time(labels.name) or _holds_times(labels)


def _experiment_level(index: pd.Index, roles: Roles) -> Hashable | None:
    """Name the level of a table's MultiIndex that labels experiments, or return None.

    A level with a name such as "run" counts only if another level holds times.
    """
    has_times = any(_may_be_time(labels, roles) for labels in _levels(index))
    found = [
        name for name in experiment_axes(index.names, roles) if has_times or name in (*roles, EXPERIMENT)
    ]
    return found[0] if found and index.nlevels > 1 else None


def variables(frame: pd.DataFrame, roles: Roles, wanted: Collection[str]) -> tuple[dict, dict]:
    """Give a frame's columns by name, and those levels of its index that are `wanted` as arguments."""
    if frame.shape[1] == 1 and re.search(r"[;,\t|]", only := str(frame.columns[0])):
        raise ValueError(
            f"The frame's one column, {only!r}, looks like several. Read the file with its sep=."
        )
    if frame.columns.nlevels == 1 and (twice := {*frame.columns[frame.columns.duplicated()]} & {*wanted}):
        raise ValueError(f"The frame has several columns named {twice.pop()!r}.")
    frame = indexed(frame, roles, wanted)
    index, levels = frame.index, {}
    for name in {*index.names} & {*wanted}:
        others = [level for level in index.names if level not in (name, _experiment_level(index, roles))]
        own = index.droplevel(others).unique() if others else index
        levels[name] = pd.Series(own.get_level_values(name), own)
    return {name: frame[name] for name in frame.columns.unique(0)}, levels


def labelled(
    table: Table, name: str, dims: Sequence[str], orders: Collection[Hashable], roles: Roles, shared: bool
) -> xr.DataArray:
    """Convert one argument's pandas table to an array, with a dimension for each level of its labels.

    `dims` names its last axes. `orders` lists the dimensions whose labels will be put in order later. If the
    table is `shared`, its rows are those of the other arguments, as in the columns of one frame.
    """
    table = indexed(table, roles)
    if isinstance(table, pd.DataFrame) and table.index.nlevels > 1 and table.shape[1] == 1:
        table = table.iloc[:, 0]  # long form
    own = tables.level_names(table)
    if len(dims) > len(own):
        raise ValueError(f"dims names {dims} for {name!r}, whose axes are {own}: name each axis.")
    fresh = [dim for dim in dims if dim not in own]
    free = [axis for axis, dim in enumerate(own) if dim not in dims]
    for axis, dim in zip(free[::-1], fresh[::-1], strict=False):
        own[axis] = dim
    for axis, labels in enumerate(level for index in table.axes for level in _levels(index)):
        if own[axis] is None and _holds_times(labels) and TIME not in own:
            own[axis] = TIME
        elif own[axis] is None:
            own[axis] = _ROWS if shared and not axis else f"{name}_dim_{axis}"
    array, index = tables.from_pandas(table, name, own, orders), table.index
    if index.name is None and index.dtype.kind == "i" and not index.is_monotonic_increasing:
        array[own[0]].attrs[UNNAMED] = 1
    return array.transpose(..., *dims).assign_attrs(table.attrs)


def by_experiment(given: Mapping[str, object], roles: Roles) -> tuple[Hashable, dict] | None:
    """Split all arguments by experiment, if some are tables whose index has a level that labels experiments.

    Returns that level's name and each experiment's arguments by its label, or None if there is no such level.
    Each experiment has rows of its own.
    """
    tabled = {name: indexed(value, roles) for name, value in given.items() if isinstance(value, Table)}
    levels = (_experiment_level(table.index, roles) for table in tabled.values())
    if (level := next(filter(None, levels), None)) is None:
        return None
    given, parts = {**given, **tabled}, {}
    for name, value in given.items():
        if isinstance(value, Table) and level in value.index.names:
            parts[name] = _rows_by_label(value, name, level)
        elif isinstance(value, xr.DataArray) and level in value.indexes:
            parts[name] = {label: value.sel({level: label}, drop=True) for label in value.indexes[level]}
    labels = {label: None for part in parts.values() for label in part}
    for name, part in parts.items():
        if absent := [label for label in labels if label not in part]:
            raise ValueError(f"{name!r} has nothing for {level}={absent[0]!r}.")
    return level, {label: given | {name: part[label] for name, part in parts.items()} for label in labels}


def _rows_by_label(table: Table, name: str, level: Hashable) -> dict[Hashable, object]:
    """Split a table's rows by their label in the index level `level`, and drop that level."""
    if table.index.get_level_values(level).hasnans:
        raise ValueError(f"{name!r} has rows with no {level!r} label. Fill or drop them.")
    is_long = table.index.nlevels > 1
    if not is_long and table.index.has_duplicates:
        raise ValueError(f"{name!r} has several rows for one {level!r}, and no times to tell them by.")
    groups = table.groupby(level=level, sort=False, observed=True)
    return {label: part.droplevel(level) if is_long else part.iloc[0] for label, part in groups}
