"""The parameters and inputs that a regressed model depends on: read from the draws, and standardised."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import xarray as xr

from ppl_rom.results import layout
from ppl_rom.results.labels import variable_name
from ppl_rom.results.read import Groups, Trajectories, for_draws
from ppl_rom.results.variables import BATCH_DIMS
from ppl_rom.rom.validation.folds import counted_steps
from ppl_rom.rom.validation.windows import select
from ppl_rom.types import Array, Arrays, Namespace

DATA_GROUPS = ("constant_data", "observed_data")
_EVEN = 0.15  # the share by which a clock's steps may differ, as calendar months do


class Covariates(NamedTuple):
    """How named parameters or inputs are joined and standardised, as d numbers of mean 0 and variance 1."""

    shapes: dict[str, tuple[int, ...]]
    mean: np.ndarray  # (d,)
    gain: np.ndarray  # (d,): one over the standard deviation, or zero for a number that never varied

    @classmethod
    def of(cls, values: Arrays, weights: np.ndarray, readings: Collection) -> "Covariates":
        """Measure the means and spreads of `values`, whose leading axes have the shape of `weights`.

        A saved ROM holds the means and spreads, from which two observed values could be worked out. So for
        the names in `readings`, which hold observed data, the spread is rounded to a power of two, and the
        mean to a multiple of that.
        """
        means, gains = [np.empty(0)], [np.empty(0)]
        shares = weights.ravel() / weights.sum()
        for name, array in values.items():
            rows = array.reshape(weights.size, -1).astype(np.float64)
            mean = shares @ rows
            varies = np.ptp(rows[shares > 0], axis=0) > 1e-12 * np.abs(mean)
            if not varies.any():
                raise ValueError(
                    f"{name!r} is the same in all the draws, so its effect can't be learnt. Leave it out."
                )
            spread = np.where(varies, np.sqrt(shares @ (rows - mean) ** 2), 1)
            if variable_name(name) in readings:
                spread = np.exp2(np.rint(np.log2(spread)))
                mean = spread * np.rint(mean / spread)
            means.append(np.where(varies, mean, 0))
            gains.append(varies / spread)
        shapes = {name: array.shape[weights.ndim :] for name, array in values.items()}
        return cls(shapes, np.concatenate(means), np.concatenate(gains))

    @property
    def size(self) -> int:
        return len(self.mean)

    def standardise(self, values: Mapping[str, Array], outer: tuple[int, ...], xp: Namespace = np) -> Array:
        """Join and standardise named `values`, whose leading axes broadcast to `outer`, as (*outer, size)."""
        parts = [xp.zeros((*outer, 0))]
        for name, shape in self.shapes.items():
            parts.append(xp.broadcast_to(values[name], outer + shape).reshape(*outer, prod(shape)))
        return (xp.concatenate(parts, axis=-1) - self.mean) * self.gain


def read_params(groups: Groups, draws: Trajectories, names: Sequence[str]) -> Arrays:
    """Read the named sample sites or program arguments, each as an array (trajectories, ...)."""
    values = {}
    for name in names:
        variable = _find(groups, draws, name, "params")
        if _time_axis(variable, draws):
            raise ValueError(f"{name!r} changes with time, so it belongs in inputs=, not params=.")
        values[name] = _by_trajectory(variable, draws)
    return _where_counted(values, draws.weights > 0)


def read_inputs(
    groups: Groups, draws: Trajectories, names: Sequence[str], leads: Sequence[int] = (0, 1)
) -> dict[int, Arrays]:
    """Read the named time-varying inputs as (trajectories, steps, ...), in each alignment that they allow.

    The result is keyed by the alignment, one of `leads`. At 0, the value at time t drives the step from t. At
    1, for a program that records its state after advancing, it drives the step to t.
    """
    series = {}
    for name in names:
        variable = _find(groups, draws, name, "inputs")
        if not (time := _time_axis(variable, draws)):
            raise ValueError(
                f"{name!r} has no dim {draws.time_dim!r}, so it belongs in params=, not inputs=."
            )
        if time == draws.time_dim and time in variable.indexes and time in draws.group.indexes:
            variable = variable.reindex({time: draws.group.indexes[time]})  # the draws may be a part
        series[name] = _by_trajectory(variable.transpose(time, ...), draws)
    counted, steps = counted_steps(draws)[:, :-1], draws.n_times - 1
    for name, values in series.items():
        if values.shape[1] not in (steps, steps + 1):
            raise ValueError(f"{name!r} has {values.shape[1]} times, and the draws take {steps} steps.")
    if all(values.shape[1] == steps for values in series.values()):
        leads = leads[:1]
    parts = np.s_[:, :steps], np.s_[:, -steps:]
    aligned = {lead: select(series, parts[lead]) for lead in leads}
    whole = [lead for lead in leads if all(np.isfinite(v[counted]).all() for v in aligned[lead].values())]
    return {lead: _where_counted(aligned[lead], counted) for lead in whole or leads[:1]}


def varying_arguments(groups: Groups, draws: Trajectories) -> dict[str, int]:
    """Find the program's arguments that may drive the state, with their sizes at one step.

    They vary along time, and aren't observations, masks, series with gaps, or clocks, which rise evenly.
    """
    found, constants = {}, groups.get("constant_data", xr.Dataset())
    for name, variable in constants.data_vars.items():
        time = _time_axis(variable, draws)
        if layout.ARGUMENT not in variable.attrs or not time or variable.dtype.kind not in "fiu":
            continue
        varies = []
        for at in range(variable.sizes.get(layout.EXPERIMENT, 1)):
            own = constants.isel({layout.EXPERIMENT: at}, missing_dims="ignore")
            length = int(own[layout.LENGTH].max()) if layout.LENGTH in own else None
            series = own[name].variable.transpose(time, ...)[:length].values
            changes = np.diff(series.astype(np.result_type(series, np.float32)), axis=0)
            if np.isnan(changes).any():
                break
            is_clock = changes.size and (changes > 0).all() and np.ptp(changes) < _EVEN * changes.max()
            varies.append(changes.any() and not is_clock)
        else:
            if any(varies):
                found[str(name)] = prod(series.shape[1:])
    return found


def experiment_means(values: Arrays, draws: Trajectories) -> Arrays:
    """Average `values` (trajectories, ...) within each experiment, by weight, to (experiments, ...)."""
    members = np.argsort(draws.experiment, kind="stable").reshape(draws.n_experiments, -1)
    shares = draws.weights[members] * draws.n_experiments  # (D, draws of each)
    return {name: np.einsum("dp,dp...->d...", shares, array[members]) for name, array in values.items()}


def _find(groups: Groups, draws: Trajectories, name: str, option: str) -> xr.DataArray:
    """Look up a site or an argument among the draws and their data. `option` is named in errors."""
    holders = [draws.group, *(groups[group] for group in DATA_GROUPS if group in groups)]
    for holder in holders:
        for key, variable in holder.variables.items():
            if key != variable_name(name) and variable.attrs.get(layout.ARGUMENT) != name:
                continue
            if key in draws.names or variable.dtype.kind not in "fiub":
                raise ValueError(f"{option}= names {name!r}, which is part of the state or not real numbers.")
            return for_draws(holder[key], draws.group)
    known = sorted({str(key) for holder in holders for key in holder.data_vars} - set(draws.names))
    raise ValueError(f"{option}= names {name!r}, but the draws and their data hold only {known}.")


def _time_axis(variable: xr.DataArray, draws: Trajectories) -> Hashable | None:
    return next((dim for dim in (draws.time_dim, layout.TIME) if dim in variable.dims), None)


def _by_trajectory(variable: xr.DataArray, draws: Trajectories) -> np.ndarray:
    """Give a variable as an array (trajectories, ...), repeating any value that trajectories share."""
    if extra := (set(variable.dims) & set(BATCH_DIMS)) - {*draws.batch_dims, draws.time_dim}:
        raise ValueError(f"{variable.name!r} varies along {sorted(map(str, extra))}, which the state lacks.")
    own = {dim: size for dim, size in variable.sizes.items() if dim not in draws.batch_dims}
    sizes = dict(zip(draws.batch_dims, draws.batch_shape, strict=True))
    return variable.variable.set_dims(sizes | own).values.reshape(len(draws.weights), *own.values())


def _where_counted(values: Arrays, counted: np.ndarray) -> Arrays:
    """Check that `values` are finite where the mask `counted` of their leading axes is set; zero the rest."""
    for name, array in values.items():
        if not np.isfinite(array[counted]).all():
            raise ValueError(f"{name!r} has missing or infinite values where the draws count. Fill them in.")
    return {name: np.where(counted.T, array.T, 0.0).T for name, array in values.items()}
