"""What a user passes, as the model's arguments with labels that agree."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom import cf
from ppl_rom.data import frames, names, tables, times
from ppl_rom.data.names import EXPERIMENT, STATIC, TIME

Dims = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Arguments:
    """Of one experiment, or of several along a dimension."""

    arrays: dict[str, xr.DataArray]
    others: dict[str, Any]  # what isn't an array of numbers: part of the program
    labels: xr.Dataset  # a Dataset's coordinates, and its other variables without their values
    filled: frozenset[str] = frozenset()  # the arrays that were given NaN for labels that they lacked

    @property
    def items(self) -> list[Any]:
        return [*self.arrays.values(), self.labels]

    @property
    def sizes(self) -> dict[Hashable, int]:
        return {dim: size for array in self.arrays.values() for dim, size in array.sizes.items()}

    def coord(self, name: Hashable) -> xr.Variable | None:
        return next((item.coords.variables[name] for item in self.items if name in item.coords), None)

    def dates_along(self, dim: Hashable) -> dict[Hashable, xr.Variable]:
        """The coordinates with a date or a duration for each row of `dim`, perhaps in each experiment."""
        return {
            name: coord.to_base_variable().transpose(..., dim)
            for item in self.items
            for name, coord in item.coords.variables.items()
            if set(coord.dims) - {EXPERIMENT} == {dim} and times.is_dated(coord.values.ravel())
        }

    def map(self, change: Callable[[Any], Any], along: Hashable | None = None) -> "Arguments":
        """With `change` made to every labelled item, or to those that run `along` a dimension."""
        *arrays, labels = (
            change(item) if along is None or along in item.dims else item for item in self.items
        )
        return replace(self, arrays=dict(zip(self.arrays, arrays, strict=True)), labels=labels)

    def renamed(self, new_names: Mapping[Hashable, Hashable]) -> "Arguments":
        def rename(item: Any) -> Any:
            own = {
                old: new for old, new in new_names.items() if old != new and old in (*item.dims, *item.coords)
            }
            clashes = [new for new in own.values() if new in item.coords and new not in item.dims]
            return item.drop_vars(clashes).rename(own) if own else item

        return self.map(rename)

    def transposed(self, orders: Mapping[str, Sequence[Hashable]]) -> "Arguments":
        """With each array's last dims in the given order, if it has them."""
        arrays = {
            name: array.transpose(..., *orders.get(name, ()), missing_dims="ignore")
            for name, array in self.arrays.items()
        }
        return replace(self, arrays=arrays)

    def reindexed(self, dim: Hashable, labels: xr.Variable) -> "Arguments":
        """Each item that is labelled along `dim` on these `labels`, with NaN for those that it lacks."""
        wanted = labels.to_index()

        def reindex(item: Any) -> Any:
            if dim in item.indexes and not tables.same_labels(item.indexes[dim], wanted):
                item = item.reindex({dim: wanted})
            size = item.sizes[dim]  # of a plain array, which along time may end early
            fits = size == len(wanted) or (dim == TIME and size < len(wanted))
            return item.assign_coords({dim: labels[:size]}) if fits else item

        result = self.map(reindex, dim)
        longer = {name for name, array in result.arrays.items() if array.size > self.arrays[name].size}
        return replace(result, filled=self.filled | longer)

    def described(self, name: Hashable, attrs: Mapping[str, Any]) -> "Arguments":
        """With more attributes on a coordinate, if it is there."""

        def describe(item: Any) -> Any:
            return item.assign_coords({name: item[name].assign_attrs(attrs)}) if name in item.coords else item

        return self.map(describe) if attrs else self

    def coords(self) -> xr.Coordinates:
        variables = {
            name: coord for item in self.items[::-1] for name, coord in item.coords.variables.items()
        }
        return xr.Dataset(coords=variables).coords


def arguments_of(model: Callable[..., Any], data: Any, stated_names: Mapping[Any, str]) -> dict[str, Any]:
    """All of a dict; of a Dataset, a frame or a named array, what the model has arguments for."""
    if isinstance(data, xr.DataArray | pd.Series) and data.name is not None:
        data = data.to_dataset() if isinstance(data, xr.DataArray) else data.to_frame()
    if not isinstance(data, Mapping | pd.DataFrame):
        raise TypeError(
            "The data must be a dict, a Dataset or a DataFrame that has the model's arguments by name, as in "
            f"{{'y': y}}; got a {type(data).__name__}."
        )
    if not isinstance(data, xr.Dataset | pd.DataFrame):
        return dict(data)
    parameters: Mapping[Any, Any] = inspect.signature(model).parameters
    bound = model.keywords if isinstance(model, functools.partial) else ()
    every = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if isinstance(data, pd.DataFrame):
        variables, labels = frames.variables(data, stated_names, parameters)
    else:
        variables, labels = ({name: data[name] for name in part} for part in (data.data_vars, data.coords))
    if every:  # a frame's index is no argument unless it is asked for
        parameters = {**variables, **(labels if isinstance(data, xr.Dataset) else {}), **parameters}
    wanted = [name for name in parameters if name not in bound]
    arguments = {str(name): value for name, value in (variables | labels).items() if name in wanted}
    if (variables or not arguments) and wanted and not arguments.keys() & variables.keys():
        raise ValueError(
            f"None of the data's variables {list(variables)[:8]} is an argument of the model {wanted}. "
            + _advice(list(map(str, variables)), wanted, isinstance(data, pd.DataFrame))
        )
    return arguments


