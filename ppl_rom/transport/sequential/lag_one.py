"""The lag-1 recursion of Spantini, Bigoni and Marzouk: one block-triangular map a step.

The filter is a map sₜ = Mₜ(zₜ) from N(0, I). Step t fits a map from a standard normal (zₜ, v) to the
posterior of (sₜ, zₜ₋₁, uₜ), whose first block is Mₜ. Composed backwards, they give the whole path.

The step is preconditioned by Mₜ₋₁ and the transition: in (zₜ₋₁, uₜ) the prior is N(0, I), and a Gauss-Newton
fit there is the map of order 1. Higher orders add a polynomial layer in front of it, which needs the
transition's density, and so as many noise components as states.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.transport.gaussian import LOG_TWO_PI, standard_normal_log_density
from ppl_rom.transport.sequential.chain import Move, Transition
from ppl_rom.transport.sequential.layer import Layer, full_layer
from ppl_rom.transport.sequential.quadratic import Mode, expand, find_mode, informed_directions, lower_root
from ppl_rom.transport.terms import Terms
from ppl_rom.transport.triangular import TriangularMap

_NEWTON_STEPS = 4  # to find the noise that reaches a given state; additive noise needs one
_SUBSPACE_SAMPLES = 50


class Link(NamedTuple):
    """(sₜ, zₜ₋₁, uₜ) = mean + factor T(zₜ, v), where sₜ depends on zₜ alone: that block is the filter."""

    mean: jax.Array
    factor: jax.Array
    coefficients: jax.Array | None  # of T, which is otherwise the identity


class FirstLink(Link):
    """The link of a chain's first move, which has no z before it."""


