"""A filter as a record of pure functions, and the lag-1 recursion in that form."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppl_rom.device import choose
from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.transport.sequential.chain import Chain
from ppl_rom.transport.sequential.lag_one import Link, Recursion
from ppl_rom.transport.sequential.parameters import Frame, Nodes, Surface
from ppl_rom.transport.sequential.quadratic import zeros_like

MakeChain = Callable[[jax.Array, Any], Chain]  # (theta, args)

_MAX_REFRAMES = 30
_CHECK_POINTS = 256


class Update(NamedTuple):
    state: Any  # what the next update needs
    record: Any  # what drawing needs; it is kept for every step
    log_evidence: jax.Array  # of this step's data given all before it; not finite if the step failed
    ess: Any = jnp.inf  # of the weights, if the filter has any


class Filter(NamedTuple):
    """States and records are pytrees of arrays, with the same shapes after every step.

    Draws come in batches. A cursor says where each draw is in the filter that a record describes: a reference
    point, say, or a particle's index.
    """

    start: Callable[[Any, jax.Array], Update]  # (args, key), for the chain's first move
    update: Callable[[Any, Any, Any, jax.Array], Update]  # (state, args, t, key)
    draw: Callable[[Any, jax.Array, int], tuple[jax.Array, Any]]  # (record, key, count) -> theta, cursor
    states: Callable[[Any, jax.Array, Any], jax.Array]  # (record, theta, cursor) -> (count, state_dim)
    # (record, theta, cursor, key) -> the cursor in the record before, and the noise of the move between them
    back: Callable[[Any, jax.Array, Any, jax.Array], tuple[Any, jax.Array]]
    # (the record before, record, args, key) -> the log weights by which to judge that step
    log_weights: Callable[[Any, Any, Any, jax.Array], jax.Array]


def lag_one_filter(make_chain: MakeChain, recursion: Recursion) -> Filter:
    """For a chain without parameters. Records are `Link`s, and cursors are the reference points z."""

    def start(args: Any, _: jax.Array) -> Update:
        link, log_evidence = _start(make_chain, recursion, jnp.zeros(0), args)
        return Update(recursion.belief(link), link, log_evidence)

    def update(belief: Link, args: Any, t: Any, _: jax.Array) -> Update:
        link, log_evidence = _advance(make_chain, recursion, jnp.zeros(0), belief, args, t)
        return Update(recursion.belief(link), link, log_evidence)

    def draw(_: Link, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        return jnp.zeros((count, 0)), _balanced_noise(key, jnp.zeros((count, 0)), recursion.size)

    def states(link: Link, _: jax.Array, z: jax.Array) -> jax.Array:
        return recursion.state(recursion.belief(link), z)

    def back(link: Link, _: jax.Array, z: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = jnp.hstack([z, _balanced_noise(key, z, link.factor.shape[1] - recursion.size)])
        return recursion.back(link, x)

    def log_weights(before: Link, link: Link, args: Any, key: jax.Array) -> jax.Array:
        return _log_weights(make_chain(jnp.zeros(0), args), recursion, before, link, key)

    return Filter(start, update, draw, states, back, log_weights)


class _AtNodes(NamedTuple):
    log_density: jax.Array  # of θ's posterior
    beliefs: Link  # the filter given θ
    surface: Surface  # both, interpolated


def lag_one_filter_with_parameters(make_chain: MakeChain, recursion: Recursion, nodes: Nodes) -> Filter:
    """Runs the recursion at each of `nodes`. When θ's posterior drifts from their frame, the frame moves and
    the filter is interpolated onto the new nodes, so every step costs the same. Records are `Surface`s."""

    def settle(evaluate: Callable[[Frame, jax.Array], tuple[jax.Array, Link]], frame: Frame) -> Update:
        def iterate(search: Any) -> Any:
            iteration, _, frame, _ = search
            log_density, links = evaluate(frame, iteration > 0)
            better, near = nodes.reframe(frame, log_density)
            return iteration + 1, near | ~jnp.isfinite(log_density).any(), better, (frame, log_density, links)

        blank: Any = (frame, *zeros_like(jax.eval_shape(evaluate, frame, False)))
        frame, log_density, links = jax.lax.while_loop(
            lambda search: ~search[1] & (search[0] < _MAX_REFRAMES), iterate, (0, False, frame, blank)
        )[3]
        log_evidence = jax.nn.logsumexp(nodes.log_weights(frame, log_density))
        log_density, beliefs = log_density - log_evidence, jax.vmap(recursion.belief)(links)
        record = nodes.fit(frame, log_density, links)
        surface = record._replace(values=jax.vmap(recursion.belief, -1, -1)(record.values))
        return Update(_AtNodes(log_density, beliefs, surface), record, log_evidence)

    def start(args: Any, _: jax.Array) -> Update:
        def evaluate(frame: Frame, _: Any) -> tuple[jax.Array, Link]:
            theta = frame.place(nodes.points)
            links, log_evidence = jax.vmap(lambda theta: _start(make_chain, recursion, theta, args))(theta)
            return log_evidence + standard_normal_log_density(theta), links

        dim = nodes.points.shape[1]
        return settle(evaluate, Frame(jnp.zeros(dim), jnp.eye(dim)))

    def update(state: _AtNodes, args: Any, t: Any, _: jax.Array) -> Update:
        def evaluate(frame: Frame, moved: jax.Array) -> tuple[jax.Array, Link]:
            theta = frame.place(nodes.points)
            log_density, beliefs = choose(moved, nodes.at(state.surface, theta), state[:2])
            step = partial(_advance, make_chain, recursion, args=args, t=t)
            links, log_evidence = jax.vmap(step)(theta, beliefs)
            return log_density + log_evidence, links

        return settle(evaluate, state.surface.frame)

    def draw(record: Surface, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        dim = nodes.points.shape[1]
        x = _balanced_noise(key, jnp.zeros((count, 0)), dim + recursion.size)
        return record.frame.place(nodes.layer.apply(nodes.fit_map(record), x[:, :dim])[0]), x[:, dim:]

    def states(record: Surface, theta: jax.Array, z: jax.Array) -> jax.Array:
        beliefs = record._replace(values=jax.vmap(recursion.belief, -1, -1)(record.values))
        return jax.vmap(recursion.state)(nodes.at(beliefs, theta)[1], z)

    def back(record: Surface, theta: jax.Array, z: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = jnp.hstack([z, _balanced_noise(key, z, record.values.factor.shape[1] - recursion.size)])
        return jax.vmap(recursion.back)(nodes.at(record, theta)[1], x)

    def log_weights(before: Surface, record: Surface, args: Any, key: jax.Array) -> jax.Array:
        theta = record.frame.mean
        links = (nodes.at(surface, theta[None])[1] for surface in (before, record))
        earlier, link = (jax.tree.map(lambda leaf: leaf[0], each) for each in links)
        return _log_weights(make_chain(theta, args), recursion, earlier, link, key)

    return Filter(start, update, draw, states, back, log_weights)


def _start(
    make_chain: MakeChain, recursion: Recursion, theta: jax.Array, args: Any
) -> tuple[Link, jax.Array]:
    chain = make_chain(theta, args)
    return recursion.start(chain.start, chain.start_dim)


def _advance(
    make_chain: MakeChain, recursion: Recursion, theta: jax.Array, belief: Link, args: Any, t: Any
) -> tuple[Link, jax.Array]:
    chain = make_chain(theta, args)
    return recursion.advance(partial(chain.step, t), chain.noise_dim, belief)


def _log_weights(chain: Chain, recursion: Recursion, before: Link, link: Link, key: jax.Array) -> jax.Array:
    """log(target / map) for a chain's one step, at new reference points and up to a constant."""
    transition, belief = partial(chain.step, 0), recursion.belief(before)
    x = jax.random.normal(key, (_CHECK_POINTS, link.factor.shape[1]))
    if recursion.layer is None:
        z, noise = recursion.back(link, x)
        moves = jax.vmap(transition)(recursion.state(belief, z), noise)
        log_density = moves.log_weight + standard_normal_log_density(jnp.hstack([z, noise]))
    else:
        bent, log_det = recursion.bend(link, x)
        log_density = recursion.log_density(transition, belief, link, bent) + log_det
    return log_density - standard_normal_log_density(x)


def _balanced_noise(key: jax.Array, others: jax.Array, size: int) -> jax.Array:
    """Standard normal draws ``(count, size)``. Given enough, their sample mean and covariance are made exact
    and their correlation with `others` zero, so that affine maps give moments without Monte Carlo error."""
    count, known = len(others), 1 + others.shape[1]
    noise = jax.random.normal(key, (count, size))
    if count < 4 * (known + size):
        return noise
    basis, root = jnp.linalg.qr(jnp.hstack([jnp.ones((count, 1)), others, noise]))
    return (basis * jnp.sign(jnp.diag(root)))[:, known:] * count**0.5
