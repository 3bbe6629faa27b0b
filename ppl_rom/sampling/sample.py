"""`sample`: a NumPyro program and its data in, InferenceData out."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from ppl_rom.checks import check_counts
from ppl_rom.data import tables
from ppl_rom.data.records import Dims, Records, read_data
from ppl_rom.data.steps import GivenStep
from ppl_rom.memory import require_memory
from ppl_rom.results import layout, write
from ppl_rom.results.store import require_extra
from ppl_rom.samplers.auto import METHODS, SamplingError
from ppl_rom.samplers.experiment import Experiment, bytes_per_draw
from ppl_rom.samplers.job import Settings
from ppl_rom.sampling.binding import read_experiments
from ppl_rom.sampling.executors import run_plan
from ppl_rom.sampling.identity import identities
from ppl_rom.sampling.outputs import draw_prior, label_results
from ppl_rom.sampling.plan import Choose, Plan, seed_sequence
from ppl_rom.types import Arrays, FilePath, InferenceData, Model, Seed

if TYPE_CHECKING:
    from distributed import Client

_LEAST_PARTICLES = 256


def sample(
    model: Model,
    data: object = None,
    *,
    method: str | Choose = "auto",
    draws: int = 250,
    chains: int = 4,
    seed: Seed = 0,
    dims: Dims | None = None,
    coords: Mapping[str, tables.AxisLabels] | None = None,
    attrs: Mapping[str, Mapping[str, object]] | None = None,
    lengths: Sequence[int] | None = None,
    experiment_dim: str | None = None,
    time_dim: str | None = None,
    time_step: GivenStep | None = None,
    shared: str | Sequence[str] = (),
    warmup: int = 500,
    particles: int | None = None,
    init: Mapping[str, ArrayLike] | None = None,
    prior_draws: int = 0,
    omit: str | Sequence[str] = (),
    store: FilePath | None = None,
    client: "Client | None" = None,
    progress: bool = True,
) -> InferenceData:
    """Draw from the posterior of a NumPyro program, for each experiment in `data`.

    Args:
        model: the program for one experiment. NaN in what it observes means missing.
        data: its keyword arguments, as a dict, a Dataset or a DataFrame (whose other variables are left
            alone), or a list of these, one for each experiment. An ``experiment`` dimension is split.
        method: "smc", "transport", "nuts", "sis", or "auto", which starts with the cheapest that fits,
            checks it, moves on for the experiments that fail, and logs why to the "ppl_rom" logger.
        draws: the number of draws for each chain and experiment.
        chains: the number of chains. For "smc" and "sis", the draws are cut into this many runs.
        seed: an integer or a JAX key. Each experiment has a stream of its own.
        dims: names for the last axes of sites and plain arrays, as in ArviZ.
        coords: labels along those dimensions.
        attrs: attributes by site, such as ``{"x": {"units": "K"}}``.
        lengths: how many time steps of each experiment count, if `data` is padded.
        experiment_dim: the data's name for the dimension that counts experiments, where it can't be told.
        time_dim: the same for time. The results call the two ``experiment`` and ``time``.
        time_step: how long one step of the model is, such as 0.1, "6h" or "MS": steps with no row are then
            unobserved. Or "row", if each row is a step whatever its time. By default the times must be even.
        shared: latent sites that have one value for all experiments, such as a sensor's calibration.
        warmup: NUTS's tuning steps per chain.
        particles: the population of "smc" and "sis". By default ``chains * draws``, and at least 256.
        init: values of latent sites at which the search for modes, and NUTS, start.
        prior_draws: how many draws per experiment go into the ``prior`` group.
        omit: deterministic sites to leave out of the results, such as a large trajectory. Given the model,
            `build_rom` recomputes them from the latents.
        store: a folder to which each finished experiment goes, as Zarr. The results then stay on disk until
            they are read. If the call is killed, the same call resumes it.
        client: a ``dask.distributed.Client`` whose workers sample the experiments, with the same draws. By
            default they run on this machine's cores.
        progress: whether to show a progress bar.

    Returns:
        ArviZ's InferenceData (a DataTree from ArviZ 1 on). ``posterior`` is equally weighted.

    Raises:
        SamplingError: if some experiments failed, once the others are finished; or if "auto" runs out of
            methods, where a method that was named warns instead.
    """
    if method not in METHODS and not callable(method):
        raise ValueError(f"Unknown method {method!r}: choose one of {', '.join(METHODS)}.")
    check_counts(draws=(draws, 1), chains=(chains, 1), warmup=(warmup, 0), prior_draws=(prior_draws, 0))
    particles = max(chains * draws, _LEAST_PARTICLES) if particles is None else particles
    check_counts(particles=(particles, 2 if method == "sis" else max(chains * draws, 2)))
    if shared and init:
        raise ValueError("init= can't be combined with shared=. Leave it out, or narrow the priors instead.")
    _check_scaling(store, client)
    streams, dims = seed_sequence(seed), dims or {}
    axes: dict = {"experiment_dim": experiment_dim, "time_dim": time_dim, "time_step": time_step}
    given = read_data(model, data, dims, coords or {}, lengths, **axes)
    experiments = read_experiments(model, given)
    shared, omit = _as_list(shared), _as_list(omit)
    labels = replace(label_results(given, experiments, dims, attrs or {}), shared=shared)
    settings = Settings(chains, draws, warmup, particles, _checked_init(init or {}, experiments[0]))
    _check_omit(omit, experiments[0])
    plan = Plan(experiments, model, given, method, settings, streams, shared, omit, prior_draws)
    plan.require_memory(stored=store is not None, remote=client is not None)
    plan.prepare()
    run = partial(run_plan, plan, client, progress)
    if store is None:
        records: dict[int, write.ExperimentResults] = {}
        errors = run(range(len(experiments)), records.__setitem__)
        failed_checks = {index: record.failed_checks for index, record in records.items()}
        outcome = _describe_outcome(plan, failed_checks, errors)
        groups = write.to_datasets(records, labels, outcome)
    else:
        from ppl_rom.results.store_writer import StoreWriter  # Zarr is optional
        from ppl_rom.sampling.migration import adopt_format_1

        writer = StoreWriter(store, identities(plan, labels), labels, [each.shapes for each in experiments])
        with writer.claimed():
            adopt_format_1(writer, plan, run)
            errors = run(set(range(len(experiments))) - set(writer.notes), writer.save)
            failed_checks = {index: note["doubts"] for index, note in writer.notes.items()}
            outcome = _describe_outcome(plan, failed_checks, errors)
            if not errors:
                writer.finish(outcome)
            groups = writer.datasets(outcome)

    idata, unreliable = write.as_inference_data(groups), outcome.get(layout.UNRELIABLE, "")
    failed = [index for index in range(len(experiments)) if failed_checks.get(index, True)]
    if errors:
        message = _describe_errors(errors, experiments, stored=store is not None)
        raise SamplingError(f"{message} {unreliable}".strip(), idata, failed) from errors[min(errors)]
    if unreliable and method == "auto":
        message = (
            f"{unreliable} No method passed its checks; this error's .idata has the best draws. Try more "
            "draws= or particles=, a start with init=, tighter priors or a shorter record."
        )
        raise SamplingError(message, idata, failed)
    if unreliable:
        warnings.warn(unreliable, stacklevel=2)
    return idata


def sample_prior(
    model: Model, data: object = None, *, draws: int = 1000, seed: Seed = 0, dims: Dims | None = None
) -> InferenceData:
    """Draw from the prior alone, and label the ``prior`` group and the data as `sample` does."""
    check_counts(draws=(draws, 1))
    streams, dims = seed_sequence(seed), dims or {}
    given = data if isinstance(data, Records) else read_data(model, data, dims, {})
    experiments = read_experiments(model, given)
    labels = label_results(given, experiments, dims, {})
    size = (len(experiments) + 1) * draws * max(map(bytes_per_draw, experiments))
    require_memory(size, f"{draws:,} draws of {len(experiments)} experiment(s)", "Ask for fewer draws.")
    records = []
    for index, experiment in enumerate(experiments):
        prior = draw_prior(experiment, np.random.default_rng([*streams, index]), draws)
        records.append(write.ExperimentResults(observations=experiment.observations, prior=prior))
    return write.to_inference_data(records, labels, {"method": "prior"})


def _describe_outcome(
    plan: Plan, failed_checks: Mapping[int, list[str]], errors: Mapping[int, Exception]
) -> dict[str, str]:
    """Return the results' attributes: the method, and a warning if any experiment failed its checks.

    If no experiment finished, the first of the `errors` is raised.
    """
    if not failed_checks:  # nothing is finished, so the fault is hardly one experiment's
        raise errors[min(errors)]
    attrs = {"method": plan.first_method}
    if reasons := [checks[0] for _, checks in sorted(failed_checks.items()) if checks]:
        others = f" So are those of {len(reasons) - 1} more experiment(s)." if len(reasons) > 1 else ""
        attrs[layout.UNRELIABLE] = f"The draws are unreliable{reasons[0]}{others}"
    return attrs


def _describe_errors(errors: Mapping[int, Exception], experiments: list[Experiment], stored: bool) -> str:
    """Say which experiments failed, why the first one did, and what is left of the others."""
    first, *others = sorted(errors)
    where, error = experiments[first].where, errors[first]
    message = f"Sampling failed{where}: {type(error).__name__}: {error}\n"
    if others:
        places = [experiments[index].where for index in others]
        shown = places if len(places) <= 5 else [*places[:5], " …"]
        message += f"It failed in {len(others)} more too:{','.join(shown)}. "
    message += "This error's .idata has the other experiments."
    if stored:
        message += " The same call tries only the failed ones again, and their data may be mended."
    return message


def _as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def _check_scaling(store: object, client: object) -> None:
    """Refuse a `store` or a `client` of the wrong kind, or one whose packages aren't installed."""
    if store is not None:
        if not isinstance(store, str | os.PathLike) or not str(store) or "://" in str(store):
            raise ValueError(f"store= must be the path of a folder on a file system; got {store!r}.")
        require_extra("store=", "zarr", "dask", "locket")
    if client is not None:
        require_extra("client=", "distributed")
        from distributed import Client

        if not isinstance(client, Client):
            raise TypeError(f"client= must be a dask.distributed.Client, not a {type(client).__name__}.")


def _check_omit(omit: list[str], experiment: Experiment) -> None:
    computed = [site.name for site in experiment.program.sites_of("deterministic")]
    if unknown := [name for name in omit if name not in computed]:
        raise ValueError(
            f"omit= names {unknown}, but only deterministic sites can be recomputed: here, {computed}."
        )


def _checked_init(init: Mapping[str, ArrayLike], experiment: Experiment) -> Arrays:
    """Broadcast the user's starting values to the shapes of their sites."""
    shapes, dtype = {site.name: site.shape for site in experiment.program.latents}, experiment.program.dtype
    try:
        return {name: np.broadcast_to(np.asarray(init[name], dtype), shapes[name]) for name in init}
    except (KeyError, ValueError):
        given = {name: np.shape(value) for name, value in init.items()}
        raise ValueError(f"init= has the shapes {given}, but the latent sites are {shapes}.") from None
