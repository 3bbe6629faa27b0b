"""Importance weights. Every function takes log weights along the last axis and works in float64."""

import warnings

import numpy as np
from numpy.typing import ArrayLike

from ppl_rom.types import SameArray, Scalar

GOOD_SHARE = 0.3  # of the draws: the ESS of a proposal that covers its target


def log_mean_weight(log_weights: ArrayLike) -> np.ndarray:
    """Return the log of the mean weight. With w = target / proposal, it estimates the log evidence."""
    log_weights = np.asarray(log_weights, np.float64)
    return np.logaddexp.reduce(log_weights, axis=-1) - np.log(log_weights.shape[-1])


def normalise(log_weights: ArrayLike) -> np.ndarray:
    """Turn log weights into weights that sum to one. At least one log weight must be finite."""
    log_weights = np.asarray(log_weights, np.float64)
    weights = np.exp(log_weights - log_weights.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def weight_ess(log_weights: ArrayLike) -> np.ndarray:
    """Return Kish's effective sample size, (Σw)² / Σw²."""
    return 1 / np.square(normalise(log_weights)).sum(axis=-1)


def variance_diagnostic(log_weights: ArrayLike) -> float:
    """Return ½ Var(log w), which tends to KL(proposal ‖ target) as the two meet; inf if any weight is 0."""
    log_weights = np.asarray(log_weights, np.float64)
    if len(log_weights) < 2 or not np.isfinite(log_weights).all():
        return np.inf
    return float(log_weights.var(ddof=1) / 2)


def log_mean_error(log_weights: ArrayLike) -> float:
    """Return the standard error of `log_mean_weight` over independent draws: √(1/ESS - 1/N)."""
    return float(np.sqrt(max(float(1 / weight_ess(log_weights)) - 1 / np.size(log_weights), 0)))


def pareto_k(log_weights: ArrayLike) -> float:
    """Return the shape k of a generalised Pareto fit to the largest weights, as in Pareto-smoothed sampling.

    Above 0.5 the weights' variance is infinite, and above 0.7 they are of no use.
    NaN where there is no tail to fit: under 25 weights, or ties among the largest.
    """
    from ppl_rom.internals.of_numpyro import pareto_shape  # ArviZ's would cost a second to import

    log_weights = np.asarray(log_weights, np.float64)
    tail = np.sort(log_weights)[-len(log_weights) // 5 :]
    if len(log_weights) < 25 or len(np.unique(tail)) < 5:
        return np.nan
    with warnings.catch_warnings(action="ignore"):
        return pareto_shape(log_weights)


def well_covered(log_weights: ArrayLike, largest_k: float, thin: int = 1) -> bool:
    """True if importance weights show that a proposal covers its target.

    Their ESS must be high for one draw in `thin`, and either their Pareto k is under `largest_k` or no single
    weight is large.
    """
    count = np.size(log_weights)
    # A longer run has seen further into the tail, so its largest weight may hold a larger share.
    harmless = normalise(log_weights).max() < max(3 / count, np.sqrt(thin) / 500)
    light_tail = harmless or pareto_k(log_weights) < largest_k
    return bool(weight_ess(log_weights) > GOOD_SHARE * count / thin and light_tail)


def resample(rng: np.random.Generator, log_weights: ArrayLike, count: int) -> np.ndarray:
    """Systematic resampling: `count` indices, in order, so that copies stay side by side.

    Autocorrelation-based ESS then sees the copies, which a shuffle would hide.
    """
    return pick(normalise(log_weights), (rng.random() + np.arange(count)) / count)


def pick(weights: SameArray, levels: Scalar) -> SameArray:
    """Find the indices at which the cumulative share of `weights` (N,) passes `levels` in [0, 1)."""
    xp, cumulative = weights.__array_namespace__(), weights.cumsum()
    if np.ndim(levels) == 0:  # in JAX a search is a loop, which is slow for one level among a few weights
        return xp.sum(cumulative[:-1] <= levels * cumulative[-1])
    return xp.searchsorted(cumulative, levels * cumulative[-1], side="right").clip(max=len(weights) - 1)
