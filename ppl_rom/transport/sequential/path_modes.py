"""The search for the posterior modes of a state-space model's path, given its static parameters.

A filter that starts each step's search at a random point ends at a random mode. A Markov chain forgets its
past, so two paths differ in separate stretches of time, called episodes, and each can be exchanged by itself.
That recombination finds the best path among exponentially many, and shows when too many of them have notable
mass.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from scipy import ndimage

from ppl_rom.transport.modes.search import MOST_MODES
from ppl_rom.transport.sequential.path_fit import PathFit, PathFitter, log_densities
from ppl_rom.transport.sequential.whole_path import ModeGuess, Moves
from ppl_rom.types import PyTree

_NEGLIGIBLE = 7.0  # a mode's log evidence, below the best one's
_DEEP = 2.0  # a valley in the log density that local moves don't cross with ease
_APART = 0.01  # the change in a move's log density at which two paths count as different
_SPREAD = 2.0  # of the random starts, in standard deviations
_PATIENCE = 8  # pairs of restarts that must find nothing new, for each mode that matters
_LEAST_PAIRS, _MOST_PAIRS = 2, 128


class PathModes(NamedTuple):
    """The result of a search for the posterior modes of a state-space model's path."""

    fits: list[PathFit]  # at the modes that matter, the heaviest first; none if no fit has a finite density
    complete: bool  # False if there may be others that matter
    rugged: bool = False  # whether there are other modes at all


class _Episode(NamedTuple):
    """A stretch of time steps in which one fitted path, the donor, differs from another, the base."""

    moves: np.ndarray  # (length + 1,), True in the episode
    gain: float  # in log evidence, if the base takes it over
    valley: float  # how far the path halfway between the two lies below both


def search_paths(
    fitter: PathFitter, theta: np.ndarray, args: PyTree, rng: np.random.Generator, check: Callable[[], None]
) -> PathModes:
    """Find the modes of a state path's posterior, by restarting a Kalman filter from random points.

    It stops once restarts find no new mode of notable mass, or at a limit on modes or restarts. `check` is
    called between restarts.
    """
    if fitter.linear:
        fit = fitter.affine(theta, args)
        return PathModes([fit] if np.isfinite(fit.log_evidence) else [], True)
    search = _PathSearch(fitter, (theta, args))
    search.restart(None)
    fruitless = 0
    for pair in range(_MOST_PAIRS):
        before = search.heavy()
        for starts in _mirrored_starts(rng, search.filtered[0], pair):
            check()
            search.restart(starts)
        if len(heavy := search.heavy()) > MOST_MODES:
            break
        fruitless = fruitless + 1 if set(map(id, heavy)) <= set(map(id, before)) else 0
        patience = _PATIENCE * max(len(heavy) - 0.5, 0.5)
        if fruitless >= (patience if search.rugged else _LEAST_PAIRS):
            return PathModes(heavy, True, search.rugged)
    return PathModes(search.heavy()[:MOST_MODES], False, search.rugged)


def _mirrored_starts(rng: np.random.Generator, path: Moves, pair: int) -> list[Moves]:
    """Draw two sets of random starting points, each the negative of the other, for a filter's mode searches.

    At each time step, just one of the two first jumps to any distant peak of the density. After the first few
    pairs, every other pair perturbs only a random share of the components: among many that each have a second
    mode, only a change in a few leaves a mode of notable mass.
    """
    (length, noise_dim), state_dim = path.steps.noise.shape, path.steps.before.shape[1]
    lots = rng.random(max(noise_dim, state_dim, len(path.first.noise)))
    share = len(lots) ** -rng.random() if pair >= _LEAST_PAIRS and pair % 2 else 1
    moved = lots <= np.quantile(lots, share)
    leaps = rng.random(length + 1) < (0.5 if pair else 1)

    def draw(*shape: int) -> np.ndarray:
        return (_SPREAD * moved[: shape[-1]] * rng.standard_normal(shape)).astype(path.steps.noise.dtype)

    first = draw(len(path.first.noise))
    steps = np.hstack([draw(length, noise_dim), draw(length, state_dim)])
    starts = Moves(ModeGuess(first, leaps[0]), ModeGuess(steps, leaps[1:]))
    return [starts, Moves(*(ModeGuess(-guess.point, ~guess.leap) for guess in starts))]


