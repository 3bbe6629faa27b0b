"""One pass over the snapshots: a kernel mapped over tiles, and the sum of what it returns.

A kernel is a pure function `(xp, x, by_row, by_cell)` of an array namespace, a panel of a tile in working
coordinates (r, w), and the matching parts of two operands, (r, ·) and (·, w). It returns a tuple of matrices
that have either a column for each cell, or one for each row. The same kernel runs here, on an accelerator and
on Dask's workers.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import numpy as np
from scipy import sparse

from ppl_rom.rom.subspace.scratch import release
from ppl_rom.rom.subspace.tiles import WIDTH, Box, Strip, as_slice

Index = slice | np.ndarray
Place = tuple[Index, Index]  # in a total


def mixtures(xp: Any, x: Any, mixing: Any, _: None) -> tuple:
    return ((x.T @ mixing).T,)  # in the memory order of the total


def squared_deviations(xp: Any, x: Any, weights: Any, mean: Any) -> tuple:
    return (weights.T @ xp.square(x - mean),)


def products(xp: Any, x: Any, _: None, vectors: Any) -> tuple:
    return (vectors @ x.T,)


def products_and_energies(xp: Any, x: Any, _: None, vectors: Any, coupling: Any = None) -> tuple:
    return vectors @ x.T, _energies(xp, x, coupling)


def residual_energies(xp: Any, x: Any, coordinates: Any, vectors: Any, coupling: Any = None) -> tuple:
    return (_energies(xp, x - coordinates @ vectors, coupling),)


def _energies(xp: Any, x: Any, coupling: Any) -> Any:
    return xp.vecdot(x, x if coupling is None else x @ coupling)[None]


@dataclass(frozen=True)
class SnapshotSide:
    """What a pass knows of each snapshot."""

    counted: np.ndarray  # (N,); the others may hold anything, and read as zero
    operand: Any  # (N, ·), or None. A sparse one is a mixing, whose columns are the total's rows.

    def part(self, at: Index) -> "SnapshotSide":
        return SnapshotSide(self.counted[at], None if self.operand is None else self.operand[at])


@dataclass(frozen=True)
class CellSide:
    """What a pass knows of each cell."""

    center: np.ndarray | None
    stretch: np.ndarray | None
    blocks: Sequence[np.ndarray]  # the operand (·, n), one block of rows after another

    def part(self, at: Index) -> "CellSide":
        center, stretch = (None if each is None else each[at] for each in (self.center, self.stretch))
        parts = [block[:, at] for block in self.blocks]
        return CellSide(center, stretch, [np.vstack(parts)] if len(parts) > 1 else parts)


@dataclass(frozen=True)
class Task:
    """A kernel, and how it may be run."""

    kernel: Callable[..., tuple]
    by_cell: bool  # whether its results have a column for each cell
    whole_rows: bool  # whether it needs all cells at once, in NumPy
    accelerate: bool  # whether the work is worth an accelerator, where there is one

    def tiles(self, strip: Strip, rows: SnapshotSide) -> Iterator[tuple[Box, SnapshotSide, Index]]:
        """The tiles that matter: each one's box and rows, and where along the totals its results go."""
        for box, indices in strip.tiles():
            part, along = rows.part(as_slice(indices)), slice(None) if self.by_cell else as_slice(indices)
            if sparse.issparse(part.operand):
                if not part.operand.nnz:
                    continue
                along = as_slice(np.unique(part.operand.indices))
                part = replace(part, operand=part.operand[:, along])
            if part.counted.any():
                yield box, part, along

    def place(self, along: Index, columns: Index) -> Place:
        return (along, columns) if self.by_cell else (slice(None), along)

    def sums(self, cells: CellSide, totals: Sequence[np.ndarray]) -> "Sums":
        on_device = self.accelerate and not self.whole_rows and has_accelerator()
        return (DeviceSums if on_device else Sums)(self, cells, totals)


def has_accelerator() -> bool:
    """JAX reaches one only through a plug-in, so without any it isn't worth importing."""
    if "jax" not in sys.modules and find_spec("jax_plugins") is None:
        return False
    from ppl_rom.device import on_accelerator

    return on_accelerator()


