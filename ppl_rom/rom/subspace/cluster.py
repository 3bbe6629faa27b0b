"""A pass as a Dask graph: each tile is reduced where it is read, and only sums travel."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any
from uuid import uuid4

import dask
import numpy as np
import xarray as xr
from scipy import sparse

from ppl_rom.rom.subspace.passes import CellSide, Place, SnapshotSide, Task, add_at, key_of
from ppl_rom.rom.subspace.tiles import Box, Strip, as_slice

FAN_IN = 4  # partial results in one sum


def add_with_dask(
    client: Any,
    variables: Mapping[str, xr.Variable],
    strips: Sequence[Strip],
    task: Task,
    rows: SnapshotSide,
    cells: CellSide,
    totals: Sequence[np.ndarray],
) -> None:
    """Add the task's results on every tile to `totals`, on `client` or else on Dask's own scheduler."""
    grids = {name: _Grid(name, variable, strips) for name, variable in variables.items()}
    heights = [len(total) for total in totals]
    partials: dict[tuple, tuple[Place, list]] = {}
    for strip in strips:
        columns = as_slice(strip.columns)
        orders = [grids[piece.name].axes for piece in strip.pieces]
        reducer = partial(_reduce_tile, task, strip, orders, cells.part(columns), heights)
        shared = dask.delayed(reducer, name=f"operands-{uuid4().hex}", traverse=False)
        for box, part, along in task.tiles(strip, rows):
            blocks = [grids[piece.name].block(box | piece.box) for piece in strip.pieces]
            result = dask.delayed(partial(_call, part), name="tile", pure=False)(shared, *blocks)
            place = task.place(along, columns)
            partials.setdefault(key_of(*place), (place, []))[1].append(result)
    with warnings.catch_warnings():  # operands go in the graph, where they outlive a worker
        warnings.filterwarnings("ignore", "Sending large graph")
        sums = dask.compute(*(_tree_sum(each) for _, each in partials.values()), scheduler=client)
    for (place, _), results in zip(partials.values(), sums, strict=True):
        add_at(totals, place, results)


class _Grid:
    """A variable as Dask blocks, one for each tile."""

    def __init__(self, name: str, variable: xr.Variable, strips: Sequence[Strip]) -> None:
        own = [(strip, piece) for strip in strips for piece in strip.pieces if piece.name == name]
        row_edges = own[0][0].row_edges
        self._edges: dict[Hashable, np.ndarray] = {}
        for dim, size in variable.sizes.items():
            starts = [piece.box[dim].start for _, piece in own if dim in piece.box]
            self._edges[dim] = row_edges[dim] if dim in row_edges else np.unique([0, *starts, size])
        sizes = {dim: tuple(np.diff(edges).tolist()) for dim, edges in self._edges.items()}
        self._blocks = variable.chunk(sizes, name=f"draws-{uuid4().hex}").data.to_delayed()
        self.axes = variable.get_axis_num(
            [*row_edges, *(dim for dim in variable.dims if dim not in row_edges)]
        )

    def block(self, box: Box) -> Any:
        starts = (box[dim].start if dim in box else 0 for dim in self._edges)
        return self._blocks[tuple(map(np.searchsorted, self._edges.values(), starts))]


def _call(rows: SnapshotSide, reducer: Any, *blocks: np.ndarray) -> list[np.ndarray]:
    return reducer(rows, blocks)


def _reduce_tile(
    task: Task,
    strip: Strip,
    orders: Sequence[Sequence[int]],
    cells: CellSide,
    heights: Sequence[int],
    rows: SnapshotSide,
    blocks: Sequence[np.ndarray],
) -> list[np.ndarray]:
    values = strip.live_values(list(map(np.transpose, blocks, orders)), rows.counted)
    if sparse.issparse(rows.operand):
        heights = [rows.operand.shape[1]]
    count, width = values.shape
    totals = [
        np.zeros((width, height)).T if task.by_cell else np.zeros((height, count)) for height in heights
    ]
    sums = task.sums(cells, totals)
    sums.add(values, rows, slice(None), np.arange(values.shape[1]))
    sums.finish()
    return totals


def _tree_sum(results: list) -> Any:
    while len(results) > 1:
        results = [dask.delayed(_add)(*results[at : at + FAN_IN]) for at in range(0, len(results), FAN_IN)]
    return results[0]


def _add(*results: Sequence[np.ndarray]) -> list:
    return [sum(parts[1:], parts[0]) for parts in zip(*results, strict=True)]
