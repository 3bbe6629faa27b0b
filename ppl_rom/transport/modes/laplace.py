"""The Laplace fit: ascend to a mode z of a density, and fit the Gaussian N(z, H⁻¹) there.

H is minus the Hessian of the log density. Up to `DENSE_LIMIT` dimensions the ascent is by damped Newton
steps. Above it, SciPy's L-BFGS ascends.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ppl_rom.transport.gaussian import LOG_TWO_PI, Gaussian
from ppl_rom.transport.line_search import StepOutcome, line_search
from ppl_rom.transport.modes import curvature
from ppl_rom.transport.modes.curvature import MATCHED, NoCurvatureError
from ppl_rom.transport.quality import HostDensity
from ppl_rom.transport.target import Target
from ppl_rom.types import Array

DENSE_LIMIT = 600  # up to this dimension, each step of an ascent can afford the whole curvature
MAX_STEPS = 60
_MAX_REFITS = 12  # of the curvature in one ascent, above `DENSE_LIMIT`
_LEAST_GAIN = 1e-3  # in the log density, for an ascent to go on


class LaplaceFit(NamedTuple):
    """The Gaussian that has a density's mode as its mean, and the density's curvature there."""

    gaussian: Gaussian
    log_peak: float  # the target's log density at the mean
    reached: int = 1  # from how many starts

    @property
    def log_evidence(self) -> float:
        """The log of the target's mass around this mode, were it Gaussian."""
        return float(self.log_peak + self.gaussian.log_det + self.gaussian.dim * LOG_TWO_PI / 2)


class DerivativeFree(NamedTuple):
    """A log density that is known only by its values, each of which is costly and may be a little noisy."""

    log_density: curvature.OfBatch


class _Iterate(NamedTuple):
    """A point in the ascent to a density's mode, with its log density and the latest Gaussian fit."""

    z: np.ndarray
    value: float  # of the log density
    fit: Gaussian | None = None  # the latest curvature, centred wherever it was taken


def laplace_fits(
    target: HostDensity | DerivativeFree, starts: np.ndarray, known: Sequence[LaplaceFit] = ()
) -> list[LaplaceFit]:
    """Fit a Gaussian at each distinct mode that is reached by ascending from `starts` ``(N, dim)``.

    The result includes the `known` fits, and has the mode of most mass first. It can be empty, since starts
    of zero density are passed over, and a `Target` without derivatives can't be ascended.
    """
    fits = list(known)
    for start, value in zip(starts, target.log_density(starts), strict=True):
        if np.isfinite(value):
            _add_mode(fits, target, _Iterate(start, value))
    return sorted(fits, key=lambda fit: -fit.log_evidence)


def _add_mode(fits: list[LaplaceFit], target: HostDensity | DerivativeFree, at: _Iterate) -> None:
    """Ascend from a point. Add the mode above it to `fits`, or count a known one as reached once more."""
    bulk = 1.125 if isinstance(target, DerivativeFree) else 2 + np.sqrt(len(at.z))
    ascent = _ascent(target, at, fits[0].gaussian if fits else Gaussian.standard(at.z))
    with suppress(NoCurvatureError):  # keep the last curvature that could be fitted
        for at in ascent:
            for index, mode in enumerate(fits):
                drop = np.square(mode.gaussian.inv(at.z)).sum() / 2  # below the peak, by the known fit
                if drop < bulk and at.value < mode.log_peak - drop / 2 + 0.1:  # on that mode's slope
                    fits[index] = mode._replace(reached=mode.reached + 1)
                    return
    if at.fit is None:
        return
    new = LaplaceFit(at.fit.centred_at(at.z), float(at.value))
    for index, mode in enumerate(fits):
        if isinstance(target, DerivativeFree) and not _has_valley(target, new, mode):
            higher = new if new.log_peak > mode.log_peak + 1 else mode
            fits[index] = higher._replace(reached=mode.reached + 1)
            return
    fits.append(new)


def _has_valley(target: DerivativeFree, first: LaplaceFit, second: LaplaceFit) -> bool:
    """True if the density dips on the line between two fitted modes.

    If it doesn't, they are one mode, and noise in the density has stopped an ascent short.
    """
    between = np.linspace(first.gaussian.mean, second.gaussian.mean, 5)[1:-1]
    return not target.log_density(between).min() > min(first.log_peak, second.log_peak) - 1


def _ascent(target: HostDensity | DerivativeFree, at: _Iterate, guess: Gaussian) -> Iterator[_Iterate]:
    """Yield the points of an ascent to a mode by damped Newton steps, H⁻¹g.

    Here g is the log density's gradient and H is minus its Hessian. The ascent ends once the Newton decrement
    gᵀH⁻¹g is small and H has settled. Above `DENSE_LIMIT` dimensions, a differentiable density is left to
    L-BFGS, which starts with the curvature of `guess`.
    """
    dense = len(at.z) <= DENSE_LIMIT
    least_squares = dense and isinstance(target, Target) and target.least_squares
    if isinstance(target, Target) and not (least_squares or target.differentiable):
        return
    if not dense and not isinstance(target, DerivativeFree):
        yield from _quasi_newton_ascent(target, at, guess)
        return
    # Measured, SciPy's BFGS takes 2 to 3 times as long, and optimistix's spends over 1 s more on compiling.
    for _ in range(MAX_STEPS):
        last = at
        if isinstance(target, DerivativeFree):
            fit, gradient = curvature.from_values(target.log_density, at.z, at.value, at.fit)
            at = _halved_step(target, at, fit, gradient)
            tolerance, factor = 0.1, 1.5  # differences of values depend more on the size of the probes
        else:
            fit, gradient = curvature.from_derivatives(target, at.z, at.fit)
            at = _damped_step(target, at, fit, gradient)
            tolerance, factor = 0.01, 2.0
        yield at
        decrement = np.square(fit.stretch(gradient)).sum()
        arrived = decrement < tolerance or at.value - last.value < _LEAST_GAIN
        if arrived and (least_squares or (last.fit and _alike(last.fit, fit, factor))):
            return


