"""One particle filter, a transition at a time. A *move* is a time step, or the draw of the initial state.

A *twisted* filter follows p(state | data so far) ψ(state), where the look-ahead function ψ approximates the
likelihood of the later data, and it draws each step's noise u from a proposal q. The bootstrap filter has ψ =
1 and the prior for q. With s the state and N the standard normal density, a particle's weight is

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
    """What steers a particle filter towards the later data at one time step.

    `rule` is the proposal for the step's noise. `future` is a quadratic about `centre`, which approximates
    the log-likelihood of the later data as a function of the state that the step reaches.
    """

    rule: Rule
    centre: jax.Array
    future: Quadratic

    def log_ahead(self, state: jax.Array) -> jax.Array:
        """Approximate the log-likelihood of the later data given `state`, up to a constant."""
        shift = state - self.centre
        scaled = self.future.root @ shift
        return self.future.gradient @ shift - scaled @ (self.future.residuals + scaled / 2)


class Cloud(NamedTuple):
    """A filter's weighted particles after one time step. Each array starts with the axis of particles."""

    states: jax.Array
    noise: jax.Array  # of that step
    parents: jax.Array  # indices into the previous step's particles
    weights: jax.Array  # with mean 1
    log_weights: jax.Array  # their logarithms, which don't underflow
    log_ahead: jax.Array  # a twisted filter's approximate log-likelihood of the later data; otherwise 0

    def without_noise(self) -> "Cloud":
        """Drop the noise, which the next step doesn't need, and whose shape differs for the initial state."""
        return self._replace(noise=self.noise[:, :0])


class Propagator(NamedTuple):
    """One transition of a state-space model, with the means to draw its noise from the prior.

    The transition is either a time step or the draw of the initial state.
    """

    transition: Transition
    noise_dim: int
    draw: Callable[[jax.Array, jax.Array], jax.Array]  # (state, key) -> noise, by its prior
    drawn: list[str]  # the latents whose noise isn't standard normal


def propagators(
    space: StateSpace, theta: jax.Array, args: ChainArgs
) -> Callable[[Scalar | None], Propagator]:
    """Return a function from a time step's index to the model's transition there, at the parameters `theta`.

    The index None gives the draw of the initial state.
    """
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
    """Return a particle's incremental log weight for a transition whose noise was drawn from its prior.

    Also returns the log of that prior's density over the standard normal's, at the noise.
    """
    drawn = sum((move.outputs["log_drawn"][name] for name in mover.drawn), jnp.zeros(()))
    # Far out in a heavy tail both terms are huge, and their rounding would swamp the likelihood.
    rest = move.outputs["log_prior"] - drawn
    rest = jnp.where(abs(rest) < 8 * jnp.finfo(drawn.dtype).eps * abs(drawn), 0, rest)
    return rest + sum(terms.sum() for terms in move.outputs["log_likelihood"].values()), drawn


def origin(count: int) -> Cloud:
    """Make `count` equally weighted particles with empty states, ready for the draw of the initial state."""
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
    """Propagate and reweight the particles through one transition. Also returns its log evidence.

    The noise comes from the proposal in `twist`, or from its prior if that is None. A particle whose state or
    weight isn't finite gets the weight zero.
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
    """Draw the same `size` integers as `jax.random.bits`, by Threefry-2x32 with its loop unrolled."""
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
