"""Cutting the snapshot matrix into blocks (tiles), each made of whole chunks of the storage.

A *strip* is a set of columns: a box of one variable's cells. A *tile* is the part of a strip that belongs to
a box of the dimensions that count snapshots.

Two passes over 160 MB in memory need 16 MB more; Dask's arrays need 600 MB, or 140 MB and 30% more time.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

import numpy as np
import xarray as xr

from ppl_rom.internals.of_xarray import in_memory
from ppl_rom.rom.states import Field

# Matrix products want hundreds of rows and thousands of columns at a time. Sizes are numbers of values.
ROWS, WIDTH = 1024, 8192
SMALLEST, USUAL, LARGEST = 2**19, 2**23, 2**25

Box = dict[Hashable, slice]
Edges = dict[Hashable, np.ndarray]  # where each dimension is cut, from 0 to its size
Selector = slice | np.ndarray  # of rows or columns


class NotMasked(Exception):
    """The named variable has a value where the first snapshot has NaN."""


class Strip(NamedTuple):
    """A group of columns of the snapshot matrix, and where its rows are cut into blocks (tiles) to read."""

    live: dict[str, np.ndarray]  # for each variable in it, which cells of `box` aren't masked
    columns: np.ndarray  # of those cells, in the snapshot matrix
    row_edges: Edges
    cell_edges: Edges  # where its variable's cells are cut into strips
    box: Box  # the slices that select its own cells
    number: int  # among the strips of its variable

    def tiles(self) -> Iterator[tuple[Box, np.ndarray]]:
        """Yield each block's slices of the stored variables, and its row numbers in the snapshot matrix."""
        return ((box | self.box, rows) for box, rows in _boxes(self.row_edges))

    def live_values(self, stored: Sequence[np.ndarray], counted: np.ndarray) -> np.ndarray:
        """Join the variables' `stored` values into one matrix (snapshots, cells), without the masked cells.

        Each array has the snapshots' axes in front. In the rows that are `counted`, the masked cells must be
        NaN, or `NotMasked` is raised.
        """
        parts = []
        for (name, live), values in zip(self.live.items(), stored, strict=True):
            values = values.reshape(len(counted), -1)
            if not live.all():
                is_masked = np.isnan(values.compress(~live, axis=1)).all(axis=1)
                if not is_masked[counted].all():
                    raise NotMasked(name)
                values = values.compress(live, axis=1)
            parts.append(values)
        return parts[0] if len(parts) == 1 else np.hstack(parts)


def strips_of(
    field: Field, variable: xr.Variable, row_dims: Sequence[Hashable], views: bool
) -> Iterator[Strip]:
    """Cut one variable into groups of columns of the snapshot matrix, along its storage's chunks.

    `row_dims` are the dims that count snapshots. With `views`, a block that is read takes no memory of its
    own, so it may be larger.
    """
    edges, cell_dims = _chunk_edges(variable), field.template.dims
    name, width = str(field.template.name), field.template.size
    rows = variable.size // width if views else _wanted_rows(variable, row_dims, width)
    _merge(edges, cell_dims, min(WIDTH, USUAL // _volume(edges, row_dims)))
    _merge(edges, row_dims, min(rows, LARGEST // _volume(edges, cell_dims)))
    _merge(edges, cell_dims, width if views else USUAL // _volume(edges, row_dims))

    columns = np.full(width, -1)
    columns[field.live] = np.arange(field.columns.start, field.columns.stop)
    row_edges = {dim: edges[dim] for dim in row_dims}
    cell_edges = {dim: edges[dim] for dim in cell_dims}
    for number, (box, cells) in enumerate(_boxes(cell_edges)):
        live = columns[cells] >= 0
        yield Strip({name: live}, columns[cells[live]], row_edges, cell_edges, box, number)


def whole_rows(fields: Mapping[str, Field], first: xr.Variable, row_dims: Sequence[Hashable]) -> Strip:
    """Make one group of all the snapshot matrix's columns, so that each block read holds whole snapshots.

    Its rows are cut along the `first` variable's chunks, unless a block would then be too large.
    """
    live = {name: ~np.isnan(field.template.values).ravel() for name, field in fields.items()}
    edges, width = _chunk_edges(first), sum(map(len, live.values()))
    if _volume(edges, row_dims) * width > LARGEST:
        edges = {dim: np.arange(size + 1) for dim, size in first.sizes.items()}
    _merge(edges, row_dims, min(_wanted_rows(first, row_dims, width), LARGEST // width))
    columns = np.arange(sum(len(field.live) for field in fields.values()))
    return Strip(live, columns, {dim: edges[dim] for dim in row_dims}, {}, {}, 0)


def _wanted_rows(variable: xr.Variable, row_dims: Sequence[Hashable], width: int) -> int:
    """Choose how many snapshots to read at a time. For draws in memory, the copy stays small beside them."""
    count = prod(variable.sizes[dim] for dim in row_dims)
    return max(min(ROWS, count // 32) if in_memory(variable) else ROWS, SMALLEST // width)


def _chunk_edges(variable: xr.Variable) -> Edges:
    """Find where the storage's chunks meet. Memory and a contiguous file can be cut anywhere."""
    if variable.chunks is not None:
        return {dim: np.unique(np.cumsum([0, *sizes])) for dim, sizes in variable.chunksizes.items()}
    stored = {} if in_memory(variable) else variable.encoding.get("preferred_chunks", {})
    renamed = (size for dim, size in stored.items() if dim not in variable.dims)  # encodings keep old names
    edges = {}
    for dim, size in variable.sizes.items():
        step = stored[dim] if dim in stored else next(renamed, 1)
        edges[dim] = np.append(np.arange(0, size, np.max(step)), size)
    return edges


def _volume(edges: Edges, dims: Sequence[Hashable]) -> int:
    """Count the points along `dims` in the largest block of the grid that is cut at `edges`."""
    return prod(int(np.diff(edges[dim]).max()) for dim in dims)


def _merge(edges: Edges, dims: Sequence[Hashable], most: int) -> None:
    """Drop cuts from `edges` in place, to join neighbouring blocks while they hold at most `most` points.

    Blocks are joined along the last of `dims` first.
    """
    for dim in reversed(dims):
        step = max(1, most // _volume(edges, dims))
        edges[dim] = np.append(edges[dim][:-1:step], edges[dim][-1])


def _boxes(edges: Edges) -> Iterator[tuple[Box, np.ndarray]]:
    """Yield the blocks of the grid cut at `edges`, in C order, as slices and their points' flat indices."""
    for ranges in product(*(pairwise(each.tolist()) for each in edges.values())):
        flat = np.zeros(1, int)
        for (start, stop), each in zip(ranges, edges.values(), strict=True):
            flat = np.add.outer(flat * each[-1], np.arange(start, stop)).ravel()
        yield {dim: slice(*bounds) for dim, bounds in zip(edges, ranges, strict=True)}, flat


def as_slice(indices: np.ndarray) -> Selector:
    """Turn increasing indices into a slice if they are consecutive, since that indexes without a copy."""
    consecutive = len(indices) and indices[-1] - indices[0] + 1 == len(indices)
    return slice(int(indices[0]), int(indices[-1]) + 1) if consecutive else indices
