"""A program as one density on R^d, with its data as arguments so that one compilation serves all data."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from functools import cached_property
from itertools import chain
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from ppl_rom.device import block_size, jit, precise
from ppl_rom.program import coordinates
from ppl_rom.program.cache import Kernels, compiled_once, refresh_constants
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.likelihood.distributions import gaussian_residuals, latent_penalties
from ppl_rom.program.likelihood.imputation import impute_gaps
from ppl_rom.program.likelihood.missing import mask_missing
from ppl_rom.program.markov import site_log_prob
from ppl_rom.program.scan import HANDLER_LOCK, Trace, isolated, limit_steps
from ppl_rom.program.sites import Site, find_sites, refuse_discrete
from ppl_rom.transport.gaussian import LOG_TWO_PI
from ppl_rom.transport.target import Batched, Density, Target

N_STEPS = "ppl_rom_n_steps"  # the entry of `data` that ends the scan early, in a program that has one

_PARTIAL_SUM = 1024  # terms added on the device; the host adds the rest in float64
_BLOCK_ELEMENTS = 2**17  # a block of points should stay in the cache
_BLOCK_WORK = 2**19  # and a part-filled one should waste little
_HEAVY_WORK = 2**18


class Program:
    """``model(**fixed, **data)`` as a density over the vector z of its latents' coordinates.

    By default z is non-centred: each latent is a function of its coordinates and of the earlier latents, and
    where its family allows, z is N(0, I) under the prior. With `centred`, a latent whose distribution
    depends on others keeps the parametrisation that the user wrote.

    Args:
        fixed: arguments that are part of the program.
        data: an example of the array arguments. Any others of the same shapes can be used later.
        stoppable: the length of a scan that ``data[N_STEPS]`` may end early.
        gaps: the arguments that may hold NaN; by default, those that do in `data`. Where such a reading
            feeds other sites, its gaps are latents, and `model` is the program that has them.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        fixed: Mapping[str, Any],
        data: Mapping[str, Any],
        *,
        centred: bool = False,
        stoppable: int | None = None,
        gaps: Collection[str] | None = None,
    ) -> None:
        self.model, self.fixed, self.centred, self.stoppable = model, fixed, centred, stoppable
        refresh_constants(model, fixed)
        self._recentred: Program | None = None
        self.state_space: Any = None  # kept here by `Experiment.state_space`
        self.sites, self.scan_lengths = find_sites(self._run, data)
        self.imputed = _readings_to_impute(self.sites, data, gaps)
        if self.imputed:
            self.model = impute_gaps(model, self.imputed)
            self.sites, _ = find_sites(self._run, data)
        self.latents = self.sites_of("latent")
        if not self.latents:
            raise ValueError("The model has no latent sites, so there is nothing to infer.")
        self.shapes = {site.name: site.shape for site in self.sites}
        self.dim = sum(prod(site.block_shape) for site in self.latents)
        self.dtype = np.dtype(jnp.result_type(float))
        self.graph = Graph.trace(self._everything, jax.ShapeDtypeStruct((self.dim,), self.dtype), data)
        self.constants = jax.device_put(self.graph.constants)
        self.compiled = compiled_once(Compiled, self.graph, self.dim)

    @property
    def steps(self) -> int | None:
        """The length of the scan that observes, or else of one that has sites, or else of the last one."""
        inside = sorted(
            (site for site in self.sites if site.in_scan), key=lambda site: site.kind != "observed"
        )
        return next((site.shape[0] for site in inside), self.scan_lengths[-1] if self.scan_lengths else None)

    def sites_of(self, *kinds: str) -> list[Site]:
        return [site for site in self.sites if site.kind in kinds]

    def target(self, data: Mapping[str, Any]) -> Target:
        """The joint density of z and `data`. Its integral is the evidence."""
        refuse_discrete(self.latents)
        return Target(self.compiled.density, (data, self.constants))

    def evaluate(self, z: np.ndarray, data: Mapping[str, Any]) -> dict[str, dict[str, np.ndarray]]:
        """For points ``(N, dim)``: ``"values"`` of latent and deterministic sites, and the pointwise
        ``"log_likelihood"`` of observations and factors, by site name."""
        return self.compiled.evaluate(z, jax.device_put((data, self.constants)))

    def inspect(self, z: np.ndarray, data: Mapping[str, Any]) -> dict[str, Any]:
        """For one point: what `evaluate` gives, the ``"log_prior"`` of latents that aren't standard normal in
        z, and the ``"terms"`` of the log density."""
        return jax.device_get(self.compiled.inspect(z.astype(self.dtype), (data, self.constants)))

    def observations(self, data: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The observed values by site name, except those that depend on latents."""
        return jax.device_get(
            self.compiled.observations(np.zeros(self.dim, self.dtype), (data, self.constants))
        )

    @cached_property
    def normal_coordinates(self) -> np.ndarray:
        """``(dim,)``: where z is exactly standard normal under the prior."""
        return self.by_coordinate(self._is_normal)

    @cached_property
    def uniform_coordinates(self) -> np.ndarray:
        """``(dim,)``: where the latent is uniform, and so linear in Φ(z)."""
        return self.by_coordinate(lambda site: site.uniform and self._is_normal(site))

    def by_coordinate(self, test: Callable[[Site], bool]) -> np.ndarray:
        return np.concatenate([np.full(prod(site.block_shape), test(site)) for site in self.latents])

    def recentred(self, data: Mapping[str, Any]) -> "Program":
        """The same program in centred coordinates; itself, if no latent depends on another."""
        with HANDLER_LOCK:
            if self._recentred is None:
                same = self.centred or not any(site.dependent for site in self.latents)
                self._recentred = (
                    self
                    if same
                    else Program(
                        self.model, self.fixed, data, centred=True, stoppable=self.stoppable, gaps=()
                    )
                )
        return self._recentred

    def split(self, z: Any) -> dict[str, Any]:
        """One point's coordinates, by the latents' keys."""
        ends = np.cumsum([prod(site.block_shape) for site in self.latents])
        return {
            site.key: z[end - prod(site.block_shape) : end].reshape(site.block_shape)
            for site, end in zip(self.latents, ends, strict=True)
        }

    def locate(self, noise: np.ndarray, values: Mapping[str, Any], data: Mapping[str, Any]) -> np.ndarray:
        """The z ``(N, dim)`` with latents at `values`, and the others as non-centred `noise` puts them."""
        return np.asarray(self.traceable_locate(noise.astype(self.dtype), values, data), np.float64)

    def draw_prior(self, keys: jax.Array, data: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Latent and deterministic sites under the prior, one draw a key."""
        return jax.device_get(self._draw_prior(keys, data))

    def _run(self, data: Mapping[str, Any]) -> None:
        arguments = {name: value for name, value in data.items() if name != N_STEPS}
        with limit_steps(self.stoppable, data[N_STEPS]) if self.stoppable else nullcontext():
            self.model(**self.fixed, **arguments)

    def _trace(self, data: Mapping[str, Any], setter: handlers.Messenger) -> Trace:
        # Where an observed value depends on latents, its NaN may be a failed solve, and not a gap.
        exempt = [site.name for site in self.sites_of("observed") if site.dependent]
        with isolated(), handlers.trace() as trace, mask_missing(exempt=exempt), setter:
            self._run(data)
        return trace

    def _is_centred(self, site: Site) -> bool:
        return self.centred and site.dependent

    def _is_normal(self, site: Site) -> bool:
        return site.normal and not self._is_centred(site)

    def _everything(self, z: jax.Array, data: Mapping[str, Any]) -> dict[str, Any]:
        latents, blocks = {site.key: site for site in self.latents}, self.split(z)

        def choose(key: str, site: dict[str, Any], block: jax.Array) -> jax.Array:
            transform = coordinates.site_transform(site, self._is_centred(latents[key]))
            value = transform(block)
            if not self._is_normal(latents[key]):
                coordinates.attach(site, jnp.sum(transform.log_abs_det_jacobian(block, value)))
            return value

        trace = self._trace(data, coordinates.set_latents(choose, blocks))
        log_prior = {
            site.name: site_log_prob(trace[site.name]) for site in self.latents if not self._is_normal(site)
        }
        log_likelihood = {
            site.name: site_log_prob(trace[site.name]) for site in self.sites_of("observed", "factor")
        }

        def prior_terms(site: Site) -> list[jax.Array]:
            message = trace[site.name]
            if site.name in log_prior:
                return [log_prior[site.name], coordinates.attached(message)]
            penalty = latent_penalties(message["fn"], message["value"], may_fail=site.dependent)
            return [-(blocks[site.key] ** 2 + LOG_TWO_PI) / 2, *penalty]

        priors = {site.name: prior_terms(site) for site in self.latents}
        terms = [*chain(*priors.values()), *log_likelihood.values()]
        return {
            "terms": jnp.concatenate([_partial_sums(term).astype(z.dtype) for term in terms]),
            "values": {
                site.name: trace[site.name]["value"] for site in self.sites_of("latent", "deterministic")
            },
            "log_prior": log_prior,
            "prior_terms": {  # each parameter's share of "terms"
                site.name: sum(term.sum() for term in priors[site.name])
                for site in self.latents
                if not site.in_scan
            },
            "log_likelihood": log_likelihood,
            "observations": {
                site.name: trace[site.name]["value"]
                for site in self.sites_of("observed")
                if not site.dependent
            },
            "least_squares": self._least_squares(trace),
        }

    def _least_squares(self, trace: Trace) -> tuple[jax.Array, list[Any]] | None:
        """Residuals and what their normalisers depend on, if the prior and all observations are Gaussian."""
        sites = [trace[site.name] for site in self.sites_of("observed")]
        if not sites or self.sites_of("factor") or not self.normal_coordinates.all():
            return None
        parts = [site["scale"] is None and gaussian_residuals(site["fn"], site["value"]) for site in sites]
        if not all(parts):
            return None
        residuals, normalisers = zip(*parts, strict=True)
        return jnp.concatenate([jnp.ravel(part) for part in residuals]), list(normalisers)

    @cached_property
    def traceable_locate(self) -> Callable[..., jax.Array]:
        latents = {site.key: site for site in self.latents}

        def locate(noise: jax.Array, values: Mapping[str, Any], data: Mapping[str, Any]) -> jax.Array:
            def choose(key: str, site: dict[str, Any], block: jax.Array) -> jax.Array:
                given = latents[key].name in values
                value = block if given else coordinates.site_transform(site, centred=False)(block)
                transform = coordinates.site_transform(site, self._is_centred(latents[key]))
                coordinates.attach(site, transform.inv(value))
                return value

            blocks = {key: values.get(latents[key].name, block) for key, block in self.split(noise).items()}
            trace = self._trace(data, coordinates.set_latents(choose, blocks))
            return jnp.concatenate(
                [jnp.ravel(coordinates.attached(trace[site.name])) for site in self.latents]
            )

        return jax.jit(precise(jax.vmap(locate, in_axes=(0, None, None))))

    @cached_property
    def _draw_prior(self) -> Callable[..., dict[str, jax.Array]]:
        def sample(_: str, site: dict[str, Any], key: jax.Array) -> Any:
            return site["fn"].sample(key, site["kwargs"]["sample_shape"])

        def draw(key: jax.Array, data: Mapping[str, Any]) -> dict[str, jax.Array]:
            keys = {
                site.key: jax.random.split(jax.random.fold_in(key, number), site.steps)
                for number, site in enumerate(self.latents)
            }
            trace = self._trace(data, coordinates.set_latents(sample, keys))
            return {site.name: trace[site.name]["value"] for site in self.sites_of("latent", "deterministic")}

        return jit(jax.vmap(draw, in_axes=(0, None)))


def _readings_to_impute(sites: list[Site], data: Mapping[str, Any], gaps: Collection[str] | None) -> set[str]:
    def has_gaps(argument: str) -> bool:
        return np.isnan(data[argument]).any() if gaps is None else argument in gaps

    return {
        site.feeds
        for site in sites
        if site.feeds and (not site.arguments or any(map(has_gaps, site.arguments)))
    }


def _partial_sums(terms: Any) -> jax.Array:
    terms = jnp.ravel(terms)
    if terms.size <= _PARTIAL_SUM:
        return terms.sum(keepdims=True)
    return jnp.pad(terms, (0, -terms.size % _PARTIAL_SUM)).reshape(-1, _PARTIAL_SUM).sum(axis=1)


class Compiled:
    """The functions of one graph, each compiled when first called. They take ``(z, (data, constants))``."""

    def __init__(self, graph: Graph, dim: int) -> None:
        self.graph = graph
        terms = graph.select(lambda outputs: outputs["terms"])
        fitting = min(_BLOCK_ELEMENTS / terms.largest_array(), max(_BLOCK_WORK / terms.work(), 32))
        block = block_size(int(2 ** np.floor(np.log2(np.clip(fitting, 8, 512)))), terms.work())
        residuals = None
        if graph.shapes["least_squares"] and not graph.needs(lambda outputs: outputs["least_squares"][1])[0]:
            residuals = _with_constants(graph.select(lambda outputs: outputs["least_squares"][0]))
        self.density = Density(
            _with_constants(terms), dim, block, residuals, heavy=terms.work() > _HEAVY_WORK
        )
        self.evaluate = Batched(self.part("values", "log_likelihood"), block)
        self.outputs = self.part("values", "log_likelihood", "log_prior", "prior_terms", "terms")
        self.inspect = jit(self.outputs)
        self.observations = jit(_with_constants(graph.select(lambda outputs: outputs["observations"])))
        self.kernels = Kernels()  # what samplers compile for this density

    def part(self, *names: str) -> Callable[[Any, Any], Any]:
        return _with_constants(self.graph.select(lambda outputs: {name: outputs[name] for name in names}))


def _with_constants(graph: Graph) -> Callable[[Any, Any], Any]:
    return lambda z, args: graph(z, args[0], constants=args[1])
