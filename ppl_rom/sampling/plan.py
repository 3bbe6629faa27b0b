"""All that decides the draws of one call to `sample`, and the work of sampling any of its experiments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from ppl_rom.checks import check_counts
from ppl_rom.data.records import Records
from ppl_rom.program.flat import N_STEPS
from ppl_rom.results.layout import EXPERIMENT, TIME
from ppl_rom.results.replay import Replay
from ppl_rom.results.write import ExperimentResults
from ppl_rom.samplers.auto import Sampler, auto_samplers, named_samplers
from ppl_rom.samplers.experiment import Experiment
from ppl_rom.samplers.job import Job, Settings
from ppl_rom.sampling.outputs import make_record
from ppl_rom.sampling.shared import Joint

# What workflows pass as `method`: from the experiments to the method's name and a sampler for each of them.
Choose = Callable[[list[Experiment]], tuple[str, list[Sampler]]]


@dataclass(frozen=True)
class Request:
    """Nothing in it is traced or compiled, so it can be sent to another process."""

    model: Callable[..., Any]
    data: Records
    method: str | Choose
    settings: Settings
    streams: list[int]  # see `seed_sequence`
    shared: Sequence[str]
    omit: Sequence[str]
    prior_draws: int


class Plan:
    """A request's experiments with their samplers.

    Attributes:
        method: the name of the sampler that is tried first.
        tasks: the experiments that each task samples: one, or all of them if they share sites.
    """

    def __init__(self, request: Request, experiments: list[Experiment]) -> None:
        self.request, self.experiments = request, experiments
        data, everyone = request.data, list(range(len(experiments)))
        varying = {EXPERIMENT} if data.lengths is None else {EXPERIMENT, TIME}  # padding differs too
        split = [N_STEPS, *(name for name, array in data.arrays.items() if varying & set(array.dims))]
        self._joint = joint = Joint(experiments, request.shared, split) if request.shared else None
        self.tasks = [everyone] if joint else [[index] for index in everyone]
        self._targets = targets = [joint.experiment] if joint else experiments
        choose = auto_samplers if request.method == "auto" else request.method
        self.method, self._samplers = (
            choose(targets) if callable(choose) else (choose, named_samplers(choose, targets))
        )
        self._replay = Replay(request.model, data.others, request.omit) if request.omit else None

    def run(self, task: int, advance: Callable[[float], None]) -> dict[int, ExperimentResults]:
        """The records of one task, by experiment. They depend on no other task, nor on where this runs."""
        request, members = self.request, self.tasks[task]
        rng = np.random.default_rng([*request.streams, task])
        job = Job(self._targets[task], request.settings, rng, advance)
        draws = self._samplers[task](job)
        failed_checks = [f"{job.experiment.where}: {doubt}." for doubt in draws.failed_checks]
        records = {}
        for index, part in zip(members, self._joint.part(draws) if self._joint else [draws], strict=True):
            own = replace(job, experiment=self.experiments[index])
            records[index] = replace(
                make_record(own, part, request.prior_draws, self._replay), failed_checks=failed_checks
            )
        return records


def seed_sequence(seed: Any) -> list[int]:
    """An integer or a JAX key, as the start of the entropy of NumPy's generators."""
    if (
        isinstance(seed, jax.Array)
        and seed.size <= 2
        and not jax.dtypes.issubdtype(seed.dtype, np.signedinteger)
    ):
        return np.asarray(jax.random.key_data(seed)).tolist()
    check_counts(seed=(seed, 0))
    return [int(seed)]
