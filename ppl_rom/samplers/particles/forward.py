"""One particle filter, a move at a time.

A *twisted* filter follows p(state | data so far) ψ(state), where ψ approximates the likelihood of the later
data, and draws each move's noise u from a proposal q. The bootstrap filter has ψ = 1 and the prior for q.

    Wₜ = Wₜ₋₁ · exp(log weight) · N(uₜ) / q(uₜ | sₜ₋₁) · ψₜ(sₜ) / ψₜ₋₁(sₜ₋₁)

The last ψ is 1, so the product of the mean weights is an unbiased evidence whatever the twist.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppl_rom.diagnostics.weights import pick
from ppl_rom.program.statespace import ChainArgs, StateSpace
from ppl_rom.transport.sequential.chain import Move, Transition
from ppl_rom.transport.sequential.quadratic import Quadratic
from ppl_rom.transport.sequential.whole_path import Rule
from ppl_rom.types import Scalar

_KEPT_SHARE = 0.5  # of the ESS, below which a filter resamples


class Twist(NamedTuple):
    """One move's proposal q, and the quadratic log ψ of the state that it reaches, about `centre`."""

    rule: Rule
    centre: jax.Array
    future: Quadratic

    def log_ahead(self, state: jax.Array) -> jax.Array:
        """log ψ(state)."""
        shift = state - self.centre
        scaled = self.future.root @ shift
        return self.future.gradient @ shift - scaled @ (self.future.residuals + scaled / 2)


class Cloud(NamedTuple):
    """The particles after a move. Each array starts with their axis."""

    states: jax.Array
    noise: jax.Array  # of the move
    parents: jax.Array  # in the cloud before
    weights: jax.Array  # with mean 1
    log_weights: jax.Array  # their logarithms, which don't underflow
    log_ahead: jax.Array  # log ψ

    def without_noise(self) -> "Cloud":
        """Drop the noise, which the next move doesn't need, and whose shape differs in the first move."""
        return self._replace(noise=self.noise[:, :0])


class Propagator(NamedTuple):
    """What it takes to push particles through one move of a chain."""

    transition: Transition
    noise_dim: int
    draw: Callable[[jax.Array, jax.Array], jax.Array]  # (state, key) -> noise, by its prior
    drawn: list[str]  # the latents whose noise isn't standard normal


def propagators(
    space: StateSpace, theta: jax.Array, args: ChainArgs
) -> Callable[[Scalar | None], Propagator]:
    """The moves of the chain at `theta`, as a function of the step's number; None is the first move."""
    chain = space.chain(theta, args)

    def draw_first(_: jax.Array, key: jax.Array) -> jax.Array:
        return space.draw_first(theta, key, args)

    def at(t: Scalar | None) -> Propagator:
        latents = space.initial if t is None else space.noise
        drawn = [site.name for site in space.sites if site.name in latents and not site.normal]
        if t is None:
            return Propagator(chain.start, space.start_dim, draw_first, drawn)
        return Propagator(partial(chain.step, t), space.noise_dim, partial(chain.draw_noise, t), drawn)

    return at


def prior_draw_weights(mover: Propagator, move: Move) -> tuple[jax.Array, jax.Array]:
    """The log weight of a move whose noise came from its prior, and that prior's log density over N(0, I)."""
    drawn = sum((move.outputs["log_drawn"][name] for name in mover.drawn), jnp.zeros(()))
    # Far out in a heavy tail both terms are huge, and their rounding would swamp the likelihood.
    rest = move.outputs["log_prior"] - drawn
    rest = jnp.where(abs(rest) < 8 * jnp.finfo(drawn.dtype).eps * abs(drawn), 0, rest)
    return rest + sum(terms.sum() for terms in move.outputs["log_likelihood"].values()), drawn


def origin(count: int) -> Cloud:
    """Make `count` particles that have no state yet, ready for the chain's first move."""
    empty, zeros = jnp.zeros((count, 0)), jnp.zeros(count)
    return Cloud(empty, empty, jnp.arange(count, dtype="int32"), zeros + 1, zeros, zeros)


