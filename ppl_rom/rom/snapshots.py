"""The draws as a re-iterable stream of chunks: a matrix of snapshots, one a row, that is never held whole."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import product
from math import prod

import numpy as np
import xarray as xr
from scipy import sparse

from ppl_rom.results import layout as results_layout
from ppl_rom.results.read import Draws
from ppl_rom.rom.geometry import Geometry
from ppl_rom.rom.states import Batch, Field, StateLayout

# Matrix products want a few hundred rows at a time. Copies stay within these sizes, in float64 values.
CHUNK_ROWS, SMALLEST_CHUNK, LARGEST_CHUNK = 256, 2**19, 2**25
_BOOKKEEPING = (results_layout.ROLE, results_layout.TIME_DIM)


class Snapshots:
    """The N = P x T snapshots of `draws`, in the working coordinates of `geometry`.

    Row p T + t is trajectory p at time t. Rows that don't count (zero weight, or past the end) read as zero.
    """

    def __init__(self, draws: Draws) -> None:
        self.draws = draws
        self.weights = draws.snapshot_weights.ravel()
        self._dims = (*draws.batch_dims, draws.time_dim)
        self._first = int(np.argmax(self.weights > 0))
        self.layout = StateLayout([self._template(name) for name in draws.names])
        self.geometry = Geometry()
        self._masks_checked = False
        dtypes = [field.template.dtype for field in self.layout.fields.values()]
        self.precision = max(float(np.finfo(dtype).eps) for dtype in dtypes)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.weights), self.layout.size

    def __iter__(self) -> Iterator[tuple[slice, np.ndarray]]:
        """(rows, chunk): float64 chunks of shape (rows, n), which must not be written to."""
        for rows, index in _blocks(self._dims, (*self.draws.batch_shape, self.draws.n_times), self._rows()):
            counted = self.weights[rows] > 0
            parts = [self._live_cells(field, index, counted) for field in self.layout.fields.values()]
            if self._needs_no_copy(parts[0]) and counted.all():
                yield rows, parts[0]
                continue
            chunk = np.concatenate(parts, axis=1, dtype=np.float64)
            self.geometry.to_working(chunk)
            chunk[~counted] = 0
            yield rows, chunk
        self._masks_checked = True

    def combine(self, mixing: sparse.csc_array) -> np.ndarray:
        """`mixing` @ snapshots, for a sparse (M, N) matrix such as one that takes means."""
        sums = np.zeros((mixing.shape[0], self.layout.size))
        for rows, chunk in self:
            part = mixing[:, rows].tocsr()
            touched = np.flatnonzero(np.diff(part.indptr))
            sums[touched] += part[touched] @ chunk
        self.require_finite(sums)
        return sums

    def require_finite(self, result: np.ndarray) -> None:
        """If `result`, which was computed from every snapshot, isn't finite, name the draw at fault."""
        if np.isfinite(result).all():
            return
        for rows, index in _blocks(self._dims, (*self.draws.batch_shape, self.draws.n_times), CHUNK_ROWS):
            for name, field in self.layout.fields.items():
                broken = ~np.isfinite(field.gather(self._read(name, index))).all(axis=1)
                if (broken := broken & (self.weights[rows] > 0)).any():
                    raise self._not_finite(name, rows.start + int(np.argmax(broken)))
        raise ValueError("The draws are too large to square in float64. Rescale them.")

    @cached_property
    def _in_memory(self) -> bool:
        name, corner = self.draws.names[0], dict.fromkeys(self._dims, slice(1))
        return np.may_share_memory(self._read(name, corner), self._read(name, corner))

    def _rows(self) -> int:
        count, width = self.shape
        if (
            self._in_memory
            and self._needs_no_copy(self._read(self.draws.names[0], {}))
            and self.weights.all()
        ):
            return count
        size = np.clip(min(CHUNK_ROWS, count // 32) * width, SMALLEST_CHUNK, LARGEST_CHUNK)
        return max(1, int(size) // width)

    def _needs_no_copy(self, values: np.ndarray) -> bool:
        first, *others = self.layout.fields.values()
        plain = values.dtype == np.float64 and values.flags.c_contiguous
        return plain and not others and not first.masked and self.geometry.is_identity

    def _read(self, name: str, index: dict[Hashable, slice]) -> np.ndarray:
        return self.draws.group.variables[name].isel(index).load().transpose(*self._dims, ...).values

    def _live_cells(self, field: Field, index: dict[Hashable, slice], counted: np.ndarray) -> np.ndarray:
        name = str(field.template.name)
        values = self._read(name, index).reshape(len(counted), -1)
        if field.masked and not self._masks_checked:
            hidden = values.compress(np.isnan(field.template.values).ravel(), axis=1)
            if (~np.isnan(hidden).all(axis=1) & counted).any():  # the first snapshot's NaN weren't a mask
                raise self._not_finite(name, self._first)
        return field.gather(values)

    def _template(self, name: str) -> xr.DataArray:
        trajectory, time = divmod(self._first, self.draws.n_times)
        variable = self.draws.group[name]
        labels = [key for key, coord in variable.coords.items() if set(coord.dims) & set(self._dims)]
        labels += [key for key in (*self._dims, results_layout.EXPERIMENT) if key in variable.coords]
        position = {**self.draws.position(trajectory), self.draws.time_dim: time}
        snapshot = variable.drop_vars(set(labels)).isel(position).compute().drop_encoding()
        masked = np.isnan(snapshot.values)
        if masked.all():
            raise self._not_finite(name, self._first)
        dtype = np.float32 if variable.dtype.kind == "f" and variable.dtype.itemsize <= 4 else np.float64
        template = snapshot.copy(data=np.where(masked, np.nan, 0).astype(dtype))
        template.attrs = {key: value for key, value in variable.attrs.items() if key not in _BOOKKEEPING}
        return template

    def _not_finite(self, name: str, row: int) -> ValueError:
        return ValueError(
            f"{name!r} is not finite at {self.draws.describe(*divmod(row, self.draws.n_times))}. "
            "NaN may only mark cells that are masked in every snapshot. Did the simulator blow up?"
        )


def _blocks(
    dims: Sequence[Hashable], shape: Sequence[int], most: int
) -> Iterator[tuple[slice, dict[Hashable, slice]]]:
    """Cut a C-ordered grid into boxes of at most `most` consecutive points: (flat range, index)."""
    axis = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= most)
    inner = prod(shape[axis + 1 :])
    step, start = most // inner, 0
    for *outer, at in product(*map(range, shape[:axis]), range(0, shape[axis], step)):
        stop = start + min(step, shape[axis] - at) * inner
        index = [*(slice(i, i + 1) for i in outer), slice(at, at + step)]
        yield slice(start, stop), dict(zip(dims, index, strict=False))
        start = stop


def averaging_matrix(draws: Draws) -> sparse.csc_array:
    """(D T, N): takes snapshots to each experiment's weighted mean at each time."""
    target = (draws.experiment[:, None] * draws.n_times + np.arange(draws.n_times)).ravel()
    weights = draws.snapshot_weights.ravel() * draws.n_experiments
    shape = (draws.n_experiments * draws.n_times, len(target))
    return sparse.csc_array((weights, target, np.arange(len(target) + 1)), shape)


def mean_trajectories(draws: Draws) -> Draws:
    """The point estimates (34): one trajectory for each experiment."""
    snapshots = Snapshots(draws)
    means = snapshots.combine(averaging_matrix(draws))
    count, experiment = draws.n_experiments, results_layout.EXPERIMENT
    dims = (experiment, draws.time_dim)
    batch = Batch(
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
    return Draws(group, draws.names, (experiment,), draws.time_dim, weights, np.arange(count), lengths)