def _advice(variables: list[str], wanted: list[str], table: bool) -> str:
    for variable in variables:
        if close := get_close_matches(variable.strip().lower(), wanted, 1, 0.8):
            return f"Rename them to match: {variable!r} may be {close[0]!r}."
    if table and any(variable.startswith("Unnamed: ") for variable in variables):
        return "If the file has lines above its header, skip them with skiprows=."
    return "Rename them to match." + f" If the columns are sensors, pass {{{wanted[0]!r}: frame}}." * table


def with_time_labels(data: Any, stated_names: Mapping[Any, str], replaced: dict[Hashable, str]) -> Any:
    """Where a Dataset has its times as a variable along another dimension, they become that dimension.

    That one's name is noted in `replaced`.
    """
    if not isinstance(data, xr.Dataset):
        return data
    stated = [name for name, role in stated_names.items() if role == TIME]
    found = [name for name in data.variables if (name in stated if stated else names.means_time(name))]
    if len(found) != 1 or data[found[0]].ndim != 1 or (dim := data[found[0]].dims[0]) == found[0]:
        return data
    if not stated and (
        dim == EXPERIMENT or names.means_experiment(dim) or any(map(times.is_dated, data.indexes.values()))
    ):
        return data  # such as the day of each run
    if isinstance(data.indexes.get(dim), pd.MultiIndex):
        raise ValueError(f"The times are stacked with other labels along {dim!r}. Use data.unstack({dim!r}).")
    replaced[dim] = TIME
    return data.swap_dims({dim: found[0]})


def read_arguments(
    given: Mapping[str, Any],
    source: Any,
    dims: Dims,
    orders: Mapping[Any, Any],
    stated_names: Mapping[Any, str],
) -> Arguments:
    """`given`, taken from the user's `source`, as labelled arrays. `orders` as in `tables.from_pandas`."""
    arrays, others = {}, {}
    for name, value in given.items():
        stated = [dims[name]] if isinstance(dims.get(name), str) else list(dims.get(name, ()))
        if isinstance(value, tables.Table):
            shared = isinstance(source, tables.Table)
            value = frames.labelled(value, name, stated, orders, stated_names, shared)
        if (array := _as_array(name, value, stated)) is not None:
            arrays[name] = array
        else:
            others[name] = value.item() if getattr(value, "shape", None) == () else value
    for name in [name for name in arrays if isinstance(given[name], tables.Table)]:
        arrays[name] = _on_known_dims(name, arrays, orders)
    labels = xr.Dataset()
    if isinstance(source, xr.Dataset):
        blanks = {name: blank(source[name].variable) for name in source.data_vars if name not in given}
        labels = tables.plain_labels(xr.Dataset(blanks, source.coords))
    return Arguments(arrays, others, labels)


def jax_dtype(dtype: np.dtype) -> np.dtype:
    """The type in which a model gets such an array."""
    return jax.dtypes.canonicalize_dtype(float if dtype.kind == "f" else dtype)


def _on_known_dims(name: str, arrays: Mapping[str, xr.DataArray], orders: Mapping[Any, Any]) -> xr.DataArray:
    """pandas pairs rows by label, not by name. So a table's dates, or an axis with no name, join others'."""
    array = arrays[name]
    known = {dim: pd.Index(labels) for dim, labels in orders.items() if np.ndim(labels) == 1}
    for other in arrays.values():
        known |= {dim: labels for dim, labels in other.indexes.items() if dim not in known}

    def match(dim: Hashable, own: pd.Index) -> Hashable | None:
        dated = times.is_dated(own) and dim != TIME
        if dim in orders or not (dated or str(dim).startswith(f"{name}_dim_")):
            return None
        for other, labels in known.items():
            if other not in array.dims and labels.dtype.kind == own.dtype.kind:
                shared = own.isin(labels)
                whole = shared.all() and (own.dtype.kind not in "fiu" or len(own) == len(labels))
                if whole or (dated and shared.any()):
                    return other
        return None

    found = {dim: new for dim, own in array.indexes.items() if (new := match(dim, own)) is not None}
    return array.rename(found) if len({*found.values()}) == len(found) else array  # as in a covariance


def blank(variable: xr.Variable) -> xr.Variable:
    """Its dimensions and attributes, in no memory."""
    return xr.Variable(variable.dims, np.broadcast_to(np.float32(0), variable.shape), variable.attrs)


