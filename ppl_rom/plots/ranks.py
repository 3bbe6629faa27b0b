"""Plots by rank or by mode: of one ROM, a comparison of ROMs, a basis's stability and what data informed."""

from itertools import cycle, product
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from ppl_rom.plots.axes import ABOVE, axes_or_new, label_axis, text
from ppl_rom.rom.model import ROM

_MARKED = 40  # a curve with more points has no markers
_BAND = 2  # standard errors on each side
_METHOD_STYLES = list(zip(cycle(["-", "--", ":", "-."]), "os^DvPX*", strict=False))  # line and marker


def spectrum(rom: ROM, *, ax: Axes | None = None) -> Axes:
    """Plot each mode's share of the variance, split into the posterior's means and its spread.

    A mode that is mostly spread stands for what the data left open.
    """
    summary, ax = rom.summary(), axes_or_new(ax)
    parts = {"variance_captured": ("total", "black")}
    if summary["variance_in_spread"][-1] > 1e-12:
        parts |= {"variance_in_means": ("of the means", "C0"), "variance_in_spread": ("of the spread", "C1")}
    for name, (label, color) in parts.items():
        shares = summary[name].copy(data=np.diff(summary[name], prepend=0))
        shares = shares.assign_coords(rank=np.arange(rom.rank))  # modes count from zero, as in rom.basis
        style = {"linewidth": 3, "markersize": 6} if name == "variance_captured" else {}
        _curve(ax, shares.where(shares > 0), label=label, color=color, **style)
    ax.set(xlabel="mode", ylabel="share of the variance", yscale="log")
    if len(parts) > 1:
        ax.legend()
    return ax


