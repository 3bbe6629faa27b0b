"""Transport maps to a state-space model's static parameters θ and whole path, and mixtures of such maps.

A map Tₖ takes a standard normal reference point x to about the unnormalised posterior π. A mixture's
reference point has one more coordinate, m, which picks the map k whose centre cₖ is nearest:

    p(x, m) = N(m; cₖ, 1) · rₖ(Tₖ(x)) · π(Tₖ(x)) |det ∇Tₖ(x)|

The responsibilities rₖ add up to 1 at each θ and path. So Tₖ(x) follows π exactly, however the maps overlap,
and p integrates to the evidence.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.transport.sequential.chain import Chain
from ppl_rom.transport.sequential.parameters import Frame, Nodes
from ppl_rom.transport.sequential.whole_path import Moves, Rule, Visit, transport
from ppl_rom.types import PyTree

MODE_SPACING = 16.0  # between the centres: local moves never meet the jump from one map to the next

_FRAME_RADIUS = 5.0  # standard deviations, at which θ is clipped in interpolating maps for responsibilities


class DrawnPath(NamedTuple):
    """The static parameters and the state path that a transport map makes of one standard normal point."""

    terms: jax.Array  # of the pull-back's log density
    theta: jax.Array
    last: jax.Array  # the final state
    visits: Moves


class PathMap(NamedTuple):
    """A transport map from a standard normal x to a state-space model's static parameters θ and its path.

    x holds the coordinates for θ, then those for the initial state, then those for each step. `rules` holds
    each step's map to its noise. With parameters, each leaf of `rules` has a last axis of coefficients of
    polynomials in θ. In a mixture, the rules have an axis of modes after that, and the other fields have one
    in front.
    """

    rules: Moves
    frame: Frame | None = None
    coefficients: jax.Array | None = None  # of θ's polynomial layer
    centres: jax.Array | None = None  # (modes,), in a mixture

    @classmethod
    def mix(cls, maps: list["PathMap"]) -> "PathMap":
        """Make the mixture of affine `maps`, one for each mode of the posterior."""

        def stacked(trees: list[PyTree], axis: int) -> PyTree:
            return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees)

        rules = stacked([each.rules for each in maps], -1)
        frame, coefficients = stacked([(each.frame, each.coefficients) for each in maps], 0)
        return cls(rules, frame, coefficients, MODE_SPACING * jnp.arange(len(maps)))

    def draw(self, make_chain: Callable[[jax.Array], Chain], nodes: Nodes | None, x: jax.Array) -> DrawnPath:
        """Map one standard normal point x to the static parameters and a state path, with its log density.

        `nodes` are the interpolation points that the map was fitted with, or None if there are no parameters.
        """
        frame, coefficients, chosen = self.frame, self.coefficients, None
        theta, features, log_density = x[:0], None, jnp.zeros(())
        if self.centres is not None:
            x, offsets = x[:-1], x[-1] - self.centres
            mode = abs(offsets).argmin()
            frame, coefficients = jax.tree.map(lambda leaf: leaf[mode], (frame, coefficients))
            chosen = (jnp.arange(len(offsets)) == mode).astype(x.dtype)
            log_density += standard_normal_log_density(offsets[mode, None])
        if frame is not None and nodes is not None:
            xi, log_det = nodes.layer.apply(coefficients, x[: len(frame.mean)])
            theta, features = frame.place(xi), nodes.polynomials(xi[None])[0]
            log_volume = jnp.log(jnp.diag(frame.factor)).sum()
            log_density += standard_normal_log_density(theta) + log_det + log_volume
        read = partial(_read, chosen=chosen, features=features)
        last, visits = transport(make_chain(theta), self.rules, x[len(theta) :], read)
        if chosen is not None:
            log_density += self._log_responsibilities(nodes, theta, visits)[mode]
        terms = jnp.append(visits.steps.log_density, log_density + visits.first.log_density)
        return DrawnPath(terms, theta, last, visits)

    def _log_responsibilities(self, nodes: Nodes | None, theta: jax.Array, visits: Moves) -> jax.Array:
        """Find the log probability that each map of the mixture drew these parameters and this path.

        It is in proportion to each map's density there, with the parameters' density taken as Gaussian.
        """
        choices = jnp.eye(self.rules.first.noise.shape[-1])
        features, log_densities = None, jnp.zeros(len(choices))
        if self.frame is not None and nodes is not None:
            xi = jax.vmap(lambda frame: frame.whiten(theta))(self.frame)
            log_densities = jax.vmap(Frame.log_prob)(self.frame, xi)
            features = nodes.polynomials(xi.clip(-_FRAME_RADIUS, _FRAME_RADIUS))

        def of_move(rules: Rule, visit: Visit) -> jax.Array:
            """Find each mode's log density of one step's noise, less the largest."""

            def of_mode(chosen: jax.Array, features: jax.Array | None) -> jax.Array:
                return _read(rules, chosen, features).affine_log_density(visit.before, visit.noise)

            each = jnp.nan_to_num(jax.vmap(of_mode)(choices, features), nan=-1e30).clip(min=-1e30)
            return each - each.max()  # a long path's totals would be too coarse in float32

        moves = self.rules.steps, visits.steps._replace(outputs=None)
        steps = jax.lax.map(lambda move: of_move(*move), moves)
        return jax.nn.log_softmax(log_densities + of_move(self.rules.first, visits.first) + steps.sum(axis=0))


def _read(rule: Rule, chosen: jax.Array | None, features: jax.Array | None) -> Rule:
    """Give the coefficients that turn standard normal numbers into one step's noise, at one mode and θ.

    `rule` holds them for every mode of a mixture, as polynomials in the static parameters θ. `chosen` marks
    the mode, one-hot, and is None if there is one. `features` are the basis polynomials at θ, or None if
    the coefficients don't depend on it.
    """
    for weights in (chosen, features):
        if weights is not None:
            rule = jax.tree.map(lambda leaf, weights=weights: leaf @ weights, rule)
    return rule
