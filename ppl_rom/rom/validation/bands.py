"""Error bands, calibrated on held-out roll-outs.

The error of cell c, t steps after a start, is modelled as  profile[c] · sₜ · ε.  sₜ² is a non-negative
combination, fitted for each lead time, of a constant, the squared size of what the basis misses of the start,
and that of the prediction. |ε| has the quantiles that were seen at that lead.

A forecast *runs away* when it leaves the draws far behind, which shows without the truth. Its error says
nothing about forecasts that don't, so a held-out one counts as a forecast of the mean snapshot. If any did, a
new forecast that runs away has no bounds.
"""

from dataclasses import dataclass, fields

import numpy as np
import xarray as xr
from scipy.optimize import nnls

from ppl_rom.rom.basis import Basis
from ppl_rom.rom.opinf.training import extent
from ppl_rom.rom.subspace.linalg import panels, squared_lengths
from ppl_rom.rom.validation.longrun import REACH
from ppl_rom.rom.validation.trials import Outcome, Trials

CELLS = 512  # on which errors are measured
DIRECTIONS = 24  # of the errors, that shape the profile; the rest count as even
MEMBERS = 512  # least size of the sample that mixes a start's uncertainty with the model's
PERSISTENCE = 0.02  # the weight of the prior in `_fit_variance`, where all the trials together have 1
LEVELS = np.sin(np.linspace(0, np.pi / 2, 64))  # of the quantiles, closer together in the tail
_DIMS = {
    "profile": ("cell",),
    "cells": ("probe",),
    "leads": ("lead",),
    "coefficients": ("lead", "feature"),
    "quantiles": ("lead", "level"),
    "mean": ("cell",),
    "reach": (),
}


