"""The draws as a matrix of snapshots, one a row, that is read a block at a time and never held whole."""

from copy import copy
from math import prod

import numpy as np
import xarray as xr
from scipy import sparse

from ppl_rom.internals.of_xarray import in_memory
from ppl_rom.results.layout import EXPERIMENT, ROLE, TIME_DIM
from ppl_rom.results.read import Trajectories
from ppl_rom.rom.states import BatchLabels, StateLayout
from ppl_rom.rom.subspace import passes
from ppl_rom.rom.subspace.geometry import Geometry
from ppl_rom.rom.subspace.linalg import panels
from ppl_rom.rom.subspace.passes import Cluster, Kernel, Matrices, Pass, RowOperand, SnapshotSide
from ppl_rom.rom.subspace.tiles import Box, NotMasked, Strip, strips_of, whole_rows

# In values. Smaller draws aren't worth an accelerator, and Dask's threads would each copy larger vectors.
ACCELERATED, LARGEST_PER_THREAD = 2**24, 2**23
# Attributes that aren't a ROM's to keep. The range may have come with the data, and then is two readings.
_NOT_KEPT = (ROLE, TIME_DIM, "actual_range")


class Snapshots:
    """The matrix X (N, n) of the draws' N snapshots of n cells, centred and scaled by `geometry`.

    With T times in each trajectory, row p T + t is trajectory p at time t. The columns are the cells that
    aren't masked. Rows that don't count (zero weight, or past the end) read as zero. Each product with X is
    one pass over the draws, which `client`'s workers make unless the draws are in this process.
    """

    def __init__(self, draws: Trajectories, client: Cluster = None) -> None:
        self.draws, self._client = draws, client
        self.weights = draws.snapshot_weights.ravel()
        self._dims = (*draws.batch_dims, draws.time_dim)
        self._first = int(np.argmax(self.weights > 0))
        self._variables = {name: draws.group.variables[name] for name in draws.names}
        self.in_memory = all(map(in_memory, self._variables.values()))
        self.first = {name: self._read_first(name) for name in draws.names}  # the first snapshot that counts
        templates = [_template(each) for each in self.first.values()]
        self.layout = StateLayout(templates)
        self.shape = len(self.weights), self.layout.size
        self.precision = max(float(np.finfo(each.dtype).eps) for each in templates)
        self.geometry = Geometry()

    def with_geometry(self, geometry: Geometry) -> "Snapshots":
        """Return the same snapshots under another centring, scaling and inner product."""
        other = copy(self)
        other.geometry = geometry
        return other

    def mix(self, mixing: np.ndarray | sparse.csr_array, zeros: np.ndarray | None = None) -> np.ndarray:
        """Form m linear combinations (m, n) of the N snapshots, with the coefficients `mixing` (N, m).

        The result is written to the zero-filled array `zeros`, if it is given.
        """
        if zeros is None:
            shape = mixing.shape[1], self.shape[1]
            zeros = np.zeros(shape, order="C" if sparse.issparse(mixing) else "F")
        return self._sum(passes.mixtures, [zeros], mixing)[0]

    def deviations(self, mean: np.ndarray, cell_weights: np.ndarray) -> dict[str, float]:
        """Measure each variable's standard deviation about `mean` (n,), with its cells weighted.

        This is the default scale: divided by its size instead, a temperature in kelvin would hardly seem to
        vary. A constant variable does get its size, so that its rounding errors stay small.
        """
        squares, shares = np.zeros((1, self.shape[1])), self.weights / self.weights.sum()
        self._sum(passes.squared_deviations, [squares], shares[:, None], [mean[None]])
        scales = {}
        for name, field in self.layout.fields.items():
            variances, weights = squares[0, field.columns], cell_weights[field.columns]
            deviation = float(np.average(variances, weights=weights)) ** 0.5
            size = np.abs(mean[field.columns]).max()
            scales[name] = float(deviation if deviation > 100 * self.precision * size else size or 1)
        return scales

    def products(self, vectors: np.ndarray) -> np.ndarray:
        """Compute the N snapshots' inner products (N, m) with `vectors` (m, n) that are scaled like them."""
        totals = [np.zeros((len(vectors), self.shape[0]))]
        return self._sum(passes.products, totals, None, [self.geometry.dual(vectors)])[0].T

    def products_and_energies(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the snapshots' inner products (N, m) with m `vectors`, and their squared norms (N,).

        Both come from one pass over the draws.
        """
        totals = [np.zeros((height, self.shape[0])) for height in (len(vectors), 1)]
        self._sum(passes.products_and_energies, totals, None, [self.geometry.dual(vectors)])
        return totals[0].T, totals[1][0]

    def residual_energies(self, coordinates: np.ndarray, blocks: Matrices) -> np.ndarray:
        """Compute each snapshot's squared distance (N,) from its reconstruction ``coordinates @ basis``.

        The basis vectors are the rows of `blocks`, one block below the other.
        """
        (total,) = self._sum(passes.residuals, [np.zeros((1, self.shape[0]))], coordinates, blocks)
        return total[0]

    def _sum(self, kernel: Kernel, totals: Matrices, by_row: RowOperand, blocks: Matrices = ()) -> Matrices:
        """Read the draws once, add `kernel`'s results on each part of them to `totals`, and return those.

        The kernel's operands are `by_row`, with a row for each snapshot, and `blocks`, with a column for each
        cell. A result that isn't finite raises ValueError.
        """
        by_cell = kernel in (passes.mixtures, passes.squared_deviations)
        geometry = self.geometry._replace(coupling=None) if by_cell else self.geometry
        accelerate = prod(self.shape) >= ACCELERATED and not sparse.issparse(by_row)
        if geometry.coupling is None:
            # With both operands a kernel forms differences, which are as large as its tile.
            strips = self._strips(may_view=geometry.is_identity and (by_row is None or not blocks))
        else:
            first, accelerate = self._variables[self.draws.names[0]], False
            strips = [whole_rows(self.layout.fields, first, self._dims)]
        task = Pass(kernel, by_cell, accelerate, geometry, blocks)
        rows = SnapshotSide(self.weights > 0, by_row)
        try:
            if self._uses_dask([*blocks, *totals] if by_cell else blocks):
                from ppl_rom.rom.subspace.cluster import add_with_dask

                add_with_dask(self._client, self._variables, strips, task, rows, totals)
            else:
                sums = task.sums(totals)
                for strip in strips:
                    for _, box, part in task.tiles(strip, rows):
                        sums.add(strip.live_values(self._read(strip, box), part.counted), part, strip.columns)
                sums.finish()
        except NotMasked as error:  # the first snapshot's NaN weren't a mask
            raise self._not_finite(error.args[0], self._first) from None
        for total in totals:
            for columns in panels(len(total), total.shape[1], total):
                if not np.isfinite(total[:, columns]).all():
                    raise self._fault()
        return totals

    def _uses_dask(self, long_vectors: Matrices) -> bool:
        """Tell whether to read the draws through a Dask graph.

        `long_vectors` are the arrays with a column for each cell that the pass reads or writes. Each of
        Dask's threads would copy them, so large ones count against it.
        """
        if self._client is not None:
            return not self.in_memory
        if all(variable.chunks is None for variable in self._variables.values()):
            return False
        from dask.base import get_scheduler

        return sum(each.size for each in long_vectors) <= LARGEST_PER_THREAD or get_scheduler() is not None

    def _strips(self, may_view: bool) -> list[Strip]:
        """Cut the snapshot matrix into groups of columns, each within one variable.

        `may_view` says that the computation needs no float64 copy of a block, so blocks may be larger.
        """
        strips: list[Strip] = []
        for name, field in self.layout.fields.items():
            variable = self._variables[name]
            views = may_view and in_memory(variable) and not field.masked and bool(self.weights.all())
            if views:
                values = variable.transpose(*self._dims, ...).values
                views = values.dtype == np.float64 and values.flags.c_contiguous
            strips += strips_of(field, variable, self._dims, views)
        return strips

    def _read(self, strip: Strip, box: Box) -> Matrices:
        parts = (self._variables[name].isel(box).load(scheduler=self._client) for name in strip.live)
        return [part.transpose(*self._dims, ...).values for part in parts]

    def _fault(self) -> ValueError:
        """Make the error for a result that isn't finite, naming the snapshot at fault if there is one."""
        for strip in self._strips(may_view=False):
            ((name, live),) = strip.live.items()
            for box, rows in strip.tiles():
                values = self._read(strip, box)[0].reshape(len(rows), -1)[:, live]
                if (broken := ~np.isfinite(values).all(axis=1) & (self.weights[rows] > 0)).any():
                    return self._not_finite(name, int(rows[np.argmax(broken)]))
        return ValueError("The draws are too large to square in float64. Rescale them.")

    def _read_first(self, name: str) -> xr.DataArray:
        """Read a variable's first snapshot of nonzero weight, with the labels of its cells alone."""
        trajectory, time = divmod(self._first, self.draws.n_times)
        variable = self.draws.group[name]
        labels = {key for key, coord in variable.coords.items() if set(coord.dims) & set(self._dims)}
        variable = variable.drop_vars({*labels, *self._dims, EXPERIMENT}, errors="ignore")
        position = {**self.draws.position(trajectory), self.draws.time_dim: time}
        snapshot = variable.isel(position).compute(scheduler=self._client).drop_encoding()
        if np.isnan(snapshot.values).all():
            raise self._not_finite(name, self._first)
        return snapshot

    def _not_finite(self, name: str, row: int) -> ValueError:
        return ValueError(
            f"{name!r} is not finite at {self.draws.describe(*divmod(row, self.draws.n_times))}. "
            "NaN may only mark cells that are masked in every snapshot. Did the simulator blow up? "
            "If the experiment had ended, give the experiments' lengths in a variable 'n_steps', or pass a "
            "list with an array for each experiment."
        )


def _template(snapshot: xr.DataArray) -> xr.DataArray:
    """Keep a snapshot's labels, precision and mask, and leave its values out."""
    dtype = np.float32 if snapshot.dtype.kind == "f" and snapshot.dtype.itemsize <= 4 else np.float64
    masked = np.isnan(snapshot.values)
    template = snapshot.copy(data=np.where(masked, np.nan, 0).astype(dtype))
    template.attrs = {key: value for key, value in snapshot.attrs.items() if key not in _NOT_KEPT}
    return template


def averaging_matrix(draws: Trajectories) -> sparse.csc_array:
    """Make the sparse matrix (D T, N) that averages N snapshots over the draws, by weight.

    It has a row for each of D experiments at each of T times.
    """
    target = np.add.outer(draws.experiment * draws.n_times, np.arange(draws.n_times)).ravel()
    weights = draws.snapshot_weights.ravel() * draws.n_experiments
    shape = (draws.n_experiments * draws.n_times, len(target))
    return sparse.csc_array((weights, target, np.arange(len(target) + 1)), shape)


def experiment_lengths(draws: Trajectories) -> np.ndarray:
    """Give the number of snapshots in a trajectory of each experiment, (experiments,)."""
    return draws.lengths[np.unique(draws.experiment, return_index=True)[1]]


def mean_trajectories(draws: Trajectories, client: Cluster = None) -> Trajectories:
    """Average each experiment's draws into one trajectory: the point estimates of Héas and Herzet's (34)."""
    snapshots = Snapshots(draws, client)
    means = snapshots.mix(averaging_matrix(draws).T)
    count, dims = draws.n_experiments, (EXPERIMENT, draws.time_dim)
    labels = {dim: draws.group[dim] for dim in dims if dim in draws.group.coords}
    batch, group = BatchLabels(dims, (count, draws.n_times), labels), xr.Dataset()
    for name, field in snapshots.layout.fields.items():
        group[name] = field.label(field.scatter(means).astype(field.template.dtype), batch)
    weights, lengths = np.full(count, 1 / count), experiment_lengths(draws)
    return Trajectories(group, draws.names, (EXPERIMENT,), draws.time_dim, weights, np.arange(count), lengths)
