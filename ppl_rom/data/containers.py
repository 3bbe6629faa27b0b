"""Take a model's arguments out of the user's dict, Dataset or DataFrame, as labelled numbers for JAX."""

import functools
import inspect
from collections.abc import Hashable, Mapping, Sequence
from difflib import get_close_matches
from typing import TypeAlias

import jax
import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom import cf
from ppl_rom.data import dates, frames, tables
from ppl_rom.data.arguments import Arguments
from ppl_rom.data.axes import Roles
from ppl_rom.data.names import EXPERIMENT, STATIC, TIME, as_list
from ppl_rom.data.tables import Orders
from ppl_rom.types import Model

Dims: TypeAlias = Mapping[str, Sequence[str]]  # the user's dims=: the names of each array's last axes


def arguments_of(model: Model, data: object, roles: Roles) -> dict[str, object]:
    """Pick the model's arguments: all of a dict, or those variables and labels that its signature names."""
    if isinstance(data, xr.DataArray | pd.Series) and data.name is not None:
        data = data.to_dataset() if isinstance(data, xr.DataArray) else data.to_frame()
    if isinstance(data, Mapping) and not isinstance(data, xr.Dataset):
        return dict(data)
    if not isinstance(data, xr.Dataset | pd.DataFrame):
        raise TypeError(
            "The data must be a dict, a Dataset or a DataFrame that has the model's arguments by name, as in "
            f"{{'y': y}}; got a {type(data).__name__}."
        )
    parameters, is_frame = inspect.signature(model).parameters, isinstance(data, pd.DataFrame)
    if is_frame:
        variables, labels = frames.variables(data, roles, parameters)
    else:
        variables, labels = dict(data.data_vars), dict(data.coords)
    bound = model.keywords if isinstance(model, functools.partial) else ()
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    offered = variables | labels
    wanted = [name for name in (offered if takes_all else parameters) if name not in bound]
    arguments = {str(name): offered[name] for name in offered if name in wanted}
    if (variables or not arguments) and wanted and not arguments.keys() & variables.keys():
        raise ValueError(
            f"None of the data's variables {list(variables)[:8]} is an argument of the model {wanted}. "
            + _advice(list(map(str, variables)), list(map(str, wanted)), is_frame)
        )
    return arguments


def _advice(variables: list[str], wanted: list[str], is_frame: bool) -> str:
    """Suggest why no variable has the name of an argument."""
    for variable in variables:
        if close := get_close_matches(variable.strip().lower(), wanted, 1, 0.8):
            return f"Rename them to match: {variable!r} may be {close[0]!r}."
    if not is_frame:
        return "Rename them to match."
    if any(variable.startswith("Unnamed: ") for variable in variables):
        return "If the file has lines above its header, skip them with skiprows=."
    return f"Rename them to match. If the columns are sensors, pass {{{wanted[0]!r}: frame}}."


def read_arguments(
    given: Mapping[str, object], source: object, dims: Dims, orders: Orders, roles: Roles
) -> Arguments:
    """Convert the arguments `given`, taken from the user's container `source`, to labelled arrays."""
    arrays, others = {}, {}
    for name, value in given.items():
        stated = as_list(dims.get(name, ()))
        if isinstance(value, tables.Table):
            value = frames.labelled(value, name, stated, orders, roles, isinstance(source, tables.Table))
        if (array := _as_array(name, value, stated)) is not None:
            arrays[name] = array
        else:
            others[name] = np.asarray(value).item() if getattr(value, "shape", None) == () else value
    for name in [name for name in arrays if isinstance(given[name], tables.Table)]:
        arrays[name] = _on_known_dims(name, arrays, orders)
    if not isinstance(source, xr.Dataset):
        return Arguments(arrays, others)
    blanks = {name: blank(source[name].variable) for name in source.data_vars if name not in given}
    return Arguments(arrays, others, tables.plain_labels(xr.Dataset(blanks, source.coords)))


