"""A reduced step that is made of small arrays alone, with its roll-outs and its stored form.

Variables run along the first axis, with any batch behind it, which suits small ranks.
"""

import json
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from time import perf_counter

import jax
import numpy as np
import xarray as xr

from ppl_rom.device import namespace
from ppl_rom.rom.basis import product
from ppl_rom.rom.galerkin.analysis.integrator import RungeKutta
from ppl_rom.rom.galerkin.analysis.pointwise import Operations, checked_steps, run_steps
from ppl_rom.rom.galerkin.analysis.unrolled import MOST_OPERATIONS
from ppl_rom.rom.galerkin.merged_steps import MergedSteps
from ppl_rom.rom.polynomial import monomials, truncate_table
from ppl_rom.types import Array

BLOCK_VALUES = 2**18  # batches are cut so that their largest arrays hold about this many numbers
# NumPy is done with so many evaluations, of one state or of a batch, long before a compiler would be.
_NUMPY_CALLS_FOR_ONE, _NUMPY_CALLS_FOR_BATCH = 20, 100
_POLL_SECONDS = 3e-4
_STATIC = {"static": True}
_SAVED_DIMS = {  # of the step's arrays, in the order of its fields
    "weights": ("mode_after", "monomial"),
    "monomials": ("factor", "monomial"),
    "reads": ("read", "variable"),
    "constants": ("constant",),
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FastStep:
    """A step of the reduced state z whose cost doesn't depend on the grid, in NumPy or in JAX.

    It is built on f(z) = weights @ monomials(1, z, known, e), where `known` (K,) is the parameters and
    inputs. e holds whatever is no polynomial: coefficients such as 1 / Re, and nonlinear terms at their
    interpolation cells. The elementwise operations `steps` compute it from ``reads @ (1, z, known)`` and
    `constants`. f is dz/dt if there is an `integrator`, or else the next state.
    """

    weights: Array  # (k, F)
    table: np.ndarray  # (D, F): see `rom.polynomial`
    reads: np.ndarray  # (R, 1 + k + K)
    constants: np.ndarray  # (C,)
    steps: Operations = field(metadata=_STATIC)
    outputs: tuple[tuple[int, int], ...] = field(metadata=_STATIC)  # the parts of e: a step, and its size
    integrator: RungeKutta | None = field(metadata=_STATIC)
    merged: MergedSteps | None = field(default=None, metadata=_STATIC)

    @property
    def calls(self) -> int:
        """The number of times that one step evaluates the reduced polynomial."""
        if self.merged:
            return 3 * self.merged.repeats
        return self.integrator.calls if self.integrator else 1

    def __call__(self, reduced: Array, known: Array) -> Array:
        """Step reduced states (k, ...) once, given the parameters and inputs `known` (K, ...)."""
        if self.integrator is None:
            return self.evaluate(reduced, known)
        rate = partial(self.evaluate, known=known)
        if self.merged:
            return self.merged.advance(self.integrator, rate, reduced)
        return self.integrator.advance(rate, reduced)

    def evaluate(self, reduced: Array, known: Array) -> Array:
        """Evaluate the reduced polynomial at states (k, ...), given parameters and inputs `known` (K, ...).

        The result is the states' rate of change if there is an `integrator`, or else the next states.
        """
        xp, batch = namespace(reduced), reduced.shape[1:]
        variables = xp.concatenate([xp.ones((1, *batch)), reduced, known])
        if self.outputs:
            constants = self.constants.reshape(len(self.constants), *(1 for _ in batch))
            values = run_steps(self.steps, product(self.reads, variables), constants, xp)
            sampled = [xp.broadcast_to(values[at], (size, *batch)) for at, size in self.outputs]
            variables = xp.concatenate([variables, *sampled])
        return product(self.weights, monomials(variables, self.table))

    def roll_out(self, starts: np.ndarray, known: np.ndarray, steps: int) -> np.ndarray:
        """Advance reduced states (B, k) for `steps` steps, to give (B, steps, k).

        `known` (B, steps or 1, K) holds the parameters and inputs. Short roll-outs run in NumPy, and long
        ones are compiled.
        """
        if self.merged and steps > self.merged.horizon:
            return self._unmerged.roll_out(starts, known, steps)
        count, times, n_known = known.shape
        compiled = steps * self.calls > (_NUMPY_CALLS_FOR_BATCH if count > 1 else _NUMPY_CALLS_FOR_ONE)
        # One array reaches the device sooner than two.
        packed = np.concatenate([starts, known.reshape(count, times * n_known)], axis=1, dtype=float)
        if compiled and count == 1:
            return _fetch(_compiled_follow()(self._on_device(), packed[0], times, steps))[None]
        run = partial(_compiled_follow(), self._on_device()) if compiled else self._follow
        path = np.empty((count, steps, len(self.weights)))
        for rows in power_of_two_blocks(count, BLOCK_VALUES // max(self.table.size, len(self.reads))):
            columns = run(packed[rows].T, times, steps)
            path[rows] = np.asarray(columns).transpose(2, 0, 1)
        return path

    def truncate(self, rank: int) -> "FastStep":
        """Keep the first `rank` modes, with the later ones held at zero."""
        table, kept = truncate_table(self.table, len(self.weights), rank)
        dropped = 1 + np.arange(rank, len(self.weights))  # variable 0 is the constant
        reads = np.delete(self.reads, dropped, axis=1)
        return replace(self, weights=self.weights[:rank, kept], table=table, reads=reads)

    def to_dataset(self) -> xr.Dataset:
        """Give the step as arrays, with its operations and its integrator as JSON in an attribute."""
        arrays = zip(_SAVED_DIMS.values(), jax.tree.leaves(self), strict=True)
        method = self.integrator and [self.integrator.rows, self.integrator.repeats]
        plain = {"steps": self.steps, "outputs": self.outputs, "integrator": method, "shortcut": self.merged}
        return xr.Dataset(dict(zip(_SAVED_DIMS, arrays, strict=True)), attrs={"fast_step": json.dumps(plain)})

    @classmethod
    def from_dataset(cls, saved: xr.Dataset, rank: int, n_known: int) -> "FastStep":
        """Rebuild and check a saved step. It must have `rank` modes and `n_known` parameters and inputs."""
        plain = json.loads(saved.attrs["fast_step"])
        weights, table, reads, constants = (saved[name].values for name in _SAVED_DIMS)
        try:
            outputs = tuple((int(at), int(size)) for at, size in plain["outputs"])
            steps = checked_steps(plain["steps"], len(reads), len(constants))
            step = cls(weights, table, reads, constants, steps, outputs, None)
            if plain["integrator"]:
                rows, repeats = plain["integrator"]
                tableau = tuple(tuple(map(float, row)) for row in rows)
                step = replace(step, integrator=RungeKutta(tableau, int(repeats)))
            if plain.get("shortcut"):
                repeats, limit, horizon = plain["shortcut"]
                step = replace(step, merged=MergedSteps(int(repeats), float(limit), float(horizon)))
            step._check(rank, n_known)
        except (TypeError, ValueError, IndexError, ArithmeticError) as error:
            raise ValueError(
                f"The file's fast step is damaged: {error}. Restore it from a copy, or save it again."
            ) from error
        return step

    def _check(self, rank: int, n_known: int) -> None:
        """Check that the parts fit together, since compiled code would silently read past an array's end."""
        n_variables = 1 + rank + n_known + sum(size for _, size in self.outputs)
        if len(self.weights) != rank or self.reads.shape[1] != 1 + rank + n_known:
            raise ValueError("its operators don't fit its modes, parameters and inputs")
        if self.table.dtype.kind != "i" or self.table.min() < 0 or self.table.max() >= n_variables:
            raise ValueError("its monomials name variables that it lacks")
        if not all(0 <= at < len(self.steps) for at, _ in self.outputs):
            raise ValueError("its nonlinear terms name operations that it lacks")
        if not np.isfinite(np.append(self.weights, self.reads)).all():
            raise ValueError("its operators are not finite")
        if self.integrator:
            finite = np.isfinite(np.concatenate(self.integrator.rows)).all()
            if not (finite and 0 < self.calls <= self.integrator.calls <= MOST_OPERATIONS):
                raise ValueError("its integrator is no Runge-Kutta method")
        jax.eval_shape(FastStep.__call__, self, np.zeros(rank), np.zeros(n_known))

    def _follow(self, packed: Array, times: int, steps: int) -> Array:
        """Advance a reduced state for `steps` steps, in NumPy or JAX, to give (steps, k, ...).

        `packed` (k + times · K, ...) is the start, and then the K parameters and inputs at each of `times`
        times. If `times` is 1, they are the same at every step.
        """
        start, rest = packed[: len(self.weights)], packed[len(self.weights) :]
        known = rest.reshape(times, len(rest) // times, *packed.shape[1:])
        if isinstance(packed, np.ndarray):
            with np.errstate(all="ignore"):
                path = [start]
                for at in range(steps):
                    path.append(self(path[-1], known[at % times]))
            return np.array(path[1:])

        def advance(reduced: Array, now: Array | None) -> tuple[Array, Array]:
            reduced = self(reduced, known[0] if now is None else now)
            return reduced, reduced

        return jax.lax.scan(advance, start, known if times > 1 else None, steps)[1]

    @cached_property
    def _unmerged(self) -> "FastStep":
        return replace(self, merged=None)

    @cached_property
    def _by_precision(self) -> dict[bool, "FastStep"]:
        return {}

    def _on_device(self) -> "FastStep":
        """Give the step in JAX's arrays. Monomials of weight zero fill each row to whole vector registers."""
        if (x64 := jax.config.read("jax_enable_x64")) not in self._by_precision:
            padding = (0, 0), (0, -self.table.shape[1] % 8)
            padded = replace(self, weights=np.pad(self.weights, padding), table=np.pad(self.table, padding))
            # Copies, since JAX remembers the precision at which it last saw an array.
            self._by_precision[x64] = jax.device_put(jax.tree.map(np.array, padded))
        return self._by_precision[x64]


def padded_blocks(count: int, size: int) -> list[np.ndarray]:
    """Cut the numbers below `count` into blocks of one size. The last number fills up the last block."""
    firsts = range(0, count, size)
    return [np.minimum(np.arange(first, first + size), count - 1) for first in firsts]


def power_of_two_blocks(count: int, most: int) -> list[np.ndarray]:
    """Cut the indices below `count` into equal, padded blocks, of about `most` indices at most.

    The size is rounded up to a power of two, since each size needs its own compilation.
    """
    return padded_blocks(count, 1 << (max(1, min(count, most)) - 1).bit_length())


def _fetch(result: jax.Array) -> np.ndarray:
    """Wait for a compiled roll-out, polling for a moment before the thread goes to sleep."""
    # `block_until_ready` takes about 40 µs longer: 154 µs against 114 µs for 200 steps at rank 20.
    deadline = perf_counter() + _POLL_SECONDS
    while not result.is_ready() and perf_counter() < deadline:  # type: ignore[attr-defined]
        pass
    return np.array(result, float)


@cache
def _compiled_follow() -> jax.stages.Wrapped:
    """Make the jitted roll-out of a `FastStep`, once for the whole process."""
    # Wide vectors, where the CPU has them, make the step a tenth faster. XLA's options come and go.
    known_to_work = jax.default_backend() == "cpu" and jax.__version_info__ < (0, 13)
    options = {"xla_cpu_prefer_vector_width": 512} if known_to_work else None
    return jax.jit(FastStep._follow, static_argnums=(2, 3), compiler_options=options)
