"""Joining the experiments' results into one InferenceData, in the layout that `layout` describes."""

import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.metadata import version
from typing import cast

import numpy as np
import xarray as xr

from ppl_rom import cf
from ppl_rom.formats import RESULTS_FORMAT
from ppl_rom.results import layout
from ppl_rom.results.labels import Labels, storable, variable_name
from ppl_rom.results.layout import CHAIN, DRAW, DRAW_GROUPS, EXPERIMENT, PATH_TIME, TIME
from ppl_rom.types import Arrays, InferenceData

_ARVIZ_HAS_A_CLASS = version("arviz").startswith("0.")  # later versions use DataTree, and needn't be imported
_CHUNK_BYTES = 2**24
_Variables = dict[str, xr.Variable]


@dataclass
class ExperimentResults:
    """One experiment's results, without labels. Draws have the axes (chain, draw, *site's shape).

    Attributes:
        log_likelihood: by observed site, (chain, draw, point), for the points that aren't missing.
        stats: the sampler's statistics, of shape () or (chain, draw).
        particles: empty unless weights are unequal; then with `LOG_WEIGHTS` and `TOTAL_LOG_LIKELIHOOD`.
        omitted: one draw's latents, and a checksum (`sketches.sketch`) of each of its omitted sites.
        failed_checks: the reasons not to trust the draws.
    """

    posterior: Arrays = field(default_factory=dict)
    log_likelihood: Arrays = field(default_factory=dict)
    observations: Arrays = field(default_factory=dict)
    stats: Arrays = field(default_factory=dict)
    particles: Arrays = field(default_factory=dict)
    prior: Arrays = field(default_factory=dict)
    omitted: Arrays = field(default_factory=dict)
    failed_checks: list[str] = field(default_factory=list)


def to_inference_data(
    records: Sequence[ExperimentResults], labels: Labels, attrs: Mapping[str, str]
) -> InferenceData:
    """Join the results of all experiments. Their draws are moved out of `records`, not copied."""
    return as_inference_data(to_datasets(dict(enumerate(records)), labels, attrs))


def as_inference_data(groups: Mapping[str, xr.Dataset]) -> InferenceData:
    """Wrap the groups in the class that the installed ArviZ uses for results."""
    if _ARVIZ_HAS_A_CLASS:
        return import_module("arviz").InferenceData(**groups)
    return cast(InferenceData, xr.DataTree.from_dict(groups))


def to_datasets(
    finished: Mapping[int, ExperimentResults],
    labels: Labels,
    attrs: Mapping[str, str],
    stored: Mapping[str, Arrays] | None = None,
) -> dict[str, xr.Dataset]:
    """Make the groups of InferenceData from the experiments that have `finished`, given by their numbers.

    Args:
        stored: by group, a store's draws (experiment, chain, draw, ...), in place of the records' own.
    """
    records, labels = [finished[index] for index in sorted(finished)], labels.select(sorted(finished))
    groups = {}
    for group in DRAW_GROUPS:
        draws = stored[group] if stored else _stacked([getattr(each, group) for each in records], labels)
        groups[group] = _labelled(draws, labels, group)
    groups |= {
        "sample_stats": _stats(records, labels),
        "log_likelihood": _log_likelihood(records),
        "observed_data": _observed_data(records, labels),
        "constant_data": _constant_data(labels),
        layout.OMITTED: _omitted(records, labels),
    }
    marks = {"inference_library": "ppl_rom", layout.VERSION: RESULTS_FORMAT.version, **attrs}
    return {name: _dataset(group, labels, marks) for name, group in groups.items() if group}


