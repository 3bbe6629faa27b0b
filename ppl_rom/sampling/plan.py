"""All that decides the draws of one call to `sample`, and the work of sampling any of its experiments."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from math import prod

import jax
import numpy as np

from ppl_rom.checks import check_counts
from ppl_rom.data.records import Records
from ppl_rom.memory import require_memory
from ppl_rom.results.replay import Replay
from ppl_rom.results.write import ExperimentResults
from ppl_rom.samplers.auto import choose_sampler
from ppl_rom.samplers.experiment import Experiment, bytes_per_draw, draws_per_slice
from ppl_rom.samplers.job import Job, Sampler, Settings
from ppl_rom.sampling.outputs import draw_prior, make_record
from ppl_rom.sampling.shared import Joint
from ppl_rom.threads import CORES
from ppl_rom.types import Model, Seed

# What workflows pass as `method`: from the experiments to the method's name and its sampler.
Choose = Callable[[list[Experiment]], tuple[str, Sampler]]


@dataclass
class Plan:
    """The model, data and settings of one call to `sample`, and the means to sample any of its experiments.

    Only the field `experiments` holds traced programs, so the others can be pickled for a worker. Making a
    plan costs nothing, so that `require_memory` can refuse it at once. `prepare` sets the attributes.

    Attributes:
        first_method: the name of the sampler that is tried first.
        tasks: the experiments that each task samples: one, or all of them if they share sites.
    """

    experiments: list[Experiment]
    model: Model
    data: Records
    method: str | Choose
    settings: Settings
    streams: list[int]  # the seed of NumPy's generators, from `seed_sequence`
    shared: list[str]
    omit: list[str]
    prior_draws: int

    def prepare(self) -> None:
        """Divide the work into tasks, and choose their sampler. This may trace and compile the program."""
        self._replay = Replay(self.model, self.data.others, self.omit)
        everyone = list(range(len(self.experiments)))
        self._joint = Joint(self.experiments, self.shared, self.data) if self.shared else None
        self.tasks = [everyone] if self._joint else [[index] for index in everyone]
        self._targets = [self._joint.experiment] if self._joint else self.experiments
        choose = self.method if callable(self.method) else partial(choose_sampler, self.method)
        self.first_method, self._sampler = choose(self._targets)

    def run(self, task: int, advance: Callable[[float], None]) -> dict[int, ExperimentResults]:
        """Sample one task's experiments. The results depend on no other task, nor on where this runs."""
        target, rng = self._targets[task], np.random.default_rng([*self.streams, task])
        draws = self._sampler(Job(target, self.settings, rng, advance))
        parts = self._joint.part(draws) if self._joint else [draws]
        records = {}
        for index, part in zip(self.tasks[task], parts, strict=True):
            record = make_record(self.experiments[index], part, self.settings.chains, self._replay)
            record.prior = draw_prior(self.experiments[index], rng, self.prior_draws, self.omit)
            record.failed_checks = [f"{target.where}: {reason}." for reason in draws.failed_checks]
            records[index] = record
        return records

    def require_memory(self, stored: bool, remote: bool) -> None:
        """Refuse a call whose draws can't fit in memory, and say how much store= or omit= would need.

        Args:
            stored: whether finished experiments go to a store.
            remote: whether a cluster's workers do the sampling.
        """
        settings, total = self.settings, len(self.experiments)
        count = settings.chains * settings.draws + self.prior_draws
        if self.method == "sis":
            count += settings.particles
        largest = max({each.program: each for each in self.experiments}.values(), key=bytes_per_draw)
        threads = 0 if remote else min(total, CORES)
        in_progress = total if self.shared else max(threads, 1)
        working = 100 * settings.particles * largest.program.dim
        working += 2 * min(count, draws_per_slice(largest)) * bytes_per_draw(largest)

        def size(stored: bool, omit: Collection[str]) -> float:
            held = in_progress if stored else in_progress + total
            return held * count * bytes_per_draw(largest, omit) + threads * working

        ways = {}
        if not stored:
            ways["store=path, which keeps finished experiments on disk"] = size(True, self.omit)
        computed = largest.program.sites_of("deterministic")
        if sites := [site for site in computed if site.name not in self.omit]:
            omit = [*self.omit, max(sites, key=lambda site: prod(site.shape)).name]
            ways[f"omit={omit}, which build_rom(..., model=) recomputes"] = size(stored, omit)
            if not stored:
                ways["both"] = size(True, omit)
        options = "; ".join(f"{need / 1e9:,.1f} GB with {way}" for way, need in ways.items())
        advice = f"It would take {options}. Or ask for fewer draws." if ways else "Ask for fewer draws."
        what = f"{count:,} draws of {total} experiment(s), with working space,"
        require_memory(size(stored, self.omit), what, advice)


def seed_sequence(seed: Seed) -> list[int]:
    """Turn an integer or a JAX key into the numbers that seed NumPy's generators."""
    if (
        isinstance(seed, jax.Array)
        and seed.size <= 2
        and not jax.dtypes.issubdtype(seed.dtype, np.signedinteger)
    ):
        return np.asarray(jax.random.key_data(seed)).tolist()
    check_counts(seed=(seed, 0))
    return [int(seed)]
