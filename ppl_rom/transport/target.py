"""A JAX log density over batches, compiled once: NumPy in and float64 out, or inside a loop on the device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from threading import RLock
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import Array, block_size, jit, namespace, on_accelerator, pytree
from ppl_rom.threads import CORES, thread_map
from ppl_rom.transport.derivatives import lacks_derivative

_USUAL_WORK = 2**27  # at most, in a block that suits a CPU


class Batched:
    """``fn(point, args)`` over any number of points, compiled for one block size. Threads may share it."""

    def __init__(self, fn: Callable[[Any, Any], Any], block: int, heavy: bool = False) -> None:
        self._fn, self.block = fn, block
        self._jitted = jit(jax.vmap(fn, in_axes=(0, None)), heavy)
        self._lowered: Any = None  # or the error that says which derivative is lacking
        self._compiled: Callable[..., Any] | None = None
        self._lock = RLock()

    def traces(self, points: np.ndarray, args: Any) -> bool:
        """False if the function needs a derivative that JAX lacks. Any other error in tracing is raised."""
        with self._lock:
            if self._lowered is None:
                block = jax.ShapeDtypeStruct((self.block, *points.shape[1:]), jnp.result_type(points))
                try:
                    self._lowered = self._jitted.lower(block, args)
                except Exception as error:
                    if not lacks_derivative(error):
                        raise
                    self._lowered = error
        return not isinstance(self._lowered, Exception)

    def compile(self, points: np.ndarray, args: Any) -> Callable[..., Any]:
        with self._lock:
            if not self.traces(points, args):
                raise self._lowered
            if self._compiled is None:
                self._compiled = self._lowered.compile()
        return self._compiled

    def __call__(self, points: Array, args: Any) -> Any:
        if isinstance(points, jax.core.Tracer):
            return jax.lax.map(lambda point: self._fn(point, args), points, batch_size=self.block)
        compiled = self.compile(points, args)
        count = len(points)
        shape = (-(-count // self.block) * self.block, *points.shape[1:])
        padded = np.empty(shape, jax.dtypes.canonicalize_dtype(points.dtype))
        with np.errstate(over="ignore"):
            padded[:count], padded[count:] = points, points[0]
        blocks = padded.reshape(-1, self.block, *shape[1:])

        def run(share: np.ndarray) -> list[Any]:
            return jax.device_get([compiled(block, args) for block in share])

        spread = len(blocks) >= 2 * CORES and not on_accelerator()
        shares = thread_map(run, np.array_split(blocks, CORES)) if spread else [run(blocks)]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *chain.from_iterable(shares))


class Density:
    """The compiled forms of one log density, shared by every data set of the same shape.

    Args:
        log_terms: ``(z, args) ->`` a scalar, or an array of terms that the host adds up in float64.
        dim: the length of z.
        block: points per compiled call; see `device.block_size`.
        residuals: ``(z, args) -> r``, if the log density is -½|z|² - ½|r|² plus a constant.
        heavy: see `device.jit`.
    """

    def __init__(
        self,
        log_terms: Callable[[jax.Array, Any], jax.Array],
        dim: int,
        block: int = 256,
        residuals: Callable[[jax.Array, Any], jax.Array] | None = None,
        heavy: bool = False,
    ) -> None:
        self.log_terms, self.dim, self.block, self.residuals = log_terms, dim, block, residuals
        self.terms = Batched(lambda z, args: jnp.ravel(log_terms(z, args)), block, heavy)
        self.terms_and_grad = Batched(self._terms_and_grad, block, heavy)
        self.gauss_newton = Batched(self._gauss_newton, 1, heavy)

    def _terms_and_grad(self, z: jax.Array, args: Any) -> tuple[jax.Array, jax.Array]:
        terms, pull_back = jax.vjp(lambda z: jnp.ravel(self.log_terms(z, args)), z)
        return terms, pull_back(jnp.ones_like(terms))[0]

    def _gauss_newton(self, z: jax.Array, args: Any) -> tuple[jax.Array, jax.Array]:
        residuals: Any = self.residuals
        return jax.vmap(
            lambda tangent: jax.jvp(lambda z: residuals(z, args), (z,), (tangent,)), out_axes=(None, 0)
        )(jnp.eye(self.dim, dtype=z.dtype))


@pytree("_device_args", "level", static=("density",))
@dataclass(frozen=True)
class Target:
    """An unnormalised density on R^dim with its data. Where it isn't finite, it counts as zero.

    Under a JAX trace there may be no float64 to add up the terms in. There, `level` is taken from them first,
    so that what is left is small, and the values are lower by `offset`.
    """

    density: Density
    args: Any = None
    level: Array = 0.0

    @classmethod
    def of(cls, log_density: Callable[[jax.Array], jax.Array], dim: int, block: int = 256) -> "Target":
        """The target of a JAX function from a vector of length `dim` to a scalar."""
        return cls(Density(lambda z, _: log_density(z), dim, block_size(block, _USUAL_WORK // block)))

    @property
    def dim(self) -> int:
        return self.density.dim

    @property
    def offset(self) -> float:
        return float(np.sum(self.level, dtype=np.float64))

    def near(self, z: np.ndarray) -> "Target":
        """The same target, levelled at z if loops will run on an accelerator."""
        if not on_accelerator():
            return self
        terms = self.density.terms(z[None], self._device_args)[0]
        return replace(self, level=np.where(np.isfinite(terms), terms, 0))

    @cached_property
    def _device_args(self) -> Any:
        return jax.device_put(self.args)

    @property
    def differentiable(self) -> bool:
        """Whether `value_and_grad` works: callbacks and while loops have no reverse-mode derivative."""
        return self.density.terms_and_grad.traces(np.zeros((1, self.dim)), self._device_args)

    @property
    def least_squares(self) -> bool:
        """Whether `linearise` works: ODE solvers often have no forward-mode derivative."""
        gauss_newton, point = self.density.gauss_newton, np.zeros((1, self.dim))
        return self.density.residuals is not None and gauss_newton.traces(point, self._device_args)

    def compile_derivative(self, least_squares: bool) -> None:
        """Compile `linearise` if that is wanted and works, or else `value_and_grad` if that works."""
        point = np.zeros((1, self.dim))
        if least_squares and self.least_squares:
            self.density.gauss_newton.compile(point, self._device_args)
        elif self.differentiable:
            self.density.terms_and_grad.compile(point, self._device_args)

    def log_density(self, z: Array) -> Array:
        """``(N, dim) -> (N,)``."""
        return self._total(self.density.terms(z, self._device_args))

    def value_and_grad(self, z: Array) -> tuple[Array, Array]:
        """``(N, dim) -> (N,), (N, dim)``. A point without a finite gradient gets -inf and zeros."""
        terms, grad = self.density.terms_and_grad(z, self._device_args)
        xp = namespace(terms)
        value = xp.where(xp.isfinite(grad).all(axis=-1), self._total(terms), -np.inf)
        return value, xp.where(xp.isfinite(value)[:, None], grad, 0).astype(float)

    def linearise(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residuals r ``(m,)`` at one point, and their transposed Jacobian ``(dim, m)``."""
        residuals, jacobian = self.density.gauss_newton(z[None], self._device_args)
        return residuals[0].astype(np.float64), jacobian[0].astype(np.float64)

    def _total(self, terms: Array) -> Array:
        xp = namespace(terms)
        with np.errstate(invalid="ignore"):
            total = (terms if xp is np else terms - self.level).sum(axis=-1, dtype=float)
        return xp.where(xp.isfinite(total), total, -np.inf)
