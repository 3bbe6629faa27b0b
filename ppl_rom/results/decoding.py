"""Decoding draws from a netCDF file or a Zarr store, to the values that they had before being written."""

import json
from collections.abc import Hashable

import numpy as np
import xarray as xr

from ppl_rom import cf
from ppl_rom.results import layout


def decoded(tree: xr.DataTree) -> xr.DataTree:
    """Lazily decode the dates and the CF-packed numbers of a tree that was opened without decoding.

    Packed numbers are those with attributes such as ``scale_factor``. Open the tree with `cf.UNDECODED`.
    """
    return xr.DataTree.from_dict({name: _decoded(group) for name, group in tree.to_dict().items()})


def unpacked(group: xr.Dataset) -> xr.Dataset:
    """Apply or drop the packing attributes, such as ``scale_factor``, that a reader left on variables."""
    marked = {}
    for name in group:
        if cf.PACKING & (variable := group.variables[name]).attrs.keys():
            marked[name] = cf.unpacked(variable) if _is_packed(group, name) else cf.descriptive(variable)
    return group.assign(marked) if marked else group


def _decoded(group: xr.Dataset) -> xr.Dataset:
    """Decode one group's dates and CF-packed numbers, leaving alone the variables that only look so."""
    dates = [name for name in group.variables if _is_date(group, name)]
    packed = [name for name in group.variables if _is_packed(group, name)]
    return cf.restored(cf.decoded(group, dates, packed), but=cf.PACKING)


def _is_date(group: xr.Dataset, name: Hashable) -> bool:
    """Tell whether a variable with units such as "days since 2000" should be decoded as dates.

    In our own results, the program's sites and arguments are always numbers, whatever their units.
    """
    variable = group.variables[name]
    attrs = variable.attrs
    if layout.VERSION not in group.attrs:
        return name in group.coords or ("calendar" in attrs and variable.dtype == "int64")
    # Our results were written by xarray, which gives all dates a calendar.
    not_dates = json.loads(group.attrs.get(layout.NOT_DATES, "{}"))
    is_site = attrs.get(layout.ROLE, layout.COORDINATE) != layout.COORDINATE or layout.ARGUMENT in attrs
    return "calendar" in attrs and not is_site and attrs.get("units") != not_dates.get(name)


def _is_packed(group: xr.Dataset, name: Hashable) -> bool:
    """Tell whether a variable's CF packing attributes, such as ``scale_factor``, apply to its values.

    They always do, except in results of layout version 1, which kept the data's packing attributes on values
    that were already unpacked. There they count only where the user seems to have asked the file's writer for
    them.
    """
    if not np.array_equal(group.attrs.get(layout.VERSION, 0), 1):
        return True
    variable = group.variables[name]
    only_filled = cf.PACKING & variable.attrs.keys() == {"_FillValue"}
    is_label = name in group.coords or variable.attrs.get(layout.ROLE) == layout.COORDINATE
    return only_filled or (variable.dtype.kind in "iu" and not is_label)
