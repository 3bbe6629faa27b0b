"""`sample`: a NumPyro program and its data in, InferenceData out."""

import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm.auto import tqdm

from ppl_rom.checks import check_counts
from ppl_rom.data.records import Dims, Records, read_data
from ppl_rom.memory import require_memory
from ppl_rom.results import layout, write
from ppl_rom.results.labels import Labels
from ppl_rom.results.store import require_extra
from ppl_rom.samplers.auto import METHODS, SamplingError
from ppl_rom.samplers.experiment import Experiment, bytes_per_draw, draws_per_slice, read_experiments
from ppl_rom.samplers.job import Settings
from ppl_rom.sampling.executors import Keep, run_here, run_on_cluster
from ppl_rom.sampling.identity import identities
from ppl_rom.sampling.migration import stored_difference
from ppl_rom.sampling.outputs import draw_prior, label_results
from ppl_rom.sampling.plan import Choose, Plan, Request, seed_sequence
from ppl_rom.threads import CORES

if TYPE_CHECKING:
    from ppl_rom.results.store_writer import StoreWriter

_LEAST_PARTICLES = 256
_BAR = "{l_bar}{bar}| {n:.1f}/{total} experiments [{elapsed}<{remaining}]"


def sample(
    model: Callable[..., Any],
    data: Any = None,
    *,
    method: str | Choose = "auto",
    draws: int = 250,
    chains: int = 4,
    seed: Any = 0,
    dims: Dims | None = None,
    coords: Mapping[str, Any] | None = None,
    attrs: Mapping[str, Mapping[str, Any]] | None = None,
    lengths: Sequence[int] | None = None,
    experiment_dim: str | None = None,
    time_dim: str | None = None,
    time_step: Any = None,
    shared: str | Sequence[str] = (),
    warmup: int = 500,
    particles: int | None = None,
    init: Mapping[str, Any] | None = None,
    prior_draws: int = 0,
    omit: str | Sequence[str] = (),
    store: str | os.PathLike | None = None,
    client: Any = None,
    progress: bool = True,
) -> Any:
    """Draw from the posterior of a NumPyro program, for each experiment in `data`.

    Args:
        model: the program for one experiment. NaN in what it observes means missing.
        data: its keyword arguments, as a dict, a Dataset or a DataFrame (whose other variables are left
            alone), or a list of these, one for each experiment. An ``experiment`` dimension is split.
        method: "smc", "transport", "nuts", "sis", or "auto", which starts with the cheapest that fits,
            checks it, moves on for the experiments that fail, and logs why to the "ppl_rom" logger.
        draws: per chain and experiment.
        chains: for "smc" and "sis", the draws are cut into this many runs.
        seed: an integer or a JAX key. Each experiment has a stream of its own.
        dims: names for the last axes of sites and plain arrays, as in ArviZ.
        coords: labels along those dimensions.
        attrs: attributes by site, such as ``{"x": {"units": "K"}}``.
        lengths: how many time steps of each experiment count, if `data` is padded.
        experiment_dim: the data's name for that dimension, where it can't be told.
        time_dim: likewise. The results call the two ``experiment`` and ``time``.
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
    axes = {"experiment_dim": experiment_dim, "time_dim": time_dim, "time_step": time_step}
    given = read_data(model, data, dims, coords or {}, lengths, **axes)
    experiments = read_experiments(model, given)
    labels = label_results(given, experiments, dims, attrs or {})
    settings = Settings(chains, draws, warmup, particles, _checked_init(init or {}, experiments[0]))
    omit = _checked_omit(_as_list(omit), experiments[0])
    request = Request(model, given, method, settings, streams, _as_list(shared), omit, prior_draws)
    _check_memory(request, experiments, stored=store is not None, remote=client is not None)
    plan = Plan(request, experiments)

    records: dict[int, write.ExperimentResults] = {}
    described = {"method": plan.method}
    with nullcontext() if store is None else _draft(store, plan, labels) as draft:
        if draft:
            draft.adopt(partial(stored_difference, plan, partial(_rerun, plan, client, progress)))
        keep: Keep = draft.save if draft else records.__setitem__
        errors = _run(plan, draft.failed_checks if draft else (), keep, client, progress)
        failed_checks = (
            draft.failed_checks
            if draft
            else {index: record.failed_checks for index, record in records.items()}
        )
        if not failed_checks:  # nothing is finished, so the fault is hardly one experiment's
            raise errors[min(errors)]
        unreliable = _describe_failed_checks(failed_checks)
        if unreliable:
            described[layout.UNRELIABLE] = unreliable
        if draft:
            groups = draft.datasets(described) if errors else draft.finish(described)
        else:
            groups = write.to_datasets(records, labels, described, request.shared)
    idata = write.as_inference_data(groups)
    failed = [index for index in range(len(experiments)) if failed_checks.get(index, True)]
    if errors:
        message = _describe_errors(errors, experiments, stored=store is not None)
        raise SamplingError(f"{message} {unreliable}".strip(), idata, failed) from errors[min(errors)]
    if unreliable and method == "auto":
        raise SamplingError(
            f"{unreliable} No method passed its checks; this error's .idata has the best draws. Try more "
            "draws= or particles=, a start with init=, tighter priors or a shorter record.",
            idata,
            failed,
        )
    if unreliable:
        warnings.warn(unreliable, stacklevel=2)
    return idata


def sample_prior(
    model: Callable[..., Any],
    data: Any = None,
    *,
    draws: int = 1000,
    seed: Any = 0,
    dims: Dims | None = None,
    coords: Mapping[str, Any] | None = None,
    attrs: Mapping[str, Mapping[str, Any]] | None = None,
    **reading: Any,
) -> Any:
    """The ``prior`` group and the data, as `sample` labels them. `reading` is its `lengths`, `time_dim`, …"""
    check_counts(draws=(draws, 1))
    streams = seed_sequence(seed)
    given = data if isinstance(data, Records) else read_data(model, data, dims or {}, coords or {}, **reading)
    experiments = read_experiments(model, given)
    labels = label_results(given, experiments, dims or {}, attrs or {})
    size = (len(experiments) + 1) * draws * max(map(bytes_per_draw, experiments))
    require_memory(size, f"{draws:,} draws of {len(experiments)} experiment(s)", "Ask for fewer draws.")
    records = []
    for index, experiment in enumerate(experiments):
        prior = draw_prior(experiment, np.random.default_rng([*streams, index]), draws)
        records.append(write.ExperimentResults({}, {}, experiment.observations, {}, {}, prior))
    return write.to_inference_data(records, labels, {"method": "prior"})


def _run(
    plan: Plan, finished: Collection[int], keep: Keep, client: Any, progress: bool
) -> dict[int, Exception]:
    """Run the tasks that aren't finished yet. Returns the errors of those that failed."""
    total = len(plan.tasks)
    tasks = [task for task in range(total) if not all(index in finished for index in plan.tasks[task])]
    engine: Any = run_here if client is None else partial(run_on_cluster, client)
    done = total - len(tasks)
    with tqdm(total=total, initial=done, desc=plan.method, disable=not progress, bar_format=_BAR) as bar:
        return engine(plan, tasks, keep, lambda share: bar.update(min(share, total - bar.n)))


