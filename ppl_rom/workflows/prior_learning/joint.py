"""A program's log joint density as a function of its `numpyro.param` sites, at fixed draws."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import biject_to

from ppl_rom.device import current_traces
from ppl_rom.internals.of_numpyro import Message, constraint_of
from ppl_rom.program.flat import pick
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.likelihood.distributions import support_bounds
from ppl_rom.program.pieces import ModelPiece, site_log_prob
from ppl_rom.program.running import run_model
from ppl_rom.program.sites import ModelData
from ppl_rom.results.labels import variable_name
from ppl_rom.results.layout import CHAIN, DRAW, EXPERIMENT
from ppl_rom.samplers.experiment import Experiment
from ppl_rom.types import Array, Arrays, Model, PyTree


def with_params(model: Model, values: Mapping[str, Array]) -> Model:
    """Return `model` with its param sites at `values`. Other values of the same shapes compile nothing."""
    return handlers.substitute(model, substitute_fn=partial(_param_value, values))


def _param_value(values: Mapping[str, Array], site: Message) -> Array | None:
    if site["type"] != "param" or site["name"] not in values:
        return None
    value = values[site["name"]]
    return value if value.ndim else jax.lax.squeeze(value[None], [0])  # a scalar would be compiled in


class Params:
    """The `numpyro.param` sites that are to be learnt, flattened into one unconstrained vector u.

    The attribute `start` is u at the sites' initial values.
    """

    def __init__(self, experiment: Experiment, names: Sequence[str] | None) -> None:
        @jax.jit  # which leaves out the simulator
        def read(data: ModelData) -> PyTree:
            trace = run_model(partial(experiment.program.call, data), handlers.seed(rng_seed=0)).trace
            found = [name for name, site in trace.items() if site["type"] == "param"]
            if not found:
                raise ValueError(
                    "The model has no numpyro.param sites, so there is nothing to learn. Write the prior's "
                    "unknowns as, say, numpyro.param('scales', guess, constraint=constraints.positive)."
                )
            if unknown := [name for name in names or () if name not in found]:
                raise ValueError(f"params= names {unknown}, but the model's param sites are {found}.")
            rules = {name: constraint_of(trace[name]) for name in names or found}
            initial = {name: jnp.asarray(trace[name]["value"], float) for name in rules}
            return rules, {name: biject_to(rules[name]).inv(initial[name]) for name in rules}

        self._rules, free = jax.device_get(read(_own_data(experiment)))
        if outside := [name for name in free if not np.isfinite(free[name]).all()]:
            raise ValueError(f"The initial value of {outside[0]!r} must lie strictly inside its constraint.")
        start, self._unravel = ravel_pytree(free)
        self.start, self.dtype = np.asarray(start, np.float64), experiment.program.dtype
        self._compiled = jax.jit(self.constrain)

    def constrain(self, u: jax.Array) -> dict[str, jax.Array]:
        """Turn the unconstrained vector `u` into the param sites' values, by name. JAX can trace it."""
        return {name: biject_to(self._rules[name])(free) for name, free in self._unravel(u).items()}

    def values(self, u: np.ndarray) -> Arrays:
        """Turn the unconstrained vector `u` into the param sites' values, by name, as NumPy arrays."""
        return jax.device_get(self._compiled(u.astype(self.dtype)))


def _own_data(experiment: Experiment) -> dict[str, PyTree]:
    """Return the experiment's traced arguments, without padding."""
    return {name: experiment.arguments[name] for name in experiment.data if name in experiment.arguments}


