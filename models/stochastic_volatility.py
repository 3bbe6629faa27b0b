"""Daily returns whose log variance is a stationary AR(1) series, with the priors of Kim, Shephard and Chib.

yₜ ~ N(0, exp hₜ),    hₜ ~ N(μ + φ (hₜ₋₁ - μ), σ²),    β = exp(μ / 2)
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr
from jax.typing import ArrayLike
from numpyro.contrib.control_flow import scan


def model(y: ArrayLike | None = None, length: int | None = None) -> None:
    """The NumPyro program. `y` (time) holds returns in per cent, less their mean; or give `length`."""
    mu = jnp.asarray(numpyro.sample("mu", dist.Normal(0, 10**0.5)))
    phi = 2 * jnp.asarray(numpyro.sample("half_phi", dist.Beta(20, 1.5))) - 1  # (φ + 1) / 2
    sigma = jnp.sqrt(numpyro.sample("sigma_squared", dist.InverseGamma(2.5, 0.025)))
    numpyro.deterministic("phi", phi)
    numpyro.deterministic("sigma", sigma)
    numpyro.deterministic("beta", jnp.exp(mu / 2))

    def step(previous: jax.Array, y_t: jax.Array | None) -> tuple[ArrayLike, None]:
        h = numpyro.sample("h", dist.Normal(mu + phi * (previous - mu), sigma))
        numpyro.sample("y", dist.Normal(0, jnp.exp(h / 2)), obs=y_t)
        return h, None

    scan(step, numpyro.sample("h0", dist.Normal(mu, sigma / jnp.sqrt(1 - phi**2))), y, length=length)


def simulate(
    seed: int = 0, length: int = 945, phi: float = 0.975, sigma: float = 0.16, beta: float = 0.65
) -> xr.Dataset:
    """Make daily returns `y`, beside their true log variance `h`."""
    rng, mu = np.random.default_rng(seed), 2 * np.log(beta)
    h = [mu + sigma / np.sqrt(1 - phi**2) * rng.standard_normal()]
    for shock in rng.standard_normal(length):
        h.append(mu + phi * (h[-1] - mu) + sigma * shock)
    y = np.exp(np.array(h[1:]) / 2) * rng.standard_normal(length)
    return xr.Dataset({"y": ("time", y), "h": ("time", h[1:])}, {"time": np.arange(length)})
