"""Time labels: their plain form, the step between them, and the labels that follow.

Plain labels are what netCDF holds: numbers, datetime64, timedelta64 or cftime dates. Times with a zone are
kept in UTC, and periods as their starts; the attributes `ZONE` and `PERIOD` lead back to the user's form.
"""

import datetime
import json
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Protocol

import numpy as np
import pandas as pd
import xarray as xr
from pandas.tseries.frequencies import to_offset

ZONE, PERIOD = "time_zone", "time_period"
STEP = "time_step"  # the user's time_step=, as text: a number, a frequency such as "B", or ROW
ROW = "row"  # each row is one step, whatever its time

DATA_DIM = "data_dim"  # what the user's data calls the dimension

_JITTER = 0.02  # the share of a step by which a logger's clock, or rounding, may be off
_SNAP = 0.2  # the same, where the user has said what the step is
_EPOCH = "microseconds since 2000-01-01"
_TIME_AS_TEXT = re.compile(r"^\W*\d|\d{4}")

_DAY = np.timedelta64(1, "D")
_MONTH_SCATTER = 3  # days by which dates may stray from one place in the month
_MONTHS_IN = {"M": 1, "Q": 3, "Y": 12}


def plain(times: xr.DataArray | xr.Variable) -> xr.Variable:
    """Labels along one dimension, or a single one, in their plain form."""
    variable, attrs = xr.as_variable(times).to_base_variable(), dict(times.attrs)
    index = pd.Index(variable.data if variable.ndim else variable.values[None], tupleize_cols=False)
    if isinstance(index, pd.CategoricalIndex) or index.dtype == object:
        index = pd.Index(index.tolist(), tupleize_cols=False)
    if index.dtype == object and index.inferred_type in ("date", "datetime"):
        index = pd.to_datetime(index, utc=getattr(index[0], "tzinfo", None) is not None)
    if isinstance(index, pd.PeriodIndex):
        attrs[PERIOD], index = index.freqstr, index.to_timestamp()
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        attrs[ZONE], index = _zone_name(index.tz), index.tz_convert(None)
    return xr.Variable(variable.dims, index.to_numpy().reshape(variable.shape), attrs)


def own_form(dim: Hashable, times: np.ndarray, attrs: Mapping[Any, Any]) -> xr.DataArray:
    """Plain labels as the user gave theirs."""
    index: Any = times
    if times.dtype.kind == "M" and ZONE in attrs:
        index = pd.DatetimeIndex(times, tz="UTC").tz_convert(attrs[ZONE])
    elif times.dtype.kind == "M" and PERIOD in attrs:
        index = pd.DatetimeIndex(times).to_period(attrs[PERIOD])
    kept = {name: value for name, value in attrs.items() if name not in (ZONE, PERIOD, DATA_DIM)}
    return xr.Dataset(coords={dim: index})[dim].assign_attrs(kept)


def kind(times: np.ndarray) -> str:
    """What plain labels are: "numbers", "durations", "dates", "dates of the … calendar", or "text"."""
    if calendar := times.size and getattr(times.flat[0], "calendar", None):
        return f"dates of the {calendar} calendar"
    return {"f": "numbers", "i": "numbers", "u": "numbers", "m": "durations", "M": "dates"}.get(
        times.dtype.kind, "text"
    )


def is_dated(labels: pd.Index | np.ndarray) -> bool:
    """Whether these labels are dates, periods or durations, of any make."""
    if not len(labels) or isinstance(labels, pd.MultiIndex):
        return False
    return kind(plain(xr.Variable("time", labels[:1])).values) not in ("numbers", "text")


def refuse_text(name: Hashable, labels: np.ndarray) -> None:
    """Times that were left as text have no order and no spacing."""
    texts = (
        [str(label) for label in labels.tolist() if isinstance(label, str | datetime.time)]
        if labels.dtype.kind in "OUT"
        else []
    )
    if any(map(_TIME_AS_TEXT.search, texts)):
        raise ValueError(
            f"{name!r} holds times as text, from {texts[0]!r} to {texts[-1]!r}. Convert them with "
            "pd.to_datetime(..., format=...) or pd.to_numeric, which name any entry that doesn't fit."
        )


