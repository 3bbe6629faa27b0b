"""Q-DEIM: a field from its values at a few cells, given samples of the field."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

_GRAM_FLOOR = 1e-7  # singular values below this share of the largest are lost in a Gram matrix


class Interpolant(NamedTuple):
    """field ≈ field[cells] @ lift."""

    cells: np.ndarray  # (m,)
    lift: np.ndarray  # (m, n)


def leading_modes(samples: np.ndarray, most: int, rounding: float) -> np.ndarray:
    """The POD of samples (N, n) that were computed to a relative `rounding`: up to `most` modes, as rows."""
    energies, mixtures = np.linalg.eigh(samples @ samples.T)
    resolved = energies > max(_GRAM_FLOOR, 4 * rounding) ** 2 * energies[-1]
    return (mixtures[:, resolved] / np.sqrt(energies[resolved])).T[::-1][:most] @ samples


def interpolate(modes: np.ndarray) -> Interpolant:
    """Exact on the span of `modes` (m, n). The cells are the first pivots of their QR factorisation."""
    cells = np.sort(linalg.qr(modes, mode="r", pivoting=True, check_finite=False)[1][: len(modes)])
    return Interpolant(cells.astype(int), np.linalg.inv(modes[:, cells]) @ modes)
