"""pandas' tables as a model's data: which columns are labels, and what their axes are called."""

import re
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import pandas as pd
import xarray as xr

from ppl_rom import tables, times
from ppl_rom.results.layout import EXPERIMENT, TIME

ROWS = "row"  # the dimension of a frame's rows, where its index has no name

_TIME_NAMES = {TIME, "date", "datetime", "timestamp"}
_DATE = re.compile(r"\s*(\d{4}[-/]\d\d?\b|\d\d?[-/. ]\w{1,9}[-/. ]\d\d|[A-Z][a-z]{2,8} \d\d?, \d{4})")


def indexed(table: Any, index_names: Mapping[Any, str]) -> Any:
    """With the columns that label the rows in the index: those of these names, and one that holds the times."""
    if not isinstance(table, pd.DataFrame) or table.columns.nlevels > 1:
        return table
    levels = list(table.index.names)
    moved = [name for name in (EXPERIMENT, *index_names) if name in table.columns and name not in levels]
    known = [table.index.get_level_values(at) for at in range(len(levels))] + [table[name] for name in moved]
    if not any(_holds_times(labels) for labels in known) and TIME not in index_names.values():
        timed = [name for name, column in table.items() if _holds_times(column)]
        if len(timed := [TIME] if TIME in timed else timed) > 1:
            raise ValueError(f"The columns {timed} all hold times. Say which one counts, with time_dim=.")
        moved += timed
    return table.set_index(list(dict.fromkeys(moved)), append=levels != [None]) if moved else table


def _holds_times(labels: pd.Index | pd.Series) -> bool:
    first = pd.Index(labels.dropna()[:1] if isinstance(labels, pd.Index) else labels.dropna().iloc[:1])
    as_text = len(first) and isinstance(first[0], str) and _DATE.match(first[0])
    return bool(str(labels.name).strip().lower() in _TIME_NAMES or as_text or times.is_dated(first))


def variables(
    frame: pd.DataFrame, index_names: Mapping[Any, str], wanted: Collection[str]
) -> tuple[dict[Hashable, Any], dict[Hashable, Any]]:
    """A frame's columns by name, and the levels of its index, which a model may take too."""
    if frame.shape[1] == 1 and re.search(r"[;,\t|]", only := str(frame.columns[0])) and only not in wanted:
        raise ValueError(
            f"The frame's one column, {only!r}, looks like several. Read the file with its sep=."
        )
    frame = indexed(frame, index_names)
    names = frame.columns.unique(0)
    if frame.columns.nlevels == 1 and (twice := {*frame.columns[frame.columns.duplicated()]} & {*wanted}):
        raise ValueError(f"The frame has several columns named {twice.pop()!r}.")
    levels = {}
    for name in filter(None, frame.index.names):
        labels = frame.index.unique(name) if frame.index.nlevels > 1 else frame.index
        levels[name] = pd.Series(labels, labels)
    return {name: frame[name] for name in names}, levels


def labelled(
    table: tables.Table,
    name: str,
    stated: list[Any],
    orders: Mapping[Any, Any],
    index_names: Mapping[Any, str],
    shared: bool,
) -> xr.DataArray:
    """One argument. `stated` names its last axes; `shared` if its rows are those of the other arguments."""
    table = indexed(table, index_names)
    if isinstance(table, pd.DataFrame) and table.index.nlevels > 1 and table.shape[1] == 1:
        table = table.iloc[:, 0]  # long form
    own = tables.level_names(table)
    if len(stated) > len(own):
        raise ValueError(f"dims names {stated} for {name!r}, whose axes are {own}: name each axis.")
    fresh = [dim for dim in stated if dim not in own]
    if fresh:
        free = [axis for axis, dim in enumerate(own) if dim not in stated][-len(fresh) :]
        own = [dict(zip(free, fresh, strict=True)).get(axis, dim) for axis, dim in enumerate(own)]
    levels = [index.get_level_values(at) for index in table.axes for at in range(index.nlevels)]
    if own[0] in (None, TIME) and _were_row_numbers(table.index):
        table = table.reset_index(drop=True)
    dims: list[Hashable] = []
    for axis, (dim, labels) in enumerate(zip(own, levels, strict=True)):
        if dim is None and _holds_times(labels) and TIME not in (*own, *dims):
            dim = TIME
        dims.append(dim if dim is not None else ROWS if shared and not axis else f"{name}_dim_{axis}")
    array = tables.from_pandas(table, name, dims, orders)
    return array.assign_attrs(table.attrs)


def _were_row_numbers(index: pd.Index) -> bool:
    """pandas' own numbers, shuffled when the user sorted the rows by something else."""
    numbered = index.name is None and index.dtype.kind == "i"
    return numbered and not (index.is_monotonic_increasing and index.is_unique)


def experiment_level(given: Mapping[str, Any], names: Collection[Any]) -> Hashable | None:
    """The one of `names` that a long table has in its index, beside others."""
    for value in given.values():
        if isinstance(value, tables.Table) and value.index.nlevels > 1:
            for level in value.index.names:
                if level in names:
                    return level
    return None


def by_experiment(given: Mapping[str, Any], level: Hashable) -> dict[Any, dict[str, Any]]:
    """Long tables cut into experiments, by label, since each has rows of its own."""
    parts: dict[str, dict[Any, Any]] = {}
    for name, value in given.items():
        if isinstance(value, tables.Table) and level in value.index.names:
            if value.index.get_level_values(level).hasnans:
                raise ValueError(f"{name!r} has rows with no {level!r} label. Fill or drop them.")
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
