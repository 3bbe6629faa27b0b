"""From sparse readings of a chaotic system to a reduced model of it.

    python examples/lorenz.py [lorenz63 | lorenz96 | model_two]

The readings are assimilated as they arrive, and the smoothed paths then train the reduced model.
"""

import sys

import numpy as np

import ppl_rom
from ppl_rom.models import lorenz

RANKS = {"lorenz63": 3, "lorenz96": 38, "model_two": 20}  # Lorenz-96 has no few leading modes

name = sys.argv[1] if sys.argv[1:] else "model_two"
problem = getattr(lorenz, name)()
records = problem.simulate(seed=0)


def rmse(estimate, truth):
    return float(np.sqrt(((estimate - truth) ** 2).mean()))


def mean(idata):
    return idata.posterior["x"].mean(["chain", "draw"])


online = ppl_rom.Assimilator(problem.model, constants=records)  # takes `guess` and `y0`, which have no time
for t in range(records.sizes["time"]):
    online.update(records.isel(time=t))
paths = online.smoothed(draws=100)
print(f"log evidence: {online.log_evidence:.1f}")
print(f"RMSE of the filter:   {rmse(mean(online.filtered(100, history=True)), records.x):.2f}")
print(f"RMSE of the smoother: {rmse(mean(paths), records.x):.2f}")

# The test: a true trajectory that the reduced model hasn't seen, from every tenth state to the next reading.
rom = ppl_rom.build_rom(paths, model=problem.model, rank=RANKS[name])
truth = problem.simulate(seed=1).x.values
starts, later = truth[: -problem.interval : 10], truth[problem.interval :: 10]
predicted = rom.predict(starts, steps=problem.interval).isel(time=-1).values
print(f"RMSE of the rank-{rom.rank} model after {problem.interval} steps: {rmse(predicted, later):.2f}")
print(f"RMSE of assuming no change: {rmse(starts, later):.2f}")
