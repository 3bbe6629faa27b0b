"""Find the coefficients of a triangular map T that minimise KL(map ‖ target) = log Z - E[ℓ].

Z is the integral of the unnormalised target π, and ℓ(x) = log π(T(x)) + log det ∇T(x) - log N(x; 0, I) is the
log importance weight of a standard normal point x.

The objective is λ log Ẑ - mean ℓ, where Ẑ, the mean of exp ℓ over the same points, estimates Z, and λ is the
trust put in that estimate. Far from the optimum Ẑ is too noisy to use, so λ = 0, and the steps are
quasi-Newton. Near it λ tends to 1, and the steps are Gauss-Newton. The two sampling errors then cancel: the
objective is about ½ Var ℓ, and zero at an exact map whatever the points. With λ = 1 throughout, a map could
lower it by shrinking onto a part of the target; while λ > 0, the penalty of `coverage` for missed tails is
added against that too.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ppl_rom.device import choose, either, fusable, fused, loop, namespace, pytree
from ppl_rom.transport.fitting.coverage import TailPenalty, TailPoints
from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.transport.line_search import StepOutcome, line_search
from ppl_rom.transport.padding import fill, pad_maps, standard_size
from ppl_rom.transport.points import Points
from ppl_rom.transport.quality import HostDensity, add_evaluations
from ppl_rom.transport.triangular import Linearisation, TriangularMap
from ppl_rom.types import Array

_MIN_STIFFNESS = 0.3
_MEMORY = 12  # secant pairs
_SECANT_LIMIT = 0.9  # above this `trust`, Gauss-Newton does better alone
_MAX_SLOPE_STEP = 0.5  # in a slope's square root: longer steps can jump across zero, to a poor local minimum
_LEAST_ROWS = 1024  # on an accelerator, training points and tail points are padded to standard sizes


@pytree("target", "points", "tails")
@dataclass(frozen=True, eq=False)
class Problem:
    """The fixed inputs of a map's fit: the target density, the training points, and tail points to cover."""

    target: HostDensity
    points: Points  # of the reference, on which the map is trained
    tails: TailPoints


