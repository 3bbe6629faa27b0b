"""The directions of the state in which the posterior is as wide as the prior.

Let P and Q be the covariances of the state under the prior and the posterior, each about its own mean at that
experiment and time, and averaged over both. The solutions of Q v = λ P v are the generalised eigenvectors:
the posterior variance of v · x is λ times its prior variance. The fields P v go with them, x = Σ (v · x) P v.

With few draws, sample eigenvalues scatter far on both sides of the true ones. So half of the draws find the
eigenvectors, and the other half measure their variance ratios.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from ppl_rom.checks import check_counts
from ppl_rom.diagnostics.resampling import draw_batches, jackknife_error
from ppl_rom.results.read import Trajectories, open_groups, read_draws
from ppl_rom.rom.states import NO_BATCH, State
from ppl_rom.rom.subspace.geometry import InnerProduct
from ppl_rom.rom.subspace.recompute import with_omitted
from ppl_rom.rom.subspace.snapshots import Snapshots
from ppl_rom.rom.subspace.subspace import Subspace, span
from ppl_rom.types import FilePath, InferenceData, Model

BATCHES = 20  # of draws: the even ones find directions, and the odd ones measure their variances
DEFAULT_LOSS, DEFAULT_MOST = 0.01, 100
_SPREAD_PER_DIRECTION = 4  # snapshots' degrees of freedom that each direction needs
_LEAST_ESS = 3  # in each half of an experiment's draws


def uninformed_directions(
    idata: InferenceData | FilePath,
    rank: int | None = None,
    *,
    model: Model | None = None,
    var_names: str | Sequence[str] | None = None,
    time_dim: str | None = None,
    scales: Mapping[str, float] | None = None,
    inner_product: InnerProduct = None,
) -> State:
    """Find the patterns of the state about which the data says least, by posterior over prior variance.

    The prior's variation is split into fields, which are ordered from the least informed to the most.

    Args:
        idata: Results with a ``prior`` group, as `sample` gives with ``prior_draws=``.
        rank: How many of the prior's leading directions to look among. By default, those that hold 99% of its
            variance, up to 100.
        model, var_names, time_dim, scales, inner_product: As in `build_rom`.

    Returns:
        States along ``direction``, each at the size of one prior standard deviation, with three coordinates.
        ``variance_ratio`` is the posterior variance of the field's amplitude over the prior's: 1 where the
        data said nothing. ``variance_ratio_se`` is its Monte Carlo error, and ``prior_share`` the field's
        share of the prior's variance.
    """
    check_counts(rank=(1 if rank is None else rank, 1))
    with open_groups(idata) as stored:
        groups = with_omitted(stored, model)
        posterior = _Halves(read_draws(groups, "posterior", var_names, time_dim), "posterior")
        prior = _Halves(read_draws(groups, "prior", posterior.draws.names, time_dim), "prior")
        if prior.draws.n_times != posterior.draws.n_times:
            raise ValueError(
                f"The prior has {prior.draws.n_times} times and the posterior {posterior.draws.n_times}, so "
                "their variances can't be compared. Select the same times of both."
            )
        subspace = span(
            replace(prior.draws, weights=prior.weights(prior.finding)), True, scales, inner_product
        )
        finders = subspace.snapshots
        most = min(rank or DEFAULT_MOST, prior.most_directions, posterior.most_directions)
        vectors, deviations, variance = _leading_spread(subspace, prior, most, 0 if rank else DEFAULT_LOSS)
        whitened = [_amplitudes(each, finders, vectors) / deviations for each in (prior, posterior)]

    found = posterior.departures(whitened[1], posterior.finding)
    turn = np.linalg.eigh(found.T @ found)[1][:, ::-1]
    before, after = (
        each.measured_variances(values @ turn)
        for each, values in zip((prior, posterior), whitened, strict=True)
    )
    left_out = [np.log(variances[1:].clip(np.finfo(float).tiny)) for variances in (before, after)]
    ratio, patterns = after[0] / before[0], turn.T * deviations
    fields = finders.geometry.directions(patterns @ vectors) / np.sqrt(prior.draws.lengths.mean())
    fields *= np.sign(fields[np.arange(len(fields)), np.abs(fields).argmax(axis=1)])[:, None]
    states = finders.layout.unflatten(fields, NO_BATCH.then("direction", len(ratio), np.arange(len(ratio))))
    return states.assign_coords(
        variance_ratio=("direction", ratio),
        variance_ratio_se=("direction", ratio * np.hypot(*map(jackknife_error, left_out))),
        prior_share=("direction", np.square(patterns).sum(axis=1) / variance),
    )


class _Halves:
    """Prior or posterior draws, split in two so that directions aren't measured on the draws that found them.

    The draws are cut into batches. The even batches find directions, and the odd ones measure variances along
    them.
    """

    def __init__(self, draws: Trajectories, name: str) -> None:
        self.draws, self.batches = draws, draw_batches(draws.experiment, BATCHES)
        self.finding = self.batches % 2 == 0
        least = min(self._ess(half).min() for half in (self.finding, ~self.finding))
        if not least >= _LEAST_ESS - 1e-9:
            raise ValueError(
                f"Half of an experiment's {name} draws count for {np.nan_to_num(least):.1f} independent "
                f"ones, and a variance needs {_LEAST_ESS}. Sample more draws, or with more even weights."
            )
        freedom = (self._ess(self.finding) - 1).sum() * draws.lengths.mean()
        self.most_directions = max(1, int(freedom / _SPREAD_PER_DIRECTION))

    def weights(self, chosen: np.ndarray) -> np.ndarray:
        """Return a weight for each draw: zero unless it is `chosen`, and summing to 1 over all experiments.

        Each experiment gets the same total weight.
        """
        draws, weights = self.draws, self.draws.weights * chosen
        totals = np.bincount(draws.experiment, weights) * draws.n_experiments
        return weights / np.where(totals > 0, totals, 1)[draws.experiment]

    def departures(self, values: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """Return the weighted departures of the `chosen` draws' `values` from their experiment's mean path.

        `values` (N, k) has k numbers for each of the N snapshots. The result's Gram matrix is the unbiased
        covariance of the values, summed over time.
        """
        draws, weights = self.draws, self.weights(chosen)
        experiment, weights, count = draws.experiment[chosen], weights[chosen], draws.n_experiments
        rows = values.reshape(len(chosen), -1)[chosen]
        rows -= (sparse.csc_array((weights * count, experiment, np.arange(len(rows) + 1))) @ rows)[experiment]
        unbiased = weights / np.maximum(1 - 1 / self._ess(chosen), 1e-12)[experiment]
        counted = np.arange(draws.n_times) < draws.lengths[chosen, None]
        roots = np.sqrt(unbiased[:, None] * counted)
        return rows.reshape(-1, values.shape[1]) * roots.reshape(-1, 1)

    def measured_variances(self, values: np.ndarray) -> np.ndarray:
        """Estimate the variances of `values` (snapshots, k) from the draws that didn't find the directions.

        The result is (1 + m, k). Row 0 uses all m batches of those draws, and each later row leaves one batch
        out, for a jackknife.
        """
        without = [-1, *np.unique(self.batches[~self.finding])]
        halves = (~self.finding & (self.batches != batch) for batch in without)
        sums = [np.square(self.departures(values, half)).sum(axis=0) for half in halves]
        return np.array(sums) / self.draws.lengths.mean()

    def _ess(self, chosen: np.ndarray) -> np.ndarray:
        """Return Kish's effective sample size of each experiment's `chosen` draws, or NaN without weight."""
        squares = np.bincount(self.draws.experiment, (self.weights(chosen) * self.draws.n_experiments) ** 2)
        return 1 / np.where(squares > 0, squares, np.nan)


def _leading_spread(
    subspace: Subspace, prior: _Halves, most: int, loss: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the prior covariance's leading axes (k, n), the standard deviations along them, and its trace.

    At most `most` axes are kept, or fewer if they miss only the share `loss` of the variance. `subspace` is
    that of the prior draws themselves, so it must also hold the path of their mean over time.
    """

    def spread(subspace: Subspace) -> tuple[np.ndarray, np.ndarray, float]:
        rows = prior.departures(subspace.coordinates, prior.finding)
        variances, axes = np.linalg.eigh(rows.T @ rows)
        return variances[::-1], axes.T[::-1], variances.sum() + subspace.outside_energy

    def wanted(subspace: Subspace) -> int:
        variances, _, total = spread(subspace)
        smallest = variances[: min(most, len(variances))][-1]
        needed = np.count_nonzero(subspace.singular_values**2 > smallest / 2)
        enough = np.count_nonzero(subspace.discarded() > loss * total)
        return min(int(needed), int(enough), 4 * most)

    subspace = subspace.resolve(wanted, min(most, 30))
    variances, axes, total = spread(subspace)
    real = np.count_nonzero(variances > max(subspace.noise_floor**2, 1e-13 * variances[0]))
    if not real:
        raise ValueError("The prior's draws are all the same, so there is nothing that data could inform.")
    count = min(most, real, 1 + np.count_nonzero(total - np.cumsum(variances) > loss * total))
    return subspace.lift(axes[:count]), np.sqrt(variances[:count]), total


def _amplitudes(halves: _Halves, finders: Snapshots, vectors: np.ndarray) -> np.ndarray:
    """Return the inner products (N, k) of all N snapshots of the draws in `halves` with k `vectors`.

    The vectors have the cell order and the inner product of `finders`, the prior snapshots that they came
    from. The draws are rearranged to match.
    """
    group: Any = halves.draws.group
    fields = finders.layout.fields
    for field in fields.values():  # the cells in the finders' order
        group = field.aligned(group)
    for name, field in fields.items():
        if set(field.template.dims) <= set(group[name].dims):
            order = iter(field.template.dims)
            dims = [next(order) if dim in field.template.dims else dim for dim in group[name].dims]
            group = group.assign({name: group[name].transpose(*dims)})
    snapshots = Snapshots(replace(halves.draws, group=group))
    if not all(
        np.array_equal(field.template, snapshots.layout.fields[name].template, equal_nan=True)
        for name, field in fields.items()
    ):
        raise ValueError("The prior's and the posterior's states differ in their shapes or masks.")
    return snapshots.with_geometry(finders.geometry).products(vectors)
