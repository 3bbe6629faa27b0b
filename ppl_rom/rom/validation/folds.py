"""Cross-validation folds. Draws of one experiment are near copies, so a fold is whole experiments.

With one experiment it is a block of time, and if that is too short, a block of draws. A step is named by the
snapshot that it starts from, so a set of steps is a boolean array (trajectories, times).
"""

from typing import TypeVar

import numpy as np

from ppl_rom.results.read import Trajectories
from ppl_rom.rom.subspace.linalg import compress_rows
from ppl_rom.rom.subspace.subspace import Subspace

FOLDS = 5
_Part = TypeVar("_Part")


def counted_steps(draws: Trajectories) -> np.ndarray:
    """Mark the snapshots (trajectories, times) that have weight, and a successor in their own trajectory."""
    n_steps = np.where(draws.weights > 0, draws.lengths - 1, 0)
    return np.arange(draws.n_times) < n_steps[:, None]


def step_folds(draws: Trajectories) -> np.ndarray:
    """Assign each snapshot, and the step from it, a cross-validation fold, as (trajectories, times).

    Snapshots of zero weight get -1. The last snapshot goes with the step that ends in it. There may be fewer
    than `FOLDS` folds, or just one.
    """
    trajectory, time = np.nonzero(draws.snapshot_weights > 0)
    unit = draws.experiment[trajectory]
    if np.ptp(unit) == 0:
        step = np.minimum(time, max(int(time.max()) - 1, 0))
        unit = step if step.max() + 1 >= FOLDS or np.ptp(trajectory) == 0 else trajectory
    units, number = np.unique(unit, return_inverse=True)
    folds = np.full((len(draws.weights), draws.n_times), -1)
    folds[trajectory, time] = number * min(FOLDS, len(units)) // len(units)
    return folds


def fold_steps(draws: Trajectories) -> list[np.ndarray]:
    """For each cross-validation fold, mark the snapshots (trajectories, times) that its steps start from.

    A fold whose trajectories are single snapshots has no steps.
    """
    counted, folds = counted_steps(draws), step_folds(draws)
    return [counted & (folds == fold) for fold in range(folds.max() + 1)]


def without_each(parts: list[_Part]) -> list[list[_Part]]:
    """Given one item for each cross-validation fold, list for each fold the items of all the others.

    A lone fold has no others, and gets its own.
    """
    return [parts[:fold] + parts[fold + 1 :] or parts for fold in range(len(parts))]


def fold_factors(subspace: Subspace) -> list[np.ndarray]:
    """Compress each fold's weighted snapshot coordinates to a small matrix with the same Gram matrix.

    It has at most as many rows as the subspace has directions.
    """
    folds = step_folds(subspace.snapshots.draws).ravel()
    roots = np.sqrt(subspace.weights)[:, None]
    masks = (folds == fold for fold in range(folds.max() + 1))
    return [compress_rows(roots[mask] * subspace.coordinates[mask])[0] for mask in masks]


def held_out_axes(subspace: Subspace, factors: list[np.ndarray] | None = None) -> list[np.ndarray]:
    """Find, for each fold, the POD modes of the other folds, as orthonormal rows of subspace coordinates.

    Rows past the others' numerical rank are zero, since any completion would span the fold itself. Pass
    `fold_factors` if they are at hand.
    """
    found = []
    for others in without_each(factors or fold_factors(subspace)):
        _, values, axes = np.linalg.svd(compress_rows(np.vstack(others))[0])
        axes[np.count_nonzero(values > subspace.noise_floor) :] = 0
        found.append(axes)
    return found