@pytree(
    *("map", "inside", "weights", "errors", "divergence"),
    *("_values", "_gradient", "_all_weights", "_log_evidence"),
    static=("problem",),
)
class TrialMap:
    """A candidate map evaluated at the training points, which gives the fit's objective and its derivatives.

    It costs one batch of the target's gradients, and works in NumPy or under a JAX trace. If some points have
    no density, the objective is that of the map cut down to the target's support.

    Attributes:
        inside: ``(N,)``, True where the target has density.
        weights: ``(N,)``, the points' weights, which sum to 1 over those inside.
        errors: ``(N,)``, the log importance weights, less the log of the mean importance weight.
        divergence: minus the mean of `errors`, which estimates KL(map ‖ target).
    """

    def __init__(self, transport: TriangularMap, problem: Problem) -> None:
        self.map, self.problem = transport, problem
        xp, points = namespace(transport.coefficients), problem.points
        values, gradient = problem.target.value_and_grad(self._local.z)
        self._values, self.inside = values, xp.isfinite(values)
        # Points outside the support stand for the flow of mass across its edge. In place of the target's
        # gradient they get roughly that of the map's own log density.
        own_score = -points.x / self._local.slope.T
        self._gradient = xp.where(self.inside[:, None], gradient, own_score)
        share = points.weights @ self.inside
        self._all_weights = points.weights / choose(share > 0, share, 1.0)
        self.weights = self.inside * self._all_weights

        def weigh() -> tuple[np.ndarray, float, float]:
            """Find the centred log importance weights, and estimate the KL divergence and log evidence."""
            log_weights = values + self._local.log_det - standard_normal_log_density(points.x)
            peak = log_weights.max()
            log_mean = peak + xp.log(self.weights @ xp.exp(log_weights - peak))
            errors = xp.where(self.inside, log_weights - log_mean, 0)
            return errors, self.weights @ (xp.expm1(errors) - errors), log_mean + xp.log(share)

        nowhere = xp.zeros_like(values), np.inf, 0.0
        self.errors, self.divergence, self._log_evidence = either(share > 0, weigh, lambda: nowhere)

    def tail_points(self, count: int) -> TailPoints:
        """Pick the `count` mapped points of highest importance weight, where the map has too little density.

        This works in NumPy only, and not under a JAX trace.
        """
        order = np.argsort(np.where(self.inside, -self.errors, np.inf))
        rows = order[: min(count, self.inside.sum())]
        log_mass = self._log_evidence + self.errors[rows] + np.log(self.weights[rows])
        return TailPoints(*map(np.asarray, (self._local.z[rows], self._values[rows], log_mass)))

    @cached_property
    def _local(self) -> Linearisation:
        return Linearisation(self.map, self.problem.points.x)

    @cached_property
    def penalty(self) -> TailPenalty:
        return TailPenalty(self.map, self.problem.tails, self._log_evidence)

    @property
    def trust(self) -> float:
        """The weight, from 0 to 1, that the fit's objective gives to its estimate of the log evidence.

        It is zero unless the importance weights are even enough to estimate the evidence and its gradient,
        and nears 1 as the KL divergence falls.
        """
        xp, terms = namespace(self.errors), self.map.terms
        effective = 1 / xp.sum((self.weights * xp.exp(self.errors)) ** 2)
        enough = effective > 1.5 * (len(terms) if terms.live is None else terms.live.sum())
        return choose(enough, xp.maximum(1 - self.divergence**0.5, 0), 0.0)

    @cached_property
    def jacobian(self) -> np.ndarray:
        """The derivatives ``(terms, N)`` of the log importance weights by the map's coefficients."""
        return self._local.coefficient_gradient(self._gradient)

    def residuals(self) -> np.ndarray:
        """Differentiate the log importance weights by the points ``(N, dim)``. An exact map gives zeros."""
        return self._local.point_gradient(self._gradient) + self.problem.points.x

    def loss(self, trust: float) -> float:
        """Evaluate the fit's objective: `trust` times the estimated log evidence, less the mean log weight.

        The weights are the training points' importance weights. If `trust` is positive, the penalty for
        missing the target's tails is added.
        """
        loss = self.divergence - (1 - trust) * self._log_evidence
        return loss + either((trust > 0) & (loss < np.inf), lambda: self.penalty.value, lambda: 0.0)

    def gradient(self, trust: float) -> np.ndarray:
        """Find the derivatives ``(terms,)`` of the fit's objective, `loss`, by the map's coefficients."""
        excess = namespace(self.errors).expm1(self.errors)
        gradient = self.jacobian @ (self._all_weights * (trust * excess + trust - 1))
        return gradient + either(trust > 0, lambda: self.penalty.gradient(), lambda: 0.0)

    def curvature(self, trust: float) -> np.ndarray:
        """Approximate the Hessian ``(terms, terms)`` of the fit's objective by a positive definite matrix."""
        xp, doubt = namespace(self.errors), (1 - trust) ** 2
        far = either(doubt > 1e-3, lambda: doubt * self._block_curvature(), lambda: 0.0)
        matrix = xp.add(far, either(trust > 0, lambda: self._gauss_newton(1 - doubt), lambda: 0.0))
        ridge = max(1e-6, 100 * float(np.finfo(matrix.dtype).eps))
        return matrix + xp.diag(ridge * xp.diag(matrix) + 1e-9)

    def _gauss_newton(self, share: float) -> np.ndarray:
        """Find the Gauss-Newton Hessian of the log importance weights' spread, scaled by `share`.

        The squares are reweighted so that very low log weights count linearly. The curvature of the penalty
        for missed tails is added in full.
        """
        xp = namespace(self.errors)
        errors = xp.where(self.errors == 0, 1e-20, self.errors)
        weights = self.weights * xp.expm1(errors) / errors
        mean = self.jacobian @ weights / weights.sum()
        scaled = (self.jacobian - mean[:, None]) * xp.sqrt(weights)
        return share * (scaled @ scaled.T) + self.penalty.curvature()

    def _block_curvature(self) -> np.ndarray:
        """Approximate the KL divergence's Hessian in the coefficients, with one block for each map component.

        Each block uses the target's mean curvature along that component, which comes from the gradients by
        Stein's identity.
        """
        xp, slope, groups = namespace(self.errors), self._local.slope.T, self.map.terms.component
        stiffness = (self.weights @ (-self._gradient * slope * self.problem.points.x)).clip(_MIN_STIFFNESS)
        by_log_det = self._local.coefficient_gradient(xp.zeros_like(slope))
        by_move = self._local.coefficient_gradient(xp.sqrt(stiffness) / slope) - by_log_det
        rows = xp.hstack([by_move, by_log_det]) * xp.tile(xp.sqrt(self._all_weights), 2)
        if xp is not np:
            return rows @ rows.T * (groups[:, None] == groups)
        matrix = np.zeros((len(rows), len(rows)))
        for component in range(self.map.dim):  # NumPy skips the zeros between the blocks
            own = np.flatnonzero(groups == component)
            block = rows[own]
            matrix[own[:, None], own] = block @ block.T
        return matrix


class Limits(NamedTuple):
    """The stopping criteria for the optimisation of a map's coefficients."""

    tolerance: float  # below this divergence, steps must head for an exact map; a millionth of it ends them
    max_steps: int
    precision: float  # the least gain that a step must promise, as a share of min(divergence, 1)


def minimise(start: TriangularMap, problem: Problem, limits: Limits) -> TrialMap:
    """Optimise a triangular map's coefficients to minimise KL(map ‖ target), from those of `start`."""
    return fusable(_descend, lambda: _descend_padded)(start, problem, limits)[0]


