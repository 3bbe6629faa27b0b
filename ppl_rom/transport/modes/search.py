"""The search for a density's modes, which goes on in rounds until one finds no new mode of notable mass.

It serves any density that can be evaluated and ascended: a whole program's posterior, or the marginal of a
state-space model's static parameters. A missed mode gives a wrong posterior that no later check on the draws
would notice.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ppl_rom.transport.modes.laplace import LaplaceFit

MOST_MODES = 8  # the most modes that a sampler keeps
STARTS = 4  # ascents from each kind of candidate in a round

_ROUNDS = 6
_NEGLIGIBLE = 20  # a mode's log evidence, below the best one's
_WAY = np.array([0, 0.08, 0.25, 0.5, 0.75])  # where to evaluate, on the line from a candidate to a mode
_FIRST_GRID, _RUGGED_GRID = 16, 64  # intervals on a line: at first, and at least, where it has several peaks
_RESOLVED_GAP = 5  # grid points from peak to peak. Unresolved ripples look like noise, which gives 3.
_PROMINENCE = 0.5  # of a peak's log density over the valleys beside it


class Landscape(NamedTuple):
    """A log density on R^d whose modes are sought, in coordinates where the prior is about N(0, I)."""

    log_density: Callable[[np.ndarray], np.ndarray]  # (N, d) -> (N,)
    climb: Callable[[np.ndarray, Sequence[LaplaceFit]], list[LaplaceFit]]  # as `laplace_fits`
    draw_starts: Callable[[], np.ndarray]
    axes: Sequence[int]  # the coordinates along which it is scanned
    candidates: int  # of each kind, in a round
    scan_budget: int  # evaluations, for the lines through one mode


class Modes(NamedTuple):
    """The result of a search for a density's modes."""

    fits: list[LaplaceFit]  # at the modes that matter, the heaviest first; none without derivatives
    complete: bool  # False if there may be others that matter


def search_modes(landscape: Landscape, starts: np.ndarray, rng: np.random.Generator) -> Modes:
    """Find a density's modes, by ascending from `starts` and then from new starts in further rounds.

    The new starts are peaks on axis-parallel lines through the known modes, and points that a dip in the
    density separates from the nearest known mode.
    """
    fits = landscape.climb(starts, [])
    if not fits:
        return Modes([], True)
    lines: dict[tuple[int, bytes], _Line] = {}  # by the axis and the other coordinates
    conclusive: dict[bytes, bool] = {}  # for each mode whose lines were scanned
    for rounds_left in reversed(range(_ROUNDS)):
        known, best = set(map(_name, fits)), fits[0].log_evidence
        parts = [_beyond_valleys(landscape, fits, rng)]
        # No ascent from the prior reaches a narrow mode again, but the lines through a lesser mode may.
        eligible, others = (_heavy(fits), fits) if _confirmed(fits) else (fits, fits[1:])
        if centre := next((fit for fit in eligible if _name(fit) not in conclusive), None):
            passed_over = [fit for fit in others if fit is not centre]
            peaks, conclusive[_name(centre)] = _scan(landscape, lines, [centre, *passed_over])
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
    """Make a key that identifies a mode, even after its count of ascents has changed."""
    return fit.gaussian.mean.tobytes()


def _confirmed(fits: list[LaplaceFit]) -> bool:
    """True if two ascents have reached the best mode, or one that is as good, such as its mirror image."""
    return any(fit.reached > 1 and fit.log_evidence > fits[0].log_evidence - 1 for fit in fits)


def _heavy(fits: list[LaplaceFit]) -> list[LaplaceFit]:
    """Keep the modes whose mass isn't negligible beside that of the first, which has the most."""
    return [fit for fit in fits if fit.log_evidence > fits[0].log_evidence - _NEGLIGIBLE]


