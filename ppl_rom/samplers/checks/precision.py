"""Refuse a density that float32 can't resolve, before any long run.

Every random point here comes from a fixed seed, so that a check which passes changes no draw.
"""

import jax
import numpy as np

from ppl_rom.internals import of_jax
from ppl_rom.program.flat import Program, with_constants
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.running import exclusive
from ppl_rom.samplers.experiment import Experiment
from ppl_rom.transport.gaussian import Gaussian
from ppl_rom.transport.modes.laplace import DENSE_LIMIT, laplace_fits
from ppl_rom.transport.target import Density, Target
from ppl_rom.types import Arrays

_ADVICE = "Call numpyro.enable_x64() first."
_LARGE_MATRIX = 5  # rows. Smaller matrices, like a few states' covariance, don't justify more compiling.
_MOST_WORK = 2**26  # A noisy path with more elements is skipped: its samplers never evaluate it whole.
_POINTS = 32
_NOISE = 0.3  # With more noise in the log density, no step size gets NUTS to its acceptance rate.


def check_factorisations(experiment: Experiment) -> None:
    """Raise if float32 spoils a matrix factorisation where the posterior lies. It can run before any sampler.

    Most programs pass on prior draws alone. Where those show NaN or noise, the program is traced again in
    float64, its mode is found there, and the two precisions are compared around that mode.
    """
    if not _factorises_in_float32(experiment.program, _LARGE_MATRIX):
        return
    z = np.random.default_rng(0).standard_normal((_POINTS, experiment.program.dim))
    nudge = 1e-4 * z[::-1]
    points = np.vstack([z - nudge, z, z + nudge])
    behind, values, ahead = np.split(experiment.target.log_density(points), 3)
    with np.errstate(invalid="ignore"):
        smooth = abs(behind - 2 * values + ahead) < _NOISE + 1e-5 * abs(values)
    if smooth.all() or not (exact := _exact_target(experiment)):
        return
    if _rounding_errors(experiment, exact, z).any():
        with jax.enable_x64(True):
            best = z[np.argsort(-exact.log_density(z))[: _POINTS // 4]]
            fits = laplace_fits(exact, best[:2])
        _compare_precisions(experiment, exact, _around(fits[0].gaussian) if fits else best)


def check_resolution(experiment: Experiment, target: Target, fit: Gaussian) -> None:
    """Raise if float32's rounding, and not the model, shapes `target` around the Gaussian `fit` at its mode.

    On lines through the mode, rounding shows as plateaus a standard deviation wide, or as noise over a far
    shorter distance. The gap between neighbouring floats must also be under a standard deviation.
    """
    if experiment.program.dtype != np.float32:
        return
    rng = np.random.default_rng(0)
    directions = rng.standard_normal((2, 1, fit.dim))
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
    lines = np.linspace(-1, 1, 8)[:, None] * directions
    points = fit(np.stack([lines, lines / 50]).reshape(-1, fit.dim))
    wide, narrow = target.log_density(points).reshape(2, 2, -1)
    with np.errstate(invalid="ignore"):
        plateaus = np.median(abs(np.diff(wide))) < 1e-3
        noise = np.median(abs(np.diff(narrow, 3)))
    spacing = np.spacing(abs(fit.mean).astype(np.float32)) * rng.choice([-1, 1], fit.dim)
    if plateaus or 2 < noise < np.inf or np.linalg.norm(fit.stretch(spacing, -1)) > 1:
        raise ValueError(f"The posterior{experiment.where} is too narrow for float32 to resolve. {_ADVICE}")
    if _factorises_in_float32(experiment.program, least_rows=2):  # The data may lead beyond all prior draws.
        points = _around(fit)
        smooth = noise < _NOISE and np.isfinite(target.log_density(points)).all()
        if not smooth and (exact := _exact_target(experiment)):
            _compare_precisions(experiment, exact, points)


def check_resolution_above(experiment: Experiment, start: np.ndarray) -> None:
    """Optimise from `start` to a posterior mode, and raise if float32 can't resolve the density there.

    It serves samplers that don't search for modes themselves. Programs with centred latents or noisy steps
    are skipped: their joint mode may lie in a funnel's neck.
    """
    program = experiment.program
    plain = not program.centred and not any(site.in_scan for site in program.latents)
    if plain and program.dtype == np.float32 and program.dim <= DENSE_LIMIT:
        for fit in laplace_fits(experiment.target, start[None]):
            check_resolution(experiment, experiment.target, fit.gaussian)


def _factorises_in_float32(program: Program, least_rows: int) -> bool:
    """True if the program factorises a matrix of at least this size in float32, and is cheap to check."""
    if program.dtype != np.float32 or any(site.discrete for site in program.latents):
        return False
    equations = of_jax.equations(program.graph.jaxpr)
    matrices = [eqn.invars[0] for eqn in equations if eqn.primitive.name in of_jax.FACTORISATIONS]
    if all(of_jax.type_of(matrix).shape[-1] < least_rows for matrix in matrices):
        return False
    return not any(site.in_scan for site in program.latents) or program.graph.work() < _MOST_WORK


def _around(fit: Gaussian) -> np.ndarray:
    """Draw test points from the Gaussian `fit` at a posterior mode.

    In many dimensions they are pulled towards its mean, as a curved posterior soon departs from the Gaussian.
    """
    noise = np.random.default_rng(0).standard_normal((2 * _POINTS, fit.dim))
    return fit(noise * min(1, 3 / np.sqrt(fit.dim)))


def _compare_precisions(experiment: Experiment, exact: Target, z: np.ndarray) -> None:
    """Raise if, at the points z, the float32 density is NaN, zero or noisy where float64's `exact` isn't."""
    errors = _rounding_errors(experiment, exact, z)
    lost = np.isinf(errors)
    finite = errors[~lost]
    if lost.mean() > 0.05:
        what = f"is NaN or zero in float32 at {lost.mean():.0%} of the posterior's points, and not in float64"
    elif (noise := np.ptp(np.quantile(finite, [0.16, 0.84])) / 2) > _NOISE:
        what = f"has rounding errors of {noise:.2g} in its logarithm in float32"
    else:
        return
    cause = "A nearly singular matrix does that, such as a covariance with a tiny jitter"
    raise ValueError(f"The density{experiment.where} {what}. {cause}. {_ADVICE}")


def _rounding_errors(experiment: Experiment, exact: Target, z: np.ndarray) -> np.ndarray:
    """Subtract float64's log density from float32's at points z (N, dim).

    The result is zero where rounding z or the final sum explains the difference, as in a chaotic model.
    """
    rounded, nudge = experiment.target.log_density(z), 1e-7 * z[::-1]
    with jax.enable_x64(True):
        values = exact.log_density(z)
        nudged = exact.log_density(z + nudge)
    with np.errstate(invalid="ignore"):
        errors = rounded - values
        explained = 30 * abs(nudged - values) + 1e-6 * abs(values)
        return np.where((values > -1e30) & (abs(errors) > explained), errors, 0)


@exclusive
def _exact_target(experiment: Experiment) -> Target | None:
    """Return the experiment's density, to be called in float64 alone, or None if the model needs float32."""
    program = experiment.program
    data = jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, experiment.data)
    first = program.derived.once("float64", lambda: _trace_in_float64(program, data))
    return first and Target(first.density, (data, first.args[1]))


def _trace_in_float64(program: Program, data: Arrays) -> Target | None:
    """Trace the program's density again in float64. Return None if it has callbacks or needs float32."""
    if program.graph.hasher.callbacks:  # Callbacks run in other threads, which keep the process's precision.
        return None
    of_jax.forget_conversions()
    try:
        with jax.enable_x64(True):
            point = jax.ShapeDtypeStruct((program.dim,), np.float64)
            graph = Graph.trace(lambda z, data: program.outputs_at(z, data)["terms"], point, data)
    except TypeError:  # This happens if a scan's carry starts from a float32 array.
        return None
    finally:
        of_jax.forget_conversions()
    graph = graph.select()
    return Target(Density(with_constants(graph), program.dim, 8), (data, graph.constants))