class LogJoint:
    """The log joint density of each draw and its experiment's data, as a function of the prior's parameters.

    It is log p(draw, data | u) for the unconstrained parameters u, up to terms that don't depend on u.
    """

    def __init__(self, experiments: list[Experiment], params: Params) -> None:
        alike = defaultdict(list)
        for index, experiment in enumerate(experiments):
            shapes = tuple(value.shape for value in _own_data(experiment).values())
            alike[experiment.program, shapes].append(index)
        self._groups = [_Group(experiments, rows, params) for rows in alike.values()]
        self._order = np.argsort(np.concatenate(list(alike.values())))
        self._dtype = params.dtype

    def prepare(self, posterior: xr.Dataset) -> list[tuple["_Group", PyTree]]:
        """Precompute, from one run's posterior draws, what the log joint density and its gradient need."""
        return [(group, group.prepare(posterior)) for group in self._groups]

    def __call__(self, u: np.ndarray, prepared: Sequence[tuple]) -> np.ndarray:
        """Return the log joint density (experiment, draw) at the prior parameters u, with -inf for NaN."""
        parts = [group.values(u.astype(self._dtype), inputs) for group, inputs in prepared]
        values = np.concatenate(parts, dtype=np.float64)[self._order]
        return np.where(np.isfinite(values), values, -np.inf)

    def gradient(self, u: np.ndarray, prepared: Sequence[tuple], weights: np.ndarray) -> np.ndarray:
        """Differentiate a weighted sum of the draws' log joint densities in the prior parameters u.

        `weights` has shape (experiment, draw).
        """
        u, weights = u.astype(self._dtype), weights.astype(self._dtype)
        parts = [group.gradient(u, inputs, weights[group.rows]) for group, inputs in prepared]
        return np.array(parts, np.float64).sum(axis=0)


