"""The log density of a distribution: with its support, its parameters' ranges, its masks and its gaps.

NumPyro enforces a support only while validation is on, and a distribution loses that setting whenever it
passes through a JAX transformation, as each one in a scan does. So all densities are evaluated here.

A site's distribution is a *core*, such as a Normal, under *layers* that expand it, mask it, group its axes
into events, stack it along a scan's time axis, or mark NaN as missing.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution, constraints, transforms

from ppl_rom.internals import of_numpyro
from ppl_rom.internals.of_jax import Tracer
from ppl_rom.program.likelihood.gaussian import GAUSSIAN_VECTORS, whiten
from ppl_rom.types import Array, PyTree, Scalar

_MIXTURES = dist.MixtureSameFamily | dist.MixtureGeneral


class _Layer(Distribution):
    """The base of wrappers that draw as `base_dist` does, and enforce its support, masks and missing data."""

    pytree_data_fields: tuple[str, ...] = ("base_dist",)

    def __init__(self, base_dist: Distribution) -> None:
        self.base_dist = base_dist
        super().__init__(base_dist.batch_shape, base_dist.event_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return support_of(self.base_dist)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.base_dist.sample(key, sample_shape)

    def log_prob(self, value: Array, intermediates: PyTree = None) -> jax.Array:
        return log_prob(self, value)


class Gappy(_Layer):
    """The distribution `base_dist`, with a density that leaves out the NaN components of a value."""


class PerStep(_Layer):
    """One step's distribution, which is still evaluated a step at a time after scans have stacked it.

    Without this wrapper, its stacked scalar parameters could broadcast the time axis against another axis,
    and a user's own class would lose the attributes that it doesn't declare to JAX.

    Attributes:
        steps: zeros, with an axis for each scan that has stacked it.
    """

    pytree_data_fields = ("steps", "arrays")
    pytree_aux_fields = ("settings",)

    def __init__(self, base_dist: Distribution) -> None:
        super().__init__(base_dist)
        self.steps = np.zeros((), np.int8)
        loose = of_numpyro.undeclared_attributes(core_of(base_dist))
        self.arrays = {name: value for name, value in loose.items() if _holds_arrays(value)}
        self.settings = tuple(item for item in loose.items() if item[0] not in self.arrays)

    @classmethod
    def tree_unflatten(cls, aux_data: object, params: PyTree) -> "PerStep":
        fn = super().tree_unflatten(aux_data, params)
        if isinstance(core := core_of(fn), Distribution):
            vars(core).update(fn.settings, **fn.arrays)
        return fn


@of_numpyro.after_stacking
def _with_time_axes(fn: PerStep) -> PerStep:
    """Bring the batch shape of `fn` up to date, after its arrays have gained or lost a time axis."""
    return of_numpyro.with_batch_shape(fn, fn.steps.shape + fn.base_dist.batch_shape)


def per_step(fn: Distribution, value: Array | None) -> Distribution:
    """Wrap the distribution of a site in a scan or a cond, so that it is scored a step at a time.

    It is first expanded to the batch shape of the site's `value`. One that is already wrapped is left alone.
    """
    wrapped = any(isinstance(layer, PerStep) for layer in layers(fn))
    return fn if wrapped else PerStep(spread_over(fn, value))


def spread_over(fn: Distribution, value: Array | None) -> Distribution:
    """Expand `fn` to the batch axes of `value`, which may repeat it. If their shapes clash, return `fn`."""
    shape = fn.shape() if value is None else jnp.shape(value)
    batch_shape = shape[: len(shape) - fn.event_dim]
    return fn.expand(batch_shape) if broadcasts(fn.shape(), shape) else fn


def broadcasts(shape: tuple[int, ...], onto: tuple[int, ...]) -> bool:
    """Tell whether an array of `shape` can be broadcast to the shape `onto`."""
    pairs = zip(reversed(shape), reversed(onto), strict=False)
    return len(shape) <= len(onto) and all(size in (1, full) for size, full in pairs)


def _holds_arrays(value: object) -> bool:
    return all(isinstance(leaf, jax.Array | np.ndarray | float) for leaf in jax.tree.leaves(value))


def is_floating(array: Scalar) -> bool:
    """Tell whether an array holds real floating-point numbers, so that NaN can mark its gaps."""
    return jnp.issubdtype(jnp.result_type(array), jnp.floating)


def partly_missing(missing: Array, axes: int) -> Array | np.bool_:
    """Tell whether the mask `missing` covers some but not all of any slice along its last `axes` axes."""
    return (missing.any(_last(axes)) != missing.all(_last(axes))).any()


def layers(fn: Distribution) -> Iterator[Distribution]:
    """Yield `fn`, and then the distribution inside each wrapper that expands, masks, stacks or groups it."""
    yield fn
    if isinstance(fn, dist.Independent | dist.ExpandedDistribution | dist.MaskedDistribution | _Layer):
        yield from layers(fn.base_dist)


def core_of(fn: Distribution) -> Distribution:
    """Return the distribution under all expanding, masking, stacking and grouping into events."""
    return list(layers(fn))[-1]


def is_masked(fn: Distribution) -> bool:
    """Tell whether a mask covers `fn`."""
    return any(isinstance(layer, dist.MaskedDistribution) for layer in layers(fn))


def stacked_shape(fn: Distribution) -> tuple[int, ...]:
    """Return the lengths of the scans that have stacked `fn`, outermost first."""
    return next((layer.steps.shape for layer in layers(fn) if isinstance(layer, PerStep)), ())


def support_of(fn: Distribution) -> constraints.Constraint:
    """Return the support of `fn`. A distribution that names none may take any real value."""
    core = core_of(fn)
    support = constraints.real if core.support is None else core.support
    grouped = fn.event_dim - support.event_dim
    return constraints.independent(support, grouped) if grouped > 0 else support


def support_bounds(fn: Distribution) -> list[Scalar]:
    """Return the arrays that fix where the density is positive, also under transforms and in mixtures."""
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


def may_vanish(fn: Distribution) -> bool:
    """Tell whether finite, valid parameters can give a possible reading zero density. A user's class may."""
    if not type(core_of(fn)).__module__.startswith("numpyro.") or support_of(fn).is_discrete:
        return True
    return any(isinstance(bound, Tracer) for bound in support_bounds(fn))


