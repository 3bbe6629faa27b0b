"""Does `compare_roms` on held-out data rank ROMs as the truth does? On convection, in about a minute.

python benchmarks/diagnostics.py [observations | trajectories] [--quick]
"""

import sys
import time

import pandas as pd
from scipy.stats import spearmanr

import ppl_rom
from ppl_rom.models import rayleigh_benard

on = "trajectories" if "trajectories" in sys.argv else "observations"
problem = rayleigh_benard.setup("iv")
idata = ppl_rom.sample(problem.model, problem.simulate(seed=0), draws=25, prior_draws=40, progress=False)
options = {"model": problem.model, "ranks": [4, 8, 12, 15, 20], "horizon": 2, "progress": False}
if "--quick" in sys.argv:
    options |= {"methods": "dmd", "folds": 2}

start = time.process_time()
held_out = ppl_rom.compare_roms(idata, on=on, **options)["error"].to_series()
print(f"On {on}: {time.process_time() - start:.0f} CPU seconds for {len(held_out)} ROMs")
truth = ppl_rom.compare_roms(idata, on=problem.simulate(1, 40), **options)["error"].to_series()
print(pd.DataFrame({on: held_out, "truth": truth}).round(4).to_string())
print(f"Rank correlation: {spearmanr(held_out, truth)[0]:.2f}")
print(f"True error of its choice: {truth[held_out.idxmin()]:.3f}; of the best: {truth.min():.3f}")
