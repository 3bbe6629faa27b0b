"""The time of ``method="auto"`` over that of the best method named by hand, on the gallery.

    python benchmarks/auto.py [model ...]

Each run is a first call in a new process, repeated with more draws until its worst ESS is 200. A named method
is stopped once it has taken longer than "auto", since it can't then be the better one.
"""

import json
import os
import subprocess
import sys
import threading
import time
import warnings

import arviz  # noqa: F401  (imports aren't timed)
from samplers import load

from ppl_rom import sample
from ppl_rom.models import (
    growth,
    hidden_markov,
    linear_gaussian,
    local_level,
    lorenz,
    sea_surface,
    stochastic_volatility,
)

WANTED, FIRST_DRAWS = 200, 125


def system(made):
    return made.model, made.simulate(0)


def posterior(name):
    model, experiments = load(name)
    return model, experiments(0) if experiments(0)[0] else None


def nile_like():
    import jax
    from numpyro.infer import Predictive

    return local_level.model, {
        "y": Predictive(local_level.model, num_samples=1)(jax.random.key(0), length=100)["y"][0]
    }


GALLERY = {
    "convection": lambda: posterior("convection"),
    "sea_surface": lambda: ((problem := sea_surface.load()).model, problem.records),
    "linear_gaussian": lambda: system(linear_gaussian.random_system()),
    "local_level": nile_like,
    "growth": lambda: system(growth),
    "hidden_markov": lambda: system(hidden_markov.three_regimes()),
    "stochastic_volatility": lambda: system(stochastic_volatility),
    "lorenz63": lambda: system(lorenz.lorenz63()),
    "lorenz96": lambda: system(lorenz.lorenz96()),
    "model_two": lambda: system(lorenz.model_two()),
    **{
        name: lambda name=name: posterior(name)
        for name in ("banana", "lynx_hare", "eight_schools", "garch", "cox")
    },
}


def measure(name, method, draws, limit):
    model, data = GALLERY[name]()
    warnings.simplefilter("error", UserWarning)  # draws that are called unreliable don't count
    alarm = threading.Timer(limit, os._exit, [1])
    alarm.start()
    began = time.perf_counter()
    try:
        idata = sample(model, data, method=method, draws=draws, progress=False)
        print(
            json.dumps(
                [
                    time.perf_counter() - began,
                    float(idata.sample_stats["ess"].min()),
                    idata.posterior.attrs["method"],
                ]
            )
        )
    finally:
        alarm.cancel()


def reach(name, method, limit):
    """The seconds of the first run that reaches the ESS, and the method that it started with."""
    draws = FIRST_DRAWS
    while True:
        command = [sys.executable, __file__, "--measure", name, method, str(draws), str(limit)]
        run = subprocess.run(command, capture_output=True, check=False)
        if run.returncode:
            return float("inf"), method
        seconds, ess, first = json.loads(run.stdout)
        if ess >= WANTED:
            return seconds, first
        draws = int(draws * min(1.5 * WANTED / ess, 8))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(sys.argv[2], sys.argv[3], int(sys.argv[4]), float(sys.argv[5]))
    else:
        for name in sys.argv[1:] or GALLERY:
            seconds, first = reach(name, "auto", 300)
            best = min(reach(name, method, min(seconds, 300)) for method in ("smc", "transport", "nuts"))
            verdict = (
                f"{best[1]} {best[0]:.1f} s, ratio {seconds / best[0]:.2f}"
                if best[0] < seconds
                else "none was faster"
            )
            print(f"{name}: auto ({first}) {seconds:.1f} s; {verdict}", flush=True)
