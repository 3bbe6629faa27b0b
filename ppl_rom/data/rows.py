"""Give the model one row of data for each of its steps: times in order, none twice and none skipped."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom.data import dates, tables
from ppl_rom.data.arguments import Arguments
from ppl_rom.data.frames import UNNAMED
from ppl_rom.data.probe import Use
from ppl_rom.data.steps import ROW, StatedStep
from ppl_rom.data.timeline import Timeline
from ppl_rom.types import Arrays


def on_clock(record: Arguments, dim: Hashable, clock: Hashable | None) -> Arguments:
    """Make the coordinate `clock`, if one is named, the labels of `dim`."""
    if clock is None:
        return record
    labels = dates.plain(record.coords[clock])
    labels.attrs[dates.DATA_DIM] = str(clock)

    def relabel(item: tables.Labelled) -> tables.Labelled:
        item = item.assign_coords({dim: labels}) if item.sizes[dim] == len(labels) else item
        return item.drop_vars([clock], errors="ignore")

    return record.map(relabel, dim)


def in_order(record: Arguments, dim: Hashable, step: StatedStep | None) -> Arguments:
    """Put all arrays on the same times, in rising order. `step` is the user's time_step=."""
    times = {name: array[dim].variable for name, array in record.arrays.items() if dim in array.indexes}
    if not times:
        return record
    for own in times.values():
        _check_labels(own, step, record.where)
    first = next(iter(times.values()))
    labels, kind = first.to_index(), dates.kind(first.values)
    if not all(tables.same_labels(own.to_index(), labels) for own in times.values()):
        dates.require_one_kind(times.values(), f"{list(times)}{record.where}")
        for own in times.values():
            _refuse_repeats(dim, own.values, first.attrs, record.where)
            labels = labels.union(own.to_index())
        _require_labels(record, dim)
        return record.reindexed(dim, xr.Variable((dim,), labels, first.attrs))
    if labels.is_monotonic_increasing or kind == "text":
        return record.reindexed(dim, first) if len(times) > 1 else record
    backwards = kind == "numbers" and labels.is_monotonic_decreasing
    if step == ROW and (backwards or UNNAMED in first.attrs):
        return record
    if UNNAMED in first.attrs:
        raise ValueError(
            f"The index has no name, and is out of order{record.where}. If it holds times, use sort_index(). "
            "If it is left from sorting the rows, use reset_index(drop=True)."
        )
    if backwards:
        raise ValueError(
            f"{dates.called(dim, first.attrs)!r} runs backwards{record.where}, from {labels[0]} to "
            f"{labels[-1]}. If the newest row is first, sort the data. If it counts down, pass "
            f"time_step={ROW!r}."
        )
    _require_labels(record, dim)
    return record.selected({dim: labels.argsort(kind="stable")})


def _check_labels(times: xr.Variable, step: StatedStep | None, where: str) -> None:
    """Raise ValueError for times that are blank, were left as text, or can't be counted in steps."""
    name, labels = dates.called(times.dims[0], times.attrs), times.values
    if (blank := pd.isna(labels)).any():
        raise ValueError(
            f"{name!r} is blank in {blank.sum()} of {len(blank)} rows{where}, first in row {blank.argmax()}. "
            "Fill in or drop those rows."
        )
    dates.refuse_text(name, labels)
    if dates.kind(labels) == "text" and step not in (None, ROW):
        raise ValueError(f"time_step={step!r} needs numbers or dates along {name!r}, not {labels[0]!r}.")


def _refuse_repeats(dim: Hashable, labels: np.ndarray, attrs: dates.TimeAttrs, where: str) -> None:
    if (repeated := pd.Index(labels).duplicated()).any():
        time = dates.shown(labels[repeated][0], attrs)
        raise ValueError(
            f"{dates.called(dim, attrs)!r} is repeated{where}: several rows have {time}. Drop or average "
            "them. If they are of different sensors or experiments, add that label to the index."
        )


def _require_labels(record: Arguments, dim: Hashable) -> None:
    """Raise ValueError if an array seems to run along `dim` with no labels by which to move its rows."""
    for name, array in record.arrays.items():
        unnamed = dim not in array.dims and array.dims[:1] == (f"{name}_dim_0",)
        as_long = unnamed and len(record.coords[dim]) - len(array) in (0, 1)
        if as_long or (dim in array.dims and dim not in array.indexes):
            raise ValueError(
                f"The rows must be put in order along {dim!r}{record.where}, but {name!r} has no times to go "
                "by. Give it the same labels; or, if it doesn't run along time, name its axes with dims=."
            )