def _rerun(plan: Plan, client: Any, progress: bool, chosen: list[int]) -> dict[int, write.ExperimentResults]:
    records: dict[int, write.ExperimentResults] = {}
    others = set(range(len(plan.experiments))) - set(chosen)
    for error in _run(plan, others, records.__setitem__, client, progress).values():
        raise error
    return records


def _draft(path: str | os.PathLike, plan: Plan, labels: Labels) -> "StoreWriter":
    from ppl_rom.results.store_writer import StoreWriter  # Zarr is optional

    shapes = [experiment.shapes for experiment in plan.experiments]
    return StoreWriter(path, identities(plan, labels), labels, shapes, plan.request.shared)


def _describe_failed_checks(failed_checks: Mapping[int, list[str]]) -> str:
    if not (reasons := [failed_checks[index][0] for index in sorted(failed_checks) if failed_checks[index]]):
        return ""
    others = f" So are those of {len(reasons) - 1} more experiment(s)." if len(reasons) > 1 else ""
    return f"The draws are unreliable{reasons[0]}{others}"


def _describe_errors(errors: Mapping[int, Exception], experiments: list[Experiment], stored: bool) -> str:
    first, *others = sorted(errors)
    message = f"Sampling failed{experiments[first].where}: {type(errors[first]).__name__}: {errors[first]}\n"
    if others:
        places = ",".join(experiments[index].where for index in others[:5])
        message += f"It failed in {len(others)} more too:{places}{', …' * (len(others) > 5)}. "
    message += "This error's .idata has the other experiments."
    return message + " The same call tries only the failed ones again, and their data may be mended." * stored


