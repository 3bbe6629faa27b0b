"""The nonlinear growth model of Gordon, Salmond and Smith. A square is read, so signs are in doubt.

x₀ ~ N(0, 5),    xₜ ~ N(xₜ₋₁ / 2 + 25 xₜ₋₁ / (1 + xₜ₋₁²) + 8 cos 1.2t, 10),    yₜ ~ N(xₜ² / 20, 1)
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr
from jax.typing import ArrayLike
from numpyro.contrib.control_flow import scan

from ppl_rom.types import Array, Scalar

FIRST_SD, PROCESS_SD, NOISE_SD = 5**0.5, 10**0.5, 1.0


def drift(x: Array, forcing: Scalar) -> Array:
    """The mean of the next state, given the state x."""
    saturation = 1 + x**2
    return x / 2 + 25 * x / saturation + forcing


def model(forcing: ArrayLike, y: ArrayLike | None = None) -> None:
    """The NumPyro program. `forcing` (time) is the known input 8 cos 1.2t, and `y` (time) the readings."""

    def step(previous: jax.Array, inputs: tuple[jax.Array, jax.Array | None]) -> tuple[ArrayLike, None]:
        x = numpyro.sample("x", dist.Normal(drift(previous, inputs[0]), PROCESS_SD))
        numpyro.sample("y", dist.Normal(jnp.square(x) / 20, NOISE_SD), obs=inputs[1])
        return x, None

    scan(step, numpyro.sample("x0", dist.Normal(0, FIRST_SD)), (forcing, y))


def simulate(seed: int = 0, experiments: int = 1, length: int = 50) -> xr.Dataset:
    """Make records `y`, and return them beside their `forcing` and the true `x0` and `x`."""
    rng, time = np.random.default_rng(seed), np.arange(1, length + 1)
    forcing, states = 8 * np.cos(1.2 * time), [rng.normal(0, FIRST_SD, experiments)]
    for push in forcing:
        states.append(rng.normal(drift(states[-1], push), PROCESS_SD))
    x, dims = np.stack(states[1:], axis=1), ("experiment", "time")
    return xr.Dataset(
        {
            "forcing": ("time", forcing),
            "y": (dims, rng.normal(x**2 / 20, NOISE_SD)),
            "x0": ("experiment", states[0]),
            "x": (dims, x),
        },
        {"experiment": np.arange(experiments), "time": time},
    )
