"""How often each route finds a frequency among its side lobes, over 50 seeds.

    python benchmarks/modes.py

The record is a sinusoid on a drifting level. A run is right if its mean is within half a posterior standard
deviation of quadrature's, and refused if it raises or warns.
"""

import warnings
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC
from scipy import special, stats

import ppl_rom

SEEDS = range(50)
DRIFT, NOISE, LOWEST, HIGHEST = 0.1, 0.5, 0.1, 3


def model(t, y):
    frequency = numpyro.sample("frequency", dist.Uniform(LOWEST, HIGHEST))

    def step(level, row):
        level = numpyro.sample("level", dist.Normal(level, DRIFT))
        numpyro.sample("y", dist.Normal(level + jnp.sin(frequency * row[0]), NOISE), obs=row[1])
        return level, None

    scan(step, numpyro.sample("first", dist.Normal()), (t, y))


def record(length):
    rng, t = np.random.default_rng(0), np.arange(length, dtype=float)
    level = DRIFT * rng.standard_normal(length).cumsum()
    return {"t": t, "y": level + np.sin(0.9 * t) + NOISE * rng.standard_normal(length)}


def exact_moments(t, y):
    grid = np.linspace(LOWEST, HIGHEST, 30_000)
    covariance = 1 + DRIFT**2 * (1 + np.minimum.outer(t, t)) + NOISE**2 * np.eye(len(t))
    weights = special.softmax(stats.multivariate_normal(cov=covariance).logpdf(y - np.sin(np.outer(grid, t))))
    mean = weights @ grid
    return mean, np.sqrt(weights @ (grid - mean) ** 2)


def draws(route, data, seed):
    if route != "kernel":
        return ppl_rom.sample(model, data, method=route, seed=seed, progress=False).posterior.frequency
    mcmc = MCMC(
        ppl_rom.TransportKernel(model, seed=seed), num_warmup=200, num_samples=1000, progress_bar=False
    )
    mcmc.run(jax.random.key(seed), **data)
    return mcmc.get_samples()["frequency"]


def outcome(route, data, seed, mean, sd):
    try:
        with warnings.catch_warnings(action="error", category=UserWarning):
            return "right" if abs(draws(route, data, seed).mean() - mean) < sd / 2 else "wrong"
    except (ppl_rom.SamplingError, UserWarning):
        return "refused"


if __name__ == "__main__":
    for route, length in [("auto", 200), ("transport", 60), ("kernel", 60)]:
        data = record(length)
        moments = exact_moments(**data)
        counts = Counter(outcome(route, data, seed, *moments) for seed in SEEDS)
        print(f"{route}, {length} steps: {dict(counts)}", flush=True)
