"""Experiments' records as one InferenceData."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any

import numpy as np
import xarray as xr

from ppl_rom import cf
from ppl_rom.results import layout
from ppl_rom.results.labels import Labels, storable, variable_name
from ppl_rom.results.layout import CHAIN, DRAW, DRAW_GROUPS, EXPERIMENT, PATH_TIME, TIME

Arrays = dict[str, np.ndarray]

_ARVIZ_HAS_A_CLASS = version("arviz").startswith("0.")  # later versions use DataTree, and needn't be imported
_CHUNK_BYTES = 2**24


@dataclass
class ExperimentResults:
    """One experiment's results. Draws have the axes (chain, draw, *site's shape)."""

    posterior: Arrays
    log_likelihood: Arrays  # by observed site, (chain, draw, point): the points that aren't missing
    observations: Arrays
    stats: Arrays  # of shape () or (chain, draw)
    particles: Arrays  # empty unless weights are unequal; then with LOG_WEIGHTS and TOTAL_LOG_LIKELIHOOD
    prior: Arrays
    omitted: Arrays = field(default_factory=dict)  # one draw's latents, and sketches of its omitted sites
    failed_checks: list[str] = field(default_factory=list)


def to_inference_data(records: Sequence[ExperimentResults], labels: Labels, attrs: Mapping[str, Any]) -> Any:
    """The results of all experiments. The records' draws are moved into them, not copied."""
    return as_inference_data(to_datasets(dict(enumerate(records)), labels, attrs))


def as_inference_data(groups: Mapping[str, Any]) -> Any:
    """The installed ArviZ's InferenceData."""
    if _ARVIZ_HAS_A_CLASS:
        import arviz

        return arviz.InferenceData(**groups)
    return xr.DataTree.from_dict(groups)


def to_datasets(
    finished: Mapping[int, ExperimentResults],
    labels: Labels,
    attrs: Mapping[str, Any],
    shared: Sequence[str] = (),
    stacked: Mapping[str, Arrays] | None = None,
) -> dict[str, xr.Dataset]:
    """The groups for the experiments that `finished`, by number.

    Args:
        stacked: by group, draws that already have their experiment axis, in place of the records' own.
    """
    records, labels = [finished[index] for index in sorted(finished)], _select(labels, sorted(finished))
    stacked = stacked or {
        group: _stack_all([getattr(record, group) for record in records], 2, labels) for group in DRAW_GROUPS
    }
    omitted, omitted_sizes = _omitted(records, labels)
    for record in records:
        if record.stats:  # draws of the prior alone have none, and no checks
            record.stats = {**record.stats, layout.RELIABLE: np.asarray(not record.failed_checks)}
    groups = {
        **{group: _draws(stacked[group], labels) for group in DRAW_GROUPS},
        "sample_stats": _stats([record.stats for record in records], labels),
        "log_likelihood": _log_likelihood(records),
        "observed_data": _observed_data(records, labels),
        "constant_data": _constant_data(labels),
        layout.OMITTED: omitted,
    }
    for group in ("posterior", "particles", "sample_stats"):
        for name in {*shared, layout.JOINT_EVIDENCE, layout.JOINT_EVIDENCE_ERROR} & set(groups[group]):
            groups[group][name] = groups[group][name].isel({EXPERIMENT: 0}, missing_dims="ignore")
    attrs = {"inference_library": "ppl_rom", layout.VERSION: layout.LAYOUT_VERSION, **attrs}
    return {
        name: _dataset(variables, labels, attrs, omitted_sizes if name == layout.OMITTED else {})
        for name, variables in groups.items()
        if variables
    }


