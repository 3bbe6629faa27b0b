"""A NumPyro program as one density over a real vector, which holds all of its latents.

The data are arguments of that density, so one compilation serves all data of the same shapes.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from math import prod
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Uniform

from ppl_rom.device import block_size, jit, precise
from ppl_rom.internals.of_numpyro import Message, Trace, attach, attached, draw_value
from ppl_rom.program.cache import Kernels, compiled_once, refresh_constants
from ppl_rom.program.coordinates import site_transform
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.likelihood.distributions import latent_penalties
from ppl_rom.program.likelihood.imputation import impute_gaps
from ppl_rom.program.likelihood.missing import holds_nan
from ppl_rom.program.pieces import ModelPiece, join, site_residuals, split
from ppl_rom.program.running import exclusive
from ppl_rom.program.scan import limit_steps
from ppl_rom.program.sites import ModelData, Site, find_sites, of_kind, refuse_discrete
from ppl_rom.transport.batching import Batched
from ppl_rom.transport.gaussian import LOG_TWO_PI
from ppl_rom.transport.target import Density, Target
from ppl_rom.types import Array, Arrays, Model, PyTree, SameArray

N_STEPS = "ppl_rom_n_steps"  # the entry of `data` that ends the scan early, in a program that has one
NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)  # raised when a program reads a tracer

_PARTIAL_SUM = 1024  # the device adds this many terms at a time, and the host adds those sums in float64
_BLOCK_ELEMENTS = 2**17  # a block of points that are evaluated together should stay in the CPU's cache
_BLOCK_WORK = 2**19  # and a part-filled block should waste little
_HEAVY_WORK = 2**18  # elements computed for one point, from which optimised compilation pays


class BoundModel:
    """``model(**fixed, **data)`` for data of one shape, with a description of its sites.

    If other sites use an observed value and ``has_gaps(site)`` is true, its missing entries become latents.
    `model` is then the program with those latents, and `imputed` names those observed sites. `fixed` holds
    the arguments that are part of the program, and `data` is an example of its array arguments.
    """

    def __init__(
        self, model: Model, fixed: Mapping[str, object], data: ModelData, has_gaps: Callable[[Site], bool]
    ) -> None:
        self.model, self.fixed = model, fixed
        refresh_constants(model, fixed)
        self.sites, self.scan_lengths = find_sites(self.run, data)
        self.imputed = {site.feeds for site in self.sites if site.feeds and has_gaps(site)}
        if self.imputed:
            self.model = impute_gaps(model, self.imputed)
            self.sites, _ = find_sites(self.run, data)

    def sites_of(self, *kinds: str) -> list[Site]:
        """Return the sites of the given kinds, in the program's order."""
        return of_kind(self.sites, *kinds)

    def call(self, data: ModelData) -> None:
        """Call the model on `data`, with its scan at full length."""
        self.model(**self.fixed, **{name: data[name] for name in data if name != N_STEPS})

    run = call  # what the sites are found from; `Program` adds a handler


