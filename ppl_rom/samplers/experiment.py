"""Pairs each experiment's data with a program, so that as many as possible share one compilation.

Experiments of unequal length share the longest one's program if padding provably changes nothing. Otherwise
there is a program for each shape of the data; or for each experiment, if the model looks at its values.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from ppl_rom.data.records import Records
from ppl_rom.program.agreement import check_agreement
from ppl_rom.program.flat import N_STEPS, NEEDS_VALUES, Program
from ppl_rom.program.leaks import gradient_needs_values
from ppl_rom.program.likelihood.imputation import impute_gaps, impute_masked
from ppl_rom.program.likelihood.missing import check_gaps
from ppl_rom.program.markov import NotMarkovError
from ppl_rom.program.running import exclusive
from ppl_rom.program.sites import Site
from ppl_rom.program.statespace import StateSpace
from ppl_rom.results.layout import EXPERIMENT, STATIC, TIME
from ppl_rom.transport.target import Target
from ppl_rom.types import Arrays, Model, PyTree

logger = logging.getLogger("ppl_rom")

_SLICE_BYTES = 2**26  # of the sites that are computed at a time


@dataclass(frozen=True)
class Experiment:
    """One experiment's data, with the program that gives its posterior."""

    program: Program
    data: Arrays  # what the program takes; padded along time if the program is shared
    arguments: Mapping[str, PyTree]  # what the model takes, as the user gave it
    shapes: dict[str, tuple[int, ...]]  # of each site's value at this experiment's own length
    where: str  # words that place a message, such as " in experiment 'b'"

    @cached_property
    def target(self) -> Target:
        """The joint density of the latents' coordinates and this experiment's data."""
        return self.program.target(self.data)

    @cached_property
    def observations(self) -> Arrays:
        """The observed values by site name, without padding. Those that depend on latents are left out."""
        return self.crop(self.program.observations(self.data))

    @exclusive
    def state_space(self) -> StateSpace:
        """Return the program as a chain, checked once for all experiments, or raise NotMarkovError."""
        space = self.program.derived.once("state space", self._chain_or_reason)
        if isinstance(space, str):
            raise NotMarkovError(space)
        return space

    def noisy_space(self) -> StateSpace:
        """Return `state_space`, or raise NotMarkovError if its steps draw no noise."""
        if not (space := self.state_space()).noise_dim:
            raise NotMarkovError("its steps draw no noise")
        return space

    def _chain_or_reason(self) -> StateSpace | str:
        try:
            space = StateSpace(self.program, self.data)
            if space.noise_dim:  # no sampler evaluates the steps of other chains
                check_agreement(self.program, space, self.data)
        except NotMarkovError as reason:
            return str(reason)
        return space

    def recentred(self) -> "Experiment":
        """Return the same experiment, with its program in centred coordinates."""
        return replace(self, program=self.program.recentred(self.data))

    def crop(self, values: Mapping[str, np.ndarray], leading: int = 0) -> Arrays:
        """Drop the padding from site values, or pointwise densities, that have `leading` extra axes."""
        cropped = {}
        for name, value in values.items():
            sizes = zip(self.shapes[name], self.program.shapes[name], strict=True)
            ends = [None] * leading + [own if own != padded else None for own, padded in sizes]
            cropped[name] = value[tuple(map(slice, ends[: value.ndim]))]
        return cropped


def read_experiments(model: Model, records: Records) -> list[Experiment]:
    """Trace `model` on each experiment in `records`, and refuse data that can't be right."""
    try:
        experiments = _Binder(model, records).experiments()
        if keys := idle_latents(experiments):
            experiments = _Binder(impute_masked(model, keys), records).experiments()
    except (TypeError, ValueError, IndexError) as error:  # as shapes that don't fit raise
        if advice := records.advice_on_dims():
            error.add_note(advice)
        raise
    _check_time_axis(experiments[0].program, records)
    for index, experiment in enumerate(experiments):
        check_observations(experiment)
        _check_inputs(experiment, records, index)
    return experiments


