"""One MCMC step in JAX: an independent proposal, a local move, or one after the other."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro.infer.hmc import hmc

from ppl_rom.program.cache import Kernels
from ppl_rom.program.flat import Program
from ppl_rom.samplers.proposal import Proposal

MOVES = ("independent", "pcn", "nuts")


class Point(NamedTuple):
    x: jax.Array
    energy: jax.Array  # minus the log density
    values: dict[str, jax.Array]  # of the sites


class ChainState(NamedTuple):
    point: Point
    i: jax.Array  # steps taken, warm-up included
    accept_prob: jax.Array  # of the last step's local move, or of its proposal if there is none
    adaptation: Any  # NUTS's whole state, or pCN's angle
    rng_key: jax.Array


class MarkovKernel:
    """Leaves the density of ``outputs(x, args)["terms"]`` unchanged.

    Args:
        move: "independent" makes no local move; "pcn" rotates x towards fresh noise, which is exact for
            N(0, I); "nuts" is NumPyro's. Local moves tune themselves over the first `warmup` steps.
        record: whether to keep the sites' values with each point.
        whitened: whether a map has set the scales. Thousands of them estimated again would be noisier.
    """

    def __init__(
        self, outputs: Callable[..., dict[str, Any]], move: str, warmup: int, record: bool, whitened: bool
    ) -> None:
        self.outputs, self.move, self.warmup, self.record = outputs, move, warmup, record
        self.whitened = whitened
        self._start_nuts, self._step_nuts = hmc(potential_fn_gen=self._potential, algo="NUTS")
        self.compiled = Kernels()

    def start(self, x: jax.Array, key: jax.Array, args: Any) -> ChainState:
        zero = jnp.zeros((), x.dtype)
        adaptation = zero + 0.5
        if self.move == "nuts":
            key, own = jax.random.split(key)
            adaptation = self._start_nuts(
                x,
                self.warmup,
                trajectory_length=None,
                adapt_mass_matrix=not (self.whitened and x.size > 2000),
                model_args=(args,),
                rng_key=own,
            )
        return ChainState(self.evaluate(x, args), jnp.zeros((), jnp.int32), zero, adaptation, key)

    def step(self, chain: ChainState, args: Any, proposal: Proposal | None) -> ChainState:
        key, jump_key, move_key = jax.random.split(chain.rng_key, 3)
        if proposal is not None:
            chain = self._jump(chain, jump_key, args, proposal)
        if self.move == "pcn":
            chain = self._crank_nicolson(chain, move_key, args)
        elif self.move == "nuts":
            chain = self._nuts(chain, move_key, args)
        return chain._replace(i=chain.i + 1, rng_key=key)

    def evaluate(self, x: jax.Array, args: Any) -> Point:
        outputs = self.outputs(x, args)
        energy = -outputs["terms"].sum()
        return Point(
            x, jnp.where(jnp.isfinite(energy), energy, jnp.inf), outputs["values"] if self.record else {}
        )

    def _refresh(self, chain: ChainState, args: Any) -> ChainState:
        """Recompute what the chain remembers of the density, after its point has changed."""
        chain = chain._replace(point=self.evaluate(chain.point.x, args))
        if self.move != "nuts":
            return chain
        energy, gradient = jax.value_and_grad(self._potential(args))(chain.point.x)
        return chain._replace(
            adaptation=chain.adaptation._replace(z=chain.point.x, potential_energy=energy, z_grad=gradient)
        )

    def _potential(self, args: Any) -> Callable[[jax.Array], jax.Array]:
        return lambda x: -self.outputs(x, args)["terms"].sum()

    def _metropolis(
        self, chain: ChainState, x: jax.Array, key: jax.Array, args: Any, log_q: Callable[..., Any]
    ) -> ChainState:
        """Accept or refuse x, which came from a proposal that is reversible for the density `log_q`."""
        moved = chain._replace(point=self.evaluate(x, args))
        if self.move == "nuts":
            moved = self._refresh(moved, args)
        gain = (chain.point.energy - moved.point.energy) - (log_q(x) - log_q(chain.point.x))
        accept_prob = jnp.where(jnp.isnan(gain), 0, jnp.exp(jnp.minimum(gain, 0)))
        accepted = jax.random.uniform(key) < accept_prob
        chosen = jax.tree.map(
            lambda new, old: new if new is old else jnp.where(accepted, new, old), moved, chain
        )
        return chosen._replace(accept_prob=accept_prob)

    def _jump(self, chain: ChainState, key: jax.Array, args: Any, proposal: Proposal) -> ChainState:
        draw_key, accept_key = jax.random.split(key)
        # A hop between modes keeps the point's place within its mode, so it needs a local move beside it.
        x = proposal.sample_one(draw_key, None if self.move == "independent" else chain.point.x)
        return self._metropolis(chain, x, accept_key, args, proposal.log_prob)

    def _crank_nicolson(self, chain: ChainState, key: jax.Array, args: Any) -> ChainState:
        draw_key, accept_key = jax.random.split(key)
        angle, x = chain.adaptation, chain.point.x
        rotated = jnp.cos(angle) * x + jnp.sin(angle) * jax.random.normal(draw_key, x.shape, x.dtype)
        chain = self._metropolis(chain, rotated, accept_key, args, lambda x: -x @ x / 2)
        tuned = jnp.minimum(angle * jnp.exp((chain.accept_prob - 0.3) * 3 / (chain.i + 9) ** 0.6), jnp.pi / 2)
        return chain._replace(adaptation=jnp.where(chain.i < self.warmup, tuned, angle).astype(angle.dtype))

    def _nuts(self, chain: ChainState, key: jax.Array, args: Any) -> ChainState:
        state = self._step_nuts(chain.adaptation._replace(rng_key=key), model_args=(args,))
        point = self.evaluate(state.z, args) if self.record else Point(state.z, state.potential_energy, {})
        return chain._replace(point=point, accept_prob=state.accept_prob, adaptation=state)


def transition(
    program: Program,
    outputs: Callable[..., dict[str, Any]],
    move: str,
    warmup: int,
    record: bool,
    whitened: bool = False,
) -> MarkovKernel:
    """One object for one kind of step, kept with the program, so that its compilations are found again."""
    key = outputs, move, warmup, record, whitened
    return program.compiled.kernels.once(key, lambda: MarkovKernel(*key))
