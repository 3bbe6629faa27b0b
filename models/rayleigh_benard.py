"""Rayleigh-Bénard convection in a periodic unit cell: setups i to v of Héas and Herzet, section 5.

The state x = (b, τ) has dims (field, s1, s2). With ψ = Δ⁻¹b and v = (∂₂ψ, -∂₁ψ),

    ∂b/∂t = -v·∇b + ρ Δb + ρ ν ∂₁τ
    ∂τ/∂t = -v·∇τ + Δτ + ∂₁ψ

by centred differences and Euler steps. The first state is a sum of 20 modes. The prior allows all of them,
but the true system uses ten, and the sensors are blind to five.
"""

from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr
from numpyro.contrib.control_flow import scan
from scipy.special import gammaln

from ppl_rom import right_hand_side
from ppl_rom.types import Array, Scalar

N_MODES = 20
TRUE_MODES = (0, 1, 2, 4, 8, 10, 11, 12, 14, 19)
MAX_AMPLITUDE = 20.0
SLICE_DIMENSION = 40
FIXED_RAYLEIGH = 30.0
SUB_STEPS = 5
SENSORS_PER_SIDE = 16
NOISE_TO_PEAK = 10 ** (-26 / 20)
NOISE_FLOOR_TO_PEAK = 1e-4  # stands in for zero noise, which has no density
STATE_DIMS = ("field", "s1", "s2")


def setup(name: str, grid: tuple[int, int] = (32, 16)) -> "Convection":
    """One of the paper's setups, "i" to "v", on a grid of s1 by s2 cells."""
    setups = {
        "i": Convection(30, 2, grid, noisy=False, in_slice=False),
        "ii": Convection(30, 2, grid, in_slice=False),
        "iii": Convection(30, 2, grid),
        "iv": Convection(10, 5, grid),
        "v": Convection(10, 5, grid, prandtl=0.03, rayleigh_range=(30.0, 300.0)),
    }
    if name not in setups:
        raise ValueError(f"Unknown setup {name!r}: choose one of {', '.join(setups)}.")
    return setups[name]