class _Reading(NamedTuple):
    """One step's value and its distribution without wrappers, with what they said of masks and gaps."""

    core: Distribution
    value: jax.Array
    kept: Array | bool  # the masks, over the batch axes of `core`; True if there are none
    # None unless NaN means missing. Then it says whether any vector of any step is partly missing: shared by
    # all steps, it stays a branch under `vmap`.
    gaps: Array | bool | None

    def present(self) -> jax.Array:
        """Return a mask of the components of `value` that are neither masked nor missing."""
        kept = jnp.broadcast_to(jnp.expand_dims(self.kept, _last(self.core.event_dim)), self.value.shape)
        return kept if self.gaps is None else kept & ~jnp.isnan(self.value)


def log_prob(fn: Distribution, value: Array, *, masks: bool = True, inside: bool = False) -> jax.Array:
    """Return the pointwise log density: -inf outside the support, or where a parameter is out of its range.

    Args:
        masks: whether masked entries are left out.
        inside: whether `value` was made to lie in the support, which only rounding could then deny.
    """

    def score(reading: _Reading) -> jax.Array:
        return _core_log_prob(reading if masks else reading._replace(kept=True), inside)

    shape = jnp.broadcast_shapes(jnp.shape(value), fn.shape())
    own = core_of(fn).event_dim
    terms = jnp.broadcast_to(_on_core(score, fn, value), shape[: len(shape) - own])
    return terms.sum(_last(fn.event_dim - own))


def gaussian_residuals(fn: Distribution, value: Array) -> tuple[jax.Array, Array] | None:
    """Write a Gaussian's log density at `value` as -½|r|² + c. Return residuals r, and what c depends on.

    Masked and missing entries are left out. Returns None for any other distribution.
    """

    def residuals(reading: _Reading) -> tuple[jax.Array, Array]:
        core, value, _, gaps = reading
        if isinstance(core, GAUSSIAN_VECTORS):
            return whiten(core, value, reading.present(), False if gaps is None else gaps)
        return jnp.where(reading.present(), (value - core.loc) / core.scale, 0), core.scale

    gaussian = type(core_of(fn)) in (dist.Normal, *GAUSSIAN_VECTORS)  # a subclass may have its own density
    return _on_core(residuals, fn, value) if gaussian else None


