"""The held-out trajectories on which `compare_roms` tests a ROM, and the ROM's forecasts of them.

A *window* is a start, at the snapshot called its origin, and the snapshots that are forecast from it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xarray as xr

from ppl_rom.data import dates
from ppl_rom.data.timeline import Timeline
from ppl_rom.memory import require_memory
from ppl_rom.results import layout
from ppl_rom.results.read import Groups, Trajectories
from ppl_rom.rom.clock import Clock
from ppl_rom.rom.model import ROM
from ppl_rom.rom.opinf.covariates import read_inputs, read_params
from ppl_rom.rom.subsample import subsample
from ppl_rom.rom.subspace.snapshots import Snapshots
from ppl_rom.rom.validation.windows import select, squared_errors
from ppl_rom.types import Arrays

if TYPE_CHECKING:
    from ppl_rom.rom.galerkin.projection import Projection

STARTS = 64  # draws of each experiment that forecasts start from
LONGEST_DEFAULT = 10  # steps: on long forecasts, a chaotic system defeats every ROM alike


def require_same_step(draws: Trajectories, truth: Trajectories) -> None:
    """Raise ValueError unless `truth` has the same time step as `draws`, to which the ROMs were fitted.

    Only time labels of one kind can be compared.
    """
    own, other = _timeline(draws), _timeline(truth)
    same_kind = dates.kind(own.series[0]) == dates.kind(other.series[0])
    if not same_kind or own.by_row or other.by_row or own.step is None:
        return
    for times in other.series:
        if jump := own.jump(times):
            raise ValueError(
                f"The trajectories in on= go {jump}, which is not the draws' time step. "
                f"Resample them, or if a row is one step, use .drop_vars({truth.time_dim!r})."
            )


def _timeline(draws: Trajectories) -> Timeline:
    """Give the draws' time labels. Where experiments have their own, the time axis only counts steps."""
    if layout.STEP_TIMES in draws.group.coords:
        return Timeline(draws.clocks, dates.text_attrs(draws.group[layout.STEP_TIMES].attrs))
    clock = Clock.of_draws(draws)
    return Timeline([clock.times], clock.attrs)


def plan_windows(lengths: np.ndarray, first: int, horizon: int | None, gaps: bool) -> list[np.ndarray]:
    """Choose the time windows that are forecast in each experiment, from the snapshot `first` on.

    Each experiment gets the snapshot indices (W, 1 + H) of its W windows: a start, and the H steps forecast
    from it. H is `horizon`, or less if the experiment is too short. Windows follow each other from `first`.
    With `gaps` they go back from the end, each after H snapshots that aren't forecast.
    """
    if horizon is None:
        fits = lengths.max() // 2 if gaps else lengths.max() - 1
        if len(lengths) == 1:
            fits = (lengths[0] - first) // 10
        horizon = int(np.clip(fits, 1, LONGEST_DEFAULT))
    windows = []
    for length in lengths:
        steps = max(min(horizon, length - 1 - first), 1)
        last = length - 1 - steps
        origins = np.arange(first, last + 1, steps)
        if gaps:
            origins = np.arange(last, first - 1, -2 * steps)[::-1]
        windows.append(origins[:, None] + np.arange(steps + 1))
    if not any(map(len, windows)):
        raise ValueError(f"There is nothing to forecast in {lengths.max()} snapshot(s).")
    return windows


def until(groups: Groups, draws: Trajectories, snapshot: int) -> Groups:
    """Mark the results of a single experiment as ending at `snapshot`, so that ROMs see no later states."""
    length = {layout.LENGTH: snapshot + int(draws.time_dim != layout.PATH_TIME)}
    holders = ["constant_data"] if "constant_data" in groups else list(groups)
    return {**groups, **{name: groups[name].assign(length) for name in holders}}


class HeldOutExperiment(NamedTuple):
    """A sample of B draws of one held-out experiment, with the W time windows that ROMs forecast in it."""

    experiment: int
    chosen: np.ndarray  # (B,): the draws' indices
    weights: np.ndarray  # (B,), summing to one
    states: Arrays  # (B, T, *state)
    windows: np.ndarray  # (W, 1 + H): the snapshot indices of each start, and of the H steps after it

    @property
    def targets(self) -> Arrays:
        """The states that ROMs should forecast, with shape (draws, windows, steps ahead, *state)."""
        return select(self.states, np.s_[:, self.windows[:, 1:]])


