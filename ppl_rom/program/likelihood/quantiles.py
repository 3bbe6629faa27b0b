"""A whole number as a function of a standard normal one, so that every sampler can draw missing counts."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import ndtr, ndtri
from jax.scipy.stats import norm

_LARGEST = 2**29  # twice this still fits in int32


def has_quantiles(fn: dist.Distribution) -> bool:
    """Whether the discrete `fn` has a distribution function, or a known list of values to sum over."""
    fixed = not isinstance(getattr(fn.support, "upper_bound", 1), jax.core.Tracer)
    return _has_cdf(fn) or (fn.has_enumerate_support and fixed)


def _has_cdf(fn: dist.Distribution) -> bool:
    return type(fn).cdf is not dist.Distribution.cdf


class Quantile(dist.transforms.Transform):
    """From z to the least k with F(k) ≥ Φ(z). Its "Jacobian" φ(z) / p(k) turns p(k) into φ(z)."""

    def __init__(self, fn: Any) -> None:
        self.fn = fn
        self.least = getattr(fn.support, "lower_bound", 0)
        self.most = getattr(fn.support, "upper_bound", 1 if fn.has_enumerate_support else _LARGEST)

    def __call__(self, z: Any) -> jax.Array:
        level, fn = jax.lax.stop_gradient((ndtr(z), self.fn))
        least = jnp.asarray(self.least, int)

        def narrow(bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            """Bisect, but at most double the distance from the lower end of the support."""
            below, above = bracket
            trial = jnp.minimum((below + above + 1) // 2, 2 * below - least + 2)
            short = (self._cdf(fn, trial) < level) & (trial < above)
            return jnp.where(short, trial, below), jnp.where(short, above, trial)

        bracket = jnp.full(z.shape, least - 1), jnp.full(z.shape, self.most, int)
        return jax.lax.while_loop(lambda ends: (ends[1] - ends[0] > 1).any(), narrow, bracket)[1]

    def _inverse(self, k: Any) -> jax.Array:
        return ndtri(self._cdf(self.fn, jnp.asarray(k, int)) - jnp.exp(self.fn.log_prob(k)) / 2)

    def log_abs_det_jacobian(self, z: Any, k: Any, intermediates: Any = None) -> jax.Array:
        return norm.logpdf(z) - self.fn.log_prob(k)

    def _cdf(self, fn: Any, k: jax.Array) -> jax.Array:
        if _has_cdf(fn):
            return fn.cdf(k)
        options = jnp.arange(np.max(self.most) + 1).reshape(-1, *[1] * k.ndim)
        return jnp.where(options <= k, jnp.exp(fn.log_prob(options)), 0).sum(0)