class _Binder:
    """The ways to give each experiment a program, from the fewest compilations to the most."""

    def __init__(self, model: Model, records: Records) -> None:
        self.records, self.model = records, model
        self.own = [records.experiment(index) for index in range(records.size(EXPERIMENT) or 1)]
        self.gaps = {name for arrays in self.own for name in arrays if np.isnan(arrays[name]).any()}

    def experiments(self) -> list[Experiment]:
        """Bind the experiments in the first way that suits the model."""
        with suppress(*NEEDS_VALUES):
            experiments = self._padded() or self._by_shape()
            if not gradient_needs_values(experiments[0].program, experiments[0].data):
                return experiments
        logger.info("The model looks at the values of its data, so each experiment is traced on its own.")
        experiments = [self._alone(self.model, index) for index in range(len(self.own))]
        imputed = [experiment.program.imputed for experiment in experiments]
        if all(names == imputed[0] for names in imputed):
            return experiments
        model = impute_gaps(self.model, set().union(*imputed))  # all experiments need the same sites
        return [self._alone(model, index) for index in range(len(self.own))]

    def _program(self, data: Arrays, stoppable: int | None = None) -> Program:
        return Program(self.model, self.records.others, data, stoppable=stoppable, gaps=self.gaps)

    def _bound(self, index: int, program: Program) -> Experiment:
        arrays, where = self.own[index], self.records.where(index)
        return Experiment(program, arrays, self.records.others | arrays, program.shapes, where)

    def _alone(self, model: Model, index: int) -> Experiment:
        """Make the experiment's data part of a program of its own."""
        arrays = self.own[index]
        plain = {name: arrays[name].item() for name in arrays if STATIC in self.records.arrays[name].attrs}
        program = Program(model, self.records.others | arrays | plain, {})
        return replace(self._bound(index, program), data={}, arguments=dict(program.fixed))

    def _by_shape(self) -> list[Experiment]:
        programs, experiments = {}, []
        for index, arrays in enumerate(self.own):
            shapes = tuple(array.shape for array in arrays.values())
            if shapes not in programs:
                programs[shapes] = self._program(arrays)
            experiments.append(self._bound(index, programs[shapes]))
        return experiments

    def _padded(self) -> list[Experiment]:
        """Put experiments of unequal length on the longest one's program, unless that changes the density."""
        if (lengths := self.records.lengths) is None:
            return []
        extra = (lengths.max() - lengths).tolist()  # rows of padding
        probed = int(np.where(extra, lengths, 0).argmax())  # the longest experiment that has any
        short = self._program(self.own[probed])
        if not all(site.proper for site in short.latents if site.in_scan):  # padded steps must integrate to 1
            return []
        # The scan over the data may be one step shorter than it, and may follow another, such as a spin-up.
        steps = short.steps and short.steps + extra[probed]
        longest = self.own[lengths.argmax()]
        program = self._program(longest | {N_STEPS: np.zeros((), np.int32)}, steps)
        # Inside a scan the padding is masked, and repeats a valid entry; outside, it has to read as missing.
        blank = {name for site in program.sites_of("observed") if not site.in_scan for name in site.arguments}

        def pad(index: int, arrays: Arrays) -> Experiment:
            rows = extra[index]
            padded: dict[str, PyTree] = {N_STEPS: np.int32(steps - rows if steps else 0)}
            for name, array in arrays.items():
                widths = [(0, rows if dim == TIME else 0) for dim in _own_dims(self.records, name)]
                if not widths:
                    padded[name] = array
                elif name in blank and array.dtype.kind == "f":
                    padded[name] = np.pad(array, widths, constant_values=np.nan)
                else:
                    padded[name] = np.pad(array, widths, mode="edge")
            shapes = {}
            for name, shape in program.shapes.items():  # an axis is time if the two programs differ in it
                sizes = zip(shape, short.shapes.get(name, ()), strict=False)
                shapes[name] = tuple(size if size == least else size - rows for size, least in sizes)
            return replace(self._bound(index, program), data=padded, shapes=shapes)

        # Invalid data says nothing about padding, so another experiment's stands in for it. Otherwise mending
        # that data would change the program of all experiments, and a store would refuse to resume.
        for source in [probed, *range(len(self.own))]:
            whole = self._without_gaps(source, lengths[probed])
            probe = pad(probed, whole)
            if probe.shapes != short.shapes:
                break
            if _same_density(probe, short, whole):
                return [pad(index, arrays) for index, arrays in enumerate(self.own)]
            if _has_density(short, whole):
                break
        logger.info("Padding would change this model's density, so it is compiled once for each length.")
        return []

    def _without_gaps(self, index: int, length: int) -> Arrays:
        """Return an experiment's data at `length` steps, with a value seen elsewhere in each gap.

        A gap would hide what padding does to that reading.
        """
        records, whole = replace(self.records, lengths=np.full(len(self.own), length)), {}
        for name, array in records.experiment(index).items():
            largest = np.fmax.reduce(records.arrays[name].values, None)
            whole[name] = np.where(np.isnan(array), largest, array).astype(array.dtype)
        return whole


