"""Refuse, before any long run, a density that float32 can't resolve.

Every random point here comes from a fixed seed, so that a check which passes changes no draw.
"""

import gc
from collections.abc import Iterator
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.extend import core

from ppl_rom.program.flat import Program
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.scan import HANDLER_LOCK
from ppl_rom.samplers.experiment import Experiment
from ppl_rom.transport.gaussian import Gaussian
from ppl_rom.transport.modes.laplace import DENSE_LIMIT, laplace_fits
from ppl_rom.transport.target import Density, Target

_FACTORISATIONS = ("cholesky", "eigh", "lu", "svd", "triangular_solve")
_SMALL_MATRIX = 4  # rows: the covariance of a few states, which is no reason to compile anything more
_MOST_WORK = 2**26  # elements in one evaluation of a noisy chain as a whole, which its samplers never make
_POINTS = 32
_NOISE = 0.3  # in a log density: with more, no step size gets NUTS to its acceptance rate

_in_float64: WeakKeyDictionary[Program, tuple[Density, list[np.ndarray]] | None] = WeakKeyDictionary()


def check_factorisations(experiment: Experiment) -> None:
    """Raise if float32 spoils a matrix factorisation where the posterior lies. It needs no fit.

    Most programs pass on prior draws alone. Where those show NaN or noise, the program is traced again in
    float64, its mode is found there, and the two precisions are compared around that.
    """
    if not _factorises_in_float32(experiment.program):
        return
    z = np.random.default_rng(0).standard_normal((_POINTS, experiment.program.dim))
    nudge = 1e-4 * z[::-1]
    behind, values, ahead = np.split(experiment.target.log_density(np.vstack([z - nudge, z, z + nudge])), 3)
    with np.errstate(invalid="ignore"):
        if (abs(behind - 2 * values + ahead) < _NOISE + 1e-5 * abs(values)).all():
            return
    if not (exact := _exact_target(experiment)) or not _rounding_errors(experiment, exact, z).any():
        return
    with jax.enable_x64(True):
        best = z[np.argsort(-exact.log_density(z))[: _POINTS // 4]]
        fits = laplace_fits(exact, best[:2])
    _compare_precisions(experiment, exact, _around(fits[0].gaussian) if fits else best)


def check_resolution(experiment: Experiment, target: Target, fit: Gaussian) -> None:
    """Raise if rounding, and not the model, shapes the density around the `fit` at a mode of `target`.

    On lines through the fit, rounding shows as plateaus a standard deviation wide, or as noise over far less.
    """
    if experiment.program.dtype != np.float32:
        return
    rng = np.random.default_rng(0)
    directions = rng.standard_normal((2, 1, fit.dim))
    lines = np.linspace(-1, 1, 8)[:, None] * directions / np.linalg.norm(directions, axis=-1, keepdims=True)
    points = fit(np.stack([lines, lines / 50]).reshape(-1, fit.dim))
    wide, narrow = target.log_density(points).reshape(2, 2, -1)
    with np.errstate(invalid="ignore"):
        plateaus, noise = np.median(abs(np.diff(wide))) < 1e-3, np.median(abs(np.diff(narrow, 3)))
    spacing = np.spacing(abs(fit.mean).astype(np.float32)) * rng.choice([-1, 1], fit.dim)
    if plateaus or 2 < noise < np.inf or np.linalg.norm(fit.stretch(spacing, -1)) > 1:
        raise _needs_x64(f"The posterior{experiment.where} is too narrow for float32 to resolve")
    if _factorises_in_float32(experiment.program, least_rows=2):  # the data may lead beyond all prior draws
        points = _around(fit)
        doubtful = not (noise < _NOISE and np.isfinite(target.log_density(points)).all())
        if doubtful and (exact := _exact_target(experiment)):
            _compare_precisions(experiment, exact, points)


def check_resolution_above(experiment: Experiment, start: np.ndarray) -> None:
    """`check_resolution` at the mode above `start`, for a sampler that makes no fit of its own.

    Centred latents and noisy steps are passed over: their joint mode may lie in a funnel's neck.
    """
    program = experiment.program
    plain = not program.centred and not any(site.in_scan for site in program.latents)
    if plain and program.dtype == np.float32 and program.dim <= DENSE_LIMIT:
        for fit in laplace_fits(experiment.target, start[None]):
            check_resolution(experiment, experiment.target, fit.gaussian)


def _needs_x64(problem: str) -> ValueError:
    return ValueError(f"{problem}. Call numpyro.enable_x64() first.")


def _factorises_in_float32(program: Program, least_rows: int = _SMALL_MATRIX + 1) -> bool:
    if program.dtype != np.float32 or any(site.discrete for site in program.latents):
        return False
    if not any(rows >= least_rows for rows in _factorised_sizes(program.graph.jaxpr)):
        return False
    return not any(site.in_scan for site in program.latents) or program.graph.work() < _MOST_WORK


def _factorised_sizes(jaxpr: core.Jaxpr) -> Iterator[int]:
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _FACTORISATIONS:
            yield eqn.invars[0].aval.shape[-1]  # type: ignore[attr-defined]
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _factorised_sizes(inner)


def _around(fit: Gaussian) -> np.ndarray:
    """Draws from the fit. In many dimensions they are pulled in, since a curved posterior soon leaves it."""
    noise = np.random.default_rng(0).standard_normal((2 * _POINTS, fit.dim))
    return fit(noise * min(1, 3 / np.sqrt(fit.dim)))


def _compare_precisions(experiment: Experiment, exact: Target, z: np.ndarray) -> None:
    errors = _rounding_errors(experiment, exact, z)
    if (lost := np.isinf(errors)).mean() > 0.05:
        what = f"is NaN or zero in float32 at {lost.mean():.0%} of the posterior's points, and not in float64"
    elif (noise := np.subtract(*np.quantile(errors[~lost], [0.84, 0.16])) / 2) > _NOISE:
        what = f"has rounding errors of {noise:.2g} in its logarithm in float32"
    else:
        return
    raise _needs_x64(
        f"The density{experiment.where} {what}. A nearly singular matrix does that, such as a covariance "
        "with a tiny jitter"
    )


def _rounding_errors(experiment: Experiment, exact: Target, z: np.ndarray) -> np.ndarray:
    """float32's log density less float64's; zero where rounding z or the sum explains it, as under chaos."""
    rounded = experiment.target.log_density(z)
    with jax.enable_x64(True):
        values, nudged = np.split(exact.log_density(np.vstack([z, z + 1e-7 * z[::-1]])), 2)
    with np.errstate(invalid="ignore"):
        errors, explained = rounded - values, 30 * abs(nudged - values) + 1e-6 * abs(values)
        return np.where((values > -1e30) & (abs(errors) > explained), errors, 0)


def _exact_target(experiment: Experiment) -> Target | None:
    """The experiment's density, to be called in float64 alone; None if the model insists on float32."""
    program = experiment.program
    data = {
        name: value.astype(np.float64) if value.dtype.kind == "f" else value
        for name, value in experiment.data.items()
    }
    with HANDLER_LOCK:
        if program not in _in_float64:
            _in_float64[program] = _trace_in_float64(program, data)
    return (traced := _in_float64[program]) and Target(traced[0], (data, traced[1]))


def _trace_in_float64(
    program: Program, data: dict[str, np.ndarray]
) -> tuple[Density, list[np.ndarray]] | None:
    if program.graph.hasher.callbacks:  # callbacks run in other threads, which keep the process's precision
        return None
    _forget_converted_arrays()
    try:
        with jax.enable_x64(True):
            point = jax.ShapeDtypeStruct((program.dim,), np.float64)
            graph = Graph.trace(lambda z, data: program._everything(z, data)["terms"], point, data)
            graph = graph.select(lambda terms: terms)
    except TypeError:  # as when a scan's carry starts from a float32 array
        return None
    finally:
        _forget_converted_arrays()
    return Density(lambda z, args: graph(z, args[0], constants=args[1]), program.dim, 8), graph.constants


def _forget_converted_arrays() -> None:
    """JAX reuses its conversion of a NumPy array, in any precision, while a cached trace holds it."""
    jax.clear_caches()
    gc.collect()
