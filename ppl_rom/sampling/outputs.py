"""Turning a sampler's flat parameter vectors into the values of the program's sites, and labelling them."""

from collections.abc import Callable, Collection, Mapping

import jax
import numpy as np

from ppl_rom.data.records import Dims, Records
from ppl_rom.program.markov import observes_after_advancing
from ppl_rom.results import layout
from ppl_rom.results.labels import Labels, label_sites, variable_name, with_both_clocks
from ppl_rom.results.replay import Replay
from ppl_rom.results.sketches import differing, sketch
from ppl_rom.results.write import ExperimentResults
from ppl_rom.samplers.experiment import Experiment, draws_per_slice
from ppl_rom.samplers.job import Draws
from ppl_rom.types import Array, Arrays, PyTree


def label_results(
    data: Records, experiments: list[Experiment], dims: Dims, attrs: Mapping[str, Mapping[str, object]]
) -> Labels:
    """Choose the labels of the results before any sampling, from the user's data, `dims` and `attrs`."""
    longest = experiments[0 if data.lengths is None else data.lengths.argmax()]
    program, steps = longest.program, longest.program.steps
    observed: dict[str, str] = {}
    for site in program.sites_of("observed"):
        for name in site.arguments or data.arrays:
            if not site.dependent and name in data.arrays and name not in observed.values():
                pairs = ((each.observations[site.name], each.arguments[name]) for each in experiments)
                if all(np.array_equal(*pair, equal_nan=True) for pair in pairs):
                    observed.setdefault(site.name, name)
    labels = label_sites(program.sites, steps, data, observed, dims, attrs)
    if not steps:
        return labels
    # If an axis is one longer than the scan, find out whether its extra entry is the first or the last.
    in_front = None
    if data.size(layout.TIME) == steps + 1:
        in_front = _first_entry_unobserved(longest, data)
    elif any(site.shape[:1] == (steps + 1,) and site.after_scan for site in program.sites):
        in_front = observes_after_advancing(program.model, longest.arguments)
    return labels if in_front is None else with_both_clocks(labels, steps, in_front)


def _first_entry_unobserved(experiment: Experiment, data: Records) -> bool | None:
    """Tell which end of the observations the scan skips, where they have one more entry than it has steps.

    Returns True for the first entry, False for the last, and None if it can't be told.
    """
    for site in experiment.program.sites_of("observed"):
        for name in site.arguments or data.arrays:
            if site.in_scan and site.name in experiment.observations and name in data.arrays:
                seen, given = experiment.observations[site.name], np.atleast_1d(experiment.arguments[name])
                late = np.array_equal(seen, given[1:], equal_nan=True)
                if late != np.array_equal(seen, given[:-1], equal_nan=True):
                    return late
    return None


def make_record(experiment: Experiment, draws: Draws, chains: int, omitted: Replay) -> ExperimentResults:
    """Make one experiment's results: the sites, log-likelihood and statistics at a sampler's draws.

    `omitted` recomputes the sites that the user asked to leave out, to check that this can be done later.
    """
    program = experiment.program

    def evaluate(z: np.ndarray) -> tuple[Arrays, Arrays, np.ndarray]:
        outputs = draws.evaluate(experiment, z)
        values = experiment.crop(outputs["values"], leading=1)
        if omitted.names:
            _check_recomputable(experiment, omitted, values)
        kept = {name: value for name, value in values.items() if name not in omitted.names}
        return kept, *_log_likelihoods(experiment, outputs["log_likelihood"], len(z))

    posterior, log_likelihood, total = _in_slices(experiment, evaluate, draws.z, chains)
    stats = {name: np.asarray(value) for name, value in draws.stats.items()}
    if layout.LOG_EVIDENCE in stats:  # an exact fit has no Monte Carlo error, but it has rounding
        eps = max(np.finfo(program.dtype).eps, 1e-13)
        rounding = 4 * eps * (abs(stats[layout.LOG_EVIDENCE]) + program.dim)
        stats[layout.LOG_EVIDENCE_ERROR] = np.asarray(np.hypot(stats[layout.LOG_EVIDENCE_ERROR], rounding))
    stats |= {name: values.reshape(chains, -1) for name, values in draws.draw_stats.items()}
    stats[layout.TOTAL_LOG_LIKELIHOOD] = total
    record = ExperimentResults(posterior, log_likelihood, experiment.observations, stats)
    if draws.particles is not None and (log_weights := draws.log_weights) is not None:
        # A particle of weight zero may hold a failed solve; it keeps its place, with the best one's values.
        alive = np.where(np.isfinite(log_weights), np.arange(len(log_weights)), log_weights.argmax())
        record.particles, _, total = _in_slices(experiment, evaluate, draws.particles[alive], 1)
        record.particles |= {layout.LOG_WEIGHTS: log_weights[None], layout.TOTAL_LOG_LIKELIHOOD: total}
    if omitted.names:  # the first draw is the example by which the program is recognised later
        first = experiment.crop(draws.evaluate(experiment, draws.z[:1])["values"], leading=1)
        record.omitted = {site.name: first[site.name][0].copy() for site in program.latents}
        record.omitted |= {name: sketch(first[name][0]) for name in omitted.names}
    return record


