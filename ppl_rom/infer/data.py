"""A user's data as labelled model arguments, split into experiments."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import xarray as xr

from ppl_rom.results.layout import EXPERIMENT, STATIC, STEP_TIMES, TIME

Record = Mapping[Any, Any]  # a dict or a Dataset
Dims = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Data:
    """The model's arguments for every experiment."""

    arrays: dict[str, xr.Variable]  # with the experiment axis first, if any, and padded along time
    others: dict[str, Any]  # what isn't an array of numbers: part of the program
    coords: xr.Coordinates
    templates: dict[str, xr.Variable]  # a Dataset's other variables, which label the sites of their name
    lengths: np.ndarray | None = None  # of each experiment, where they differ

    def size(self, dim: str) -> int | None:
        return next((array.sizes[dim] for array in self.arrays.values() if dim in array.dims), None)

    def experiment(self, index: int) -> dict[str, np.ndarray]:
        """One experiment's array arguments, at its own length, in the precision that JAX will use."""
        select = {EXPERIMENT: index, TIME: slice(None if self.lengths is None else self.lengths[index])}
        return {
            name: np.asarray(
                array.isel(select, missing_dims="ignore"), jax.dtypes.canonicalize_dtype(array.dtype)
            )
            for name, array in self.arrays.items()
        }

    def renamed(self, dims: Dims) -> Dims:
        return dims

    def where(self, index: int) -> str:
        """Words that place a message, such as " in experiment 'b'"."""
        if self.size(EXPERIMENT) is None:
            return ""
        label = self.coords[EXPERIMENT].values.tolist()[index] if EXPERIMENT in self.coords else index
        return f" in experiment {label!r}"


def read_data(
    model: Callable[..., Any],
    data: Record | Sequence[Record] | None,
    dims: Dims,
    coords: Mapping[str, Any],
    lengths: Any = None,
    *,
    experiment_dim: str | None = None,
    time_dim: str | None = None,
    time_step: Any = None,
) -> Data:
    """See `sample` for the forms that are accepted."""
    if data is None or isinstance(data, Mapping):
        result = _read_record(model, {} if data is None else data, dims)
        if lengths is not None:
            result = replace(result, lengths=_checked_lengths(lengths, result))
    elif isinstance(data, list | tuple) and all(isinstance(r, Mapping) for r in data) and lengths is None:
        result = _join([_read_record(model, record, dims) for record in data])
    else:
        raise TypeError(
            "data must be a dict or an xarray.Dataset of the model's keyword arguments, such as {'y': y}, or "
            f"a list of them, one for each experiment (and then no lengths=); got a {type(data).__name__}."
        )
    if result.size(EXPERIMENT) == 0 or result.size(TIME) == 0:
        raise ValueError("The data is empty: its 'experiment' or 'time' dimension has length 0.")
    result = replace(result, coords=result.coords.assign(coords))
    for name, array in result.arrays.items():
        _check_precision(name, array.values)
        for dim, size in array.sizes.items():
            if size != (expected := result.coords.sizes.get(dim, result.size(str(dim)))):
                raise ValueError(
                    f"{name!r} has {size} entries along {dim!r}, but elsewhere there are {expected}."
                )
    return result


def _read_record(model: Callable[..., Any], record: Record, dims: Dims) -> Data:
    arguments = _model_arguments(model, record)
    labelled = [
        value for value in (record, *arguments.values()) if isinstance(value, xr.Dataset | xr.DataArray)
    ]
    try:
        coords = xr.merge(
            [item.coords.to_dataset() for item in labelled], join="exact", compat="override"
        ).coords
    except ValueError as error:
        raise ValueError(
            f"The data's arrays have different coordinates; align them first. {error}"
        ) from error
    arrays, others = {}, {}
    for name, value in arguments.items():
        if (array := _as_variable(name, value, dims.get(name))) is not None:
            arrays[name] = array
        else:
            others[name] = value.item() if getattr(value, "shape", None) == () else value
    templates = {}
    if isinstance(record, xr.Dataset):
        templates = {str(name): record[name].variable for name in record.data_vars if name not in arguments}
    return Data(arrays, others, coords, templates)


