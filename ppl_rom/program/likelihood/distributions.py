"""The log density of a distribution: with its support, its parameters' ranges, its masks and its gaps.

NumPyro enforces a support only while validation is on, and a distribution loses that setting whenever it
passes through a JAX transformation, as each one in a scan does. So all densities are evaluated here.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro.distributions import constraints, transforms
from numpyro.distributions.batch_util import promote_batch_shape

from ppl_rom.program.likelihood.gaussian import GaussianVector, whiten

_MIXTURES = dist.MixtureSameFamily | dist.MixtureGeneral


class _Wrapper(dist.Distribution):
    pytree_data_fields: tuple[str, ...] = ("base_dist",)

    def __init__(self, base_dist: dist.Distribution) -> None:
        self.base_dist = base_dist
        super().__init__(base_dist.batch_shape, base_dist.event_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return support_of(self.base_dist)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> ArrayLike:
        return self.base_dist.sample(key, sample_shape)

    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> jax.Array:
        return log_prob(self, value)


class Gappy(_Wrapper):
    """`base_dist`, whose density leaves out the NaN components of a value."""


class PerStep(_Wrapper):
    """One step's distribution, which is still evaluated a step at a time after scans have stacked it.

    Stacked bare, its scalar parameters could pair the time axis with another, and a user's own class would
    lose the attributes that it doesn't declare to JAX.

    Attributes:
        steps: zeros, with an axis for each scan that has stacked it.
    """

    pytree_data_fields = ("steps", "arrays")
    pytree_aux_fields = ("settings",)

    def __init__(self, base_dist: dist.Distribution) -> None:
        super().__init__(base_dist)
        self.steps = np.zeros((), np.int8)
        core = core_of(base_dist)
        declared = (*core.gather_pytree_data_fields(), *core.gather_pytree_aux_fields())
        loose = {name: value for name, value in vars(core).items() if name not in declared}
        self.arrays = {name: value for name, value in loose.items() if _holds_arrays(value)}
        self.settings = tuple(item for item in loose.items() if item[0] not in self.arrays)

    @classmethod
    def tree_unflatten(cls, aux_data: Any, params: Any) -> "PerStep":
        fn: Any = super().tree_unflatten(aux_data, params)
        if isinstance(core := core_of(fn), dist.Distribution):
            vars(core).update(fn.settings, **fn.arrays)
        return fn


@promote_batch_shape.register
def _after_stacking(fn: PerStep) -> PerStep:
    fn = copy(fn)
    fn._batch_shape = fn.steps.shape + fn.base_dist.batch_shape
    return fn


def _holds_arrays(value: object) -> bool:
    return all(isinstance(leaf, jax.Array | np.ndarray | float) for leaf in jax.tree.leaves(value))


def layers(fn: dist.Distribution) -> Iterator[Any]:
    """`fn`, and what lies under each expanding, masking, stacking or grouping into events."""
    yield fn
    if isinstance(fn, dist.Independent | dist.ExpandedDistribution | dist.MaskedDistribution | _Wrapper):
        yield from layers(fn.base_dist)


def core_of(fn: dist.Distribution) -> Any:
    return list(layers(fn))[-1]


def has_layer(fn: dist.Distribution, kind: type) -> bool:
    return any(isinstance(layer, kind) for layer in layers(fn))


def stacked_shape(fn: dist.Distribution) -> tuple[int, ...]:
    """The lengths of the scans that have stacked `fn`, outermost first."""
    return next((layer.steps.shape for layer in layers(fn) if isinstance(layer, PerStep)), ())


def support_of(fn: dist.Distribution) -> constraints.Constraint:
    """A distribution that names no support may take any real value."""
    core = core_of(fn)
    support = constraints.real if core.support is None else core.support
    grouped = fn.event_dim - support.event_dim
    return constraints.independent(support, grouped) if grouped > 0 else support


def log_prob(fn: dist.Distribution, value: Any, *, masks: bool = True, inside: bool = False) -> jax.Array:
    """The pointwise log density: -inf outside the support or where a parameter is out of its range.

    Args:
        masks: whether masked entries are left out.
        inside: whether `value` was made to lie in the support, which only rounding could then deny.
    """

    def score(core: Any, value: Any, kept: Any, gaps: Any) -> jax.Array:
        return _core_log_prob(core, value, kept if masks else True, gaps, inside)

    shape = jnp.broadcast_shapes(jnp.shape(value), fn.shape())
    own = core_of(fn).event_dim
    terms = jnp.broadcast_to(_on_core(score, fn, value), shape[: len(shape) - own])
    return terms.sum(_last(fn.event_dim - own))


def gaussian_residuals(fn: dist.Distribution, value: Any) -> tuple[jax.Array, Any] | None:
    """For a Gaussian observation, r with log p = -½|r|² + c, and what c depends on. Otherwise None."""

    def residuals(core: Any, value: Any, kept: Any, gaps: Any) -> tuple[jax.Array, Any]:
        present = _present(core, value, kept, gaps)
        if isinstance(core, GaussianVector):
            return whiten(core, value, present, False if gaps is None else gaps)
        return jnp.where(present, (value - core.loc) / core.scale, 0), core.scale

    # A subclass may have a density of its own.
    gaussian = type(core_of(fn)) in (dist.Normal, dist.MultivariateNormal, dist.LowRankMultivariateNormal)
    return _on_core(residuals, fn, value) if gaussian else None


def latent_penalties(fn: dist.Distribution, value: Any, may_fail: bool) -> list[jax.Array]:
    """What a latent's density adds to that of its standard normal coordinates: scalars that are mostly 0.

    One is -inf if a parameter is out of its range. If its parameters `may_fail`, one is NaN if `value` is.
    """

    def total(core: Any, *_: Any) -> list[jax.Array]:
        return [] if isinstance(penalty := _penalty(core), int) else [penalty.sum()]

    terms = [term.sum() for term in _on_core(total, fn, value)]
    return [*terms, jnp.where(jnp.isnan(jnp.sum(value)), jnp.nan, 0)] if may_fail else terms


def support_bounds(fn: dist.Distribution) -> list[Any]:
    """Arrays that fix where the density is positive, also under transforms and in mixtures."""
    fn = core_of(fn)
    if isinstance(fn, _MIXTURES):
        return [bound for part in _parts(fn) for bound in support_bounds(part)]
    bounds = jax.tree.leaves(fn.support)
    if type(fn) is dist.TransformedDistribution:
        base = core_of(fn.base_dist).support
        ends = [getattr(base, name) for name in ("lower_bound", "upper_bound") if hasattr(base, name)]
        at_zero = all(isinstance(end, int | float) and end == 0 for end in ends)
        bounds += support_bounds(fn.base_dist)
        for transform in fn.transforms if ends else ():
            stays = at_zero and isinstance(transform, transforms.AffineTransform)  # scaling leaves 0 in place
            bounds += [transform.loc] if stays else jax.tree.leaves(transform)
            at_zero = stays and isinstance(transform.loc, int | float) and transform.loc == 0
    return bounds


def may_vanish(fn: dist.Distribution) -> bool:
    """Whether finite, valid parameters can give a possible reading zero density. A user's class may."""
    if not type(core_of(fn)).__module__.startswith("numpyro.") or support_of(fn).is_discrete:
        return True
    return any(isinstance(bound, jax.core.Tracer) for bound in support_bounds(fn))


