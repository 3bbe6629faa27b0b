"""Experiments' records as one InferenceData."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
import xarray as xr

from ppl_rom.results import layout
from ppl_rom.results.labels import Labels, storable, variable_name
from ppl_rom.results.layout import CHAIN, DRAW, EXPERIMENT, PATH_TIME, TIME

Arrays = dict[str, np.ndarray]

_ARVIZ_HAS_A_CLASS = version("arviz").startswith("0.")  # later versions use DataTree, and needn't be imported


@dataclass
class Record:
    """One experiment's results. Draws have the axes (chain, draw, *site's shape)."""

    posterior: Arrays
    log_likelihood: Arrays  # pointwise, by observed site
    observations: Arrays
    stats: Arrays  # of shape () or (chain, draw)
    particles: Arrays  # empty unless weights are unequal; then with LOG_WEIGHTS and TOTAL_LOG_LIKELIHOOD
    prior: Arrays


def to_inference_data(
    records: Sequence[Record], labels: Labels, attrs: Mapping[str, Any], shared: Sequence[str] = ()
) -> Any:
    """The installed ArviZ's InferenceData. The records' draws are moved into it, not copied."""
    groups = {
        "posterior": _draws([record.posterior for record in records], labels),
        "particles": _draws([record.particles for record in records], labels),
        "prior": _draws([record.prior for record in records], labels),
        "sample_stats": _stats([record.stats for record in records], labels),
        "log_likelihood": _log_likelihood(records, labels),
        "observed_data": _observed_data(records, labels),
        "constant_data": _constant_data(labels),
    }
    for group in ("posterior", "particles", "sample_stats"):
        for name in {*shared, layout.JOINT_EVIDENCE, layout.JOINT_EVIDENCE_ERROR} & set(groups[group]):
            groups[group][name] = groups[group][name].isel({EXPERIMENT: 0}, missing_dims="ignore")
    attrs = {"inference_library": "ppl_rom", layout.VERSION: layout.LAYOUT_VERSION, **attrs}
    datasets: dict[str, Any] = {
        name: _dataset(variables, labels, attrs) for name, variables in groups.items() if variables
    }
    if _ARVIZ_HAS_A_CLASS:
        import arviz

        return arviz.InferenceData(**datasets)
    return xr.DataTree.from_dict(datasets)


def _dataset(variables: Mapping[str, xr.Variable], labels: Labels, attrs: Mapping[str, Any]) -> xr.Dataset:
    sizes = {dim: size for variable in variables.values() for dim, size in variable.sizes.items()}
    coords: dict[Any, Any] = {dim: np.arange(size) for dim, size in sizes.items()}
    for name, coord in labels.coords.items():
        if coord.dims == (name,) and name in sizes:
            coords[name] = xr.Variable(coord.dims, coord.data, storable(coord.attrs))
    clock = {layout.TIME_DIM: TIME} if TIME in sizes else {}
    return xr.Dataset(
        {variable_name(name): value for name, value in variables.items()}, coords, {**attrs, **clock}
    )


def _stack(arrays: Sequence[Arrays], name: str, axis: int, labels: Labels) -> np.ndarray:
    """Move `name` out of each experiment's arrays, onto a new `axis`. NaN fills what an experiment lacks."""
    if not labels.split:
        return arrays[0].pop(name)
    shapes = [entry[name].shape if name in entry else None for entry in arrays]
    shape = tuple(map(max, zip(*filter(lambda shape: shape is not None, shapes), strict=True)))
    dtype = np.result_type(*(entry[name] for entry in arrays if name in entry))
    even = all(own == shape for own in shapes)
    stacked = np.empty((len(arrays), *shape), dtype if even else np.result_type(dtype, np.float32))
    for row, own, entry in zip(stacked[:, None], shapes, arrays, strict=True):
        if own != shape:
            row[...] = np.nan
        if own is not None:
            row[(0, *map(slice, own))] = entry.pop(name)
    return np.moveaxis(stacked, 0, axis)


def _names(arrays: Sequence[Arrays]) -> list[str]:
    return list(dict.fromkeys(name for entry in arrays for name in entry))


