"""Constraints on a learnt model's weights: a quadratic part that preserves energy, or a stable linear map."""

from functools import lru_cache
from typing import Any

import numpy as np

from ppl_rom.rom.opinf.terms import ModelTerms

LARGEST_EIGENVALUE = 1 - 1e-7
NEWTON_STEPS, SWEEPS = 20, 5


@lru_cache(maxsize=4)
def monomials(terms: ModelTerms) -> np.ndarray:
    """(k, quadratic features): numbers for the terms pₐ yᵢ yⱼ yₗ of the power y·f(y), by weight."""
    products = np.flatnonzero(terms.degrees == 2)
    block = products // (terms.size // (1 + terms.n_params))
    triples = np.sort(np.broadcast_arrays(np.arange(terms.rank)[:, None], *terms.modes[:, products]), axis=0)
    keys = np.ravel_multi_index((block, *triples), (1 + terms.n_params, *3 * [terms.rank]))
    return np.unique(keys, return_inverse=True)[1].reshape(keys.shape)


def fit_conserving(terms: ModelTerms, cross: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    """The least-squares weights whose quadratic part H does no work: y·H(y, y) = 0 for every y.

    That holds when the weights of each monomial sum to zero, and each sum has a Lagrange multiplier.
    """
    free, numbers, products = cross @ inverse, monomials(terms), terms.degrees == 2
    work = np.bincount(numbers.ravel(), free[:, products].ravel())
    coupling, block = np.zeros((len(work), len(work))), inverse[np.ix_(products, products)]
    for row in numbers:
        coupling[np.ix_(row, row)] += block
    multipliers = np.linalg.solve(coupling, work)
    return without_work(terms, free - multipliers[numbers] @ inverse[products], np)


def without_work(terms: ModelTerms, weights: Any, xp: Any) -> Any:
    """The nearest weights whose quadratic part preserves energy."""
    numbers = np.full((terms.rank, terms.size), -1)
    numbers[:, terms.degrees == 2] = monomials(terms)
    counts = np.bincount(numbers[numbers >= 0])
    sums = xp.bincount(
        numbers.ravel() + 1, weights.ravel(), **({} if xp is np else {"length": len(counts) + 1})
    )
    return weights - xp.where(numbers >= 0, (sums[1:] / counts)[numbers], 0)


def fit_stable(terms: ModelTerms, cross: np.ndarray, inverse: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Nearly the best weights of a linear map with no eigenvalue above one in size at `points` (1 + q, B).

    Newton steps move the offending eigenvalues onto the circle, each by the change that adds least residual.
    """
    weights, linear = cross @ inverse, terms.degrees == 1
    for _ in range(SWEEPS):
        start = weights
        for p in points.T:
            for _ in range(NEWTON_STEPS):
                values, right = np.linalg.eig(terms.matrices(weights, p[:, None])[0])
                outside = (np.abs(values) > (1 + LARGEST_EIGENVALUE) / 2) & (values.imag >= 0)
                if not outside.any():
                    break
                left = np.linalg.pinv(right)[outside] / np.sign(values[outside, None])
                reads = np.kron(p, right.T[outside])
                slopes = np.real(left[:, :, None] * reads[:, None])  # of each |λ|, in the linear weights
                moves = slopes @ inverse[linear]
                coupling = np.tensordot(moves[..., linear], slopes, ([1, 2], [1, 2]))
                sizes = np.linalg.lstsq(coupling, np.abs(values[outside]) - LARGEST_EIGENVALUE)[0]
                weights = weights - np.tensordot(sizes, moves, 1)
        if weights is start:
            break
    return damped(terms, weights, points, np)


def damped(terms: ModelTerms, weights: Any, points: np.ndarray, xp: Any) -> Any:
    """With the linear part scaled down, if need be, to a spectral radius under one at each of `points`."""
    radius = xp.abs(xp.linalg.eigvals(terms.matrices(weights, points))).max()
    return weights / xp.where(terms.degrees == 1, xp.maximum(radius / LARGEST_EIGENVALUE, 1), 1)
