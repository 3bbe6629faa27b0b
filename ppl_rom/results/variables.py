"""Finding the trajectory among a group's variables, and its time dimension."""

import logging
import re
from collections.abc import Collection, Hashable, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom.data.tables import from_pandas, level_names
from ppl_rom.data.times import is_dated, plain
from ppl_rom.results import layout

logger = logging.getLogger(__name__)

# Dimensions that count trajectories. ArviZ's `extract` stacks chain and draw as "sample".
BATCH_DIMS = (layout.CHAIN, layout.DRAW, "sample", layout.EXPERIMENT)
UNNAMED = "x"


def labelled_trajectories(data: xr.Dataset | xr.DataArray | pd.DataFrame | pd.Series) -> xr.Dataset:
    """Plain trajectories as a group. A table has a row for each snapshot."""
    if isinstance(data, xr.Dataset):
        return data
    if not isinstance(data, xr.DataArray):
        last_of_index = data.index.nlevels - 1
        defaults = {
            last_of_index - 1: layout.EXPERIMENT,
            last_of_index: layout.TIME,
            last_of_index + 1: "cell",
        }
        dims = [name or defaults.get(level, f"level_{level}") for level, name in enumerate(level_names(data))]
        data = from_pandas(data, UNNAMED, dims)
    return data.to_dataset(name=UNNAMED if data.name is None else data.name)


def choose_variables(
    group: xr.Dataset, var_names: str | Sequence[str] | None, time_dim: str | None, observed: Collection
) -> tuple[tuple[str, ...], Hashable]:
    """The state's variables and their common time dimension."""
    if var_names is None:
        names = [_likely_state(group, time_dim, observed)]
    else:
        names = [var_names] if isinstance(var_names, str) else list(dict.fromkeys(var_names))
    if not names or not set(names) <= set(group.data_vars):
        raise ValueError(f"var_names={var_names!r} must be among these draws' variables: {list(group)}.")
    times = {name: time_dimension(group[name], time_dim) for name in names}
    if time_dim in times.values():
        times |= {name: time_dim for name in names if _shares_axis(group, name, time_dim)}
    if None in times.values():
        raise _no_time_axis(group[[name for name in names if times[name] is None]], time_dim)
    if len(set(times.values())) > 1:
        raise ValueError(f"The variables must share one time dimension, but have {times}.")
    for name in names:
        _check_not_a_batch(group[name], own_time_axis(group[name], times[name]))
    return tuple(names), times[names[0]]


def time_dimension(variable: xr.DataArray, stated: str | None = None) -> Hashable | None:
    """The stated dimension, the recorded one, one named "time", or the only one that holds dates."""
    if stated is not None:
        return stated if stated in variable.dims else None
    for dim in (variable.attrs.get(layout.TIME_DIM), layout.TIME, layout.PATH_TIME):
        if dim in variable.dims:
            return dim
    dated = [dim for dim, index in variable.indexes.items() if dim in variable.dims and is_dated(index)]
    if not dated and layout.TIME in variable.coords:  # a coordinate along a dimension of another name
        dated = [dim for dim in variable[layout.TIME].dims if dim not in BATCH_DIMS]
    return dated[0] if len(dated) == 1 else None


def time_labels(group: xr.Dataset, time_dim: Hashable) -> np.ndarray:
    """The dimension's own labels, or else those of the one coordinate along it that tells the time."""
    along = {name: plain(label).values for name, label in group.coords.items() if label.dims == (time_dim,)}
    if time_dim in along:
        return along[time_dim]
    clocks = [labels for name, labels in along.items() if name == layout.TIME or is_dated(labels)]
    return clocks[0] if len(clocks) == 1 else group[time_dim].values


def own_time_axis(variable: xr.DataArray, time_dim: Hashable) -> Hashable | None:
    """`time_dim`, or the variable's axis in its place: ArviZ calls unnamed ones u_dim_0, v_dim_0, …"""
    place = re.search(r"_dim_\d+$", str(time_dim))
    names = [time_dim, f"{variable.name}{place[0]}" if place else None]
    return next((dim for dim in names if dim in variable.dims), None)


def _shares_axis(group: xr.Dataset, name: str, time_dim: str | None) -> bool:
    own = own_time_axis(group[name], time_dim)
    return own is not None and np.array_equal(group[own], group[time_dim])


def timed_variables(group: xr.Dataset, time_dim: str | None) -> list[str]:
    return [str(name) for name in group if time_dimension(group[name], time_dim) is not None]


def _likely_state(group: xr.Dataset, time_dim: str | None, observed: Collection) -> str:
    timed = timed_variables(group, time_dim)
    candidates = [name for name in timed if name not in observed] or timed
    if not candidates:
        raise _no_time_axis(group, time_dim)
    if len(candidates) == 1:
        return candidates[0]
    # One deterministic site, computed from sampled noise or amplitudes, is the state. One that is smaller
    # than what was sampled is more likely a sensor reading or a diagnostic.
    computed = [name for name in candidates if group[name].attrs.get(layout.ROLE) != layout.STEP_LATENT]
    if len(computed) == 1 and group[computed[0]].size >= max(group[name].size for name in candidates):
        logger.info("Taking %r as the state, among %s.", computed[0], candidates)
        return computed[0]
    raise ValueError(
        f"Several variables could be the trajectory: {candidates}. "
        f"Choose with var_names={candidates[0]!r}, or list several to reduce them together."
    )


def _no_time_axis(group: xr.Dataset, time_dim: str | None) -> ValueError:
    dims = {name: variable.dims for name, variable in group.items()}
    named = "" if time_dim is None else f" named {time_dim!r}"
    return ValueError(
        f"There is no time axis{named} in {dims}. Name it with time_dim=, or record the state inside the "
        "program's scan with numpyro.deterministic."
    )


def _check_not_a_batch(variable: xr.DataArray, time_dim: Hashable) -> None:
    """In (run, time, cell), "run" probably counts trajectories: don't take it for part of the state."""
    at = variable.dims.index(time_dim)
    before, after = variable.dims[:at], variable.dims[at + 1 :]
    if before and after and not set(variable.dims) & set(BATCH_DIMS):
        raise ValueError(
            f"{variable.name!r} has dims {variable.dims}: does {before[0]!r} count trajectories, or is it "
            f"part of the state? Use .rename({before[0]}={layout.EXPERIMENT!r}) for the first, and "
            f".transpose({time_dim!r}, ...) for the second."
        )
