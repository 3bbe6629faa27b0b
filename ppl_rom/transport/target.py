"""A log density written in JAX for one point, as compiled functions of batches of points.

They take NumPy arrays and give float64 ones, or run inside a loop that is traced for an accelerator.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import block_size, fusable, namespace, pytree
from ppl_rom.transport.batching import Batched
from ppl_rom.types import PyTree, SameArray, Scalar

_USUAL_WORK = 2**27  # elements computed, at most, in a block that suits a CPU

_OfPoint = Callable[[jax.Array, PyTree], jax.Array]  # (z, args)


class Density:
    """The compiled forms of one log density, shared by every data set of the same shape.

    Args:
        log_terms: ``(z, args) ->`` a scalar, or an array of terms that NumPy adds up in float64.
        dim: the length of z.
        block: points per compiled call; see `device.block_size`.
        residuals: ``(z, args) -> r``, if the log density is -½|z|² - ½|r|² plus a constant.
        heavy: True if it runs for long enough to repay a slower, fully optimised compilation.
    """

    def __init__(
        self,
        log_terms: _OfPoint,
        dim: int,
        block: int = 256,
        residuals: _OfPoint | None = None,
        heavy: bool = False,
    ) -> None:
        self.log_terms, self.dim, self.block, self.residuals = log_terms, dim, block, residuals
        self.terms = Batched(lambda z, args: jnp.ravel(log_terms(z, args)), block, heavy)
        self.terms_and_grad = Batched(self._terms_and_grad, block, heavy)
        self.gauss_newton = Batched(partial(_with_jacobian, residuals or log_terms), 1, heavy)

    def _terms_and_grad(self, z: jax.Array, args: PyTree) -> tuple[jax.Array, jax.Array]:
        """Evaluate the log density's terms ``(m,)`` and their sum's gradient ``(dim,)``, in reverse mode."""
        terms, pull_back = jax.vjp(lambda z: jnp.ravel(self.log_terms(z, args)), z)
        return terms, pull_back(jnp.ones_like(terms))[0]


def _with_jacobian(residuals: _OfPoint, z: jax.Array, args: PyTree) -> tuple[jax.Array, jax.Array]:
    """Evaluate the residuals ``(m,)`` and their transposed Jacobian ``(dim, m)``, in forward mode."""
    along = partial(jax.jvp, lambda z: residuals(z, args), (z,))
    return jax.vmap(along, out_axes=(None, 0))((jnp.eye(len(z), dtype=z.dtype),))


@pytree("_device_args", "level", static=("density",))
@dataclass(frozen=True)
class Target:
    """An unnormalised density on R^dim, with its data. Where its log isn't finite, it counts as zero.

    Under a JAX trace there may be no float64 in which to add up the log density's terms. There, `level`,
    the terms at a typical point, is subtracted from them first. So what is left is small, and the values are
    lower by its sum, `offset`.
    """

    density: Density
    args: PyTree = None
    level: Scalar = 0.0

    @classmethod
    def of(cls, log_density: Callable[[jax.Array], jax.Array], dim: int, block: int = 256) -> "Target":
        """Make a target of a JAX function from a vector of length `dim` to its log density."""
        return cls(Density(lambda z, _: log_density(z), dim, block_size(block, _USUAL_WORK // block)))

    @property
    def dim(self) -> int:
        return self.density.dim

    @property
    def offset(self) -> float:
        return float(np.sum(self.level, dtype=np.float64))

    def near(self, z: np.ndarray) -> "Target":
        """Prepare the target for compiled loops on an accelerator, which may lack float64.

        The log density's terms at the typical point z become the baseline, `level`, that is subtracted before
        they are added up there. On a CPU the target is returned unchanged.
        """

        def levelled() -> Target:
            terms = self.density.terms(z[None], self._device_args)[0]
            return replace(self, level=np.where(np.isfinite(terms), terms, 0))

        return fusable(self, levelled)

    @cached_property
    def _device_args(self) -> PyTree:
        return jax.device_put(self.args)

    @property
    def differentiable(self) -> bool:
        """True if `value_and_grad` works: callbacks and while loops have no reverse-mode derivative."""
        return self.density.terms_and_grad.traces(np.zeros((1, self.dim)), self._device_args)

    @property
    def least_squares(self) -> bool:
        """True if the density has least-squares residuals whose Jacobian `linearise` can evaluate.

        That needs forward-mode derivatives, which ODE solvers often lack.
        """
        gauss_newton, point = self.density.gauss_newton, np.zeros((1, self.dim))
        return self.density.residuals is not None and gauss_newton.traces(point, self._device_args)

    def compile_derivative(self, least_squares: bool) -> None:
        """Compile the residuals' Jacobian if `least_squares` asks for it and it exists.

        Otherwise compile the log density's gradient, if that exists.
        """
        point = np.zeros((1, self.dim))
        if least_squares and self.least_squares:
            self.density.gauss_newton.compile(point, self._device_args)
        elif self.differentiable:
            self.density.terms_and_grad.compile(point, self._device_args)

    def log_density(self, z: SameArray) -> SameArray:
        """Evaluate the log density ``(N,)`` at the points z ``(N, dim)``."""
        return self._total(self.density.terms(z, self._device_args))

    def value_and_grad(self, z: SameArray) -> tuple[SameArray, SameArray]:
        """Evaluate the log density ``(N,)`` and its gradient ``(N, dim)`` at the points z ``(N, dim)``.

        A point without a finite gradient gets -inf and zeros.
        """
        terms, grad = self.density.terms_and_grad(z, self._device_args)
        xp = namespace(terms)
        has_gradient = xp.isfinite(grad).all(axis=-1)
        value = xp.where(has_gradient, self._total(terms), -np.inf)
        return value, xp.where(xp.isfinite(value)[:, None], grad, 0).astype(float)

    def linearise(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate the least-squares residuals ``(m,)`` at z, and their transposed Jacobian ``(dim, m)``."""
        residuals, jacobian = self.density.gauss_newton(z[None], self._device_args)
        return residuals[0].astype(np.float64), jacobian[0].astype(np.float64)

    def _total(self, terms: SameArray) -> SameArray:
        """Add up each point's log density terms ``(N, m)``, giving -inf where the sum isn't finite."""
        xp = namespace(terms)
        with np.errstate(invalid="ignore"):
            total = xp.sum(terms if xp is np else terms - self.level, axis=-1, dtype=float)
        return xp.where(xp.isfinite(total), total, -np.inf)
