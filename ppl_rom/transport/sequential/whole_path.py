"""A triangular map for all the noise of a state-space model given all its data, at a cost linear in time.

Each step's noise uₜ is made from a standard normal xₜ, given the state sₜ₋₁ that the path has reached, and
goes through the model's own transition. A "move" is such a step, or the draw of the initial state.

    uₜ = ūₜ + Kₜ (sₜ₋₁ - s̄ₜ₋₁) + Lₜ Tₜ(xₜ; sₜ₋₁),    sₜ = step(t, sₜ₋₁, uₜ)

The affine part comes from a backward Gauss-Newton pass around the most probable path (s̄, ū), and is exact
for a linear-Gaussian chain. For small states, the monotone polynomials Tₜ come from a second backward pass.
The feedback Kₜ holds a chaotic path near the data, so that rounding errors don't grow along it.
"""

from collections.abc import Callable
from functools import partial
from typing import Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from ppl_rom.device import choose
from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.transport.sequential.chain import Chain, Move, Transition
from ppl_rom.transport.sequential.layer import Layer, full_layer
from ppl_rom.transport.sequential.quadratic import Quadratic, expand, find_mode, leap, lower_root, maximise
from ppl_rom.types import Array, PyTree

_LAYER_LIMIT = 8  # the most variables in a step's polynomial map: its state and its noise

_Each = TypeVar("_Each")


