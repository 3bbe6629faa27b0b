"""Time to a worst-coordinate bulk ESS, beside NumPyro's NUTS.

    python benchmarks/samplers.py [problem ...]

Each contender runs in a new process with no compilation cache, on all cores. "Cold" is its first call, with
compilation, fitting and warm-up. "Process" adds the imports: NumPyro for all, and for ours alone xarray and
ArviZ too. "Warm" is a second call, on new data of the same shape. A run that falls short of the ESS is
repeated with more draws, or with another seed if a chain stuck, so a time is that of a run that reached it.
NUTS gets several settings, and its best counts. The posteriordb problems need that data in ../shared/data.
"""

import time

STARTED = time.perf_counter()

import json  # noqa: E402
import os  # noqa: E402
import subprocess  # noqa: E402
import sys  # noqa: E402
from importlib.metadata import version  # noqa: E402
from pathlib import Path  # noqa: E402

POSTERIORDB = Path(__file__).resolve().parents[2] / "shared" / "data" / "posteriordb"
CORES = os.cpu_count()
STARTS = ("cold", "process", "warm")

# problem: (ESS wanted, {contender: draws per chain to try first})
PROBLEMS = {
    "convection": (100, {"smc": 175, "nuts diagonal 100 6": 130}),
    "lynx_hare": (4000, {"transport": 3700, "kernel": 3700, "nuts diagonal": 7000, "nuts dense": 2500}),
    "banana": (4000, {"transport": 2700, "kernel": 2700, "nuts diagonal": 20000, "nuts dense": 20000}),
    "banana_density": (
        4000,
        {"transport": 2700, "kernel": 2700, "nuts diagonal": 20000, "nuts dense": 20000},
    ),
    "cox": (4000, {"transport": 3300, "kernel": 3300, "nuts diagonal": 1600}),
    "eight_schools": (4000, {"transport": 3500, "kernel": 3500, "nuts diagonal": 3500, "nuts dense": 3500}),
    "garch": (4000, {"transport": 3500, "kernel": 3500, "nuts diagonal": 5000, "nuts dense": 3000}),
}

# From its default start NUTS often leaves a chain stuck on these, so it alone starts near the answer.
NUTS_STARTS = {
    "lynx_hare": {"theta": [0.55, 0.028, 0.8, 0.024], "z_init": [34.0, 5.9]},
    "garch": {"mu": 5.0, "alpha0": 1.5, "alpha1": 0.55, "beta1": 0.3},
}


def load(problem):
    """The model, and a function from a seed to a list of experiments' arguments."""
    import numpy as np

    if problem == "convection":
        from ppl_rom.models import rayleigh_benard

        setup = rayleigh_benard.setup("iv")

        def experiments(seed):
            records = setup.simulate(seed)
            return [{"y": y, "noise": records.noise.values} for y in records.y.values]

        return setup.model, experiments

    from ppl_rom.models import posteriors

    if problem == "cox":
        model, simulate = posteriors.cox_process()
        return model, lambda seed: [{"counts": simulate(seed)}]
    if problem.startswith("banana"):
        return getattr(posteriors, problem), lambda seed: [{}]
    folder = {"lynx_hare": "lotka_volterra", "garch": "garch11"}.get(problem, "eight_schools_noncentered")
    data = json.loads((POSTERIORDB / folder / "data.json").read_text())
    y = np.array([data["y_init"], *data["y"]] if problem == "lynx_hare" else data["y"], float)
    others = {name: np.array(data[name], float) for name in ("sigma", "sigma1") if name in data}

    def experiments(seed):  # the second data set is the first, with each reading off by about 1%
        return [{"y": y * (1 + 0.01 * seed * np.random.default_rng(seed).normal(size=y.shape)), **others}]

    return getattr(posteriors, problem), experiments


