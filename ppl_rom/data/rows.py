"""One row of data for each step of the model: times in order, none twice and none skipped."""

import datetime
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom.data import names, tables, times
from ppl_rom.data.arguments import Arguments
from ppl_rom.data.frames import UNNAMED
from ppl_rom.data.steps import TimeStep
from ppl_rom.memory import require_memory

RowArguments = Mapping[str, np.ndarray]  # a model's arguments in one experiment


def clock_of(record: Arguments, dim: Hashable, stated: Any) -> Hashable | None:
    """The coordinate that has the times of `dim`, if its own labels are absent or only number the rows."""
    if (own := record.coord(dim)) is not None and (
        own.dtype.kind not in "iu" or names.may_mean_time(_called(dim, own.attrs)) or _is_number(stated)
    ):
        return None
    if not (clocks := record.dates_along(dim)):
        return None
    best = max(clocks, key=lambda name: (clocks[name].ndim, clocks[name].dtype.kind != "m"))
    if len(clocks) > 1:
        steps = {name: times.elapsed(c.values[..., 1:], c.values[..., :-1]) for name, c in clocks.items()}
        for name, each in steps.items():
            if (np.abs(each - steps[best]) > 0.02 * np.abs(steps[best])).any():
                raise ValueError(
                    f"{best!r} and {name!r} both hold times for the rows, and disagree on the steps between "
                    f"them. Say which the model follows: time_dim={best!r}, for instance."
                )
    return best


def on_clock(record: Arguments, dim: Hashable, clock: Hashable) -> Arguments:
    """With the coordinate `clock` as the labels of `dim`."""
    labels = times.plain(record.dates_along(dim)[clock])
    labels.attrs[times.DATA_DIM] = str(clock)

    def relabel(item: Any) -> Any:
        item = item.assign_coords({dim: labels}) if item.sizes[dim] == len(labels) else item
        return item.drop_vars(clock, errors="ignore")

    return record.map(relabel, dim)


def in_order(record: Arguments, dim: Hashable, stated: Any, where: str = "") -> Arguments:
    """With all arrays on the same times, and those rising. `stated` is the user's time_step=."""
    owners = {name: array for name, array in record.arrays.items() if dim in array.indexes}
    for array in owners.values():
        _check_labels(_called(dim, array[dim].attrs), array[dim].values, stated, where)
    if not owners:
        return record
    first = next(iter(owners.values()))[dim].variable
    labels = first.to_index()
    if not all(tables.same_labels(array.indexes[dim], labels) for array in owners.values()):
        if len({times.kind(array[dim].values) for array in owners.values()}) > 1 or (
            len({times.ZONE in array[dim].attrs for array in owners.values()}) > 1
        ):
            raise ValueError(
                f"{list(owners)} have different kinds of {dim!r} labels{where}. Convert them to one."
            )
        for array in owners.values():
            _refuse_repeats(dim, array[dim].values, first.attrs, where)
            labels = labels.union(array.indexes[dim])
        _require_labels(record, dim, len(first), where)
        return record.reindexed(dim, xr.Variable((dim,), labels, first.attrs))
    if labels.is_monotonic_increasing or times.kind(first.values) == "text":
        return record.reindexed(dim, first) if len(owners) > 1 else record
    backwards = times.kind(first.values) == "numbers" and labels.is_monotonic_decreasing
    if by_row(stated) and (backwards or UNNAMED in first.attrs):
        return record
    if UNNAMED in first.attrs:
        raise ValueError(
            f"The index has no name, and is out of order{where}. If it holds times, use sort_index(). "
            "If it is left from sorting the rows, use reset_index(drop=True)."
        )
    if backwards:
        raise ValueError(
            f"{_called(dim, first.attrs)!r} runs backwards{where}, from {labels[0]} to {labels[-1]}. If the "
            f"newest row is first, sort the data. If it counts down, pass time_step={times.ROW!r}."
        )
    _require_labels(record, dim, len(first), where)
    order = labels.argsort(kind="stable")
    return record.map(lambda item: item.isel({dim: order}), dim)


def _called(dim: Hashable, attrs: Mapping[Any, Any]) -> Hashable:
    """The user's name for the time dimension."""
    return attrs.get(times.DATA_DIM, dim)


