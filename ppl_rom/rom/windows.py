"""Stretches of trajectories on which roll-outs are fitted or judged."""

from typing import NamedTuple

import numpy as np

from ppl_rom.results.read import Draws
from ppl_rom.rom.subsample import subsample


class Windows(NamedTuple):
    """W stretches of up to H steps. One that ends early repeats its last snapshot, at weight zero."""

    trajectory: np.ndarray  # (W,)
    times: np.ndarray  # (W, H + 1), of the snapshots
    weights: np.ndarray  # (W, H), of the steps; in all, those of the steps that the windows stand for

    def snapshots(self, draws: Draws) -> np.ndarray:
        """(W, H + 1): their rows among all snapshots."""
        return self.trajectory[:, None] * draws.n_times + self.times

    def steps(self) -> np.ndarray:
        """(W, H): the time that each step starts from. Past a window's end, that of its last step."""
        return self.times[:, 1:] - 1

    def padded(self, count: int) -> "Windows":
        """With repeats of weight zero, up to `count` windows."""
        rows = np.arange(count) % len(self.trajectory)
        weights = self.weights[rows] * (np.arange(count) < len(self.trajectory))[:, None]
        return Windows(self.trajectory[rows], self.times[rows], weights)


def counted_steps(draws: Draws) -> np.ndarray:
    """(P, T - 1): whether the step from each snapshot is part of its trajectory."""
    return draws.snapshot_weights[:, 1:] > 0


def cut_windows(draws: Draws, wanted: np.ndarray, horizon: int, most: int | None = None) -> Windows:
    """The steps `wanted` (P, T - 1) in windows of `horizon` steps, of which `most` are picked by weight."""
    time = np.arange(wanted.shape[1])
    since_gap = time - np.maximum.accumulate(np.where(wanted, -1, time), axis=1) - 1
    trajectory, first = np.nonzero(wanted & (since_gap % horizon == 0))
    weights = draws.weights[trajectory]
    if most is not None and len(first) > most:
        shuffled = np.random.default_rng(0).permutation(len(first))  # a stride could hit one time only
        picks, weights = subsample(shuffled, weights[shuffled], most)
        trajectory, first = trajectory[picks], first[picks]
    steps = first[:, None] + np.arange(horizon)
    inside = wanted[trajectory[:, None], np.minimum(steps, time[-1])] & (steps <= time[-1])
    inside = np.logical_and.accumulate(inside, axis=1)
    times = first[:, None] + np.minimum(np.arange(horizon + 1), inside.sum(axis=1, keepdims=True))
    return Windows(trajectory, times, weights[:, None] * inside)
