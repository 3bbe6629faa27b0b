"""What a program's sites are: found by one abstract run, which compiles nothing."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers

from ppl_rom.program import coordinates
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.likelihood.distributions import core_of, may_vanish, stacked_shape
from ppl_rom.program.likelihood.imputation import OWN_NAME, UNOBSERVED, replace_readings, tests_for_nan
from ppl_rom.program.likelihood.missing import indivisible_dims, is_observation
from ppl_rom.program.scan import is_latent, isolated

_DENSITIES = "ppl_rom_densities"  # among a graph's outputs: all that the log density is computed from


@dataclass(frozen=True)
class Site:
    name: str
    kind: str  # "latent", "deterministic", "observed" or "factor"
    shape: tuple[int, ...]  # of its value, with the time axis first if `in_scan`
    dtype: np.dtype
    in_scan: bool
    after_scan: bool
    # Latents:
    key: str = ""  # see `coordinates.set_latents`
    block_shape: tuple[int, ...] = ()  # of its coordinates
    steps: tuple[int, ...] = ()  # the lengths of the scans around it, outermost first
    masked: bool = False  # whether a mask leaves entries of it without a density
    proper: bool = True  # whether its term integrates to one: no mask or scale has changed it
    normal: bool = False  # whether non-centred coordinates make its prior exactly N(0, I)
    uniform: bool = False  # whether its value is linear in Φ(coordinates)
    discrete: bool = False  # if so, its coordinates are its values, and only particle filters can draw it
    # Latents and observations:
    dependent: bool = False  # whether a latent's distribution, or an observation's value, depends on latents
    # Observations:
    arguments: tuple[str, ...] = ()  # the traced arguments that its value depends on
    indivisible: int = 0  # see `missing.indivisible_dims`
    may_vanish: bool = False  # see `distributions.may_vanish`
    feeds: str = (
        ""  # if a density uses the value that `sample` returns for it, its name before any outer scope
    )


def find_sites(
    run: Callable[[Mapping[str, Any]], Any], data: Mapping[str, Any]
) -> tuple[list[Site], list[int]]:
    """The sites of the program ``run(data)`` in order, and the lengths of its scans."""
    graph, found, lengths, readings = _abstract_run(run, data, lambda _: True)
    for name, fields in found.items():
        if fields["kind"] in ("latent", "observed"):
            dependent, arguments, _ = graph.needs(itemgetter(name))
            fields.update(
                dependent=dependent, arguments=tuple(key for key, used in arguments.items() if used)
            )
    if graph.needs(itemgetter(_DENSITIES))[2]:
        known_gaps = any(_holds_nan(constant) for constant in graph.constants)
        for name, own in readings.items():
            fields = found[name]
            imputed = name.removesuffix("_observed") + UNOBSERVED in found
            if not (imputed or fields["dependent"]) and (fields["arguments"] or known_gaps):
                fields["feeds"] = own if _feeds(run, data, own) else ""
    return [Site(name, **fields) for name, fields in found.items()], lengths


def _abstract_run(
    run: Callable[[Mapping[str, Any]], Any], data: Mapping[str, Any], probed: Callable[[str], bool]
) -> tuple[Graph, dict[str, dict[str, Any]], list[int], dict[str, str]]:
    """The graph of what sites hold, their descriptions, the scans' lengths, and the readings' own names.

    The graph takes a number in place of all latents, the data, and a probe that is added to what `sample`
    returns for the `probed` readings.
    """
    blocks: dict[str, dict[str, Any]] = {}
    found: dict[str, dict[str, Any]] = {}
    readings: dict[str, str] = {}
    lengths: list[int] = []

    def choose(latent: jax.Array, key: str, site: dict[str, Any], _: None) -> Any:
        transform = coordinates.site_transform(site, centred=False)
        blocks[key] = coordinates.describe(site, transform)
        return transform(jnp.full(blocks[key]["block_shape"], latent))

    def add(probe: jax.Array, site: dict[str, Any]) -> Any:
        value = site["value"]
        may_have_gaps = isinstance(value, jax.core.Tracer) or _holds_nan(value)
        return (
            value + probe.astype(jnp.result_type(value)) if may_have_gaps and probed(site["name"]) else value
        )

    def abstract_run(latent: jax.Array, data: Mapping[str, Any], probe: jax.Array) -> dict[Any, Any]:
        setter = coordinates.set_latents(partial(choose, latent), {})
        with isolated(), handlers.trace() as trace, setter:
            replace_readings(partial(add, probe), run)(data)
        lengths.extend(setter.lengths)
        outputs: dict[str, Any] = {_DENSITIES: []}
        for name, site in trace.items():
            if site["type"] in ("sample", "deterministic"):
                found[name] = _describe(site, blocks)
                outputs[name] = jax.tree.leaves(site["fn" if "key" in found[name] else "value"])
            if site["type"] == "sample":
                outputs[_DENSITIES] += jax.tree.leaves(
                    (site["fn"], site["value"] if site["is_observed"] else ())
                )
                if found[name]["kind"] == "observed" and found[name]["dtype"].kind == "f":
                    readings[name] = site[OWN_NAME]
        return outputs

    number = jax.ShapeDtypeStruct((), jnp.result_type(float))
    return Graph.trace(abstract_run, number, data, number), found, lengths, readings


def _feeds(run: Callable[[Mapping[str, Any]], Any], data: Mapping[str, Any], name: str) -> bool:
    """Whether a density uses that reading. A program that looks for NaN in it handles its gaps itself."""
    graph = _abstract_run(run, data, name.__eq__)[0].select(itemgetter(_DENSITIES))
    *others, used = jax.tree.leaves(graph.needs())
    return used and not tests_for_nan(graph.jaxpr, [False] * len(others) + [True])


def _holds_nan(array: Any) -> bool:
    floats = jnp.issubdtype(jnp.result_type(array), jnp.floating)
    return floats and not isinstance(array, jax.core.Tracer) and bool(np.isnan(array).any())


def refuse_discrete(sites: Iterable[Site]) -> None:
    for site in sites:
        if site.discrete:
            raise ValueError(
                f"Site {site.name!r} is a discrete latent, which this sampler can't move. Sum it out (for "
                "instance with dist.MixtureSameFamily), or pass it as data if it is observed. Particle "
                "filters (method='smc') can draw the discrete states of a scan."
            )


def _describe(site: dict[str, Any], blocks: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    value = site["value"]
    if not jax.tree_util.all_leaves([value]):
        raise ValueError(
            f"Site {site['name']!r} holds a {type(value).__name__}, not an array. Record each part as a site."
        )
    fields = {
        "kind": "deterministic",
        "shape": jnp.shape(value),
        "dtype": np.dtype(jnp.result_type(value)),
        "in_scan": site[coordinates.IN_SCAN],
        "after_scan": site[coordinates.AFTER_SCAN],
    }
    if site["type"] == "deterministic":
        return fields
    if is_latent(site) and (key := site["infer"].get(coordinates.KEY)):
        steps = stacked_shape(site["fn"])
        masked = coordinates.has_flat_entries(site)
        proper = site["scale"] is None and not masked
        normal = proper and blocks[key]["normal"]
        return fields | {
            "kind": "latent",
            "key": key,
            "block_shape": steps + blocks[key]["block_shape"],
            "steps": steps,
            "masked": masked,
            "proper": proper,
            "normal": normal,
            "discrete": blocks[key]["discrete"],
            "uniform": normal and type(core_of(site["fn"])) is dist.Uniform,
        }
    if not is_observation(site):  # a factor, or a latent that a handler has fixed
        return fields | {"kind": "factor"}
    _check_shape(site["name"], jnp.shape(value), site["fn"].shape(), fields["in_scan"])
    return fields | {
        "kind": "observed",
        "indivisible": indivisible_dims(site["fn"]),
        "may_vanish": may_vanish(site["fn"]),
    }


def _check_shape(name: str, given: tuple[int, ...], expected: tuple[int, ...], in_scan: bool) -> None:
    """An observation may repeat its distribution, but broadcasting may not repeat the observation."""
    pairs = zip(given[::-1] + (1,) * len(expected), expected[::-1], strict=False)
    if any(wanted not in (1, size) for size, wanted in pairs):
        each = " at each step" if in_scan else ""
        raise ValueError(
            f"Site {name!r} is given data of shape {given[in_scan:]}{each}, but its distribution has shape "
            f"{expected[in_scan:]}. Check the order of the data's axes; an axis of separate experiments must "
            "be named 'experiment', in a Dataset or with dims=."
        )
