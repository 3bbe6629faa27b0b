"""Knowing the model of a format 1 store by its results, since its fingerprint can't be made again."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import xarray as xr
from scipy.stats import rankdata

from ppl_rom.diagnostics.chains import worst_ess
from ppl_rom.results import layout
from ppl_rom.results.labels import variable_name
from ppl_rom.results.read import Groups
from ppl_rom.results.replay import LOG_LIKELIHOOD, LOG_PRIOR, Replay, reproduces
from ppl_rom.results.write import Arrays, ExperimentResults
from ppl_rom.samplers.experiment import Experiment, draws_per_slice
from ppl_rom.sampling.plan import Plan

_REPLAYED = 32  # draws of each experiment
_SAMPLED = 4  # experiments: two values of a parameter can give any one of them the same evidence
_SIGMAS = 6  # there may be thousands of comparisons, and standard errors are themselves estimates
_finite = partial(np.nan_to_num, posinf=0, neginf=0)


def stored_difference(
    plan: Plan, sample: Callable[[list[int]], Mapping[int, ExperimentResults]], stored: Mapping[int, Groups]
) -> str | None:
    """What shows that another model made the `stored` experiments, in words. `sample` does some again."""
    request, experiments = plan.request, plan.experiments
    computed = [site.name for site in experiments[0].program.sites_of("deterministic")]
    replay = Replay(request.model, request.data.others, [*computed, LOG_LIKELIHOOD])
    for index, groups in stored.items():
        if found := _replayed_difference(experiments[index], replay, groups):
            return f"experiment number {index} differs in {found}"
    reliable = [index for index, groups in stored.items() if groups["sample_stats"][layout.RELIABLE]]
    chosen = (reliable or list(stored))[:_SAMPLED]
    fresh, prior = sample(chosen), Replay(request.model, request.data.others, [LOG_PRIOR])
    for index in chosen:
        if found := _sampled_difference(experiments[index], prior, stored[index], fresh[index]):
            return f"experiment number {index}, sampled again, differs in {found}"
    return None


def _replayed_difference(experiment: Experiment, replay: Replay, groups: Groups) -> str | None:
    """At the stored latents, the other sites and the likelihood must be the stored ones, but for rounding."""
    some = {layout.CHAIN: 0, layout.DRAW: slice(min(_REPLAYED, draws_per_slice(experiment)))}
    sites = {variable_name(site.name) for site in experiment.program.sites_of("latent", "deterministic")}
    examples, eps = groups.get(layout.OMITTED, xr.Dataset()), np.finfo(experiment.program.dtype).eps
    if odd := sites ^ {*groups["posterior"], *examples}:
        return f"whether it has the site {min(map(str, odd))!r}"
    draws, rng = _values(experiment, groups["posterior"].isel(some)), np.random.default_rng(0)
    draws[LOG_LIKELIHOOD] = groups["sample_stats"][layout.TOTAL_LOG_LIKELIHOOD].isel(some).values
    # Chaos and sharp readings magnify rounding. A nudge to the latents shows by how much.
    nudges = {site.name: site.dtype.kind == "f" and 100 * eps for site in experiment.program.latents}
    nudged = {k: draws[k] * (1 + size * rng.normal(size=draws[k].shape)) for k, size in nudges.items()}
    found, moved = _run(experiment, replay, draws), _run(experiment, replay, nudged)
    for name in [name for name in found if name in draws]:
        expected, drift = draws[name].astype(float), _finite(moved[name]) - _finite(found[name].astype(float))
        rounding = eps**0.5 * _finite(expected).std(0) + 100 * eps * abs(_finite(expected)).max(initial=0)
        if not np.isclose(found[name], expected, 0, rounding + 10 * abs(drift).max(0), equal_nan=True).all():
            return "its likelihood" if name == LOG_LIKELIHOOD else repr(name)
    for name in [name for name in found if name not in draws]:  # omitted sites
        if not reproduces(found[name][0], examples[variable_name(name)].values, found[name].dtype):
            return repr(name)
    return None


def _sampled_difference(
    experiment: Experiment, prior: Replay, groups: Groups, fresh: ExperimentResults
) -> str | None:
    """Priors and transitions leave no trace at given latents, so two samples of the posterior must agree."""
    stats, latents = groups["sample_stats"], [site.name for site in experiment.program.latents]
    for name in {layout.LOG_EVIDENCE, layout.JOINT_EVIDENCE} & {*stats} & {*fresh.stats}:
        gap, error = abs(float(stats[name]) - fresh.stats[name]), f"{name}_se"
        if np.isfinite(gap) and gap > _SIGMAS * np.hypot(float(stats[error]), fresh.stats[error]):
            return f"its log evidence, by {gap:.3g}"
    old = _values(experiment, groups["posterior"][list(map(variable_name, latents))], leading=2)
    both = {name: np.concatenate([*old[name], *fresh.posterior[name]]) for name in latents}
    chains, both = len(old[latents[0]]), both | _run(experiment, prior, both)
    for name, values in both.items():
        # Ranks, and their distances from the middle, compare locations and spreads whatever the tails.
        ranks = rankdata(values.reshape(len(values), -1), axis=0)
        scores = np.hstack([ranks, abs(ranks - ranks.mean(0))])
        scores = scores[:, scores.std(0) > 0]
        first, second = np.split(scores / scores.std(0), 2)
        sizes = [len(first), float(stats.get(layout.ESS, np.nan)), worst_ess(first - first.mean(0), chains)]
        if not fresh.failed_checks:  # or else a run that went badly would agree with anything
            sizes += [float(fresh.stats.get(layout.ESS, np.nan)), worst_ess(second - second.mean(0), chains)]
        if (abs(first.mean(0) - second.mean(0)) > _SIGMAS * np.sqrt(2 / np.nanmin(sizes))).any():
            return "the prior density of its draws" if name == LOG_PRIOR else f"the posterior of {name!r}"
    return None


def _values(experiment: Experiment, group: xr.Dataset, leading: int = 1) -> Arrays:
    names = [name for name in experiment.shapes if variable_name(name) in group.data_vars]
    return experiment.crop({name: group[variable_name(name)].values for name in names}, leading)


def _run(experiment: Experiment, replay: Replay, draws: Arrays) -> Arrays:
    arrays = {name: np.asarray(v) for name, v in experiment.arguments.items() if name not in replay.fixed}
    return replay({variable_name(name): values for name, values in draws.items()}, arrays)
