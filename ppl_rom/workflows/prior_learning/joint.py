"""A program's log joint density as a function of its `numpyro.param` sites, at fixed draws."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import biject_to, constraints

from ppl_rom.device import current_traces
from ppl_rom.program import coordinates
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.likelihood.distributions import support_bounds
from ppl_rom.program.likelihood.missing import mask_missing
from ppl_rom.program.markov import site_log_prob
from ppl_rom.program.scan import isolated
from ppl_rom.results.labels import variable_name
from ppl_rom.results.layout import CHAIN, DRAW, EXPERIMENT
from ppl_rom.samplers.experiment import Experiment

Arrays = dict[str, Any]


def with_params(model: Callable[..., Any], values: Mapping[str, Any]) -> Callable[..., Any]:
    """`model` with its param sites at `values`. Other values of the same shapes compile nothing anew."""
    return handlers.substitute(model, substitute_fn=partial(_param_value, values))


def _param_value(values: Mapping[str, Any], site: dict[str, Any]) -> Any:
    if site["type"] != "param" or site["name"] not in values:
        return None
    value = values[site["name"]]
    return value if value.ndim else jax.lax.squeeze(value[None], [0])  # a scalar would be compiled in


class Params:
    """The chosen param sites as one unconstrained vector u, which is `start` at their initial values."""

    def __init__(self, experiment: Experiment, names: Sequence[str] | None) -> None:
        program = experiment.program

        @jax.jit  # which leaves out the simulator
        def read(data: Arrays) -> dict[str, Any]:
            with isolated(), handlers.trace() as trace, handlers.seed(rng_seed=0):
                program.model(**program.fixed, **data)
            found = {name: site for name, site in trace.items() if site["type"] == "param"}
            if not found:
                raise ValueError(
                    "The model has no numpyro.param sites, so there is nothing to learn. Write the prior's "
                    "unknowns as, say, numpyro.param('scales', guess, constraint=constraints.positive)."
                )
            if unknown := [name for name in names or () if name not in found]:
                raise ValueError(f"params= names {unknown}, but the model's param sites are {list(found)}.")
            rules = {
                name: found[name]["kwargs"].get("constraint", constraints.real) for name in names or found
            }
            return {
                name: (rule, biject_to(rule).inv(jnp.asarray(found[name]["value"], float)))
                for name, rule in rules.items()
            }

        sites = jax.device_get(read(_own_data(experiment)))
        if outside := [name for name, (_, free) in sites.items() if not np.isfinite(free).all()]:
            raise ValueError(f"The initial value of {outside[0]!r} must lie strictly inside its constraint.")
        self._rules = {name: rule for name, (rule, _) in sites.items()}
        start, self._unravel = ravel_pytree({name: free for name, (_, free) in sites.items()})
        self.start, self.dtype = np.asarray(start, np.float64), program.dtype
        self._compiled = jax.jit(self.constrain)

    def constrain(self, u: Any) -> Arrays:
        """The sites' values. Traceable."""
        return {name: biject_to(self._rules[name])(free) for name, free in self._unravel(u).items()}

    def values(self, u: np.ndarray) -> dict[str, np.ndarray]:
        return jax.device_get(self._compiled(u.astype(self.dtype)))


def _own_data(experiment: Experiment) -> Arrays:
    """The traced arguments, without padding."""
    return {name: experiment.arguments[name] for name in experiment.data if name in experiment.arguments}


class LogJoint:
    """ℓ(u) = log p(draw, data | u), up to terms free of u, for each experiment and draw."""

    def __init__(self, experiments: list[Experiment], params: Params) -> None:
        alike = defaultdict(list)
        for index, experiment in enumerate(experiments):
            shapes = tuple(value.shape for value in _own_data(experiment).values())
            alike[id(experiment.program), shapes].append(index)
        self._rows = list(alike.values())
        self._groups = [_Group([experiments[index] for index in rows], params) for rows in self._rows]
        self._order, self._dtype = np.argsort(np.concatenate(self._rows)), params.dtype

    def prepare(self, posterior: xr.Dataset) -> list[Any]:
        """What the two methods below need of one run's draws."""
        return [
            group.prepare(posterior.isel({EXPERIMENT: rows}))
            for rows, group in zip(self._rows, self._groups, strict=True)
        ]

    def __call__(self, u: np.ndarray, prepared: list[Any]) -> np.ndarray:
        """(experiment, draw), with -inf for NaN."""
        u = u.astype(self._dtype)
        parts = [group.values(u, own) for group, own in zip(self._groups, prepared, strict=True)]
        values = np.concatenate(parts, dtype=np.float64)[self._order]
        return np.where(np.isfinite(values), values, -np.inf)

    def gradient(self, u: np.ndarray, prepared: list[Any], weights: np.ndarray) -> np.ndarray:
        """Of the sum of ℓ(u) times `weights` (experiment, draw)."""
        u, weights = u.astype(self._dtype), weights.astype(self._dtype)
        parts = zip(self._groups, prepared, self._rows, strict=True)
        return np.array([group.gradient(u, own, weights[rows]) for group, own, rows in parts], float).sum(0)


