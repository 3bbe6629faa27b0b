"""From the data that `sample` is given to arguments whose rows are the model's steps."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from operator import methodcaller
from typing import Any

import xarray as xr

from ppl_rom.data import frames, names, rows, times
from ppl_rom.data.arguments import Arguments, Dims, aligned, arguments_of, read_arguments, with_time_labels
from ppl_rom.data.axes import Probe, Use, find_axes, named_time
from ppl_rom.data.names import EXPERIMENT, TIME


class Reader:
    """Reads `data` into `records`: one for each experiment if `split`, and otherwise one in all.

    `stated` maps the names that the user gave as experiment_dim= and time_dim= to `EXPERIMENT` and `TIME`.
    """

    def __init__(
        self, model: Callable[..., Any], data: Any, dims: Dims, coords: Any, stated: Mapping, time_step: Any
    ) -> None:
        self.model, self.dims, self.stated, self.time_step = model, dims, stated, time_step
        self.coords: dict[Any, Any] = dict(coords)  # by the dimensions' present names
        self.names: dict[Hashable, str] = {}  # of the dimensions that were renamed
        self.split, self.long, self.moved_rows = isinstance(data, list | tuple), False, False
        self.cut = False  # whether padded arrays were split by their times
        self.records = self._read(list(data) if self.split else self._by_clock({} if data is None else data))
        self._name_stated_dims()
        self._label_entries()
        time = self._arrange()
        if time is not None:
            self._put_on_steps(self._find_clock(time))
        elif time_step is not None:
            raise ValueError("time_step= needs data with time labels. Say which they are, with time_dim=.")
        for record, where in zip(self.records, self._wheres(), strict=True):
            if record.filled:
                rows.refuse_filled_inputs(record.filled, self._use.readings, where)

    def _by_clock(self, data: Any) -> list[Any]:
        """A Dataset whose times vary along its experiments is cut into them, without their blank times."""
        for name in data.variables if isinstance(data, xr.Dataset) else ():
            if (self.stated.get(name) == TIME or names.means_time(name)) and data[name].ndim == 2:
                dims = data[name].dims
                runs = [
                    dim for dim in dims if self.stated.get(dim) == EXPERIMENT or names.means_experiment(dim)
                ]
                if len(runs) == 1 and TIME not in dims:
                    self.split, self.cut, self.names[runs[0]] = True, True, EXPERIMENT
                    data = data.rename({runs[0]: EXPERIMENT}) if runs[0] != EXPERIMENT else data
                    parts = (data.isel({EXPERIMENT: number}) for number in range(data.sizes[EXPERIMENT]))
                    return [part.dropna(part[name].dims[0], subset=[name]) for part in parts]
        return [data]

    def _read(self, sources: list[Any]) -> list[Arguments]:
        if not sources:
            raise ValueError("The list of experiments is empty.")
        sources = [with_time_labels(source, self.stated, self.names) for source in sources]
        givens = [arguments_of(self.model, source, self.stated) for source in sources]
        signature = inspect.signature(self.model)
        for given in givens:
            try:
                signature.bind(**given)
            except TypeError as error:
                raise TypeError(
                    f"The data {list(given)} doesn't fit the model's arguments {list(signature.parameters)}: "
                    f"{error}."
                ) from None

        def read(given: dict[str, Any], source: Any) -> Arguments:
            return read_arguments(given, source, self.dims, self.coords, self.stated)

        tabled = {name: frames.indexed(value, self.stated) for name, value in givens[0].items()}
        levels = (frames.experiment_level(value, self.stated) for value in tabled.values())
        if self.split or (level := next(filter(None, levels), None)) is None:
            return list(map(read, givens, sources))
        self.split, self.long, self.names[level] = True, True, EXPERIMENT
        parts = frames.by_experiment(tabled, level)
        order = self.coords.pop(level, self.coords.pop(EXPERIMENT, list(parts)))
        if set(order) != set(parts):
            raise ValueError(f"coords= has other {level!r} labels than the data: {list(parts)}.")
        labels = [xr.Dataset(coords={EXPERIMENT: label}) for label in order]
        return [
            replace(read(parts[key], sources[0]), labels=own) for key, own in zip(order, labels, strict=True)
        ]

    def _name_stated_dims(self) -> None:
        first = self.records[0]
        for dim, name in self.stated.items():
            if dim not in (*first.sizes, *self.names) and first.coord(dim) is None:
                raise ValueError(f"{name}_dim={dim!r} is not among the data's dims, {list(first.sizes)}.")
        self._rename(self.stated)
        for record in self.records:
            if 0 in (record.sizes.get(EXPERIMENT), record.sizes.get(named_time(record))):
                raise ValueError("The data is empty: its 'experiment' or 'time' dimension has length 0.")

    def _label_entries(self) -> None:
        """A scalar coordinate such as "run" labels the entries of a list, if each has a value of its own."""
        if not self.split or EXPERIMENT in self.coords or self.records[0].coord(EXPERIMENT) is not None:
            return
        for name in filter(names.means_experiment, self.records[0].coords()):
            labels = [record.coord(name) for record in self.records]
            values = {label.values.item() for label in labels if label is not None and not label.ndim}
            if len(values) == len(labels):
                self._rename({name: EXPERIMENT})
                return

    def _rename(self, new: Mapping[Any, str]) -> None:
        sizes = self.records[0].sizes
        for dim, name in new.items():
            if dim != name and dim in sizes and name in sizes:
                raise ValueError(f"The data has both {dim!r} and {name!r} as dimensions. Rename the second.")
        self.names |= new
        self.coords = {new.get(name, name): value for name, value in self.coords.items()}
        old = {name: dim for dim, name in new.items()}.get(TIME, TIME)
        origin = {} if old == TIME else {times.DATA_DIM: str(old)}
        self.records = [record.renamed(new).described(TIME, origin) for record in self.records]

    def _arrange(self) -> Hashable | None:
        """Put labels and dimensions in the model's order, and return the time dimension."""
        firsts = {array.dims[0] for array in self.records[0].arrays.values() if array.dims}
        guess = named_time(self.records[0], likely=True) or (firsts.pop() if len(firsts) == 1 else None)
        self.records = aligned(self.records, self.coords, guess)

        probe = self._probe()
        longest = probe.record
        needs_time = self.time_step is not None or (TIME in self.coords and TIME not in longest.sizes)
        ordered = {name for name in longest.arrays if name in self.dims}
        axes = find_axes(probe, named_time(longest), ordered, needs_time, self.split)
        if axes.order != probe.given(axes.experiment):  # the variables that label sites have turned too
            self.records = [
                replace(record, labels=record.labels.transpose(axes.time, ..., missing_dims="ignore"))
                for record in self.records
            ]
        self.records = [record.transposed(axes.order) for record in self.records]

        new: dict[Hashable, str] = {} if axes.experiment is None else {axes.experiment: EXPERIMENT}
        if axes.time not in (None, TIME) and (axes.scanned or self.split):
            new[axes.time] = TIME
        time = new.get(axes.time, axes.time)
        if new:  # coords= may go by the new names
            self._rename(new)
            self.records = aligned(self.records, self.coords, time)
        return time

    def _find_clock(self, time: Hashable) -> Hashable:
        """Label `time` with the dates that run along it, and return its name."""
        if time in self.coords or list(self.names.values()).count(TIME) > 1:  # the labels are chosen
            return time
        clocks = [rows.clock_of(record, time, self.time_step) for record in self.records]
        first = self.records[0]
        if not self.split and clocks[0] is not None and first.dates_along(time)[clocks[0]].ndim == 2:
            if time != TIME:
                self._rename({time: TIME})
            self.records = _cut(self.records[0], clocks[0])
            self.split, self.cut, time, clocks = True, True, TIME, clocks * len(self.records)
        self.records = [
            record if clock is None else rows.on_clock(record, time, clock)
            for record, clock in zip(self.records, clocks, strict=True)
        ]
        return time

    def _put_on_steps(self, time: Hashable) -> None:
        given: list[Any] = [record.coord(time) for record in self.records]
        if any(labels is None for labels in given):
            if self.time_step is None or rows.by_row(self.time_step):
                return
            raise ValueError(f"time_step= needs labels along {time!r}, in every experiment.")
        if len({times.ZONE in labels.attrs for labels in given}) > 1:
            raise ValueError(
                "Some experiments' times have a time zone, and others none. Give all of them one."
            )
        wheres = self._wheres()
        records = [
            rows.in_order(r, time, self.time_step, w) for r, w in zip(self.records, wheres, strict=True)
        ]
        self.records = records
        clocks: list[Any] = [record.coord(time) for record in records]
        pace = rows.Pace(
            time, clocks[0].attrs, self.time_step, lambda: self._use.readings, lambda: bool(self._use.steps)
        )
        values = [{name: _of_first_experiment(a) for name, a in record.arrays.items()} for record in records]
        step, counts = pace.counts([labels.values for labels in clocks], values, wheres)
        if self.long:
            _refuse_late_starts(clocks, wheres)
        for number, own in enumerate(counts):
            skips = bool((own > 1).any())
            if step and skips:
                records[number] = rows.with_all_steps(records[number], time, step, own, wheres[number])
            records[number] = records[number].described(time, rows.described(self.time_step))
            self.moved_rows |= skips or not clocks[number].equals(given[number])

    def _probe(self) -> Probe:
        return Probe(self.model, max(self.records, key=lambda record: sum(record.sizes.values())))

    @cached_property
    def _use(self) -> Use:
        """Where the program needs its data's values, it can't be traced, and may observe what has gaps."""
        probe = self._probe()
        filled = frozenset().union(*(record.filled for record in self.records))
        return probe.use(probe.given(), {}) or Use(None, filled, (), True)

    def _wheres(self) -> list[str]:
        if not self.split:
            return [""]
        labels = [record.coord(EXPERIMENT) for record in self.records]
        return [
            f" in experiment {number if label is None else label.values.tolist()!r}"
            for number, label in enumerate(labels)
        ]