def skips_steps(
    timeline: Timeline, dim: Hashable, experiments: Sequence[tuple[Arrays, str]], use: Callable[[], Use]
) -> bool:
    """Return True if some steps of the stated time_step= have no row, and False if each row is one step.

    Raises ValueError if the times are repeated or uneven, unless the model is told of them by an argument.

    Args:
        experiments: for each series of `timeline`, the model's arguments and its name in messages.
        use: tells what the program does with its arguments. It traces, so it is called only if needed.
    """
    counts = np.concatenate([timeline.counts(times) for times in timeline.series])
    if (counts == 1).all():
        return False
    is_stated = timeline.stated is not None and not timeline.by_row
    arguments, wheres = zip(*experiments, strict=True)
    if not is_stated and dates.kind(timeline.series[0]) != "text":
        lengths, times = _arguments_that_tell_time(timeline, arguments)
        # A scan may use the times only to look up its forcing, so they don't excuse rows that look missing.
        has_holes = not timeline.by_row and counts.all() and np.median(counts) < 2
        telling = lengths if has_holes and times and use().steps else lengths + times
        if any(name not in use().readings for name in telling):
            return False
    for labels, where in zip(timeline.series, wheres, strict=True):
        _refuse_repeats(dim, labels, timeline.attrs, where)
        if not timeline.by_row and (jump := timeline.jump(labels, may_skip=is_stated)):
            raise _uneven(f"{dates.called(dim, timeline.attrs)!r} goes {jump}{where}", timeline, counts)
    return is_stated


def _arguments_that_tell_time(timeline: Timeline, arguments: Sequence[Arrays]) -> tuple[list[str], list[str]]:
    """Name the arguments that are proportional to the steps' lengths, and those that rise as the times do."""
    gaps = [dates.intervals(labels) for labels in timeline.series]
    lengths, times = [], []
    for name in [name for name, values in arguments[0].items() if values.ndim < 2]:
        series = [np.atleast_1d(each[name]).astype(float) for each in arguments]
        for part in np.s_[1:, :-1]:  # a row may hold the length of the step to it, or of the step from it
            steps = []
            for values, gap in zip(series, gaps, strict=True):
                own = values[part] if len(values) > len(gap) else np.resize(values, len(gap))
                steps.append(own)
            if _proportional(steps, gaps):
                lengths.append(name)
        if _proportional([np.diff(each) for each in series], gaps):
            times.append(name)
    return lengths, times


def _proportional(values: Sequence[np.ndarray], gaps: Sequence[np.ndarray]) -> bool:
    """Return True if one factor turns all `values` into the `gaps`, within 1%."""
    if [each.shape for each in values] != [each.shape for each in gaps]:
        return False
    given, actual = np.concatenate(values), np.concatenate(gaps)
    if not 0 < abs(given.sum()) < np.inf or not actual.any():
        return False
    return np.allclose(given / given.sum(), actual / actual.sum(), rtol=0.01, atol=0)


def _uneven(jump: str, timeline: Timeline, counts: np.ndarray) -> ValueError:
    """Make the error for uneven times, with the time_step= that would explain them. `jump` says where."""
    step = timeline.step
    if timeline.stated is not None:
        return ValueError(
            f"{jump}, which is not a whole number of steps of time_step={step}. Round or resample it."
        )
    fix = "Pass the model's step as time_step="
    if counts.all():
        fix = f"If rows are missing, pass time_step={step}"
    return ValueError(
        f"{jump}, but its usual step is {step}, and the model takes one step for each row. {fix}, and "
        f"steps with no row will be unobserved. If each row is one step, pass time_step={ROW!r}."
    )


def with_all_steps(record: Arguments, dim: Hashable, timeline: Timeline) -> Arguments:
    """Insert a row of NaN for each skipped step. An argument that is the time itself gets the new times."""
    labels = record.coords[dim]
    row_bytes = sum(8 * array.size // len(labels) for array in record.arrays.values() if dim in array.dims)
    grid = timeline.filled(labels.values, row_bytes)
    if len(grid) == len(labels):
        return record
    _require_labels(record, dim)
    result = record.reindexed(dim, xr.Variable((dim,), grid, labels.attrs))
    clock = record.arrays.get(str(dim))
    if clock is None or not np.array_equal(clock, labels):
        return result
    arrays = result.arrays | {str(dim): result.arrays[str(dim)].copy(data=grid)}
    return replace(result, arrays=arrays, filled=result.filled - {dim})


def refuse_filled_inputs(filled: Collection[str], readings: Collection[str], where: str = "") -> None:
    """Raise ValueError if an argument that was `filled` with NaN isn't among the observed `readings`.

    NaN means "not observed", so it can't stand for a missing value of a known input.
    """
    if inputs := sorted(set(filled) - set(readings)):
        raise ValueError(
            f"{inputs[0]!r} has no value for some of the times or sensors{where}, and only what the model "
            "observes may be missing. Fill it in first: interpolate it, say."
        )
