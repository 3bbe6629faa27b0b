"""Handle a state-space model's static parameters θ, by interpolating between a few values of them (nodes).

The nodes are placed by a Gaussian, called the frame, that follows θ's posterior. Given θ, the states are
often close to Gaussian when the joint posterior is far from it, as with an unknown variance.
"""

from functools import lru_cache
from math import comb
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import namespace, put
from ppl_rom.diagnostics.weights import normalise
from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.transport.points import quasi_monte_carlo
from ppl_rom.transport.sequential.layer import Polynomials, full_layer
from ppl_rom.transport.sequential.quadratic import lower_root
from ppl_rom.types import Array, PyTree

_MAX_POLYNOMIALS = 100
_SPREAD = 1.15  # of the nodes, in the frame's standard deviations
_RADIUS = 3.5  # beyond it the polynomials would be guesswork
_MAX_SHIFT, _MAX_STRETCH = 0.5, 1.3  # by which the posterior may differ from its frame


class Frame(NamedTuple):
    """A Gaussian close to the static parameters' posterior, which defines whitened coordinates for them.

    The parameters are θ = mean + factor ξ, for the whitened coordinates ξ.
    """

    mean: jax.Array
    factor: jax.Array  # lower triangular

    def place(self, xi: Array) -> jax.Array:
        """Turn whitened coordinates `xi` ``(..., dim)`` into the model's static parameters."""
        return self.mean + xi @ self.factor.T

    def whiten(self, theta: jax.Array) -> jax.Array:
        """Turn static parameters `theta` ``(N, dim)`` into coordinates in which this Gaussian is N(0, I)."""
        return jax.scipy.linalg.solve_triangular(self.factor, (theta - self.mean).T, lower=True).T

    def log_prob(self, xi: Array) -> jax.Array:
        """Evaluate the Gaussian's log density at the parameters whose whitened coordinates are `xi`."""
        return standard_normal_log_density(xi) - namespace(self.factor).log(self.factor.diagonal()).sum()


class Surface(NamedTuple):
    """Polynomial fits to the static parameters' log posterior, and to other functions of those parameters.

    The polynomials are in the coordinates that the Gaussian `frame` whitens. The last axis of `tilt`, and of
    each leaf of `values`, holds their coefficients.
    """

    frame: Frame
    tilt: Array  # the log density, less the frame's
    ceiling: jax.Array  # the largest tilt at a node; a polynomial that rises above it would invent a mode
    values: PyTree