def _draws(arrays: Sequence[Arrays], labels: Labels) -> dict[str, xr.Variable]:
    leading = (CHAIN, DRAW, EXPERIMENT)[: 2 + labels.split]
    present = _names(arrays)
    return {
        name: xr.Variable(
            leading + labels.dims.get(name, ()), _stack(arrays, name, 2, labels), labels.attrs.get(name)
        )
        for name in dict.fromkeys([*labels.sites, *present])
        if name in present
    }


def _stats(arrays: Sequence[Arrays], labels: Labels) -> dict[str, xr.Variable]:
    stats = {}
    for name in _names(arrays):
        rank = next(entry[name].ndim for entry in arrays if name in entry)
        dims = (CHAIN, DRAW)[:rank] + (EXPERIMENT,) * labels.split
        stats[name] = xr.Variable(dims, _stack(arrays, name, rank, labels))
    if layout.DIVERGING in stats and labels.split:  # ArviZ's plots need one flag a draw
        stats[layout.DIVERGING_IN] = detail = stats[layout.DIVERGING] == 1
        stats[layout.DIVERGING] = detail.any(EXPERIMENT)
    return stats


def _log_likelihood(records: Sequence[Record], labels: Labels) -> dict[str, xr.Variable]:
    """The observed points of all experiments, end to end, in the order of ``observed_data``."""
    variables: dict[str, xr.Variable] = {}
    for name in records[0].log_likelihood:
        columns = []
        for record in records:
            pointwise = record.log_likelihood[name]
            pointwise = pointwise.reshape(*pointwise.shape[:2], -1)
            if name in record.observations and pointwise.size:
                pointwise = pointwise[
                    ..., ~np.isnan(record.observations[name].reshape(pointwise.shape[-1], -1)).all(1)
                ]
            columns.append(pointwise)
        if (points := np.concatenate(columns, axis=-1)).size:
            variables[name] = xr.Variable((CHAIN, DRAW, f"{variable_name(name)}_point"), points)
    return variables


def _observed_data(records: Sequence[Record], labels: Labels) -> dict[str, xr.Variable]:
    variables: dict[str, xr.Variable] = {}
    observations = [dict(record.observations) for record in records]
    for name in _names(observations):
        if name in labels.observed:
            stored = _argument(labels.observed[name], labels)
            dims = (EXPERIMENT,) * (EXPERIMENT in stored.dims) + labels.dims[name]
            variables[name] = xr.Variable(dims, stored.data, stored.attrs | labels.attrs[name])
        else:
            dims = (EXPERIMENT,) * labels.split + labels.dims[name]
            variables[name] = xr.Variable(dims, _stack(observations, name, 0, labels), labels.attrs[name])
    return variables


def _constant_data(labels: Labels) -> dict[str, xr.Variable]:
    taken = {
        layout.LENGTH,
        *labels.coords,
        *(dim for value in labels.arguments.values() for dim in value.dims),
    }
    variables = {
        f"{name}_values" if name in taken else name: _argument(name, labels)
        for name in labels.arguments
        if name not in labels.observed.values()
    }
    for name, coord in labels.coords.items():
        if coord.dims and coord.dims != (name,):
            variables[name] = xr.Variable(
                coord.dims, coord.data, storable(coord.attrs) | {layout.ROLE: layout.COORDINATE}
            )
    if labels.lengths is not None:
        variables[layout.LENGTH] = xr.Variable(EXPERIMENT, labels.lengths)
    return variables


def _argument(name: str, labels: Labels) -> xr.Variable:
    """A model argument as it is stored: a copy, with NaN past each experiment's end."""
    variable = labels.arguments[name].copy()
    for dim, extra in ((TIME, 0), (PATH_TIME, 1)):
        if (
            labels.lengths is not None
            and {EXPERIMENT, dim} <= set(variable.dims)
            and variable.dtype.kind == "f"
        ):
            steps = xr.Variable(dim, np.arange(variable.sizes[dim]))
            variable = variable.where(steps < xr.Variable(EXPERIMENT, labels.lengths + extra))
    variable.attrs = storable(labels.arguments[name].attrs) | {layout.ARGUMENT: name}
    return variable
