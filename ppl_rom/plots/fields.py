"""Modes, drawn as the fields that they are."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ppl_rom.plots.axes import is_named, label_axis, positions, quantity, selection, text
from ppl_rom.rom.model import ROM

_MODE_DIMS = ("rom_mode", "direction", "mode")
_MOST_PANELS = 8  # for each mode
_SHORT_TITLE = 20  # characters that fit beside a mode's number
_WIDE = 3  # a field with so many times more columns than rows gets a whole row of the figure


def modes(
    fields: ROM | xr.DataArray | xr.Dataset,
    which: int | Sequence[int] = 4,
    *,
    x: Hashable | None = None,
    ax: Axes | Sequence[Axes] | np.ndarray | None = None,
) -> np.ndarray:
    """Draw the leading modes as curves, bars or images. Masked cells are grey.

    Args:
        fields: A ROM, for its basis; or `rom.modes`, the result of `uninformed_directions`, or a part of one.
        which: How many modes, or which positions.
        x: The dimension that runs across an image. By default, the last.
        ax: One axes for each mode and panel. Each variable gets a panel, as does each label of a dimension
            of names such as ["u", "v"], and each of a complex field's two parts.

    Returns:
        The axes, in an array of shape (modes, panels).
    """
    fields = fields.basis if isinstance(fields, ROM) else fields
    dim = next((dim for dim in _MODE_DIMS if dim in getattr(fields, "dims", ())), None)
    if dim is None:
        raise ValueError(f"modes takes a ROM, or labelled fields with one of the dimensions {_MODE_DIMS}.")
    fields = fields.assign_coords({dim: fields[dim].values})
    chosen = fields.isel({dim: list(which) if isinstance(which, Sequence | np.ndarray) else slice(which)})
    panels = list(_panels(chosen, dim, x))
    if not chosen.sizes[dim] or not 0 < len(panels) <= _MOST_PANELS:
        raise ValueError(
            f"There are {chosen.sizes[dim]} modes of {len(panels)} panels each. Ask for one mode or more, "
            f"and select at most {_MOST_PANELS} variables or labels with .sel."
        )
    shape = chosen.sizes[dim], len(panels)
    grid = _new_axes(shape, panels[0][1]) if ax is None else np.asarray(ax)
    if grid.size != shape[0] * shape[1]:
        raise ValueError(f"ax holds {grid.size} axes, but {shape[0]} modes of {shape[1]} panels are drawn.")
    grid = grid.reshape(shape)
    for column, (title, panel) in zip(grid.T, panels, strict=True):
        (_draw_images if panel.ndim == 3 else _draw_curves)(column, panel)
        joint = ", " if len(title) <= _SHORT_TITLE else "\n"
        for each, number in zip(column, panel[dim].values, strict=True):
            each.set_title(joint.join(filter(None, [text(f"{dim} {number}"), title])), fontsize="medium")
        if ax is None:
            _share_labels(column)
    return grid


def _panels(
    fields: xr.DataArray | xr.Dataset, dim: Hashable, x: Hashable | None
) -> Iterator[tuple[str, xr.DataArray]]:
    """Split fields into panels, and yield each one's title and real values, with dims (mode, [y], x)."""
    variables = [fields] if isinstance(fields, xr.DataArray) else list(fields.values())
    variables = [variable for variable in variables if dim in variable.dims]
    if x is not None and not any(x in variable.dims for variable in variables):
        raise ValueError(f"x={x!r} is not among the dimensions {tuple(fields.dims)}.")
    for variable in variables:
        if variable.ndim == 1:  # a scalar of the state is one bar
            variable = variable.expand_dims({"": [variable.name]})
        variable = variable.transpose(dim, ..., *([x] if x in variable.dims else []))
        space = variable.dims[1:]
        split = [each for each in space if variable.sizes[each] == 1 or is_named(variable[each])]
        split = split[: len(space) - 1]
        if len(space) - len(split) > 2:
            raise ValueError(f"{variable.name!r} has the dimensions {space}: select all but two with .sel.")
        for index in product(*(range(variable.sizes[each]) for each in split)):
            part = variable.isel(dict(zip(split, index, strict=True)))
            parts = {"real": part.real, "imaginary": part.imag} if part.dtype.kind == "c" else {"": part}
            for name, values in parts.items():
                own = text(variable.name) if len(variables) > 1 else ""
                yield ", ".join(filter(None, [own, selection(part), name])), values


def _new_axes(shape: tuple[int, int], first: xr.DataArray) -> np.ndarray:
    """Make a grid of axes (mode, panel). Modes go down the page if fields are wide, and otherwise across."""
    down = first.ndim == 3 and first.shape[2] > _WIDE * first.shape[1]
    if down or shape[0] > 5:
        size = (10, 0.5 + 1.5 * shape[0]) if down else (1 + 3.5 * shape[1], 2.2 * shape[0])
        return plt.subplots(*shape, figsize=size, squeeze=False, layout="constrained")[1]
    size = 1 + 2.7 * shape[0], 2.6 * shape[1]
    return plt.subplots(*shape[::-1], figsize=size, squeeze=False, layout="constrained")[1].T


def _share_labels(column: np.ndarray) -> None:
    """Keep axis labels only at the figure's edge, since all modes of one panel have the same axes."""
    stacked = column[0].get_subplotspec().colspan == column[-1].get_subplotspec().colspan
    for ax in column[:-1] if stacked else column[1:]:
        (ax.xaxis if stacked else ax.yaxis).set_label_text("")
        ax.tick_params(**{"labelbottom" if stacked else "labelleft": False})
    if stacked and len(column) > 1:  # these axes are low
        for ax in column:
            ax.set_ylabel(ax.get_ylabel().replace(" [", "\n["))


def _draw_images(column: np.ndarray, panel: xr.DataArray) -> None:
    """Draw each mode of a 2-D panel as an image, all on one colour scale that is white at zero."""
    _, y, x = panel.dims
    panel = panel.sortby([dim for dim in (y, x) if dim in panel.coords and not is_named(panel[dim])])
    limit, colors = float(abs(panel).max()) or 1, plt.get_cmap("RdBu_r").with_extremes(bad="0.7")
    for ax, values in zip(column, panel.values, strict=True):
        image = ax.pcolormesh(
            positions(panel, x), positions(panel, y), values, cmap=colors, vmin=-limit, vmax=limit
        )
        label_axis(ax.xaxis, panel, x)
        label_axis(ax.yaxis, panel, y)
    column[0].figure.colorbar(image, ax=list(column), label=quantity(panel), pad=0.01)


def _draw_curves(column: np.ndarray, panel: xr.DataArray) -> None:
    """Draw each mode of a 1-D panel as a curve, all on one scale. Named cells have no order, and get bars."""
    x = panel.dims[1]
    named, limit = is_named(panel[x]), 1.05 * float(abs(panel).max()) or 1
    panel = panel if named or x not in panel.coords else panel.sortby(x)
    for ax, values in zip(column, panel.values, strict=True):
        (Axes.bar if named else Axes.plot)(ax, positions(panel, x), values)
        ax.axhline(0, color="gray", linewidth=0.5)
        label_axis(ax.xaxis, panel, x)
        ax.set(ylabel=quantity(panel), ylim=(-limit, limit))
