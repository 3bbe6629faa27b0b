"""From noisy records of a convection cell to a reduced model of it: setup iv of Héas and Herzet.

The program is `Convection.model` in models/rayleigh_benard.py. Its prior allows 20 starting modes, while the
real system uses ten. The records tell which, so the posterior's reduced model spends its rank on those.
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
idata = ppl_rom.sample(problem.model, records, prior_draws=40, seed=0)
roms = {
    source: ppl_rom.build_rom(idata, model=problem.model, rank=RANK, source=source)
    for source in ("prior", "posterior")
}
print(roms["posterior"].summary())

# The test: 40 true trajectories that neither model has seen, each run from its first state.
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

figure, axes = plt.subplots(1, 4, figsize=(14, 3.2), layout="constrained")
truth.sel(field="temperature")[0, -1].plot(ax=axes[0], x="s1", cbar_kwargs={"label": None})
axes[0].set_title("One true temperature field")
for ax, (source, estimate) in zip(axes[1:3], estimates.items(), strict=True):
    squares = (estimate - truth).sel(field="temperature") ** 2
    np.sqrt(squares.mean(["experiment", "time"])).plot(
        ax=ax, x="s1", vmin=0, vmax=4, cbar_kwargs={"label": None}
    )
    ax.set_title(f"RMS error, {source}'s ROM")
    (mean_norm(estimate - truth) / mean_norm(truth)).plot(ax=axes[3], marker="o", label=source)
axes[3].set(title="Relative error", ylabel=None, ylim=0)
axes[3].legend()
figure.savefig("quickstart.png", dpi=100)
print(f"Saved {Path('quickstart.png').resolve()}")
