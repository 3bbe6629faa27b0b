"""An `Assimilator`'s memory, read as InferenceData."""

import logging
import warnings
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any

import jax
import numpy as np
import xarray as xr

from ppl_rom.device import jit
from ppl_rom.memory import require_memory
from ppl_rom.online.checkpoint import Memory, as_variable
from ppl_rom.online.engine import Engine, Lost, RecentSteps, Track
from ppl_rom.online.ladder import AUTO, GUIDE, Ladder
from ppl_rom.online.monitor import differing
from ppl_rom.online.series import Rows
from ppl_rom.online.stretches import Stretch, Visitor
from ppl_rom.online.whole_record import Answer, sample_record
from ppl_rom.program.sites import Site
from ppl_rom.program.statespace import StateSpace
from ppl_rom.results import layout, write
from ppl_rom.results.labels import Labels, make_labels
from ppl_rom.results.layout import TIME
from ppl_rom.threads import one_blas_thread

logger = logging.getLogger("ppl_rom")

Arrays = dict[str, np.ndarray]
Draw = Callable[[Engine, Track, int, np.random.Generator], Arrays]  # so many draws of some sites

_DRAWS = 1000  # by default


@dataclass(frozen=True)
class _Reading:
    values: Arrays
    log_evidence: float
    engine: str
    failed_checks: list[str] = field(default_factory=list)


