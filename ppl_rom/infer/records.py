"""From a sampler's coordinates to the sites' values, and the labels that they will be stored under."""

from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

import jax
import numpy as np
import xarray as xr

from ppl_rom.infer.data import Data, Dims
from ppl_rom.infer.experiments import Experiment
from ppl_rom.infer.job import Draws, Job
from ppl_rom.program.markov import observes_after_advancing
from ppl_rom.results import layout
from ppl_rom.results.labels import Labels, make_labels
from ppl_rom.results.write import Arrays, Record


def label_results(data: Data, experiments: list[Experiment], dims: Dims, attrs: Mapping[str, Any]) -> Labels:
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
        dims=dims,
        coords=data.coords,
        attrs=attrs,
        templates=data.templates,
        lengths=data.lengths,
        extra_in_front=_extra_in_front(longest, data),
    )


def _extra_in_front(experiment: Experiment, data: Data) -> bool | None:
    """Whether an axis one longer than the scan starts before it, or ends after it. None if unclear."""
    program, steps = experiment.program, experiment.program.steps
    if steps and data.size(layout.TIME) == steps + 1:
        return _first_entry_unobserved(experiment, data)
    if steps and any(site.shape[:1] == (steps + 1,) and site.after_scan for site in program.sites):
        return observes_after_advancing(program.model, experiment.arguments)
    return None


def _first_entry_unobserved(experiment: Experiment, data: Data) -> bool | None:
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


def bytes_per_draw(experiment: Experiment) -> int:
    sites = experiment.program.sites_of("latent", "deterministic")
    pointwise = experiment.program.graph.shapes["log_likelihood"].values()
    return sum(prod(item.shape) * item.dtype.itemsize for item in (*sites, *pointwise))


def make_record(job: Job, draws: Draws, prior_draws: int) -> Record:
    experiment, chains = job.experiment, job.settings.chains
    sites = partial(draws.evaluate, experiment)
    posterior, log_likelihood, total = _evaluate(experiment, sites(draws.z), chains)
    stats = {name: np.asarray(value) for name, value in draws.stats.items()}
    if layout.LOG_EVIDENCE in stats:  # an exact fit has no Monte Carlo error, but it has rounding
        rounding = (
            4
            * max(np.finfo(experiment.program.dtype).eps, 1e-13)
            * (abs(stats[layout.LOG_EVIDENCE]) + experiment.program.dim)
        )
        stats[layout.LOG_EVIDENCE_ERROR] = np.asarray(np.hypot(stats[layout.LOG_EVIDENCE_ERROR], rounding))
    stats |= _by_chain(draws.draw_stats, chains) | {layout.TOTAL_LOG_LIKELIHOOD: total}
    particles: Arrays = {}
    if draws.particles is not None and draws.log_weights is not None:
        # A particle of weight zero may hold a failed solve; it keeps its place, with the best one's values.
        alive = np.where(
            np.isfinite(draws.log_weights), np.arange(len(draws.particles)), draws.log_weights.argmax()
        )
        particles, _, total = _evaluate(experiment, sites(draws.particles[alive]), 1)
        particles |= {layout.LOG_WEIGHTS: draws.log_weights[None], layout.TOTAL_LOG_LIKELIHOOD: total}
    prior = draw_prior(experiment, job.rng, prior_draws)
    return Record(posterior, log_likelihood, experiment.observations, stats, particles, prior)


def _evaluate(
    experiment: Experiment, outputs: dict[str, Arrays], chains: int
) -> tuple[Arrays, Arrays, np.ndarray]:
    """The sites' values, the observations' pointwise log-likelihood, and its total with any factors."""
    total = np.zeros(len(outputs["values"][experiment.program.latents[0].name]))
    for terms in outputs["log_likelihood"].values():
        total += terms.reshape(len(total), -1).sum(axis=1, dtype=np.float64)
    pointwise = {
        site.name: outputs["log_likelihood"][site.name] for site in experiment.program.sites_of("observed")
    }
    values, pointwise = (
        _by_chain(experiment.crop(part, leading=1), chains) for part in (outputs["values"], pointwise)
    )
    return values, pointwise, total.reshape(chains, -1)


def draw_prior(experiment: Experiment, rng: np.random.Generator, count: int) -> Arrays:
    if not count:
        return {}
    program, data = experiment.program, experiment.data
    if program.normal_coordinates.all():  # nothing more to compile
        values = program.evaluate(rng.standard_normal((count, program.dim)), data)["values"]
    else:
        values = program.draw_prior(jax.random.split(jax.random.key(rng.integers(2**31)), count), data)
    return _by_chain(experiment.crop(values, leading=1), 1)


def _by_chain(arrays: Mapping[str, np.ndarray], chains: int) -> Arrays:
    return {
        name: array.reshape(chains, len(array) // chains, *array.shape[1:]) for name, array in arrays.items()
    }
