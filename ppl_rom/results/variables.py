"""Find the trajectory among a group's variables, and its time dimension."""

import logging
import re
from collections.abc import Collection, Hashable, Sequence

import numpy as np
import xarray as xr

from ppl_rom.data.axes import time_axis
from ppl_rom.data.names import BATCH_DIMS, as_list
from ppl_rom.results import layout

logger = logging.getLogger(__name__)


def choose_variables(
    group: xr.Dataset, var_names: str | Sequence[str] | None, time_dim: str | None, observed: Collection
) -> tuple[xr.Dataset, tuple[str, ...], Hashable]:
    """Return the group, the names of the variables that make up the state, and their time dimension.

    If `var_names` or `time_dim` is None, it is inferred. `observed` names the observed sites, which are the
    last choice for the state.
    """
    names = [_likely_state(group, time_dim, observed)] if var_names is None else as_list(var_names)
    if not names or not set(names) <= set(group.data_vars):
        raise ValueError(f"var_names={var_names!r} must be among these draws' variables: {list(group)}.")
    group = _on_shared_axis(group, names, time_dim)
    times = {name: time_dimension(group[name], time_dim) for name in names}
    if None in times.values():
        raise _no_time_axis(group[[name for name in names if times[name] is None]], time_dim)
    if len(set(times.values())) > 1:
        raise ValueError(f"The variables must share one time dimension, but have {times}.")
    for name in names:
        _check_not_a_batch(group[name], times[name])
    return group, tuple(times), times[names[0]]


def time_dimension(variable: xr.DataArray, stated: str | None = None) -> Hashable | None:
    """Return the variable's time dimension, or None.

    That is the `stated` one if given, else the one that `sample` recorded, else one that looks like time.
    """
    if stated is not None:
        return stated if stated in variable.dims else None
    known = (variable.attrs.get(layout.TIME_DIM), layout.TIME, layout.PATH_TIME)
    return time_axis(variable.dims, variable.coords.variables, known)


def _on_shared_axis(group: xr.Dataset, names: Sequence[str], time_dim: str | None) -> xr.Dataset:
    """Put the variables `names` on one time axis, where ArviZ named each one's own: u_dim_0, v_dim_0, …

    They all get the name `time_dim`, provided that their labels agree.
    """
    if time_dim not in group.dims or not (place := re.search(r"_dim_\d+$", str(time_dim))):
        return group
    for name in names:
        own, variable = name + place[0], group[name].variable.copy(deep=False)
        if own in variable.dims and np.array_equal(group[own], group[time_dim]):
            variable.dims = tuple(time_dim if dim == own else dim for dim in variable.dims)
            group = group.assign({name: variable})
    return group


def timed_variables(group: xr.Dataset, time_dim: str | None) -> list[str]:
    """Name the variables that have a time dimension."""
    return [str(name) for name in group if time_dimension(group[name], time_dim) is not None]


def _likely_state(group: xr.Dataset, time_dim: str | None, observed: Collection) -> str:
    """Name the one variable that looks like the state, or raise ValueError."""
    timed = timed_variables(group, time_dim)
    candidates = [name for name in timed if name not in observed] or timed
    if not candidates:
        raise _no_time_axis(group, time_dim)
    if len(candidates) == 1:
        return candidates[0]
    # One deterministic site, computed from sampled noise or amplitudes, is the state. One that is smaller
    # than what was sampled is more likely a sensor reading or a diagnostic.
    computed = [name for name in candidates if group[name].attrs.get(layout.ROLE) != layout.STEP_LATENT]
    largest = max(group[name].size for name in candidates)
    if len(computed) == 1 and group[computed[0]].size == largest:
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
    """Raise ValueError for dims such as (batch, time, cell), where the first may count trajectories."""
    at = variable.dims.index(time_dim)
    before, after = variable.dims[:at], variable.dims[at + 1 :]
    if before and after and not set(variable.dims) & set(BATCH_DIMS):
        raise ValueError(
            f"{variable.name!r} has dims {variable.dims}: does {before[0]!r} count trajectories, or is it "
            f"part of the state? Use .rename({before[0]}={layout.EXPERIMENT!r}) for the first, and "
            f".transpose({time_dim!r}, ...) for the second."
        )
