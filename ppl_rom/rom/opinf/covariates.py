"""The parameters and inputs that a learnt model depends on: read from the draws, and standardised."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from ppl_rom.results import layout
from ppl_rom.results.labels import variable_name
from ppl_rom.results.read import Groups, Trajectories, for_draws
from ppl_rom.results.variables import BATCH_DIMS
from ppl_rom.rom.validation.windows import counted_steps

DATA_GROUPS = ("constant_data", "observed_data")
_EVEN = 0.15  # the share by which a clock's steps may differ, as calendar months do


@dataclass(frozen=True)
class Covariates:
    """Named arrays, laid end to end as d numbers of mean zero and variance one."""

    shapes: dict[str, tuple[int, ...]]
    mean: np.ndarray  # (d,)
    gain: np.ndarray  # (d,): one over the standard deviation, or zero for a number that never varied

    @classmethod
    def of(cls, values: Mapping[str, np.ndarray], weights: np.ndarray, readings: Collection) -> "Covariates":
        """From values (*weights.shape, ...).

        A saved ROM holds the means and spreads, from which two readings could be worked out. So for those
        that are `readings`, the spread is rounded to a power of two, and the mean to a multiple of that.
        """
        means, gains = [np.empty(0)], [np.empty(0)]
        for name, array in values.items():
            rows = array.reshape(weights.size, -1).astype(np.float64)
            mean = np.average(rows, axis=0, weights=weights.ravel())
            spread = np.sqrt(np.average(np.square(rows - mean), axis=0, weights=weights.ravel()))
            varies = np.ptp(rows[weights.ravel() > 0], axis=0) > 1e-12 * np.abs(mean)
            if not varies.any():
                raise ValueError(
                    f"{name!r} is the same in all the draws, so its effect can't be learnt. Leave it out."
                )
            if variable_name(name) in readings:
                spread = np.exp2(np.rint(np.log2(np.where(varies, spread, 1))))
                mean = spread * np.rint(mean / spread)
            means.append(np.where(varies, mean, 0))
            gains.append(np.divide(1, spread, out=np.zeros_like(spread), where=varies))
        shapes = {name: array.shape[weights.ndim :] for name, array in values.items()}
        return cls(shapes, np.concatenate(means), np.concatenate(gains))

    @property
    def size(self) -> int:
        return len(self.mean)

    def standardise(self, values: Mapping[str, Any], outer: tuple[int, ...], xp: Any = np) -> Any:
        """(*outer, d), from values whose axes in front of their own shape broadcast to `outer`."""
        parts = [
            xp.broadcast_to(values[name], (*outer, *shape)).reshape(*outer, prod(shape))
            for name, shape in self.shapes.items()
        ]
        return (xp.concatenate([xp.zeros((*outer, 0)), *parts], axis=-1) - self.mean) * self.gain


def read_params(groups: Groups, draws: Trajectories, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Each trajectory's value of these sites or arguments, (P, ...)."""
    values = {}
    for name in names:
        variable = _find(groups, draws, name, "params")
        if _time_axis(variable, draws):
            raise ValueError(f"{name!r} changes with time, so it belongs in inputs=, not params=.")
        values[name] = _where_counted(name, _by_trajectory(variable, draws), draws.weights > 0)
    return values


def read_inputs(
    groups: Groups, draws: Trajectories, names: Sequence[str], leads: Sequence[int] = (0, 1)
) -> dict[int, dict[str, np.ndarray]]:
    """Those of the `leads` at which these timed variables can line up with the steps: values (P, T - 1, ...).

    At lead 0, the value at time t drives the step from t. At lead 1, for a program that records its state
    after advancing, it drives the step to t.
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
    counted = counted_steps(draws)
    steps = counted.shape[1]
    if short := [name for name, values in series.items() if values.shape[1] not in (steps, steps + 1)]:
        raise ValueError(
            f"{short[0]!r} has {series[short[0]].shape[1]} times, and the draws take {steps} steps."
        )
    parts = slice(steps), slice(-steps, None)
    leads = leads if any(values.shape[1] > steps for values in series.values()) else leads[:1]
    aligned = {lead: {name: values[:, parts[lead]] for name, values in series.items()} for lead in leads}
    whole = [lead for lead in leads if all(np.isfinite(v[counted]).all() for v in aligned[lead].values())]
    return {
        lead: {name: _where_counted(name, values, counted) for name, values in aligned[lead].items()}
        for lead in whole or leads[:1]
    }


def varying_arguments(groups: Groups, draws: Trajectories) -> dict[str, int]:
    """The program's arguments that may be forcing, with their sizes at one step.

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


def experiment_means(values: Mapping[str, np.ndarray], draws: Trajectories) -> dict[str, np.ndarray]:
    """Values (P, ...) as each experiment's weighted mean, (D, ...)."""
    members = np.argsort(draws.experiment, kind="stable").reshape(draws.n_experiments, -1)
    return {
        name: np.stack([np.average(array[rows], axis=0, weights=draws.weights[rows]) for rows in members])
        for name, array in values.items()
    }


def _find(groups: Groups, draws: Trajectories, name: str, option: str) -> xr.DataArray:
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


def _time_axis(variable: xr.DataArray, draws: Trajectories) -> Any:
    return next((dim for dim in (draws.time_dim, layout.TIME) if dim in variable.dims), None)


def _by_trajectory(variable: xr.DataArray, draws: Trajectories) -> np.ndarray:
    if extra := (set(variable.dims) & set(BATCH_DIMS)) - {*draws.batch_dims, draws.time_dim}:
        raise ValueError(f"{variable.name!r} varies along {sorted(map(str, extra))}, which the state lacks.")
    own = {dim: size for dim, size in variable.sizes.items() if dim not in draws.batch_dims}
    sizes = dict(zip(draws.batch_dims, draws.batch_shape, strict=True))
    return variable.variable.set_dims(sizes | own).values.reshape(len(draws.weights), *own.values())


def _where_counted(name: str, values: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """With zeros where they don't count."""
    if not np.isfinite(values[counted]).all():
        raise ValueError(f"{name!r} has missing or infinite values where the draws count. Fill them in.")
    return np.where(counted.reshape(counted.shape + (1,) * (values.ndim - counted.ndim)), values, 0.0)
