"""Simulation-based calibration of the default `Assimilator`: its filter, its smoother and its parameters.

    python benchmarks/calibration_online.py [case ...]

Each case draws 400 truths and records from its own prior, and follows each record online. If the answers are
right, a truth's rank among its draws is uniform. Ranks are tested by χ² in 10 bins, at 1% divided by the
number of tests in all cases; 90% intervals must cover 85-95%. Records that are refused are counted, and more
than 1% of them fail the case.
"""

import copy
import sys
import time
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive
from scipy import stats

import ppl_rom

REPLICATIONS, DRAWS, KEPT, LENGTH = 400, 500, 99, 8


def heavy_tails(y=None, length=None):
    """A level that jumps, read with outliers: after either, the filter has two modes."""

    def step(x, y_t):
        x = numpyro.sample("x", dist.Cauchy(x, 0.1))
        numpyro.sample("y", dist.StudentT(3, x, 0.3), obs=y_t)
        return x, None

    scan(step, numpyro.sample("x0", dist.Normal()), y, length=length)


def rounded_wells(y=None, length=None):
    """Two wells, seen by a sensor whose error is bounded."""

    def step(x, y_t):
        x = numpyro.sample("x", dist.Normal(jnp.tanh(2 * x), 0.4))
        numpyro.sample("y", dist.Uniform(x - 1.5, x + 1.5), obs=y_t)
        return x, None

    scan(step, numpyro.sample("x0", dist.Normal()), y, length=length)


def counts(y=None, length=None):
    """Small counts skew the state, and the size of its steps is unknown."""
    scale = numpyro.sample("scale", dist.HalfNormal(0.5))

    def step(x, y_t):
        x = numpyro.sample("x", dist.Normal(0.7 * x, scale))
        numpyro.sample("y", dist.Poisson(jnp.exp(x)), obs=y_t)
        return x, None

    scan(step, 0.0, y, length=length)


def forced_ring(y=None, length=None):
    """Lorenz-96 on 10 sites, with an unknown forcing and an unknown noise in its sensors."""
    forcing = numpyro.sample("forcing", dist.Normal(8, 1))
    noise = numpyro.sample("noise", dist.LogNormal(-0.5, 0.3))

    def step(x, y_t):
        rate = (jnp.roll(x, -1) - jnp.roll(x, 2)) * jnp.roll(x, 1) - x + forcing
        x = numpyro.sample("x", dist.Normal(x + 0.05 * rate, 0.1).to_event(1))
        numpyro.sample("y", dist.Normal(x[::2], noise), obs=y_t)
        return x, None

    scan(step, numpyro.sample("x0", dist.Normal(2, 1).expand([10]).to_event(1)), y, length=length)


# The quantities that are ranked, as a reader, a site and an index into it. Time counts from the end.
CASES = {
    heavy_tails: [("filtered", "x", (-1,)), ("smoothed", "x", (-4,)), ("smoothed", "x0", ())],
    rounded_wells: [("filtered", "x", (-1,)), ("smoothed", "x", (-4,))],
    counts: [("parameters", "scale", ()), ("filtered", "x", (-1,)), ("smoothed", "x", (-4,))],
    forced_ring: [
        ("parameters", "forcing", ()),
        ("parameters", "noise", ()),
        ("filtered", "x", (-1, 1)),
        ("smoothed", "x", (-4, 3)),
    ],
}
LEVEL = 0.01 / sum(map(len, CASES.values()))


def calibrate(model, replications=REPLICATIONS):
    """Prints the case's figures, and returns whether it passed."""
    truth = jax.device_get(Predictive(model, num_samples=replications)(jax.random.key(0), length=LENGTH))
    began, engines, found, answered = time.process_time(), Counter(), [], []
    # The first step has no reading, so that the program is traced once for all the records.
    primed = ppl_rom.Assimilator(model)
    primed.update(y=np.full(truth["y"].shape[2:], np.nan))
    readers = dict.fromkeys(reader for reader, _, _ in CASES[model])
    for number, y in enumerate(truth["y"]):
        online = copy.copy(primed)
        try:
            online.extend(y=y[1:])
            results = {reader: getattr(online, reader)(DRAWS, seed=number).posterior for reader in readers}
        except (ValueError, ppl_rom.SamplingError):
            engines["refused"] += 1
            continue
        engines[results["smoothed"].attrs["method"].removeprefix("online ")] += 1
        found.append([results[reader][site].values[0][(..., *at)] for reader, site, at in CASES[model]])
        answered.append(number)
    print(f"online {model.__name__}: {time.process_time() - began:.0f} CPU s, {dict(engines)}")
    passed = engines["refused"] <= 0.01 * replications
    for (reader, site, at), draws in zip(CASES[model], np.transpose(found, (1, 2, 0)), strict=True):
        value = truth[site][(answered, *at)]
        ranks = (draws[np.linspace(0, DRAWS - 1, KEPT).astype(int)] < value).sum(axis=0)
        p_value = stats.chisquare(np.bincount(ranks // 10, minlength=10)).pvalue
        low, high = np.quantile(draws, [0.05, 0.95], axis=0)
        coverage = np.mean((low <= value) & (value <= high))
        passed &= p_value > LEVEL and 0.85 <= coverage <= 0.95
        print(f"  {reader} {site}{list(at) or ''}: p = {p_value:.3f}, coverage {coverage:.1%}", flush=True)
    return bool(passed)


def calibrate_online(names=()):
    """Runs the cases with these `names`, or all. Returns whether each of them passed."""
    chosen = [model for model in CASES if model.__name__ in names or not names]
    return all([calibrate(model) for model in chosen])  # noqa: C419


if __name__ == "__main__":
    sys.exit(not calibrate_online(sys.argv[1:]))
