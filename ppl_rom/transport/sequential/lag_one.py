"""The lag-1 recursion: a filter and smoother made of one block-triangular transport map for each step.

The filtering distribution of the state sₜ is held as a map sₜ = Mₜ(zₜ) from zₜ ~ N(0, I). Step t fits a map
from zₜ and further standard normal variables v to the posterior of (sₜ, zₜ₋₁, uₜ), where uₜ is the step's
noise. Its first block is Mₜ. Composed backwards, the maps draw the whole path. The method is that of
Spantini, Bigoni and Marzouk.

The step is preconditioned by Mₜ₋₁ and the transition: in (zₜ₋₁, uₜ) the prior is N(0, I), and a Gauss-Newton
fit there is the map of order 1. Higher orders add a polynomial layer in front of it, which needs the
transition's density, and so as many noise components as states.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.transport.gaussian import LOG_TWO_PI, standard_normal_log_density
from ppl_rom.transport.sequential.chain import Chain, Move, Transition
from ppl_rom.transport.sequential.inverse_step import solve_for_noise, solve_square
from ppl_rom.transport.sequential.layer import Layer, full_layer
from ppl_rom.transport.sequential.quadratic import Mode, expand, find_mode, informed_directions, lower_root
from ppl_rom.transport.terms import Terms
from ppl_rom.transport.triangular import TriangularMap
from ppl_rom.types import Scalar

_NEWTON_STEPS = 4  # to find the noise that reaches a given state; additive noise needs one
_SUBSPACE_SAMPLES = 50


class Link(NamedTuple):
    """The transport map of one filtering step, which links the state sₜ to the step before.

    It is (sₜ, zₜ₋₁, uₜ) = mean + factor T(zₜ, v). Here zₜ is the state's standard normal coordinates, uₜ the
    step's noise, v further standard normal variables, and T a polynomial map. sₜ depends on zₜ alone, and
    that block, called the belief, gives the filtering distribution.
    """

    mean: jax.Array  # (2 state_dim + noise_dim,)
    factor: jax.Array  # (2 state_dim + noise_dim, state_dim + noise_dim)
    coefficients: jax.Array | None  # of the polynomial map T, which is otherwise the identity


class FirstLink(Link):
    """The transport map for a state-space model's initial state, which has no earlier state to link to."""


