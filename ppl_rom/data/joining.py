"""Stack a list of experiments along a new dimension. This is where records of unequal length are padded."""

from collections.abc import Collection, Hashable, Sequence

import numpy as np
import xarray as xr

from ppl_rom.data import axes, dates
from ppl_rom.data.arguments import Arguments
from ppl_rom.data.names import EXPERIMENT, STEP_TIMES, TIME
from ppl_rom.data.timeline import STEP, Timeline


def entry_label(records: Sequence[Arguments]) -> Hashable | None:
    """Name a scalar coordinate such as "run" that differs in each experiment, and so can label them."""
    for name in axes.experiment_axes(records[0].coords, {}):
        labels = [record.coords[name] for record in records if name in record.coords]
        if len({label.values.item() for label in labels if not label.ndim}) == len(records):
            return name
    return None


def join(
    records: Sequence[Arguments], time: Hashable = TIME, shared: Collection[str] = ()
) -> tuple[dict[str, xr.Variable], xr.Coordinates, np.ndarray | None]:
    """Stack the experiments' arrays as (experiment, ...), but for the `shared` ones, which are kept once.

    Returns the arrays, their coordinates, and each experiment's length if the lengths differ. A short
    experiment's last row is repeated up to the longest one's length.
    """
    first = records[0]
    for index, record in enumerate(records):
        if EXPERIMENT in record.sizes:
            raise ValueError(
                "Each entry of a list is one experiment, so it can't have an 'experiment' dimension."
            )
        if set(record.arrays) != set(first.arrays) or record.others != first.others:
            raise ValueError(
                f"Experiment {index} differs from the first in its arguments' names, or in a whole "
                "number, a string or an object. Only arrays and floats may vary between experiments."
            )
        for dim, labels in first.coords.items():
            if labels.dims and time not in labels.dims and not labels.equals(record.coords.get(dim)):
                raise ValueError(
                    f"Experiment {index} has other {dim!r} labels than the first; align them first."
                )
    columns = {name: _column(records, name, time) for name in first.arrays}
    series = [column for column in columns.values() if time in column[0].dims]
    timed = {tuple(array.sizes[time] for array in column) for column in series}
    if len(timed) > 1:
        raise ValueError("Within an experiment, all arrays that run along time must have the same length.")
    lengths = next((np.array(sizes) for sizes in timed if len(set(sizes)) > 1), None)
    arrays = {}
    for name, column in columns.items():
        arrays[name] = column[0] if name in shared else _stack(name, column, time)
    return arrays, _join_coords([record.coords for record in records], time), lengths


def _column(records: Sequence[Arguments], name: str, time: Hashable) -> list[xr.Variable]:
    """Collect the array `name` from all experiments. A first axis whose length varies is taken as time."""
    column = [record.arrays[name].variable for record in records]
    if time in column[0].dims or len({array.shape[:1] for array in column}) == 1:
        return column
    return [xr.Variable((time, *array.dims[1:]), array.values, array.attrs) for array in column]


def _stack(name: str, column: list[xr.Variable], time: Hashable) -> xr.Variable:
    """Stack one array of each experiment, repeating a short one's last row up to the longest length."""
    sizes = [{**array.sizes, time: 0} for array in column]
    if any(each != sizes[0] for each in sizes):
        raise ValueError(
            f"{name!r} may differ between experiments only in its length along time, but has the shapes "
            f"{sorted({array.shape for array in column})}. Fill absent sensors with NaN."
        )
    if time in column[0].dims:
        longest = max(array.sizes[time] for array in column)
        column = [array.pad({time: (0, longest - array.sizes[time])}, mode="edge") for array in column]
    return xr.Variable.concat([array.transpose(*column[0].dims) for array in column], EXPERIMENT)


def _join_coords(coords: Sequence[axes.Coords], time: Hashable) -> xr.Coordinates:
    """Merge the experiments' coordinates into those of their stack.

    If each experiment's times are the first ones of the longest, those label the time axis. Otherwise that
    axis counts steps, and the coordinate `STEP_TIMES` holds each experiment's own times.
    """
    joined = {name: coord for name, coord in coords[0].items() if coord.dims and time not in coord.dims}
    if all(EXPERIMENT in each for each in coords):
        labels = [each[EXPERIMENT].values[()] for each in coords]
        joined[EXPERIMENT] = xr.Variable(EXPERIMENT, labels)
    if all(time in each for each in coords):
        clocks = [each[time].to_base_variable() for each in coords]
        joined[time] = longest = max(clocks, key=len)
        if not all(clock.equals(longest[: len(clock)]) for clock in clocks):
            padded = [_padded_clock(clock, len(longest)) for clock in clocks]
            joined[STEP_TIMES] = xr.Variable.concat(padded, EXPERIMENT)
            attrs = {name: longest.attrs[name] for name in (dates.ZONE, STEP) if name in longest.attrs}
            joined[time] = xr.Variable(longest.dims, np.arange(len(longest)), attrs)
    return xr.Dataset(coords=joined).coords


def _padded_clock(labels: xr.Variable, length: int) -> xr.Variable:
    """Pad times with NaN or NaT. cftime has no such value, so its dates go on at their own step."""
    extra = length - len(labels)
    widths = {labels.dims[0]: (0, extra)}
    if labels.dtype != object:
        return labels.pad(widths)
    later = Timeline([labels.values], labels.attrs).following(labels.values[-1], extra) if extra else None
    if later is None:
        return labels.pad(widths, mode="edge")
    return xr.Variable(labels.dims, np.concatenate([labels.values, later]), labels.attrs)
