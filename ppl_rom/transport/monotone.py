"""The increasing function I(x) = ∫₀ˣ h(t̄)² + ε dt, which makes a triangular map monotone, and its inverse.

h is a polynomial, given by its coefficients of 1, t, t², … along the first axis, and ε is `MIN_SLOPE`. t̄ is
t clipped to ±`SLOPE_RADIUS`, so I is linear beyond that radius. Everything is elementwise, in NumPy or JAX.
"""

from functools import cache

import jax
import numpy as np

from ppl_rom.device import Condition, loop, namespace
from ppl_rom.types import Array, PyTree, Scalar

# Both are part of the file format.
MIN_SLOPE = 1e-3  # ε
SLOPE_RADIUS = 4.0  # a fit sees few points beyond it, so a polynomial there is guesswork

_MAX_ITERATIONS = 100


@cache
def unit_quadrature(count: int) -> list[tuple[float, float]]:
    """List `count` Gauss-Legendre nodes and weights on [0, 1].

    They integrate exactly the square of a polynomial that has `count` coefficients.
    """
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return list(zip(((nodes + 1) / 2).tolist(), (weights / 2).tolist(), strict=True))


def polynomial(coefficients: Array, t: Array) -> Array:
    """Evaluate Σₙ coefficients[n] tⁿ by Horner's rule, which unlike NumPy's `polyval` can be traced."""
    value = coefficients[-1]
    for power in reversed(range(len(coefficients) - 1)):
        value = value * t + coefficients[power]
    return value


def integral(h: Array, x: Array) -> tuple[Array, Array]:
    """Evaluate the increasing function ∫₀ˣ h(t)² + `MIN_SLOPE` dt, and its slope at x.

    `h` holds a polynomial's coefficients, lowest power first. The slope is constant beyond ±`SLOPE_RADIUS`.
    """
    if len(h) == 1:
        slope = h[0] ** 2 + MIN_SLOPE
        return slope * x, slope
    edge = namespace(h, x).clip(x, -SLOPE_RADIUS, SLOPE_RADIUS)
    slope = polynomial(h, edge) ** 2 + MIN_SLOPE
    mean_slope: Scalar = MIN_SLOPE
    for node, weight in unit_quadrature(len(h)):
        mean_slope = mean_slope + weight * polynomial(h, node * edge) ** 2
    return edge * mean_slope + (x - edge) * slope, slope


def solve(h: Array, value: Array) -> tuple[Array, Array]:
    """Invert `integral`: find the x at which ∫₀ˣ h(t)² + `MIN_SLOPE` dt = `value`, and the slope there.

    `h` holds a polynomial's coefficients, lowest power first.
    """
    if len(h) == 1:
        slope = h[0] ** 2 + MIN_SLOPE
        return value / slope, slope
    # The search isn't differentiated. Two Newton steps from its result reach full precision, and carry the
    # root's derivatives up to the third.
    fixed = (h, value) if namespace(h, value) is np else jax.lax.stop_gradient((h, value))
    x = _search(*fixed)
    for _ in range(2):
        reached, slope = integral(h, x)
        miss = reached - value
        step = miss / slope
        x = x - step
    return x, integral(h, x)[1]


def _search(h: Array, value: Array) -> Array:
    """Find the x at which ``integral(h, x)`` reaches `value`, to half precision, by Newton's method.

    It bisects instead where a step would leave the bracket around the root, or where the steps stall.
    """
    xp = namespace(h, value)
    tolerance = float(np.finfo(value.dtype).eps) ** 0.5
    radius = xp.full_like(value, SLOPE_RADIUS)
    edge = xp.where(value < 0, -radius, radius)
    at_edge, edge_slope = integral(h, edge)
    inside = xp.abs(value) < xp.abs(at_edge)
    start = xp.where(inside, edge * value / at_edge, edge + (value - at_edge) / edge_slope)

    def unfinished(state: PyTree) -> Condition:
        iteration, *_, last_move = state
        return (iteration < _MAX_ITERATIONS) & (last_move > tolerance).any()

    def step(state: PyTree) -> PyTree:
        """Narrow the bracket around the root, and take a Newton step inside it or else bisect it."""
        iteration, x, low, high, last_move = state
        reached, slope = integral(h, x)
        low = xp.where(reached < value, x, low)
        high = xp.where(reached < value, high, x)
        newton = x - (reached - value) / slope
        safe = (low <= newton) & (newton <= high) & (abs(newton - x) < 0.75 * last_move)
        moved = xp.where(last_move > tolerance, xp.where(safe, newton, (low + high) / 2), x)
        return iteration + 1, moved, low, high, abs(moved - x)

    state = (0, start, xp.minimum(edge, 0), xp.maximum(edge, 0), 2 * radius * inside)
    _, root, *_ = loop(xp, unfinished, step, state)
    return root
