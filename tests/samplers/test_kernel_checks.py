"""`TransportKernel` makes the checks that `sample` does."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan

import ppl_rom


def run(model, y, move="auto"):
    kernel = ppl_rom.TransportKernel(model, move=move)
    numpyro.infer.MCMC(kernel, num_warmup=0, num_samples=5, progress_bar=False).run(jax.random.key(0), y)
    return kernel


def test_it_warns_if_failed_solves_cut_the_posterior_off():
    def model(y):
        x = numpyro.sample("x", dist.Normal())
        numpyro.sample("y", dist.Normal(jnp.where(x > 0.9, jnp.nan, x)), obs=y)

    with pytest.warns(UserWarning, match="simulator fails"):
        run(model, 0.0)


def test_a_good_pilot_needs_no_trial_run():
    solved = []

    def simulate(x):
        solved.append(x.size)
        return x

    def model(y):
        x = numpyro.sample("x", dist.Normal())
        output = jax.pure_callback(simulate, jax.ShapeDtypeStruct((), x.dtype), x, vmap_method="expand_dims")
        numpyro.sample("y", dist.Normal(output), obs=y)

    run(model, 0.5, move="independent")
    named = sum(solved)
    assert run(model, 0.5).diagnostics["move"] == "independent"
    assert sum(solved) - named < named + 1000


def test_nuts_is_refused_for_a_path_map_that_has_only_forward_derivatives():
    def model(y):
        def step(x, y):
            x, _ = jax.lax.while_loop(lambda at: at[1] < 3, lambda at: (jnp.sin(at[0]), at[1] + 1), (x, 0))
            x = numpyro.sample("x", dist.Normal(x, 0.3))
            numpyro.sample("y", dist.Normal(x, 0.1), obs=y)
            return x, None

        scan(step, 0.0, y)

    with pytest.raises(ValueError, match="Use move='pcn'"):
        run(model, np.zeros(4), move="nuts")


def test_it_refuses_a_jitter_below_rounding():
    grid = np.linspace(0, 1, 20)

    def model(y):
        kernel = jnp.exp(-((grid[:, None] - grid) ** 2) / numpyro.sample("width", dist.LogNormal(-2, 0.5)))
        numpyro.sample("y", dist.MultivariateNormal(0, kernel + 1e-10 * np.eye(20)), obs=y)

    with pytest.raises(ValueError, match="enable_x64"):
        run(model, np.sin(5 * grid))
