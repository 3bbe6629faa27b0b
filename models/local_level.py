"""A level that wanders and is read with noise: Durbin and Koopman's model of the Nile's yearly flow.

x₁ ~ N(0, 10⁷),    xₜ ~ N(xₜ₋₁, Q),    yₜ ~ N(xₜ, H)
"""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro.contrib.control_flow import scan

LEVEL_VARIANCE, NOISE_VARIANCE = 1469.1, 15099.0  # their estimates of Q and H
FIRST_VARIANCE = 1e7


def model(y: ArrayLike | None = None, length: int | None = None) -> None:
    """The NumPyro program with Q and H known. `y` (time) is in 10⁸ m³; without it, give `length`."""
    _series(LEVEL_VARIANCE**0.5, NOISE_VARIANCE**0.5, y, length)


def model_with_unknown_noise(y: ArrayLike | None = None, length: int | None = None) -> None:
    """The NumPyro program with log-normal priors on the standard deviations √Q and √H."""
    level_sd = numpyro.sample("level_sd", dist.LogNormal(jnp.log(50.0), 1))
    _series(level_sd, numpyro.sample("noise_sd", dist.LogNormal(jnp.log(100.0), 1)), y, length)


def _series(level_sd: ArrayLike, noise_sd: ArrayLike, y: ArrayLike | None, length: int | None) -> None:
    def step(previous: jax.Array, y_t: jax.Array | None) -> tuple[ArrayLike, None]:
        level = numpyro.sample("x", dist.Normal(previous, level_sd))
        numpyro.sample("y", dist.Normal(level, noise_sd), obs=y_t)
        return level, None

    first = dist.Normal(0, (FIRST_VARIANCE - LEVEL_VARIANCE) ** 0.5)
    scan(step, numpyro.sample("x0", first), y, length=length)