class Sums:
    """Adds each tile's results to `totals`."""

    def __init__(self, task: Task, cells: CellSide, totals: Sequence[np.ndarray]) -> None:
        self._task, self._cells, self._totals = task, cells, totals

    def add(self, values: np.ndarray, rows: SnapshotSide, along: Index, columns: np.ndarray) -> None:
        """A tile of stored `values` (r, w). Its results go to the totals' rows or columns `along`."""
        used: Index = slice(None)
        if sparse.issparse(rows.operand):  # it may take a few snapshots only
            used = as_slice(np.flatnonzero(np.diff(rows.operand.indptr)))
            rows = rows.part(used)
        step = len(columns) if self._task.whole_rows else WIDTH
        for start in range(0, len(columns), step):
            at = as_slice(columns[start : start + step])
            self._add_panel(values[used, start : start + step], rows, at, self._task.place(along, at))
            release(*self._totals, *self._cells.blocks)

    def finish(self) -> None:
        """After this the totals hold every tile's results."""

    def _add_panel(self, values: np.ndarray, rows: SnapshotSide, at: Index, place: Place) -> None:
        with np.errstate(invalid="ignore", over="ignore"):  # the caller names a draw that isn't finite
            add_at(self._totals, place, self._results(np, values, rows, self._cells.part(at)))

    def _results(self, xp: Any, values: Any, rows: SnapshotSide, cells: CellSide) -> tuple:
        if cells.center is None and cells.stretch is None:
            x = xp.asarray(values, dtype=xp.float64)
        else:
            x = xp.array(values, dtype=xp.float64)
            if cells.center is not None:
                x -= cells.center
            if cells.stretch is not None:
                x *= cells.stretch
        if not rows.counted.all():
            x = xp.where(rows.counted[:, None], x, 0)
        return self._task.kernel(xp, x, rows.operand, cells.blocks[0] if cells.blocks else None)


class DeviceSums(Sums):
    """The same on JAX's device, which keeps the cells' operand and the sums until `finish`.

    Products are in float64, which no accelerator rounds to TF32. The switch to it covers our own arithmetic
    alone, since reading a tile may run the user's program.
    """

    def __init__(self, task: Task, cells: CellSide, totals: Sequence[np.ndarray]) -> None:
        super().__init__(task, cells, totals)
        self._uploaded: dict[Any, CellSide] = {}
        self._sums: dict[Any, tuple[Place, tuple]] = {}

    def _add_panel(self, values: np.ndarray, rows: SnapshotSide, at: Index, place: Place) -> None:
        import jax
        import jax.numpy as jnp

        with jax.enable_x64(True):
            if (panel := key_of(at)) not in self._uploaded:
                self._uploaded[panel] = CellSide(*jax.device_put(list(vars(self._cells.part(at)).values())))
            stored = jnp.asarray(values.astype(values.dtype.newbyteorder("="), copy=False))
            rows = replace(rows, operand=jax.device_put(rows.operand))
            results = self._results(jnp, stored, rows, self._uploaded[panel])
            if (key := key_of(*place)) in self._sums:
                # Waiting for the previous sum lets reading run one tile ahead of the device, and no further.
                results = tuple(map(jnp.add, jax.block_until_ready(self._sums[key][1]), results))
            self._sums[key] = place, results

    def finish(self) -> None:
        for place, results in self._sums.values():
            add_at(self._totals, place, [np.asarray(each) for each in results])
            release(*self._totals)


def add_at(totals: Sequence[np.ndarray], place: Place, results: Sequence[np.ndarray]) -> None:
    first, second = place
    index = (
        np.ix_(first, second) if isinstance(first, np.ndarray) and isinstance(second, np.ndarray) else place
    )
    for total, result in zip(totals, results, strict=True):
        total[index] += result


def key_of(*indices: Index) -> tuple:
    return tuple((at.start, at.stop) if isinstance(at, slice) else at.tobytes() for at in indices)
