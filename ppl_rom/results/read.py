"""Read weighted trajectories from InferenceData, a file, or plain labelled arrays."""

import os
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom import cf, formats
from ppl_rom.data import axes, dates, tables
from ppl_rom.data.names import BATCH_DIMS, as_list
from ppl_rom.data.trajectories import read_trajectories
from ppl_rom.diagnostics.weights import normalise
from ppl_rom.internals.of_xarray import in_memory
from ppl_rom.results import layout
from ppl_rom.results.decoding import decoded, unpacked
from ppl_rom.results.store import open_store
from ppl_rom.results.variables import choose_variables, timed_variables

Groups = Mapping[str, xr.Dataset]


@dataclass(frozen=True)
class Trajectories:
    """A set of P weighted trajectories, such as all posterior draws of all experiments.

    They are numbered in C order over `batch_dims`, such as (chain, draw, experiment). The variables may still
    be on disk.
    """

    group: xr.Dataset  # every site of these draws
    names: tuple[str, ...]  # the variables that make up the state
    batch_dims: tuple[Hashable, ...]
    time_dim: Hashable
    weights: np.ndarray  # (P,); each of the D experiments sums to 1 / D
    experiment: np.ndarray  # (P,), in 0 … D - 1
    lengths: np.ndarray  # (P,), the number of snapshots before any padding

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
        """Each snapshot's weight, (trajectories, times): its trajectory's, or zero past that one's end."""
        counts = np.greater.outer(self.lengths, np.arange(self.n_times))
        return self.weights[:, None] * counts

    @property
    def clocks(self) -> list[np.ndarray]:
        """The snapshots' time labels: one series, or one for each experiment if they have their own."""
        if layout.STEP_TIMES not in self.group.coords:
            return [axes.time_labels(self.group, self.time_dim).values[: self.lengths.max()]]
        times = self.group[layout.STEP_TIMES].transpose(layout.EXPERIMENT, ..., missing_dims="ignore")
        return [each[~pd.isnull(each)] for each in np.atleast_2d(dates.plain(times).values)]

    def position(self, trajectory: int) -> dict[Hashable, int]:
        """Give a trajectory's index along each of `batch_dims`, as `isel` takes it."""
        indices = np.unravel_index(trajectory, self.batch_shape)
        return dict(zip(self.batch_dims, map(int, indices), strict=True))

    def describe(self, trajectory: int, time: int) -> str:
        """Write where a snapshot is, for an error message: "chain=0, draw=7, time=3", say."""
        position = {**self.position(trajectory), self.time_dim: time}
        dims = [dim for dim in self.group[self.names[0]].dims if dim in position]
        return ", ".join(f"{dim}={self.group[dim].values[position[dim]]}" for dim in dims)


@contextmanager
def open_groups(
    idata: object,
    source: str = "posterior",
    time_dim: str | None = None,
    var_names: str | Sequence[str] | None = None,
) -> Iterator[Groups]:
    """Open the groups of InferenceData, a DataTree, netCDF or Zarr. Plain trajectories become the posterior.

    It warns if the draws that will be read, `source`, failed their checks. `time_dim` and `var_names` are
    the user's, and tell where plain trajectories start and end.
    """
    with ExitStack() as stack:
        if isinstance(idata, str | os.PathLike):
            idata = _open_path(Path(idata).expanduser(), stack)
        stored = _groups_of(idata, time_dim, [] if var_names is None else as_list(var_names))
        groups = {name: unpacked(group) for name, group in stored.items()}
        for group in groups.values():
            formats.require_format("This result", group.attrs.get(layout.VERSION, 1), formats.RESULTS_FORMAT)
        if not str(source).startswith("prior") and (warning := _unreliable(groups)):
            warnings.warn(warning, stacklevel=4)
        yield groups


def _open_path(path: Path, stack: ExitStack) -> xr.DataTree:
    """Open a netCDF file or a Zarr store of results lazily. `stack` closes the file."""
    if path.is_dir():
        return open_store(path)
    if not path.exists():
        raise FileNotFoundError(f"There is no file or Zarr store at {path}.")
    with formats.readable(path, "results file"):
        return decoded(stack.enter_context(xr.open_datatree(path, cache=False, **cf.UNDECODED)))


def _unreliable(groups: Groups) -> str:
    """Return a warning if the posterior's draws failed their sampler's checks, or else "".

    Experiments that the user has dropped from the posterior don't count.
    """
    posterior, stats = (groups.get(name, xr.Dataset()) for name in ("posterior", "sample_stats"))
    said = posterior.attrs.get(layout.UNRELIABLE, "")
    if layout.RELIABLE not in stats:
        return said
    if for_draws(stats[layout.RELIABLE], posterior).all():
        return ""
    return f"{said or 'Some draws are unreliable.'} See sample_stats.{layout.RELIABLE}."


def _groups_of(idata: object, time_dim: str | None, var_names: Sequence[str]) -> Groups:
    """Return the groups of InferenceData by name. Plain trajectories become the group "posterior"."""
    if isinstance(idata, xr.DataTree):
        if kind := idata.attrs.get("ppl_rom_kind"):
            raise ValueError(f"This file holds a saved {kind}, not draws. A ROM is opened by load_rom.")
        if idata.children:
            return {name: node.to_dataset() for name, node in idata.children.items()}
        idata = idata.to_dataset()
    if callable(names := getattr(idata, "groups", None)):  # InferenceData before ArviZ 1
        return {name: getattr(idata, name) for name in names()}
    return {"posterior": read_trajectories(idata, time_dim, var_names)}