def _check_labels(dim: Hashable, labels: np.ndarray, stated: Any, where: str) -> None:
    if (blank := pd.isna(labels)).any():
        raise ValueError(
            f"{dim!r} is blank in {blank.sum()} of {len(blank)} rows{where}, first in row {blank.argmax()}. "
            "Fill in or drop those rows."
        )
    times.refuse_text(dim, labels)
    if times.kind(labels) == "text" and stated is not None and not by_row(stated):
        raise ValueError(f"time_step={stated!r} needs numbers or dates along {dim!r}, not {labels[0]!r}.")


def _refuse_repeats(dim: Hashable, labels: np.ndarray, attrs: Mapping[Any, Any], where: str) -> None:
    if (repeated := pd.Index(labels).duplicated()).any():
        time = times.shown(labels[repeated][0], attrs)
        raise ValueError(
            f"{_called(dim, attrs)!r} is repeated{where}: several rows have {time}. Drop or average them. If "
            "they are of different sensors or experiments, add that label to the index."
        )


def _require_labels(record: Arguments, dim: Hashable, length: int, where: str) -> None:
    """Rows can move only if everything that goes with them moves too."""
    for name, array in record.arrays.items():
        unnamed = dim not in array.dims and array.dims[:1] == (f"{name}_dim_0",)
        if (dim in array.dims and dim not in array.indexes) or (unnamed and length - len(array) in (0, 1)):
            raise ValueError(
                f"The rows must be put in order along {dim!r}{where}, but {name!r} has no times to go by. "
                f"Give it the same labels; or, if it doesn't run along time, name its axes with dims=."
            )


def _is_number(stated: Any) -> bool:
    return isinstance(stated, Real) and not isinstance(stated, np.timedelta64)


def by_row(stated: Any) -> bool:
    return isinstance(stated, str) and stated == times.ROW


def step_name(stated: Any) -> Any:
    """The user's time_step= as a number or as text, which a file can hold."""
    if isinstance(stated, np.timedelta64 | datetime.timedelta):
        return f"{pd.Timedelta(stated).value}ns"
    return getattr(stated, "freqstr", stated)


def described(stated: Any) -> dict[str, str]:
    """The attribute by which time labels keep a stated step, which can't always be told from them."""
    return {} if stated is None else {times.STEP: str(step_name(stated))}


