"""The summary's figures, from the snapshots' coordinates: no further pass over the draws.

Figures come as dicts of the variables of an xarray Dataset.
"""

import numpy as np

from ppl_rom.diagnostics.errors import lemma_1_constant, relative_error
from ppl_rom.rom.dmd.dmd import LowRankMap
from ppl_rom.rom.dmd.dynamics import powers
from ppl_rom.rom.dynamics import ForcingOf, Predictor
from ppl_rom.rom.states import BatchLabels
from ppl_rom.rom.subsample import subsample
from ppl_rom.rom.subspace.linalg import squared_lengths
from ppl_rom.rom.subspace.snapshots import averaging_matrix
from ppl_rom.rom.subspace.subspace import Subspace

BATCHES = 20  # of consecutive draws, for the Monte Carlo error within one experiment
ROLL_OUTS = 64  # trajectories behind a nonlinear model's roll-out error


class Assessment:
    """The draws as seen from one basis, given as orthonormal rows of coordinates, (k, l)."""

    def __init__(self, subspace: Subspace, axes: np.ndarray) -> None:
        self.subspace, self.draws = subspace, subspace.snapshots.draws
        draws = self.draws
        self.counted = draws.snapshot_weights > 0  # (P, T)
        turned = subspace.coordinates
        if not np.array_equal(axes, np.eye(*axes.shape)):
            turned = turned @ np.hstack([axes.T, np.linalg.qr(axes.T, mode="complete")[0][:, len(axes) :]])
        self.reduced = turned[:, : len(axes)].reshape(*self.counted.shape, len(axes))  # (P, T, k)
        missed = squared_lengths(turned[:, len(axes) :]) + subspace.outside
        self.missed = missed.reshape(self.counted.shape)  # (P, T): ‖x - project(x)‖²
        self._norms = subspace.energies.reshape(self.counted.shape).sum(axis=1)
        count = len(draws.weights)
        self._clusters = draws.experiment if draws.n_experiments > 1 else np.arange(count) * BATCHES // count

    def drift(self, path: np.ndarray, chosen: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Squared errors inside the basis of roll-outs (B, T - 1, k); infinite for one that blew up."""
        with np.errstate(over="ignore", invalid="ignore"):
            gaps = np.where(self.counted[chosen, 1:, None], self.reduced[chosen, 1:] - path, 0)
            return np.nan_to_num(np.square(gaps).sum(axis=(1, 2)), nan=np.inf, posinf=np.inf)

    def error(self, name: str, squared: np.ndarray) -> dict:
        """`name` and its standard error, from each trajectory's squared error, (P,) or (P, k)."""
        figures = relative_error(squared, self._norms, self.draws.weights, self._clusters)
        dims = ("rank",) * (squared.ndim - 1)
        return {name: (dims, figures[0]), f"{name}_se": (dims, figures[1])}

    def basis_figures(self) -> dict:
        """By rank: the variance captured, its split (36), and the projection error."""
        draws, rank = self.draws, self.reduced.shape[-1]
        squares = np.einsum("ptk,ptk->pk", self.reduced, self.reduced)
        means = averaging_matrix(draws) @ self.reduced.reshape(-1, rank)
        captured = np.cumsum(draws.weights @ squares) / self.subspace.total_energy
        in_means = np.cumsum(np.square(means).sum(axis=0)) / draws.n_experiments / self.subspace.total_energy
        return {
            "rank": ("rank", np.arange(1, rank + 1)),
            "variance_captured": ("rank", captured),
            "variance_in_means": ("rank", in_means),
            "variance_in_spread": ("rank", np.maximum(captured - in_means, 0)),
            **self.error("projection_error", self.missed.sum(axis=1)[:, None] + _beyond(squares)),
        }

    def rollout_figures(self, dynamics: Predictor, forcing: ForcingOf) -> dict:
        """Only the drift inside the basis is sampled. What the basis misses is known for every draw."""
        draws, order = self.draws, np.argsort(self.draws.experiment, kind="stable")
        chosen, weights = subsample(order, draws.weights[order], ROLL_OUTS)
        squared = self.missed.sum(axis=1)
        if draws.n_times > 1:
            steps, (params, inputs) = draws.n_times - 1, forcing(chosen)
            inputs = {name: series[:, :steps] for name, series in inputs.items()}
            batch = BatchLabels(("trajectory",), chosen.shape, {})
            with np.errstate(over="ignore", invalid="ignore"):
                path = dynamics.roll_out(
                    self.reduced[chosen, 0], batch, steps, params or None, inputs or None
                )
            squared[chosen] += self.drift(path, chosen) * weights / draws.weights[chosen]
        return self.error("rollout_error", squared)

    def dmd_figures(self, fit: LowRankMap) -> dict:
        """ROM-2, ROM-2* and ROM-1* side by side, with Lemma 1's bound. The first state counts as exact."""
        later, counted = self.reduced[:, 1:], self.counted[:, 1:, None]
        stepped = (self.subspace.coordinates @ fit.reader.T).reshape(self.reduced.shape)[:, :-1]
        missed = self.missed[:, 1:].sum(axis=1)
        inside = np.cumsum(np.square((later - stepped) * counted).sum(axis=1), axis=1)
        one_step = missed[:, None] + _beyond(np.einsum("ptk,ptk->pk", later, later)) + inside
        matrix = fit.reader @ fit.basis.T
        with np.errstate(over="ignore", invalid="ignore"):
            rollout = missed + self.drift(powers(matrix, stepped[:, 0], later.shape[1]))
        pod_error = np.sqrt(self.subspace.discarded()[1 : len(matrix) + 1] / self.subspace.total_energy)
        figures = self.error("one_step_error", one_step) | self.error("rollout_error", rollout)
        norm = float(np.linalg.norm(fit.reader, 2))
        factor = np.sqrt(lemma_1_constant(norm, int(self.draws.lengths.max())))
        return figures | {
            "pod_error": ("rank", pod_error),
            "rollout_bound": float(factor) * float(figures["one_step_error"][1][-1]),
            "spectral_radius": np.abs(np.linalg.eigvals(matrix)).max(),
            "operator_norm": norm,
            "cutoff": float(fit.cutoff),
            "directions_kept": fit.directions,
        }


def _beyond(squares: np.ndarray) -> np.ndarray:
    """(P, k): the sum over the modes after each one, added from the small end."""
    tails = np.zeros_like(squares)
    tails[:, :-1] = np.cumsum(squares[:, :0:-1], axis=1)[:, ::-1]
    return tails
