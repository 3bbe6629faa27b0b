"""Lowering a closed-form model's roll-out error by gradients (Héas and Herzet, section 3.3 and equation 18).

A trial run holds one fold out, and finds how many iterations lower the error there. If some do, the model
itself gets that many on all the draws, and the one of the two that fits them better is kept.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice
from math import ceil
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

from ppl_rom import device
from ppl_rom.rom.assess import Assessment
from ppl_rom.rom.dynamics import ForcingOf, Stepper
from ppl_rom.rom.subspace.linalg import slices
from ppl_rom.rom.subspace.subspace import Spread
from ppl_rom.rom.validation.folds import counted_steps, fold_steps
from ppl_rom.rom.validation.longrun import REACH, UNBOUNDED, LongRuns
from ppl_rom.rom.validation.whitening import Whitening, probes_needed
from ppl_rom.rom.validation.windows import Windows, cut_windows, squared_errors
from ppl_rom.types import Arrays

_Batch = tuple[np.ndarray, Windows]  # the true reduced states (1 + H, B, k) of B windows, and the windows
_Model = TypeVar("_Model", bound=Stepper)

HORIZON = 64  # longer trajectories are cut into roll-outs of so many steps
MOST_STEPS, MOST_WINDOWS = 8192, 1024  # that are fitted; half as many are held out
BATCH = 32  # roll-outs in one call
ITERATIONS, PATIENCE = 200, 15  # the most iterations, and the most without a gain on the held-out fold
WORTH_KEEPING = 0.98  # held-out squared error must fall to this share
FIRST_STEP = 0.1  # the change of the roll-outs that L-BFGS tries first, as a share of their error
JITTER = 0.1  # the noise on the starts of the preconditioner's roll-outs, as a share of the spread
LONG_RUN_SLACK = 2.0  # the factor by which the squared mismatch of long runs may grow


def refined(
    dynamics: _Model, forcing: ForcingOf, assessment: Assessment, without: Callable[[int], Arrays] | None
) -> tuple[_Model, dict]:
    """Tune the dynamics' `operators` by gradient descent on the roll-out error, if that makes them better.

    Returns the new or the unchanged dynamics, and summary entries that say which.

    Better means a lower held-out error, with long runs that are about as near the draws as before.
    Operators that were fitted to the draws need `without(fold)`, the same fit without that fold's steps, to
    start the trial from: on steps that it has seen, a fit looks better than it is.
    """
    draws, operators = assessment.draws, vars(dynamics)["operators"]
    folds = [(fold, steps) for fold, steps in enumerate(fold_steps(draws)) if steps.any()]
    if len(folds) < 2:
        raise ValueError("refine=True needs steps to hold out, and the draws have only one. Leave it out.")
    (fold, own), counted = folds[len(folds) // 2], counted_steps(draws)
    horizon = min(HORIZON, int(draws.lengths.max()) - 1)
    most = min(MOST_STEPS // horizon, MOST_WINDOWS)
    parts = [(counted & ~own, most), (own, most // 2), (counted, most)]
    cuts = [cut_windows(draws, steps, horizon, count).driven_by(forcing) for steps, count in parts]
    size = min(BATCH, len(cuts[-1].trajectory))
    others, held_out, everything = (_batches(each, size, assessment.reduced) for each in cuts)

    runs = LongRuns(assessment, forcing)
    objective = _Objective(dynamics, runs.spread)
    later = assessment.missed.take(cuts[1].rows(draws)[:, 1:])
    missed = np.average(later, weights=cuts[1].weights) / runs.spread.typical**2  # whatever the operators
    start = without(fold) if without else operators
    tried, iterations, share = _trial(objective, start, others, held_out, missed)
    figures = {"refined": 0, "refinement_gain": np.sqrt(share), "refinement_iterations": iterations}
    if share >= WORTH_KEEPING:
        return dynamics, figures

    found = tried, _descend(objective, operators, everything, iterations)
    better = _with_operators(dynamics, min(found, key=lambda each: objective(each, everything)[0]))
    (was_bounded, before), (bounded, after) = runs.judge(dynamics), runs.judge(better)
    if after > LONG_RUN_SLACK * before or (was_bounded and not bounded and UNBOUNDED * share >= 1):
        return dynamics, figures
    return better, figures | {"refined": 1} | runs.figures(bool(bounded), float(after))


class _Objective:
    """The weighted mean squared roll-out error, as a share of the variance, by one compiled function."""

    def __init__(self, dynamics: Stepper, spread: Spread) -> None:
        self._scale, limit = spread.typical, REACH**2 * spread.largest

        def value(operators: Arrays, batch: _Batch, noise: np.ndarray, share: float) -> jax.Array:
            """Give `share` times the roll-out error, plus the weighted path's inner product with `noise`.

            So one compiled gradient serves both the descent and the preconditioner's random gradients.
            """
            model, (states, windows) = _with_operators(dynamics, operators), batch

            @jax.checkpoint
            def step(reduced: jax.Array, inputs: Arrays) -> tuple[jax.Array, jax.Array]:
                after = model.step(reduced, windows.params or None, inputs or None)
                # A blow-up stays a finite error.
                after = jnp.clip(after, spread.origin - limit, spread.origin + limit)
                return after, after / self._scale

            inputs = {name: series.swapaxes(0, 1) for name, series in windows.inputs.items()}
            _, path = jax.lax.scan(step, states[0], inputs, windows.horizon)
            error = squared_errors(path, states[1:] / self._scale, windows.weights.T).sum()
            roots = jnp.sqrt(windows.weights.T)[..., None]
            return share * error + jnp.vdot(noise * roots, path)

        self._compiled = device.jit(jax.value_and_grad(value))

    def __call__(self, operators: Arrays, batches: list[_Batch]) -> tuple[float, Arrays]:
        """Give the roll-out error over all `batches`, and its gradient with respect to `operators`."""
        operators, noise = jax.device_put(operators), np.zeros_like(batches[0][0][1:])
        parts = [self._compiled(operators, batch, noise, 1.0) for batch in batches]
        return jax.tree.map(lambda *each: np.sum(each, axis=0, dtype=np.float64), *jax.device_get(parts))

    def whitenings(self, operators: Arrays, batches: list[_Batch]) -> dict[str, Whitening]:
        """Make a preconditioner for each operator, from random gradients Jᵀε.

        J is the roll-outs' Jacobian and ε is standard normal, so their covariance is the Gauss-Newton matrix.
        Starts are jittered, or weights on directions that the draws hardly fill would get huge steps.
        """
        rng, probes = np.random.default_rng(0), []
        count = max(probes_needed(each.shape) for each in operators.values())
        for states, windows in islice(cycle(batches), count):
            noise = rng.standard_normal(states.shape)
            jittered = states + JITTER * self._scale / states.shape[-1] ** 0.5 * noise
            _, gradient = self._compiled(operators, (jittered, windows), noise[1:] * len(batches) ** 0.5, 0.0)
            probes.append(gradient)
        stacks = jax.tree.map(lambda *each: np.array(each, np.float64), *probes)
        return {name: Whitening.of(np.nan_to_num(each, posinf=0, neginf=0)) for name, each in stacks.items()}


def _trial(
    objective: _Objective, start: Arrays, fitted: list[_Batch], held_out: list[_Batch], missed: float
) -> tuple[Arrays, int, float]:
    """Minimise the error of the `fitted` roll-outs, stopping early when that of the `held_out` ones stalls.

    Returns the operators of least held-out squared error, their iteration, and that error over the start's.
    `missed` is the part of that error which lies outside the basis.
    """
    best, errors = start, [missed + objective(start, held_out)[0]]

    def watch(operators: Arrays) -> None:
        """Record the held-out error and the best operators, and stop when the error no longer falls."""
        nonlocal best
        error = missed + objective(operators, held_out)[0]
        best = operators if error < min(errors) else best
        errors.append(error)
        if min(errors) > WORTH_KEEPING * min(errors[:-PATIENCE], default=np.inf):
            raise StopIteration

    _descend(objective, start, fitted, ITERATIONS, watch)
    at = int(np.argmin(errors))
    return best, at, errors[at] / errors[0] if at else 1.0


def _descend(
    objective: _Objective, start: Arrays, batches: list[_Batch], count: int, watch: Callable | None = None
) -> Arrays:
    """Take `count` iterations of L-BFGS on the log roll-out error, in float64 whatever JAX's precision.

    `watch` gets the operators after each iteration, and may end the descent by raising StopIteration.
    """
    first = objective(start, batches)[0]
    if not 0 < first < np.inf:
        return start
    whitenings, unit = objective.whitenings(start, batches), FIRST_STEP * np.sqrt(first)
    ends = np.cumsum([each.size for each in start.values()])

    def operators_at(point: np.ndarray) -> Arrays:
        pieces = zip(start.items(), np.split(unit * point, ends[:-1]), strict=True)
        return {name: array + whitenings[name].push(x.reshape(array.shape)) for (name, array), x in pieces}

    def log_error(point: np.ndarray) -> tuple[float, np.ndarray]:
        """Give the log of the error over the start's, and its gradient in preconditioned coordinates."""
        error, slopes = objective(operators_at(point), batches)
        gradient = np.concatenate([whitenings[name].pull(slopes[name]).ravel() for name in start])
        if not (0 < error < np.inf and np.isfinite(gradient).all()):
            return 1.0, np.zeros_like(point)  # worse than the start, so the line search backs off
        return np.log(error / first), gradient * (unit / error)

    options = {"maxiter": count, "maxfun": 2 * count + 20, "maxcor": 30, "gtol": 0}
    origin = np.zeros(ends[-1])
    callback = (lambda point: watch(operators_at(point))) if watch else None
    found = minimize(log_error, origin, jac=True, method="L-BFGS-B", callback=callback, options=options)
    return operators_at(found.x)


def _with_operators(dynamics: _Model, operators: Arrays) -> _Model:
    """Replace the operators. Dynamics that have constraints move them to the nearest that keep those."""
    if hasattr(dynamics, "constrained"):
        operators = dynamics.constrained(operators)
    return replace(dynamics, operators=operators)  # type: ignore[type-var]  # see `Dynamics`


def _batches(windows: Windows, size: int, reduced: np.ndarray) -> list[_Batch]:
    """Split the stretches of trajectory `windows` into batches of `size`, each with its true reduced states.

    All have one shape, so that one compilation serves all. The weights are scaled to sum to one.
    """
    count = size * ceil(len(windows.trajectory) / size)
    windows = windows._replace(weights=windows.weights / windows.weights.sum()).padded(count)
    return [(reduced[each.trajectory, each.times.T], each) for each in map(windows.part, slices(count, size))]