def _as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def _check_scaling(store: Any, client: Any) -> None:
    if store is not None:
        if not isinstance(store, str | os.PathLike) or not str(store) or "://" in str(store):
            raise ValueError(f"store= must be the path of a folder on a file system; got {store!r}.")
        require_extra("store=", "zarr", "dask", "locket")
    if client is not None:
        require_extra("client=", "distributed")
        from distributed import Client

        if not isinstance(client, Client):
            raise TypeError(f"client= must be a dask.distributed.Client, not a {type(client).__name__}.")


def _checked_omit(omit: list[str], experiment: Experiment) -> list[str]:
    computed = [site.name for site in experiment.program.sites_of("deterministic")]
    if unknown := [name for name in omit if name not in computed]:
        raise ValueError(
            f"omit= names {unknown}, but only deterministic sites can be recomputed: here, {computed}."
        )
    return omit


def _checked_init(init: Mapping[str, Any], experiment: Experiment) -> dict[str, np.ndarray]:
    program = experiment.program
    shapes = {site.name: site.shape for site in program.latents}
    try:
        return {
            name: np.broadcast_to(np.asarray(value, program.dtype), shapes[name])
            for name, value in init.items()
        }
    except (KeyError, ValueError):
        given = {name: np.shape(value) for name, value in init.items()}
        raise ValueError(f"init= has the shapes {given}, but the latent sites are {shapes}.") from None


def _check_memory(request: Request, experiments: list[Experiment], stored: bool, remote: bool) -> None:
    """Refuse what can't fit in this process, and say what each way out would take."""
    settings, total = request.settings, len(experiments)
    count = settings.chains * settings.draws + request.prior_draws
    count += settings.particles * (request.method == "sis")
    largest = max({each.program: each for each in experiments}.values(), key=bytes_per_draw)
    at_once = total if request.shared else 1 if remote else min(total, CORES)
    working = 100 * settings.particles * largest.program.dim
    working += 2 * min(count, draws_per_slice(largest)) * bytes_per_draw(largest)

    def size(stored: bool, omit: Collection[str]) -> float:
        record = count * bytes_per_draw(largest, omit)
        return (
            (0 if stored else total * record)
            + at_once * record
            + min(at_once, CORES) * working * (not remote)
        )

    sites = [site for site in largest.program.sites_of("deterministic") if site.name not in request.omit]
    omit = [*request.omit, max(sites, key=lambda site: prod(site.shape)).name] if sites else []
    ways = (
        {"store=path, which keeps finished experiments on disk": size(True, request.omit)}
        if not stored
        else {}
    )
    if omit:
        ways[f"omit={omit}, which build_rom(..., model=) recomputes"] = size(stored, omit)
    if len(ways) == 2:
        ways["both"] = size(True, omit)
    advice = "; ".join(f"{need / 1e9:,.1f} GB with {way}" for way, need in ways.items())
    require_memory(
        size(stored, request.omit),
        f"{count:,} draws of {total} experiment(s), with working space,",
        f"It would take {advice}. Or ask for fewer draws." if ways else "Ask for fewer draws.",
    )
