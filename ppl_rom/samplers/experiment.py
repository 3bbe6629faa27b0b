"""Pairs each experiment's data with a program, so that as many as possible share one compilation."""

import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import jax
import numpy as np

from ppl_rom.data.records import Records
from ppl_rom.program.agreement import check_agreement
from ppl_rom.program.flat import N_STEPS, Program
from ppl_rom.program.leaks import gradient_needs_values
from ppl_rom.program.likelihood.imputation import impute_gaps, impute_masked
from ppl_rom.program.likelihood.missing import check_gaps
from ppl_rom.program.markov import NotMarkovError
from ppl_rom.program.scan import HANDLER_LOCK
from ppl_rom.program.sites import Site
from ppl_rom.program.statespace import StateSpace
from ppl_rom.results.layout import EXPERIMENT, STATIC, TIME
from ppl_rom.transport.target import Target

logger = logging.getLogger("ppl_rom")

_SLICE_BYTES = 2**26  # of the sites that are computed at a time

# Raised when a program looks at the values of a traced array.
NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


@dataclass(frozen=True)
class Experiment:
    program: Program
    data: dict[str, Any]  # what the program takes; padded along time if the program is shared
    arguments: dict[str, Any]  # what the model takes, as the user gave it
    shapes: dict[str, tuple[int, ...]]  # of each site's value at this experiment's own length
    where: str  # see `Records.where`

    @cached_property
    def target(self) -> Target:
        return self.program.target(self.data)

    @cached_property
    def observations(self) -> dict[str, np.ndarray]:
        return self.crop(self.program.observations(self.data))

    def state_space(self) -> StateSpace:
        """The program as a chain, read and checked once for all experiments; or `NotMarkovError`."""
        with HANDLER_LOCK:
            if self.program.state_space is None:
                self.program.state_space = self._read_chain()
        if isinstance(self.program.state_space, str):
            raise NotMarkovError(self.program.state_space)
        return self.program.state_space

    def noisy_space(self) -> StateSpace:
        """`state_space`, if its steps draw noise."""
        space = self.state_space()
        if not space.noise_dim:
            raise NotMarkovError("its steps draw no noise")
        return space

    def _read_chain(self) -> StateSpace | str:
        """The chain, or why there is none."""
        try:
            space = StateSpace(self.program, self.data)
            if space.noise_dim:  # no sampler evaluates the steps of other chains
                check_agreement(self.program, space, self.data)
        except NotMarkovError as reason:
            return str(reason)
        return space

    def recentred(self) -> "Experiment":
        return replace(self, program=self.program.recentred(self.data))

    def crop(self, values: Mapping[str, np.ndarray], leading: int = 0) -> dict[str, np.ndarray]:
        """Drop the padding from site values, or pointwise densities, that have `leading` extra axes."""
        cropped = {}
        for name, value in values.items():
            own, padded = self.shapes[name], self.program.shapes[name]
            ends = [size if size != full else None for size, full in zip(own, padded, strict=True)]
            cropped[name] = value[tuple(slice(end) for end in [None] * leading + ends)[: value.ndim]]
        return cropped


def read_experiments(model: Callable[..., Any], data: Records) -> list[Experiment]:
    own = [data.experiment(index) for index in range(data.size(EXPERIMENT) or 1)]
    try:
        experiments = _traced(model, data, own)
        if keys := idle_latents(experiments):
            experiments = _traced(impute_masked(model, keys), data, own)
    except (TypeError, ValueError, IndexError) as error:  # as shapes that don't fit raise
        if advice := data.advice_on_dims():
            error.add_note(advice)
        raise
    _check_time_axis(experiments[0].program, data)
    for index, experiment in enumerate(experiments):
        check_observations(experiment)
        _check_inputs(experiment, data, index)
    return experiments


def idle_latents(experiments: list[Experiment]) -> set[str]:
    """The keys of the latents whose masked entries no other density depends on, as in a padded series.

    NumPyro leaves such entries flat, and the posterior without an integral.
    """
    idle: set[str] = set()
    used: set[str] = set()
    for experiment in experiments:
        for site in experiment.program.latents:
            if site.masked and (changes := _masked_entries_matter(experiment, site)) is not None:
                (used if changes else idle).add(site.key)
    return idle - used


def _masked_entries_matter(experiment: Experiment, site: Site) -> bool | None:
    """Whether moving them, near and far, changes any site's density at random points. None if unclear."""
    program, rng = experiment.program, np.random.default_rng(0)
    indices, answer = program.split(np.arange(program.dim))[site.key], None

    def densities(z: np.ndarray) -> dict[str, np.ndarray]:
        outputs = program.inspect(z, experiment.data)
        return outputs["log_prior"] | outputs["log_likelihood"]

    for distance in 10.0 ** np.arange(8):
        z = rng.normal(0, 0.5, program.dim)
        before = densities(z)
        masked = before[site.name] == 0
        if masked.shape != indices.shape[: masked.ndim] or not masked.any():
            return None
        z[indices[masked]] += rng.normal(0, distance, indices[masked].shape)
        if not all(
            np.array_equal(before[name], terms, equal_nan=True) for name, terms in densities(z).items()
        ):
            return True
        if all(np.isfinite(terms).all() for terms in before.values()):
            answer = False
    return answer


