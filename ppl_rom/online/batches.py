"""Read an `Assimilator`'s new data, and align it with the coordinate labels and times of the earlier data."""

from collections.abc import Collection, Hashable, Mapping

import numpy as np
import xarray as xr

from ppl_rom.data import dates, rows, tables
from ppl_rom.data.batches import BatchReader, Delivery
from ppl_rom.data.containers import Dims, arguments_of, read_arguments
from ppl_rom.data.names import TIME
from ppl_rom.data.probe import Use
from ppl_rom.data.sensors import aligned
from ppl_rom.data.steps import ROW
from ppl_rom.data.timeline import Timeline
from ppl_rom.online import checkpoint
from ppl_rom.online.checkpoint import Memory
from ppl_rom.online.series import TracedStep
from ppl_rom.types import Arrays, Model


def read_constants(
    model: Model, data: object, dims: Dims, coords: Mapping[str, tables.AxisLabels]
) -> tuple[dict[str, object], xr.Dataset]:
    """Read the arguments that stay the same at every step, and the labels that later data must follow."""
    given, plain, labelled = arguments_of(model, data, {}), {}, {}
    for name, value in given.items():
        if not isinstance(value, xr.DataArray | tables.Table):
            plain[name] = value
        elif TIME not in getattr(value, "dims", ()):
            labelled[name] = value
    orders: tables.Orders = {name: labels for name, labels in coords.items() if name != TIME}
    (record,) = aligned([read_arguments(labelled, None, dims, orders, {})], orders, None)
    rows.refuse_filled_inputs(record.filled, ())
    constants = {
        name: checkpoint.frozen(each) for name, each in (plain | record.others | record.arrays).items()
    }
    return constants, tables.plain_labels(xr.Dataset(coords=record.coords).assign_coords(orders))


def read_batch(model: Model, data: object, memory: Memory, single: bool) -> Delivery:
    """Read the data of one step if `single`, and otherwise of several."""
    settings = memory.settings
    dims, time_dim, step = settings["dims"], settings.get("time_dim"), settings.get("time_step")
    if single and memory.rows and (bare := _bare_step(data, dims)) is not None:
        return Delivery(bare, {}, None, memory.labels)
    roles: dict[Hashable, str] = {} if time_dim is None else {time_dim: TIME}
    time_name = dates.called(TIME, memory.time_attrs)
    return BatchReader(single, dims, roles, step, memory.labels, memory.row_dims, time_name).read(model, data)


def _bare_step(data: object, dims: Collection[str]) -> dict[str, xr.Variable] | None:
    """Read a later step of plain numbers directly, since lining up labels would take as long as filtering."""
    if type(data) is not dict or any(name in dims for name in data):
        return None
    if not all(type(value) is np.ndarray or np.isscalar(value) for value in data.values()):
        return None
    arrays = {name: np.asarray(value)[None] for name, value in data.items()}
    if any(array.dtype.kind not in "fiub" for array in arrays.values()):
        return None
    return {name: checkpoint.as_variable(name, array) for name, array in arrays.items()}


def on_the_clock(
    batch: Delivery, given: Arrays, length: int, memory: Memory, stepper: TracedStep
) -> tuple[Arrays, np.ndarray]:
    """Place new data on the model's time steps, and return the checked series and each step's time.

    Any step that the new times skip gets a row of NaN, which marks its readings as missing.
    """
    readings, checked = stepper.readings, stepper.checked(given, length)
    rows.refuse_filled_inputs(batch.filled, readings)
    if batch.times is None:
        return checked, memory.continued(length)
    labels, series, recent = batch.times.values, checked, memory.recent_times()
    if len(recent):  # the new steps are checked together with the last few
        _check_follows(batch.times, batch.selected, recent, memory)
        labels, past = np.concatenate([recent, labels]), memory.series(slice(-len(recent), None))
        series = {name: np.concatenate([past[name], values]) for name, values in checked.items()}
    timeline = Timeline([labels], memory.time_attrs or batch.times.attrs, memory.settings.get("time_step"))
    if not rows.skips_steps(timeline, TIME, [(series, "")], lambda: Use(length, readings)):
        return checked, batch.times.values
    rows.refuse_filled_inputs(given, readings)
    row_bytes = sum(values[0].nbytes for values in given.values())
    grid, spread = timeline.filled(labels, row_bytes)[len(recent) :], {}
    for name, values in given.items():
        spread[name] = np.full((len(grid), *values.shape[1:]), np.nan)
        spread[name][np.searchsorted(grid, batch.times.values)] = values
    return stepper.checked(spread, len(grid)), grid


def _check_follows(times: xr.Variable, selected: bool, recent: np.ndarray, memory: Memory) -> None:
    """Raise ValueError unless the new `times` come after the `recent` ones, and are of their kind."""
    first, kind, attrs = times.values[0], dates.kind(recent), memory.time_attrs
    if dates.ZONE in attrs and dates.ZONE not in times.attrs and not selected:
        raise ValueError(
            f"The earlier times came with a time zone, {attrs[dates.ZONE]}, and these have none."
        )
    counts_down = memory.settings.get("time_step") == ROW and kind == "numbers" and first != recent[-1]
    if kind != dates.kind(times.values) or not (kind == "text" or counts_down or first > recent[-1]):
        new, old = dates.shown(first, attrs), dates.shown(recent[-1], attrs)
        raise ValueError(f"Times must increase, but {new} follows {old}.")
