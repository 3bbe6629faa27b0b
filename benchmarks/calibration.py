"""Simulation-based calibration of ``sample(method="auto")``, `TransportKernel` and `Assimilator`.

    python benchmarks/calibration.py [case ...] [kernel] [online]

Each case draws 400 truths and data sets from its own prior and samples them as 400 experiments. If the
posteriors are right, a truth's rank among its draws is uniform. Ranks are tested by χ² in 10 bins, at 1%
divided by the number of tests in all cases; 90% intervals must cover 85-95%. The evidence's errors against
quadrature, over their reported standard errors, must have an sd under 1.2. Experiments that "auto" refuses
are counted, and their draws stay in the test. Chaos gets 800: on its first 400 data sets even the exact
posterior, by brute force, happens to cover the start only 84.5% of the time.
"""

import sys
import time
from collections import Counter
from functools import partial

import calibration_evidence
import calibration_online
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive
from scipy import stats
from scipy.special import softmax

import ppl_rom
from ppl_rom.models import growth

REPLICATIONS, DRAWS, KEPT, WARMUP = 400, 250, 99, 200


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


def unknown_ceiling(y=None):
    """The readings' support depends on the latent, so the posterior peaks at its own edge."""
    numpyro.sample("y", dist.Uniform(0, numpyro.sample("ceiling", dist.LogNormal(1, 1))).expand([10]), obs=y)


def rounded_walk(y=None):
    def step(x, y_t):
        x = numpyro.sample("x", dist.Normal(x, 0.3))
        numpyro.sample("y", dist.Uniform(x - 0.5, x + 0.5), obs=y_t)
        return x, None

    scan(step, numpyro.sample("x0", dist.Normal()), y, length=10)


def ten_levels(y=None):
    """Ten random walks, with an unknown size of step and an unknown noise."""
    drift = numpyro.sample("drift", dist.LogNormal(-1, 0.7))
    noise = numpyro.sample("noise", dist.LogNormal(-0.5, 0.5))

    def step(x, y_t):
        x = numpyro.sample("x", dist.Normal(x, drift))
        numpyro.sample("y", dist.Normal(x, noise), obs=y_t)
        return x, None

    scan(step, jnp.zeros(10), y, length=8)


# The quantities that are ranked, as a site and an index into it.
CASES = {
    observed_square: [("x", ())],
    heavy_tails: [("centre", ()), ("scale", ())],
    hierarchy: [("spread", ()), ("effects", (0,))],
    counts: [("memory", ()), ("level", (0,)), ("level", (19,))],
    nonlinear_growth: [("x", (0,)), ("x", (10,)), ("x", (19,))],
    chaos: [("rate", ()), ("start", ()), ("x", (9,))],
    unknown_ceiling: [("ceiling", ())],
    rounded_walk: [("x", (0,)), ("x", (9,))],
    ten_levels: [("drift", ()), ("noise", ()), ("x", (7, 0))],
}
KERNEL_CASES = observed_square, counts, ten_levels
LEVEL = 0.01 / sum(len(CASES[model]) for model in [*CASES, *KERNEL_CASES])


def simulate(model):
    replications = REPLICATIONS * (2 if model is chaos else 1)
    return jax.device_get(Predictive(model, num_samples=replications)(jax.random.key(0)))


def ranks_are_uniform(model, truth, posterior):
    """`posterior` has each site's draws, ``(draws, replications, ...)``."""
    passed = True
    for site, index in CASES[model]:
        draws, value = posterior[site][(..., *index)], truth[site][(..., *index)]
        ranks = (draws[np.linspace(0, len(draws) - 1, KEPT).astype(int)] < value).sum(axis=0)
        p_value = stats.chisquare(np.bincount(ranks // 10, minlength=10)).pvalue
        low, high = np.quantile(draws, [0.05, 0.95], axis=0)
        coverage = np.mean((low <= value) & (value <= high))
        passed &= p_value > LEVEL and 0.85 <= coverage <= 0.95
        print(f"  {site}{list(index) or ''}: p = {p_value:.3f}, coverage {coverage:.1%}")
    return passed


def errors_are_honest(model, y, estimates, errors):
    z = (np.asarray(estimates) - getattr(calibration_evidence, model.__name__)(y.astype(float))) / errors
    z = z[np.isfinite(z)]
    print(f"  evidence, {len(z)} reported: z has mean {z.mean():.2f} and sd {z.std():.2f}", flush=True)
    return z.std() < 1.2


def print_mode_weights(y, draws):
    grid = np.linspace(-6, 6, 24_000)[:, None]
    log_density = stats.norm(0.4).logpdf(grid) + stats.norm(grid**2, 0.1 / np.sqrt(2)).logpdf(y.mean(1))
    gap = np.abs((draws > 0).mean(axis=0) - (grid[:, 0] > 0) @ softmax(log_density, axis=0))
    print(f"  the modes' weights: off by {np.sqrt(np.mean(gap**2)):.3f} rms, {gap.max():.3f} at most")


def calibrate(model):
    truth, began, verdict = simulate(model), time.perf_counter(), "none refused"
    try:
        idata = ppl_rom.sample(model, [{"y": y} for y in truth["y"]], draws=DRAWS, progress=False)
    except ppl_rom.SamplingError as error:
        idata, verdict = error.idata, f"{len(error.failed)} refused"
    found = idata.sample_stats
    methods = dict(Counter(found["method"].values.tolist()))
    print(f"{model.__name__}: {time.perf_counter() - began:.0f} s, {methods}, {verdict}")
    posterior = {site: np.concatenate(idata.posterior[site].values) for site, _ in CASES[model]}
    if model is observed_square:
        print_mode_weights(truth["y"], posterior["x"])
    evidence = found["log_marginal_likelihood"].values, found["log_marginal_likelihood_se"].values
    return ranks_are_uniform(model, truth, posterior) & errors_are_honest(model, truth["y"], *evidence)


def calibrate_kernel(model):
    """One chain for each data set. The loop is `MCMC`'s, but compiled once rather than for each run."""
    truth, began, kernel = simulate(model), time.perf_counter(), ppl_rom.TransportKernel(model)

    @jax.jit
    def chain(state, y):
        def step(state, _):
            state = kernel.sample(state, (y,), {})
            return state, state.z

        return jax.lax.scan(step, state, length=WARMUP + 4 * DRAWS)[1]

    chains, moves = [], Counter()
    for key, y in zip(jax.random.split(jax.random.key(1), REPLICATIONS), truth["y"], strict=True):
        kernel.seed += 1
        chains.append(jax.device_get(chain(kernel.init(key, WARMUP, None, (y,), {}), y)))
        moves[kernel.diagnostics["move"]] += 1
    print(f"{model.__name__}, TransportKernel: {time.perf_counter() - began:.0f} s, {dict(moves)}")
    posterior = jax.tree.map(lambda *draws: np.stack(draws, axis=1)[WARMUP:], *chains)
    return ranks_are_uniform(model, truth, posterior)


if __name__ == "__main__":
    studies = {model.__name__: [partial(calibrate, model)] for model in CASES}
    studies["kernel"] = [partial(calibrate_kernel, model) for model in KERNEL_CASES]
    studies["online"] = [calibration_online.calibrate_online]
    results = [study() for name in sys.argv[1:] or studies for study in studies[name]]
    print("passed" if all(results) else "FAILED")
    sys.exit(not all(results))
