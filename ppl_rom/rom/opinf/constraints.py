"""Constraints on a regressed model: a quadratic part that preserves energy, or a stable linear map.

The fits take the normal equations for k modes and F features as the right-hand side `cross` (k, F) and the
`inverse` (F, F) of the penalised Gram matrix.
"""

from functools import lru_cache

import numpy as np

from ppl_rom.rom.opinf.terms import ModelTerms
from ppl_rom.types import Array

LARGEST_EIGENVALUE = 1 - 1e-7
NEWTON_STEPS, SWEEPS = 20, 5


@lru_cache(maxsize=4)
def _work_terms(terms: ModelTerms) -> np.ndarray:
    """Number the monomials in y·H(y, y), the rate at which a model's quadratic part H adds energy.

    Each is a product of three entries of the state y, times one or a parameter. The result (modes, quadratic
    features) tells which of them each weight contributes to.
    """
    modes = np.arange(1, terms.rank + 1)
    pairs = terms.table[:, terms.table[1] > 0]
    factors = np.broadcast_arrays(modes[:, None], *pairs)
    triples = np.sort(factors, axis=0)
    _, flat = np.unique(triples.reshape(3, -1), axis=1, return_inverse=True)
    numbers = flat.reshape(terms.rank, -1)
    return np.hstack([numbers + block * (numbers.max() + 1) for block in range(1 + terms.n_params)])


def fit_conserving(terms: ModelTerms, cross: np.ndarray, inverse: np.ndarray) -> Array:
    """Find the least-squares weights whose quadratic part H preserves energy: y·H(y, y) = 0 for all states y.

    That holds when the weights of each monomial sum to zero, and each sum has a Lagrange multiplier. The
    unconstrained weights are ``cross @ inverse``.
    """
    free, numbers, products = cross @ inverse, _work_terms(terms), terms.degrees == 2
    work = np.bincount(numbers.ravel(), free[:, products].ravel())
    coupling = np.zeros((len(work), len(work)))
    block = inverse[np.ix_(products, products)]
    for row in numbers:
        coupling[np.ix_(row, row)] += block
    multipliers = np.linalg.solve(coupling, work)
    return without_work(terms, free - multipliers[numbers] @ inverse[products])


def without_work(terms: ModelTerms, weights: Array) -> Array:
    """Find the nearest weights (modes, features) whose quadratic part preserves energy, in NumPy or JAX."""
    xp = weights.__array_namespace__()
    numbers = np.zeros(weights.shape, int)  # 0 for the weights that aren't quadratic
    numbers[:, terms.degrees == 2] = 1 + _work_terms(terms)
    counts = np.bincount(numbers.ravel())
    length = {} if xp is np else {"length": len(counts)}
    means = xp.bincount(numbers.ravel(), weights.ravel(), **length) / counts
    return weights - xp.where(numbers > 0, means[numbers], 0)


def fit_stable(terms: ModelTerms, cross: np.ndarray, inverse: np.ndarray, points: np.ndarray) -> Array:
    """Find nearly the least-squares linear map that has no eigenvalue outside the unit circle.

    That holds at each column of `points` (1 + q, B), which is a one and then q standardised parameters. From
    the unconstrained weights ``cross @ inverse``, Newton steps move the offending eigenvalues onto the
    circle, each by the change that adds least residual.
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
    return damped(terms, weights, points)


def damped(terms: ModelTerms, weights: Array, points: np.ndarray) -> Array:
    """Scale a model's linear part down, if need be, to a spectral radius under one.

    That holds at each column of `points`, which is a one and then the standardised parameters.
    """
    xp = weights.__array_namespace__()
    radius = xp.abs(xp.linalg.eigvals(terms.matrices(weights, points))).max()
    return weights / xp.where(terms.degrees == 1, xp.maximum(radius / LARGEST_EIGENVALUE, 1), 1)