@dataclass
class _PathSearch:
    """The state of a search for a path's modes: those found, by falling mass, and the filter's runs."""

    fitter: PathFitter
    inputs: tuple[np.ndarray, PyTree]  # theta and args
    modes: list[PathFit] = field(default_factory=list)
    filtered: list[Moves] = field(default_factory=list)
    rugged: bool = False  # whether any two fits have had a valley between them

    def heavy(self) -> list[PathFit]:
        """List the modes whose mass isn't negligible beside that of the best."""
        return [fit for fit in self.modes if fit.log_evidence > self.modes[0].log_evidence - _NEGLIGIBLE]

    def restart(self, starts: Moves | None) -> None:
        """Run the filter from `starts`, and look for new modes if its path differs from the earlier runs'.

        That path is optimised, and its stretches are spliced into each known mode.
        """
        last, path = jax.device_get(self.fitter.filtered(*self.inputs, starts))
        if any(_same_track(path, other) for other in self.filtered):
            return
        self.filtered.append(path)
        donors = deque([self._ascend(self.fitter.around(*self.inputs, last, path))])
        if not self.modes:
            self._keep(donors.pop())
        while donors and len(self.heavy()) <= MOST_MODES:
            donor = donors.popleft()
            for base in self.heavy() if np.isfinite(donor.log_evidence) else []:
                if self._recombine(base, donor):  # each new mode may take the others' episodes in turn
                    donors.extend(fit for fit in [*self.heavy(), donor] if all(fit is not d for d in donors))
                    break

    def _ascend(self, start: PathFit) -> PathFit:
        return jax.device_get(self.fitter.affine(*self.inputs, start))

    def _recombine(self, base: PathFit, donor: PathFit) -> bool:
        """Splice stretches of the `donor` path into `base`, and optimise. True if that finds a new mode.

        It tries all the clearly better stretches at once, and then singly each that a deep dip in the density
        separates from the base and that could leave a mode of notable mass.
        """
        episodes = [] if base is donor else self._episodes(base, donor)
        self.rugged |= any(episode.valley > _DEEP for episode in episodes)
        least = self.modes[0].log_evidence - _NEGLIGIBLE - base.log_evidence
        better = [episode.moves for episode in episodes if episode.gain > 1]
        rivals = [episode.moves for episode in episodes if episode.valley > _DEEP and episode.gain > least]
        for moves in [np.any(better, axis=0), *rivals] if better else rivals:
            if self._keep(self._ascend(_splice(base, donor, moves))):
                return True
        return False

    def _keep(self, fit: PathFit) -> bool:
        """Add a fitted path to the known modes if its mass isn't negligible, and say whether it was added.

        A known mode with no deep dip in the density between them is the same mode, and is replaced only if
        the new fit is clearly better.
        """
        if not fit.log_evidence > (self.modes[0].log_evidence - _NEGLIGIBLE if self.modes else -np.inf):
            return False
        others = []
        for mode in self.heavy():
            if any(episode.valley > _DEEP for episode in self._episodes(mode, fit)):
                others.append(mode)
            elif fit.log_evidence < mode.log_evidence + 1:
                return False
        self.modes = sorted([*others, fit], key=lambda mode: -mode.log_evidence)
        return True

    def _episodes(self, base: PathFit, donor: PathFit) -> list[_Episode]:
        """Find the stretches of time in which two fitted paths differ.

        Each gets the donor's gain in log evidence, and the dip in log density on the path halfway between the
        two.
        """
        halfway = (
            own._replace(before=(own.before + other.before) / 2, noise=(own.noise + other.noise) / 2)
            for own, other in zip(base.rules, donor.rules, strict=True)
        )
        middle = self.fitter.follow(*self.inputs, PathFit(Moves(*halfway), base.path))
        ours, theirs, between = (log_densities(np, path) for path in (base.path, donor.path, middle))
        between = np.nan_to_num(between, nan=-np.inf)
        gains = theirs - ours + _log_volumes(donor) - _log_volumes(base)
        apart = np.maximum(abs(gains), abs(between - ours)) > _APART
        labels, count = ndimage.label(ndimage.binary_dilation(apart, iterations=2))
        episodes = []
        for moves in labels == np.arange(1, count + 1)[:, None]:
            valley = min(ours[moves].sum(), theirs[moves].sum()) - between[moves].sum()
            episodes.append(_Episode(moves, gains[moves].sum(), valley))
        return episodes


def _log_volumes(fit: PathFit) -> np.ndarray:
    """Find each time step's share ``(length + 1,)`` of the log-determinant of a path's affine map."""
    return np.append(fit.rules.first.log_scale.sum(), fit.rules.steps.log_scale.sum(axis=1))


def _same_track(path: Moves, other: Moves) -> bool:
    """True if two runs of the filter agree, to a small part of the noise and of each state's range."""
    with np.errstate(invalid="ignore"):
        ranges = np.ptp(other.steps.before, axis=0)
        close = abs(path.steps.before - other.steps.before) <= 0.01 * ranges
        gaps = np.append(path.first.noise - other.first.noise, path.steps.noise - other.steps.noise)
        return bool(close.all() and np.all(abs(gaps) < 0.1))


def _splice(base: PathFit, donor: PathFit, moves: np.ndarray) -> PathFit:
    """Make a starting path for optimisation: `donor` at the time steps marked in `moves`, else `base`."""

    def by_step(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        return np.where(moves[1:], theirs.T, ours.T).T

    def mixed(ours: Moves, theirs: Moves) -> Moves:
        steps = jax.tree.map(by_step, ours.steps, theirs.steps)
        return Moves(theirs.first if moves[0] else ours.first, steps)

    return PathFit(mixed(base.rules, donor.rules), mixed(base.path, donor.path))
