"""Draws from independent filters, each weighted by its evidence, and what they are worth."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ppl_rom.diagnostics import weights
from ppl_rom.samplers.particles.runs import Filters, Runs, unpack


@dataclass(frozen=True)
class FilterPool:
    """The weights remove the bias of a filter's finite size, as the number of filters grows."""

    filters: Filters
    runs: Runs
    log_weights: np.ndarray  # (filters,), whose mean weight is the evidence
    count: int  # of the draws

    @property
    def alive(self) -> bool:
        return bool(np.isfinite(self.log_weights).any())

    @property
    def log_evidence(self) -> float:
        return float(weights.log_mean_weight(self.log_weights))

    @property
    def weight_ess(self) -> float:
        return float(weights.weight_ess(self.log_weights)) if self.alive else 0.0

    @property
    def error(self) -> float:
        """The standard error of `log_evidence`. Where one filter has all the weight, it is far too small."""
        if not self.alive:
            return np.inf
        rounding = self.runs.rounding[self.log_weights.argmax()]
        return float(np.hypot(weights.log_mean_error(self.log_weights), rounding))

    @cached_property
    def _chosen(self) -> tuple[np.ndarray, np.ndarray]:
        """Each draw's filter, and its path there. Draws of one filter stay side by side."""
        each = self.runs.paths.shape[1]
        return np.divmod(weights.resample(self.filters.rng, self.log_weights.repeat(each), self.count), each)

    @cached_property
    def draws(self) -> np.ndarray:
        return self.runs.paths[self._chosen]

    @cached_property
    def ess(self) -> float:
        """The worst for any coordinate's mean or spread, from how the filters differ in them.

        Only the filters are independent, so copies and shared ancestors count against it. It errs low.
        """
        if not self.alive:
            return 0.0
        path = unpack(self.filters.space, self.draws)
        values = np.hstack([path.theta, path.first, path.states.reshape(self.count, -1)])
        _, starts, sizes = np.unique(self._chosen[0], return_index=True, return_counts=True)
        if len(sizes) == 1:
            return 1.0
        values = values - values.mean(axis=0, dtype=np.float64)
        return min(_grouped_ess(part, starts, sizes) for part in (values, abs(values)))


def _grouped_ess(values: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> float:
    """By the jackknife over independent runs of rows. Constant columns are left out."""
    values = (values - values.mean(axis=0))[:, values.min(axis=0) < values.max(axis=0)]
    shifts = np.add.reduceat(values, starts) / (len(values) - sizes)[:, None]
    variance = np.square(shifts).sum(axis=0) * (1 - 1 / len(sizes))
    with np.errstate(divide="ignore"):
        return float((np.square(values).mean(axis=0) / variance).min(initial=len(values)))
