"""Error bands, calibrated on held-out roll-outs.

The error of cell c, t steps after a start, is modelled as profile[c] · sₜ · ε: a spatial pattern, a scale and
a standardised error. sₜ² is a non-negative combination, fitted for each lead time, of a constant, the squared
size of what the basis misses of the start, and that of the prediction. |ε| has the quantiles that were seen
at that lead time.

A forecast *runs away* when it leaves the draws far behind, which shows without the truth. Its error says
nothing about forecasts that don't, so a held-out one counts as a forecast of the mean snapshot. If any did, a
new forecast that runs away has no bounds.
"""

from math import ceil
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy.optimize import nnls

from ppl_rom.rom.basis import Basis
from ppl_rom.rom.subspace.linalg import panels
from ppl_rom.rom.subspace.snapshots import Snapshots
from ppl_rom.rom.validation.longrun import REACH
from ppl_rom.rom.validation.trials import Trials

CELLS = 512  # the most cells on which errors are measured
DIRECTIONS = 24  # principal components of the errors that shape their pattern; the rest count as even
MEMBERS = 512  # least size of the sample that mixes a start's uncertainty with the model's
PERSISTENCE = 0.02  # the weight of the prior in `_fit_variance`, where all the trials together have 1
LEVELS = np.sin(np.linspace(0, np.pi / 2, 64))  # of the quantiles, closer together in the tail
NEGLIGIBLE = 1e-6  # the root of a cell's weight, as a share of the largest
_FILE_DIMS = ("cell", "probe", "lead", ("lead", "feature"), ("lead", "level"), "cell", ())  # field by field


