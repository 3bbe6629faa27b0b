"""Unconstrained coordinates for a program's latents, standard normal under the prior wherever that can be."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import ndtr, ndtri
from numpyro import handlers
from numpyro.distributions import constraints, transforms

from ppl_rom.program.scan import Trace, is_latent, scan_call

KEY = "ppl_rom_key"  # in a latent site's `infer`: its name here, before any scope renames it
SIDE_OUTPUT = "ppl_rom_side_output"  # marks the deterministic sites that carry our figures out of a scan
IN_SCAN, AFTER_SCAN = "ppl_rom_in_scan", "ppl_rom_after_scan"  # flags on sites

_LOCATION_SCALE = (dist.Cauchy, dist.Gumbel, dist.Laplace, dist.Logistic, dist.SoftLaplace, dist.StudentT)


class _Probit(transforms.ParameterFreeTransform):
    codomain = constraints.unit_interval

    def __call__(self, x: Any) -> Any:
        return ndtr(x)

    def _inverse(self, y: Any) -> Any:
        return ndtri(y)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        return -(x**2 + np.log(2 * np.pi)) / 2


def _ungrouped(fn: Any) -> Any:
    while isinstance(fn, dist.Independent | dist.ExpandedDistribution):
        fn = fn.base_dist
    return fn


def from_standard_normal(fn: Any) -> list[transforms.Transform] | None:
    """Transforms that take N(0, I) to `fn`, for the families where both tails keep their precision."""
    fn = _ungrouped(fn)
    if type(fn) is dist.Normal:
        return [transforms.AffineTransform(fn.loc, fn.scale)]
    if type(fn) is dist.Uniform:
        return [_Probit(), transforms.AffineTransform(fn.low, fn.high - fn.low)]
    if type(fn) is dist.MultivariateNormal:
        return [_Correlate(fn.loc, fn.scale_tril)]
    if type(fn) is dist.GaussianRandomWalk:
        return [_Accumulate(), transforms.AffineTransform(0, jnp.expand_dims(fn.scale, -1))]
    if type(fn) in (dist.LogNormal, dist.LogUniform, dist.TransformedDistribution):
        base = from_standard_normal(fn.base_dist)
        return base and [*base, *fn.transforms]
    return None


class _Correlate(transforms.Transform):
    """x = loc + L z. Unlike NumPyro's LowerCholeskyAffine, L may have batch axes."""

    domain = codomain = constraints.real_vector

    def __init__(self, loc: Any, scale_tril: Any) -> None:
        self.loc, self.scale_tril = loc, scale_tril

    def __call__(self, x: Any) -> Any:
        return self.loc + jnp.einsum("...ij,...j->...i", self.scale_tril, x)

    def _inverse(self, y: Any) -> Any:
        return jnp.linalg.solve(self.scale_tril, (y - self.loc)[..., None])[..., 0]

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        return jnp.zeros(x.shape[:-1]) + jnp.log(jnp.diagonal(self.scale_tril, axis1=-2, axis2=-1)).sum(-1)


class _Accumulate(transforms.ParameterFreeTransform):
    domain = codomain = constraints.real_vector

    def __call__(self, x: Any) -> Any:
        return jnp.cumsum(x, axis=-1)

    def _inverse(self, y: Any) -> Any:
        return jnp.diff(y, axis=-1, prepend=0)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        return jnp.zeros(x.shape[:-1])


class _Whole(transforms.ParameterFreeTransform):
    """A discrete latent's coordinates are its values, held as floats."""

    def __call__(self, x: Any) -> Any:
        return jnp.round(x).astype(int)

    def _inverse(self, y: Any) -> Any:
        return jnp.asarray(y, float)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        return jnp.zeros(jnp.shape(x))


def _to_prior_scale(fn: Any) -> list[transforms.Transform]:
    """Transforms onto the support of `fn` that put the prior's bulk near the origin, where it has a scale."""
    core, onto_support = _ungrouped(fn), transforms.biject_to(fn.support)
    if isinstance(core, _LOCATION_SCALE):
        return [transforms.AffineTransform(core.loc, core.scale)]
    if isinstance(core, dist.HalfNormal | dist.HalfCauchy):
        return [onto_support, transforms.AffineTransform(0, core.scale)]
    if isinstance(core, dist.Exponential | dist.Gamma):
        return [onto_support, transforms.AffineTransform(0, core.mean)]
    if isinstance(core, dist.InverseGamma):
        return [onto_support, transforms.AffineTransform(0, core.rate / core.concentration)]
    if isinstance(core, dist.LeftTruncatedDistribution):
        width = jnp.hypot(core.base_dist.scale, jnp.maximum(core.base_dist.loc - core.low, 0))
        return [transforms.ExpTransform(), transforms.AffineTransform(core.low, width)]
    return [onto_support]


