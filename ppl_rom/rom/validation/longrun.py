"""Roll-outs far longer than the held-out ones: do they stay bounded, and settle where the draws do?"""

import numpy as np

from ppl_rom.rom.assess import Assessment
from ppl_rom.rom.dynamics import ForcingOf, Stepper
from ppl_rom.rom.validation.folds import counted_steps
from ppl_rom.rom.validation.windows import cut_windows, squared_errors

REACH = 4  # a state is out of bounds at this many times the draws' largest distance from their mean
BLOWN_UP = 1e4  # the most that one state adds to a squared error, as a share of the variance
UNBOUNDED = 2.0  # a squared error counts so many times over for a model that goes out of bounds
STARTS = 12
BLOCK = 50  # steps
FEWEST_BLOCKS, MOST_BLOCKS = 4, 20


class LongRuns:
    """A test of a model's stability and statistics, by long roll-outs from a few of the draws' snapshots.

    They run on a basis of leading POD modes. Each has its trajectory's parameters, and its inputs repeat when
    they run out.
    """

    def __init__(self, assessment: Assessment, forcing: ForcingOf) -> None:
        draws, self.spread = assessment.draws, assessment.subspace.spread(len(assessment.axes))
        blocks = int(np.clip(4 * draws.n_times // BLOCK, FEWEST_BLOCKS, MOST_BLOCKS))
        starts = cut_windows(draws, counted_steps(draws), 1, STARTS)
        first = starts.times[:, :1]
        last = draws.lengths[starts.trajectory, None] - 1
        steps = first + np.arange(blocks * BLOCK)
        times = np.hstack([first, steps % last + 1])
        weights = starts.weights * (steps < last)
        self._windows = starts._replace(times=times, weights=weights).driven_by(forcing)
        states = assessment.reduced[starts.trajectory[:, None], times]
        self._starts, self._statistics = states[:, 0], self._block_statistics(states[:, 1:])
        # A block is compared with the draws if it isn't the first, and they last until its end.
        weights = weights[:, BLOCK - 1 :: BLOCK] * (np.arange(blocks) > 0)
        self.comparable, self._weights = bool(weights.any()), weights / (weights.sum() or 1)

    @np.errstate(over="ignore", invalid="ignore")
    def judge(self, model: Stepper) -> tuple[np.ndarray, np.ndarray]:
        """Tell if a model's long roll-outs stay bounded, and how far their statistics are from the draws'.

        The second result is the squared mismatch in each mode's mean and standard deviation over blocks of
        steps, as a share of the variance, so a drift in phase doesn't count. Several models that run side by
        side get one answer each.
        """
        path = self._windows.forecast(model, self._starts)
        farthest = np.linalg.norm(path - self.spread.origin, axis=-1).max(axis=(-2, -1))
        squares = squared_errors(self._block_statistics(path), self._statistics, self._weights, BLOWN_UP)
        return farthest <= REACH * self.spread.largest, squares.sum(axis=(-2, -1))

    def figures(self, bounded: bool, mismatch: float) -> dict:
        """Turn the results of `judge` into entries of the ROM's summary.

        The mismatch is left out if the draws are too short to compare with.
        """
        if not self.comparable:
            return {"bounded": int(bounded)}
        return {"bounded": int(bounded), "long_run_mismatch": np.sqrt(mismatch)}

    def _block_statistics(self, path: np.ndarray) -> np.ndarray:
        """Give each mode's mean and standard deviation over each `BLOCK` steps of a path (..., steps, k).

        The result (..., blocks, 2 k) is in units of the snapshots' typical distance from their mean.
        """
        blocks = path.reshape(*path.shape[:-2], -1, BLOCK, path.shape[-1])
        statistics = blocks.mean(axis=-2), blocks.std(axis=-2)
        return np.concatenate(statistics, axis=-1) / self.spread.typical