def contender(name, model, draws, derived=("x",)):
    """A function from a seed and experiments to each one's latent draws, {site: (chain, draw, ...)}.

    `derived` names the deterministic sites. "nuts" is ours, and "nuts diagonal" or "nuts dense" NumPyro's.
    """
    import jax
    from numpyro.infer import MCMC, NUTS, init_to_median, init_to_value

    import ppl_rom

    kind, *options = name.split()
    if kind != "kernel" and not options:

        def ours(seed, experiments):
            options = {"method": kind, "draws": draws, "chains": CORES, "seed": seed, "progress": False}
            posterior = ppl_rom.sample(model, experiments if experiments[0] else None, **options).posterior
            latents = {name: site for name, site in posterior.items() if site.role != "deterministic"}
            return [
                {
                    name: site.isel(experiment=index, missing_dims="ignore").values
                    for name, site in latents.items()
                }
                for index in range(len(experiments))
            ]

        return ours

    if kind == "kernel":
        kernel, warmup = ppl_rom.TransportKernel(model), 200
    else:
        mass, warmup, depth = *options[:1], *map(int, options[1:] or (500, 10))
        values = {site: jax.numpy.array(value) for site, value in NUTS_STARTS.get(model.__name__, {}).items()}
        start = init_to_value(values=values) if values else init_to_median
        kernel = NUTS(model, dense_mass=mass == "dense", max_tree_depth=(depth, 10), init_strategy=start)
    mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, num_chains=CORES, progress_bar=False)

    # One compiled function for all data, a chain on each core: MCMC.run alone compiles at each call.
    def chain(key, arguments):
        single = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False)
        single.run(key, **arguments)
        return single.get_samples()

    compiled = jax.pmap(chain, in_axes=(0, None))

    def numpyro_mcmc(seed, experiments):
        results = []
        for arguments in experiments:
            if kind == "kernel":
                mcmc.run(jax.random.key(seed), **arguments)
                draws = mcmc.get_samples(group_by_chain=True)
            else:
                draws = compiled(jax.random.split(jax.random.key(seed), CORES), arguments)
            results.append(
                jax.device_get({name: site for name, site in draws.items() if name not in derived})
            )
        return results

    return numpyro_mcmc


def worst_bulk_ess(results):
    import arviz as az
    import xarray as xr

    def dataset(draws):
        dims = {
            name: ["chain", "draw", *(f"{name}_{axis}" for axis in range(2, v.ndim))]
            for name, v in draws.items()
        }
        return xr.Dataset({name: (dims[name], values) for name, values in draws.items()})

    return min(float(ess.min()) for draws in results for ess in az.ess(dataset(draws)).values())


def measure(problem, name, draws, first_seed):
    import numpyro

    numpyro.set_host_device_count(CORES)
    if "nuts" not in name:
        import ppl_rom

        getattr(ppl_rom, "TransportKernel" if name == "kernel" else "sample")
        if name != "kernel" and version("arviz").startswith("0."):
            import arviz  # noqa: F401
    imports = time.perf_counter() - STARTED
    model, simulate = load(problem)  # the user's own set-up, which is the same for all, isn't counted
    run, times, results = contender(name, model, draws), [], []
    for call in (0, 1):
        experiments, began = simulate(call), time.perf_counter()
        results.append(run(first_seed + call, experiments))
        times.append(time.perf_counter() - began)
    ess = [round(worst_bulk_ess(result)) for result in results]
    print(
        json.dumps(
            {"cold": [times[0], ess[0]], "process": [imports + times[0], ess[0]], "warm": [times[1], ess[1]]}
        )
    )


def reach(problem, name, draws, wanted):
    """Seconds by kind of start, each from the first run that reached the ESS."""
    seconds, seed = {}, 0
    for _ in range(5):
        command = [sys.executable, __file__, "--measure", problem, name, str(draws), str(seed)]
        report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        runs = ", ".join(f"{start} {took:.2f} s to {ess}" for start, (took, ess) in report.items())
        print(f"    {name}, {CORES} x {draws} draws: {runs}", flush=True)
        seconds = {start: took for start, (took, ess) in report.items() if ess >= wanted} | seconds
        if len(seconds) == len(STARTS):
            break
        least = min(ess for start, (_, ess) in report.items() if start not in seconds)
        draws, seed = (draws, seed + 2) if least < wanted / 4 else (int(draws * 1.1 * wanted / least), seed)
    return dict.fromkeys(STARTS, float("inf")) | seconds


def main(problems):
    for problem in problems:
        wanted, contenders = PROBLEMS[problem]
        print(f"{problem}, to a worst ESS of {wanted}:")
        times = {name: reach(problem, name, draws, wanted) for name, draws in contenders.items()}
        nuts = {start: min(own[start] for name, own in times.items() if "nuts" in name) for start in STARTS}
        for name, own in {"best NUTS": nuts, **{n: t for n, t in times.items() if "nuts" not in n}}.items():
            print(f"  {name}:", ", ".join(f"{s} {own[s]:.2f} s ({nuts[s] / own[s]:.1f}x)" for s in STARTS))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(sys.argv[2], sys.argv[3], *map(int, sys.argv[4:]))
    else:
        main(sys.argv[1:] or PROBLEMS)
