"""Programs that only the benchmarks use, so that they are timed on more than the gallery."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr
from numpyro.contrib.control_flow import scan

from ppl_rom import right_hand_side


def epidemic(y=None, length=None):
    """An SIR outbreak among 10,000 people, seen through overdispersed daily counts of new cases."""
    contact = numpyro.sample("contact", dist.LogNormal(np.log(0.5), 0.2))
    recovery = numpyro.sample("recovery", dist.LogNormal(np.log(0.2), 0.2))
    first = numpyro.sample("first", dist.LogNormal(np.log(1e-3), 0.5))
    reported = numpyro.sample("reported", dist.Beta(8, 8))

    def day(state, _):
        susceptible, ill = state
        new = -susceptible * jnp.expm1(-contact * ill)
        return (susceptible - new, ill * jnp.exp(-recovery) + new), new

    new = jax.lax.scan(day, (1 - first, first), length=length or len(y))[1]
    numpyro.sample("y", dist.NegativeBinomial2(1e4 * reported * new + 0.1, 20), obs=y)


def pendulum(y=None, length=None):
    """A damped pendulum under random torques, of which only the sideways position is read."""

    def step(state, y_t):
        speed = numpyro.sample("speed", dist.Normal(0.98 * state[1] - 0.4 * jnp.sin(state[0]), 0.1))
        angle = state[0] + 0.1 * speed
        numpyro.sample("y", dist.Normal(jnp.sin(angle), 0.05), obs=y_t)
        return (angle, speed), None

    scan(step, (numpyro.sample("angle0", dist.Normal(0.5, 0.1)), 0.0), y, length=length)


def invasion(cells):
    """Logistic growth and spread on a ring of cells, at an unknown rate, with eight sensors."""
    angles = np.arange(1, 4)[:, None] * np.linspace(0, 2 * np.pi, cells, endpoint=False)
    waves = np.vstack([np.sin(angles), np.cos(angles)]).astype(np.float32)

    @right_hand_side
    def rate(u, growth):
        return jnp.roll(u, 1) + jnp.roll(u, -1) - 2 * u + growth * u * (1 - u)

    def model(y=None, length=None):
        scales = numpyro.param("scales", np.full(6, 0.03), constraint=dist.constraints.positive)
        amplitudes = numpyro.sample("amplitudes", dist.Normal(0, scales).to_event(1))
        growth = numpyro.sample("growth", dist.Normal(0.4, 0.05))

        def step(u, y_t):
            numpyro.deterministic("x", u)
            numpyro.sample("y", dist.Normal(u[:: cells // 8], 0.02).to_event(1), obs=y_t)
            return jax.lax.fori_loop(0, 4, lambda _, u: u + 0.2 * rate(u, growth), u), None

        scan(step, 0.3 + amplitudes @ waves, y, length=length)

    return model


def simulate(model, seed, length, experiments=1):
    """Readings ``(experiment, time, ...)`` from the prior."""
    predictive = numpyro.infer.Predictive(model, num_samples=experiments, return_sites=["y"])
    return np.array(jax.jit(lambda key: predictive(key, length=length)["y"])(jax.random.key(seed)), float)


def records(model, seed, length=12, experiments=6):
    return xr.Dataset({"y": (("experiment", "time", "sensor"), simulate(model, seed, length, experiments))})
