"""Monotone triangular maps, Tₖ(x) = cₖ(x₀, …, xₖ₋₁) + ∫₀^xₖ hₖ(x₀, …, xₖ₋₁, t)² + ε dt.

Component k is a shift cₖ plus the integral of a slope hₖ² + ε, which the small constant ε keeps positive.
Both cₖ and hₖ are sums of products of Hermite polynomials, as `terms` describes. Inside this file points are
columns, ``(dim, N)``, so that each variable is contiguous.
"""

from functools import partial
from math import sqrt

import jax
import numpy as np

from ppl_rom.device import namespace, put
from ppl_rom.transport import monotone
from ppl_rom.transport.maps import Map, Mapped
from ppl_rom.transport.monotone import MIN_SLOPE, SLOPE_RADIUS, polynomial
from ppl_rom.transport.storage import StoredMap
from ppl_rom.transport.terms import RADIUS, Terms, hermite_table, padded, products
from ppl_rom.types import Array, SameArray

_BLOCK = 2**15  # NumPy works through about this many numbers at a time, which stay in the cache


class TriangularMap(Map):
    """A polynomial map whose component k depends only on the variables up to k, and increases in the last.

    It has one coefficient for each of the polynomial `terms`, and is the identity by default. It is a
    bijection whatever the coefficients are, and grows at most linearly.
    """

    leaves = ("coefficients", "terms")

    def __init__(self, terms: Terms, coefficients: Array | None = None) -> None:
        if coefficients is None:
            coefficients = sqrt(1 - MIN_SLOPE) * np.array([used == (k,) for k, used in terms.terms])
        if coefficients.shape != (len(terms),):
            raise ValueError(f"{terms} needs coefficients of shape ({len(terms)},), not {coefficients.shape}")
        self.terms, self.coefficients, self.dim = terms, coefficients, terms.dim

    def with_terms(self, terms: Terms) -> "TriangularMap":
        """Make a map with another set of polynomial terms.

        Terms that this map has too keep their coefficients, and new ones start at zero.
        """
        known = dict(zip(self.terms.terms, self.coefficients.tolist(), strict=True))
        return TriangularMap(terms, np.array([known.get(term, 0.0) for term in terms.terms]))

    def _apply(self, points: Array, power: int) -> Mapped:
        """Apply the map if `power` is 1, or its inverse if it is -1, and give the log-determinants too."""
        xp = namespace(points, self.coefficients)
        rows = xp.asarray(points, xp.result_type(points, self.coefficients)).reshape(-1, self.dim)
        if power > 0:
            move = partial(self._forward_columns, self.weights(self.terms.slots))
            block = max(_BLOCK // self.dim, 64)
        else:
            move = partial(self._inverse_columns, self.weights(self.terms.by_component[1]))
            block = _BLOCK // 8
        if xp is np:
            moved, log_det = xp.empty_like(rows), xp.empty_like(rows[:, 0])
            for start in range(0, len(rows), block):
                columns, slopes = move(np.ascontiguousarray(rows[start : start + block].T))
                moved[start : start + block] = columns.T
                log_det[start : start + block] = np.log(slopes).sum(axis=0)
        else:
            columns, slopes = move(rows.T)
            moved, log_det = columns.T, xp.log(slopes).sum(axis=0)
        return moved.reshape(points.shape), log_det.reshape(points.shape[:-1])

    def _forward_columns(self, weights: Array, x: Array) -> tuple[Array, Array]:
        """Evaluate the map, and the diagonal of its Jacobian, at the columns of x ``(dim, N)``."""
        parts = _combine(weights, products(self.table(x), self.terms.factors))
        rise, slope = monotone.integral(parts[1:], x)
        return parts[0] + rise, slope

    def _inverse_columns(self, weights: Array, z: Array) -> tuple[Array, Array]:
        """Invert the map at the columns of z ``(dim, N)``, solving for one variable after another.

        The diagonal of the inverse's Jacobian is returned too.
        """
        xp = namespace(z)
        factors, weights = xp.asarray(self.terms.by_component[0]), xp.asarray(weights)
        own_rows = 1 + self.dim * np.arange(self.terms.table_degree + 1)

        def solve_component(k: int, state: Mapped) -> Mapped:
            """Solve for variable k, and add its Hermite polynomials to the table of the earlier ones'."""
            table, slopes = state
            parts = weights[:, k] @ products(table, factors[k])
            straight = xp is np and not weights[2:, k].any()  # a constant h needs no search
            h = parts[1:2] if straight else parts[1:]
            x, slope = monotone.solve(h, z[k] - parts[0])
            table = put(table, own_rows + k, self.table(x[None])[1:])
            return table, put(slopes, k, slope)

        state = self.table(xp.zeros_like(z)), xp.ones_like(z)
        if xp is np:
            for k in range(self.dim):
                state = solve_component(k, state)
        else:  # unlike `device.loop`, this has a derivative in reverse mode
            state = jax.lax.fori_loop(0, self.dim, solve_component, state)
        return state[0][1 : 1 + self.dim], 1 / state[1]

    def pull_gradient(self, x: Array, gradient: Array) -> Array:
        return Linearisation(self, x).point_gradient(gradient)

    def table(self, x: Array) -> Array:
        """Tabulate the Hermite polynomials of x ``(dim, N)``, up to the degree that this map's terms use."""
        return hermite_table(x, self.terms.table_degree)

    def weights(self, slots: np.ndarray) -> Array:
        """Arrange the coefficients as an array ``(parts, dim, products)``, by the term indices in `slots`.

        Part 0 gives each component's shift. Part n + 1 gives the coefficient of the nth power of the
        component's own variable, in the polynomial whose square is its slope.
        """
        xp = namespace(self.coefficients)
        spread = xp.concatenate([self.coefficients, xp.zeros_like(self.coefficients[:1])])[slots]
        return _combine(self.terms.to_powers.astype(spread.dtype), spread)

    def _stored(self) -> StoredMap:
        variables = padded([used for _, used in self.terms.terms], -1)
        arrays = {"component": self.terms.component, "variables": variables}
        return StoredMap("triangular", {**arrays, "coefficients": self.coefficients})


def _combine(weights: Array, features: Array) -> Array:
    """Contract `weights` ``(..., M)`` with `features` ``(M, ...)``, as one matrix product."""
    size, shape = len(features), weights.shape[:-1] + features.shape[1:]
    return (weights.reshape(-1, size) @ features.reshape(size, -1)).reshape(shape)


class Linearisation:
    """A triangular map T evaluated at the points x ``(N, dim)``, ready to be differentiated there.

    The methods differentiate the pulled-back log density L = f(T(x)) + log det ∇T(x), for any log density f.
    They take `gradient` ``(N, dim)``, which is ∇f at the images `z` = T(x). The derivatives are written out
    because automatic differentiation would compile for each new set of terms.
    """

    def __init__(self, transport: TriangularMap, x: Array) -> None:
        self._xp = xp = namespace(x, transport.coefficients)
        self._terms = transport.terms
        self._x = xp.ascontiguousarray(x.T) if xp is np else x.T
        self._table = transport.table(self._x)
        self._features = products(self._table, self._terms.factors)
        self._weights = transport.weights(self._terms.slots)
        parts = _combine(self._weights, self._features)
        self._h, self._edge = parts[1:], self._x.clip(-SLOPE_RADIUS, SLOPE_RADIUS)
        rise, self.slope = monotone.integral(self._h, self._x)
        self.z = (parts[0] + rise).T
        self.log_det = xp.log(self.slope).sum(axis=0)

    def _power_gradient(self, gradient: Array) -> Array:
        """Differentiate the pulled-back log density by each component's shift and slope coefficients.

        The result is ``(parts, dim, N)``. Part 0 is for the shift, and part n + 1 for the coefficient of tⁿ
        in the polynomial h(t) whose square is the component's slope.
        """
        g, h, edge = gradient.T, self._h, self._edge
        result = [g, *[0.0] * len(h)]
        # The density depends on h through its values at the quadrature's nodes, and at the clipped x.
        nodes = [(node * edge, weight * g * edge) for node, weight in monotone.unit_quadrature(len(h))]
        beyond = self._x - edge
        edge_weight = g * beyond + 1 / self.slope
        for t, weight in [*nodes, (edge, edge_weight)]:
            term = 2 * weight * polynomial(h, t)
            for power in range(len(h)):
                result[1 + power] += term
                term *= t
        return self._xp.stack(result)

    def part_gradient(self, gradient: Array) -> Array:
        """Differentiate the pulled-back log density by each component's shift and Hermite coefficients.

        The result is ``(parts, dim, N)``. Part 0 is for the shift, and part n + 1 for the coefficient of the
        Hermite polynomial of degree n, in the polynomial whose square is the component's slope.
        """
        return _combine(self._terms.to_powers.T, self._power_gradient(gradient))

    def coefficient_gradient(self, gradient: SameArray) -> SameArray:
        """Differentiate the pulled-back log density at each point by each of the map's coefficients.

        `gradient` ``(N, dim)`` is the target's at the mapped points, and the result is ``(terms, N)``.
        """
        terms = self._terms
        result = self.part_gradient(gradient)[terms.part, terms.component]
        result *= self._features[terms.feature]
        return result if terms.live is None else result * terms.live[:, None]  # type: ignore[return-value]

    def mean_coefficient_gradient(self, gradient: Array, weights: Array) -> Array:
        """Average over the points the pulled-back log density's gradient in the map's coefficients.

        This is ``coefficient_gradient(gradient) @ weights``, without forming that matrix.
        """
        terms = self._terms
        sums = _combine(self.part_gradient(gradient), (self._features * weights).T)
        return sums[terms.part, terms.component, terms.feature]

    def point_gradient(self, gradient: SameArray) -> SameArray:
        """Differentiate the pulled-back log density by the map's input points, giving ``(N, dim)``.

        `gradient` is the target's at the mapped points. The chain rule goes through each component's own
        variable, and then through the earlier ones.
        """
        xp, terms, x, h = self._xp, self._terms, self._x, self._h
        result = gradient.T * self.slope
        if len(h) > 1:
            powers = xp.arange(1, len(h))[:, None, None]
            h_prime = polynomial(h[1:] * powers, self._edge)
            result += 2 * polynomial(h, self._edge) * h_prime / self.slope * (x == self._edge)

        # The table's derivative, by ψₙ' = √n ψₙ₋₁.
        _, *psi = self._table[1:].reshape(-1, *x.shape)
        lower = [xp.ones_like(x), *psi]
        inside = xp.abs(x) < RADIUS
        slopes = [sqrt(n + 1) * lower[n] * inside for n in range(terms.table_degree)]
        derivatives = xp.concatenate([xp.zeros_like(x[:1]), lower[0], *slopes])
        by_feature = xp.tensordot(self._weights, self._power_gradient(gradient), ((0, 1), (0, 1)))
        for column, rows in enumerate(terms.factors.T):
            others = terms.factors * (np.arange(terms.factors.shape[1]) != column)
            owner = xp.arange(terms.dim)[:, None] == (rows - 1) % terms.dim
            result += owner @ (by_feature * derivatives[rows] * products(self._table, others))
        return result.T  # type: ignore[return-value]
