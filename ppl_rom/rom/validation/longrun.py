"""Roll-outs far longer than the held-out ones: do they stay bounded, and settle where the draws do?"""

from typing import Any

import numpy as np

from ppl_rom.rom.assess import Assessment
from ppl_rom.rom.dynamics import ForcingOf, Predictor
from ppl_rom.rom.states import BatchLabels
from ppl_rom.rom.validation.windows import counted_steps, cut_windows

REACH = 4  # a state is out of bounds at this many times the draws' largest distance from their mean
BLOWN_UP = 1e4  # the most that one state adds to a squared error, as a share of the variance
UNBOUNDED = 2.0  # a squared error counts so many times over for a model that goes out of bounds
STARTS = 12
BLOCK = 50  # steps
FEWEST_BLOCKS, MOST_BLOCKS = 4, 20


class LongRuns:
    """From a few snapshots, each with its trajectory's parameters. Inputs repeat when they run out."""

    def __init__(self, assessment: Assessment, forcing: ForcingOf) -> None:
        draws, reduced = assessment.draws, assessment.reduced
        blocks = int(np.clip(4 * draws.n_times // BLOCK, FEWEST_BLOCKS, MOST_BLOCKS))
        starts = cut_windows(draws, counted_steps(draws), 1, STARTS)
        rows, last = starts.trajectory[:, None], draws.lengths[starts.trajectory, None] - 1
        times = starts.times[:, :1] + np.arange(blocks * BLOCK)
        self._first = reduced[starts.trajectory, times[:, 0]]
        self._statistics = _block_statistics(reduced[rows, times % last + 1])
        self._weights = starts.weights * (times < last)[:, BLOCK - 1 :: BLOCK] * (np.arange(blocks) > 0)
        self._params, inputs = forcing(starts.trajectory)
        cycle = np.arange(len(rows))[:, None], times % last
        self._inputs = {name: series[cycle] for name, series in inputs.items()}

        weights = draws.snapshot_weights / draws.snapshot_weights.sum()
        self.mean = np.tensordot(weights, reduced, 2)
        squares = np.square(reduced - self.mean).sum(axis=-1)
        self.variance = max(np.vdot(weights, squares), float(assessment.subspace.noise_floor) ** 2)
        self.bound = REACH**2 * max(squares[weights > 0].max(), self.variance)

    @property
    def comparable(self) -> bool:
        """Whether the draws last long enough to compare with after the first block."""
        return bool(self._weights.any())

    def judge(self, model: Predictor) -> tuple[np.ndarray, np.ndarray]:
        """Whether it stays bounded, and its squared mismatch as a share of the variance.

        The mismatch is in each mode's mean and standard deviation over blocks of steps, so a drift in phase
        is none.
        """
        batch, steps = BatchLabels((0,), (len(self._first),), {}), self._weights.shape[1] * BLOCK
        with np.errstate(over="ignore", invalid="ignore"):
            path = model.roll_out(self._first, batch, steps, self._params or None, self._inputs or None)
            bounded = np.square(path - self.mean).sum(axis=-1).max(axis=(-2, -1)) <= self.bound
            squares = np.square(_block_statistics(path) - self._statistics).sum(axis=-1) / self.variance
        return bounded, np.tensordot(np.fmin(squares, BLOWN_UP), self._weights, 2) / (
            self._weights.sum() or 1
        )

    def figures(self, bounded: Any, mismatch: Any) -> dict:
        """What `judge` found, for the summary."""
        return {"bounded": int(bounded)} | (
            {"long_run_mismatch": np.sqrt(mismatch)} if self.comparable else {}
        )


def _block_statistics(path: np.ndarray) -> np.ndarray:
    """(..., steps, k) to (..., blocks, 2 k)."""
    blocks = path.reshape(*path.shape[:-2], -1, BLOCK, path.shape[-1])
    return np.concatenate([blocks.mean(axis=-2), blocks.std(axis=-2)], axis=-1)
