"""Rank-30 POD and DMD of weighted snapshots, beside pyMOR, scikit-learn, opinf and PyDMD.

    python -m venv peers && peers/bin/pip install pymor scikit-learn opinf pydmd
    python benchmarks/rom_peers.py --peers peers/bin/python [--size wide] [--job pod] [--only pymor]

Each contender runs in its own process, on the same draws in memory. Ours is timed for all of `build_rom`.
The peers take no weights, so they are handed the weighted matrix, and making it is not timed. A peer runs
with each of several settings, and the fastest within 1% of the optimal error counts.
"""

import argparse
import json
import subprocess
import sys
import time
import tracemalloc
from functools import partial
from itertools import accumulate, product

import numpy as np

RANK, EXPERIMENTS, TIMES = 30, 10, 5
SIZES = {"wide": (200, 1024), "tall": (40, 50_000)}  # draws, cells
LATENT = 400  # the last singular value is 1e-27 of the first, far below rounding


class Problem:
    """A stable linear system with process noise, whose singular values fall as σ₃₀ / σ₁ = 0.01."""

    def __init__(self, size):
        draws, cells = SIZES[size]
        rng = np.random.default_rng(0)
        rates = rng.uniform(0.8, 0.98, LATENT // 2) * np.exp(1j * rng.uniform(0, 1, LATENT // 2))

        def simulate(*batch):
            noise = rng.standard_normal((TIMES, *batch, LATENT)).view(complex)
            states = accumulate(noise, lambda x, shock: rates * x + np.sqrt(1 - abs(rates) ** 2) * shock)
            return np.stack(list(states), axis=-2).view(float) * 0.01 ** (np.arange(LATENT) / (RANK - 1))

        self.latent, self.new_latent = simulate(draws, EXPERIMENTS), simulate(100)
        directions = rng.standard_normal((LATENT, cells))
        self.embedding = np.linalg.inv(np.linalg.cholesky(directions @ directions.T)) @ directions
        self.x = (self.latent.reshape(-1, LATENT) @ self.embedding).reshape(draws, EXPERIMENTS, TIMES, cells)
        self.log_weights = rng.standard_normal((draws, EXPERIMENTS))
        weights = np.exp(self.log_weights)
        self.roots = np.sqrt(weights / weights.sum(axis=0))[..., None, None]

    def weighted(self, states, times=slice(None)):
        """Rows √w x: the paper's c, a or b, transposed."""
        return (self.roots * states[:, :, times]).reshape(-1, states.shape[-1])

    def optimal_error(self, job):
        """By dense linear algebra on the latent states, of which the cells are an isometric image."""
        if job == "pod":
            return np.linalg.norm(np.linalg.svd(self.weighted(self.latent), compute_uv=False)[RANK:])
        a, b = self.weighted(self.latent, slice(-1)), self.weighted(self.latent, slice(1, None))
        left, values, _ = np.linalg.svd(a, full_matrices=False)
        explained = np.linalg.svd(left[:, values > 1e-15 * values[0]].T @ b, compute_uv=False)
        return np.sqrt(np.square(b).sum() - np.square(explained[:RANK]).sum())

    def pod_error(self, modes):
        c = self.weighted(self.latent)
        return np.sqrt(np.square(c).sum() - np.square(c @ (self.embedding @ modes[:RANK].T)).sum())

    def dmd_error(self, advance):
        steps = (self.x[:, e, 1:] - advance(self.x[:, e, :-1]) for e in range(EXPERIMENTS))
        return np.sqrt(sum(np.square(self.roots[:, e] * gap).sum() for e, gap in enumerate(steps)))

    def new_dmd_error(self, advance):
        """The relative one-step error on trajectories that no contender saw."""
        x = self.new_latent @ self.embedding
        return np.linalg.norm(x[:, 1:] - advance(x[:, :-1])) / np.linalg.norm(x[:, 1:])


# A contender yields (settings, fit, read): fit() is timed, and read(fit()) gives the modes or the step.


def ours(problem, job):
    import xarray as xr

    from ppl_rom import build_rom

    dims = ("chain", "draw", "experiment", "time", "cell")
    particles = {"x": (dims, problem.x[None]), "log_weights": (dims[:3], problem.log_weights[None])}
    idata = xr.DataTree.from_dict({"particles": xr.Dataset(particles)})
    fit = partial(build_rom, idata, rank=RANK, method=job)
    if job == "pod":
        yield "defaults", fit, lambda rom: rom.basis.values
        return
    for settings, cutoff in {"cutoff=0": 0, "defaults": None}.items():
        yield settings, partial(fit, cutoff=cutoff), lambda rom: lambda x: rom.predict(x, 1).values[:, :, 0]


def pymor(problem, job):
    from pymor.algorithms.hapod import inc_vectorarray_hapod
    from pymor.core.logger import set_log_levels
    from pymor.vectorarrays.numpy import NumpyVectorSpace

    set_log_levels({"pymor": "ERROR"})
    snapshots = NumpyVectorSpace.from_numpy(problem.weighted(problem.x).T)
    tolerance = problem.optimal_error(job) / np.sqrt(len(snapshots))  # the answer, which sets the rank

    def fit(chunk):
        return inc_vectorarray_hapod(len(snapshots) // chunk, snapshots, tolerance, omega=0.9)[0]

    for chunk in (200, 400, 1000):
        yield f"{chunk} snapshots a step", partial(fit, chunk), lambda modes: modes.to_numpy().T


def sklearn(problem, job):
    from sklearn import set_config
    from sklearn.utils.extmath import randomized_svd

    set_config(assume_finite=True)
    fit = partial(randomized_svd, problem.weighted(problem.x), RANK, random_state=0)
    tuned = [{"n_iter": 0, "n_oversamples": extra, "transpose": False} for extra in (6, 10, 14)]
    for settings in [{}, {"n_iter": 1, "n_oversamples": 4}, {"n_iter": 0, "n_oversamples": 26}, *tuned]:
        yield str(settings or "defaults"), partial(fit, **settings), lambda factors: factors[2]


def opinf(problem, job):
    from opinf.basis import PODBasis

    snapshots = problem.weighted(problem.x).T

    def fit(**settings):
        basis = PODBasis(num_vectors=RANK, max_vectors=RANK, svdsolver="randomized", **settings)
        return basis.fit(snapshots)

    for extra in (10, 14):
        settings = {"n_iter": 0, "n_oversamples": extra, "transpose": True, "random_state": 0}
        yield f"randomized, {settings}", partial(fit, **settings), lambda basis: basis.entries.T


def pydmd(problem, job):
    from pydmd import OptDMD

    a, b = problem.weighted(problem.x, slice(-1)), problem.weighted(problem.x, slice(1, None))

    def fit():
        return OptDMD(factorization="svd", svd_rank=RANK).fit(a.T, b.T)

    def read(dmd):
        return lambda x: dmd.predict(x.reshape(-1, x.shape[-1]).T).T.reshape(x.shape)

    yield 'factorization="svd"', fit, read


CONTENDERS = {"pod": [ours, pymor, sklearn, opinf], "dmd": [ours, pydmd]}


def measure(name, size, job):
    """Print one line of JSON for each setting: the best time of up to five runs, the error and the memory."""
    problem = Problem(size)
    optimum = problem.optimal_error(job)
    for settings, fit, read in globals()[name](problem, job):
        seconds = []
        while len(seconds) < 5 and sum(seconds) < 2:
            start = time.perf_counter()
            model = fit()
            seconds.append(time.perf_counter() - start)
        error = (problem.pod_error if job == "pod" else problem.dmd_error)(read(model))
        result = {"settings": settings, "seconds": min(seconds), "excess": error / optimum - 1}
        if job == "dmd":
            result["new"] = problem.new_dmd_error(read(model))
        if name == "ours":
            tracemalloc.start()
            fit()
            result["memory"] = tracemalloc.get_traced_memory()[1] / problem.x.nbytes
            tracemalloc.stop()
        print(json.dumps(result), flush=True)


def compare(peers, size, job, only):
    runs = {}
    for name in (contender.__name__ for contender in CONTENDERS[job]):
        if only and name not in ("ours", *only):
            continue
        command = [sys.executable if name == "ours" else peers, __file__, "--measure", name, size, job]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        for result in map(json.loads, output.splitlines()):
            memory = f", extra memory {result['memory']:.0%} of the draws" if "memory" in result else ""
            new = f", {result['new']:.3f} on new draws" if "new" in result else ""
            figures = f"{result['seconds']:7.3f} s, error {result['excess']:+.2%} on the optimum{new}{memory}"
            print(f"{size} {job} {name:8}{figures}  [{result['settings']}]", flush=True)
            runs.setdefault(name, []).append((result["excess"] > 0.01, result["seconds"]))
    best = {name: min(each) for name, each in runs.items()}
    _, our_time = best.pop("ours")
    for name, (missed, seconds) in best.items():
        note = ", and misses the optimum by over 1%" if missed else ""
        print(f"{size} {job}: {name} takes {seconds / our_time:.1f}x our time{note}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peers", default=sys.executable, help="the Python that has the peers")
    parser.add_argument("--size", choices=SIZES)
    parser.add_argument("--job", choices=CONTENDERS)
    parser.add_argument("--only", nargs="+", help="the peers to run")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(*options.measure)
    else:
        for size, job in product(SIZES, CONTENDERS):
            if options.size in (None, size) and options.job in (None, job):
                compare(options.peers, size, job, options.only)
