"""Where float32 can't do the job, the error comes first and names the fix."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import ppl_rom

GRID = np.linspace(0, 1, 20)
SQUARES = (GRID[:, None] - GRID) ** 2
SMOOTH = np.sin(5 * GRID)


def covariance(spread=0.5):
    length = numpyro.sample("length", dist.LogNormal(-1.5, spread))
    return jnp.exp(-SQUARES / (2 * length**2)) + 1e-10 * np.eye(len(GRID))


def field_as_prior(y):
    field = jnp.linalg.cholesky(covariance()) @ numpyro.sample("noise", dist.Normal().expand([len(GRID)]))
    numpyro.sample("y", dist.Normal(field, 0.1), obs=y)


def field_as_readings(y):
    numpyro.sample("y", dist.MultivariateNormal(0, covariance(spread=1.5)), obs=y)


def field_as_steps(y):
    factor = jnp.linalg.cholesky(covariance())

    def step(x, y_t):
        x = x + factor @ numpyro.sample("noise", dist.Normal().expand([len(GRID)]).to_event(1))
        numpyro.sample("y", dist.Normal(x, 0.1).to_event(1), obs=y_t)
        return x, None

    scan(step, jnp.zeros(len(GRID)), y)


@pytest.mark.parametrize(
    ("model", "y", "method"),
    [(field_as_prior, SMOOTH, "nuts"), (field_as_steps, np.stack([SMOOTH] * 3), "auto")],
    ids=["flat", "scan"],
)
def test_a_jitter_below_rounding_is_refused(model, y, method):
    with pytest.raises(ValueError, match=r"tiny jitter.*enable_x64"):
        ppl_rom.sample(model, {"y": y}, method=method, progress=False)


def test_the_same_jitter_passes_where_the_posterior_keeps_the_matrix_regular():
    y = np.random.default_rng(0).normal(size=len(GRID))  # so the length is short, unlike most prior draws
    drawn = np.log(ppl_rom.sample(field_as_readings, {"y": y}, progress=False)["posterior"]["length"].values)
    assert drawn.dtype == np.float32

    logs = np.linspace(-9, -2.5, 400)
    kernels = np.exp(-SQUARES / (2 * np.exp(2 * logs))[:, None, None])
    density = stats.norm(-1.5, 1.5).pdf(logs) * [stats.multivariate_normal(cov=k).pdf(y) for k in kernels]
    assert abs(drawn.mean() - np.average(logs, weights=density)) < 4 * drawn.std() / np.sqrt(300)
