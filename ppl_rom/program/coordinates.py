"""Unconstrained coordinates for a program's latents, standard normal under the prior wherever that can be."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.extend.core import get_opaque_trace_state
from jax.scipy.special import ndtr, ndtri
from numpyro import handlers
from numpyro.distributions import constraints, transforms
from numpyro.primitives import Messenger

from ppl_rom.program.likelihood.distributions import core_of, has_layer, support_of
from ppl_rom.program.likelihood.missing import per_step
from ppl_rom.program.likelihood.quantiles import Quantile, has_quantiles
from ppl_rom.program.scan import is_latent, scan_call, wrap_bodies

KEY = "ppl_rom_key"  # in a latent site's `infer`: its name here, before any scope renames it
IMPUTED = "ppl_rom_imputed"  # there too: it stands in for missing readings, and its masked entries are unused
OUTSIDE, FIRST_SCAN = "0", "0.scan1"  # places; see `set_latents`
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


def from_standard_normal(fn: Any) -> list[transforms.Transform] | None:
    """Transforms that take N(0, I) to `fn`, for the families where both tails keep their precision."""
    fn = core_of(fn)
    if type(fn) is dist.Normal:
        return [transforms.AffineTransform(fn.loc, fn.scale)]
    if type(fn) is dist.Uniform:
        return [_Probit(), transforms.AffineTransform(fn.low, fn.high - fn.low)]
    if type(fn) is dist.MultivariateNormal:
        return [_Correlate(fn.loc, jnp.tril(fn.scale_tril))]
    if type(fn) is dist.GaussianRandomWalk:
        return [_Accumulate(), transforms.AffineTransform(0, jnp.expand_dims(fn.scale, -1))]
    if type(fn) in (dist.LogNormal, dist.LogUniform, dist.TransformedDistribution):
        base = None if is_masked(fn.base_dist) else from_standard_normal(fn.base_dist)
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
        diagonal = jnp.diagonal(self.scale_tril, axis1=-2, axis2=-1)
        return jnp.zeros(x.shape[:-1]) + jnp.log(abs(diagonal)).sum(-1)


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
    core, onto_support = core_of(fn), transforms.biject_to(support_of(fn))
    if type(core) is dist.TransformedDistribution and all(
        isinstance(transform, transforms.AffineTransform) for transform in core.transforms
    ):  # its own `support` forgets the ends of its base
        return [*_to_prior_scale(core.base_dist), *core.transforms]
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


def is_masked(fn: dist.Distribution) -> bool:
    return has_layer(fn, dist.MaskedDistribution)


def has_flat_entries(site: dict[str, Any]) -> bool:
    """Whether a mask takes away a latent's density, which other sites must then supply."""
    return is_masked(site["fn"]) and not site["infer"].get(IMPUTED)


def site_transform(site: dict[str, Any], centred: bool) -> transforms.Transform:
    """The map from a latent's coordinates to its value; `centred` leaves it as NumPyro's own samplers do."""
    fn, support = site["fn"], support_of(site["fn"])
    if support.is_discrete:
        as_real = site["infer"].get(IMPUTED) and has_quantiles(core_of(fn))
        return Quantile(core_of(fn)) if as_real else _Whole()
    if centred or has_flat_entries(site):
        return transforms.biject_to(support)
    return transforms.ComposeTransform(from_standard_normal(fn) or _to_prior_scale(fn))


def describe(site: dict[str, Any], transform: transforms.Transform) -> dict[str, Any]:
    """What a latent's non-centred `transform` fixes of its `Site`."""
    return {
        "block_shape": transform.inverse_shape(site["fn"].shape(site["kwargs"]["sample_shape"])),
        "normal": isinstance(transform, Quantile) or from_standard_normal(site["fn"]) is not None,
        "discrete": isinstance(transform, _Whole),
    }


def attach(site: dict[str, Any], figures: Any) -> None:
    """Let a pytree of arrays travel with a site into the trace. Scans stack it."""
    site["intermediates"] = figures


def attached(site: dict[str, Any]) -> Any:
    return site["intermediates"]