class Recursion:
    """The maps for a state of `size` components.

    Args:
        order: of the polynomials.
        rank: if given, the polynomials are lazy: they act on this many directions of zₜ and of v, those in
            which the target departs most from the Gaussian fit.
        data_rank: if given, the affine part is lazy too: data updates the forecast in this many directions.
        sparsity: ``(size, size)``, True where two components are neighbours. A polynomial term then involves
            a component's neighbours only. The affine part stays dense.
    """

    def __init__(
        self,
        size: int,
        order: int = 1,
        rank: int | None = None,
        data_rank: int | None = None,
        sparsity: Any = None,
    ) -> None:
        self.size, self.data_rank, self.width = size, data_rank, min(rank or size, size)
        self.layer: Layer | None = None
        if order > 1:
            if sparsity is None:
                self.layer = full_layer(2 * self.width, order)
            else:
                self.layer = Layer(Terms.total_order(2 * size, order, np.tile(sparsity, (2, 2))))
            self._filter_terms = Terms(self.width, (t for t in self.layer.terms.terms if t[0] < self.width))
            self._active = np.r_[: self.width, size : size + self.width]

    def start(self, transition: Transition, noise_dim: int) -> tuple[Link, jax.Array]:
        """The Gaussian link of a chain's first move, and its log evidence."""
        mode = find_mode(lambda noise: transition(jnp.zeros(0), noise), noise_dim)
        return FirstLink(*self._link(mode)), mode.log_evidence

    def advance(self, transition: Transition, noise_dim: int, belief: Link) -> tuple[Link, jax.Array]:
        """The next link after the filter `belief`, and the log evidence of this step's data."""

        def move(w: jax.Array) -> Move:
            return transition(self.state(belief, w[: self.size]), w[self.size :])

        size, directions = self.size + noise_dim, None
        if self.data_rank is not None:
            directions = informed_directions(expand(move, jnp.zeros(size)).change, self.data_rank)
        mode = find_mode(move, size, directions)
        link = self._link(mode)
        if self.layer is None:
            return link, mode.log_evidence
        if self.width < self.size:
            link = self._rotate(transition, belief, link)
        idle = (self.size - self.width) * LOG_TWO_PI  # the other directions are held at their mean

        def log_density(active: jax.Array) -> jax.Array:
            y = jnp.zeros((len(active), size)).at[:, self._active].set(active) if idle else active
            return self.log_density(transition, belief, link, y) + idle

        coefficients, (log_evidence,) = self.layer.fit(log_density)
        log_evidence = jnp.where(jnp.isfinite(log_evidence), log_evidence, mode.log_evidence)
        return link._replace(coefficients=coefficients), log_evidence

    def belief(self, link: Link) -> Link:
        """The filter's block of a link."""
        coefficients = None if link.coefficients is None else link.coefficients[: len(self._filter_terms)]
        return Link(link.mean[: self.size], link.factor[: self.size, : self.size], coefficients)

    def state(self, belief: Link, z: jax.Array) -> jax.Array:
        """M(z), for z ``(..., size)``."""
        if belief.coefficients is not None:
            bent = TriangularMap(self._filter_terms, belief.coefficients)(z[..., : self.width])
            z = jnp.concatenate([bent, z[..., self.width :]], axis=-1)
        return belief.mean + z @ belief.factor.T

    def bend(self, link: Link, x: jax.Array) -> tuple[jax.Array, Any]:
        """T(x) and its log-determinant, for x = (zₜ, v)."""
        if self.layer is None or isinstance(link, FirstLink):
            return x, 0.0
        bent, log_det = self.layer.apply(link.coefficients, x[..., self._active])
        return x.at[..., self._active].set(bent), log_det

    def back(self, link: Link, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """zₜ₋₁ and uₜ, for x = (zₜ, v)."""
        both = link.mean[self.size :] + self.bend(link, x)[0] @ link.factor[self.size :].T
        size = 0 if isinstance(link, FirstLink) else self.size
        return both[..., :size], both[..., size:]

    def log_density(self, transition: Transition, belief: Link, link: Link, y: jax.Array) -> jax.Array:
        """The step's target at the points y ``(N, 2 size)``, pulled back through the affine part of `link`.

        NaN where no noise reaches the state.
        """

        def one(point: jax.Array) -> jax.Array:
            after, z, noise = jnp.split(point, 3)
            before = self.state(belief, z)

            def newton(noise: jax.Array, _: None) -> Any:
                move = transition(before, noise)
                jacobian = jax.jacfwd(lambda noise: transition(before, noise).state)(noise)
                step = jnp.linalg.inv(jacobian) @ (after - move.state)
                value = move.log_weight + standard_normal_log_density(noise) - jnp.linalg.slogdet(jacobian)[1]
                return noise + step, jnp.where(jnp.abs(step).max() < 0.01, value, jnp.nan)

            return standard_normal_log_density(z) + jax.lax.scan(newton, noise, length=_NEWTON_STEPS)[1][-1]

        volume = jnp.linalg.slogdet(link.factor[: 2 * self.size])[1]
        return jax.vmap(one)(link.mean + y @ link.factor.T) + volume

    def _link(self, mode: Mode) -> Link:
        factor = lower_root(jnp.vstack([mode.spread, mode.scale]), self.size)
        identity = None if self.layer is None else jnp.asarray(self.layer.identity)
        return Link(jnp.concatenate([mode.state, mode.mean]), factor, identity)

    def _rotate(self, transition: Transition, belief: Link, link: Link) -> Link:
        """Turn each block by the left singular vectors of its rows of H = E[∇r ∇rᵀ], r being the log weight.

        The rotation is block diagonal, so the link stays block triangular.
        """
        y = np.random.default_rng(0).standard_normal((_SUBSPACE_SAMPLES, 2 * self.size))
        slopes = jax.grad(lambda y: self.log_density(transition, belief, link, y).sum())(jnp.asarray(y)) + y
        slopes = jnp.nan_to_num(slopes)
        rows = slopes.T @ lower_root(slopes)  # has the same rows' Gram matrix as H, and fewer columns
        turns = [jnp.linalg.svd(block)[0] for block in jnp.split(rows, 2)]
        return link._replace(factor=link.factor @ jax.scipy.linalg.block_diag(*turns))
