"""Bounding the cost of a weighted average, by taking it over a sample of its terms."""

import numpy as np

from ppl_rom.diagnostics.weights import resample


def subsample(items: np.ndarray, weights: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Pick at most `most` distinct items by weight, spread evenly along their order (systematic resampling).

    Returns them with new weights, which have the same sum as the old ones. The seed is fixed.
    """
    items, weights = items[weights > 0], weights[weights > 0]
    if len(items) <= most:
        return items, weights
    drawn = resample(np.random.default_rng(0), np.log(weights), most)
    picks, counts = np.unique(drawn, return_counts=True)
    return items[picks], counts * weights.sum() / most
