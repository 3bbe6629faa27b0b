"""Labelled states (one field or several, with masks) to and from flat vectors of their n live cells."""

import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom.data import tables, times
from ppl_rom.results.layout import TIME

State = xr.DataArray | xr.Dataset

_LEVELS = "multi_indexes"  # in a file: the levels of each stacked dimension


@dataclass(frozen=True)
class BatchLabels:
    """The labels of the axes in front of a state."""

    dims: tuple[Hashable, ...]
    shape: tuple[int, ...]
    coords: Mapping[Hashable, Any]

    @classmethod
    def of(cls, array: xr.DataArray, inner_dims: Sequence[Hashable]) -> "BatchLabels":
        outer = array.isel(dict.fromkeys(inner_dims, 0), drop=True)
        return cls(outer.dims, outer.shape, outer.coords)

    def then(self, dim: Hashable, size: int, labels: Any = None) -> "BatchLabels":
        """With one more axis at the end."""
        coords = xr.Dataset(coords=self.coords).drop_vars([dim], errors="ignore")
        coords = coords if labels is None else coords.assign_coords({dim: labels})
        return BatchLabels((*self.dims, dim), (*self.shape, size), coords.coords)


NO_BATCH = BatchLabels((), (), {})


@dataclass(frozen=True)
class Field:
    """One variable of the state."""

    template: xr.DataArray  # one snapshot's name, labels and dtype; NaN where masked, and zero elsewhere
    start: int  # of its cells in the flat vector

    @cached_property
    def live(self) -> np.ndarray:
        """Flat indices of the cells that aren't masked."""
        return np.flatnonzero(~np.isnan(self.template.values))

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + len(self.live))

    @property
    def masked(self) -> bool:
        return len(self.live) < self.template.size

    def gather(self, values: np.ndarray) -> np.ndarray:
        """(..., *state) to (B, live cells)."""
        rows = values.reshape(-1, self.template.size)
        return rows.take(self.live, axis=1) if self.masked else rows

    def scatter(self, vectors: np.ndarray) -> np.ndarray:
        """This field's part of flat vectors (B, n), as (B, all its cells)."""
        rows = np.full((len(vectors), self.template.size), np.nan, vectors.dtype)
        rows[:, self.live] = vectors[:, self.columns]
        return rows

    def label(self, rows: np.ndarray, batch: BatchLabels) -> xr.DataArray:
        template = self.template
        values = rows.reshape(batch.shape + template.shape)
        labelled = xr.DataArray(values, dims=(*batch.dims, *template.dims), name=template.name)
        return (
            labelled.assign_coords(batch.coords).assign_coords(template.coords).assign_attrs(template.attrs)
        )

    def arrange(self, values: Any) -> xr.DataArray:
        """A user's array with this field's dims last and its cells in this field's order."""
        template = self.template
        name = str(template.name)
        if isinstance(values, tables.Table):
            values = self._from_table(values)
        numbers = tables.numbers(values, name)
        array = values.copy(False, numbers) if isinstance(values, xr.DataArray) else xr.DataArray(numbers)
        if array.dtype.kind == "c":
            raise TypeError(f"{name!r} is complex, but a ROM's states are real.")
        if array.dtype.kind not in "fiub":
            raise TypeError(f"{name!r} holds {array.dtype} values, not numbers.")
        if template.ndim == 1 and array.ndim and isinstance(values, xr.DataArray):
            array = self._with_its_dim(array)
        if set(template.dims) <= set(array.dims):
            array = self.aligned(array).transpose(..., *template.dims)
        elif set(template.dims) & set(array.dims) and isinstance(values, xr.DataArray):
            raise ValueError(f"{template.name!r} needs the dims {template.dims}, but has {array.dims}.")
        if array.shape[max(array.ndim - template.ndim, 0) :] != template.shape:
            raise ValueError(
                f"{template.name!r} has shape {array.shape}, which must end in the state's: {template.shape}."
            )
        return array

    def aligned(self, array: xr.DataArray) -> xr.DataArray:
        """`array` with its labelled state dims in this field's order."""
        for dim, wanted in self.template.indexes.items():
            if dim not in self.template.dims or dim not in array.indexes:
                continue
            given = array.indexes[dim]
            if len(given) != len(wanted) or tables.same_labels(given, wanted):
                continue
            if not given.is_unique or not wanted.isin(given).all():
                raise ValueError(
                    f"The {dim!r} labels differ from those of the ROM's {self.template.name!r}: "
                    f"{given[:3].tolist()}… against {wanted[:3].tolist()}…. Pass .values to go by position."
                )
            array = array.isel({dim: given.get_indexer(wanted)})
        return array

    def _with_its_dim(self, array: xr.DataArray) -> xr.DataArray:
        """A last dimension of another name is the state's if it has the state's labels."""
        dim = self.template.dims[0]
        if dim in array.dims or (wanted := self.template.indexes.get(dim)) is None:
            return array
        last = array.indexes.get(array.dims[-1])
        matches = last is not None and last.nlevels == 1 and set(last) == set(wanted)
        return array.rename({array.dims[-1]: dim}) if matches else array

    def _from_table(self, table: tables.Table) -> xr.DataArray:
        """Levels go by name, or else the last ones are the state's. A frame's row keeps its time."""
        template, names = self.template, tables.level_names(table)
        if template.ndim == 1 and table.axes[-1].nlevels > 1 and not set(template.dims) & set(names):
            table = table.set_axis(table.axes[-1].to_flat_index(), axis=table.ndim - 1)  # a stacked dimension
            names = tables.level_names(table)
        if not set(template.dims) <= set(names) and template.ndim <= len(names):
            names[len(names) - template.ndim :] = template.dims
        if names[0] is None and times.is_dated(table.index):
            names[0] = TIME
        dims = [f"dim_{axis}" if name is None else name for axis, name in enumerate(names)]
        array = tables.from_pandas(table, str(template.name), dims, orders=dict.fromkeys(dims))
        return _at_its_time(array, table) if array.ndim == template.ndim else array


