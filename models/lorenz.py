"""Three of Lorenz's chaotic systems, set up as in Bigoni et al., "Data assimilation via low-rank couplings".

The truth is a noise-free, accurate integration. The model is cruder, and adds noise to make up for it:

    x₀ ~ N(m, P I),    xₖ ~ N(xₖ₋₁ + Δt f(xₖ₋₁), 0.1 I),    yₖ ~ N(observed components of xₖ, R I)

Readings come every few steps, from k = 0. The slides don't say which components are read: those here are
inferred from their errors.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr
from jax.typing import ArrayLike
from numpyro.contrib.control_flow import scan

from ppl_rom.types import Array

PROCESS_VARIANCE = 0.1
_SUBSTEPS = 4  # of the truth's Runge-Kutta integration, per step of the model
_SPIN_UP = 10.0  # time units


@dataclass(frozen=True, eq=False)
class Lorenz:
    """One of Lorenz's systems with its sensors. `model` is the program, and `simulate` makes its data."""

    tendency: Callable[[Array], Array]  # f, over the last axis of a NumPy or JAX array
    size: int
    dt: float
    length: int  # states in a record, x₀ included
    sensors: slice
    interval: int  # steps between readings
    noise_variance: float
    first_variance: float
    first_mean: tuple[float, ...] | None = None  # None: a guess near a state on the attractor

    def model(
        self,
        guess: ArrayLike,
        y0: ArrayLike | None = None,
        y: ArrayLike | None = None,
        length: int | None = None,
    ) -> None:
        """The NumPyro program. `guess` is the prior mean m of x₀, and `y0` the reading of x₀.

        `y` (time, sensor) holds the later readings; without it, give `length`.
        """

        def read(name: str, x: Array, reading: ArrayLike | None) -> None:
            sensors = dist.Normal(x[self.sensors], self.noise_variance**0.5)
            numpyro.sample(name, sensors.to_event(1), obs=reading)

        def step(x: jax.Array, y_t: jax.Array | None) -> tuple[ArrayLike, None]:
            advanced = dist.Normal(x + self.dt * self.tendency(x), PROCESS_VARIANCE**0.5)
            x_t = numpyro.sample("x", advanced.to_event(1))
            read("y", x_t, y_t)
            return x_t, None

        x0 = numpyro.sample("x0", dist.Normal(guess, self.first_variance**0.5).to_event(1))
        if y0 is not None:
            read("y0", x0, y0)
        scan(step, x0, y, length=length)

    def simulate(self, seed: int = 0, length: int | None = None) -> xr.Dataset:
        """Make `guess`, `y0` and `y` (NaN between readings), beside the `length` true states `x0` and `x`."""
        rng, length = np.random.default_rng(seed), length or self.length
        offset = self.first_variance**0.5 * rng.standard_normal(self.size)
        if self.first_mean is None:
            first = self.integrate(rng.standard_normal(self.size), round(_SPIN_UP / self.dt))[-1]
            guess = first + offset
        else:
            guess = np.array(self.first_mean)
            first = guess + offset
        x = self.integrate(first, length - 1)
        y = x[:, self.sensors] + self.noise_variance**0.5 * rng.standard_normal(x[:, self.sensors].shape)
        y[np.arange(length) % self.interval != 0] = np.nan
        states = np.arange(self.size)
        return xr.Dataset(
            {
                "guess": ("state", guess),
                "y0": ("sensor", y[0]),
                "y": (("time", "sensor"), y[1:]),
                "x0": ("state", x[0]),
                "x": (("time", "state"), x[1:]),
            },
            {"time": self.dt * np.arange(1, length), "state": states, "sensor": states[self.sensors]},
        )

    def integrate(self, x: np.ndarray, steps: int) -> np.ndarray:
        """`x` and the `steps` noise-free states after it, by the classical Runge-Kutta method."""
        path, h = [x], self.dt / _SUBSTEPS
        for _ in range(steps * _SUBSTEPS):
            k1 = np.asarray(self.tendency(x))
            k2 = np.asarray(self.tendency(x + h / 2 * k1))
            k3 = np.asarray(self.tendency(x + h / 2 * k2))
            k4 = np.asarray(self.tendency(x + h * k3))
            slopes = k1 + 2 * k2 + 2 * k3 + k4
            x = x + h / 6 * slopes
            path.append(x)
        return np.array(path[::_SUBSTEPS])


def lorenz63() -> Lorenz:
    """Convection in three variables, of which the last two are read every 8 steps."""

    def tendency(state: Array) -> Array:
        x, y, z = state[..., 0], state[..., 1], state[..., 2]
        x_rate = 10 * (y - x)
        y_rate = x * (28 - z) - y
        z_rate = x * y - 8 / 3 * z
        return state.__array_namespace__().stack([x_rate, y_rate, z_rate], axis=-1)

    return Lorenz(tendency, 3, 0.01, 1000, slice(1, None), 8, 2.0, 2.0, (1.5089, -1.5313, 25.4609))


def lorenz96(size: int = 40, forcing: float = 8.0) -> Lorenz:
    """Advection round a ring, with every second site read every 10 steps."""

    def tendency(x: Array) -> Array:
        return (_shift(x, 1) - _shift(x, -2)) * _shift(x, -1) - x + forcing

    return Lorenz(tendency, size, 0.01, 1000, slice(0, None, 2), 10, 0.5, 1.0)


def model_two(size: int = 240, width: int = 33, forcing: float = 14.0) -> Lorenz:
    """Lorenz's model II, whose fields are smooth over `width` sites. Every fourth is read every 4 steps."""
    if width % 2 == 0:
        raise ValueError(f"width must be odd, not {width}.")
    offsets = np.subtract.outer(np.arange(size), np.arange(size))
    window = (np.minimum(offsets % size, -offsets % size) <= width // 2) / width

    def tendency(x: Array) -> Array:
        mean = x @ window
        flux = (_shift(mean, -width) * _shift(x, width)) @ window
        return flux - _shift(mean, -2 * width) * _shift(mean, -width) - x + forcing

    return Lorenz(tendency, size, 0.025, 200, slice(0, None, 4), 4, 0.1, 1.0)


def _shift(x: Array, by: int) -> Array:
    """Entry n of the result is x[n + by], round the ring."""
    return x.__array_namespace__().roll(x, -by, axis=-1)
