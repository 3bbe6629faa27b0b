"""New axes, and users' names and coordinates in forms that matplotlib draws as they are."""

from collections.abc import Hashable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator

ABOVE: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 2, "frameon": False}
_MOST_NAMES = 20  # on one axis


def axes_or_new(ax: Axes | None, size: tuple[float, float] = (6, 3.6)) -> Axes:
    return plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def text(name: object) -> str:
    """Escape a user's name for matplotlib, which would read a formula between two dollar signs."""
    return str(name).replace("$", r"\$")


def quantity(array: xr.DataArray) -> str:
    """Write an array's name and units as an axis label, such as "temperature [K]"."""
    name = array.attrs.get("long_name", "" if array.name is None else array.name)
    units = array.attrs.get("units")
    return text(f"{name} [{units}]".strip() if units else name)


def selection(array: xr.DataArray) -> str:
    """The labels at which `array` was selected, such as "field = buoyancy, s1 = 0.25"."""
    scalars = {name: coord.values[()] for name, coord in array.coords.items() if not coord.ndim}
    return text(", ".join(f"{name} = {_short(value)}" for name, value in scalars.items()))


def _short(value: object) -> str:
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, "auto"))
    return f"{value:.4g}" if isinstance(value, np.floating) else str(value)


def is_named(coord: xr.DataArray) -> bool:
    """True if a coordinate's labels are names, and not numbers or dates."""
    return coord.dtype.kind not in "fiumM" and not _is_cftime(coord)


def _is_cftime(coord: xr.DataArray) -> bool:
    return coord.dtype.kind == "O" and hasattr(coord.values[0], "calendar")


def positions(array: xr.DataArray, dim: Hashable) -> np.ndarray:
    """Where the labels of `dim` go on an axis. Durations are in seconds, and cftime in years."""
    coord = array[dim]
    if _is_cftime(coord):
        return coord.dt.decimal_year.values
    if coord.dtype.kind == "m":
        return coord.values / np.timedelta64(1, "s")
    return np.arange(coord.size) if is_named(coord) else coord.values


def label_axis(axis: Axis, array: xr.DataArray, dim: Hashable) -> None:
    """Give an x or y axis the label and ticks that go with `positions`."""
    coord = array[dim]
    if _is_cftime(coord) or coord.dtype.kind == "m":
        coord = coord.assign_attrs(units="year" if _is_cftime(coord) else "s")
    axis.set_label_text(quantity(coord))
    if is_named(coord):
        shown = slice(None, None, -(-coord.size // _MOST_NAMES))
        axis.set_ticks(np.arange(coord.size)[shown], [text(name) for name in coord.values[shown]])
    elif coord.dtype.kind == "M":
        axis.set_major_locator(locator := AutoDateLocator())
        axis.set_major_formatter(ConciseDateFormatter(locator))
    elif coord.dtype.kind in "iu":
        axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
