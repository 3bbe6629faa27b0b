"""Estimate the curvature H, minus a log density's Hessian, at a point z, as the Gaussian N(z, H⁻¹).

In few dimensions H is found whole: from the residuals' Jacobian, from differences of gradients, or from
differences of values. In a large dimension d, it is found in the cheapest of these forms that matches it:

| form of H                   | suits                                    | gradients | a draw costs |
|-----------------------------|------------------------------------------|-----------|--------------|
| I + rank r                  | data that informs a few directions       | O(r)      | d r          |
| the same, scaled diagonally | independent unknowns, and a few shared   | O(r)      | d r          |
| dense, as a Cholesky factor | any                                      | 2 d       | d²           |

Differences need no second derivatives, which ODE solvers often lack, and they see past kinks. Their steps are
sized by the last Gaussian that was fitted, so each fit improves the next.
"""

from collections.abc import Callable

import numpy as np
import scipy.linalg

from ppl_rom.memory import require_memory
from ppl_rom.transport.gaussian import Factor, Gaussian
from ppl_rom.transport.quality import HostDensity
from ppl_rom.transport.target import Target

MAX_RANK = 256
MAX_DENSE = 16_384  # dimensions, at which one d x d matrix takes 2 GB
MATCHED = 0.05  # a `mismatch` at which about 80% of independent proposals are accepted

_PROBE = 0.25  # the step of gradient differences, in standard deviations of the current fit
_BATCH_ELEMENTS = 2**21
_DIAGONAL_PROBES = 64

OfBatch = Callable[[np.ndarray], np.ndarray]  # a log density, from points (N, d) to values (N,)
_LocalFit = tuple[Gaussian, np.ndarray]  # N(z, H⁻¹), and the gradient at z


class NoCurvatureError(ArithmeticError):
    """The density vanishes right beside the point, or its derivatives there aren't finite."""


def from_derivatives(target: HostDensity, z: np.ndarray, last: Gaussian | None) -> _LocalFit:
    """Fit the Gaussian N(z, H⁻¹), where H is minus the log density's Hessian at z. Give the gradient too.

    If the log density is -½|z|² - ½|r|², for residuals r with the Jacobian J, H is Gauss-Newton's I + JᵀJ.
    Otherwise it comes from 2 d differences of gradients, along the axes of the `last` fit.
    """
    if isinstance(target, Target) and target.least_squares:
        residuals, jacobian = target.linearise(z)
        gram = jacobian @ jacobian.T
        if not np.isfinite(gram).all():
            raise NoCurvatureError
        information, directions = np.linalg.eigh(gram)
        scales = (1 + information.clip(0)) ** -0.5
        return Gaussian(z, directions, scales), -z - jacobian @ residuals
    frame = last.stretch(np.eye(len(z))) if last else np.eye(len(z)) / 10
    products, gradient = _hessian_times(target, z, frame)
    whitened = frame @ products.T
    return _widened(z, frame, (whitened + whitened.T) / 2, 1e-3), gradient


def from_values(log_density: OfBatch, z: np.ndarray, value: float, last: Gaussian | None) -> _LocalFit:
    """Fit the Gaussian N(z, H⁻¹) and the gradient at z, from values of the log density alone.

    H is minus the Hessian. In d dimensions this takes d (d + 1) values besides the `value` at z. A central
    difference along v gives vᵀH v, for v = each axis of the `last` fit and each sum of two axes. The steps
    are half a standard deviation, so the density may be rough on finer scales.
    """
    dim = len(z)
    rows, columns = np.tril_indices(dim, -1)
    frame = last.stretch(np.eye(dim)) if last else 0.3 * np.eye(dim)
    for _ in range(10):
        steps = np.vstack([frame, frame[rows] + frame[columns]]) / 2
        offsets = np.vstack([steps, -steps])
        values = log_density(z + offsets)
        if np.isfinite(values).all():
            ahead, behind = values.reshape(2, -1)
            along = 4 * (2 * value - ahead - behind)
            whitened = np.diag(along[:dim])
            whitened[rows, columns] = (along[dim:] - along[rows] - along[columns]) / 2
            return _widened(z, frame, whitened, 0.1), np.linalg.solve(frame, (ahead - behind)[:dim])
        frame = frame / 4
    raise NoCurvatureError


def _widened(z: np.ndarray, frame: np.ndarray, whitened: np.ndarray, floor: float) -> Gaussian:
    """Make the Gaussian N(z, H⁻¹), from a curvature H that was measured along the axes F = `frame`.

    F is symmetric, and the lower triangle of `whitened` = F H F is read. Its eigenvalues are made positive
    and at least `floor`, so that flat directions widen step by step.
    """
    curvatures, axes = np.linalg.eigh(whitened)
    return Gaussian.from_factor(z, frame @ axes / np.sqrt(np.abs(curvatures).clip(floor)))


