"""Bounding the cost of a weighted average."""

import numpy as np

from ppl_rom.diagnostics.weights import resample


def subsample(items: np.ndarray, weights: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """At most `most` distinct items, spread evenly along their order, with weights of the same sum."""
    items, weights = items[weights > 0], weights[weights > 0]
    if len(items) <= most:
        return items, weights
    picks, counts = np.unique(resample(np.random.default_rng(0), np.log(weights), most), return_counts=True)
    return items[picks], counts * weights.sum() / most