class Rule(NamedTuple):
    """The map that draws one step's noise u from a standard normal x, given the state s before the step.

    It is u = ū + K (s - s̄) + L T(x; s), where s̄ and ū are a nominal state and noise, K is a feedback gain,
    L a triangular scale, and T a monotone polynomial map. Any finite entries give a bijection from x to u, so
    they may be interpolated.
    """

    before: jax.Array  # s̄
    noise: jax.Array  # ū
    gain: jax.Array  # K
    shear: jax.Array  # L, with each column divided by its diagonal entry
    log_scale: jax.Array  # of that diagonal
    whitening: jax.Array | None = None  # takes s - s̄ to about N(0, I), for T
    coefficients: jax.Array | None = None  # of T, which is otherwise the identity

    def affine(self, before: jax.Array, x: jax.Array) -> jax.Array:
        """Turn standard normal x into a step's noise, given the state `before`, by the affine part alone."""
        centre = self.noise + self.gain @ (before - self.before)
        return centre + self.shear @ (jnp.exp(self.log_scale) * x)

    def affine_log_density(self, before: jax.Array, noise: jax.Array) -> jax.Array:
        """Evaluate the Gaussian log density of a step's `noise` given the state `before`, under `affine`."""
        miss = noise - self.noise - self.gain @ (before - self.before)
        x = solve_triangular(self.shear, miss, unit_diagonal=True) / jnp.exp(self.log_scale)
        return standard_normal_log_density(x) - self.log_scale.sum()

    def draw(self, before: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Turn standard normal x into a step's noise, given the state `before`, with the log-determinant."""
        if self.whitening is None:
            return self.affine(before, x), self.log_scale.sum()
        both = jnp.concatenate([self.whitening @ (before - self.before), x])
        both, log_det = _layer(len(before), len(x)).apply(self.coefficients, both)
        return self.affine(before, both[len(before) :]), self.log_scale.sum() + log_det


class Visit(NamedTuple):
    """One step of a state path: the state before it, its noise, and its share of the path's log density."""

    before: jax.Array
    noise: jax.Array
    log_density: jax.Array  # log N(u) + log weight, plus the log-determinant if it was drawn through a `Rule`
    outputs: PyTree = None


class Moves(NamedTuple, Generic[_Each]):
    """Per-step records of a state-space model: one for the initial state, and the later steps' stacked."""

    first: _Each
    steps: _Each


class ModeGuess(NamedTuple):
    """The starting point from which a filter searches for the posterior mode of one time step."""

    point: Array  # the noise, then the whitened state before the move
    leap: Array  # whether the noise first jumps to any distant peak of the density; see `leap`


def _sweep(
    chain: Chain, visit: Callable[..., PyTree], carry: _Each, *inputs: Moves, backwards: bool = False
) -> tuple[_Each, Moves]:
    """Scan ``carry, output = visit(transition, carry, *inputs)`` over a state-space model's time steps.

    The draw of the initial state is visited too: first, or last if the scan runs `backwards`.
    """
    of_first, of_steps = zip(*inputs, strict=True)

    def on_step(carry: _Each, row: PyTree) -> PyTree:
        return visit(partial(chain.step, row[0]), carry, *row[1:])

    if not backwards:
        carry, first = visit(chain.start, carry, *of_first)
    carry, steps = jax.lax.scan(on_step, carry, (jnp.arange(chain.length), *of_steps), reverse=backwards)
    if backwards:
        carry, first = visit(chain.start, carry, *of_first)
    return carry, Moves(first, steps)


def transport(
    chain: Chain, rules: Moves[Rule], x: jax.Array, read: Callable[[Rule], Rule]
) -> tuple[jax.Array, Moves[Visit]]:
    """Map a standard normal x to a path of a state-space model. Give the last state and the path.

    `rules` turn x into each step's noise. The path's log densities add up to the posterior's, as a density of
    x. `read` is applied to each step's entry of `rules` first, so that these may be stored in another form.
    """

    def visit(transition: Transition, before: jax.Array, rule: Rule, x: jax.Array) -> PyTree:
        noise, log_det = read(rule).draw(before, x)
        move = transition(before, noise)
        return move.state, Visit(before, noise, _log_density(move, noise) + log_det, move.outputs)

    steps = x[chain.start_dim :].reshape(chain.length, chain.noise_dim)
    return _sweep(chain, visit, jnp.zeros(0), rules, Moves(x[: chain.start_dim], steps))


def filtered_path(chain: Chain, starts: Moves[ModeGuess]) -> tuple[jax.Array, Moves[Visit]]:
    """Run an iterated extended Kalman filter. Give its last mean, and its lag-1 smoothed means as a path.

    That path has each step's log evidence for its log density. A step needn't end at the state where the next
    begins, which `plan_ahead` allows for. Each step's search for a mode begins at `starts`, so nonzero ones
    may lead to other modes. They also displace the initial state from its mode, by that many standard
    deviations.
    """

    def visit(transition: Transition, belief: tuple[jax.Array, jax.Array], start: PyTree) -> PyTree:
        """Update the Gaussian filtering distribution by one step, by a Laplace fit at the step's mode."""
        (mean, factor), point = belief, start.point
        noise_dim = len(point) - len(mean)

        def move(w: jax.Array) -> Move:
            return transition(mean + factor @ w[noise_dim:], w[:noise_dim])

        if noise_dim and jax.eval_shape(move, point).residuals is None:  # Gaussian tails leave no far peaks
            point = jax.lax.cond(start.leap, lambda: leap(move, start.point, noise_dim), lambda: start.point)
        mode = find_mode(move, len(point), start=point)
        if transition is chain.start:  # only later readings tell a first state's modes apart
            moved = mode.mean + mode.scale @ start.point
            state = move(moved).state
            usable = start.point.any() & jnp.isfinite(state).all()
            mode = choose(usable, mode._replace(mean=moved, state=state), mode)
        lagged = Visit(mean + factor @ mode.mean[noise_dim:], mode.mean[:noise_dim], mode.log_evidence)
        return (mode.state, lower_root(mode.spread, chain.state_dim)), lagged

    no_state = jnp.zeros(0), jnp.zeros((0, 0))
    (last, _), path = _sweep(chain, visit, no_state, starts)
    return last, path


def plan_ahead(chain: Chain, last: jax.Array, path: Moves[Visit]) -> tuple[Moves, ...]:
    """Make one backward Gauss-Newton pass over a state-space model around `path`, which ends in `last`.

    Returns three records for each time step: the affine map, a `Rule`, that draws its noise; the squared
    length of its Gauss-Newton step from `path`, in standard deviations; and the log-likelihood of the later
    data given the state after it, as a centre and a `Quadratic` about that.
    """

    def visit(transition: Transition, future: tuple[jax.Array, Quadratic], at: Visit) -> PyTree:
        """Maximise over one step's noise, and pass the quadratic log-likelihood back to the state before."""
        size, both = len(at.noise), jnp.concatenate([at.noise, at.before])
        near = expand(lambda w: transition(w[size:], w[:size]), both)
        later = future[1].after(near.jacobian, near.state - future[0])
        best = maximise([Quadratic.normal(at.noise, len(both)), near.change, later], size)
        diagonal = jnp.diag(best.scale)
        rule = Rule(at.before, at.noise + best.step, best.gain, best.scale / diagonal, jnp.log(diagonal))
        return (at.before, best.rest), (rule, best.decrement, future)

    _, outputs = _sweep(chain, visit, (last, Quadratic.zero(len(last))), path, backwards=True)
    return tuple(map(Moves, *outputs))


def follow(chain: Chain, rules: Moves, path: Moves, length: jax.Array) -> tuple[jax.Array, Moves[Visit]]:
    """Run the model forwards with its noise moved the share `length` of a Gauss-Newton step from `path`.

    `rules` hold each step's proposed noise and its feedback on the state. Returns the last state and the new
    path.
    """

    def visit(transition: Transition, before: jax.Array, rule: Rule, old: Visit) -> PyTree:
        noise = old.noise + length * (rule.noise - old.noise) + rule.gain @ (before - rule.before)
        move = transition(before, noise)
        return move.state, Visit(before, noise, _log_density(move, noise))

    return _sweep(chain, visit, jnp.zeros(0), rules, path)


class ChainSizes(Protocol):
    """Any object that has a state-space model's number of steps and its state and noise dimensions."""

    length: int
    start_dim: int
    state_dim: int
    noise_dim: int


def allows_polynomials(chain: ChainSizes) -> bool:
    """True if a model's state and noise have few enough components for polynomial maps at each step."""
    return max(chain.state_dim + chain.noise_dim, chain.start_dim) <= _LAYER_LIMIT


def add_polynomials(chain: Chain, rules: Moves[Rule]) -> tuple[Moves, ...]:
    """Add polynomial terms to `rules`, the affine maps that draw each step's noise given the state.

    It also gives terms that add up to a bound on the log evidence. A forward pass finds each state's spread,
    by which it is whitened. Going backwards, the log-likelihood of the later data is a polynomial in the
    whitened state: fitting a step's map against it leaves, as the log of its integral, the polynomial for the
    step before.
    """

    def widen(transition: Transition, spread: jax.Array, rule: Rule) -> PyTree:
        """Propagate the state's covariance factor through one linearised step."""
        both = jnp.zeros(len(rule.before) + len(rule.noise))
        jacobian = jax.jacfwd(lambda both: _whitened_move(transition, rule, spread, both)[0].state)(both)
        return lower_root(jacobian, chain.state_dim), spread

    def visit(transition: Transition, future: PyTree, rule: Rule, spread: jax.Array) -> PyTree:
        """Fit one step's polynomial map, and pass the later data's log-likelihood back a step."""
        centre, whitening_after, value = future
        spread, whitening = _whiten(spread)

        def one(both: jax.Array) -> tuple[jax.Array, jax.Array]:
            move, noise = _whitened_move(transition, rule, spread, both)
            return _log_density(move, noise) + rule.log_scale.sum(), whitening_after @ (move.state - centre)

        def log_density(points: jax.Array) -> jax.Array:
            now, after = jax.vmap(one)(points)
            return now + polynomials(after) @ value

        if len(rule.noise):
            coefficients, value = _layer(len(rule.before), len(rule.noise)).fit(log_density)
            rule = rule._replace(whitening=whitening, coefficients=coefficients)
        else:  # a known first state
            value = log_density(jnp.zeros((1, 0)))
        return (rule.before, whitening, value.at[0].set(0)), (rule, value[0])

    size, polynomials = chain.state_dim, _layer(chain.state_dim, chain.noise_dim).polynomials
    _, spreads = _sweep(chain, widen, jnp.zeros((0, 0)), rules)
    end = jnp.zeros(size), jnp.zeros((size, size)), jnp.zeros(len(polynomials))
    _, outputs = _sweep(chain, visit, end, rules, spreads, backwards=True)
    return tuple(map(Moves, *outputs))


def _whitened_move(transition: Transition, rule: Rule, spread: jax.Array, both: jax.Array) -> PyTree:
    """Take one transition from whitened coordinates, and give its result and its noise.

    `both` holds the state, in units of `spread` about the nominal one, and then the standard normal point
    that the affine part of `rule` turns into noise.
    """
    before = rule.before + spread @ both[: len(rule.before)]
    noise = rule.affine(before, both[len(rule.before) :])
    return transition(before, noise), noise


def _layer(state_dim: int, noise_dim: int) -> Layer:
    """Make the polynomial maps of a step's noise given its state: cubic up to 4 variables, else quadratic."""
    size = state_dim + noise_dim
    return full_layer(size, 3 if size <= 4 else 2, state_dim)


def _whiten(spread: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Find a covariance factor a little wider than `spread`, and its inverse on the components that vary."""
    deviations = jnp.linalg.norm(spread, axis=1)
    varies = deviations > 0
    wider = lower_root(jnp.hstack([spread, jnp.diag(jnp.where(varies, 0.01 * deviations, 1))]))
    inverse = solve_triangular(wider, jnp.eye(len(wider)), lower=True)
    return wider * varies[:, None], inverse * varies


def _log_density(move: Move, noise: jax.Array) -> jax.Array:
    return move.log_weight + standard_normal_log_density(noise)
