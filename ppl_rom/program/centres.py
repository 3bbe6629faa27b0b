"""The value that a latent takes when its noise is turned off."""

from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.extend import core
from jax.typing import ArrayLike


def centre(fn: dist.Distribution) -> ArrayLike:
    """The mean of `fn`, or where it has none, its location or median. It broadcasts to ``fn.shape()``.

    Raises `NotImplementedError` if `fn` gives none of them.
    """
    if isinstance(fn, dist.Independent | dist.ExpandedDistribution | dist.MaskedDistribution):
        return centre(fn.base_dist)
    if isinstance(fn, dist.Cauchy | dist.StudentT | dist.MultivariateStudentT):
        return fn.loc
    try:
        mean = fn.mean
    except NotImplementedError:
        return _middle(fn)
    if _may_lack_mean(fn):
        with suppress(NotImplementedError):
            return jnp.where(jnp.isfinite(mean), mean, _middle(fn))
    return mean


def _middle(fn: dist.Distribution) -> ArrayLike:
    if isinstance(fn, dist.TransformedDistribution):
        value = jnp.broadcast_to(centre(fn.base_dist), fn.base_dist.shape())
        return dist.transforms.ComposeTransform(fn.transforms)(value)
    if isinstance(fn, dist.MixtureSameFamily):
        parts = jnp.broadcast_to(centre(fn.component_distribution), fn.component_distribution.shape())
    elif isinstance(fn, dist.MixtureGeneral):
        each = [jnp.broadcast_to(centre(part), fn.shape()) for part in fn.component_distributions]
        parts = jnp.stack(each, fn.mixture_dim)
    else:
        return fn.icdf(jnp.full(fn.shape(), 0.5))
    weights = jnp.expand_dims(fn.mixing_distribution.probs, tuple(range(-fn.event_dim, 0)))
    return (weights * parts).sum(fn.mixture_dim)


def _may_lack_mean(fn: dist.Distribution) -> bool:
    """Whether the formula of its mean holds NaN or inf. Testing every mean would hide polynomial steps."""
    jaxpr = jax.make_jaxpr(lambda: fn.mean)().jaxpr
    atoms = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
    return any(isinstance(atom, core.Literal) and not np.isfinite(atom.val).all() for atom in atoms)
