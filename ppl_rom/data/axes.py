"""Find which of the data's axes is time, which coordinate holds its times, and which axis counts experiments.

`sample`, `Assimilator`, `build_rom` and `predict` all decide this here, from names, labels and attributes.
Where those leave it open, `sample` goes on to try the model on the data: see `probe`.
"""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from numbers import Real
from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom.data import dates, names
from ppl_rom.data.names import EXPERIMENT, TIME
from ppl_rom.data.steps import JITTER, StatedStep

Roles: TypeAlias = Mapping[Hashable, str]  # the user's experiment_dim= -> EXPERIMENT, and time_dim= -> TIME
Coords: TypeAlias = Mapping[Hashable, xr.Variable]


def time_axis(
    dims: Collection[Hashable], coords: Coords, known: Sequence[Hashable] = (TIME,), likely: bool = False
) -> Hashable | None:
    """Find the time dimension among `dims`, or return None if there is none or there are several.

    In order of rank, it is the dimension that has a `known` name, holds dates or durations or is marked as
    time by CF attributes, is named like time, or has a coordinate of a `known` name along it. With `likely`,
    names such as "day" count too. A dimension such as "run" isn't time, even if dates label its runs.
    """
    for name in known:
        if name in dims:
            return name
    dims = [dim for dim in dims if not names.means_experiment(dim)]
    marked = [dim for dim in dims if dim in coords and _marks_time(coords[dim])]
    named = list(filter(names.means_time, dims))
    if likely and not named:
        named = list(filter(names.may_mean_time, dims))
    beside = {dim for name in known if name in coords for dim in coords[name].dims}
    found = marked or named or [dim for dim in dims if dim in beside]
    return found[0] if len(found) == 1 else None


def _marks_time(coord: xr.Variable) -> bool:
    by_convention = coord.attrs.get("axis") == "T" or coord.attrs.get("standard_name") == TIME
    return by_convention or dates.is_dated(coord[:1].to_index())


def experiment_axes(dims: Iterable[Hashable], roles: Roles) -> list[Hashable]:
    """List the dimensions that may count experiments: the stated one, or else those named like "run"."""
    dims = list(dims)
    certain = [dim for dim in dims if roles.get(dim, dim) == EXPERIMENT]
    if certain or EXPERIMENT in roles.values():
        return certain
    return [dim for dim in dims if names.means_experiment(dim) and dim not in roles]


def dates_along(coords: Coords, dim: Hashable) -> dict[Hashable, xr.Variable]:
    """Collect the coordinates that hold dates or durations for the rows of `dim`, as ([experiment], dim)."""
    return {
        name: coord.to_base_variable().transpose(..., dim)
        for name, coord in coords.items()
        if set(coord.dims) - {EXPERIMENT} == {dim} and _holds_dates(coord)
    }


def _holds_dates(coord: xr.Variable) -> bool:
    return coord.dtype.kind == "M" or dates.is_dated(
        coord.values
    )  # pandas warns at the values of zoned dates


def clock_along(coords: Coords, dim: Hashable, step: StatedStep | None) -> Hashable | None:
    """Name the coordinate with the times of `dim`, if its own labels are absent or only number the rows.

    `step` is the user's time_step=: a number there says that the row numbers are the times. Raises ValueError
    if several coordinates hold times, and disagree on the steps.
    """
    if (own := coords.get(dim)) is not None:
        is_time = names.may_mean_time(dates.called(dim, own.attrs)) or isinstance(step, Real)
        if is_time or own.dtype.kind not in "iu":
            return None
    clocks = dates_along(coords, dim)
    # Each experiment's own times outrank shared ones, and then dates outrank durations.
    ranks = {name: (clock.ndim, clock.dtype.kind != "m") for name, clock in clocks.items()}
    best = max(ranks, key=lambda name: ranks[name], default=None)
    for name in clocks.keys() - {best}:
        lengths, others = (dates.intervals(clocks[each].values) for each in (best, name))
        if np.any(abs(others - lengths) > JITTER * abs(lengths)):
            raise ValueError(
                f"{best!r} and {name!r} both hold times for the rows, and disagree on the steps between "
                f"them. Say which the model follows: time_dim={best!r}, for instance."
            )
    return best


def time_labels(data: xr.Dataset, dim: Hashable) -> xr.Variable:
    """Return the times along `dim`: its own labels, else the one time coordinate along it, else 0, 1, 2, …"""
    along = {name: coord for name, coord in data.coords.variables.items() if coord.dims == (dim,)}
    clocks = set() if dim in along else {TIME, *dates_along(along, dim)} & along.keys()
    return dates.plain(data[clocks.pop() if len(clocks) == 1 else dim])


def time_coordinate(array: xr.DataArray, known: Sequence[Hashable], outer: Collection) -> xr.DataArray | None:
    """Find the coordinate that holds the times of a forecast's input series, or return None.

    It has a `known` name, or holds dates along a dimension that isn't among the batch dimensions `outer`.
    Dates beside the time dimension outrank its own labels, which may be absent or only number the rows.
    """
    lines = {name: array[name].variable for name in (*array.dims, *array.coords) if array[name].ndim == 1}
    named = [name for name in known if name in lines]
    dims = lines[named[0]].dims if named else [dim for dim in array.dims if dim not in outer]
    found = [name for dim in dims for name in dates_along(lines, dim)] + named
    return array[found[0]] if found else None


def with_time_labels(data: object, roles: Roles, renamed: dict[Hashable, str]) -> object:
    """If a Dataset has its times as a variable along another dimension, make that variable the dimension.

    The name of the dimension that it replaces is added to `renamed`.
    """
    if not isinstance(data, xr.Dataset):
        return data
    stated = [name for name, role in roles.items() if role == TIME]
    found = [name for name in data.variables if (name in stated if stated else names.means_time(name))]
    if len(found) != 1 or found[0] in data.dims or data[found[0]].ndim != 1:
        return data
    (dim,) = data[found[0]].dims
    if not stated and (names.means_experiment(dim) or any(map(dates.is_dated, data.indexes.values()))):
        return data  # such as the day of each run
    if isinstance(data.indexes.get(dim), pd.MultiIndex):
        raise ValueError(f"The times are stacked with other labels along {dim!r}. Use data.unstack({dim!r}).")
    renamed[dim] = TIME
    return data.swap_dims({dim: found[0]})
