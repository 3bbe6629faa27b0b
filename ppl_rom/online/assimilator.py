"""`Assimilator`: filtering, smoothing and parameter estimation, one observation at a time."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import xarray as xr

from ppl_rom.checks import check_counts
from ppl_rom.infer import rows
from ppl_rom.online import checkpoint
from ppl_rom.online.batches import Batch, on_the_clock, read_batch, read_constants
from ppl_rom.online.filters import METHODS, Runner
from ppl_rom.online.monitor import step_diagnostics
from ppl_rom.online.reports import Reporter
from ppl_rom.online.series import Rows, Stepper
from ppl_rom.threads import one_blas_thread

_LEAST_ESS = 5
_REPLAYED = 50  # at most this many steps are redone on loading, to check that the model is the same


@dataclass(frozen=True)
class _Setup:
    """What the first data fixes."""

    stepper: Stepper
    runner: Runner
    reporter: Reporter


class Assimilator:
    """Follows one experiment of a NumPyro program with a `scan`, as its data arrives.

    Every step costs the same and compiles nothing. The results are approximate, except for linear-Gaussian
    programs; ``sample(method="transport")`` gives exact draws. A call that raises changes nothing.

    Args:
        model: the program. Its data must reach the steps as the scan's inputs, and in no other way.
        constants: the model's arguments that don't run along time, as a dict or a Dataset.
        method: "transport", the lag-1 recursion; or "smc", a bootstrap filter with the option `particles`.
        seed: for methods that draw at random while they filter.
        dims, coords, attrs: labels for the results, as in `sample`.
        time_dim, time_step: the data's name for time, and the length of one step, as in `sample`.
        **options: for "transport": `order` of the maps (by default 2 for small nonlinear programs, else 1);
            `rank`, the number of directions that polynomial terms act on; `data_rank`, the number that data
            updates; `sparsity`, a boolean matrix of the state components that a term may join.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        constants: Mapping[Any, Any] | None = None,
        *,
        method: str = "transport",
        seed: int = 0,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, Any] | None = None,
        attrs: Mapping[str, Mapping[str, Any]] | None = None,
        time_dim: str | None = None,
        time_step: Any = None,
        **options: Any,
    ) -> None:
        if method not in METHODS:
            raise ValueError(f"Unknown method {method!r}: choose one of {', '.join(METHODS)}.")
        check_counts(seed=(seed, 0))
        self.model = model
        self._setup: _Setup | None = None
        settings = {
            "method": method,
            "seed": seed,
            "options": options,
            "dims": dims or {},
            "attrs": attrs or {},
            "time_dim": time_dim,
            "time_step": rows.step_name(time_step),
        }
        given = {} if constants is None else constants
        self._memory = checkpoint.Memory(
            json.loads(json.dumps(settings, default=lambda value: np.asarray(value).tolist())),
            *read_constants(model, given, dims or {}, coords or {}),
        )

    @property
    def steps(self) -> int:
        """How many have been assimilated."""
        return len(self._memory.rows)

    @property
    def log_evidence(self) -> float:
        """log p(all the data so far)."""
        return float(np.sum(self._memory.log_evidence))

    def update(self, data: Mapping[Any, Any] | None = None, /, **arrays: Any) -> float:
        """Assimilate one step, such as ``update(y=y_t)`` or ``update(records.isel(time=t))``.

        NaN marks a missing reading, and after the first step readings may be left out altogether.
        Returns the step's log evidence, log p(its data | earlier data).
        """
        return self._assimilate(self._batch(data, arrays, single=True), single=True)

    def extend(self, data: Mapping[Any, Any] | None = None, /, **arrays: Any) -> float:
        """Assimilate several steps, along ``time`` or plain arrays' first axis. Returns their log evidence.

        A Dataset's arguments without ``time`` are constants. If any step is refused, none is kept.
        """
        return self._assimilate(self._batch(data, arrays, single=False), single=False)

    def filtered(self, draws: int = 1000, *, history: bool = False, seed: int = 0) -> Any:
        """InferenceData of the last step's sites and the parameters, given the data so far.

        With `history`, of every step given the data up to it; the parameters then run along time too, and
        the draws of different steps are unrelated.
        """
        return self._reporter(draws, seed).filtered(self._memory, draws, history, np.random.default_rng(seed))

    def parameters(self, draws: int = 1000, *, seed: int = 0) -> Any:
        """InferenceData of the static parameters, given the data so far."""
        return self._reporter(draws, seed).parameters(self._memory, draws, np.random.default_rng(seed))

    def smoothed(self, draws: int = 1000, *, seed: int = 0) -> Any:
        """InferenceData of whole paths, given the data so far."""
        return self._reporter(draws, seed).smoothed(self._memory, draws, np.random.default_rng(seed))

    def forecast(
        self, steps: int, inputs: Mapping[Any, Any] | None = None, *, draws: int = 1000, seed: int = 0
    ) -> Any:
        """InferenceData of the next `steps` steps. `inputs` holds the scan's known inputs for them."""
        check_counts(steps=(steps, 1))
        reporter, memory = self._reporter(draws, seed), self._memory
        batch = read_batch(self.model, {} if inputs is None else inputs, memory, single=inputs is None)
        length = steps if inputs is None else batch.length
        ahead, times = on_the_clock(batch, self._values(batch), length, memory, reporter.stepper)
        if len(times) != steps:
            raise ValueError(f"inputs= has {len(times)} steps, but the forecast has {steps}.")
        return reporter.forecast(memory, ahead, times, draws, np.random.default_rng(seed))

    def diagnostics(self, *, seed: int = 0) -> xr.Dataset:
        """The filter's health at each step, along ``time``.

        ``observed`` says whether the step had a reading, and ``log_marginal_likelihood`` is log p(its data |
        earlier data). A particle filter adds ``weight_ess``. Maps add ``variance_diagnostic``, ½ Var of the
        step's log weights: about the KL divergence that the step added, at the centre of any parameters.
        """
        reporter = self._reporter(1, seed)
        return step_diagnostics(reporter.stepper, reporter.runner, self._memory, seed)

    def save(self, path: str | os.PathLike) -> None:
        """Write everything but the model to a netCDF file. A failed save leaves whatever was there whole."""
        checkpoint.save(self._memory, path)

    @classmethod
    def load(cls, path: str | os.PathLike, model: Callable[..., Any]) -> "Assimilator":
        """Go on from a file that `save` wrote for the same `model`."""
        loaded, memory = cls(model), checkpoint.load(path)
        loaded._memory = replace(memory, rows=[], times=[], state=None, records=[], log_evidence=[])
        informed = np.flatnonzero(memory.log_evidence[1 : _REPLAYED + 1])
        for row in memory.rows[: informed[0] + 1 if informed.size else 1]:
            variables = {name: xr.Variable(memory.row_dims[name], values) for name, values in row.items()}
            loaded._assimilate(Batch(variables, {}, None, xr.Dataset()), single=True)
        loaded._memory = checkpoint.restore(memory, loaded._memory, path)
        return loaded

    def _batch(self, data: Mapping[Any, Any] | None, arrays: dict[str, Any], single: bool) -> Batch:
        if data is not None and arrays:
            raise TypeError("Give the data as one dict or Dataset, or as keywords, not both.")
        return read_batch(self.model, arrays if data is None else data, self._memory, single)

    def _values(self, batch: Batch) -> Rows:
        """The batch's series, with their axes in the order that they first had."""
        memory, values = self._memory, {}
        for name, variable in batch.rows.items():
            dims = memory.row_dims.get(name, ())
            if name not in memory.constants:
                values[name] = (
                    variable.transpose(*dims) if set(dims) == set(variable.dims) else variable
                ).values
        return values

    def _assimilate(self, batch: Batch, single: bool) -> float:
        memory, setup, given = self._memory, self._setup, self._values(batch)
        repeated = [
            (name, row) for name, rows in batch.rows.items() if name in memory.constants for row in rows
        ]
        for name, value in [*batch.constants.items(), *repeated]:
            if name not in memory.constants and setup is None:
                memory = replace(memory, constants=memory.constants | {name: checkpoint.frozen(value)})
            elif name not in memory.constants or not checkpoint.same(memory.constants[name], value):
                raise ValueError(f"{name!r} doesn't match the constants {list(memory.constants)}.")
        if setup is None:
            memory, setup = self._begin(memory, batch, given)
        length = 1 if single else batch.length
        series, times = on_the_clock(batch, given, length, memory, setup.stepper)
        state, added = memory.state, []
        with one_blas_thread():
            for t in range(len(times)):
                row = {name: values[t : t + 1] for name, values in series.items()}
                update = setup.runner.update(
                    state, setup.stepper.space.args(row), 0, self._key(self.steps + t + 1)
                )
                record, log_evidence = _accepted(update, f"step {self.steps + t}")
                state = update.state
                added.append((row, times[t], record, log_evidence))
        lists: tuple[list[Any], ...] = memory.rows, memory.times, memory.records, memory.log_evidence
        for kept, new in zip(lists, zip(*added, strict=True), strict=True):
            kept.extend(new)
        # Labels that come late still fix the order of what follows them.
        late = {dim: batch.labels[dim] for dim in batch.labels.indexes if dim not in memory.labels.indexes}
        labels = memory.labels.assign_coords(late) if late else memory.labels
        self._memory, self._setup = replace(memory, state=state, labels=labels), setup
        return sum(step[3] for step in added)

    def _begin(
        self, memory: checkpoint.Memory, batch: Batch, given: Rows
    ) -> tuple[checkpoint.Memory, _Setup]:
        if not given:
            raise ValueError("The first step needs its data, for the shapes: use NaN if it has no readings.")
        settings = memory.settings
        constants = {name: checkpoint.plain(value) for name, value in memory.constants.items()}
        stepper = Stepper(self.model, constants, {name: values[:1] for name, values in given.items()})
        space, key = stepper.space, json.dumps([settings["method"], settings["options"]], sort_keys=True)
        args = space.args(stepper.example)
        if key not in space.kernels:
            space.kernels[key] = Runner(
                space, METHODS[settings["method"]](space, args, **settings["options"])
            )
        runner = space.kernels[key]
        update = runner.start(args, self._key(0))
        record, log_evidence = _accepted(update, "the start")
        memory = replace(
            memory,
            labels=batch.labels.merge(memory.labels, compat="override", join="override"),
            row_dims={name: batch.rows[name].dims for name in given},
            row_attrs={name: batch.rows[name].attrs for name in given},
            rows=[],
            times=[],
            time_attrs={}
            if batch.times is None
            else batch.times.attrs | rows.described(settings.get("time_step")),
            state=update.state,
            records=[record],
            log_evidence=[log_evidence],
        )
        return memory, _Setup(stepper, runner, Reporter(stepper, runner, memory))

    def _key(self, step: int) -> np.ndarray:
        return np.random.SeedSequence([self._memory.settings["seed"], step]).generate_state(2)

    def _reporter(self, draws: int, seed: int) -> Reporter:
        check_counts(draws=(draws, 1), seed=(seed, 0))
        if self._setup is None:
            raise ValueError("Nothing has been assimilated yet: call `update` or `extend` first.")
        return self._setup.reporter


def _accepted(update: Any, where: str) -> tuple[Any, float]:
    record = jax.tree.map(np.array, update.record)
    if not np.isfinite(log_evidence := float(update.log_evidence)):
        raise ValueError(
            f"The data of {where} was refused, since the model gives it a zero or NaN density. Check that it "
            "lies in its distribution's support, and that the inputs and the simulator are finite."
        )
    if (ess := float(update.ess)) < _LEAST_ESS:
        raise ValueError(
            f"The data of {where} was refused, since it collapses the particles to an ESS of {ess:.1f}. "
            "Raise particles=, use method='transport', or pass NaN for a reading that is wrong."
        )
    return record, log_evidence
