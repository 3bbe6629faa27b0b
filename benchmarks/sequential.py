"""The accuracy of sequential transport, beside the slides' tables and exact answers.

    python benchmarks/sequential.py [kalman lorenz63 lorenz63_path lorenz96 lorenz96_exact model_two pound]

Lorenz figures are means over 5 seeds, and nothing starts at the truth. "kalman" and "pound" need the series
in ../shared/data.
"""

import sys
from functools import partial
from pathlib import Path

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr
from numpyro.infer import MCMC, NUTS

import ppl_rom
from ppl_rom.diagnostics.chains import worst_ess
from ppl_rom.models import linear_gaussian, lorenz, stochastic_volatility
from ppl_rom.program.flat import Program
from ppl_rom.program.statespace import StateSpace
from ppl_rom.threads import one_blas_thread
from ppl_rom.transport.sequential.lag_one import Recursion

SERIES = Path(__file__).resolve().parents[2] / "shared" / "data" / "series"
SEEDS = range(5)
DRAWS = 4000  # for the whole-path table


def show(title, rows):
    """`rows` maps a label to each seed's figures."""
    table = pd.DataFrame({label: pd.DataFrame(list(seeds)).mean() for label, seeds in rows.items()})
    print(f"\n{title}\n{table.to_string(float_format='{:.4g}'.format)}", flush=True)


def errors(problem, records, estimate, name):
    """The slides' statistics over time of the RMSE over components."""
    rmse = np.sqrt(((np.asarray(estimate) - records.x.values) ** 2).mean(axis=1))
    return {
        f"{name}, {when}, {statistic.__name__}": statistic(values)
        for when, values in (
            ("at readings", rmse[problem.interval - 1 :: problem.interval]),
            ("all steps", rmse),
        )
        for statistic in (np.mean, np.median, np.var)
    }


def mean_path(idata):
    return idata.posterior["x"].mean(["chain", "draw"])


def recursion_errors(problem, seed, draws, **options):
    records = problem.simulate(seed)
    online = ppl_rom.Assimilator(problem.model, method="transport", **options)
    online.extend(records)
    filtered, smoothed = mean_path(online.filtered(draws, history=True)), mean_path(online.smoothed(draws))
    return errors(problem, records, filtered, "filter") | errors(problem, records, smoothed, "smoother")


def extended_kalman_errors(problem, seed):
    """A textbook extended Kalman filter and Rauch-Tung-Striebel smoother, in float64."""
    records, eye = problem.simulate(seed), np.eye(problem.size)
    sensors, readings = eye[problem.sensors], np.vstack([records.y0, records.y])
    mean, cov, means, forecasts, gains = records.guess.values, problem.first_variance * eye, [], [], []
    for y in readings:
        if not np.isnan(y).any():
            spread = sensors @ cov @ sensors.T + problem.noise_variance * np.eye(len(y))
            gain = np.linalg.solve(spread, sensors @ cov).T
            mean, cov = mean + gain @ (y - sensors @ mean), cov - gain @ spread @ gain.T
        means.append(mean)
        # The tendencies are quadratic, so central differences are exact.
        jacobian = eye + problem.dt * (problem.tendency(mean + eye) - problem.tendency(mean - eye)).T / 2
        mean, carried = mean + problem.dt * problem.tendency(mean), jacobian @ cov
        cov = carried @ jacobian.T + lorenz.PROCESS_VARIANCE * eye
        cov = (cov + cov.T) / 2
        forecasts.append(mean)
        gains.append(np.linalg.solve(cov, carried).T)
    smoothed = np.array(means)
    for k in reversed(range(len(means) - 1)):
        smoothed[k] += gains[k] @ (smoothed[k + 1] - forecasts[k])
    return errors(problem, records, means[1:], "filter") | errors(problem, records, smoothed[1:], "smoother")


def worst_ess_share(draws):
    """The worst coordinate's ESS a draw, of an array (chain, draw, ...)."""
    count = draws.shape[0] * draws.shape[1]
    return worst_ess(draws.reshape(count, -1), len(draws)) / count


def composed_map(problem, order):
    """A function from a seed to the figures of an independence sampler on the lag-1 maps' composition."""

    def data(seed):
        return {name: problem.simulate(seed)[name].values.astype(np.float32) for name in ("guess", "y0", "y")}

    space, size = StateSpace(Program(problem.model, {}, data(0)), data(0)), problem.size
    recursion = Recursion(size, order, rank=None, data_rank=None, sparsity=None)

    @jax.jit
    def propose(args, x):
        chain = space.chain(jnp.zeros(0), args)

        def forwards(belief, t):
            link = recursion.advance(chain, t, belief)[0]
            return recursion.belief(link), (t, belief, link)

        def backwards(z, inputs):
            (t, belief, link), v = inputs
            both = jnp.hstack([z, v])
            log_weights = recursion.log_weights(partial(chain.step, t), belief, link, both)
            state = recursion.state(recursion.belief(link), z)
            return recursion.back(link, both)[0], (log_weights, state)

        first = recursion.belief(recursion.advance(chain, 0, None)[0])  # exact, so it adds no weight
        steps = jax.lax.scan(forwards, first, jnp.arange(chain.length))[1]
        return jax.lax.scan(backwards, x[0], (steps, x[1:]), reverse=True)[1]

    def figures(seed):
        rng = np.random.default_rng(seed)
        terms, paths = propose(
            space.args(data(seed)), rng.standard_normal((problem.length, DRAWS, size), "f")
        )
        log_weights, held = np.asarray(terms, float).sum(axis=0), [0]
        for index, bar in enumerate(log_weights[1:] + rng.standard_exponential(DRAWS - 1), start=1):
            held.append(index if bar > log_weights[held[-1]] else held[-1])
        return {
            "half variance": log_weights.var() / 2,
            "accepted": len(set(held)) / DRAWS,
            "worst ESS a draw": worst_ess_share(np.asarray(paths).swapaxes(0, 1)[held][None]),
        }

    return figures


