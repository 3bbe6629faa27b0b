"""Running and scoring a program one time step at a time, for filters and other sequential methods.

The program's density must factor as p(θ) Π p(step t | carry, θ), where θ holds the latents before its scan.
The code before the scan is called the first *move*, and each step of the scan is another. This module runs a
step on its own, as it runs inside the whole program, and computes a move's log weight.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import handlers

from ppl_rom.internals.of_numpyro import Message, Messenger, attach, attached, draw_value, weights_of
from ppl_rom.program.coordinates import site_transform
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.latents import FIRST_SCAN
from ppl_rom.program.likelihood import distributions
from ppl_rom.program.likelihood.distributions import latent_penalties, log_prob
from ppl_rom.program.likelihood.imputation import replace_readings
from ppl_rom.program.likelihood.missing import is_observation, mask_missing
from ppl_rom.program.pieces import Blocks, ModelPiece, join, site_residuals
from ppl_rom.program.running import intercept
from ppl_rom.program.scan import reach_scan, run_step, run_to_scan, substituted
from ppl_rom.program.sites import Site, of_kind
from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.types import Array, Model, PyTree

# Around a scan, these act through its call or not at all: they see its sites only when it has ended.
_SETS_VALUES = handlers.condition | handlers.do | handlers.replay | handlers.seed | handlers.substitute
_SPENT = _SETS_VALUES | handlers.reparam | handlers.trace | mask_missing | replace_readings


class NotMarkovError(ValueError):
    """The program's density is not that of the code before one scan times those of the scan's steps."""


class Scan:
    """A program's first scan, captured by calling ``run()`` up to it, so that its steps can run one by one.

    `sites` are the sites inside it. Raises `NotMarkovError` if it is inside other control flow, runs in
    reverse, or is under a replay handler.

    Attributes:
        xs: the scan's own inputs, and the series that handlers around it hold, all with the time axis first.
    """

    def __init__(self, run: Callable[[], object], sites: Sequence[Site]) -> None:
        if (reached := reach_scan(run)) is None:
            raise NotMarkovError("its scan is inside other control flow")
        self.call, self.substitutions, around = reached
        if self.call.reverse:
            raise NotMarkovError("its scan runs in reverse")
        if any(kind == "replay" for kind, _ in self.substitutions):
            raise NotMarkovError("its scan runs under a replay handler")
        self.sites = sites
        self.around = [handler for handler in around if not isinstance(handler, _SPENT)]
        values = [self._series_in(source) for _, source in self.substitutions]
        self.xs = self.call.xs, values, list(map(self._series_of, self.around))

    def step(self, carry: PyTree, row: PyTree) -> ModelPiece:
        """Return the step that starts from `carry`, and takes one `row` of `xs`."""
        x, values, weights = row
        pairs = zip(self.substitutions, values, strict=True)
        stack = [(kind, source | own if own else source) for (kind, source), own in pairs]
        around = [
            handler if weight is None else intercept(partial(_weigh_step, handler, weight))
            for handler, weight in zip(self.around, weights, strict=True)
        ]
        step = substituted(self.call.step, stack, _refuse_series)
        return ModelPiece(partial(step, carry, x), self.sites, around, FIRST_SCAN)

    def _series_in(self, source: object) -> dict[str, jax.Array]:
        """Return the entries of a handler's data that hold a value for each step of a site in the scan."""
        return {
            name: jnp.asarray(value)
            for name, value in (source.items() if isinstance(source, dict) else ())
            if any(site.name.endswith(name) and site.shape == jnp.shape(value) for site in self.sites)
        }

    def _series_of(self, handler: Messenger) -> Array | None:
        """Return the array of a `mask` or `scale` handler, if it has a row for each step."""
        weights = weights_of(handler)
        timed = weights is not None and jnp.shape(weights)[:1] == (self.call.length,)
        return weights if timed else None


def _refuse_series(name: str) -> None:
    raise NotMarkovError(f"a handler gives {name!r} a series that can't be split into steps")


def _weigh_step(handler: Messenger, row: jax.Array, msg: Message) -> None:
    """Apply a `mask` or `scale` handler, whose array has a row for each time step, to a site in one step.

    A site with fewer batch axes than that array gets this step's `row`. Any other gets the whole array.
    """
    if msg["type"] == "sample":
        if row.ndim >= len(msg["fn"].batch_shape):
            handler = type(handler)(None, row)
        handler.process_message(msg)