class set_latents(handlers.substitute):
    """Give each latent site, in scans and conds too, the value ``choose(key, site, block)``.

    `key` is ``"<place>/<name>"``, where a place such as ``0.scan1.cond2`` counts the control flow around the
    site. `block` is the site's entry in `blocks`, or None; inside scans, it is this step's slice of that.
    """

    def __init__(
        self,
        choose: Callable[[str, dict[str, Any], Any], Any],
        blocks: Mapping[str, Any],
        place: str = OUTSIDE,
    ) -> None:
        self.choose = choose
        self.lengths: list[int] = []  # of the outermost scans met
        self.bodies = [_Body(self, place, blocks)]
        self._replaying_scan, self._previous = False, ""
        super().__init__(substitute_fn=self._value)

    def _value(self, site: dict[str, Any]) -> Any:
        if site["type"] != "sample":
            return None
        value, body = None, self.bodies[-1]
        if is_latent(site) and site["value"] is None:
            key = f"{body.place}/{site['name']}"
            site["infer"] = {IMPUTED: self._made_by_obs_mask(site), **site["infer"], KEY: key}
            value = self.choose(key, site, body.blocks.get(key))
        if len(self.bodies) > 1:
            site["fn"] = per_step(site if value is None else {**site, "value": value})
        self._previous = site["name"]
        return value

    def _made_by_obs_mask(self, site: dict[str, Any]) -> bool:
        """``sample("y", obs_mask=)`` makes two masked sites in a row: "y_observed" and "y_unobserved"."""
        stem = self._previous.removesuffix("_observed")
        return stem != self._previous and site["name"] == f"{stem}_unobserved" and is_masked(site["fn"])

    def process_message(self, msg: dict[str, Any]) -> None:
        self.bodies[0].process_message(msg)
        if msg["type"] == "control_flow":
            call = scan_call(msg)
            self.lengths += [call.length] if call else []
            self._replaying_scan = call is not None  # a scan or cond replays its sites when it ends
            stack = msg["kwargs"]["substitute_stack"]
            stack[:] = [(kind, _indexable(source)) for kind, source in stack]
        elif msg["type"] in ("sample", "deterministic"):
            msg[IN_SCAN] = self._replaying_scan and msg.get("_control_flow_done", False)
            msg[AFTER_SCAN] = bool(self.lengths)
        super().process_message(msg)


def _indexable(source: Any) -> Any:
    """A handler's data as JAX arrays, since a scan indexes its series with a traced step."""
    if not isinstance(source, dict):
        return source
    return {
        name: jnp.asarray(value) if isinstance(value, np.ndarray) else value for name, value in source.items()
    }


class _Body(Messenger):
    """One run of the program, or of the body of a scan or a cond. It hands `blocks` to those inside it."""

    def __init__(self, setter: set_latents, place: str, blocks: Mapping[str, Any]) -> None:
        self.setter, self.place, self.blocks = setter, place, blocks
        self.counts = {"scan": 0, "cond": 0}
        self.jax_trace = get_opaque_trace_state()
        super().__init__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] not in ("sample", "deterministic", "control_flow"):
            return
        if get_opaque_trace_state() != self.jax_trace:
            what = f"Site {msg['name']!r}" if "name" in msg else "A scan or cond of NumPyro's"
            raise ValueError(
                f"{what} is inside a JAX transformation, where NumPyro can't record it. In place of "
                "jax.lax.scan or fori_loop, use numpyro.contrib.control_flow.scan; in place of jax.lax.cond, "
                "numpyro.contrib.control_flow.cond; in place of jax.vmap, numpyro.plate. Apply jax.jit only "
                "to functions without sites."
            )
        if msg["type"] == "control_flow":
            kind = "scan" if scan_call(msg) else "cond"
            self.counts[kind] += 1
            place = f"{self.place}.{kind}{self.counts[kind]}"
            inner = {
                key: block for key, block in self.blocks.items() if key.startswith((f"{place}/", f"{place}."))
            }
            wrap_bodies(msg, partial(self._run_inner, place), inner)

    def _run_inner(self, place: str, run: Callable[[], Any], blocks: Mapping[str, Any]) -> Any:
        self.setter.bodies.append(body := _Body(self.setter, place, blocks))
        try:
            with body:
                return run()
        finally:
            self.setter.bodies.pop()
