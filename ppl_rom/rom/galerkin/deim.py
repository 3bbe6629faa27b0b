"""Discrete empirical interpolation (Q-DEIM), which rebuilds a field from its values at a few cells."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

_GRAM_FLOOR = 1e-7  # singular values below this share of the largest are lost in a Gram matrix


class Interpolant(NamedTuple):
    """A field of n cells is approximated from m of them, as ``field[cells] @ lift``."""

    cells: np.ndarray  # (m,)
    lift: np.ndarray  # (m, n)


def leading_modes(samples: np.ndarray, most: int, rounding: float) -> np.ndarray:
    """Find up to `most` POD modes (m, n) of samples (N, n), leaving out any below the relative `rounding`."""
    energies, mixtures = np.linalg.eigh(samples @ samples.T)
    resolved = energies > max(_GRAM_FLOOR, 4 * rounding) ** 2 * energies[-1]
    scaled = mixtures[:, resolved] / np.sqrt(energies[resolved])
    return scaled.T[::-1][:most] @ samples


def interpolate(modes: np.ndarray) -> Interpolant:
    """Make the interpolant that is exact on the span of `modes` (m, n), at their first m QR pivots."""
    _, pivots = linalg.qr(modes, mode="r", pivoting=True, check_finite=False)
    cells = np.sort(pivots[: len(modes)]).astype(int)
    return Interpolant(cells, np.linalg.inv(modes[:, cells]) @ modes)
