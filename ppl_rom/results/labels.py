"""Choosing dimension names, coordinates and attributes for a program's sites and data."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from ppl_rom.data.timeline import Timeline
from ppl_rom.results import layout
from ppl_rom.results.layout import CHAIN, DRAW, EXPERIMENT, PATH_TIME, TIME

if TYPE_CHECKING:  # POD and DMD read labels, and don't wait for NumPyro to load
    from ppl_rom.data.records import Dims, Records
    from ppl_rom.program.sites import Site


@dataclass(frozen=True)
class Labels:
    """The dimension names, coordinates and attributes that turn plain arrays into labelled results."""

    sites: dict[str, Site]
    dims: dict[str, tuple[str, ...]]  # of each site's value in one experiment
    attrs: dict[str, dict[str, object]]
    coords: dict[str, xr.Variable]
    arguments: dict[str, xr.Variable]  # the model's arguments, relabelled to match
    observed: dict[str, str]  # for each site that observes an argument unchanged, that argument
    lengths: np.ndarray | None  # each experiment's number of time steps, where they differ
    shared: Collection[str] = ()  # the sites whose posterior has one value for all experiments

    @property
    def split(self) -> bool:
        """True if the results have an experiment dimension."""
        return any(EXPERIMENT in each.dims for each in self.arguments.values())

    def varies(self, group: str, name: str) -> bool:
        """Tell whether a variable of the results has an experiment dimension."""
        return self.split and (name not in self.shared or group in ("prior", layout.OMITTED))

    def select(self, kept: list[int]) -> Labels:
        """Return the labels of just the experiments numbered `kept`.

        If some are dropped, the experiment coordinate tells which remain, by their labels or original
        numbers.
        """
        count = max((each.sizes.get(EXPERIMENT, 0) for each in self.arguments.values()), default=0)
        if len(kept) >= count:
            return self

        def picked(variables: dict[str, xr.Variable]) -> dict[str, xr.Variable]:
            return {name: v.isel({EXPERIMENT: kept}, missing_dims="ignore") for name, v in variables.items()}

        coords = picked({EXPERIMENT: xr.Variable(EXPERIMENT, range(count))} | self.coords)
        lengths = None if self.lengths is None else self.lengths[kept]
        return replace(self, coords=coords, arguments=picked(self.arguments), lengths=lengths)


def label_sites(
    sites: Sequence[Site],
    steps: int | None,
    data: Records,
    observed: dict[str, str],
    dims: Dims,
    attrs: Mapping[str, Mapping[str, object]],
) -> Labels:
    """Label the `sites` of a program whose first scan has `steps` steps, and refuse labels that don't fit.

    `dims` and `attrs` are the user's. `observed` names the argument that a site observes unchanged.
    """
    arguments = dict(data.arrays)
    for name, value in data.others.items():
        if isinstance(value, int | str):
            arguments[name] = xr.Variable((), value, {layout.STATIC: 1})
    names = [*(site.name for site in sites), *arguments]
    if unknown := sorted({*dims, *attrs} - set(names)):
        raise ValueError(f"dims= or attrs= names {unknown}, but the sites and data are {names}.")
    dims, n_times = data.renamed(dims), data.size(TIME) or data.coords.sizes.get(TIME)
    known_dims = {**dims, **{site: arguments[name].dims for site, name in observed.items()}}
    renames = _time_renames(sites, steps, n_times, known_dims)

    def renamed(variable: xr.Variable) -> xr.Variable:
        return xr.Variable([renames.get(dim, dim) for dim in variable.dims], variable.data, variable.attrs)

    arguments = {name: renamed(each) for name, each in arguments.items()}
    coords = {renames.get(name, str(name)): renamed(each.variable) for name, each in data.coords.items()}
    templates = {name: renamed(each) for name, each in data.templates.items()} | arguments
    lengths = data.lengths
    if lengths is not None and steps:
        lengths = lengths + steps - lengths.max()
    n_steps = steps or n_times
    times = {n_steps: TIME, n_steps + 1: PATH_TIME} if n_steps else {}
    labels = Labels({site.name: site for site in sites}, {}, {}, coords, arguments, observed, lengths)
    for site in sites:
        name, template = site.name, templates.get(observed.get(site.name, site.name))
        given = None
        # The dims of an argument don't go for a site of its name, which may have reshaped it.
        if name in dims and name not in observed and not (name in arguments and site.kind == "observed"):
            given = [renames.get(dim, dim) for dim in dims[name]]
        # Outside a scan only length suggests time, so parameters and what precedes the scan are left out.
        timed = site.in_scan or (site.kind != "latent" and (site.after_scan or steps is None))
        time = times.get(site.shape[0]) if timed and site.shape else None
        labels.dims[name] = _site_dims(site, time, given, template)
        inherited = {} if template is None else template.attrs
        labels.attrs[name] = storable({**inherited, **attrs.get(name, {})})
        labels.attrs[name] |= _layout_attrs(site, labels.dims[name])
    _check_sizes(labels)
    return labels


def with_both_clocks(labels: Labels, steps: int, in_front: bool) -> Labels:
    """Complete the labels of the two time axes, deriving one from the other.

    `TIME` has an entry for each of the scan's `steps`. `PATH_TIME` labels a whole trajectory and has one
    more, which comes first if `in_front` and otherwise last. It stays unlabelled if no time step is found.
    """
    if (path := labels.coords.get(PATH_TIME)) is not None:
        time = xr.Variable(TIME, path.values[in_front:][:steps], path.attrs)
        return replace(labels, coords={TIME: time} | labels.coords)
    time = labels.coords.get(TIME, xr.Variable(TIME, np.arange(steps)))
    if (step := Timeline([time.values], time.attrs).step) is None:
        return labels
    if in_front:
        parts = step.after(time.values[:1], np.array([-1])), time.values
    else:
        parts = time.values, step.after(time.values[-1:], np.array([1]))
    path = xr.Variable(PATH_TIME, np.concatenate(parts), time.attrs)
    return replace(labels, coords=labels.coords | {PATH_TIME: path})


def storable(attrs: Mapping[str, object]) -> dict[str, object]:
    """Keep the attributes that netCDF can hold."""
    kept = {name: value for name, value in attrs.items() if isinstance(value, str | Number | np.ndarray)}
    return {str(name): int(value) if isinstance(value, bool) else value for name, value in kept.items()}


def variable_name(site: str) -> str:
    """Give a site's name in the results, where "/" would separate groups."""
    return site.replace("/", ".")


