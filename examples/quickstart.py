"""From noisy records of a convection cell to a reduced model of it: setup iv of Héas and Herzet.

The program is `Convection.model` in models/rayleigh_benard.py. Its prior allows 20 starting modes, while the
real system uses ten. The records tell which, so the posterior's reduced model spends its rank on those. A
prior learnt from all the records together does better still.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr

import ppl_rom
from ppl_rom.models import rayleigh_benard

RANK = 15

problem = rayleigh_benard.setup("iv")
records = problem.simulate(seed=0)  # 10 experiments. The model sees only `y` and `noise`.

# The main job: infer each experiment's trajectory, then reduce.
idata = ppl_rom.sample(problem.model, records, draws=100, prior_draws=40)
roms = {
    source: ppl_rom.build_rom(idata, model=problem.model, rank=RANK, source=source)
    for source in ("prior", "posterior")
}

# Learn the sizes of the 20 modes from the records, and reduce fresh draws from that prior.
learnt = ppl_rom.learn_prior(problem.learnable_model, records)
roms["learnt prior"] = ppl_rom.build_rom(learnt.draw(400), model=learnt.model, rank=RANK, source="prior")
print(learnt.history.round(1), roms["learnt prior"].summary(), sep="\n\n")

# The test: 40 true trajectories that no model has seen, each run from its first state.
truth = problem.simulate(seed=1, experiments=40).x
start = truth.isel(time=0)
estimates = {
    source: xr.concat([rom.project(start), rom.predict(start, steps=4)], "time")
    for source, rom in roms.items()
}


def mean_norm(x: xr.DataArray, *dims: str) -> xr.DataArray:
    return np.sqrt((x**2).sum(["field", "s1", "s2", *dims])).mean("experiment")


print(f"\nRelative error on new trajectories, at rank {RANK}")
for source, estimate in estimates.items():
    print(
        f"  the {source}'s ROM: {float(mean_norm(estimate - truth, 'time') / mean_norm(truth, 'time')):.3f}"
    )

figure, axes = plt.subplots(1, 5, figsize=(16, 3.2), layout="constrained")
truth.sel(field="temperature")[0, -1].plot(ax=axes[0], x="s1", cbar_kwargs={"label": None})
axes[0].set_title("One true temperature field")
for ax, (source, estimate) in zip(axes[1:4], estimates.items(), strict=True):
    squares = (estimate - truth).sel(field="temperature") ** 2
    np.sqrt(squares.mean(["experiment", "time"])).plot(
        ax=ax, x="s1", vmin=0, vmax=4, cbar_kwargs={"label": None}
    )
    ax.set_title(f"RMS error, {source}'s ROM")
    (mean_norm(estimate - truth) / mean_norm(truth)).plot(ax=axes[4], marker="o", label=source)
axes[4].set(title="Relative error", ylabel=None, ylim=0)
axes[4].legend()
figure.savefig("quickstart.png", dpi=100)
print(f"Saved {Path('quickstart.png').resolve()}")