def _own_dims(records: Records, name: str) -> list:
    """Return the dimensions that one experiment's argument `name` has."""
    return [dim for dim in records.arrays[name].dims if dim != EXPERIMENT]


def _has_density(program: Program, data: Arrays) -> bool:
    """Tell whether the density is positive at the prior's centre, or at any of some random points."""
    points = np.random.default_rng(0).standard_normal((16, program.dim))
    points[0] = 0
    return any(np.isfinite(program.inspect(z, data)["terms"]).all() for z in points)


def _same_density(padded: Experiment, short: Program, data: Arrays) -> bool:
    """Tell whether, at one random point, the padded program agrees site by site with the unpadded one."""
    z = np.random.default_rng(0).uniform(-0.5, 0.5, padded.program.dim)
    blocks = padded.program.split(z)
    cut = [blocks[site.name][tuple(map(slice, site.block_shape))].ravel() for site in short.latents]
    expected = short.inspect(np.concatenate(cut), data)
    found = padded.program.inspect(z, padded.data)
    pairs = []
    for name, terms in expected["log_likelihood"].items():
        pairs.append((found["log_likelihood"][name].sum(), terms.sum()))
    for part in ("values", "log_prior"):
        for name, value in padded.crop(found[part]).items():
            pairs.append((value, expected[part][name]))
    tolerance = 1000 * np.finfo(short.dtype).eps
    for one, other in pairs:
        other = np.asarray(other, float)
        size = abs(other[np.isfinite(other)]).max(initial=0)
        if not np.allclose(one, other, rtol=0, atol=tolerance * size, equal_nan=True):
            return False
    return bool(np.isfinite(found["terms"]).all())


def idle_latents(experiments: list[Experiment]) -> set[str]:
    """Return the keys of the latents whose masked entries no other density depends on, as in a padded series.

    NumPyro leaves such entries flat, and the posterior without an integral.
    """
    keys = defaultdict(set)  # by whether their masked entries matter
    for experiment in experiments:
        for site in experiment.program.latents:
            if site.masked:
                keys[_masked_entries_matter(experiment, site)].add(site.key)
    return keys[False] - keys[True]


def _masked_entries_matter(experiment: Experiment, site: Site) -> bool | None:
    """Tell whether moving a latent's masked entries, near or far, changes any density. None if unclear."""
    program, rng = experiment.program, np.random.default_rng(0)
    indices, answer = program.split(np.arange(program.dim))[site.name], None

    def densities(z: np.ndarray) -> Arrays:
        outputs = program.inspect(z, experiment.data)
        return outputs["log_prior"] | outputs["log_likelihood"]

    for distance in 10.0 ** np.arange(8):
        z = rng.normal(0, 0.5, program.dim)
        before = densities(z)
        masked = before[site.name] == 0
        if masked.shape != indices.shape[: masked.ndim] or not masked.any():
            return None
        z[indices[masked]] += rng.normal(0, distance, indices[masked].shape)
        after = densities(z)
        if not all(np.array_equal(before[name], after[name], equal_nan=True) for name in before):
            return True
        if all(np.isfinite(terms).all() for terms in before.values()):
            answer = False
    return answer


def _check_time_axis(program: Program, records: Records) -> None:
    """Refuse a scan over another axis than time, which can go unnoticed when the sizes happen to fit."""
    for site in program.sites_of("observed"):
        for name in site.arguments if site.in_scan else ():
            dims = _own_dims(records, name) if name in records.arrays else []
            if TIME in dims[1:] and records.arrays[name].sizes[dims[0]] == site.shape[0]:
                raise ValueError(
                    f"{name!r} has dims {tuple(dims)}, but a scan runs along the first axis. Put time first: "
                    f"data.transpose({TIME!r}, ...)."
                )