def _as_array(name: str, value: Any, stated: list[Any]) -> xr.DataArray | None:
    """None for what a program may branch on or size arrays by: whole numbers, strings and other objects."""
    if not (hasattr(value, "__array__") or isinstance(value, float | complex | list)):
        return None
    own_labels = isinstance(value, xr.DataArray) and name in value.coords
    values = value.values if own_labels and value.dtype.kind in "OUT" else tables.numbers(value, name)
    if values.dtype.kind == "c":
        raise ValueError(f"{name!r} is complex. Pass its real and imaginary parts as separate components.")
    if values.dtype.kind in "mMO" and times.is_dated(values.ravel()):
        raise ValueError(
            f"{name!r} holds dates or durations, but a model takes numbers. Convert it, to days, say."
        )
    if values.dtype.kind not in "fiub" or (values.ndim == 0 and values.dtype.kind != "f"):
        return None
    if values.dtype.kind != "b" and values.itemsize < 4:  # in which a model's arithmetic would overflow
        values = values.astype(np.float32 if values.dtype.kind == "f" else np.int32)
    values = values.astype(values.dtype.newbyteorder("="), copy=False)  # JAX takes no other
    if isinstance(value, xr.DataArray):
        attrs = {key: each for key, each in value.attrs.items() if key not in cf.PACKING}
        array = tables.plain_labels(xr.DataArray(values, value.coords, value.dims, attrs=attrs))
        return array.transpose(..., *(dim for dim in stated if dim in array.dims))
    if len(stated) > values.ndim or (EXPERIMENT in stated and len(stated) < values.ndim):
        raise ValueError(f"dims names {stated} for {name!r}, which has shape {values.shape}: name each axis.")
    unnamed = [f"{name}_dim_{axis}" for axis in range(values.ndim - len(stated))]
    return xr.DataArray(values, dims=unnamed + stated, attrs={STATIC: 1} if isinstance(value, float) else {})


def aligned(
    records: list[Arguments], coords: Mapping[Any, Any], time: Hashable | None, source: str = "coords="
) -> list[Arguments]:
    """With one order along each dimension but `time`: that of `coords`, where it says."""
    dims = {dim: None for record in records for item in record.items for dim in item.dims}
    for dim in dims:
        if dim in coords:
            labels = tables.plain_labels(xr.Dataset(coords={dim: coords[dim]}))[dim].variable
            records = [_on_labels(record, dim, labels, source, relabel=True) for record in records]
        elif dim != time and (found := _own_order(records, dim, time)) is not None:
            records = [_on_labels(record, dim, *found) for record in records]
    return records


def _own_order(
    records: list[Arguments], dim: Hashable, time: Hashable | None
) -> tuple[xr.Variable, str] | None:
    """The labels of an argument that describes the sensors, if others disagree with it."""
    labelled = [
        (f"{name!r}" + f" of experiment {number}" * (len(records) > 1), array)
        for number, record in enumerate(records)
        for name, array in record.arrays.items()
        if dim in array.dims and dim in array.indexes
    ]
    constants = [(name, array) for name, array in labelled if time is not None and time not in array.dims]
    if not _differing(labelled, dim):
        return None
    (name, first), *_ = deciding = constants or labelled
    if dim != EXPERIMENT and (others := _differing(deciding, dim)):
        raise ValueError(
            f"{others[0][0]} has other {dim!r} labels than {name}, or another order: "
            f"{_listed(others[0][1].indexes[dim])} against {_listed(first.indexes[dim])}. Give the model's "
            f"order, with coords={{{dim!r}: [...]}}."
        )
    return first[dim].variable, name


def _differing(named: list[tuple[str, xr.DataArray]], dim: Hashable) -> list[tuple[str, xr.DataArray]]:
    return [each for each in named if not tables.same_labels(each[1].indexes[dim], named[0][1].indexes[dim])]


def _on_labels(
    record: Arguments, dim: Hashable, labels: xr.Variable, source: str, relabel: bool = False
) -> Arguments:
    wanted = labels.to_index()
    for name, item in [*record.arrays.items(), ("the data", record.labels)]:
        if (
            dim not in item.dims
            or (given := item.indexes.get(dim)) is None
            or tables.same_labels(given, wanted)
        ):
            continue
        if not (unknown := given[~given.isin(wanted)]).empty:
            if relabel and given.equals(pd.RangeIndex(len(wanted))):  # they only count
                unlabelled = record.map(lambda item: item.drop_vars(dim, errors="ignore"), dim)
                return unlabelled.reindexed(dim, labels)
            raise ValueError(
                f"{name!r} has the {dim!r} labels {_listed(unknown)}, which are not in {source}: "
                f"{_listed(wanted)}. Rename or drop them."
            )
        if given.has_duplicates:
            raise ValueError(f"{name!r} has the {dim!r} labels {_listed(given[given.duplicated()])} twice.")
    return record.reindexed(dim, labels)


def _listed(labels: pd.Index) -> str:
    return f"[{', '.join(map(repr, labels[:6].tolist()))}{', …' * (len(labels) > 6)}]"