def latent_penalties(fn: Distribution, value: Array, may_fail: bool) -> list[jax.Array]:
    """Return scalar terms, normally 0, that mark a latent's log density as invalid.

    They are for a latent that is scored by its standard normal coordinates, which can't show such faults. One
    term is -inf if a parameter is out of its range. If its parameters `may_fail`, one is NaN if `value` is.
    """

    def total(reading: _Reading) -> list[jax.Array]:
        return [] if isinstance(penalty := _penalty(reading.core), int) else [penalty.sum()]

    terms = [term.sum() for term in _on_core(total, fn, value)]
    if may_fail:
        terms.append(jnp.where(jnp.isnan(jnp.sum(value)), jnp.nan, 0))
    return terms


def _last(count: int) -> tuple[int, ...]:
    return tuple(range(-count, 0))


def _on_core(visit: Callable[[_Reading], PyTree], fn: Distribution, value: Array) -> PyTree:
    """Call `visit` on the distribution inside the wrappers of `fn`, with `value` and the wrappers' masks.

    If scans have stacked `fn`, it is visited a step at a time, and the results are stacked.
    """
    own = core_of(fn).event_dim

    def unwrap(fn: Distribution, value: Array, kept: PyTree, gaps: PyTree) -> PyTree:
        """Collect the wrappers' masks and missing-data flag, and then visit the distribution inside them."""
        value = jnp.broadcast_to(jnp.asarray(value), jnp.broadcast_shapes(jnp.shape(value), fn.shape()))
        for layer in layers(fn):
            if gaps is None and isinstance(layer, Gappy):
                gaps = own > 0 and partly_missing(jnp.isnan(value), own)
            if isinstance(layer, dist.MaskedDistribution):
                kept = kept & jnp.expand_dims(of_numpyro.mask_of(layer), _last(layer.event_dim - own))
            if isinstance(layer, PerStep) and layer.steps.ndim:
                return each_step(layer, value, kept, gaps)
        return visit(_Reading(core_of(fn), value, kept, gaps))

    def each_step(fn: PerStep, value: jax.Array, kept: PyTree, gaps: PyTree) -> PyTree:
        """Visit each time step of a distribution that a scan has stacked, by `vmap`."""
        leaves, tree = jax.tree.flatten(fn)

        def one(leaves: list[jax.Array], value: jax.Array, kept: jax.Array | None) -> PyTree:
            step = _with_time_axes(jax.tree.unflatten(tree, leaves))
            return unwrap(step, value, True if kept is None else kept, gaps)

        masks = None if kept is True else jnp.broadcast_to(kept, value.shape[: value.ndim - own])
        return jax.vmap(one)(leaves, value, masks)

    return unwrap(fn, value, kept=True, gaps=None)


def _core_log_prob(reading: _Reading, inside: bool) -> jax.Array:
    """Return the log density of the unmasked, non-missing entries. The others can't spoil its gradient."""
    fn, value, kept, gaps = reading
    if kept is True and gaps is None:
        return _enforced_log_prob(fn, value, inside)
    if isinstance(fn, dist.Unit):
        return jnp.where(kept, fn.log_prob(value), 0)
    present, axes = reading.present(), _last(fn.event_dim)
    if gaps is not None and type(fn) in GAUSSIAN_VECTORS:
        residuals, log_norm = whiten(fn, value, present, gaps)
        return log_norm - (residuals**2).sum(-1) / 2
    if not axes:
        fn = _finite_in_gaps(fn, present)
    filled = jnp.where(present.any(axes, keepdims=True), value, _feasible_like(fn, value))
    return jnp.where(present.any(axes), _enforced_log_prob(fn, filled, inside), 0)


def _enforced_log_prob(fn: Distribution, value: jax.Array, inside: bool) -> jax.Array:
    """Return NumPyro's log density, made -inf outside the support or where a parameter is out of range.

    `fn` has no wrappers. `inside` says that `value` is known to lie in the support, which is then not tested.
    """
    support, indexes = support_of(fn), isinstance(fn, dist.CategoricalLogits | dist.CategoricalProbs)
    terms = _validating(fn, itself=False).log_prob(value.astype(int) if indexes else value)
    # `validate_args=False` is how a program gives fractions to a discrete family.
    fractions = support.is_discrete and of_numpyro.refuses_validation(fn)
    if _is_bounded(fn) and not (inside or (fractions and fn.event_dim)):
        terms = jnp.where(support(jnp.round(value) if fractions else value), terms, -jnp.inf)
    penalty = _penalty(fn)
    return terms if isinstance(penalty, int) else jnp.where(penalty == 0, terms, penalty)


