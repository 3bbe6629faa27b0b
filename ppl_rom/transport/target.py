"""A JAX log density as host code sees it: NumPy batches in, float64 out, compiled once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from threading import RLock
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.threads import CORES, thread_map

NO_DERIVATIVE = (TypeError, ValueError, NotImplementedError)  # how JAX says that it lacks one


class Batched:
    """``fn(point, args)`` over any number of points, compiled for one block size. Threads may share it."""

    def __init__(self, fn: Callable[[Any, Any], Any], block: int) -> None:
        self.block = block
        self._jitted = jax.jit(jax.vmap(fn, in_axes=(0, None)))
        self._lowered: Any = None  # or the error that tracing raised
        self._compiled: Callable[..., Any] | None = None
        self._lock = RLock()

    def traces(self, points: np.ndarray, args: Any) -> bool:
        """Whether JAX can trace the function, which fails for derivatives that it lacks."""
        with self._lock:
            if self._lowered is None:
                block = jax.ShapeDtypeStruct((self.block, *points.shape[1:]), jnp.result_type(points))
                try:
                    self._lowered = self._jitted.lower(block, args)
                except NO_DERIVATIVE as error:
                    self._lowered = error
        return not isinstance(self._lowered, Exception)

    def compile(self, points: np.ndarray, args: Any) -> Callable[..., Any]:
        with self._lock:
            if not self.traces(points, args):
                raise self._lowered
            if self._compiled is None:
                self._compiled = self._lowered.compile()
        return self._compiled

    def __call__(self, points: np.ndarray, args: Any) -> Any:
        compiled = self.compile(points, args)
        count = len(points)
        shape = (-(-count // self.block) * self.block, *points.shape[1:])
        padded = np.empty(shape, jax.dtypes.canonicalize_dtype(points.dtype))
        with np.errstate(over="ignore"):
            padded[:count], padded[count:] = points, points[0]
        blocks = padded.reshape(-1, self.block, *shape[1:])

        def run(share: np.ndarray) -> list[Any]:
            return jax.device_get([compiled(block, args) for block in share])

        shares = thread_map(run, np.array_split(blocks, CORES)) if len(blocks) >= 2 * CORES else [run(blocks)]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *chain.from_iterable(shares))


class Density:
    """The compiled forms of one log density, shared by every data set of the same shape.

    Args:
        log_terms: ``(z, args) ->`` a scalar, or an array of terms that the host adds up in float64.
        dim: the length of z.
        block: points per compiled call.
        residuals: ``(z, args) -> r``, if the log density is -½|z|² - ½|r|² plus a constant.
    """

    def __init__(
        self,
        log_terms: Callable[[jax.Array, Any], jax.Array],
        dim: int,
        block: int = 256,
        residuals: Callable[[jax.Array, Any], jax.Array] | None = None,
    ) -> None:
        self.log_terms, self.dim, self.block, self.residuals = log_terms, dim, block, residuals
        self.terms = Batched(lambda z, args: jnp.ravel(log_terms(z, args)), block)
        self.terms_and_grad = Batched(self._terms_and_grad, block)
        self.gauss_newton = Batched(self._gauss_newton, 1)

    def _terms_and_grad(self, z: jax.Array, args: Any) -> tuple[jax.Array, jax.Array]:
        terms, pull_back = jax.vjp(lambda z: jnp.ravel(self.log_terms(z, args)), z)
        return terms, pull_back(jnp.ones_like(terms))[0]

    def _gauss_newton(self, z: jax.Array, args: Any) -> tuple[jax.Array, jax.Array]:
        residuals: Any = self.residuals
        return jax.vmap(
            lambda tangent: jax.jvp(lambda z: residuals(z, args), (z,), (tangent,)), out_axes=(None, 0)
        )(jnp.eye(self.dim, dtype=z.dtype))


@dataclass(frozen=True)
class Target:
    """An unnormalised density on R^dim with its data. Where it isn't finite, it counts as zero."""

    density: Density
    args: Any = None

    @classmethod
    def of(cls, log_density: Callable[[jax.Array], jax.Array], dim: int, block: int = 256) -> "Target":
        """The target of a JAX function from a vector of length `dim` to a scalar."""
        return cls(Density(lambda z, _: log_density(z), dim, block))

    @property
    def dim(self) -> int:
        return self.density.dim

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

    def log_density(self, z: np.ndarray) -> np.ndarray:
        """``(N, dim) -> (N,)``."""
        return _total(self.density.terms(z, self._device_args))

    def value_and_grad(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """``(N, dim) -> (N,), (N, dim)``. A point without a finite gradient gets -inf and zeros."""
        terms, grad = self.density.terms_and_grad(z, self._device_args)
        value = np.where(np.isfinite(grad).all(axis=-1), _total(terms), -np.inf)
        return value, np.where(np.isfinite(value)[:, None], grad, 0).astype(np.float64)

    def linearise(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residuals r ``(m,)`` at one point, and their transposed Jacobian ``(dim, m)``."""
        residuals, jacobian = self.density.gauss_newton(z[None], self._device_args)
        return residuals[0].astype(np.float64), jacobian[0].astype(np.float64)


def _total(terms: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        total = terms.sum(axis=-1, dtype=np.float64)
    return np.where(np.isfinite(total), total, -np.inf)
