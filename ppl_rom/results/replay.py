"""A program run again at stored values of its latents, and sketches by which to check the result."""

from collections.abc import Callable, Container, Mapping, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers

from ppl_rom.program.cache import compiled_once, refresh_constants
from ppl_rom.program.coordinates import set_latents
from ppl_rom.program.jaxpr.fingerprint import chirp
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.likelihood.imputation import UNOBSERVED, impute_gaps
from ppl_rom.program.likelihood.missing import is_observation, mask_missing
from ppl_rom.program.markov import site_log_prob
from ppl_rom.program.scan import HANDLER_LOCK
from ppl_rom.program.sites import find_sites
from ppl_rom.results.labels import variable_name
from ppl_rom.transport.target import Batched

LOG_LIKELIHOOD = "ppl_rom_log_likelihood"  # may be asked for like a site: the total, with any factors
LOG_PRIOR = "ppl_rom_log_prior"  # likewise: of all latents
_TOTALS = {LOG_LIKELIHOOD: ("observed", "factor"), LOG_PRIOR: ("latent",)}

_BLOCK_ELEMENTS = 2**18
_SEED_BITS = 24  # two such numbers ride along with each draw's latents, exactly in float32
_PROJECTIONS = 7


class Replay:
    """The sites `names` of ``model(**fixed, **arrays)``, as a function of its latents' values.

    It is traced once for each shape of `arrays`, or on every call if the model looks at their values.

    Args:
        replicate: whether observations are drawn anew. The program then carries on with the new values.

    Attributes:
        frozen: whether all calls so far ran traces that no later change of a global can reach.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        fixed: Mapping[str, Any],
        names: Sequence[str],
        replicate: bool = False,
    ) -> None:
        self.model, self.fixed, self.names, self.replicate = model, fixed, names, replicate
        self._by_shape: dict[Any, _Traced] = {}
        self.frozen = True

    def __call__(
        self,
        latents: Mapping[str, np.ndarray],
        arrays: Mapping[str, np.ndarray],
        rng: np.random.Generator | None = None,
    ) -> dict[str, np.ndarray]:
        """Values ``(N, *shape)`` by site. `latents`, named as in the results, may be padded at the end."""
        arrays = {name: np.asarray(a, jax.dtypes.canonicalize_dtype(a.dtype)) for name, a in arrays.items()}
        traced = self._traced(arrays, latents)
        self.frozen &= not traced.calls_python and traced in self._by_shape.values()
        columns = []
        for site in traced.latents:
            value = latents.get(variable_name(site.name))
            value = None if value is None else value[(slice(None), *map(slice, site.shape))[: value.ndim]]
            if value is None or value.shape[1:] != site.shape:
                raise ValueError(
                    f"The model samples {site.name!r} with shape {site.shape}, but the draws have no such "
                    "site. Pass the program that was sampled."
                )
            columns.append(value.reshape(len(value), -1))
        shape = (len(columns[0]), 2)
        columns.append(rng.integers(2**_SEED_BITS, size=shape) if rng else np.zeros(shape))
        points = np.concatenate(columns, axis=1, dtype=jnp.result_type(float))
        return traced.batched(
            points, jax.device_put(({n: arrays[n] for n in traced.takes}, traced.constants))
        )

    def _traced(self, arrays: Mapping[str, np.ndarray], drawn: Container[str]) -> "_Traced":
        shapes = tuple(array.shape for array in arrays.values())
        with HANDLER_LOCK:
            if shapes not in self._by_shape:
                try:
                    self._by_shape[shapes] = _Traced(self, self.fixed, arrays, drawn)
                except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
                    plain = {name: array if array.ndim else array.item() for name, array in arrays.items()}
                    return _Traced(self, {**self.fixed, **plain}, {}, drawn)
            return self._by_shape[shapes]


class _Traced:
    """A `Replay` for data of one shape, as a function of points: the latents end to end, and a seed."""

    def __init__(
        self, replay: Replay, fixed: Mapping[str, Any], data: Mapping[str, Any], drawn: Container[str]
    ) -> None:
        model = replay.model

        def run(data: Mapping[str, Any]) -> None:
            model(**fixed, **data)

        refresh_constants(replay.model, fixed)
        sites = find_sites(run, data)[0]
        if imputed := {s.feeds for s in sites if s.feeds and variable_name(s.name + UNOBSERVED) in drawn}:
            model = impute_gaps(model, imputed)
            sites = find_sites(run, data)[0]
        self.latents, self.takes = [site for site in sites if site.kind == "latent"], list(data)
        known = {variable_name(site.name): site.name for site in sites}
        wanted = [name for name in replay.names if name not in _TOTALS]
        if not self.latents or not all(variable_name(name) in known for name in wanted):
            raise ValueError(
                f"The draws need latents and the sites {wanted}, but the model's sites are "
                f"{[site.name for site in sites]}. Pass the program that was sampled."
            )
        ends = np.cumsum([prod(site.shape) for site in self.latents])

        def outputs(point: jax.Array, data: Mapping[str, Any]) -> dict[str, jax.Array]:
            *parts, seed = jnp.split(point, ends)
            values = {
                site.key: part.reshape(site.shape).astype(site.dtype)
                for site, part in zip(self.latents, parts, strict=True)
            }
            key = jax.random.wrap_key_data(seed.astype(np.uint32), impl="threefry2x32")
            setter = set_latents(lambda _, site, value: value.reshape(_shape(site)), values)
            observe = handlers.substitute(substitute_fn=_replicate) if replay.replicate else mask_missing()
            with handlers.block(), handlers.trace() as trace, handlers.seed(rng_seed=key), setter, observe:
                run(data)
            found = {name: trace[known[variable_name(name)]]["value"] for name in wanted}
            for total in [name for name in replay.names if name in _TOTALS]:
                scored = [trace[site.name] for site in sites if site.kind in _TOTALS[total]]
                found[total] = sum((site_log_prob(site).sum() for site in scored), jnp.zeros(()))
            return found

        point = jax.ShapeDtypeStruct((ends[-1] + 2,), jnp.result_type(float))
        graph = Graph.trace(outputs, point, data).select(lambda outputs: outputs)
        self.constants = jax.device_put(graph.constants)
        self.calls_python = bool(graph.hasher.callbacks)
        self.batched = compiled_once(_batched, graph)


def _shape(site: dict[str, Any]) -> tuple[int, ...]:
    return site["fn"].shape(site["kwargs"]["sample_shape"])


def _replicate(site: dict[str, Any]) -> jax.Array | None:
    """A new value for an observation, in the shape of the data, which may repeat its distribution."""
    if not is_observation(site):
        return None
    fn, given = site["fn"], site["value"]
    shape = jnp.broadcast_shapes(jnp.shape(given), fn.shape())
    site["fn"] = fn.expand(shape[: len(shape) - fn.event_dim])
    value = site["fn"].sample(numpyro.prng_key())
    return value.astype(jnp.result_type(given, value))


def _batched(graph: Graph) -> Batched:
    block = 2 ** int(np.log2(np.clip(_BLOCK_ELEMENTS / graph.largest_array(), 1, 64)))
    return Batched(lambda point, args: graph(point, args[0], constants=args[1]), block)


def sketch(values: np.ndarray) -> np.ndarray:
    """The norm of `values`, their norm about the mean, and a few projections. NaN and inf count as 0."""
    entries = _entries(values)
    weighted = entries * chirp(entries.size)
    projections = [weighted[start::_PROJECTIONS].sum() for start in range(_PROJECTIONS)]
    return np.array([*_sizes(entries), *projections])


def reproduces(values: np.ndarray, expected: np.ndarray, dtype: Any) -> bool:
    """Whether `values` has the sketch `expected`, of values in `dtype`, but for some rounding."""
    tolerance = _tolerance(expected[0], expected[1], dtype, values.dtype)
    return bool(np.linalg.norm(sketch(values) - expected) <= tolerance)


def differing(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """``(N,)``: which draws of ``(N, *shape)`` differ by more than `reproduces` allows."""
    suspects = np.flatnonzero((found != expected).any(axis=tuple(range(1, found.ndim))))
    differs = np.zeros(len(found), bool)
    for at in suspects:
        entries = _entries(expected[at])
        tolerance = _tolerance(*_sizes(entries), found.dtype, expected.dtype)
        differs[at] = np.linalg.norm(_entries(found[at]) - entries) > tolerance
    return differs


def _entries(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0).astype(np.float64).ravel()


def _sizes(entries: np.ndarray) -> tuple[float, float]:
    """The norm, and the norm about the mean."""
    return float(np.linalg.norm(entries)), float(entries.std() * entries.size**0.5 if entries.size else 0)


def _tolerance(norm: float, spread: float, *dtypes: Any) -> float:
    eps = max(float(np.finfo(kind).eps) if np.dtype(kind).kind == "f" else 0 for kind in dtypes)
    return max(eps**0.5, 1e-6) * spread + 100 * eps * norm