def chunk_shape(sizes: Mapping[Any, int], dtype: np.dtype) -> tuple[int, ...]:
    """Chunks of one experiment, filled from the last axis: whole states, trajectories, then chains."""
    room, chunks = _CHUNK_BYTES // dtype.itemsize, []
    for dim, size in reversed(list(sizes.items())):
        pieces = size if dim == EXPERIMENT else -(-size // max(room, 1))
        chunks.append(-(-size // pieces) if size else 1)
        room = room // chunks[-1] if pieces == 1 or dim == EXPERIMENT else 0
    return tuple(chunks[::-1])


def common_form(
    shapes: Sequence[tuple[int, ...] | None], dtype: np.dtype
) -> tuple[tuple[int, ...], np.dtype]:
    """The shape that holds all `shapes`, and a dtype that has NaN if some fall short of it, or are None."""
    shape = tuple(map(max, zip(*(own for own in shapes if own is not None), strict=True)))
    return shape, dtype if all(own == shape for own in shapes) else np.result_type(dtype, np.float32)


def padded(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`values` in the first corner of `shape`, with NaN beyond."""
    if values.shape == shape:
        return values
    whole = np.full(shape, np.nan, np.result_type(values, np.float32))
    whole[tuple(map(slice, values.shape))] = values
    return whole


def _select(labels: Labels, kept: list[int]) -> Labels:
    """The labels of some experiments. Their coordinate says which they are."""
    count = max((each.sizes.get(EXPERIMENT, 0) for each in labels.arguments.values()), default=0)
    if len(kept) >= count:
        return labels

    def picked(variables: Mapping[str, xr.Variable]) -> dict[str, xr.Variable]:
        return {name: v.isel({EXPERIMENT: kept}, missing_dims="ignore") for name, v in variables.items()}

    return replace(
        labels,
        coords=picked({EXPERIMENT: xr.Variable(EXPERIMENT, np.arange(count))} | labels.coords),
        arguments=picked(labels.arguments),
        lengths=None if labels.lengths is None else labels.lengths[kept],
    )


def _dataset(
    variables: Mapping[str, xr.Variable], labels: Labels, attrs: Mapping[str, Any], more_sizes: dict[Any, int]
) -> xr.Dataset:
    sizes = {
        dim: size for variable in variables.values() for dim, size in variable.sizes.items()
    } | more_sizes
    coords = {dim: xr.Variable((dim,), np.arange(size)) for dim, size in sizes.items()}
    for name, coord in labels.coords.items():
        if coord.dims == (name,) and name in sizes:
            coords[name] = cf.descriptive(xr.Variable(coord.dims, coord.data, storable(coord.attrs)))
    variables = {variable_name(name): cf.descriptive(variable) for name, variable in variables.items()}
    attrs = {**attrs, layout.TIME_DIM: TIME} if TIME in sizes else dict(attrs)
    if not_dates := {
        name: str(variable.attrs["units"])
        for name, variable in (variables | coords).items()
        if cf.has_date_units(variable)
    }:
        attrs[layout.NOT_DATES] = json.dumps(not_dates)
    return xr.Dataset(variables, coords, attrs)


def _stack(arrays: Sequence[Arrays], name: str, axis: int, labels: Labels) -> np.ndarray:
    """Move `name` out of each experiment's arrays, onto a new `axis`. NaN fills what an experiment lacks."""
    if not labels.split:
        return arrays[0].pop(name)
    shapes = [entry[name].shape if name in entry else None for entry in arrays]
    first = next(own for own in shapes if own is not None)
    if labels.lengths is not None and name in labels.sites:  # the longest experiment may have failed
        shapes.append(first[:axis] + labels.sites[name].shape)
    shape, dtype = common_form(shapes, np.result_type(*(entry[name] for entry in arrays if name in entry)))
    stacked = np.empty((len(arrays), *shape), dtype)
    for index, entry in enumerate(arrays):
        stacked[index] = padded(entry.pop(name), shape) if name in entry else np.nan
    return np.moveaxis(stacked, 0, axis)


def _stack_all(arrays: Sequence[Arrays], axis: int, labels: Labels) -> Arrays:
    return {name: _stack(arrays, name, axis, labels) for name in _names(arrays)}


def _names(arrays: Sequence[Arrays]) -> list[str]:
    return list(dict.fromkeys(name for entry in arrays for name in entry))


def _draws(
    stacked: Arrays, labels: Labels, leading: tuple[str, ...] = (CHAIN, DRAW)
) -> dict[str, xr.Variable]:
    leading += (EXPERIMENT,) * labels.split
    return {
        name: xr.Variable(leading + labels.dims.get(name, ()), stacked[name], labels.attrs.get(name))
        for name in dict.fromkeys([*labels.sites, *stacked])
        if name in stacked
    }


def _omitted(
    records: Sequence[ExperimentResults], labels: Labels
) -> tuple[dict[str, xr.Variable], dict[Any, int]]:
    """The examples, and the sizes of the omitted sites' dimensions."""
    examples, sketches, sizes = [dict(record.omitted) for record in records], {}, dict[Any, int]()
    for site in [labels.sites[name] for name in examples[0] if labels.sites[name].kind != "latent"]:
        dims, dtype = labels.dims[site.name], site.dtype
        if labels.lengths is not None and {TIME, PATH_TIME} & set(dims):
            dtype = np.result_type(dtype, np.float32)
        attrs = labels.attrs[site.name] | {layout.SITE_DIMS: json.dumps(dims), layout.SITE_DTYPE: dtype.name}
        sketch = xr.Variable((EXPERIMENT, layout.SKETCH), [each.pop(site.name) for each in examples], attrs)
        sketches[site.name] = sketch if labels.split else sketch[0]
        sizes |= dict(zip(dims, site.shape, strict=True))
    return _draws(_stack_all(examples, 0, labels), labels, ()) | sketches, sizes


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


def _log_likelihood(records: Sequence[ExperimentResults]) -> dict[str, xr.Variable]:
    """The observed points of all experiments, end to end, in the order of ``observed_data``."""
    variables: dict[str, xr.Variable] = {}
    for name in list(records[0].log_likelihood):
        points = np.concatenate([record.log_likelihood.pop(name) for record in records], axis=-1)
        if points.size:
            variables[name] = xr.Variable((CHAIN, DRAW, f"{variable_name(name)}_point"), points)
    return variables


def _observed_data(records: Sequence[ExperimentResults], labels: Labels) -> dict[str, xr.Variable]:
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
    feeds_a_site = any(name in site.arguments for site in labels.sites.values() if site.kind == "observed")
    if feeds_a_site and name not in labels.observed.values():
        variable.attrs[layout.READING] = 1
    return variable