def _traced(model: Callable[..., Any], data: Records, own: list[dict[str, Any]]) -> list[Experiment]:
    with suppress(*NEEDS_VALUES):
        experiments = _padded(model, data, own) or _by_shape(model, data, own)
        if not gradient_needs_values(experiments[0].program, experiments[0].data):
            return experiments
    logger.info("The model looks at the values of its data, so each experiment is traced on its own.")
    experiments = _one_by_one(model, data, own)
    imputed = [experiment.program.imputed for experiment in experiments]
    if any(names != imputed[0] for names in imputed):  # all experiments need the same sites
        return _one_by_one(impute_gaps(model, set().union(*imputed)), data, own)
    return experiments


def _one_by_one(model: Callable[..., Any], data: Records, own: list[dict[str, Any]]) -> list[Experiment]:
    experiments = []
    for index, arrays in enumerate(own):
        plain = {name: arrays[name].item() for name in arrays if STATIC in data.arrays[name].attrs}
        program = Program(model, data.others | arrays | plain, {})
        experiments.append(Experiment(program, {}, dict(program.fixed), program.shapes, data.where(index)))
    return experiments


def _with_gaps(own: list[dict[str, Any]]) -> set[str]:
    """The arguments that hold NaN in any experiment."""
    return {name for arrays in own for name, array in arrays.items() if np.isnan(array).any()}


def _by_shape(model: Callable[..., Any], data: Records, own: list[dict[str, Any]]) -> list[Experiment]:
    programs: dict[Any, Program] = {}
    experiments = []
    for index, arrays in enumerate(own):
        shapes = tuple(array.shape for array in arrays.values())
        if shapes not in programs:
            programs[shapes] = Program(model, data.others, arrays, gaps=_with_gaps(own))
        program = programs[shapes]
        experiments.append(
            Experiment(program, arrays, data.others | arrays, program.shapes, data.where(index))
        )
    return experiments


def _padded(model: Callable[..., Any], data: Records, own: list[dict[str, Any]]) -> list[Experiment]:
    """Experiments of unequal length on the longest one's program; none if padding would change the answer."""
    if data.lengths is None:
        return []
    lengths, longest = data.lengths, int(data.lengths.max())
    probed = int(np.where(lengths < longest, lengths, 0).argmax())
    short = Program(model, data.others, own[probed], gaps=(gaps := _with_gaps(own)))
    if not all(site.proper for site in short.latents if site.in_scan):  # padded steps must integrate to one
        return []
    # The scan over the data may be one step shorter than it, and may follow another, such as a spin-up.
    steps = short.steps and short.steps + longest - int(lengths[probed])
    program = Program(
        model, data.others, own[lengths.argmax()] | {N_STEPS: np.int32(0)}, stoppable=steps, gaps=gaps
    )
    # Inside a scan the padding is masked, and repeats a valid entry; outside, it has to read as missing.
    blank = {name for site in program.sites_of("observed") if not site.in_scan for name in site.arguments}

    def pad(index: int, arrays: dict[str, Any]) -> Experiment:
        extra = longest - lengths[index]
        padded: dict[str, Any] = {N_STEPS: np.int32(steps - extra if steps else 0)}
        for name, array in arrays.items():
            widths = [(0, extra * (dim == TIME)) for dim in data.arrays[name].dims if dim != EXPERIMENT]
            gaps = name in blank and array.dtype.kind == "f"
            fill: dict[str, Any] = {"constant_values": np.nan} if gaps else {"mode": "edge"}
            padded[name] = np.pad(array, widths, **fill) if widths else array
        shapes = {
            name: tuple(
                size - extra * (size != least) for size, least in zip(shape, least_shape, strict=False)
            )
            for (name, shape), least_shape in zip(program.shapes.items(), short.shapes.values(), strict=False)
        }
        return Experiment(program, padded, data.others | arrays, shapes, data.where(index))

    # A gap in the probe would hide whatever padding does to that reading, so gaps get a value seen elsewhere.
    whole = {
        name: np.where(np.isnan(array), np.fmax.reduce(data.arrays[name].values, None), array).astype(
            array.dtype
        )
        for name, array in own[probed].items()
    }
    probe = pad(probed, whole)
    if probe.shapes == short.shapes and _same_density(probe, short, whole):
        return [pad(index, arrays) for index, arrays in enumerate(own)]
    logger.info("Padding would change this model's density, so it is compiled once for each length.")
    return []