def _last(count: int) -> tuple[int, ...]:
    return tuple(range(-count, 0))


def _on_core(visit: Callable[..., Any], fn: Any, value: Any, kept: Any = True, gaps: Any = None) -> Any:
    """``visit(core, value, kept, gaps)`` for each step.

    `kept` is the masks, over the core's batch axes. `gaps` is None unless NaN means missing, and then says
    whether any vector of any step is partly missing: shared by all steps, it stays a branch under `vmap`.
    """
    own = core_of(fn).event_dim
    value = jnp.asarray(value)
    value = jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, fn.shape()))
    for layer in layers(fn):
        if gaps is None and isinstance(layer, Gappy):
            gaps = (
                (jnp.isnan(value).any(_last(own)) != jnp.isnan(value).all(_last(own))).any() if own else False
            )
        if isinstance(layer, dist.MaskedDistribution):
            kept = kept & jnp.expand_dims(layer._mask, _last(layer.event_dim - own))
        if isinstance(layer, PerStep) and layer.steps.ndim:
            return _each_step(visit, layer, value, kept, gaps)
    return visit(core_of(fn), value, kept, gaps)


def _each_step(visit: Callable[..., Any], fn: PerStep, value: jax.Array, kept: Any, gaps: Any) -> Any:
    leaves, tree = jax.tree.flatten(fn)

    def one(leaves: list[jax.Array], value: jax.Array, kept: Any) -> Any:
        step = jax.tree.unflatten(tree, leaves)
        step._batch_shape = step.steps.shape + step.base_dist.batch_shape
        return _on_core(visit, step, value, True if kept is None else kept, gaps)

    batch_shape = value.shape[: value.ndim - core_of(fn).event_dim]
    return jax.vmap(one)(leaves, value, None if kept is True else jnp.broadcast_to(kept, batch_shape))