@dataclass(frozen=True)
class ErrorModel:
    profile: np.ndarray  # (n,), in the state's units
    cells: np.ndarray  # (C,), indices
    leads: np.ndarray  # (G,), rising
    coefficients: np.ndarray  # (G, 3)
    quantiles: np.ndarray  # (G, len(LEVELS)), of |ε|
    mean: np.ndarray  # (n,), the mean snapshot less the basis's centre
    reach: np.ndarray  # (): how far from it a forecast runs away; infinite if no held-out one did

    @classmethod
    def calibrate(cls, trials: Trials, outcome: Outcome) -> "ErrorModel":
        subspace, rng = trials.subspace, np.random.default_rng(0)
        size = subspace.snapshots.shape[1]
        cells = np.sort(rng.choice(size, min(CELLS, size), replace=False))
        outcome, mean, reach = _without_runaways(trials, outcome)
        errors, reduced, profile = outcome.errors, outcome.reduced, _profile(trials, outcome)
        at_cells = subspace.lift(np.eye(subspace.size), cells)

        def standardised(coordinates: np.ndarray, rows: np.ndarray) -> np.ndarray:
            """At the cells. Only the size of what lies outside the subspace is known."""
            outside = np.sqrt(subspace.outside[rows, None] / size) * rng.standard_normal(
                (len(rows), len(cells))
            )
            return (coordinates @ at_cells + outside) / profile[cells]

        features = _features(np.square(standardised(outcome.left_out, trials.rows)).mean(axis=1), reduced)
        # Blocks of one record needn't resemble each other, as experiments do, so they make a single fold.
        folds = trials.folds * (subspace.snapshots.draws.n_experiments > 1)
        coefficients, quantiles = [], []
        for lead, weights in enumerate(trials.weights.T):
            gaps = np.abs(standardised(errors[:, lead], trials.later[:, lead]))
            sample = features[:, lead], np.square(gaps).mean(axis=1), weights
            scores = gaps / _root(_cross_fitted(*sample, folds))[:, None]
            coefficients.append(_fit_variance(*sample))
            quantiles.append(_weighted_quantiles(scores[weights > 0], weights[weights > 0]))
        profile, mean = map(subspace.snapshots.geometry.directions, (profile, subspace.lift(mean[None])[0]))
        return cls(profile, cells, trials.leads, np.array(coefficients), np.array(quantiles), mean, reach)

    def band(self, basis: Basis, starts: np.ndarray, paths: np.ndarray, prob: float) -> np.ndarray:
        """(3, steps, n): lower, median and upper, for M equally likely starts (M, n) and their paths."""
        left_out = (starts - basis.center)[:, self.cells] - basis.encode(starts) @ basis.modes[:, self.cells]
        features = _features(np.square(left_out / self.profile[self.cells]).mean(axis=1), paths)
        count, steps, _ = paths.shape
        within = np.linalg.norm(paths - basis.encoder @ self.mean, axis=-1) < self.reach
        members = np.tile(np.arange(count), -(-MEMBERS // count))
        # Evenly spread draws of ε, the same in every cell, so that the bands are as smooth as the states.
        spread = np.random.default_rng(0).permutation((2 * np.arange(len(members)) + 1) / len(members) - 1)
        bands = np.empty((3, steps, len(self.profile)))
        for step in range(steps):
            scale, quantiles = self._at(step + 1, features[:, step])
            if count == 1:
                half = scale * np.interp(prob, LEVELS, quantiles) * self.profile
                bands[1, step] = center = basis.decode(paths[0, step])
                bands[::2, step] = (
                    [center - half, center + half] if within[0, step] else [[-np.inf], [np.inf]]
                )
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
        """sₜ (M,) and the quantiles of |ε|. Past the last lead, sₜ² goes on growing with t²."""
        variances, last = features @ self.coefficients.T, self.leads[-1]
        if lead >= last:
            half = int(np.searchsorted(self.leads, last / 2, "right")) - 1
            then, before = (self.leads[half], variances[:, half]) if half >= 0 else (0, 0)
            growth = np.maximum(variances[:, -1] - before, 0) / (last**2 - then**2)
            return _root(variances[:, -1] + growth * (lead**2 - last**2)), self.quantiles[-1]
        below = int(np.searchsorted(self.leads, lead, "right")) - 1
        share = (lead - self.leads[below]) / (self.leads[below + 1] - self.leads[below])
        scale = _root(variances[:, below : below + 2] @ [1 - share, share])
        return scale, self.quantiles[below + round(share)]

    def to_dataset(self) -> xr.Dataset:
        return xr.Dataset({each.name: (_DIMS[each.name], getattr(self, each.name)) for each in fields(self)})

    @classmethod
    def from_dataset(cls, saved: xr.Dataset) -> "ErrorModel":
        return cls(**{name: saved[name].values for name in _DIMS})


def _without_runaways(trials: Trials, outcome: Outcome) -> tuple[Outcome, np.ndarray, np.ndarray]:
    """With the mean snapshot for each forecast that ran away; that mean (l,); and `ErrorModel.reach`."""
    subspace = trials.subspace
    mean, scale, farthest = extent(subspace, centred=True)
    truth, reach = subspace.coordinates[trials.later], REACH * scale * farthest
    with np.errstate(over="ignore", invalid="ignore"):
        within = np.linalg.norm(truth - outcome.errors - mean, axis=-1, keepdims=True) < reach
    size = np.linalg.norm(mean) * np.eye(1, outcome.reduced.shape[-1])  # only its length is used
    reduced, errors = np.where(within, outcome.reduced, size), np.where(within, outcome.errors, truth - mean)
    ran_away = trials.weights[~within[..., 0]].any()
    return Outcome(outcome.left_out, reduced, errors), mean, np.array(reach if ran_away else np.inf)


def _features(left_out: np.ndarray, reduced: np.ndarray) -> np.ndarray:
    """(B, G, 3), from the starts' squared residuals (B,) and the predictions (B, G, k)."""
    return np.stack(np.broadcast_arrays(1.0, left_out[:, None], np.square(reduced).sum(axis=-1)), axis=-1)


def _fit_variance(features: np.ndarray, squares: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Non-negative c with squares ≈ features c in ratio: a gamma regression, by reweighted least squares.

    Where the starts' residuals are too small to tell, a weak prior has them persist as they are.
    """
    if not weights @ squares:
        return np.array([1.0, 0, 0])
    weights = weights / weights.sum()
    typical, means = weights @ squares, weights @ features
    units = np.array([typical, 1, typical / (means[2] or 1)])  # of the coefficients
    features, squares = features * units / typical, squares / typical
    fitted, prior = np.array([0.5, 0, 0.5]), np.array([0, PERSISTENCE, 0])
    for _ in range(10):
        roots = np.sqrt(weights) / (features @ fitted)
        rows, targets = np.vstack([roots[:, None] * features, prior]), np.append(roots * squares, PERSISTENCE)
        fitted = (fitted + nnls(rows, targets)[0]) / 2
    return fitted * units


def _cross_fitted(
    features: np.ndarray, squares: np.ndarray, weights: np.ndarray, folds: np.ndarray
) -> np.ndarray:
    """Each window's variance by a fit without its fold, or the quantiles would hide that fit's own error."""
    variances = np.empty(len(squares))
    for fold in np.unique(folds):
        others = weights * (folds != fold)
        fitted = _fit_variance(features, squares, others if others @ squares else weights)
        variances[folds == fold] = features[folds == fold] @ fitted
    return variances


def _profile(trials: Trials, outcome: Outcome) -> np.ndarray:
    """(n,): each working cell's root-mean-square error, with all errors brought to one expected size."""
    subspace, size = trials.subspace, trials.subspace.snapshots.shape[1]
    outside, weights = subspace.outside[trials.later], trials.weights
    features = _features(squared_lengths(outcome.left_out) + subspace.outside[trials.rows], outcome.reduced)
    by_lead = (
        each.swapaxes(0, 1) for each in (features, np.square(outcome.errors).sum(-1) + outside, weights)
    )
    expected = np.stack(
        [own @ _fit_variance(own, *rest) for own, *rest in zip(*by_lead, strict=True)], axis=1
    )
    errors, shares = outcome.errors.reshape(-1, subspace.size), (weights / _root(expected) ** 2).ravel()
    values, axes = np.linalg.eigh((errors.T * shares) @ errors)
    values = np.maximum(values, 0)
    leading = (axes * np.sqrt(values)).T[-DIRECTIONS:]
    squares = [np.square(subspace.lift(leading, part)).sum(axis=0) for part in panels(len(leading), size)]
    even = values[:-DIRECTIONS].sum() + shares @ outside.ravel() + 1e-6 * values.sum()
    return np.sqrt(np.concatenate(squares) + (even or 1) / size)


def _weighted_quantiles(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of scores (W, C) with a weight for each row."""
    order = np.argsort(scores, axis=None)
    cumulative = np.cumsum(weights[order // scores.shape[1]])
    at = np.searchsorted(cumulative, LEVELS * cumulative[-1]).clip(max=len(order) - 1)
    return scores.ravel()[order[at]]


def _central(sample: np.ndarray, prob: float) -> np.ndarray:
    """(2, cells): the ends of each row's central interval. A member that ran away counts against both."""
    tail = (1 - prob) / 2
    if np.isfinite(sample).all():
        return np.quantile(sample, [tail, 1 - tail], axis=1, method="hazen")
    lower = np.quantile(np.where(np.isfinite(sample), sample, -np.inf), tail, axis=1, method="lower")
    upper = np.quantile(np.where(np.isfinite(sample), sample, np.inf), 1 - tail, axis=1, method="higher")
    return np.stack([lower, upper])


def _root(variance: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(variance, 1e-280))
