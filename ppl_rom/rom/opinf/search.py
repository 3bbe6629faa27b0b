"""Choosing a regressed model's form and ridge penalties, by roll-outs on held-out folds."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import comb

import numpy as np

from ppl_rom.rom.opinf.dynamics import LearntDynamics
from ppl_rom.rom.opinf.regression import TINY
from ppl_rom.rom.opinf.terms import ModelTerms
from ppl_rom.rom.opinf.training import ScaledDraws, Setting, Training
from ppl_rom.rom.subspace.linalg import slices
from ppl_rom.rom.validation.folds import counted_steps, fold_steps
from ppl_rom.rom.validation.longrun import BLOWN_UP, STARTS, UNBOUNDED, LongRuns
from ppl_rom.rom.validation.windows import cut_windows, squared_errors
from ppl_rom.types import Array

PENALTIES = [10.0**decade for decade in range(-16, 3, 2)]
DAMPING_DECADES = np.arange(-9, -3, 0.5)  # where a map's long runs change from one penalty to the next
WINDOWS, WINDOW_STEPS = 64, 512  # a fold is judged on at most so many roll-outs, and about so many steps
COSTLY_FEATURES, ENOUGH_EXPERIMENTS = 100, 10  # from these on, the search starts on one fold
NEAR_TIE, CONTENDER = 1.01, 1.5  # ratios of squared errors
FEW_CONSTRAINTS, MOST_CONSTRAINTS = 120, 1600  # of an energy-preserving fit
MOST_GIVEN_UP = 100  # the factor of held-out squared error that better long runs may cost
CHANCE = 4.0  # where noise drives the draws, a model's mean may miss their statistics by this much
BATCH = 2**17  # feature values of roll-outs that run side by side


class Search:
    """A cross-validated search over a regressed model's settings: its form and its ridge penalties.

    Making one tries two forms over a range of equal linear and quadratic penalties: a discrete map, and
    either a continuous model (if quadratic) or a map that is pulled to the identity.

    Each fold's steps are forecast by a model whose basis and weights come from the other folds.

    Attributes:
        trainings: for each fold that has steps, the regression on the others.
        errors: each setting's mean squared error within the basis, as a share of the variance.
    """

    def __init__(self, scaled: ScaledDraws, terms: ModelTerms, horizon: int) -> None:
        draws, self.terms = scaled.subspace.snapshots.draws, terms
        counted, folds = counted_steps(draws), fold_steps(draws)
        horizon = min(horizon, int(np.sum(folds, axis=-1).max()))
        most = min(WINDOWS, max(WINDOW_STEPS // horizon, WINDOWS // 4))
        cuts = {fold: cut_windows(draws, own, horizon, most) for fold, own in enumerate(folds) if own.any()}
        count = max(len(each.trajectory) for each in cuts.values())
        self.trainings, parts = {}, []
        for fold, windows in cuts.items():
            axes = scaled.fold_axes[fold][: terms.rank]
            others = counted & ~folds[fold] if len(cuts) > 1 else counted
            self.trainings[fold] = Training(scaled, terms, axes, others)
            parts.append(scaled.gather(axes, windows.padded(count)))
        self._windows = [np.stack(each) for each in zip(*parts, strict=True)]  # with the fold in front
        costly = terms.size >= COSTLY_FEATURES and draws.n_experiments >= ENOUGH_EXPERIMENTS
        self._folds = slice(1 if costly else None)
        self.errors: dict[Setting, float] = {}
        self._is_biased: dict[Setting, bool] = {}
        maps = [Setting(each, each) for each in PENALTIES]
        other = [each._replace(continuous=terms.quadratic, anchored=not terms.quadratic) for each in maps]
        self._judge(maps + other if scaled.cutoff is None else [Setting(0, 0)])

    def ranked(self) -> list[Setting]:
        """List the forms and penalties tried, by held-out error. Near ties go to the most constrained."""
        tied = NEAR_TIE * min(self.errors.values())
        return sorted(self.errors, key=lambda each: (max(self.errors[each], tied), each.freedom))

    def descend(self, start: Setting) -> None:
        """Search the two ridge penalties from `start`, one at a time, and record the errors in `errors`.

        Each is varied over its whole range, and then by a decade either way.
        """

        def best_of(pairs: list[tuple[float, float]]) -> Setting:
            """Try these (linear, quadratic) penalties, and return the best of them and `start`."""
            if not self.terms.quadratic:
                pairs = [(linear, linear) for linear, _ in pairs]
            tried = [start, *(start._replace(linear=a, quadratic=b) for a, b in pairs if a <= b)]
            self._judge(tried)
            return min(tried, key=self.errors.__getitem__)

        start = best_of([(start.linear, each) for each in PENALTIES])
        start = best_of([(each, start.quadratic) for each in PENALTIES])
        linear, quadratic = (round(np.log10(each)) for each in start[:2])
        neighbours = (0, 1), (0, -1), (1, 0), (-1, 0)
        best_of([(10.0 ** (linear + i), 10.0 ** (quadratic + j)) for i, j in neighbours])

    def confirm(self) -> None:
        """If the search used only one fold to save time, score its best setting again on all the folds.

        Two heavier penalties are scored beside it, and the best rival of another form if that was close. The
        remaining settings' errors are scaled to keep their order, behind the best.
        """
        if self._folds.stop is None:
            return
        rough, (best, *rest) = self.errors, self.ranked()
        least = max(min(rough.values()), TINY)
        rivals = [each for each in rest if each.form != best.form and rough[each] < CONTENDER * least]
        heavier = [best._replace(linear=by * best.linear, quadratic=by * best.quadratic) for by in (10, 100)]
        self.errors, self._folds = {}, slice(None)
        self._judge([best, *heavier, *rivals[:1]])
        ratio = CONTENDER * min(self.errors.values()) / least
        self.errors = {each: ratio * error for each, error in rough.items()} | self.errors

    def try_conserving(self, most: int = FEW_CONSTRAINTS) -> None:
        """Try a quadratic term that preserves energy, if that takes at most `most` constraints.

        With few of them its penalties are searched like the others, and otherwise it is tried once.
        """
        constraints = (1 + self.terms.n_params) * comb(self.terms.rank + 2, 3)
        start = next(each for each in self.ranked() if each.continuous)._replace(conserving=True)
        if constraints <= FEW_CONSTRAINTS:
            self.descend(start)
        elif constraints <= most:
            self._judge([start])

    def best_in_long_runs(
        self, training: Training, template: LearntDynamics, runs: LongRuns, prefer_bounded: bool
    ) -> tuple[Setting, dict]:
        """Choose the form and penalties in the light of long roll-outs, and give those runs' summary entries.

        Held-out roll-outs are short, and miss a slow instability, such as a limit cycle that repels. So
        promising settings are fitted to `training` and rolled out much further. Each one's held-out error is
        multiplied by the square of the factor by which the mismatch between its statistics and the draws'
        exceeds what is expected. `template` is a model that any setting's weights can be put in.
        """
        first, errors = self.ranked()[0], self.errors
        expected = max(errors[first], TINY) if self._is_biased[first] else CHANCE
        scores: dict[Setting, tuple[float, bool, float]] = {}

        def score(settings: list[Setting]) -> None:
            """Make these settings' long roll-outs side by side, and record their `scores`."""
            weights = np.array([training.weights(each) for each in settings])
            models = replace(template, operators={"weights": weights}, continuous=settings[0].continuous)
            for each, bounded, mismatch in zip(settings, *runs.judge(models), strict=True):
                penalty = UNBOUNDED if prefer_bounded and not bounded else 1
                scores[each] = errors[each] * max(mismatch / expected, 1) ** 2 * penalty, bounded, mismatch

        score([first])
        if prefer_bounded and not scores[first][1]:
            self.try_conserving(MOST_CONSTRAINTS)
        if runs.comparable and scores[first][0] > UNBOUNDED * errors[first]:
            self._judge(Setting(10.0**at, 10.0**at) for at in DAMPING_DECADES.tolist())
        # Penalties too small to matter give one model many times over.
        distinct = {(each.form, f"{errors[each]:.2e}"): each for each in reversed(self.ranked())}
        others = [each for each in distinct.values() if errors[each] <= MOST_GIVEN_UP * errors[first]]
        for batch in _batches(sorted(others, key=errors.__getitem__), self.terms.size * STARTS):
            least = min(scores.values())[0]
            if batch := [each for each in batch if each not in scores and NEAR_TIE * errors[each] < least]:
                score(batch)
        best = min(scores, key=scores.__getitem__)
        return best, runs.figures(*scores[best][1:])

    @np.errstate(over="ignore", invalid="ignore")
    def _judge(self, settings: Iterable[Setting]) -> None:
        """Record in `errors` the held-out roll-out error of each of `settings` that hasn't been tried yet.

        Many settings, and all the folds in use, are rolled out side by side.
        """
        states, p, u, weights = (each[self._folds] for each in self._windows)
        fits = list(self.trainings.values())[self._folds]
        new = [each for each in dict.fromkeys(settings) if each not in self.errors]
        for batch in _batches(new, self.terms.size * weights[:, 0].size):
            operators = np.array([[fit.weights(each) for fit in fits] for each in batch])
            y: Array = np.broadcast_to(states[:, 0], (len(batch), *states[:, 0].shape))
            sums = np.empty((len(batch), weights.shape[1]))
            for step in range(weights.shape[1]):
                y = self.terms.advance(operators, batch[0].continuous, y, p, u[:, step])
                squares = squared_errors(y.mT, states[:, step + 1].mT, weights[:, step], BLOWN_UP)
                sums[:, step] = squares.sum(axis=(1, 2))
            for each, by_step in zip(batch, sums, strict=True):
                self.errors[each] = float(by_step.sum() / weights.sum())
                # From the first step to the second, a squared bias grows fourfold, and noise only twofold.
                first, *later = by_step / np.maximum(weights.sum(axis=(0, 2)), TINY)
                self._is_biased[each] = bool(later and later[0] > 3 * first)


def _batches(settings: list[Setting], values_each: int) -> Iterator[list[Setting]]:
    """Yield groups of settings, all discrete or all continuous in time, that can be rolled out together.

    `values_each` is the number of feature values that one setting needs at a step, which limits a group's
    size.
    """
    for form in (False, True):
        same = [each for each in settings if each.continuous == form]
        yield from (same[some] for some in slices(len(same), max(1, BATCH // values_each)))
