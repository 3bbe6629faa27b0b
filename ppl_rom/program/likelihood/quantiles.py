"""A whole number as a function of a standard normal one, so that every sampler can draw missing counts."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri
from jax.scipy.stats import norm
from numpyro.distributions import Distribution

from ppl_rom.internals.of_jax import Tracer
from ppl_rom.internals.of_numpyro import FunctionTransform

_LARGEST = 2**29  # twice this still fits in int32


def has_quantiles(fn: Distribution) -> bool:
    """Tell whether the discrete `fn` has a distribution function, or a known list of values to sum over."""
    fixed = not isinstance(getattr(fn.support, "upper_bound", 1), Tracer)
    return type(fn).cdf is not Distribution.cdf or (fn.has_enumerate_support and fixed)


def quantile_transform(fn: Distribution) -> FunctionTransform:
    """Return the inverse-CDF map from a standard normal z to a value k of the discrete distribution `fn`.

    k is the least whole number with F(k) ≥ Φ(z), where F is the CDF of `fn` and Φ the standard normal CDF.
    The map's "Jacobian" φ(z) / p(k) turns the probability p(k) into the standard normal density φ(z). Its
    inverse gives the z in the middle, by probability, of those that lead to k.
    """
    least = getattr(fn.support, "lower_bound", 0)
    most = getattr(fn.support, "upper_bound", 1 if fn.has_enumerate_support else _LARGEST)

    def cdf(fn: Distribution, k: jax.Array) -> jax.Array:
        if type(fn).cdf is not Distribution.cdf:
            return fn.cdf(k)
        options = jnp.arange(np.max(most) + 1).reshape(-1, *[1] * k.ndim)
        return jnp.where(options <= k, jnp.exp(fn.log_prob(options)), 0).sum(0)

    def quantile(z: jax.Array) -> jax.Array:
        """Search for the least whole number whose CDF reaches the standard normal CDF at `z`."""
        level, fixed = jax.lax.stop_gradient((ndtr(z), fn))
        start = jnp.asarray(least, int)

        def narrow(bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            """Bisect, but at most double the distance from the lower end of the support."""
            below, above = bracket
            trial = jnp.minimum((below + above + 1) // 2, 2 * below - start + 2)
            short = (cdf(fixed, trial) < level) & (trial < above)
            return jnp.where(short, trial, below), jnp.where(short, above, trial)

        bracket = jnp.full(z.shape, start - 1), jnp.full(z.shape, most, int)
        _, above = jax.lax.while_loop(_is_wide, narrow, bracket)
        return above

    def middle(k: jax.Array) -> jax.Array:
        up_to_k = cdf(fn, jnp.asarray(k, int))
        return ndtri(up_to_k - jnp.exp(fn.log_prob(k)) / 2)

    return FunctionTransform(quantile, middle, lambda z, k: norm.logpdf(z) - fn.log_prob(k))


def _is_wide(bracket: tuple[jax.Array, jax.Array]) -> jax.Array:
    """Tell whether any bisection interval (below, above) still has a whole number strictly inside it."""
    below, above = bracket
    return (above - below > 1).any()
