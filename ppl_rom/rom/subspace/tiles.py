"""Cutting the snapshot matrix into tiles, each made of whole chunks of the storage.

A tile is a box of the dims that count snapshots, crossed with a strip: a box of one variable's cells.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from math import prod

import numpy as np
import xarray as xr

from ppl_rom.results.read import in_memory
from ppl_rom.rom.states import Field

# Matrix products want hundreds of rows and thousands of columns at a time. Sizes are numbers of values.
ROWS, WIDTH = 1024, 8192
SMALLEST, USUAL, LARGEST = 2**19, 2**23, 2**25

Box = dict[Hashable, slice]
Edges = dict[Hashable, np.ndarray]  # along each dim, from 0 to its size


class NotMasked(Exception):
    """The named variable has a value where the first snapshot has NaN."""


@dataclass(frozen=True)
class Piece:
    """A box of one variable's cells."""

    name: str
    box: Box
    live: np.ndarray  # for each cell of the box, whether it isn't masked

    @classmethod
    def of(cls, field: Field, box: Box) -> "Piece":
        return cls(str(field.template.name), box, ~np.isnan(field.template.variable.isel(box).values).ravel())


@dataclass(frozen=True)
class Strip:
    """Some columns of the snapshot matrix, and where they are cut into tiles."""

    pieces: tuple[Piece, ...]
    columns: np.ndarray  # of the pieces' live cells
    row_edges: Edges

    def tiles(self) -> Iterator[tuple[Box, np.ndarray]]:
        """Each tile's box of snapshots, and their rows."""
        return _boxes(self.row_edges)

    def live_values(self, stored: Sequence[np.ndarray], counted: np.ndarray) -> np.ndarray:
        """A tile (r, w), from each piece's values with the snapshots' dims in front."""
        parts = []
        for piece, values in zip(self.pieces, stored, strict=True):
            values = values.reshape(len(counted), -1)
            if not piece.live.all():
                if not np.isnan(values.compress(~piece.live, axis=1)).all(axis=1)[counted].all():
                    raise NotMasked(piece.name)
                values = values.compress(piece.live, axis=1)
            parts.append(values)
        return parts[0] if len(parts) == 1 else np.hstack(parts)


def strips_of(field: Field, variable: xr.Variable, row_dims: Sequence[Hashable], views: bool) -> list[Strip]:
    """One variable's strips. `views` says that a tile takes no memory, so it may be larger."""
    edges, cell_dims = _chunk_edges(variable), field.template.dims
    count, width = prod(variable.sizes[dim] for dim in row_dims), field.template.size
    chunk_rows = _volume(edges, row_dims)
    rows = count if views else _wanted_rows(variable, row_dims, width)
    _merge(edges, cell_dims, min(WIDTH, USUAL // chunk_rows))
    _merge(edges, row_dims, min(rows, LARGEST // _volume(edges, cell_dims)))
    _merge(edges, cell_dims, width if views else USUAL // _volume(edges, row_dims))

    columns, row_edges = np.full(width, -1), {dim: edges[dim] for dim in row_dims}
    columns[field.live] = np.arange(field.columns.start, field.columns.stop)
    pieces = ((Piece.of(field, box), cells) for box, cells in _boxes({dim: edges[dim] for dim in cell_dims}))
    return [Strip((piece,), columns[cells][piece.live], row_edges) for piece, cells in pieces]


def whole_rows(fields: Sequence[Field], first: xr.Variable, row_dims: Sequence[Hashable]) -> Strip:
    """All cells in one strip. It follows the `first` variable's chunks, unless a row of them is too large."""
    edges, width = _chunk_edges(first), sum(field.template.size for field in fields)
    if _volume(edges, row_dims) * width > LARGEST:
        edges = {dim: np.arange(size + 1) for dim, size in first.sizes.items()}
    _merge(edges, row_dims, min(_wanted_rows(first, row_dims, width), LARGEST // width))
    pieces = tuple(Piece.of(field, {}) for field in fields)
    return Strip(pieces, np.arange(fields[-1].columns.stop), {dim: edges[dim] for dim in row_dims})


def _wanted_rows(variable: xr.Variable, row_dims: Sequence[Hashable], width: int) -> int:
    """A copy of draws that are in memory stays small beside them."""
    count = prod(variable.sizes[dim] for dim in row_dims)
    return max(min(ROWS, count // 32) if in_memory(variable) else ROWS, SMALLEST // width)


def _chunk_edges(variable: xr.Variable) -> Edges:
    """Where the storage's chunks meet. Memory and a contiguous file can be cut anywhere."""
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
    """That of the largest box."""
    return prod(int(np.diff(edges[dim]).max()) for dim in dims)


def _merge(edges: Edges, dims: Sequence[Hashable], most: int) -> None:
    """Join neighbouring boxes, along the last of `dims` first, while they hold at most `most` points."""
    for dim in reversed(dims):
        step = max(1, most // _volume(edges, dims))
        edges[dim] = np.append(edges[dim][:-1:step], edges[dim][-1])


def _boxes(edges: Mapping[Hashable, np.ndarray]) -> Iterator[tuple[Box, np.ndarray]]:
    """The boxes of a grid, each with the flat indices of its points."""
    for ranges in product(*(pairwise(each.tolist()) for each in edges.values())):
        flat = np.zeros(1, int)
        for (start, stop), each in zip(ranges, edges.values(), strict=True):
            flat = (flat[:, None] * each[-1] + np.arange(start, stop)).ravel()
        yield {dim: slice(*bounds) for dim, bounds in zip(edges, ranges, strict=True)}, flat


def as_slice(indices: np.ndarray) -> slice | np.ndarray:
    """Increasing indices as a slice where they are consecutive, since that indexes without a copy."""
    consecutive = len(indices) and indices[-1] - indices[0] + 1 == len(indices)
    return slice(int(indices[0]), int(indices[-1]) + 1) if consecutive else indices
