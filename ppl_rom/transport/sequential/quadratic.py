"""Gaussian approximations of one step of a state-space model, in square-root form, without covariances."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from ppl_rom.device import namespace
from ppl_rom.transport.gaussian import upper_root
from ppl_rom.transport.line_search import LineSearch, StepOutcome, line_search
from ppl_rom.transport.sequential.chain import Move
from ppl_rom.types import Array, PyTree, SameArray

_MAX_ITERATIONS = 50
_LEAPS = np.append(0, np.geomspace(1, 1000, 31))  # distances along an axis, in units of the noise
_TOLERANCE = 1e-6  # of a Gauss-Newton step's squared length, in standard deviations
TRUSTED_STEP = 0.1  # a search that stalls with a longer step than this, as at a kink, stays where it is


class Quadratic(NamedTuple):
    """The function δ ↦ gradient·δ - ½|residuals + root δ|²: a log density near a point, up to a constant."""

    gradient: jax.Array  # (k,)
    root: jax.Array  # (rows, k)
    residuals: jax.Array  # (rows,)

    @classmethod
    def zero(cls, size: int) -> "Quadratic":
        return cls(jnp.zeros(size), jnp.zeros((size, size)), jnp.zeros(size))

    @classmethod
    def normal(cls, at: jax.Array, size: int) -> "Quadratic":
        """Make the quadratic δ ↦ log N(at + δ; 0, I), in the first entries of a δ of length `size`."""
        return cls(jnp.zeros(size), jnp.eye(len(at), size), at)

    def after(self, matrix: jax.Array, shift: jax.Array) -> "Quadratic":
        """Compose this quadratic with an affine map, giving the function δ ↦ self(matrix δ + shift)."""
        return Quadratic(self.gradient @ matrix, self.root @ matrix, self.residuals + self.root @ shift)


class Maximum(NamedTuple):
    """A sum of quadratics in (a, b), written as -½|root (a - step - gain b)|² + rest(b).

    So for a given b it peaks at a = step + gain b, where it is rest(b).
    """

    step: jax.Array
    gain: jax.Array
    scale: jax.Array  # the inverse of the upper triangular root
    rest: Quadratic
    decrement: jax.Array  # |root step|²


def maximise(parts: list[Quadratic], size: int) -> Maximum:
    """Maximise the sum of the quadratics `parts` over its first `size` variables, by one QR factorisation."""
    gradient = sum(part.gradient for part in parts[1:]) + parts[0].gradient
    factor = upper_root(jnp.vstack([jnp.column_stack([part.root, part.residuals]) for part in parts]))
    head, tail = factor[:size], factor[size : len(gradient)]
    scale = solve_triangular(head[:, :size], jnp.eye(size))
    by_a, by_b = gradient[:size], gradient[size:]
    whitened = by_a @ scale - head[:, -1]
    gain = -scale @ head[:, size:-1]
    rest = Quadratic(by_b + by_a @ gain, tail[:, size:-1], tail[:, -1])
    return Maximum(scale @ whitened, gain, scale, rest, whitened @ whitened)


class Expansion(NamedTuple):
    """A Taylor expansion of one transition: the next state to first order, and the log weight to second."""

    state: jax.Array
    jacobian: jax.Array  # of the state
    log_weight: jax.Array
    change: Quadratic  # of the log weight


def expand(move: Callable[[jax.Array], Move], at: jax.Array) -> Expansion:
    """Expand a transition about the point `at`: its next state to first order, and its log weight to second.

    A least-squares log weight gets the Gauss-Newton curvature. Any other gets the concave part of its
    Hessian, plus the curvature that the transition reports for its kinks.
    """

    def differentiated(w: jax.Array) -> PyTree:
        result = move(w)
        slope = jax.grad(lambda w: move(w).log_weight)(w) if result.residuals is None else result.residuals
        return (result.state, slope, result.kinks), (*result[:3], slope)

    derivatives, (state, log_weight, residuals, slope) = jax.jacfwd(differentiated, has_aux=True)(at)
    jacobian, second, kinks = derivatives
    if residuals is not None:
        return Expansion(state, jacobian, log_weight, Quadratic(jnp.zeros_like(at), second, residuals))
    root = positive_root(-second) if kinks is None else jnp.vstack([positive_root(-second), kinks])
    return Expansion(state, jacobian, log_weight, Quadratic(slope, root, jnp.zeros(len(root))))


class Mode(NamedTuple):
    """The Laplace fit to the posterior of one transition's inputs w, whose prior is N(0, I).

    For a standard normal ξ, the inputs are w = mean + scale ξ, and the next state is `state` + spread ξ.
    """

    mean: jax.Array
    scale: jax.Array
    state: jax.Array
    spread: jax.Array
    log_evidence: jax.Array


class _Linearised(NamedTuple):
    """An iterate in the search for one transition's posterior mode, with its Gauss-Newton step and fit."""

    at: jax.Array
    value: jax.Array  # of the log density; NaN if the move fails
    step: jax.Array
    decrement: jax.Array  # the step's squared length, in standard deviations
    mode: Mode


