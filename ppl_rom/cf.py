"""Keep the CF (Climate and Forecast) attributes on which xarray acts from changing any value.

xarray rescales or masks a variable that has attributes such as ``scale_factor``. Such packed input is
unpacked once, where it comes in, and from then on an attribute is only text. While xarray writes or decodes
a variable, the attributes that it would act on are renamed with the prefix `INERT`.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

INERT = "ppl_rom_inert_"
PACKING = frozenset({"scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"})
ENCODING = PACKING | {"dtype", "_Encoding", "coordinates"}  # these say how a file holds a variable
TIMING = frozenset({"units", "calendar", "bounds"})

# Options for opening a file with its numbers as they are stored, for `decoded`.
UNDECODED: dict[str, Any] = {"mask_and_scale": False, "decode_times": False, "decode_timedelta": False}

_RESERVED = ("_", INERT, "CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST")  # by HDF5, netCDF, Zarr or us


def unpacked(variable: xr.Variable) -> xr.Variable:
    """Turn fill values into NaN and unpack packed numbers, if the file's reader left that undone."""
    if PACKING.isdisjoint(variable.attrs):
        return variable
    alone = xr.Dataset({"packed": _hidden(variable, variable.attrs.keys() - PACKING)})
    result = xr.decode_cf(alone, decode_times=False, decode_timedelta=False).variables["packed"]
    result.attrs = {name: value for name, value in variable.attrs.items() if name not in PACKING}
    return result


def descriptive(variable: xr.Variable) -> xr.Variable:
    """Drop the attributes that describe a file rather than the values, so that any tool can save them."""
    stale = (ENCODING | {"units", "calendar"}) if _holds_times(variable) else ENCODING
    return _with_attrs(variable, {name: value for name, value in variable.attrs.items() if name not in stale})


def has_date_units(variable: xr.Variable) -> bool:
    """True if the variable's units are of the form "days since 2000-01-01"."""
    return "since" in str(variable.attrs.get("units"))


def inert(group: xr.Dataset) -> xr.Dataset:
    """Prefix the attributes of `group` that would change its values on the way to disk and back."""

    def hide(_: Hashable, variable: xr.Variable) -> xr.Variable:
        acted_on = ENCODING | TIMING if has_date_units(variable) or _holds_times(variable) else ENCODING
        reserved = [name for name in variable.attrs if str(name).startswith(_RESERVED)]
        return _hidden(variable, {*acted_on, *reserved})

    return _mapped(group, hide)


def restored(group: xr.Dataset, but: Collection[str] = ()) -> xr.Dataset:
    """Remove the prefix that `inert` added, from all attributes except those named in `but`."""
    kept = {INERT + name for name in but}

    def restore(_: Hashable, variable: xr.Variable) -> xr.Variable:
        attrs = variable.attrs.items()
        return _with_attrs(variable, {k if k in kept else k.removeprefix(INERT): v for k, v in attrs})

    return _mapped(group, restore)


def decoded(group: xr.Dataset, dates: Collection[Hashable], packed: Collection[Hashable]) -> xr.Dataset:
    """Decode the dates, durations and packed variables of a group that was opened with `UNDECODED`.

    The attributes that aren't obeyed get the prefix `INERT`. Nothing is read but the labels.

    Args:
        dates: the variables that hold dates, if their units can be read as such.
        packed: the variables whose packing attributes are to be obeyed.
    """

    def hide(name: Hashable, variable: xr.Variable) -> xr.Variable:
        is_duration = str(variable.attrs.get("dtype")).startswith("timedelta64")  # xarray's own mark
        if is_duration or (name in dates and _reads_as_dates(variable)):
            return variable
        text = set(TIMING) if name in packed else {*TIMING, *PACKING}
        if isinstance(fill := variable.attrs.get("_FillValue"), float | np.floating) and np.isnan(fill):
            text.discard("_FillValue")  # xarray gives one to all floats
        return _hidden(variable, text)

    return xr.decode_cf(_mapped(group, hide), decode_timedelta=True)


def _reads_as_dates(variable: xr.Variable) -> bool:
    """True if xarray can decode the variable as dates.

    Months and years have no fixed length in most calendars, so labels in those units stay numbers.
    """
    try:
        return has_date_units(variable) and _holds_times(_as_dates(variable))
    except (ValueError, OverflowError):
        return False


def _as_dates(variable: xr.Variable) -> xr.Variable:
    return xr.decode_cf(xr.Dataset({"dates": variable.to_base_variable()})).variables["dates"]


def _holds_times(variable: xr.Variable) -> bool:
    """True for dates and durations. Objects count too: they are cftime's dates, or text without units."""
    return variable.dtype.kind in "mMO"


def _hidden(variable: xr.Variable, names: Collection[Hashable]) -> xr.Variable:
    """Copy `variable`, with the prefix `INERT` on the attributes in `names`."""
    return _with_attrs(variable, {f"{INERT}{k}" if k in names else k: v for k, v in variable.attrs.items()})


def _with_attrs(variable: xr.Variable, attrs: Mapping[Hashable, object]) -> xr.Variable:
    variable = variable.copy(deep=False)
    variable.attrs = attrs
    return variable


def _mapped(group: xr.Dataset, change: Callable[[Hashable, xr.Variable], xr.Variable]) -> xr.Dataset:
    """Make a shallow copy of `group` in which each variable has the attributes that `change` gives it."""
    group = group.copy()
    for name, variable in group.variables.items():
        variable.attrs = change(name, variable).attrs
    return group
