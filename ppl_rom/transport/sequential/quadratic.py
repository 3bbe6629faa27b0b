"""Gaussian approximations of one move, in square-root form: no covariance or precision is ever formed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from ppl_rom.transport.sequential.chain import Move

_MAX_ITERATIONS = 30
_TOLERANCE = 1e-6  # of a Gauss-Newton step's squared length, in standard deviations


class Quadratic(NamedTuple):
    """δ ↦ gradient·δ - ½|residuals + root δ|², up to a constant."""

    gradient: jax.Array  # (k,)
    root: jax.Array  # (rows, k)
    residuals: jax.Array  # (rows,)

    @classmethod
    def zero(cls, size: int) -> "Quadratic":
        return cls(jnp.zeros(size), jnp.zeros((size, size)), jnp.zeros(size))

    @classmethod
    def normal(cls, at: jax.Array, size: int) -> "Quadratic":
        """log N(at + δ; 0, I), for the first entries of a δ of length `size`."""
        return cls(jnp.zeros(size), jnp.eye(len(at), size), at)

    def after(self, matrix: jax.Array, shift: Any) -> "Quadratic":
        """The same function, of `matrix` δ + `shift`."""
        return Quadratic(self.gradient @ matrix, self.root @ matrix, self.residuals + self.root @ shift)


class Maximum(NamedTuple):
    """A sum of quadratics in (a, b) as -½|root (a - step - gain b)|² + rest(b)."""

    step: jax.Array
    gain: jax.Array
    scale: jax.Array  # the inverse of the upper triangular root
    rest: Quadratic
    decrement: jax.Array  # |root step|²


def maximise(parts: list[Quadratic], size: int) -> Maximum:
    """Eliminate the first `size` variables from the sum of `parts`."""
    gradient = sum(part.gradient for part in parts[1:]) + parts[0].gradient
    factor = upper_root(jnp.vstack([jnp.column_stack([part.root, part.residuals]) for part in parts]))
    head, tail = factor[:size], factor[size : len(gradient)]
    scale = _upper_inverse(head[:, :size])
    whitened, gain = gradient[:size] @ scale - head[:, -1], -scale @ head[:, size:-1]
    rest = Quadratic(gradient[size:] + gradient[:size] @ gain, tail[:, size:-1], tail[:, -1])
    return Maximum(scale @ whitened, gain, scale, rest, whitened @ whitened)


class Expansion(NamedTuple):
    state: jax.Array
    jacobian: jax.Array  # of the state
    log_weight: jax.Array
    change: Quadratic  # of the log weight


def expand(move: Callable[[jax.Array], Move], at: jax.Array) -> Expansion:
    """The move near `at`. Least squares get Gauss-Newton's curvature, and other weights their own."""

    def differentiated(w: jax.Array) -> Any:
        result = move(w)
        slope = jax.grad(lambda w: move(w).log_weight)(w) if result.residuals is None else result.residuals
        return (result.state, slope), (result[:3], slope)

    (jacobian, second), ((state, log_weight, residuals), slope) = jax.jacfwd(differentiated, has_aux=True)(at)
    if residuals is None:
        change = Quadratic(slope, positive_root(-second), jnp.zeros_like(at))
    else:
        change = Quadratic(jnp.zeros_like(at), second, residuals)
    return Expansion(state, jacobian, log_weight, change)


class Mode(NamedTuple):
    """The Laplace fit to N(w; 0, I) exp(log weight): w = mean + scale ξ, and state = `state` + spread ξ."""

    mean: jax.Array
    scale: jax.Array
    state: jax.Array
    spread: jax.Array
    log_evidence: jax.Array


def find_mode(move: Callable[[jax.Array], Move], size: int, directions: jax.Array | None = None) -> Mode:
    """Gauss-Newton from w = 0, halving failed steps. With `directions` ``(size, r)``, all others stay N(0, I).

    The log evidence is -inf or NaN if the move fails at w = 0.
    """

    def attempt(w: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, Mode]:
        near = expand(move, w)
        change = near.change
        if directions is not None:
            change = change.after(directions @ directions.T, jnp.zeros(size))
        best, value = maximise([Quadratic.normal(w, size), change], size), near.log_weight - w @ w / 2
        log_evidence = value + best.decrement / 2 + jnp.log(jnp.diag(best.scale)).sum()
        state = near.state + near.jacobian @ best.step
        return (
            w,
            value,
            best.decrement,
            Mode(w + best.step, best.scale, state, near.jacobian @ best.scale, log_evidence),
        )

    def unfinished(search: Any) -> jax.Array:
        iteration, length, (_, value, decrement, _) = search
        hopeful = (iteration == 0) | (jnp.isfinite(value) & (length**2 * decrement > _TOLERANCE))
        return hopeful & (iteration < _MAX_ITERATIONS)

    def iterate(search: Any) -> Any:
        iteration, length, best = search
        w, value, _, mode = best
        trial = attempt(w + length * (mode.mean - w))
        rounding = 10 * jnp.finfo(w.dtype).eps * (1 + abs(value))
        better = (iteration == 0) | ((trial[1] > value - rounding) & jnp.isfinite(trial[2]))
        return (
            iteration + 1,
            jnp.where(better, jnp.minimum(2 * length, 1), length / 2),
            choose(better, trial, best),
        )

    blank = zeros_like(jax.eval_shape(attempt, jnp.zeros(size)))
    return jax.lax.while_loop(unfinished, iterate, (0, jnp.ones(()), blank))[2][3]


def informed_directions(change: Quadratic, rank: int) -> jax.Array:
    """``(k, rank)``: the leading eigenvectors of E[∇q ∇qᵀ] under N(0, I), for the quadratic q."""
    slope = change.gradient - change.residuals @ change.root
    stacked = jnp.vstack([upper_root(change.root.T) @ change.root, slope])
    return jnp.linalg.svd(stacked, full_matrices=False)[2][:rank].T


def upper_root(matrix: jax.Array) -> jax.Array:
    """The upper trapezoidal R with RᵀR = MᵀM and no negative entry on its diagonal."""
    root = jnp.linalg.qr(matrix, mode="r")
    return root * jnp.where(jnp.diag(root) < 0, -1, 1)[:, None]


def lower_root(matrix: jax.Array, columns: int = 0) -> jax.Array:
    """The lower trapezoidal L with L Lᵀ = M Mᵀ, padded with zeros to at least `columns` columns."""
    root = upper_root(matrix.T).T
    return jnp.pad(root, ((0, 0), (0, max(columns - root.shape[1], 0))))


def positive_root(matrix: jax.Array) -> jax.Array:
    """R with RᵀR = M if M is positive semi-definite. Otherwise Cholesky's method drops what curves upwards."""
    index, floor = jnp.arange(len(matrix)), 100 * jnp.finfo(matrix.dtype).eps * abs(jnp.diag(matrix))

    def eliminate(rest: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array]:
        usable, bound = rest[k, k] > floor[k], jnp.sqrt(jnp.maximum(jnp.diag(rest), 0))
        row = jnp.where(usable & (index >= k), jnp.clip(rest[k] / bound[k], -bound, bound), 0)
        return rest - jnp.outer(row, row), row

    return jax.lax.scan(eliminate, matrix, index, unroll=len(matrix) <= 4)[1] if len(matrix) else matrix


def _upper_inverse(root: jax.Array) -> jax.Array:
    return solve_triangular(root, jnp.eye(len(root)))


def choose(condition: jax.Array, first: Any, second: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)


def zeros_like(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree)
