"""A user's data as labelled model arguments, split into experiments."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
import xarray as xr

from ppl_rom.data import times
from ppl_rom.data.arguments import Arguments, Dims, blank, jax_dtype
from ppl_rom.data.names import EXPERIMENT, STEP_TIMES, TIME
from ppl_rom.data.reading import Reader
from ppl_rom.data.tables import plain_labels

RawRecord = Mapping[Any, Any]  # a dict or a Dataset


@dataclass(frozen=True)
class Records:
    """The model's arguments for every experiment."""

    arrays: dict[str, xr.Variable]  # with the experiment axis first, if any, and padded along time
    others: dict[str, Any]  # what isn't an array of numbers: part of the program
    coords: xr.Coordinates
    templates: dict[str, xr.Variable]  # a Dataset's other variables, which label the sites of their name
    lengths: np.ndarray | None = None  # of each experiment, where they differ
    names: dict[Hashable, str] = field(default_factory=dict)  # EXPERIMENT and TIME, by the user's names

    def size(self, dim: str) -> int | None:
        return next((array.sizes[dim] for array in self.arrays.values() if dim in array.dims), None)

    def experiment(self, index: int) -> dict[str, np.ndarray]:
        """One experiment's array arguments, at its own length, in the precision that JAX will use."""
        select = {EXPERIMENT: index, TIME: slice(None if self.lengths is None else self.lengths[index])}
        return {
            name: np.asarray(array.isel(select, missing_dims="ignore"), jax_dtype(array.dtype))
            for name, array in self.arrays.items()
        }

    def renamed(self, dims: Dims) -> Dims:
        """The user's dims=, with the names that the dimensions have here."""
        lists = {name: [own] if isinstance(own, str) else own for name, own in dims.items()}
        return {name: [self.names.get(dim, dim) for dim in own] for name, own in lists.items()}

    def where(self, index: int) -> str:
        """Words that place a message, such as " in experiment 'b'"."""
        if self.size(EXPERIMENT) is None:
            return ""
        label = self.coords[EXPERIMENT].values.tolist()[index] if EXPERIMENT in self.coords else index
        return f" in experiment {label!r}"

    def place(self, name: str, index: int, entry: np.ndarray) -> str:
        """Words for an `entry` of one experiment's argument, such as ", first at time=2023-04-06"."""
        dims = [dim for dim in self.arrays[name].dims if dim != EXPERIMENT]
        parts = []
        for dim, number in zip(dims, entry.tolist(), strict=True):
            labels = self.coords[dim].variable if dim in self.coords else None
            if dim == TIME and STEP_TIMES in self.coords:
                labels = self.coords[STEP_TIMES].variable[index]
            if labels is None:
                parts.append(f"index {number} along {dim!r}")
            else:
                parts.append(f"{dim}={times.shown(labels.values[number], labels.attrs)}")
        return f", first at {', '.join(parts)}" if parts else ""

    def advice_on_dims(self) -> str:
        """For a model that fails on this data, if a dimension's role may have been missed; or else ""."""
        own = {new: old for old, new in self.names.items()}
        shapes = {
            name: {own.get(str(dim), dim): size for dim, size in array.sizes.items()}
            for name, array in self.arrays.items()
            if any(not str(dim).startswith(f"{name}_dim_") for dim in array.dims)
        }
        roles = {EXPERIMENT: "counts separate experiments", TIME: "is time"}
        fixes = [
            f"If one of them {role}, name it with {dim}_dim=."
            for dim, role in roles.items()
            if not self.size(dim)
        ]
        return " ".join([f"The data has the dims {shapes}.", *fixes]) if shapes and fixes else ""


