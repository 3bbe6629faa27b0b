"""Weighted trajectories, read from InferenceData, a file, or plain labelled arrays."""

import os
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom import cf, files
from ppl_rom.diagnostics.weights import normalise
from ppl_rom.results import layout
from ppl_rom.results.decoding import decoded, unpacked
from ppl_rom.results.store import open_store
from ppl_rom.results.variables import (
    BATCH_DIMS,
    choose_variables,
    labelled_trajectories,
    own_time_axis,
    time_labels,
    timed_variables,
)

Groups = Mapping[str, xr.Dataset]


@dataclass(frozen=True)
class Trajectories:
    """P weighted trajectories, numbered in C order over `batch_dims`. The variables may still be on disk."""

    group: xr.Dataset  # every site of these draws
    names: tuple[str, ...]  # the variables that make up the state
    batch_dims: tuple[Hashable, ...]
    time_dim: Hashable
    weights: np.ndarray  # (P,); each of the D experiments sums to 1 / D
    experiment: np.ndarray  # (P,), in 0 … D - 1
    lengths: np.ndarray  # (P,), snapshots that count

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(self.group.sizes[dim] for dim in self.batch_dims)

    @property
    def n_times(self) -> int:
        return self.group.sizes[self.time_dim]

    @property
    def n_experiments(self) -> int:
        return self.group.sizes.get(layout.EXPERIMENT, 1)

    @property
    def snapshot_weights(self) -> np.ndarray:
        """(P, T): the trajectory's weight, and zero past its end."""
        return self.weights[:, None] * (np.arange(self.n_times) < self.lengths[:, None])

    @property
    def clocks(self) -> list[np.ndarray]:
        """The times of the snapshots: one series, or one for each experiment if they differ."""
        if layout.STEP_TIMES not in self.group.coords:
            return [time_labels(self.group, self.time_dim)[: self.lengths.max()]]
        times = self.group[layout.STEP_TIMES].transpose(layout.EXPERIMENT, ..., missing_dims="ignore")
        return [each[~pd.isnull(each)] for each in np.atleast_2d(times.values)]

    def position(self, trajectory: int) -> dict[Hashable, int]:
        """Where a trajectory is, for `isel`."""
        return dict(
            zip(self.batch_dims, map(int, np.unravel_index(trajectory, self.batch_shape)), strict=True)
        )

    def describe(self, trajectory: int, time: int) -> str:
        """A snapshot's labels, for messages."""
        position = {**self.position(trajectory), self.time_dim: time}
        dims = [dim for dim in self.group[self.names[0]].dims if dim in position]
        return ", ".join(f"{dim}={self.group[dim].values[position[dim]]}" for dim in dims)


@contextmanager
def open_groups(idata: Any, source: str = "posterior") -> Iterator[Groups]:
    """The groups of InferenceData, a DataTree, netCDF or Zarr. Plain trajectories are the posterior.

    It warns if the draws that will be read, `source`, failed their checks.
    """
    with ExitStack() as stack:
        if isinstance(idata, str | os.PathLike):
            idata = _open_path(Path(idata).expanduser(), stack)
        groups = {name: unpacked(group) for name, group in _groups_of(idata).items()}
        for group in groups.values():
            files.require_format("This result", group.attrs.get(layout.VERSION, 1), layout.LAYOUT_VERSION)
        if not str(source).startswith("prior") and (doubt := _doubt(groups)):
            warnings.warn(doubt, stacklevel=4)
        yield groups


def _open_path(path: Path, stack: ExitStack) -> xr.DataTree:
    if path.is_dir():
        return open_store(path)
    if not path.exists():
        raise FileNotFoundError(f"There is no file or Zarr store at {path}.")
    with files.readable(path, "results file"):
        return decoded(stack.enter_context(xr.open_datatree(path, cache=False, **cf.UNDECODED)))


def _doubt(groups: Groups) -> str:
    """Why not to trust the posterior, or "". It may have been cut down to some of its experiments."""
    posterior, stats = (groups.get(name, xr.Dataset()) for name in ("posterior", "sample_stats"))
    said = posterior.attrs.get(layout.UNRELIABLE, "")
    if layout.RELIABLE not in stats:
        return said
    if for_draws(stats[layout.RELIABLE], posterior).all():
        return ""
    return f"{said or 'Some draws are unreliable.'} See sample_stats.{layout.RELIABLE}."


