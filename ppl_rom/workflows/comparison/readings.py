"""Score ROM forecasts on held-out observations.

Some observations are hidden and the program is sampled again. Its own observation model then turns a ROM's
forecast states into predictions of them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import xarray as xr

from ppl_rom import device
from ppl_rom.internals.of_numpyro import Trace, mask_of
from ppl_rom.program.centres import centre
from ppl_rom.program.dynamics import ProgramStep, advance_to, array_leaves, first_slots
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.likelihood.distributions import layers
from ppl_rom.program.likelihood.missing import is_observation
from ppl_rom.results import layout
from ppl_rom.results.arguments import sites_of
from ppl_rom.results.labels import variable_name
from ppl_rom.results.layout import CHAIN, DRAW, EXPERIMENT
from ppl_rom.results.read import Groups, Trajectories, open_groups
from ppl_rom.rom.galerkin.projection import Projection
from ppl_rom.rom.subspace.recompute import with_omitted
from ppl_rom.rom.subspace.snapshots import experiment_lengths
from ppl_rom.sampling.sample import sample
from ppl_rom.types import Arrays, Model, PyTree
from ppl_rom.workflows.comparison.held_out import STARTS, HeldOutExperiment

_CHAINS = 4
_OUTDATED = ("particles", "sample_stats")  # the groups that new draws leave out of date


class Readings:
    """A program's observation model, which predicts each step's observations from a ROM's forecast states.

    It evaluates the observed sites of the scan's step as functions of the states in the scan's carry.

    Attributes:
        shift: the reading of step s goes with the snapshot s + `shift`.
    """

    def __init__(self, model: Model, groups: Groups, projection: Projection) -> None:
        self._model, self._groups, self._arguments = model, groups, projection.arguments
        self._draws, (self._transition, self._offset, self._fills, _) = projection.draws, projection.reading
        transition, arrays = self._transition, self._arguments.arrays
        self._parameters = [name for name in transition.specs if name not in arrays]
        roles = {name: variable.attrs.get(layout.ROLE) for name, variable in self._draws.group.items()}
        others = [name for name in transition.sites if name not in transition.states]
        self._latents = [name for name in others if roles.get(variable_name(name)) == layout.STEP_LATENT]
        self._replays = cache(self._compile_replay)
        self._keywords = {
            str(site): keyword
            for site, variable in groups.get("observed_data", xr.Dataset()).items()
            if (keyword := variable.attrs.get(layout.ARGUMENT, site)) in self._arguments.observed
        }
        step = self._trace_step()
        slots, _, _, after = step.needed_keys()
        if not step.shapes:
            raise ValueError(
                "No site in the program's step observes one of its arguments as it is, as in obs=y_t, so "
                "no readings can be held out. Transform the data before sampling, or use on='trajectories'."
            )
        if not after and slots.isdisjoint(transition.states.values()):
            raise ValueError(
                f"The means of the readings {list(step.shapes)} don't depend on "
                f"{list(transition.states)}, so they can't tell forecasts apart. Use on='trajectories'."
            )
        self.shift = int(bool(after)) - self._offset
        self._keywords = {name: self._keywords[name] for name in map(variable_name, step.shapes)}
        self._scales = {name: float(groups["observed_data"][name].var()) or 1 for name in self._keywords}

    def without(self, windows: Sequence[np.ndarray], options: Mapping[str, PyTree]) -> Groups:
        """Hide the observations in each experiment's forecast `windows`, and sample the posterior again.

        Returns the result groups with the new draws. `options` are passed on to `sample`.
        """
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
        settings: dict[str, PyTree] = {"chains": _CHAINS, "draws": STARTS // _CHAINS, "progress": False}
        if lengths.min() < draws.n_times:
            settings["lengths"] = lengths - int(draws.time_dim == layout.PATH_TIME)
        if split:
            shared = [name for name, variable in posterior.items() if EXPERIMENT not in variable.dims]
            settings["shared"] = [name for name in self._parameters if variable_name(name) in shared]
        with open_groups(sample(self._model, arguments.static | data, **settings | dict(options))) as again:
            posterior = _labelled_like(with_omitted(again, self._model)["posterior"], posterior)
        kept = {name: group for name, group in self._groups.items() if name not in _OUTDATED}
        return kept | {"posterior": posterior, "observed_data": observed}

    def scorer(self, draws: Trajectories, trial: HeldOutExperiment) -> Callable[[Arrays], np.ndarray]:
        """Make the function that scores forecasts of one experiment's W windows on its readings.

        Its result (2, W) has the squared error of the mean forecast reading, and the readings' squared norm.
        Each site counts in units of the variance of its readings.
        """
        sites = [sites_of(draws, at, self._parameters + self._latents) for at in trial.chosen]
        stacked = {name: np.stack([each[name] for each in sites]) for name in sites[0]}
        parameters, noise = ({n: stacked[n] for n in names} for names in (self._parameters, self._latents))
        differ = self._arguments.split & set(self._transition.concrete)  # or else one compilation serves all
        replay, stored = self._replays(trial.experiment if differ else 0), self._of(trial.experiment).stored
        arrays = {name: stored[name] for name in self._transition.traced}
        steps = trial.windows[:, 1:] - self.shift

        def score(forecast: Arrays) -> np.ndarray:
            path = {name: self._with_forecast(name, trial, forecast[name]) for name in forecast}
            total = np.zeros((2, len(steps)))
            for site, both in jax.device_get(replay(arrays, parameters, noise, path)).items():
                inside, scale = steps < both[0].shape[1], self._scales[variable_name(site)]
                means, values = (part[:, steps * inside].astype(np.float64) for part in both)
                seen = ~np.isnan(values[0]).reshape(*steps.shape, -1) & inside[..., None]
                with np.errstate(over="ignore", invalid="ignore"):
                    for row, part in enumerate((values - means, values)):
                        mean = np.tensordot(trial.weights, part, 1).reshape(seen.shape)
                        total[row] += np.where(seen, mean**2, 0).sum(axis=(1, 2)) / scale
            return total

        return score

    def _with_forecast(self, name: str, trial: HeldOutExperiment, forecast: np.ndarray) -> np.ndarray:
        """Return the draws' paths of the state `name`, with `forecast` in place of the forecast windows.

        The shape is (draws, times, cells), and masked cells have the values that the program's scan gives
        them.
        """
        path = trial.states[name].copy()
        masked = np.isnan(path[0, 0]).ravel()
        path[:, trial.windows[:, 1:]] = forecast
        path = path.reshape(*path.shape[:2], -1)
        path[..., masked] = self._fills[name]
        return path

    def _of(self, experiment: int) -> ProgramStep:
        """Give the program's step with all of one experiment's arguments, its readings included."""
        return replace(self._transition, stored=self._arguments.of_experiment(experiment))

    def _trace_step(self) -> Graph:
        """Trace the means and values of one step's observations, to see which states they depend on.

        The graph's inputs are the leaves of the scan's carry and xs, the parameters, the step's noise, and
        the states after the step.
        """
        transition = self._of(0)
        values = sites_of(self._draws, 0, self._parameters)
        noise = {name: series[0] for name, series in sites_of(self._draws, 0, self._latents).items()}

        def step(slots: list, values: dict, noise: dict, after: dict) -> dict:
            return advance_to(transition.reach_scan(values)[0], slots, noise, after, self._read)[1]

        slots = jax.eval_shape(lambda values: first_slots(transition.reach_scan(values)[0]), values)
        after = {slot: slots[slot] for slot in transition.states.values()}
        return Graph.trace(step, slots, values, noise, after)

    def _compile_replay(self, experiment: int) -> Callable:
        """Compile a function that runs the observation model along given paths, for a batch of draws.

        It takes the model's arguments and the draws' parameters, noise and states. It returns each observed
        site's mean and value, both (draws, steps, ...).
        """
        transition = self._of(experiment)

        def replay(arrays: dict, parameters: dict, noise: dict, path: dict) -> dict:
            call, _ = transition.reach_scan(arrays | parameters)

            def visit(carry: list, given: tuple) -> tuple[list, dict]:
                (t, xs, latents), slots, after = given, list(carry), {}
                for name, slot in transition.states.items():
                    pair = path[name].take(t - self._offset + np.arange(2), axis=0, mode="clip")
                    like = carry[slot]
                    slots[slot], after[slot] = pair.reshape(2, *like.shape).astype(like.dtype)
                return advance_to(call, slots + xs, latents, after, self._read)

            rows = jnp.arange(call.length), jax.tree.leaves(call.xs), noise
            return jax.lax.scan(visit, array_leaves(call.init), rows)[1]

        return device.jit(jax.vmap(replay, (None, 0, 0, 0)))

    def _read(self, trace: Trace) -> dict[str, Sequence[jax.Array]]:
        """Return the mean and the value of each observed site that can be held out. Masked values are NaN."""
        found: dict[str, Sequence[jax.Array]] = {}
        for name, site in trace.items():
            if is_observation(site) and variable_name(name) in self._keywords:
                value = site["value"]
                for fn in (each for each in layers(site["fn"]) if isinstance(each, dist.MaskedDistribution)):
                    kept = jnp.expand_dims(mask_of(fn), tuple(range(-fn.event_dim, 0)))
                    value = jnp.where(kept, value, jnp.nan)
                found[name] = jnp.broadcast_arrays(centre(site["fn"]), value)
        return found


def _labelled_like(draws: xr.Dataset, posterior: xr.Dataset) -> xr.Dataset:
    """Give new draws of the same program the dimensions, labels and attributes of `posterior`."""
    variables = {}
    for name in (name for name in posterior if name in draws):
        front = [dim for dim in (CHAIN, DRAW, EXPERIMENT) if dim in draws[name].dims]
        old, new = (group[name].transpose(*front, ...) for group in (posterior, draws))
        names = {was: now for was, now in zip(new.dims, old.dims, strict=True) if was != now}
        variables[name] = new.drop_vars(new.coords).rename(names).assign_attrs(old.attrs)
    return xr.Dataset(variables, posterior.drop_dims([CHAIN, DRAW]).coords, posterior.attrs)