def _same_density(padded: Experiment, short: Program, data: dict[str, Any]) -> bool:
    """Whether, at one random point, the padded program agrees site by site with the unpadded one."""
    z = np.random.default_rng(0).uniform(-0.5, 0.5, padded.program.dim)
    blocks = padded.program.split(z)
    short_z = np.concatenate(
        [blocks[site.key][tuple(map(slice, site.block_shape))].ravel() for site in short.latents]
    )
    expected, found = short.inspect(short_z, data), padded.program.inspect(z, padded.data)
    pairs = [
        (found["log_likelihood"][name].sum(), terms.sum())
        for name, terms in expected["log_likelihood"].items()
    ]
    for part in ("values", "log_prior"):
        pairs += [(value, expected[part][name]) for name, value in padded.crop(found[part]).items()]
    tolerance = 1000 * np.finfo(short.dtype).eps
    return bool(np.isfinite(found["terms"]).all()) and all(
        np.allclose(a, b, rtol=0, atol=tolerance * np.abs(b[np.isfinite(b)]).max(initial=0), equal_nan=True)
        for a, b in ((np.asarray(a, float), np.asarray(b, float)) for a, b in pairs)
    )


def _check_time_axis(program: Program, data: Records) -> None:
    """A scan over another axis than time can go unnoticed when the sizes happen to fit."""
    for site in program.sites_of("observed"):
        for name in site.arguments if site.in_scan else ():
            dims = [dim for dim in data.arrays[name].dims if dim != EXPERIMENT] if name in data.arrays else []
            if TIME in dims[1:] and data.arrays[name].sizes[dims[0]] == site.shape[0]:
                raise ValueError(
                    f"{name!r} has dims {tuple(dims)}, but a scan runs along the first axis. Put time first: "
                    f"data.transpose({TIME!r}, ...)."
                )


def check_observations(experiment: Experiment) -> None:
    for site in experiment.program.sites_of("observed"):
        if (value := experiment.observations.get(site.name)) is None:
            continue
        if np.isinf(value).any():
            raise ValueError(
                f"Site {site.name!r} is given infinite data{experiment.where}, first at index "
                f"{tuple(np.argwhere(np.isinf(value))[0].tolist())}. Mark missing readings with NaN."
            )
        check_gaps(site.name, site.indivisible, value)


def _check_inputs(experiment: Experiment, data: Records, index: int) -> None:
    """Refuse NaN in an input if it reaches the likelihood. A model may also step around it."""
    observed = {name for site in experiment.program.sites_of("observed") for name in site.arguments}
    inputs = {name: value for name, value in experiment.data.items() if name not in observed}
    if (name := _spoiling_argument(experiment, inputs)) is not None:
        gaps = np.argwhere(np.isnan(inputs[name]))
        raise ValueError(
            f"{name!r} holds NaN{experiment.where}{data.place(name, index, gaps[0])}, and only what the "
            "model observes may be missing. Fill it in first: interpolate it, say."
        )


def _spoiling_argument(experiment: Experiment, candidates: Mapping[str, Any]) -> str | None:
    """One whose NaN alone makes the likelihood NaN at some random points, all of them."""
    filled = {
        name: np.where(gaps, np.ones_like(value) if gaps.all() else np.nanmean(value), value)
        for name, value in candidates.items()
        if (gaps := np.isnan(value)).any()
    }
    if not filled:
        return None
    z = np.random.default_rng(0).standard_normal((16, experiment.program.dim))

    def spoiled(replaced: Mapping[str, Any]) -> bool:
        terms = experiment.program.evaluate(z, {**experiment.data, **replaced})["log_likelihood"]
        return any(np.isnan(each.reshape(len(z), -1)).any(1).all() for each in terms.values())

    if not spoiled({}) or spoiled(filled):
        return None
    return next((name for name in filled if spoiled(filled | {name: candidates[name]})), None)


def zero_density_error(experiment: Experiment, tried: np.ndarray) -> ValueError:
    """Says which site rules out the points `tried`, all of which have zero density."""
    terms = experiment.program.evaluate(tried[:16], experiment.data)["log_likelihood"]
    sites = [name for name, values in terms.items() if not np.isfinite(values).all()]
    suspect = _spoiling_argument(experiment, experiment.data)
    cause = f"The likelihood of {', '.join(map(repr, sites))}" if sites else "The prior density"
    advice = (
        f"{suspect!r} holds NaN, which means 'missing' only in obs= data without a latent mixed in. To use a "
        "reading that has gaps, use the value that numpyro.sample returns for it."
        if suspect
        else "Check that the data lies in its distribution's support, that scales are positive, and that the "
        "simulator stays finite; or give a feasible start with init=."
    )
    if not suspect and experiment.program.dtype == np.float32:
        advice += " If a matrix is nearly singular, as with a tiny jitter, call numpyro.enable_x64() first."
    return ValueError(f"{cause} is zero or NaN at all {len(tried)} points tried{experiment.where}. {advice}")


def bytes_per_draw(experiment: Experiment, omit: Collection[str] = ()) -> int:
    sites = [site for site in experiment.program.sites_of("latent", "deterministic") if site.name not in omit]
    pointwise = experiment.program.graph.shapes["log_likelihood"].values()
    return sum(prod(item.shape) * item.dtype.itemsize for item in (*sites, *pointwise))


def draws_per_slice(experiment: Experiment) -> int:
    """A power of two, like the blocks that programs are compiled for."""
    return 2 ** int(np.log2(max(_SLICE_BYTES / bytes_per_draw(experiment), 8)))
