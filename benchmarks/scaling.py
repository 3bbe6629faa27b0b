"""How `sample` scales on Rayleigh-Bénard: over workers, and with the size of the job.

    python benchmarks/scaling.py workers [--quick]    # about 2 minutes; Linux, for pinning
    python benchmarks/scaling.py growth [--quick]     # about 3 minutes

"workers" times 32 experiments on one and on two Dask workers, each pinned to a core of its own. "Cold" is a
cluster's first call, which imports and compiles; "warm" is a call on other data.

"growth" multiplies one of state size, length, draws and experiments by ten. Each size has a new process.
Memory is the peak of resident memory, less what the process held before its first call to `sample`.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import replace
from threading import Event, Thread
from time import perf_counter

import numpy as np
import psutil

import ppl_rom
from ppl_rom.models.rayleigh_benard import setup

BASE = {"grid": (32, 16), "length": 5, "draws": 250, "experiments": 4}
TENFOLD = {"grid": (80, 64), "length": 50, "draws": 2500, "experiments": 40}


def timed_sample(problem, records, **options):
    began = perf_counter()
    idata = ppl_rom.sample(problem.model, records, progress=False, **options)
    return perf_counter() - began, idata


def on_workers(count, problem, records):
    """Cold and warm seconds, and the warm call's draws."""
    from distributed import Client, LocalCluster

    cores = sorted(os.sched_getaffinity(0))[:count]

    def pin(core):
        for thread in psutil.Process().threads():  # JAX's come later, and inherit it
            os.sched_setaffinity(thread.id, {core})

    http = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "scheduler_kwargs": http}
    with LocalCluster(n_workers=count, **options) as cluster, Client(cluster) as client:
        for worker, core in zip(client.nthreads(), cores, strict=True):
            client.run(pin, core, workers=[worker])
        cold, _ = timed_sample(problem, records[0], client=client)
        warm, idata = timed_sample(problem, records[1], client=client)
    return cold, warm, idata.posterior.x.values


def workers(quick):
    problem = setup("iv")
    records = [problem.simulate(seed, 4 if quick else 32) for seed in (0, 1)]
    expected = timed_sample(problem, records[1])[1].posterior.x.values
    times = []
    for count in (1, 2):
        cold, warm, draws = on_workers(count, problem, records)
        times.append([cold, warm])
        same = np.array_equal(draws, expected)
        print(f"{count} worker(s): cold {cold:.1f} s, warm {warm:.1f} s; same draws: {same}", flush=True)
    print("speed-up: cold {:.2f}, warm {:.2f}".format(*np.divide(*times)))


def measure(grid, length, draws, experiments):
    """Cold seconds, warm seconds and peak megabytes of one size, in this process."""
    import arviz  # noqa: F401

    import ppl_rom.sampling.sample  # noqa: F401

    problem = replace(setup("iv", tuple(grid)), length=length)
    records = [problem.simulate(seed, experiments) for seed in (0, 1)]
    process, done = psutil.Process(), Event()
    resident = [process.memory_info().rss]

    def watch():
        while not done.wait(0.01):
            resident.append(process.memory_info().rss)

    Thread(target=watch, daemon=True).start()
    cold = timed_sample(problem, records[0], draws=draws)[0]
    done.set()
    warm = timed_sample(problem, records[1], draws=draws)[0]
    return cold, warm, (max(resident) - resident[0]) / 1e6


def growth(names):
    def in_new_process(size):
        command = [sys.executable, __file__, "measure", "--size", json.dumps(size)]
        return np.array(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))

    base = in_new_process(BASE)
    print(f"{BASE}: cold {base[0]:.1f} s, warm {base[1]:.2f} s, {base[2]:.0f} MB", flush=True)
    for name in names:
        cold, warm, memory = in_new_process(BASE | {name: TENFOLD[name]}) / base
        print(f"{name} {TENFOLD[name]}: cold {cold:.1f}x, warm {warm:.1f}x, memory {memory:.1f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["workers", "growth", "measure"])
    parser.add_argument("--quick", action="store_true", help="4 experiments; or tenfold draws alone")
    parser.add_argument("--size", type=json.loads, default={}, help="for 'measure': changes to the base")
    given = parser.parse_args()
    if given.job == "workers":
        workers(given.quick)
    elif given.job == "growth":
        growth(["draws"] if given.quick else TENFOLD)
    else:
        print(json.dumps(measure(**BASE | given.size)))
