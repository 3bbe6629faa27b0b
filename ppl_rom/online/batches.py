"""An `Assimilator`'s data as it arrives, lined up with what came before."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom.data import frames, names, rows, tables, times
from ppl_rom.data.arguments import Arguments, aligned, arguments_of, read_arguments, with_time_labels
from ppl_rom.data.axes import named_time
from ppl_rom.data.records import check_precision
from ppl_rom.online import checkpoint
from ppl_rom.online.checkpoint import Memory
from ppl_rom.online.series import Rows, TracedStep
from ppl_rom.results.layout import EXPERIMENT, TIME


@dataclass(frozen=True)
class Delivery:
    """Some steps' data."""

    rows: dict[str, xr.Variable]
    constants: dict[str, xr.Variable]  # labelled arguments that have no time dimension
    times: xr.Variable | None  # plain and rising
    labels: (
        xr.Dataset
    )  # the coordinates, and one step of the other variables, which label sites of their name
    filled: frozenset[str] = frozenset()  # as in `Arguments`
    selected: bool = False  # whether it is one step of an xarray, whose time xarray gives in UTC with no zone

    @property
    def length(self) -> int:
        return len(next(iter(self.rows.values())))


def read_constants(model: Callable[..., Any], data: Any, dims: Any, coords: Any) -> tuple[dict, xr.Dataset]:
    """The arguments that stay the same, and the labels that later data must follow."""
    given = arguments_of(model, data, {})
    labelled = {
        name: value for name, value in given.items() if isinstance(value, xr.DataArray | tables.Table)
    }
    labelled = {name: value for name, value in labelled.items() if TIME not in getattr(value, "dims", ())}
    coords = {name: values for name, values in coords.items() if name != TIME}
    (record,) = aligned([read_arguments(labelled, None, dims, coords, {})], coords, None)
    rows.refuse_filled_inputs(record.filled, ())
    plain = {
        name: value for name, value in given.items() if not isinstance(value, xr.DataArray | tables.Table)
    }
    constants = {
        name: checkpoint.frozen(value) for name, value in (plain | record.others | record.arrays).items()
    }
    return constants, tables.plain_labels(record.coords().assign(coords).to_dataset())


def read_batch(model: Callable[..., Any], data: Any, memory: Memory, single: bool) -> Delivery:
    """`data` holds one step if `single`, or else several, along time or a plain array's first axis."""
    settings = memory.settings
    if single and memory.rows and (bare := _bare_step(data, settings["dims"])) is not None:
        return Delivery(bare, {}, None, memory.labels)
    stated = {} if settings.get("time_dim") is None else {settings["time_dim"]: TIME}
    if single and isinstance(data, pd.Series):
        data = _as_frame(data)
    data = with_time_labels(data, stated, {})
    given, arrays = arguments_of(model, data, stated), {}
    for name, value in given.items():
        dims = [
            dim
            for dim in np.atleast_1d(settings["dims"].get(name, ())).tolist()
            if dim not in (TIME, *stated)
        ]
        if isinstance(value, tables.Table):
            arrays[name] = _from_table(name, value, data, dims, memory, stated, single)
        elif not isinstance(value, xr.DataArray):
            arrays[name] = _from_plain(name, value, dims, single)
    record = read_arguments(given | arrays, data, {}, {}, stated)
    scalars = {name: given[name] for name in record.others if name not in arrays}  # such as whole numbers
    record = _with_time(
        replace(record, arrays=record.arrays | scalars), arrays.keys(), memory, stated, single
    )
    for name in record.others:
        if name in arrays or (TIME in record.arrays[name].dims and given[name].dtype.kind not in "iub"):
            raise ValueError(f"{name!r} must hold real numbers, with NaN for a gap.")
    if not single and (clock := rows.clock_of(record, TIME, settings.get("time_step"))) is not None:
        record = rows.on_clock(record, TIME, clock)
    record = record.renamed(_earlier_names(record, memory))
    known = {dim: memory.labels[dim] for dim in memory.labels.indexes if dim in record.sizes}
    (record,) = aligned([record], known, TIME, "the earlier labels")
    record = rows.in_order(record, TIME, settings.get("time_step"))
    series = {name: a.variable.transpose(TIME, ...) for name, a in record.arrays.items() if TIME in a.dims}
    if len(lengths := {len(each) for each in series.values()}) > 1 or (not single and not any(lengths)):
        raise ValueError(
            f"The data must have one length of at least 1 along {TIME!r}, not {sorted(lengths)}."
        )
    for name, each in series.items() if not single else ():
        check_precision(name, each.values)
    constants = {name: array.variable for name, array in record.arrays.items() if name not in series}
    labels = record.labels.assign_coords(record.coords()).isel({TIME: 0}, missing_dims="ignore")
    labels, selected = labels.drop_vars(TIME, errors="ignore"), single and len(arrays) < len(given)
    return Delivery(series, constants, record.coord(TIME), labels, record.filled, selected)


def _bare_step(data: Any, dims: Collection[str]) -> dict[str, xr.Variable] | None:
    """A later step of plain numbers, which has no labels to line up: that would take as long as filtering."""
    if type(data) is not dict or any(name in dims for name in data):
        return None
    if not all(type(value) is np.ndarray or np.isscalar(value) for value in data.values()):
        return None
    arrays = {name: np.asarray(value)[None] for name, value in data.items()}
    if any(array.dtype.kind not in "fiub" for array in arrays.values()):
        return None
    return {name: checkpoint.as_variable(name, array) for name, array in arrays.items()}


def _as_frame(row: pd.Series) -> pd.DataFrame:
    """pandas names a frame's row by its label."""
    frame = row.to_frame().T.infer_objects()
    return (
        frame.reset_index(drop=True)
        if row.name is None or isinstance(row.name, str)
        else frame.rename_axis(TIME)
    )


