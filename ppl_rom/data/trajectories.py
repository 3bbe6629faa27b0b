"""Read the plain trajectories that `build_rom` is given, in place of InferenceData, into one Dataset."""

import warnings
from collections.abc import Collection, Hashable

import xarray as xr

from ppl_rom import cf
from ppl_rom.data import axes, dates, frames, tables
from ppl_rom.data.arguments import Arguments
from ppl_rom.data.joining import entry_label, join
from ppl_rom.data.names import BATCH_DIMS, EXPERIMENT, LENGTH, STEP_TIMES, TIME, may_mean_part
from ppl_rom.data.padding import has_blank_ends, unpadded_rows
from ppl_rom.memory import require_memory

_UNNAMED = "x"  # the name of a state that has none


def read_trajectories(data: object, time_dim: Hashable | None, var_names: Collection[str]) -> xr.Dataset:
    """Read an xarray or a table of trajectories, or a list with one for each experiment.

    In the result, dates rise, the experiments' dimension is `EXPERIMENT`, and the variable `LENGTH` holds the
    experiments' lengths if they differ. Values on disk stay there, unless experiments have to be stacked.
    `var_names` are the state's variables, if the user has named them.
    """
    is_list = isinstance(data, list | tuple)
    runs = [_as_dataset(each, time_dim) for each in (data if isinstance(data, list | tuple) else [data])]
    if not runs:
        raise ValueError("The data is empty: it has no experiments.")
    time = time_dim or axes.time_axis(runs[0].sizes, runs[0].coords.variables)
    # The axes and the gaps of the largest variable along time stand for those of the whole state.
    sizes = _sizes_along(runs[0], time)
    state = max([name for name in sizes if name in var_names] or sizes, key=sizes.__getitem__, default=None)
    if unusable := [run for run in runs if state not in _sizes_along(run, time)]:
        if not is_list:
            return runs[0]  # the fault is named once the state is chosen
        raise ValueError(
            "An entry of the list is empty, lacks the first one's variables, or has no time axis: it holds "
            f"{list(unusable[0])} with sizes {dict(unusable[0].sizes)}. Name the time axis with time_dim=."
        )
    runs = [_on_dates(_with_experiments(run, state, time), time) for run in runs]
    if not is_list:
        return _with_lengths(runs[0], state, time)
    # A file of one run, or a part from `groupby`, keeps the experiments' dimension at length 1.
    runs = [run.squeeze(EXPERIMENT) if run.sizes.get(EXPERIMENT) == 1 else run for run in runs]
    return _joined(runs, state, time)


def _sizes_along(data: xr.Dataset, time: Hashable) -> dict[Hashable, int]:
    """Count the values of each variable that runs along time, and isn't empty."""
    return {name: array.size for name, array in data.items() if time in array.dims and array.size}


def _as_dataset(data: object, time_dim: Hashable | None) -> xr.Dataset:
    """Convert an xarray or a table, and drop CF's variables of cell bounds."""
    if isinstance(data, tables.Table):
        data = _from_table(data, time_dim)
    if isinstance(data, xr.DataArray):
        data = data.to_dataset(name=_UNNAMED if data.name is None else data.name)
    if not isinstance(data, xr.Dataset):
        raise TypeError(
            f"Expected InferenceData, a path, or an xarray of trajectories, not {type(data).__name__}. "
            "Label a plain array: xr.DataArray(x, dims=('experiment', 'time', 'cell')). For a list of files, "
            "open each with xr.open_dataset."
        )
    declared = [data[name].attrs.get(key) for name in data.coords for key in ("bounds", "climatology")]
    usual = [f"{name}_{suffix}" for name in data.coords for suffix in ("bnds", "bounds")]
    return data.drop_vars([name for name in data.data_vars if name in declared + usual])


def _from_table(table: tables.Table, time_dim: Hashable | None) -> xr.DataArray:
    """Convert a pandas table that has a row for each snapshot to an array.

    Unnamed axes get default names: the index's last two levels are experiment and time, and columns are
    cells.
    """
    # A column with a plural name, such as "cases" or "shots", counts something: it labels no experiments.
    counts = [name for name in getattr(table, "columns", ()) if str(name).lower().endswith("s")]
    table = frames.indexed(table, {} if time_dim is None else {time_dim: TIME}, counts)
    last = table.index.nlevels - 1
    defaults = {last - 1: EXPERIMENT, last: TIME, last + 1: "cell"}
    dims = [name or defaults.get(at, f"level_{at}") for at, name in enumerate(tables.level_names(table))]
    return tables.from_pandas(table, _UNNAMED, dims, orders=dims)


