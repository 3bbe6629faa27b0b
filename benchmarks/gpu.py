"""Checks and times sampling, map fitting and the ROM's linear algebra on whatever device JAX has.

    python benchmarks/gpu.py [check ...] [--force] [--quick] [--x64]

Each check has an answer in closed form, or from NumPy in float64. Its error is printed as a share
of what is allowed, so anything over 1 fails, and then so does the command. --force takes the accelerator's
path on a CPU.
"""

import argparse
import os
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr
from numpyro.contrib.control_flow import scan
from scipy import stats

from ppl_rom import build_rom, device, sample
from ppl_rom.rom.subspace import snapshots
from ppl_rom.transport import Target, fit_map

Z = 4.5  # Monte Carlo errors allowed

# A check takes a size, and gives a function of a seed to time, and one that scores its result.


def sampling(model, data, method, site, mean, sd, log_evidence):
    def error(idata):
        draws, found = idata.posterior[site].values, idata.sample_stats
        draws = draws.reshape(-1, np.size(mean))
        gaps = np.append(draws.mean(axis=0) - mean, draws.std(axis=0) - sd) / np.tile(sd, 2)
        evidence = abs(found.log_marginal_likelihood - log_evidence) / found.log_marginal_likelihood_se
        return np.fmax(np.abs(gaps).max() * float(found.ess) ** 0.5, float(evidence)) / Z

    return lambda seed: sample(model, data, method=method, seed=seed, progress=False), error


def products(size):
    """A regression with large, nearly cancelling products: 10-bit factors would miss by many sd."""
    rng = np.random.default_rng(0)
    design = (rng.normal(size=(100 * size, 8)) + 10).astype(np.float32).astype(float)
    y = design @ rng.normal(size=8) + 0.01 * rng.normal(size=len(design))
    covariance = np.linalg.inv(np.eye(8) + design.T @ design / 1e-4)
    mean = covariance @ design.T @ y / 1e-4
    evidence = (
        stats.norm.logpdf(y, design @ mean, 0.01).sum() - (mean @ mean - np.linalg.slogdet(covariance)[1]) / 2
    )

    def model(y):
        numpyro.sample("y", dist.Normal(design @ numpyro.sample("z", dist.Normal().expand([8])), 0.01), obs=y)

    return sampling(model, {"y": y}, "smc", "z", mean, np.diag(covariance) ** 0.5, evidence)


def skewed(method):
    """Rates with gamma priors, each seen through one count."""

    def check(size):
        y = np.arange(2 * size) % 3

        def model(y):
            numpyro.sample(
                "y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2, 1).expand([len(y)]))), obs=y
            )

        evidence = stats.nbinom.logpmf(y, 2, 0.5).sum()
        return sampling(model, {"y": y}, method, "rate", (2 + y) / 2, np.sqrt(2 + y) / 2, evidence)

    return check


def drifting(method):
    """A random walk with an unknown drift: a map of the whole path, or SMC²."""

    def check(size):
        times = np.arange(1.0, 10 * size + 1)
        covariance = np.outer(times, times) + np.minimum.outer(times, times) + np.eye(len(times))
        y = np.random.default_rng(0).multivariate_normal(0 * times, covariance)
        gain = np.linalg.solve(covariance, times)

        def model(y):
            drift = numpyro.sample("drift", dist.Normal())

            def step(x, y_t):
                x = numpyro.sample("x", dist.Normal(x + drift, 1.0))
                numpyro.sample("y", dist.Normal(x, 1.0), obs=y_t)
                return x, None

            scan(step, 0.0, y)

        evidence = stats.multivariate_normal(cov=covariance).logpdf(y)
        return sampling(model, {"y": y}, method, "drift", gain @ y, np.sqrt(1 - gain @ times), evidence)

    return check


def banana_map(size):
    """KL(map ‖ target) on new points, against the fit's tolerance of 0.05."""

    def log_density(z):
        return -(z[..., ::2] ** 2 / 2 + 2 * (z[..., 1::2] - z[..., ::2] ** 2) ** 2).sum(axis=-1)

    target, x = Target.of(log_density, 2 * size), np.random.default_rng(1).normal(size=(20_000, 2 * size))

    def error(fit):
        z, log_det = fit.map.forward(x)
        return (
            size * np.log(np.pi) - np.mean(log_density(z) + log_det - stats.norm.logpdf(x).sum(axis=1))
        ) / 0.05

    return lambda seed: fit_map(target, seed=seed), error


def reduction(size):
    """A rank-10 DMD's predictions, against those of the same build in NumPy, to one part in 10⁵."""
    rng = np.random.default_rng(0)
    latent = (
        rng.normal(size=(64, 1, 20))
        * 0.7 ** np.arange(20)
        * np.linspace(0.7, 0.99, 20) ** np.arange(16)[:, None]
    )
    x = xr.DataArray(latent @ rng.normal(size=(20, 2**14 * size)), dims=("draw", "time", "cell"), name="x")
    least, snapshots.ACCELERATED = snapshots.ACCELERATED, np.inf
    expected = build_rom(x, rank=10).predict(x[0, 0], 5)
    snapshots.ACCELERATED = least
    return (
        lambda _: build_rom(x, rank=10),
        lambda rom: float(abs(rom.predict(x[0, 0], 5) - expected).max() / abs(expected).max()) / 1e-5,
    )


CHECKS = {
    "products": products,
    **{method: skewed(method) for method in ("smc", "transport", "nuts")},
    "path": drifting("transport"),
    "particles": drifting("smc"),
    "map": banana_map,
    "rom": reduction,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="*", default=list(CHECKS), help=", ".join(CHECKS))
    for flag in ("--force", "--quick", "--x64"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    if unknown := set(options.checks) - set(CHECKS):
        parser.error(f"there is no check {unknown.pop()!r}")
    numpyro.enable_x64(options.x64)
    if options.force:
        os.environ[device.FORCE] = "1"
    path = "the accelerator's path" if device.on_accelerator() else "the CPU's path"
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {jnp.result_type(float)}, {path}\n")
    print("| check | cold, s | warm, s | error / allowed |\n|---|---|---|---|")
    passed = True
    for name in options.checks:
        (run, error), seconds, errors = CHECKS[name](1 if options.quick else 5), [], []
        for seed in (0, 1):
            began = time.perf_counter()
            result = run(seed)
            seconds.append(time.perf_counter() - began)
            errors.append(error(result))
        passed &= np.max(errors) <= 1
        print(f"| {name} | {seconds[0]:.2f} | {seconds[1]:.2f} | {np.max(errors):.2f} |", flush=True)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