def _present(fn: Any, value: jax.Array, kept: Any, gaps: Any) -> jax.Array:
    present = jnp.broadcast_to(jnp.expand_dims(kept, _last(fn.event_dim)), value.shape)
    return present if gaps is None else present & ~jnp.isnan(value)


def _core_log_prob(fn: Any, value: jax.Array, kept: Any, gaps: Any, inside: bool) -> jax.Array:
    if kept is True and gaps is None:
        return _enforced_log_prob(fn, value, inside)
    if isinstance(fn, dist.Unit):
        return jnp.where(kept, fn.log_prob(value), 0)
    present = _present(fn, value, kept, gaps)
    if gaps is not None and type(fn) in GaussianVector.__args__:
        residuals, log_norm = whiten(fn, value, present, gaps)
        return log_norm - (residuals**2).sum(-1) / 2
    axes = _last(fn.event_dim)
    if not axes:
        fn = _finite_in_gaps(fn, present)
    filled = jnp.where(present.any(axes, keepdims=True), value, _feasible_like(fn, value))
    return jnp.where(present.any(axes), _enforced_log_prob(fn, filled, inside), 0)


def _enforced_log_prob(fn: Any, value: jax.Array, inside: bool) -> jax.Array:
    support, indexes = support_of(fn), isinstance(fn, dist.CategoricalLogits | dist.CategoricalProbs)
    terms = _validating(fn, False).log_prob(value.astype(int) if indexes else value)
    # `validate_args=False` is how a program gives fractions to a discrete family.
    fractions = support.is_discrete and vars(fn).get("_validate_args") is False
    if not (inside or _is_real(support) or isinstance(fn, _MIXTURES) or (fractions and fn.event_dim)):
        terms = jnp.where(support(jnp.round(value) if fractions else value), terms, -jnp.inf)
    penalty = _penalty(fn)
    return terms if isinstance(penalty, int) else jnp.where(penalty == 0, terms, penalty)


def _is_real(support: constraints.Constraint) -> bool:
    return getattr(support, "base_constraint", support) is constraints.real


def _validating(fn: Any, itself: bool = True) -> Any:
    """A copy of `fn` whose inner distributions enforce their supports, unless they were told not to."""
    if isinstance(fn, list):
        return list(map(_validating, fn))
    if not isinstance(fn, dist.Distribution):
        return fn
    fields = vars(fn)
    fn = copy(fn)
    vars(fn).update({name: _validating(value) for name, value in fields.items()})
    if not isinstance(fn, dist.Unit):
        bounded = not (_is_real(support_of(fn)) or isinstance(fn, _MIXTURES))
        fn._validate_args = itself and bounded and fields.get("_validate_args") is not False
    return fn