class Nodes:
    """The interpolation points for functions of a model's static parameters, in whitened coordinates.

    There are enough to fit polynomials up to `degree`. The transport map to the parameters' posterior has an
    order up to `max_order`. Fits take JAX's arrays, or NumPy's, for which they compile nothing.
    """

    def __init__(self, dim: int, degree: int, max_order: int) -> None:
        self.polynomials = Polynomials(dim, degree, _RADIUS)
        count = max(len(self.polynomials) * (degree + 3) // 4, 2 * degree)
        half = quasi_monte_carlo(dim, count).x
        root = np.linalg.cholesky(half.T @ half / len(half))
        half = half @ np.linalg.inv(root).T  # exact second moments
        self.points = _SPREAD * np.vstack([half, -half])
        squares = np.square(self.points).sum(axis=1)
        self._log_shares = np.log(normalise(squares * (_SPREAD**-2 - 1) / 2))
        self.layer = full_layer(dim, min(max(degree - 1, 1), max_order))

    def log_weights(self, frame: Frame, log_density: jax.Array) -> jax.Array:
        """Find the log importance weights of the interpolation points, given the `log_density` at each.

        The weights' sum estimates the evidence. Points where the density isn't finite get -inf.
        """
        xp = namespace(log_density)
        log_weights = log_density - frame.log_prob(self.points) + self._log_shares
        return xp.where(xp.isfinite(log_weights), log_weights, -np.inf)

    def reframe(self, frame: Frame, log_density: jax.Array) -> tuple[Frame, jax.Array]:
        """Move the Gaussian `frame` toward the posterior's moments, and say if it was near enough already.

        The moments are importance-weighted over the interpolation points. Where a few points have all the
        weight, the weights are tempered, so that the Gaussian moves by stages.
        """
        xp, log_weights = namespace(log_density), self.log_weights(frame, log_density)
        powers = 0.5 ** np.arange(40)[:, None]
        weights = xp.exp(powers * (log_weights - log_weights.max()))
        weights = weights / weights.sum(axis=1, keepdims=True)
        enough = 1 / (weights**2).sum(axis=1) >= 0.4 * xp.isfinite(log_weights).sum()
        weights = weights[xp.argmax(enough)]
        mean = weights @ self.points
        deviations = (xp.sqrt(weights)[:, None] * (self.points - mean)).T
        factor = lower_root(xp.hstack([deviations, 0.05 * xp.eye(len(mean))]))
        stretch = xp.abs(xp.log(xp.linalg.svd(factor, compute_uv=False))).max()
        near = enough[0] & (mean @ mean < _MAX_SHIFT**2) & (stretch < np.log(_MAX_STRETCH))
        return Frame(frame.place(mean), frame.factor @ factor), near

    def fit(self, frame: Frame, log_density: jax.Array, values: PyTree) -> Surface:
        """Fit polynomials in the parameters to the log density and `values` ``(nodes, ...)`` at the nodes.

        The fit is by weighted least squares. Nodes where the density is unusually low beside that of the
        Gaussian `frame` count for little, and those where it isn't finite for nothing.
        """
        xp, tilt = namespace(log_density), log_density - frame.log_prob(self.points)
        valid = xp.isfinite(tilt)
        typical = xp.nanmedian(xp.where(valid, tilt, xp.nan))
        depth = xp.maximum(typical - tilt, 0)
        weights = xp.where(valid, 1 / (1 + (depth / 2) ** 2), 0)
        regression = xp.linalg.pinv(weights[:, None] * self.polynomials(self.points)) * weights

        def coefficients(leaf: jax.Array) -> Array:
            """Regress one array of values at the nodes on the polynomials, whose axis comes last."""
            leaf = xp.moveaxis(leaf, 0, -1)
            base = leaf[..., xp.argmax(weights)]  # so that constants stay exact
            fitted = xp.where(valid, leaf - base[..., None], 0) @ regression.T.astype(leaf.dtype)
            return put(fitted, (..., 0), fitted[..., 0] + base)

        ceiling = xp.where(valid, tilt, -xp.inf).max()
        return Surface(frame, coefficients(tilt), ceiling, jax.tree.map(coefficients, values))

    def at(self, surface: Surface, theta: jax.Array) -> tuple[jax.Array, PyTree]:
        """Interpolate the log posterior and other fitted functions at parameters `theta` ``(N, dim)``."""
        xi = surface.frame.whiten(theta)
        features = self.polynomials(xi)
        values = jax.tree.map(lambda leaf: jnp.moveaxis(leaf @ features.T, -1, 0), surface.values)
        return surface.frame.log_prob(xi) + self._tilt(surface, xi), values

    def fit_map(self, surface: Surface) -> jax.Array:
        """Fit the coefficients of a triangular map from N(0, I) to the whitened parameters' posterior."""
        xp = namespace(surface.tilt)
        return self.layer.fit(lambda xi: standard_normal_log_density(xi) + self._tilt(surface, xi), xp)[0]

    def _tilt(self, surface: Surface, xi: jax.Array) -> jax.Array:
        """Interpolate the log ratio of the parameters' posterior to its Gaussian approximation.

        `xi` ``(N, dim)`` holds whitened parameters. The ratio is capped at its largest value at a node.
        """
        return namespace(xi, surface.tilt).minimum(self.polynomials(xi) @ surface.tilt, surface.ceiling)


@lru_cache(maxsize=16)
def nodes_for(dim: int, max_degree: int, max_order: int = 3, budget: int = _MAX_POLYNOMIALS) -> Nodes:
    """Make interpolation points for `dim` parameters, for the highest degree within `budget` polynomials."""
    budget = min(budget, _MAX_POLYNOMIALS)
    fitting = (d for d in range(2, max_degree + 1) if comb(dim + d, d) <= budget)
    return Nodes(dim, max(fitting, default=1), max_order)