def site_transform(fn: Any, centred: bool) -> transforms.Transform:
    """The map from a latent's coordinates to its value; `centred` leaves it as NumPyro's own samplers do."""
    if fn.support.is_discrete:
        return _Whole()
    if centred:
        return transforms.biject_to(fn.support)
    return transforms.ComposeTransform(from_standard_normal(fn) or _to_prior_scale(fn))


def invalid_width(fn: Any) -> Any:
    """Whether latents or data have made a normal's scale, or a uniform's width, negative."""
    fn = _ungrouped(fn)
    if isinstance(fn, dist.TransformedDistribution):
        return invalid_width(fn.base_dist)
    width = fn.high - fn.low if isinstance(fn, dist.Uniform) else getattr(fn, "scale", None)
    return jnp.any(width < 0) if isinstance(width, jax.core.Tracer) else False


def coordinate_shape(site: dict[str, Any], transform: transforms.Transform) -> tuple[int, ...]:
    return transform.inverse_shape(site["fn"].shape(site["kwargs"]["sample_shape"]))


def side_output(key: str, value: Any) -> None:
    numpyro.deterministic(f"{key}{SIDE_OUTPUT}", value)


def side_outputs(trace: Trace) -> dict[str, Any]:
    """What `side_output` recorded, in the latents' order, with a leading time axis inside scans."""
    return {name: site["value"] for name, site in trace.items() if name.endswith(SIDE_OUTPUT)}


class set_latents(handlers.substitute):
    """Give each latent site, in scans too, the value ``choose(key, site, block)``.

    `key` is ``"<scan number>/<name>"``, with 0 outside scans. `block` is the site's entry in `blocks`, or
    None; inside a scan, it is this step's slice of that entry.
    """

    def __init__(self, choose: Callable[[str, dict[str, Any], Any], Any], blocks: Mapping[str, Any]) -> None:
        self.choose, self.blocks = choose, blocks
        self.lengths: list[int] = []  # of the scans met
        self.scan, self.step_blocks, self._replaying_scan = 0, blocks, False
        super().__init__(substitute_fn=self._value)

    def _value(self, site: dict[str, Any]) -> Any:
        if site["type"] == "sample" and site["is_observed"] and self.scan:
            site["fn"] = _spread_over(site["fn"], site["value"])
        if not is_latent(site) or site["value"] is not None:
            return None
        key = f"{self.scan}/{site['name']}"
        site["infer"] = {**site["infer"], KEY: key}
        return self.choose(key, site, self.step_blocks.get(key))

    def process_message(self, msg: dict[str, Any]) -> None:
        if call := scan_call(msg):
            self.lengths.append(call.length)
            number = len(self.lengths)

            def step(carry: Any, inputs: tuple[Any, Any]) -> tuple[Any, Any]:
                self.scan, self.step_blocks = number, inputs[0]
                result = call.step(carry, inputs[1])
                self.scan, self.step_blocks = 0, self.blocks
                return result

            mine = {key: block for key, block in self.blocks.items() if key.startswith(f"{number}/")}
            msg["args"] = call._replace(step=step, xs=(mine, call.xs))
        elif msg["type"] in ("sample", "deterministic"):
            msg[IN_SCAN] = self._replaying_scan and msg.get("_control_flow_done", False)
            msg[AFTER_SCAN] = bool(self.lengths)
        if msg["type"] == "control_flow":
            self._replaying_scan = call is not None  # a scan or cond replays its sites when it ends
        super().process_message(msg)


def _spread_over(fn: Any, value: Any) -> Any:
    """`fn` with as many batch axes as `value`. Stacking steps would otherwise pair them with time."""
    missing = jnp.ndim(value) - len(fn.shape())
    return fn.expand(jnp.shape(value)[:missing] + fn.batch_shape) if missing > 0 else fn
