"""Learn a volatility model's parameters online and exactly, then fit a linear model to its hidden path."""

import ppl_rom
from ppl_rom.models import stochastic_volatility

records = stochastic_volatility.simulate(seed=0, phi=0.975, sigma=0.16, beta=0.65)

online = ppl_rom.Assimilator(stochastic_volatility.model)
online.extend(records)
idata = ppl_rom.sample(stochastic_volatility.model, records, method="transport")

for label, draws in (("online", online.parameters().posterior), ("exact", idata.posterior)):
    figures = (
        f"{name} = {draws[name].mean():.3f} ± {draws[name].std():.3f}" for name in ("phi", "sigma", "beta")
    )
    print(f"{label}:", ", ".join(figures))

# The log variance follows a linear law, which dynamic mode decomposition should find from the draws alone.
rom = ppl_rom.build_rom(idata, var_names="h", rank=1, center=True)
low, high = (rom.predict(start, steps=1).item() for start in (-1.0, 0.0))
print(f"The reduced model's persistence is {high - low:.3f}.")
