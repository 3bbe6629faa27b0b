"""Tests of whether recomputed sites equal stored ones, up to rounding.

Where a site's values weren't stored, a sketch stands in: a checksum of a few numbers that tolerates rounding.
"""

import numpy as np

from ppl_rom.program.jaxpr.fingerprint import chirp

_PROJECTIONS = 7


def sketch(values: np.ndarray) -> np.ndarray:
    """Make a numerical checksum of an array: its norm, its norm about the mean, and fixed projections.

    NaN and inf count as 0.
    """
    entries = _entries(values)
    weighted = entries * chirp(entries.size)
    projections = [weighted[start::_PROJECTIONS].sum() for start in range(_PROJECTIONS)]
    return np.array([*_sizes(entries), *projections])


def reproduces(values: np.ndarray, expected: np.ndarray, dtype: np.dtype | str) -> bool:
    """Tell whether `values` match, up to rounding, the checksum `expected` of an array of `dtype`.

    The checksum is one that `sketch` made.
    """
    tolerance = _tolerance(expected[0], expected[1], dtype, values.dtype)
    return bool(np.linalg.norm(sketch(values) - expected) <= tolerance)


def differing(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return a mask (N,) of the draws, in two arrays (N, *shape), that differ by more than rounding."""
    differs = (found != expected).any(axis=tuple(range(1, found.ndim)))
    for at in np.flatnonzero(differs):
        entries = _entries(expected[at])
        tolerance = _tolerance(*_sizes(entries), found.dtype, expected.dtype)
        differs[at] = np.linalg.norm(_entries(found[at]) - entries) > tolerance
    return differs


def _entries(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0).astype(np.float64).ravel()


def _sizes(entries: np.ndarray) -> tuple[float, float]:
    """Return the norm of a vector, and its norm about the mean."""
    spread = entries.std() * entries.size**0.5 if entries.size else 0
    return float(np.linalg.norm(entries)), float(spread)


def _tolerance(norm: float, spread: float, *dtypes: np.dtype | str) -> float:
    """Return how far rounding may move an array of that `norm`, and of that `spread` about its mean."""
    floats = [dtype for dtype in dtypes if np.dtype(dtype).kind == "f"]
    eps = max((float(np.finfo(dtype).eps) for dtype in floats), default=0)
    return max(eps**0.5, 1e-6) * spread + 100 * eps * norm
