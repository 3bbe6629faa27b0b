"""Dimension names, coordinates and attributes for a program's sites and data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from ppl_rom.data import times as clock
from ppl_rom.results import layout
from ppl_rom.results.layout import CHAIN, DRAW, EXPERIMENT, PATH_TIME, TIME

if TYPE_CHECKING:  # POD and DMD read labels, and don't wait for NumPyro to load
    from ppl_rom.program.sites import Site


@dataclass(frozen=True)
class Labels:
    sites: dict[str, Site]
    dims: dict[str, tuple[str, ...]]  # of each site's value in one experiment
    attrs: dict[str, dict[str, Any]]
    coords: dict[str, xr.Variable]
    arguments: dict[str, xr.Variable]  # the model's arguments, relabelled to match
    observed: dict[str, str]  # site -> the argument that it observes unchanged
    lengths: np.ndarray | None  # along TIME
    split: bool  # whether there is an experiment dimension


def make_labels(
    sites: Sequence[Site],
    steps: int | None,
    arguments: Mapping[str, xr.Variable],
    observed: Mapping[str, str],
    *,
    dims: Mapping[str, Sequence[str]],
    coords: xr.Coordinates,
    attrs: Mapping[str, Mapping[str, Any]],
    templates: Mapping[str, xr.Variable],
    lengths: np.ndarray | None,
    extra_in_front: bool | None = None,
) -> Labels:
    """Label `sites`, whose first scan has `steps` steps. What doesn't fit is refused before sampling."""
    by_name = {site.name: site for site in sites}
    if unknown := sorted({*dims, *attrs} - {*by_name, *arguments}):
        raise ValueError(
            f"dims= or attrs= names {unknown}, but the sites and data are {[*by_name, *arguments]}."
        )
    sized: list[Any] = [coords, *arguments.values()]
    sizes = {str(dim): size for item in sized for dim, size in item.sizes.items()}
    renames = _time_renames(by_name, steps, arguments, observed, dims, sizes)
    if lengths is not None and steps:
        lengths = lengths + steps - lengths.max()
    has_scan, steps = steps is not None, steps or sizes.get(TIME)
    times = {steps: TIME, steps + 1: PATH_TIME} if steps else {}

    def renamed(variable: xr.Variable) -> xr.Variable:
        return xr.Variable(
            [renames.get(str(dim), dim) for dim in variable.dims], variable.data, variable.attrs
        )

    arguments = {name: renamed(variable) for name, variable in arguments.items()}
    named_coords = {
        renames.get(str(name), str(name)): renamed(coord.variable) for name, coord in coords.items()
    }
    site_dims, site_attrs = {}, {}
    for site in sites:
        template = (
            arguments[observed[site.name]]
            if site.name in observed
            else (dict(templates) | arguments).get(site.name)
        )
        template = None if template is None else renamed(template)
        given = [dims[site.name]] if isinstance(dims.get(site.name), str) else dims.get(site.name)
        names = [renames.get(str(dim), str(dim)) for dim in given] if given is not None else None
        # Outside a scan only length suggests time, so parameters and what precedes the scan are left out.
        timed = site.in_scan or (site.kind != "latent" and (site.after_scan or not has_scan))
        if site.name in observed or (site.name in arguments and site.kind == "observed"):
            names = None  # they describe the argument, which a site of its name may have reshaped
        site_dims[site.name] = _site_dims(site, times if timed else {}, names, template)
        described = {**(template.attrs if template is not None else {}), **attrs.get(site.name, {})}
        site_attrs[site.name] = storable(described) | _own_attrs(site, site_dims[site.name])
    labels = Labels(
        by_name,
        site_dims,
        site_attrs,
        _with_both_clocks(named_coords, steps, extra_in_front),
        arguments,
        dict(observed),
        lengths,
        EXPERIMENT in sizes and any(EXPERIMENT in variable.dims for variable in arguments.values()),
    )
    _check_sizes(labels)
    return labels


