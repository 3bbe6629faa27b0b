"""Running the pieces of a program around its scan, with latents at given coordinates. For tracing only."""

from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import handlers, primitives
from numpyro.ops.pytree import PytreeTrace

from ppl_rom.program import coordinates
from ppl_rom.program.likelihood.distributions import (
    core_of,
    gaussian_residuals,
    latent_penalties,
    log_prob,
    stacked_shape,
    support_bounds,
)
from ppl_rom.program.likelihood.imputation import replace_readings
from ppl_rom.program.likelihood.missing import mask_missing
from ppl_rom.program.markov import NotMarkovError, site_log_prob
from ppl_rom.program.scan import ScanCall, Trace, isolated, scan_call, substituted
from ppl_rom.program.sites import Site
from ppl_rom.transport.gaussian import standard_normal_log_density

Blocks = dict[str, Any]  # non-centred coordinates, by site name

# Around a scan, these act through its call or not at all: they see its sites only when it has ended.
_SPENT = (
    handlers.condition,
    handlers.do,
    handlers.reparam,
    handlers.replay,
    handlers.seed,
    handlers.substitute,
    handlers.trace,
    mask_missing,
    replace_readings,
)


@dataclass(frozen=True)
class Scan:
    """A scan whose steps can run on their own as they do under the handlers around it.

    Attributes:
        substitutions: for each `condition` and `substitute`, its kind, and its data or function.
        around: the other handlers, outermost first.
        series: what these hold for each step, by their position, with the time axis first.
    """

    call: ScanCall
    substitutions: list[tuple[str, Any]]
    around: list[primitives.Messenger]
    series: tuple[list[dict[str, Any]], list[Any]]

    @property
    def xs(self) -> Any:
        return self.call.xs, self.series

    def run_step(self, carry: Any, row: Any, blocks: Blocks, sites: Sequence[Site], key: Any = None) -> Any:
        """`run_sites` for one step, given its `row` of `xs`."""
        x, (values, factors) = row
        stack = [
            (kind, source | own if own else source)
            for (kind, source), own in zip(self.substitutions, values, strict=True)
        ]
        step = substituted(self.call.step, stack, _refuse_series)
        around = [
            handler if factor is None else _for_one_step(handler, factor)
            for handler, factor in zip(self.around, factors, strict=True)
        ]
        return run_sites(
            lambda: step(carry, x), blocks, sites, key, around=around, place=coordinates.FIRST_SCAN
        )


def _refuse_series(name: str) -> None:
    raise NotMarkovError(f"a handler gives {name!r} a series that can't be split into steps")


class _for_one_step(primitives.Messenger):
    """A `mask` or `scale` whose array is a series for the sites that have fewer axes than it."""

    def __init__(self, handler: Any, row: jax.Array) -> None:
        self.handler, self.row = handler, row
        super().__init__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample":
            timed = self.row.ndim >= len(msg["fn"].batch_shape)
            (type(self.handler)(None, self.row) if timed else self.handler).process_message(msg)


class _Reached(Exception):
    pass


class _stop(primitives.Messenger):
    def process_message(self, msg: dict[str, Any]) -> None:
        if call := scan_call(msg):
            around = primitives._PYRO_STACK[primitives._PYRO_STACK.index(self) + 1 :]
            raise _Reached(call, msg["kwargs"]["substitute_stack"], around)


class given_scan(primitives.Messenger):
    """Let `fn`'s scan return `carry` and `stacked` without running."""

    def __init__(self, carry: Any, stacked: Any, fn: Callable[[], Any]) -> None:
        self.carry, self.stacked = carry, stacked
        super().__init__(fn)

    def process_message(self, msg: dict[str, Any]) -> None:
        if call := scan_call(msg):
            msg["value"] = (call.length, None, self.carry), (PytreeTrace({}), self.stacked)


def reach_scan(run: Callable[[], Any], inside: Sequence[Site]) -> Scan:
    """Stop `run` at its scan, which has the sites `inside`."""
    try:
        with _stop():
            run()
    except _Reached as reached:
        call, substitutions, around = reached.args
    else:
        raise NotMarkovError("its scan is inside other control flow")
    if call.reverse:
        raise NotMarkovError("its scan runs in reverse")
    if any(kind == "replay" for kind, _ in substitutions):
        raise NotMarkovError("its scan runs under a replay handler")

    def series_in(source: Any) -> dict[str, Any]:
        return {
            name: jnp.asarray(value)
            for name, value in (source.items() if isinstance(source, dict) else ())
            if any(site.name.endswith(name) and site.shape == jnp.shape(value) for site in inside)
        }

    def series_of(handler: Any) -> Any:
        name = {handlers.mask: "mask", handlers.scale: "scale"}.get(type(handler))
        timed = name and jnp.shape(getattr(handler, name))[:1] == (call.length,)
        return getattr(handler, name) if name and timed else None

    around = [handler for handler in around if not isinstance(handler, _SPENT)]
    series = [series_in(source) for _, source in substitutions], list(map(series_of, around))
    return Scan(call, substitutions, around, series)


