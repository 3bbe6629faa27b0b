"""A latent's central value (its mean, or else its location or median), used to turn its noise off."""

from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ppl_rom.internals import of_jax
from ppl_rom.types import Scalar


def centre(fn: dist.Distribution) -> Scalar:
    """Return the mean of the distribution `fn`, or where it has none, its location or median.

    The result broadcasts to ``fn.shape()``. Raises `NotImplementedError` if `fn` gives none of them.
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


def _middle(fn: dist.Distribution) -> Scalar:
    """Return a central value for a distribution that has no mean.

    For a transformed distribution it is the transform of the base's central value, and for a mixture the
    weighted average of its components' central values. For any other it is the median.
    """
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
    """Tell whether the formula for the mean of `fn` holds NaN or inf.

    Testing every mean for NaN as the program runs would hide that a step is polynomial.
    """
    atoms = of_jax.atoms(jax.make_jaxpr(lambda: fn.mean)().jaxpr)
    return any(isinstance(atom, of_jax.Literal) and not np.isfinite(atom.val).all() for atom in atoms)
