"""Which of a program's arguments and constants hold its readings, whatever it does to them first."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from ppl_rom.program.jaxpr.fingerprint import Hasher, exact
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.scan import is_latent, isolated

Part = tuple[str, str]  # an observed site or a factor, and "value" or "fn"


class Observed(NamedTuple):
    arguments: set[str]
    constants: list[np.ndarray]  # series that the program closes over


def find_observed(model: Callable[..., Any], arguments: Mapping[str, Any], steps: int) -> Observed:
    """What the observed values are computed from. The program is traced, and never run.

    A factor, or a site like ``Normal(y - x), obs=0``, has its readings in its distribution. There, those
    arguments count that have a row for each of the `steps`, give or take one.
    """

    def is_series(array: Any) -> bool:
        return np.ndim(array) > 0 and abs(len(array) - steps) <= 1

    graph, reached = _parts_reached(model, arguments)
    found = Observed(set(), [])
    for site in {site for site, _ in graph.shapes}:
        names = {name for name in reached if (site, "value") in reached[name]}
        if any(is_series(arguments[name]) for name in names):  # beside it, a lone number is a unit or a step
            names = {name for name in names if np.ndim(arguments[name])}
        elif not names:
            series = list(filter(is_series, graph.select(itemgetter((site, "value"))).used_constants()))
            found.constants.extend(series)
            if not series:
                names = {n for n in reached if (site, "fn") in reached[n] and is_series(arguments[n])}
        found.arguments.update(names)
    return found


def _parts_reached(
    model: Callable[..., Any], arguments: Mapping[str, Any]
) -> tuple[Graph, dict[str, set[Part]]]:
    """The graph of all parts, and for each numeric argument, the parts that depend on it."""
    numeric = [name for name, value in arguments.items() if np.asarray(value).dtype.kind in "fiuc"]
    traced = {name: arguments[name] for name in numeric if not isinstance(arguments[name], int)}
    try:
        graph = _trace(model, arguments, traced)
    except (TypeError, IndexError):  # what JAX raises for a tracer where a value is needed
        graph = _trace(model, arguments, traced := {})
    needs = {part: graph.needs(itemgetter(part))[0] for part in graph.shapes}
    reached = {name: {part for part in needs if needs[part][name]} for name in traced}
    others = [name for name in numeric if name not in traced and needs]
    usual = _digests(graph) if others else {}
    for name in others:  # what can't be traced shows in the graph's constants
        value = arguments[name]
        changed = value + 1 if np.asarray(value).dtype.kind in "iu" else 1.25 * value + 0.01
        with suppress(Exception), np.errstate(all="ignore"):  # the program may refuse that value in any way
            other = _trace(model, {**arguments, name: changed}, traced)
            if other.shapes == graph.shapes:  # or else it is a size
                reached[name] = {part for part, digest in _digests(other).items() if digest != usual[part]}
    return graph, reached


def _trace(model: Callable[..., Any], arguments: Mapping[str, Any], traced: Mapping[str, Any]) -> Graph:
    def zeros(site: dict[str, Any]) -> jax.Array | None:
        if not is_latent(site) or site["value"] is not None:
            return None
        discrete = getattr(site["fn"].support, "is_discrete", False)
        return jnp.zeros(site["fn"].shape(site["kwargs"]["sample_shape"]), int if discrete else float)

    def parts(traced: Mapping[str, Any]) -> dict[Part, Any]:
        with isolated(), handlers.trace() as trace, handlers.seed(rng_seed=0):
            handlers.substitute(model, substitute_fn=zeros)(**{**arguments, **traced})
        sites = {name: site for name, site in trace.items() if site.get("is_observed")}
        return {(name, key): jax.tree.leaves(sites[name][key]) for name in sites for key in ("value", "fn")}

    return Graph.trace(parts, traced)


def _digests(graph: Graph) -> dict[Part, str]:
    return {part: graph.select(itemgetter(part)).digest(Hasher(exact)) for part in graph.shapes}
