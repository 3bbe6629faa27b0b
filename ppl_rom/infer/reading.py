"""From the data that `sample` is given to arguments whose rows are the model's steps."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import xarray as xr

from ppl_rom import times
from ppl_rom.infer import frames, rows
from ppl_rom.infer.arguments import Arguments, Dims, aligned, arguments_of, read_arguments
from ppl_rom.infer.axes import EXPERIMENT_NAMES, Probe, Use, find_axes, named_time
from ppl_rom.results.layout import EXPERIMENT, TIME


class Reader:
    """The steps from a user's data to arguments whose rows are the model's steps."""

    def __init__(
        self, model: Callable[..., Any], dims: Dims, coords: Mapping[str, Any], stated: Any, time_step: Any
    ) -> None:
        self.model, self.dims, self.coords, self.time_step = model, dims, dict(coords), time_step
        self.stated = stated
        self.names: dict[Hashable, str] = {}
        self.listed = self.moved_rows = False

    def read(self, sources: list[Any], listed: bool) -> list[Arguments]:
        records, long = self._records(sources, listed)
        self.listed = listed or long
        known = {dim for record in records for item in record.items for dim in (*item.dims, *item.coords)}
        for dim, name in self.stated.items():
            if dim not in known and not (long and name == EXPERIMENT):
                raise ValueError(
                    f"{name}_dim={dim!r} is not among the data's dims, {list(records[0].sizes)}."
                )
        records = self._renamed([_along_labels(record, self.stated) for record in records], self.stated)
        if any(
            0 in (record.sizes.get(EXPERIMENT), record.sizes.get(named_time(record))) for record in records
        ):
            raise ValueError("The data is empty: its 'experiment' or 'time' dimension has length 0.")
        guess = named_time(records[0], likely=True)
        firsts = {array.dims[0] for array in records[0].arrays.values() if array.dims}
        records = aligned(records, self.coords, guess or (firsts.pop() if len(firsts) == 1 else None))
        records, time = self._arranged(records)
        wheres = [self._where(record, number) for number, record in enumerate(records)]
        if time is not None:
            records = self._on_steps(records, time, wheres)
            if long:
                _refuse_late_starts(records, time, wheres)
        elif self.time_step is not None:
            raise ValueError("time_step= needs data with time labels. Say which they are, with time_dim=.")
        if any(record.filled for record in records):
            for record, where in zip(records, wheres, strict=True):
                rows.refuse_filled_inputs(record.filled, self._use(records).readings, where)
        return records

    def _records(self, sources: list[Any], listed: bool) -> tuple[list[Arguments], bool]:
        """One for each source; or for each experiment of a long table, and then True."""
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
        wanted = [dim for dim, name in self.stated.items() if name == EXPERIMENT] or EXPERIMENT_NAMES
        if listed or (level := frames.experiment_level(tabled, wanted)) is None:
            return list(map(read, givens, sources)), False
        self.names[level] = EXPERIMENT
        records = {
            label: read(given, sources[0]) for label, given in frames.by_experiment(tabled, level).items()
        }
        order = self.coords.pop(level, self.coords.pop(EXPERIMENT, list(records)))
        if set(order) != set(records):
            raise ValueError(f"coords= has other {level!r} labels than the data: {list(records)}.")
        labelled = [(records[label], xr.Dataset(coords={EXPERIMENT: label})) for label in order]
        return [replace(record, labels=labels) for record, labels in labelled], True

    def _renamed(self, records: list[Arguments], names: Mapping[Any, str]) -> list[Arguments]:
        for dim, name in names.items():
            if dim != name and name in records[0].sizes:
                raise ValueError(f"The data has both {dim!r} and {name!r} as dimensions. Rename the second.")
        self.names |= names
        self.coords = {names.get(name, name): value for name, value in self.coords.items()}
        records = [record.renamed(names) for record in records]
        source = next((str(dim) for dim, name in names.items() if name == TIME != dim), None)
        return (
            records
            if source is None
            else [each.described(TIME, {times.DATA_DIM: source}) for each in records]
        )

    def _arranged(self, records: list[Arguments]) -> tuple[list[Arguments], Hashable | None]:
        """With the experiments first, and the other dims in the model's order; and the time dimension."""
        longest = max(records, key=lambda record: sum(record.sizes.values()))
        needs_time = self.time_step is not None or (TIME in self.coords and TIME not in longest.sizes)
        ordered = {name for name in longest.arrays if name in self.dims}
        probe = Probe(self.model, longest)
        axes = find_axes(probe, named_time(longest), ordered, needs_time, split=self.listed)

        def arrange(record: Arguments) -> Arguments:
            arrays = {
                name: array.transpose(..., *axes.order[name])
                if {*axes.order.get(name, [None])} <= {*array.dims}
                else array
                for name, array in record.arrays.items()
            }
            labels = record.labels
            if axes.order != probe.given(axes.experiment):  # so are the variables that label sites
                labels = labels.transpose(axes.time, ..., missing_dims="ignore")
            return replace(record, arrays=arrays, labels=labels)

        names: dict[Hashable, str] = {} if axes.experiment is None else {axes.experiment: EXPERIMENT}
        if axes.time not in (None, TIME) and (axes.scanned or self.listed):
            names[axes.time] = TIME
        records = self._renamed(list(map(arrange, records)), names)
        if names:
            records = aligned(records, self.coords, TIME if TIME in records[0].sizes else axes.time)
        return records, names.get(axes.time, axes.time)

    def _on_steps(self, records: list[Arguments], time: Hashable, wheres: list[str]) -> list[Arguments]:
        given = [record.coord(time) for record in records]
        if all(labels is None for labels in given) and self.time_step is None:
            return records
        if any(labels is None for labels in given):
            if self.time_step is None or rows.by_row(self.time_step):
                return records
            raise ValueError(f"time_step= needs labels along {time!r}, in every experiment.")
        records = [
            rows.in_order(each, time, self.time_step, where)
            for each, where in zip(records, wheres, strict=True)
        ]
        clocks: list[Any] = [record.coord(time) for record in records]
        if len({times.ZONE in labels.attrs for labels in clocks}) > 1:
            raise ValueError(
                "Some experiments' times have a time zone, and others none. Give all of them one."
            )
        pace = rows.Pace(
            time,
            clocks[0].attrs,
            self.time_step,
            lambda: self._use(records).readings,
            lambda: self._use(records).steps is not None,
        )
        arguments = [
            {
                name: array.isel({EXPERIMENT: 0}, missing_dims="ignore").values
                for name, array in record.arrays.items()
            }
            for record in records
        ]
        step, counts = pace.counts([labels.values for labels in clocks], arguments, wheres)
        records = [
            rows.with_all_steps(record, time, step, own, where) if step and (own > 1).any() else record
            for record, own, where in zip(records, counts, wheres, strict=True)
        ]
        self.moved_rows = not all(
            each.coord(time).equals(old) for each, old in zip(records, given, strict=True)
        )  # type: ignore[union-attr]
        return [record.described(time, rows.described(self.time_step)) for record in records]

    def _use(self, records: list[Arguments]) -> Use:
        """Where the program needs its data's values, any array may be what it observes."""
        probe = Probe(self.model, max(records, key=lambda record: sum(record.sizes.values())))
        return probe.use(probe.given(), {}) or Use(None, frozenset(records[0].filled), (), True)

    def _where(self, record: Arguments, number: int) -> str:
        label = record.coord(EXPERIMENT)
        return f" in experiment {number if label is None or label.ndim else label.item()!r}" * self.listed