def _column(table: tables.Table, name: str) -> Any:
    """One variable of a frame, or of a frame's row."""
    part = table[name]
    return part if isinstance(part, tables.Table) else _at_its_time(xr.DataArray(part), table)


def _at_its_time(array: xr.DataArray, row: tables.Table) -> xr.DataArray:
    """pandas names a frame's row by its label."""
    if isinstance(row, pd.DataFrame) or row.name is None or isinstance(row.name, tuple):
        return array
    time = times.plain(xr.Variable(TIME, pd.Index([row.name])))[0]
    return array if times.kind(time.values) == "text" else array.assign_coords({TIME: time})


def _in_order_of(batch: BatchLabels, array: xr.DataArray, name: str) -> xr.DataArray:
    """One variable's states, paired with the first variable's by label."""
    for dim in batch.dims:
        given, wanted = array.indexes.get(dim), batch.coords[dim].to_index() if dim in batch.coords else None
        if given is None or wanted is None or tables.same_labels(given, wanted):
            continue
        if not given.is_unique or len(given) != len(wanted) or not wanted.isin(given).all():
            raise ValueError(f"{name!r} has other {dim!r} labels than the state's first variable.")
        array = array.isel({dim: given.get_indexer(wanted)})
    return array


def _not_finite(name: str, states: np.ndarray) -> str:
    if not (ended := np.isnan(states).all(axis=1).sum()):
        return f"{name!r} holds NaN or inf in cells that the ROM's mask doesn't cover."
    return (
        f"{ended} of the {len(states)} states of {name!r} are all NaN, as they are past an experiment's end, "
        "and a ROM takes no NaN or inf. For each experiment's last state, use "
        ".isel(time=idata.constant_data.n_steps - 1)."
    )


class StateLayout:
    """The fields of a state, side by side in one vector."""

    def __init__(self, templates: Sequence[xr.DataArray]) -> None:
        self.fields: dict[str, Field] = {}
        self.size = 0
        for template in templates:
            field = self.fields[str(template.name)] = Field(template, self.size)
            self.size = field.columns.stop
        taken = {name for template in templates for name in (template.name, *template.dims, *template.coords)}
        self.mode_dim = "rom_mode" if "mode" in taken else "mode"

    def flatten(self, state: Any) -> tuple[np.ndarray, BatchLabels]:
        """A user's states as (B, n) in float64, with the labels of their batch axes."""
        if isinstance(state, tables.Table) and all(name in state.keys() for name in self.fields):  # noqa: SIM118
            state = {name: _column(state, name) for name in self.fields}
        if not isinstance(state, Mapping) and len(self.fields) == 1:
            state = dict.fromkeys(self.fields, state)
        if not isinstance(state, Mapping) or not all(name in state for name in self.fields):
            raise ValueError(f"This ROM's state is a Dataset or a dict of the variables {list(self.fields)}.")
        parts, batch = [], None
        for name, field in self.fields.items():
            array = field.arrange(state[name])
            own = BatchLabels.of(array, array.dims[array.ndim - field.template.ndim :])
            batch = batch or own
            if set(own.dims) == set(batch.dims):
                array = _in_order_of(batch, array.transpose(*batch.dims, ...), name)
            if array.shape[: len(own.dims)] != batch.shape:
                raise ValueError(f"{name!r} has the batch shape {own.shape}, and the others {batch.shape}.")
            parts.append(field.gather(array.values))
            if not np.isfinite(parts[-1]).all():
                raise ValueError(_not_finite(name, parts[-1]))
        return np.concatenate(parts, axis=1, dtype=np.float64), batch or NO_BATCH

    def unflatten(self, vectors: np.ndarray, batch: BatchLabels = NO_BATCH) -> State:
        """Flat vectors (..., n) as labelled fields."""
        vectors = vectors.reshape(-1, self.size)
        return self.collect([field.label(field.scatter(vectors), batch) for field in self.fields.values()])

    def to_datasets(self) -> list[xr.Dataset]:
        """The templates, without the attributes that netCDF can't hold."""
        datasets = [_unindexed(field.template.to_dataset().copy()) for field in self.fields.values()]
        for variable in (variable for dataset in datasets for variable in dataset.variables.values()):
            variable.attrs = {key: value for key, value in variable.attrs.items() if _storable(value)}
        return datasets

    @classmethod
    def from_datasets(cls, datasets: Sequence[xr.Dataset]) -> "StateLayout":
        if not datasets:
            raise LookupError("the state's variables")
        indexed = [dataset.set_index(json.loads(dataset.attrs.get(_LEVELS, "{}"))) for dataset in datasets]
        return cls([template for dataset in indexed for template in dataset.drop_encoding().values()])

    @staticmethod
    def collect(arrays: Sequence[xr.DataArray]) -> State:
        return arrays[0] if len(arrays) == 1 else xr.Dataset({array.name: array for array in arrays})


def _unindexed(dataset: xr.Dataset) -> xr.Dataset:
    stacked = {
        dim: index for dim, index in dataset.indexes.items() if dim in dataset.dims and index.nlevels > 1
    }
    levels = {dim: list(index.names) for dim, index in stacked.items()}
    return tables.plain_labels(dataset).assign_attrs({_LEVELS: json.dumps(levels)})


def _storable(value: Any) -> bool:
    return isinstance(value, str) or (np.ndim(value) <= 1 and np.asarray(value).dtype.kind in "fiu")
