"""Rank-20 roll-outs of 50 snapshots against the jitted full model: warm, in float64, from one start.

    python benchmarks/rom_speed.py [--quick] [--seeds 5] [CASE ...]

Each ROM is built from true trajectories, and its error is taken on new ones, beside the exact projection's
on the same basis. Times are medians of calls that take turns, on the first seed.
The whole run takes about 2 minutes.
"""

import argparse
import time
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import xarray as xr

import ppl_rom
from ppl_rom.models import burgers, rayleigh_benard, reaction_diffusion

RANK, SNAPSHOTS, TRAINING, NEW = 20, 50, 10, 4


def convection(grid):
    return replace(rayleigh_benard.setup("v", grid), length=SNAPSHOTS), "nu"


def population(grid):
    return reaction_diffusion.ReactionDiffusion(grid, length=SNAPSHOTS), "r"


CASES = {  # the problem and its parameter, and the speed-up that is wanted
    "convection": (convection((32, 16)), 10),
    "convection-large": (convection((256, 128)), 300),
    "reaction": (population(32), np.nan),
    "reaction-large": (population(256), 30),
    "burgers": ((burgers.Burgers(length=SNAPSHOTS), "nu"), np.nan),
}


def median_times(calls, rounds=7, seconds=0.05):
    """Each call runs for a while in each round, so a change in the machine's load hits all alike."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.1)  # for the threads of the call before to stop spinning
            call()
            end = time.perf_counter() + seconds
            while (start := time.perf_counter()) < end:
                call()
                times[name].append(time.perf_counter() - start)
    return {name: np.median(each) for name, each in times.items()}


def relative_error(found, truth):
    gaps, sizes = (np.linalg.norm(each.reshape(len(each), -1), axis=1) for each in (found - truth, truth))
    return gaps.mean() / sizes.mean()


def measure(problem, parameter, seed):
    steps = SNAPSHOTS - 1

    @jax.jit
    def full(x, value):
        return jax.lax.scan(lambda x, _: (problem.advance(x, value),) * 2, x, None, steps)[1]

    def trajectories(seed, count):
        """What `simulate` gives, several times sooner."""
        first = replace(problem, length=1).simulate(seed, count)
        runs = zip(first.x.values, first[parameter].values, strict=True)
        x = np.stack([np.concatenate([start, full(start[0], value)]) for start, value in runs])
        return xr.Dataset({"x": (first.x.dims, x), parameter: first[parameter]})

    draws, new = trajectories(seed, TRAINING), trajectories(1000 + seed, NEW)
    start = time.perf_counter()
    rom = ppl_rom.build_rom(draws, model=problem.model, rank=RANK)
    built = time.perf_counter() - start
    truth, values = new.x.values, new[parameter].values

    advance, states = jax.jit(jax.vmap(problem.advance)), [rom.project(truth[:, 0]).values]
    for _ in range(steps):
        states.append(rom.project(np.asarray(advance(states[-1], values))).values)
    later = rom.predict(truth[:, 0], steps, params={parameter: values}).values
    error = relative_error(np.concatenate([states[0][:, None], later], axis=1), truth)

    x, params = truth[0, 0], {parameter: values[0]}
    z, on_device = rom.encode(x), jax.device_put((x, values[0]))
    calls = {
        "full": lambda: full(*on_device).block_until_ready(),
        "roll_out": lambda: rom.roll_out(z, steps, params=params),
        "predict": lambda: rom.predict(x, steps, params=params),
    }
    times = median_times(calls) if seed == 0 else dict.fromkeys(calls, np.nan)
    return {
        "n": x.size,
        "projection": rom.summary()["projection"].item(),
        "build_s": built,
        **{f"{name}_ms": 1e3 * each for name, each in times.items()},
        "speed_up": times["full"] / times["roll_out"],
        "error": error,
        "over_exact": error / relative_error(np.stack(states, axis=1), truth),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--quick", action="store_true", help="one seed, on the small grids")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}")
    jax.config.update("jax_enable_x64", True)
    rows = [
        {"case": name, "seed": seed, **measure(*CASES[name][0], seed), "wanted": CASES[name][1]}
        for name in options.cases or (["convection", "reaction"] if options.quick else CASES)
        for seed in range(1 if options.quick else options.seeds)
    ]
    print(f"JAX {jax.__version__}")
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.4g}".format, na_rep=""))


if __name__ == "__main__":
    main()
