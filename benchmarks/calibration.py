"""Simulation-based calibration of ``sample(method="auto")``.

    python benchmarks/calibration.py [case ...]

Each case draws 400 truths and data sets from its own prior and samples them as 400 experiments. If the
posteriors are right, a truth's rank among its draws is uniform. Ranks are tested by χ² in 10 bins, at 1%
divided by the number of tests in all cases; 90% intervals must cover 85-95%. Experiments that "auto" refuses
are counted, and their draws stay in the test. Chaos gets 800: on its first 400 data sets even the exact
posterior, by brute force, happens to cover the start only 84.5% of the time.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive
from scipy import stats

import ppl_rom
from ppl_rom.models import growth

REPLICATIONS, DRAWS, KEPT = 400, 250, 99


def observed_square(y=None):
    x = numpyro.sample("x", dist.Normal(0.4, 1))
    numpyro.sample("y", dist.Normal(x**2, 0.1).expand([2]), obs=y)


def heavy_tails(y=None):
    """Few Cauchy readings: the posterior often has a mode at each cluster."""
    centre, scale = (
        numpyro.sample("centre", dist.StudentT(3, 0, 3)),
        numpyro.sample("scale", dist.LogNormal(0, 0.5)),
    )
    numpyro.sample("y", dist.Cauchy(centre, scale).expand([4]), obs=y)


def hierarchy(y=None):
    spread = numpyro.sample("spread", dist.HalfNormal(2))
    effects = numpyro.sample("effects", dist.Normal(0, spread).expand([6]))
    numpyro.sample("y", dist.Normal(effects, 1), obs=y)


def counts(y=None):
    memory = numpyro.sample("memory", dist.Uniform(0, 0.95))

    def step(level, y_t):
        level = numpyro.sample("level", dist.Normal(memory * level, 0.5))
        numpyro.sample("y", dist.Poisson(jnp.exp(0.5 + level)), obs=y_t)
        return level, None

    scan(step, 0.0, y, length=20)


def nonlinear_growth(y=None):
    growth.model(8 * np.cos(1.2 * np.arange(1, 21)), y)


def chaos(y=None):
    """The logistic map where it is chaotic. Its symmetry, and each fold, give the start several modes."""
    rate = numpyro.sample("rate", dist.Uniform(3.7, 4))

    def step(x, y_t):
        x = numpyro.deterministic("x", rate * x * (1 - x))
        numpyro.sample("y", dist.Normal(x, 0.1), obs=y_t)
        return x, None

    scan(step, numpyro.sample("start", dist.Uniform(0, 1)), y, length=10)


# The quantities that are ranked, as a site and an index into it.
CASES = {
    observed_square: [("x", ())],
    heavy_tails: [("centre", ()), ("scale", ())],
    hierarchy: [("spread", ()), ("effects", (0,))],
    counts: [("memory", ()), ("level", (0,)), ("level", (19,))],
    nonlinear_growth: [("x", (0,)), ("x", (10,)), ("x", (19,))],
    chaos: [("rate", ()), ("start", ()), ("x", (9,))],
}
LEVEL = 0.01 / sum(map(len, CASES.values()))


def calibrate(model, replications):
    truth = jax.device_get(Predictive(model, num_samples=replications)(jax.random.key(0)))
    began, verdict = time.perf_counter(), "none refused"
    try:
        idata = ppl_rom.sample(model, [{"y": y} for y in truth["y"]], draws=DRAWS, progress=False)
    except ppl_rom.SamplingError as error:
        idata, verdict = error.idata, f"{len(error.failed)} refused"
    methods = dict(
        zip(
            *(part.tolist() for part in np.unique(idata.sample_stats["method"], return_counts=True)),
            strict=True,
        )
    )
    print(f"{model.__name__}: {time.perf_counter() - began:.0f} s, {methods}, {verdict}")
    passed = True
    for site, index in CASES[model]:
        draws = idata.posterior[site].values[(..., *index)].reshape(-1, replications)
        value = truth[site][(..., *index)]
        ranks = (draws[np.linspace(0, len(draws) - 1, KEPT).astype(int)] < value).sum(axis=0)
        p_value = stats.chisquare(np.bincount(ranks // 10, minlength=10)).pvalue
        low, high = np.quantile(draws, [0.05, 0.95], axis=0)
        coverage = np.mean((low <= value) & (value <= high))
        passed &= p_value > LEVEL and 0.85 <= coverage <= 0.95
        print(f"  {site}{list(index) or ''}: p = {p_value:.3f}, coverage {coverage:.1%}")
    if model is observed_square:
        grid = np.linspace(-6, 6, 24_000)[:, None]
        log_density = stats.norm(0.4).logpdf(grid) + stats.norm(grid**2, 0.1 / np.sqrt(2)).logpdf(
            truth["y"].mean(1)
        )
        density = np.exp(log_density - log_density.max(axis=0))
        gap = np.abs((draws > 0).mean(axis=0) - density[grid[:, 0] > 0].sum(axis=0) / density.sum(axis=0))
        print(f"  the modes' weights: off by {np.sqrt(np.mean(gap**2)):.3f} rms, {gap.max():.3f} at most")
    return passed


if __name__ == "__main__":
    chosen = [model for model in CASES if model.__name__ in sys.argv[1:] or not sys.argv[1:]]
    sys.exit(not all([calibrate(model, REPLICATIONS * (2 if model is chaos else 1)) for model in chosen]))  # noqa: C419
