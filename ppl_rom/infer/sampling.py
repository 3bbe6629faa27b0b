"""`sample`: a NumPyro program and its data in, InferenceData out."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from threading import Event
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from ppl_rom.infer.auto import METHODS, Sampler, SamplingError, auto_samplers, named_samplers
from ppl_rom.infer.data import Dims, Record, read_data
from ppl_rom.infer.experiments import Experiment, read_experiments
from ppl_rom.infer.job import Job, Settings
from ppl_rom.infer.records import bytes_per_draw, draw_prior, label_results, make_record
from ppl_rom.infer.shared import Joint
from ppl_rom.memory import require_memory
from ppl_rom.program.flat import N_STEPS
from ppl_rom.results import write
from ppl_rom.results.layout import EXPERIMENT, TIME
from ppl_rom.threads import CORES, one_blas_thread, thread_map

_LEAST_PARTICLES = 256

# What workflows pass as `method`: from the experiments to the method's name and a sampler for each of them.
Choose = Callable[[list[Experiment]], tuple[str, list[Sampler]]]


def sample(
    model: Callable[..., Any],
    data: Record | Sequence[Record] | None = None,
    *,
    method: str | Choose = "auto",
    draws: int = 250,
    chains: int = 4,
    seed: Any = 0,
    dims: Dims | None = None,
    coords: Mapping[str, Any] | None = None,
    attrs: Mapping[str, Mapping[str, Any]] | None = None,
    lengths: Sequence[int] | None = None,
    shared: str | Sequence[str] = (),
    warmup: int = 500,
    particles: int | None = None,
    init: Mapping[str, Any] | None = None,
    prior_draws: int = 0,
    progress: bool = True,
) -> Any:
    """Draw from the posterior of a NumPyro program, for each experiment in `data`.

    Args:
        model: the program for one experiment. NaN in what it observes means missing.
        data: its keyword arguments, as a dict or a Dataset (whose other variables are left alone). A variable
            with an ``experiment`` dimension is split. Or a list of such records, one for each experiment,
            which may differ in length.
        method: "smc", "transport", "nuts", "sis", or "auto", which starts with the cheapest that fits,
            checks it, moves on for the experiments that fail, and logs why to the "ppl_rom" logger.
        draws: per chain and experiment.
        chains: for "smc" and "sis", the draws are cut into this many runs.
        seed: an integer or a JAX key. Each experiment has a stream of its own.
        dims: names for the last axes of sites and plain arrays, as in ArviZ.
        coords: labels along those dimensions.
        attrs: attributes by site, such as ``{"x": {"units": "K"}}``.
        lengths: how many time steps of each experiment count, if `data` is padded.
        shared: latent sites that have one value for all experiments, such as a sensor's calibration.
        warmup: NUTS's tuning steps per chain.
        particles: the population of "smc" and "sis". By default ``chains * draws``, and at least 256.
        init: values of latent sites at which the search for modes, and NUTS, start.
        prior_draws: how many draws per experiment go into the ``prior`` group.
        progress: whether to show a progress bar.

    Returns:
        ArviZ's InferenceData (a DataTree from ArviZ 1 on). ``posterior`` is equally weighted.

    Raises:
        SamplingError: if "auto" runs out of methods. A method that was named warns instead.
    """
    if method not in METHODS and not callable(method):
        raise ValueError(f"Unknown method {method!r}: choose one of {', '.join(METHODS)}.")
    _check_counts(draws=(draws, 1), chains=(chains, 1), warmup=(warmup, 0), prior_draws=(prior_draws, 0))
    particles = max(chains * draws, _LEAST_PARTICLES) if particles is None else particles
    _check_counts(particles=(particles, 2 if method == "sis" else max(chains * draws, 2)))
    streams = _seed_sequence(seed)
    given = read_data(model, data, dims or {}, coords or {}, lengths)
    experiments = read_experiments(model, given)
    labels = label_results(given, experiments, dims or {}, attrs or {})
    settings = Settings(chains, draws, warmup, particles, _checked_init(init or {}, experiments[0]))
    _check_memory(experiments, settings, method, prior_draws)
    shared = [shared] if isinstance(shared, str) else list(shared)
    if shared and settings.init:
        raise ValueError("init= can't be combined with shared=. Leave it out, or narrow the priors instead.")
    varying = {EXPERIMENT} if given.lengths is None else {EXPERIMENT, TIME}  # padding differs too
    split = [N_STEPS, *(name for name, array in given.arrays.items() if varying & set(array.dims))]
    joint = Joint(experiments, shared, split) if shared else None
    tasks = [joint.experiment] if joint else experiments
    choose = auto_samplers if method == "auto" else method
    first, samplers = choose(tasks) if callable(choose) else (choose, named_samplers(choose, tasks))

    stopped = Event()
    bar = tqdm(total=len(tasks), desc=first, disable=not progress, bar_format=_BAR)

    def advance(share: float) -> None:
        if stopped.is_set():
            raise InterruptedError
        bar.update(min(share, bar.total - bar.n))

    def run(index: int) -> tuple[list[write.Record], list[str]]:
        job = Job(tasks[index], settings, np.random.default_rng([*streams, index]), advance)
        result = samplers[index](job)
        parts = zip(experiments, joint.part(result), strict=True) if joint else [(job.experiment, result)]
        records = [make_record(replace(job, experiment=own), part, prior_draws) for own, part in parts]
        return records, [f"{job.experiment.where}: {doubt}." for doubt in result.doubts]

    try:
        with bar, one_blas_thread():
            results = thread_map(run, range(len(tasks)))
    finally:
        stopped.set()
    records = [record for own, _ in results for record in own]
    idata = write.to_inference_data(records, labels, {"method": first}, shared)
    if doubts := [own for _, own in results if own]:
        message = f"The draws are unreliable{doubts[0][0]}"
        message += f" So are those of {len(doubts) - 1} more experiment(s)." * (len(doubts) > 1)
        if method == "auto":
            raise SamplingError(
                f"{message} No method passed its checks; this error's .idata has the best draws. Try more "
                "draws= or particles=, a start with init=, tighter priors or a shorter record.",
                idata,
                [index for index in range(len(records)) if results[0 if joint else index][1]],
            )
        warnings.warn(message, stacklevel=2)
    return idata


def sample_prior(
    model: Callable[..., Any],
    data: Record | Sequence[Record] | None = None,
    *,
    draws: int = 1000,
    seed: Any = 0,
    dims: Dims | None = None,
    coords: Mapping[str, Any] | None = None,
    attrs: Mapping[str, Mapping[str, Any]] | None = None,
    lengths: Sequence[int] | None = None,
) -> Any:
    """What `sample` gives with ``prior_draws=draws``, less the posterior: the ``prior`` group and the data."""
    _check_counts(draws=(draws, 1))
    streams = _seed_sequence(seed)
    given = read_data(model, data, dims or {}, coords or {}, lengths)
    experiments = read_experiments(model, given)
    labels = label_results(given, experiments, dims or {}, attrs or {})
    _check_memory(experiments, Settings(0, 0, 0, 0, {}), "prior", draws)
    records = [
        write.Record(
            {}, {}, own.observations, {}, {}, draw_prior(own, np.random.default_rng([*streams, index]), draws)
        )
        for index, own in enumerate(experiments)
    ]
    return write.to_inference_data(records, labels, {"method": "prior"})


_BAR = "{l_bar}{bar}| {n:.1f}/{total} experiments [{elapsed}<{remaining}]"


def _seed_sequence(seed: Any) -> list[int]:
    if (
        isinstance(seed, jax.Array)
        and seed.size <= 2
        and not jax.dtypes.issubdtype(seed.dtype, np.signedinteger)
    ):
        return np.asarray(jax.random.key_data(seed)).tolist()
    _check_counts(seed=(seed, 0))
    return [int(seed)]


def _check_counts(**counts: tuple[Any, int]) -> None:
    for name, (value, least) in counts.items():
        if not isinstance(value, Integral) or value < least:
            raise ValueError(f"{name}= must be a whole number of at least {least}; got {value!r}.")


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


def _check_memory(experiments: list[Experiment], settings: Settings, method: Any, prior_draws: int) -> None:
    count = settings.chains * settings.draws + prior_draws + settings.particles * (method == "sis")
    sizes = [count * bytes_per_draw(experiment) for experiment in experiments]
    population = 100 * settings.particles * max(experiment.program.dim for experiment in experiments)
    require_memory(
        len(sizes) * max(sizes) + min(len(sizes), CORES) * (max(sizes) + population),
        f"{count:,} draws of {len(sizes)} experiment(s), with working space,",
        "Ask for fewer draws, or record fewer deterministic sites.",
    )
