"""A monotone polynomial map for a density that a Gaussian fit has already brought close to N(0, I).

Near the identity, each coefficient of a triangular map changes the log importance weight by a known
polynomial. Regressing the log weights at fixed points on those polynomials therefore gives the natural
gradient of the KL divergence, by one fixed matrix product: a small correction, which is composed with the
map so far. This needs no derivative of the target, runs inside a scan, and has no Monte Carlo noise once the
map is exact.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import Condition, choose, namespace
from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.transport.line_search import LineSearch, StepOutcome, line_search
from ppl_rom.transport.maps import Mapped
from ppl_rom.transport.points import quasi_monte_carlo
from ppl_rom.transport.terms import RADIUS, Terms, hermite_table, padded, products, shift_rows, up_to_order
from ppl_rom.transport.triangular import Linearisation, TriangularMap
from ppl_rom.types import Array, Namespace, PyTree, SameArray

MAX_TERMS = 2500
_POINTS_PER_TERM, _LEAST_POINTS = 3, 128
_MAX_ITERATIONS = 12
# A step that promises less than this fall in KL divergence is taken unchecked, and is the last.
_SAFE_GAIN = 1e-3


class Polynomials:
    """A basis of multivariate Hermite polynomials up to the total `degree`, with the constant first.

    The variables are clipped to ±`radius`, except in the linear polynomials.
    """

    def __init__(self, dim: int, degree: int, radius: float = RADIUS) -> None:
        self.degree, self.radius = degree, radius
        rows = [shift_rows(used, dim) for used in up_to_order(range(dim), degree)]
        self._factors = padded(rows)

    def __len__(self) -> int:
        return len(self._factors)

    def __call__(self, x: SameArray) -> SameArray:
        """Evaluate the polynomials ``(N, count)`` at the points x ``(N, dim)``, in NumPy or JAX."""
        if not x.shape[1]:
            return namespace(x).ones((len(x), 1))
        return products(hermite_table(x.T, self.degree, self.radius), self._factors).T  # type: ignore[return-value]


class LayerFit(NamedTuple):
    """A fitted conditional triangular map's coefficients, and the log normalising constant of its target.

    The constant is an integral over the variables that the map transforms, so it depends on the given ones.
    """

    coefficients: jax.Array
    log_integral: jax.Array  # as coefficients of `Layer.polynomials` in the given variables


class Layer:
    """A family of triangular maps with these polynomial `terms`, for densities that are close to N(0, I).

    The maps condition on the first `given` variables, and leave them alone. An instance holds the fixed
    points and the regression matrices with which any such map is fitted.
    """

    def __init__(self, terms: Terms, given: int = 0) -> None:
        kept = [(k, used) for k, used in terms.terms if k >= given or used == (k,)]
        self.terms = terms = Terms(terms.dim, kept)
        if len(terms) > MAX_TERMS:
            raise ValueError(
                f"A map of order {terms.order} in {terms.dim} variables has {len(terms):,} terms; the "
                f"limit is {MAX_TERMS:,}. Lower order=, or give rank= or sparsity=."
            )
        self.given, self.polynomials = given, Polynomials(given, terms.order + 1)
        self.identity, free = TriangularMap(terms).coefficients, terms.component >= given
        count = max(_POINTS_PER_TERM * (int(free.sum()) + len(self.polynomials)), _LEAST_POINTS)
        half = quasi_monte_carlo(terms.dim, (count + 1) // 2).x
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

    def apply(self, coefficients: Array | None, x: SameArray) -> Mapped[SameArray]:
        """Apply the triangular map with these `coefficients` to x ``(..., dim)``, with log-determinants."""
        return TriangularMap(self.terms, coefficients).forward(x)

    def fit(self, log_density: Callable[[jax.Array], jax.Array], xp: Namespace = jnp) -> LayerFit:
        """Fit a map to `log_density` ``(N, dim) -> (N,)``, by natural-gradient steps in the namespace `xp`.

        If the density isn't finite near N(0, I), the result is the identity, with a NaN integral.
        """
        x, known = xp.asarray(self.points), len(self.polynomials)
        constant = xp.arange(known) == 0
        log_reference = standard_normal_log_density(x[:, self.given :])

        def attempt(best: PyTree, length: Array) -> StepOutcome:
            """Try a step in the coefficients, and regress its log importance weights to find the next."""
            last, step, gain = best  # a fit, the step from it, and the fall in KL divergence that it promises
            coefficients = last.coefficients + length * step / xp.sqrt(xp.maximum(4 * gain, 1))
            (moved, log_det), carry_along = _linearise(partial(self.apply, coefficients), x)
            log_weights = log_density(moved) + log_det - log_reference
            fitted = self._regression @ (log_weights - log_weights[0])
            # Higher orders wait for the quadratic terms: they would chase the square of a large first step.
            low = fitted[known:] * self._quadratic
            excess = xp.where(low @ self._gram @ low / 2 > _SAFE_GAIN, low, fitted[known:])
            change = xp.pad(-excess, (self.given, 0))  # of each coefficient, near the identity
            correction = self._shifts.T @ (change[:, None] * self._owner)
            step = ((self._projection @ carry_along(correction)[0]) * self._owner).sum(axis=1)
            fit = LayerFit(coefficients, fitted[:known] + constant * log_weights[0])
            gain = excess @ self._gram @ excess / 2
            return StepOutcome((fit, step, gain), fit.log_integral[0] > last.log_integral[0])

        def unfinished(search: LineSearch) -> Condition:
            return (search.trials < _MAX_ITERATIONS) & (search.length**2 * search.best[2] > _SAFE_GAIN)

        identity = LayerFit(xp.asarray(self.identity), xp.zeros(known))
        blank = identity, xp.zeros(len(self.terms)), xp.zeros(())
        fit, step, gain = line_search(xp, attempt, blank, unfinished, blank_start=True).best
        stepped = LayerFit(fit.coefficients + step, fit.log_integral + constant * gain)
        return choose(gain <= _SAFE_GAIN, stepped, fit)


def _linearise(fn: Callable[[Array], Mapped], x: Array) -> tuple[Mapped, Callable[[Array], PyTree]]:
    """Give `fn` at x and its directional derivative there as a function, as `jax.linearize` does.

    For NumPy arrays, which are in float64, it takes finite differences.
    """
    if not isinstance(x, np.ndarray):
        return jax.linearize(fn, x)
    at = fn(x)

    def derivative(tangent: Array) -> PyTree:
        offset = 1e-7 * tangent
        ahead = fn(x + offset)
        return [(new - old) / 1e-7 for old, new in zip(at, ahead, strict=True)]

    return at, derivative


@lru_cache(maxsize=16)
def full_layer(dim: int, order: int, given: int = 0) -> Layer:
    """Make the family of triangular maps that have all polynomial terms up to `order`.

    The maps condition on the first `given` of their `dim` variables.
    """
    return Layer(Terms.total_order(dim, order), given)