class _Group:
    """Experiments of one shape.

    Of the arrays inside the sites' distributions, those that follow the draw but not u are computed once and
    kept. So the simulator doesn't run again for each trial value of, say, the sensors' noise.
    """

    def __init__(self, experiments: list[Experiment], params: Params) -> None:
        self.experiments, self.params = experiments, params
        first = experiments[0]
        self.specs = {
            site.key: jax.ShapeDtypeStruct(first.shapes[site.name], site.dtype)
            for site in first.program.latents
        }
        self.trees: dict[str, Any] = {}  # how each site's arrays make up its distribution and value
        self.infer: dict[str, Any] = {}
        self.graph = Graph.trace(self._read_sites, params.values(params.start), self.specs, _own_data(first))
        self.sites = self._sites_with_params()
        self.kept: list[tuple[str, int]] = []
        self.moving: list[tuple[str, int]] = []
        for name in self.sites:
            for index in range(len(self.graph.shapes["arrays"][name])):
                on_params, on_draw, _ = self._needs("arrays", name, index)
                (self.kept if on_draw and not on_params else self.moving).append((name, index))
        self._keep = jax.jit(_over_draws(partial(self._arrays, self.kept)))
        self.values = jax.jit(_over_draws(self._log_joint))
        self._backward = jax.jit(current_traces()(jax.grad(self._weighted)))
        self._forward = jax.jit(current_traces()(self._slope_along))

    def gradient(self, u: np.ndarray, inputs: Any, weights: np.ndarray) -> np.ndarray:
        """Reverse mode lets in NaN from terms that don't count, such as a gap's error bar in ``k * bars``.

        Forward mode doesn't, but takes a pass for each entry, so it redoes only those that were spoilt.
        """
        slope = np.array(self._backward(u, inputs, weights))
        for index in np.flatnonzero(~np.isfinite(slope)):
            slope[index] = self._forward(u, inputs, weights, index)
        return slope

    def _weighted(self, u: Any, inputs: Any, weights: Any) -> Any:
        return jnp.where(weights == 0, 0, self.values(u, inputs) * weights).sum()

    def _slope_along(self, u: Any, inputs: Any, weights: Any, index: Any) -> Any:
        direction = jnp.zeros_like(u).at[index].set(1)
        return jax.jvp(lambda u: self._weighted(u, inputs, weights), (u,), (direction,))[1]

    def prepare(self, posterior: xr.Dataset) -> Any:
        latents = {}
        for site in self.experiments[0].program.latents:
            spec = self.specs[site.key]
            values = posterior[variable_name(site.name)].transpose(EXPERIMENT, CHAIN, DRAW, ...).values
            values = values[tuple(map(slice, values.shape[:3] + spec.shape))].astype(spec.dtype)
            latents[site.key] = values.reshape(len(values), -1, *spec.shape)
        data = jax.tree.map(lambda *each: np.stack(each), *map(_own_data, self.experiments))
        start = self.params.start.astype(self.params.dtype)
        kept = self._keep(start, ((latents, {}), data, self.graph.constants))
        return jax.device_put(((latents, kept), data, self.graph.constants))

    def _read_sites(self, values: Arrays, latents: Arrays, data: Arrays) -> dict[str, Any]:
        program = self.experiments[0].program
        exempt = [site.name for site in program.sites_of("observed") if site.dependent]
        setter = coordinates.set_latents(lambda key, site, block: block, latents)
        with isolated(), handlers.trace() as trace, mask_missing(exempt=exempt), setter:
            with_params(program.model, values)(**program.fixed, **data)
        arrays, supports = {}, {}
        for name, site in trace.items():
            if site["type"] == "sample":
                arrays[name], self.trees[name] = jax.tree.flatten(
                    {part: site[part] for part in ("fn", "value", "scale")}
                )
                self.infer[name] = site["infer"]
                supports[name] = support_bounds(site["fn"])
        return {"arrays": arrays, "supports": supports}

    def _needs(self, *path: Any) -> list[list[str]]:
        """The params, latents and data that the outputs under `path` depend on."""

        def pick(outputs: Any) -> Any:
            for key in path:
                outputs = outputs[key]
            return outputs

        return [[name for name, used in part.items() if used] for part in self.graph.needs(pick)]

    def _sites_with_params(self) -> list[str]:
        for name in self.trees:
            if bounds := self._needs("supports", name)[0]:
                raise ValueError(
                    f"The support of {name!r} depends on {bounds}, and draws say nothing of what lies beyond "
                    "it. Use a family with a fixed support, such as a normal with a learnt scale."
                )
        if idle := set(self.params.values(self.params.start)) - set(self._needs("arrays")[0]):
            raise ValueError(
                f"No density depends on {sorted(idle)}. Declare params before the scan, and name those to "
                "learn with params=."
            )
        return [name for name in self.trees if self._needs("arrays", name)[0]]

    def _arrays(self, wanted: list[tuple[str, int]], u: Any, draw: Any, data: Arrays, constants: Any) -> dict:
        graph = self.graph.select(lambda outputs: {key: outputs["arrays"][key[0]][key[1]] for key in wanted})
        return graph(self.params.constrain(u), draw[0], data, constants=constants)

    def _log_joint(self, u: Any, draw: Any, data: Arrays, constants: Any) -> Any:
        arrays = draw[1] | self._arrays(self.moving, u, draw, data, constants)
        sites = [
            self.trees[name].unflatten([arrays[name, index] for index in range(self.trees[name].num_leaves)])
            | {"infer": self.infer[name]}
            for name in self.sites
        ]
        return sum(site_log_prob(site).sum() for site in sites)


def _over_draws(fn: Callable[..., Any]) -> Callable[..., Any]:
    """From ``fn(u, draw, data, constants)`` to a function of u and all inputs, by (experiment, draw)."""
    mapped = jax.vmap(jax.vmap(fn, (None, 0, None, None)), (None, 0, 0, None))
    return lambda u, inputs: mapped(u, *inputs)
