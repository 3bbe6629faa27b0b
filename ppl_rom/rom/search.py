"""Choosing a learnt model's form and ridge penalties by roll-outs on held-out folds."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import comb

import numpy as np

from ppl_rom.rom.folds import step_folds
from ppl_rom.rom.learnt import LearntDynamics
from ppl_rom.rom.longrun import BLOWN_UP, STARTS, LongRuns
from ppl_rom.rom.regression import TINY
from ppl_rom.rom.terms import Terms
from ppl_rom.rom.training import Scaled, Setting, Training
from ppl_rom.rom.windows import counted_steps, cut_windows

DECADES = range(-16, 3)  # of the penalties
FIRST_DECADES = range(-16, 1, 2)
DAMPING_DECADES = range(-11, -2)  # where a map's long runs change from one decade to the next
WINDOWS, WINDOW_STEPS = 64, 512  # a fold is judged on at most so many roll-outs, and about so many steps
NEAR_TIE = 1.01  # of squared errors
FEW_CONSTRAINTS, MOST_CONSTRAINTS = 120, 1600  # of an energy-preserving fit
UNBOUNDED, CONSERVING = 2.0, 0.75  # a squared error counts so many times over for a model that is so
MOST_GIVEN_UP = 100  # the factor of held-out squared error that better long runs may cost
CHANCE = 4.0  # where noise drives the draws, a model's mean may miss their statistics by this much
BATCH = 2**17  # feature values of roll-outs that run side by side


class Search:
    """Each fold's steps are predicted by a model whose basis and weights come from the other folds."""

    def __init__(
        self, scaled: Scaled, terms: Terms, fold_axes: list[np.ndarray], horizon: int, cutoff: float | None
    ) -> None:
        draws, self.terms = scaled.subspace.snapshots.draws, terms
        counted, folds = counted_steps(draws), step_folds(draws)[:, :-1]
        own = [counted & (folds == fold) for fold in range(len(fold_axes))]
        others = [rest if (rest := counted & ~each).any() else counted for each in own]
        self.trainings = [
            Training(scaled, terms, axes[: terms.rank], steps, False, cutoff)
            for axes, steps in zip(fold_axes, others, strict=True)
        ]
        self.errors: dict[Setting, float] = {}  # mean squares within the basis, as shares of the variance
        self._by_step: dict[Setting, np.ndarray] = {}  # (H,): their parts

        horizon = min(horizon, max(int(each.sum(axis=1).max()) for each in own))
        most = min(WINDOWS, max(WINDOW_STEPS // horizon, WINDOWS // 4))
        self._judged = [training for training, steps in zip(self.trainings, own, strict=True) if steps.any()]
        cuts = [cut_windows(draws, steps, horizon, most) for steps in own if steps.any()]
        cuts = [each.padded(max(len(other.trajectory) for other in cuts)) for each in cuts]
        states = [scaled.states(fit.axes, each) for fit, each in zip(self._judged, cuts, strict=True)]
        self._states = np.stack(states)  # (fold, H + 1, k, W)
        self._p, self._u = (np.stack(part) for part in zip(*map(scaled.forcing, cuts), strict=True))
        self._weights = np.stack([each.weights.T for each in cuts])  # (fold, H, W)
        self._weights /= self._weights.sum()

    def ranked(self) -> list[Setting]:
        """The settings tried, best first. Of near ties, the most constrained comes first."""
        least = min(self.errors.values())
        return sorted(
            self.errors,
            key=lambda each: (
                max(self.errors[each], NEAR_TIE * least),
                not each.conserving,
                -each.quadratic,
                -each.linear,
                each.continuous,
            ),
        )

    def scan(self) -> None:
        """Try both forms, with equal penalties."""
        other = {"continuous": True} if self.terms.quadratic else {"anchored": True}
        maps = [Setting(10.0**at, 10.0**at) for at in FIRST_DECADES]
        self.judge(maps + [each._replace(**other) for each in maps])

    def _is_systematic(self, setting: Setting) -> bool:
        """Whether its squared error grows fourfold from one step to two, as a bias's does, or less, as noise's."""
        first, *later = self._by_step[setting] / np.maximum(self._weights.sum(axis=(0, 2)), TINY)
        return bool(later and later[0] > 3 * first)

    def descend(self, start: Setting) -> None:
        """From `start`, vary one penalty at a time: over its whole range, and then a decade either way."""
        for names, wide in [(("quadratic",), True), (("linear",), True), (("quadratic", "linear"), False)]:
            tried = [start]
            for name in names:
                decade = round(np.log10(getattr(start, name)))
                decades = DECADES[::2] if wide else (decade - 1, decade + 1)
                if self.terms.quadratic or name == "linear":
                    tried += [start._replace(**{name: 10.0**at}) for at in decades]
            tried = [each for each in tried if each.linear <= each.quadratic or not self.terms.quadratic]
            self.judge(tried)
            start = min(tried, key=self.errors.__getitem__)

    def try_conserving(self) -> None:
        """An energy-preserving quadratic term: searched like the others if it is cheap, else tried once."""
        constraints = (1 + self.terms.n_params) * comb(self.terms.rank + 2, 3)
        start = next(each for each in self.ranked() if each.continuous)._replace(conserving=True)
        if constraints <= FEW_CONSTRAINTS:
            self.descend(start)
        elif constraints <= MOST_CONSTRAINTS:
            self.judge([start])

    def best_in_long_runs(
        self, training: Training, template: LearntDynamics, runs: LongRuns, prefer_bounded: bool
    ) -> tuple[Setting, bool]:
        """The best setting for `training`, and whether its long runs stay bounded.

        Held-out roll-outs are short, and miss a slow instability, such as a limit cycle that repels. So the
        score is their squared error times the long runs' mismatch, where that is more than can be expected.
        """
        first = self.ranked()[0]
        expected = max(self.errors[first], TINY) if self._is_systematic(first) else CHANCE
        scores: dict[Setting, tuple[float, bool]] = {}

        def at_best(setting: Setting) -> float:
            return self.errors[setting] * (CONSERVING if setting.conserving else 1)

        def score(settings: list[Setting]) -> None:
            weights = np.array([training.weights(each) for each in settings])
            models = replace(template, operators={"weights": weights}, continuous=settings[0].continuous)
            for each, bounded, mismatch in zip(settings, *runs.judge(models), strict=True):
                factor = max(mismatch / expected, 1) * (UNBOUNDED if prefer_bounded and not bounded else 1)
                scores[each] = at_best(each) * factor, bool(bounded)

        score([first])
        if runs.comparable and scores[first][0] > UNBOUNDED * at_best(first):
            self.judge(Setting(10.0**at, 10.0**at) for at in DAMPING_DECADES)
        # Penalties too small to matter give one model many times over.
        distinct = {(*each[2:], f"{self.errors[each]:.3e}"): each for each in self.ranked()[::-1]}
        others = [
            each for each in distinct.values() if self.errors[each] <= MOST_GIVEN_UP * self.errors[first]
        ]
        for batch in _batches(sorted(others, key=at_best), self.terms.size * STARTS):
            least = min(scores.values())[0]
            if batch := [each for each in batch if each not in scores and NEAR_TIE * at_best(each) < least]:
                score(batch)
        best = min(scores, key=scores.__getitem__)
        return best, scores[best][1]

    def judge(self, settings: Iterable[Setting]) -> None:
        new = [each for each in dict.fromkeys(settings) if each not in self.errors]
        for batch in _batches(new, self.terms.size * self._weights[:, 0].size):
            for each, errors in zip(batch, self._roll_out(batch), strict=True):
                self._by_step[each], self.errors[each] = errors, float(errors.sum())

    def _roll_out(self, settings: list[Setting]) -> np.ndarray:
        weights = np.array([[fit.weights(each) for fit in self._judged] for each in settings])
        y = np.broadcast_to(self._states[:, 0], (len(settings), *self._states[:, 0].shape))
        errors = np.empty((len(settings), self._weights.shape[1]))
        with np.errstate(over="ignore", invalid="ignore"):
            for step in range(self._weights.shape[1]):
                y = self.terms.advance(weights, settings[0].continuous, y, self._p, self._u[:, step])
                squares = np.fmin(np.square(y - self._states[:, step + 1]).sum(axis=-2), BLOWN_UP)
                errors[:, step] = squares.reshape(len(settings), -1) @ self._weights[:, step].ravel()
        return errors


def _batches(settings: list[Setting], values_each: int) -> Iterator[list[Setting]]:
    """Groups of one form, whose roll-outs can run side by side."""
    size = max(1, BATCH // values_each)
    for form in (False, True):
        same = [each for each in settings if each.continuous == form]
        yield from (same[start : start + size] for start in range(0, len(same), size))