def _hessian_times(target: HostDensity, z: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Multiply each row of `vectors` ``(k, d)`` by minus the log density's Hessian at z.

    The gradient at z is returned too. The products are central differences of gradients, which get shorter
    until the density is positive at both ends of each.
    """
    for step in _PROBE * np.logspace(0, -4, 5):
        offsets = step * vectors
        values, gradients = target.value_and_grad(np.vstack((z, z - offsets, z + offsets)))
        if np.isfinite(values).all():
            behind, ahead = np.split(gradients[1:], 2)
            return (behind - ahead) / (2 * step), gradients[0]
    raise NoCurvatureError


def mismatch(target: HostDensity, fit: Gaussian) -> float:
    """Estimate how far the Gaussian `fit` is from the target's curvature, from a few random directions.

    The measure is ¼ ‖H - I‖², where H is minus the log density's Hessian in the coordinates that `fit`
    whitens. Were the target Gaussian, that would be half the variance of the fit's log importance weights.
    """
    rng = np.random.default_rng([fit.dim, len(fit.scales)])  # not the stream that the fit was probed with
    probes = rng.standard_normal((7, fit.dim)) / np.sqrt(fit.dim)
    try:
        products, _ = _hessian_times(target, fit.mean, fit.stretch(probes))
    except NoCurvatureError:
        return np.inf
    misses = np.square(fit.pull(products) - probes).sum(axis=1)
    return float(misses.mean() * fit.dim / 4)


def structured_curvature(target: HostDensity, last: Gaussian) -> Gaussian:
    """Fit a Gaussian to a high-dimensional density's curvature at the mean of `last`, in the cheapest form.

    The forms are the identity plus a low rank, the same with a diagonal scaling, and dense. They are tried in
    that order, from the form of `last` on, until one matches.
    """
    fit, matches = (last, False) if last.factor else _low_rank(target, last)
    if not matches and not (last.factor and last.factor.is_dense):
        fit, matches = _low_rank(target, _diagonal(target, last))
    return fit if matches or target.dim > MAX_DENSE else _dense(target, fit)


def _low_rank(target: HostDensity, fit: Gaussian) -> tuple[Gaussian, bool]:
    """Refit the low-rank part of the Gaussian `fit`, and say whether it then matches the target's curvature.

    Its triangular factor L is kept. The new directions are the leading eigenvectors of LᵀH L - I, where H is
    minus the log density's Hessian, by subspace iteration from the old ones. The subspace doubles while it is
    full and the fit doesn't match, up to `MAX_RANK`.
    """
    z, rank = fit.mean, len(fit.scales)
    outer = Gaussian.standard(z, fit.factor or Factor.diagonal(np.ones(len(z))))
    width, rng = min(max(rank + 8, 16), MAX_RANK), np.random.default_rng(rank)
    # A direction much flatter than the prior means a poor point. One much flatter than a fitted diagonal
    # means an unknown that the others share, so it may be far wider.
    floor = 1e-8 if fit.factor else 1e-2
    while True:
        fresh = rng.standard_normal((width - len(fit.scales), len(z)))
        images = np.vstack([fit.directions.T, fresh])
        for _ in range(2):
            basis = np.linalg.qr(images.T)[0].T
            probes = outer.stretch(basis)
            lengths = 1 / np.linalg.norm(fit.stretch(probes, -1), axis=-1, keepdims=True)
            images = outer.pull(_hessian_times(target, z, probes * lengths)[0]) / lengths - basis
        projected = basis @ images.T
        excess, axes = np.linalg.eigh((projected + projected.T) / 2)
        keep = np.abs(excess) > 0.02
        curvatures = abs(1 + excess[keep]).clip(floor)
        fit = Gaussian(z, basis.T @ axes[:, keep], curvatures**-0.5, factor=fit.factor)
        matches = (keep.sum() < width - 2 and not fit.factor) or mismatch(target, fit) < MATCHED
        if matches or width == MAX_RANK:
            return fit, bool(matches)
        width = min(2 * width, MAX_RANK)


def _diagonal(target: HostDensity, last: Gaussian) -> Gaussian:
    """Fit a Gaussian with independent components to the diagonal of H, minus the log density's Hessian.

    Hutchinson's estimator, E[v ⊙ H v] over random signs v, gives the diagonal, exactly if H is diagonal. Each
    pass works in the units that the one before found, so that large entries don't drown the others.
    """
    widths = last.factor.matrix if last.factor else np.ones(last.dim)
    rng = np.random.default_rng(0)
    for _ in range(3):
        probes = widths * rng.choice([-1.0, 1.0], (_DIAGONAL_PROBES, last.dim))
        curvatures = np.mean(probes * _hessian_times(target, last.mean, probes)[0], axis=0)
        widths = widths / np.sqrt(abs(curvatures).clip(1e-2))
    return Gaussian.standard(last.mean, Factor.diagonal(widths))


def _dense(target: HostDensity, last: Gaussian) -> Gaussian:
    """Fit a Gaussian with a dense Cholesky factor to H, minus the log density's Hessian at `last`'s mean.

    H is probed along the columns of the last factor L. With LᵀH L = U Uᵀ for an upper triangular U, the new
    factor is L U⁻ᵀ.
    """
    z, dim = last.mean, last.dim
    require_memory(6 * 8 * dim**2, f"A Gaussian fit to {dim:,} coupled unknowns", "Use method='nuts'.")
    outer = last.factor or Factor.diagonal(np.ones(dim))
    columns = outer.dense.T
    whitened, size = np.empty((dim, dim)), max(_BATCH_ELEMENTS // dim, 1)
    for start in range(0, dim, size):
        products, _ = _hessian_times(target, z, columns[start : start + size])
        whitened[start : start + size] = outer.times(products, transposed=True)
    upper = np.flip(_positive_cholesky(np.flip(whitened + whitened.T) / 2))
    matrix = scipy.linalg.solve_triangular(upper, columns, check_finite=False).T
    return Gaussian.standard(z, Factor(matrix, outer.times(upper.T, -1, transposed=True)))


def _positive_cholesky(matrix: np.ndarray) -> np.ndarray:
    """Take a symmetric matrix's Cholesky factor, first making its eigenvalues positive if need be.

    A density's curvature can be indefinite away from a peak.
    """
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        curvatures, axes = np.linalg.eigh(matrix)
        curvatures = abs(curvatures)
        root = axes * np.sqrt(curvatures.clip(max(1e-3, 1e-12 * curvatures.max())))
        return np.linalg.cholesky(root @ root.T)