def _model_arguments(model: Callable[..., Any], record: Record) -> dict[str, Any]:
    signature = inspect.signature(model)
    arguments = dict(record)
    if isinstance(record, xr.Dataset):
        names = set(signature.parameters)
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
            names |= set(arguments)
        names -= set(model.keywords if isinstance(model, functools.partial) else ())
        arguments = {str(name): record[name] for name in record.variables if name in names}
        if record.data_vars and not set(record.data_vars) & names:
            raise ValueError(
                f"None of the Dataset's variables {list(record.data_vars)} is an argument of the model "
                f"{list(signature.parameters)}. Rename them to match."
            )
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise TypeError(
            f"The data {list(arguments)} doesn't fit the model's arguments {list(signature.parameters)}: "
            f"{error}."
        ) from None
    return arguments


def _as_variable(name: str, value: Any, dims: Sequence[str] | None) -> xr.Variable | None:
    """None for what a program may branch on or size arrays by: whole numbers, strings and other objects."""
    if not (hasattr(value, "__array__") or isinstance(value, float | complex | list)):
        return None
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(np.result_type(value, np.float32)), np.nan)
    try:
        values = np.asarray(value)
    except ValueError:
        raise ValueError(
            f"The rows of {name!r} differ in length. For experiments of unequal length, pass a list with one "
            "dict or Dataset for each."
        ) from None
    if values.dtype.kind == "c":
        raise ValueError(f"{name!r} is complex. Pass its real and imaginary parts as separate components.")
    if values.dtype.kind in "mM":
        raise ValueError(
            f"{name!r} holds dates or durations, but a model takes numbers. Convert it, to days, say."
        )
    if values.dtype.kind not in "fiub" or (values.ndim == 0 and values.dtype.kind != "f"):
        return None
    if isinstance(value, xr.DataArray):
        variable = xr.Variable(value.dims, values, value.attrs)
    else:
        given = [dims] if isinstance(dims, str) else list(dims or ())
        if len(given) > values.ndim or (EXPERIMENT in given and len(given) < values.ndim):
            raise ValueError(
                f"dims names {given} for {name!r}, which has shape {values.shape}: name each axis."
            )
        unnamed = [f"{name}_dim_{axis}" for axis in range(values.ndim - len(given))]
        variable = xr.Variable(unnamed + given, values, {STATIC: 1} if isinstance(value, float) else {})
    return variable.transpose(EXPERIMENT, ..., missing_dims="ignore")


def _check_precision(name: str, values: np.ndarray) -> None:
    """Refuse data whose variation would be lost when JAX narrows it to 32 bits."""
    dtype, rows = jax.dtypes.canonicalize_dtype(values.dtype), np.atleast_1d(values)
    if dtype == values.dtype or not (values := values[np.isfinite(values)]).size:
        return
    with np.errstate(over="ignore", invalid="ignore"):
        rounding, size, detail = (
            np.abs(values.astype(dtype) - values).max(),
            np.abs(values).max(),
            np.ptp(values),
        )
        steps = np.diff(rows)[np.isfinite(np.diff(rows))]
    if detail < 1e-12 * size or (detail < 1e-7 * size and len(np.unique(values)) <= min(8, values.size / 2)):
        detail = size  # a constant, but for the rounding of its own arithmetic
    elif steps.size > 1 and (steps >= 0).all() and steps.any():
        detail = np.median(steps[steps > 0])  # times, whose differences a model takes
    if rounding > 0.01 * detail:
        raise ValueError(
            f"{name!r} (from {values.min():.12g} to {values.max():.12g}) loses its detail in {dtype}. "
            "Shift or rescale it, or call numpyro.enable_x64() first."
        )


def _checked_lengths(lengths: Any, data: Data) -> np.ndarray | None:
    lengths, count, longest = np.asarray(lengths), data.size(EXPERIMENT), data.size(TIME)
    if count is None or longest is None:
        raise ValueError("lengths= needs data with 'experiment' and 'time' dimensions; name them with dims=.")
    if lengths.shape != (count,) or not np.isin(lengths, np.arange(1, longest + 1)).all():
        raise ValueError(
            f"lengths= must be {count} whole numbers from 1 to {longest}; got {lengths.tolist()}."
        )
    return lengths.astype(int) if (lengths < longest).any() else None