def packed(dim: str, times: np.ndarray, attrs: Mapping[Any, Any]) -> xr.Variable:
    """Plain labels for a file, in a form that gives back their type, range and resolution."""
    form = ""
    if times.dtype.kind in "mM":
        times, form = times.view(np.int64), str(times.dtype)
    elif kind(times).startswith("dates"):
        import cftime

        times, form = cftime.date2num(times, _EPOCH), times[0].calendar
    texts = {name: value for name, value in attrs.items() if isinstance(value, str)}
    return xr.Variable(dim, times, {"form": form, "attrs": json.dumps(texts)})  # xarray would act on "units"


def unpacked(saved: xr.Variable) -> tuple[np.ndarray, dict[str, Any]]:
    form, attrs = saved.attrs.get("form"), json.loads(saved.attrs.get("attrs", "{}"))
    if not form or form.startswith(("datetime64", "timedelta64")):
        return saved.values.view(form) if form else saved.values, attrs
    import cftime

    return cftime.num2date(saved.values, _EPOCH, form), attrs


def shown(time: Any, attrs: Mapping[Any, Any]) -> str:
    """A plain label, for a message."""
    label = own_form("time", np.array([time]), attrs).to_index()[0]
    return str(label).removesuffix(" 00:00:00")


def elapsed(later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """Differences of plain labels in float64: in days, unless they are numbers."""
    if later.dtype.kind in "fiu":
        exact = np.result_type(later, earlier).kind != "f"
        return np.subtract(later, earlier, dtype=np.int64 if exact else float).astype(float)
    differences = np.asarray(later - earlier)
    return (differences.astype("m8[us]") if differences.dtype == object else differences) / _DAY


class TimeStep(Protocol):
    """The time from one row to the next."""

    def counts(self, times: np.ndarray) -> np.ndarray:
        """(T - 1,): how many steps lie between neighbours, with fractions; NaN where there is no saying."""

    def after(self, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The times that are whole numbers of steps after `starts`."""


@dataclass(frozen=True)
class _Span:
    """A number, or a timedelta64."""

    size: Any
    in_hours: bool = False  # or finer: 24 of them aren't always a day

    def counts(self, times: np.ndarray) -> np.ndarray:
        size = self.size / _DAY if isinstance(self.size, np.timedelta64) else self.size
        return elapsed(times[1:], times[:-1]) / size

    def after(self, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        spans = self.size * counts
        return starts + (spans.astype("m8[us]").astype(object) if starts.dtype == object else spans)

    def __str__(self) -> str:
        if not isinstance(self.size, np.timedelta64):
            return f"{self.size:.6g}"
        units: dict[Any, str] = {"D": "D", "h": "h", "m": "min", "s": "s", "ms": "ms", "us": "us", "ns": "ns"}
        unit = next(unit for unit in list(units)[self.in_hours :] if not self.size % np.timedelta64(1, unit))
        return repr(f"{self.size // np.timedelta64(1, unit)}{units[unit]}")


@dataclass(frozen=True)
class _Months:
    """Calendar months. Dates keep their distance from the month's start, middle or end: 0 to 2 `halves`."""

    size: int
    halves: int

    @classmethod
    def fitting(cls, size: int, clocks: Sequence[np.ndarray]) -> "_Months":
        return min((cls(size, halves) for halves in (0, 2, 1)), key=lambda months: months.scatter(clocks))

    def scatter(self, clocks: Sequence[np.ndarray]) -> float:
        return max(np.ptp(elapsed(times, self._anchors(times, 0))) for times in clocks)

    def counts(self, times: np.ndarray) -> np.ndarray:
        strays = np.abs(np.diff(elapsed(times, self._anchors(times, 0)))) > _MONTH_SCATTER
        return np.where(strays, np.nan, np.diff(_month_numbers(times)) / self.size)

    def after(self, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return self._anchors(starts, self.size * counts) + (starts - self._anchors(starts, 0))

    def _anchors(self, times: np.ndarray, ahead: Any) -> np.ndarray:
        months = _month_numbers(times) + ahead
        first, following = (_month_starts(each, times[0]) for each in (months, months + 1))
        return first + (following - first) * self.halves // 2

    def __str__(self) -> str:
        return repr({1: "MS", 3: "QS", 12: "YS"}.get(self.size, f"{self.size}MS"))


@dataclass(frozen=True)
class _Offset:
    """Any other frequency of pandas, such as working days."""

    offset: pd.DateOffset

    def counts(self, times: np.ndarray) -> np.ndarray:
        at = pd.date_range(times.min(), times.max(), freq=self.offset).get_indexer(times)
        return np.diff(np.where(at < 0, np.nan, at))

    def after(self, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        pairs = np.broadcast(starts, counts)
        return pd.DatetimeIndex([pd.Timestamp(start) + count * self.offset for start, count in pairs]).values

    def __str__(self) -> str:
        return repr(self.offset.freqstr)


@dataclass(frozen=True)
class _Local:
    """A step on the clocks of a time zone, where a day may have 23 or 25 hours."""

    step: TimeStep
    zone: str

    def counts(self, times: np.ndarray) -> np.ndarray:
        return self.step.counts(_local(times, self.zone))

    def after(self, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        local = pd.DatetimeIndex(self.step.after(_local(starts, self.zone), counts))
        return (
            local.tz_localize(self.zone, np.ones(len(local), bool), "shift_forward").tz_convert(None).values
        )

    def __str__(self) -> str:
        return str(self.step)


def step_of(clocks: Sequence[np.ndarray], attrs: Mapping[Any, Any], stated: Any = None) -> TimeStep | None:
    """The `stated` step; or else the one that most neighbours in these series are apart, if there are any."""
    zone, labels = attrs.get(ZONE), kind(clocks[0])
    if stated is None and (earlier := _stated_earlier(clocks, attrs)):
        return earlier
    if stated is None:
        clocks = [times for times in clocks if len(times) > 1 and labels != "text"]
    if not clocks:
        return None
    steps = _candidates(clocks, stated)
    if zone and labels == "dates":
        local = [_Local(step, zone) for step in _candidates([_local(each, zone) for each in clocks], stated)]
        fixed = [replace(step, in_hours=True) for step in steps if isinstance(step, _Span)]
        steps = [*local, *fixed] if _spans_days(clocks, stated) else [*fixed, *local]
    return steps[0] if len(steps) == 1 else min(steps, key=lambda step: _misfit(step, clocks), default=None)


def _stated_earlier(clocks: Sequence[np.ndarray], attrs: Mapping[Any, Any]) -> TimeStep | None:
    """The step in the attribute `STEP`, unless the labels have been thinned or replaced since."""
    if not is_stated(attrs):
        return None
    try:
        step = step_of(clocks, attrs, float(attrs[STEP]) if kind(clocks[0]) == "numbers" else attrs[STEP])
    except ValueError:
        return None
    return step if step and all((whole_counts(step, times, True) == 1).all() for times in clocks) else None


def is_stated(attrs: Mapping[Any, Any]) -> bool:
    """Whether labels with these attributes were matched to a step that the user gave."""
    return attrs.get(STEP, ROW) != ROW


def whole_counts(step: TimeStep, times: np.ndarray, stated: bool = False) -> np.ndarray:
    """(T - 1,): the steps between neighbours; 0 where that isn't a positive whole number."""
    counts, slack = step.counts(times), _SNAP if stated else _JITTER
    if times.dtype.kind == "f" and len(times) > 1:  # large labels in float32 are coarse
        slack += min(0.2, 2 * abs(step.counts(np.array([0, np.spacing(np.abs(times).max())]))[0]))
    errors = counts - np.rint(counts)
    errors = np.cumsum(errors) if stated else errors  # a step that is slightly wrong must not pass
    return np.where(np.abs(errors) <= slack, np.rint(counts), 0).clip(0).astype(int)


def following(times: np.ndarray, attrs: Mapping[Any, Any], last: Any, count: int) -> np.ndarray | None:
    """The `count` labels after `last`, at the pace of `times`. None unless that is even."""
    step = step_of([times], attrs)
    if step is None or (whole_counts(step, times, is_stated(attrs)) != 1).any():
        return None
    return step.after(np.array([last]), np.arange(1, count + 1))


def _candidates(clocks: Sequence[np.ndarray], stated: Any) -> list[TimeStep]:
    """Of two that fit equally well, the first is meant."""
    if stated is not None:
        return [_parse(stated, clocks)]
    steps: list[TimeStep] = [] if (span := _usual_span(clocks)) is None else [_Span(span)]
    if kind(clocks[0]).startswith("dates"):
        strides = np.concatenate([np.diff(_month_numbers(times)) for times in clocks])
        if (strides > 0).all():
            months = _Months.fitting(int(strides.min()), clocks)
            equal = np.ptp(np.concatenate([elapsed(times[1:], times[:-1]) for times in clocks])) == 0
            steps.insert(int(equal and months.scatter(clocks) > 0), months)
    return steps


def _usual_span(clocks: Sequence[np.ndarray]) -> Any:
    """The mean of the differences near the (lower) median one, which undoes rounding and jitter."""
    numbers = clocks[0].dtype.kind in "fiu"
    wide = np.result_type(*clocks, np.int64) if numbers else None
    spans = np.concatenate([np.diff(times.astype(wide) if numbers else times) for times in clocks])
    spans = spans.astype("m8[us]") if spans.dtype == object else spans
    if not len(spans := np.sort(spans[spans > np.zeros((), spans.dtype)])):
        return None
    usual = spans[(len(spans) - 1) // 2]
    near = spans[np.abs(spans / usual - 1) <= 2 * _JITTER]
    return usual if near[0] == near[-1] else near.mean()


def _misfit(step: TimeStep, clocks: Sequence[np.ndarray]) -> tuple[int, float]:
    """How many neighbours aren't whole steps apart, and how far off the others are."""
    counts = np.concatenate([step.counts(times) for times in clocks])
    errors = np.abs(counts - np.rint(counts))
    whole = (errors <= _JITTER) & (counts > 0.5)
    return int((~whole).sum()), round(float(errors[whole].sum()), 6)


def _spans_days(clocks: Sequence[np.ndarray], stated: Any) -> bool:
    if stated is not None:
        step = _parse(stated, clocks)
        return not (isinstance(step, _Span) and step.in_hours)
    return all((elapsed(times[1:], times[:-1]) > 0.9).all() for times in clocks)


def _parse(stated: Any, clocks: Sequence[np.ndarray]) -> TimeStep:
    labels = kind(clocks[0])
    number = isinstance(stated, Real) and not isinstance(stated, np.timedelta64)
    if labels == "numbers" and number and 0 < stated < np.inf:
        return _Span(int(stated) if stated == int(stated) else stated)
    if labels not in ("numbers", "text") and not number:
        try:
            offset = to_offset(pd.Timedelta(stated) if isinstance(stated, np.timedelta64) else stated)
        except (TypeError, ValueError):
            offset = None
        if offset is not None and offset.n > 0:
            name = offset.rule_code.partition("-")[0]
            if name in ("D", "W"):
                return _Span(offset.n * (7 if name == "W" else 1) * _DAY)
            if isinstance(offset, pd.offsets.Tick):
                size = pd.Timedelta(offset)  # in its coarsest unit, so that labels keep theirs
                unit = next(unit for unit in ("s", "ms", "us", "ns") if size == size.floor(unit))
                return _Span(size.as_unit(unit).to_timedelta64(), in_hours=True)
            if labels != "durations" and name[1:] in ("S", "E") and name[0] in _MONTHS_IN:
                return _Months.fitting(offset.n * _MONTHS_IN[name[0]], clocks)
            if labels == "dates":
                return _Offset(offset)
    wanted = "a positive number" if labels == "numbers" else "a frequency such as '6h', '1D' or 'MS'"
    raise ValueError(f"The times are {labels}, so time_step= must be {wanted}, or {ROW!r}; not {stated!r}.")


def _month_numbers(times: np.ndarray) -> np.ndarray:
    if times.dtype == object:
        return np.array([12 * time.year + time.month - 1 for time in times])
    return times.astype("M8[M]").astype(int)


def _month_starts(numbers: np.ndarray, like: Any) -> np.ndarray:
    if isinstance(like, np.datetime64):
        return numbers.astype("M8[M]").astype("M8[s]")
    midnight = like.replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    return np.array([midnight.replace(year=n // 12, month=n % 12 + 1) for n in numbers.tolist()])


def _local(times: np.ndarray, zone: str) -> np.ndarray:
    return pd.DatetimeIndex(times, tz="UTC").tz_convert(zone).tz_localize(None).values


def _zone_name(zone: datetime.tzinfo) -> str:
    """A name that pandas reads back: the zone's own, or else its fixed offset."""
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    offset = zone.utcoffset(None)
    return str(datetime.timezone(offset or datetime.timedelta(0)))