def storable(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """The attributes that netCDF can hold."""
    kept = {name: value for name, value in attrs.items() if isinstance(value, str | Number | np.ndarray)}
    return {str(name): int(value) if isinstance(value, bool) else value for name, value in kept.items()}


def _time_renames(
    sites: Mapping[str, Site],
    steps: int | None,
    arguments: Mapping[str, xr.Variable],
    observed: Mapping[str, str],
    dims: Mapping[str, Sequence[str]],
    sizes: Mapping[str, int],
) -> dict[str, str]:
    """New names for the user's dimensions, so that TIME is the scan's axis whatever they called it."""
    if steps is None:
        return {}
    if sizes.get(TIME, steps) != steps:
        return {TIME: PATH_TIME if sizes[TIME] == steps + 1 else "data_time"}
    if TIME in sizes:
        return {}
    for site in sites.values():
        own = arguments[observed[site.name]].dims if site.name in observed else dims.get(site.name, ())
        own = [str(dim) for dim in own if dim != EXPERIMENT]
        if site.in_scan and site.shape[0] == steps and len(own) == len(site.shape):
            return {own[0]: TIME}
    return {}


def _site_dims(
    site: Site, times: Mapping[int, str], given: list[str] | None, template: xr.Variable | None
) -> tuple[str, ...]:
    """The scan axis first, the user's names on the last axes, and numbered names between."""
    time = times.get(site.shape[0]) if site.shape else None
    if given is None and template is not None:
        own = {str(dim): size for dim, size in template.sizes.items() if dim != EXPERIMENT}
        if tuple(own.values()) == site.shape or (
            time and TIME in own and tuple(own.values())[1:] == site.shape[1:]
        ):
            given = [time, *list(own)[1:]] if time and (site.in_scan or TIME in own) else list(own)
    given = [dim for dim in given or () if dim not in (CHAIN, DRAW, EXPERIMENT)]
    if len(given) > len(site.shape):
        raise ValueError(f"dims names {given} for site {site.name!r}, whose value has shape {site.shape}.")
    if len(given) == len(site.shape):
        return (time, *given[1:]) if time and given[0] == TIME else tuple(given)
    unnamed = len(site.shape) - len(given) - bool(time)
    return (
        *filter(None, [time]),
        *(f"{variable_name(site.name)}_dim_{axis}" for axis in range(unnamed)),
        *given,
    )


def variable_name(site: str) -> str:
    """A site's name in the results. In a tree and in netCDF, "/" separates groups."""
    return site.replace("/", ".")


def _own_attrs(site: Site, dims: tuple[str, ...]) -> dict[str, str]:
    attrs = dict(zip([layout.TIME_DIM], [dim for dim in dims if dim in (TIME, PATH_TIME)], strict=False))
    if site.kind == "latent":
        attrs[layout.ROLE] = layout.STEP_LATENT if site.in_scan else layout.PARAMETER
    elif site.kind == "deterministic":
        attrs[layout.ROLE] = layout.DETERMINISTIC
    return attrs


def _with_both_clocks(
    coords: dict[str, xr.Variable], steps: int | None, in_front: bool | None
) -> dict[str, xr.Variable]:
    """Label TIME and PATH_TIME from each other, if it is known at which end PATH_TIME is longer."""
    if in_front is None or not steps:
        return coords
    if PATH_TIME in coords:
        return {
            TIME: xr.Variable(TIME, coords[PATH_TIME].values[in_front:][:steps], coords[PATH_TIME].attrs)
        } | coords
    time = coords.get(TIME, xr.Variable(TIME, np.arange(steps)))
    values = time.values
    if (step := clock.step_of([values], time.attrs)) is None:
        return coords
    extra = step.after(values[:1] if in_front else values[-1:], np.array([-1 if in_front else 1]))
    path = np.concatenate([extra, values] if in_front else [values, extra])
    return coords | {PATH_TIME: xr.Variable(PATH_TIME, path, time.attrs)}


def _check_sizes(labels: Labels) -> None:
    sizes = {
        str(dim): (size, name)
        for name, variable in (labels.arguments | labels.coords).items()
        for dim, size in variable.sizes.items()
    }
    stored = {name: site for name, site in labels.sites.items() if site.kind != "factor"}
    for name, site in stored.items():
        for dim, size in zip(labels.dims[name], site.shape, strict=True):
            expected, source = sizes.setdefault(dim, (size, name))
            if size != expected or labels.dims[name].count(dim) > 1:
                raise ValueError(
                    f"Site {name!r} has shape {site.shape} and dims {labels.dims[name]}, but {dim!r} must "
                    f"appear once, with the {expected} entries that it has in {source!r}. "
                    "Correct dims= or coords=."
                )
    used = {
        CHAIN,
        DRAW,
        EXPERIMENT,
        layout.LOG_WEIGHTS,
        *(dim for name in stored for dim in labels.dims[name]),
    }
    if clash := sorted(used & set(stored)):
        raise ValueError(
            f"{clash} would name both a site and a dimension of the results. Rename one of them."
        )
