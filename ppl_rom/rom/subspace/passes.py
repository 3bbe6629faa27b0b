"""One pass over the snapshot matrix: a kernel is applied to each block (tile), and the results are added up.

A kernel is a pure function of four things: the centred, scaled values x (r, w) of r snapshots at w cells, the
matching parts of two operands, (r, ·) and (·, w), and the geometry. It returns matrices that have either a
column for each cell, or one for each snapshot. The same kernel runs in NumPy, on an accelerator and on Dask's
workers.
"""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from ppl_rom.rom.subspace.geometry import Geometry
from ppl_rom.rom.subspace.linalg import slices
from ppl_rom.rom.subspace.scratch import release
from ppl_rom.rom.subspace.tiles import WIDTH, Box, Selector, Strip, as_slice

if TYPE_CHECKING:
    from distributed import Client

Cluster: TypeAlias = "Client | None"  # whose workers make the passes
RowOperand: TypeAlias = np.ndarray | sparse.csr_array | None
Matrices = Sequence[np.ndarray]
Kernel = Callable[..., Matrices]
Place = tuple[Selector, Selector]  # the rows and columns of a total that a result is added to


def mixtures(x: np.ndarray, mixing: np.ndarray, *_: object) -> Matrices:
    """Form m linear combinations (m, w) of the snapshots `x` (r, w), with coefficients `mixing` (r, m)."""
    return [(x.T @ mixing).T]  # in the memory order of the total


def squared_deviations(x: np.ndarray, weights: np.ndarray, mean: np.ndarray, _: Geometry) -> Matrices:
    """Sum each cell's weighted squared deviation from `mean` over the snapshots `x` (r, w)."""
    return [weights.T @ (x - mean) ** 2]


def products(x: np.ndarray, _: None, vectors: np.ndarray, __: Geometry) -> Matrices:
    """Give the dot products (m, r) of `vectors` (m, w) with the snapshots `x` (r, w)."""
    return [vectors @ x.T]


def products_and_energies(x: np.ndarray, _: None, vectors: np.ndarray, geometry: Geometry) -> Matrices:
    """Give the dot products (m, r) of `vectors` with the r snapshots `x`, and the latter's squared norms."""
    return [vectors @ x.T, geometry.squared_norms(x)[None]]


def residuals(x: np.ndarray, coordinates: np.ndarray, vectors: np.ndarray, geometry: Geometry) -> Matrices:
    """Give the squared norms (1, r) of what ``coordinates @ vectors`` misses of the r snapshots `x`."""
    return [geometry.squared_norms(x - coordinates @ vectors)[None]]


class SnapshotSide(NamedTuple):
    """The inputs of a pass over the snapshot matrix that have one entry for each of r snapshots."""

    counted: np.ndarray  # (r,): whether each has weight; the others may hold anything, and read as zero
    operand: RowOperand  # (r, ·); the columns of a sparse one are the total's rows
    along: Selector = slice(None)  # the rows or the columns of the totals that their results go to

    def part(self, at: Selector) -> "SnapshotSide":
        return SnapshotSide(self.counted[at], None if self.operand is None else self.operand[at], self.along)


class Pass(NamedTuple):
    """A computation to run on every block of the snapshot matrix: a `kernel` and its inputs for each cell."""

    kernel: Kernel
    by_cell: bool  # whether its results have a column for each cell, and not for each snapshot
    accelerate: bool  # whether the work is worth an accelerator, where there is one
    geometry: Geometry  # if it has a coupling, the kernel needs all cells at once, in NumPy
    blocks: Matrices  # the operand (·, n), one block of rows after another

    def tiles(self, strip: Strip, rows: SnapshotSide) -> Iterator[tuple[int, Box, SnapshotSide]]:
        """Yield the blocks of rows, in the group of columns `strip`, that add something to the totals.

        Each comes as its number, its slices of the stored variables, and its part of `rows`.
        """
        for number, (box, indices) in enumerate(strip.tiles()):
            counted, operand, along = rows.part(as_slice(indices))
            if isinstance(operand, sparse.csr_array):
                if not operand.nnz:
                    continue
                along = as_slice(np.unique(operand.indices))
                operand = operand[:, along]
            elif not self.by_cell:
                along = as_slice(indices)
            if counted.any():
                yield number, box, SnapshotSide(counted, operand, along)

    def place(self, rows: SnapshotSide, columns: Selector) -> Place:
        """Tell where in the totals the results of these snapshots and cells belong."""
        return (rows.along, columns) if self.by_cell else (slice(None), rows.along)

    def on_cells(self, at: Selector) -> "Pass":
        """Restrict the computation to the cells `at`, with the operand's blocks stacked into one matrix."""
        center, stretch = (None if each is None else each[at] for each in self.geometry[:2])
        parts = [block[:, at] for block in self.blocks]
        geometry = Geometry(center, stretch, self.geometry.coupling)
        return self._replace(geometry=geometry, blocks=[np.vstack(parts)] if len(parts) > 1 else parts)

    def apply(self, values: np.ndarray, rows: SnapshotSide) -> Matrices:
        """Centre and scale raw `values` (snapshots, cells), and run the kernel on them.

        `values` must hold all the cells that this pass is restricted to. Snapshots that don't count read as
        zero.
        """
        x = self.geometry.working(values)
        if not rows.counted.all():
            x = x.__array_namespace__().where(rows.counted[:, None], x, 0)
        return self.kernel(x, rows.operand, *self.blocks, self.geometry)

    def sums(self, totals: Matrices) -> "Sums":
        """Make the accumulator that adds this pass's results to `totals`, on an accelerator if worthwhile.

        JAX needs a plug-in for an accelerator, so if none is installed, JAX isn't imported.
        """
        if not (self.accelerate and ("jax" in sys.modules or find_spec("jax_plugins"))):
            return Sums(self, totals)
        from ppl_rom.device import fusable

        return fusable(Sums(self, totals), lambda: DeviceSums(self, totals))