def _along_labels(record: Arguments, stated: Mapping[Any, str]) -> Arguments:
    """Where the times or the experiments' names run along a dimension of another name, they replace it."""
    for name in {*stated, TIME} - {*record.sizes}:
        if (coord := record.coord(name)) is not None and coord.ndim == 1 and coord.dims[0] in record.sizes:
            swap = {coord.dims[0]: name}
            record = record.map(
                lambda item, name=name, coord=coord, swap=swap: item.assign_coords({name: coord}).swap_dims(
                    swap
                ),  # type: ignore[misc]
                coord.dims[0],
            )
    return record


def _refuse_late_starts(records: list[Arguments], time: Hashable, wheres: list[str]) -> None:
    """In a long table, an experiment that starts while another runs may have lost its first rows."""
    clocks: list[Any] = [record.coord(time) for record in records]
    if any(labels is None or times.kind(labels.values) == "text" for labels in clocks):
        return
    first = min(clocks, key=lambda labels: labels.values[0])
    for labels, where in zip(clocks, wheres, strict=True):
        if first.values[0] < labels.values[0] <= first.values[-1]:
            late, early = (times.shown(each.values[0], each.attrs) for each in (labels, first))
            raise ValueError(
                f"The first row{where} is at {late}, but another experiment's is at {early}. If they began "
                "together, add the missing rows with NaN. If not, pass a list with a table for each."
            )
