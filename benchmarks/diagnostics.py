"""Does `compare_roms` on held-out readings rank ROMs as the truth does? On convection, in about a minute.

python benchmarks/diagnostics.py [--quick]
"""

import sys
import time

import pandas as pd
from scipy.stats import spearmanr

import ppl_rom
from ppl_rom.models import rayleigh_benard

quick = "--quick" in sys.argv
for name in ["iv"] if quick else ["iv", "v"]:
    problem = rayleigh_benard.setup(name)
    idata = ppl_rom.sample(problem.model, problem.simulate(seed=0), draws=25, prior_draws=40, progress=False)
    options = {"model": problem.model, "ranks": [4, 8, 12, 15, 20], "horizon": 2, "progress": False}
    tests = {"observations": None, "trajectories": "trajectories", "truth": problem.simulate(1, 40)}
    errors = {}
    for label, on in tests.items():
        start = time.process_time()
        result = ppl_rom.compare_roms(idata, on=on, folds=2 if quick else 5, **options)
        errors[label] = result["error"].to_series()
        print(f"setup {name}, on {label}: {time.process_time() - start:.0f} CPU seconds")
    table = pd.DataFrame(errors)
    print(table.round(4).to_string())
    for label in ("observations", "trajectories"):
        correlation, chosen = spearmanr(table[label], table["truth"])[0], table[label].idxmin()
        regret = table["truth"][chosen] / table["truth"].min()
        print(f"on {label}: rank correlation {correlation:.2f}; picks {chosen}, {regret:.2f}x the best error")