def _with_experiments(data: xr.Dataset, state: Hashable, time: Hashable) -> xr.Dataset:
    """Rename a dimension such as "run" to `EXPERIMENT`.

    "member" and "case" may also name the parts of a structure or its load cases. So they count experiments
    only as in (member, time, cell), where the other reading would need a `transpose` anyway.
    """
    dims = data[state].dims
    before, after = dims[: dims.index(time)], dims[dims.index(time) + 1 :]
    # In a program's draws, whatever follows time is an axis of its state.
    found = axes.experiment_axes(before if "chain" in dims else before + after, {})
    if len(found) > 1:
        raise ValueError(
            f"Which of the dims {found} counts experiments? Rename it to {EXPERIMENT!r}. Rename another to "
            "'draw' if it counts draws of one experiment; otherwise it is part of the state."
        )
    if not found or EXPERIMENT in data.variables:
        return data
    (dim,) = found
    is_clear = dim in before and after and set(dims).isdisjoint(BATCH_DIMS)
    if is_clear or not may_mean_part(dim):
        return data.rename({dim: EXPERIMENT})
    warnings.warn(
        f"{state!r} has dims {dims}, and {dim!r} is taken as part of its state. If it counts separate runs, "
        f"use .rename({dim}={EXPERIMENT!r}). If not, any other name ends this warning.",
        stacklevel=2,
    )
    return data


def _on_dates(data: xr.Dataset, time: Hashable) -> xr.Dataset:
    """Reverse dates that run newest first, and keep each experiment's own dates as `STEP_TIMES`.

    Falling numbers stay, since they may count down, as ages do.
    """
    dated = axes.dates_along(data.coords.variables, time)
    beside = axes.clock_along(data.coords.variables, time, None) if len(dated) == 1 else None
    if (name := beside or time) not in dated:
        return data
    times = dates.plain(dated[name])
    if times.ndim == 2:
        times.attrs.setdefault(dates.DATA_DIM, str(name))
        data = data.assign_coords({STEP_TIMES: times})
    if not (dates.intervals(times.values) < 0).all():
        return data
    row_numbers = [time] if beside else []  # which would count down
    return data.drop_vars(row_numbers, errors="ignore").isel({time: slice(None, None, -1)})


def _with_lengths(data: xr.Dataset, state: Hashable, time: Hashable) -> xr.Dataset:
    """Find where each experiment starts and ends, if concatenation has padded them with NaN."""
    values = cf.unpacked(data.variables[state])
    if LENGTH in data or EXPERIMENT not in values.dims or not has_blank_ends(values, time):
        return data
    parts = [{EXPERIMENT: number} for number in range(data.sizes[EXPERIMENT])]
    spans = unpadded_rows([values.isel(part) for part in parts], time)
    if not any(span.start for span in spans):
        return data.assign({LENGTH: (EXPERIMENT, [span.stop for span in spans])})
    timeless = {name: coord for name, coord in data.coords.variables.items() if time not in coord.dims}
    return _joined([data.isel(part) for part in parts], state, time).assign_coords(timeless)


def _joined(runs: list[xr.Dataset], state: Hashable, time: Hashable) -> xr.Dataset:
    """Stack experiments on the first one's cells, each from its first snapshot to its last."""
    runs = [run.assign({name: cf.unpacked(array.variable) for name, array in run.items()}) for run in runs]
    spans = unpadded_rows([run.variables[state] for run in runs], time)
    runs = [run.isel({time: span}) for run, span in zip(runs, spans, strict=True)]
    _require_memory(runs)
    cells = {dim: labels for dim, labels in runs[0].indexes.items() if dim not in (time, EXPERIMENT)}
    covariates = set.intersection(*(_covariates(run, time) for run in runs))
    records = []
    for run in runs:
        run = run.assign_coords({time: axes.time_labels(run, time)}).reset_coords(covariates)
        run = tables.in_order_of(run, cells, "the first experiment")
        records.append(Arguments({str(name): run[name] for name in run}))
    dates.require_one_kind([record.coords[time] for record in records], "The experiments")
    label = entry_label(records)
    arrays, coords, lengths = join([record.renamed({label: EXPERIMENT}) for record in records], time)
    joined = xr.Dataset(arrays, coords).set_coords(covariates)
    if time != TIME:  # its labels may now only count steps, and no longer show that it is time
        joined[time].attrs["axis"] = "T"
    elif not any(time in coord.dims for run in runs for coord in run.coords.values()):
        joined = joined.drop_vars([time])  # the row numbers that stood in for labels say nothing of the step
    return joined if lengths is None else joined.assign({LENGTH: (EXPERIMENT, lengths)})


def _covariates(run: xr.Dataset, time: Hashable) -> set[Hashable]:
    """Name the coordinates that `params=` or `inputs=` may ask for: numbers, fixed or along time."""
    labels = {*run.indexes, *axes.experiment_axes(run.coords, {}), TIME, STEP_TIMES}
    numbers = {name for name, coord in run.coords.items() if coord.dtype.kind in "fiub"} - labels
    return {name for name in numbers if time in run[name].dims or not run[name].dims}


def _require_memory(runs: list[xr.Dataset]) -> None:
    """Raise MemoryError unless the padded runs and their stack both fit. Dask's arrays aren't copied."""
    largest = max(sum(array.nbytes for array in run.values() if not array.chunks) for run in runs)
    advice = "Give them to Dask, with .chunk() or chunks={}, and they are read a part at a time."
    require_memory(2 * len(runs) * largest, f"Stacking {len(runs)} experiments", advice)
