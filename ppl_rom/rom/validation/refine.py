"""Lowering the roll-out error (18) by gradients, from a closed-form model: the paper's section 3.3.

A trial run holds one fold out, and finds how many iterations lower the error there. If some do, the model
itself gets that many on all the draws, and the one of the two that fits them better is kept.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import cycle, islice
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

from ppl_rom import device
from ppl_rom.rom.assess import Assessment
from ppl_rom.rom.dynamics import ForcingOf, Refinable
from ppl_rom.rom.validation.folds import step_folds
from ppl_rom.rom.validation.longrun import REACH, UNBOUNDED, LongRuns
from ppl_rom.rom.validation.whitening import Whitening, probes_needed
from ppl_rom.rom.validation.windows import Windows, counted_steps, cut_windows

Operators = dict[str, Any]

HORIZON = 64  # longer trajectories are cut into roll-outs of so many steps
MOST_STEPS, MOST_WINDOWS = 8192, 1024  # that are fitted; half as many are held out
BLOCK = 32  # roll-outs in one call
ITERATIONS, PATIENCE = 200, 15  # the most, and how many may pass without a gain on the held-out fold
WORTH_KEEPING = 0.98  # held-out squared error must fall to this share
FIRST_STEP = 0.1  # the change of the roll-outs that L-BFGS tries first, as a share of their error
JITTER = 0.1  # of the probes' starts, as a share of the spread
LONG_RUN_SLACK = 2.0  # the factor by which the squared mismatch of long runs may grow


@runtime_checkable
class Constrained(Protocol):
    def constrained(self, operators: Operators, xp: Any) -> Operators:
        """Operators near the given ones that keep the model's constraints, in NumPy or in JAX."""


class RollOutBatch(NamedTuple):
    """B roll-outs of H steps."""

    states: np.ndarray  # (H + 1, B, k)
    weights: np.ndarray  # (H, B)
    params: dict[str, np.ndarray]  # (B, ...)
    inputs: dict[str, np.ndarray]  # (H, B, ...)