def _cut(record: Arguments, clock: Hashable) -> list[Arguments]:
    """Each experiment, without the rows in which `clock` is blank."""
    parts = []
    for number, dated in enumerate(record.dates_along(TIME)[clock].notnull().values):
        if not dated.any():
            raise ValueError(
                f"{clock!r} is blank throughout experiment number {number}. Fill it in or drop it."
            )
        select = {EXPERIMENT: number, TIME: dated}
        parts.append(record.map(methodcaller("isel", select, missing_dims="ignore")))
    return parts


def _of_first_experiment(array: xr.DataArray) -> Any:
    return array.variable.isel({EXPERIMENT: 0}, missing_dims="ignore").values


def _refuse_late_starts(clocks: list[xr.Variable], wheres: list[str]) -> None:
    """In a long table, an experiment that starts while another runs may have lost its first rows."""
    if times.kind(clocks[0].values) == "text":
        return
    first = min(clocks, key=lambda labels: labels.values[0])
    for labels, where in zip(clocks, wheres, strict=True):
        if first.values[0] < labels.values[0] <= first.values[-1]:
            late, early = (times.shown(each.values[0], each.attrs) for each in (labels, first))
            raise ValueError(
                f"The first row{where} is at {late}, but another experiment's is at {early}. If they began "
                "together, add the missing rows with NaN. If not, pass a list with a table for each."
            )
