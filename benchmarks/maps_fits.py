"""Time `fit_map` on the gallery's posteriors, and judge each map on new points.

    python benchmarks/maps_fits.py [problem ...]

Figures are medians over five seeds, in float64 on one BLAS thread, with the target already compiled. The
Laplace fit isn't in the time. The posteriordb problems need that data in ../shared/data.
"""

import sys
import time

import numpy as np
import numpyro
from samplers import load
from threadpoolctl import threadpool_limits

from ppl_rom.program.flat import Program
from ppl_rom.transport import GaussianMap, fit_map, laplace_fits, log_weights
from ppl_rom.transport.quality import Quality

PROBLEMS = ["banana_density", "lynx_hare", "cox", "eight_schools", "garch"]


def acceptance(log_weights):
    """Of independence Metropolis: E[min(w, w')] / E[w] over pairs of proposals."""
    weights = np.sort(np.exp(log_weights - log_weights.max()))
    return 2 * weights @ np.arange(len(weights))[::-1] / (weights.sum() * (len(weights) - 1))


def measure(problem):
    model, experiments = load(problem)
    data = experiments(0)[0]
    target, rng = Program(model, {}, data).target(data), np.random.default_rng(100)
    start = laplace_fits(target, rng.standard_normal((8, target.dim)) / 2)[0].gaussian
    x = rng.standard_normal((20_000 if target.dim < 100 else 2000, target.dim))
    laplace = Quality.of(log_weights(GaussianMap(start), target, x)).diagnostic
    fit_map(target, start)
    rows = []
    for seed in range(5):
        began = time.perf_counter()
        fit = fit_map(target, start, seed=seed)
        seconds = time.perf_counter() - began
        weights = log_weights(fit.map, target, x)
        rows.append([seconds, fit.evaluations, Quality.of(weights).diagnostic, acceptance(weights)])
    seconds, evaluations, diagnostic, accepted = np.median(rows, axis=0)
    return (
        f"| {problem} | {target.dim:,} | {seconds:.3f} | {evaluations:,.0f} | {laplace:,.2f} "
        f"| {diagnostic:.2g} | {np.max(rows, axis=0)[2]:.2g} | {accepted:.0%} |"
    )


if __name__ == "__main__":
    numpyro.enable_x64()
    print("| problem | dim | fit, s | evaluations | ½ Var, Laplace | ½ Var, map | worst seed | accepted |")
    print("|---" * 8 + "|")
    with threadpool_limits(1, "blas"):
        for problem in sys.argv[1:] or PROBLEMS:
            print(measure(problem), flush=True)
