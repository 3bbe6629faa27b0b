"""Choosing a learnt model's form and ridge penalties by roll-outs on held-out folds."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import comb

import numpy as np

from ppl_rom.rom.opinf.dynamics import LearntDynamics
from ppl_rom.rom.opinf.regression import TINY
from ppl_rom.rom.opinf.terms import ModelTerms
from ppl_rom.rom.opinf.training import Scaled, Setting, Training
from ppl_rom.rom.validation.folds import step_folds
from ppl_rom.rom.validation.longrun import BLOWN_UP, STARTS, UNBOUNDED, LongRuns
from ppl_rom.rom.validation.windows import counted_steps, cut_windows

DECADES = range(-16, 3, 2)  # of the penalties
DAMPING_DECADES = np.arange(-9, -3, 0.5)  # where a map's long runs change from one penalty to the next
WINDOWS, WINDOW_STEPS = 64, 512  # a fold is judged on at most so many roll-outs, and about so many steps
COSTLY_FEATURES, ENOUGH_EXPERIMENTS = 100, 10  # from these on, the search starts on one fold
NEAR_TIE, CONTENDER = 1.01, 1.5  # ratios of squared errors
FEW_CONSTRAINTS, MOST_CONSTRAINTS = 120, 1600  # of an energy-preserving fit
MOST_GIVEN_UP = 100  # the factor of held-out squared error that better long runs may cost
CHANCE = 4.0  # where noise drives the draws, a model's mean may miss their statistics by this much
BATCH = 2**17  # feature values of roll-outs that run side by side


class Search:
    """Each fold's steps are predicted by a model whose basis and weights come from the other folds."""

    def __init__(
        self,
        scaled: Scaled,
        terms: ModelTerms,
        fold_axes: list[np.ndarray],
        horizon: int,
        cutoff: float | None,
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
        self._by_step: dict[Setting, np.ndarray] = {}  # (H,): the same at each step

        horizon = min(horizon, max(int(each.sum(axis=1).max()) for each in own))
        most = min(WINDOWS, max(WINDOW_STEPS // horizon, WINDOWS // 4))
        self._judged = [training for training, steps in zip(self.trainings, own, strict=True) if steps.any()]
        cuts = [cut_windows(draws, steps, horizon, most) for steps in own if steps.any()]
        cuts = [each.padded(max(len(other.trajectory) for other in cuts)) for each in cuts]
        states = [scaled.states(fit.axes, each) for fit, each in zip(self._judged, cuts, strict=True)]
        self._states = np.stack(states)  # (fold, H + 1, k, W)
        self._p, self._u = (np.stack(part) for part in zip(*map(scaled.forcing, cuts), strict=True))
        self._weights = np.stack([each.weights.T for each in cuts])  # (fold, H, W)
        costly = terms.size >= COSTLY_FEATURES and draws.n_experiments >= ENOUGH_EXPERIMENTS
        self._folds = slice(1 if costly else None)

    def ranked(self) -> list[Setting]:
        """The settings tried, best first. Of near ties, the most constrained comes first."""
        tied = NEAR_TIE * min(self.errors.values())
        return sorted(
            self.errors,
            key=lambda s: (
                max(self.errors[s], tied),
                not s.conserving,
                -s.quadratic,
                -s.linear,
                s.continuous,
            ),
        )

    def scan(self) -> None:
        """Try two forms, with equal penalties."""
        other = {"continuous": True} if self.terms.quadratic else {"anchored": True}
        maps = [Setting(10.0**at, 10.0**at) for at in DECADES]
        self.judge(maps + [each._replace(**other) for each in maps])

    def descend(self, start: Setting) -> None:
        """From `start`, vary one penalty at a time: over its whole range, and then a decade either way."""

        def best_of(pairs: list[tuple[float, float]]) -> Setting:
            if not self.terms.quadratic:
                pairs = [(linear, linear) for linear, _ in pairs]
            tried = [start, *(start._replace(linear=a, quadratic=b) for a, b in pairs if a <= b)]
            self.judge(tried)
            return min(tried, key=self.errors.__getitem__)

        start = best_of([(start.linear, 10.0**at) for at in DECADES])
        start = best_of([(10.0**at, start.quadratic) for at in DECADES])
        linear, quadratic = (round(np.log10(each)) for each in start[:2])
        best_of(
            [(10.0 ** (linear + i), 10.0 ** (quadratic + j)) for i, j in ((0, 1), (0, -1), (1, 0), (-1, 0))]
        )

    def confirm(self) -> None:
        """After a search on one fold, judge its winner on all, beside heavier penalties and the other form.

        The remaining settings keep their ratio to the best.
        """
        if self._folds.stop is None:
            return
        rough, (best, *rest) = self.errors, self.ranked()
        least = max(min(rough.values()), TINY)
        rivals = [each for each in rest if each[2:] != best[2:] and rough[each] < CONTENDER * least]
        heavier = [best._replace(linear=by * best.linear, quadratic=by * best.quadratic) for by in (10, 100)]
        self.errors, self._folds = {}, slice(None)
        self.judge([best, *heavier, *rivals[:1]])
        ratio = CONTENDER * min(self.errors.values()) / least
        self.errors = {each: ratio * error for each, error in rough.items()} | self.errors

    def try_conserving(self, most: int = FEW_CONSTRAINTS) -> None:
        """An energy-preserving quadratic term: searched like the others if that is cheap, else tried once."""
        constraints = (1 + self.terms.n_params) * comb(self.terms.rank + 2, 3)
        start = next(each for each in self.ranked() if each.continuous)._replace(conserving=True)
        if constraints <= FEW_CONSTRAINTS:
            self.descend(start)
        elif constraints <= most:
            self.judge([start])

    def best_in_long_runs(
        self, training: Training, template: LearntDynamics, runs: LongRuns, prefer_bounded: bool
    ) -> tuple[Setting, bool, float]:
        """The best setting for `training`, whether its long runs stay bounded, and their squared mismatch.

        Held-out roll-outs are short, and miss a slow instability, such as a limit cycle that repels. So the
        held-out error is multiplied by the square of the factor by which their mismatch exceeds it.
        """
        first = self.ranked()[0]
        expected = max(self.errors[first], TINY) if self._is_systematic(first) else CHANCE
        scores: dict[Setting, tuple[float, bool, float]] = {}

        def score(settings: list[Setting]) -> None:
            weights = np.array([training.weights(each) for each in settings])
            models = replace(template, operators={"weights": weights}, continuous=settings[0].continuous)
            for each, bounded, mismatch in zip(settings, *runs.judge(models), strict=True):
                factor = max(mismatch / expected, 1) ** 2 * (
                    UNBOUNDED if prefer_bounded and not bounded else 1
                )
                scores[each] = self.errors[each] * factor, bool(bounded), float(mismatch)

        score([first])
        if prefer_bounded and not scores[first][1]:
            self.try_conserving(MOST_CONSTRAINTS)
        if runs.comparable and scores[first][0] > UNBOUNDED * self.errors[first]:
            self.judge(Setting(10.0**at, 10.0**at) for at in DAMPING_DECADES.tolist())
        # Penalties too small to matter give one model many times over.
        distinct = {(*each[2:], f"{self.errors[each]:.2e}"): each for each in self.ranked()[::-1]}
        others = [
            each for each in distinct.values() if self.errors[each] <= MOST_GIVEN_UP * self.errors[first]
        ]
        for batch in _batches(sorted(others, key=self.errors.__getitem__), self.terms.size * STARTS):
            least = min(scores.values())[0]
            if batch := [
                each for each in batch if each not in scores and NEAR_TIE * self.errors[each] < least
            ]:
                score(batch)
        best = min(scores, key=scores.__getitem__)
        return best, *scores[best][1:]

    def judge(self, settings: Iterable[Setting]) -> None:
        weights = self._weights[self._folds]
        new = [each for each in dict.fromkeys(settings) if each not in self.errors]
        for batch in _batches(new, self.terms.size * weights[:, 0].size):
            for each, sums in zip(batch, self._roll_out(batch), strict=True):
                self.errors[each] = float(sums.sum() / weights.sum())
                self._by_step[each] = sums / np.maximum(weights.sum(axis=(0, 2)), TINY)

    def _is_systematic(self, setting: Setting) -> bool:
        """Whether its squared error grows fourfold from step one to two, like a bias's and unlike noise's."""
        first, *later = self._by_step[setting]
        return bool(later and later[0] > 3 * first)

    def _roll_out(self, settings: list[Setting]) -> np.ndarray:
        """(S, H): weighted sums of squared errors."""
        operators = np.array([[fit.weights(each) for fit in self._judged[self._folds]] for each in settings])
        states, p, u, weights = (
            each[self._folds] for each in (self._states, self._p, self._u, self._weights)
        )
        y = np.broadcast_to(states[:, 0], (len(settings), *states[:, 0].shape))
        sums = np.empty((len(settings), weights.shape[1]))
        with np.errstate(over="ignore", invalid="ignore"):
            for step in range(weights.shape[1]):
                y = self.terms.advance(operators, settings[0].continuous, y, p, u[:, step])
                squares = np.fmin(np.square(y - states[:, step + 1]).sum(axis=-2), BLOWN_UP)
                sums[:, step] = squares.reshape(len(settings), -1) @ weights[:, step].ravel()
        return sums


def _batches(settings: list[Setting], values_each: int) -> Iterator[list[Setting]]:
    """Groups of one form, whose roll-outs can run side by side."""
    size = max(1, BATCH // values_each)
    for form in (False, True):
        same = [each for each in settings if each.continuous == form]
        yield from (same[start : start + size] for start in range(0, len(same), size))
