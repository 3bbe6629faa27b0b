"""Windows, the stretches of trajectories that a model is rolled out on, and the one score of a roll-out."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ppl_rom.results.read import Trajectories
from ppl_rom.rom.dynamics import ForcingOf, Stepper
from ppl_rom.rom.states import BatchLabels
from ppl_rom.rom.subsample import subsample
from ppl_rom.types import Array, Arrays


@np.errstate(over="ignore", invalid="ignore")
def squared_errors(
    forecasts: Array,
    truth: Array,
    weights: Array,
    most: float = np.inf,
    squared_norms: Callable[..., Array] = lambda gaps: (gaps * gaps).sum(axis=-1),
) -> np.ndarray:
    """Score forecast states (..., k) by weights * ‖forecasts - truth‖², in NumPy or JAX. All scores use this.

    A forecast that blew up, even to NaN, counts as a squared error of `most`, and none counts as more. Where
    the weight is zero, as past the end of a trajectory, the score is zero whatever the states are.
    """
    xp = forecasts.__array_namespace__()
    squares = xp.fmin(squared_norms(forecasts - truth), most)
    return xp.where(weights > 0, weights * squares, 0)


class Windows(NamedTuple):
    """W stretches of the draws' trajectories, of up to H steps each, on which a model is rolled out.

    One that ends early repeats its last snapshot, at weight zero.
    """

    trajectory: np.ndarray  # (W,)
    times: np.ndarray  # (W, 1 + H), of the snapshots
    weights: np.ndarray  # (W, H), of the steps; in all, those of the steps that the windows stand for
    params: Arrays  # (W, ...)
    inputs: Arrays  # (W, H, ...); like `params`, it is empty until `driven_by`

    @classmethod
    def starting(cls, rows: np.ndarray, weights: np.ndarray, room: np.ndarray, horizon: int) -> "Windows":
        """Make windows that start at the snapshots `rows` (W,) and last `horizon` steps, or as many as fit.

        `room` (trajectories, times), from `steps_ahead`, counts the steps that may follow each snapshot.
        """
        trajectory, first = np.divmod(rows, room.shape[1])
        steps, lengths = np.arange(horizon + 1), room[trajectory, first, None]
        times = first[:, None] + np.minimum(steps, lengths)
        return cls(trajectory, times, weights[:, None] * (steps[1:] <= lengths), {}, {})

    @property
    def horizon(self) -> int:
        return self.weights.shape[1]

    def rows(self, draws: Trajectories) -> np.ndarray:
        """Give the row in the snapshot matrix of each snapshot of each window, (windows, 1 + horizon)."""
        return self.trajectory[:, None] * draws.n_times + self.times

    def driven_by(self, forcing: ForcingOf) -> "Windows":
        """Attach to each window its trajectory's parameters and inputs. Past its end, its input repeats."""
        distinct, which = np.unique(self.trajectory, return_inverse=True)
        params, inputs = forcing(distinct)
        steps = which[:, None], self.times[:, 1:] - 1
        return self._replace(params=select(params, which), inputs=select(inputs, steps))

    def part(self, at: slice | np.ndarray) -> "Windows":
        """Select some of the windows."""
        forcing = select(self.params, at), select(self.inputs, at)
        return Windows(self.trajectory[at], self.times[at], self.weights[at], *forcing)

    def padded(self, count: int) -> "Windows":
        """Add repeats of weight zero, to make `count` windows."""
        padded = self.part(np.arange(count) % len(self.trajectory))
        padded.weights[len(self.trajectory) :] = 0
        return padded

    @np.errstate(over="ignore", invalid="ignore")
    def forecast(self, dynamics: Stepper, starts: np.ndarray) -> np.ndarray:
        """Roll `dynamics` out over the windows, from reduced states (W, k) to paths (W, horizon, k).

        After a blow-up, a path isn't finite.
        """
        batch = BatchLabels(("window",), (len(starts),), {})
        return dynamics.roll_out(starts, batch, self.horizon, self.params or None, self.inputs or None)


def steps_ahead(parts: np.ndarray) -> np.ndarray:
    """Count the consecutive steps from each snapshot that stay in one part, such as a fold, of the draws.

    `parts` (trajectories, times) numbers the part that each step lies in, with -1 for none. The result has
    the same shape.
    """
    time = np.arange(parts.shape[1])
    ends = np.where(parts != np.roll(parts, -1, axis=1), time, time[-1])
    next_end = np.minimum.accumulate(ends[:, ::-1], axis=1)[:, ::-1]
    return np.where(parts >= 0, next_end - time + 1, 0)


def cut_windows(
    draws: Trajectories, steps: np.ndarray, horizon: int, most: int | None = None, overlap: bool = False
) -> Windows:
    """Cut the marked steps into stretches of up to `horizon` steps, and pick at most `most` by weight.

    `steps` is a mask (trajectories, times). Each stretch starts where the last one ends, or with `overlap`,
    one starts at every step.
    """
    time = np.arange(draws.n_times)
    since_gap = time - np.maximum.accumulate(np.where(steps, -1, time), axis=1) - 1
    rows = np.flatnonzero(steps if overlap else steps & (since_gap % horizon == 0))
    weights = draws.weights[rows // draws.n_times]
    if most is not None and len(rows) > most:
        shuffled = np.random.default_rng(0).permutation(len(rows))  # a stride could hit one time only
        rows, weights = subsample(rows[shuffled], weights[shuffled], most)
    return Windows.starting(rows, weights, steps_ahead(np.where(steps, 0, -1)), horizon)


def select(values: Arrays, at: slice | np.ndarray | tuple) -> Arrays:
    """Take the same part of each of the named arrays."""
    return {name: array[at] for name, array in values.items()}
