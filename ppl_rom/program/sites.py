"""A description of each of a program's sites, found by one abstract run that compiles nothing."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from ppl_rom.internals.of_numpyro import Message, ScanCall, is_replayed, scan_call, value_shape
from ppl_rom.program.coordinates import ROUNDING, has_flat_entries, has_normal_coordinates, site_transform
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.jaxpr.nodes import tests_for_nan
from ppl_rom.program.latents import KEY, set_latents
from ppl_rom.program.likelihood.distributions import broadcasts, core_of, may_vanish, stacked_shape
from ppl_rom.program.likelihood.imputation import OWN_NAME, UNOBSERVED, replace_readings
from ppl_rom.program.likelihood.missing import holds_nan, indivisible_dims, is_observation, may_have_gaps
from ppl_rom.program.running import intercept, run_model
from ppl_rom.types import Array, PyTree

ModelData = Mapping[str, Array]  # a model's traced arguments, by name

_DENSITIES = "ppl_rom_densities"  # names the traced output that holds all that the log density depends on


@dataclass(frozen=True)
class Site:
    """What is known of a `sample`, `deterministic` or `factor` site without running the simulator."""

    name: str
    kind: str  # "latent", "deterministic", "observed" or "factor"
    shape: tuple[int, ...]  # of its value, with the time axis first if `in_scan`
    dtype: np.dtype
    in_scan: bool
    after_scan: bool  # whether a scan has started by the time that the site is reached
    # Latents:
    key: str = ""  # the scans and conds around it and its name there, such as "0.scan1/x"; see `latents`
    block_shape: tuple[int, ...] = ()  # of its block of unconstrained coordinates
    steps: tuple[int, ...] = ()  # the lengths of the scans around it, outermost first
    masked: bool = False  # whether a mask leaves entries of it without a density
    proper: bool = True  # whether its density integrates to one: no mask or scale has changed it
    centred: bool = False  # whether its coordinates ignore the parameters of its prior
    normal: bool = False  # whether its coordinates are exactly N(0, I) under the prior
    discrete: bool = False  # if so, its coordinates are its values, and only particle filters can draw it
    family: type = object  # the class of its distribution, under any masks and batch wrappers
    values: range | None = None  # those that it can take, if it is discrete and its bounds are plain integers
    # Latents and observations:
    dependent: bool = False  # whether a latent's distribution, or an observation's value, depends on latents
    # Observations:
    arguments: tuple[str, ...] = ()  # the traced arguments that its value depends on
    indivisible: int = 0  # how many trailing axes must be present or missing together
    may_vanish: bool = False  # whether valid parameters can give a possible reading zero density
    feeds: str = ""  # if a density uses the value that `sample` returns for it, its name inside its scan


def of_kind(sites: Iterable[Site], *kinds: str) -> list[Site]:
    """Return the sites of the given kinds, in the program's order."""
    return [site for site in sites if site.kind in kinds]


def refuse_discrete(sites: Iterable[Site]) -> None:
    """Raise if any of the sites is a discrete latent."""
    for site in sites:
        if site.discrete:
            raise ValueError(
                f"Site {site.name!r} is a discrete latent, which this sampler can't move. Sum it out (for "
                "instance with dist.MixtureSameFamily), or pass it as data if it is observed. Particle "
                "filters (method='smc') can draw the discrete states of a scan."
            )


def find_sites(run: Callable[[ModelData], object], data: ModelData) -> tuple[list[Site], list[int]]:
    """Return the sites of the program ``run(data)`` in order, and the lengths of its outermost scans."""
    survey = _Survey(run, data)
    uses_readings = survey.graph.needs(itemgetter(_DENSITIES))[2]
    constant_gaps = uses_readings and any(map(holds_nan, survey.graph.constants))
    sites = survey.sites
    for site in of_kind(sites.values(), "latent", "observed"):
        dependent, used, _ = survey.graph.needs(itemgetter(site.name))
        arguments = tuple(name for name in used if used[name])
        imputed = site.name.removesuffix("_observed") + UNOBSERVED in sites
        open_gaps = (arguments or constant_gaps) and not (imputed or dependent)
        suspect = uses_readings and open_gaps and site.feeds
        feeds = site.feeds if suspect and _Survey(run, data, site.feeds).uses_probe() else ""
        sites[site.name] = replace(site, dependent=dependent, arguments=arguments, feeds=feeds)
    return list(sites.values()), [call.length for call in survey.control_flow if call]


