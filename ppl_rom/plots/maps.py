"""How near a transport map brings its target to N(0, I)."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Circle

from ppl_rom.plots.axes import ABOVE, axes_or_new

if TYPE_CHECKING:  # the other plots don't wait for JAX to load
    from ppl_rom.transport import Map, Target

_EDGE, _POINTS = 4, 81
_RADII = np.array([3, 2, 1])


def pull_back(
    transport: "Map", target: "Target", plane: tuple[int, int] = (0, 1), *, ax: Axes | None = None
) -> Axes:
    """Draw contours of the target's density pulled back through a map, in two reference coordinates.

    The others are zero. The contours lie ½, 2 and 4½ below the highest log density, so that for an exact map
    they are the dashed circles of radius 1, 2 and 3.
    """
    if len(set(plane) & set(range(transport.dim))) != 2 or len(plane) != 2:
        raise ValueError(f"plane must be two different coordinates below {transport.dim}, not {plane!r}.")
    grid, points = np.linspace(-_EDGE, _EDGE, _POINTS), np.zeros((_POINTS, transport.dim))
    points[:, plane[0]], log_density = grid, np.empty((_POINTS, _POINTS))
    for row, height in enumerate(grid):  # a row at a time, since the map may have thousands of dimensions
        points[:, plane[1]] = height
        log_density[row] = transport.pull_back(target.log_density)(points)
    if not np.isfinite(log_density).any():
        raise ValueError("The target has no density anywhere in this plane. Is the map its own?")
    log_density = np.maximum(log_density - log_density.max(), -100)

    ax, levels = axes_or_new(ax, (4.4, 4.4)), -(_RADII**2) / 2
    ax.contourf(grid, grid, log_density, [*levels, 0], cmap="Blues", alpha=0.5)
    ax.contour(grid, grid, log_density, levels, colors="C0", linestyles="solid")
    for radius in _RADII.tolist():
        ax.add_patch(Circle((0, 0), radius, fill=False, linestyle="--", linewidth=0.8, zorder=3))
    handles = [Line2D([], [], color="C0"), Line2D([], [], color="black", linestyle="--", linewidth=0.8)]
    ax.legend(handles, ["pull-back", "N(0, I)"], **ABOVE)
    ax.set(xlabel=f"reference coordinate {plane[0]}", ylabel=f"reference coordinate {plane[1]}", aspect=1)
    return ax
