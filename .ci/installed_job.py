"""A small main job, for an installed copy of the package."""

import sys
from pathlib import Path

import numpy as np

import ppl_rom
from ppl_rom.models import rayleigh_benard

for module in (ppl_rom, rayleigh_benard):
    assert Path(module.__file__).is_relative_to(sys.prefix), f"{module} is not the installed copy"
assert Path(ppl_rom.__file__).with_name("py.typed").exists()

problem = rayleigh_benard.setup("iv")
records = problem.simulate(experiments=3)
idata = ppl_rom.sample(problem.model, records, draws=25, progress=False)
ppl_rom.build_rom(idata, rank=15).save("rom.nc")

future = records.x.isel(time=slice(1, None))
forecast = ppl_rom.load_rom("rom.nc").predict(records.x.isel(time=0), steps=4)
error = np.linalg.norm(forecast - future) / np.linalg.norm(future)
print(f"Relative error of the forecast: {error:.3f}")
assert error < 0.1
