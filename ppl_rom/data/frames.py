"""pandas' tables as a model's data: which columns are labels, and what their axes are called.

`stated` maps the names that the user gave as experiment_dim= and time_dim= to `EXPERIMENT` and `TIME`.
"""

import re
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom.data import names, tables, times
from ppl_rom.data.names import EXPERIMENT, TIME

UNNAMED = "unnamed"  # an attribute of whole numbers that may be times, or only pandas' row numbers

_ROWS = "row"  # the dimension of a frame's rows, where its index has no name
_DATE = re.compile(r"\s*(\d{4}[-/]\d\d?\b|\d\d?[-/. ]\w{1,9}[-/. ]\d\d|[A-Z][a-z]{2,8} \d\d?, \d{4})")


def indexed(table: Any, stated: Mapping[Any, str], wanted: Collection[str] = ()) -> Any:
    """A frame with the columns that label its rows in the index. The model takes those that are `wanted`."""
    if not isinstance(table, pd.DataFrame) or table.columns.nlevels > 1:
        return table
    levels = list(table.index.names)
    moved = [name for name in dict.fromkeys((EXPERIMENT, *stated)) if name in table and name not in levels]
    runs = [name for name in moved if stated.get(name, name) == EXPERIMENT]
    if EXPERIMENT not in (*stated.values(), *levels, *moved):
        likely = [name for name in table if names.means_experiment(name) and name not in wanted]
        runs = [name for name in likely if table[name].dtype.kind != "f" and not table[name].is_unique][:1]
    if TIME not in stated.values() and not any(map(_holds_times, _levels(table.index))):
        moved += _time_column(table, runs, wanted)
    if any(_may_be_time(labels, stated) for labels in [*_levels(table.index), *map(table.get, moved)]):
        moved += [name for name in runs if name not in moved]
    if not moved:
        return table
    table = table[table.notna().any(axis=1)]  # a spreadsheet's empty rows
    return table.set_index(moved, append=levels != [None])


def _time_column(frame: pd.DataFrame, runs: list[Any], wanted: Collection[str]) -> list[Hashable]:
    def counts_time(name: Any) -> bool:
        """A column such as "t" or "month" may hold anything, so its values must look the part too."""
        column = frame[name].dropna()
        if np.all((column.groupby(frame[runs[0]]) if runs else column).is_monotonic_increasing):
            return column.nunique() > 1
        values = np.unique(column.to_numpy(float)) if column.dtype.kind in "fiu" else np.empty(0)
        step = None if name in wanted else times.step_of([values], {})
        return step is not None and bool(times.whole_counts(step, values).all())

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
    first = pd.Index(labels).dropna()[:1]
    as_text = len(first) and isinstance(first[0], str) and _DATE.match(first[0])
    return bool(names.means_time(labels.name) or as_text or times.is_dated(first))


def _may_be_time(labels: pd.Index | pd.Series, stated: Mapping[Any, str]) -> bool:
    return stated.get(labels.name) == TIME or names.may_mean_time(labels.name) or _holds_times(labels)


def experiment_level(table: Any, stated: Mapping[Any, str]) -> Hashable | None:
    """The level of a long table's index that counts experiments."""
    if not isinstance(table, tables.Table) or table.index.nlevels == 1:
        return None
    found = [name for name in table.index.names if stated.get(name, name) == EXPERIMENT]
    if EXPERIMENT not in stated.values() and any(_may_be_time(each, stated) for each in _levels(table.index)):
        found += [name for name in table.index.names if names.means_experiment(name) and name not in stated]
    return found[0] if found else None


def variables(frame: pd.DataFrame, stated: Mapping[Any, str], wanted: Collection[str]) -> tuple[dict, dict]:
    """A frame's columns by name; and those levels of its index that are `wanted` as arguments."""
    if frame.shape[1] == 1 and re.search(r"[;,\t|]", only := str(frame.columns[0])):
        raise ValueError(
            f"The frame's one column, {only!r}, looks like several. Read the file with its sep=."
        )
    if frame.columns.nlevels == 1 and (twice := {*frame.columns[frame.columns.duplicated()]} & {*wanted}):
        raise ValueError(f"The frame has several columns named {twice.pop()!r}.")
    frame = indexed(frame, stated, wanted)
    index, levels = frame.index, {}
    for name in {*index.names} & {*wanted}:
        others = [level for level in index.names if level not in (name, experiment_level(frame, stated))]
        own = index.droplevel(others).unique() if others else index
        levels[name] = pd.Series(own.get_level_values(name), own)
    return {name: frame[name] for name in frame.columns.unique(0)}, levels


def labelled(
    table: tables.Table, name: str, dims: list, orders: Mapping, stated: Mapping[Any, str], shared: bool
) -> xr.DataArray:
    """One argument. `dims` names its last axes; `shared` if its rows are those of the other arguments."""
    table = indexed(table, stated)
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
        if own[axis] is None:
            timed = _holds_times(labels) and TIME not in own
            own[axis] = TIME if timed else _ROWS if shared and not axis else f"{name}_dim_{axis}"
    array, index = tables.from_pandas(table, name, own, orders), table.index
    if index.name is None and index.dtype.kind == "i" and not index.is_monotonic_increasing:
        array[own[0]].attrs[UNNAMED] = 1
    return array.transpose(..., *dims).assign_attrs(table.attrs)


def by_experiment(given: Mapping[str, Any], level: Hashable) -> dict[Any, dict[str, Any]]:
    """Long tables cut into experiments, by label, since each has rows of its own."""
    parts: dict[str, dict[Any, Any]] = {}
    for name, value in given.items():
        if isinstance(value, tables.Table) and level in value.index.names:
            if value.index.get_level_values(level).hasnans:
                raise ValueError(f"{name!r} has rows with no {level!r} label. Fill or drop them.")
            if value.index.nlevels == 1 and value.index.has_duplicates:
                raise ValueError(
                    f"{name!r} has several rows for one {level!r}, and no times to tell them by."
                )
            groups = value.groupby(level=level, sort=False, observed=True)
            long = value.index.nlevels > 1
            parts[name] = {label: part.droplevel(level) if long else part.iloc[0] for label, part in groups}
        elif isinstance(value, xr.DataArray) and level in value.indexes:
            parts[name] = {label: value.sel({level: label}, drop=True) for label in value.indexes[level]}
    labels = {label: None for part in parts.values() for label in part}
    for name, part in parts.items():
        if absent := [label for label in labels if label not in part]:
            raise ValueError(f"{name!r} has nothing for {level}={absent[0]!r}.")
    return {label: {**given, **{name: part[label] for name, part in parts.items()}} for label in labels}