class _Survey:
    """One trace of the program ``run(data)`` on shapes alone, which records a `Site` for each site.

    Attributes:
        graph: a function of one number that stands for all latents, the data, and a probe. The probe is a
            number added to what `sample` returns for the observed site `probed` (by default, for all), to
            reveal what uses that value. The outputs are, by site, the arrays in a latent's distribution or
            else the site's value.
        sites: by name, as yet without their dependencies. Every real-valued reading is marked with `feeds`.
        control_flow: the call of each outermost scan, and None for each outermost cond.
    """

    def __init__(self, run: Callable[[ModelData], object], data: ModelData, probed: str = "") -> None:
        self.run, self.probed = run, probed
        self.sites: dict[str, Site] = {}
        self.control_flow: list[ScanCall | None] = []
        self._coordinates: dict[str, tuple[tuple[int, ...], bool, bool]] = {}
        number = jax.ShapeDtypeStruct((), jnp.result_type(float))
        self.graph = Graph.trace(self._outputs, number, data, number)

    def uses_probe(self) -> bool:
        """Tell whether any site's density uses the value that `sample` returns for the site `probed`.

        A program that tests that value for NaN handles missing entries itself, so the answer is then False.
        """
        graph = self.graph.select(itemgetter(_DENSITIES))
        *others, used = jax.tree.leaves(graph.needs())
        return used and not tests_for_nan(graph, [False] * len(others) + [True])

    def _outputs(self, latent: jax.Array, data: ModelData, probe: jax.Array) -> dict[str, PyTree]:
        """Run the program with all latent coordinates equal to `latent`, and `probe` added to observations.

        Returns, by site name, the arrays in a latent's distribution or else the site's value. One more entry
        holds all the arrays that the log density depends on.
        """

        def choose(key: str, site: Message, _: None) -> jax.Array:
            transform = site_transform(site)
            shape = transform.inverse_shape(value_shape(site))
            self._coordinates[key] = shape, has_normal_coordinates(site), transform is ROUNDING
            return transform(jnp.full(shape, latent))

        def add_probe(site: Message) -> Array:
            value = site["value"]
            if may_have_gaps(value) and self.probed in ("", site["name"]):
                return value + probe.astype(jnp.result_type(value))
            return value

        stack = intercept(self._note), set_latents(choose, {}), replace_readings(add_probe)
        trace = run_model(partial(self.run, data), *stack).trace
        outputs: dict[str, PyTree] = {_DENSITIES: []}
        for name, site in self.sites.items():
            message = trace[name]
            outputs[name] = jax.tree.leaves(message["fn" if site.kind == "latent" else "value"])
            if site.kind != "deterministic":
                reading = message["value"] if message["is_observed"] else ()
                outputs[_DENSITIES] += jax.tree.leaves((message["fn"], reading))
        return outputs

    def _note(self, msg: Message) -> None:
        """Record the scan, cond or site that a NumPyro message announces."""
        if msg["type"] == "control_flow":
            self.control_flow.append(scan_call(msg))
        elif msg["type"] in ("sample", "deterministic"):
            self.sites[msg["name"]] = self._describe(msg)

    def _describe(self, msg: Message) -> Site:
        """Make the `Site` record for a sample or deterministic message, as yet without its dependencies."""
        name, value = msg["name"], msg["value"]
        if not jax.tree_util.all_leaves([value]):
            raise ValueError(
                f"Site {name!r} holds a {type(value).__name__}, not an array. Record each part as a site."
            )
        in_scan = is_replayed(msg) and any(self.control_flow[-1:])
        dtype = np.dtype(jnp.result_type(value))
        site = Site(name, "deterministic", jnp.shape(value), dtype, in_scan, any(self.control_flow))
        if msg["type"] == "deterministic":
            return site
        fn = msg["fn"]
        if is_observation(msg):
            _check_shape(site, fn.shape())
            site = replace(site, kind="observed", indivisible=indivisible_dims(fn), may_vanish=may_vanish(fn))
            return replace(site, feeds=str(msg["infer"][OWN_NAME])) if dtype.kind == "f" else site
        if msg["is_observed"] or KEY not in msg["infer"]:  # a factor, or a latent that a handler has fixed
            return replace(site, kind="factor")
        key, steps, core = str(msg["infer"][KEY]), stacked_shape(fn), core_of(fn)
        shape, normal, discrete = self._coordinates[key]
        masked = has_flat_entries(msg)
        proper = msg["scale"] is None and not masked
        site = replace(site, kind="latent", key=key, block_shape=steps + shape, steps=steps)
        site = replace(site, masked=masked, proper=proper, normal=proper and normal, family=type(core))
        return replace(site, discrete=True, values=_listed(core.support)) if discrete else site


def _listed(support: constraints.Constraint) -> range | None:
    """List the values of a discrete support, or return None if its bounds aren't plain integers."""
    if isinstance(support, type(constraints.boolean)):
        return range(2)
    low, high = (getattr(support, side, None) for side in ("lower_bound", "upper_bound"))
    return range(low, high + 1) if isinstance(low, int) and isinstance(high, int) else None


def _check_shape(site: Site, expected: tuple[int, ...]) -> None:
    """Raise if observed data would have to be broadcast to their distribution's shape, `expected`.

    The reverse is allowed: the distribution may be broadcast to the data's shape.
    """
    if not broadcasts(expected, (1,) * len(expected) + site.shape):
        each, start = (" at each step", 1) if site.in_scan else ("", 0)
        raise ValueError(
            f"Site {site.name!r} is given data of shape {site.shape[start:]}{each}, but its distribution has "
            f"shape {expected[start:]}. Check the order of the data's axes; an axis of separate experiments "
            "must be named 'experiment', in a Dataset or with dims=."
        )
