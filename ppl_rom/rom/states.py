"""Convert labelled states, of one variable or several, to and from flat vectors of their n unmasked cells."""

import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr

from ppl_rom.data import snapshots, tables

State = xr.DataArray | xr.Dataset

_LEVELS = "multi_indexes"  # in a file: the levels of each stacked dimension


@dataclass(frozen=True)
class BatchLabels:
    """The labels of the axes in front of a state."""

    dims: tuple[Hashable, ...]
    shape: tuple[int, ...]
    coords: Mapping[Hashable, xr.DataArray]

    @classmethod
    def of(cls, array: xr.DataArray, inner_dims: Sequence[Hashable]) -> "BatchLabels":
        """Take the labels of all axes of `array` but `inner_dims`."""
        outer = array.isel(dict.fromkeys(inner_dims, 0), drop=True)
        return cls(outer.dims, outer.shape, outer.coords)

    @classmethod
    def unlabelled(cls, shape: tuple[int, ...]) -> "BatchLabels":
        """Describe the batch axes of a plain array."""
        return cls(tuple(range(len(shape))), shape, {})

    def then(self, dim: Hashable, size: int, labels: np.ndarray | None = None) -> "BatchLabels":
        """Append one more axis."""
        coords = xr.Dataset(coords=self.coords).drop_vars([dim], errors="ignore")
        coords = coords if labels is None else coords.assign_coords({dim: labels})
        return BatchLabels((*self.dims, dim), (*self.shape, size), coords.coords)


NO_BATCH = BatchLabels((), (), {})


@dataclass(frozen=True)
class Field:
    """One variable of a ROM's state, such as a temperature field, and its place in the flat state vector."""

    template: xr.DataArray  # one snapshot's name, labels and dtype; NaN where masked, and zero elsewhere
    start: int  # of its cells in the flat vector

    @cached_property
    def live(self) -> np.ndarray:
        """The flat indices of the cells that aren't masked."""
        return np.flatnonzero(~np.isnan(self.template.values))

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + len(self.live))

    @property
    def masked(self) -> bool:
        return len(self.live) < self.template.size

    def gather(self, values: np.ndarray) -> np.ndarray:
        """Turn states (..., *state) into a matrix (states, unmasked cells)."""
        rows = values.reshape(-1, self.template.size)
        return rows.take(self.live, axis=1) if self.masked else rows

    def scatter(self, vectors: np.ndarray) -> np.ndarray:
        """Take this variable's part of flat state vectors, as (vectors, cells) with NaN where masked."""
        rows = np.full((len(vectors), self.template.size), np.nan, vectors.dtype)
        rows[:, self.live] = vectors[:, self.columns]
        return rows

    def label(self, rows: np.ndarray, batch: BatchLabels) -> xr.DataArray:
        """Turn a matrix (states, cells) of this variable into a labelled array (*batch, *state)."""
        template = self.template
        values, dims = rows.reshape(batch.shape + template.shape), batch.dims + template.dims
        labelled = xr.DataArray(values, dims=dims, name=template.name, attrs=template.attrs)
        return labelled.assign_coords(batch.coords).assign_coords(template.coords)

    def arrange(self, values: object) -> xr.DataArray:
        """Read a user's states, with this field's dims last and its cells in this field's order."""
        return snapshots.read_states(values, self.template)

    def aligned(self, array: xr.DataArray) -> xr.DataArray:
        """Put the labelled cells of `array` in this field's order."""
        return tables.in_order_of(array, self.template.indexes, f"the ROM's {self.template.name!r}")


def _not_finite(name: str, states: np.ndarray) -> str:
    """Word the error for states that hold NaN or inf, with advice if whole states are NaN padding."""
    if not (ended := np.isnan(states).all(axis=1).sum()):
        return f"{name!r} holds NaN or inf in cells that the ROM's mask doesn't cover."
    return (
        f"{ended} of the {len(states)} states of {name!r} are all NaN, as they are past an experiment's end, "
        "and a ROM takes no NaN or inf. For each experiment's last state, use "
        ".isel(time=idata.constant_data.n_steps - 1)."
    )