def chunk_shape(sizes: Mapping[Hashable, int], dtype: np.dtype) -> tuple[int, ...]:
    """Choose the shape of an array's chunks, of at most 16 MiB and never spanning two experiments.

    The last axes are filled first, so a chunk holds whole states, then whole trajectories, then chains.
    """
    room, chunks = _CHUNK_BYTES // dtype.itemsize, []
    for dim, size in reversed(list(sizes.items())):
        pieces = size if dim == EXPERIMENT else -(-size // max(room, 1))
        chunks.append(-(-size // pieces) if size else 1)
        room = room // chunks[-1] if pieces == 1 or dim == EXPERIMENT else 0
    return tuple(chunks[::-1])


def common_form(
    shapes: Sequence[tuple[int, ...] | None], dtype: np.dtype
) -> tuple[tuple[int, ...], np.dtype]:
    """Return the smallest shape that holds all `shapes`, and a dtype for arrays padded to it.

    `dtype` is promoted to a float, which can hold NaN, if some shapes are smaller or are None.
    """
    shape = tuple(map(max, zip(*(own for own in shapes if own is not None), strict=True)))
    return shape, dtype if set(shapes) == {shape} else np.result_type(dtype, np.float32)


def padded(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Put `values` in the first corner of an array of `shape`, with NaN beyond."""
    if values.shape == shape:
        return values
    whole = np.full(shape, np.nan, np.result_type(values, np.float32))
    whole[tuple(map(slice, values.shape))] = values
    return whole


def _dataset(variables: _Variables, labels: Labels, attrs: Mapping[str, object]) -> xr.Dataset:
    """Make one group, with a coordinate for each dimension, those of omitted sites included."""
    sizes: dict[Hashable, int] = {}
    for name, variable in variables.items():
        sizes |= variable.sizes
        if layout.SITE_DIMS in variable.attrs:
            sizes |= zip(labels.dims[name], labels.sites[name].shape, strict=True)
    coords: dict = {dim: np.arange(size) for dim, size in sizes.items()}
    for name, coord in labels.coords.items():
        if coord.dims == (name,) and name in sizes:
            coords[name] = cf.descriptive(xr.Variable(name, coord.data, storable(coord.attrs)))
    variables = {variable_name(name): cf.descriptive(each) for name, each in variables.items()}
    group = xr.Dataset(variables, coords, attrs)
    if TIME in sizes:
        group.attrs[layout.TIME_DIM] = TIME
    units = {name: str(v.attrs["units"]) for name, v in group.variables.items() if cf.has_date_units(v)}
    if units:
        group.attrs[layout.NOT_DATES] = json.dumps(units)
    return group


def _stacked(parts: Sequence[Arrays], labels: Labels) -> Arrays:
    """Move the experiments' arrays onto a new first axis, with NaN for whatever an experiment lacks."""
    if not labels.split:
        return {name: values[None] for name, values in parts[0].items()}
    stacked = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        shapes = [part[name].shape if name in part else None for part in parts]
        if labels.lengths is not None and name in labels.sites:  # the longest experiment may have failed
            first, longest = next(each for each in shapes if each is not None), labels.sites[name].shape
            shapes.append(first[: len(first) - len(longest)] + longest)
        shape, dtype = common_form(shapes, np.result_type(*(part[name] for part in parts if name in part)))
        stacked[name] = np.empty((len(parts), *shape), dtype)
        for index, part in enumerate(parts):
            stacked[name][index] = padded(part.pop(name), shape) if name in part else np.nan
    return stacked


def _labelled(stacked: Arrays, labels: Labels, group: str) -> _Variables:
    """Label arrays (experiment, [chain, draw], *site's shape), and put them in the order of the sites."""
    variables: _Variables = {}
    for name in dict.fromkeys([*labels.sites, *stacked]):
        if name in stacked:
            own = labels.dims.get(name, ())
            leading = (CHAIN, DRAW)[: stacked[name].ndim - len(own) - 1]
            whole = xr.Variable((EXPERIMENT, *leading, *own), stacked[name], labels.attrs.get(name))
            variables[name] = whole.transpose(*leading, ...) if labels.varies(group, name) else whole[0]
    return variables


def _omitted(records: Sequence[ExperimentResults], labels: Labels) -> _Variables:
    """Make the group by which a program is checked before it recomputes the omitted sites.

    For each experiment it holds one draw's latents, and a checksum of each omitted site in that draw.
    """
    examples, sketches = [dict(record.omitted) for record in records], {}
    for name in [name for name in examples[0] if labels.sites[name].kind != "latent"]:
        dims, dtype = labels.dims[name], labels.sites[name].dtype
        if labels.lengths is not None and {TIME, PATH_TIME} & set(dims):
            dtype = np.result_type(dtype, np.float32)
        attrs = labels.attrs[name] | {layout.SITE_DIMS: json.dumps(dims), layout.SITE_DTYPE: dtype.name}
        sketch = xr.Variable((EXPERIMENT, layout.SKETCH), [each.pop(name) for each in examples], attrs)
        sketches[name] = sketch if labels.split else sketch[0]
    return _labelled(_stacked(examples, labels), labels, layout.OMITTED) | sketches


def _stats(records: Sequence[ExperimentResults], labels: Labels) -> _Variables:
    """Make the group ``sample_stats``: the samplers' statistics, and which experiments are reliable."""
    if not records[0].stats:  # draws of the prior alone have none, and no checks
        return {}
    joint = [layout.JOINT_EVIDENCE, layout.JOINT_EVIDENCE_ERROR]
    labels = replace(labels, sites={}, dims={}, attrs={}, shared=joint)  # a site may have a figure's name
    parts = [each.stats | {layout.RELIABLE: np.asarray(not each.failed_checks)} for each in records]
    stats = _labelled(_stacked(parts, labels), labels, "sample_stats")
    if layout.DIVERGING in stats and labels.split:  # ArviZ's plots need one flag a draw
        stats[layout.DIVERGING_IN] = stats[layout.DIVERGING] == 1
        stats[layout.DIVERGING] = stats[layout.DIVERGING_IN].any(EXPERIMENT)
    return stats


def _log_likelihood(records: Sequence[ExperimentResults]) -> _Variables:
    """Lay the observed points of all experiments end to end, in the order of ``observed_data``."""
    variables = {}
    for name in list(records[0].log_likelihood):
        points = np.concatenate([record.log_likelihood.pop(name) for record in records], axis=-1)
        if points.size:
            variables[name] = xr.Variable((CHAIN, DRAW, f"{variable_name(name)}_point"), points)
    return variables


def _observed_data(records: Sequence[ExperimentResults], labels: Labels) -> _Variables:
    """Make the group ``observed_data``, from the values of the observed sites.

    An argument that a site observes unchanged is stored here, once, under that site's name.
    """
    stacked = _stacked([dict(record.observations) for record in records], labels)
    variables = _labelled(stacked, labels, "observed_data")
    for name, keyword in labels.observed.items():
        stored = _argument(keyword, labels)
        leading = [EXPERIMENT] if EXPERIMENT in stored.dims else []
        variables[name] = xr.Variable((*leading, *labels.dims[name]), stored.data, stored.attrs)
        variables[name].attrs |= labels.attrs[name]
    return {name: variables[name] for name in stacked}  # in the order of ``log_likelihood``


def _constant_data(labels: Labels) -> _Variables:
    """Label the arguments that aren't in ``observed_data``, the auxiliary coordinates and the lengths."""
    dims = [dim for value in labels.arguments.values() for dim in value.dims]
    taken, variables = {layout.LENGTH, *labels.coords, *dims}, {}
    for name in labels.arguments:
        if name not in labels.observed.values():
            variables[f"{name}_values" if name in taken else name] = _argument(name, labels)
    for name, coord in labels.coords.items():
        if coord.dims and coord.dims != (name,):
            attrs = storable(coord.attrs) | {layout.ROLE: layout.COORDINATE}
            variables[name] = xr.Variable(coord.dims, coord.data, attrs)
    if labels.lengths is not None:
        variables[layout.LENGTH] = xr.Variable(EXPERIMENT, labels.lengths)
    return variables


def _argument(name: str, labels: Labels) -> xr.Variable:
    """Copy one of the model's arguments for storing, with NaN past each experiment's end."""
    variable = labels.arguments[name].copy()
    if labels.lengths is not None and EXPERIMENT in variable.dims and variable.dtype.kind == "f":
        for dim in {TIME, PATH_TIME}.intersection(variable.dims):
            ends = xr.Variable(EXPERIMENT, labels.lengths + int(dim == PATH_TIME))
            variable = variable.where(xr.Variable(dim, np.arange(variable.sizes[dim])) < ends)
    variable.attrs = storable(labels.arguments[name].attrs) | {layout.ARGUMENT: name}
    feeds_a_site = any(name in site.arguments for site in labels.sites.values() if site.kind == "observed")
    if feeds_a_site and name not in labels.observed.values():
        variable.attrs[layout.READING] = 1
    return variable
