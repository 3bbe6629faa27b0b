"""The time axis: whether its steps are even, and the labels of a prediction."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from ppl_rom.results.layout import STEP_TIMES
from ppl_rom.rom.states import Batch

_DAY, _MONTH = np.timedelta64(1, "D"), np.timedelta64(1, "M")


@dataclass(frozen=True)
class Clock:
    dim: str
    times: np.ndarray  # the draws' labels if they are numbers or dates, and otherwise empty

    @classmethod
    def of(cls, times: xr.DataArray) -> "Clock":
        usable = times.name in times.coords and times.dtype.kind in "fiumM"
        return cls(str(times.name), times.values if usable else np.empty(0))

    def ahead(self, batch: Batch, steps: int) -> Batch:
        """`batch` followed by the time axis, which is labelled if the start is one known time."""
        start = batch.coords.get(self.dim)
        if self.dim in batch.dims:
            renamed = f"start_{self.dim}"
            coords = xr.Dataset(coords=batch.coords)
            coords = coords if start is None else coords.rename({self.dim: renamed})
            dims = tuple(renamed if dim == self.dim else dim for dim in batch.dims)
            return Batch(dims, batch.shape, coords.coords).then(self.dim, steps)
        labels = None if start is None or start.ndim else self._after(start.values, steps)
        kept = {name: coord.variable for name, coord in batch.coords.items() if name != STEP_TIMES}
        return replace(batch, coords=kept).then(self.dim, steps, labels)

    def _after(self, start: np.ndarray, steps: int) -> np.ndarray | None:
        """The draws' own labels as far as they go, since xarray aligns on exact values; then even steps."""
        if len(self.times) < 2 or (start.dtype.kind in "mM") != (self.times.dtype.kind in "mM"):
            return None
        at = np.flatnonzero(self.times == start)
        known = self.times[at[0] :][: steps + 1] if len(at) else start[None]
        if len(known) > steps:
            return known[1:]
        if _uneven([self.times]).any():
            return None
        differences, counts = _steps(self.times), np.arange(1, steps + 2 - len(known))
        later = _months_after(self.times, known[-1], counts) if self.times.dtype.kind == "M" else None
        if later is None:
            exact = differences.dtype.kind != "f"
            if exact and (differences != differences[0]).any():
                return None
            later = known[-1] + (differences[0] if exact else differences.mean()) * counts
        return np.concatenate([known[1:], later])


def _months_after(times: np.ndarray, last: np.datetime64, counts: np.ndarray) -> np.ndarray | None:
    """The dates `counts` steps after `last`, if `times` step by calendar months.

    They keep their distance from the month's start, middle or end: whichever `times` keep best.
    """

    def anchor(months: np.ndarray, halves: int) -> np.ndarray:
        first, following = (each.astype("datetime64[s]") for each in (months, months + _MONTH))
        return first + (following - first) * halves // 2

    months, month = times.astype("datetime64[M]"), last.astype("datetime64[M]")
    strides = np.diff(months)
    scatter, halves = min((np.ptp(times - anchor(months, halves)) / _DAY, halves) for halves in (0, 2, 1))
    equal_days = (np.diff(times) == times[1] - times[0]).all()
    if not strides.all() or (strides != strides[0]).any() or (scatter and equal_days):
        return None
    return anchor(month + strides[0] * counts, halves) + (last - anchor(month, halves))


def require_even_steps(dim: Hashable, clocks: Sequence[np.ndarray]) -> None:
    """One linear map stands for one length of time. Calendar months and years count as even."""
    if (uneven := _uneven(clocks)).any():
        at = int(np.argmax(uneven))
        before, after = (np.concatenate([times[part] for times in clocks]) for part in np.s_[:-1, 1:])
        raise ValueError(
            f"DMD needs even, increasing time steps, but {dim!r} goes from {before[at]} to {after[at]}. "
            "Resample or sort it, or use method='pod' or 'galerkin'."
        )


def _steps(times: np.ndarray) -> np.ndarray:
    """The differences of numbers and dates; nothing for other labels."""
    if times.dtype.kind == "O" and hasattr(times[0], "timetuple"):
        return np.diff(times).astype("timedelta64[us]")
    if times.dtype.kind in "fiu":
        return np.diff(times.astype(np.float64 if times.dtype.kind == "f" else np.int64))
    return np.diff(times) if times.dtype.kind in "mM" else np.empty(0)


def _uneven(clocks: Sequence[np.ndarray]) -> np.ndarray:
    steps, times = np.concatenate([_steps(times) for times in clocks]), np.concatenate(clocks)
    if not len(steps):
        return np.empty(0, bool)
    dated = steps.dtype.kind == "m"
    lengths = steps / _DAY if dated else steps
    usual = np.median(lengths)
    slack = 1e-3 * abs(usual)
    if dated and usual >= 28:
        slack = 3.0
    elif times.dtype.kind == "f":
        slack += 2 * float(np.spacing(np.abs(times).max()))
    return ~(np.abs(lengths - usual) <= slack) | (lengths <= 0)
