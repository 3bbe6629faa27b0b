"""Finding which of a program's arguments and constants hold its readings, whatever it does to them first."""

from collections.abc import Mapping
from contextlib import suppress
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from ppl_rom.internals.of_numpyro import Message, is_latent, value_shape
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.running import run_model
from ppl_rom.types import Model, PyTree

SitePart = tuple[str, str]  # the name of an observed site or a factor, and "value" or "fn" (its distribution)


class Observed(NamedTuple):
    """The arguments and constants that hold a program's observed data. A ROM must store none of these."""

    arguments: set[str]
    constants: list[np.ndarray]  # series that the program closes over


def find_observed(model: Model, arguments: Mapping[str, PyTree], steps: int) -> Observed:
    """Find what a program's observed values are computed from. The program is traced, and never run.

    A factor, or a site like ``Normal(y - x), obs=0``, has its readings in its distribution. There, those
    arguments count that have a row for each of the `steps`, give or take one.
    """

    def is_series(array: PyTree) -> bool:
        return np.ndim(array) > 0 and abs(len(array) - steps) <= 1

    graph, sources = _sources_of_sites(model, arguments)
    found, series = Observed(set(), []), {name for name in arguments if is_series(arguments[name])}
    for site in {site for site, _ in sources}:
        names = sources[site, "value"]
        if names & series:  # beside a series, a lone number is a unit or a step
            names = {name for name in names if np.ndim(arguments[name])}
        elif not names:
            constants = list(filter(is_series, graph.select(itemgetter((site, "value"))).used_constants()))
            found.constants.extend(constants)
            names = set() if constants else sources[site, "fn"] & series
        found.arguments.update(names)
    return found


def _sources_of_sites(model: Model, arguments: Mapping[str, PyTree]) -> tuple[Graph, dict[SitePart, set]]:
    """Trace the observed sites, and find the numeric arguments that each value and distribution uses."""
    numeric = [name for name, value in arguments.items() if np.asarray(value).dtype.kind in "fiuc"]
    traced = {name: arguments[name] for name in numeric if not isinstance(arguments[name], int)}
    try:
        graph = _trace(model, arguments, traced)
    except (TypeError, IndexError):  # what JAX raises for a tracer where a value is needed
        graph = _trace(model, arguments, traced := {})
    sources = {part: graph.needed_keys(itemgetter(part))[0] for part in graph.shapes}
    others = [name for name in numeric if name not in traced and sources]
    usual = _digests(graph) if others else set()
    for name in others:  # an argument that can't be traced shows in the graph's constants
        value = arguments[name]
        changed = value + 1 if np.asarray(value).dtype.kind in "iu" else 1.25 * value + 0.01
        with suppress(Exception), np.errstate(all="ignore"):  # the program may refuse that value in any way
            other = _trace(model, {**arguments, name: changed}, traced)
            if other.shapes == graph.shapes:  # or else the argument is a size
                for part, _ in _digests(other) - usual:
                    sources[part].add(name)
    return graph, sources


def _trace(model: Model, arguments: Mapping[str, PyTree], traced: Mapping[str, PyTree]) -> Graph:
    """Trace the observed sites' values and distributions as functions of the arguments in `traced`."""

    def parts(traced: Mapping[str, PyTree]) -> dict[SitePart, list]:
        stack = handlers.seed(rng_seed=0), handlers.substitute(substitute_fn=_zeros_for_latent)
        trace = run_model(lambda: model(**{**arguments, **traced}), *stack).trace
        sites: dict[str, Mapping] = {name: site for name, site in trace.items() if site.get("is_observed")}
        return {(name, key): jax.tree.leaves(sites[name][key]) for name in sites for key in ("value", "fn")}

    return Graph.trace(parts, traced)


def _zeros_for_latent(site: Message) -> jax.Array | None:
    """Return zeros for a latent site that has no value yet, and None for any other site."""
    if not is_latent(site) or site["value"] is not None:
        return None
    return jnp.zeros(value_shape(site), int if getattr(site["fn"].support, "is_discrete", False) else float)


def _digests(graph: Graph) -> set[tuple[SitePart, str]]:
    """Hash how each observed site's value and distribution are computed, constants included."""
    return {(part, graph.select(itemgetter(part)).digest()) for part in graph.shapes}
