"""Resuming a store of format 1, whose fingerprint of the model can't be made again.

The model is recognised by its results instead: it must reproduce the stored sites, and a new sample of its
posterior must agree with the stored one.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import xarray as xr
from scipy.stats import rankdata

from ppl_rom.diagnostics.chains import worst_ess
from ppl_rom.results import layout
from ppl_rom.results.labels import variable_name
from ppl_rom.results.read import Groups
from ppl_rom.results.replay import LOG_LIKELIHOOD, LOG_PRIOR, Replay
from ppl_rom.results.sketches import reproduces
from ppl_rom.results.store import is_finished
from ppl_rom.results.store_writer import StoreWriter
from ppl_rom.results.write import ExperimentResults
from ppl_rom.samplers.experiment import Experiment, draws_per_slice
from ppl_rom.sampling.outputs import replay_sites
from ppl_rom.sampling.plan import Plan
from ppl_rom.types import Arrays

_REPLAYED = 32  # draws of each experiment
_SAMPLED = 4  # experiments: two values of a parameter can give any one of them the same evidence
_SIGMAS = 6  # there may be thousands of comparisons, and standard errors are themselves estimates
_finite = partial(np.nan_to_num, posinf=0, neginf=0)


def adopt_format_1(writer: StoreWriter, plan: Plan, run: Callable[..., dict[int, Exception]]) -> None:
    """Check that a store's experiments of format 1 came from this model, and mark them as this call's.

    Raises ValueError if they didn't. To tell, it recomputes stored draws and samples a few experiments again,
    with `run`, which is `run_plan` bound to the `plan`.
    """
    if not (earlier := [index for index, note in writer.notes.items() if note["format"] == 1]):
        return
    groups, stored = writer.datasets({}), {}
    for index in earlier:
        own = {layout.EXPERIMENT: sorted(writer.notes).index(index)}
        stored[index] = {name: group.isel(own, missing_dims="ignore") for name, group in groups.items()}
    how = "with another model, or sampled wrongly by an earlier ppl_rom: experiment number"
    computed = [site.name for site in plan.experiments[0].program.sites_of("deterministic")]
    replay = Replay(plan.model, plan.data.others, [*computed, LOG_LIKELIHOOD])
    for index in earlier:
        if found := _replayed_difference(plan.experiments[index], replay, stored[index]):
            raise writer.refusal(f"{how} {index} differs in {found}")
    reliable = [index for index in earlier if stored[index]["sample_stats"][layout.RELIABLE]]
    chosen = (reliable or earlier)[:_SAMPLED]
    fresh: dict[int, ExperimentResults] = {}
    for error in run(chosen, fresh.__setitem__).values():
        raise error
    prior = Replay(plan.model, plan.data.others, [LOG_PRIOR])
    for index in chosen:
        if found := _sampled_difference(plan.experiments[index], prior, stored[index], fresh[index]):
            raise writer.refusal(f"{how} {index}, sampled again, differs in {found}")
    if not is_finished(writer.path):
        with writer.naming():
            for index in earlier:
                writer.write_note(index, writer.notes[index])


def _replayed_difference(experiment: Experiment, replay: Replay, groups: Groups) -> str | None:
    """Run the model at some stored latents, and name a result that differs by more than rounding.

    The results are the deterministic sites and the likelihood. Returns None if all agree with those stored.
    """
    some = {layout.CHAIN: 0, layout.DRAW: slice(min(_REPLAYED, draws_per_slice(experiment)))}
    sites = {variable_name(site.name) for site in experiment.program.sites_of("latent", "deterministic")}
    examples = groups.get(layout.OMITTED, xr.Dataset())
    if odd := sites ^ {*groups["posterior"], *examples}:
        return f"whether it has the site {min(map(str, odd))!r}"
    draws, rng = _values(experiment, groups["posterior"].isel(some)), np.random.default_rng(0)
    draws[LOG_LIKELIHOOD] = groups["sample_stats"][layout.TOTAL_LOG_LIKELIHOOD].isel(some).values
    # Chaos and sharp readings magnify rounding. A nudge to the latents shows by how much.
    eps, nudged = np.finfo(experiment.program.dtype).eps, {}
    for site in experiment.program.latents:
        values, size = draws[site.name], 100 * eps if site.dtype.kind == "f" else 0
        nudged[site.name] = values * rng.normal(1, size, values.shape)
    found, moved = (replay_sites(experiment, replay, each) for each in (draws, nudged))
    for name in found:
        if name in draws:
            expected = draws[name].astype(float)
            drift = abs(_finite(moved[name]) - _finite(found[name].astype(float))).max(0)
            spread, largest = _finite(expected).std(0), abs(_finite(expected)).max(initial=0)
            rounding = eps**0.5 * spread + 100 * eps * largest
            same = np.allclose(found[name], expected, 0, rounding + 10 * drift, equal_nan=True)
        else:  # an omitted site
            same = reproduces(found[name][0], examples[variable_name(name)].values, found[name].dtype)
        if not same:
            return "its likelihood" if name == LOG_LIKELIHOOD else repr(name)
    return None


def _sampled_difference(
    experiment: Experiment, prior: Replay, groups: Groups, fresh: ExperimentResults
) -> str | None:
    """Name a statistic in which a `fresh` sample of the posterior differs from the stored one, or None.

    It compares the log evidence, and the location and spread of each latent and of the log prior. A change to
    a prior or a transition density shows only here, since it alters no site's value at given latents.
    """
    stats, latents = groups["sample_stats"], [site.name for site in experiment.program.latents]
    for name in {layout.LOG_EVIDENCE, layout.JOINT_EVIDENCE} & {*stats} & {*fresh.stats}:
        gap = abs(float(stats[name]) - fresh.stats[name])
        error = np.hypot(float(stats[f"{name}_se"]), fresh.stats[f"{name}_se"])
        if np.isfinite(gap) and gap > _SIGMAS * error:
            return f"its log evidence, by {gap:.3g}"
    old = _values(experiment, groups["posterior"][list(map(variable_name, latents))], leading=2)
    both = {name: np.concatenate([*old[name], *fresh.posterior[name]]) for name in latents}
    both |= replay_sites(experiment, prior, both)
    chains = groups["posterior"].sizes[layout.CHAIN]
    for name, values in both.items():
        # Ranks, and their distances from the middle, compare locations and spreads whatever the tails.
        ranks = rankdata(values.reshape(len(values), -1), axis=0)
        scores = np.hstack([ranks, abs(ranks - ranks.mean(0))])
        scores = scores[:, scores.std(0) > 0]
        first, second = np.split(scores / scores.std(0), 2)
        sizes = [len(first), float(stats.get(layout.ESS, np.nan))]
        sizes.append(worst_ess(first - first.mean(0), chains))
        if not fresh.failed_checks:  # or else a run that went badly would agree with anything
            sizes.append(float(fresh.stats.get(layout.ESS, np.nan)))
            sizes.append(worst_ess(second - second.mean(0), chains))
        allowed = _SIGMAS * np.sqrt(2 / np.nanmin(sizes))
        if (abs(first.mean(0) - second.mean(0)) > allowed).any():
            return "the prior density of its draws" if name == LOG_PRIOR else f"the posterior of {name!r}"
    return None


def _values(experiment: Experiment, group: xr.Dataset, leading: int = 1) -> Arrays:
    """Give the stored values of the sites, without padding. They have `leading` axes that count draws."""
    names = [name for name in experiment.shapes if variable_name(name) in group.data_vars]
    return experiment.crop({name: group[variable_name(name)].values for name in names}, leading)
