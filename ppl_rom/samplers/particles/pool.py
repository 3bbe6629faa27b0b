"""Pool the draws of independent particle filters by their evidence, and measure the pool's error."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ppl_rom.diagnostics import weights
from ppl_rom.samplers.particles.runs import Filters, Runs, unpack


@dataclass(frozen=True)
class FilterPool:
    """Independent filters, each weighted by its evidence, and equally weighted paths drawn from them.

    As the number of filters grows, the weights remove the bias that comes from a filter's finite size.
    """

    filters: Filters
    runs: Runs
    log_weights: np.ndarray  # (filters,), whose mean weight is the evidence
    count: int  # of the draws

    @property
    def alive(self) -> bool:
        """True if any filter has kept a particle of some weight."""
        return bool(np.isfinite(self.log_weights).any())

    @property
    def log_evidence(self) -> float:
        """The log of the filters' mean weight, which estimates log p(data)."""
        return float(weights.log_mean_weight(self.log_weights))

    @property
    def weight_ess(self) -> float:
        """The effective number of filters."""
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
        """Resample paths by their filters' weights, and return each draw's filter and its path's index there.

        Draws from one filter stay side by side.
        """
        each = self.runs.paths.shape[1]
        return np.divmod(weights.resample(self.filters.rng, self.log_weights.repeat(each), self.count), each)

    @cached_property
    def draws(self) -> np.ndarray:
        """The resampled, equally weighted paths ``(count, size)``, which `unpack` splits into their parts."""
        return self.runs.paths[self._chosen]

    @cached_property
    def ess(self) -> float:
        """The least effective sample size of any coordinate's mean or spread, by a jackknife over filters.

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
        return min(_least_ess(part, starts, sizes) for part in (values, abs(values)))


def jackknife_ess(sums: np.ndarray, shares: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The ESS ``(columns,)`` of weighted means, by leaving out one independent group of draws at a time.

    Args:
        sums: ``(groups, columns)``, each group's sum of weight times deviation from the mean.
        shares: ``(groups,)``, each group's total weight. They add up to one.
        variance: ``(columns,)``, of all the draws.
    """
    shifts = sums / (1 - shares)[:, None]
    error = np.square(shifts).sum(axis=0) * (1 - 1 / len(shares))
    return np.divide(variance, error, out=np.full_like(error, np.inf), where=error > 0)


def _least_ess(values: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> float:
    """The least jackknife effective sample size of the means of those columns of `values` that vary.

    The independent groups are runs of rows, which begin at `starts` and have the lengths `sizes`.
    """
    count, varies = len(values), values.min(axis=0) < values.max(axis=0)
    deviations = (values - values.mean(axis=0))[:, varies]
    sums, variance = np.add.reduceat(deviations, starts) / count, np.square(deviations).mean(axis=0)
    return float(jackknife_ess(sums, sizes / count, variance).min(initial=count))
