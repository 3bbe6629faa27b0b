"""Noisy linear dynamics, whose exact posterior and evidence a Kalman smoother gives.

x₀ ~ N(m, P),    xₜ ~ N(A xₜ₋₁, Q),    yₜ ~ N(H xₜ, R),    t = 1 … T
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr
from jax.typing import ArrayLike
from numpyro.contrib.control_flow import scan


class Kalman(NamedTuple):
    """Exact moments. Means have shape (T, n) and covariances (T, n, n), for x₁ … x_T."""

    filtered_mean: np.ndarray
    filtered_cov: np.ndarray
    smoothed_mean: np.ndarray
    smoothed_cov: np.ndarray
    x0_mean: np.ndarray  # of x₀ given all the data
    x0_cov: np.ndarray
    log_evidence: float


@dataclass(frozen=True, eq=False)
class LinearGaussian:
    """A linear system with n states and m sensors."""

    transition: np.ndarray  # A (n, n)
    transition_cov: np.ndarray  # Q (n, n)
    sensors: np.ndarray  # H (m, n)
    noise_cov: np.ndarray  # R (m, m)
    x0_mean: np.ndarray  # m (n,)
    x0_cov: np.ndarray  # P (n, n)

    def model(self, y: ArrayLike | None = None, length: int | None = None) -> None:
        """The program for one experiment. `y` has dims (time, sensor); without it, give `length`."""

        def step(previous: jax.Array, y_t: jax.Array | None) -> tuple[ArrayLike, None]:
            x = numpyro.sample("x", _gaussian(self.transition @ previous, self.transition_cov))
            numpyro.sample("y", _gaussian(self.sensors @ x, self.noise_cov), obs=y_t)
            return x, None

        scan(step, numpyro.sample("x0", _gaussian(self.x0_mean, self.x0_cov)), y, length=length)

    def simulate(
        self, seed: int = 0, experiments: int = 1, length: int = 20, missing: float = 0.2
    ) -> xr.Dataset:
        """Records `y`, each reading NaN with probability `missing`, beside the true `x0` and `x`."""
        rng = np.random.default_rng(seed)

        def noise(cov: np.ndarray, *shape: int) -> np.ndarray:
            return rng.standard_normal((experiments, *shape, len(cov))) @ np.linalg.cholesky(cov).T

        states = [self.x0_mean + noise(self.x0_cov)]
        for _ in range(length):
            states.append(states[-1] @ self.transition.T + noise(self.transition_cov))
        x = np.stack(states[1:], axis=1)
        y = x @ self.sensors.T + noise(self.noise_cov, length)
        y[rng.random(y.shape) < missing] = np.nan
        records = xr.Dataset(
            {
                "y": (("experiment", "time", "sensor"), y),
                "x0": (("experiment", "state"), states[0]),
                "x": (("experiment", "time", "state"), x),
            }
        )
        return records.assign_coords({dim: np.arange(size) for dim, size in records.sizes.items()})

    def kalman(self, y: ArrayLike) -> Kalman:
        """Filter and smooth one experiment's `y` (time, sensor), skipping NaN. In float64."""
        y = np.asarray(y, np.float64)
        if y.ndim != 2 or y.shape[1] != len(self.sensors):
            raise ValueError(f"y has shape {y.shape}, but one experiment has (time, {len(self.sensors)}).")
        means, covs, log_evidence = [self.x0_mean], [self.x0_cov], 0.0
        for y_t in y:
            mean, cov = self._forecast(means[-1], covs[-1])
            seen = ~np.isnan(y_t)
            sensors = self.sensors[seen]
            residual = y_t[seen] - sensors @ mean
            residual_cov = sensors @ cov @ sensors.T + self.noise_cov[np.ix_(seen, seen)]
            gain = np.linalg.solve(residual_cov, sensors @ cov).T
            means.append(mean + gain @ residual)
            covs.append(cov - gain @ residual_cov @ gain.T)
            log_evidence -= residual @ np.linalg.solve(residual_cov, residual) / 2
            log_evidence -= np.linalg.slogdet(2 * np.pi * residual_cov).logabsdet / 2

        smoothed_mean, smoothed_cov = np.array(means, np.float64), np.array(covs, np.float64)
        for t in reversed(range(len(y))):
            mean, cov = self._forecast(means[t], covs[t])
            gain = np.linalg.solve(cov, self.transition @ covs[t]).T
            smoothed_mean[t] += gain @ (smoothed_mean[t + 1] - mean)
            smoothed_cov[t] += gain @ (smoothed_cov[t + 1] - cov) @ gain.T
        return Kalman(
            filtered_mean=np.array(means[1:]),
            filtered_cov=np.array(covs[1:]),
            smoothed_mean=smoothed_mean[1:],
            smoothed_cov=smoothed_cov[1:],
            x0_mean=smoothed_mean[0],
            x0_cov=smoothed_cov[0],
            log_evidence=float(log_evidence),
        )

    def _forecast(self, mean: np.ndarray, cov: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.transition @ mean, self.transition @ cov @ self.transition.T + self.transition_cov


def random_system(
    states: int = 3,
    sensors: int = 2,
    *,
    process_noise: float = 0.3,
    noise: float = 0.5,
    correlation: float = 0.0,
    seed: int = 0,
) -> LinearGaussian:
    """A damped rotation seen by random sensors. Noises are sds; `correlation` links adjacent sensors."""
    rng = np.random.default_rng(seed)
    rotation, _ = np.linalg.qr(rng.standard_normal((states, states)))
    distance = np.abs(np.subtract.outer(np.arange(sensors), np.arange(sensors)))
    return LinearGaussian(
        transition=rotation * np.linspace(0.95, 0.7, states),
        transition_cov=process_noise**2 * np.eye(states),
        sensors=rng.standard_normal((sensors, states)) / np.sqrt(states),
        noise_cov=noise**2 * correlation**distance,
        x0_mean=rng.standard_normal(states),
        x0_cov=np.eye(states),
    )


def _gaussian(mean: ArrayLike, cov: np.ndarray) -> dist.Distribution:
    """Make N(mean, cov), from independent normals if the covariance is diagonal, which is far cheaper."""
    variances = np.diag(cov)
    if np.array_equal(cov, np.diag(variances)):
        return dist.Normal(mean, np.sqrt(variances)).to_event(1)
    return dist.MultivariateNormal(mean, scale_tril=np.linalg.cholesky(cov))
