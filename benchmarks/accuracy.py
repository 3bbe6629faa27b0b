"""Galerkin error on new true trajectories of convection: the learnt prior against the paper's method.

python benchmarks/accuracy.py [--seeds 0 1 2 3 4] [--setups ii iii iv v] [--quick]

Every call has its default settings. The last line is the geometric mean over setups, ranks and seeds.
"""

import argparse
import warnings
from dataclasses import replace

import numpy as np
import numpyro
import pandas as pd
import paper_method
from paper_figures import NEW_TRAJECTORIES, frobenius, trajectory_errors

import ppl_rom
from ppl_rom.models import rayleigh_benard

RANKS = (15, 20)
PAPER = "paper's method"


def measure(problem: rayleigh_benard.Convection, seed: int) -> pd.DataFrame:
    """Relative errors, by rank and source of the draws."""
    records = problem.simulate(seed)
    truths = problem.simulate(seed + 1000, experiments=NEW_TRAJECTORIES)
    learnt = ppl_rom.learn_prior(problem.learnable_model, records, seed=seed, progress=False)
    sources = {
        PAPER: (paper_method.sample(problem, records, seed + 2000), "posterior"),
        "posterior": (ppl_rom.sample(problem.model, records, seed=seed, progress=False), "posterior"),
        "learnt prior": (learnt.draw(seed=seed), "prior"),
    }
    errors = {}
    for label, (draws, source) in sources.items():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*numerical rank")  # past it, the largest ROM stands in
            largest = ppl_rom.build_rom(draws, model=problem.model, rank=max(RANKS), source=source)
        roms = {rank: largest.truncate(min(rank, largest.rank)) for rank in RANKS}
        errors[label] = {rank: trajectory_errors(rom, truths)[0].mean() for rank, rom in roms.items()}
    return pd.DataFrame(errors).rename_axis("rank") / frobenius(truths.x.values).mean()


def show(title: str, errors: pd.DataFrame) -> None:
    table = np.exp(np.log(errors).groupby(["setup", "rank"], sort=False).mean())
    overall = np.exp(np.log(errors).mean())
    print(f"\n{title}\n{table.to_string(float_format='{:.4f}'.format)}")
    ratios = [f"{label} {overall[PAPER] / overall[label]:.2f}x" for label in overall.index.drop(PAPER)]
    print(f"Geometric mean: {PAPER} {overall[PAPER]:.4f}; lower by: {', '.join(ratios)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--setups", nargs="+", default=["ii", "iii", "iv", "v"])
    parser.add_argument("--quick", action="store_true", help="one seed of setup ii, with 4 experiments")
    arguments = parser.parse_args()
    numpyro.enable_x64()
    problems = {name: rayleigh_benard.setup(name) for name in arguments.setups}
    if arguments.quick:
        arguments.seeds, problems = [0], {"ii": replace(rayleigh_benard.setup("ii"), experiments=4)}

    results = {}
    for seed in arguments.seeds:
        errors = {name: measure(problem, seed) for name, problem in problems.items()}
        results[seed] = pd.concat(errors, names=["setup"])
        show(f"Seed {seed}", results[seed])
    if len(results) > 1:
        show(f"All {len(results)} seeds", pd.concat(results, names=["seed"]))


if __name__ == "__main__":
    main()
