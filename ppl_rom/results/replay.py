"""A program run again at stored values of its latents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers

from ppl_rom.data.containers import jax_dtype
from ppl_rom.internals.of_numpyro import Message, replace_distribution, value_shape
from ppl_rom.program.cache import compiled_once
from ppl_rom.program.flat import NEEDS_VALUES, BoundModel, with_constants
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.likelihood.imputation import UNOBSERVED
from ppl_rom.program.likelihood.missing import is_observation
from ppl_rom.program.pieces import ModelPiece, site_log_prob, split
from ppl_rom.program.running import exclusive
from ppl_rom.program.sites import ModelData, Site
from ppl_rom.results.labels import variable_name
from ppl_rom.transport.batching import Batched
from ppl_rom.types import Arrays, Model

LOG_LIKELIHOOD = "ppl_rom_log_likelihood"  # may be asked for like a site: the total, with any factors
LOG_PRIOR = "ppl_rom_log_prior"  # likewise: the total log density of all latents
_TOTALS = {LOG_LIKELIHOOD: ("observed", "factor"), LOG_PRIOR: ("latent",)}

_BLOCK_ELEMENTS = 2**18  # in the largest array of a block of draws that are run together
_SEED_BITS = 24  # a draw's seed is two such numbers after its latents; float32 holds them exactly


@dataclass
class Replay:
    """Computes the sites `names` of ``model(**fixed, **arrays)`` from given values of its latents.

    It is traced once for each shape of `arrays`, or on every call if the model looks at their values.

    Attributes:
        replicate: whether observations are drawn anew. The program then carries on with the new values.
        frozen: whether all calls so far ran cached traces with no Python callbacks, whose results a later
            change of a global variable can't alter.
    """

    model: Model
    fixed: Mapping[str, object]
    names: Sequence[str]
    replicate: bool = False
    frozen: bool = field(default=True, init=False)
    _by_shape: dict[tuple, "_Traced"] = field(default_factory=dict, init=False)

    def __call__(self, latents: Arrays, arrays: Arrays, rng: np.random.Generator | None = None) -> Arrays:
        """Compute each wanted site, (N, *shape), for N draws of the `latents` and the data `arrays`.

        The latents are named as in the results, and may be padded at the end. `rng` seeds new observations.
        """
        arrays = {name: np.asarray(array, jax_dtype(array.dtype)) for name, array in arrays.items()}
        traced, data = self._traced(arrays, latents)
        columns = []
        for site in traced.latents:
            value = latents.get(variable_name(site.name))
            if value is not None:
                value = value[(slice(None), *map(slice, site.shape))[: value.ndim]]
            if value is None or value.shape[1:] != site.shape:
                raise ValueError(
                    f"The model samples {site.name!r} with shape {site.shape}, but the draws have no such "
                    "site. Pass the program that was sampled."
                )
            columns.append(value.reshape(len(value), -1))
        shape = (len(columns[0]), 2)
        columns.append(rng.integers(2**_SEED_BITS, size=shape) if rng else np.zeros(shape))
        points = np.concatenate(columns, axis=1, dtype=jnp.result_type(float))
        self.frozen &= not traced.calls_python
        return traced.batched(points, jax.device_put((data, traced.constants)))

    @exclusive
    def _traced(self, arrays: Arrays, drawn: Arrays) -> tuple["_Traced", Arrays]:
        """Trace the program for data like `arrays`, or reuse a trace. Also return the arrays that it takes.

        A model that looks at its data's values is traced anew, with the data built in, and takes none.
        """
        shapes = tuple(array.shape for array in arrays.values())
        if shapes not in self._by_shape:
            try:
                self._by_shape[shapes] = _Traced(self, self.fixed, arrays, drawn)
            except NEEDS_VALUES:
                self.frozen = False
                plain = {name: array if array.ndim else array.item() for name, array in arrays.items()}
                return _Traced(self, {**self.fixed, **plain}, {}, drawn), {}
        return self._by_shape[shapes], arrays


class _Traced:
    """A program traced for data of one shape, so that its sites can be computed from stored latents.

    It is a function of one flat vector for each draw: the latents end to end, and then a random seed. `drawn`
    holds the stored latents, which show the observed sites whose missing values were sampled too.
    """

    def __init__(self, replay: Replay, fixed: Mapping[str, object], data: Arrays, drawn: Arrays) -> None:
        bound = BoundModel(replay.model, fixed, data, lambda s: variable_name(s.name + UNOBSERVED) in drawn)
        self.latents = bound.sites_of("latent")
        known = {variable_name(site.name): site.name for site in bound.sites}
        wanted = [name for name in replay.names if name not in _TOTALS]
        if not self.latents or not all(variable_name(name) in known for name in wanted):
            raise ValueError(
                f"The draws need latents and the sites {wanted}, but the model's sites are "
                f"{[site.name for site in bound.sites]}. Pass the program that was sampled."
            )

        call = handlers.substitute(bound.call, substitute_fn=_replicate) if replay.replicate else bound.call

        def choose(site: Site, message: Message, value: jax.Array) -> jax.Array:
            return value.reshape(value_shape(message)).astype(site.dtype)

        def outputs(point: jax.Array, data: ModelData) -> dict[str, jax.Array]:
            values = split(point, {site.name: site.shape for site in self.latents})
            key = jax.random.wrap_key_data(point[-2:].astype(np.uint32), impl="threefry2x32")
            piece = ModelPiece(partial(call, data), bound.sites, [handlers.seed(rng_seed=key)])
            trace = piece.run_with(choose, values).trace
            found = {name: trace[known[variable_name(name)]]["value"] for name in wanted}
            for total in filter(_TOTALS.get, replay.names):
                terms = (site_log_prob(trace[site.name]).sum() for site in bound.sites_of(*_TOTALS[total]))
                found[total] = sum(terms, jnp.zeros(()))
            return found

        size = sum(prod(site.shape) for site in self.latents) + 2
        graph = Graph.trace(outputs, jax.ShapeDtypeStruct((size,), jnp.result_type(float)), data)
        graph = graph.select()  # which drops all that the outputs don't need
        self.constants = jax.device_put(graph.constants)
        self.calls_python = bool(graph.hasher.callbacks)
        self.batched = compiled_once(_batched, graph)


def _replicate(site: Message) -> jax.Array | None:
    """Draw a new value for an observation, in the shape of the data, which may repeat its distribution."""
    if not is_observation(site):
        return None
    fn, given = site["fn"], site["value"]
    shape = jnp.broadcast_shapes(jnp.shape(given), fn.shape())
    replace_distribution(site, fn.expand(shape[: len(shape) - fn.event_dim]))
    value = site["fn"].sample(numpyro.prng_key())
    return value.astype(jnp.result_type(given, value))


def _batched(graph: Graph) -> Batched:
    """Vectorise a traced program over draws, in blocks of up to 64 that keep its largest array small."""
    block = 2 ** int(np.log2(np.clip(_BLOCK_ELEMENTS / graph.largest_array(), 1, 64)))
    return Batched(with_constants(graph), block)