def check_observations(experiment: Experiment) -> None:
    """Refuse infinite readings, and partly missing vectors whose distribution can't be marginalised."""
    for site in experiment.program.sites_of("observed"):
        if (value := experiment.observations.get(site.name)) is None:
            continue
        if np.isinf(value).any():
            raise ValueError(
                f"Site {site.name!r} is given infinite data{experiment.where}, first at index "
                f"{tuple(np.argwhere(np.isinf(value))[0].tolist())}. Mark missing readings with NaN."
            )
        check_gaps(site.name, site.indivisible, value)


def _check_inputs(experiment: Experiment, records: Records, index: int) -> None:
    """Refuse NaN in an input if it reaches the likelihood. A model may also step around it."""
    observed = {name for site in experiment.program.sites_of("observed") for name in site.arguments}
    inputs = {name: value for name, value in experiment.data.items() if name not in observed}
    if name := _spoiling_argument(experiment, inputs):
        gaps = np.argwhere(np.isnan(inputs[name]))
        raise ValueError(
            f"{name!r} holds NaN{experiment.where}{records.place(name, index, gaps[0])}, and only what the "
            "model observes may be missing. Fill it in first: interpolate it, say."
        )


def _spoiling_argument(experiment: Experiment, candidates: Arrays) -> str | None:
    """Name one of the `candidates` whose NaN alone makes the likelihood NaN at all of some random points."""
    filled = {}
    for name, value in candidates.items():
        if (gaps := np.isnan(value)).any():
            typical = 1 if gaps.all() else np.nanmean(value)
            filled[name] = np.where(gaps, typical, value)

    def spoiled(replaced: Arrays) -> bool:
        z = np.random.default_rng(0).standard_normal((16, experiment.program.dim))
        terms = experiment.program.evaluate(z, experiment.data | replaced)["log_likelihood"]
        by_point = (each.reshape(len(z), -1) for each in terms.values())
        return any(np.isnan(each).any(axis=1).all() for each in by_point)

    if not filled or not spoiled({}) or spoiled(filled):
        return None
    return next((name for name in filled if spoiled(filled | {name: candidates[name]})), None)


def zero_density_error(experiment: Experiment, tried: np.ndarray) -> ValueError:
    """Return an error that says which site rules out the points `tried`, all of which have zero density."""
    terms = experiment.program.evaluate(tried[:16], experiment.data)["log_likelihood"]
    sites = [name for name, values in terms.items() if not np.isfinite(values).all()]
    cause = f"The likelihood of {', '.join(map(repr, sites))}" if sites else "The prior density"
    problem = f"{cause} is zero or NaN at all {len(tried)} points tried{experiment.where}."
    if suspect := _spoiling_argument(experiment, experiment.data):
        return ValueError(
            f"{problem} {suspect!r} holds NaN, which means 'missing' only in obs= data without a latent "
            "mixed in. To use a reading that has gaps, use the value that numpyro.sample returns for it."
        )
    advice = (
        "Check that the data lies in its distribution's support, that scales are positive, and that the "
        "simulator stays finite; or give a feasible start with init=."
    )
    if experiment.program.dtype == np.float32:
        advice += " If a matrix is nearly singular, as with a tiny jitter, call numpyro.enable_x64() first."
    return ValueError(f"{problem} {advice}")


def bytes_per_draw(experiment: Experiment, omit: Collection[str] = ()) -> int:
    """Return the size of one draw's sites, less those to `omit`, with its pointwise log-likelihood."""
    sites = [site for site in experiment.program.sites_of("latent", "deterministic") if site.name not in omit]
    pointwise = experiment.program.graph.shapes["log_likelihood"].values()
    return sum(prod(item.shape) * item.dtype.itemsize for item in (*sites, *pointwise))


def draws_per_slice(experiment: Experiment) -> int:
    """Return how many draws' sites to compute at a time: a power of two, like the compiled blocks."""
    return 2 ** int(np.log2(max(_SLICE_BYTES / bytes_per_draw(experiment), 8)))
