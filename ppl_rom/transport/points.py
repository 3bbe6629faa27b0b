"""Quadrature rules for means under N(0, I): Monte Carlo, quasi-Monte Carlo and Gauss-Hermite."""

from typing import NamedTuple

import numpy as np

MAX_GRID = 1_000_000

RandomSource = int | np.random.Generator


class Points(NamedTuple):
    """A quadrature rule: a mean under a distribution is estimated by a weighted sum over these points."""

    x: np.ndarray  # (N, dim)
    weights: np.ndarray  # (N,), summing to one

    @classmethod
    def equal(cls, x: np.ndarray) -> "Points":
        return cls(x, np.full(len(x), 1 / len(x)))


def monte_carlo(dim: int, count: int, seed: RandomSource = 0) -> Points:
    """Draw `count` independent points of N(0, I), with equal weights."""
    return Points.equal(np.random.default_rng(seed).standard_normal((count, dim)))


def quasi_monte_carlo(dim: int, count: int, seed: RandomSource = 0) -> Points:
    """Draw scrambled Sobol' points that stand for N(0, I). `count` is rounded up to a power of two."""
    from scipy.stats import qmc  # slow to import

    engine = qmc.MultivariateNormalQMC(np.zeros(dim), seed=np.random.default_rng(seed))
    return Points.equal(engine.random(1 << (count - 1).bit_length()))


def gauss_hermite(dim: int, nodes: int) -> Points:
    """Make the Gauss-Hermite grid for N(0, I) that has `nodes` points along each axis.

    It is exact up to the degree 2·nodes - 1 in each variable.
    """
    if nodes**dim > MAX_GRID:
        raise ValueError(f"a grid of {nodes}^{dim} points is over {MAX_GRID:,}: use quasi_monte_carlo")
    axis, weights = np.polynomial.hermite_e.hermegauss(nodes)
    index = np.array(list(np.ndindex((nodes,) * dim)))
    return Points(axis[index], (weights / weights.sum())[index].prod(axis=-1))
