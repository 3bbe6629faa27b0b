"""`Records`, the one form in which the user's data reaches the samplers, and `read_data`, which makes it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from ppl_rom.data import dates
from ppl_rom.data.arguments import Arguments
from ppl_rom.data.containers import Dims, blank, check_precision, jax_dtype
from ppl_rom.data.joining import join
from ppl_rom.data.names import EXPERIMENT, STEP_TIMES, TIME, as_list
from ppl_rom.data.reading import Reader
from ppl_rom.data.steps import GivenStep, step_name
from ppl_rom.data.tables import AxisLabels, plain_labels
from ppl_rom.types import Arrays, Model


@dataclass(frozen=True)
class Records:
    """The model's arguments for every experiment."""

    arrays: dict[str, xr.Variable]  # with the experiment axis first, if any, and padded along time
    others: dict[str, object]  # what isn't an array of numbers: part of the program
    coords: xr.Coordinates
    templates: dict[str, xr.Variable]  # a Dataset's other variables, which label the sites of their name
    lengths: np.ndarray | None = None  # of each experiment, where they differ
    names: dict[Hashable, str] = field(default_factory=dict)  # EXPERIMENT and TIME, by the user's names

    def size(self, dim: Hashable) -> int | None:
        """Give the length of a dimension, or None if no argument has it."""
        return next((array.sizes[dim] for array in self.arrays.values() if dim in array.dims), None)

    def experiment(self, index: int) -> Arrays:
        """Give one experiment's array arguments, at its own length, in the precision that JAX will use."""
        select = {EXPERIMENT: index, TIME: slice(None if self.lengths is None else self.lengths[index])}
        return {
            name: np.asarray(array.isel(select, missing_dims="ignore"), jax_dtype(array.dtype))
            for name, array in self.arrays.items()
        }

    def renamed(self, dims: Dims) -> Dims:
        """Translate the user's dims= to the names that the dimensions have here."""
        return {name: [self.names.get(dim, dim) for dim in as_list(dims[name])] for name in dims}

    def where(self, index: int) -> str:
        """Return the phrase that names an experiment in error messages, such as " in experiment 'b'"."""
        if self.size(EXPERIMENT) is None:
            return ""
        label = self.coords[EXPERIMENT].values.tolist()[index] if EXPERIMENT in self.coords else index
        return f" in experiment {label!r}"

    def place(self, name: str, index: int, entry: np.ndarray) -> str:
        """Return a phrase that locates an array entry in a message, such as ", first at time=2023-04-06".

        `entry` holds its indices in the argument `name` of experiment number `index`.
        """
        dims = [dim for dim in self.arrays[name].dims if dim != EXPERIMENT]
        labels = dict(self.coords.variables)
        if STEP_TIMES in labels:
            labels[TIME] = labels[STEP_TIMES][index]
        parts = []
        for dim, number in zip(dims, entry.tolist(), strict=True):
            if dim in labels:
                parts.append(f"{dim}={dates.shown(labels[dim].values[number], labels[dim].attrs)}")
            else:
                parts.append(f"index {number} along {dim!r}")
        return f", first at {', '.join(parts)}" if parts else ""

    def advice_on_dims(self) -> str:
        """Advise the user whose model fails on this data, if an axis may have been misread; or return ""."""
        own = {new: old for old, new in self.names.items()}
        shapes = {
            name: {own.get(str(dim), dim): size for dim, size in array.sizes.items()}
            for name, array in self.arrays.items()
            if any(not str(dim).startswith(f"{name}_dim_") for dim in array.dims)
        }
        roles = {EXPERIMENT: "counts separate experiments", TIME: "is time"}
        fixes = [
            f"If one of them {roles[dim]}, name it with {dim}_dim=." for dim in roles if not self.size(dim)
        ]
        return " ".join([f"The data has the dims {shapes}.", *fixes]) if shapes and fixes else ""


def read_data(
    model: Model,
    data: object,
    dims: Dims,
    coords: Mapping[str, AxisLabels],
    lengths: ArrayLike | None = None,
    *,
    experiment_dim: str | None = None,
    time_dim: str | None = None,
    time_step: GivenStep | None = None,
) -> Records:
    """Read and check the user's data for `model`. The arguments are those of `sample`."""
    roles: dict[Hashable, str] = {experiment_dim: EXPERIMENT, time_dim: TIME}
    roles.pop(None, None)
    reader = Reader(model, dims, dict(coords.items()), roles, step_name(time_step))
    first, *_ = records = reader.read(data)
    if reader.split:
        arrays, labels, own_lengths = join(records, shared=_shared(records))
    else:
        turned = first.map(lambda item: item.transpose(EXPERIMENT, ...), along=EXPERIMENT)
        arrays = {name: array.variable for name, array in turned.arrays.items()}
        labels, own_lengths = xr.Dataset(coords=first.coords).coords, None
    unused = {name: value for name, value in reader.coords.items() if name not in labels.indexes}
    labels = plain_labels(labels.assign(unused).to_dataset()).coords
    templates = {str(name): blank(array.variable) for name, array in first.labels.items()}
    result = Records(arrays, first.others, labels, templates, own_lengths, reader.names)
    _check_arrays(result)
    if lengths is None:
        return result
    if not reader.takes_lengths:
        raise ValueError(
            "lengths= counts rows of padded arrays. Their times must be in order, with none skipped, and "
            "a list or a long table needs no lengths=."
        )
    return replace(result, lengths=_checked_lengths(np.asarray(lengths), result))


def _shared(records: list[Arguments]) -> list[str]:
    """Name the arguments that are the same in all experiments; or none, if all experiments are repeats."""
    first, *rest = ({name: array.variable for name, array in each.arrays.items()} for each in records)
    same = [name for name in first if all(first[name].equals(other.get(name)) for other in rest)]
    return same if len(same) < len(first) else []


def _check_arrays(data: Records) -> None:
    """Raise ValueError for repeated experiment labels, lost precision, or sizes that disagree."""
    labels = data.coords.indexes.get(EXPERIMENT)
    if labels is not None and labels.has_duplicates:
        raise ValueError(f"Two experiments have the label {labels[labels.duplicated()].tolist()[0]!r}.")
    for name, array in data.arrays.items():
        check_precision(name, array.values)
        for dim, size in array.sizes.items():
            if size != (expected := data.coords.sizes.get(dim, data.size(dim))):
                raise ValueError(
                    f"{name!r} has {size} entries along {dim!r}, but elsewhere there are {expected}."
                )


def _checked_lengths(lengths: np.ndarray, data: Records) -> np.ndarray | None:
    """Check the user's lengths= against the data. Returns None if no experiment is cut short."""
    count, longest = data.size(EXPERIMENT), data.size(TIME)
    if count is None or longest is None:
        raise ValueError("lengths= needs data with 'experiment' and 'time' dimensions; name them with dims=.")
    if lengths.shape != (count,) or not np.isin(lengths, np.arange(1, longest + 1)).all():
        raise ValueError(
            f"lengths= must be {count} whole numbers from 1 to {longest}; got {lengths.tolist()}."
        )
    if data.lengths is not None and (lengths > data.lengths).any():
        raise ValueError(f"lengths= is {lengths.tolist()}, but only {data.lengths.tolist()} rows have times.")
    return lengths.astype(int) if (lengths < longest).any() else None