def draw_prior(
    experiment: Experiment, rng: np.random.Generator, count: int, omit: Collection[str] = ()
) -> Arrays:
    """Draw the sites (1, count, *shape) from the prior, but for those in `omit`."""
    if not count:
        return {}
    program, data = experiment.program, experiment.data

    def sites(points: PyTree) -> Arrays:
        values = program.evaluate(points, data)["values"] if normal else program.draw_prior(points, data)
        return experiment.crop({name: values[name] for name in values if name not in omit}, leading=1)

    if normal := program.normal_coordinates.all():  # if so, there is nothing more to compile
        return _in_slices(experiment, sites, rng.standard_normal((count, program.dim)), 1)
    keys = jax.random.split(jax.random.key(rng.integers(2**31)), count)
    return _in_slices(experiment, sites, keys, 1)


def replay_sites(experiment: Experiment, replay: Replay, latents: Arrays) -> Arrays:
    """Run the program again on the experiment's data, at `latents` (N, *shape) that are named by site."""
    arrays = {name: np.asarray(v) for name, v in experiment.arguments.items() if name not in replay.fixed}
    return replay({variable_name(name): values for name, values in latents.items()}, arrays)


def _in_slices(experiment: Experiment, fn: Callable[..., PyTree], points: Array, chains: int) -> PyTree:
    """Give ``fn(points)`` with the axes (chain, draw) in front, from a few points at a time.

    Whatever `fn` computes and drops is then never held for all points at once.
    """
    size = draws_per_slice(experiment)
    first, structure = jax.tree.flatten(fn(points[:size]))
    leaves = first
    if len(points) > size:
        leaves = [np.empty((len(points), *part.shape[1:]), part.dtype) for part in first]
        for start in range(0, len(points), size):
            parts = jax.tree.leaves(fn(points[start : start + size])) if start else first
            for leaf, part in zip(leaves, parts, strict=True):
                leaf[start : start + size] = part
    batch = chains, len(points) // chains
    return jax.tree.unflatten(structure, [leaf.reshape(*batch, *leaf.shape[1:]) for leaf in leaves])


def _log_likelihoods(experiment: Experiment, by_site: Arrays, count: int) -> tuple[Arrays, np.ndarray]:
    """Return each site's pointwise log-likelihood, (count, points), and each draw's total, (count,).

    Missing points are dropped. Only the total includes the `numpyro.factor` sites.
    """
    total, pointwise = np.zeros(count), {}
    for terms in by_site.values():
        total += terms.reshape(count, -1).sum(axis=1, dtype=np.float64)
    factors = [site.name for site in experiment.program.sites_of("factor")]
    observed = {name: terms for name, terms in by_site.items() if name not in factors}
    for name, terms in experiment.crop(observed, leading=1).items():
        pointwise[name] = terms = terms.reshape(count, -1)
        if name in experiment.observations and terms.size:
            by_point = experiment.observations[name].reshape(terms.shape[1], -1)
            missing = np.isnan(by_point).all(axis=1)
            pointwise[name] = terms.compress(~missing, axis=1) if missing.any() else terms
    return pointwise, total


def _check_recomputable(experiment: Experiment, omitted: Replay, values: Arrays) -> None:
    """Refuse to omit a site that can't be recomputed. All draws are tried, as chaos may spoil a few."""
    for name, found in replay_sites(experiment, omitted, values).items():
        if differing(found, np.asarray(values[name])).any():
            raise ValueError(
                f"{name!r} can't be omitted{experiment.where}: running the model again on the same latents "
                "gives other values, as when chaos amplifies rounding. Keep it, with store= if it is large."
            )
