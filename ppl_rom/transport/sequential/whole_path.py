"""A triangular map for the noise of a whole chain, given all its data, at a cost linear in its length.

Each move's noise is drawn given the state that the path has reached, and goes through the chain's own step:

    uₜ = ūₜ + Kₜ (sₜ₋₁ - s̄ₜ₋₁) + Lₜ Tₜ(xₜ; sₜ₋₁),    sₜ = step(t, sₜ₋₁, uₜ)

The affine part comes from a backward Gauss-Newton pass around the most probable path (s̄, ū), and is exact
for a linear-Gaussian chain. For small states, the monotone polynomials Tₜ come from a second backward pass.
The feedback Kₜ holds a chaotic path near the data, so that rounding errors don't grow along it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppl_rom.device import Array, choose
from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.transport.sequential.chain import Chain, Move, Transition
from ppl_rom.transport.sequential.layer import Layer, full_layer
from ppl_rom.transport.sequential.quadratic import (
    Quadratic,
    expand,
    find_mode,
    leap,
    lower_root,
    maximise,
)

_LAYER_LIMIT = 8  # variables in a move's polynomial: its state and its noise


class Rule(NamedTuple):
    """How one move's noise is drawn. Any finite entries give a bijection, so they may be interpolated."""

    before: jax.Array  # s̄
    noise: jax.Array  # ū
    gain: jax.Array  # K
    shear: jax.Array  # L, with each column divided by its diagonal entry
    log_scale: jax.Array  # of that diagonal
    whitening: jax.Array | None = None  # takes s - s̄ to about N(0, I), for T
    coefficients: jax.Array | None = None  # of T

    @property
    def scale(self) -> jax.Array:
        return self.shear * jnp.exp(self.log_scale)

    def affine(self, before: jax.Array, x: jax.Array) -> jax.Array:
        return self.noise + self.gain @ (before - self.before) + self.shear @ (jnp.exp(self.log_scale) * x)

    def affine_log_density(self, before: jax.Array, noise: jax.Array) -> jax.Array:
        """The log density of `noise`, were it drawn by `affine`."""
        miss = noise - self.noise - self.gain @ (before - self.before)
        x = jax.scipy.linalg.solve_triangular(self.shear, miss, unit_diagonal=True) / jnp.exp(self.log_scale)
        return standard_normal_log_density(x) - self.log_scale.sum()

    def draw(self, before: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The noise for the reference point x, and log det ∂u/∂x."""
        log_det = self.log_scale.sum()
        if self.coefficients is not None and self.whitening is not None:
            both = jnp.concatenate([self.whitening @ (before - self.before), x])
            both, bent = _layer(len(before), len(x)).apply(self.coefficients, both)
            x, log_det = both[len(before) :], log_det + bent
        return self.affine(before, x), log_det


class Visit(NamedTuple):
    """One move of a path."""

    before: jax.Array
    noise: jax.Array
    log_density: jax.Array  # log N(u) + log weight, plus the log-determinant if it was drawn through a `Rule`
    outputs: Any = None


class Moves(NamedTuple):
    """Something for the first move, and the same for all steps, stacked."""

    first: Any
    steps: Any


def forwards(chain: Chain, visit: Callable[[Transition, Any, Any], Any], carry: Any, inputs: Moves) -> Any:
    """Scan ``carry, output = visit(transition, carry, input)`` over the first move and the steps."""
    carry, first = visit(chain.start, carry, inputs.first)
    carry, steps = jax.lax.scan(_on_step(chain, visit), carry, (jnp.arange(chain.length), inputs.steps))
    return carry, Moves(first, steps)


def backwards(chain: Chain, visit: Callable[[Transition, Any, Any], Any], carry: Any, inputs: Moves) -> Any:
    """As `forwards`, from the last step to the first move."""
    indexed = jnp.arange(chain.length), inputs.steps
    carry, steps = jax.lax.scan(_on_step(chain, visit), carry, indexed, reverse=True)
    carry, first = visit(chain.start, carry, inputs.first)
    return carry, Moves(first, steps)


def _on_step(chain: Chain, visit: Callable[[Transition, Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda carry, inputs: visit(lambda s, u: chain.step(inputs[0], s, u), carry, inputs[1])


def transport(
    chain: Chain, rules: Moves, x: jax.Array, read: Callable[[Any], Rule] = lambda rule: rule
) -> Any:
    """The last state and the `Visit`s of the path for the reference point x. Their log densities add up to
    the pull-back's. `read` makes a `Rule` of each entry of `rules`."""

    def visit(transition: Transition, before: jax.Array, inputs: Any) -> tuple[jax.Array, Visit]:
        noise, log_det = read(inputs[0]).draw(before, inputs[1])
        move = transition(before, noise)
        return move.state, Visit(before, noise, _log_density(move, noise) + log_det, move.outputs)

    first, steps = x[: chain.start_dim], x[chain.start_dim :].reshape(chain.length, chain.noise_dim)
    return forwards(chain, visit, jnp.zeros(0), Moves((rules.first, first), (rules.steps, steps)))


class ModeGuess(NamedTuple):
    """Where a filter's search for one move's mode begins."""

    point: Array  # the noise, then the whitened state before the move
    leap: Array  # whether the noise first leaps to any far peak; see `leap`


def filtered_path(chain: Chain, starts: Moves) -> tuple[jax.Array, Moves]:
    """The lag-1 means of an iterated extended Kalman filter, with log evidences for log densities.

    Its moves don't join up, which `plan` allows for. Other `starts` may lead it to other modes: they also
    displace the first move from its mode, by that many standard deviations.
    """

    def visit(transition: Transition, belief: Any, start: ModeGuess) -> Any:
        mean, factor = belief
        size, noise_dim = len(start.point), len(start.point) - len(mean)

        def move(w: jax.Array) -> Move:
            return transition(mean + factor @ w[noise_dim:], w[:noise_dim])

        point = start.point
        if noise_dim and jax.eval_shape(move, point).residuals is None:  # Gaussian tails leave no far peaks
            point = jax.lax.cond(start.leap, lambda: leap(move, start.point, noise_dim), lambda: start.point)
        mode = find_mode(move, size, start=point)
        if transition is chain.start:  # only later readings tell a first state's modes apart
            moved = mode.mean + mode.scale @ start.point
            state = move(moved).state
            usable = start.point.any() & jnp.isfinite(state).all()
            mode = choose(usable, mode._replace(mean=moved, state=state), mode)
        lagged = Visit(mean + factor @ mode.mean[noise_dim:], mode.mean[:noise_dim], mode.log_evidence)
        return (mode.state, lower_root(mode.spread, chain.state_dim)), lagged

    (last, _), path = forwards(chain, visit, (jnp.zeros(0), jnp.zeros((0, 0))), starts)
    return last, path


def plan(chain: Chain, last: jax.Array, path: Moves) -> tuple[Moves, Moves]:
    """The affine rules from a backward pass around `path`, and the squared length of each move's step."""
    return plan_ahead(chain, last, path)[:2]


def plan_ahead(chain: Chain, last: jax.Array, path: Moves) -> tuple[Moves, Moves, Moves]:
    """As `plan`, with a centre and the `Quadratic` log p(later data | state) after each move."""

    def visit(transition: Transition, future: tuple[jax.Array, Quadratic], at: Visit) -> Any:
        size, both = len(at.noise), jnp.concatenate([at.noise, at.before])
        near = expand(lambda w: transition(w[size:], w[:size]), both)
        later = future[1].after(near.jacobian, near.state - future[0])
        best = maximise([Quadratic.normal(at.noise, len(both)), near.change, later], size)
        diagonal = jnp.diag(best.scale)
        rule = Rule(at.before, at.noise + best.step, best.gain, best.scale / diagonal, jnp.log(diagonal))
        return (at.before, best.rest), (rule, best.decrement, future)

    _, (first, steps) = backwards(chain, visit, (last, Quadratic.zero(len(last))), path)
    return Moves(first[0], steps[0]), Moves(first[1], steps[1]), Moves(first[2], steps[2])


def follow(chain: Chain, rules: Moves, path: Moves, length: jax.Array) -> tuple[jax.Array, Moves]:
    """The path that takes the share `length` of the step from `path` to the centre of `rules`."""

    def visit(transition: Transition, before: jax.Array, inputs: tuple[Rule, Visit]) -> Any:
        rule, old = inputs
        noise = old.noise + length * (rule.noise - old.noise) + rule.gain @ (before - rule.before)
        move = transition(before, noise)
        return move.state, Visit(before, noise, _log_density(move, noise))

    return forwards(chain, visit, jnp.zeros(0), Moves(*zip(rules, path, strict=True)))


def can_bend(chain: Any) -> bool:
    """Whether the moves are small enough for polynomial terms. `chain` may be anything with its sizes."""
    return max(chain.state_dim + chain.noise_dim, chain.start_dim) <= _LAYER_LIMIT


def bend(chain: Chain, rules: Moves) -> tuple[Moves, Moves]:
    """Add polynomial terms to affine `rules`. Also gives terms that add up to a bound on the log evidence.

    Going backwards, log p(later data | state) is a polynomial in the whitened state: fitting a move's map
    against it leaves, as the log of its integral, the polynomial for the move before.
    """

    def widen(transition: Transition, spread: jax.Array, rule: Rule) -> Any:
        size = len(rule.before)

        def moved(w: jax.Array) -> jax.Array:
            before = rule.before + spread @ w[:size]
            return transition(before, rule.affine(before, w[size:])).state

        return lower_root(jax.jacfwd(moved)(jnp.zeros(size + len(rule.noise))), chain.state_dim), spread

    def visit(transition: Transition, future: Any, inputs: tuple[Rule, jax.Array]) -> Any:
        (centre, whitening_after, value), (rule, (spread, whitening)) = (
            future,
            (inputs[0], _whiten(inputs[1])),
        )
        size = len(rule.before)

        def one(both: jax.Array) -> tuple[jax.Array, jax.Array]:
            before = rule.before + spread @ both[:size]
            noise = rule.affine(before, both[size:])
            move = transition(before, noise)
            return _log_density(move, noise) + rule.log_scale.sum(), whitening_after @ (move.state - centre)

        def log_density(points: jax.Array) -> jax.Array:
            now, after = jax.vmap(one)(points)
            return now + polynomials(after) @ value

        if len(rule.noise):
            coefficients, value = _layer(size, len(rule.noise)).fit(log_density)
            rule = rule._replace(whitening=whitening, coefficients=coefficients)
        else:  # a known first state
            value = log_density(jnp.zeros((1, 0)))
        return (rule.before, whitening, value.at[0].set(0)), (rule, value[0])

    polynomials = _layer(chain.state_dim, chain.noise_dim).polynomials
    _, spreads = forwards(chain, widen, jnp.zeros((0, 0)), rules)
    end = jnp.zeros(chain.state_dim), jnp.zeros((chain.state_dim,) * 2), jnp.zeros(len(polynomials))
    _, (first, steps) = backwards(chain, visit, end, Moves(*zip(rules, spreads, strict=True)))
    return Moves(first[0], steps[0]), Moves(first[1], steps[1])


def _layer(state_dim: int, noise_dim: int) -> Layer:
    size = state_dim + noise_dim
    return full_layer(size, 3 if size <= 4 else 2, state_dim)


def _whiten(spread: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A factor a little wider than `spread`, and its inverse on the components that vary at all."""
    deviations = jnp.linalg.norm(spread, axis=1)
    varies = deviations > 0
    wider = lower_root(jnp.hstack([spread, jnp.diag(jnp.where(varies, 0.01 * deviations, 1))]))
    inverse = jax.scipy.linalg.solve_triangular(wider, jnp.eye(len(wider)), lower=True)
    return wider * varies[:, None], inverse * varies


def _log_density(move: Move, noise: jax.Array) -> jax.Array:
    return move.log_weight + standard_normal_log_density(noise)