def _join(records: list[Data]) -> Data:
    """Stack experiments. Arguments that are the same in all of them stay shared."""
    if not records:
        raise ValueError("The list of experiments is empty.")
    first = records[0]
    for index, record in enumerate(records):
        if record.size(EXPERIMENT) is not None:
            raise ValueError(
                "Each entry of a list is one experiment, so it can't have an 'experiment' dimension."
            )
        if set(record.arrays) != set(first.arrays) or record.others != first.others:
            raise ValueError(
                f"Experiment {index} differs from the first in its arguments' names, or in a whole "
                "number, a string or an object. Only arrays and floats may vary between experiments."
            )
        for dim in [name for name, coord in first.coords.items() if coord.dims and TIME not in coord.dims]:
            if dim not in record.coords or not first.coords[dim].variable.equals(record.coords[dim].variable):
                raise ValueError(
                    f"Experiment {index} has other {dim!r} labels than the first; align them first."
                )
    columns = {name: _name_time([record.arrays[name] for record in records]) for name in first.arrays}
    timed = [[array.sizes[TIME] for array in column] for column in columns.values() if TIME in column[0].dims]
    if any(sizes != timed[0] for sizes in timed):
        raise ValueError("Within an experiment, all arrays that run along time must have the same length.")
    lengths = np.array(timed[0]) if timed and len(set(timed[0])) > 1 else None
    arrays = {name: _stack(name, column) for name, column in columns.items()}
    if not any(EXPERIMENT in array.dims for array in arrays.values()):  # repeats of one experiment
        arrays = {name: xr.Variable.concat(column, EXPERIMENT) for name, column in columns.items()}
    return Data(arrays, first.others, _join_coords(records), first.templates, lengths)


def _name_time(column: list[xr.Variable]) -> list[xr.Variable]:
    """A first axis whose length varies between experiments is time."""
    if TIME in column[0].dims or len({array.shape[:1] for array in column}) == 1:
        return column
    return [xr.Variable((TIME, *array.dims[1:]), array.values, array.attrs) for array in column]


def _stack(name: str, column: list[xr.Variable]) -> xr.Variable:
    if len(column) > 1 and all(array.equals(column[0]) for array in column):
        return column[0]
    if len({frozenset((dim, size) for dim, size in a.sizes.items() if dim != TIME) for a in column}) > 1:
        raise ValueError(
            f"{name!r} may differ between experiments only in its length along time, but has the shapes "
            f"{sorted({array.shape for array in column})}. Fill absent sensors with NaN."
        )
    if TIME in column[0].dims:
        longest = max(array.sizes[TIME] for array in column)
        column = [array.pad({TIME: (0, longest - array.sizes[TIME])}, mode="edge") for array in column]
    return xr.Variable.concat(column, EXPERIMENT)


def _join_coords(records: list[Data]) -> xr.Coordinates:
    """Experiments on one clock share the longest axis. Otherwise time counts steps, beside `STEP_TIMES`."""
    coords = records[0].coords
    joined: dict[Any, Any] = {
        name: coord.variable for name, coord in coords.items() if coord.dims and TIME not in coord.dims
    }
    if all(EXPERIMENT in record.coords for record in records):
        joined[EXPERIMENT] = [record.coords[EXPERIMENT].item() for record in records]
    if all(TIME in record.coords for record in records):
        times = [record.coords[TIME].variable.to_base_variable() for record in records]
        longest = max(times, key=len)
        if all(axis.equals(longest[: len(axis)]) for axis in times):
            joined[TIME] = longest
        else:
            padded = [axis.pad({TIME: (0, len(longest) - len(axis))}) for axis in times]
            joined[STEP_TIMES] = xr.Variable.concat(padded, EXPERIMENT)
    return xr.Dataset(coords=joined).coords
