"""Running the pieces of a program around its scan, with latents at given coordinates. For tracing only."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import handlers, primitives
from numpyro.ops.pytree import PytreeTrace

from ppl_rom.program import coordinates
from ppl_rom.program.markov import NotMarkovError, site_log_prob
from ppl_rom.program.missing import core_of, gaussian_residuals, mask_missing
from ppl_rom.program.scan import HANDLER_LOCK, ScanCall, scan_call
from ppl_rom.program.sites import Site
from ppl_rom.transport.gaussian import standard_normal_log_density

Blocks = dict[str, Any]  # non-centred coordinates, by site name


class _Reached(Exception):
    pass


class _stop(primitives.Messenger):
    def process_message(self, msg: dict[str, Any]) -> None:
        if call := scan_call(msg):
            around = primitives._PYRO_STACK[primitives._PYRO_STACK.index(self) + 1 :]
            if others := [type(item).__name__ for item in around if not isinstance(item, mask_missing)]:
                raise NotMarkovError(f"its scan runs under the handlers {others}; move them into the step")
            if call.reverse:
                raise NotMarkovError("its scan runs in reverse")
            raise _Reached(call)


class given_scan(primitives.Messenger):
    """Let `fn`'s scan return `carry` and `stacked` without running."""

    def __init__(self, carry: Any, stacked: Any, fn: Callable[[], Any]) -> None:
        self.carry, self.stacked = carry, stacked
        super().__init__(fn)

    def process_message(self, msg: dict[str, Any]) -> None:
        if call := scan_call(msg):
            msg["value"] = (call.length, None, self.carry), (PytreeTrace({}), self.stacked)


def reach_scan(run: Callable[[], Any]) -> ScanCall:
    """Stop `run` at its scan."""
    try:
        with _stop():
            run()
    except _Reached as reached:
        return reached.args[0]
    raise NotMarkovError("its scan is inside other control flow")


def run_sites(
    run: Callable[[], Any], blocks: Blocks, sites: Sequence[Site], key: Any = None, held: Container[str] = ()
) -> tuple[Any, dict[str, Any]]:
    """What `run` returns with its latents at the coordinates `blocks`, and what its `sites` give.

    ``"curved"`` holds all that makes the log weight differ from -½|residuals|². Given a `key`, latents
    whose coordinates aren't standard normal are drawn from their prior instead, unless they are `held`, and
    `blocks` is updated. ``"log_drawn"`` has each such latent's own part of the log weight. ``"edges"``
    names the uniform observations.
    """
    latents = {site.key.partition("/")[2]: site for site in sites if site.kind == "latent"}

    def choose(name: str, message: dict[str, Any], _: Any) -> jax.Array:
        site = latents[name.partition("/")[2]]
        transform = coordinates.site_transform(message["fn"], centred=False)
        if key is not None and not site.normal and site.name not in held:
            own = jax.random.fold_in(key, sites.index(site))
            try:
                drawn = message["fn"].sample(own, message["kwargs"]["sample_shape"])
            except NotImplementedError:
                raise NotMarkovError(f"{site.name!r} can't be drawn from its prior") from None
            blocks[site.name] = transform.inv(drawn)
        block = blocks[site.name]
        value = transform(block)
        if not site.normal:
            log_det = jnp.sum(transform.log_abs_det_jacobian(block, value))
            reference = 0 if site.discrete else standard_normal_log_density(block.ravel())
            coordinates.side_output(f"/{site.name}", log_det - reference)
        elif (invalid := coordinates.invalid_width(message["fn"])) is not False:
            coordinates.side_output(f"{name}/width", jnp.where(invalid, -jnp.inf, 0))
        return value

    exempt = [site.name for site in sites if site.kind == "observed" and site.dependent]
    setter = coordinates.set_latents(choose, {})
    with HANDLER_LOCK, handlers.block(), handlers.trace() as trace, mask_missing(exempt=exempt), setter:
        result = run()
    priors = [site_log_prob(trace[site.name]).sum() for site in latents.values() if not site.normal]
    weighing = [site for site in sites if site.kind in ("observed", "factor")]
    log_likelihood = {site.name: site_log_prob(trace[site.name]) for site in weighing}
    residuals: list[Any] = []
    curved: list[Any] = [priors, [blocks[site.name] for site in latents.values() if not site.normal]]
    for site in weighing:
        message = trace[site.name]
        parts = gaussian_residuals(message["fn"], message["value"]) if message["scale"] is None else None
        residuals.append(parts[0] if parts else jnp.zeros(0))
        curved.append(parts[1] if parts else log_likelihood[site.name])
    dtype, sides = jnp.result_type(float), coordinates.side_outputs(trace)
    log_drawn = {
        site.name: trace[site.name]["fn"].log_prob(trace[site.name]["value"]).sum() + side
        for site in latents.values()
        for name, side in sides.items()
        if f"/{name}".endswith(f"//{site.name}{coordinates.SIDE_OUTPUT}")
    }
    return result, {
        "log_prior": sum([*priors, *sides.values()], jnp.zeros((), dtype)),
        "log_drawn": log_drawn,
        "log_likelihood": log_likelihood,
        "residuals": join(residuals, dtype),
        "curved": curved,
        "kinks": join(map(_kinks, (trace[site.name] for site in weighing)), dtype),
        "edges": {s.name: () for s in weighing if isinstance(core_of(trace[s.name]["fn"]), dist.Uniform)},
        "values": {s.name: trace[s.name]["value"] for s in sites if s.kind in ("latent", "deterministic")},
        "observations": {
            s.name: trace[s.name]["value"] for s in sites if s.kind == "observed" and not s.dependent
        },
    }


def _kinks(site: dict[str, Any]) -> jax.Array:
    """For a Laplace observation, which has no curvature, its location over its standard deviation."""
    core = core_of(site["fn"])
    if not isinstance(core, dist.Laplace | dist.AsymmetricLaplace | dist.AsymmetricLaplaceQuantile):
        return jnp.zeros(0)
    slope = jax.grad(lambda value: site["fn"].log_prob(value).sum())(jnp.asarray(site["value"], float))
    return jnp.where(slope != 0, core.loc / jax.lax.stop_gradient(core.variance) ** 0.5, 0)  # 0 in gaps


def join(arrays: Iterable[Any], dtype: Any) -> jax.Array:
    parts = [jnp.ravel(array).astype(dtype) for array in arrays]
    return jnp.concatenate(parts) if parts else jnp.zeros(0, dtype)
