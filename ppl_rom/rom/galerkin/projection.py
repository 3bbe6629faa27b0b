"""Building a Galerkin model: tying a program to its draws, and projecting it on a basis."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod

import jax
import numpy as np
import xarray as xr

from ppl_rom.program.cache import refresh_constants
from ppl_rom.program.observed import find_observed
from ppl_rom.results.arguments import StoredArguments, mean_sites, read_arguments, site_names, sites_of
from ppl_rom.results.read import Groups, group_name, read_draws
from ppl_rom.results.variables import time_dimension, timed_variables
from ppl_rom.rom.assess import ROLL_OUTS, Assessment
from ppl_rom.rom.basis import Basis
from ppl_rom.rom.dynamics import Dynamics
from ppl_rom.rom.forcing import Forcing, known_specs
from ppl_rom.rom.galerkin.analysis.carry import Example, read_transition, require_arguments
from ppl_rom.rom.galerkin.exact import GalerkinDynamics
from ppl_rom.rom.galerkin.frozen import FullStep
from ppl_rom.rom.galerkin.selection import Selection
from ppl_rom.rom.subsample import subsample


class Projection:
    """A program, with the `draws` of the variables that are its carry."""

    def __init__(
        self,
        model: Callable,
        groups: Groups,
        source: str,
        var_names: str | Sequence[str] | None,
        time_dim: str | None,
    ) -> None:
        group = groups[group_name(groups, source)]
        timed = timed_variables(group, time_dim)
        draws = read_draws(groups, source, timed[:1] or None if var_names is None else var_names, time_dim)
        arguments = read_arguments(groups, draws, inspect.signature(model).parameters)
        names = (
            [name for name in timed if name not in arguments.observed] if var_names is None else draws.names
        )

        example = int(np.lexsort((draws.weights, draws.lengths * (draws.weights > 0)))[-1])
        sites = sites_of(draws, example, site_names(draws))
        draw = draws.group[list(names)].isel(draws.position(example), missing_dims="ignore")
        series = {
            name: draw[name].transpose(time_dimension(draw[name], time_dim), ...).values for name in names
        }
        refresh_constants(model)
        keywords = arguments.static | arguments.of_experiment(draws.experiment[example])
        require_arguments(model, keywords)
        observed = find_observed(model, keywords, draws.n_times)
        self.arguments = arguments = _with_observed(arguments, observed.arguments)
        self._observed_constants = observed.constants
        arrays = arguments.of_experiment(draws.experiment[example])
        given = Example(arguments.static, arrays, arguments.observed, arguments.split, sites, series)
        self.reading = read_transition(model, given, use_all=var_names is not None)
        self.draws = read_draws(groups, source, list(self.reading.transition.states), time_dim)
        self._of_means = False
        self._selection: Selection | None = None
        self._schedules: dict[int, Callable] = {}

    def finish(self, basis: Basis, assessment: Assessment) -> tuple[Dynamics, dict]:
        """The dynamics on `basis`, with the summary's words on which kind they are, and why."""
        draws, transition, fills = assessment.draws, self.reading.transition, self.reading.fills
        self._of_means = draws is not self.draws
        if self._selection is None:
            layout = assessment.subspace.snapshots.layout
            masked = np.concatenate([fills[name] for name in layout.fields])
            self._selection = Selection(FullStep(transition, layout, masked), self._observed_columns())
            self._refuse_observed_constants(self._selection.full_step)
        order = np.argsort(draws.experiment, kind="stable")
        chosen = subsample(order, draws.weights[order], ROLL_OUTS)[0]
        full_step, forcing = self._selection.full_step, self.forcing(chosen)

        typical = basis.decode(np.sqrt(np.square(assessment.reduced[chosen]).mean(axis=(0, 1))))
        flat, closure = self._typical(forcing, full_step), np.zeros(2 * basis.modes.shape[:1])
        signature = np.stack([typical, full_step.successor(typical, flat)])
        full_step.pin_callbacks(signature, flat)
        exact = GalerkinDynamics(basis, {"closure": closure}, full_step, signature, flat)
        dynamics, kind, note = self._selection.choose(exact, assessment, chosen, forcing)
        figures: dict = {"projection": kind, "projection_note": note}
        if self._inputs_are_arguments(chosen[0], forcing):
            figures["input_lead"] = self.reading.offset
        return dynamics, figures

    def _inputs_are_arguments(self, first: int, forcing: Forcing) -> bool:
        """Whether the scan takes them row for row. If the program shifts one, its labels mean other steps."""
        transition, offset = self.reading.transition, self.reading.offset
        arrays = self.arguments.of_experiment(first if self._of_means else self.draws.experiment[first])
        taken = {
            name: forcing.inputs[name][0] for name, each in transition.inputs.items() if each.path is not None
        }
        given = {
            name: np.asarray(arrays[name])[offset:][: len(rows)]
            for name, rows in taken.items()
            if np.ndim(arrays.get(name, 0))
        }
        return bool(taken) and all(
            name in given and np.array_equal(given[name].astype(rows.dtype), rows, equal_nan=True)
            for name, rows in taken.items()
        )

    def forcing(self, chosen: np.ndarray) -> Forcing:
        """Each chosen trajectory's own parameters (B, ...) and inputs (B, T - 1, ...).

        After `finish` on point estimates, the trajectories are those: one for each experiment.
        """
        transition, offset, of_means = self.reading.transition, self.reading.offset, self._of_means
        names = [name for name in transition.specs if name not in transition.concrete + transition.traced]
        names = [
            name for name in names if name in (transition.sites if transition.inputs else transition.required)
        ]
        differ = self.arguments.split & set(transition.concrete)
        schedules, runs = self._schedules, []
        for index in chosen:
            experiment = index if of_means else self.draws.experiment[index]
            sites = (mean_sites if of_means else sites_of)(self.draws, index, names)
            arrays = self.arguments.of_experiment(experiment)
            values = {**sites, **{name: arrays[name] for name in transition.traced}}
            if (key := experiment if differ else 0) not in schedules:
                schedules[key] = jax.jit(replace(transition, stored=arrays).schedule)
            inputs = jax.device_get(schedules[key](values)) if transition.inputs else {}
            params = {name: values[name] for name in transition.required}
            runs.append(
                Forcing(params, inputs).at_step(slice(offset, offset + max(self.draws.n_times - 1, 1)))
            )
        return jax.tree.map(lambda *values: np.stack(values), *runs)

    def _is_observed(self, part: int, name: str) -> bool:
        """Whether a parameter (part 0) or an input (part 1) is computed from readings."""
        return name in (self.arguments.observed, self.reading.observed_inputs)[part]

    def _observed_columns(self) -> np.ndarray:
        specs = known_specs(self.reading.transition)
        observed = np.array([self._is_observed(part, name) for part, name, _ in specs], bool)
        return np.repeat(observed, [prod(spec.shape) for _, _, spec in specs])

    def _refuse_observed_constants(self, full_step: FullStep) -> None:
        used = full_step.graph.used_constants()
        if any(np.array_equal(a, b, equal_nan=True) for a in self._observed_constants for b in used):
            raise ValueError(
                "The step depends on readings that the program closes over, and a ROM can't store them. "
                "Pass them to `sample` as data; the ROM then takes them in params=."
            )

    def _typical(self, forcing: Forcing, full_step: FullStep) -> np.ndarray:
        """Parameters and inputs of a usual size, flat. Of what may be data, only the magnitude goes in.

        A callback may refuse made-up values, such as two equal times. It gets real ones, readings aside.
        """
        parts, real = [np.empty(0)], bool(full_step.graph.hasher.callbacks)
        for part, name, spec in known_specs(self.reading.transition):
            values = forcing[part][name]
            if self._is_observed(part, name) or (part and not real):
                largest = np.abs(np.nan_to_num(values.astype(np.float64))).max(initial=0)
                parts.append(np.full(spec.shape, 2.0 ** (np.frexp(largest)[1] - 2)))
            elif real and (part or name in self.arguments.arrays):
                parts.append(values[0, 0] if part else values[0])
            else:
                parts.append(values.mean(axis=0))
        return np.concatenate([np.ravel(each) for each in parts])


def _with_observed(arguments: StoredArguments, names: set[str]) -> StoredArguments:
    """`arguments` with these among the observed ones. Plain numbers become arrays, which aren't stored."""
    static = {name: value for name, value in arguments.static.items() if name not in names}
    numbers = {name: xr.DataArray(value) for name, value in arguments.static.items() if name in names}
    return StoredArguments(static, arguments.arrays | numbers, arguments.observed | names)
