"""`Assimilator`: filtering, smoothing and parameter estimation, one observation at a time."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ppl_rom.checks import check_counts
from ppl_rom.data import rows
from ppl_rom.online import checkpoint, monitor
from ppl_rom.online.batches import Delivery, on_the_clock, read_batch, read_constants
from ppl_rom.online.engine import Lost, Track, follow
from ppl_rom.online.filters import METHODS
from ppl_rom.online.ladder import AUTO, Ladder
from ppl_rom.online.reports import Reporter
from ppl_rom.online.series import Rows, TracedStep
from ppl_rom.results.store import agree
from ppl_rom.threads import one_blas_thread


class Assimilator:
    """Follows one experiment of a NumPyro program with a `scan`, as its data arrives.

    By default it chooses its own filter, checks it at every step, and repairs or replaces one that fails.
    If none passes, its readers run `sample` on the record. A call that raises changes nothing.

    Args:
        model: the program. Its data must reach the steps as the scan's inputs, and in no other way.
        constants: the model's arguments that don't run along time, as a dict or a Dataset.
        method: "auto"; "transport", the lag-1 recursion; or "smc", a bootstrap filter with the option
            `particles`. The last two are never repaired: their readers warn if "auto" gives another answer.
        seed: for methods that draw at random while they filter.
        dims, coords, attrs: labels for the results, as in `sample`.
        time_dim, time_step: the data's name for time, and the length of one step, as in `sample`.
        **options: for "transport", which they imply: `order` of the maps (by default 2 for small nonlinear
            programs, else 1); `rank`, the number of directions that polynomial terms act on; `data_rank`, the
            number that data updates; `sparsity`, a boolean matrix of the components that a term may join.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        constants: Mapping[Any, Any] | None = None,
        *,
        method: str = "auto",
        seed: int = 0,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, Any] | None = None,
        attrs: Mapping[str, Mapping[str, Any]] | None = None,
        time_dim: str | None = None,
        time_step: Any = None,
        **options: Any,
    ) -> None:
        if method not in (AUTO, *METHODS):
            raise ValueError(f"Unknown method {method!r}: choose one of {', '.join([AUTO, *METHODS])}.")
        check_counts(seed=(seed, 0))
        self.model = model
        self._setup: Reporter | None = None  # what the first data fixes
        settings = {
            "method": "transport" if options and method == AUTO else method,
            "impute": True,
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

    def __copy__(self) -> "Assimilator":
        """A branch, which goes on without changing this one."""
        branch, memory = type(self)(self.model), self._memory
        track = memory.track and Track(*memory.track[:2], *map(list, memory.track[2:]))
        branch._memory = replace(memory, rows=list(memory.rows), times=list(memory.times), track=track)
        branch._setup = self._setup and self._setup.fresh()
        return branch

    @property
    def steps(self) -> int:
        """How many have been assimilated."""
        return len(self._memory.rows)

    @property
    def log_evidence(self) -> float:
        """log p(all the data so far)."""
        return self._setup.log_evidence(self._memory) if self._setup else 0.0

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
        return self._reporter(draws, seed).filtered(self._memory, draws, history, seed)

    def parameters(self, draws: int = 1000, *, seed: int = 0) -> Any:
        """InferenceData of the static parameters, given the data so far."""
        return self._reporter(draws, seed).parameters(self._memory, draws, seed)

    def smoothed(self, draws: int = 1000, *, seed: int = 0) -> Any:
        """InferenceData of whole paths, given the data so far."""
        return self._reporter(draws, seed).smoothed(self._memory, draws, seed)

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
        return reporter.forecast(memory, ahead, times, draws, seed)

    def diagnostics(self, *, seed: int = 0) -> xr.Dataset:
        """The filter's health at each step, along ``time``.

        ``observed`` says whether the step had a reading, and ``log_marginal_likelihood`` is log p(its data |
        earlier data). ``variance_diagnostic`` is about the KL divergence that the step added, and
        ``weight_ess`` the effective number of particles, or of draws of the parameters.
        """
        reporter, memory = self._reporter(1, seed), self._memory
        track = memory.track
        assert track is not None
        return monitor.step_diagnostics(reporter.stepper, reporter.ladder[track.engine], track, memory, seed)

    def save(self, path: str | os.PathLike) -> None:
        """Write everything but the model to a netCDF file. A failed save leaves whatever was there whole."""
        checkpoint.save(self._memory, self._setup.stepper if self._setup else None, path)

    @classmethod
    def load(cls, path: str | os.PathLike, model: Callable[..., Any]) -> "Assimilator":
        """Go on from a file that `save` wrote for the same `model`. Raises ValueError for another."""
        loaded, (memory, identity) = cls(model), checkpoint.load(path)
        if memory.track:
            loaded._setup = setup = _prepare(model, memory, memory.rows[0])
            if not (track := _restored(setup, memory.track, memory.rows, identity)):
                raise ValueError(f"{path} was saved for another model: this one's steps are different.")
            memory = replace(memory, track=track)
        loaded._memory = memory
        return loaded

    def _batch(self, data: Mapping[Any, Any] | None, arrays: dict[str, Any], single: bool) -> Delivery:
        if data is not None and arrays:
            raise TypeError("Give the data as one dict or Dataset, or as keywords, not both.")
        return read_batch(self.model, arrays if data is None else data, self._memory, single)

    def _values(self, batch: Delivery) -> Rows:
        """The batch's series, with their axes in the order that they first had."""
        memory, values = self._memory, {}
        for name, variable in batch.rows.items():
            dims = memory.row_dims.get(name, ())
            if name not in memory.constants:
                values[name] = (
                    variable.transpose(*dims) if set(dims) == set(variable.dims) else variable
                ).values
        return values

    def _assimilate(self, batch: Delivery, single: bool) -> float:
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
        before = self.steps
        try:
            memory.rows.extend(
                {name: each[t : t + 1] for name, each in series.items()} for t in range(len(times))
            )
            with one_blas_thread():
                track = setup.ladder.follow(memory.track, memory.rows)
        except BaseException:
            del memory.rows[before:]
            raise
        memory.times.extend(times)
        # Labels that come late still fix the order of what follows them.
        late = {dim: batch.labels[dim] for dim in batch.labels.indexes if dim not in memory.labels.indexes}
        labels = memory.labels.assign_coords(late) if late else memory.labels
        self._memory, self._setup = replace(memory, track=track, labels=labels), setup
        return sum(track.log_evidence[before + 1 :])

    def _begin(
        self, memory: checkpoint.Memory, batch: Delivery, given: Rows
    ) -> tuple[checkpoint.Memory, Reporter]:
        if not given:
            raise ValueError("The first step needs its data, for the shapes: use NaN if it has no readings.")
        memory = replace(
            memory,
            labels=batch.labels.merge(memory.labels, compat="override", join="override"),
            row_dims={name: batch.rows[name].dims for name in given},
            row_attrs={name: batch.rows[name].attrs for name in given},
            rows=[],
            times=[],
            time_attrs={}
            if batch.times is None
            else batch.times.attrs | rows.described(memory.settings.get("time_step")),
        )
        return memory, _prepare(self.model, memory, {name: values[:1] for name, values in given.items()})

    def _reporter(self, draws: int, seed: int) -> Reporter:
        check_counts(draws=(draws, 1), seed=(seed, 0))
        if self._setup is None:
            raise ValueError("Nothing has been assimilated yet: call `update` or `extend` first.")
        return self._setup


def _prepare(model: Callable[..., Any], memory: checkpoint.Memory, example: Rows) -> Reporter:
    settings, constants = (
        memory.settings,
        {name: checkpoint.plain(each) for name, each in memory.constants.items()},
    )
    stepper = TracedStep(model, constants, example, settings.get("impute", False))
    reporter = Reporter(Ladder(stepper, settings["seed"], settings["method"], settings["options"]))
    reporter.check_labels(memory)
    return reporter


def _restored(setup: Reporter, saved: Track, rows: list[Rows], identity: Mapping[str, Any]) -> Track | None:
    """The `saved` track, ready to go on; None if it is another model's.

    Digests decide where they can. Otherwise the first steps are redone, and must come out the same.
    """
    own = checkpoint.identity(setup.stepper) if identity else {}
    proved = bool(identity) and identity["versions"] == own["versions"]
    if saved.engine not in setup.ladder.rungs or (proved and not agree(identity["digests"], own["digests"])):
        return None
    engine, first = (
        setup.ladder[saved.engine],
        rows[: 1 if proved else monitor.steps_to_replay(setup.stepper, rows)],
    )
    try:
        with one_blas_thread():
            replayed = follow(engine, Track(saved.engine, None, [], []), first)
    except Lost:
        return None
    track = checkpoint.restore(saved, replayed)
    return (
        track
        if track and (proved or monitor.behaves_alike(setup.stepper, engine, track, replayed, first))
        else None
    )
