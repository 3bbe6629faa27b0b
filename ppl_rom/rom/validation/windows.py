"""Stretches of trajectories on which roll-outs are fitted or judged."""

from typing import NamedTuple

import numpy as np

from ppl_rom.results.read import Trajectories
from ppl_rom.rom.dynamics import ForcingOf
from ppl_rom.rom.subsample import subsample


class Windows(NamedTuple):
    """W stretches of up to H steps. One that ends early repeats its last snapshot, at weight zero."""

    trajectory: np.ndarray  # (W,)
    times: np.ndarray  # (W, H + 1), of the snapshots
    weights: np.ndarray  # (W, H), of the steps; in all, those of the steps that the windows stand for

    @classmethod
    def starting(
        cls, trajectory: np.ndarray, first: np.ndarray, weights: np.ndarray, room: np.ndarray, horizon: int
    ) -> "Windows":
        """From W snapshots, for `horizon` steps or as many as their `steps_ahead`, `room` (P, T), allow."""
        steps, lengths = np.arange(horizon + 1), room[trajectory, first, None]
        times = first[:, None] + np.minimum(steps, lengths)
        return cls(trajectory, times, weights[:, None] * (steps[1:] <= lengths))

    def snapshots(self, draws: Trajectories) -> np.ndarray:
        """(W, H + 1): their rows among all snapshots."""
        return self.trajectory[:, None] * draws.n_times + self.times

    def steps(self) -> np.ndarray:
        """(W, H): the time that each step starts from. Past a window's end, that of its last step."""
        return self.times[:, 1:] - 1

    def forcing(self, forcing: ForcingOf) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Their params (W, ...) and inputs (W, H, ...)."""
        distinct, which = np.unique(self.trajectory, return_inverse=True)
        params, inputs = forcing(distinct)
        return (
            {name: values[which] for name, values in params.items()},
            {name: values[which[:, None], self.steps()] for name, values in inputs.items()},
        )

    def padded(self, count: int) -> "Windows":
        """With repeats of weight zero, up to `count` windows."""
        rows = np.arange(count) % len(self.trajectory)
        weights = self.weights[rows] * (np.arange(count) < len(self.trajectory))[:, None]
        return Windows(self.trajectory[rows], self.times[rows], weights)


def counted_steps(draws: Trajectories) -> np.ndarray:
    """(P, T - 1): whether the step from each snapshot is part of its trajectory."""
    return draws.snapshot_weights[:, 1:] > 0


def steps_ahead(parts: np.ndarray) -> np.ndarray:
    """(P, T): how many steps in a row from each snapshot lie in one of the `parts` (P, T - 1); -1 is none."""
    parts, time = np.pad(parts, ((0, 0), (0, 1)), constant_values=-1), np.arange(parts.shape[1] + 1)
    last = np.where(parts != np.roll(parts, -1, axis=1), time, time[-1])
    return np.where(parts >= 0, np.minimum.accumulate(last[:, ::-1], axis=1)[:, ::-1] - time + 1, 0)


def cut_windows(draws: Trajectories, wanted: np.ndarray, horizon: int, most: int | None = None) -> Windows:
    """The steps `wanted` (P, T - 1) in windows of `horizon` steps, of which `most` are picked by weight."""
    time = np.arange(wanted.shape[1])
    since_gap = time - np.maximum.accumulate(np.where(wanted, -1, time), axis=1) - 1
    trajectory, first = np.nonzero(wanted & (since_gap % horizon == 0))
    weights = draws.weights[trajectory]
    if most is not None and len(first) > most:
        shuffled = np.random.default_rng(0).permutation(len(first))  # a stride could hit one time only
        picks, weights = subsample(shuffled, weights[shuffled], most)
        trajectory, first = trajectory[picks], first[picks]
    return Windows.starting(trajectory, first, weights, steps_ahead(np.where(wanted, 0, -1)), horizon)
