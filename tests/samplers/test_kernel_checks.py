"""`TransportKernel` makes the checks that `sample` does."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import ppl_rom


def run(model, y):
    mcmc = numpyro.infer.MCMC(ppl_rom.TransportKernel(model), num_warmup=0, num_samples=5, progress_bar=False)
    mcmc.run(jax.random.key(0), y)


def test_it_warns_if_failed_solves_cut_the_posterior_off():
    def model(y):
        x = numpyro.sample("x", dist.Normal())
        numpyro.sample("y", dist.Normal(jnp.where(x > 0.9, jnp.nan, x)), obs=y)

    with pytest.warns(UserWarning, match="simulator fails"):
        run(model, 0.0)


def test_it_refuses_a_jitter_below_rounding():
    grid = np.linspace(0, 1, 20)

    def model(y):
        kernel = jnp.exp(-((grid[:, None] - grid) ** 2) / numpyro.sample("width", dist.LogNormal(-2, 0.5)))
        numpyro.sample("y", dist.MultivariateNormal(0, kernel + 1e-10 * np.eye(20)), obs=y)

    with pytest.raises(ValueError, match="enable_x64"):
        run(model, np.sin(5 * grid))