def errors(result: ROM | xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Plot relative error against rank, within two standard errors, for a ROM or for `compare_roms`."""
    if isinstance(result, ROM):
        ax = axes_or_new(ax)
        _own_errors(ax, result.summary().data)
    else:
        _require(result, "error", "a ROM, or what compare_roms returns")
        ax = axes_or_new(ax)
        _compared_errors(ax, result)
    ax.set_yscale("log")
    low, high = ax.get_ylim()
    if high < 1e3 * low:  # powers of ten alone would leave the axis nearly bare
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 10 * low else (1, 1.5, 2, 3, 5, 7)))
        ax.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        ax.yaxis.set_minor_formatter(NullFormatter())
    if high < 5 * low:
        ax.set_yscale("linear")
    ax.legend()
    return ax


def _own_errors(ax: Axes, summary: xr.Dataset) -> None:
    """Plot each of the errors in one ROM's summary."""
    for name in (str(name) for name in summary if str(name).endswith("_error")):
        figure, error = summary[name], summary.get(f"{name}_se", np.nan)
        label = name.removesuffix("_error").replace("_", " ").replace("pod", "best basis")
        if figure.dims == ("rank",):
            _curve(ax, figure, error, label=label)
        elif not figure.dims and np.isfinite(figure):  # known at the ROM's own rank only
            ax.errorbar(summary["rank"][-1], figure, _BAND * float(error), fmt="D", capsize=3, label=label)
    ax.set_ylabel("relative error")


def _compared_errors(ax: Axes, result: xr.Dataset) -> None:
    """Plot a comparison's errors, with a colour for each source of draws and a style for each method."""
    result = result.expand_dims([dim for dim in ("source", "rom_method", "rank") if dim not in result.dims])
    styles = dict(zip(result["rom_method"].values, cycle(_METHOD_STYLES), strict=False))
    cases = list(product(enumerate(result["source"].values), styles.items()))
    for place, ((number, source), (method, (line, marker))) in enumerate(cases):
        own = result.sel(source=source, rom_method=method)
        style = {"label": text(f"{method}, {source}"), "color": f"C{number}", "marker": marker}
        if result.sizes["rank"] > 1:
            _curve(ax, own["error"], own["error_se"], linestyle=line, markersize=4.5, **style)
        else:  # a band needs two ranks, so these stand side by side with bars
            error, bar = own["error"].where(np.isfinite(own["error"])), _BAND * own["error_se"]
            bars = [np.minimum(bar, 2 * error / 3), bar]  # a logarithmic axis has no zero
            at = own["rank"] + 0.6 * ((place + 0.5) / len(cases) - 0.5)
            ax.errorbar(at, error, bars, linestyle="", capsize=3, **style)
    if result.sizes["rank"] == 1:
        rank = result["rank"].item()
        ax.set(xlabel="rank", xticks=[rank], xlim=(rank - 0.5, rank + 0.5))
    if "program_error" in result:
        ax.axhline(
            result["program_error"].values.flat[0], color="gray", linewidth=1, label="the program itself"
        )
    ax.set_ylabel(f"relative error on {result.attrs['scored_on']}")


def stability(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Plot `basis_stability`'s angles against rank, within two standard errors."""
    _require(result, "angle", "what basis_stability returns")
    ax = axes_or_new(ax)
    result = result if "resampled" in result.dims else result.expand_dims("resampled")
    for unit in result["resampled"].values:
        own = result.sel(resampled=unit)
        _curve(ax, own["angle"], own["angle_se"], label=f"with other {unit}")
    ax.set(ylabel="largest angle to the basis [°]", ylim=(0, 90), yticks=range(0, 91, 15))
    ax.legend()
    return ax


def information(result: xr.DataArray | xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Plot `uninformed_directions`' variance ratios, within two standard errors."""
    _require(result, "variance_ratio", "what uninformed_directions returns")
    ax, ratio = axes_or_new(ax), result["variance_ratio"]
    ax.axhline(1, color="gray", linewidth=1, label="nothing learnt")
    ax.errorbar(ratio["direction"], ratio, _BAND * result["variance_ratio_se"], fmt="o", markersize=4)
    label_axis(ax.xaxis, ratio, "direction")
    ax.set(ylabel="posterior variance / prior variance", yscale="log")
    ax.legend()
    return ax


def eigenvalues(rom: ROM, *, ax: Axes | None = None) -> Axes:
    """Plot a linear ROM's eigenvalues per time step, beside the unit circle. Those outside it grow."""
    values, turn = rom.eigenvalues.values, np.linspace(0, 2 * np.pi, 361)
    ax, growing = axes_or_new(ax, (4.4, 4.4)), np.abs(values) > 1
    ax.plot(np.cos(turn), np.sin(turn), color="gray", linewidth=1)
    for chosen, label, marker, color in ((~growing, "decaying", "o", "C0"), (growing, "growing", "^", "C3")):
        if chosen.any():
            ax.scatter(values[chosen].real, values[chosen].imag, 24, color, marker=marker, label=label)
    ax.set(xlabel="Re λ", ylabel="Im λ", aspect="equal")
    ax.legend(**ABOVE)
    return ax


def _curve(ax: Axes, values: xr.DataArray, error: xr.DataArray | float = np.nan, **style: Any) -> None:
    """Plot `values` against rank, in a band of two standard errors. A ROM that blew up leaves a gap."""
    values = values.where(np.isfinite(values))
    marker: dict[str, Any] = {"marker": "o" if values.size <= _MARKED else "", "markersize": 3.5}
    (line,) = ax.plot(values["rank"], values, **marker | style)
    if np.isfinite(error).any():
        lower = np.maximum(values - _BAND * error, values / 3)  # a logarithmic axis has no zero
        ax.fill_between(
            values["rank"], lower, values + _BAND * error, color=line.get_color(), alpha=0.15, lw=0
        )
    label_axis(ax.xaxis, values, "rank")


def _require(result: object, name: str, wanted: str) -> None:
    if not isinstance(result, xr.DataArray | xr.Dataset) or not hasattr(result, name):
        raise TypeError(f"This plot takes {wanted}, and got a {type(result).__name__} without {name!r}.")