class _Group:
    """The log joint density of the experiments `rows`, which share a program and have one shape.

    Of the arrays inside the sites' distributions, those that depend on the draw but not on the prior's
    parameters are computed once and kept. So the simulator doesn't run again for each trial value of, say,
    the sensors' noise. Such an array is known by its site's name and its number there.
    """

    def __init__(self, experiments: list[Experiment], rows: list[int], params: Params) -> None:
        first = experiments[rows[0]]
        self.rows, self.params, self.program = rows, params, first.program
        self.data = [_own_data(experiments[row]) for row in rows]
        latents = first.program.latents
        self.specs = {s.name: jax.ShapeDtypeStruct(first.shapes[s.name], s.dtype) for s in latents}
        self.forms: dict[str, PyTree] = {}  # by site: how its arrays make up its message, and its `infer`
        graph = Graph.trace(self._read_sites, params.values(params.start), self.specs, self.data[0])
        self.graph, supports = graph.select(itemgetter(0)), graph.select(itemgetter(1))
        for name in self.forms:
            if bounds := sorted(supports.needed_keys(itemgetter(name))[0]):
                raise ValueError(
                    f"The support of {name!r} depends on {bounds}, and draws say nothing of what lies beyond "
                    "it. Use a family with a fixed support, such as a normal with a learnt scale."
                )
        if idle := [name for name, used in self.graph.needs()[0].items() if not used]:
            raise ValueError(
                f"No density depends on {idle}. Declare params before the scan, and name those to learn with "
                "params=."
            )
        needs = {key: self.graph.needed_keys(itemgetter(key)) for key in self.graph.shapes}
        affected = {name for name, number in needs if needs[name, number][0]}
        self.sites = [name for name in self.forms if name in affected]
        kept: list[tuple[str, int]] = []
        moving: list[tuple[str, int]] = []
        for key, (on_params, on_draw, _) in needs.items():
            if key[0] in self.sites:
                (kept if on_draw and not on_params else moving).append(key)
        self._moving = self.graph.select(pick(*moving))
        constant = self.graph.select(pick(*kept))
        self._keep = jax.jit(_over_draws(partial(self._arrays, constant)))
        self.values = jax.jit(_over_draws(self._log_joint))
        self._backward = jax.jit(current_traces()(jax.grad(self._weighted)))
        self._forward = jax.jit(current_traces()(self._slope_along))

    def prepare(self, posterior: xr.Dataset) -> PyTree:
        """Gather the inputs of the log joint density from these experiments' posterior draws.

        They are the latents with the arrays that depend on them but not on the prior's parameters, the data,
        and the traced program's constants.
        """
        posterior, latents = posterior.isel({EXPERIMENT: self.rows}), {}
        for name, spec in self.specs.items():
            values = posterior[variable_name(name)].transpose(EXPERIMENT, CHAIN, DRAW, ...).values
            unpadded = values[tuple(map(slice, values.shape[:3] + spec.shape))]
            latents[name] = unpadded.astype(spec.dtype).reshape(len(values), -1, *spec.shape)
        data = jax.tree.map(lambda *each: np.stack(each), *self.data)
        start = self.params.start.astype(self.params.dtype)
        kept = self._keep(start, ((latents, {}), data, self.graph.constants))
        return jax.device_put(((latents, kept), data, self.graph.constants))

    def gradient(self, u: np.ndarray, inputs: PyTree, weights: np.ndarray) -> np.ndarray:
        """Differentiate a weighted sum of the draws' log joint densities in the prior parameters u.

        Reverse mode lets in NaN from terms that don't count, such as a gap's error bar in ``k * bars``.
        Forward mode doesn't, but takes a pass for each entry, so it redoes only those that were spoilt.
        """
        slope = np.array(self._backward(u, inputs, weights))
        for index in np.flatnonzero(~np.isfinite(slope)):
            slope[index] = self._forward(u, inputs, weights, index)
        return slope

    def _weighted(self, u: jax.Array, inputs: PyTree, weights: jax.Array) -> jax.Array:
        return jnp.where(weights == 0, 0, self.values(u, inputs) * weights).sum()

    def _slope_along(self, u: jax.Array, inputs: PyTree, weights: jax.Array, index: int) -> jax.Array:
        direction = jnp.zeros_like(u).at[index].set(1)
        return jax.jvp(lambda u: self._weighted(u, inputs, weights), (u,), (direction,))[1]

    def _read_sites(self, values: Arrays, latents: Arrays, data: ModelData) -> PyTree:
        """Run the program, and return the arrays of its sample sites, and the bounds of their supports."""
        piece = ModelPiece(partial(with_params(self.program.call, values), data), self.program.sites)
        arrays: dict[tuple[str, int], Array] = {}
        supports = {}
        for name, site in piece.run_with(lambda _, __, value: value, latents).trace.items():
            if site["type"] == "sample":
                leaves, tree = jax.tree.flatten(pick("fn", "value", "scale")(site))
                arrays |= {(name, number): leaf for number, leaf in enumerate(leaves)}
                self.forms[name] = tree, site["infer"]
                supports[name] = support_bounds(site["fn"])
        return arrays, supports

    def _arrays(self, graph: Graph, u: jax.Array, draw: PyTree, data: ModelData, constants: PyTree) -> PyTree:
        return graph(self.params.constrain(u), draw[0], data, constants=constants)

    def _log_joint(self, u: jax.Array, draw: PyTree, data: ModelData, constants: PyTree) -> jax.Array:
        """Sum, for one draw, the log densities of the sites that depend on the prior parameters u."""
        arrays = draw[1] | self._arrays(self._moving, u, draw, data, constants)
        total = jnp.zeros(())
        for name in self.sites:
            tree, infer = self.forms[name]
            site = tree.unflatten(arrays[name, number] for number in range(tree.num_leaves))
            total += site_log_prob(site | {"infer": infer}).sum()
        return total


def _over_draws(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Vectorise ``fn(u, draw, data, constants)`` over experiments and draws, at fixed prior parameters u.

    The result takes u and the tuple of the other three, and its outputs have leading axes (experiment, draw).
    """
    by_draw = jax.vmap(fn, (None, 0, None, None))
    mapped = jax.vmap(by_draw, (None, 0, 0, None))
    return lambda u, inputs: mapped(u, *inputs)
