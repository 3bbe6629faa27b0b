"""The Gaussian fit: find modes by damped Newton steps, and take the curvature there.

Each step evaluates its probes, and then all its trial points, as one batch of the target's compiled
functions. A library optimiser would evaluate one point at a time, or compile the simulator again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl_rom.transport.gaussian import LOG_TWO_PI, Gaussian
from ppl_rom.transport.quality import HostDensity
from ppl_rom.transport.target import Target

DENSE_LIMIT = 600  # above this dimension the curvature is the identity plus a low-rank term
MAX_RANK = 256
MAX_STEPS = 60
_PROBE = 0.25  # the step of gradient differences, in standard deviations of the current fit
_CONVERGED = 1e-2  # the squared length of the Newton step, in standard deviations


class LaplaceFit(NamedTuple):
    gaussian: Gaussian
    log_peak: float  # the target's log density at the mean
    reached: int = 1  # from how many starts

    @property
    def log_evidence(self) -> float:
        """The target's mass around this mode, were it Gaussian."""
        return float(self.log_peak + self.gaussian.log_det + self.gaussian.dim * LOG_TWO_PI / 2)


def laplace_fits(
    target: HostDensity, starts: np.ndarray, known: Sequence[LaplaceFit] = ()
) -> list[LaplaceFit]:
    """One Gaussian for each distinct mode, `known` or reached from `starts` ``(N, dim)``, the heaviest first.

    Starts of zero density are passed over, so the list can be empty.
    """
    fits = list(known)
    for start, value in zip(starts, target.log_density(starts), strict=True):
        if np.isfinite(value) and (fit := _climb(target, start, value, fits)):
            fits = [*(other for other in fits if other.gaussian is not fit.gaussian), fit]
    return sorted(fits, key=lambda fit: -fit.log_evidence)


def _climb(target: HostDensity, z: np.ndarray, value: float, known: list[LaplaceFit]) -> LaplaceFit | None:
    """The fit at the mode above z; None if there is no curvature to be had."""
    least_squares = isinstance(target, Target) and target.dim <= DENSE_LIMIT and target.least_squares
    if isinstance(target, Target) and not (least_squares or target.differentiable):
        return None
    fit = known[0].gaussian if known and target.dim > DENSE_LIMIT else None  # its directions are a head start
    for _ in range(MAX_STEPS):
        local = _gauss_newton(target, z) if least_squares else _newton(target, z, fit)
        if local is None:
            break
        previous, (fit, gradient) = fit, local
        settled = least_squares or (previous is not None and _alike(previous, fit))
        trials = z + _damped_steps(fit, gradient)
        values = target.log_density(trials)
        gain = values.max() - value
        if gain > 0:
            z, value = trials[values.argmax()], values.max()
        for mode in known:
            if _on_the_slope(mode, z, value):
                return mode._replace(reached=mode.reached + 1)
        if settled and (np.sum(fit.stretch(gradient) ** 2) < _CONVERGED or gain < _CONVERGED / 10):
            break
    return fit and LaplaceFit(Gaussian(z, fit.directions, fit.scales), float(value))


def _alike(first: Gaussian, second: Gaussian) -> bool:
    """Whether the probes were sized for the curvature that they found, to a factor of two."""
    ratios = np.linalg.norm(first.stretch(second.directions.T, -1), axis=-1) * second.scales
    return bool(np.all(np.abs(np.log(ratios)) < np.log(2)))


def _on_the_slope(mode: LaplaceFit, z: np.ndarray, value: float) -> bool:
    """Whether z is in the bulk of a known fit, and about as high as that fit says."""
    drop = np.sum(mode.gaussian.inv(z) ** 2) / 2
    return drop < 2 + np.sqrt(len(z)) and value < mode.log_peak - drop / 2 + 0.1


def _damped_steps(fit: Gaussian, gradient: np.ndarray) -> np.ndarray:
    """Multiples of the Newton step H⁻¹g, and Levenberg's steps (H + μI)⁻¹g over a ladder of μ."""
    precisions = fit.scales**-2.0
    ladder = np.geomspace(precisions.min(initial=1), 100 * precisions.max(initial=1), 9)[:, None]
    along = gradient @ fit.directions
    across = gradient - fit.directions @ along
    levenberg = (along / (precisions + ladder)) @ fit.directions.T + across / (1 + ladder)
    return np.vstack([np.outer([2, 1, 0.6, 0.3, 0.1, 0.02, 0.002], fit.stretch(gradient, 2)), levenberg])


def _gauss_newton(target: Any, z: np.ndarray) -> tuple[Gaussian, np.ndarray] | None:
    """H = I + JᵀJ and the gradient -z - Jᵀr."""
    residuals, jacobian = target.linearise(z)
    gram = jacobian @ jacobian.T
    if not np.isfinite(gram).all():
        return None
    information, directions = np.linalg.eigh(gram)
    return Gaussian(z, directions, (1 + information.clip(0)) ** -0.5), -z - jacobian @ residuals


def _newton(target: HostDensity, z: np.ndarray, fit: Gaussian | None) -> tuple[Gaussian, np.ndarray] | None:
    """The Hessian from gradient differences that are sized by the last fit, made positive; the gradient.

    Differences need no second derivatives, which ODE solvers often lack, and they see past kinks.
    """
    if target.dim > DENSE_LIMIT:
        fit = _low_rank_curvature(target, z, fit or Gaussian.standard(z))
        return fit and (fit, target.value_and_grad(z[None])[1][0])
    frame = fit.stretch(np.eye(target.dim)) if fit else np.eye(target.dim) / 10
    if not (probed := _hessian_times(target, z, frame)):
        return None
    products, gradient = probed
    hessian = frame @ products.T
    curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
    factor = frame @ axes / np.sqrt(np.abs(curvatures).clip(1e-3))  # flat directions widen step by step
    return Gaussian.from_factor(z, factor), gradient


def _hessian_times(
    target: HostDensity, z: np.ndarray, vectors: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """-∇²log p · v for each row v, backing off from where the density vanishes; and the gradient."""
    for step in _PROBE * np.logspace(0, -4, 5):
        values, gradients = target.value_and_grad(np.vstack([z, z - step * vectors, z + step * vectors]))
        if np.isfinite(values).all():
            behind, ahead = np.split(gradients[1:], 2)
            return (behind - ahead) / (2 * step), gradients[0]
    return None


def _low_rank_curvature(target: HostDensity, z: np.ndarray, fit: Gaussian) -> Gaussian | None:
    """The leading eigenpairs of H - I, by subspace iteration from the last fit's directions.

    The subspace doubles while it is full, up to `MAX_RANK`.
    """
    rank = len(fit.scales)
    width = min(max(rank + 8, 16), MAX_RANK)
    rng = np.random.default_rng(rank)
    while True:
        basis = np.vstack([fit.directions.T, rng.standard_normal((width - len(fit.scales), len(z)))])
        images = basis
        for _ in range(2):
            basis = np.linalg.qr(images.T)[0].T
            lengths = 1 / np.linalg.norm(fit.stretch(basis, -1), axis=-1, keepdims=True)
            if not (probed := _hessian_times(target, z, basis * lengths)):
                return None
            images = probed[0] / lengths - basis
        small = basis @ images.T
        excess, axes = np.linalg.eigh((small + small.T) / 2)
        keep = np.abs(excess) > 0.02
        fit = Gaussian(z, basis.T @ axes[:, keep], np.abs(1 + excess[keep]).clip(1e-2) ** -0.5)
        if keep.sum() < width - 2 or width == MAX_RANK:
            return fit
        width = min(2 * width, MAX_RANK)
