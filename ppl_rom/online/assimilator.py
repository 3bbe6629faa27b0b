"""`Assimilator`: filtering, smoothing and parameter estimation, one observation at a time."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from ppl_rom.checks import check_counts
from ppl_rom.data.steps import GivenStep, step_name
from ppl_rom.data.tables import AxisLabels
from ppl_rom.data.timeline import step_attrs
from ppl_rom.online import checkpoint
from ppl_rom.online.agreement import resume
from ppl_rom.online.batches import Delivery, on_the_clock, read_batch, read_constants
from ppl_rom.online.filters import METHODS
from ppl_rom.online.ladder import AUTO, Ladder
from ppl_rom.online.reports import Reporter, label_report
from ppl_rom.online.series import Rows, TracedStep, split_steps
from ppl_rom.types import FilePath, InferenceData, Model


class Assimilator:
    """Follows one experiment of a NumPyro program with a `scan`, as its data arrives.

    By default it chooses its own filter, checks it at every step, and repairs or replaces one that fails.
    If none passes, its draws come from `sample` on all the data so far. A call that raises changes nothing.

    Args:
        model: the program. Its data must reach the steps as the scan's inputs, and in no other way.
        constants: the model's arguments that don't run along time, as a dict or a Dataset.
        method: "auto"; "transport", which fits a transport map to each pair of successive states; or "smc", a
            bootstrap filter with the option `particles`. The last two are never repaired: you get a warning
            if "auto" draws differently.
        seed: for methods that draw at random while they filter.
        dims, coords, attrs: labels for the results, as in `sample`.
        time_dim, time_step: the data's name for time, and the length of one step, as in `sample`.
        **options: for "transport", which they imply: `order` of the maps (by default 2 for small nonlinear
            programs, else 1); `rank`, the number of directions that polynomial terms act on; `data_rank`, the
            number that data updates; `sparsity`, a boolean matrix of the components that a term may join.
    """

    def __init__(
        self,
        model: Model,
        constants: Mapping | None = None,
        *,
        method: str = "auto",
        seed: int = 0,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, AxisLabels] | None = None,
        attrs: Mapping[str, Mapping[str, object]] | None = None,
        time_dim: str | None = None,
        time_step: GivenStep | None = None,
        **options: object,
    ) -> None:
        if method not in (AUTO, *METHODS):
            raise ValueError(f"Unknown method {method!r}: choose one of {', '.join([AUTO, *METHODS])}.")
        check_counts(seed=(seed, 0))
        self.model = model
        self._ladder: Ladder | None = None  # made from the first data, which fixes the shapes
        settings = {
            "method": "transport" if options and method == AUTO else method,
            "impute": True,
            "seed": seed,
            "options": options,
            "dims": dims or {},
            "attrs": attrs or {},
            "time_dim": time_dim,
            "time_step": step_name(time_step),
        }
        given = {} if constants is None else constants
        self._memory = checkpoint.Memory(
            json.loads(json.dumps(settings, default=lambda value: np.asarray(value).tolist())),
            *read_constants(model, given, dims or {}, coords or {}),
        )

    def __copy__(self) -> "Assimilator":
        """Make a branch, which can take other data from here on without changing this Assimilator."""
        branch, memory = type(self)(self.model), self._memory
        branch._memory = replace(memory, rows=list(memory.rows), times=list(memory.times))
        branch._ladder = self._ladder and self._ladder.branch(branch._memory)
        return branch

    @property
    def steps(self) -> int:
        """The number of steps that have been assimilated."""
        return len(self._memory.rows)

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood of all the data so far, which is 0 before any has come."""
        return self._ladder.log_evidence if self._ladder else 0.0

    def update(self, data: Mapping | None = None, /, **arrays: object) -> float:
        """Assimilate one step, such as ``update(y=y_t)`` or ``update(records.isel(time=t))``.

        NaN marks a missing reading, and after the first step readings may be left out altogether.
        Returns the step's log evidence, log p(its data | earlier data).
        """
        return self._assimilate(data, arrays, single=True)

    def extend(self, data: Mapping | None = None, /, **arrays: object) -> float:
        """Assimilate several steps, along ``time`` or plain arrays' first axis. Returns their log evidence.

        A Dataset's arguments without ``time`` are constants. If any step is refused, none is kept.
        """
        return self._assimilate(data, arrays, single=False)

    def filtered(self, draws: int = 1000, *, history: bool = False, seed: int = 0) -> InferenceData:
        """Draw the filtering distribution: the last step's sites and the parameters, given the data so far.

        With `history`, draw every step given the data up to it. The parameters then run along time too, and
        the draws of different steps are unrelated.
        """
        reporter = self._reporter(draws, seed)
        return reporter.history() if history else reporter.filtered()

    def parameters(self, draws: int = 1000, *, seed: int = 0) -> InferenceData:
        """Draw the posterior of the static parameters, given the data so far."""
        return self._reporter(draws, seed).parameters()

    def smoothed(self, draws: int = 1000, *, seed: int = 0) -> InferenceData:
        """Draw whole trajectories from the first step to the latest, given all the data so far."""
        return self._reporter(draws, seed).smoothed()

    def forecast(
        self, steps: int, inputs: Mapping | None = None, *, draws: int = 1000, seed: int = 0
    ) -> InferenceData:
        """Draw the next `steps` time steps, given the data so far. `inputs` holds their known inputs."""
        check_counts(steps=(steps, 1))
        reporter, memory = self._reporter(draws, seed), self._memory
        batch = read_batch(self.model, {} if inputs is None else inputs, memory, single=inputs is None)
        length = steps if inputs is None else batch.length
        ahead, times = on_the_clock(batch, self._values(batch), length, memory, reporter.stepper)
        if len(times) != steps:
            raise ValueError(f"inputs= has {len(times)} steps, but the forecast has {steps}.")
        return reporter.forecast(ahead, times)

    def diagnostics(self, *, seed: int = 0) -> xr.Dataset:
        """The filter's health at each step, along ``time``.

        ``observed`` says whether the step had a reading, and ``log_marginal_likelihood`` is log p(its data |
        earlier data). ``variance_diagnostic`` is about the KL divergence that the step added, and
        ``weight_ess`` the effective number of particles, or of draws of the parameters.
        """
        return self._reporter(1, seed).diagnostics()

    def save(self, path: FilePath) -> None:
        """Write everything but the model to a netCDF file. A failed save leaves whatever was there whole."""
        running = (self._ladder.stepper, self._ladder.engine) if self._ladder else None
        checkpoint.save(path, self._memory, running)

    @classmethod
    def load(cls, path: FilePath, model: Model) -> "Assimilator":
        """Go on from a file that `save` wrote for the same `model`. Raises ValueError for another."""
        loaded = cls(model)
        loaded._memory, saved = checkpoint.load(path)
        if saved:
            loaded._ladder = loaded._prepare(loaded._memory, loaded._memory.rows[0])
            if not (engine := resume(loaded._ladder, saved)):
                raise ValueError(f"{path} was saved for another model: this one's steps are different.")
            loaded._ladder.engine = engine
        return loaded

    def _assimilate(self, data: Mapping | None, arrays: Mapping, single: bool) -> float:
        """Read new data and filter it, and keep it only if that succeeds. Returns its log evidence."""
        if data is not None and arrays:
            raise TypeError("Give the data as one dict or Dataset, or as keywords, not both.")
        batch = read_batch(self.model, arrays if data is None else data, self._memory, single)
        given, before = self._values(batch), self.steps
        ladder = self._ladder or self._begin(batch, given)
        memory = ladder.memory
        series, times = on_the_clock(batch, given, 1 if single else batch.length, memory, ladder.stepper)
        try:
            memory.rows += split_steps(series)
            ladder.follow()
        except BaseException:
            del memory.rows[before:]
            raise
        memory.times.extend(times)
        # Labels that come late still fix the order of what follows them.
        if late := [dim for dim in batch.labels.indexes if dim not in memory.labels.indexes]:
            memory.labels = memory.labels.assign_coords({dim: batch.labels[dim] for dim in late})
        self._memory, self._ladder = memory, ladder
        return sum(ladder.engine.log_evidence[before + 1 :])

    def _values(self, batch: Delivery) -> Rows:
        """Return the time series in newly given data, with their axes in the order that they first had.

        Raises ValueError if the batch changes a constant, or brings a new one after the first step.
        """
        constants, values = self._memory.constants, {}
        repeated = [(name, row) for name, rows in batch.rows.items() if name in constants for row in rows]
        for name, value in [*batch.constants.items(), *repeated]:
            allowed = self._ladder is None
            if name in constants:
                kept = checkpoint.plain(constants[name])
                allowed = np.array_equal(kept, value.values, equal_nan=value.dtype.kind == "f")
            if not allowed:
                raise ValueError(f"{name!r} doesn't match the constants {list(constants)}.")
        for name, variable in batch.rows.items():
            dims = self._memory.row_dims.get(name, ())
            if set(dims) == set(variable.dims):
                variable = variable.transpose(*dims)
            if name not in constants:
                values[name] = variable.values
        return values

    def _begin(self, batch: Delivery, given: Rows) -> Ladder:
        """Set up filtering from the first data, which fixes the shapes, labels and any further constants.

        They go into a new `Memory`, so the Assimilator is unchanged if this data is then refused.
        """
        if not given:
            raise ValueError("The first step needs its data, for the shapes: use NaN if it has no readings.")
        old = self._memory
        memory = checkpoint.Memory(
            old.settings,
            dict(old.constants),
            batch.labels.merge(old.labels, compat="override", join="override"),
            {name: batch.rows[name].dims for name in given},
            {name: batch.rows[name].attrs for name in given},
        )
        for name, value in batch.constants.items():
            memory.constants.setdefault(name, checkpoint.frozen(value))
        if batch.times is not None:
            memory.time_attrs = batch.times.attrs | step_attrs(old.settings.get("time_step"))
        return self._prepare(memory, {name: values[:1] for name, values in given.items()})

    def _prepare(self, memory: checkpoint.Memory, example: Rows) -> Ladder:
        """Trace the model on one `example` step, and refuse wrong dims= before anything is filtered."""
        settings = memory.settings
        constants = {name: checkpoint.plain(value) for name, value in memory.constants.items()}
        stepper = TracedStep(self.model, constants, example, settings.get("impute", False))
        ladder = Ladder(stepper, memory, settings["method"], settings["options"])
        label_report(ladder, stepper.space.sites, stepper.example, np.arange(1))
        return ladder

    def _reporter(self, draws: int, seed: int) -> Reporter:
        check_counts(draws=(draws, 1), seed=(seed, 0))
        if self._ladder is None:
            raise ValueError("Nothing has been assimilated yet: call `update` or `extend` first.")
        return Reporter(self._ladder, draws, seed)
