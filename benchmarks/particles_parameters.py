"""Two ways to learn static parameters, on a local level with both noise levels unknown: ESS per CPU second.

Particle Metropolis-Hastings gets every advantage: its chains start at posterior draws, its steps have the
posterior's covariance, and it draws no paths.
"""

import time

import numpy as np

import ppl_rom
from ppl_rom.diagnostics.chains import worst_ess
from ppl_rom.models import local_level
from ppl_rom.program.flat import Program
from ppl_rom.program.statespace import StateSpace
from ppl_rom.samplers.particles.runs import Filters

CHAINS, STEPS = 32, 300


def metropolis(filters: Filters, draws: np.ndarray, particles: int) -> np.ndarray:
    rng, factor = filters.rng, 2.38 / 2**0.5 * np.linalg.cholesky(np.cov(draws.T))

    def log_density(thetas: np.ndarray) -> np.ndarray:
        return filters.run(thetas, particles).log_evidence - np.square(thetas).sum(axis=1) / 2

    chain = [rng.choice(draws, CHAINS)]
    current = log_density(chain[0])
    for _ in range(STEPS):
        trials = chain[-1] + rng.standard_normal((CHAINS, 2)) @ factor.T
        proposed = log_density(trials)
        accepted = -rng.exponential(size=CHAINS) < proposed - current
        chain.append(np.where(accepted[:, None], trials, chain[-1]))
        current = np.where(accepted, proposed, current)
    return np.stack(chain[1:], axis=1).reshape(-1, 2)


def main() -> None:
    rng, model = np.random.default_rng(0), local_level.model_with_unknown_noise
    data = {"y": rng.normal(1000 + rng.normal(0, 38, 100).cumsum(), 123).astype(np.float32)}
    for seed in range(2):  # the first compiles
        start = time.process_time()
        idata = ppl_rom.sample(model, data, method="smc", seed=seed, progress=False)
    print(f"SMC²: {float(idata.sample_stats.ess) / (time.process_time() - start):.0f}")

    space = StateSpace(Program(model, {}, data), data)
    filters, posterior = Filters(space, space.args(data), rng), idata.posterior
    draws = np.log(
        np.column_stack([posterior.level_sd.values.ravel(), posterior.noise_sd.values.ravel()]) / [50, 100]
    )
    for particles in (64, 128, 256):
        filters.run(draws[:CHAINS], particles)
        start = time.process_time()
        ess = worst_ess(metropolis(filters, draws, particles), CHAINS)
        print(
            f"particle Metropolis-Hastings, {particles} particles: {ess / (time.process_time() - start):.0f}"
        )


if __name__ == "__main__":
    main()
