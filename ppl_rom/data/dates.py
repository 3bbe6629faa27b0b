"""The forms that time labels take: numbers, durations, dates, periods and model calendars.

Every form is converted to *plain labels*, which netCDF can hold: numbers, datetime64, timedelta64 or cftime
dates. Times with a zone are kept in UTC, and periods as their starts; the attributes `ZONE` and `PERIOD` lead
back to the user's form. To accept a new form of dates, convert it in `plain` and back in `own_form`.
"""

import datetime
import json
import re
from collections.abc import Collection, Hashable, Mapping

import numpy as np
import pandas as pd
import xarray as xr

TimeAttrs = Mapping[str, object]  # the attributes of time labels

ZONE, PERIOD = "time_zone", "time_period"
DATA_DIM = "data_dim"  # an attribute: what the user's data calls the time dimension
DAY = np.timedelta64(1, "D")

_EPOCH = "microseconds since 2000-01-01"
_TIME_AS_TEXT = re.compile(r"^\W*\d|\d{4}")
_KINDS = {"f": "numbers", "i": "numbers", "u": "numbers", "m": "durations", "M": "dates"}


def plain(times: xr.DataArray | xr.Variable) -> xr.Variable:
    """Convert time labels of any shape to types that netCDF can hold, which we call plain labels.

    These are numbers, datetime64, timedelta64 or cftime dates. Times with a zone become UTC, and periods
    their starts; attributes record the zone or the period.
    """
    variable, attrs = xr.as_variable(times).to_base_variable(), dict(times.attrs)
    index = pd.Index(variable.data if variable.ndim == 1 else variable.values.ravel(), tupleize_cols=False)
    if isinstance(index, pd.CategoricalIndex) or index.dtype == object:
        index = pd.Index(index.tolist(), tupleize_cols=False)
    if index.dtype == object and index.inferred_type in ("date", "datetime"):
        index = pd.to_datetime(index, utc=getattr(index[0], "tzinfo", None) is not None)
    if isinstance(index, pd.PeriodIndex):
        attrs[PERIOD], index = index.freqstr, index.to_timestamp()
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        attrs[ZONE], index = _zone_name(index.tz), index.tz_convert(None)
    return xr.Variable(variable.dims, index.to_numpy().reshape(variable.shape), attrs)


def own_form(dim: Hashable, times: np.ndarray, attrs: TimeAttrs) -> xr.DataArray:
    """Restore the user's time zone or period to `times` from `plain`, as a coordinate along `dim`."""
    index: np.ndarray | pd.Index = times
    if times.dtype.kind == "M" and ZONE in attrs:
        index = pd.DatetimeIndex(times, tz="UTC").tz_convert(attrs[ZONE])
    elif times.dtype.kind == "M" and PERIOD in attrs:
        index = pd.DatetimeIndex(times).to_period(attrs[PERIOD])
    kept = {name: value for name, value in attrs.items() if name not in (ZONE, PERIOD, DATA_DIM)}
    return xr.Dataset(coords={dim: index})[dim].assign_attrs(kept)


def kind(times: np.ndarray) -> str:
    """Classify time labels: "numbers", "durations", "dates", "dates of the … calendar", or "text"."""
    if times.size and (calendar := getattr(times.flat[0], "calendar", None)):
        return f"dates of the {calendar} calendar"
    return _KINDS.get(times.dtype.kind, "text")


def is_dated(labels: pd.Index | np.ndarray) -> bool:
    """Return True if these labels are dates, periods or durations, in any form."""
    if not labels.size or isinstance(labels, pd.MultiIndex) or labels.dtype.kind in "fiub":
        return False
    first = labels[:1] if labels.ndim == 1 else labels.ravel()[:1]
    return kind(plain(xr.Variable("time", first)).values) not in ("numbers", "text")


def called(dim: Hashable, attrs: TimeAttrs) -> Hashable:
    """Give the user's own name for the time dimension `dim`, which may have been renamed since."""
    return str(attrs[DATA_DIM]) if DATA_DIM in attrs else dim


def require_one_kind(clocks: Collection[xr.Variable], owners: str) -> None:
    """Raise ValueError unless these time axes are of one kind, such as dates, and all or none have a zone.

    `owners` says in the message whose they are.
    """
    kinds = {"dates with a time zone" if ZONE in clock.attrs else kind(clock.values) for clock in clocks}
    if len(kinds) > 1:
        raise ValueError(
            f"{owners} have different kinds of 'time' labels: {sorted(kinds)}. Convert them to one."
        )


def refuse_text(name: Hashable, labels: np.ndarray) -> None:
    """Raise ValueError if the labels are times that were left as text, which has no order and no spacing."""
    entries = labels.tolist() if labels.dtype.kind in "OUT" else []
    texts = [str(entry) for entry in entries if isinstance(entry, str | datetime.time)]
    if any(map(_TIME_AS_TEXT.search, texts)):
        raise ValueError(
            f"{name!r} holds times as text, from {texts[0]!r} to {texts[-1]!r}. Convert them with "
            "pd.to_datetime(..., format=...) or pd.to_numeric, which name any entry that doesn't fit."
        )


def text_attrs(attrs: TimeAttrs) -> dict[str, str]:
    """Keep the attributes that are text, such as the units and the time zone."""
    return {name: value for name, value in attrs.items() if isinstance(value, str)}


def packed(dim: str, times: np.ndarray, attrs: TimeAttrs) -> xr.Variable:
    """Encode time labels for a file, in a form that gives back their type, range and resolution.

    Their attributes are held as JSON, since xarray would act on "units".
    """
    form = ""
    if times.dtype.kind in "mM":
        times, form = times.view(np.int64), str(times.dtype)
    elif kind(times).startswith("dates"):
        import cftime

        times, form = cftime.date2num(times, _EPOCH), times[0].calendar
    return xr.Variable(dim, times, {"form": form, "attrs": json.dumps(text_attrs(attrs))})


def unpacked(saved: xr.Variable) -> tuple[np.ndarray, dict[str, str]]:
    """Decode the time labels that `packed` encoded for a file. Returns them and their attributes."""
    form, attrs = saved.attrs.get("form"), json.loads(saved.attrs.get("attrs", "{}"))
    if not form or form.startswith(("datetime64", "timedelta64")):
        return saved.values.view(form) if form else saved.values, attrs
    import cftime

    return cftime.num2date(saved.values, _EPOCH, form), attrs


def shown(time: object, attrs: TimeAttrs) -> str:
    """Write one time label for a message, in the user's own time zone or period."""
    label = own_form("time", np.array([time]), attrs).to_index()[0]
    return str(label).removesuffix(" 00:00:00")


def elapsed(later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """Subtract time labels, giving float64: in days, unless the labels are plain numbers."""
    if later.dtype.kind in "fiu":
        exact = np.result_type(later, earlier).kind != "f"
        return np.subtract(later, earlier, dtype=np.int64 if exact else float).astype(float)
    differences = np.asarray(later - earlier)
    return (differences.astype("m8[us]") if differences.dtype == object else differences) / DAY


def intervals(times: np.ndarray) -> np.ndarray:
    """Return the time between neighbours along the last axis: in days, unless the labels are numbers."""
    return elapsed(times[..., 1:], times[..., :-1])


def _zone_name(zone: datetime.tzinfo) -> str:
    """Name a time zone so that pandas reads it back: by its own name, or else by its fixed offset."""
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    return str(datetime.timezone(zone.utcoffset(None) or datetime.timedelta(0)))
