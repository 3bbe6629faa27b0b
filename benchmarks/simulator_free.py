"""Simulator-free ROMs of convection (setup v, rank 15, given ν), beside the paper's DMD.

    python benchmarks/simulator_free.py [--seeds 5] [--peers peers/bin/python] [--quick]

Errors are on 40 new true trajectories, of 5 snapshots and of 50. The ROMs call no simulator, but their draws
come from the program. A seed takes about 40 s, most of it for learning the prior. `--quick` has one
seed, and takes draws of the true system in place of the learnt prior's.
"""

import argparse
from dataclasses import replace
from functools import partial

import numpy as np
import opinf_peer
import pandas as pd
import paper_method

import ppl_rom
from ppl_rom.models import rayleigh_benard

RANK, NEW, LONG = 15, 40, 50
FRESH, FRESH_LENGTH = 1000, 10  # draws from the learnt prior, and the snapshots of each


def errors(truth, estimate, short):
    """Mean |x - x̃|_F over the mean norm, for the first `short` snapshots and for all."""

    def norm(trajectories):
        return np.linalg.norm(trajectories.reshape(len(trajectories), -1), axis=1).mean()

    with np.errstate(all="ignore"):
        return [norm((truth - estimate)[:, :count]) / norm(truth[:, :count]) for count in (short, LONG)]


def estimate(rom, new):
    """The first state is exact for the paper's DMD, which reads all of it, and projected for the others."""
    first = new.x.values[:, 0]
    with np.errstate(all="ignore"):
        ahead = rom.predict(first, LONG - 1, params={"nu": new.nu.values} if rom.parameters else None)
    first = rom.project(first).values if rom.parameters else first
    return np.concatenate([first[:, None], ahead.values], axis=1)


def measure(seed, quick, peers):
    problem = rayleigh_benard.setup("v")
    records, new = problem.simulate(seed), replace(problem, length=LONG).simulate(seed + 1000, NEW)
    theirs = paper_method.sample(problem, records, seed + 2000)
    if quick:
        fresh = replace(problem, length=FRESH_LENGTH).simulate(seed + 3000, FRESH // 10)[["x", "nu"]]
        source = {"idata": fresh}
    else:
        learnt = ppl_rom.learn_prior(problem.learnable_model, records, seed=seed, progress=False)
        source = {"idata": learnt.draw(FRESH, steps=FRESH_LENGTH, seed=seed), "source": "prior"}
        fresh = source["idata"].prior
    builds = {
        "paper's DMD, cutoff=0": {"idata": theirs, "cutoff": 0.0},
        "paper's DMD, cutoff=1e-5": {"idata": theirs, "cutoff": 1e-5},  # the precision of its footnote 8
        "paper's draws, held-out cutoff": {"idata": theirs},
        "dmd given nu": {**source, "params": ["nu"]},
        "opinf given nu": {**source, "params": ["nu"], "method": "opinf"},
    }
    rows = {}
    for label, options in builds.items():
        rom, seconds = opinf_peer.timed(partial(ppl_rom.build_rom, rank=RANK, var_names="x", **options))
        rows[label] = [*errors(new.x.values, estimate(rom, new), problem.length), seconds]
    if peers:
        truth = new.x.values.reshape(NEW, LONG, -1)
        states = fresh.x.transpose(*fresh.nu.dims, ...).values.reshape(-1, FRESH_LENGTH, truth.shape[-1])
        data = states, fresh.nu.values.ravel(), RANK, truth[:, 0], new.nu.values, LONG - 1
        for label, seconds, paths in opinf_peer.run(peers, "convection", *data):
            rows[f"opinf package, {label}"] = [*errors(truth, paths, problem.length), seconds]
    return pd.DataFrame.from_dict(rows, "index", columns=["5 snapshots", "50 snapshots", "seconds to build"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--peers", help="the Python that has the opinf package")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    tables = []
    for seed in range(options.first_seed, options.first_seed + (1 if options.quick else options.seeds)):
        tables.append(measure(seed, options.quick, options.peers))
        print(f"seed {seed}\n{tables[-1].to_string(float_format='{:.3g}'.format)}\n", flush=True)
    if len(tables) > 1:
        means = np.exp(sum(map(np.log, tables)) / len(tables))
        print(f"geometric means\n{means.to_string(float_format='{:.3g}'.format)}")
