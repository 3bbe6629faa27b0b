"""A population that spreads, grows at a saturating rate and dies, on the periodic unit square.

    ∂u/∂t = 0.001 Δu + r u / (1 + u) - u / 2

with r uniform on [1, 2], by the five-point Laplacian and Euler steps. The growth term is no polynomial, so a
fast Galerkin model interpolates it. The logarithm of the first state is a sum of 8 plane waves with
amplitudes of sd 0.5. The prior allows all of them, but the true system uses four. An 8 x 8 grid of sensors
reads u, with noise of sd 0.05.
"""

from dataclasses import dataclass
from functools import cached_property
from math import ceil

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr
from numpyro.contrib.control_flow import scan

from ppl_rom import right_hand_side
from ppl_rom.types import Array

WAVE_VECTORS = ((1, 0), (0, 1), (1, 1), (2, -1))  # each gives two modes: a sine, then a cosine
N_MODES = 2 * len(WAVE_VECTORS)
TRUE_MODES = (0, 3, 4, 7)
AMPLITUDE_SD = 0.5
DIFFUSIVITY = 0.001
GROWTH_RANGE = (1.0, 2.0)
INTERVAL = 0.1  # between snapshots
SENSORS_PER_SIDE = 8
NOISE = 0.05


@dataclass(frozen=True)
class ReactionDiffusion:
    """The population on `grid`² cells: `model` has the rough prior, and `simulate` is the true system."""

    grid: int = 64
    experiments: int = 20
    length: int = 25

    def __post_init__(self) -> None:
        if self.grid < SENSORS_PER_SIDE or self.grid % SENSORS_PER_SIDE:
            raise ValueError(f"grid must be a positive multiple of {SENSORS_PER_SIDE}, not {self.grid}.")

    def model(self, y: Array | None = None, length: int | None = None) -> None:
        """The NumPyro program for one experiment. `y` has dims (time, sensor_s1, sensor_s2)."""
        amplitudes = numpyro.sample("amplitudes", dist.Normal(0, AMPLITUDE_SD).expand([N_MODES]).to_event(1))
        r = numpyro.sample("r", dist.Uniform(*GROWTH_RANGE))

        def step(x: Array, y_t: Array) -> tuple[Array, None]:
            numpyro.deterministic("x", x)
            numpyro.sample("y", dist.Normal(self.observe(x), NOISE).to_event(2), obs=y_t)
            return self.advance(x, r), None

        first = jnp.exp(jnp.tensordot(amplitudes, self.modes, 1))
        scan(step, first, y, length=(length or self.length) if y is None else None)

    def simulate(self, seed: int = 0, experiments: int | None = None) -> xr.Dataset:
        """Make records `y` in NumPy, and return them beside the true `x` and parameters."""
        rng, number = np.random.default_rng(seed), self.experiments if experiments is None else experiments
        amplitudes = np.zeros((number, N_MODES))
        amplitudes[:, TRUE_MODES] = AMPLITUDE_SD * rng.standard_normal((number, len(TRUE_MODES)))
        r = rng.uniform(*GROWTH_RANGE, number)
        states = [u := np.exp(np.tensordot(amplitudes, self.modes, 1))]
        for _ in range(self.length - 1):
            for _ in range(self.sub_steps):
                u = self._euler(u, r[:, None, None])
            states.append(u)
        x = np.stack(states, axis=1)
        y = self.observe(x)
        cells, sensors = (np.arange(side) / side for side in (self.grid, SENSORS_PER_SIDE))
        return xr.Dataset(
            {
                "y": (
                    ("experiment", "time", "sensor_s1", "sensor_s2"),
                    y + NOISE * rng.standard_normal(y.shape),
                ),
                "x": (("experiment", "time", "s1", "s2"), x),
                "amplitudes": (("experiment", "start_mode"), amplitudes),
                "r": ("experiment", r),
            },
            coords={
                "experiment": np.arange(number),
                "time": INTERVAL * np.arange(self.length),
                "s1": cells,
                "s2": cells,
                "sensor_s1": sensors,
                "sensor_s2": sensors,
                "start_mode": np.arange(N_MODES),
            },
        )

    def observe(self, x: Array) -> Array:
        """Read the state x (..., s1, s2) at the sensors, without noise."""
        stride = self.grid // SENSORS_PER_SIDE
        return x[..., ::stride, ::stride]

    def advance(self, x: Array, r: Array) -> jax.Array:
        """Integrate from the snapshot x to the next one, in JAX."""
        return jax.lax.fori_loop(0, self.sub_steps, lambda _, u: self._euler(u, r), x)

    def rate(self, u: Array, r: Array) -> Array:
        """The right-hand side ∂u/∂t, at the growth rate r."""
        around = sum(u.__array_namespace__().roll(u, by, axis) for by in (-1, 1) for axis in (-2, -1))
        laplacian = around - 4 * u
        spread = DIFFUSIVITY * self.grid**2 * laplacian
        growth = r * u / (1 + u)
        return spread + growth - u / 2

    @cached_property
    def modes(self) -> np.ndarray:
        """The plane waves that make up the first state's logarithm, with dims (mode, s1, s2)."""
        angle = 2 * np.pi * np.arange(self.grid) / self.grid
        phases = [i * angle[:, None] + j * angle for i, j in WAVE_VECTORS]
        return np.array([wave(phase) for phase in phases for wave in (np.sin, np.cos)])

    @property
    def sub_steps(self) -> int:
        """The Euler steps between snapshots: at least 5, each within 0.9 of the longest stable step."""
        return max(5, ceil(INTERVAL * 4 * DIFFUSIVITY * self.grid**2 / 0.9))

    def _euler(self, u: Array, r: Array) -> Array:
        return u + INTERVAL / self.sub_steps * right_hand_side(self.rate)(u, r)
