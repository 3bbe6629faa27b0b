"""A small main job, for an installed copy of the package. With the `scale` extra, it goes through a store."""

import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import ppl_rom
from ppl_rom.models import rayleigh_benard

for module in (ppl_rom, rayleigh_benard):
    assert Path(module.__file__).is_relative_to(sys.prefix), f"{module} is not the installed copy"
assert Path(ppl_rom.__file__).with_name("py.typed").exists()

problem = rayleigh_benard.setup("iv")
records = problem.simulate(experiments=3)
store = "draws.zarr" if find_spec("zarr") else None
idata = ppl_rom.sample(problem.model, records, draws=25, store=store, progress=False)
assert idata["sample_stats"]["reliable"].all()
idata.to_netcdf("draws.nc")

future = records.x.isel(time=slice(1, None))
for draws in (store or idata, "draws.nc"):
    ppl_rom.build_rom(draws, rank=15).save("rom.nc")
    forecast = ppl_rom.load_rom("rom.nc").predict(records.x.isel(time=0), steps=4)
    error = np.linalg.norm(forecast - future) / np.linalg.norm(future)
    print(f"Relative error of the forecast: {error:.3f}")
    assert error < 0.1
