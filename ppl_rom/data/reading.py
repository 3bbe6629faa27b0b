"""Read the data that `sample` is given into arguments whose rows are the model's steps."""

import inspect
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import xarray as xr

from ppl_rom.data import axes, dates, frames, names, rows
from ppl_rom.data.arguments import Arguments
from ppl_rom.data.containers import Dims, arguments_of, read_arguments
from ppl_rom.data.joining import entry_label
from ppl_rom.data.names import EXPERIMENT, TIME
from ppl_rom.data.probe import ArrangementSearch, DimOrder, Probe, Use
from ppl_rom.data.sensors import aligned
from ppl_rom.data.steps import ROW, StatedStep
from ppl_rom.data.tables import AxisLabels
from ppl_rom.data.timeline import Timeline, step_attrs
from ppl_rom.types import Arrays, Model


@dataclass
class Reader:
    """Reads the data given to `sample`: finds its axes, orders its sensors, and gives each step one row."""

    model: Model
    dims: Dims
    coords: dict[Hashable, AxisLabels]  # the user's coords=, by the dimensions' present names
    roles: axes.Roles
    step: StatedStep | None
    names: dict[Hashable, str] = field(default_factory=dict)  # the role of each dimension that was renamed
    split: bool = False  # whether there is a record for each experiment, rather than one for all of them
    takes_lengths: bool = True  # whether the data is padded arrays whose rows stayed in place
    _is_long_table: bool = False

    def read(self, data: object) -> list[Arguments]:
        """Read the user's data into the model's arguments.

        If this sets `split`, the list has an entry for each experiment. Otherwise its one entry holds them
        all.
        """
        self.records = self._read(self._containers(data))
        self._name_stated_axes()
        self._refuse_empty()
        if (time := self._arrange()) is not None:
            self._put_on_steps(self._label_with_dates(time))
        elif self.step is not None:
            raise ValueError("time_step= needs data with time labels. Say which they are, with time_dim=.")
        for record in self.records:
            if record.filled:
                rows.refuse_filled_inputs(record.filled, self._use.readings, record.where)
        return self.records

    def _containers(self, data: object) -> Sequence[object]:
        """List the user's dicts, Datasets or tables: one in all, or one for each experiment.

        A Dataset whose times differ between experiments is cut into them.
        """
        if isinstance(data, list | tuple):
            self.split, self.takes_lengths = True, False
            return data
        if not isinstance(data, xr.Dataset):
            return [{} if data is None else data]
        for name, times in data.variables.items():
            is_time = self.roles.get(name) == TIME or names.means_time(name)
            runs = axes.experiment_axes(times.dims, self.roles)
            if is_time and times.ndim == 2 and len(runs) == 1 and TIME not in times.dims:
                self.split, self.names[runs[0]] = True, EXPERIMENT
                data = data.rename({runs[0]: EXPERIMENT}) if runs[0] != EXPERIMENT else data
                parts = (data.isel({EXPERIMENT: number}) for number in range(data.sizes[EXPERIMENT]))
                return [part.dropna(part[name].dims[0], subset=[name]) for part in parts]
        return [data]

    def _read(self, sources: Sequence[object]) -> list[Arguments]:
        """Take the model's arguments out of each dict, Dataset or table.

        A table whose rows are labelled by experiment is cut into its experiments.
        """
        sources = [axes.with_time_labels(source, self.roles, self.names) for source in sources]
        givens = [self._arguments_of(source) for source in sources]

        def read(given: dict[str, object], source: object) -> Arguments:
            return read_arguments(given, source, self.dims, self.coords, self.roles)

        if self.split or (found := frames.by_experiment(givens[0], self.roles)) is None:
            return list(map(read, givens, sources))
        level, parts = found
        self.split, self.takes_lengths, self._is_long_table = True, False, True
        self.names[level] = EXPERIMENT
        order = self.coords.pop(level, self.coords.pop(EXPERIMENT, list(parts)))
        if set(order) != set(parts):
            raise ValueError(f"coords= has other {level!r} labels than the data: {list(parts)}.")
        labels = {key: xr.Dataset(coords={EXPERIMENT: key}) for key in order}
        return [replace(read(parts[key], sources[0]), labels=labels[key]) for key in order]

    def _arguments_of(self, source: object) -> dict[str, object]:
        """Pick the model's arguments from `source`, and raise TypeError unless they fit its signature."""
        given, signature = arguments_of(self.model, source, self.roles), inspect.signature(self.model)
        try:
            signature.bind(**given)
        except TypeError as error:
            raise TypeError(
                f"The data {list(given)} doesn't fit the model's arguments {list(signature.parameters)}: "
                f"{error}."
            ) from None
        return given

    def _name_stated_axes(self) -> None:
        """Rename the axes that the user named, and a scalar coordinate that labels the entries of a list."""
        if not self.records:
            raise ValueError("The data is empty: it has no experiments.")
        first = self.records[0]
        for dim, role in self.roles.items():
            if dim not in (*first.sizes, *first.coords, *self.names):
                raise ValueError(f"{role}_dim={dim!r} is not among the data's dims, {list(first.sizes)}.")
        self._rename(self.roles)
        is_labelled = EXPERIMENT in (*self.coords, *self.records[0].coords)
        if self.split and not is_labelled and (label := entry_label(self.records)):
            self._rename({label: EXPERIMENT})
        self._number_experiments()

    def _number_experiments(self) -> None:
        """Give each experiment the phrase that names it in error messages, such as " in experiment 'b'"."""
        for number, record in enumerate(self.records if self.split else ()):
            label = record.coords[EXPERIMENT].values.tolist() if EXPERIMENT in record.coords else number
            self.records[number] = replace(record, where=f" in experiment {label!r}")

    def _refuse_empty(self) -> None:
        """Raise ValueError if the data has no experiments, no times, or only empty observations."""
        for record in self.records:
            if not (empty := [dim for dim, size in record.sizes.items() if not size]):
                continue
            probe = Probe(self.model, record)
            use = probe.use(probe.given(), dict.fromkeys(empty, 2))  # a scan of no steps can't be traced
            sizes = [record.arrays[name].size for name in (*use.readings, *use.scanned)] if use else []
            if {EXPERIMENT, record.time_axis()} & set(empty) or (sizes and not any(sizes)):
                raise ValueError(f"The data is empty{record.where}: its dimension {empty[0]!r} has length 0.")

    def _rename(self, new: axes.Roles) -> None:
        """Rename dimensions to "time" or "experiment", in the data and in coords=, and record the change."""
        sizes = self.records[0].sizes
        for dim, name in new.items():
            if dim != name and dim in sizes and name in sizes:
                raise ValueError(f"The data has both {dim!r} and {name!r} as dimensions. Rename the second.")
        self.names |= new
        self.coords = {new.get(name, name): value for name, value in self.coords.items()}
        self.records = [record.renamed(new) for record in self.records]

    def _arrange(self) -> Hashable | None:
        """Put labels and dimensions in the model's order, and return the time dimension."""
        firsts = {array.dims[0] for array in self.records[0].arrays.values() if array.dims}
        shared_first = firsts.pop() if len(firsts) == 1 else None
        guess = self.records[0].time_axis(likely=True) or shared_first
        self.records = aligned(self.records, self.coords, guess)

        probe = self._probe()
        found = ArrangementSearch(probe, self.dims, self.split).settle()
        needs_time = self.step is not None or (TIME in self.coords and TIME not in probe.record.sizes)
        time, is_scanned = probe.time_axis(found, needs_time)
        turned = found.order != probe.given(found.experiment)
        self.records = [_transposed(record, found.order, time if turned else None) for record in self.records]

        new: dict[Hashable, str] = {} if found.experiment is None else {found.experiment: EXPERIMENT}
        if time not in (None, TIME) and (is_scanned or self.split):
            new[time], time = TIME, TIME
        if new:  # coords= may go by the new names
            self._rename(new)
            self.records = aligned(self.records, self.coords, time)
        return time

    def _label_with_dates(self, time: Hashable) -> Hashable:
        """Label `time` with the dates that run along it, and return its name.

        If each experiment has dates of its own, the experiments are cut apart, without their blank dates.
        """
        if time in self.coords or list(self.names.values()).count(TIME) > 1:  # the labels are already chosen
            return time
        clocks = [axes.clock_along(record.coords, time, self.step) for record in self.records]
        own = self.records[0].coords.get(clocks[0])
        if not self.split and own is not None and own.ndim == 2:
            self._rename({time: TIME})
            self.records = _without_blank_dates(self.records[0], clocks[0])
            self.split, time, clocks = True, TIME, clocks * len(self.records)
            self._number_experiments()
        pairs = zip(self.records, clocks, strict=True)
        self.records = [rows.on_clock(record, time, clock) for record, clock in pairs]
        return time

    def _put_on_steps(self, time: Hashable) -> None:
        """Sort the rows by time, check their steps, and insert blank rows for the steps that are skipped."""
        if not all(time in record.coords for record in self.records):
            if self.step in (None, ROW):
                return
            raise ValueError(f"time_step= needs labels along {time!r}, in every experiment.")
        records = [rows.in_order(record, time, self.step) for record in self.records]
        clocks = [record.coords[time] for record in records]
        dates.require_one_kind(clocks, "The experiments")
        timeline = Timeline([labels.values for labels in clocks], clocks[0].attrs, self.step)
        given, self.records = self.records, records
        experiments = [(_first_experiment(record), record.where) for record in records]
        skips = rows.skips_steps(timeline, time, experiments, lambda: self._use)
        if self._is_long_table:
            _refuse_late_starts(records, timeline)
        if skips:
            records = [rows.with_all_steps(record, time, timeline) for record in records]
        self.records = [record.described(time, step_attrs(self.step)) for record in records]
        pairs = zip(given, records, strict=True)
        self.takes_lengths &= all(old.coords[time].equals(new.coords[time]) for old, new in pairs)

    def _probe(self) -> Probe:
        return Probe(self.model, max(self.records, key=lambda record: sum(record.sizes.values())))

    @cached_property
    def _use(self) -> Use:
        """The model's number of steps and the arguments that it observes, found by tracing it.

        A model that needs its data's values can't be traced, and is trusted to observe whatever has gaps.
        """
        probe = self._probe()
        filled = {name for record in self.records for name in record.filled}
        return probe.use(probe.given(), {}) or Use(None, filled)