def _groups_of(idata: Any) -> Groups:
    if isinstance(idata, xr.DataTree):
        if kind := idata.attrs.get("ppl_rom_kind"):
            raise ValueError(f"This file holds a saved {kind}, not draws. A ROM is opened by load_rom.")
        nodes = idata.children or {"posterior": idata}
        return {name: node.to_dataset() for name, node in nodes.items()}
    if isinstance(idata, xr.Dataset | xr.DataArray | pd.DataFrame | pd.Series):
        return {"posterior": labelled_trajectories(idata)}
    if callable(getattr(idata, "groups", None)):
        return {name: idata[name] for name in idata.groups()}
    raise TypeError(
        f"Expected InferenceData, a path, or an xarray of trajectories, not {type(idata).__name__}. "
        "Label a plain array: xr.DataArray(x, dims=('experiment', 'time', 'cell'))."
    )


def group_name(groups: Groups, source: str) -> str:
    """The group that holds `source`: the posterior's weighted particles, where there are some."""
    if source == "posterior" and "particles" in groups:
        return "particles"
    if source not in groups:
        advice = " Ask `sample` for them with prior_draws=." if source == "prior" else ""
        raise ValueError(f"There are no {source!r} draws; the groups are {sorted(groups)}.{advice}")
    return source


def read_draws(
    groups: Groups, source: str, var_names: str | Sequence[str] | None, time_dim: str | None
) -> Trajectories:
    """The trajectories of `var_names` in the group `source`. Both names and time are found if None."""
    found = group_name(groups, source)
    group = _with_labels(groups[found], groups)
    observed = set(groups.get("observed_data", ()))
    if var_names is None and not timed_variables(group, time_dim):
        _suggest_groups(groups, found, time_dim)
    names, time = choose_variables(group, var_names, time_dim, observed)
    group = group.assign({name: _on_axis(group[name], time) for name in names})
    batch_dims = tuple(dim for dim in _storage_order(group[names[0]]) if dim in BATCH_DIMS and dim != time)
    for name in names:
        _check_variable(group[name], batch_dims, time)
    if layout.EXPERIMENT not in batch_dims:
        group = group.drop_dims(layout.EXPERIMENT, errors="ignore")

    sizes: dict[Hashable, int] = {dim: group.sizes[dim] for dim in batch_dims}
    count = group.sizes.get(layout.EXPERIMENT, 1)
    numbers = xr.Variable(layout.EXPERIMENT, np.arange(count)) if layout.EXPERIMENT in sizes else 0
    experiment = _per_trajectory(numbers, sizes)
    weights = _weights(_per_trajectory(_log_weights(groups, found), sizes), experiment)
    lengths = _per_trajectory(_lengths(groups, group, time), sizes)
    return Trajectories(group, names, batch_dims, time, weights, experiment, lengths)


def _suggest_groups(groups: Groups, source: str, time_dim: str | None) -> None:
    """Other tools keep trajectories among their predictions. Say so, if these results do."""
    drawn = (name for name in groups if name.endswith(("_predictive", "predictions")))
    if others := [name for name in drawn if timed_variables(groups[name], time_dim)]:
        raise ValueError(
            f"There is no time axis in the group {source!r}, but there is in {others}. Choose with "
            f"source={others[0]!r}, or name the axis with time_dim=."
        )


def reading_names(groups: Groups) -> set[Hashable]:
    """The observed sites, and the arguments that hold readings. A ROM must keep none of their values."""
    constants, observed = (groups.get(name, xr.Dataset()) for name in ("constant_data", "observed_data"))
    holders = dict(observed.variables) | {
        name: variable for name, variable in constants.variables.items() if layout.READING in variable.attrs
    }
    names = {name for name in holders if name not in observed.coords}
    return names | {holders[name].attrs.get(layout.ARGUMENT, name) for name in names}


def _with_labels(group: xr.Dataset, groups: Groups) -> xr.Dataset:
    """`group` with the coordinates that the layout keeps apart from the draws, unless they are readings."""
    constants, readings = groups.get("constant_data", xr.Dataset()), reading_names(groups)
    labels = {}
    for name in constants.variables:
        label = constants[name]
        is_label = label.attrs.get(layout.ROLE) == layout.COORDINATE and name not in readings
        if is_label and set(label.dims) <= set(group.dims):
            labels[name] = label.reindex_like(group).variable.copy(deep=False)
            del labels[name].attrs[layout.ROLE]
    return group.assign_coords(labels)


