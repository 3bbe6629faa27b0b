"""The speed of sequential transport, beside NumPyro's NUTS and TransportMaps, and as the record grows.

    python benchmarks/sequential_speed.py lorenz63 | sea_surface | scaling | update
    python -m venv peer && peer/bin/pip install TransportMaps
    python benchmarks/sequential_speed.py peer peer/bin/python

Times are CPU seconds over all threads, so a contender gains nothing from more cores, and NUTS runs one chain,
which needs one warm-up. Each contender has a new process without a compilation cache. "Cold" counts tracing,
compiling, fitting and warm-up; "warm" is a call on new data. NUTS's warm time is its cold time less tracing
and compiling, and on Lorenz-63 it alone starts at the truth. A run that misses the wanted ESS has its time
scaled in proportion (for NUTS, the time after warm-up).
"""

import json
import resource
import subprocess
import sys
from time import perf_counter, process_time

import numpy as np

WANTED = {"lorenz63": 1000, "sea_surface": 400}  # worst bulk ESS
DRAWS = {"lorenz63": (1800, 2000), "sea_surface": (600, 600)}  # ours, and NUTS's
PEER_STEPS = {1: 17, 3: 3}  # by order


def load(name, seed, length=None):
    """The model, its arguments, and the true values of latent sites."""
    from ppl_rom.models import lorenz, sea_surface

    if name == "sea_surface":
        problem = sea_surface.load()  # one set of sensors, with other noise on them
        y = problem.records.y.values
        return problem.model, {"y": y + 0.01 * seed * np.random.default_rng(seed).normal(size=y.shape)}, {}
    problem = getattr(lorenz, name)()
    records = {key: value.values for key, value in problem.simulate(seed, length).items()}
    return problem.model, {key: records.pop(key) for key in ("guess", "y0", "y")}, records


def worst_ess(draws):
    import arviz as az
    import xarray as xr

    flat = np.concatenate([np.reshape(site, (1, site.shape[1], -1)) for site in draws], axis=-1)
    return float(az.ess(xr.Dataset({"x": (("chain", "draw", "i"), flat)}))["x"].min())


def ours(name):
    import arviz  # noqa: F401

    from ppl_rom import sample

    report = {}
    for seed, start in ((0, "cold"), (1, "warm")):
        model, data, _ = load(name, seed)
        began = process_time()
        idata = sample(
            model, data, method="transport", chains=1, draws=DRAWS[name][0], seed=seed, progress=False
        )
        took = process_time() - began
        ess = worst_ess([site.values for site in idata.posterior.values() if site.role != "deterministic"])
        report |= {start: took * max(WANTED[name] / ess, 1), f"{start} ESS": ess}
        del idata
    return report