def _parts(fn: Any) -> list[Any]:
    """The distributions that `fn` is built from."""
    if isinstance(fn, dist.MixtureSameFamily):
        return [fn.mixing_distribution, fn.component_distribution]
    if isinstance(fn, dist.MixtureGeneral):
        return [fn.mixing_distribution, *fn.component_distributions]
    return [fn.base_dist] if isinstance(getattr(fn, "base_dist", None), dist.Distribution) else []


def _penalty(fn: Any) -> Any:
    """Over the batch axes: 0, or -inf where a parameter lies beyond an end of its range.

    The ends themselves count as valid, since rounding reaches them. A bound that is NaN gives NaN, which
    marks a failed solve and which the support would hide.
    """
    penalty: Any = 0
    for name, rule in fn.arg_constraints.items():
        if (parameter := vars(fn).get(name)) is None:
            continue
        traced, dependent = isinstance(parameter, jax.core.Tracer), constraints.is_dependent(rule)
        axes = _last(0 if dependent else rule.event_dim)
        for beyond in _beyond(parameter if traced else np.asarray(parameter), rule):
            if traced or beyond.any():
                penalty += jnp.where(beyond.any(axes), -jnp.inf, 0)
        if traced and name in ("low", "high"):
            penalty += jnp.where(jnp.isnan(parameter).any(axes), jnp.nan, 0)
    if all(vars(fn).get(name) is not None for name in ("low", "high")):
        penalty += jnp.where(fn.low > fn.high, -jnp.inf, 0)
    for part in _parts(fn):
        if not isinstance(inner := _penalty(part), int):
            components = isinstance(fn, dist.MixtureSameFamily) and part is fn.component_distribution
            extra = 1 if components else len(part.batch_shape) - len(fn.batch_shape)
            penalty += (inner + jnp.zeros(part.batch_shape)).sum(_last(extra))
    return penalty


def _beyond(parameter: Any, rule: Any) -> Iterator[Any]:
    rule = getattr(rule, "base_constraint", rule)
    if rule is constraints.simplex:
        yield parameter < 0
    if hasattr(rule, "lower_bound") and rule is not constraints.circular:
        yield parameter < rule.lower_bound
    if hasattr(rule, "upper_bound") and rule is not constraints.circular:
        yield parameter > rule.upper_bound


def _feasible_like(fn: Any, value: jax.Array) -> Any:
    """Something to score in place of a missing value, at which gradients are finite."""
    support = support_of(fn)
    with suppress(NotImplementedError):
        if isinstance(fn, _MIXTURES) and not support.is_discrete and support_bounds(fn):
            return _feasible_component(fn, value)
        if type(fn) is dist.TransformedDistribution:
            moved = transforms.ComposeTransform(fn.transforms)
            return moved(_feasible_like(core_of(fn.base_dist), jnp.zeros(moved.inverse_shape(value.shape))))
        if fn.support is not None:
            return support.feasible_like(value)
    return 0.5 if jnp.issubdtype(value.dtype, jnp.floating) else 0


def _feasible_component(fn: Any, value: jax.Array) -> Any:
    first = core_of(_parts(fn)[1])
    if isinstance(fn, dist.MixtureGeneral):
        return _feasible_like(first, value)
    axis = -1 - fn.event_dim
    each = jnp.repeat(jnp.expand_dims(value, axis), fn.mixture_size, axis)
    return jnp.take(jnp.broadcast_to(_feasible_like(first, each), each.shape), 0, axis)


def _finite_in_gaps(fn: Any, present: jax.Array) -> Any:
    """Under a gap a parameter may be NaN or 0 (that reading's error bar), which would spoil gradients."""
    if isinstance(fn, _MIXTURES) or any(
        not constraints.is_dependent(rule) and rule.event_dim for rule in fn.arg_constraints.values()
    ):
        return fn

    def fill(leaf: Any) -> Any:
        pointwise = jnp.shape(leaf) == present.shape and jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return jnp.where(present | (jnp.isfinite(leaf) & (leaf != 0)), leaf, 0.5) if pointwise else leaf

    return jax.tree.map(fill, PerStep(fn)).base_dist
