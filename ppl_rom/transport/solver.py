"""Minimise KL(T♯ρ ‖ π) = log Z - E[ℓ] over a triangular map's coefficients, where ℓ is the log weight.

The objective is λ log Ẑ - mean ℓ, where Ẑ is the mean of exp ℓ over the same points. Far from the optimum Ẑ
is too noisy to use, so λ = 0, and the steps are quasi-Newton. Near it λ tends to 1, and the steps are
Gauss-Newton. The two sampling errors then cancel: the objective is about ½ Var ℓ, and zero at an exact map
whatever the points. With λ = 1 throughout, a map could lower it by shrinking onto a part of the target;
while λ > 0, the charge of `coverage` is added against that too.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl_rom.device import Array, choose, either, jit_once, loop, namespace, on_accelerator, pytree
from ppl_rom.transport.coverage import Shortfall, TailPoints
from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.transport.padding import fill, pad_maps, standard_size
from ppl_rom.transport.points import Points
from ppl_rom.transport.quality import HostDensity, add_evaluations
from ppl_rom.transport.triangular import Linearisation, TriangularMap

_MIN_STIFFNESS = 0.3
_MEMORY = 12  # secant pairs
_SECANT_LIMIT = 0.9  # above this λ, Gauss-Newton does better alone
_MAX_SLOPE_STEP = 0.5  # in a coefficient of h: longer steps can jump across h = 0, to a poor local minimum
_LEAST_ROWS = 1024  # on an accelerator, points and witnesses are padded to standard sizes


@dataclass(frozen=True, eq=False)
class Problem:
    """What stays fixed while the coefficients move."""

    target: HostDensity
    points: Points
    witnesses: TailPoints


@pytree(
    *("map", "inside", "weights", "errors", "divergence"),
    *("_values", "_gradient", "_all_weights", "_log_evidence"),
    static=("problem",),
)
class TrialMap:
    """A map on the training points, for one batch of the target's gradients. In NumPy, or under a JAX trace.

    If some points have no density, the objective is that of the map cut down to the target's support.
    """

    def __init__(self, transport: TriangularMap, problem: Problem) -> None:
        self.map, self.problem = transport, problem
        xp, points = self.xp, problem.points
        values, gradient = problem.target.value_and_grad(self._local.z)
        self._values, self.inside = values, xp.isfinite(values)
        # Points outside stand for the flow across the support's edge, with about the map's own score.
        self._gradient = xp.where(self.inside[:, None], gradient, -points.x / self._local.slope.T)
        share = points.weights @ self.inside
        self._all_weights = points.weights / choose(share > 0, share, 1.0)
        self.weights = self.inside * self._all_weights

        def weigh() -> tuple[Array, Array, Array]:
            log_weights = values + self._local.log_det - standard_normal_log_density(points.x)
            peak = log_weights.max()
            level = peak + xp.log(self.weights @ xp.exp(log_weights - peak))
            errors = xp.where(self.inside, log_weights - level, 0)
            return errors, self.weights @ (xp.expm1(errors) - errors), level + xp.log(share)

        self.errors, self.divergence, self._log_evidence = either(
            share > 0, weigh, lambda: (xp.zeros_like(values), np.inf, 0.0)
        )

    @property
    def xp(self) -> Any:
        return namespace(self.map.coefficients)

    def at(self, coefficients: Array) -> "TrialMap":
        return TrialMap(type(self.map)(self.map.terms, coefficients), self.problem)

    def as_witnesses(self, count: int) -> TailPoints:
        """The `count` images of highest log weight. For NumPy alone."""
        rows = np.argsort(np.where(self.inside, -self.errors, np.inf))[: min(count, self.inside.sum())]
        log_mass = self._log_evidence + self.errors[rows] + np.log(self.weights[rows])
        return TailPoints(self._local.z[rows], self._values[rows], log_mass)

    @cached_property
    def _local(self) -> Linearisation:
        return Linearisation(self.map, self.problem.points.x)

    @cached_property
    def shortfall(self) -> Shortfall:
        return Shortfall(self.map, self.problem.witnesses, self._log_evidence)

    @property
    def trust(self) -> Array:
        """λ: zero unless the importance weights are even enough to estimate Z and its gradient."""
        xp, terms = self.xp, self.map.terms
        effective = 1 / xp.sum((self.weights * xp.exp(self.errors)) ** 2)
        enough = effective > 1.5 * (len(terms) if terms.live is None else terms.live.sum())
        return choose(enough, xp.maximum(1 - self.divergence**0.5, 0), 0.0)

    @cached_property
    def jacobian(self) -> Array:
        """``(terms, N)``: the derivatives of ℓ by the coefficients."""
        return self._local.coefficient_gradient(self._gradient)

    def residuals(self) -> Array:
        """``(N, dim)``: ∇ₓℓ, which is zero if the map is exact."""
        return self._local.point_gradient(self._gradient) + self.problem.points.x

    def loss(self, trust: Array) -> Array:
        loss = self.divergence - (1 - trust) * self._log_evidence
        return loss + either((trust > 0) & (loss < np.inf), lambda: self.shortfall.value, lambda: 0.0)

    def gradient(self, trust: Array) -> Array:
        gradient = self.jacobian @ (self._all_weights * (trust * self.xp.expm1(self.errors) + trust - 1))
        return gradient + either(trust > 0, lambda: self.shortfall.gradient(), lambda: 0.0)

    def curvature(self, trust: Array) -> Array:
        """A positive definite stand-in for the Hessian."""
        xp, doubt = self.xp, (1 - trust) ** 2
        matrix: Array = either(doubt > 1e-3, lambda: doubt * self._block_curvature(), lambda: 0.0)
        matrix += either(
            trust > 0, lambda: (1 - doubt) * self._gauss_newton() + self.shortfall.curvature(), lambda: 0.0
        )
        ridge = max(1e-6, 100 * float(np.finfo(matrix.dtype).eps))
        return matrix + xp.diag(ridge * xp.diag(matrix) + 1e-9)

    def _gauss_newton(self) -> Array:
        """That of reweighted least squares on ℓ, in which very low log weights count linearly."""
        xp = self.xp
        errors = xp.where(self.errors == 0, 1e-20, self.errors)
        weights = self.weights * xp.expm1(errors) / errors
        scaled = (self.jacobian - (self.jacobian @ weights / weights.sum())[:, None]) * xp.sqrt(weights)
        return scaled @ scaled.T

    def _block_curvature(self) -> Array:
        """The Hessian if each component stood alone, with the target's mean curvature by Stein's identity."""
        xp, slope = self.xp, self._local.slope.T
        stiffness = (self.weights @ (-self._gradient * slope * self.problem.points.x)).clip(_MIN_STIFFNESS)
        by_log_det = self._local.coefficient_gradient(xp.zeros_like(slope))
        by_move = self._local.coefficient_gradient(xp.sqrt(stiffness) / slope) - by_log_det
        scaled = xp.hstack([by_move, by_log_det]) * xp.tile(xp.sqrt(self._all_weights), 2)
        return _gram_within(scaled, self.map.terms.component)


def _gram_within(rows: Array, groups: Array) -> Array:
    """The inner products of `rows`, with zeros between different `groups`. NumPy skips those."""
    if namespace(rows) is not np:
        return rows @ rows.T * (groups[:, None] == groups)
    matrix = np.zeros((len(rows),) * 2)
    for group in range(groups.max() + 1):
        own = np.flatnonzero(groups == group)
        block = rows[own]
        matrix[own[:, None], own] = block @ block.T
    return matrix


def minimise(trial: TrialMap, tolerance: float, max_steps: int, precision: float) -> TrialMap:
    """Step until the next step promises to gain less than `precision` times min(divergence, 1).

    Below `tolerance`, go on only while the steps head for an exact map, and to a millionth of it at most.
    """
    limits = float(tolerance), int(max_steps), float(precision)
    if not on_accelerator():
        return _descend(trial, *limits).trial
    target, points, witnesses = trial.problem.target, trial.problem.points, trial.problem.witnesses
    rows = standard_size(len(points.x), _LEAST_ROWS)
    points = Points(np.resize(points.x, (rows, target.dim)), fill(points.weights, (rows,)))
    shape = (standard_size(len(witnesses.z), _LEAST_ROWS),)
    logs = (fill(values - target.offset, shape, -np.inf) for values in witnesses[1:])
    witnesses = TailPoints(fill(witnesses.z, shape), *logs)
    found, trials = jax.device_get(
        jit_once(_descend_on_device)(*pad_maps((trial.map, target)), points, witnesses, limits)
    )
    add_evaluations(target, max(int(trials) - 1, 0) * len(trial.weights))  # the next line makes one more
    return trial.at(found[: len(trial.map.terms)].astype(np.float64))


def _descend_on_device(
    start: TriangularMap, target: HostDensity, points: Points, witnesses: TailPoints, limits: Any
) -> tuple[Array, Array]:
    end = _descend(TrialMap(start, Problem(target, points, witnesses)), *limits)
    return end.trial.map.coefficients, end.trials


class _Descent(NamedTuple):
    trial: TrialMap
    secants: Array  # (2, _MEMORY, terms): the last steps, and their changes in the gradient; zeros at first
    before: tuple[Array, Array, Array]  # the last trial's coefficients, gradient and λ
    steps_left: Any
    trials: Any


def _descend(start: TrialMap, tolerance: Any, max_steps: Any, precision: Any) -> _Descent:
    xp = start.xp

    def unfinished(state: _Descent) -> Array:
        divergence = state.trial.divergence
        return (state.steps_left > 0) & (1e-6 * tolerance < divergence) & (divergence < np.inf)

    def iterate(state: _Descent) -> _Descent:
        trial, trust = state.trial, state.trial.trust
        gradient, coefficients = trial.gradient(trust), trial.map.coefficients
        pair = xp.stack([coefficients - state.before[0], trial.gradient(state.before[2]) - state.before[1]])
        longer = xp.concatenate([state.secants[:, 1:], pair[:, None]], axis=1)
        secants = choose(pair[0] @ pair[1] > 0, longer, state.secants)
        step = -_solve(trial.curvature(trust), secants * (trust < _SECANT_LIMIT), gradient)
        worthwhile = choose(trial.divergence < tolerance, 0.25, precision) * xp.minimum(trial.divergence, 1)
        allowed = choose(-gradient @ step / 2 >= worthwhile, choose(trust > 0, 3, 6), 0)
        trials, found, better = _line_search(trial, step, gradient, trust, allowed)
        trial, steps_left = choose(found, (better, state.steps_left - 1), (trial, 0))
        return _Descent(trial, secants, (coefficients, gradient, trust), steps_left, state.trials + trials)

    first = start.map.coefficients
    return loop(
        xp,
        unfinished,
        iterate,
        _Descent(start, xp.zeros((2, _MEMORY, len(first))), (first, first, 0.0), max_steps, 0),
    )


def _solve(curvature: Array, secants: Array, vector: Array) -> Array:
    """B⁻¹ vector, where B is `curvature` rescaled and updated by BFGS: two triangular solves."""
    xp, (steps, changes) = namespace(vector), secants
    products = xp.triu(steps @ changes.T)
    used = xp.diag(products) > 0
    upper = products + xp.diag(1.0 - used)
    shares = xp.linalg.solve(upper, steps @ vector)
    result, reply = xp.linalg.solve(curvature, xp.stack([vector - shares @ changes, changes[-1]], axis=1)).T
    result = result * either(used[-1], lambda: products[-1, -1] / (changes[-1] @ reply), lambda: 1.0)
    return result + xp.linalg.solve(upper.T, xp.diag(products) * shares - changes @ result) @ steps


def _line_search(
    trial: TrialMap, step: Array, gradient: Array, trust: Array, allowed: Any
) -> tuple[Any, Any, TrialMap]:
    """How many of the `allowed` lengths were tried, whether the last one lowered the loss, and its trial."""
    xp, start = trial.xp, trial.map.coefficients
    step = step / xp.maximum(1, abs(step * (trial.map.terms.part > 0)).max() / _MAX_SLOPE_STEP)
    loss = trial.loss(trust)

    def attempt(search: tuple[Any, Any, TrialMap]) -> tuple[Any, Any, TrialMap]:
        length = 0.3 ** search[0]
        other = trial.at(start + length * step)
        return search[0] + 1, other.loss(trust) < loss + 0.01 * length * gradient @ step, other

    return loop(xp, lambda search: (search[0] < allowed) & ~search[1], attempt, (0, np.False_, trial))