def read_data(
    model: Callable[..., Any],
    data: Any,
    dims: Dims,
    coords: Mapping[str, Any],
    lengths: Any = None,
    *,
    experiment_dim: str | None = None,
    time_dim: str | None = None,
    time_step: Any = None,
) -> Records:
    """See `sample` for the forms that are accepted."""
    stated = {dim: name for dim, name in ((experiment_dim, EXPERIMENT), (time_dim, TIME)) if dim is not None}
    reader = Reader(model, data, dims, coords, stated, time_step)
    parts = [_as_data(record) for record in reader.records]
    result = _join(parts) if reader.split else parts[0]
    if lengths is not None:
        if (reader.split and not reader.cut) or reader.moved_rows:
            raise ValueError(
                "lengths= counts rows of padded arrays. Their times must be in order, with none skipped, and "
                "a list or a long table needs no lengths=."
            )
        result = replace(result, lengths=_checked_lengths(lengths, result))
    unused = {name: value for name, value in reader.coords.items() if name not in result.coords.indexes}
    labels = plain_labels(result.coords.assign(unused).to_dataset())
    result = replace(result, coords=labels.coords, names=reader.names)
    if EXPERIMENT in result.coords.indexes and (labels := result.coords.indexes[EXPERIMENT]).has_duplicates:
        raise ValueError(f"Two experiments have the label {labels[labels.duplicated()].tolist()[0]!r}.")
    for name, array in result.arrays.items():
        check_precision(name, array.values)
        for dim, size in array.sizes.items():
            if size != (expected := result.coords.sizes.get(dim, result.size(str(dim)))):
                raise ValueError(
                    f"{name!r} has {size} entries along {dim!r}, but elsewhere there are {expected}."
                )
    return result


def _as_data(record: Arguments) -> Records:
    arrays = {
        name: array.variable.transpose(EXPERIMENT, ..., missing_dims="ignore")
        for name, array in record.arrays.items()
    }
    templates = {str(name): blank(array.variable) for name, array in record.labels.items()}
    return Records(arrays, record.others, record.coords(), templates)


def check_precision(name: str, values: np.ndarray) -> None:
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


def _checked_lengths(lengths: Any, data: Records) -> np.ndarray | None:
    lengths, count, longest = np.asarray(lengths), data.size(EXPERIMENT), data.size(TIME)
    if count is None or longest is None:
        raise ValueError("lengths= needs data with 'experiment' and 'time' dimensions; name them with dims=.")
    if lengths.shape != (count,) or not np.isin(lengths, np.arange(1, longest + 1)).all():
        raise ValueError(
            f"lengths= must be {count} whole numbers from 1 to {longest}; got {lengths.tolist()}."
        )
    if data.lengths is not None and (lengths > data.lengths).any():
        raise ValueError(f"lengths= is {lengths.tolist()}, but only {data.lengths.tolist()} rows have times.")
    return lengths.astype(int) if (lengths < longest).any() else None


def _join(records: list[Records]) -> Records:
    """Stack experiments. Arguments that are the same in all of them stay shared."""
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
    return Records(arrays, first.others, _join_coords(records), first.templates, lengths)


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


def _join_coords(records: list[Records]) -> xr.Coordinates:
    """Experiments on one clock share the longest axis. Otherwise time counts steps, beside `STEP_TIMES`."""
    coords = records[0].coords
    joined: dict[Any, Any] = {
        name: coord.variable for name, coord in coords.items() if coord.dims and TIME not in coord.dims
    }
    if all(EXPERIMENT in record.coords for record in records):
        joined[EXPERIMENT] = np.array([record.coords[EXPERIMENT].values[()] for record in records])
    if all(TIME in record.coords for record in records):
        clocks = [record.coords[TIME].variable.to_base_variable() for record in records]
        longest = max(clocks, key=len)
        if all(axis.equals(longest[: len(axis)]) for axis in clocks):
            joined[TIME] = longest
        else:
            padded = [_padded_clock(axis, len(longest)) for axis in clocks]
            joined[STEP_TIMES] = xr.Variable.concat(padded, EXPERIMENT)
            shared = {name: longest.attrs[name] for name in (times.ZONE, times.STEP) if name in longest.attrs}
            joined[TIME] = xr.Variable(TIME, np.arange(len(longest)), shared)
    return xr.Dataset(coords=joined).coords


def _padded_clock(labels: xr.Variable, length: int) -> xr.Variable:
    """With NaN or NaT after the end. cftime has no such value, so its dates go on."""
    extra = length - len(labels)
    if labels.dtype != object:
        return labels.pad({TIME: (0, extra)})
    later = times.following(labels.values, labels.attrs, labels.values[-1], extra) if extra else None
    if later is None:
        return labels.pad({TIME: (0, extra)}, mode="edge")
    return xr.Variable(TIME, np.concatenate([labels.values, later]), labels.attrs)
