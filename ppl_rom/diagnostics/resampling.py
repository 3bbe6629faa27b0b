"""Batches of consecutive draws, and bootstrap counts of them."""

import numpy as np


def draw_batches(experiment: np.ndarray, most: int) -> np.ndarray:
    """Cut each experiment's draws into at most `most` consecutive batches, and number them, (P,).

    `experiment` (P,) is each draw's experiment, and all have equally many draws. Neighbouring draws of a
    chain, and copies of a particle, depend on each other. Batches hardly do.
    """
    order = np.argsort(experiment, kind="stable").reshape(experiment.max() + 1, -1)
    count, batches = order.shape[1], np.empty_like(experiment)
    batches[order] = np.arange(count) * min(most, count) // count
    return batches


def bootstrap_weights(rng: np.random.Generator, weights: np.ndarray, replicates: int) -> np.ndarray:
    """Draw bootstrap factors (replicates, U) for U independent units, which keep their total weight.

    Of the m units that have weight, m - 1 are picked, since picking m understates variances by (m - 1) / m.
    """
    live = weights > 0
    counts = np.zeros((replicates, len(weights)))
    counts[:, live] = rng.multinomial(max(int(live.sum()) - 1, 1), live[live] / live.sum(), replicates)
    return counts * (weights.sum() / (counts @ weights))[:, None]


def jackknife_error(left_out: np.ndarray) -> np.ndarray:
    """The jackknife standard error of a figure, from its values (m, ...) without each of m batches."""
    return np.sqrt((len(left_out) - 1) * left_out.var(axis=0))