class StateLayout:
    """Converts between a state's labelled variables and one flat vector of their unmasked cells."""

    def __init__(self, templates: Sequence[xr.DataArray]) -> None:
        self.fields: dict[str, Field] = {}
        self.size = 0
        for template in templates:
            field = self.fields[str(template.name)] = Field(template, self.size)
            self.size = field.columns.stop
        taken = {name for template in templates for name in (template.name, *template.dims, *template.coords)}
        self.mode_dim = "rom_mode" if "mode" in taken else "mode"

    def by_name(self, state: object) -> Mapping:
        """Give a user's state as a mapping from the names of its variables to their values."""
        if isinstance(state, tables.Table) and set(self.fields) <= set(state.keys().get_level_values(0)):
            return {name: snapshots.column(state, name) for name in self.fields}
        if not isinstance(state, Mapping) and len(self.fields) == 1:
            return dict.fromkeys(self.fields, state)
        if not isinstance(state, Mapping) or not all(name in state for name in self.fields):
            raise ValueError(f"This ROM's state is a Dataset or a dict of the variables {list(self.fields)}.")
        return state

    def flatten(self, state: object) -> tuple[np.ndarray, BatchLabels]:
        """Read a user's states as a float64 matrix (states, unmasked cells), with their batch axes' labels.

        The states of several variables are paired by label.
        """
        variables, parts, batch = self.by_name(state), [], None
        for name, field in self.fields.items():
            array = field.arrange(variables[name])
            own = BatchLabels.of(array, array.dims[array.ndim - field.template.ndim :])
            if batch and set(own.dims) == set(batch.dims):
                wanted = {dim: batch.coords[dim].to_index() for dim in batch.dims if dim in batch.coords}
                array = tables.in_order_of(array.transpose(*batch.dims, ...), wanted, "the first variable")
            batch = batch or own
            if array.shape[: len(own.dims)] != batch.shape:
                raise ValueError(f"{name!r} has the batch shape {own.shape}, and the others {batch.shape}.")
            parts.append(field.gather(array.values))
            if not np.isfinite(parts[-1]).all():
                raise ValueError(_not_finite(name, parts[-1]))
        return np.concatenate(parts, axis=1, dtype=np.float64), batch or NO_BATCH

    def unflatten(self, vectors: np.ndarray, batch: BatchLabels = NO_BATCH) -> State:
        """Turn flat vectors (..., unmasked cells) into labelled states."""
        vectors = vectors.reshape(-1, self.size)
        return self.collect([field.label(field.scatter(vectors), batch) for field in self.fields.values()])

    def to_datasets(self) -> list[xr.Dataset]:
        """Return each variable's labels and mask for a file, less what netCDF can't hold."""
        datasets = [_unindexed(field.template.to_dataset().copy()) for field in self.fields.values()]
        for variable in (variable for dataset in datasets for variable in dataset.variables.values()):
            variable.attrs = {key: value for key, value in variable.attrs.items() if _storable(value)}
        return datasets

    @classmethod
    def from_datasets(cls, datasets: Sequence[xr.Dataset]) -> "StateLayout":
        """Rebuild the layout from the Datasets that `to_datasets` made for a file."""
        if not datasets:
            raise LookupError("the state's variables")
        indexed = [dataset.set_index(json.loads(dataset.attrs.get(_LEVELS, "{}"))) for dataset in datasets]
        return cls([template for dataset in indexed for template in dataset.drop_encoding().values()])

    @staticmethod
    def collect(arrays: Sequence[xr.DataArray]) -> State:
        """Give a state of one variable as its DataArray, and one of several as a Dataset."""
        return arrays[0] if len(arrays) == 1 else xr.Dataset({array.name: array for array in arrays})


def _unindexed(dataset: xr.Dataset) -> xr.Dataset:
    """Turn the levels of each MultiIndex into plain coordinates, and record them in an attribute."""
    indexes = {dim: index for dim, index in dataset.indexes.items() if dim in dataset.dims}
    levels = {dim: list(index.names) for dim, index in indexes.items() if index.nlevels > 1}
    return tables.plain_labels(dataset).assign_attrs({_LEVELS: json.dumps(levels)})


def _storable(value: object) -> bool:
    array = np.asarray(value)
    return isinstance(value, str) or (array.ndim <= 1 and array.dtype.kind in "fiu")
