"""NaN in an observation means that it is missing, component by component."""

from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from numpyro.primitives import Messenger

_GAUSSIAN_VECTORS = (dist.MultivariateNormal, dist.LowRankMultivariateNormal)


class mask_missing(Messenger):
    """A NumPyro handler that treats NaN in observed values as not observed.

    Independent components are dropped one by one, and a correlated Gaussian is marginalised. Any other
    multivariate observation must be whole or wholly missing. ``sample`` applies this handler itself; wrap a
    model in it for NumPyro's own ``MCMC`` and ``SVI``.

    Args:
        fn: the model.
        exempt: sites at which NaN is a failure, not a gap.
    """

    def __init__(self, fn: Callable[..., Any] | None = None, exempt: Container[str] = ()) -> None:
        self.exempt = exempt
        super().__init__(fn)

    def process_message(self, msg: dict[str, Any]) -> None:
        if not is_observation(msg) or msg["name"] in self.exempt or isinstance(msg["fn"], Gappy):
            return
        value = msg["value"]
        if not jnp.issubdtype(jnp.result_type(value), jnp.floating):
            return
        if isinstance(value, jax.core.Tracer):
            msg["fn"] = Gappy(msg["fn"])
        elif np.isnan(value).any():
            check_gaps(msg["name"], indivisible_dims(msg["fn"]), value)
            msg["fn"] = Gappy(msg["fn"])


def is_observation(site: dict[str, Any]) -> bool:
    """Whether a site holds data. A `numpyro.factor` counts as observed, but holds none."""
    return site["type"] == "sample" and site["is_observed"] and not isinstance(core_of(site["fn"]), dist.Unit)


def core_of(fn: dist.Distribution) -> dist.Distribution:
    """The distribution under any expanding, masking and grouping into events."""
    while isinstance(fn, dist.Independent | dist.ExpandedDistribution | dist.MaskedDistribution | Gappy):
        fn = fn.base_dist
    return fn


def indivisible_dims(fn: dist.Distribution) -> int:
    """How many trailing axes of a value must be present or missing together."""
    fn = core_of(fn)
    return 0 if isinstance(fn, _GAUSSIAN_VECTORS) else fn.event_dim


def check_gaps(name: str, indivisible: int, value: Any) -> None:
    missing, axes = np.isnan(value), tuple(range(-indivisible, 0))
    if (missing.any(axes) != missing.all(axes)).any():
        raise ValueError(
            f"Site {name!r} has partly missing vectors, and its distribution can't be marginalised. Use "
            "independent components or a MultivariateNormal, or set the whole vector to NaN."
        )


class Gappy(dist.Distribution):
    """`base_dist`, whose density leaves out the NaN components of a value."""

    pytree_data_fields = ("base_dist",)

    def __init__(self, base_dist: dist.Distribution) -> None:
        self.base_dist = base_dist
        super().__init__(base_dist.batch_shape, base_dist.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.base_dist.support

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        return self.base_dist.sample(key, sample_shape)

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        return _log_prob(self.base_dist, value)


def _log_prob(fn: Any, value: Any) -> jax.Array:
    if isinstance(fn, dist.Independent):
        return _expanded_log_prob(fn.base_dist, value).sum(tuple(range(-fn.reinterpreted_batch_ndims, 0)))
    if isinstance(fn, dist.ExpandedDistribution):
        return _expanded_log_prob(fn.base_dist, value, fn.batch_shape)
    if isinstance(fn, dist.MaskedDistribution):
        keep = jnp.expand_dims(fn._mask, tuple(range(-fn.event_dim, 0)))
        return _log_prob(fn.base_dist, jnp.where(keep, value, jnp.nan))
    present = ~jnp.isnan(value)
    if isinstance(fn, _GAUSSIAN_VECTORS):
        residuals, log_norm = _marginal_gaussian(fn, value, present)
        return log_norm - (residuals**2).sum(-1) / 2
    axes = tuple(range(-fn.event_dim, 0))
    if not axes:
        fn = _finite_in_gaps(fn, present)
    filled = jnp.where(present.any(axes, keepdims=True), value, fn.support.feasible_like(value))
    if isinstance(fn, dist.CategoricalLogits | dist.CategoricalProbs):  # these index with the value
        return jnp.where(present, jnp.where(fn.support(filled), fn.log_prob(filled.astype(int)), -jnp.inf), 0)
    return jnp.where(present.any(axes), fn.log_prob(filled), 0)


def _expanded_log_prob(fn: Any, value: Any, batch_shape: tuple[int, ...] = ()) -> jax.Array:
    log_prob = _log_prob(fn, value)
    return jnp.broadcast_to(log_prob, jnp.broadcast_shapes(log_prob.shape, batch_shape))


def _finite_in_gaps(fn: Any, present: jax.Array) -> Any:
    """Under a gap a parameter may be NaN too (that reading's error bar), which would spoil gradients."""
    if isinstance(fn, dist.MixtureSameFamily | dist.MixtureGeneral) or any(
        not dist.constraints.is_dependent(rule) and rule.event_dim for rule in fn.arg_constraints.values()
    ):
        return fn

    def fill(leaf: Any) -> Any:
        pointwise = jnp.shape(leaf) == present.shape and jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return jnp.where(present | jnp.isfinite(leaf), leaf, 0.5) if pointwise else leaf

    return jax.tree.map(fill, fn)


def _marginal_gaussian(fn: Any, value: Any, present: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whitened residuals and log normaliser of the present components; the others become unit noise at 0."""
    both = present[..., :, None] & present[..., None, :]
    factor = jnp.linalg.cholesky(jnp.where(both, fn.covariance_matrix, jnp.eye(present.shape[-1])))
    # Inverting the factor, not solving with it, lets all draws share the work when the noise is known.
    inverse = solve_triangular(factor, jnp.broadcast_to(jnp.eye(present.shape[-1]), factor.shape), lower=True)
    residuals = jnp.einsum("...ij,...j->...i", inverse, jnp.where(present, value - fn.loc, 0))
    log_det = jnp.log(jnp.diagonal(factor, axis1=-2, axis2=-1)).sum(-1)
    return residuals, -log_det - present.sum(-1) * np.log(2 * np.pi) / 2


def gaussian_residuals(fn: Any, value: Any) -> tuple[jax.Array, Any] | None:
    """For a Gaussian observation, r with log p = -½|r|² + c, and what c depends on. Otherwise None."""
    while isinstance(fn, dist.Independent | dist.ExpandedDistribution | dist.MaskedDistribution | Gappy):
        if isinstance(fn, dist.MaskedDistribution):
            value = jnp.where(jnp.expand_dims(fn._mask, tuple(range(-fn.event_dim, 0))), value, jnp.nan)
        fn = fn.base_dist
    present = ~jnp.isnan(value)
    if isinstance(fn, _GAUSSIAN_VECTORS):
        return _marginal_gaussian(fn, value, present)
    if isinstance(fn, dist.Normal):
        return jnp.where(present, (value - fn.loc) / fn.scale, 0), fn.scale
    return None