def _is_bounded(fn: Distribution) -> bool:
    """Tell whether `fn` has a support to enforce. A mixture leaves that to its components."""
    support = support_of(fn)
    real = getattr(support, "base_constraint", support) is constraints.real
    return not (real or isinstance(fn, _MIXTURES))


def _validating(fn: PyTree, itself: bool = True) -> PyTree:
    """Return a copy of `fn` whose inner distributions enforce their supports, unless told not to."""
    if isinstance(fn, list):
        return list(map(_validating, fn))
    if not isinstance(fn, Distribution):
        return fn
    twin = copy(fn)
    vars(twin).update({name: _validating(value) for name, value in vars(fn).items()})
    if not isinstance(fn, dist.Unit):
        of_numpyro.set_validation(twin, itself and _is_bounded(fn) and not of_numpyro.refuses_validation(fn))
    return twin


def _parts(fn: Distribution) -> list[Distribution]:
    """Return the distributions that `fn` is built from."""
    if isinstance(fn, dist.MixtureSameFamily):
        return [fn.mixing_distribution, fn.component_distribution]
    if isinstance(fn, dist.MixtureGeneral):
        return [fn.mixing_distribution, *fn.component_distributions]
    return [fn.base_dist] if isinstance(getattr(fn, "base_dist", None), Distribution) else []


def _penalty(fn: Distribution) -> jax.Array | int:
    """Return, over the batch axes, 0 or else -inf where a parameter lies beyond an end of its range.

    The ends themselves count as valid, since rounding reaches them. A bound that is NaN gives NaN, which
    marks a failed solve and which the support would hide. The integer 0 means that nothing can be wrong.
    """
    penalty: jax.Array | int = 0
    for name, rule in fn.arg_constraints.items():
        if (parameter := vars(fn).get(name)) is None:
            continue
        traced, axes = isinstance(parameter, Tracer), _last(_event_dim(rule))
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


def _event_dim(rule: constraints.Constraint) -> int:
    return 0 if constraints.is_dependent(rule) else rule.event_dim


def _beyond(parameter: Array, rule: constraints.Constraint) -> Iterator[Array]:
    """For each bound of the constraint `rule`, yield a mask of where `parameter` lies beyond it."""
    rule = getattr(rule, "base_constraint", rule)
    if rule is constraints.simplex:
        yield parameter < 0
    if hasattr(rule, "lower_bound") and rule is not constraints.circular:
        yield parameter < rule.lower_bound
    if hasattr(rule, "upper_bound") and rule is not constraints.circular:
        yield parameter > rule.upper_bound


def _feasible_like(fn: Distribution, value: jax.Array) -> Scalar:
    """Return something to score in place of a missing value, at which gradients are finite."""
    support = support_of(fn)
    with suppress(NotImplementedError):
        if isinstance(fn, _MIXTURES) and not support.is_discrete and support_bounds(fn):
            first, axis = core_of(_parts(fn)[1]), -1 - fn.event_dim  # a value in the first component serves
            if isinstance(fn, dist.MixtureGeneral):
                return _feasible_like(first, value)
            each = jnp.repeat(jnp.expand_dims(value, axis), fn.mixture_size, axis)
            return jnp.take(jnp.broadcast_to(_feasible_like(first, each), each.shape), 0, axis)
        if type(fn) is dist.TransformedDistribution:
            moved = transforms.ComposeTransform(fn.transforms)
            return moved(_feasible_like(core_of(fn.base_dist), jnp.zeros(moved.inverse_shape(value.shape))))
        if fn.support is not None:
            return support.feasible_like(value)
    return 0.5 if is_floating(value) else 0


def _finite_in_gaps(fn: Distribution, present: jax.Array) -> Distribution:
    """Replace parameters that are 0 or not finite where no value is `present`, to keep gradients finite.

    The error bar of a missing observation may be such a parameter.
    """
    if isinstance(fn, _MIXTURES) or any(map(_event_dim, fn.arg_constraints.values())):
        return fn

    def fill(leaf: Array) -> Array:
        pointwise = jnp.shape(leaf) == present.shape and is_floating(leaf)
        return jnp.where(present | (jnp.isfinite(leaf) & (leaf != 0)), leaf, 0.5) if pointwise else leaf

    return jax.tree.map(fill, PerStep(fn)).base_dist
