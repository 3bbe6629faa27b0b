"""Redraw Figures 1 and 2 of Héas and Herzet into docs/images, and print the errors behind them.

python benchmarks/paper_figures.py
"""

import argparse
import warnings
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import paper_method
import xarray as xr

import ppl_rom
from ppl_rom.diagnostics.weights import weight_ess
from ppl_rom.models import rayleigh_benard
from ppl_rom.rom import ROM

FIGURES = {"figure1": ["i", "ii", "iii"], "figure2": ["iv", "v"]}
RANKS = [2, 4, 6, 8, 10, 12, 15, 17, 20, 25, 30, 35, 40, 50, 60]
NEW_TRAJECTORIES = 40
COLOURS = {
    "truth": "black",
    "prior": "#d55e00",
    "posterior means": "#e69f00",
    "posterior": "#0072b2",
    "paper's SIS": "#009e73",
}
TITLES = {
    "galerkin": "ROM-1: POD-Galerkin",
    "dmd 1e-5": "ROM-2: DMD, cut-off 1e-5",
    "dmd default": "ROM-2: DMD, default cut-off",
}
TEST_SETS = {
    "in_sample": "the trajectories behind the records",
    "new": f"{NEW_TRAJECTORIES} new true trajectories",
}


def measure(name: str, seed: int) -> xr.Dataset:
    """One setup's errors, with dims (source, rom, rank, idealised, test_set)."""
    problem = rayleigh_benard.setup(name)
    records = problem.simulate(seed)
    new = problem.simulate(seed + 1000, experiments=NEW_TRAJECTORIES)
    truths = xr.concat([each.drop_vars(["y", "noise"]) for each in (records, new)], "experiment")

    ours = ppl_rom.sample(problem.model, records, draws=100, prior_draws=paper_method.PARTICLES, seed=seed)
    theirs = paper_method.sample(problem, records, seed + 2000)
    sources = {
        "truth": (records, "posterior"),
        "prior": (ours, "prior"),
        "posterior means": (ours, "mean"),
        "posterior": (ours, "posterior"),
        "paper's SIS means": (theirs, "mean"),
        "paper's SIS": (theirs, "posterior"),
    }
    options = {
        "galerkin": {"model": problem.model},
        "dmd 1e-5": {"cutoff": 1e-5},  # the precision of the paper's footnote 8
        "dmd default": {},  # chosen once, at the largest rank
        "dmd 0": {"cutoff": 0.0},
    }
    errors = xr.DataArray(
        np.nan,
        {
            "source": list(sources),
            "rom": list(options),
            "rank": RANKS,
            "idealised": [0, 1],
            "test_set": list(TEST_SETS),
        },
        ("source", "rom", "rank", "idealised", "test_set"),
    )
    norms = np.split(frobenius(truths.x.values), [problem.experiments])
    for (label, (draws, source)), kind in product(sources.items(), options):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*numerical rank")  # past it, the largest ROM stands in
            largest = ppl_rom.build_rom(draws, rank=max(RANKS), source=source, var_names="x", **options[kind])
        for rank in RANKS:
            rom = largest.truncate(min(rank, largest.rank))
            distances = np.split(trajectory_errors(rom, truths), [problem.experiments], axis=1)
            errors.loc[label, kind, rank] = np.transpose(
                [d.sum(axis=1) / n.sum() for d, n in zip(distances, norms, strict=True)]
            )
    return xr.Dataset({"error": errors, "sis_ess": weight_ess(theirs.particles.log_weights).mean()})


def trajectory_errors(rom: ROM, truths: xr.Dataset) -> np.ndarray:
    """|x - x̃|_F of each trajectory, for the ROM and for its idealised (starred) form."""
    x, steps = truths.x.values, truths.sizes["time"] - 1
    if rom.method == "galerkin":
        params = {"nu": truths.nu.values} if "nu" in truths else None
        idealised = rom.project(x).values
        ahead = rom.predict(x[:, 0], steps, params=params).values
        estimates = [np.concatenate([idealised[:, :1], ahead], axis=1), idealised]
    else:  # x₁ is exact
        one_step = rom.predict(x[:, :-1], 1).values[:, :, 0]
        estimates, x = [rom.predict(x[:, 0], steps).values, one_step], x[:, 1:]
    return np.array([frobenius(x - estimate) for estimate in estimates])


def frobenius(trajectories: np.ndarray) -> np.ndarray:
    return np.linalg.norm(trajectories.reshape(len(trajectories), -1), axis=1)


def draw(errors: xr.DataArray, test_set: str, path: Path) -> None:
    """A row for each setup and a column for each ROM."""
    rows = errors.sizes["setup"]
    figure, axes = plt.subplots(
        rows, 3, figsize=(12, 0.8 + 3 * rows), sharex=True, sharey=True, layout="constrained"
    )
    for row, name in zip(axes, errors.setup.values, strict=True):
        row[0].set_ylabel(f"setup {name}: relative error")
        for ax, kind in zip(row, TITLES, strict=True):
            for source, colour in COLOURS.items():
                curves = errors.sel(setup=name, rom=kind, source=source, test_set=test_set)
                ax.semilogy(curves["rank"], curves.sel(idealised=0), ".-", color=colour, label=source)
                ax.semilogy(curves["rank"], curves.sel(idealised=1), ":", color=colour, linewidth=1)
            ax.grid(alpha=0.25)
    for top, bottom, title in zip(axes[0], axes[-1], TITLES.values(), strict=True):
        top.set_title(title, fontsize=11)
        bottom.set_xlabel("rank")
    axes[0, 0].set_ylim(1e-5 if test_set == "in_sample" else 1e-4, 2)
    axes[0, 0].plot([], [], ":", color="grey", label="idealised (ROM-1*, ROM-2*)")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    figure.suptitle(f"Error on {TEST_SETS[test_set]}")
    figure.savefig(path, dpi=90)


def report(results: xr.Dataset, ranks: list[int]) -> None:
    errors = results.error.sel(idealised=0, drop=True).sel(rank=ranks)
    for test_set, meaning in TEST_SETS.items():
        table = errors.sel(test_set=test_set).to_series().unstack(["rom", "rank"], sort=False)
        print(f"\nError on {meaning}\n{table.to_string(float_format='{:.2g}'.format)}")
    print(f"\nMean weight ESS of the paper's SIS\n{results.sis_ess.to_series().round(2).to_string()}")


def main() -> None:
    setups = [name for names in FIGURES.values() for name in names]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path(__file__).resolve().parents[1] / "docs" / "images")
    arguments = parser.parse_args()
    numpyro.enable_x64()

    results = xr.concat([measure(name, arguments.seed) for name in setups], xr.Variable("setup", setups))
    publish(results, arguments.out)


def publish(results: xr.Dataset, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for figure, names in FIGURES.items():
        for test_set in TEST_SETS:
            draw(results.error.sel(setup=names), test_set, folder / f"{figure}_{test_set}.png")
    report(results, ranks=[15, 20, 40])


if __name__ == "__main__":
    main()