class ErrorModel(NamedTuple):
    """The distribution of a ROM's forecast errors in each of n cells, as measured at G lead times.

    A cell's error is profile[cell] · sₜ · ε, with a scale sₜ that depends on the lead time, the start and the
    forecast, and a standardised error ε whose size has the measured `quantiles`.
    """

    profile: np.ndarray  # (n,), in the state's units
    cells: np.ndarray  # (C,), the indices of the cells that were measured
    leads: np.ndarray  # (G,), rising
    coefficients: np.ndarray  # (G, 3), of the three terms of sₜ²
    quantiles: np.ndarray  # (G, len(LEVELS)), of |ε|
    mean: np.ndarray  # (n,), the mean snapshot less the basis's centre
    reach: np.ndarray  # (): how far from it a forecast runs away; infinite if no held-out one did

    @classmethod
    def calibrate(cls, trials: Trials, forecasts: np.ndarray) -> "ErrorModel":
        """Fit the error distribution to the held-out `forecasts` that `trials.run` gave."""
        subspace, rng = trials.subspace, np.random.default_rng(0)
        size = subspace.snapshots.shape[1]
        cells = np.sort(rng.choice(size, min(CELLS, size), replace=False))
        mean, _, largest = subspace.spread()
        with np.errstate(over="ignore", invalid="ignore"):
            within = np.linalg.norm(forecasts - mean, axis=-1) < REACH * largest
        within[:, 0] = True  # the starts
        any_ran_away = trials.weights[~within[:, 1:]].any()
        reach = np.array(REACH * largest if any_ran_away else np.inf)
        forecasts = np.where(within[..., None], forecasts, mean)
        errors = trials.states - forecasts
        unseen = _unseen_pattern(subspace.snapshots)
        profile = _profile(trials, errors, forecasts, unseen)
        at_cells = subspace.lift(np.eye(subspace.size), cells)

        def standardised(at: int) -> np.ndarray:
            """Give the errors (windows, measured cells) at time index `at`, divided by each cell's scale.

            Of the part outside the subspace only the size is known, so random noise stands in for it.
            """
            noise = rng.standard_normal((len(errors), len(cells)))
            outside = np.sqrt(trials.outside[:, at, None]) * unseen[cells] * noise
            return (errors[:, at] @ at_cells + outside) / profile[cells]

        features = _features(np.square(standardised(0)).mean(axis=1), forecasts[:, 1:])
        # Blocks of one record needn't resemble each other, as experiments do, so they make a single fold.
        folds = trials.folds if subspace.snapshots.draws.n_experiments > 1 else np.zeros_like(trials.folds)
        coefficients, quantiles = [], []
        for lead, weights in enumerate(trials.weights.T):
            gaps = np.abs(standardised(1 + lead))
            sample = features[:, lead], np.square(gaps).mean(axis=1), weights
            scores = gaps / _root(_cross_fitted(*sample, folds))[:, None]
            coefficients.append(_fit_variance(*sample))
            quantiles.append(_weighted_quantiles(scores[weights > 0], weights[weights > 0]))
        profile, mean = map(subspace.snapshots.geometry.directions, (profile, subspace.lift(mean[None])[0]))
        return cls(profile, cells, trials.leads, np.array(coefficients), np.array(quantiles), mean, reach)

    def band(self, basis: Basis, starts: np.ndarray, paths: np.ndarray, prob: float) -> np.ndarray:
        """Give the lower end, the median and the upper end (3, steps, n) of a band of probability `prob`.

        It pools M equally likely `starts` (M, n), whose reduced forecasts are `paths` (M, steps, k).
        """
        projected = basis.encode(starts) @ basis.modes[:, self.cells] + basis.center[self.cells]
        left_out = starts[:, self.cells] - projected
        features = _features(np.square(left_out / self.profile[self.cells]).mean(axis=1), paths)
        count, steps, _ = paths.shape
        within = np.linalg.norm(paths - basis.encoder @ self.mean, axis=-1) < self.reach
        members = np.tile(np.arange(count), ceil(MEMBERS / count))
        # Evenly spread draws of ε, the same in every cell, so that the bands are as smooth as the states.
        midpoints = np.linspace(-1, 1, 2 * len(members) + 1)[1::2]
        spread = np.random.default_rng(0).permutation(midpoints)
        bands = np.empty((3, steps, len(self.profile)))
        for step in range(steps):
            scale, quantiles = self._at(step + 1, features[:, step])
            if count == 1:
                half = scale * np.interp(prob, LEVELS, quantiles) * self.profile
                center = basis.decode(paths[0, step])
                bands[:, step] = center - half, center, center + half
                if not within[0, step]:
                    bands[::2, step] = [[-np.inf], [np.inf]]
                continue
            noise = scale[members] * np.sign(spread) * np.interp(np.abs(spread), LEVELS, quantiles)
            noise[~within[members, step]] = np.inf
            for columns in panels(len(members), len(self.profile)):
                states = basis.modes[:, columns].T @ paths[:, step].T + basis.center[columns, None]
                sample = states[:, members] + np.outer(self.profile[columns], noise)
                bands[1, step, columns] = np.median(states, axis=1)
                bands[::2, step, columns] = _central(sample, prob)
        return bands

    def _at(self, lead: int, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give M forecasts' error scales (M,), and the standardised error's quantiles, `lead` steps ahead.

        Variances are interpolated between the calibrated lead times, and past the last one they grow with the
        square of time. The quantiles are those of the nearest calibrated lead time.
        """
        variances, last = features @ self.coefficients.T, self.leads[-1]
        if lead >= last:
            half = int(np.searchsorted(self.leads, last / 2, "right")) - 1
            then, before = (self.leads[half], variances[:, half]) if half >= 0 else (0, 0)
            final = variances[:, -1]
            growth = np.maximum(final - before, 0) / (last**2 - then**2)
            return _root(final + growth * (lead**2 - last**2)), self.quantiles[-1]
        below = int(np.searchsorted(self.leads, lead, "right")) - 1
        share = (lead - self.leads[below]) / (self.leads[below + 1] - self.leads[below])
        scale = _root(variances[:, below : below + 2] @ [1 - share, share])
        return scale, self.quantiles[below + round(share)]

    def to_dataset(self) -> xr.Dataset:
        return xr.Dataset(dict(zip(self._fields, map(xr.Variable, _FILE_DIMS, self), strict=True)))

    @classmethod
    def from_dataset(cls, saved: xr.Dataset) -> "ErrorModel":
        return cls(*(saved[name].values for name in cls._fields))


def _features(left_out: np.ndarray, forecasts: np.ndarray) -> np.ndarray:
    """Stack the three predictors (B, G, 3) of the error variance of B forecasts at G lead times.

    They are a constant, the squared size `left_out` (B,) of what the basis misses of the start, and the
    forecast's squared norm.
    """
    sizes = np.vecdot(forecasts, forecasts)
    return np.stack(np.broadcast_arrays(1.0, left_out[:, None], sizes), axis=-1)


def _fit_variance(features: np.ndarray, squares: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fit coefficients c ≥ 0 such that ``features @ c`` predicts the squared errors `squares`, in ratio.

    It is a gamma regression, by reweighted least squares. The second feature is what the basis misses of a
    forecast's start. Where that is too small to tell, a weak prior has it persist, with a coefficient of one.
    """
    if not weights @ squares:
        return np.array([1.0, 0, 0])
    weights = weights / weights.sum()
    typical, means = weights @ squares, weights @ features
    units = np.array([typical, 1, typical / (means[2] or 1)])  # of the coefficients
    features, squares = features * units / typical, squares / typical
    rows, targets = np.vstack([features, [0, 1, 0]]), np.append(squares, 1)  # the last row is the prior
    fitted, roots = np.array([0.5, 0, 0.5]), np.full(len(rows), PERSISTENCE)
    for _ in range(10):
        roots[:-1] = np.sqrt(weights) / (features @ fitted)
        fitted = (fitted + nnls(roots[:, None] * rows, roots * targets)[0]) / 2
    return fitted * units


def _cross_fitted(
    features: np.ndarray, squares: np.ndarray, weights: np.ndarray, folds: np.ndarray
) -> np.ndarray:
    """Predict each roll-out's error variance by a regression that leaves out its cross-validation fold.

    Errors that are standardised by these variances then show the regression's own error too.
    """
    variances = np.empty(len(squares))
    for fold in np.unique(folds):
        others = weights * (folds != fold)
        fitted = _fit_variance(features, squares, others if others @ squares else weights)
        variances[folds == fold] = features[folds == fold] @ fitted
    return variances


def _unseen_pattern(snapshots: Snapshots) -> np.ndarray:
    """Spread an error of norm one, whose pattern isn't known, evenly over the cells of the scaled state.

    A cell of negligible weight, as at a pole, would then get a huge error in its own units. So in those units
    it gets the same as its variable's heaviest cell.
    """
    pattern, stretch = np.ones(snapshots.shape[1]), snapshots.geometry.stretch
    for field in snapshots.layout.fields.values():
        if stretch is not None:
            pattern[field.columns] = stretch[field.columns] / stretch[field.columns].max()
    return np.where(pattern < NEGLIGIBLE, pattern, 1) / np.sqrt(len(pattern))


def _profile(trials: Trials, errors: np.ndarray, forecasts: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """Give the spatial pattern (n,) of the held-out errors: each cell's root mean square, in scaled units.

    Each error is first divided by its expected size. What the leading principal components leave out is
    spread over the cells in the pattern `unseen`.
    """
    subspace, size = trials.subspace, len(unseen)
    squares = np.square(errors).sum(axis=-1) + trials.outside
    features = _features(squares[:, 0], forecasts[:, 1:])
    shares = np.zeros_like(squares)  # the starts get none
    for lead, weights in enumerate(trials.weights.T):
        terms = features[:, lead]
        expected = terms @ _fit_variance(terms, squares[:, 1 + lead], weights)
        shares[:, 1 + lead] = weights / _root(expected) ** 2
    errors = errors.reshape(-1, subspace.size)
    values, axes = np.linalg.eigh((errors.T * shares.ravel()) @ errors)
    values = np.maximum(values, 0)
    leading = (axes * np.sqrt(values)).T[-DIRECTIONS:]
    shaped = [np.square(subspace.lift(leading, part)).sum(axis=0) for part in panels(len(leading), size)]
    even = values[:-DIRECTIONS].sum() + np.vdot(shares, trials.outside) + 1e-6 * values.sum()
    return np.sqrt(np.concatenate(shaped) + (even or 1) * unseen**2)


def _weighted_quantiles(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Give the quantiles at `LEVELS` of all entries of the matrix `scores`, each with its row's weight.

    On 128 x 512 scores this takes 2 ms, and `np.quantile` with weights takes 3 ms.
    """
    order = np.argsort(scores, axis=None)
    cumulative = np.cumsum(weights[order // scores.shape[1]])
    at = np.searchsorted(cumulative, LEVELS * cumulative[-1]).clip(max=len(order) - 1)
    return scores.ravel()[order[at]]


def _central(sample: np.ndarray, prob: float) -> np.ndarray:
    """Give the two ends (2, cells) of the central interval of probability `prob` in each row of `sample`.

    A value that isn't finite, from a forecast that diverged, widens both ends.
    """
    tail, finite = (1 - prob) / 2, np.isfinite(sample)
    if finite.all():
        return np.quantile(sample, [tail, 1 - tail], axis=1, method="hazen")
    lower = np.quantile(np.where(finite, sample, -np.inf), tail, axis=1, method="lower")
    upper = np.quantile(np.where(finite, sample, np.inf), 1 - tail, axis=1, method="higher")
    return np.stack([lower, upper])


def _root(variance: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(variance, 1e-280))
