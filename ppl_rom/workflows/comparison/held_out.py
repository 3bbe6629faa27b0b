"""What `compare_roms` keeps from a ROM, and the ROM's forecasts of it.

A *window* is a start, at the snapshot called its origin, and the snapshots that are forecast from it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from ppl_rom.data import times
from ppl_rom.memory import require_memory
from ppl_rom.results import layout
from ppl_rom.results.read import Groups, Trajectories
from ppl_rom.rom.clock import Clock
from ppl_rom.rom.model import ROM
from ppl_rom.rom.opinf.covariates import read_inputs, read_params
from ppl_rom.rom.states import StateLayout
from ppl_rom.rom.subsample import subsample

if TYPE_CHECKING:
    from ppl_rom.rom.galerkin.projection import Projection

STARTS = 64  # draws of each experiment that forecasts start from
LONGEST_DEFAULT = 10  # steps: on long forecasts, a chaotic system defeats every ROM alike
States = dict[str, np.ndarray]


def experiment_lengths(draws: Trajectories) -> np.ndarray:
    return draws.lengths[np.unique(draws.experiment, return_index=True)[1]]


def require_same_step(draws: Trajectories, truth: Trajectories) -> None:
    """Dynamics fitted to `draws` stand for their time step. Only labels of one kind can be compared."""
    own, other = (Clock.of(each.group[each.time_dim][: each.lengths.max()]) for each in (draws, truth))
    comparable = len(other.times) > 1 and times.kind(own.times) == times.kind(other.times)
    if not comparable or times.ROW in (own.attrs.get(times.STEP), other.attrs.get(times.STEP)):
        return
    step = times.step_of([own.times], own.attrs)
    if step is not None and (wrong := times.whole_counts(step, other.times) != 1).any():
        before, after = (times.shown(time, other.attrs) for time in other.times[np.argmax(wrong) :][:2])
        raise ValueError(
            f"The trajectories in on= go from {before} to {after}, which is not the draws' time step. "
            f"Resample them, or if a row is one step, use .drop_vars({other.dim!r})."
        )


def plan_windows(lengths: np.ndarray, first: int, horizon: int | None, gaps: bool) -> list[np.ndarray]:
    """For each experiment, (W, 1 + H): its windows' snapshots, from `first` on.

    Windows follow each other from `first`. With `gaps` they go back from the end, each after H snapshots that
    aren't forecast.
    """
    if horizon is None:
        longest = lengths.max()
        fits = (longest - first) // 10 if len(lengths) == 1 else longest // 2 if gaps else longest - 1
        horizon = int(np.clip(fits, 1, LONGEST_DEFAULT))
    windows = []
    for length in lengths:
        steps = max(min(horizon, length - 1 - first), 1)
        last = length - 1 - steps
        origins = np.arange(last, first - 1, -2 * steps)[::-1] if gaps else np.arange(first, last + 1, steps)
        windows.append(origins[:, None] + np.arange(steps + 1))
    if not any(map(len, windows)):
        raise ValueError(f"There is nothing to forecast in {lengths.max()} snapshot(s).")
    return windows


def until(groups: Groups, draws: Trajectories, snapshot: int) -> Groups:
    """The groups of an experiment that ends at `snapshot`."""
    length = {layout.LENGTH: snapshot + int(draws.time_dim != layout.PATH_TIME)}
    holders = ["constant_data"] if "constant_data" in groups else list(groups)
    return {**groups, **{name: groups[name].assign(length) for name in holders}}


@dataclass(frozen=True)
class HeldOutExperiment:
    """Some draws of one held-out experiment."""

    experiment: int
    chosen: np.ndarray  # (B,): their numbers
    weights: np.ndarray  # (B,), summing to one
    states: States  # (B, T, *state)
    windows: np.ndarray  # (W, 1 + H)

    @property
    def targets(self) -> States:
        """(B, W, H, *state): the draws' own states, where ROMs forecast them."""
        return {name: values[:, self.windows[:, 1:]] for name, values in self.states.items()}


@dataclass(frozen=True)
class HeldOutDraws:
    """The draws that forecasts start from, with the parameters and inputs that go with them."""

    groups: Groups
    draws: Trajectories
    state: StateLayout
    windows: list[np.ndarray]
    project: Callable[[Groups], "Projection"]

    def of(self, experiment: int) -> HeldOutExperiment:
        draws, own = self.draws, np.flatnonzero(self.draws.experiment == experiment)
        chosen, weights = subsample(own, draws.weights[own], STARTS)
        needed = 8 * 6 * len(chosen) * draws.n_times * self.state.size
        require_memory(needed, f"Forecasts of {len(chosen)} draws", "Select fewer draws, or a shorter time.")
        states = {}
        for name, field in self.state.fields.items():
            variable = draws.group[name].transpose(draws.time_dim, ...)
            states[name] = np.stack(
                [field.arrange(variable.isel(draws.position(at))).values for at in chosen]
            )
        return HeldOutExperiment(
            experiment, chosen, weights / weights.sum(), states, self.windows[experiment]
        )

    def forecast(self, rom: ROM, trial: HeldOutExperiment) -> States:
        """(B, W, H, *state). A basis alone can't forecast, and gives the nearest states to the draws' own."""
        if rom.method == "pod":
            result = rom.project(trial.targets)
        else:
            starts = {name: values[:, trial.windows[:, 0]] for name, values in trial.states.items()}
            params, inputs = self._forcing(rom, trial.chosen)
            with np.errstate(over="ignore", invalid="ignore"):
                result = rom.predict(
                    starts,
                    trial.windows.shape[1] - 1,
                    params={name: values[:, None] for name, values in params.items()} or None,
                    inputs={name: values[:, trial.windows[:, :-1]] for name, values in inputs.items()}
                    or None,
                )
        variables: Mapping = result if isinstance(result, xr.Dataset) else {result.name: result}
        return {name: variables[name].values for name in trial.states}

    def _forcing(self, rom: ROM, chosen: np.ndarray) -> Any:
        """params (B, ...) and inputs (B, T - 1, ...)."""
        if rom.method == "galerkin" and rom.inputs:  # the program may compute them
            return self._projection.forcing(chosen)
        lead = int(rom.summary().data.get("input_lead", 0))
        inputs = read_inputs(self.groups, self.draws, rom.inputs, [lead])[lead]
        params = read_params(self.groups, self.draws, rom.parameters)
        return ({name: values[chosen] for name, values in part.items()} for part in (params, inputs))

    @cached_property
    def _projection(self) -> "Projection":
        return self.project(self.groups)
