"""The draws as a matrix of snapshots, one a row, that is read a tile at a time and never held whole."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from math import prod
from typing import Any

import numpy as np
import xarray as xr
from scipy import sparse

from ppl_rom.results import layout as results_layout
from ppl_rom.results.read import Trajectories, in_memory
from ppl_rom.rom.states import BatchLabels, StateLayout
from ppl_rom.rom.subspace import passes
from ppl_rom.rom.subspace.geometry import Geometry
from ppl_rom.rom.subspace.linalg import panels_of
from ppl_rom.rom.subspace.passes import CellSide, SnapshotSide, Task
from ppl_rom.rom.subspace.tiles import Box, NotMasked, Strip, strips_of, whole_rows

# In values. Smaller draws aren't worth an accelerator, and Dask's threads would each copy larger vectors.
ACCELERATED, LARGEST_PER_THREAD = 2**24, 2**23
# Attributes that aren't a ROM's to keep. The range may have come with the data, and then is two readings.
_NOT_KEPT = (results_layout.ROLE, results_layout.TIME_DIM, "actual_range")


class Snapshots:
    """The N = P x T snapshots X of `draws`, in the working coordinates of `geometry`.

    Row p T + t is trajectory p at time t. Rows that don't count (zero weight, or past the end) read as zero.
    Each product with X is one pass, which `client`'s workers make unless the draws are in this process.
    """

    def __init__(self, draws: Trajectories, client: Any = None) -> None:
        self.draws, self._client = draws, client
        self.weights = draws.snapshot_weights.ravel()
        self._dims = (*draws.batch_dims, draws.time_dim)
        self._first = int(np.argmax(self.weights > 0))
        self._variables = {name: draws.group.variables[name] for name in draws.names}
        self.in_memory = all(map(in_memory, self._variables.values()))
        self.layout = StateLayout([self._template(name) for name in draws.names])
        self.geometry = Geometry()
        self._cuts: dict[bool, list[Strip]] = {}  # by whether tiles may be views
        dtypes = [field.template.dtype for field in self.layout.fields.values()]
        self.precision = max(float(np.finfo(dtype).eps) for dtype in dtypes)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.weights), self.layout.size

    def with_geometry(self, geometry: Geometry) -> "Snapshots":
        """Return the same snapshots in other working coordinates."""
        other = copy(self)
        other.geometry = geometry
        return other

    def mix(self, mixing: np.ndarray | sparse.sparray, zeros: np.ndarray | None = None) -> np.ndarray:
        """mixingᵀ X, for `mixing` (N, m). It is written to `zeros` (m, n), if given."""
        if sparse.issparse(mixing):
            mixing = sparse.csr_array(mixing)
        if zeros is None:
            zeros = np.zeros((mixing.shape[1], self.shape[1]), order="C" if sparse.issparse(mixing) else "F")
        self._sum(passes.mixtures, [zeros], mixing, by_cell=True)
        return zeros

    def variances(self, mean: np.ndarray) -> np.ndarray:
        """(n,): each cell's weighted mean square about `mean`."""
        total, shares = np.zeros((1, self.shape[1])), self.weights[:, None] / self.weights.sum()
        self._sum(passes.squared_deviations, [total], shares, [mean[None]], by_cell=True)
        return total[0]

    def products(self, vectors: np.ndarray) -> np.ndarray:
        """(N, m): each snapshot's inner products with working `vectors` (m, n)."""
        total = np.zeros((len(vectors), self.shape[0]))
        self._sum(passes.products, [total], None, [self.geometry.dual(vectors)])
        return total.T

    def products_and_energies(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`products`, and each snapshot's squared norm, (N,)."""
        totals = [np.zeros((size, self.shape[0])) for size in (len(vectors), 1)]
        kernel = partial(passes.products_and_energies, coupling=self.geometry.coupling)
        self._sum(kernel, totals, None, [self.geometry.dual(vectors)])
        return totals[0].T, totals[1][0]

    def residual_energies(self, coordinates: np.ndarray, blocks: Sequence[np.ndarray]) -> np.ndarray:
        """(N,): the squared norms of X - coordinates Q, where Q is `blocks` one below the other."""
        total = np.zeros((1, self.shape[0]))
        self._sum(
            partial(passes.residual_energies, coupling=self.geometry.coupling), [total], coordinates, blocks
        )
        return total[0]

    def _sum(
        self,
        kernel: Callable,
        totals: Sequence[np.ndarray],
        by_row: Any,
        blocks: Sequence[np.ndarray] = (),
        by_cell: bool = False,
    ) -> None:
        """One pass: add the kernel's results on every tile to `totals`."""
        coupled = self.geometry.coupling is not None and not by_cell
        accelerate = prod(self.shape) >= ACCELERATED and not sparse.issparse(by_row)
        task = Task(kernel, by_cell, coupled, accelerate)
        rows, cells = (
            SnapshotSide(self.weights > 0, by_row),
            CellSide(self.geometry.center, self.geometry.stretch, blocks),
        )
        long_vectors = [*blocks, *totals] if by_cell else blocks
        # With both operands a kernel forms differences, which are as large as its tile.
        strips = self._strips(coupled, may_view=by_row is None or not blocks)
        try:
            if self._uses_dask(sum(each.size for each in long_vectors)):
                from ppl_rom.rom.subspace.cluster import add_with_dask

                add_with_dask(self._client, self._variables, strips, task, rows, cells, totals)
            else:
                self._add_here(strips, task, rows, cells, totals)
        except NotMasked as error:  # the first snapshot's NaN weren't a mask
            raise self._not_finite(error.args[0], self._first) from None
        if not all(np.isfinite(total[:, columns]).all() for total in totals for columns in panels_of(total)):
            raise self._fault()

    def _uses_dask(self, vectors_size: int) -> bool:
        if self._client is not None:
            return not self.in_memory
        if all(variable.chunks is None for variable in self._variables.values()):
            return False
        from dask.base import get_scheduler

        return vectors_size <= LARGEST_PER_THREAD or get_scheduler() is not None

    def _add_here(
        self,
        strips: Sequence[Strip],
        task: Task,
        rows: SnapshotSide,
        cells: CellSide,
        totals: Sequence[np.ndarray],
    ) -> None:
        sums = task.sums(cells, totals)
        for strip in strips:
            for box, part, along in task.tiles(strip, rows):
                sums.add(strip.live_values(self._read(strip, box), part.counted), part, along, strip.columns)
        sums.finish()

    def _strips(self, coupled: bool = False, may_view: bool = False) -> list[Strip]:
        fields = self.layout.fields
        if coupled:
            return [whole_rows(list(fields.values()), self._variables[self.draws.names[0]], self._dims)]
        views = may_view and self.geometry.is_identity
        if views not in self._cuts:
            self._cuts[views] = [
                strip
                for name, variable in self._variables.items()
                for strip in strips_of(
                    fields[name], variable, self._dims, views and self._needs_no_copy(name)
                )
            ]
        return self._cuts[views]

    def _needs_no_copy(self, name: str) -> bool:
        variable = self._variables[name]
        if not in_memory(variable) or self.layout.fields[name].masked or not self.weights.all():
            return False
        values = variable.transpose(*self._dims, ...).values
        return values.dtype == np.float64 and values.flags.c_contiguous

    def _read(self, strip: Strip, box: Box) -> list[np.ndarray]:
        parts = (self._variables[piece.name].isel(box | piece.box) for piece in strip.pieces)
        return [part.load(scheduler=self._client).transpose(*self._dims, ...).values for part in parts]

    def _fault(self) -> ValueError:
        """Why a pass gave a result that isn't finite."""
        for strip in self._strips():
            for box, rows in strip.tiles():
                values = self._read(strip, box)[0].reshape(len(rows), -1)[:, strip.pieces[0].live]
                if (broken := ~np.isfinite(values).all(axis=1) & (self.weights[rows] > 0)).any():
                    return self._not_finite(strip.pieces[0].name, int(rows[np.argmax(broken)]))
        return ValueError("The draws are too large to square in float64. Rescale them.")

    def _template(self, name: str) -> xr.DataArray:
        trajectory, time = divmod(self._first, self.draws.n_times)
        variable = self.draws.group[name]
        labels = [key for key, coord in variable.coords.items() if set(coord.dims) & set(self._dims)]
        labels += [key for key in (*self._dims, results_layout.EXPERIMENT) if key in variable.coords]
        position = {**self.draws.position(trajectory), self.draws.time_dim: time}
        snapshot = (
            variable.drop_vars(set(labels)).isel(position).compute(scheduler=self._client).drop_encoding()
        )
        masked = np.isnan(snapshot.values)
        if masked.all():
            raise self._not_finite(name, self._first)
        dtype = np.float32 if variable.dtype.kind == "f" and variable.dtype.itemsize <= 4 else np.float64
        template = snapshot.copy(data=np.where(masked, np.nan, 0).astype(dtype))
        template.attrs = {key: value for key, value in variable.attrs.items() if key not in _NOT_KEPT}
        return template

    def _not_finite(self, name: str, row: int) -> ValueError:
        return ValueError(
            f"{name!r} is not finite at {self.draws.describe(*divmod(row, self.draws.n_times))}. "
            "NaN may only mark cells that are masked in every snapshot. Did the simulator blow up?"
        )


def averaging_matrix(draws: Trajectories) -> sparse.csc_array:
    """(D T, N): takes snapshots to each experiment's weighted mean at each time."""
    target = (draws.experiment[:, None] * draws.n_times + np.arange(draws.n_times)).ravel()
    weights = draws.snapshot_weights.ravel() * draws.n_experiments
    shape = (draws.n_experiments * draws.n_times, len(target))
    return sparse.csc_array((weights, target, np.arange(len(target) + 1)), shape)


def mean_trajectories(draws: Trajectories, client: Any = None) -> Trajectories:
    """The point estimates (34): one trajectory for each experiment."""
    snapshots = Snapshots(draws, client)
    means = snapshots.mix(averaging_matrix(draws).T)
    count, experiment = draws.n_experiments, results_layout.EXPERIMENT
    dims = (experiment, draws.time_dim)
    batch = BatchLabels(
        dims, (count, draws.n_times), {dim: draws.group[dim] for dim in dims if dim in draws.group.coords}
    )
    group = xr.Dataset(
        {
            name: field.label(field.scatter(means).astype(field.template.dtype), batch)
            for name, field in snapshots.layout.fields.items()
        }
    )
    lengths = draws.lengths[np.unique(draws.experiment, return_index=True)[1]]
    weights = np.full(count, 1 / count)
    return Trajectories(group, draws.names, (experiment,), draws.time_dim, weights, np.arange(count), lengths)
