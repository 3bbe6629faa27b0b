"""Roll-outs that go on past the end of the draws: do they stay bounded, and how far do they drift?"""

import numpy as np

from ppl_rom.rom.assess import Assessment
from ppl_rom.rom.dynamics import ForcingOf, Predictor
from ppl_rom.rom.states import Batch
from ppl_rom.rom.windows import counted_steps, cut_windows

REACH = 4  # a state is out of bounds at this many times the draws' largest distance from their mean
BLOWN_UP = 1e4  # the most that one state adds to a squared error, as a share of the variance
STARTS, FEWEST_STEPS, MOST_STEPS = 12, 200, 1000


class LongRuns:
    """From a few snapshots, each with its trajectory's parameters. Inputs repeat when they run out."""

    def __init__(self, assessment: Assessment, forcing: ForcingOf, after: int = 0) -> None:
        """Drift counts from the step `after` on, for as long as the trajectory lasts."""
        draws, reduced = assessment.draws, assessment.reduced
        self.steps = int(np.clip(4 * draws.n_times, FEWEST_STEPS, MOST_STEPS))
        starts = cut_windows(draws, counted_steps(draws), 1, STARTS)
        rows, last = starts.trajectory[:, None], draws.lengths[starts.trajectory, None] - 1
        times = starts.times[:, :1] + np.arange(self.steps)
        self._first, self._truth = reduced[rows[:, 0], times[:, 0]], reduced[rows, times % last + 1]
        self._weights = starts.weights * (times < last) * (np.arange(self.steps) >= after)
        self._weights /= self._weights.sum() or 1
        self._params, inputs = forcing(starts.trajectory)
        cycle = np.arange(len(rows))[:, None], times % last
        self._inputs = {name: series[cycle] for name, series in inputs.items()}

        weights = draws.snapshot_weights / draws.snapshot_weights.sum()
        self._mean = np.tensordot(weights, reduced, 2)
        squares = np.square(reduced - self._mean).sum(axis=-1)
        self._variance = max(np.vdot(weights, squares), float(assessment.subspace.noise_floor) ** 2)
        self._bound = REACH**2 * max(squares[weights > 0].max(), self._variance)

    def judge(self, model: Predictor) -> tuple[np.ndarray, np.ndarray]:
        """Whether it stays bounded, and its mean squared drift as a share of the variance."""
        batch = Batch((0,), (len(self._first),), {})
        with np.errstate(over="ignore", invalid="ignore"):
            path = model.roll_out(self._first, batch, self.steps, self._params or None, self._inputs or None)
            bounded = np.square(path - self._mean).sum(axis=-1).max(axis=(-2, -1)) <= self._bound
            squares = np.fmin(np.square(path - self._truth).sum(axis=-1) / self._variance, BLOWN_UP)
        return bounded, np.tensordot(squares, self._weights, 2)