@dataclass
class Sums:
    """Runs `task` on one block of the snapshot matrix after another, and adds the results to `totals`."""

    task: Pass
    totals: Matrices

    def add(self, values: np.ndarray, rows: SnapshotSide, columns: np.ndarray) -> None:
        """Add the results for raw `values` (snapshots, cells), at these `columns` of the snapshot matrix."""
        used: Selector = slice(None)
        if isinstance(rows.operand, sparse.csr_array):  # it may take a few snapshots only
            used = as_slice(np.flatnonzero(np.diff(rows.operand.indptr)))
            rows = rows.part(used)
        for panel in slices(len(columns), WIDTH if self.task.geometry.coupling is None else len(columns)):
            self._add_panel(values[used, panel], rows, as_slice(columns[panel]))
            release(*self.totals, *self.task.blocks)

    def finish(self) -> None:
        """Make sure that `totals` holds the results of every block added. In NumPy it already does."""

    @np.errstate(invalid="ignore", over="ignore")  # the caller names a draw that isn't finite
    def _add_panel(self, values: np.ndarray, rows: SnapshotSide, at: Selector) -> None:
        add_at(self.totals, self.task.place(rows, at), self.task.on_cells(at).apply(values, rows))


@dataclass
class DeviceSums(Sums):
    """Adds up results over blocks of the snapshot matrix on JAX's device, and fetches them at `finish`.

    The operand that has a column for each cell is uploaded once. Products are in float64, which no
    accelerator rounds to TF32. The switch to it covers our own arithmetic alone, since reading a block may
    run the user's program.
    """

    uploaded: dict[Hashable, Pass] = field(default_factory=dict)
    pending: dict[Hashable, tuple[Place, Matrices]] = field(default_factory=dict)

    def _add_panel(self, values: np.ndarray, rows: SnapshotSide, at: Selector) -> None:
        import jax

        with jax.enable_x64(True):
            if (panel := key_of(at)) not in self.uploaded:
                part = self.task.on_cells(at)
                geometry, blocks = jax.device_put((part.geometry, part.blocks))
                self.uploaded[panel] = part._replace(geometry=geometry, blocks=blocks)
            native = values.astype(values.dtype.newbyteorder("="), copy=False)
            stored, operand = jax.device_put((native, rows.operand))
            results = self.uploaded[panel].apply(stored, rows._replace(operand=operand))
            place = self.task.place(rows, at)
            if (key := key_of(*place)) in self.pending:
                # Waiting for the previous sum lets reading run one tile ahead of the device, and no further.
                results = add_results(jax.block_until_ready(self.pending[key][1]), results)
            self.pending[key] = place, results

    def finish(self) -> None:
        for place, results in self.pending.values():
            add_at(self.totals, place, [np.asarray(each) for each in results])
            release(*self.totals)


def add_results(*results: Matrices) -> Matrices:
    """Add up several lists of matrices entry by entry. They are partial sums of the same totals."""
    return [sum(parts[1:], parts[0]) for parts in zip(*results, strict=True)]


def add_at(totals: Matrices, place: Place, results: Matrices) -> None:
    """Add each matrix in `results` to its counterpart in `totals`, at the rows and columns of `place`."""
    rows, columns = place
    if isinstance(rows, np.ndarray) and isinstance(columns, np.ndarray):
        rows = rows[:, None]
    for total, result in zip(totals, results, strict=True):
        total[rows, columns] += result


def key_of(*selectors: Selector) -> Hashable:
    """Make a dictionary key of slices and index arrays, which can't be hashed themselves."""
    return tuple((at.start, at.stop) if isinstance(at, slice) else at.tobytes() for at in selectors)
