"""Scoring forecasts on readings: hiding some from inference, and the program's own view of a ROM's states."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import xarray as xr
from jax.extend import core

from ppl_rom import device
from ppl_rom.program.centres import centre
from ppl_rom.program.dynamics import ProgramStep, advance, first_slots
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.likelihood.missing import is_observation
from ppl_rom.results import layout
from ppl_rom.results.arguments import sites_of
from ppl_rom.results.labels import variable_name
from ppl_rom.results.layout import CHAIN, DRAW, EXPERIMENT
from ppl_rom.results.read import Groups, Trajectories, open_groups
from ppl_rom.rom.galerkin.projection import Projection
from ppl_rom.rom.subspace.recompute import with_omitted
from ppl_rom.sampling.sample import sample
from ppl_rom.workflows.comparison.held_out import STARTS, HeldOutExperiment, States, experiment_lengths

_CHAINS = 4


class Readings:
    """The observed sites of a program's step, as functions of the states in its carry.

    The reading of step s goes with the snapshot s + `shift`.
    """

    def __init__(self, model: Callable, groups: Groups, projection: Projection) -> None:
        self._model, self._groups, self._arguments = model, groups, projection.arguments
        self._draws, (self._transition, self._offset, self._fills, _) = projection.draws, projection.reading
        transition, arrays = self._transition, self._arguments.arrays
        self._parameters = [name for name in transition.specs if name not in arrays]
        self._latents = [
            name
            for name in transition.sites
            if name not in transition.states and self._role(name) == layout.STEP_LATENT
        ]
        self._replays: dict[int, Callable] = {}
        self._keywords = {
            str(site): keyword
            for site, variable in groups.get("observed_data", xr.Dataset()).items()
            if (keyword := variable.attrs.get(layout.ARGUMENT, site)) in self._arguments.observed
        }
        step = self._step(0)
        slots, _, _, after = step.needs(lambda outputs: outputs[1])
        if not step.shapes[1]:
            raise ValueError(
                "No site in the program's step observes one of its arguments as it is, as in obs=y_t, so "
                "no readings can be held out. Transform the data before sampling, or use on='trajectories'."
            )
        if not any(after.values()) and not any(slots[slot] for slot in transition.states.values()):
            raise ValueError(
                f"The means of the readings {list(step.shapes[1])} don't depend on "
                f"{list(transition.states)}, so they can't tell forecasts apart. Use on='trajectories'."
            )
        self.shift = int(any(after.values())) - self._offset
        observed = {site: variable_name(site) for site in step.shapes[1]}
        self._keywords = {name: self._keywords[name] for name in observed.values()}
        self._scales = {
            site: float(groups["observed_data"][name].var()) or 1 for site, name in observed.items()
        }

    def without(self, windows: Sequence[np.ndarray], options: Mapping[str, Any]) -> Groups:
        """The groups, with the windows' readings missing and the posterior sampled again from the rest."""
        draws, arguments = self._draws, self._arguments
        split = EXPERIMENT in draws.batch_dims
        data = {name: xr.DataArray(array.values, dims=array.dims) for name, array in arguments.arrays.items()}
        observed = self._groups["observed_data"].copy()
        for site, keyword in self._keywords.items():
            time = next(dim for dim in data[keyword].dims if dim != EXPERIMENT)
            steps = np.arange(data[keyword].sizes[time]) + self.shift
            hidden = xr.DataArray([np.isin(steps, each[:, 1:]) for each in windows], dims=(EXPERIMENT, time))
            data[keyword] = data[keyword].where(~(hidden if split else hidden[0]))
            observed[site] = data[keyword].assign_attrs(observed[site].attrs)

        posterior, lengths = self._groups["posterior"], experiment_lengths(draws)
        settings: dict[str, Any] = {"chains": _CHAINS, "draws": STARTS // _CHAINS, "progress": False}
        if lengths.min() < draws.n_times:
            settings["lengths"] = lengths - int(draws.time_dim == layout.PATH_TIME)
        if split:
            settings["shared"] = [
                name
                for name in self._parameters
                if variable_name(name) in posterior and EXPERIMENT not in posterior[variable_name(name)].dims
            ]
        with open_groups(sample(self._model, arguments.static | data, **settings | dict(options))) as again:
            kept = {
                name: self._groups[name] for name in self._groups if name not in ("particles", "sample_stats")
            }
            return kept | {
                "posterior": _labelled_like(with_omitted(again, self._model)["posterior"], posterior),
                "observed_data": observed,
            }

    def scorer(self, draws: Trajectories, trial: HeldOutExperiment) -> Callable[[States], np.ndarray]:
        """From forecasts to (2, W): their mean reading's squared error, and the readings' squared norm."""
        sites = [sites_of(draws, at, self._parameters + self._latents) for at in trial.chosen]
        stacked = {name: np.stack([each[name] for each in sites]) for name in sites[0]}
        parameters, noise = ({n: stacked[n] for n in names} for names in (self._parameters, self._latents))
        arrays, replay = self._traced(trial.experiment), self._replay(trial.experiment)
        steps = trial.windows[:, 1:] - self.shift

        def score(forecast: States) -> np.ndarray:
            path = {name: self._with_forecast(name, trial, forecast[name]) for name in forecast}
            total = np.zeros((2, len(steps)))
            for site, both in jax.device_get(replay(arrays, parameters, noise, path)).items():
                inside = steps < both[0].shape[1]
                means, values = (part[:, steps * inside].astype(np.float64) for part in both)
                seen = ~np.isnan(values[0]).reshape(*steps.shape, -1) & inside[..., None]
                with np.errstate(over="ignore", invalid="ignore"):
                    for row, part in enumerate((values - means, values)):
                        mean = np.tensordot(trial.weights, part, 1).reshape(seen.shape)
                        total[row] += np.where(seen, mean**2, 0).sum(axis=(1, 2)) / self._scales[site]
            return total

        return score

    def _with_forecast(self, name: str, trial: HeldOutExperiment, forecast: np.ndarray) -> np.ndarray:
        """(B, T, cells), as the carry holds it: the draws' own states, but for the windows."""
        path = trial.states[name].copy()
        masked = np.isnan(path[0, 0]).ravel()
        path[:, trial.windows[:, 1:]] = forecast
        path = path.reshape(*path.shape[:2], -1)
        path[..., masked] = self._fills[name]
        return path

    def _role(self, site: str) -> str | None:
        variable = self._draws.group.get(variable_name(site))
        return None if variable is None else variable.attrs.get(layout.ROLE)

    def _traced(self, experiment: int) -> dict[str, np.ndarray]:
        arrays = self._arguments.of_experiment(experiment)
        return {name: arrays[name] for name in self._transition.traced}

    def _of(self, experiment: int) -> ProgramStep:
        return replace(self._transition, stored=self._arguments.of_experiment(experiment))

    def _step(self, experiment: int) -> Graph:
        """(slots, values, noise, the states after it) -> the carry, and each reading's mean and value."""
        transition = self._of(experiment)
        values = self._traced(experiment) | sites_of(self._draws, 0, self._parameters)
        noise = {name: series[0] for name, series in sites_of(self._draws, 0, self._latents).items()}

        def step(slots: list, values: dict, noise: dict, after: dict) -> tuple[list, dict]:
            carry, trace = advance(transition.reach_scan(values)[0], slots, noise)
            return carry, _means_and_values(trace, self._keywords)

        slots = Graph.trace(lambda values: first_slots(transition.reach_scan(values)[0]), values).shapes
        after = {name: slots[slot] for name, slot in transition.states.items()}
        graph = Graph.trace(step, slots, values, noise, after)
        return _overriding(graph, [transition.states[name] for name in sorted(after)])

    def _replay(self, experiment: int) -> Callable:
        """(arguments, parameters, noise, states) of B draws -> the means and values, (B, steps, ...)."""
        key = experiment if self._arguments.split & set(self._transition.concrete) else 0
        if key in self._replays:
            return self._replays[key]
        transition, step = self._of(key), self._step(key)

        def replay(arrays: dict, parameters: dict, noise: dict, path: dict) -> dict:
            call, _ = transition.reach_scan(values := arrays | parameters)

            def visit(carry: list, given: tuple) -> tuple[list, dict]:
                (t, xs, latents), slots, after = given, list(carry), {}
                for name, slot in transition.states.items():
                    pair = path[name].take(t - self._offset + np.arange(2), axis=0, mode="clip")
                    slots[slot], after[name] = pair.reshape(2, *carry[slot].shape).astype(carry[slot].dtype)
                return step(slots + xs, values, latents, after)

            start = first_slots(call)[: len(jax.tree.leaves(call.init))]
            return jax.lax.scan(visit, start, (jnp.arange(call.length), jax.tree.leaves(call.xs), noise))[1]

        return self._replays.setdefault(key, device.jit(jax.vmap(replay, (None, 0, 0, 0))))


def _means_and_values(trace: Mapping[str, Any], wanted: Container[str]) -> dict[str, tuple]:
    """Of the `wanted` observations. A value is NaN where the program masks it."""
    found = {}
    for name, site in trace.items():
        if not is_observation(site) or variable_name(name) not in wanted:
            continue
        fn, value = site["fn"], site["value"]
        while isinstance(fn, dist.Independent | dist.ExpandedDistribution | dist.MaskedDistribution):
            if isinstance(fn, dist.MaskedDistribution):
                value = jnp.where(jnp.expand_dims(fn._mask, tuple(range(-fn.event_dim, 0))), value, jnp.nan)
            fn = fn.base_dist
        found[name] = tuple(jnp.broadcast_arrays(centre(fn), value))
    return found


def _overriding(graph: Graph, outputs: Sequence[int]) -> Graph:
    """`graph`, in which its last arguments take the place of these outputs wherever it goes on to use them.

    A step that advances and then observes reads a value that no site or handler can reach.
    """
    jaxpr = graph.jaxpr
    made = {var for eqn in jaxpr.eqns for var in eqn.outvars}
    pairs = zip((jaxpr.outvars[at] for at in outputs), jaxpr.invars[-len(outputs) :], strict=True)
    given = {old: new for old, new in pairs if isinstance(old, core.Var) and old in made}
    eqns = [
        eqn.replace(invars=[given.get(var, var) if isinstance(var, core.Var) else var for var in eqn.invars])
        for eqn in jaxpr.eqns
    ]
    outvars = [given.get(var, var) if isinstance(var, core.Var) else var for var in jaxpr.outvars]
    return replace(graph, jaxpr=jaxpr.replace(eqns=eqns, outvars=outvars))


def _labelled_like(draws: xr.Dataset, posterior: xr.Dataset) -> xr.Dataset:
    """New draws of the same program, with the dimensions, labels and attributes of `posterior`."""
    variables = {}
    for name in (name for name in posterior if name in draws):
        front = [dim for dim in (CHAIN, DRAW, EXPERIMENT) if dim in draws[name].dims]
        old, new = (group[name].transpose(*front, ...) for group in (posterior, draws))
        names = {was: now for was, now in zip(new.dims, old.dims, strict=True) if was != now}
        variables[name] = new.drop_vars(new.coords).rename(names).assign_attrs(old.attrs)
    return xr.Dataset(variables, posterior.drop_dims([CHAIN, DRAW]).coords, posterior.attrs)