def _on_known_dims(name: str, arrays: Mapping[str, xr.DataArray], orders: Orders) -> xr.DataArray:
    """Rename a table's dated or unnamed axes to the dimensions that have their labels elsewhere.

    pandas pairs rows by label and not by name, so users' tables often leave the names out.
    """
    array = arrays[name]
    known = {dim: pd.Index(labels) for dim, labels in orders.items() if np.asarray(labels).ndim == 1}
    for other in arrays.values():
        known |= {dim: labels for dim, labels in other.indexes.items() if dim not in known}

    def match(dim: Hashable, own: pd.Index) -> Hashable | None:
        """Find another array's dimension that has the labels `own`, if `dim` is dated or unnamed."""
        dated = dates.is_dated(own) and dim != TIME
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
    # Both axes of a covariance match one dimension, and must keep their own names.
    return array.rename(found) if len({*found.values()}) == len(found) else array


def blank(variable: xr.Variable) -> xr.Variable:
    """Keep a variable's dimensions and attributes, with zeros for values, which take no memory."""
    return xr.Variable(variable.dims, np.broadcast_to(np.float32(0), variable.shape), variable.attrs)


def _as_array(name: str, value: object, stated: list[str]) -> xr.DataArray | None:
    """Convert one argument to real numbers, whose last dimensions are those `stated`.

    Returns None for whole numbers, strings and other objects, since a program may branch on those or size its
    arrays by them.
    """
    if not (hasattr(value, "__array__") or isinstance(value, float | complex | list)):
        return None
    is_text_label = isinstance(value, xr.DataArray) and name in value.coords and value.dtype.kind in "OUT"
    values = np.asarray(value) if is_text_label else tables.numbers(value, name)
    if values.dtype.kind == "c":
        raise ValueError(f"{name!r} is complex. Pass its real and imaginary parts as separate components.")
    if values.dtype.kind in "mMO" and dates.is_dated(values):
        raise ValueError(
            f"{name!r} holds dates or durations, but a model takes numbers. Convert it, to days, say."
        )
    if values.dtype.kind not in "fiub" or (values.ndim == 0 and values.dtype.kind != "f"):
        return None
    if values.dtype.kind != "b" and values.itemsize < 4:  # in which a model's arithmetic would overflow
        values = values.astype(np.float32 if values.dtype.kind == "f" else np.int32)
    values = values.astype(values.dtype.newbyteorder("="), copy=False)  # JAX takes no other byte order
    if isinstance(value, xr.DataArray):
        attrs = {key: each for key, each in value.attrs.items() if key not in cf.PACKING}
        array = tables.plain_labels(xr.DataArray(values, value.coords, value.dims, attrs=attrs))
        return array.transpose(..., *stated, missing_dims="ignore")
    if len(stated) > values.ndim or (EXPERIMENT in stated and len(stated) < values.ndim):
        raise ValueError(f"dims names {stated} for {name!r}, which has shape {values.shape}: name each axis.")
    unnamed = [f"{name}_dim_{axis}" for axis in range(values.ndim - len(stated))]
    return xr.DataArray(values, dims=unnamed + stated, attrs={STATIC: 1} if isinstance(value, float) else {})


def jax_dtype(dtype: np.dtype) -> np.dtype:
    """Give the type in which a model gets an array of this type."""
    return jax.dtypes.canonicalize_dtype(float if dtype.kind == "f" else dtype)


def check_precision(name: str, values: np.ndarray) -> None:
    """Raise ValueError if rounding to JAX's 32 bits would change the data by over 1% of its variation."""
    dtype, rows = jax.dtypes.canonicalize_dtype(values.dtype), np.atleast_1d(values)
    if dtype == values.dtype or not (values := values[np.isfinite(values)]).size:
        return
    with np.errstate(over="ignore", invalid="ignore"):
        rounding = np.abs(values.astype(dtype) - values).max()
        size, detail, steps = np.abs(values).max(), np.ptp(values), np.diff(rows)
    steps = steps[np.isfinite(steps)]
    few = min(8, values.size / 2)
    if detail < 1e-12 * size or (detail < 1e-7 * size and len(np.unique(values)) <= few):
        detail = size  # a constant, but for the rounding of its own arithmetic
    elif steps.size > 1 and (steps >= 0).all() and steps.any():
        detail = np.median(steps[steps > 0])  # times, whose differences a model takes
    if rounding > 0.01 * detail:
        raise ValueError(
            f"{name!r} (from {values.min():.12g} to {values.max():.12g}) loses its detail in {dtype}. "
            "Shift or rescale it, or call numpyro.enable_x64() first."
        )
