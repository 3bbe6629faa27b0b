"""Read the plain trajectories that `build_rom` is given, in place of InferenceData, into one Dataset."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom import cf
from ppl_rom.data import axes, dates, frames, tables
from ppl_rom.data.arguments import Arguments
from ppl_rom.data.joining import entry_label, join
from ppl_rom.data.names import EXPERIMENT, LENGTH, TIME
from ppl_rom.internals.of_xarray import in_memory

_UNNAMED = "x"  # the name of a state that has none


def read_trajectories(data: object, time_dim: Hashable | None) -> xr.Dataset:
    """Read an xarray or a table of trajectories, or a list with one for each experiment.

    In the result, dates rise, the experiments' dimension is `EXPERIMENT`, and the variable `LENGTH` holds the
    experiments' lengths if they differ. Values on disk stay there, unless experiments have to be stacked.
    """
    is_list = isinstance(data, list | tuple)
    runs = list(map(_as_dataset, data if isinstance(data, list | tuple) else [data]))
    if not runs:
        raise ValueError("The data is empty: it has no experiments.")
    time = time_dim or axes.time_axis(runs[0].sizes, runs[0].coords.variables)
    if unusable := [dict(run.sizes) for run in runs if not _largest(run, time).ndim]:
        if not is_list:
            return runs[0]  # the fault is named once the state is chosen
        raise ValueError(
            f"An entry of the list is empty or has no time axis: {unusable[0]}. Name that with time_dim=."
        )
    runs = [_with_experiments(_oldest_first(run, time), time) for run in runs]
    return _joined(runs, time) if is_list else _with_lengths(runs[0], time)


def _as_dataset(data: object) -> xr.Dataset:
    """Convert an xarray, or a table with a row for each snapshot, and drop CF's variables of cell bounds."""
    if isinstance(data, tables.Table):
        table = frames.indexed(data, {})
        last = table.index.nlevels - 1
        defaults = {last - 1: EXPERIMENT, last: TIME, last + 1: "cell"}
        dims = [name or defaults.get(at, f"level_{at}") for at, name in enumerate(tables.level_names(table))]
        data = tables.from_pandas(table, _UNNAMED, dims, orders=dims)
    if isinstance(data, xr.DataArray):
        data = data.to_dataset(name=_UNNAMED if data.name is None else data.name)
    if not isinstance(data, xr.Dataset):
        raise TypeError(
            f"Expected InferenceData, a path, or an xarray of trajectories, not {type(data).__name__}. "
            "Label a plain array: xr.DataArray(x, dims=('experiment', 'time', 'cell'))."
        )
    declared = [data[name].attrs.get(key) for name in data.coords for key in ("bounds", "climatology")]
    usual = [f"{name}_{suffix}" for name in data.coords for suffix in ("bnds", "bounds")]
    return data.drop_vars([name for name in data.data_vars if name in declared + usual])


def _largest(data: xr.Dataset, time: Hashable) -> xr.Variable:
    """Give the largest variable along time, whose axes and gaps stand for the state's; or else a scalar."""
    timed = [array.variable for array in data.values() if time in array.dims and array.size]
    return max(timed, key=np.size, default=xr.Variable((), 0))


def _oldest_first(data: xr.Dataset, time: Hashable) -> xr.Dataset:
    """Reverse dates that run newest first. Falling numbers stay, since they may count down, as ages do."""
    times = axes.time_labels(data, time).values
    is_reversed = dates.is_dated(times) and (dates.intervals(times) < 0).all()
    return data.isel({time: slice(None, None, -1)}) if is_reversed else data


def _with_experiments(data: xr.Dataset, time: Hashable) -> xr.Dataset:
    """Rename a dimension such as "run" to `EXPERIMENT`."""
    dims = list(_largest(data, time).dims)
    if "chain" in dims:  # in a program's draws, whatever follows time is an axis of its state
        dims = dims[: dims.index(time)]
    found = axes.experiment_axes([dim for dim in dims if dim != time], {})
    if len(found) > 1:
        raise ValueError(
            f"Which of the dims {found} counts experiments? Rename it to {EXPERIMENT!r}. Rename another to "
            "'draw' if it counts draws of one experiment; otherwise it is part of the state."
        )
    return data.rename({found[0]: EXPERIMENT}) if found and EXPERIMENT not in data.variables else data


def _with_lengths(data: xr.Dataset, time: Hashable) -> xr.Dataset:
    """Find where each experiment starts and ends, if concatenation has padded them with NaN."""
    state = _largest(data, time)
    if LENGTH in data or EXPERIMENT not in state.dims or not _has_blank_ends(state, time):
        return data
    runs = [data.isel({EXPERIMENT: number}) for number in range(data.sizes[EXPERIMENT])]
    spans = [_span(run, time, number) for number, run in enumerate(runs)]
    if not any(span.start for span in spans):
        return data.assign({LENGTH: (EXPERIMENT, [span.stop for span in spans])})
    timeless = {name: coord for name, coord in data.coords.variables.items() if time not in coord.dims}
    return _joined(runs, time).assign_coords(timeless)


def _has_blank_ends(state: xr.Variable, time: Hashable) -> bool:
    """Return True if some experiment is NaN at the first or last time, in one cell that isn't masked.

    Values that are stored in chunks aren't looked at, since reading one cell could cost a pass over the disk.
    """
    if not in_memory(state) and (state.chunks or state.encoding.get("preferred_chunks")):
        return False
    ends = state.isel({time: slice(None, None, max(state.sizes[time] - 1, 1))})
    first = ends.isel({EXPERIMENT: 0, time: 0})
    cell = np.unravel_index(pd.isna(first.values.ravel()).argmin(), first.shape)
    values = ends.isel(dict(zip(first.dims, cell, strict=True))).values
    return bool(pd.isna(values).any())


def _span(run: xr.Dataset, time: Hashable, number: int) -> slice:
    """Give the rows of one experiment from the first to the last snapshot that isn't all NaN."""
    state = _largest(run, time)
    present = np.flatnonzero(state.notnull().any([dim for dim in state.dims if dim != time]))
    if not len(present):
        raise ValueError(f"Experiment number {number} is empty: all of its snapshots are NaN. Drop it.")
    return slice(present[0], present[-1] + 1)


def _joined(runs: list[xr.Dataset], time: Hashable) -> xr.Dataset:
    """Stack experiments on the first one's cells, each from its first snapshot to its last."""
    cells = {dim: labels for dim, labels in runs[0].indexes.items() if dim != time}
    records = []
    for number, run in enumerate(runs):
        run = run.assign({name: cf.unpacked(array.variable) for name, array in run.items()})
        run = run.assign_coords({time: axes.time_labels(run, time)})
        run = tables.in_order_of(run.isel({time: _span(run, time, number)}), cells, "the first experiment")
        records.append(Arguments({str(name): run[name] for name in run}))
    dates.require_one_kind([record.coords[time] for record in records], "The experiments")
    label = entry_label(records)
    arrays, coords, lengths = join([record.renamed({label: EXPERIMENT}) for record in records], time)
    joined = xr.Dataset(arrays, coords)
    return joined if lengths is None else joined.assign({LENGTH: (EXPERIMENT, lengths)})
