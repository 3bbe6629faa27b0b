"""Convert arrays of any make, and pandas' tables, to plain numbers with labels that netCDF can hold."""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import TypeAlias, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom import cf
from ppl_rom.data import dates

Table: TypeAlias = pd.Series | pd.DataFrame
AxisLabels: TypeAlias = Sequence[Hashable] | np.ndarray | pd.Index | xr.DataArray  # along one dimension
Orders: TypeAlias = Mapping[
    Hashable, AxisLabels
]  # each dimension's labels in the model's order, as in coords=
Labelled = TypeVar("Labelled", xr.DataArray, xr.Dataset)

_NUMERAL = re.compile(r"\W*\d")


def numbers(value: object, name: str) -> np.ndarray:
    """Convert `value` to an array, with NaN for each gap: a mask, None, pd.NA or a declared fill value.

    Text among numbers is refused. An array of other objects comes back as it is.
    """
    if isinstance(value, pd.DataFrame):
        columns = [numbers(column, f"{name}.{label}") for label, column in value.items()]
        return np.stack(columns, axis=1) if columns else np.empty(value.shape)
    if isinstance(value, xr.DataArray | xr.Variable):
        value = cf.unpacked(xr.as_variable(value))
    try:
        masked = np.ma.asarray(value) if isinstance(value, list | np.ma.MaskedArray) else None
    except ValueError:
        raise ValueError(
            f"The rows of {name!r} differ in length. For experiments of unequal length, pass a list with one "
            "dict or Dataset for each."
        ) from None
    values = np.asarray(value) if masked is None else masked.data
    if masked is not None and np.ma.is_masked(masked):
        values = np.where(masked.mask, np.nan, values.astype(np.result_type(values, np.float32)))
    return _from_objects(values, value, name) if values.dtype.kind in "OUST" else values


def _from_objects(values: np.ndarray, source: object, name: str) -> np.ndarray:
    """Convert an array of Python objects or text to numbers, if it holds nothing else but gaps."""
    entries = pd.Series(values.ravel(), dtype=object)
    known = entries.dropna()
    if all(isinstance(entry, Real | Decimal | np.bool_) for entry in known):
        gaps = len(known) < len(entries) or any(isinstance(entry, Decimal) for entry in known)
        filled = entries.to_numpy(float, na_value=np.nan) if gaps else np.array(entries.tolist())
        return filled.reshape(values.shape)
    text = known[[isinstance(entry, str) for entry in known]]
    numerals = len(text) < len(known) or any(map(_NUMERAL.match, text))
    if len(text) and (isinstance(source, pd.Series) or (values.ndim and numerals)):
        words = text[pd.to_numeric(text, errors="coerce").isna()]
        at = (words if len(words) else text).index[0]
        position = tuple(map(int, np.unravel_index(at, values.shape)))
        place = source.index[at] if isinstance(source, pd.Series) else position
        raise ValueError(
            f"{name!r} holds text where real numbers belong, such as {entries[at]!r} at {place}. Tell the "
            "file's reader how it is written (na_values=, decimal= or thousands= in pd.read_csv), or use "
            "pd.to_numeric. A column of labels belongs in the index."
        )
    return values


def from_pandas(
    table: Table, name: str, dims: Sequence[Hashable], orders: Collection[Hashable]
) -> xr.DataArray:
    """Convert a table to an array, with one of `dims` for each level of its index and then of its columns.

    Entries that have no row are NaN. `orders` holds the dimensions whose labels will be put in order later,
    so that the table needn't show an order.
    """
    if not len(table):
        raise ValueError(f"The data is empty: the table of {name!r} has no rows.")
    values, axis = numbers(table, name), 0
    coords: dict[Hashable, pd.Index] = {}
    for index in table.axes:
        own = dims[axis : axis + index.nlevels]
        if isinstance(index, pd.MultiIndex):
            values, labels = _unstacked(values, axis, index.set_names(own), name, orders)
            coords |= dict(zip(own, labels, strict=True))
        elif index.name is not None or not index.identical(pd.RangeIndex(len(index))):
            coords[own[0]] = index.rename(own[0])
        axis += index.nlevels
    return plain_labels(xr.DataArray(values, coords, dims))


def level_names(table: Table) -> list[Hashable]:
    """List the names of the levels of the index and then of the columns, with None for an unnamed one."""
    return [name for index in table.axes for name in index.names]


