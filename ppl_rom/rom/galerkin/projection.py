"""Building a Galerkin model: tying a program to its draws, and projecting it on a basis."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import numpy as np

from ppl_rom.program.carry import Example, read_transition
from ppl_rom.results.arguments import mean_sites, read_arguments, site_names, sites_of
from ppl_rom.results.read import Groups, group_name, read_draws
from ppl_rom.results.variables import time_dimension, timed_variables
from ppl_rom.rom.assess import ROLL_OUTS, Assessment
from ppl_rom.rom.basis import Basis
from ppl_rom.rom.dynamics import Dynamics
from ppl_rom.rom.forcing import Forcing
from ppl_rom.rom.galerkin.exact import FullStep, GalerkinDynamics, successor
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
        self.arguments = arguments = read_arguments(groups, draws, inspect.signature(model).parameters)
        names = (
            [name for name in timed if name not in arguments.observed] if var_names is None else draws.names
        )

        example = int(np.lexsort((draws.weights, draws.lengths * (draws.weights > 0)))[-1])
        sites = sites_of(draws, example, site_names(draws))
        draw = draws.group[list(names)].isel(draws.position(example), missing_dims="ignore")
        series = {
            name: draw[name].transpose(time_dimension(draw[name], time_dim), ...).values for name in names
        }
        arrays = arguments.of_experiment(draws.experiment[example])
        given = Example(arguments.static, arrays, arguments.observed | arguments.split, sites, series)
        self.reading = read_transition(model, given, use_all=var_names is not None)
        self.draws = read_draws(groups, source, list(self.reading.transition.states), time_dim)
        self._of_means = False
        self._selection: Selection | None = None
        self._schedules: dict[int, Callable] = {}

    def finish(self, basis: Basis, assessment: Assessment) -> tuple[Dynamics, dict]:
        """The dynamics on `basis`, with the summary's words on which kind they are, and why."""
        draws, (transition, _, fills) = assessment.draws, self.reading
        self._of_means = draws is not self.draws
        if self._selection is None:
            layout = assessment.subspace.snapshots.layout
            masked = np.concatenate([fills[name] for name in layout.fields])
            self._selection = Selection(FullStep(transition, layout, masked))
        order = np.argsort(draws.experiment, kind="stable")
        chosen = subsample(order, draws.weights[order], ROLL_OUTS)[0]
        full_step, forcing = self._selection.full_step, self.forcing(chosen)

        typical = basis.decode(np.sqrt(np.square(assessment.reduced[chosen]).mean(axis=(0, 1))))
        flat, closure = self._typical(forcing), np.zeros(2 * basis.modes.shape[:1])
        signature = np.stack([typical, successor(full_step, typical, flat)])
        exact = GalerkinDynamics(basis, {"closure": closure}, full_step, signature, flat)
        dynamics, kind, note = self._selection.choose(exact, assessment, chosen, forcing)
        figures: dict = {"projection": kind, "projection_note": note}
        if self._inputs_are_arguments(chosen[0], forcing):
            figures["input_lead"] = self.reading.offset
        return dynamics, figures

    def _inputs_are_arguments(self, first: int, forcing: Forcing) -> bool:
        """Whether the scan takes them row for row. If the program shifts one, its labels mean other steps."""
        transition, offset, _ = self.reading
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
        (transition, offset, _), of_means = self.reading, self._of_means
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

    def _typical(self, forcing: Forcing) -> np.ndarray:
        """Parameters and inputs of a usual size, flat. Of what may be data, only the magnitude goes in."""
        transition = self.reading.transition

        def magnitude(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
            largest = np.abs(np.nan_to_num(values.astype(np.float64))).max(initial=0)
            return np.full(shape, 2.0 ** (np.frexp(largest)[1] - 2))

        parts = [np.empty(0)]
        for name in transition.required:
            values = forcing.params[name]
            observed = name in self.arguments.observed
            parts.append(magnitude(values, values.shape[1:]) if observed else values.mean(axis=0))
        parts += [
            magnitude(forcing.inputs[name], each.spec.shape) for name, each in transition.inputs.items()
        ]
        return np.concatenate([np.ravel(part) for part in parts])