def refine(
    dynamics: Any,
    forcing: ForcingOf,
    assessment: Assessment,
    without: Callable[[int], Operators] | None = None,
) -> tuple[Any, dict]:
    """`Refinable` dynamics with better operators, or as they were, and figures that say which.

    Better means a lower held-out error, with long runs that are about as near the draws as before.
    Operators that were fitted to the draws need `without(fold)`, the same fit without that fold's steps, to
    start the trial from: on steps that it has seen, a fit looks better than it is.
    """
    draws = assessment.draws
    counted, folds = counted_steps(draws), step_folds(draws)[:, :-1]
    numbers = np.unique(folds[counted])
    if len(numbers) < 2:
        raise ValueError("refine=True needs steps to hold out, and the draws have only one. Leave it out.")
    fold, horizon = int(numbers[len(numbers) // 2]), min(HORIZON, int(draws.lengths.max()) - 1)
    most = min(MOST_STEPS // horizon, MOST_WINDOWS)
    parts = [(counted & (folds != fold), most), (counted & (folds == fold), most // 2), (counted, most)]
    cuts = [cut_windows(draws, steps, horizon, count) for steps, count in parts]
    size = min(BLOCK, len(cuts[-1].trajectory))
    others, held_out, everything = (list(_blocks(each, size, assessment.reduced, forcing)) for each in cuts)

    runs = LongRuns(assessment, forcing)
    objective = _Objective(dynamics, runs)
    later = assessment.missed[cuts[1].trajectory[:, None], cuts[1].times[:, 1:]]
    missed = np.average(later, weights=cuts[1].weights) / runs.variance  # whatever the operators
    start = without(fold) if without else dynamics.operators
    tried, iterations, share = _trial(objective, start, others, held_out, missed)
    figures = {"refined": 0, "refinement_gain": np.sqrt(share), "refinement_iterations": iterations}
    if share >= WORTH_KEEPING:
        return dynamics, figures

    found = tried, _descend(objective, dynamics.operators, everything, iterations)
    better = _with_operators(dynamics, min(found, key=lambda each: objective(each, everything)[0]), np)
    (was_bounded, before), (bounded, after) = runs.judge(dynamics), runs.judge(better)
    if after > LONG_RUN_SLACK * before or (was_bounded and not bounded and UNBOUNDED * share >= 1):
        return dynamics, figures
    return better, figures | {"refined": 1} | runs.figures(bounded, after)


class _Objective:
    """The weighted mean squared roll-out error, as a share of the variance, by one compiled function."""

    def __init__(self, dynamics: Refinable, runs: LongRuns) -> None:
        self._spread, limit = float(np.sqrt(runs.variance)), REACH * np.sqrt(runs.bound)

        def squares(operators: Operators, block: RollOutBatch, noise: Any, share: Any) -> jax.Array:
            model = _with_operators(dynamics, operators, jnp)

            @jax.checkpoint
            def step(reduced: jax.Array, inputs: dict) -> tuple[jax.Array, jax.Array]:
                after = model.step(reduced, block.params or None, inputs or None)
                after = jnp.clip(
                    after, runs.mean - limit, runs.mean + limit
                )  # a blow-up stays a finite error
                return after, after

            path = jax.lax.scan(step, block.states[0], block.inputs, len(block.weights))[1]
            gaps = (path - block.states[1:]) / self._spread * jnp.sqrt(block.weights)[..., None]
            return jnp.sum(gaps * (share * gaps + noise))

        self._compiled = device.jit(jax.value_and_grad(squares))

    def __call__(self, operators: Operators, blocks: list[RollOutBatch]) -> tuple[float, Operators]:
        """The error and its gradient."""
        operators, noise = jax.device_put(operators), np.zeros(blocks[0].states[1:].shape)
        parts = [self._compiled(operators, block, noise, 1.0) for block in blocks]
        return jax.tree.map(lambda *each: np.sum(each, axis=0, dtype=np.float64), *jax.device_get(parts))

    def whitenings(self, operators: Operators, blocks: list[RollOutBatch]) -> dict[str, Whitening]:
        """From Jᵀε for the roll-outs' Jacobian J and normal ε, whose covariance is the Gauss-Newton matrix.

        Starts are jittered, or weights on directions that the draws hardly fill would get huge steps.
        """
        rng, probes = np.random.default_rng(0), []
        for block in islice(cycle(blocks), max(probes_needed(each.shape) for each in operators.values())):
            noise = rng.standard_normal(block.states.shape)
            jittered = block._replace(
                states=block.states + JITTER * self._spread / noise.shape[-1] ** 0.5 * noise
            )
            probes.append(self._compiled(operators, jittered, noise[1:] * len(blocks) ** 0.5, 0.0)[1])
        stacks = jax.tree.map(lambda *each: np.array(each, np.float64), *probes)
        return {name: Whitening.of(np.nan_to_num(each, posinf=0, neginf=0)) for name, each in stacks.items()}


def _trial(
    objective: _Objective,
    start: Operators,
    fitted: list[RollOutBatch],
    held_out: list[RollOutBatch],
    missed: float,
) -> tuple[Operators, int, float]:
    """The operators of least held-out squared error, their iteration, and that error over the start's."""
    best, errors = start, [missed + objective(start, held_out)[0]]

    def has_stalled(operators: Operators) -> bool:
        nonlocal best
        error = missed + np.nan_to_num(objective(operators, held_out)[0], nan=np.inf)
        best = operators if error < min(errors) else best
        errors.append(error)
        return len(errors) > PATIENCE and min(errors) > WORTH_KEEPING * min(errors[:-PATIENCE])

    _descend(objective, start, fitted, ITERATIONS, has_stalled)
    at = int(np.argmin(errors))
    return best, at, errors[at] / errors[0] if at else 1.0


def _descend(
    objective: _Objective,
    start: Operators,
    blocks: list[RollOutBatch],
    iterations: int,
    is_done: Callable[[Operators], bool] = lambda operators: False,
) -> Operators:
    """L-BFGS on the logarithm of the error, in float64 whatever JAX's precision."""
    first = objective(start, blocks)[0]
    if not 0 < first < np.inf:
        return start
    whitenings, unit = objective.whitenings(start, blocks), FIRST_STEP * np.sqrt(first)
    ends = np.cumsum([each.size for each in start.values()])

    def operators_at(point: np.ndarray) -> Operators:
        pieces = zip(start, np.split(unit * point, ends[:-1]), strict=True)
        return {name: start[name] + whitenings[name].push(x.reshape(start[name].shape)) for name, x in pieces}

    def log_error(point: np.ndarray) -> tuple[float, np.ndarray]:
        error, slopes = objective(operators_at(point), blocks)
        gradient = np.concatenate([whitenings[name].pull(slopes[name]).ravel() for name in start])
        if not (0 < error < np.inf and np.isfinite(gradient).all()):
            return 1.0, np.zeros_like(point)  # worse than the start, so the line search backs off
        return np.log(error / first), gradient * (unit / error)

    def check(point: np.ndarray) -> None:
        if is_done(operators_at(point)):
            raise StopIteration

    options = {"maxiter": iterations, "maxfun": 2 * iterations + 20, "maxcor": 30, "gtol": 0}
    found = minimize(
        log_error, np.zeros(ends[-1]), jac=True, method="L-BFGS-B", callback=check, options=options
    )
    return operators_at(found.x)


def _with_operators(dynamics: Any, operators: Operators, xp: Any) -> Any:
    if isinstance(dynamics, Constrained):
        operators = dynamics.constrained(operators, xp)
    return replace(dynamics, operators=operators)


def _blocks(windows: Windows, size: int, reduced: np.ndarray, forcing: ForcingOf) -> Iterator[RollOutBatch]:
    """Of one shape, so that one compilation serves all."""
    windows = windows.padded(-(-len(windows.trajectory) // size) * size)
    params, inputs = windows.forcing(forcing)
    for start in range(0, len(windows.trajectory), size):
        rows = slice(start, start + size)
        yield RollOutBatch(
            reduced[windows.trajectory[rows], windows.times[rows].T],
            windows.weights[rows].T / windows.weights.sum(),
            {name: values[rows] for name, values in params.items()},
            {name: values[rows].swapaxes(0, 1) for name, values in inputs.items()},
        )
