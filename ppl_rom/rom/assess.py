"""The errors and shares of variance in a ROM's summary.

They come from the snapshots' coordinates in a subspace that is already computed, with no pass over the draws.
They are returned as dicts of the variables of an xarray Dataset.
"""

from functools import cached_property

import numpy as np

from ppl_rom.diagnostics.errors import relative_error
from ppl_rom.rom.basis import Basis
from ppl_rom.rom.dynamics import ForcingOf, Stepper
from ppl_rom.rom.subsample import subsample
from ppl_rom.rom.subspace.linalg import complement, row_blocks, squared_lengths, tail_sums
from ppl_rom.rom.subspace.snapshots import averaging_matrix
from ppl_rom.rom.subspace.subspace import Subspace
from ppl_rom.rom.validation.windows import Windows, squared_errors

BATCHES = 20  # of consecutive draws, for the Monte Carlo error within one experiment
ROLL_OUTS = 64  # trajectories behind a nonlinear model's roll-out error


class Assessment:
    """Measures how well one reduced basis represents the training snapshots.

    The basis has k modes, given as orthonormal rows `axes` (k, l) in the l coordinates of `subspace`. There
    are P trajectories of T snapshots.

    Attributes:
        counted: (P, T), whether each snapshot has any weight.
        reduced: (P, T, k), the snapshots' reduced states.
        missed: (P, T), the squared distance of each snapshot from its projection on the basis.
    """

    def __init__(self, subspace: Subspace, axes: np.ndarray) -> None:
        self.subspace, self.axes, self.draws = subspace, axes, subspace.snapshots.draws
        self.counted = self.draws.snapshot_weights > 0
        coordinates, rank = subspace.coordinates, len(axes)
        if np.array_equal(axes, np.eye(*axes.shape)):
            reduced, missed = coordinates[:, :rank], squared_lengths(coordinates[:, rank:])
        else:
            reduced, rest = coordinates @ axes.T, complement(axes)
            blocks = (coordinates[rows] @ rest for rows in row_blocks(len(reduced)))
            missed = np.concatenate([squared_lengths(each) for each in blocks])
        self.reduced = reduced.reshape(*self.counted.shape, rank)
        self.missed = (missed + subspace.outside).reshape(self.counted.shape)

    @cached_property
    def basis(self) -> Basis:
        """The basis `axes` as vectors of the full state, in the state's own units."""
        geometry, vectors = self.subspace.snapshots.geometry, self.subspace.lift(self.axes)
        center = np.zeros(vectors.shape[1]) if geometry.center is None else geometry.center
        return Basis(center, geometry.directions(vectors), geometry.functionals(vectors))

    def error(self, name: str, squared: np.ndarray) -> dict:
        """Return a relative root-mean-square error as `name`, and its Monte Carlo error as `name_se`.

        `squared` is each trajectory's squared error: (trajectories,), or (trajectories, k) for ranks 1 to k.
        """
        draws, count = self.draws, len(squared)
        norms = self.subspace.energies.reshape(self.counted.shape).sum(axis=1)
        clusters = draws.experiment if draws.n_experiments > 1 else np.arange(count) * BATCHES // count
        error, standard_error = relative_error(squared, norms, draws.weights, clusters)
        dims = ("rank",) if squared.ndim > 1 else ()
        return {name: (dims, error), f"{name}_se": (dims, standard_error)}

    def missed_by_rank(self, times: slice = slice(None)) -> np.ndarray:
        """Return each trajectory's squared projection error over these `times`, a column for each rank."""
        reduced = self.reduced[:, times]
        squares = np.einsum("ptk,ptk->pk", reduced, reduced)
        by_all = self.missed[:, times].sum(axis=1)
        return tail_sums(np.column_stack([squares[:, 1:], by_all]))

    def basis_figures(self) -> dict:
        """Return, at each rank, the projection error and the share of the variance that is captured.

        That share is split into the part in the experiments' mean trajectories, and the part in the draws'
        spread about those means (Héas and Herzet's equation 36).
        """
        draws, rank, total = self.draws, len(self.axes), self.subspace.total_energy
        means = averaging_matrix(draws) @ self.reduced.reshape(-1, rank)
        captured = np.cumsum(draws.weights @ np.einsum("ptk,ptk->pk", self.reduced, self.reduced)) / total
        in_means = np.cumsum(squared_lengths(means.T)) / draws.n_experiments / total
        return {
            "rank": ("rank", np.arange(1, rank + 1)),
            "variance_captured": ("rank", captured),
            "variance_in_means": ("rank", in_means),
            "variance_in_spread": ("rank", np.maximum(captured - in_means, 0)),
            **self.error("projection_error", self.missed_by_rank()),
        }

    def rollout_figures(self, dynamics: Stepper, forcing: ForcingOf) -> dict:
        """Return the relative error of forecasting whole training trajectories from their first states.

        The error within the basis is measured on a sample of them. The projection error is known for all.
        """
        draws, order = self.draws, np.argsort(self.draws.experiment, kind="stable")
        chosen, weights = subsample(order, draws.weights[order], ROLL_OUTS)
        squared = self.missed.sum(axis=1)
        if draws.n_times > 1:
            times = np.tile(np.arange(draws.n_times), (len(chosen), 1))
            windows = Windows(chosen, times, self.counted[chosen, 1:], *forcing(chosen))
            path = windows.forecast(dynamics, self.reduced[chosen, 0])
            within = squared_errors(path, self.reduced[chosen, 1:], windows.weights).sum(axis=1)
            squared[chosen] += within * weights / draws.weights[chosen]
        return self.error("rollout_error", squared)
