"""How often 90% bands cover new true states, for ROMs with default settings built from the posterior.

python benchmarks/bands.py [--seeds 5] [--quick] [PROBLEM ...]
"""

import argparse

import numpy as np
import pandas as pd

import ppl_rom
from ppl_rom.models import burgers, rayleigh_benard

NEW = 40  # true trajectories
FIRST_SEED = 10  # lower ones were used to choose the error model's features


def coverages(problem, seed: int) -> dict[str, float]:
    idata = ppl_rom.sample(problem.model, problem.simulate(seed), draws=50, seed=seed, progress=False)
    new = problem.simulate(1000 + seed, NEW)
    given = ["nu"] if "nu" in new else []
    options = {"galerkin": {"model": problem.model}, "opinf": {"params": given}, "dmd": {}}
    found = {}
    for method, own in options.items():
        rom = ppl_rom.build_rom(idata, method=method, **own)
        params = {name: new[name] for name in rom.parameters} or None
        lower, _, upper = rom.bands(new.x.isel(time=0), problem.length - 1, params=params).values
        truth = new.x.values[:, 1:]
        found[method] = float(np.mean((lower <= truth) & (truth <= upper)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=["iv", "v", "burgers"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="Burgers on 128 points")
    arguments = parser.parse_args()
    for name in arguments.problems:
        grid = 128 if arguments.quick else 512
        problem = burgers.Burgers(grid) if name == "burgers" else rayleigh_benard.setup(name)
        rows = {}
        for seed in range(FIRST_SEED, FIRST_SEED + arguments.seeds):
            rows[seed] = coverages(problem, seed)
            print(name, seed, {method: round(share, 3) for method, share in rows[seed].items()}, flush=True)
        print(name, pd.DataFrame(rows).T.agg(["mean", "min", "max"]).round(3), sep="\n", flush=True)


if __name__ == "__main__":
    main()
