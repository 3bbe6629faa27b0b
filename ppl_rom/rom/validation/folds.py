"""What "held out" means. Draws of one experiment are near copies, so a fold is whole experiments.

With one experiment it is a block of time, and if that is too short, a block of draws.
"""

import numpy as np

from ppl_rom.results.read import Trajectories
from ppl_rom.rom.subspace.linalg import compress_rows
from ppl_rom.rom.subspace.subspace import Subspace

FOLDS = 5


def step_folds(draws: Trajectories) -> np.ndarray:
    """(P, T): the fold of each snapshot, and of the step that starts from it; -1 if it doesn't count.

    The last snapshot goes with the step that ends in it. There may be fewer than `FOLDS`, or just one.
    """
    trajectory, time = np.nonzero(draws.snapshot_weights > 0)
    experiment, step = draws.experiment[trajectory], np.minimum(time, max(int(time.max()) - 1, 0))
    long_enough = step.max() + 1 >= FOLDS or np.ptp(trajectory) == 0
    unit = experiment if np.ptp(experiment) else step if long_enough else trajectory
    units, number = np.unique(unit, return_inverse=True)
    folds = np.full((len(draws.weights), draws.n_times), -1)
    folds[trajectory, time] = number * min(FOLDS, len(units)) // len(units)
    return folds


def held_out_axes(subspace: Subspace) -> list[np.ndarray]:
    """For each fold, the POD modes of the others, as orthonormal rows of coordinates, (l, l).

    Rows past the others' numerical rank are zero: any completion would span the fold itself. A lone fold
    has no others, and gets the POD of everything.
    """
    return axes_of_others(fold_factors(subspace), subspace.noise_floor)


def axes_of_others(factors: list[np.ndarray], noise_floor: float) -> list[np.ndarray]:
    """`held_out_axes`, from the folds' factors."""
    others = [factors[:fold] + factors[fold + 1 :] or factors for fold in range(len(factors))]
    found = []
    for each in others:
        _, values, axes = np.linalg.svd(compress_rows(np.vstack(each))[0])
        axes[np.count_nonzero(values > noise_floor) :] = 0
        found.append(axes)
    return found


def fold_factors(subspace: Subspace) -> list[np.ndarray]:
    """For each fold, at most l rows with the Gram matrix of its weighted snapshots' coordinates."""
    folds, roots = step_folds(subspace.snapshots.draws).ravel(), np.sqrt(subspace.weights)[:, None]
    masks = (folds == fold for fold in range(folds.max() + 1))
    return [compress_rows(roots[mask] * subspace.coordinates[mask])[0] for mask in masks]
