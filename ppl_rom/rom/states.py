"""Labelled states (one field or several, with masks) to and from flat vectors of their n live cells."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

State = xr.DataArray | xr.Dataset


@dataclass(frozen=True)
class Batch:
    """The labels of the axes in front of a state."""

    dims: tuple[Hashable, ...]
    shape: tuple[int, ...]
    coords: Mapping[Hashable, Any]

    @classmethod
    def of(cls, array: xr.DataArray, inner_dims: Sequence[Hashable]) -> "Batch":
        outer = array.isel(dict.fromkeys(inner_dims, 0), drop=True)
        return cls(outer.dims, outer.shape, outer.coords)

    def then(self, dim: Hashable, size: int, labels: Any = None) -> "Batch":
        """With one more axis at the end."""
        coords = xr.Dataset(coords=self.coords).drop_vars([dim], errors="ignore")
        coords = coords if labels is None else coords.assign_coords({dim: labels})
        return Batch((*self.dims, dim), (*self.shape, size), coords.coords)


NO_BATCH = Batch((), (), {})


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

    def label(self, rows: np.ndarray, batch: Batch) -> xr.DataArray:
        template = self.template
        values = rows.reshape(*batch.shape, *template.shape)
        labelled = xr.DataArray(values, dims=(*batch.dims, *template.dims), name=template.name)
        return (
            labelled.assign_coords(batch.coords).assign_coords(template.coords).assign_attrs(template.attrs)
        )

    def arrange(self, values: Any) -> xr.DataArray:
        """A user's array with this field's dims last and its cells in this field's order."""
        template = self.template
        array = values if isinstance(values, xr.DataArray) else xr.DataArray(np.asarray(values))
        if array.dtype.kind == "c":
            raise TypeError(f"{template.name!r} is complex, but a ROM's states are real.")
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
            if len(given) != len(wanted) or given.equals(wanted) or _nearly_equal(given, wanted):
                continue
            if not given.is_unique or not wanted.isin(given).all():
                raise ValueError(
                    f"The {dim!r} labels differ from those of the ROM's {self.template.name!r}: "
                    f"{given[:3].tolist()}… against {wanted[:3].tolist()}…. Pass .values to go by position."
                )
            array = array.sel({dim: wanted})
        return array


def _nearly_equal(given: Any, wanted: Any) -> bool:
    """The same grid, rounded to another precision."""
    if given.dtype.kind != "f" or wanted.dtype.kind != "f" or len(wanted) < 2:
        return False
    return bool(np.abs(given.values - wanted.values).max() <= 1e-2 * np.abs(np.diff(wanted)).min())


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

    def flatten(self, state: Any) -> tuple[np.ndarray, Batch]:
        """A user's states as (B, n) in float64, with the labels of their batch axes."""
        if not isinstance(state, Mapping) and len(self.fields) == 1:
            state = dict.fromkeys(self.fields, state)
        if not isinstance(state, Mapping) or not all(name in state for name in self.fields):
            raise ValueError(f"This ROM's state is a Dataset or a dict of the variables {list(self.fields)}.")
        parts, batch = [], None
        for name, field in self.fields.items():
            array = field.arrange(state[name])
            own = Batch.of(array, array.dims[array.ndim - field.template.ndim :])
            batch = batch or own
            if set(own.dims) == set(batch.dims):
                array = array.transpose(*batch.dims, ...)
            if array.shape[: len(own.dims)] != batch.shape:
                raise ValueError(f"{name!r} has the batch shape {own.shape}, and the others {batch.shape}.")
            parts.append(field.gather(array.values))
            if not np.isfinite(parts[-1]).all():
                raise ValueError(f"{name!r} holds NaN or inf in cells that the ROM's mask doesn't cover.")
        return np.concatenate(parts, axis=1, dtype=np.float64), batch or NO_BATCH

    def unflatten(self, vectors: np.ndarray, batch: Batch = NO_BATCH) -> State:
        """Flat vectors (..., n) as labelled fields."""
        vectors = vectors.reshape(-1, self.size)
        return self.collect([field.label(field.scatter(vectors), batch) for field in self.fields.values()])

    def to_datasets(self) -> list[xr.Dataset]:
        """The templates, without the attributes that netCDF can't hold."""
        datasets = [field.template.to_dataset().copy() for field in self.fields.values()]
        for variable in (variable for dataset in datasets for variable in dataset.variables.values()):
            variable.attrs = {key: value for key, value in variable.attrs.items() if _storable(value)}
        return datasets

    @classmethod
    def from_datasets(cls, datasets: Sequence[xr.Dataset]) -> "StateLayout":
        return cls([template for dataset in datasets for template in dataset.drop_encoding().values()])

    @staticmethod
    def collect(arrays: Sequence[xr.DataArray]) -> State:
        return arrays[0] if len(arrays) == 1 else xr.Dataset({array.name: array for array in arrays})


def _storable(value: Any) -> bool:
    return isinstance(value, str) or (np.ndim(value) <= 1 and np.asarray(value).dtype.kind in "fiu")
