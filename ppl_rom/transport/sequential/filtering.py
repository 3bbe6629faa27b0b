"""The interface of a sequential filter as pure functions, and the transport-map filter in that form."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppl_rom.device import Condition, choose
from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.transport.sequential.chain import Chain
from ppl_rom.transport.sequential.lag_one import Link, Recursion
from ppl_rom.transport.sequential.parameters import Frame, Nodes, Surface
from ppl_rom.transport.sequential.quadratic import zeros_like
from ppl_rom.types import PyTree, Scalar

_MakeChain = Callable[[jax.Array, PyTree], Chain]  # (theta, args); `args` holds one step's data

_MAX_REFRAMES = 30
_CHECK_POINTS = 256


class Update(NamedTuple):
    """The result of assimilating one time step: the filter's new state, its record, and the log evidence."""

    state: PyTree  # what the next update needs
    record: PyTree  # what drawing needs; it is kept for every step
    log_evidence: jax.Array  # of this step's data given all before it; not finite if the step failed
    ess: Scalar = jnp.inf  # of the weights, if the filter has any


class Filter(NamedTuple):
    """A filter and its backward sampler, as functions that JAX can compile.

    States and records are pytrees of arrays, with the same shapes after every step. Draws come in batches. A
    draw's *position* says where it lies in a record's distribution: a standard normal point for a map, or an
    index for particles.
    """

    update: Callable[..., Update]  # (state, args, key); the state is None in the first update
    draw: Callable[..., tuple[jax.Array, jax.Array]]  # (record, key, count) -> θ, position
    states: Callable[..., jax.Array]  # (record, θ, position) -> (count, state_dim)
    # (record, θ, position, key) -> the position in the record before, and the noise of the step between them
    back: Callable[..., tuple[jax.Array, jax.Array]]
    # (the record before, record, args, key) -> the log weights by which to judge that step
    log_weights: Callable[..., jax.Array]