def _descend_padded(start: TriangularMap, problem: Problem, limits: Limits) -> tuple[TrialMap, int]:
    """Optimise a map's coefficients in one compiled program, for an accelerator.

    All arrays are padded to standard sizes, so that other problems can reuse the compilation.
    """
    target, (x, weights), tails = problem.target, problem.points, problem.tails
    rows = standard_size(len(x), _LEAST_ROWS)
    points = Points(np.resize(x, (rows, target.dim)), fill(weights, (rows,)))
    shape = (standard_size(len(tails.z), _LEAST_ROWS),)
    logs = (fill(values - target.offset, shape, -np.inf) for values in tails[1:])
    padded = pad_maps((start, Problem(target, points, TailPoints(fill(tails.z, shape), *logs))))
    found, trials = fused(_coefficients_reached)(*padded, limits)
    add_evaluations(target, int(trials) * len(x))
    return TrialMap(TriangularMap(start.terms, found[: len(start.terms)]), problem), trials


def _coefficients_reached(start: TriangularMap, problem: Problem, limits: Limits) -> tuple[Array, int]:
    """Optimise a map, and return only arrays, as compiled code must: its coefficients and the trial count."""
    trial, trials = _descend(start, problem, limits)
    return trial.map.coefficients, trials


class _Descent(NamedTuple):
    """The state of the L-BFGS optimisation of a map's coefficients, between two steps."""

    trial: TrialMap
    secants: np.ndarray  # (2, _MEMORY, terms): the last steps and their changes in the gradient, or zeros
    before: tuple[Array, Array, float]  # the last trial's coefficients, gradient and `trust`
    steps_left: int
    trials: int


def _descend(start: TriangularMap, problem: Problem, limits: Limits) -> tuple[TrialMap, int]:
    """Optimise a map's coefficients by preconditioned L-BFGS. Give the result and the count of maps tried."""
    # Measured, `fit_map` with SciPy's L-BFGS needs 2.4 to 4.5 times the evaluations, for a poorer map.
    xp = namespace(start.coefficients)

    def unfinished(state: _Descent) -> bool:
        divergence = state.trial.divergence
        return (state.steps_left > 0) & (1e-6 * limits.tolerance < divergence) & (divergence < np.inf)

    def iterate(state: _Descent) -> _Descent:
        """Update the L-BFGS history, and search along the quasi-Newton step if it promises enough gain."""
        trial, trust = state.trial, state.trial.trust
        gradient, coefficients, loss = trial.gradient(trust), trial.map.coefficients, trial.loss(trust)
        last_coefficients, last_gradient, last_trust = state.before
        pair = xp.stack([coefficients - last_coefficients, trial.gradient(last_trust) - last_gradient])
        longer = xp.concatenate([state.secants[:, 1:], pair[:, None]], axis=1)
        secants = choose(pair[0] @ pair[1] > 0, longer, state.secants)
        step = -_solve(trial.curvature(trust), secants * (trust < _SECANT_LIMIT), gradient)
        precision = choose(trial.divergence < limits.tolerance, 0.25, limits.precision)
        worthwhile = -gradient @ step / 2 >= precision * xp.minimum(trial.divergence, 1)
        most_trials = choose(trust > 0, 3, 6)
        allowed = choose(worthwhile, most_trials, 0)
        step /= xp.maximum(1, abs(step * (start.terms.part > 0)).max() / _MAX_SLOPE_STEP)

        def attempt(_: TrialMap, length: Array) -> StepOutcome:
            other = TrialMap(TriangularMap(start.terms, coefficients + length * step), problem)
            return StepOutcome(other, other.loss(trust) < loss + 0.01 * length * gradient @ step)  # Armijo

        search = line_search(xp, attempt, trial, lambda at: (at.trials < allowed) & (at.accepted == 0), 0.3)
        steps_left = choose(search.accepted > 0, state.steps_left - 1, 0)
        before = coefficients, gradient, trust
        return _Descent(search.best, secants, before, steps_left, state.trials + search.trials)

    first, secants = start.coefficients, xp.zeros((2, _MEMORY, len(start.terms)))
    state = _Descent(TrialMap(start, problem), secants, (first, first, 0.0), limits.max_steps, 0)
    state = loop(xp, unfinished, iterate, state)
    return state.trial, state.trials


def _solve(curvature: np.ndarray, secants: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Find B⁻¹ vector, where B is `curvature`, rescaled and updated by BFGS with the `secants`.

    This is L-BFGS's two-loop recursion, written as two triangular solves.
    """
    xp, (steps, changes) = namespace(vector), secants
    products = xp.triu(steps @ changes.T)
    used = xp.diag(products) > 0
    upper = products + xp.diag(1.0 - used)
    shares = xp.linalg.solve(upper, steps @ vector)
    latest, latest_product = changes[-1], products[-1, -1]
    sides = xp.stack([vector - shares @ changes, latest], axis=1)
    result, reply = xp.linalg.solve(curvature, sides).T
    result = result * either(used[-1], lambda: latest_product / (latest @ reply), lambda: 1.0)
    misses = xp.diag(products) * shares - changes @ result
    return result + xp.linalg.solve(upper.T, misses) @ steps
