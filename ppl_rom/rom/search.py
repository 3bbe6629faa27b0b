"""Choosing a learnt model's form and ridge penalties by roll-outs on held-out folds."""

from collections.abc import Iterable, Iterator
from math import comb

import numpy as np

from ppl_rom.rom.folds import step_folds
from ppl_rom.rom.longrun import BLOWN_UP
from ppl_rom.rom.terms import Terms
from ppl_rom.rom.training import Scaled, Setting, Training
from ppl_rom.rom.windows import counted_steps, cut_windows

DECADES = range(-16, 3)  # of the penalties
FIRST_DECADES = range(-16, 1, 2)
WINDOWS, WINDOW_STEPS = 64, 512  # a fold is judged on at most so many roll-outs, and about so many steps
NEAR_TIE = 1.01  # of squared errors
FEW_CONSTRAINTS, MOST_CONSTRAINTS = 120, 1600  # of an energy-preserving fit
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
        forms = (False, True) if self.terms.quadratic else (False,)
        self.judge(Setting(10.0**at, 10.0**at, form) for form in forms for at in FIRST_DECADES)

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

    def judge(self, settings: Iterable[Setting]) -> None:
        new = [each for each in dict.fromkeys(settings) if each not in self.errors]
        for batch in batches(new, self.terms.size * self._weights[:, 0].size):
            self.errors |= zip(batch, self._roll_out(batch).tolist(), strict=True)

    def _roll_out(self, settings: list[Setting]) -> np.ndarray:
        weights = np.array([[fit.weights(each) for fit in self._judged] for each in settings])
        y = np.broadcast_to(self._states[:, 0], (len(settings), *self._states[:, 0].shape))
        errors = np.zeros(len(settings))
        with np.errstate(over="ignore", invalid="ignore"):
            for step in range(self._weights.shape[1]):
                y = self.terms.advance(weights, settings[0].continuous, y, self._p, self._u[:, step])
                squares = np.fmin(np.square(y - self._states[:, step + 1]).sum(axis=-2), BLOWN_UP)
                errors += squares.reshape(len(settings), -1) @ self._weights[:, step].ravel()
        return errors


def batches(settings: list[Setting], values_each: int) -> Iterator[list[Setting]]:
    """Groups of one form, whose roll-outs can run side by side."""
    size = max(1, BATCH // values_each)
    for form in (False, True):
        same = [each for each in settings if each.continuous == form]
        yield from (same[start : start + size] for start in range(0, len(same), size))