def _damped_step(target: HostDensity, at: _Iterate, fit: Gaussian, gradient: np.ndarray) -> _Iterate:
    """Try 16 uphill steps, and take the best if it raises the log density.

    They are multiples of Newton's step H⁻¹g, and Levenberg's steps (H + μI)⁻¹g for several dampings μ, where
    g is the `gradient` and H the precision of `fit`. One compiled call evaluates them all for the price of
    one.
    """
    precisions = fit.scales**-2.0
    least, most = precisions.min(initial=1), precisions.max(initial=1)
    dampings = np.geomspace(least, 100 * most, 9)[:, None]
    levenberg = (gradient @ fit.directions / (precisions + dampings)) @ fit.directions.T
    newton = np.outer([2, 1, 0.6, 0.3, 0.1, 0.02, 0.002], fit.stretch(gradient, 2))
    trials = at.z + np.vstack([newton, levenberg])
    values = target.log_density(trials)
    if values.max() > at.value:
        return _Iterate(trials[values.argmax()], values.max(), fit)
    return at._replace(fit=fit)


def _halved_step(target: DerivativeFree, at: _Iterate, fit: Gaussian, gradient: np.ndarray) -> _Iterate:
    """Halve Newton's step until the density rises, or it is under 1/20 of a standard deviation of `fit`."""
    step = fit.stretch(gradient, 2)
    step /= max(abs(step).max() / 2, 1)  # at most two of the prior's standard deviations
    shortest = 0.05 / max(abs(fit.stretch(step, -1)).max(), 0.05)

    def attempt(start: _Iterate, length: Array) -> StepOutcome:
        offset = float(length) * step
        z = start.z + offset
        value = target.log_density(z[None])[0]
        return StepOutcome(_Iterate(z, value), value > start.value)

    search = line_search(np, attempt, at, lambda search: not search.accepted and search.length > shortest)
    return search.best._replace(fit=fit)


def _alike(first: Gaussian, second: Gaussian, factor: float) -> bool:
    """True if two Gaussians' widths agree to this `factor`, along each direction of the second."""
    ratios = np.linalg.norm(first.stretch(second.directions.T, -1), axis=-1) * second.scales
    return bool(abs(np.log(ratios)).max() < np.log(factor))


def _quasi_newton_ascent(target: HostDensity, at: _Iterate, fit: Gaussian) -> Iterator[_Iterate]:
    """Ascend by L-BFGS, preconditioned by `fit`. The costly curvature is refitted only where that stops."""
    at, _ = _lbfgs(target, fit.centred_at(at.z), at.value)
    yield at._replace(fit=None)
    for refits in range(_MAX_REFITS):
        fit, before = curvature.structured_curvature(target, fit.centred_at(at.z)), at.value
        at, decrement = _lbfgs(target, fit, at.value)
        yield at
        if refits and at.value - before < MATCHED:
            return
        # The first curvature came from probes of the prior's size, so it has to be checked.
        if decrement < MATCHED and curvature.mismatch(target, fit.centred_at(at.z)) < MATCHED:
            return


def _lbfgs(target: HostDensity, fit: Gaussian, value: float) -> tuple[_Iterate, float]:
    """Run L-BFGS from the mean of `fit`, whose log density is `value`, in the coordinates that `fit` whitens.

    Returns the highest point that it met, and the squared length of the gradient there in those coordinates.
    """
    from scipy.optimize import minimize  # slow to import

    best, decrement, passed = _Iterate(fit.mean, value, fit), np.inf, value
    unit = np.sqrt(fit.dim)  # SciPy's first step has length 1: make that a standard deviation along each axis

    def loss(u: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best, decrement
        z = fit(unit * u)
        (reached,), (gradient,) = target.value_and_grad(z[None])
        gradient = fit.pull(gradient)
        if reached >= best.value:  # SciPy forgets the gains of a line search that fails, as at a wall
            best, decrement = _Iterate(z, reached, fit), gradient @ gradient
        # SciPy would stop at an infinite loss. From one that is just worse than the start's, it backs off.
        return (-reached if reached > -np.inf else 1 - value), -unit * gradient

    def stop_if_stalled(_: np.ndarray) -> None:
        """Stop L-BFGS once a step's absolute gain in log density is small.

        SciPy's own test is relative, and would stop far below a steep mode.
        """
        nonlocal passed
        if best.value - passed < _LEAST_GAIN:
            raise StopIteration
        passed = best.value

    options = {"maxiter": MAX_STEPS, "maxcor": 12, "ftol": 0, "gtol": 0}
    minimize(loss, np.zeros(fit.dim), jac=True, method="L-BFGS-B", callback=stop_if_stalled, options=options)
    return best, decrement
