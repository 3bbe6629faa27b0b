"""What the results say about each experiment's draws: checks, effective number and information gained."""

import numpy as np
import xarray as xr

from ppl_rom.results import layout
from ppl_rom.results.read import Groups, Trajectories, for_draws


def experiment_figures(groups: Groups, draws: Trajectories, *, posterior: bool) -> dict:
    """Return each experiment's sampling diagnostics for a ROM's summary, as a Dataset's variables.

    `weight_ess` is the effective number of weighted draws. For a `posterior`, the results may also give
    `reliable`, `ess`, and `kl` with its standard error: the KL divergence of the posterior from the prior.
    """
    weights = draws.weights * draws.n_experiments
    figures = {"weight_ess": 1 / np.bincount(draws.experiment, weights**2)}
    stats = groups.get("sample_stats", xr.Dataset()) if posterior else xr.Dataset()

    def per_experiment(name: str) -> np.ndarray:
        return np.broadcast_to(for_draws(stats[name], draws.group).values, draws.n_experiments)

    if layout.RELIABLE in stats:
        figures[layout.RELIABLE] = per_experiment(layout.RELIABLE).astype(bool)
    if layout.VERSION in stats.attrs and layout.ESS in stats:
        figures["ess"] = per_experiment(layout.ESS)
    holder = draws.group if layout.LOG_WEIGHTS in draws.group else stats
    if layout.LOG_EVIDENCE in stats and layout.TOTAL_LOG_LIKELIHOOD in holder:
        # KL(posterior ‖ prior) = E[log p(y | x)] - log p(y).
        totals = for_draws(holder[layout.TOTAL_LOG_LIKELIHOOD], draws.group).transpose(*draws.batch_dims)
        log_likelihood = np.where(weights > 0, totals.values.ravel(), 0)
        mean = np.bincount(draws.experiment, weights * log_likelihood)
        variance = np.bincount(draws.experiment, weights * (log_likelihood - mean[draws.experiment]) ** 2)
        figures["kl"] = mean - per_experiment(layout.LOG_EVIDENCE)
        if layout.LOG_EVIDENCE_ERROR in stats:
            ess = np.fmin(figures["weight_ess"], figures.get("ess", np.nan))
            figures["kl_se"] = np.sqrt(variance / ess + per_experiment(layout.LOG_EVIDENCE_ERROR) ** 2)
    labels = draws.group[layout.EXPERIMENT].values if layout.EXPERIMENT in draws.batch_dims else [0]
    known = {name: values for name, values in figures.items() if not np.isnan(values).all()}
    known[layout.EXPERIMENT] = np.asarray(labels)
    return {name: (layout.EXPERIMENT, values) for name, values in known.items()}