def nuts(name, warmup=300):
    import jax
    from numpyro.infer import NUTS, init_to_median, init_to_value

    from ppl_rom import mask_missing

    model, data, truth = load(name, 0)
    truth = {site: jax.numpy.asarray(value) for site, value in truth.items()}
    kernel = NUTS(mask_missing(model), init_strategy=init_to_value(values=truth) if truth else init_to_median)

    def advance(state, count):
        return jax.lax.scan(lambda s, _: (s := kernel.sample(s, (), data), s.z), state, length=count)

    began = process_time()
    state = kernel.init(jax.random.key(0), warmup, None, (), data)
    hundred = jax.jit(lambda state: advance(state, 100)).lower(state).compile()
    marks, draws = [process_time()], []
    for _ in range((warmup + DRAWS[name][1]) // 100):
        state, z = jax.block_until_ready(hundred(state))
        marks.append(process_time())
        draws.append(z)
    tuned = warmup // 100
    ess = worst_ess([np.concatenate([z[site] for z in draws[tuned:]])[None] for site in draws[0]])
    warm = marks[tuned] - marks[0] + (marks[-1] - marks[tuned]) * WANTED[name] / ess
    return {"cold": marks[0] - began + warm, "warm": warm, "ESS": ess, "warm-up": marks[tuned] - marks[0]}


def recursion(order):
    from ppl_rom import Assimilator

    model, data, _ = load("lorenz63", 0)
    began, y = process_time(), data.pop("y")
    Assimilator(model, data, order=int(order)).extend(y=y)
    return {"step": (process_time() - began) / len(y)}


def update():
    """Milliseconds on the clock for one default `update` of Lorenz-63, once it is compiled."""
    from ppl_rom import Assimilator

    model, data, _ = load("lorenz63", 0)
    y, marks = data.pop("y"), []
    online = Assimilator(model, data)
    for reading in y:
        marks.append(perf_counter())
        online.update(y=reading)
    times, read = 1e3 * np.diff(marks)[10:], ~np.isnan(y[10:-1, 0])
    figures = {"median": np.median(times), "median at readings": np.median(times[read]), "mean": times.mean()}
    return {name: round(float(value), 2) for name, value in figures.items()}


def transport_maps(order, derivatives, data):
    """Steps of its `TransportMapsSmoother`, on the smallest Gauss-Hermite grid that determines the map."""
    from TransportMaps.Algorithms.SequentialInference import TransportMapsSmoother
    from TransportMaps.Distributions.Decomposable import Lag1TransitionDistribution
    from TransportMaps.Examples.Distributions import NormalDistribution
    from TransportMaps.Likelihoods import AdditiveLogLikelihood
    from TransportMaps.Maps import AffineMap, Map
    from TransportMaps.Maps import assemble_IsotropicIntegratedSquaredTriangularTransportMap as assemble

    linear = np.eye(3) + 0.01 * np.array([[-10, 10, 0], [28, -1, 0], [0, 0, -8 / 3]])
    second = np.zeros((3, 3, 3))
    second[1, 0, 2] = second[1, 2, 0] = -0.01
    second[2, 0, 1] = second[2, 1, 0] = 0.01

    class Euler(Map):
        def evaluate(self, x, *args, **kwargs):
            return x @ linear.T + np.einsum("ijk,nj,nk->ni", second, x, x) / 2

        def grad_x(self, x, *args, **kwargs):
            return linear + np.einsum("ijk,nk->nij", second, x)

        def tuple_grad_x(self, x, *args, **kwargs):
            return self.evaluate(x), self.grad_x(x)

        def hess_x(self, x, *args, **kwargs):
            return np.tile(second, (len(x), 1, 1, 1))

    def normal(mean, variance):
        return NormalDistribution(np.array(mean, float), covariance=variance * np.eye(len(mean)))

    order, (guess, readings) = int(order), json.loads(data)
    smoother, marks = TransportMapsSmoother(), []
    step = Lag1TransitionDistribution(normal([0, 0, 0], 0.1), Euler(dim_in=3, dim_out=3))
    for k, y in enumerate(np.array(readings, float)):
        sensors, dim = AffineMap(c=np.zeros(2), L=np.eye(3)[1:]), 6 if k else 3
        smoother.assimilate(
            step if k else normal(guess, 2),
            None if np.isnan(y).any() else AdditiveLogLikelihood(y, normal([0, 0], 2), sensors),
            tm=assemble(dim, order, span="total"),
            solve_params={"qtype": 3, "qparams": [order + 1] * dim, "tol": 1e-3, "ders": int(derivatives)},
        )
        marks.append(process_time())
    mean = smoother.filtering_map_list[-1](np.zeros((1, 3)))[0]
    return {"step": (marks[-1] - marks[0]) / (len(marks) - 1), "last state": mean.round(2).tolist()}


def growth(kind, length):
    """Time, and peak memory above that of a tiny record, for Lorenz-63. Compilation isn't counted."""
    from ppl_rom import Assimilator, sample

    def run(seed, length):
        model, data, _ = load("lorenz63", seed, length)
        began = process_time()
        if kind == "sample":
            sample(model, data, method="transport", progress=False)
        else:
            y = data.pop("y")
            online = Assimilator(model, data)
            online.extend(y=y)
            online.smoothed()
        return process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3

    (_, floor), (_, peak) = run(0, 10), run(0, int(length))
    return {"seconds": run(1, int(length))[0], "added MB": peak - floor, "process MB": peak}


def measure(function, *arguments, python=sys.executable):
    command = [python, __file__, "--measure", function.__name__, *map(str, arguments)]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    print(f"  {function.__name__}{arguments[:2]}: {report}", flush=True)
    return report


def main(job, python=None):
    if job in WANTED:
        own, theirs = measure(ours, job), measure(nuts, job)
        print(", ".join(f"{start}: {theirs[start] / own[start]:.1f}x" for start in ("cold", "warm")))
    elif job == "update":
        measure(update)
    elif job == "peer":
        _, data, _ = load("lorenz63", 0)
        for order, steps in PEER_STEPS.items():
            given = json.dumps(
                [data["guess"].tolist(), [data["y0"].tolist(), *data["y"][: steps - 1].tolist()]]
            )
            theirs = min(measure(transport_maps, order, n, given, python=python)["step"] for n in (1, 2))
            print(f"order {order}: {theirs / measure(recursion, order)['step']:.0f}x")
    else:
        for kind in ("sample", "Assimilator"):
            short, long = (measure(growth, kind, length) for length in (1000, 10_000))
            print(kind, {name: round(long[name] / short[name], 1) for name in short})


if __name__ == "__main__":
    if sys.argv[1] == "--measure":
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    else:
        main(*sys.argv[1:])