def lag_one_filter(make_chain: _MakeChain, recursion: Recursion) -> Filter:
    """Make the transport-map filter and smoother for a state-space model without static parameters.

    Its record of each step is a `Link`, the map that couples the state to the one before.
    """

    def update(belief: Link | None, args: PyTree, _: jax.Array) -> Update:
        link, log_evidence = recursion.advance(make_chain(jnp.zeros(0), args), 0, belief)
        return Update(recursion.belief(link), link, log_evidence)

    def draw(_: Link, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        return jnp.zeros((count, 0)), _balanced_noise(key, jnp.zeros((count, 0)), recursion.size)

    def states(link: Link, _: jax.Array, z: jax.Array) -> jax.Array:
        return recursion.state(recursion.belief(link), z)

    def back(link: Link, _: jax.Array, z: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        v = _balanced_noise(key, z, link.factor.shape[1] - recursion.size)
        return recursion.back(link, jnp.hstack([z, v]))

    def log_weights(before: Link, link: Link, args: PyTree, key: jax.Array) -> jax.Array:
        x = jax.random.normal(key, (_CHECK_POINTS, link.factor.shape[1]))
        step = partial(make_chain(jnp.zeros(0), args).step, 0)
        return recursion.log_weights(step, recursion.belief(before), link, x)

    return Filter(update, draw, states, back, log_weights)


class _AtNodes(NamedTuple):
    """The state of a filter that runs at several values (nodes) of the static parameters θ at once."""

    log_density: jax.Array  # (nodes,), of θ's posterior
    beliefs: Link  # the filter given θ, at each node
    surface: Surface  # both, as polynomials in θ


def lag_one_filter_with_parameters(make_chain: _MakeChain, recursion: Recursion, nodes: Nodes) -> Filter:
    """Make the transport-map filter and smoother for a state-space model with static parameters.

    It filters at each of a few parameter values, the `nodes`, and records each step's map as polynomials in
    the parameters. The nodes are placed by a Gaussian fit to the parameters' posterior. When the posterior
    drifts, that Gaussian moves and the filter is interpolated onto the new nodes, so every step costs the
    same.
    """
    dim = nodes.points.shape[1]

    def beliefs_of(record: Surface) -> Surface:
        return record._replace(values=jax.vmap(recursion.belief, -1, -1)(record.values))

    def update(state: _AtNodes | None, args: PyTree, _: jax.Array) -> Update:
        """Assimilate one step at each parameter node, moving the nodes until they cover the new posterior."""
        advance = jax.vmap(lambda theta, belief: recursion.advance(make_chain(theta, args), 0, belief))

        def evaluate(frame: Frame, moved: Condition) -> tuple[Frame, Link, jax.Array]:
            """Fit the step's map at each parameter node that `frame` places, with the log posterior there."""
            thetas = frame.place(nodes.points)
            log_prior, beliefs = standard_normal_log_density(thetas), None
            if state is not None:
                log_prior, beliefs = choose(moved, nodes.at(state.surface, thetas), state[:2])
            links, log_evidence = advance(thetas, beliefs)
            return frame, links, log_prior + log_evidence

        def reframe(search: PyTree) -> PyTree:
            """Evaluate the posterior at the parameter nodes, and move their Gaussian frame toward it.

            `search` holds the count of tries, whether to go on, the next frame, and the last one's fit.
            """
            tries, _, frame, _ = search
            _, links, log_density = evaluate(frame, tries > 0)
            better, near = nodes.reframe(frame, log_density)
            done = near | ~jnp.isfinite(log_density).any() | (tries + 1 == _MAX_REFRAMES)
            return tries + 1, ~done, better, (frame, links, log_density)

        frame = Frame(jnp.zeros(dim), jnp.eye(dim)) if state is None else state.surface.frame
        blank = zeros_like(jax.eval_shape(evaluate, frame, False))
        search = jax.lax.while_loop(lambda search: search[1], reframe, (0, True, frame, blank))
        frame, links, log_density = search[-1]
        log_evidence = jax.nn.logsumexp(nodes.log_weights(frame, log_density))
        log_density -= log_evidence
        record = nodes.fit(frame, log_density, links)
        beliefs = jax.vmap(recursion.belief)(links)
        return Update(_AtNodes(log_density, beliefs, beliefs_of(record)), record, log_evidence)

    def draw(record: Surface, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        x = _balanced_noise(key, jnp.zeros((count, 0)), dim + recursion.size)
        xi, _ = nodes.layer.apply(nodes.fit_map(record), x[:, :dim])
        return record.frame.place(xi), x[:, dim:]

    def states(record: Surface, theta: jax.Array, z: jax.Array) -> jax.Array:
        return jax.vmap(recursion.state)(nodes.at(beliefs_of(record), theta)[1], z)

    def back(record: Surface, theta: jax.Array, z: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        v = _balanced_noise(key, z, record.values.factor.shape[1] - recursion.size)
        return jax.vmap(recursion.back)(nodes.at(record, theta)[1], jnp.hstack([z, v]))

    def log_weights(before: Surface, record: Surface, args: PyTree, key: jax.Array) -> jax.Array:
        """Find the log importance weights of a step's map, with the parameters fixed near their mean."""
        theta = record.frame.mean
        links = [nodes.at(surface, theta[None])[1] for surface in (before, record)]
        at_centre = lag_one_filter(lambda _, args: make_chain(theta, args), recursion)
        return at_centre.log_weights(*jax.tree.map(lambda leaf: leaf[0], links), args, key)

    return Filter(update, draw, states, back, log_weights)


def _balanced_noise(key: jax.Array, others: jax.Array, size: int) -> jax.Array:
    """Draw standard normal points ``(count, size)``, one for each row of `others`.

    Given enough of them, their sample mean and covariance are made exact and their correlation with `others`
    zero, so that affine maps give moments without Monte Carlo error.
    """
    count, known = len(others), 1 + others.shape[1]
    noise = jax.random.normal(key, (count, size))
    if count < 4 * (known + size):
        return noise
    basis, root = jnp.linalg.qr(jnp.hstack([jnp.ones((count, 1)), others, noise]))
    return (basis * jnp.sign(jnp.diag(root)))[:, known:] * count**0.5