def weigh_move(piece: ModelPiece, blocks: Blocks) -> tuple[PyTree, dict[str, PyTree]]:
    """Run one scan step, or the code before the scan, at the latent coordinates `blocks`, and score it.

    Returns what the code returned, and its sites' values and log densities (`ModelPiece.outputs`) with these:

    - "log_prior": log p(blocks) - log N(blocks; 0, I). The densities by site move to "log_priors".
    - "log_drawn": for each latent that isn't standard normal, that ratio for a draw from its distribution.
    - "residuals": the standardised residuals r of the Gaussian observations.
    - "curved": all that makes the log prior and log-likelihood differ from -½|r|² plus a constant.
    - "kinks": stand-ins for the curvature of Laplace observations.
    - "edges": for each observation with a bounded support, the bounds and the value that must keep to them.
    """
    result, trace = piece.run_at(blocks)
    outputs = piece.outputs(trace)
    likelihood, densities = outputs["log_likelihood"], outputs["log_prior"]
    log_prior, log_drawn, edges = jnp.zeros(()), {}, {}
    residuals, curved = [], []
    for site in of_kind(piece.sites, "latent"):
        message, block = trace[site.name], blocks[site.name]
        fn, value = message["fn"], message["value"]
        if site.normal:
            # A NaN before the scan reaches its state anyway. Testing for it there would make the initial
            # weight depend on step noise that is drawn before the scan.
            log_prior += sum(latent_penalties(fn, value, may_fail=site.dependent and site.in_scan))
            continue
        own = densities[site.name].sum()
        reference = 0 if site.discrete else standard_normal_log_density(block.ravel())
        change = attached(message).sum() - reference
        drawn = own if site.proper else log_prob(fn, value, masks=False, inside=True).sum()
        log_prior = log_prior + own + change
        log_drawn[site.name] = change + drawn
        curved += [own, block]
    for name, terms in likelihood.items():
        whitened, rest = site_residuals(trace[name]) or (jnp.zeros(0), terms)
        residuals.append(whitened)
        curved.append(rest)
        if bounds := distributions.support_bounds(trace[name]["fn"]):
            edges[name] = [*bounds, trace[name]["value"]]
    kinks = join(_kinks(trace[name]) for name in likelihood)
    outputs.update(log_prior=log_prior, log_priors=densities, log_drawn=log_drawn)
    outputs.update(residuals=join(residuals), curved=curved, kinks=kinks, edges=edges)
    return result, outputs


def _kinks(site: Message) -> jax.Array:
    """Return a Laplace observation's location over its standard deviation; for other sites, an empty array.

    A Laplace log density has no second derivative to give its curvature. That of -½|result|² stands in for
    it.
    """
    fn, core = site["fn"], distributions.core_of(site["fn"])
    kinked = isinstance(core, dist.Laplace | dist.AsymmetricLaplace | dist.AsymmetricLaplaceQuantile)
    if not kinked or distributions.stacked_shape(fn):
        return jnp.zeros(0)
    reading = jnp.asarray(site["value"], float)
    slope = jax.grad(lambda value: log_prob(fn, value).sum())(reading)
    return jnp.where(slope != 0, core.loc / jax.lax.stop_gradient(core.variance) ** 0.5, 0)  # 0 in gaps


def draw_move(piece: ModelPiece, blocks: Blocks, key: jax.Array, names: Container[str]) -> Blocks:
    """Draw from their priors those of the latents `names` whose coordinates aren't standard normal.

    Returns their coordinates. The other latents stay at `blocks`.
    """
    keys = {}
    for number, site in enumerate(piece.sites):
        if site.name in names and not site.normal:
            inner_steps = site.steps[1:] if site.in_scan else site.steps
            keys[site.name] = jax.random.split(jax.random.fold_in(key, number), inner_steps)

    def choose(site: Site, message: Message, given: jax.Array) -> Array:
        transform = site_transform(message, site.centred)
        try:
            block = transform.inv(draw_value(message, given)) if site.name in keys else given
        except NotImplementedError:
            raise NotMarkovError(f"{site.name!r} can't be drawn from its prior") from None
        attach(message, block)
        return transform(block)

    trace = piece.run_with(choose, blocks | keys).trace
    return {name: attached(trace[name]) for name in keys}


def observes_after_advancing(model: Model, arguments: Mapping[str, object]) -> bool | None:
    """Tell whether a step observes the carry that it passes on (True), or the one that it was given (False).

    Returns None if that is unclear, or if the program has no scan.
    """
    answers: list[bool] = []

    def inspect() -> None:
        """Trace the scan's first step, and append to `answers` if it is clear which carry it observes."""
        call, _ = run_to_scan(model, arguments, {})
        if call is None:
            return

        def step(carry: PyTree) -> PyTree:
            first_row = jax.tree.map(itemgetter(0), call.xs)
            advanced, _, trace = run_step(call, carry, first_row, {})
            return advanced, [site["fn"] for site in trace.values() if is_observation(site)]

        graph = Graph.trace(step, call.init)
        advancing, observing = (graph.computed_for(itemgetter(part)) for part in (0, 1))
        carries = graph.jaxpr.outvars[: len(jax.tree.leaves(call.init))]
        if observing & set(map(id, carries)):
            answers.append(True)
        elif any(jax.tree.leaves(graph.needs(itemgetter(1)))) and not advancing & observing:
            answers.append(False)

    jax.eval_shape(inspect)
    return answers[0] if answers else None
