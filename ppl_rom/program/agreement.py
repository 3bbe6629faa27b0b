"""The check that a program's state-space form has the density of the whole program."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import jit
from ppl_rom.program.flat import Program
from ppl_rom.program.markov import NotMarkovError
from ppl_rom.program.pieces import join
from ppl_rom.program.sites import ModelData
from ppl_rom.program.statespace import ChainArgs, StateSpace
from ppl_rom.types import PyTree

_STEPS = 3  # time steps to compare; over more, chaos could make two correct forms diverge
_SPREADS = (0.1, 1.0)  # standard deviations of the test points: one is central, and one may leave a support


def check_agreement(program: Program, space: StateSpace, data: ModelData) -> None:
    """Raise `NotMarkovError` if the state-space form and the whole program disagree on the log density.

    They are compared site by site over the first few time steps, at two random values of the latents.
    """
    both = space.kernels.once("agreement", lambda: jit(partial(_both_forms, program, space)))
    rng = np.random.default_rng(0)
    tolerance = 10 * np.finfo(program.dtype).eps ** 0.5
    for spread in _SPREADS:
        z = rng.normal(0, spread, program.dim).astype(program.dtype)
        by_steps, flat = jax.device_get(both(z, (data, program.constants), space.args(data)))
        for name in by_steps:
            pair = by_steps[name], flat[name]
            found, expected = np.where(np.isfinite(pair), pair, -np.inf)
            if not np.allclose(found, expected, rtol=tolerance, atol=tolerance):
                raise NotMarkovError(
                    f"taken a step at a time, {name!r} has the log densities {found}, and not {expected}"
                )


def _both_forms(program: Program, space: StateSpace, z: jax.Array, whole: PyTree, args: ChainArgs) -> PyTree:
    """Return each site's log density in the first few time steps, computed in two ways.

    The first result comes from the state-space form, a step at a time, and the second from the whole program.
    `z` (dim,) holds the latents' unconstrained coordinates, and `whole` is the program's (data, constants).
    """
    count, blocks = min(_STEPS, space.length), program.split(z)
    chain = space.chain(join(blocks[name] for name in space.parameters), args)

    def step(state: jax.Array, t: jax.Array) -> PyTree:
        move = chain.step(t, state, join(blocks[name][t] for name in space.noise))
        return move.state, jax.tree.map(jnp.sum, move.outputs["log_likelihood"] | move.outputs["log_priors"])

    first = chain.start(jnp.zeros(0), join(blocks[name] for name in space.initial))
    _, by_steps = jax.lax.scan(step, first.state, jnp.arange(count))
    flat = program.compiled.part("log_likelihood", "log_prior")(z, whole)
    terms = flat["log_likelihood"] | flat["log_prior"]
    expected = {name: terms[name][:count].reshape(count, -1).sum(1) for name in by_steps}
    return by_steps, expected
