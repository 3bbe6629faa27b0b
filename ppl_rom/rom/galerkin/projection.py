"""Building a Galerkin model: tying a program to its draws, and projecting its step on a basis."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import jax
import numpy as np

from ppl_rom.program.cache import refresh_constants
from ppl_rom.program.observed import find_observed
from ppl_rom.program.rates import has_marks
from ppl_rom.results.arguments import mean_sites, site_names, sites_of, stored_arguments
from ppl_rom.results.read import Groups, group_name, read_draws
from ppl_rom.results.variables import time_dimension, timed_variables
from ppl_rom.rom.assess import ROLL_OUTS, Assessment
from ppl_rom.rom.basis import Basis
from ppl_rom.rom.forcing import Forcing, known_specs
from ppl_rom.rom.galerkin.analysis.carry import Example, read_transition, require_arguments
from ppl_rom.rom.galerkin.analysis.unrolled import Unsupported
from ppl_rom.rom.galerkin.checks import StepChecks
from ppl_rom.rom.galerkin.dynamics import GalerkinDynamics
from ppl_rom.rom.galerkin.full_step import FullStep, ReferenceStep
from ppl_rom.rom.galerkin.operators import Projected
from ppl_rom.rom.subsample import subsample
from ppl_rom.rom.subspace.snapshots import Snapshots
from ppl_rom.types import Array, Model

_MARK_IT = "If it takes sub-steps or Runge-Kutta stages, mark its dx/dt with ppl_rom.right_hand_side."


class Projection:
    """A program's time step, matched to the draws of the variables that its scan carries, for any basis.

    Attributes:
        arguments: what the program was sampled with, by keyword.
        observed: the arguments and constants of the program that hold observed data.
        reading: the program's step, with how it lines up with the draws.
        draws: the trajectories of the state.
    """

    def __init__(
        self,
        model: Model,
        groups: Groups,
        source: str,
        var_names: str | Sequence[str] | None,
        time_dim: str | None,
    ) -> None:
        timed = timed_variables(groups[group_name(groups, source)], time_dim)
        draws = read_draws(groups, source, timed[:1] or None if var_names is None else var_names, time_dim)
        arguments = stored_arguments(groups, draws.group, inspect.signature(model).parameters)
        names = list(draws.names)
        if var_names is None:
            names = [name for name in timed if name not in arguments.observed]

        # The program is read on one draw: the heaviest of the longest.
        example = int(np.lexsort((draws.weights, draws.lengths * (draws.weights > 0)))[-1])
        experiment = draws.experiment[example]
        draw = draws.group[names].isel(draws.position(example), missing_dims="ignore")
        times = {name: time_dimension(draw[name], time_dim) for name in names}
        series = {name: draw[name].transpose(times[name], ...).values for name in names}
        refresh_constants(model)
        keywords = arguments.static | arguments.of_experiment(experiment)
        require_arguments(model, keywords)
        self.observed = find_observed(model, keywords, draws.n_times)
        arguments.observed.update(self.observed.arguments)
        # The ROM stores plain numbers, so observed data must not stay among them.
        arguments.make_arrays(self.observed.arguments)
        arrays, sites = arguments.of_experiment(experiment), sites_of(draws, example, site_names(draws))
        given = Example(arguments.static, arrays, arguments.observed, arguments.split, sites, series)
        self.arguments, self.reading = arguments, read_transition(model, given, use_all=var_names is not None)
        transition = self.reading.transition
        self.draws = read_draws(groups, source, list(transition.states), time_dim)

        def schedule(experiment: int) -> jax.stages.Wrapped:
            return jax.jit(replace(transition, stored=arguments.of_experiment(experiment)).schedule)

        self._schedule = cache(schedule)

    def forcing(self, chosen: np.ndarray, of_means: bool = False) -> Forcing:
        """Give the parameters (B, ...) and inputs (B, steps, ...) of the B trajectories numbered in `chosen`.

        With `of_means`, `chosen` numbers experiments, and the parameters are their posterior means.
        """
        step, offset = self.reading.transition, self.reading.offset
        needed = set(step.sites if step.inputs else step.required) - {*step.concrete, *step.traced}
        names = [name for name in step.specs if name in needed]
        differ = self.arguments.split & set(step.concrete)  # or else one compilation serves all experiments
        times = slice(offset, offset + max(self.draws.n_times - 1, 1))
        runs = []
        for index in chosen:
            experiment = index if of_means else self.draws.experiment[index]
            arrays = self.arguments.of_experiment(experiment)
            values = (mean_sites if of_means else sites_of)(self.draws, index, names)
            values |= {name: arrays[name] for name in step.traced}
            inputs = self._schedule(experiment if differ else 0)(values) if step.inputs else {}
            params: dict[str, Array] = {name: values[name] for name in step.required}
            runs.append(Forcing(params, jax.device_get(inputs)).at_step(times))
        return jax.tree.map(lambda *values: np.stack(values), *runs)


class Projector:
    """Projects a program on bases of one set of snapshots. The program is analysed once for all of them.

    Attributes:
        forcing: gives the parameters and inputs of the snapshots' trajectories, from their numbers.
    """

    def __init__(self, projection: Projection, snapshots: Snapshots) -> None:
        self.projection, reading = projection, projection.reading
        self.forcing = partial(projection.forcing, of_means=snapshots.draws is not projection.draws)
        fills = np.concatenate([reading.fills[name] for name in snapshots.layout.fields])
        self.full_step = FullStep(reading.transition, snapshots.layout, fills)
        # Whether each parameter and input is computed from observed data, in the order of `full_step.specs`.
        self._observed = [name in projection.arguments.observed for name in reading.transition.required]
        self._observed += [name in reading.observed_inputs for name in reading.transition.inputs]
        self._graph = cache(self.full_step.marked_graph)
        self._function = cache(lambda marked: Projected(self._graph(), marked))
        used = self.full_step.graph.used_constants()
        if any(np.array_equal(a, b, equal_nan=True) for a in projection.observed.constants for b in used):
            raise ValueError(
                "The step depends on readings that the program closes over, and a ROM can't store them. "
                "Pass them to `sample` as data; the ROM then takes them in params=."
            )

    def project(self, basis: Basis, assessment: Assessment) -> tuple[GalerkinDynamics, dict]:
        """Project the program on `basis`. Returns the dynamics, and summary entries on their kind and why."""
        order = np.argsort(assessment.draws.experiment, kind="stable")
        chosen, _ = subsample(order, assessment.draws.weights[order], ROLL_OUTS)
        forcing = self.forcing(chosen)
        mean_squares = np.square(assessment.reduced[chosen]).mean(axis=(0, 1))
        state, known = basis.decode(np.sqrt(mean_squares)), self._typical(forcing)
        reference = ReferenceStep(np.stack([state, self.full_step.successor(state, known)]), known)
        self.full_step.pin_callbacks(reference)
        closure = np.zeros((len(basis.modes), len(basis.modes)))
        exact = GalerkinDynamics(basis, {"closure": closure}, self.full_step, reference)
        dynamics, kind, note = self._choose(StepChecks(exact, assessment, chosen, forcing))
        figures: dict = {"projection": kind, "projection_note": note}
        if self._inputs_are_arguments(assessment.draws.experiment[chosen[0]], forcing):
            figures["input_lead"] = self.projection.reading.offset
        return dynamics, figures

    def _choose(self, checks: StepChecks) -> tuple[GalerkinDynamics, str, str]:
        """Choose the reduced dynamics, and return them with their kind and a note for the summary.

        It tries precomputed operators for a time derivative marked by `right_hand_side`, and then for the
        whole step. If neither passes `checks`, it keeps the exact projection, which calls the program.
        """
        readings = np.repeat(np.array(self._observed, bool), self.full_step.sizes)
        reasons: list[str] = []
        for marked, what in ((True, "the right-hand side"), (False, "the step")):
            try:
                if not marked or has_marks(self._graph().jaxpr):
                    dynamics, kind, note = checks.first_to_pass(self._function(marked), readings)
                    unused = "".join(f" The mark of right_hand_side isn't used: {each}." for each in reasons)
                    return dynamics, kind, note + unused
            except Unsupported as reason:
                reasons.append(f"for {what}, {reason}")
            except (TypeError, ValueError, IndexError, NotImplementedError) as error:
                # As when it indexes with a parameter, which is a float here. The exact step still runs.
                reasons.append(f"for {what}, reading it raised {error!r:.300}")
        note = f"Each step calls the program. There is no fast form: {'; '.join(reasons)}."
        if len(reasons) == 1:
            note = f"{note} {_MARK_IT}"
        return checks.exact, "exact", note

    def _inputs_are_arguments(self, experiment: int, forcing: Forcing) -> bool:
        """Tell whether the scan's time-varying inputs are the program's own arguments, row for row.

        It is tried on the first trajectory of `forcing`, which belongs to `experiment`.
        If the program shifts an argument before the scan, that argument's time labels mean other steps.
        """
        offset = self.projection.reading.offset
        arrays = self.projection.arguments.of_experiment(experiment)
        names = [name for name, each in self.full_step.transition.inputs.items() if each.path is not None]
        for name in names:
            taken = forcing.inputs[name][0]
            if not np.ndim(arrays.get(name, 0)):
                return False
            given = arrays[name][offset : offset + len(taken)]
            if not np.array_equal(given.astype(taken.dtype), taken, equal_nan=True):
                return False
        return bool(names)

    def _typical(self, forcing: Forcing) -> np.ndarray:
        """Make up parameters and inputs (K,) of a usual size, for the step by which a program is recognised.

        They are saved with the ROM, so of what may be data, only its scale is kept. A Python callback may
        refuse made-up values, such as two equal times, so it gets real ones, except for observed data.
        """
        parts: list[Array] = [np.empty(0)]
        real = bool(self.full_step.graph.hasher.callbacks)
        specs = known_specs(self.full_step.transition)
        for (is_input, name, spec), observed in zip(specs, self._observed, strict=True):
            values = forcing[is_input][name]
            if observed or (is_input and not real):
                largest = np.abs(np.nan_to_num(values.astype(float))).max(initial=0)
                parts.append(np.full(spec.shape, 2.0 ** (np.frexp(largest)[1] - 2)))
            elif is_input:
                parts.append(values[0, 0])
            elif real and name in self.projection.arguments.arrays:
                parts.append(values[0])
            else:
                parts.append(values.mean(axis=0))
        return np.concatenate(parts, axis=None)