@dataclass(frozen=True)
class Convection:
    """A convection problem: `model` is the program with the rough prior, and `simulate` the true system."""

    experiments: int
    length: int
    grid: tuple[int, int] = (32, 16)
    noisy: bool = True
    in_slice: bool = True  # whether the first state strays a little from the span of the modes
    prandtl: float = 0.0
    rayleigh_range: tuple[float, float] | None = None  # None fixes ν

    def __post_init__(self) -> None:
        if self.grid[0] < 21 or self.grid[1] < 4:
            raise ValueError(f"A grid of {self.grid} can't resolve the 20 modes: use at least (21, 4).")

    def model(self, y: Array | None = None, noise: Scalar = 1.0, length: int | None = None) -> None:
        """The program for one experiment. `y` has dims (time, field, sensor_s1, sensor_s2) and sd `noise`."""
        bound = np.full(N_MODES, MAX_AMPLITUDE)
        self._program(dist.Uniform(-bound, bound), y, noise, length)

    def learnable_model(self, y: Array | None = None, noise: Scalar = 1.0, length: int | None = None) -> None:
        """`model` with normal amplitudes, whose sds start at the rough prior's and are for `learn_prior`."""
        rough = np.full(N_MODES, MAX_AMPLITUDE / np.sqrt(3))
        scales = numpyro.param("amplitude_scales", rough, constraint=dist.constraints.positive)
        self._program(dist.Normal(0, scales), y, noise, length)

    def _program(self, prior: dist.Distribution, y: Array | None, noise: Scalar, length: int | None) -> None:
        amplitudes = numpyro.sample("amplitudes", prior.to_event(1))
        stray = nu = None
        if self.in_slice:
            stray = numpyro.sample("stray", dist.Normal().expand([SLICE_DIMENSION]).to_event(1))
        if self.rayleigh_range:
            nu = numpyro.sample("nu", dist.Uniform(*self.rayleigh_range))

        def step(x: Array, y_t: Array) -> tuple[Array, None]:
            numpyro.deterministic("x", x)
            numpyro.sample("y", dist.Normal(self.observe(x), noise).to_event(3), obs=y_t)
            return self.advance(x, nu), None

        first = self.first_state(amplitudes, stray)
        scan(step, first, y, length=(length or self.length) if y is None else None)

    def simulate(self, seed: int = 0, experiments: int | None = None) -> xr.Dataset:
        """Make records `y`, and return them beside their `noise` and the true `x` and parameters."""
        rng = np.random.default_rng(seed)
        count = self.experiments if experiments is None else experiments
        parameters = self.draw_parameters(rng, count, modes=TRUE_MODES)
        first = self.first_state(parameters["amplitudes"], parameters.get("stray"))
        x = self.solve(np.asarray(first), parameters.get("nu"))
        y = self.observe(x)
        noise = np.abs(y).max() * (NOISE_TO_PEAK if self.noisy else NOISE_FLOOR_TO_PEAK)
        if self.noisy:
            y = y + noise * rng.standard_normal(y.shape)
        parameter_dims = {"amplitudes": ("start_mode",), "stray": ("direction",), "nu": ()}
        sensors = np.arange(SENSORS_PER_SIDE) / SENSORS_PER_SIDE
        return xr.Dataset(
            {
                "y": (("experiment", "time", "field", "sensor_s1", "sensor_s2"), y),
                "noise": noise,
                "x": (("experiment", "time", *STATE_DIMS), x),
                **{name: (("experiment", *parameter_dims[name]), v) for name, v in parameters.items()},
            },
            coords={
                "experiment": np.arange(count),
                "time": SUB_STEPS * self.euler_step * np.arange(self.length),
                "field": ["buoyancy", "temperature"],
                "s1": self._s1,
                "s2": self._s2,
                "sensor_s1": sensors,
                "sensor_s2": sensors,
                "start_mode": np.arange(N_MODES),
            },
        )

    def draw_parameters(
        self, rng: np.random.Generator, count: int, modes: tuple[int, ...] = tuple(range(N_MODES))
    ) -> dict[str, np.ndarray]:
        """`count` draws from the prior, by site name, with the amplitudes outside `modes` set to zero."""
        amplitudes = np.zeros((count, N_MODES))
        amplitudes[:, modes] = rng.uniform(-MAX_AMPLITUDE, MAX_AMPLITUDE, (count, len(modes)))
        parameters: dict[str, np.ndarray] = {"amplitudes": amplitudes}
        if self.in_slice:
            parameters["stray"] = rng.standard_normal((count, SLICE_DIMENSION))
        if self.rayleigh_range:
            parameters["nu"] = rng.uniform(*self.rayleigh_range, count)
        return parameters

    def first_state(self, amplitudes: Array, stray: Array | None = None) -> Array:
        """Build the first state (*batch, field, s1, s2) from the modes' amplitudes and a small departure."""
        x = amplitudes @ self.modes.reshape(N_MODES, -1)
        if stray is not None:
            x = x + _to_ball(stray) @ self._slice_axes
        return x.reshape(*x.shape[:-1], 2, *self.grid)

    def observe(self, x: Array) -> Array:
        """Read both fields on a 16 x 16 grid, keeping the s1 wavenumbers below 8. There is no noise."""
        along_s1, along_s2 = self._sensor_matrices
        return along_s1 @ x @ along_s2.T

    def advance(self, x: Array, nu: Array | None = None) -> jax.Array:
        """Integrate from the snapshot x to the next one, in JAX."""
        b, tau = jnp.asarray(x)  # carried apart, which saves a copy at each sub-step
        return jnp.stack(jax.lax.fori_loop(0, SUB_STEPS, lambda _, f: self._euler(f[0], f[1], nu), (b, tau)))

    def solve(self, first: np.ndarray, nu: np.ndarray | None = None) -> np.ndarray:
        """Trajectories (batch, time, field, s1, s2) from first states, in NumPy: nothing is compiled."""
        states = [first]
        b, tau = first.swapaxes(0, 1)
        for _ in range(self.length - 1):
            for _ in range(SUB_STEPS):
                b, tau = self._euler(b, tau, None if nu is None else nu[:, None, None])
            states.append(np.stack([b, tau], axis=1))
        return np.stack(states, axis=1)

    @property
    def euler_step(self) -> float:
        """The time step: 2e-4 on the paper's grid, and in proportion to the spacing squared on others."""
        return 2e-4 * (32**2 + 16**2) / (self.grid[0] ** 2 + self.grid[1] ** 2)

    @cached_property
    def modes(self) -> np.ndarray:
        """The first state's modes, with dims (mode, field, s1, s2)."""
        phase = 2 * np.pi * np.arange(1, 11)[:, None, None] * self._s1[:, None]
        modes = np.zeros((N_MODES, 2, *self.grid))
        modes[:10, 0] = np.sin(phase) * np.sin(np.pi * self._s2)
        modes[10:19, 1] = np.cos(phase[:9]) * np.sin(np.pi * self._s2)
        modes[19, 1] = -np.sin(2 * np.pi * self._s2)
        return modes

    def _euler(self, b: Array, tau: Array, nu: Array | None) -> tuple[Array, Array]:
        b_rate, tau_rate = right_hand_side(self._rates)((b, tau), nu)
        return b + self.euler_step * b_rate, tau + self.euler_step * tau_rate

    def _rates(self, fields: tuple[Array, Array], nu: Array | None) -> tuple[Array, Array]:
        b, tau = fields
        psi_1, psi_2, _ = self._derivatives(self._invert_laplacian(b))
        b_1, b_2, b_laplacian = self._derivatives(b)
        tau_1, tau_2, tau_laplacian = self._derivatives(tau)
        b_rate = psi_1 * b_2 - psi_2 * b_1
        if self.prandtl:
            buoyancy = (FIXED_RAYLEIGH if nu is None else nu) * tau_1
            forces = b_laplacian + buoyancy
            b_rate = b_rate + self.prandtl * forces
        return b_rate, psi_1 * tau_2 - psi_2 * tau_1 + tau_laplacian + psi_1

    def _derivatives(self, f: Array) -> tuple[Array, Array, Array]:
        """∂₁f, ∂₂f and Δf. Along the last axis a matrix product is faster than a shift."""
        n1, n2 = self.grid
        east, west = (f.__array_namespace__().roll(f, shift, axis=-2) for shift in (-1, 1))
        north, south = (np.roll(np.eye(n2), shift, axis=-1) for shift in (-1, 1))
        laplacian = (east + west - 2 * f) * n1**2 + f @ ((north + south - 2 * np.eye(n2)) * n2**2)
        return (east - west) * (n1 / 2), f @ ((north - south) * (n2 / 2)), laplacian

    def _invert_laplacian(self, f: Array) -> Array:
        """Δ⁻¹f, with mean zero. On small grids, the transform is faster as matrices than as an FFT."""
        if self.grid[0] * self.grid[1] > 64 * 64:
            fft = f.__array_namespace__().fft
            return fft.irfft2(fft.rfft2(f) / self._eigenvalues[:, : self.grid[1] // 2 + 1], s=self.grid)
        along_s1, along_s2 = map(_hartley, self.grid)
        return along_s1 @ (along_s1 @ f @ along_s2 / self._eigenvalues) @ along_s2

    @property
    def _s1(self) -> np.ndarray:
        return np.arange(self.grid[0]) / self.grid[0]

    @property
    def _s2(self) -> np.ndarray:
        return np.arange(self.grid[1]) / self.grid[1]

    @cached_property
    def _eigenvalues(self) -> np.ndarray:
        """The five-point Laplacian's eigenvalues by wavenumber. The constant's is infinite, to remove it."""
        n1, n2 = self.grid
        eigenvalues = -4 * (
            (n1 * np.sin(np.pi * self._s1[:, None])) ** 2 + (n2 * np.sin(np.pi * self._s2)) ** 2
        )
        eigenvalues[0, 0] = np.inf
        return eigenvalues

    @cached_property
    def _slice_axes(self) -> np.ndarray:
        """The axes (direction, cell) of the ball in which the first state strays from the span of the modes.

        They are orthogonal, and as long as its radius: 0.5 on the paper's grid, about 1e-3 of |x₁|.
        """
        size = self.modes[0].size
        directions, _ = np.linalg.qr(np.random.default_rng(0).standard_normal((size, SLICE_DIMENSION)))
        return 0.5 * np.sqrt(size / 1024) * directions.T

    @cached_property
    def _sensor_matrices(self) -> tuple[np.ndarray, np.ndarray]:
        return _fourier_sampler(self.grid[0], below=8), _fourier_sampler(self.grid[1], below=self.grid[1])


def _to_ball(z: Array) -> Array:
    """A smooth map that takes a standard normal z (..., d) to a uniform point of the unit ball.

    The radius is F^(1/d), where F is the χ² distribution function at |z|². With u = |z|²/2, its series is
    F = u^(d/2) Σₖ e⁻ᵘ uᵏ / Γ(d/2 + k + 1), and the factor in front cancels the division by |z|.
    """
    xp, d, k = z.__array_namespace__(), z.shape[-1], np.arange(100)
    u = xp.sum(z**2, axis=-1, keepdims=True) / 2 + 1e-12
    log_terms = k * xp.log(u) - u - gammaln(d / 2 + k + 1)
    largest = xp.max(log_terms, axis=-1, keepdims=True)
    log_sum = largest + xp.log(xp.sum(xp.exp(log_terms - largest), axis=-1, keepdims=True))
    return z * xp.exp(log_sum / d) / 2**0.5


def _hartley(cells: int) -> np.ndarray:
    """The matrix of the Hartley transform, a real Fourier transform that is its own inverse."""
    phase = 2 * np.pi * np.outer(np.arange(cells), np.arange(cells)) / cells
    return (np.cos(phase) + np.sin(phase)) / np.sqrt(cells)


def _fourier_sampler(cells: int, below: int) -> np.ndarray:
    """The (sensor, cell) matrix that keeps a periodic signal's wavenumbers under `below` and samples it."""
    wavenumbers = np.fft.fftfreq(cells, 1 / cells)
    offsets = np.arange(SENSORS_PER_SIDE)[:, None] / SENSORS_PER_SIDE - np.arange(cells) / cells
    return np.cos(2 * np.pi * offsets[..., None] * wavenumbers[np.abs(wavenumbers) < below]).sum(-1) / cells