class Recursion:
    """Fits and applies a filter's transport maps, one per time step, for a state of `size` components.

    Args:
        order: of the polynomials.
        rank: if given, the polynomials act on only this many directions of the state, and as many of the
            map's other inputs: those in which the target departs most from the Gaussian fit.
        data_rank: if given, the affine part lets the data update the forecast in only this many directions.
        sparsity: ``(size, size)``, True where two components are neighbours. A polynomial term then involves
            a component's neighbours only. The affine part stays dense.
    """

    def __init__(
        self, size: int, order: int, rank: int | None, data_rank: int | None, sparsity: np.ndarray | None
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

    def advance(self, chain: Chain, t: int, belief: Link | None) -> tuple[Link, jax.Array]:
        """Assimilate step `t`: fit its transport map, and give the step's log evidence too.

        `belief` is the map to the previous filtering distribution. If it is None, this fits the map of the
        initial state, which is always Gaussian.
        """
        if belief is None:
            mode = find_mode(partial(chain.start, jnp.zeros(0)), chain.start_dim)
            return FirstLink(*self._link(mode)), mode.log_evidence
        transition = partial(chain.step, t)

        def move(w: jax.Array) -> Move:
            return transition(self.state(belief, w[: self.size]), w[self.size :])

        size, directions = self.size + chain.noise_dim, None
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
            """Evaluate the step's log posterior, given only the coordinates that the polynomials act on."""
            y = jnp.zeros((len(active), size)).at[:, self._active].set(active) if idle else active
            return self.log_density(transition, belief, link, y) + idle

        coefficients, (log_evidence,) = self.layer.fit(log_density)
        log_evidence = jnp.where(jnp.isfinite(log_evidence), log_evidence, mode.log_evidence)
        return link._replace(coefficients=coefficients), log_evidence

    def belief(self, link: Link) -> Link:
        """Extract from a step's map the block that takes N(0, I) to the state's filtering distribution."""
        coefficients = None if link.coefficients is None else link.coefficients[: len(self._filter_terms)]
        return Link(link.mean[: self.size], link.factor[: self.size, : self.size], coefficients)

    def state(self, belief: Link, z: jax.Array) -> jax.Array:
        """Map standard normal z ``(..., size)`` to states from the filtering distribution `belief`."""
        if belief.coefficients is not None:
            head = TriangularMap(self._filter_terms, belief.coefficients)(z[..., : self.width])
            z = jnp.concatenate([head, z[..., self.width :]], axis=-1)
        return belief.mean + z @ belief.factor.T

    def back(self, link: Link, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Sample one step backwards: give the previous state's standard normal coordinates, and the noise.

        x holds the present state's standard normal coordinates, followed by fresh standard normal draws.
        """
        both = link.mean[self.size :] + self._polynomial(link, x)[0] @ link.factor[self.size :].T
        size = 0 if isinstance(link, FirstLink) else self.size
        return both[..., :size], both[..., size:]

    def log_weights(self, transition: Transition, belief: Link, link: Link, x: jax.Array) -> jax.Array:
        """Find the log importance weights of one step's map, at the standard normal points x ``(N, dim)``.

        They are log(step's posterior / map's density), up to a constant.
        """
        if self.layer is None:
            z, noise = self.back(link, x)
            moves = jax.vmap(transition)(self.state(belief, z), noise)
            log_density = moves.log_weight + standard_normal_log_density(jnp.hstack([z, noise]))
        else:
            y, log_det = self._polynomial(link, x)
            log_density = self.log_density(transition, belief, link, y) + log_det
        return log_density - standard_normal_log_density(x)

    def log_density(self, transition: Transition, belief: Link, link: Link, y: jax.Array) -> jax.Array:
        """Evaluate a step's log posterior, pulled back through `link`'s affine part, at y ``(N, 2 size)``.

        The posterior is log N(zₜ₋₁; 0, I) + log p(sₜ, data given sₜ₋₁), for the states s and the previous
        state's standard normal coordinates zₜ₋₁. It is NaN where no noise reaches sₜ.
        """

        def one(point: jax.Array) -> jax.Array:
            """Evaluate two successive states' joint log density, by solving for the noise between them."""
            after, z, guess = jnp.split(point, 3)
            before = self.state(belief, z)
            last = solve_for_noise(transition, before, after, guess, solve_square, _NEWTON_STEPS)
            log_joint = transition(before, last.noise).log_weight + standard_normal_log_density(last.noise)
            log_move = jnp.where(abs(last.change).max() < 0.01, log_joint - last.log_volume, jnp.nan)
            return standard_normal_log_density(z) + log_move

        volume = jnp.linalg.slogdet(link.factor[: 2 * self.size])[1]
        return jax.vmap(one)(link.mean + y @ link.factor.T) + volume

    def _polynomial(self, link: Link, x: jax.Array) -> tuple[jax.Array, Scalar]:
        """Apply the polynomial part of a step's map, if it has one, to x. Give the log-determinant too."""
        if self.layer is None or isinstance(link, FirstLink):
            return x, 0.0
        active, log_det = self.layer.apply(link.coefficients, x[..., self._active])
        return x.at[..., self._active].set(active), log_det

    def _link(self, mode: Mode) -> Link:
        """Make a step's block-triangular affine map from the Laplace fit at the `mode` of its posterior."""
        factor = lower_root(jnp.vstack([mode.spread, mode.scale]), self.size)
        identity = None if self.layer is None else jnp.asarray(self.layer.identity)
        return Link(jnp.concatenate([mode.state, mode.mean]), factor, identity)

    def _rotate(self, transition: Transition, belief: Link, link: Link) -> Link:
        """Rotate a step's map's inputs, so that the directions in which the target is least Gaussian lead.

        The inputs form two blocks: the state's coordinates and the rest. Each is turned by the left singular
        vectors of its rows of E[∇r ∇rᵀ], where r is the log importance weight. The rotation is block
        diagonal, so the map stays block triangular.
        """
        y = np.random.default_rng(0).standard_normal((_SUBSPACE_SAMPLES, 2 * self.size))
        slopes = jax.grad(lambda y: self.log_density(transition, belief, link, y).sum())(jnp.asarray(y)) + y
        slopes = jnp.nan_to_num(slopes)
        rows = slopes.T @ lower_root(slopes)  # has the same rows' Gram matrix as H, and fewer columns
        turns = [jnp.linalg.svd(block)[0] for block in jnp.split(rows, 2)]
        return link._replace(factor=link.factor @ jax.scipy.linalg.block_diag(*turns))
