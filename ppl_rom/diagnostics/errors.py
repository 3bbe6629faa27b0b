"""Error figures of reduced models, from arrays."""

import numpy as np
from scipy import sparse


def relative_error(
    squared_errors: np.ndarray, squared_norms: np.ndarray, weights: np.ndarray, clusters: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The relative error √(E‖x - x̃‖² / E‖x‖²) of P weighted trajectories, and its standard error.

    `squared_errors` is (P, ...), and the others are (P,). Trajectories in different `clusters` are
    independent. The standard error is the delta method's, and NaN with one cluster.
    """
    labels, cluster = np.unique(clusters, return_inverse=True)
    totals = sparse.csc_array((weights, cluster, np.arange(len(cluster) + 1)))
    errors, norms = totals @ squared_errors, totals @ squared_norms
    with np.errstate(all="ignore"):  # one cluster, no error, or a roll-out that blew up
        ratio = errors.sum(axis=0) / norms.sum()
        scatter = np.square(errors - np.multiply.outer(norms, ratio)).sum(axis=0)
        deviation = np.sqrt(scatter * len(labels) / (len(labels) - 1)) / norms.sum()
        standard_error = np.where(ratio > 0, deviation / (2 * np.sqrt(ratio)), 0)
    return np.sqrt(ratio), standard_error if len(labels) > 1 else np.full_like(ratio, np.nan)


def lemma_1_constant(operator_norm: float, n_times: int) -> float:
    """The factor c by which the one-step errors of a linear model u bound the error of its roll-out x̃.

    For T = `n_times` snapshots, ‖x - x̃‖² ≤ c Σₜ ‖xₜ - u xₜ₋₁‖² (Héas and Herzet, Lemma 1), with
    c = maxₜ Σₖ (1 + 4 (k - 1)) ‖u‖^(2 (k - t)), over 2 ≤ t ≤ k ≤ T.
    """
    growth, tail, largest = operator_norm**2, 0.0, 0.0
    for time in range(n_times, 1, -1):
        tail = 1 + 4 * (time - 1) + growth * tail
        largest = max(largest, tail)
    return largest
