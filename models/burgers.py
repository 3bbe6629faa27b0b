"""Burgers' equation on the periodic unit interval, with an unknown viscosity: smooth waves that steepen.

    ∂u/∂t = -u ∂u/∂s + ν ∂²u/∂s²

by centred differences, to t = 0.5 in 25 snapshots. The first state is a sum of 8 modes: sin(2πj s) and
cos(2πj s) for j = 1…4, with amplitudes of sd 1/j. The prior allows all of them, but the true system uses
only the sines. 16 evenly spaced sensors read u, with noise of sd 0.05.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr
from numpyro.contrib.control_flow import scan

from ppl_rom import right_hand_side
from ppl_rom.types import Array

WAVENUMBERS = np.repeat(np.arange(1, 5), 2)  # of the modes: a sine, then a cosine
TRUE_MODES = (0, 2, 4, 6)
VISCOSITY_RANGE = (0.01, 0.05)
INTERVAL = 0.5 / 24  # between snapshots
SENSORS = 16
NOISE = 0.05


@dataclass(frozen=True)
class Burgers:
    """Burgers' equation on `grid` cells: `model` has the rough prior, and `simulate` is the true system."""

    grid: int = 512
    experiments: int = 20
    length: int = 25

    def __post_init__(self) -> None:
        if self.grid < 4 * SENSORS or self.grid % SENSORS:
            raise ValueError(
                f"grid must be a multiple of {SENSORS}, at least {4 * SENSORS}; not {self.grid}."
            )

    def model(self, y: Array | None = None, length: int | None = None) -> None:
        """The NumPyro program for one experiment. `y` has dims (time, sensor); without it, give `length`."""
        self._program(1 / WAVENUMBERS, y, length)

    def learnable_model(self, y: Array | None = None, length: int | None = None) -> None:
        """`model` with the amplitudes' sds as parameters, for `learn_prior`."""
        scales = numpyro.param("amplitude_scales", 1 / WAVENUMBERS, constraint=dist.constraints.positive)
        self._program(scales, y, length)

    def _program(self, scales: Array, y: Array | None, length: int | None) -> None:
        amplitudes = numpyro.sample("amplitudes", dist.Normal(0, scales).to_event(1))
        nu = numpyro.sample("nu", dist.Uniform(*VISCOSITY_RANGE))

        def step(x: Array, y_t: Array) -> tuple[Array, None]:
            numpyro.deterministic("x", x)
            numpyro.sample("y", dist.Normal(self.observe(x), NOISE).to_event(1), obs=y_t)
            return self.advance(x, nu), None

        scan(step, amplitudes @ self.modes, y, length=(length or self.length) if y is None else None)

    def simulate(self, seed: int = 0, experiments: int | None = None) -> xr.Dataset:
        """Make records `y` in NumPy, and return them beside the true `x` and parameters."""
        rng, number = np.random.default_rng(seed), self.experiments if experiments is None else experiments
        amplitudes = rng.standard_normal((number, len(WAVENUMBERS))) / WAVENUMBERS
        amplitudes *= np.isin(np.arange(len(WAVENUMBERS)), TRUE_MODES)
        nu = rng.uniform(*VISCOSITY_RANGE, number)
        states = [u := amplitudes @ self.modes]
        for _ in range(self.length - 1):
            for _ in range(self.sub_steps):
                u = self._sub_step(u, nu[:, None])
            states.append(u)
        x = np.stack(states, axis=1)
        y = self.observe(x)
        return xr.Dataset(
            {
                "y": (("experiment", "time", "sensor"), y + NOISE * rng.standard_normal(y.shape)),
                "x": (("experiment", "time", "s"), x),
                "amplitudes": (("experiment", "start_mode"), amplitudes),
                "nu": ("experiment", nu),
            },
            coords={
                "experiment": np.arange(number),
                "time": INTERVAL * np.arange(self.length),
                "s": np.arange(self.grid) / self.grid,
                "sensor": np.arange(SENSORS) / SENSORS,
                "start_mode": np.arange(len(WAVENUMBERS)),
            },
        )

    def observe(self, x: Array) -> Array:
        """Read the state x (..., s) at the sensors, without noise."""
        return x[..., :: self.grid // SENSORS]

    def advance(self, x: Array, nu: Array) -> jax.Array:
        """Integrate from the snapshot x to the next one, in JAX."""
        return jax.lax.fori_loop(0, self.sub_steps, lambda _, u: self._sub_step(u, nu), x)

    def rate(self, u: Array, nu: Array) -> Array:
        """The right-hand side ∂u/∂t, with advection in the form that conserves both mass and energy."""
        east, west = (u.__array_namespace__().roll(u, shift, axis=-1) for shift in (-1, 1))
        return nu * self.grid**2 * (east + west - 2 * u) - (east + u + west) * (east - west) * (self.grid / 6)

    @cached_property
    def modes(self) -> np.ndarray:
        """The first state's modes, with dims (mode, s)."""
        phase = 2 * np.pi * WAVENUMBERS[:, None] * np.arange(self.grid) / self.grid
        return np.where(np.arange(len(phase))[:, None] % 2, np.cos(phase), np.sin(phase))

    @property
    def sub_steps(self) -> int:
        return max(8, self.grid // 32)

    @property
    def stages(self) -> int:
        """The fewest stages of the integrator that keep diffusion stable.

        With s stages, one step may be as long as (s² + s - 2) / 4 stable Euler steps.
        """
        euler_steps = INTERVAL / self.sub_steps * 2 * VISCOSITY_RANGE[1] * self.grid**2
        return next(s for s in count(3) if s**2 + s - 2 >= 4.4 * euler_steps)

    def _sub_step(self, u: Array, nu: Array) -> Array:
        rate = right_hand_side(lambda u: self.rate(u, nu))
        return _legendre_step(rate, u, INTERVAL / self.sub_steps, self.stages)


def _legendre_step(rate: Callable[[Array], Array], u: Array, dt: float, stages: int) -> Array:
    """One step of the second-order Runge-Kutta-Legendre method, which is made for stiff diffusion."""
    h, first = 4 * dt / (stages**2 + stages - 2), rate(u)
    b = [1 / 3 if j < 2 else (j**2 + j - 2) / (2 * j * (j + 1)) for j in range(stages + 1)]
    weights = [
        (b[j] / j * (2 * j - 1) / b[j - 1], b[j] / j * (j - 1) / b[j - 2], 1 - b[j - 1])
        for j in range(2, stages + 1)
    ]

    def stage(changes: tuple[Array, Array], w: Array | tuple[float, ...]) -> tuple[tuple[Array, Array], None]:
        earlier, change = changes
        return (change, w[0] * (change + h * (rate(u + change) - w[2] * first)) - w[1] * earlier), None

    changes = (0 * u, b[1] * h * first)
    if isinstance(first, jax.Array):  # unrolled, the stages would be several times slower
        return u + jax.lax.scan(stage, changes, np.array(weights))[0][1]
    for w in weights:
        changes = stage(changes, w)[0]
    return u + changes[1]
