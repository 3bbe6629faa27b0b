"""Counts whose rate switches between hidden regimes. The forward-backward recursion is exact for it.

k₀ ~ Categorical(p),    kₜ ~ Categorical(A[kₜ₋₁]),    yₜ ~ Poisson(λ[kₜ])
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr
from jax.typing import ArrayLike
from numpyro.contrib.control_flow import scan
from scipy import stats


class Exact(NamedTuple):
    """The exact probabilities (time, regime) given the counts so far and given all, and the evidence."""

    filtered: np.ndarray
    smoothed: np.ndarray
    log_evidence: float


@dataclass(frozen=True, eq=False)
class HiddenMarkov:
    """A hidden Markov chain of regimes with Poisson counts: its program, simulator and exact answer."""

    first: np.ndarray  # p
    transition: np.ndarray  # A, whose rows sum to one
    rates: np.ndarray  # λ

    def model(self, y: ArrayLike | None = None, length: int | None = None) -> None:
        """The NumPyro program. `y` (time) holds the counts; without it, give `length`."""

        def step(previous: jax.Array, y_t: jax.Array | None) -> tuple[ArrayLike, None]:
            k = numpyro.sample("k", dist.Categorical(jnp.asarray(self.transition)[previous]))
            numpyro.sample("y", dist.Poisson(jnp.asarray(self.rates)[k]), obs=y_t)
            return k, None

        scan(step, numpyro.sample("k0", dist.Categorical(jnp.asarray(self.first))), y, length=length)

    def simulate(self, seed: int = 0, length: int = 50, missing: float = 0.1) -> xr.Dataset:
        """Counts `y`, each NaN with probability `missing`, beside the true `k`."""
        rng, size = np.random.default_rng(seed), len(self.rates)
        k = [rng.choice(size, p=self.first)]
        for _ in range(length):
            k.append(rng.choice(size, p=self.transition[k[-1]]))
        is_missing, rates = rng.random(length) < missing, self.rates[k[1:]]
        y = np.where(is_missing, np.nan, rng.poisson(rates))
        return xr.Dataset({"y": ("time", y), "k": ("time", k[1:])}, {"time": np.arange(length)})

    def exact(self, y: ArrayLike) -> Exact:
        """Filter and smooth `y`, skipping NaN."""
        y = np.asarray(y, np.float64)[:, None]
        beliefs, log_evidence = [self.first], 0.0
        for likelihood in np.where(np.isnan(y), 1, stats.poisson.pmf(y, self.rates)):
            joint = beliefs[-1] @ self.transition * likelihood
            beliefs.append(joint / joint.sum())
            log_evidence += np.log(joint.sum())
        filtered, smoothed = np.array(beliefs[1:]), np.array(beliefs[1:])
        for t in reversed(range(len(y) - 1)):
            smoothed[t] *= self.transition @ (smoothed[t + 1] / (filtered[t] @ self.transition))
        return Exact(filtered, smoothed, float(log_evidence))


def three_regimes() -> HiddenMarkov:
    """A chain of quiet, busy and stormy spells that last about ten steps each."""
    transition = np.array([[0.9, 0.08, 0.02], [0.05, 0.9, 0.05], [0.05, 0.15, 0.8]])
    return HiddenMarkov(np.array([0.6, 0.3, 0.1]), transition, np.array([1.0, 4.0, 9.0]))
