"""The curvature H = -∇²log π of a large density, in the cheapest form that matches it.

| form of H                   | suits                                    | gradients | a draw costs |
|-----------------------------|------------------------------------------|-----------|--------------|
| I + rank r                  | data that informs a few directions       | O(r)      | d r          |
| the same, scaled diagonally | independent unknowns, and a few shared   | O(r)      | d r          |
| dense, as a Cholesky factor | any                                      | 2 d       | d²           |

H is seen only through differences of gradients. They need no second derivatives, which ODE solvers often
lack, and they see past kinks.
"""

import numpy as np
import scipy.linalg

from ppl_rom.memory import require_memory
from ppl_rom.transport.gaussian import Factor, Gaussian
from ppl_rom.transport.quality import HostDensity

MAX_RANK = 256
MAX_DENSE = 16_384  # dimensions, at which one d x d matrix takes 2 GB
MATCHED = 0.05  # a `mismatch` at which about 80% of independent proposals are accepted

_PROBE = 0.25  # the step of gradient differences, in standard deviations of the current fit
_BATCH_ELEMENTS = 2**21
_DIAGONAL_PROBES = 64


def hessian_times(
    target: HostDensity, z: np.ndarray, vectors: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """H v at z for each row v, backing off from where the density vanishes; and the gradient."""
    for step in _PROBE * np.logspace(0, -4, 5):
        values, gradients = target.value_and_grad(np.vstack([z, z - step * vectors, z + step * vectors]))
        if np.isfinite(values).all():
            behind, ahead = np.split(gradients[1:], 2)
            return (behind - ahead) / (2 * step), gradients[0]
    return None


def mismatch(target: HostDensity, fit: Gaussian) -> float:
    """¼ ‖H - I‖² in the coordinates of `fit`: ½ Var of the log weights, were the target Gaussian."""
    rng = np.random.default_rng([fit.dim, len(fit.scales)])  # not the stream that the fit was probed with
    probes = rng.standard_normal((7, fit.dim)) / np.sqrt(fit.dim)
    if not (probed := hessian_times(target, fit.mean, fit.stretch(probes))):
        return np.inf
    return float(np.square(fit.pull(probed[0]) - probes).sum(axis=1).mean() * fit.dim / 4)


def structured_curvature(target: HostDensity, last: Gaussian) -> Gaussian | None:
    """The Gaussian with the target's curvature at the mean of `last`, whose form is the first to be tried.

    None if the probes find no density around that point.
    """
    fit: Gaussian | None = last
    complete = False
    if not last.factor:
        fit, complete = _low_rank(target, last)
    if fit and not complete and not (last.factor and last.factor.is_dense):
        scaled = _diagonal(target, last)
        fit, complete = _low_rank(target, scaled) if scaled else (None, False)
    if fit and not complete and target.dim <= MAX_DENSE:
        return _dense(target, fit)
    return fit


def _low_rank(target: HostDensity, fit: Gaussian) -> tuple[Gaussian | None, bool]:
    """The leading eigenpairs of LᵀH L - I, by subspace iteration from those of `fit`; and whether they do.

    The subspace doubles while it is full and the fit doesn't match, up to `MAX_RANK`.
    """
    z, rank = fit.mean, len(fit.scales)
    outer = Gaussian.standard(z, fit.factor or Factor.diagonal(np.ones(len(z))))
    width, rng = min(max(rank + 8, 16), MAX_RANK), np.random.default_rng(rank)
    while True:
        images = np.vstack([fit.directions.T, rng.standard_normal((width - len(fit.scales), len(z)))])
        for _ in range(2):
            basis = np.linalg.qr(images.T)[0].T
            probes = outer.stretch(basis)
            lengths = 1 / np.linalg.norm(fit.stretch(probes, -1), axis=-1, keepdims=True)
            if not (probed := hessian_times(target, z, probes * lengths)):
                return None, False
            images = outer.pull(probed[0]) / lengths - basis
        small = basis @ images.T
        excess, axes = np.linalg.eigh((small + small.T) / 2)
        keep = np.abs(excess) > 0.02
        # Beside the prior, a flat direction means a poor point; beside a diagonal, a shared unknown.
        curvatures = np.abs(1 + excess[keep]).clip(1e-8 if fit.factor else 1e-2)
        fit = Gaussian(z, basis.T @ axes[:, keep], curvatures**-0.5, factor=fit.factor)
        complete = (keep.sum() < width - 2 and not fit.factor) or mismatch(target, fit) < MATCHED
        if complete or width == MAX_RANK:
            return fit, bool(complete)
        width = min(2 * width, MAX_RANK)


def _diagonal(target: HostDensity, last: Gaussian) -> Gaussian | None:
    """The Gaussian with H's diagonal, from E[v ⊙ H v] over random signs v. It is exact if H is diagonal.

    Each pass works in the units that the one before found, so that large entries don't drown the others.
    """
    widths = last.factor.matrix if last.factor else np.ones(last.dim)
    rng = np.random.default_rng(0)
    for _ in range(3):
        signs = rng.choice([-1.0, 1.0], (_DIAGONAL_PROBES, last.dim))
        if not (probed := hessian_times(target, last.mean, signs * widths)):
            return None
        widths = widths / np.sqrt(np.abs(np.mean(signs * widths * probed[0], axis=0)).clip(1e-2))
    return Gaussian.standard(last.mean, Factor.diagonal(widths))


def _dense(target: HostDensity, last: Gaussian) -> Gaussian | None:
    """All of H, probed along the columns of the last factor L. With LᵀH L = U Uᵀ, the next one is L U⁻ᵀ."""
    z, dim = last.mean, last.dim
    require_memory(6 * 8 * dim**2, f"A Gaussian fit to {dim:,} coupled unknowns", "Use method='nuts'.")
    outer = last.factor or Factor.diagonal(np.ones(dim))
    columns = outer.matrix.T if outer.is_dense else np.diag(outer.matrix)
    whitened, size = np.empty((dim, dim)), max(_BATCH_ELEMENTS // dim, 1)
    for start in range(0, dim, size):
        if not (probed := hessian_times(target, z, columns[start : start + size])):
            return None
        whitened[start : start + size] = outer.times(probed[0], transposed=True)
    upper = _positive_cholesky(((whitened + whitened.T) / 2)[::-1, ::-1])[::-1, ::-1]
    matrix = scipy.linalg.solve_triangular(upper, columns, check_finite=False).T
    return Gaussian.standard(z, Factor(matrix, outer.times(upper.T, -1, transposed=True)))


def _positive_cholesky(matrix: np.ndarray) -> np.ndarray:
    """The Cholesky factor. Away from a peak, the eigenvalues are first made positive."""
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        curvatures, axes = np.linalg.eigh(matrix)
        root = axes * np.sqrt(np.abs(curvatures).clip(max(1e-3, 1e-12 * np.abs(curvatures).max())))
        return np.linalg.cholesky(root @ root.T)
