"""The transforms between a latent's value x and the unconstrained coordinates z that samplers move in.

By default the coordinates are non-centred: x = T(z), where T depends on the parameters of the latent's prior.
Where the family allows it, T is chosen so that z is exactly N(0, I) under that prior. For other families it
only puts the bulk of the prior near z = 0, at a width of about one.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import ndtr, ndtri
from numpyro.distributions import constraints, transforms
from numpyro.distributions.transforms import AffineTransform, Transform

from ppl_rom.internals.of_numpyro import FunctionTransform, Message
from ppl_rom.program.likelihood.distributions import core_of, is_masked, support_of
from ppl_rom.program.likelihood.imputation import IMPUTED
from ppl_rom.program.likelihood.quantiles import has_quantiles, quantile_transform

_LOCATION_SCALE = (dist.Cauchy, dist.Gumbel, dist.Laplace, dist.Logistic, dist.SoftLaplace, dist.StudentT)

_NORMAL_CDF = FunctionTransform(ndtr, ndtri, lambda z, _: -(z**2 + np.log(2 * np.pi)) / 2)
_CUMULATIVE_SUM = FunctionTransform(
    forward=lambda z: jnp.cumsum(z, axis=-1),
    inverse=lambda x: jnp.diff(x, axis=-1, prepend=0),
    log_jacobian=lambda z, _: jnp.zeros(z.shape[:-1]),
    domain=constraints.real_vector,
)
ROUNDING = FunctionTransform(  # a discrete latent's coordinates are its values, held as floats
    forward=lambda z: jnp.round(z).astype(int),
    inverse=lambda x: jnp.asarray(x, float),
    log_jacobian=lambda z, _: jnp.zeros(jnp.shape(z)),
)


def site_transform(site: Message, centred: bool = False) -> Transform:
    """Return the transform from a latent's unconstrained coordinates to its value.

    With `centred`, it is the plain map onto the support that NumPyro's own samplers use.
    """
    fn, support = site["fn"], support_of(site["fn"])
    if support.is_discrete:
        return quantile_transform(core_of(fn)) if _is_missing_count(site) else ROUNDING
    if centred or has_flat_entries(site):
        return transforms.biject_to(support)
    return transforms.ComposeTransform(_from_standard_normal(fn) or _to_prior_scale(fn))


def has_normal_coordinates(site: Message) -> bool:
    """Tell whether a latent's non-centred coordinates are exactly N(0, I) under its own distribution."""
    return _is_missing_count(site) or bool(_from_standard_normal(site["fn"]))


def has_flat_entries(site: Message) -> bool:
    """Tell whether a mask takes away the density of some entries of a latent. Other sites must supply it."""
    return is_masked(site["fn"]) and not site["infer"].get(IMPUTED)


def _is_missing_count(site: Message) -> bool:
    """Tell whether a latent stands for missing discrete observations, and can be drawn by its inverse CDF."""
    discrete = support_of(site["fn"]).is_discrete
    return bool(discrete and site["infer"].get(IMPUTED) and has_quantiles(core_of(site["fn"])))


def _from_standard_normal(fn: dist.Distribution) -> list[Transform]:
    """Return transforms that take N(0, I) to `fn`, or none unless both its tails keep their precision."""
    fn = core_of(fn)
    if type(fn) is dist.Normal:
        return [AffineTransform(fn.loc, fn.scale)]
    if type(fn) is dist.Uniform:
        return [_NORMAL_CDF, AffineTransform(fn.low, fn.high - fn.low)]
    if type(fn) is dist.MultivariateNormal:
        return [_correlate(fn.loc, jnp.tril(fn.scale_tril))]
    if type(fn) is dist.GaussianRandomWalk:
        return [_CUMULATIVE_SUM, AffineTransform(0, jnp.expand_dims(fn.scale, -1))]
    if type(fn) in (dist.LogNormal, dist.LogUniform, dist.TransformedDistribution):
        base = [] if is_masked(fn.base_dist) else _from_standard_normal(fn.base_dist)
        return base and [*base, *fn.transforms]
    return []


def _correlate(loc: jax.Array, factor: jax.Array) -> Transform:
    """Return x = loc + L z, for a lower triangular `factor` L (..., n, n).

    NumPyro's LowerCholeskyAffine does this with other operations, which would change the digests in files.
    """

    def log_jacobian(z: jax.Array, _: jax.Array) -> jax.Array:
        diagonal = jnp.diagonal(factor, axis1=-2, axis2=-1)
        return jnp.zeros(z.shape[:-1]) + jnp.log(abs(diagonal)).sum(-1)

    return FunctionTransform(
        forward=lambda z: loc + jnp.einsum("...ij,...j->...i", factor, z),
        inverse=lambda x: jnp.linalg.solve(factor, (x - loc)[..., None])[..., 0],
        log_jacobian=log_jacobian,
        domain=constraints.real_vector,
    )


def _to_prior_scale(fn: dist.Distribution) -> list[Transform]:
    """Return transforms onto the support of `fn` that put its bulk near the origin, if it has a scale."""
    core, onto_support = core_of(fn), transforms.biject_to(support_of(fn))
    transformed = type(core) is dist.TransformedDistribution
    if transformed and all(isinstance(part, AffineTransform) for part in core.transforms):
        # The `support` of such a distribution forgets the bounds of its base.
        return [*_to_prior_scale(core.base_dist), *core.transforms]
    if isinstance(core, _LOCATION_SCALE):
        return [AffineTransform(core.loc, core.scale)]
    if isinstance(core, dist.HalfNormal | dist.HalfCauchy):
        return [onto_support, AffineTransform(0, core.scale)]
    if isinstance(core, dist.Exponential | dist.Gamma):
        return [onto_support, AffineTransform(0, core.mean)]
    if isinstance(core, dist.InverseGamma):
        return [onto_support, AffineTransform(0, core.rate / core.concentration)]
    if isinstance(core, dist.LeftTruncatedDistribution):
        width = jnp.hypot(core.base_dist.scale, jnp.maximum(core.base_dist.loc - core.low, 0))
        return [transforms.ExpTransform(), AffineTransform(core.low, width)]
    return [onto_support]
