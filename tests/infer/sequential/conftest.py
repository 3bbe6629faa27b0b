"""Two programs whose exact answers come from a grid."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import special, stats


def moments(weights, grid):
    mean = weights @ grid
    return mean, np.sqrt(weights @ grid**2 - mean**2)


@pytest.fixture(scope="session")
def counts():
    """Nonlinear dynamics seen through small counts, with gaps: skewed at every step."""

    def model(y):
        def step(x, y_t):
            x = numpyro.sample("x", dist.Normal(0.6 * x + 0.3 * jnp.sin(x), 0.6))
            numpyro.sample("y", dist.Poisson(jnp.exp(x)), obs=y_t)
            return x, None

        scan(step, numpyro.sample("x0", dist.Normal()), y)

    y = np.array([0, 1, np.nan, 0, 3, 7, 2, np.nan, np.nan, 0, 0, 0, 1, 4, 0, 2, 0, 0, 1, 0])
    grid, width = np.linspace(-7, 6, 600, retstep=True)
    transition = width * stats.norm.pdf(grid, (0.6 * grid + 0.3 * np.sin(grid))[:, None], 0.6)
    likelihoods = np.nan_to_num(stats.poisson.pmf(y[:, None], np.exp(grid)), nan=1)
    ahead, behind = [width * stats.norm.pdf(grid)], [np.ones_like(grid)]
    for forward, backward in zip(likelihoods, likelihoods[::-1], strict=True):
        ahead.append(ahead[-1] @ transition * forward)
        behind.append(transition @ (backward * behind[-1]))
    filtered, smoothed = np.array(ahead[1:]), np.array(ahead[1:]) * behind[-2::-1]
    return SimpleNamespace(
        model=model,
        y=y,
        log_evidence=np.log(ahead[-1].sum()),
        filtered=moments(filtered / filtered.sum(axis=1, keepdims=True), grid),
        smoothed=moments(smoothed / smoothed.sum(axis=1, keepdims=True), grid),
    )


@pytest.fixture(scope="session")
def level():
    """A random walk in noise, both of unknown scale, with its shocks drawn before the scan."""

    def model(y):
        noise, drift = (numpyro.sample(name, dist.LogNormal(3, 1.5)) for name in ("noise", "drift"))
        shocks = numpyro.sample("shocks", dist.Normal().expand([len(y)]).to_event(1))

        def step(x, inputs):
            x = x + inputs[0]
            numpyro.sample("y", dist.Normal(x, noise), obs=inputs[1])
            return x, x

        _, path = scan(step, numpyro.sample("x0", dist.Normal(1000, 500)), (drift * shocks, y))
        numpyro.deterministic("x", path)

    rng = np.random.default_rng(0)
    y = 1100 + 60 * rng.normal(size=80).cumsum() + 100 * rng.normal(size=80)
    noise, drift = np.exp(np.mgrid[2:6:150j, 0:6:150j]).reshape(2, -1)
    log_joint = stats.norm.logpdf(np.log([noise, drift]), 3, 1.5).sum(axis=0) + np.log(4 * 6 / 149**2)
    mean, variance = 1000, 500**2
    for reading in y:  # a Kalman filter at each point of the grid
        variance = variance + drift**2
        log_joint += stats.norm.logpdf(reading, mean, np.sqrt(variance + noise**2))
        gain = variance / (variance + noise**2)
        mean, variance = mean + gain * (reading - mean), (1 - gain) * variance
    weights = special.softmax(log_joint)
    last, spread = moments(weights, mean)
    return SimpleNamespace(
        model=model,
        y=y,
        log_evidence=special.logsumexp(log_joint),
        noise=moments(weights, noise),
        drift=moments(weights, drift),
        last=(last, np.sqrt(spread**2 + weights @ variance)),
    )
