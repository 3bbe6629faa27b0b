"""Delayed acceptance against pCN and "auto", on one experiment of convection setup v at 256 x 128.

python benchmarks/delayed.py [--methods delayed pcn auto] [--quick]

Times are wall seconds on all cores, and ESS is the worst coordinate's. Ours include tuning and compilation.
Both forms of pCN get their compilation, their start, their best step and any Laplace fit free.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro
import xarray as xr
from numpyro.diagnostics import effective_sample_size
from scipy.special import ndtr, ndtri

import ppl_rom
from ppl_rom.data.records import read_data
from ppl_rom.models import rayleigh_benard
from ppl_rom.sampling.binding import read_experiments
from ppl_rom.sampling.sample import sample_prior
from ppl_rom.threads import one_blas_thread, thread_map
from ppl_rom.transport.gaussian import Gaussian
from ppl_rom.transport.modes.laplace import laplace_fits

CHAINS, RANK, ROM_DRAWS = 4, 20, 40
PLAIN_ANGLES, LAPLACE_ANGLES, TRIALS = (0.002, 0.004, 0.008, 0.016), (0.6, 1.0, np.pi / 2), 32
BOUND, LOW, HIGH = rayleigh_benard.MAX_AMPLITUDE, *rayleigh_benard.setup("v").rayleigh_range


def coordinates(draws: xr.Dataset) -> np.ndarray:
    """(..., 61): the latents, made standard normal under the prior."""
    amplitudes, nu = draws["amplitudes"].values, draws["nu"].values[..., None]
    parts = ndtri((amplitudes / BOUND + 1) / 2), draws["stray"].values, ndtri((nu - LOW) / (HIGH - LOW))
    return np.concatenate(parts, axis=-1)


def timed(fn: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return fn(), time.perf_counter() - start


def report(name: str, z: np.ndarray, seconds: float, note: str) -> float:
    """Prints a run of draws (chain, draw, 61), and gives its seconds per effective draw."""
    ess, nu = min(effective_sample_size(z).min(), z[..., 0].size), LOW + (HIGH - LOW) * ndtr(z[..., -1])
    print(f"{name}: {seconds:.1f} s, ESS {ess:.0f}, {seconds / ess:.3f} s per effective draw ({note})")
    print(f"  nu {nu.mean():.0f} ± {nu.std():.0f}; z₁ {z[..., 0].mean():.4f} ± {z[..., 0].std():.4f}")
    return seconds / ess


class CrankNicolson:
    """pCN on the full model about a Gaussian, which is the prior in the plain form."""

    def __init__(self, model: Callable[..., Any], record: xr.Dataset) -> None:
        (experiment,) = read_experiments(model, read_data(model, record, {}, {}))
        target = experiment.target
        terms, args = jax.jit(target.density.log_terms), jax.device_put(target.args)
        self.log_density = lambda z: np.asarray(terms(z, args)).sum()
        fits, self.fitting = timed(lambda: laplace_fits(target, coordinates(record)[None]))  # from the truth
        self.laplace = fits[0].gaussian
        self.log_density(self.laplace.mean)

    def chains(self, frame: Gaussian, angle: float, steps: int) -> np.ndarray:
        def run(seed: int) -> list[np.ndarray]:
            rng = np.random.default_rng(seed)
            path = [self.laplace(rng.standard_normal(frame.dim))]
            ratio = self.log_density(path[0]) - frame.log_prob(path[0])
            for _ in range(steps):
                z = frame(
                    np.cos(angle) * frame.inv(path[-1]) + np.sin(angle) * rng.standard_normal(frame.dim)
                )
                proposed = self.log_density(z) - frame.log_prob(z)
                accept = -rng.standard_exponential() < proposed - ratio
                path.append(z if accept else path[-1])
                ratio = proposed if accept else ratio
            return path[1:]

        with one_blas_thread():
            return np.array(thread_map(run, range(CHAINS)))

    def best_angle(self, frame: Gaussian, angles: tuple[float, ...], steps: int) -> tuple[float, float]:
        """By the median coordinate's mean squared jump, in posterior variances; and that jump."""
        variances = np.square(self.laplace.stretch(np.eye(frame.dim))).sum(axis=0)
        runs = [self.chains(frame, angle, steps) for angle in angles]
        jumps = [np.median(np.square(np.diff(z, axis=1)).mean(axis=(0, 1)) / variances) for z in runs]
        return angles[np.argmax(jumps)], max(jumps)