def _unstacked(
    values: np.ndarray, axis: int, index: pd.MultiIndex, name: str, orders: Collection[Hashable]
) -> tuple[np.ndarray, list[pd.Index]]:
    """Spread `axis` of `values` into an axis for each level of `index`, and give the labels of those axes."""
    if (blank := index.to_frame(index=False).isna()).any(axis=None):
        raise ValueError(f"{name!r} has rows with no {blank.any().idxmax()!r} label. Fill or drop them.")
    if index.has_duplicates:
        labels = ", ".join(map("{}={}".format, index.names, index[index.duplicated()][0]))
        raise ValueError(f"{name!r} has repeated rows for {labels}. Drop one, or average them.")
    levels = [_ordered_labels(index, level, name, orders) for level in range(index.nlevels)]
    codes = tuple(labels.get_indexer(index.get_level_values(at)) for at, labels in enumerate(levels))
    shape = (*values.shape[:axis], *map(len, levels), *values.shape[axis + 1 :])
    spread = np.empty(shape, values.dtype)
    if spread.size > values.size:  # some combinations of labels have no row
        spread = np.full(shape, np.nan, np.result_type(values, "f4"))
    spread[(slice(None),) * axis + codes] = values
    return spread, levels


def _ordered_labels(index: pd.MultiIndex, level: int, name: str, orders: Collection[Hashable]) -> pd.Index:
    """Order the labels of one MultiIndex level: categories in their own order, others as they are listed.

    If the table keeps to no one order, numbers and dates are sorted. Names aren't, since "s10" would come
    before "s2".
    """
    labels = index.get_level_values(level)
    codes, found = labels.factorize()
    if isinstance(labels, pd.CategoricalIndex):
        return found.sort_values()
    groups = pd.Series(codes).groupby([each for at, each in enumerate(index.codes) if at != level])
    fullest = pd.Index(codes[groups.ngroup() == groups.size().argmax()])
    places = pd.Series(fullest.get_indexer(codes)).groupby(groups.ngroup())
    if len(fullest) == len(found) and not (places.diff() < 0).any():
        return found[fullest].rename(labels.name)
    if found.inferred_type != "string" or labels.name in orders:
        return found.sort_values().rename(labels.name)
    raise ValueError(
        f"{name!r} lists its {labels.name!r} labels in no fixed order. Give the model's order, as in "
        f"coords={{{labels.name!r}: {sorted(found)[:3]}}}."
    )


def plain_labels(item: Labelled) -> Labelled:
    """Convert coordinates from pandas' own types to NumPy's. A MultiIndex's levels become coordinates."""
    if stacked := [dim for dim in item.dims if isinstance(item.indexes.get(dim), pd.MultiIndex)]:
        item = item.reset_index(stacked)
    foreign = {
        name: dates.plain(coord)
        for name, coord in item.coords.items()
        if coord.ndim <= 1 and (coord.dtype == object or not isinstance(coord.dtype, np.dtype))
    }
    for variable in foreign.values():
        if variable.size and isinstance(variable.values.flat[0], pd.Interval):
            variable.values = np.array([str(label) for label in variable.values.flat]).reshape(variable.shape)
    return item.assign_coords(foreign) if foreign else item


def same_labels(given: pd.Index, wanted: pd.Index) -> bool:
    """Return True if the labels are equal, or are the same grid rounded to another precision."""
    if given.equals(wanted):
        return True
    if given.dtype.kind != "f" or wanted.dtype.kind != "f" or not 1 < len(wanted) == len(given):
        return False
    spacing = np.abs(np.diff(wanted)).min()
    return np.allclose(given, wanted, rtol=0, atol=0.01 * spacing)


def in_order_of(array: Labelled, wanted: Mapping[Hashable, pd.Index], owner: str) -> Labelled:
    """Reorder `array` to match the `wanted` labels, which are those of `owner`, or raise ValueError.

    A dimension that has no labels, or another length, is left for the caller's check of the shape.
    """
    for dim, labels in wanted.items():
        given = array.indexes.get(dim) if dim in array.dims else None
        if given is None or len(given) != len(labels) or same_labels(given, labels):
            continue
        if not given.is_unique or not labels.isin(given).all():
            raise ValueError(
                f"The {dim!r} labels differ from those of {owner}: {listed(given)} against {listed(labels)}. "
                "To go by position, drop the labels or pass .values."
            )
        array = array.isel({dim: given.get_indexer(labels)})
    return array


def at_labels(array: xr.DataArray, dims: Collection[Hashable], coords: Mapping) -> xr.DataArray:
    """Select the entries of `array` that `coords` label, in their order, along the `dims` that both have."""
    wanted = {dim: coords[dim].values for dim in dims if dim in coords and dim in array.indexes}
    return array.sel({dim: at for dim, at in wanted.items() if not np.array_equal(at, array[dim].values)})


def listed(labels: pd.Index) -> str:
    """Write the first few labels for a message."""
    more = ", …" if len(labels) > 6 else ""
    return f"[{', '.join(map(repr, labels[:6].tolist()))}{more}]"