def _time_renames(
    sites: Sequence[Site], steps: int | None, n_times: int | None, dims: Mapping[str, Sequence[Hashable]]
) -> dict[Hashable, str]:
    """Map the user's dimension names to new ones, so that `TIME` names the axis of the program's scan.

    The scan has `steps` steps, and the data's own time axis, if there is one, has `n_times` entries.
    """
    if steps is None or n_times == steps:
        return {}
    if n_times is not None:
        return {TIME: PATH_TIME if n_times == steps + 1 else layout.DATA_TIME}
    for site in sites:
        own = [dim for dim in dims.get(site.name, ()) if dim != EXPERIMENT]
        if site.in_scan and site.shape[0] == steps and len(own) == len(site.shape):
            return {own[0]: TIME}
    return {}


def _site_dims(
    site: Site, time: str | None, given: list[str] | None, template: xr.Variable | None
) -> tuple[str, ...]:
    """Name a site's axes: `time` first, the `given` names last, and numbered names between.

    With none given, the names are those of `template`, a variable of the data, if its shape fits.
    """
    if given is None and template is not None:
        own = [str(dim) for dim in template.dims if dim != EXPERIMENT]
        shape = tuple(template.sizes[dim] for dim in own)
        fits_but_for_time = time and TIME in own and shape[1:] == site.shape[1:]
        if shape == site.shape or fits_but_for_time:
            given = [time, *own[1:]] if time and (site.in_scan or TIME in own) else own
    given = [dim for dim in given or () if dim not in (CHAIN, DRAW, EXPERIMENT)]
    if len(given) > len(site.shape):
        raise ValueError(f"dims names {given} for site {site.name!r}, whose value has shape {site.shape}.")
    if len(given) == len(site.shape):
        return (time, *given[1:]) if time and given[0] == TIME else tuple(given)
    first = [time] if time else []
    unnamed = range(len(site.shape) - len(given) - len(first))
    return (*first, *(f"{variable_name(site.name)}_dim_{axis}" for axis in unnamed), *given)


def _layout_attrs(site: Site, dims: tuple[str, ...]) -> dict[str, str]:
    """Return the attributes that record a site's time dimension, and its role, such as "parameter"."""
    times = [dim for dim in dims if dim in (TIME, PATH_TIME)]
    attrs = {layout.TIME_DIM: times[0]} if times else {}
    if site.kind == "latent":
        attrs[layout.ROLE] = layout.STEP_LATENT if site.in_scan else layout.PARAMETER
    elif site.kind == "deterministic":
        attrs[layout.ROLE] = layout.DETERMINISTIC
    return attrs


def _check_sizes(labels: Labels) -> None:
    """Refuse a dimension that has two sizes, or that has the name of a site."""
    sizes: dict[Hashable, tuple[int, str]] = {}
    for name, variable in (labels.arguments | labels.coords).items():
        sizes |= {dim: (size, name) for dim, size in variable.sizes.items()}
    stored = [name for name, site in labels.sites.items() if site.kind != "factor"]
    used = {CHAIN, DRAW, EXPERIMENT, layout.LOG_WEIGHTS}
    for name in stored:
        dims, shape = labels.dims[name], labels.sites[name].shape
        used.update(dims)
        for dim, size in zip(dims, shape, strict=True):
            expected, source = sizes.setdefault(dim, (size, name))
            if size != expected or dims.count(dim) > 1:
                raise ValueError(
                    f"Site {name!r} has shape {shape} and dims {dims}, but {dim!r} must appear once, with "
                    f"the {expected} entries that it has in {source!r}. Correct dims= or coords=."
                )
    if clash := sorted(used.intersection(stored)):
        raise ValueError(
            f"{clash} would name both a site and a dimension of the results. Rename one of them."
        )