class Reporter:
    """Draws come from the track's engine, or from `sample` if that has failed its checks."""

    def __init__(self, ladder: Ladder) -> None:
        self.ladder, self.stepper, self.space = ladder, ladder.stepper, ladder.space
        self._visitor = self.space.kernels.once("visitor", lambda: Visitor(self.space))
        self._need_past = self.space.sites_needing_the_past()
        self._answers: dict[tuple[int, int, int], Answer] = {}  # the last that `sample` gave
        self._reference: Track | None = None  # the default's, by which a named method is checked

    def fresh(self) -> "Reporter":
        """One for another record of the same program."""
        other = copy(self)
        other._answers, other._reference = {}, None
        return other

    def check_labels(self, memory: Memory) -> None:
        """Refuses wrong dims= early."""
        self._labels(memory, self.space.sites, self.stepper.example, np.arange(1))

    def log_evidence(self, memory: Memory) -> float:
        track = _track(memory)
        if track.engine == GUIDE:
            return self._sampled(memory, _DRAWS, 0).log_evidence
        return float(np.sum(track.log_evidence))

    def filtered(self, memory: Memory, draws: int, history: bool, seed: int) -> Any:
        window = slice(None) if history else slice(-1, None)
        times = np.array(memory.times[window])
        self._check_memory(draws, len(times))
        sites = [site for site in self.space.sites if site.name not in self._need_past]
        if history:
            reading, sites = self._history(memory, sites, draws, seed)
        else:
            reading = self._last_step(memory, sites, draws, seed)
        return self._write(memory, reading, sites, memory.series(window), times)

    def parameters(self, memory: Memory, draws: int, seed: int) -> Any:
        if not self.space.parameter_dim:
            raise ValueError("The program's steps use no static parameter. `smoothed` has its first state.")
        sites = [s for s in self.space.sites if not s.after_scan and s.name not in self._need_past]
        return self._write(memory, self._last_step(memory, sites, draws, seed), sites, {}, None)

    def smoothed(self, memory: Memory, draws: int, seed: int) -> Any:
        self._check_memory(draws, len(memory.rows))
        rows = memory.series()
        space, sites = self._over(rows)

        def draw(engine: Engine, track: Track, count: int, rng: np.random.Generator) -> Arrays:
            return self._past(engine.path(track, memory.rows, len(memory.rows), count, rng), space, rows, rng)

        reading = self._read(memory, draw, sites, draws, seed, lambda: self._sampled(memory, draws, seed))
        return self._write(memory, reading, sites, rows, np.array(memory.times))

    def forecast(self, memory: Memory, rows: Rows, times: Any, draws: int, seed: int) -> Any:
        self._check_memory(draws, _length(rows))
        space, sites = self._over(rows)
        in_scan = [site for site in sites if site.in_scan]
        # A masked or scaled latent's transition is in the step's weights, so it can't just be drawn.
        weighted = not all(site.proper for site in in_scan)

        def draw(engine: Engine, track: Track, count: int, rng: np.random.Generator) -> Arrays:
            if weighted:
                raise Lost("a masked or scaled latent has no transition to draw from")
            stretch = self._visitor.future(
                engine.path(track, memory.rows, 0, count, rng), self._args(rows), rng
            )
            return self._values(stretch, space, rows, rng)

        def with_blank_steps() -> Answer:
            blank = {site.name for site in self.stepper.readings.values()}
            binding = [s.name for s in in_scan if s.kind in ("observed", "factor") and s.name not in blank]
            if binding and not weighted:
                raise ValueError(
                    f"The filters failed their checks, and `sample` can't forecast either, since {binding} "
                    "can't be marked as missing. Write them as obs= sites of floats."
                )
            ahead = {n: np.full_like(v, np.nan) if n in self.stepper.readings else v for n, v in rows.items()}
            longer = {name: np.concatenate([past, ahead[name]]) for name, past in memory.series().items()}
            return sample_record(self.stepper, longer, draws, seed)

        wanted = [site for site in sites if site.name not in self._need_past]
        return self._write(
            memory, self._read(memory, draw, wanted, draws, seed, with_blank_steps), sites, rows, times
        )

    @cached_property
    def _default(self) -> Ladder:
        return Ladder(self.stepper, self.ladder.seed, AUTO, {})

    def _last_step(self, memory: Memory, sites: Sequence[Site], draws: int, seed: int) -> _Reading:
        def draw(engine: Engine, track: Track, count: int, rng: np.random.Generator) -> Arrays:
            return self._past(
                engine.path(track, memory.rows, 1, count, rng), self.space, memory.rows[-1], rng
            )

        return self._read(memory, draw, sites, draws, seed, lambda: self._sampled(memory, draws, seed))

    def _history(
        self, memory: Memory, sites: list[Site], draws: int, seed: int
    ) -> tuple[_Reading, list[Site]]:
        """Every site gets a time axis, unless it has one."""
        timed = {site.name: site.after_scan and site.shape[:1] == (1,) for site in sites}
        sites = [
            replace(site, in_scan=True, shape=(len(memory.rows), *site.shape[timed[site.name] :]))
            if site.in_scan or site.kind in ("latent", "deterministic")
            else site
            for site in sites
        ]

        def draw(engine: Engine, track: Track, count: int, rng: np.random.Generator) -> Arrays:
            paths = zip(engine.history(track, memory.rows, count, rng), memory.rows, strict=True)
            each = [self._past(path, self.space, row, rng) for path, row in paths]
            return {
                name: np.concatenate(
                    [one.pop(name) if timed[name] else one.pop(name)[:, None] for one in each], 1
                )
                for name in list(each[0])
                if name in timed
            }

        def refuse() -> Answer:
            raise ValueError(
                "The filters failed their checks on this record, so its history would take a run of `sample` "
                "for each step. Ask for `filtered()` or `smoothed()`, or use method='transport' as a guide."
            )

        return self._read(memory, draw, sites, draws, seed, refuse), sites

    def _read(
        self,
        memory: Memory,
        draw: Draw,
        sites: Sequence[Site],
        draws: int,
        seed: int,
        resort: Callable[[], Answer],
    ) -> _Reading:
        """The values of `sites`, by `draw` or else as the end of those that `resort` gives."""
        track, shapes = _track(memory), {site.name: site.shape for site in sites}

        def wanted(ladder: Ladder, track: Track, count: int) -> Arrays:
            if track.engine == GUIDE:
                raise Lost("no filter passes its checks")
            with one_blas_thread():
                values = draw(ladder[track.engine], track, count, np.random.default_rng(seed))
            return {name: value for name, value in values.items() if name in shapes}

        try:
            values = wanted(self.ladder, track, draws)
        except Lost as reason:
            logger.info("The Assimilator runs `sample` on its record, since %s.", reason)
            values, log_evidence = resort()
            ends: dict[str, Any] = {
                name: (..., *(slice(-size, None) for size in shape)) for name, shape in shapes.items()
            }
            return _Reading(
                {name: values[name][ends[name]] for name in values if name in ends}, log_evidence, "sample"
            )
        reading = _Reading(values, float(np.sum(track.log_evidence)), track.engine)
        if memory.settings["method"] == AUTO or self.ladder.is_exact(track.engine):
            return reading
        try:
            with one_blas_thread():
                self._reference = self._default.follow(self._reference, memory.rows)
            names = differing(values, wanted(self._default, self._reference, _DRAWS))
            doubt = f"those of {names} differ from the default's, which passes its checks" if names else ""
        except (Lost, ValueError, MemoryError) as reason:
            doubt = f"the default can't confirm them ({str(reason).partition('. ')[0]})"
        if doubt:
            reading.failed_checks.append(
                f"The draws of method={track.engine!r} are unreliable: {doubt}. Leave out method= and its "
                "options."
            )
        return reading

    def _sampled(self, memory: Memory, draws: int, seed: int) -> Answer:
        if (key := (len(memory.rows), draws, seed)) not in self._answers:
            self._answers = {key: sample_record(self.stepper, memory.series(), draws, seed)}
        values, log_evidence = self._answers[key]
        return Answer({name: value.copy() for name, value in values.items()}, log_evidence)

    def _over(self, rows: Rows) -> tuple[StateSpace, list[Site]]:
        """The program that gives the sites outside the scan for these steps, and all the sites."""
        if self.space.uses_length and _length(rows) > 1:
            space = self.stepper.space_for(rows)
            return space, space.sites
        return self.space, self.stepper.sites_for(_length(rows))

    def _args(self, rows: Rows) -> list[Any]:
        steps = range(_length(rows))
        return [self.space.args({name: values[t : t + 1] for name, values in rows.items()}) for t in steps]

    def _past(self, path: RecentSteps, space: StateSpace, rows: Rows, rng: np.random.Generator) -> Arrays:
        stretch = self._visitor.past(path, self._args(rows), self.ladder.is_exact("transport"))
        return self._values(stretch, space, rows, rng)

    def _values(self, stretch: Stretch, space: StateSpace, rows: Rows, rng: np.random.Generator) -> Arrays:
        """All the sites over the steps of `rows`, for which `space` is `_over`'s."""
        stretch = _valid_draws(stretch, rng)
        inner: dict[str, Any] = stretch.steps | {"values": {}}
        if space is self.space:  # the sites outside the scan are those of any one step's program
            rows = {name: values[-1:] for name, values in rows.items()}
            inner = jax.tree.map(lambda leaf: leaf[:, -1:], inner)
            stretch = stretch._replace(noise=stretch.noise[:, -1:])
        along = space.kernels.once("sites", lambda: jit(jax.vmap(space.sites_along, (0, 0, 0, 0, 0, None))))
        outside = along(stretch.theta, stretch.first, stretch.noise, stretch.last, inner, space.args(rows))
        return jax.tree.map(np.array, outside["values"]) | stretch.steps["values"]

    def _check_memory(self, draws: int, length: int) -> None:
        size = sum(prod(site.shape) * site.dtype.itemsize for site in self.space.sites if site.in_scan)
        require_memory(
            3 * draws * length * size, f"{draws:,} draws of {length:,} steps", "Ask for fewer draws."
        )

    def _labels(self, memory: Memory, sites: Sequence[Site], rows: Rows, times: Any) -> Labels:
        arguments = {
            name: xr.Variable(memory.row_dims[name], values, memory.row_attrs[name])
            for name, values in rows.items()
        }
        for name, value in memory.constants.items():
            if isinstance(value, xr.Variable | np.ndarray):
                arguments[name] = as_variable(name, value)
            elif isinstance(value, int | float | str):
                arguments[name] = xr.Variable((), value, {layout.STATIC: 1})
        known = {*arguments, *(site.name for site in sites)}
        whole = {*memory.constants, *memory.row_dims, *(site.name for site in self.space.sites)}
        dims, attrs = (
            {
                name: value
                for name, value in memory.settings[part].items()
                if name in known or name not in whole
            }
            for part in ("dims", "attrs")
        )
        templates = {
            site.name: memory.labels[site.name].variable
            for site in sites
            if site.name in memory.labels.data_vars
        }
        for site in sites:
            if site.in_scan and site.name in templates:
                templates[site.name] = templates[site.name].set_dims(
                    {TIME: site.shape[0], **templates[site.name].sizes}
                )
        return make_labels(
            [site for site in sites if site.kind in ("latent", "deterministic")],
            None if times is None else len(times),
            arguments,
            {},
            dims={name: value for name, value in dims.items() if name not in self._readings(sites)},
            coords=memory.labels.coords.assign(
                {} if times is None else {TIME: (TIME, times, memory.time_attrs)}
            ),
            attrs={name: value for name, value in attrs.items() if name not in self._readings(sites)},
            templates=templates,
            lengths=None,
        )

    @staticmethod
    def _readings(sites: Sequence[Site]) -> set[str]:
        return {site.name for site in sites if site.kind == "observed"}

    def _write(self, memory: Memory, reading: _Reading, sites: Sequence[Site], rows: Rows, times: Any) -> Any:
        """Observed arguments go to ``observed_data`` under their own names, others to ``constant_data``."""
        values, labels = reading.values, self._labels(memory, sites, rows, times)
        observed = {
            name: labels.arguments[name]
            for name in rows
            if name in self.stepper.readings and name not in values
        }
        labels = replace(
            labels,
            observed={name: name for name in observed},
            dims=labels.dims | {name: tuple(map(str, value.dims)) for name, value in observed.items()},
            attrs=labels.attrs | {name: {} for name in observed},
        )
        record = write.ExperimentResults(
            posterior={name: value[None] for name, value in values.items()},
            log_likelihood={},
            observations={name: value.values for name, value in observed.items()},
            stats={layout.LOG_EVIDENCE: np.asarray(reading.log_evidence)},
            particles={},
            prior={},
            failed_checks=reading.failed_checks,
        )
        described = {"method": f"online {reading.engine}"}
        for doubt in reading.failed_checks:
            described[layout.UNRELIABLE] = doubt
            warnings.warn(doubt, stacklevel=4)
        return write.to_inference_data([record], labels, described)


def _track(memory: Memory) -> Track:
    assert memory.track is not None  # a reporter exists only once there is one
    return memory.track


def _length(rows: Rows) -> int:
    return len(next(iter(rows.values())))


def _valid_draws(stretch: Stretch, rng: np.random.Generator) -> Stretch:
    """An approximate filter may reach where the model isn't defined. Such draws are replaced by others."""
    valid = np.flatnonzero(stretch.valid)
    if len(valid) == len(stretch.valid):
        return stretch
    if len(valid) < 0.9 * len(stretch.valid):
        raise ValueError(
            f"The model isn't finite for {1 - stretch.valid.mean():.0%} of the draws. If a state must stay "
            "positive, let the scan carry its logarithm; or use `sample`."
        )
    picks = np.where(stretch.valid, np.arange(len(stretch.valid)), rng.choice(valid, len(stretch.valid)))
    return jax.tree.map(lambda leaf: leaf[picks], stretch)
