"""From a sampler's coordinates to the sites' values, and the labels that they will be stored under."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
import xarray as xr

from ppl_rom.data.records import Dims, Records
from ppl_rom.program.markov import observes_after_advancing
from ppl_rom.results import layout
from ppl_rom.results.labels import Labels, make_labels, variable_name
from ppl_rom.results.replay import Replay, differing, sketch
from ppl_rom.results.write import Arrays, ExperimentResults
from ppl_rom.samplers.experiment import Experiment, draws_per_slice
from ppl_rom.samplers.job import Draws, Job


def label_results(
    data: Records, experiments: list[Experiment], dims: Dims, attrs: Mapping[str, Any]
) -> Labels:
    longest = experiments[0 if data.lengths is None else data.lengths.argmax()]
    program = longest.program
    observed: dict[str, str] = {}
    for site in program.sites_of("observed"):
        for name in (site.arguments or data.arrays) if not site.dependent else ():
            if (
                name in data.arrays
                and name not in observed.values()
                and all(
                    np.array_equal(
                        experiment.observations[site.name], experiment.arguments[name], equal_nan=True
                    )
                    for experiment in experiments
                )
            ):
                observed.setdefault(site.name, name)
    plain = {name: value for name, value in data.others.items() if isinstance(value, int | str)}
    return make_labels(
        program.sites,
        program.steps,
        data.arrays | {name: xr.Variable((), value, {layout.STATIC: 1}) for name, value in plain.items()},
        observed,
        dims=data.renamed(dims),
        coords=data.coords,
        attrs=attrs,
        templates=data.templates,
        lengths=data.lengths,
        extra_in_front=_extra_in_front(longest, data),
    )


def _extra_in_front(experiment: Experiment, data: Records) -> bool | None:
    """Whether an axis one longer than the scan starts before it, or ends after it. None if unclear."""
    program, steps = experiment.program, experiment.program.steps
    if steps and data.size(layout.TIME) == steps + 1:
        return _first_entry_unobserved(experiment, data)
    if steps and any(site.shape[:1] == (steps + 1,) and site.after_scan for site in program.sites):
        return observes_after_advancing(program.model, experiment.arguments)
    return None


def _first_entry_unobserved(experiment: Experiment, data: Records) -> bool | None:
    """Whether the scan observes an argument from its second entry on, or up to its last but one."""
    pairs = [
        (experiment.observations[site.name], np.atleast_1d(experiment.arguments[name]))
        for site in experiment.program.sites_of("observed")
        if site.in_scan and site.name in experiment.observations
        for name in site.arguments or data.arrays
        if name in data.arrays
    ]
    for seen, given in pairs:
        late, early = (np.array_equal(seen, part, equal_nan=True) for part in (given[1:], given[:-1]))
        if late != early:
            return late
    return None


def make_record(job: Job, draws: Draws, prior_draws: int, omitted: Replay | None = None) -> ExperimentResults:
    """`omitted` recomputes the sites that are left out."""
    experiment, chains, omit = job.experiment, job.settings.chains, omitted.names if omitted else ()
    evaluate = partial(_in_slices, experiment, partial(_evaluate, experiment, draws, omitted))
    posterior, log_likelihood, total = evaluate(draws.z, chains)
    stats = {name: np.asarray(value) for name, value in draws.stats.items()}
    if layout.LOG_EVIDENCE in stats:  # an exact fit has no Monte Carlo error, but it has rounding
        rounding = (
            4
            * max(np.finfo(experiment.program.dtype).eps, 1e-13)
            * (abs(stats[layout.LOG_EVIDENCE]) + experiment.program.dim)
        )
        stats[layout.LOG_EVIDENCE_ERROR] = np.asarray(np.hypot(stats[layout.LOG_EVIDENCE_ERROR], rounding))
    stats |= {name: values.reshape(chains, -1) for name, values in draws.draw_stats.items()}
    stats[layout.TOTAL_LOG_LIKELIHOOD] = total
    particles: Arrays = {}
    if draws.particles is not None and draws.log_weights is not None:
        # A particle of weight zero may hold a failed solve; it keeps its place, with the best one's values.
        alive = np.where(
            np.isfinite(draws.log_weights), np.arange(len(draws.particles)), draws.log_weights.argmax()
        )
        particles, _, total = evaluate(draws.particles[alive], 1)
        particles |= {layout.LOG_WEIGHTS: draws.log_weights[None], layout.TOTAL_LOG_LIKELIHOOD: total}
    prior = draw_prior(experiment, job.rng, prior_draws, omit)
    example = _example(experiment, draws, omit) if omit else {}
    return ExperimentResults(
        posterior, log_likelihood, experiment.observations, stats, particles, prior, example
    )


def draw_prior(
    experiment: Experiment, rng: np.random.Generator, count: int, omit: Collection[str] = ()
) -> Arrays:
    if not count:
        return {}
    program, data = experiment.program, experiment.data
    normal = program.normal_coordinates.all()  # if so, there is nothing more to compile

    def sites(points: Any) -> Arrays:
        values = program.evaluate(points, data)["values"] if normal else program.draw_prior(points, data)
        return _kept(experiment, values, omit)

    if normal:
        return _in_slices(experiment, sites, rng.standard_normal((count, program.dim)), 1)
    return _in_slices(experiment, sites, jax.random.split(jax.random.key(rng.integers(2**31)), count), 1)


def _in_slices(experiment: Experiment, fn: Callable[[Any], Any], points: Any, chains: int) -> Any:
    """``fn(points)`` with the axes (chain, draw) in front. What `fn` drops is never held for all points."""
    size = draws_per_slice(experiment)
    if len(points) <= size:
        whole = fn(points)
    else:
        for start in range(0, len(points), size):
            part = fn(points[start : start + size])
            if not start:
                whole = jax.tree.map(lambda a: np.empty((len(points), *a.shape[1:]), a.dtype), part)
            for array, values in zip(jax.tree.leaves(whole), jax.tree.leaves(part), strict=True):
                array[start : start + size] = values
    return jax.tree.map(lambda a: a.reshape(chains, len(a) // chains, *a.shape[1:]), whole)


def _kept(experiment: Experiment, values: Arrays, omit: Collection[str]) -> Arrays:
    return experiment.crop({name: value for name, value in values.items() if name not in omit}, leading=1)


def _evaluate(
    experiment: Experiment, draws: Draws, omitted: Replay | None, z: np.ndarray
) -> tuple[Arrays, Arrays, np.ndarray]:
    """The sites' values, the log-likelihood of each observed point, and its total with any factors."""
    outputs, total = draws.evaluate(experiment, z), np.zeros(len(z))
    for terms in outputs["log_likelihood"].values():
        total += terms.reshape(len(z), -1).sum(axis=1, dtype=np.float64)
    factors = [site.name for site in experiment.program.sites_of("factor")]
    pointwise = {}
    for name, terms in _kept(experiment, outputs["log_likelihood"], factors).items():
        pointwise[name] = terms = terms.reshape(len(z), -1)
        if name in experiment.observations and terms.size:
            missing = np.isnan(experiment.observations[name].reshape(terms.shape[1], -1)).all(axis=1)
            pointwise[name] = terms.compress(~missing, axis=1) if missing.any() else terms
    if omitted:
        _check_recomputable(experiment, omitted, _kept(experiment, outputs["values"], ()))
    return _kept(experiment, outputs["values"], omitted.names if omitted else ()), pointwise, total


def _check_recomputable(experiment: Experiment, omitted: Replay, values: Arrays) -> None:
    """Every draw is tried, since chaos may spoil a few and spare the rest."""
    latents = {variable_name(site.name): values[site.name] for site in experiment.program.latents}
    arrays = {name: np.asarray(v) for name, v in experiment.arguments.items() if name not in omitted.fixed}
    for name, found in omitted(latents, arrays).items():
        if differing(found, np.asarray(values[name])).any():
            raise ValueError(
                f"{name!r} can't be omitted{experiment.where}: running the model again on the same latents "
                "gives other values, as when chaos amplifies rounding. Keep it, with store= if it is large."
            )


def _example(experiment: Experiment, draws: Draws, omit: Collection[str]) -> Arrays:
    """The first draw's latents, and sketches of its omitted sites."""
    values = _kept(experiment, draws.evaluate(experiment, draws.z[:1])["values"], ())
    latents = {site.name: values[site.name][0].copy() for site in experiment.program.latents}
    return latents | {name: sketch(values[name][0]) for name in omit}