@dataclass(frozen=True)
class HeldOutDraws:
    """The draws that forecasts start from, with the parameters and inputs that go with them."""

    groups: Groups
    draws: Trajectories
    snapshots: Snapshots  # the ROMs' training snapshots, which give a state's layout and inner product
    projection: Callable[[], "Projection"]  # ties the program to these draws, if a Galerkin model asks

    def of(self, experiment: int, windows: np.ndarray) -> HeldOutExperiment:
        """Read a sample of one experiment's draws into memory."""
        draws, own = self.draws, np.flatnonzero(self.draws.experiment == experiment)
        chosen, weights = subsample(own, draws.weights[own], STARTS)
        needed = 8 * 6 * len(chosen) * draws.n_times * self.snapshots.layout.size
        require_memory(needed, f"Forecasts of {len(chosen)} draws", "Select fewer draws, or a shorter time.")
        states = {}
        for name, field in self.snapshots.layout.fields.items():
            variable = draws.group[name].transpose(draws.time_dim, ...)
            paths = [field.arrange(variable.isel(draws.position(at))).values for at in chosen]
            states[name] = np.stack(paths)
        return HeldOutExperiment(experiment, chosen, weights / weights.sum(), states, windows)

    @np.errstate(over="ignore", invalid="ignore")
    def forecast(self, rom: ROM, trial: HeldOutExperiment) -> Arrays:
        """Forecast each window of the held-out `trial` with `rom`, from each draw's state at its start.

        A POD basis alone can't forecast, so it gives the projections of the states that were to be forecast.
        """
        if rom.method == "pod":
            result = rom.project(trial.targets)
        else:
            params, inputs = self._forcing(rom, trial.chosen)
            result = rom.predict(
                select(trial.states, np.s_[:, trial.windows[:, 0]]),
                trial.windows.shape[1] - 1,
                params=select(params, np.s_[:, None]) or None,
                inputs=select(inputs, np.s_[:, trial.windows[:, :-1]]) or None,
            )
        variables = result if isinstance(result, xr.Dataset) else result.to_dataset()
        return {name: variables[name].values for name in trial.states}

    def scorer(self, trial: HeldOutExperiment) -> Callable[[Arrays], np.ndarray]:
        """Return a function that scores forecasts of the held-out `trial` against its draws' own states.

        Its result (2, windows) has each window's squared error, and the squared norm of the states. Both are
        in the inner product that the ROMs were built in.
        """
        geometry, fields = self.snapshots.geometry, self.snapshots.layout.fields
        shape = len(trial.chosen), *trial.windows[:, 1:].shape
        weights = trial.weights.repeat(trial.windows[:, 1:].size)

        def working(states: Arrays) -> np.ndarray:
            return geometry.working(np.hstack([field.gather(states[name]) for name, field in fields.items()]))

        if not np.isfinite(truth := working(trial.targets)).all():
            raise ValueError(
                f"The trajectories of experiment number {trial.experiment} hold NaN or infinity."
            )

        def by_window(vectors: np.ndarray) -> np.ndarray:
            squares = squared_errors(vectors, truth, weights, squared_norms=geometry.squared_norms)
            return squares.reshape(shape).sum(axis=(0, 2))

        norms = by_window(np.zeros(1))
        return lambda forecast: np.stack([by_window(working(forecast)), norms])

    def _forcing(self, rom: ROM, chosen: np.ndarray) -> tuple[dict, dict]:
        """Return the params (draws, ...) and inputs (draws, steps, ...) of `rom` for the `chosen` draws."""
        if rom.method == "galerkin" and rom.inputs:  # the program may compute them
            return self.projection().forcing(chosen)
        lead = int(rom.summary().data.get("input_lead", 0))
        inputs = read_inputs(self.groups, self.draws, rom.inputs, [lead])[lead]
        return select(read_params(self.groups, self.draws, rom.parameters), chosen), select(inputs, chosen)