@dataclass(frozen=True)
class Pace:
    """The rule that ties a model's steps to the times in its data."""

    dim: Hashable
    attrs: Mapping[Any, Any]  # of the time labels
    stated: Any  # the user's time_step=
    readings: Callable[[], Collection[str]]  # the arguments that the program observes; asked only if needed
    scans: Callable[[], bool]  # whether it has a `scan`; likewise

    def counts(
        self, clocks: Sequence[np.ndarray], arguments: Sequence[RowArguments], wheres: Sequence[str]
    ) -> tuple[TimeStep | None, list[np.ndarray]]:
        """The step, and how many of them lie between each series' neighbours. Raises unless that is clear."""
        if len(kinds := {times.kind(each) for each in clocks}) > 1:
            raise ValueError(f"The experiments' times must be of one kind, but are {sorted(kinds)}.")
        ones = [np.ones(len(each) - 1, int) for each in clocks]
        counted = by_row(self.stated) or kinds == {"text"}
        step = None if counted else times.step_of(clocks, self.attrs, self.stated)
        stated = self.stated is not None
        counts = (
            [times.whole_counts(step, each, stated) for each in clocks] if step else [0 * c for c in ones]
        )
        joined = np.concatenate(counts)
        if (joined == 1).all():
            return step, counts
        holes = bool(joined.all() and np.median(joined) < 2)  # even, but for some missing rows
        if (counted or not stated) and kinds != {"text"} and self._model_keeps_time(clocks, arguments, holes):
            return None, ones
        for each, where in zip(clocks, wheres, strict=True):
            _refuse_repeats(self.dim, each, self.attrs, where)
        if counted:
            return None, ones
        for each, own, where in zip(clocks, counts, wheres, strict=True):
            if (wrong := own == 0 if stated else own != 1).any():
                raise self._uneven(step, each[np.argmax(wrong) :][:2], where, bool(joined.all()))
        return step, counts

    def _model_keeps_time(
        self, clocks: Sequence[np.ndarray], arguments: Sequence[RowArguments], holes: bool
    ) -> bool:
        """Whether the model is given the steps' lengths, or the times.

        A scan may use the times only to look up its forcing, so they don't excuse rows that look missing.
        """
        gaps = [times.elapsed(each[1:], each[:-1]) for each in clocks]
        for name in arguments[0]:
            series = [np.asarray(each[name], float) for each in arguments]
            if any(each.ndim > 1 for each in series):
                continue
            pairs = list(zip(series, gaps, strict=True))
            lengths = [
                [np.resize(each, len(gap)) if each.size <= len(gap) else each[part] for each, gap in pairs]
                for part in np.s_[1:, :-1]
            ]
            is_length = any(_proportional(each, gaps) for each in lengths)
            is_time = _proportional([np.diff(np.atleast_1d(each)) for each in series], gaps)
            if (is_length or (is_time and not (holes and self.scans()))) and name not in self.readings():
                return True
        return False

    def _uneven(self, step: TimeStep | None, pair: np.ndarray, where: str, skips: bool) -> ValueError:
        before, after = (times.shown(time, self.attrs) for time in pair)
        jump = f"{_called(self.dim, self.attrs)!r} goes from {before} to {after}{where}"
        if self.stated is not None:
            return ValueError(
                f"{jump}, which is not a whole number of steps of time_step={step}. Round or resample it."
            )
        fix = (
            f"If rows are missing, pass time_step={step}" if skips else "Pass the model's step as time_step="
        )
        return ValueError(
            f"{jump}, but its usual step is {step}, and the model takes one step for each row. {fix}, and "
            f"steps with no row will be unobserved. If each row is one step, pass time_step={times.ROW!r}."
        )


def _proportional(values: Sequence[np.ndarray], gaps: Sequence[np.ndarray]) -> bool:
    if [each.shape for each in values] != [each.shape for each in gaps]:
        return False
    a, b = np.concatenate(values), np.concatenate(gaps)
    return bool(0 < abs(a.sum()) < np.inf and b.any() and np.allclose(a / a.sum(), b / b.sum(), 0.01, 0))


def on_steps(step: TimeStep, labels: np.ndarray, counts: np.ndarray, row_bytes: int) -> np.ndarray:
    """`labels` with those of the skipped steps between them."""
    require_memory(
        int(counts.sum()) * (2 * row_bytes + 64),
        f"The {counts.sum():,} steps of time_step={step}",
        "Is it in the unit of the data's times?",
    )
    counts = np.append(counts, 1)
    ahead = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    grid = np.repeat(labels, counts)
    between = step.after(grid[ahead > 0], ahead[ahead > 0])
    grid = grid.astype(np.result_type(grid, between))
    grid[ahead > 0] = between
    return grid


def with_all_steps(
    record: Arguments, dim: Hashable, step: TimeStep, counts: np.ndarray, where: str
) -> Arguments:
    """With a row of NaN for each skipped step. An argument that is the time itself gets the new times."""
    labels: Any = record.coord(dim)
    _require_labels(record, dim, len(labels), where)
    row_bytes = sum(8 * array.size // len(labels) for array in record.arrays.values() if dim in array.dims)
    grid = xr.Variable((dim,), on_steps(step, labels.values, counts, row_bytes), labels.attrs)
    result = record.reindexed(dim, grid)
    if (clock := record.arrays.get(str(dim))) is None or not np.array_equal(clock.values, labels.values):
        return result
    arrays = result.arrays | {str(dim): result.arrays[str(dim)].copy(data=grid.values)}
    return Arguments(arrays, result.others, result.labels, result.filled - {dim})


def refuse_filled_inputs(filled: Collection[str], readings: Collection[str], where: str = "") -> None:
    """NaN means "not observed", which an input can't be."""
    if inputs := sorted(set(filled) - set(readings)):
        raise ValueError(
            f"{inputs[0]!r} has no value for some of the times or sensors{where}, and only what the model "
            "observes may be missing. Fill it in first: interpolate it, say."
        )
