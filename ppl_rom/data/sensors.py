"""Put all arrays and experiments in one order along each dimension but time, as models go by position."""

from collections.abc import Hashable

import pandas as pd
import xarray as xr

from ppl_rom.data import tables
from ppl_rom.data.arguments import Arguments
from ppl_rom.data.names import EXPERIMENT
from ppl_rom.data.tables import listed


def aligned(
    records: list[Arguments], orders: tables.Orders, time: Hashable | None, source: str = "coords="
) -> list[Arguments]:
    """Put the labels along each dimension, such as sensors, in one order in all arrays and experiments.

    The order is that in `orders`. Any other dimension, except `time`, takes its order from the data.

    A label that an array lacks gets NaN. `source` tells in messages where `orders` came from.
    """
    for dim in {dim: None for record in records for dim in (*record.sizes, *record.labels.dims)}:
        if dim in orders:
            labels = tables.plain_labels(xr.Dataset(coords={dim: orders[dim]}))[dim].variable
            records = [_on_labels(record, dim, labels, source, relabel=True) for record in records]
        elif dim != time and (found := _own_order(records, dim, time)) is not None:
            records = [_on_labels(record, dim, *found) for record in records]
    return records


def _own_order(
    records: list[Arguments], dim: Hashable, time: Hashable | None
) -> tuple[xr.Variable, str] | None:
    """If the arrays disagree on the labels of `dim`, give the labels that decide, and whose they are.

    An argument without time, such as the sensors' positions, outranks the readings.
    """
    labelled = {
        f"{name!r} of experiment {number}" if len(records) > 1 else repr(name): array
        for number, record in enumerate(records)
        for name, array in record.arrays.items()
        if dim in array.dims and dim in array.indexes
    }
    labels = {name: array.indexes[dim] for name, array in labelled.items()}
    constants = [name for name, array in labelled.items() if time is not None and time not in array.dims]
    deciding = constants or list(labelled)
    differing = [name for name in labels if not tables.same_labels(labels[name], labels[deciding[0]])]
    if not differing:
        return None
    if dim != EXPERIMENT and (rivals := [name for name in differing if name in deciding]):
        raise ValueError(
            f"{rivals[0]} has other {dim!r} labels than {deciding[0]}, or another order: "
            f"{listed(labels[rivals[0]])} against {listed(labels[deciding[0]])}. Give the model's "
            f"order, with coords={{{dim!r}: [...]}}."
        )
    return labelled[deciding[0]][dim].variable, deciding[0]


def _on_labels(
    record: Arguments, dim: Hashable, labels: xr.Variable, source: str, relabel: bool = False
) -> Arguments:
    """Put the arrays on these `labels` along `dim`, and refuse labels that aren't among them.

    With `relabel`, labels 0, 1, 2, … are taken for mere row numbers, and replaced. `source` says in messages
    where `labels` came from.
    """
    wanted = labels.to_index()
    for name, item in [*record.arrays.items(), ("the data", record.labels)]:
        given = item.indexes.get(dim) if dim in item.dims else None
        if given is None or tables.same_labels(given, wanted):
            continue
        if not (unknown := given[~given.isin(wanted)]).empty:
            if relabel and given.equals(pd.RangeIndex(len(wanted))):
                unlabelled = record.map(lambda item: item.drop_vars([dim], errors="ignore"), dim)
                return unlabelled.reindexed(dim, labels)
            raise ValueError(
                f"{name!r} has the {dim!r} labels {listed(unknown)}, which are not in {source}: "
                f"{listed(wanted)}. Rename or drop them."
            )
        if given.has_duplicates:
            raise ValueError(f"{name!r} has the {dim!r} labels {listed(given[given.duplicated()])} twice.")
    return record.reindexed(dim, labels)