def _beyond_valleys(landscape: Landscape, fits: list[LaplaceFit], rng: np.random.Generator) -> np.ndarray:
    """Pick a few starts of high density that a dip in the density separates from the nearest known mode.

    Candidates are prior draws, and known modes with one coordinate mirrored or drawn afresh, or with two
    swapped, as in label switching. Prior draws alone aren't enough: among many well-measured coordinates, the
    density's rise in the others would hide a dip in one.
    """
    peaks, count = np.array([fit.gaussian.mean for fit in fits]), landscape.candidates
    dim = peaks.shape[1]
    changed, rows = peaks[rng.integers(len(peaks), size=count)], np.arange(count)
    axes = np.resize(rng.permutation(dim), count)
    mirrored = rows < min(dim, count // 2)
    opposite: np.ndarray = -changed[rows, axes]
    fresh = rng.normal(0, 1.5, count)
    coordinates = np.where(mirrored, opposite, fresh)
    changed[rows, axes] = coordinates
    held = peaks[: min(len(_heavy(fits)), MOST_MODES)]
    swapped = []
    for first, second in combinations(landscape.axes, 2):
        swapped.append(held.copy())
        swapped[-1][:, [first, second]] = held[:, [second, first]]
    candidates = np.vstack([changed, *swapped, rng.standard_normal(changed.shape)])
    distances = [np.linalg.norm(fit.gaussian.inv(candidates), axis=-1) for fit in fits]
    nearest: np.ndarray = peaks[np.argmin(distances, axis=0)]
    ways = candidates + np.multiply.outer(_WAY, nearest - candidates)
    heights = landscape.log_density(ways.reshape(-1, dim)).reshape(len(_WAY), -1)
    own, lowest = heights[0], heights[1:].min(axis=0)
    with np.errstate(invalid="ignore"):
        parted = np.isfinite(own) & (lowest < own - 1)
    order = np.argsort(-own)
    return candidates[order[parted[order]][:STARTS]]


@dataclass(eq=False)
class _Line:
    """The log density along one axis through a point, on a grid that doubles until it resolves the peaks.

    A narrow mode, such as a frequency's, is about as wide as the side lobes around it. So a grid that
    resolves those has a point on it too.
    """

    centre: np.ndarray
    axis: int
    heights: np.ndarray = field(default_factory=lambda: np.empty(0))  # on `_grid(len(heights) + 1)`

    def points(self, positions: np.ndarray) -> np.ndarray:
        """Place points ``(N, d)`` on this line, at the given values of its coordinate."""
        points = np.tile(self.centre, (len(positions), 1))
        points[:, self.axis] = positions
        return points

    def finer_points(self) -> np.ndarray:
        """List the points at which to evaluate the density next, to halve the spacing of this line's grid."""
        size = len(self.heights)
        return self.points(_grid(2 * size + 2)[::2] if size else _grid(_FIRST_GRID))

    def is_resolved(self, least: int) -> bool:
        """True if the grid along this line is fine enough to show the density's peaks.

        With at most one peak it needs `least` intervals. With several it needs `_RUGGED_GRID` intervals, and
        typically `_RESOLVED_GAP` of them from one peak to the next.
        """
        peaks, intervals = self.peaks(), len(self.heights) + 1
        if len(peaks) < 2:
            return intervals >= least
        return intervals >= _RUGGED_GRID and bool(np.median(np.diff(peaks)) >= _RESOLVED_GAP)

    def peaks(self) -> np.ndarray:
        """Find the grid indices of the log density's local maxima that clearly top the minima beside them.

        The ends of the grid can be peaks.
        """
        padded: np.ndarray = np.pad(self.heights, 1, constant_values=-np.inf)
        before, after = padded[:-1], padded[1:]
        rising = after > before
        turns = np.flatnonzero(np.diff(rising, prepend=False, append=True))  # minimum, maximum, minimum, …
        tops, floors = turns[1::2], padded[turns[::2]]
        left, right = floors[:-1], floors[1:]
        is_prominent = padded[tops] > np.maximum(left, right) + _PROMINENCE
        return tops[is_prominent] - 1

    def new_peaks(self, fits: list[LaplaceFit]) -> tuple[np.ndarray, np.ndarray]:
        """Give the log densities and positions of this line's peaks that aren't known modes.

        A peak is known if one of `fits` lies within a grid step of it.
        """
        peaks = self.peaks()
        edges = np.concatenate([[-np.inf], _grid(len(self.heights) + 1), [np.inf]])
        for fit in fits:
            position = fit.gaussian.mean[[self.axis]]
            if np.linalg.norm(fit.gaussian.inv(self.points(position))) < 3:  # the line passes through it
                peaks = peaks[(position < edges[peaks]) | (edges[peaks + 2] < position)]
        return self.heights[peaks], self.points(edges[peaks + 1])


def _scan(landscape: Landscape, known: dict, fits: list[LaplaceFit]) -> tuple[np.ndarray, bool]:
    """Scan the density along each axis through the first mode in `fits`, for peaks that aren't in `fits`.

    Returns the highest few ``(N, d)``, and whether the scan was conclusive. It isn't if the evaluation budget
    ran out on a line with many unresolved peaks that aren't far below the mode. `known` caches the scanned
    lines from one call to the next.
    """
    centre, budget = fits[0].gaussian.mean, landscape.scan_budget
    least = _RUGGED_GRID if len(fits) > 1 else _FIRST_GRID
    keys = [(axis, np.delete(centre, axis).tobytes()) for axis in landscape.axes]
    lines = [known.setdefault(key, _Line(centre, key[0])) for key in keys]
    while rough := [line for line in lines if not line.is_resolved(least)]:
        added = [line.finer_points() for line in rough]
        ends = np.cumsum(list(map(len, added)))
        if (budget := budget - ends[-1]) < 0:
            break
        heights = landscape.log_density(np.vstack(added))
        for line, new in zip(rough, np.split(heights, ends[:-1]), strict=True):
            line.heights = np.insert(new, np.arange(1, len(line.heights) + 1), line.heights)

    found: list[tuple[float, np.ndarray]] = []
    conclusive = True
    for line in lines:
        heights, points = line.new_peaks(fits)
        found += zip(heights, points, strict=True)
        if line in rough and len(heights) > MOST_MODES:
            highest = np.sort(heights)[-MOST_MODES:]
            conclusive &= bool(fits[0].log_peak - highest[-1] > np.ptp(highest))
    found.sort(key=lambda peak: -peak[0])
    starts = [point for _, point in found[:STARTS]]
    return np.reshape(starts, (-1, len(centre))), conclusive


def _grid(intervals: int) -> np.ndarray:
    """List evenly spaced quantiles of a Gaussian that is a little wider than the prior."""
    return 1.5 * ndtri(np.arange(1, intervals) / intervals)
