"""Importance weights. Every function takes log weights along the last axis and works in float64."""

import numpy as np
from numpy.typing import ArrayLike


def log_mean_weight(log_weights: ArrayLike) -> np.ndarray:
    """log(mean w): the log evidence, when w = target / proposal."""
    log_weights = np.asarray(log_weights, np.float64)
    return np.logaddexp.reduce(log_weights, axis=-1) - np.log(log_weights.shape[-1])


def normalise(log_weights: ArrayLike) -> np.ndarray:
    """Weights that sum to one. At least one log weight must be finite."""
    log_weights = np.asarray(log_weights, np.float64)
    weights = np.exp(log_weights - log_weights.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def weight_ess(log_weights: ArrayLike) -> np.ndarray:
    """Kish's effective sample size, (Σw)² / Σw²."""
    return 1 / np.square(normalise(log_weights)).sum(axis=-1)


def variance_diagnostic(log_weights: ArrayLike) -> float:
    """½ Var(log w), which tends to KL(proposal ‖ target) as the two meet. Infinite if any weight is zero."""
    log_weights = np.asarray(log_weights, np.float64)
    return float(log_weights.var(ddof=1) / 2) if np.isfinite(log_weights).all() else np.inf


def resample(rng: np.random.Generator, log_weights: ArrayLike, count: int) -> np.ndarray:
    """Systematic resampling: `count` indices, in order, so that copies stay side by side.

    Autocorrelation-based ESS then sees the copies, which a shuffle would hide.
    """
    cumulative = np.cumsum(normalise(log_weights))
    return np.searchsorted(cumulative / cumulative[-1], (rng.random() + np.arange(count)) / count, "right")
