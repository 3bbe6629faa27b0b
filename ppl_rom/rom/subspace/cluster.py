"""A pass over the snapshot matrix as a Dask graph: each block is reduced where it is read; only sums travel.

On the same chunks, two passes take 0.4 to 1.0 s this way, and 0.7 to 1.8 s as products of Dask's own arrays.
"""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from uuid import uuid4

import dask
import numpy as np
import xarray as xr
from dask.delayed import Delayed, delayed
from scipy import sparse

from ppl_rom.rom.subspace import passes
from ppl_rom.rom.subspace.linalg import slices
from ppl_rom.rom.subspace.passes import Cluster, Matrices, Pass, Place, SnapshotSide
from ppl_rom.rom.subspace.tiles import Strip, as_slice

FAN_IN = 4  # partial results in one sum


def add_with_dask(
    client: Cluster,
    variables: Mapping[str, xr.Variable],
    strips: Sequence[Strip],
    task: Pass,
    rows: SnapshotSide,
    totals: Matrices,
) -> None:
    """Apply `task` to every block of the snapshot matrix, and add the results to `totals` in place.

    `strips` are the matrix's groups of columns. The work runs on `client`, or else on Dask's own scheduler.
    """
    any_strip = {name: strip for strip in strips for name in strip.live}
    grids = {name: _tile_grid(variables[name], strip) for name, strip in any_strip.items()}
    partials: dict[Hashable, tuple[Place, list[Delayed]]] = {}
    for strip in strips:
        columns = as_slice(strip.columns)
        reducer = partial(_reduce_tile, task.on_cells(columns), strip, [len(total) for total in totals])
        shared = delayed(reducer, name=f"operands-{uuid4().hex}", traverse=False)
        for number, _, part in task.tiles(strip, rows):
            stored = [grids[name][number, strip.number] for name in strip.live]
            result = delayed(partial(_call, part), name="tile", pure=False)(shared, *stored)
            place = task.place(part, columns)
            partials.setdefault(passes.key_of(*place), (place, []))[1].append(result)
    with warnings.catch_warnings():  # operands go in the graph, where they outlive a worker
        warnings.filterwarnings("ignore", "Sending large graph")
        sums = dask.compute(*(_tree_sum(each) for _, each in partials.values()), scheduler=client)
    for (place, _), results in zip(partials.values(), sums, strict=True):
        passes.add_at(totals, place, results)


def _tile_grid(variable: xr.Variable, strip: Strip) -> np.ndarray:
    """Cut a variable into a 2-D grid of Dask's delayed blocks, by range of snapshots and by range of cells.

    `strip` is any one of the variable's groups of columns, since each records where all the cuts are.
    """
    edges = {dim: [0, size] for dim, size in variable.sizes.items()} | strip.row_edges | strip.cell_edges
    sizes = {dim: tuple(np.diff(each).tolist()) for dim, each in edges.items()}
    chunked = variable.chunk(sizes, name=f"draws-{uuid4().hex}").transpose(*strip.row_edges, ...)
    blocks = chunked.data.to_delayed()
    return blocks.reshape(np.prod(blocks.shape[: len(strip.row_edges)]), -1)


def _call(rows: SnapshotSide, reducer: Callable[..., Matrices], *stored: np.ndarray) -> Matrices:
    return reducer(rows._replace(along=slice(None)), stored)


def _reduce_tile(task: Pass, strip: Strip, heights: list, rows: SnapshotSide, stored: Matrices) -> Matrices:
    """Apply `task` to one block of the snapshot matrix, whose raw values are `stored`, on a Dask worker.

    The resulting matrices have `heights` rows, unless a sparse operand uses fewer.
    """
    values = strip.live_values(stored, rows.counted)
    if isinstance(rows.operand, sparse.csr_array):
        heights = [rows.operand.shape[1]]
    count, width = values.shape
    totals = [np.zeros((width, each)).T if task.by_cell else np.zeros((each, count)) for each in heights]
    sums = task.sums(totals)
    sums.add(values, rows, np.arange(width))
    sums.finish()
    return totals


def _tree_sum(results: list[Delayed]) -> Delayed:
    """Add up delayed results `FAN_IN` at a time, so that no one task needs them all."""
    while len(results) > 1:
        results = [delayed(passes.add_results)(*results[some]) for some in slices(len(results), FAN_IN)]
    return results[0]
