"""A model's arguments as labelled arrays: the one form that data has while it is being read."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import xarray as xr

from ppl_rom.data import axes, dates, tables
from ppl_rom.data.names import TIME
from ppl_rom.data.tables import Labelled


class _Change(Protocol):
    def __call__(self, item: Labelled, /) -> Labelled: ...


@dataclass(frozen=True)
class Arguments:
    """A model's keyword arguments as labelled arrays, for one experiment or for several along a dimension.

    Unlike the variables of a Dataset, the arrays may still differ in their labels and lengths.
    """

    arrays: dict[str, xr.DataArray]
    others: dict[str, object] = field(default_factory=dict)  # what isn't an array of numbers
    labels: xr.Dataset = field(default_factory=xr.Dataset)  # a Dataset's other variables, without values
    filled: frozenset[str] = frozenset()  # the arrays that were given NaN for labels that they lacked
    where: str = ""  # which experiment, for error messages, such as " in experiment 'b'"

    @cached_property
    def sizes(self) -> dict[Hashable, int]:
        return {dim: size for array in self.arrays.values() for dim, size in array.sizes.items()}

    @cached_property
    def coords(self) -> axes.Coords:
        """All coordinates by name. Where arrays differ in one, the first array's is given."""
        items = (self.labels, *reversed(self.arrays.values()))
        return {name: coord for item in items for name, coord in item.coords.variables.items()}

    def time_axis(self, likely: bool = False, known: Sequence[Hashable] = (TIME,)) -> Hashable | None:
        """Find the time dimension by its own name, labels or attributes: see `axes.time_axis`."""
        own = {name: coord for name, coord in self.coords.items() if name in self.sizes}
        return axes.time_axis(self.sizes, own, known, likely)

    def map(self, change: _Change, along: Hashable | None = None) -> "Arguments":
        """Apply `change` to the arrays and the labels, or only to those that run `along` a dimension."""

        def changed(item: Labelled) -> Labelled:
            return change(item) if along is None or along in item.dims else item

        arrays = {name: changed(array) for name, array in self.arrays.items()}
        return replace(self, arrays=arrays, labels=changed(self.labels))

    def selected(self, positions: Mapping[Hashable, object]) -> "Arguments":
        """Select by position along some dimensions, as `isel` does."""
        return self.map(lambda item: item.isel(positions, missing_dims="ignore"))

    def renamed(self, new_names: Mapping[Hashable, Hashable]) -> "Arguments":
        """Rename dimensions and coordinates. One that becomes `TIME` keeps its old name in an attribute."""
        changes = {old: new for old, new in new_names.items() if old != new}

        def rename(item: Labelled) -> Labelled:
            for old, new in changes.items():
                beside = item.coords[new].dims if new in item.coords and new not in item.dims else None
                if beside == (old,) and old not in item.coords:  # such as "time" along an unlabelled "obs"
                    item = item.swap_dims({old: new})
                elif old in (*item.dims, *item.coords):
                    item = (item if beside is None else item.drop_vars([new])).rename({old: new})
            return item

        origin = next((old for old, new in changes.items() if new == TIME), None)
        return self.map(rename).described(TIME, {} if origin is None else {dates.DATA_DIM: str(origin)})

    def reindexed(self, dim: Hashable, labels: xr.Variable) -> "Arguments":
        """Put everything that is labelled along `dim` on these `labels`, with NaN for those that it lacks."""
        wanted = labels.to_index()

        def reindex(item: Labelled) -> Labelled:
            if dim in item.indexes and not tables.same_labels(item.indexes[dim], wanted):
                item = item.reindex({dim: wanted})
            size = item.sizes[dim]  # of a plain array, which along time may end early
            fits = size == len(wanted) or (dim == TIME and size < len(wanted))
            return item.assign_coords({dim: labels[:size]}) if fits else item

        result = self.map(reindex, dim)
        longer = {name for name, array in result.arrays.items() if array.size > self.arrays[name].size}
        return replace(result, filled=self.filled | longer)

    def described(self, name: Hashable, attrs: Mapping[str, str]) -> "Arguments":
        """Add attributes to the coordinate `name`, wherever it is found."""

        def describe(item: Labelled) -> Labelled:
            return item.assign_coords({name: item[name].assign_attrs(attrs)}) if name in item.coords else item

        return self.map(describe) if attrs else self
