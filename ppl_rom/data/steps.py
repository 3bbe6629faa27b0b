"""The step between time labels: a fixed span, calendar months, or another frequency of pandas.

A stated frequency is parsed by pandas. An unstated one is inferred here: of 21 kinds of dated axis with two
rows missing, this finds the step of 20 and pandas and xarray of 3; with none missing, 20 against 17.
"""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Protocol, TypeAlias

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset
from pandas.tseries.offsets import BaseOffset

from ppl_rom.data.dates import DAY, elapsed, intervals, kind

StatedStep: TypeAlias = float | str  # the user's time_step=, from `step_name`
GivenStep: TypeAlias = StatedStep | np.timedelta64 | datetime.timedelta | BaseOffset  # as the user gave it

ROW = "row"  # the time_step= that makes each row one step, whatever its time
JITTER = 0.02  # the share of a step by which a logger's clock, or rounding, may be off

_MONTH_SCATTER = 3  # days by which dates may stray from one place in the month
_MONTHS_IN = {"MS": 1, "ME": 1, "QS": 3, "QE": 3, "YS": 12, "YE": 12}
_UNITS = {"D": DAY} | {unit: pd.Timedelta(1, unit).to_numpy() for unit in ("h", "min", "s", "ms", "us", "ns")}


class TimeStep(Protocol):
    """The time from one row to the next. It prints as the time_step= that states it."""

    def counts(self, times: np.ndarray) -> np.ndarray:
        """Count the steps between neighbours, (T - 1,), with fractions; NaN where a label is off the grid."""

    def after(self, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Give the times that are whole numbers of steps after `starts`."""


@dataclass(frozen=True)
class _Span:
    """A step of fixed length."""

    size: np.ndarray  # one number or timedelta64
    in_hours: bool = False  # or in a finer unit: 24 hours aren't always a day

    def counts(self, times: np.ndarray) -> np.ndarray:
        length = self.size / DAY if self.size.dtype.kind == "m" else self.size
        return intervals(times) / length

    def after(self, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        spans = self.size * counts
        return starts + (spans.astype("m8[us]").astype(object) if starts.dtype == object else spans)

    def __str__(self) -> str:
        if self.size.dtype.kind != "m":
            return f"{self.size:.6g}"
        unit = next(unit for unit in list(_UNITS)[self.in_hours :] if not self.size % _UNITS[unit])
        return repr(f"{self.size // _UNITS[unit]}{unit}")


@dataclass(frozen=True)
class _Months:
    """A step of calendar months. Each date keeps its distance from an anchor in its month."""

    size: int
    halves: int  # the anchor: 0 for the month's start, 1 for its middle and 2 for its end

    @classmethod
    def fitting(cls, size: int, series: Sequence[np.ndarray]) -> "_Months":
        """Make a step of `size` months, anchored at the month's start, middle or end to fit the dates."""
        choices = [cls(size, halves) for halves in (0, 2, 1)]
        return min(choices, key=lambda months: months.scatter(series))

    def scatter(self, series: Sequence[np.ndarray]) -> float:
        """Return the range, in days, of the dates' offsets from the chosen point in their months."""
        return max(np.ptp(elapsed(times, self._anchors(times))) for times in series)

    def counts(self, times: np.ndarray) -> np.ndarray:
        drift = np.diff(elapsed(times, self._anchors(times)))
        months = np.diff(_month_numbers(times))
        return np.where(abs(drift) > _MONTH_SCATTER, np.nan, months / self.size)

    def after(self, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return self._anchors(starts, self.size * counts) + (starts - self._anchors(starts))

    def _anchors(self, times: np.ndarray, ahead: np.ndarray | int = 0) -> np.ndarray:
        """Return the start, middle or end, as `halves` says, of the month `ahead` months after each date."""
        months = _month_numbers(times) + ahead
        first, following = _month_starts(months, times), _month_starts(months + 1, times)
        return first + (following - first) * self.halves // 2

    def __str__(self) -> str:
        return repr({1: "MS", 3: "QS", 12: "YS"}.get(self.size, f"{self.size}MS"))


@dataclass(frozen=True)
class _Offset:
    """A step of any other frequency of pandas, such as working days."""

    offset: BaseOffset

    def counts(self, times: np.ndarray) -> np.ndarray:
        places = pd.date_range(times.min(), times.max(), freq=self.offset).get_indexer(times)
        return np.diff(np.where(places < 0, np.nan, places))

    def after(self, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        pairs = np.broadcast(starts, counts)
        return pd.DatetimeIndex([pd.Timestamp(start) + count * self.offset for start, count in pairs]).values

    def __str__(self) -> str:
        return repr(self.offset.freqstr)


@dataclass(frozen=True)
class _Local:
    """A step on the wall clocks of a time zone, where a day may have 23 or 25 hours."""

    step: TimeStep
    zone: str

    def counts(self, times: np.ndarray) -> np.ndarray:
        return self.step.counts(_wall_times(times, self.zone))

    def after(self, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        local = pd.DatetimeIndex(self.step.after(_wall_times(starts, self.zone), counts))
        zoned = local.tz_localize(self.zone, ambiguous=np.ones(len(local), bool), nonexistent="shift_forward")
        return zoned.tz_convert(None).values

    def __str__(self) -> str:
        return str(self.step)


def step_name(stated: GivenStep | None) -> StatedStep | None:
    """Convert the user's time_step= to a number or to text, which a file can hold."""
    if isinstance(stated, np.timedelta64 | datetime.timedelta):
        return f"{pd.Timedelta(stated).value}ns"
    return stated.freqstr if isinstance(stated, BaseOffset) else stated


def find_step(series: Sequence[np.ndarray], zone: str, stated: StatedStep | None) -> TimeStep | None:
    """Parse the `stated` step, or else find the one that most neighbours in these series are apart.

    `zone` is the labels' time zone, or "". In a zone, steps of a day or more go by the wall clock.
    """
    if stated is None:
        series = [times for times in series if len(times) > 1 and kind(times) != "text"]
    if not series:
        return None
    steps = _candidates(series, stated)
    if zone and kind(series[0]) == "dates":
        wall = [_wall_times(times, zone) for times in series]
        local = [_Local(step, zone) for step in _candidates(wall, stated)]
        fixed = [replace(step, in_hours=True) for step in steps if isinstance(step, _Span)]
        days_apart = stated is None and all(intervals(times).min() > 0.9 for times in series)
        daily = days_apart or (stated is not None and steps != fixed)
        steps = [*local, *fixed] if daily else [*fixed, *local]
    return steps[0] if len(steps) == 1 else min(steps, key=lambda step: _misfit(step, series), default=None)


def _candidates(series: Sequence[np.ndarray], stated: StatedStep | None) -> list[TimeStep]:
    """List the steps that may be meant. Of two that fit equally well, the first is preferred."""
    if stated is not None:
        return [_parse(stated, series)]
    steps = _usual_span(series)
    if kind(series[0]).startswith("dates"):
        stride = min(np.diff(_month_numbers(times)).min() for times in series)
        if stride > 0:
            months = _Months.fitting(int(stride), series)
            lengths = np.concatenate([intervals(times) for times in series])
            is_fixed = np.ptp(lengths) == 0 and months.scatter(series) > 0  # such as every 30 days
            steps = [*steps, months] if is_fixed else [months, *steps]
    return steps


def _usual_span(series: Sequence[np.ndarray]) -> list[TimeStep]:
    """Estimate a fixed time step, as a list of one, or of none if the times never rise.

    It is the mean of the positive differences near their lower median, which undoes rounding and jitter.
    """
    if kind(series[0]) == "numbers":
        wide = np.result_type(*series, np.int64)
        series = [times.astype(wide) for times in series]
    spans = np.concatenate([np.diff(times) for times in series])
    spans = spans.astype("m8[us]") if spans.dtype == object else spans
    is_positive = spans > np.zeros((), spans.dtype)
    spans = np.sort(spans[is_positive])
    if not len(spans):
        return []
    usual = spans[(len(spans) - 1) // 2]
    near = spans[abs(spans / usual - 1) <= 2 * JITTER]
    return [_Span(np.asarray(usual if near[0] == near[-1] else near.mean()))]


def _misfit(step: TimeStep, series: Sequence[np.ndarray]) -> tuple[int, float]:
    """Score how badly a candidate `step` fits the time labels; lower is better.

    Returns the number of neighbours that aren't whole steps apart, and the summed error of the others.
    """
    counts = np.concatenate([step.counts(times) for times in series])
    errors = abs(counts - counts.round())
    whole = (errors <= JITTER) & (counts > 0.5)
    return int((~whole).sum()), round(float(errors[whole].sum()), 6)


def _parse(stated: StatedStep, series: Sequence[np.ndarray]) -> TimeStep:
    """Turn time_step= into a step, or raise ValueError if it doesn't suit this kind of labels."""
    labels = kind(series[0])
    if labels == "numbers" and isinstance(stated, Real) and 0 < stated < np.inf:
        return _Span(np.asarray(int(stated) if stated == int(stated) else stated))
    try:
        offset = None if labels in ("numbers", "text") else to_offset(stated)
    except (TypeError, ValueError):
        offset = None
    if offset is not None and offset.n > 0:
        name = offset.rule_code.partition("-")[0]
        if name in ("D", "W"):
            return _Span(np.asarray(offset.n * (7 if name == "W" else 1) * DAY))
        if isinstance(offset, pd.offsets.Tick):
            size = pd.Timedelta(offset)  # in its coarsest unit, so that labels keep theirs
            unit = next(unit for unit in ("s", "ms", "us", "ns") if size == size.floor(unit))
            return _Span(np.asarray(size.as_unit(unit).to_timedelta64()), in_hours=True)
        if labels != "durations" and name in _MONTHS_IN:
            return _Months.fitting(offset.n * _MONTHS_IN[name], series)
        if labels == "dates":
            return _Offset(offset)
    wanted = "a positive number" if labels == "numbers" else "a frequency such as '6h', '1D' or 'MS'"
    raise ValueError(f"The times are {labels}, so time_step= must be {wanted}, or {ROW!r}; not {stated!r}.")


def _month_numbers(times: np.ndarray) -> np.ndarray:
    """Number each date's month, so that consecutive months differ by one."""
    if times.dtype == object:
        return np.array([12 * time.year + time.month - 1 for time in times])
    return times.astype("M8[M]").astype(int)


def _month_starts(numbers: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Give the first instant of each month from `_month_numbers`, in the calendar of the dates `like`."""
    if like.dtype != object:
        return numbers.astype("M8[M]").astype("M8[s]")
    midnight = like[0].replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    return np.array([midnight.replace(year=n // 12, month=n % 12 + 1) for n in numbers.tolist()])


def _wall_times(times: np.ndarray, zone: str) -> np.ndarray:
    return pd.DatetimeIndex(times, tz="UTC").tz_convert(zone).tz_localize(None).values