def _on_axis(variable: xr.DataArray, time_dim: Hashable) -> xr.Variable:
    """With the shared name for a time axis that ArviZ named after the variable."""
    own = own_time_axis(variable, time_dim)
    renamed = variable.variable.copy(deep=False)
    renamed.dims = tuple(time_dim if dim == own else dim for dim in variable.dims)
    return renamed


def in_memory(variable: xr.Variable) -> bool:
    """Whether reading it costs nothing: it isn't in a file, a Dask graph or a recipe."""
    return variable._in_memory


def _storage_order(variable: xr.DataArray) -> list[Hashable]:
    """The dims from slowest to fastest in memory, so that chunks can be views."""
    if not in_memory(variable.variable):
        return list(variable.dims)
    strides = variable.variable.isel(dict.fromkeys(variable.dims, slice(2))).values.strides
    return sorted(variable.dims, key=lambda dim: -abs(strides[variable.dims.index(dim)]))


def _check_variable(variable: xr.DataArray, batch_dims: tuple[Hashable, ...], time_dim: Hashable) -> None:
    name = variable.name
    if variable.dtype.kind == "c":
        raise TypeError(f"{name!r} is complex. Pass its real and imaginary parts as two variables.")
    if variable.dtype.kind not in "fiub":
        raise TypeError(f"{name!r} holds {variable.dtype} values, not numbers.")
    if variable.size == 0:
        raise ValueError(f"{name!r} is empty: its sizes are {dict(variable.sizes)}.")
    if set(batch_dims) != set(variable.dims) & set(BATCH_DIMS) - {time_dim}:
        raise ValueError(
            f"{name!r} has dims {variable.dims}, but every variable must count trajectories by {batch_dims}."
        )


def _per_trajectory(values: Any, sizes: Mapping[Hashable, int]) -> np.ndarray:
    variable = xr.as_variable(values)
    if extra := set(variable.dims) - set(sizes):
        raise ValueError(f"Weights and lengths vary along {sorted(map(str, extra))}, which the draws lack.")
    return variable.set_dims(sizes).values.ravel()


def _log_weights(groups: Groups, name: str) -> xr.DataArray | float:
    """A group's own weights, or those that other tools leave in sample_stats."""
    group = groups[name]
    if layout.LOG_WEIGHTS in group:
        return group[layout.LOG_WEIGHTS]
    stats = groups.get("sample_stats", xr.Dataset())
    if name in ("posterior", "posterior_predictive", "predictions") and layout.LOG_WEIGHTS in stats:
        return for_draws(stats[layout.LOG_WEIGHTS], group)
    return 0.0


def for_draws(values: xr.DataArray, group: xr.Dataset) -> xr.DataArray:
    """The entries of another group's variable that go with `group`, which may have been thinned or sorted."""
    shared = [dim for dim in BATCH_DIMS if dim in values.indexes and dim in group.coords]
    return values.sel(
        {dim: group[dim].values for dim in shared if not values[dim].variable.equals(group[dim].variable)}
    )


def _weights(log_weights: np.ndarray, experiment: np.ndarray) -> np.ndarray:
    by_experiment = np.argsort(experiment, kind="stable").reshape(experiment.max() + 1, -1)
    table = log_weights[by_experiment]
    if not (usable := np.isfinite(table.max(axis=1))).all():
        raise ValueError(
            f"The {layout.LOG_WEIGHTS} of experiment number {np.argmin(usable)} hold NaN or +inf, "
            "or are all -inf, so they can't be normalised."
        )
    weights = np.empty(len(experiment))
    weights[by_experiment] = normalise(table) / len(table)
    return weights


def _lengths(groups: Groups, group: xr.Dataset, time_dim: Hashable) -> xr.DataArray | int:
    constants = groups.get("constant_data", group)
    if layout.LENGTH not in constants:
        return group.sizes[time_dim]
    lengths = for_draws(constants[layout.LENGTH], group).astype(int) + int(time_dim == layout.PATH_TIME)
    return lengths.clip(max=group.sizes[time_dim])