class Program(BoundModel):
    """``model(**fixed, **data)`` as a density over the vector z of its latents' unconstrained coordinates.

    By default z is non-centred: each latent is a function of its coordinates and of the earlier latents, and
    where its family allows, z is N(0, I) under the prior. With `centred`, a latent whose distribution
    depends on others keeps the parametrisation that the user wrote.

    Args:
        fixed: arguments that are part of the program.
        data: an example of the array arguments. Any others of the same shapes can be used later.
        stoppable: the length of a scan that ``data[N_STEPS]`` may end early.
        gaps: the arguments that may hold NaN; by default, those that do in `data`. Where other sites use such
            an observed value, its missing entries are latents, and `model` is the program that has them.

    Attributes:
        graph: the traced function of (z, data) that everything is compiled from.
        derived: other forms of this very program, such as its state-space form.
    """

    def __init__(
        self,
        model: Model,
        fixed: Mapping[str, object],
        data: ModelData,
        *,
        centred: bool = False,
        stoppable: int | None = None,
        gaps: Collection[str] | None = None,
    ) -> None:
        def may_hold_nan(name: str) -> bool:
            return holds_nan(data[name]) if gaps is None else name in gaps

        def has_gaps(site: Site) -> bool:
            # Without arguments, its readings are constants, which are known to have gaps.
            return not site.arguments or any(map(may_hold_nan, site.arguments))

        self.centred, self.stoppable = centred, stoppable
        super().__init__(model, fixed, data, has_gaps)
        for at, site in enumerate(self.sites):
            if centred and site.kind == "latent" and site.dependent:
                self.sites[at] = replace(site, centred=True, normal=False)
        self.latents, self.derived = self.sites_of("latent"), Kernels()
        if not self.latents:
            raise ValueError("The model has no latent sites, so there is nothing to infer.")
        self.shapes = {site.name: site.shape for site in self.sites}
        self.dim = sum(prod(site.block_shape) for site in self.latents)
        self.dtype = np.dtype(jnp.result_type(float))
        # Both are (dim,). Where a latent is uniform, its value is linear in Φ(z).
        self.normal_coordinates = self.by_coordinate(lambda site: site.normal)
        self.uniform_coordinates = self.by_coordinate(lambda site: site.normal and site.family is Uniform)
        self.graph = Graph.trace(self.outputs_at, jax.ShapeDtypeStruct((self.dim,), self.dtype), data)
        self.constants = jax.device_put(self.graph.constants)
        self.compiled = compiled_once(Compiled, self.graph, self.dim)

    def run(self, data: ModelData) -> None:
        """Call the model on `data`, and end a `stoppable` scan after ``data[N_STEPS]`` steps."""
        with limit_steps(self.stoppable, data[N_STEPS]) if self.stoppable else nullcontext():
            self.call(data)

    @property
    def steps(self) -> int | None:
        """The number of time steps, or None if the program has no scan.

        It is the length of the first scan with observations, or else the first with any site, or else the
        last.
        """
        for site in [*self.sites_of("observed"), *self.sites]:
            if site.in_scan:
                return site.shape[0]
        return self.scan_lengths[-1] if self.scan_lengths else None

    def target(self, data: ModelData) -> Target:
        """Return the joint density of `data` and the latents' unconstrained coordinates.

        Its integral over those coordinates is the evidence. Raises `ValueError` if a latent is discrete.
        """
        refuse_discrete(self.latents)
        return Target(self.compiled.density, (data, self.constants))

    def evaluate(self, z: np.ndarray, data: ModelData) -> dict[str, Arrays]:
        """Evaluate the sites at N points `z` (N, dim) in the latents' unconstrained coordinates.

        Returns the "values" of latent and deterministic sites, and the pointwise "log_likelihood" of
        observations and factors, each by site name.
        """
        return self.compiled.evaluate(z, jax.device_put((data, self.constants)))

    def inspect(self, z: np.ndarray, data: ModelData) -> dict[str, PyTree]:
        """Evaluate the sites and the log density's parts at one point `z` (dim,) of latent coordinates.

        The result has the sites' "values" and pointwise "log_likelihood"; the "log_prior" of latents whose
        coordinates aren't standard normal; the "terms" whose sum is the log density; and the "prior_terms",
        which are the share of that sum for each latent outside the scan.
        """
        return jax.device_get(self.compiled.inspect(z.astype(self.dtype), (data, self.constants)))

    def observations(self, data: ModelData) -> Arrays:
        """Return the observed values by site name, except those that depend on latents."""
        z = np.zeros(self.dim, self.dtype)
        return jax.device_get(self.compiled.observations(z, (data, self.constants)))

    def by_coordinate(self, test: Callable[[Site], bool]) -> np.ndarray:
        """Return a mask (dim,) of the coordinates that belong to latents which pass `test`."""
        return np.concatenate([np.full(prod(site.block_shape), test(site)) for site in self.latents])

    @exclusive
    def recentred(self, data: ModelData) -> "Program":
        """Return the same program in centred coordinates; or itself, if no latent depends on another."""
        if self.centred or not any(site.dependent for site in self.latents):
            return self
        build = partial(Program, self.model, self.fixed, data, stoppable=self.stoppable, gaps=())
        return self.derived.once("centred", partial(build, centred=True))

    def split(self, z: SameArray) -> dict[str, SameArray]:
        """Cut one point (dim,) into each latent's block of coordinates, by site name."""
        return split(z, {site.name: site.block_shape for site in self.latents})

    def locate(self, noise: np.ndarray, values: Mapping[str, Array], data: ModelData) -> np.ndarray:
        """Find unconstrained coordinates (N, dim) at which the latents named in `values` have those values.

        The other latents take the values given by `noise` (N, dim), which holds non-centred coordinates.
        """
        return np.asarray(self.traceable_locate(noise.astype(self.dtype), values, data), np.float64)

    @cached_property
    def traceable_locate(self) -> Callable[..., jax.Array]:
        """A JAX function of (noise, values, data) that finds coordinates at which latents have `values`.

        The other latents take the values given by the non-centred coordinates `noise`. Both `noise` and the
        result, which holds unconstrained coordinates, are (N, dim).
        """

        def locate(noise: jax.Array, values: Mapping[str, Array], data: ModelData) -> jax.Array:
            def choose(site: Site, message: Message, given: jax.Array) -> jax.Array:
                value = given if site.name in values else site_transform(message)(given)
                attach(message, site_transform(message, site.centred).inv(value))
                return value

            trace = self._whole(data).run_with(choose, {**self.split(noise), **values}).trace
            return join(attached(trace[site.name]) for site in self.latents)

        return jax.jit(precise(jax.vmap(locate, in_axes=(0, None, None))))

    def draw_prior(self, keys: jax.Array, data: ModelData) -> Arrays:
        """Draw the latent and deterministic sites from the prior, once for each of the random `keys`."""
        draw_all = jax.vmap(self._draw_once, in_axes=(0, None))
        return jax.device_get(self.derived.once("prior", partial(jit, draw_all))(keys, data))

    def _draw_once(self, key: jax.Array, data: ModelData) -> dict[str, jax.Array]:
        """Draw the latent and deterministic sites from the prior once, and return their values by name."""
        keys = {
            site.name: jax.random.split(jax.random.fold_in(key, number), site.steps)
            for number, site in enumerate(self.latents)
        }
        trace = self._whole(data).run_with(lambda _, message, key: draw_value(message, key), keys).trace
        return {site.name: trace[site.name]["value"] for site in self.sites_of("latent", "deterministic")}

    def _whole(self, data: ModelData) -> ModelPiece:
        return ModelPiece(partial(self.run, data), self.sites)

    def outputs_at(self, z: jax.Array, data: ModelData) -> dict[str, PyTree]:
        """Run the program at the unconstrained coordinates `z` (dim,), and score its sites.

        The result is `ModelPiece.outputs` (the sites' values and log densities), with the terms of the joint
        log density added.

        That density is Σ log p(latent) + log |d latent / dz| + Σ log p(observation). For a latent that is
        standard normal in z, the first two terms are log N(z; 0, I), which is used in their place.

        Stores and saved Assimilators know a program by a digest of this function's graph. So a change to its
        outputs, or to the operations behind them, makes today's files count as those of another model.
        """
        piece, blocks = self._whole(data), self.split(z)
        trace = piece.run_at(blocks).trace
        outputs, priors = piece.outputs(trace), {}
        for site in self.latents:
            message = trace[site.name]
            if site.normal:
                penalties = latent_penalties(message["fn"], message["value"], may_fail=site.dependent)
                priors[site] = [-(blocks[site.name] ** 2 + LOG_TWO_PI) / 2, *penalties]
            else:
                priors[site] = [outputs["log_prior"][site.name], attached(message)]
        terms = chain(*priors.values(), outputs["log_likelihood"].values())
        outputs["terms"] = join(map(_partial_sums, terms))
        parameters = [site for site in self.latents if not site.in_scan]
        outputs["prior_terms"] = {site.name: sum(map(jnp.sum, priors[site])) for site in parameters}
        outputs["least_squares"] = self._least_squares(trace)
        return outputs

    def _least_squares(self, trace: Trace) -> tuple[jax.Array, list[Array]] | None:
        """Write the log-likelihood as -½|r|² + c, and return the residuals r and the arrays c depends on.

        Returns None unless the latents' coordinates are all standard normal, there are observations and all
        are Gaussian and unscaled, and the program has no factor sites.
        """
        if self.sites_of("factor") or not self.normal_coordinates.all():
            return None
        parts = [site_residuals(trace[site.name]) for site in self.sites_of("observed")]
        if not parts or not all(parts):
            return None
        residuals, scales = zip(*parts, strict=True)
        return jnp.concatenate([jnp.ravel(part) for part in residuals]), list(scales)


