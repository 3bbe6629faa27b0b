"""Figures over time."""

from collections.abc import Hashable

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ppl_rom.data import dates
from ppl_rom.plots.axes import axes_or_new, label_axis, positions, quantity, selection, text
from ppl_rom.results import layout

_DRAW_DIMS = (layout.CHAIN, layout.DRAW, "sample")
_WIDE = (9, 3.2)
_HEALTH = {
    layout.WEIGHT_ESS: ("ESS of the particles", "log"),
    layout.VARIANCE_DIAGNOSTIC: ("½ Var of the map's log weights", "log"),
    layout.LOG_EVIDENCE: ("log p(reading | earlier readings)", "linear"),
}


def trajectory(
    estimate: xr.DataArray,
    observed: xr.DataArray | None = None,
    truth: xr.DataArray | None = None,
    *,
    prob: float = 0.9,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot one cell's course in time, with its band. Several calls may share `ax`.

    Args:
        estimate: What `rom.bands` returns, equally weighted draws, or one trajectory; selected at one cell.
        observed: Readings along time, drawn as dots. NaN is left out.
        truth: A trajectory to compare with, drawn as a thin black line.
        prob: For draws, the share that the band holds, about their median.
        label: The estimate's name in the legend.
    """
    if not 0 < prob < 1:
        raise ValueError(f"prob must lie between 0 and 1, not {prob!r}.")
    time = _time_dim(estimate, "estimate", ("band", *_DRAW_DIMS))
    others = {"observed": observed, "truth": truth}
    clocks = {name: _time_dim(values, name) for name, values in others.items() if values is not None}
    for name, values in others.items():
        if values is not None and (kind := _kind(values, clocks[name])) != _kind(estimate, time):
            raise ValueError(
                f"The times of estimate are {_kind(estimate, time)}, and those of {name} are {kind}, so they "
                "can't share an axis. Forecast from a start that has its time, or use .assign_coords."
            )
    band, legend = None, label or "estimate"
    if "band" in estimate.dims:
        band = [estimate.sel(band=name, drop=True) for name in ("lower", "center", "upper")]
    elif pooled := [dim for dim in _DRAW_DIMS if dim in estimate.dims]:
        quantiles = estimate.quantile([(1 - prob) / 2, 0.5, (1 + prob) / 2], pooled, skipna=False)
        band, legend = list(quantiles), f"{legend} ({100 * prob:g}%)"

    ax, times = axes_or_new(ax, _WIDE), positions(estimate, time)
    (line,) = ax.plot(times, np.ravel(estimate if band is None else band[1]), label=_entry(legend))
    if band is not None:
        ax.fill_between(times, np.ravel(band[0]), np.ravel(band[2]), color=line.get_color(), alpha=0.25, lw=0)
    if truth is not None:
        ax.plot(positions(truth, clocks["truth"]), np.ravel(truth), "k", linewidth=0.8, label="truth")
    if observed is not None:
        seen = ~np.isnan(readings := np.ravel(observed))
        ax.plot(positions(observed, clocks["observed"])[seen], readings[seen], "k.", ms=4, label="observed")
    label_axis(ax.xaxis, estimate, time)
    ax.set_ylabel(quantity(estimate))
    ax.set_title(selection(estimate), loc="left", fontsize="medium")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def _kind(series: xr.DataArray, time: Hashable) -> str:
    """Say whether a series is labelled by numbers, dates or durations. No labels count as numbers."""
    return dates.kind(dates.plain(series[time]).values)


def _entry(label: str) -> str:
    """Escape a label for the legend, which would leave out one that starts with an underscore."""
    return text(f" {label}" if label.startswith("_") else label)


def _time_dim(series: object, name: str, pooled: tuple[str, ...] = ()) -> Hashable:
    """Find the one dimension that a series runs along, apart from the `pooled` ones."""
    if not isinstance(series, xr.DataArray):
        raise TypeError(f"{name} must be one labelled variable, a DataArray, not a {type(series).__name__}.")
    dims = [dim for dim in series.dims if dim not in pooled]
    long = [dim for dim in dims if series.sizes[dim] > 1] or dims
    if len(long) != 1:
        raise ValueError(f"{name} runs along {tuple(long)}. Select one cell with .sel, to leave time alone.")
    return long[0]


def filter_health(diagnostics: xr.Dataset, name: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot one figure of `Assimilator.diagnostics()` at each step that has a reading.

    `name` is by default "weight_ess" for a particle filter, and "variance_diagnostic" for maps.
    "log_marginal_likelihood" shows the readings that surprised the filter.
    """
    known = [each for each in _HEALTH if each in getattr(diagnostics, "data_vars", ())]
    if not known or name not in (None, *known):
        raise ValueError(f"filter_health takes Assimilator.diagnostics(), and a name among {known}.")
    figure = diagnostics[name := name or known[0]]
    (time,), (label, scale) = figure.dims, _HEALTH[name]
    ax, read = axes_or_new(ax, _WIDE), diagnostics["observed"].values
    ax.plot(positions(figure, time)[read], figure.values[read], marker=".", markersize=4, linewidth=0.8)
    label_axis(ax.xaxis, figure, time)
    ax.set(ylabel=label, yscale=scale if (figure.values[read] > 0).any() else "linear")
    return ax
