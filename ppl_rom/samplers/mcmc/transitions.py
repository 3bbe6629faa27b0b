"""One step of one Markov chain in JAX: an independence proposal, a local move, or both in turn."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
from numpyro.infer.hmc import hmc

from ppl_rom.program.cache import Kernels
from ppl_rom.samplers.mcmc.metropolis import crank_nicolson, metropolis, tune_angle
from ppl_rom.samplers.proposal import Proposal
from ppl_rom.types import Array, PyTree

MOVES = ("independent", "pcn", "nuts")

# From a point x and the arguments, it gives the "terms" of the log density and the "values" of the sites.
Outputs = Callable[[PyTree, PyTree], dict[str, PyTree]]


class ChainState(NamedTuple):
    """The state of a Markov chain. With NumPyro's `MCMC`, its fields can be named in ``extra_fields``."""

    x: Array  # the point, in the sampler's coordinates
    potential_energy: Array  # minus the log density at x
    z: dict[str, Array]  # the latent and deterministic sites, constrained; empty unless they are recorded
    i: Array  # the number of steps taken, warm-up included
    accept_prob: Array  # of the last local move, or of the last independence proposal if there is none
    diverging: Array
    num_steps: Array  # the number of leapfrog steps, if the move is NUTS
    adaptation: PyTree  # the whole state of NUTS, or the angle of pCN
    rng_key: Array
    shared: PyTree = None  # what `TransportKernel` keeps for all of its chains


@dataclass(frozen=True)
class MarkovKernel:
    """One MCMC transition: an optional independence Metropolis step, and then an optional local move.

    It leaves unchanged the density of x whose log is the sum of ``outputs(x, args)["terms"]``.

    Attributes:
        move: the local move. It is "pcn" for preconditioned Crank-Nicolson, which is exact for N(0, I),
            "nuts" for NumPyro's NUTS, or "independent" for none.
        warmup: the number of first steps, over which the local move tunes itself.
        record: whether the state holds the sites' values.
        whitened: whether a transport map has already set the coordinates' scales. If so, NUTS doesn't
            estimate thousands of them again, which would only add noise.
    """

    outputs: Outputs
    move: str
    warmup: int
    record: bool = False
    whitened: bool = False
    compiled: Kernels = field(default_factory=Kernels, compare=False)

    def kept_in(self, kernels: Kernels) -> "MarkovKernel":
        """Return an equal transition from the cache `kernels`, to reuse its compiled code, or add this."""
        return kernels.once(self, lambda: self)

    def start(self, x: Array, key: Array, args: PyTree) -> ChainState:
        """Make the state of a chain that starts at x (dim,)."""
        zero = jnp.zeros((), x.dtype)
        no_steps = jnp.zeros((), jnp.int32)
        adaptation = zero + 0.5
        if self.move == "nuts":
            key, own = jax.random.split(key)
            adapt = not (self.whitened and x.size > 2000)
            adaptation = self._nuts[0](
                x,
                self.warmup,
                trajectory_length=None,
                adapt_mass_matrix=adapt,
                model_args=(args,),
                rng_key=own,
            )
        return ChainState(x, *self._evaluate(x, args), no_steps, zero, zero > 0, no_steps, adaptation, key)

    def step(self, chain: ChainState, args: PyTree, proposal: Proposal | None) -> ChainState:
        """Take one MCMC step: independence Metropolis from any `proposal`, then any pCN or NUTS move."""
        key, jump_key, move_key = jax.random.split(chain.rng_key, 3)
        if proposal is not None:
            draw_key, accept_key = jax.random.split(jump_key)
            # A hop between modes keeps the point's place within its mode, so it needs a local move too.
            x = proposal.sample_one(draw_key, None if self.move == "independent" else chain.x)
            chain = self._accept(chain, x, accept_key, args, proposal.log_prob)
        if self.move == "pcn":
            chain = self._step_pcn(chain, move_key, args)
        elif self.move == "nuts":
            chain = self._step_nuts(chain, move_key, args)
        return chain._replace(i=chain.i + 1, rng_key=key)

    @cached_property
    def _nuts(self) -> tuple[Callable, Callable]:
        """NumPyro's functions that start and step NUTS. Tracing the first one configures the second."""
        return hmc(potential_fn_gen=self._potential, algo="NUTS")

    def _potential(self, args: PyTree) -> Callable[[Array], Array]:
        return lambda x: -self.outputs(x, args)["terms"].sum()

    def _evaluate(self, x: Array, args: PyTree) -> tuple[Array, dict[str, Array]]:
        """Return the potential energy at x, and the sites' values if they are recorded."""
        outputs = self.outputs(x, args)
        energy = -outputs["terms"].sum()
        return jnp.where(jnp.isfinite(energy), energy, jnp.inf), outputs["values"] if self.record else {}

    def _accept(self, chain: ChainState, x: Array, key: Array, args: PyTree, log_q: Callable) -> ChainState:
        """Accept or reject x, which came from a proposal that is reversible for the log density `log_q`."""
        moved = ChainState(x, *self._evaluate(x, args), *chain[3:])
        if self.move == "nuts":
            energy, gradient = jax.value_and_grad(self._potential(args))(x)
            nuts = chain.adaptation._replace(z=x, potential_energy=energy, z_grad=gradient)
            moved = moved._replace(adaptation=nuts)
        log_odds = (chain.potential_energy - moved.potential_energy) - (log_q(x) - log_q(chain.x))
        chain, _ = metropolis(log_odds, -jnp.log(jax.random.uniform(key)), moved, chain)
        return chain._replace(accept_prob=jnp.nan_to_num(jnp.exp(log_odds.clip(max=0))))

    def _step_pcn(self, chain: ChainState, key: Array, args: PyTree) -> ChainState:
        """Take a preconditioned Crank-Nicolson step. In the warm-up, tune it towards 30% acceptance."""
        draw_key, accept_key = jax.random.split(key)
        angle = chain.adaptation
        noise = jax.random.normal(draw_key, chain.x.shape, chain.x.dtype)
        x = crank_nicolson(chain.x, angle, noise)
        chain = self._accept(chain, x, accept_key, args, lambda x: -x @ x / 2)
        tuned = tune_angle(angle, (chain.accept_prob - 0.3) * 3 / (chain.i + 9) ** 0.6)
        return chain._replace(adaptation=jnp.where(chain.i < self.warmup, tuned, angle).astype(angle.dtype))

    def _step_nuts(self, chain: ChainState, key: Array, args: PyTree) -> ChainState:
        nuts = self._nuts[1](chain.adaptation._replace(rng_key=key), model_args=(args,))
        energy, sites = self._evaluate(nuts.z, args) if self.record else (nuts.potential_energy, {})
        figures = nuts.accept_prob, nuts.diverging, nuts.num_steps.astype(jnp.int32)
        return ChainState(nuts.z, energy, sites, chain.i, *figures, nuts, chain.rng_key)
