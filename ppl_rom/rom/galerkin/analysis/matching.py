"""Matching a posterior draw's recorded variables to the arrays in a scan's carry, to identify the state."""

from collections.abc import Mapping

import numpy as np


def masked_cells(series: np.ndarray) -> np.ndarray:
    """Flag the cells that a variable (time, ...) leaves out, such as land in an ocean model. They are NaN."""
    return np.isnan(series[0]).ravel()


def match_leaves(
    series: Mapping[str, np.ndarray], leaves: Mapping[int, np.ndarray], offsets: tuple[int, ...]
) -> tuple[int, dict[str, int]]:
    """Match a draw's recorded variables to arrays of the scan's carry, at the best of the time `offsets`.

    `series` are the variables, and `leaves` are the carry's arrays, by position, from rerunning the draw.
    Both have time first. The offset is 0 if the program records its state before advancing, and 1 if after.
    Returns the offset at which most variables match, and the position in the carry of each one that does.
    """
    options = []
    for offset in offsets:
        gaps = [
            (gap, -len(values), name, slot)
            for name, values in series.items()
            for slot, path in leaves.items()
            if (gap := _gap(values, path[offset:])) <= 1
        ]
        states, worst = dict[str, int](), 0.0
        for gap, _, name, slot in sorted(gaps):
            if name not in states and slot not in states.values():
                states[name], worst = slot, gap
        longest = max((len(series[name]) for name in states), default=0)
        states = {name: states[name] for name in series if name in states}
        options.append((-len(states), -longest, worst, offset, states))
    return min(options)[-2:]


def _gap(series: np.ndarray, path: np.ndarray) -> float:
    """Measure how far a recorded variable is from a rerun array of the carry. Both have time first.

    The unit is what rounding could explain, so at most 1 is a match. The result is inf if they can't be the
    same variable, as when their sizes differ, or a cell that `series` masks changes in the rerun.
    """
    if series[0].size != path[0].size:
        return np.inf
    times, masked = min(len(series), len(path)), masked_cells(series)
    recorded, rerun = (each[:times].reshape(times, -1).astype(np.float64) for each in (series, path))
    ended = np.asarray(np.isnan(recorded).all(axis=1))
    recorded, rerun = recorded[~ended], rerun[~ended]
    hidden = np.nan_to_num(rerun[1:, masked])
    if ended[0] or (hidden != hidden[:1]).any():
        return np.inf
    difference = np.linalg.norm(recorded[:, ~masked] - rerun[:, ~masked])
    single = np.float32 in (series.dtype, path.dtype)
    allowed = (1e-3 if single else 1e-7) * np.linalg.norm(recorded[:, ~masked])
    if difference == 0:
        return 0.0
    return float(difference / allowed) if allowed else np.inf
