"""The check that a program's Markov reading has the density of the whole program."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import jit
from ppl_rom.program.flat import Program
from ppl_rom.program.markov import NotMarkovError
from ppl_rom.program.pieces import join
from ppl_rom.program.statespace import StateSpace

_STEPS = 3  # over more of them, chaos could part two correct readings
_SPREADS = (0.1, 1.0)  # of the points' coordinates: one near the centre, and one that may leave a support


def check_agreement(program: Program, space: StateSpace, data: Mapping[str, Any]) -> None:
    """Raise `NotMarkovError` unless each site's term in the first steps is that of the flat density."""
    both = space.kernels.once("agreement", lambda: jit(partial(_both_readings, program, space)))
    rng, tolerance = np.random.default_rng(0), np.finfo(program.dtype).eps ** 0.5
    for spread in _SPREADS:
        z = rng.normal(0, spread, program.dim).astype(program.dtype)
        whole, by_steps = jax.device_get(both(z, program.constants, space.args(data)))
        for name, expected in whole.items():
            found, expected = (np.where(np.isfinite(a), a, -np.inf) for a in (by_steps[name], expected))
            if not np.allclose(found, expected, rtol=10 * tolerance, atol=10 * tolerance):
                raise NotMarkovError(
                    f"taken a step at a time, {name!r} has the log densities {found}, and not {expected}"
                )


def _both_readings(program: Program, space: StateSpace, z: jax.Array, constants: Any, args: Any) -> Any:
    """By site, the terms of the first steps: in the flat density, and in the chain."""
    count, by_key = min(_STEPS, space.length), program.split(z)
    blocks = {site.name: by_key[site.key] for site in program.latents}

    def joined(names: Mapping[str, Any], t: Any = ...) -> jax.Array:
        return join((blocks[name][t] for name in names), space.dtype)

    chain = space.chain(joined(space.parameters), args)

    def step(state: jax.Array, t: jax.Array) -> Any:
        move = chain.step(t, state, joined(space.noise, t))
        return move.state, jax.tree.map(jnp.sum, move.outputs["log_likelihood"] | move.outputs["log_priors"])

    first = chain.start(jnp.zeros(0), joined(space.initial))
    by_steps = jax.lax.scan(step, first.state, jnp.arange(count))[1]
    flat = program.compiled.part("log_likelihood", "log_prior")(z, (args[0], constants))
    terms = flat["log_likelihood"] | flat["log_prior"]
    return {name: terms[name][:count].reshape(count, -1).sum(1) for name in by_steps}, by_steps
