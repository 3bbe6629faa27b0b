"""What a program's sites are: found by one abstract run, which compiles nothing."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers

from ppl_rom.program import coordinates
from ppl_rom.program.graph import Graph
from ppl_rom.program.missing import core_of, indivisible_dims, is_observation
from ppl_rom.program.scan import HANDLER_LOCK, is_latent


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
    normal: bool = False  # whether non-centred coordinates make its prior exactly N(0, I)
    uniform: bool = False  # whether its value is linear in Φ(coordinates)
    discrete: bool = False  # if so, its coordinates are its values, and only particle filters can draw it
    # Latents and observations:
    dependent: bool = False  # whether a latent's distribution, or an observation's value, depends on latents
    # Observations:
    arguments: tuple[str, ...] = ()  # the traced arguments that its value depends on
    indivisible: int = 0  # see `missing.indivisible_dims`


def find_sites(
    run: Callable[[Mapping[str, Any]], Any], data: Mapping[str, Any]
) -> tuple[list[Site], list[int]]:
    """The sites of the program ``run(data)`` in order, and the lengths of its scans."""
    block_shapes: dict[str, tuple[int, ...]] = {}
    found: dict[str, dict[str, Any]] = {}
    lengths: list[int] = []

    def abstract_run(latent: jax.Array, data: Mapping[str, Any]) -> dict[str, Any]:
        def choose(key: str, site: dict[str, Any], _: None) -> Any:
            transform = coordinates.site_transform(site["fn"], centred=False)
            block_shapes[key] = coordinates.coordinate_shape(site, transform)
            return transform(jnp.full(block_shapes[key], latent))

        setter = coordinates.set_latents(choose, {})
        with HANDLER_LOCK, handlers.block(), handlers.trace() as trace, setter:
            run(data)
        lengths.extend(setter.lengths)
        for name, site in trace.items():
            if site["type"] in ("sample", "deterministic"):
                found[name] = _describe(site, block_shapes)
        return {
            name: jax.tree.leaves(trace[name]["fn" if "key" in found[name] else "value"]) for name in found
        }

    graph = Graph.trace(abstract_run, jax.ShapeDtypeStruct((), jnp.result_type(float)), data)
    for name, fields in found.items():
        if fields["kind"] in ("latent", "observed"):
            dependent, arguments = graph.needs(lambda outputs, name=name: outputs[name])  # type: ignore[misc]
            fields.update(
                dependent=dependent, arguments=tuple(key for key, used in arguments.items() if used)
            )
    return [Site(name, **fields) for name, fields in found.items()], lengths


def refuse_discrete(sites: Iterable[Site]) -> None:
    for site in sites:
        if site.discrete:
            raise ValueError(
                f"Site {site.name!r} is a discrete latent, which this sampler can't move. Sum it out (for "
                "instance with dist.MixtureSameFamily), or pass it as data if it is observed. Particle "
                "filters (method='smc') can draw the discrete states of a scan."
            )


def _describe(site: dict[str, Any], block_shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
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
        steps = jnp.shape(value)[:1] if fields["in_scan"] else ()
        normal = site["scale"] is None and coordinates.from_standard_normal(site["fn"]) is not None
        return fields | {
            "kind": "latent",
            "key": key,
            "block_shape": steps + block_shapes[key],
            "normal": normal,
            "discrete": bool(site["fn"].support.is_discrete),
            "uniform": normal and type(core_of(site["fn"])) is dist.Uniform,
        }
    if not is_observation(site):  # a factor, or a latent that a handler has fixed
        return fields | {"kind": "factor"}
    _check_shape(site["name"], jnp.shape(value), site["fn"].shape(), fields["in_scan"])
    return fields | {"kind": "observed", "indivisible": indivisible_dims(site["fn"])}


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