def sampled(problem, seed, **options):
    records = problem.simulate(seed)
    idata = ppl_rom.sample(problem.model, records, method="transport", seed=seed, progress=False, **options)
    return {
        "half variance": float(idata.sample_stats["variance_diagnostic"]),
        "accepted": float(idata.sample_stats["acceptance_rate"]),
        "worst ESS a draw": min(worst_ess_share(idata.posterior[name].values) for name in ("x0", "x")),
    } | errors(problem, records, mean_path(idata), "smoother")


def lorenz63():
    problem = lorenz.lorenz63()
    rows = {f"order {n}": [recursion_errors(problem, seed, 400, order=n) for seed in SEEDS] for n in (1, 3)}
    show("Lorenz-63, RMSE", rows | {"extended Kalman": map(partial(extended_kalman_errors, problem), SEEDS)})


def lorenz63_path():
    problem = lorenz.lorenz63()
    rows = {f"lag-1, order {n}": map(composed_map(problem, n), SEEDS) for n in (1, 3)}
    show(
        "Lorenz-63, whole path",
        rows | {"sample": [sampled(problem, s, draws=DRAWS, chains=1) for s in SEEDS]},
    )


def lorenz96():
    problem = lorenz.lorenz96()
    rows = {"order 1": [recursion_errors(problem, seed, 400) for seed in SEEDS]}
    show("Lorenz-96, RMSE", rows | {"extended Kalman": map(partial(extended_kalman_errors, problem), SEEDS)})


def lorenz96_exact():
    show(
        "Lorenz-96, exact draws, seed 0",
        {"sample": [sampled(lorenz.lorenz96(), 0, chains=2, draws=50, warmup=100)]},
    )


def model_two():
    problem = lorenz.model_two()
    rows = {"extended Kalman": map(partial(extended_kalman_errors, problem), SEEDS)}
    for rank in (2, 5, 10, 15):
        rows[f"rank {rank}"] = [recursion_errors(problem, seed, 100, data_rank=rank) for seed in SEEDS]
    show("Model II, RMSE by the rank of the update", rows)


def kalman():
    def worst_errors(system, y):
        online, exact = ppl_rom.Assimilator(system.model), system.kalman(y)
        online.extend(y=y)
        figures = {"evidence": abs(online.log_evidence / exact.log_evidence - 1)}
        for name, idata in (("filtered", online.filtered(history=True)), ("smoothed", online.smoothed())):
            x, variances = idata.posterior["x"].values[0], np.einsum("tii->ti", getattr(exact, f"{name}_cov"))
            mean = getattr(exact, f"{name}_mean")
            figures[f"{name} mean"] = np.abs(x.mean(axis=0, dtype=float) - mean).max() / np.abs(mean).max()
            figures[f"{name} variance"] = np.abs(x.var(axis=0, dtype=float) / variances - 1).max()
        return figures

    flow = pd.read_csv(SERIES / "nile.csv").volume.values[:, None].astype(float)
    nile = linear_gaussian.LinearGaussian(
        *np.reshape([1, 1469.1, 1, 15099], (4, 1, 1)), np.zeros(1), 1e7 * np.eye(1)
    )
    for x64 in (True, False):
        with jax.enable_x64(x64):
            systems = [linear_gaussian.random_system(6, 3, correlation=0.5, seed=seed) for seed in SEEDS]
            random = [worst_errors(system, system.simulate(length=100).y[0].values) for system in systems]
            show(f"Relative errors, x64={x64}", {"Nile": [worst_errors(nile, flow)], "6 states": random})


def pound():
    returns = pd.read_csv(SERIES / "pound_dollar.csv").return_pct.values
    y, model, names = returns - returns.mean(), stochastic_volatility.model, ["phi", "sigma", "beta"]
    online = ppl_rom.Assimilator(model)
    online.extend(y=y)
    nuts = MCMC(NUTS(model), num_warmup=1000, num_samples=12_000, thinning=2, progress_bar=False)
    nuts.run(jax.random.key(0), y)
    results = {
        "sample": ppl_rom.sample(model, {"y": y}, method="transport", draws=2500, progress=False).posterior,
        "Assimilator": online.parameters(4000).posterior,
        "NUTS, 12,000 steps": {name: nuts.get_samples()[name][None] for name in names},
    }
    for label, draws in results.items():
        dataset = xr.Dataset({name: (("chain", "draw"), np.asarray(draws[name], float)) for name in names})
        figures = [dataset.mean(), dataset.std(), az.mcse(dataset), az.ess(dataset)]
        table = pd.DataFrame(
            {n: [float(f[n]) for f in figures] for n in names}, ["mean", "sd", "mcse", "ess"]
        )
        print(f"\n{label}\n{table.to_string(float_format='{:.4f}'.format)}")


if __name__ == "__main__":
    jobs = [kalman, lorenz63, lorenz63_path, lorenz96, lorenz96_exact, model_two, pound]
    with one_blas_thread():
        for job in jobs:
            if job.__name__ in sys.argv[1:] or not sys.argv[1:]:
                job()