def find_mode(
    move: Callable[[jax.Array], Move],
    size: int,
    directions: jax.Array | None = None,
    start: jax.Array | None = None,
) -> Mode:
    """Make the Laplace fit to the posterior of a transition's inputs w, by Gauss-Newton steps in JAX.

    The posterior is N(w; 0, I) times the exponential of the log weight that `move` gives. Outside
    `directions` ``(size, r)``, w stays N(0, I). The search begins at `start` if the transition is finite
    there, and otherwise at w = 0. The log evidence isn't finite if the transition fails there too.
    """

    # Measured, optimistix's Levenberg-Marquardt is no faster, takes only least squares, and gives no scale.
    def linearise(w: jax.Array) -> _Linearised:
        """Expand the transition at w, and find the Gauss-Newton step and the Gaussian fit there."""
        near = expand(move, w)
        change, ignored = near.change, jnp.zeros(())
        if directions is not None:
            change = change.after(directions @ directions.T, jnp.zeros(size))
            ignored = ((near.change.root - change.root) ** 2).sum()  # curvature, which the evidence pays for
        best = maximise([Quadratic.normal(w, size), change], size)
        value = near.log_weight - w @ w / 2
        step = jnp.where(best.decrement < TRUSTED_STEP, best.step, 0)
        state, spread = near.state + near.jacobian @ step, near.jacobian @ best.scale
        works = jnp.isfinite(state.sum() + spread.sum() + best.decrement)
        value = jnp.where(works, value, jnp.nan)
        gain = jnp.minimum(best.decrement, TRUSTED_STEP) - ignored
        log_evidence = value + gain / 2 + jnp.log(jnp.diag(best.scale)).sum()
        mode = Mode(w + step, best.scale, state, spread, log_evidence)
        return _Linearised(w, value, best.step, best.decrement, mode)

    def attempt(best: _Linearised, length: Array) -> StepOutcome:
        """Try `length` times the Gauss-Newton step. Accept it unless the density falls beyond rounding."""
        trial = linearise(best.at + length * best.step)
        rounding = 10 * jnp.finfo(length.dtype).eps * (1 + abs(best.value))
        # While steps go on in one direction and hardly shrink, they may grow beyond Gauss-Newton's length.
        far = (trial.decrement > best.decrement / 2) & (trial.step @ best.step > 0)
        next_length = jnp.minimum(2 * length, jnp.where(far, jnp.inf, 1))
        return StepOutcome(trial, trial.value > best.value - rounding, next_length)

    def unfinished(search: LineSearch) -> jax.Array:
        hopeful = jnp.isfinite(search.best.value) & (search.length**2 * search.best.decrement > _TOLERANCE)
        return hopeful & (search.trials < _MAX_ITERATIONS)

    blank = zeros_like(jax.eval_shape(linearise, jnp.zeros(size)))
    if start is not None:
        first = move(start)
        usable = jnp.isfinite(first.log_weight + first.state.sum())
        blank = blank._replace(at=jnp.where(usable, start, 0))
    return line_search(jnp, attempt, blank, unfinished, blank_start=True).best.mode


def leap(move: Callable[[jax.Array], Move], point: jax.Array, axes: int) -> jax.Array:
    """Move each of the first `axes` entries of `point` to the highest distant peak on its axis, if any.

    A distant peak is one that a dip in the transition's posterior separates from the origin. With heavy
    tails, a surprising observation is an outlier or a jump in the state. A search from the origin finds only
    the first, and one from a random point is very slow.
    """
    rays = jnp.array([-_LEAPS, _LEAPS], point.dtype)

    def along(axis: jax.Array) -> jax.Array:
        """Scan both ways along one axis, for the highest point where the density rises after a dip."""

        def height(distance: jax.Array) -> jax.Array:
            return move(jnp.zeros_like(point).at[axis].set(distance)).log_weight - distance**2 / 2

        heights = jax.vmap(jax.vmap(height))(rays)
        slopes = jnp.diff(heights)
        rising_again = (slopes > 0) & (jnp.cumsum(slopes < 0, axis=1) > 0)
        beyond = jnp.where(rising_again, heights[:, 1:], -jnp.inf)
        highest = rays[:, 1:].ravel()[beyond.argmax()]
        return jnp.where(beyond.max() > -jnp.inf, highest, point[axis])

    return point.at[:axes].set(jax.lax.map(along, jnp.arange(axes)))


def informed_directions(change: Quadratic, rank: int) -> jax.Array:
    """Find the `rank` directions ``(k, rank)`` of a transition's inputs that the data informs most.

    They are the leading eigenvectors of E[∇q ∇qᵀ] under N(0, I), where q is the quadratic log weight
    `change`.
    """
    slope = change.gradient - change.residuals @ change.root
    stacked = jnp.vstack([upper_root(change.root.T) @ change.root, slope])
    return jnp.linalg.svd(stacked, full_matrices=False)[2][:rank].T


def lower_root(matrix: SameArray, columns: int = 0) -> SameArray:
    """For a matrix M, find the lower trapezoidal L with L Lᵀ = M Mᵀ. Zeros pad it to `columns` columns."""
    root = upper_root(matrix.T).T
    missing = max(columns - root.shape[1], 0)
    return namespace(root).pad(root, ((0, 0), (0, missing)))


def positive_root(matrix: jax.Array) -> jax.Array:
    """Find R with RᵀR = `matrix` by Cholesky's method, dropping any negative part of an indefinite matrix."""
    if not len(matrix):
        return matrix
    index = jnp.arange(len(matrix))
    floor = 100 * jnp.finfo(matrix.dtype).eps * abs(jnp.diag(matrix))

    def eliminate(rest: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Take row k of the Cholesky factor, or zeros if its pivot isn't positive, and subtract its part."""
        usable = rest[k, k] > floor[k]
        bound = jnp.sqrt(jnp.maximum(jnp.diag(rest), 0))
        row = jnp.clip(rest[k] / bound[k], -bound, bound)
        row = jnp.where(usable & (index >= k), row, 0)
        return rest - jnp.outer(row, row), row

    return jax.lax.scan(eliminate, matrix, index, unroll=len(matrix) <= 4)[1]


def zeros_like(tree: PyTree) -> PyTree:
    """Make zeros of the shapes and types in `tree`, such as the result of `jax.eval_shape`."""
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree)