def _from_table(
    name: str, table: Any, source: Any, dims: list, memory: Memory, stated: Any, single: bool
) -> Any:
    if single and isinstance(table, pd.Series) and not isinstance(source, tables.Table):
        table = _as_frame(table)
    array = frames.labelled(table, name, dims, memory.labels.indexes, stated, shared=True)
    timed = named_time(Arguments({name: array}, {}, xr.Dataset()), likely=True)
    timed = next((dim for dim in stated if dim in array.dims), timed or array.dims[0])
    if timed != TIME and timed in array.coords:
        array[timed].attrs[times.DATA_DIM] = timed
    return array.rename({timed: TIME})


def _from_plain(name: str, value: Any, named: list, single: bool) -> xr.DataArray:
    values = tables.numbers(value, name)
    values = values[None] if single else np.atleast_1d(values)
    unnamed = [f"{name}_dim_{axis}" for axis in range(values.ndim - 1 - len(named))]
    return xr.DataArray(values, dims=[TIME, *unnamed, *named])


def _with_time(
    record: Arguments, done: Collection[str], memory: Memory, stated: Any, single: bool
) -> Arguments:
    """With xarray's arrays along `TIME`, as those that are `done` are."""
    name = next(iter(stated), None) or memory.time_attrs.get(times.DATA_DIM)
    if single and record.coord(name) is None and record.coord(TIME) is None:
        dated = [
            key
            for key, coord in record.coords().items()
            if not coord.ndim and times.is_dated(coord.values[None])
        ]
        name = dated[0] if len(dated) == 1 else None
    elif not single and name not in record.sizes:
        name = named_time(record, likely=True)
    if name not in (None, TIME) and (name in record.sizes or record.coord(name) is not None):
        record = record.renamed({name: TIME}).described(TIME, {times.DATA_DIM: name})
    for key, array in record.arrays.items():
        before = array.dims[: array.dims.index(TIME)] if TIME in array.dims else ()
        several = EXPERIMENT in array.dims or any(map(names.means_experiment, before))
        if several or (single and TIME in array.dims and (key not in done or array.sizes[TIME] != 1)):
            raise ValueError(
                f"{key!r} has dims {array.dims}. An Assimilator follows one experiment: `update` takes "
                "one of its steps, and `extend` several."
            )
    if single:
        return record.map(lambda item: item if TIME in item.dims else item.expand_dims(TIME))
    if record.arrays and TIME not in record.sizes:
        raise ValueError(f"Which of the dims {list(record.sizes)} is time? Give the Assimilator time_dim=.")
    return record


def _earlier_names(record: Arguments, memory: Memory) -> dict[Hashable, Hashable]:
    """Where a series' dimensions have new names, they go by position, so that their labels are compared."""
    pairs: dict[Hashable, Hashable] = {}
    for name, array in record.arrays.items():
        earlier = memory.row_dims.get(name, array.dims)
        new, old = (
            [dim for dim in array.dims if dim not in earlier],
            [d for d in earlier if d not in array.dims],
        )
        if len(new) == len(old):
            pairs |= dict(zip(new, old, strict=True))
    return pairs


def on_the_clock(
    batch: Delivery, given: Rows, length: int, memory: Memory, stepper: TracedStep
) -> tuple[Rows, np.ndarray]:
    """The program's rows for the series `given`, with a blank one for each skipped step; and their times."""
    readings, checked = stepper.readings, stepper.checked(given, length)
    rows.refuse_filled_inputs(batch.filled, readings)
    if batch.times is None:
        return checked, memory.continued(length)
    labels, attrs, stated = (
        batch.times.values,
        memory.time_attrs or batch.times.attrs,
        memory.settings.get("time_step"),
    )
    recent = memory.recent_times()
    if len(recent) and times.ZONE in attrs and times.ZONE not in batch.times.attrs and not batch.selected:
        raise ValueError(
            f"The earlier times came with a time zone, {attrs[times.ZONE]}, and these have none."
        )
    if len(recent):
        _check_follows(labels, recent, attrs, stated)
        labels = np.concatenate([recent, labels])
    past = memory.series(slice(-len(recent), None)) if len(recent) else {}
    series = {
        name: np.concatenate([past[name], values]) if past else values for name, values in checked.items()
    }
    pace = rows.Pace(TIME, attrs, stated, lambda: readings, lambda: True)
    step, (counts,) = pace.counts([labels], [series], [""])
    last = max(len(recent) - 1, 0)  # from which the new steps count
    if step is None or (counts[last:] == 1).all():
        return checked, batch.times.values
    rows.refuse_filled_inputs(given, readings)
    size = sum(values[0].nbytes for values in given.values())
    grid = rows.on_steps(step, labels[last:], counts[last:], size)[bool(len(recent)) :]
    at = np.searchsorted(grid, batch.times.values)
    spread = {name: np.full((len(grid), *values.shape[1:]), np.nan) for name, values in given.items()}
    for name, values in given.items():
        spread[name][at] = values
    return stepper.checked(spread, len(grid)), grid


def _check_follows(labels: np.ndarray, recent: np.ndarray, attrs: Mapping[str, Any], stated: Any) -> None:
    kind = times.kind(recent)
    counts_down = rows.by_row(stated) and kind == "numbers" and labels[0] != recent[-1]
    if kind != times.kind(labels) or not (kind == "text" or counts_down or labels[0] > recent[-1]):
        new, old = times.shown(labels[0], attrs), times.shown(recent[-1], attrs)
        raise ValueError(f"Times must increase, but {new} follows {old}.")
