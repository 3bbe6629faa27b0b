"""The Gaussian fit: find modes by damped Newton steps, or in many dimensions by L-BFGS, and their curvature.

Each step evaluates its probes, and then all its trial points, as one batch of the target's compiled
functions. A library optimiser would evaluate one point at a time, or compile the simulator again.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl_rom.transport.gaussian import LOG_TWO_PI, Gaussian
from ppl_rom.transport.modes.curvature import MATCHED, hessian_times, mismatch, structured_curvature
from ppl_rom.transport.quality import HostDensity
from ppl_rom.transport.target import Target

DENSE_LIMIT = 600  # up to this dimension, each step of a climb can afford the whole curvature
MAX_STEPS = 60
_MAX_REFITS = 12  # of the curvature in one climb, above `DENSE_LIMIT`
_SECANTS = 12
_LENGTHS = np.array([1, 2, 4, 0.5, 0.2, 0.03, 1e-3, 1e-5])  # of a quasi-Newton step: the smallest block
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
    if target.dim > DENSE_LIMIT:
        return _climb_with_few_refits(target, z, value, known)
    fit = None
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
        if mode := _reached(known, z, value):
            return mode
        if settled and (np.sum(fit.stretch(gradient) ** 2) < _CONVERGED or gain < _CONVERGED / 10):
            break
    return fit and LaplaceFit(fit.centred_at(z), float(value))


def _climb_with_few_refits(
    target: HostDensity, z: np.ndarray, value: float, known: list[LaplaceFit]
) -> LaplaceFit | None:
    """L-BFGS does the climbing, and the curvature, which is costly here, is taken only where that stops."""
    guess = known[0].gaussian if known else Gaussian.standard(z)
    fit = None
    for refits in range(_MAX_REFITS):
        before, (z, value) = value, _quasi_newton(target, z, fit or guess)
        if mode := _reached(known, z, value):
            return mode
        # The first curvature came from probes of the prior's size, so it has to be checked.
        arrived = value - before < MATCHED
        if fit and ((arrived and refits > 1) or _is_the_peak(target, fit.centred_at(z))):
            break
        if not (refitted := structured_curvature(target, (fit or guess).centred_at(z))):
            break
        fit = refitted
    return fit and LaplaceFit(fit.centred_at(z), float(value))


def _is_the_peak(target: HostDensity, fit: Gaussian) -> bool:
    gradient = target.value_and_grad(fit.mean[None])[1][0]
    return bool(np.sum(fit.pull(gradient) ** 2) < MATCHED and mismatch(target, fit) < MATCHED)


def _quasi_newton(target: HostDensity, z: np.ndarray, fit: Gaussian) -> tuple[np.ndarray, float]:
    """The point and value at which L-BFGS stops, in the coordinates that `fit` whitens."""
    (value,), (gradient,) = target.value_and_grad(z[None])
    gradient, secants = fit.pull(gradient), deque[tuple[np.ndarray, np.ndarray]](maxlen=_SECANTS)
    for _ in range(MAX_STEPS):
        step = _inverse_hessian_times(gradient, secants)
        trials = z + _LENGTHS[:, None] * fit.stretch(step)
        values, gradients = target.value_and_grad(trials)
        best = values.argmax()
        if not (gain := values[best] - value) > 0:
            break
        change = gradient - (reached := fit.pull(gradients[best]))
        if step @ change > 0:
            secants.append((_LENGTHS[best] * step, change))
        z, value, gradient = trials[best], values[best], reached
        if gain < _CONVERGED / 10:
            break
    return z, float(value)


def _inverse_hessian_times(
    gradient: np.ndarray, secants: Sequence[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """L-BFGS's two loops. Without secants, the gradient, cut to a standard deviation in each coordinate."""
    if not secants:
        return gradient / max(1, np.sqrt(np.mean(gradient**2)))
    shares = []
    for step, change in reversed(secants):
        shares.append(step @ gradient / (step @ change))
        gradient = gradient - shares[-1] * change
    step, change = secants[-1]
    result = gradient * (step @ change) / (change @ change)
    for (step, change), share in zip(secants, reversed(shares), strict=True):
        result = result + (share - change @ result / (step @ change)) * step
    return result


def _reached(known: list[LaplaceFit], z: np.ndarray, value: float) -> LaplaceFit | None:
    """The known mode whose slope z is on, counted as reached once more."""
    mode = next((mode for mode in known if _on_the_slope(mode, z, value)), None)
    return mode and mode._replace(reached=mode.reached + 1)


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
    """The Hessian from gradient differences that are sized by the last fit, made positive; the gradient."""
    frame = fit.stretch(np.eye(target.dim)) if fit else np.eye(target.dim) / 10
    if not (probed := hessian_times(target, z, frame)):
        return None
    products, gradient = probed
    hessian = frame @ products.T
    curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
    factor = frame @ axes / np.sqrt(np.abs(curvatures).clip(1e-3))  # flat directions widen step by step
    return Gaussian.from_factor(z, factor), gradient
