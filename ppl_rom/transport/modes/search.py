"""The search for a density's modes. It widens until a round finds no new mode that matters.

It serves any density that can be evaluated and climbed: a whole program's, or the marginal of a chain's
static parameters.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ppl_rom.transport.modes.laplace import LaplaceFit

MOST_MODES = 8  # that a sampler holds
STARTS = 4  # climbs from each kind of candidate in a round

_ROUNDS = 6
_NEGLIGIBLE = 20  # a mode's log evidence, below the best one's
_WAY = np.array([0, 0.08, 0.25, 0.5, 0.75])  # where the way from a candidate to a mode is looked at
_FIRST_GRID, _RUGGED_GRID = 16, 64  # intervals on a line: at first, and at least, where it has several peaks
_RESOLVED_GAP = 5  # grid points from peak to peak. Unresolved ripples look like noise, which gives 3.
_PROMINENCE = 0.5  # of a peak's log density over the valleys beside it


@dataclass(frozen=True)
class Landscape:
    """A log density on R^d, in coordinates where the prior is about N(0, I)."""

    log_density: Callable[[np.ndarray], np.ndarray]  # (N, d) -> (N,)
    climb: Callable[[np.ndarray, Sequence[LaplaceFit]], list[LaplaceFit]]  # as `laplace_fits`
    draw_starts: Callable[[], np.ndarray]
    axes: Sequence[int]  # the coordinates along which it is scanned
    candidates: int  # of each kind, in a round
    scan_budget: int  # evaluations, for the lines through one mode


class Modes(NamedTuple):
    fits: list[LaplaceFit]  # at the modes that matter, the heaviest first; none without derivatives
    complete: bool  # False if there may be others that matter


def search_modes(landscape: Landscape, starts: np.ndarray, rng: np.random.Generator) -> Modes:
    """Climb from `starts`, then from peaks on lines through the modes, and from beyond known valleys."""
    fits = landscape.climb(starts, [])
    if not fits:
        return Modes([], True)
    lines, conclusive = _Lines(landscape), {}  # for each mode whose lines were scanned
    for rounds_left in reversed(range(_ROUNDS)):
        known, best = set(map(_name, fits)), fits[0].log_evidence
        parts = [_beyond_valleys(landscape, fits, rng)]
        # No climb from the prior reaches a narrow mode again, but the lines through a lesser mode may.
        eligible = _heavy(fits) if _confirmed(fits) else fits
        if centre := next((fit for fit in eligible if _name(fit) not in conclusive), None):
            passed_over = [fit for fit in (fits if _confirmed(fits) else fits[1:]) if fit is not centre]
            peaks, conclusive[_name(centre)] = lines.other_peaks([centre, *passed_over])
            parts.append(peaks)
        if not _confirmed(fits):
            parts.append(landscape.draw_starts())
        if len(starts := np.vstack(parts)):
            fits = landscape.climb(starts, fits)
        heavy = _heavy(fits)
        names = set(map(_name, heavy))
        if names <= known and _confirmed(fits) and (names <= set(conclusive) or not rounds_left):
            return Modes(heavy, len(heavy) <= MOST_MODES and conclusive.get(_name(fits[0]), False))
        if len(heavy) > MOST_MODES and fits[0].log_evidence < best + 1:
            break
    return Modes(_heavy(fits), False)


def _name(fit: LaplaceFit) -> bytes:
    return bytes(fit.gaussian.mean.tobytes())


def _confirmed(fits: list[LaplaceFit]) -> bool:
    """Whether two climbs have reached the best mode, or one that is as good, such as its mirror image."""
    return any(fit.reached > 1 and fit.log_evidence > fits[0].log_evidence - 1 for fit in fits)


def _heavy(fits: list[LaplaceFit]) -> list[LaplaceFit]:
    return [fit for fit in fits if fit.log_evidence > fits[0].log_evidence - _NEGLIGIBLE]


def _beyond_valleys(landscape: Landscape, fits: list[LaplaceFit], rng: np.random.Generator) -> np.ndarray:
    """The highest few candidates from which the straight way to the nearest known mode goes down first.

    Candidates are prior draws, and known modes with one coordinate mirrored or drawn afresh, or with two
    swapped, as labels are. Among many well-measured coordinates, a prior draw's gains in the rest would hide
    a valley in one.
    """
    peaks, count = np.array([fit.gaussian.mean for fit in fits]), landscape.candidates
    dim = peaks.shape[1]
    changed, rows = peaks[rng.integers(len(peaks), size=count)], np.arange(count)
    axes = np.resize(rng.permutation(dim), count)
    changed[rows, axes] = np.where(
        rows < min(dim, count // 2), -changed[rows, axes], rng.normal(0, 1.5, count)
    )
    held = peaks[: min(len(_heavy(fits)), MOST_MODES)]
    swapped = [_swapped(held, *pair) for pair in combinations(landscape.axes, 2)]
    candidates = np.vstack([changed, *swapped, rng.standard_normal(changed.shape)])
    distances = [np.linalg.norm(fit.gaussian.inv(candidates), axis=-1) for fit in fits]
    ways = candidates + _WAY[:, None, None] * (peaks[np.argmin(distances, axis=0)] - candidates)
    heights = landscape.log_density(ways.reshape(-1, dim)).reshape(len(_WAY), -1)
    with np.errstate(invalid="ignore"):
        parted = np.isfinite(heights[0]) & (heights[1:].min(axis=0) < heights[0] - 1)
    order = np.argsort(-heights[0])
    return candidates[order[parted[order]][:STARTS]]


def _swapped(points: np.ndarray, first: int, second: int) -> np.ndarray:
    swapped = points.copy()
    swapped[:, [first, second]] = points[:, [second, first]]
    return swapped


class _Lines:
    """Scans each axis through a mode, on a grid that doubles until it resolves the ripples on that line.

    A narrow mode, such as a frequency's, is about as wide as the side lobes around it. So a grid that
    resolves those has a point on it too.
    """

    def __init__(self, landscape: Landscape) -> None:
        self.landscape = landscape
        self._heights: dict[tuple[int, bytes], np.ndarray] = {}  # by the axis and the other coordinates

    def other_peaks(self, fits: list[LaplaceFit]) -> tuple[np.ndarray, bool]:
        """``(N, d)``: the highest few peaks on the lines through the first mode, but for the known modes.

        With them comes False if the budget left ripples unresolved that the mode doesn't tower over.
        """
        best, axes = fits[0], list(self.landscape.axes)
        centre, least = best.gaussian.mean, _RUGGED_GRID if len(fits) > 1 else _FIRST_GRID
        names = {axis: (axis, np.delete(centre, axis).tobytes()) for axis in axes}
        lines = {axis: self._heights.get(names[axis], np.empty(0)) for axis in axes}
        budget = self.landscape.scan_budget
        while rough := [axis for axis in axes if not _resolved(lines[axis], least)]:
            added = {axis: _points(centre, axis, _between(lines[axis])) for axis in rough}
            if (budget := budget - sum(map(len, added.values()))) < 0:
                break
            heights = self.landscape.log_density(np.vstack(list(added.values())))
            ends = np.cumsum([len(points) for points in added.values()])
            for axis, new in zip(rough, np.split(heights, ends[:-1]), strict=True):
                lines[axis] = self._heights[names[axis]] = _interleave(lines[axis], new)

        found: list[tuple[float, np.ndarray]] = []
        conclusive = True
        for axis, line in lines.items():
            peaks = _other_peaks(line, axis, fits)
            found += zip(line[peaks], _points(centre, axis, _grid(len(line) + 1)[peaks]), strict=True)
            if axis in rough and len(peaks) > MOST_MODES:
                highest = np.sort(line[peaks])[-MOST_MODES:]
                conclusive &= bool(best.log_peak - highest[-1] > np.ptp(highest))
        found.sort(key=lambda peak: -peak[0])
        return np.reshape([point for _, point in found[:STARTS]], (-1, len(centre))), conclusive


def _grid(intervals: int) -> np.ndarray:
    """The quantiles of a Gaussian that is a little wider than the prior."""
    return 1.5 * ndtri(np.arange(1, intervals) / intervals)


def _between(line: np.ndarray) -> np.ndarray:
    """The points that the next grid adds to that of `line`."""
    return _grid(2 * len(line) + 2)[::2] if len(line) else _grid(_FIRST_GRID)


def _interleave(line: np.ndarray, added: np.ndarray) -> np.ndarray:
    return np.insert(added, np.arange(1, len(line) + 1), line)


def _points(centre: np.ndarray, axis: int, positions: np.ndarray) -> np.ndarray:
    points = np.tile(centre, (len(positions), 1))
    points[:, axis] = positions
    return points


def _resolved(line: np.ndarray, least: int) -> bool:
    peaks = _peaks(line)
    if len(peaks) < 2:
        return len(line) + 1 >= least
    return len(line) + 1 >= _RUGGED_GRID and bool(np.median(np.diff(peaks)) >= _RESOLVED_GAP)


def _peaks(line: np.ndarray) -> np.ndarray:
    """The indices of the local maxima that stand above the local minima on both sides, ends included."""
    padded = np.pad(line, 1, constant_values=-np.inf)
    rising = padded[1:] > padded[:-1]
    turns = np.flatnonzero(np.diff(rising, prepend=False, append=True))  # minimum, maximum, minimum, …
    tops, floors = turns[1::2], padded[turns[::2]]
    return tops[padded[tops] > np.maximum(floors[:-1], floors[1:]) + _PROMINENCE] - 1


def _other_peaks(line: np.ndarray, axis: int, fits: list[LaplaceFit]) -> np.ndarray:
    """The peaks on a line through the first mode that have no known mode within a grid step."""
    peaks, centre = _peaks(line), fits[0].gaussian.mean
    edges = np.concatenate([[-np.inf], _grid(len(line) + 1), [np.inf]])
    for fit in fits:
        position = fit.gaussian.mean[axis]
        nearest = _points(centre, axis, np.array([position]))[0]
        if np.linalg.norm(fit.gaussian.inv(nearest)) < 3:  # the line passes through this mode
            peaks = peaks[(position < edges[peaks]) | (edges[peaks + 2] < position)]
    return peaks