def run_sites(
    run: Callable[[], Any],
    blocks: Blocks,
    sites: Sequence[Site],
    key: Any = None,
    held: Container[str] = (),
    around: Sequence[primitives.Messenger] = (),
    place: str = coordinates.OUTSIDE,
) -> tuple[Any, dict[str, Any]]:
    """What `run` returns with its latents at the coordinates `blocks`, and what its `sites` give.

    ``"curved"`` holds all that makes the log weight differ from -½|residuals|². Given a `key`, latents
    whose coordinates aren't standard normal are drawn from their distributions instead, unless they are
    `held`, and `blocks` is updated. ``"log_drawn"`` has the log density of each such latent's draw, over
    that of N(0, I). ``"edges"`` has what bounds the support of each observation. `run` runs under the
    handlers `around`, at `place`: see `coordinates.set_latents`.
    """
    latents = {site.key: site for site in sites if site.kind == "latent"}
    others = [site for site in latents.values() if not site.normal]
    keys = {
        site.name: jax.random.split(jax.random.fold_in(key, sites.index(site)), site.steps[site.in_scan :])
        for site in others
        if key is not None and site.name not in held
    }

    def choose(name: str, message: dict[str, Any], given: tuple[jax.Array, Any]) -> jax.Array:
        site, (block, own_key) = latents[name], given
        transform = coordinates.site_transform(message, centred=False)
        if own_key is not None:
            try:
                block = transform.inv(message["fn"].sample(own_key, message["kwargs"]["sample_shape"]))
            except NotImplementedError:
                raise NotMarkovError(f"{site.name!r} can't be drawn from its prior") from None
        value = transform(block)
        if not site.normal:
            log_det = jnp.sum(transform.log_abs_det_jacobian(block, value))
            reference = 0 if site.discrete else standard_normal_log_density(block.ravel())
            coordinates.attach(message, (block, log_det - reference))
        return value

    given = {name: (blocks[site.name], keys.get(site.name)) for name, site in latents.items()}
    exempt = [site.name for site in sites if site.kind == "observed" and site.dependent]
    with isolated(), handlers.trace() as trace, ExitStack() as stack:
        for handler in (mask_missing(exempt=exempt), *around, coordinates.set_latents(choose, given, place)):
            stack.enter_context(handler)
        result = run()
    blocks.update({name: coordinates.attached(trace[name])[0] for name in keys})
    return result, _site_outputs(trace, blocks, sites)


def _site_outputs(trace: Trace, blocks: Blocks, sites: Sequence[Site]) -> dict[str, Any]:
    dtype = jnp.result_type(float)
    log_prior, log_priors, log_drawn = jnp.zeros((), dtype), {}, {}
    curved: list[Any] = []
    for site in (site for site in sites if site.kind == "latent"):
        message = trace[site.name]
        fn, value = message["fn"], message["value"]
        if site.normal:
            # NaN before the scan reaches its state; testing for it there would tie fed noise to the start.
            log_prior += sum(latent_penalties(fn, value, may_fail=site.dependent and site.in_scan))
            continue
        own, change = site_log_prob(message).sum(), coordinates.attached(message)[1].sum()
        log_prior, log_priors[site.name] = log_prior + own + change, own
        log_drawn[site.name] = change + (
            own if site.proper else log_prob(fn, value, masks=False, inside=True).sum()
        )
        curved += [own, blocks[site.name]]
    weighing = {site.name: trace[site.name] for site in sites if site.kind in ("observed", "factor")}
    log_likelihood = {name: site_log_prob(message) for name, message in weighing.items()}
    residuals: list[Any] = []
    for name, message in weighing.items():
        parts = gaussian_residuals(message["fn"], message["value"]) if message["scale"] is None else None
        residuals.append(parts[0] if parts else jnp.zeros(0))
        curved.append(parts[1] if parts else log_likelihood[name])
    return {
        "log_prior": log_prior,
        "log_priors": log_priors,
        "log_drawn": log_drawn,
        "log_likelihood": log_likelihood,
        "residuals": join(residuals, dtype),
        "curved": curved,
        "kinks": join(map(_kinks, weighing.values()), dtype),
        "edges": {name: _edges(message) for name, message in weighing.items()},
        "values": {s.name: trace[s.name]["value"] for s in sites if s.kind in ("latent", "deterministic")},
        "observations": {
            s.name: trace[s.name]["value"] for s in sites if s.kind == "observed" and not s.dependent
        },
    }


def _edges(site: dict[str, Any]) -> list[Any]:
    """The bounds of a site's support, and the value that must stay within them."""
    bounds = support_bounds(site["fn"])
    return [*bounds, site["value"]] if bounds else []


def _kinks(site: dict[str, Any]) -> jax.Array:
    """For a Laplace observation, which has no curvature, its location over its standard deviation."""
    core = core_of(site["fn"])
    kinked = isinstance(core, dist.Laplace | dist.AsymmetricLaplace | dist.AsymmetricLaplaceQuantile)
    if not kinked or stacked_shape(site["fn"]):
        return jnp.zeros(0)
    slope = jax.grad(lambda value: log_prob(site["fn"], value).sum())(jnp.asarray(site["value"], float))
    return jnp.where(slope != 0, core.loc / jax.lax.stop_gradient(core.variance) ** 0.5, 0)  # 0 in gaps


def as_state(carry: Sequence[Any], dtype: Any) -> jax.Array:
    """A carry's leaves, end to end. A whole number that `dtype` would round becomes NaN."""

    def exactly(leaf: jax.Array) -> jax.Array:
        if not jnp.issubdtype(leaf.dtype, jnp.integer):
            return leaf
        return jnp.where(leaf.astype(dtype).astype(leaf.dtype) == leaf, leaf.astype(dtype), jnp.nan)

    return join((exactly(jnp.asarray(leaf)) for leaf in carry), dtype)


def join(arrays: Iterable[Any], dtype: Any) -> jax.Array:
    parts = [jnp.ravel(array).astype(dtype) for array in arrays]
    return jnp.concatenate(parts) if parts else jnp.zeros(0, dtype)
