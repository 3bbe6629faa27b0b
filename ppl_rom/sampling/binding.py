"""Pairs each experiment's data with a program, so that as many as possible share one compilation.

Experiments of unequal length share the longest one's program if padding provably changes nothing. Otherwise
there is a program for each shape of the data; or for each experiment, if the model looks at its values.
"""

import logging
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ppl_rom.data.records import Records
from ppl_rom.program.flat import N_STEPS, NEEDS_VALUES, Program
from ppl_rom.program.leaks import gradient_needs_values
from ppl_rom.program.likelihood.imputation import impute_gaps, impute_masked
from ppl_rom.results.layout import EXPERIMENT, STATIC, TIME
from ppl_rom.samplers.experiment import Experiment, check_observations, idle_latents, spoiling_argument
from ppl_rom.types import Arrays, Model, PyTree

logger = logging.getLogger("ppl_rom")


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
    """Pairs each experiment's data with a traced program, using as few compilations as the model allows.

    It tries one program for all, padded to the longest; then one for each shape of data; then one for each
    experiment.
    """

    def __init__(self, model: Model, records: Records) -> None:
        self.records, self.model = records, model
        self.own = [records.experiment(index) for index in range(records.size(EXPERIMENT) or 1)]
        self.gaps = {name for arrays in self.own for name in arrays if np.isnan(arrays[name]).any()}

    def experiments(self) -> list[Experiment]:
        """Pair every experiment with a program, sharing programs as far as the model allows."""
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
        """Trace a program for one experiment alone, with its data built in as constants."""
        arrays = self.own[index]
        plain = {name: arrays[name].item() for name in arrays if STATIC in self.records.arrays[name].attrs}
        program = Program(model, self.records.others | arrays | plain, {})
        return replace(self._bound(index, program), data={}, arguments=dict(program.fixed))

    def _by_shape(self) -> list[Experiment]:
        """Pair the experiments with programs, tracing one for each distinct shape of their data."""
        programs, experiments = {}, []
        for index, arrays in enumerate(self.own):
            shapes = tuple(array.shape for array in arrays.values())
            if shapes not in programs:
                programs[shapes] = self._program(arrays)
            experiments.append(self._bound(index, programs[shapes]))
        return experiments

    def _padded(self) -> list[Experiment]:
        """Pad experiments of unequal length in time, so that all can share the longest one's program.

        Returns an empty list if the lengths are equal, or if padding would change the model's density.
        """
        if (lengths := self.records.lengths) is None:
            return []
        extra = (lengths.max() - lengths).tolist()  # rows of padding
        probed = int(np.where(extra, lengths, 0).argmax())  # the longest experiment that needs padding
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
            """Pad one experiment's `arrays` to the longest length, and record its true number of steps."""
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
        """Return an experiment's data at `length` steps, with each NaN replaced by its array's largest value.

        This is for testing padding, since a missing observation would hide what padding does to its
        likelihood.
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


def _check_inputs(experiment: Experiment, records: Records, index: int) -> None:
    """Refuse NaN in an argument that isn't observed, if it spoils the likelihood.

    NaN that the model masks or never uses is allowed.
    """
    observed = {name for site in experiment.program.sites_of("observed") for name in site.arguments}
    inputs = {name: value for name, value in experiment.data.items() if name not in observed}
    if name := spoiling_argument(experiment, inputs):
        gaps = np.argwhere(np.isnan(inputs[name]))
        raise ValueError(
            f"{name!r} holds NaN{experiment.where}{records.place(name, index, gaps[0])}, and only what the "
            "model observes may be missing. Fill it in first: interpolate it, say."
        )