def _transposed(record: Arguments, order: DimOrder, time: Hashable | None) -> Arguments:
    """Put each array's last dims in its `order`, and `time` first in the variables that label sites."""
    arrays = {
        name: array.transpose(..., *order.get(name, ()), missing_dims="ignore")
        for name, array in record.arrays.items()
    }
    return replace(record, arrays=arrays, labels=record.labels.transpose(time, ..., missing_dims="ignore"))


def _without_blank_dates(record: Arguments, clock: Hashable) -> list[Arguments]:
    """Cut padded arrays into their experiments, each without the rows in which `clock` is blank."""
    parts = []
    for number, dated in enumerate(record.coords[clock].transpose(EXPERIMENT, TIME).notnull().values):
        if not dated.any():
            raise ValueError(
                f"{clock!r} is blank throughout experiment number {number}. Fill it in or drop it."
            )
        parts.append(record.selected({EXPERIMENT: number, TIME: dated}))
    return parts


def _first_experiment(record: Arguments) -> Arrays:
    select = {EXPERIMENT: 0}
    return {name: a.variable.isel(select, missing_dims="ignore").values for name, a in record.arrays.items()}


def _refuse_late_starts(records: list[Arguments], timeline: Timeline) -> None:
    """Raise ValueError if, in a table of several experiments, one starts while the earliest still runs.

    Its first rows may have been lost.
    """
    if dates.kind(timeline.series[0]) == "text":
        return
    first = min(timeline.series, key=lambda labels: labels[0])
    for labels, record in zip(timeline.series, records, strict=True):
        if first[0] < labels[0] <= first[-1]:
            late, early = (dates.shown(each[0], timeline.attrs) for each in (labels, first))
            raise ValueError(
                f"The first row{record.where} is at {late}, but another experiment's is at {early}. If they "
                "began together, add the missing rows with NaN. If not, pass a list with a table for each."
            )
