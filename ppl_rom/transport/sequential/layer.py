"""A monotone polynomial map for a density that a Gaussian fit has already brought close to N(0, I).

Near the identity, each coefficient of a triangular map changes the log weight log T♯π - log ρ by a known
polynomial. Regressing the log weights at fixed points on those polynomials therefore gives the natural
gradient of the KL divergence, by one fixed matrix product: a small correction, which is composed with the
map so far. This needs no derivative of the target, runs inside a scan, and has no Monte Carlo noise once the
map is exact.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import choose, loop
from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.transport.points import quasi_monte_carlo
from ppl_rom.transport.terms import Terms, hermite_table, padded, products, table_rows
from ppl_rom.transport.triangular import RADIUS, Linearisation, TriangularMap

MAX_TERMS = 2500
_POINTS_PER_TERM, _LEAST_POINTS = 3, 128
_MAX_ITERATIONS = 12
_SAFE_GAIN = (
    1e-3  # a step that promises less than this fall in KL divergence is taken unchecked, and is the last
)


class Polynomials:
    """The Hermite products up to `degree`, from the constant on. Past `radius` only linear ones grow."""

    def __init__(self, dim: int, degree: int, radius: float = RADIUS) -> None:
        self.degree, self.radius = degree, radius
        self._factors = padded(
            [
                (1 + variables[0],) if order == 1 else table_rows(variables, dim)
                for order in range(degree + 1)
                for variables in combinations_with_replacement(range(dim), order)
            ]
        )

    def __len__(self) -> int:
        return len(self._factors)

    def __call__(self, x: Any) -> Any:
        """``(N, dim) -> (N, polynomials)``, in NumPy or JAX."""
        if not x.shape[1]:
            return x.__array_namespace__().ones((len(x), 1))
        return products(hermite_table(x.T, self.degree, self.radius), self._factors).T


class LayerFit(NamedTuple):
    coefficients: jax.Array
    log_integral: jax.Array  # of the target over the free variables, on `Layer.polynomials` of the given ones


class Layer:
    """Maps of the given `terms` that leave the first `given` variables as they are, and condition on them."""

    def __init__(self, terms: Terms, given: int = 0) -> None:
        self.terms = terms = Terms(terms.dim, (t for t in terms.terms if t[0] >= given or t[1] == (t[0],)))
        if len(terms) > MAX_TERMS:
            raise ValueError(
                f"A map of order {terms.order} in {terms.dim} variables has {len(terms):,} terms; the "
                f"limit is {MAX_TERMS:,}. Lower order=, or give rank= or sparsity=."
            )
        self.given, self.polynomials = given, Polynomials(given, terms.order + 1)
        self.identity, free = TriangularMap(terms).coefficients, terms.component >= given
        count = max(_POINTS_PER_TERM * (int(free.sum()) + len(self.polynomials)), _LEAST_POINTS)
        half = quasi_monte_carlo(terms.dim, -(-count // 2)).x
        self.points = x = np.vstack([half, -half])
        derivative = Linearisation(TriangularMap(terms), x).coefficient_gradient
        effects = derivative(-x)[free].T  # of each term, on the log weights
        self._shifts = derivative(np.ones_like(x)) - derivative(np.zeros_like(x))  # and on its component
        self._owner = np.eye(terms.dim)[terms.component]
        gram = self._shifts @ self._shifts.T * (self._owner @ self._owner.T)
        self._projection = np.linalg.solve(gram, self._shifts) * free[:, None]
        design = np.hstack([self.polynomials(x[:, :given]), effects])
        self._regression = np.linalg.solve(design.T @ design, design.T)
        self._quadratic = np.array([len(variables) <= 2 for _, variables in terms.terms])[free]
        self._gram = effects.T @ effects / len(x)

    def apply(self, coefficients: Any, x: Any) -> tuple[Any, Any]:
        """The images of x ``(..., dim)``, and the log-determinants."""
        return TriangularMap(self.terms, coefficients).forward(x)

    def fit(self, log_density: Callable[[jax.Array], jax.Array], xp: Any = jnp) -> LayerFit:
        """Fit to `log_density` ``(N, dim) -> (N,)``. If that isn't finite near N(0, I), the result is the
        identity, with a NaN integral. `xp` is the namespace that it runs in."""
        x, known = xp.asarray(self.points), len(self.polynomials)
        constant = xp.arange(known) == 0
        log_reference = standard_normal_log_density(x[:, self.given :])

        def attempt(coefficients: jax.Array) -> tuple[LayerFit, jax.Array, jax.Array]:
            (moved, log_det), carry_along = _linearise(lambda x: self.apply(coefficients, x), x)
            log_weights = log_density(moved) + log_det - log_reference
            fitted = self._regression @ (log_weights - log_weights[0])
            # Higher orders wait for the quadratic terms: they would chase the square of a large first step.
            low = fitted[known:] * self._quadratic
            excess = xp.where(low @ self._gram @ low / 2 > _SAFE_GAIN, low, fitted[known:])
            correction = self._shifts.T @ (xp.pad(-excess, (self.given, 0))[:, None] * self._owner)
            step = ((self._projection @ carry_along(correction)[0]) * self._owner).sum(axis=1)
            gain = excess @ self._gram @ excess / 2
            return LayerFit(coefficients, fitted[:known] + constant * log_weights[0]), step, gain

        def unfinished(search: Any) -> jax.Array:
            iteration, length, (_, _, gain) = search
            return (iteration == 0) | ((iteration < _MAX_ITERATIONS) & (length**2 * gain > _SAFE_GAIN))

        def iterate(search: Any) -> Any:
            iteration, length, best = search
            fit, step, gain = best
            trial = attempt(fit.coefficients + length * step / xp.sqrt(xp.maximum(4 * gain, 1)))
            better = (iteration == 0) | (trial[0].log_integral[0] > fit.log_integral[0])
            length = xp.where(better, xp.minimum(2 * length, 1), length / 2)
            return iteration + 1, length, choose(better, trial, best)

        start = (
            LayerFit(xp.asarray(self.identity), xp.zeros(known)),
            xp.zeros(len(self.terms)),
            xp.zeros(()),
        )
        fit, step, gain = loop(xp, unfinished, iterate, (0, xp.ones(()), start))[2]
        return choose(
            gain <= _SAFE_GAIN, LayerFit(fit.coefficients + step, fit.log_integral + constant * gain), fit
        )


def _linearise(fn: Callable[[Any], Any], x: Any) -> tuple[Any, Callable[[Any], Any]]:
    """`jax.linearize`. NumPy, in float64, takes differences."""
    if not isinstance(x, np.ndarray):
        return jax.linearize(fn, x)
    at = fn(x)
    return at, lambda tangent: [(b - a) / 1e-7 for a, b in zip(at, fn(x + 1e-7 * tangent), strict=True)]


@lru_cache(maxsize=16)
def full_layer(dim: int, order: int, given: int = 0) -> Layer:
    """The layer with all terms up to `order`."""
    return Layer(Terms.total_order(dim, order), given)