def resample(cloud: Cloud, offset: jax.Array, axes: tuple[str, ...] = ()) -> Cloud:
    """Resample `cloud` systematically if its weights are uneven, and record each particle's parent.

    `offset` is uniform on [0, 1). `axes` names the `vmap` over filters, if there is one.
    """
    count, weights = len(cloud.states), cloud.weights
    cloud = cloud._replace(parents=jnp.arange(count, dtype="int32"))
    uneven = _KEPT_SHARE * (weights**2).sum() > count

    def resampled() -> Cloud:
        levels = (offset + jnp.arange(count)) / count
        parents = jnp.where(uneven, pick(weights, levels), cloud.parents).astype("int32")
        kept = cloud.log_weights[parents]
        kept = jnp.where(uneven & (kept > -jnp.inf), 0, kept)  # rounding may pick a particle of no weight
        states, log_ahead = cloud.states[parents], cloud.log_ahead[parents]
        return Cloud(states, cloud.noise, parents, jnp.exp(kept), kept, log_ahead)

    # A condition that is shared by all the filters stays a branch under `vmap`.
    return jax.lax.cond(jax.lax.pmax(uneven, axes), resampled, lambda: cloud)


def move(mover: Propagator, cloud: Cloud, key: jax.Array, twist: Twist | None) -> tuple[Cloud, jax.Array]:
    """Move and reweight the particles, and give the move's log evidence.

    A particle whose state or weight isn't finite gets the weight zero.
    """
    count = len(cloud.states)

    def one(before: jax.Array, x: jax.Array) -> tuple[jax.Array, ...]:
        if twist is None:
            moved = mover.transition(before, x)
            return moved.state, x, prior_draw_weights(mover, moved)[0], jnp.zeros(())
        noise, log_det = twist.rule.draw(before, x)
        moved = mover.transition(before, noise)
        log_ratio = log_det + (x - noise) @ (x + noise) / 2
        return moved.state, noise, moved.log_weight + log_ratio, twist.log_ahead(moved.state)

    if mover.drawn and twist is None:
        x = jax.vmap(mover.draw)(cloud.states, jax.random.split(key, count))
    else:
        x = _normal_pairs(key, count, mover.noise_dim)
    states, noise, log_weights, log_ahead = jax.vmap(one)(cloud.states, x)
    log_weights += cloud.log_weights + (log_ahead - cloud.log_ahead)
    alive = jnp.isfinite(log_weights) & jnp.isfinite(states).all(axis=1)
    log_weights = jnp.where(alive, log_weights, -jnp.inf)
    top = jnp.nan_to_num(log_weights.max(), neginf=0)
    weights = jnp.exp(log_weights - top)
    mean = weights.mean()
    divisor = jnp.where(mean > 0, mean, 1)
    weights, log_weights = weights / divisor, log_weights - top - jnp.log(divisor)
    return Cloud(states, noise, cloud.parents, weights, log_weights, log_ahead), top + jnp.log(mean)


def _normal_pairs(key: jax.Array, count: int, dim: int) -> jax.Array:
    """Draw antithetic noise ``(count, dim)``. Each row is N(0, I), which is all that unbiasedness needs.

    Drawing is most of a filter's cost, so it is in float32, and the second half mirrors the first.
    """
    apart = jax.lax.optimization_barrier  # fused with their neighbours, these loops are slower
    bits = apart(random_bits(key, -(-count // 2) * dim))
    uniform = ((bits >> 9).astype("float32") + 0.5) / 2**22 - 1  # on (-1, 1), and never at an end
    half = apart(2**0.5 * jax.lax.erf_inv(uniform))
    return jnp.concatenate([half, -half])[: count * dim].reshape(count, dim).astype(float)


def random_bits(key: jax.Array, size: int) -> jax.Array:
    """The numbers ``(size,)`` of `jax.random.bits`, by the Threefry-2x32 generator with its loop unrolled."""
    # With JAX's own, filters of 128 and 10,000 particles take 11% and 18% longer on JAX 0.12's CPU back end.
    first, second = jax.random.key_data(key)
    schedule = first, second, first ^ second ^ jnp.uint32(0x1BD11BDA)
    left, right = first, second + jnp.arange(size, dtype="uint32")
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            left = left + right
            right = left ^ (right << turn | right >> (32 - turn))
        left, right = left + schedule[group % 3], right + schedule[(group + 1) % 3] + group
    return left ^ right