def run_pcn(model: Callable[..., Any], record: xr.Dataset, draws: int) -> tuple[np.ndarray, dict[str, float]]:
    pcn = CrankNicolson(model, record)
    angle, _ = pcn.best_angle(pcn.laplace, LAPLACE_ANGLES, TRIALS // 2)
    z, seconds = timed(lambda: pcn.chains(pcn.laplace, angle, draws))
    costs = {
        "Laplace pCN": report(
            "Laplace pCN", z, seconds, f"angle {angle:.2f}; the fit took {pcn.fitting:.1f} s more"
        )
    }
    # Plain pCN would take days to show its ESS. A reversible chain with lag-1 correlation r has at most
    # (1 - r) / (1 + r) a step, and a mean squared jump of 2 (1 - r), so this bound is in its favour.
    angle, jump = pcn.best_angle(Gaussian.standard(np.zeros(z.shape[-1])), PLAIN_ANGLES, TRIALS)
    costs["pCN"] = seconds / z[..., 0].size * (4 - jump) / jump
    print(f"pCN: at least {costs['pCN']:.0f} s per effective draw (angle {angle})")
    return z, costs


def compare(name: str, first: np.ndarray, second: np.ndarray) -> None:
    errors = np.sqrt(sum(z.var(axis=(0, 1)) / effective_sample_size(z) for z in (first, second)))
    gaps = np.abs(first.mean(axis=(0, 1)) - second.mean(axis=(0, 1))) / errors
    ratios = first.std(axis=(0, 1)) / second.std(axis=(0, 1))
    print(
        f"Against {name}: the 61 means differ by at most {gaps.max():.1f} standard errors, and the sds by "
        f"factors of {ratios.min():.2f} to {ratios.max():.2f}"
    )


def main() -> None:
    methods = ["delayed", "pcn", "auto"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--quick", action="store_true", help="a 64 x 32 grid, and fewer draws")
    arguments = parser.parse_args()
    numpyro.enable_x64()
    problem, draws = rayleigh_benard.setup("v", (64, 32) if arguments.quick else (256, 128)), 250
    record = problem.simulate(seed=0, experiments=1).isel(experiment=0, drop=True)
    options = {"chains": CHAINS, "draws": draws // 2 if arguments.quick else draws, "progress": False}
    model = problem.model

    runs, costs = {}, {}
    if "delayed" in arguments.methods:
        prior, drawing = timed(lambda: sample_prior(problem.model, record, draws=ROM_DRAWS))
        rom, building = timed(
            lambda: ppl_rom.build_rom(prior, source="prior", model=problem.model, rank=RANK)
        )
        print(f"The ROM: {drawing:.1f} s for {ROM_DRAWS} prior draws, and {building:.1f} s to build")
        idata, seconds = timed(lambda: ppl_rom.delayed_acceptance(model, record, rom=rom, **options))
        ours, note = coordinates(idata.posterior), f"{float(idata.sample_stats.acceptance_rate):.0%} accepted"
        cost = report("delayed acceptance", ours, seconds, note)
    if "pcn" in arguments.methods:
        runs["Laplace pCN"], costs = run_pcn(model, record, options["draws"])
    if "auto" in arguments.methods:
        idata, elapsed = timed(lambda: ppl_rom.sample(model, record, **options))
        runs["auto"] = coordinates(idata.posterior)
        costs["auto"] = report("auto", runs["auto"], elapsed, idata.sample_stats["method"].item())
    if "delayed" in arguments.methods:
        with_rom = cost * (seconds + drawing + building) / seconds
        for name, other in costs.items():
            print(
                f"Speed-up over {name}: {other / cost:,.1f}x, or {other / with_rom:,.1f}x with the ROM's cost"
            )
        for name, z in runs.items():
            compare(name, ours, z)


if __name__ == "__main__":
    main()
