"""`build_rom` on more draws than memory, and how its cost grows with each size.

    python benchmarks/streaming.py disk [--shape cells] [--quick] [--folder DIR]
    python benchmarks/streaming.py agree [--quick]
    python benchmarks/streaming.py scaling [--quick]

"disk" writes 20 GB of Zarr for each shape in turn, builds a rank-30 POD and DMD from its path, each in a new
process, and prints that process's peak resident memory. It takes about 15 CPU-minutes; the others, one.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from itertools import accumulate, product
from pathlib import Path

import numpy as np
import xarray as xr
import zarr

from ppl_rom import build_rom
from ppl_rom.rom.subspace import subspace

RANK, LATENT, NOISE = 30, 64, 1e-3
DIMS = ("draw", "experiment", "time", "cell")
# Shapes and chunks. A chunk of whole states is the hardest: each product then meets every cell.
SHAPES = {
    "cells": ((5, 10, 50, 10**6), (1, 1, 1, 10**6)),
    "snapshots": ((306, 10, 50, 2**14), (1, 1, 50, 2**14)),
}
QUICK = {"cells": (1, 6, 50, 300_000), "snapshots": (20, 10, 50, 2**13)}


def trajectories(shape):
    """Yields (draw, experiment, states) of a linear system, with σ₃₀ / σ₁ = 0.01 and noise in every cell.

    The noise gives the draws full rank, as real fields have.
    """
    draws, experiments, times, cells = shape
    rng = np.random.default_rng(0)
    rates = rng.uniform(0.9, 0.99, LATENT // 2) * np.exp(1j * rng.uniform(0, 1, LATENT // 2))
    sizes = 0.01 ** (np.arange(LATENT) / (RANK - 1))
    modes = rng.standard_normal((LATENT, cells), np.float32)
    for draw, experiment in product(range(draws), range(experiments)):
        shocks = rng.standard_normal((times, LATENT)).view(complex)
        path = accumulate(shocks, lambda x, shock: rates * x + np.sqrt(1 - abs(rates) ** 2) * shock)
        states = (np.stack(list(path)).view(float) * sizes).astype(np.float32) @ modes
        states += NOISE * 12**0.5 * (rng.random(states.shape, np.float32) - 0.5)
        yield draw, experiment, states


def fill(array):
    for draw, experiment, states in trajectories(array.shape):
        array[draw, experiment] = states
    return array


def write(path, shape, chunks):
    group = zarr.open_group(path, mode="w", zarr_format=2)
    chunks = tuple(map(min, chunks, shape))
    array = group.create_array(
        "x", shape=shape, chunks=chunks, dtype="f8", compressors=None, fill_value=np.nan
    )
    fill(array).attrs["_ARRAY_DIMENSIONS"] = DIMS
    zarr.consolidate_metadata(path)


def build(path, method):
    """Seconds, peak resident bytes, and the summary's error."""
    start = time.perf_counter()
    summary = build_rom(path, rank=RANK, method=method).summary()
    error = summary["projection_error" if method == "pod" else "one_step_error"][-1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, peak, float(error)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def disk(options):
    for name in [options.shape] if options.shape else SHAPES:
        shape, chunks = SHAPES[name]
        shape = QUICK[name] if options.quick else shape
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            path = Path(folder) / "draws.zarr"
            in_new_process(write, path, shape, chunks)
            size = f"{np.prod(shape[:3]):,} snapshots of {shape[3]:,} cells, {8e-9 * np.prod(shape):.1f} GB"
            for method in ("pod", "dmd"):
                seconds, peak, error = in_new_process(build, path, method)
                print(
                    f"{size}, {method}: {peak / 1e9:.2f} GB resident, {seconds:.0f} s, error {error:.4f}",
                    flush=True,
                )


def agree(options):
    """On the same draws from disk, with the directions in a scratch file, and from memory."""
    shape = (1, 8, 50, 10_000) if options.quick else (2, 10, 50, 50_000)
    subspace.RESIDENT = 0
    x = xr.DataArray(fill(np.empty(shape)), dims=DIMS, name="x")
    starts = x.isel(draw=0, time=0)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        write(folder, shape, SHAPES["cells"][1])
        for method in ("pod", "dmd"):
            roms = [build_rom(source, rank=RANK, method=method) for source in (folder, x)]
            stored, held = (
                rom.project(starts) if method == "pod" else rom.predict(starts, 10) for rom in roms
            )
            gap = np.linalg.norm(stored - held) / np.linalg.norm(held)
            print(f"{x.nbytes / 1e6:.0f} MB, {method}: disk and memory differ by {gap:.1e}", flush=True)


def scaling(options):
    base = (5, 5, 12, 2000) if options.quick else (10, 5, 20, 8000)

    def cost(shape):
        x = xr.DataArray(fill(np.empty(shape)), dims=DIMS)
        for method in ("pod", "dmd"):
            seconds = []
            while len(seconds) < 5 and sum(seconds) < 1.5:
                start = time.perf_counter()
                build_rom(x, rank=RANK, method=method)
                seconds.append(time.perf_counter() - start)
            tracemalloc.start()
            build_rom(x, rank=RANK, method=method)
            yield method, np.array([min(seconds), tracemalloc.get_traced_memory()[1]])
            tracemalloc.stop()

    first = dict(cost(base))
    for method, (seconds, peak) in first.items():
        print(f"{dict(zip(DIMS, base, strict=True))}, {method}: {seconds:.3f} s, {peak / 1e6:.0f} MB")
    for dim in DIMS:
        shape = tuple(size * (10 if each == dim else 1) for each, size in zip(DIMS, base, strict=True))
        for method, figures in cost(shape):
            print(
                "10x {}, {}: {:.1f}x the time, {:.1f}x the memory".format(
                    dim, method, *figures / first[method]
                ),
                flush=True,
            )


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (disk, agree, scaling)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--shape", choices=SHAPES)
    parser.add_argument("--folder", help="where to write the draws")
    parser.add_argument("--quick", action="store_true", help="under 1 GB")
    arguments = parser.parse_args()
    jobs[arguments.job](arguments)