def _partial_sums(terms: jax.Array) -> jax.Array:
    """Add up an array in groups, which are small enough for float32 to keep their sums' precision."""
    terms = jnp.ravel(terms)
    if terms.size <= _PARTIAL_SUM:
        return terms.sum(keepdims=True)
    padded = jnp.pad(terms, (0, -terms.size % _PARTIAL_SUM))
    return padded.reshape(-1, _PARTIAL_SUM).sum(axis=1)


class Compiled:
    """The log density and other functions of one traced program, each compiled when first called.

    They take ``(z, (data, constants))``, where z holds the latents' unconstrained coordinates. So programs
    that differ only in their arrays' values share them.
    """

    def __init__(self, graph: Graph, dim: int) -> None:
        self.graph = graph
        terms = graph.select(itemgetter("terms"))
        work = terms.work()
        fitting = min(_BLOCK_ELEMENTS / terms.largest_array(), max(_BLOCK_WORK / work, 32))
        block = block_size(2 ** int(np.log2(np.clip(fitting, 8, 512))), work)
        squares, residuals = graph.select(itemgetter("least_squares")), None
        if squares.shapes and not squares.needs(itemgetter(1))[0]:  # z changes nothing but the residuals
            residuals = with_constants(squares.select(itemgetter(0)))
        self.density = Density(with_constants(terms), dim, block, residuals, heavy=work > _HEAVY_WORK)
        self.evaluate = Batched(self.part("values", "log_likelihood"), block)
        self.outputs = self.part("values", "log_likelihood", "log_prior", "prior_terms", "terms")
        self.inspect = jit(self.outputs)
        self.observations = jit(with_constants(graph.select(itemgetter("observations"))))
        self.kernels = Kernels()  # what samplers compile for this density

    def part(self, *names: str) -> Callable[[jax.Array, PyTree], dict[str, PyTree]]:
        """Return a function of (coordinates, (data, constants)) that computes only the outputs `names`."""
        return with_constants(self.graph.select(pick(*names)))


def with_constants(graph: Graph) -> Callable[[PyTree, PyTree], PyTree]:
    """Turn the graph of a function of (z, data) into a function of ``(z, (data, constants))``."""
    return lambda z, args: graph(z, args[0], constants=args[1])


def pick(*names: object) -> Callable[[PyTree], PyTree]:
    """Return a function that keeps only the entries `names` of a graph's outputs."""
    return lambda outputs: {name: outputs[name] for name in names}
