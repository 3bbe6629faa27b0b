"""Learn a volatility model's parameters online and exactly, then fit a linear model to its hidden path.

With no argument it runs on simulated returns. Or give it a CSV file with a row for each trading day, and the
columns `date` (year-month-day) and `return_pct` (in per cent, about a mean of zero).
"""

import sys

import pandas as pd

import ppl_rom
from ppl_rom.models import stochastic_volatility

if len(sys.argv) > 1:
    layout = {"sep": None, "engine": "python", "skipinitialspace": True, "encoding": "utf-8-sig"}
    records = pd.read_csv(sys.argv[1], parse_dates=["date"], date_format="ISO8601", **layout)
else:
    records = stochastic_volatility.simulate(seed=0, phi=0.975, sigma=0.16, beta=0.65).rename(y="return_pct")


def model(return_pct):
    stochastic_volatility.model(return_pct)


# Each row is a step: no time passes at weekends and on holidays.
online = ppl_rom.Assimilator(model, time_step="row")
online.extend(records)
idata = ppl_rom.sample(model, records, time_step="row")

for label, draws in (("online", online.parameters().posterior), ("exact", idata.posterior)):
    figures = (
        f"{name} = {draws[name].mean():.3f} ± {draws[name].std():.3f}" for name in ("phi", "sigma", "beta")
    )
    print(f"{label}:", ", ".join(figures))

# The log variance follows a linear law, which dynamic mode decomposition should find from the draws alone.
rom = ppl_rom.build_rom(idata, var_names="h", rank=1, center=True)
low, high = (rom.predict(start, steps=1).item() for start in (-1.0, 0.0))
print(f"The reduced model's persistence is {high - low:.3f}.")