def group_name(groups: Groups, source: str) -> str:
    """Name the group that holds `source`. Weighted particles, if there are any, stand for the posterior."""
    if source == "posterior" and "particles" in groups:
        return "particles"
    if source not in groups:
        advice = " Ask `sample` for them with prior_draws=." if source == "prior" else ""
        raise ValueError(f"There are no {source!r} draws; the groups are {sorted(groups)}.{advice}")
    return source


def read_draws(
    groups: Groups, source: str, var_names: str | Sequence[str] | None, time_dim: str | None
) -> Trajectories:
    """Read the variables `var_names` of the group `source`, such as "posterior", as weighted trajectories.

    If `var_names` or `time_dim` is None, it is inferred from the group.
    """
    found = group_name(groups, source)
    group = _with_labels(groups[found], groups)
    observed = set(groups.get("observed_data", ()))
    if var_names is None and not timed_variables(group, time_dim):
        _suggest_groups(groups, found, time_dim)
    group, names, time = choose_variables(group, var_names, time_dim, observed)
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
    """Raise ValueError if the trajectories are in a group of predictions, where other tools keep them."""
    drawn = (name for name in groups if name.endswith(("_predictive", "predictions")))
    if others := [name for name in drawn if timed_variables(groups[name], time_dim)]:
        raise ValueError(
            f"There is no time axis in the group {source!r}, but there is in {others}. Choose with "
            f"source={others[0]!r}, or name the axis with time_dim=."
        )


def reading_names(groups: Groups) -> set[Hashable]:
    """Name the observed sites, and the arguments that hold observations. A ROM must store none of them."""
    constants, observed = (groups.get(name, xr.Dataset()) for name in ("constant_data", "observed_data"))
    holders = dict(observed.variables) | {
        name: variable for name, variable in constants.variables.items() if layout.READING in variable.attrs
    }
    names = {name for name in holders if name not in observed.coords}
    return names | {holders[name].attrs.get(layout.ARGUMENT, name) for name in names}


def _with_labels(group: xr.Dataset, groups: Groups) -> xr.Dataset:
    """Attach to a group of draws the auxiliary coordinates that are stored in ``constant_data``.

    Those that hold observations are left out.
    """
    constants, readings = groups.get("constant_data", xr.Dataset()), reading_names(groups)
    labels = {}
    for name in constants.variables:
        label = constants[name]
        is_label = label.attrs.get(layout.ROLE) == layout.COORDINATE and name not in readings
        if is_label and set(label.dims) <= set(group.dims):
            labels[name] = label.reindex_like(group).variable.copy(deep=False)
            del labels[name].attrs[layout.ROLE]
    return group.assign_coords(labels)


def _storage_order(variable: xr.DataArray) -> list[Hashable]:
    """List the dims from slowest to fastest in memory, so that chunks can be views."""
    if not in_memory(variable.variable):
        return list(variable.dims)
    strides = variable.variable.isel(dict.fromkeys(variable.dims, slice(2))).values.strides
    return sorted(variable.dims, key=lambda dim: -abs(strides[variable.dims.index(dim)]))


def _check_variable(variable: xr.DataArray, batch_dims: tuple[Hashable, ...], time_dim: Hashable) -> None:
    """Raise unless a state variable holds real numbers, isn't empty, and has just these `batch_dims`."""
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


def _per_trajectory(values: xr.DataArray | xr.Variable | float, sizes: Mapping[Hashable, int]) -> np.ndarray:
    """Broadcast `values` over the batch dimensions of these `sizes`, and flatten to one per trajectory."""
    variable = xr.as_variable(values)
    if extra := set(variable.dims) - set(sizes):
        raise ValueError(f"Weights and lengths vary along {sorted(map(str, extra))}, which the draws lack.")
    return variable.set_dims(sizes).values.ravel()


def _log_weights(groups: Groups, name: str) -> xr.DataArray | float:
    """Give a group's own log-weights, or those that other tools leave in sample_stats."""
    group = groups[name]
    if layout.LOG_WEIGHTS in group:
        return group[layout.LOG_WEIGHTS]
    stats = groups.get("sample_stats", xr.Dataset())
    if name in ("posterior", "posterior_predictive", "predictions") and layout.LOG_WEIGHTS in stats:
        return for_draws(stats[layout.LOG_WEIGHTS], group)
    return 0.0


def for_draws(values: xr.DataArray, group: xr.Dataset) -> xr.DataArray:
    """Select the entries of `values` whose chain, draw and experiment labels are those of `group`.

    The two come from different groups of InferenceData, and the user may have thinned or sorted `group`.
    """
    return tables.at_labels(values, BATCH_DIMS, group.coords)


def _weights(log_weights: np.ndarray, experiment: np.ndarray) -> np.ndarray:
    """Turn the trajectories' log-weights into weights that sum to 1, with equal totals by experiment."""
    count = int(experiment.max()) + 1
    by_experiment = np.argsort(experiment, kind="stable").reshape(count, -1)
    table = log_weights[by_experiment]
    if not (usable := np.isfinite(table.max(axis=1))).all():
        raise ValueError(
            f"The {layout.LOG_WEIGHTS} of experiment number {np.argmin(usable)} hold NaN or +inf, "
            "or are all -inf, so they can't be normalised."
        )
    weights = np.empty(len(experiment))
    weights[by_experiment] = normalise(table) / count
    return weights


def _lengths(groups: Groups, group: xr.Dataset, time_dim: Hashable) -> xr.DataArray | int:
    """Count the snapshots of each experiment, without padding.

    Along `PATH_TIME` there is one more than the experiment has steps, since the first state is included.
    """
    constants = groups.get("constant_data", group)
    if layout.LENGTH not in constants:
        return group.sizes[time_dim]
    lengths = for_draws(constants[layout.LENGTH], group).astype(int) + int(time_dim == layout.PATH_TIME)
    return lengths.clip(max=group.sizes[time_dim])
