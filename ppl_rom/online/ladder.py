"""Choose the filter that follows a program, and replace it when it fails its checks.

A program's structure gives a list of filters to try in turn, from the cheapest to the most general, which the
code calls a *ladder*. If all of them fail, the last resort is to run `sample` on all the data so far.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ppl_rom.online.bank.islands import Islands
from ppl_rom.online.bank.particles import Particles
from ppl_rom.online.bank.population import ParameterBank
from ppl_rom.online.bank.proposal import MAX_PARAMETERS
from ppl_rom.online.bank.sigma_points import Gaussians, count_residuals
from ppl_rom.online.checkpoint import Memory
from ppl_rom.online.engine import Engine, Lost
from ppl_rom.online.filters import MAX_STATE, NamedFilter, refuse_carried
from ppl_rom.online.series import TracedStep
from ppl_rom.program.sites import refuse_discrete
from ppl_rom.results import layout
from ppl_rom.samplers.auto import SamplingError
from ppl_rom.sampling.sample import sample
from ppl_rom.threads import one_blas_thread
from ppl_rom.transport.derivatives import if_differentiable
from ppl_rom.types import Arrays

logger = logging.getLogger("ppl_rom")

AUTO = "auto"
# The last filter to try: unchecked transport maps. They give each step's evidence, but `sample` gives draws.
GUIDE = "guide"
DEFAULT_DRAWS = 1000

_ALLOWANCES = {"particles": 2**19, "many particles": 2**21}  # limits on the mean work a step; see `Bank`
_SMALL_STATE = 8  # up to this state dimension, particle filters are tried before Gaussian ones
_CHAINS, _LEAST_DRAWS = 4, 250  # for `sample`


class Answer(NamedTuple):
    """Posterior draws of a program's sites, and the log evidence of the data that they are conditioned on."""

    values: Arrays  # by site, (draws, ...)
    log_evidence: float


@dataclass
class Ladder:
    """Runs a filter on the data in `memory`, and falls back on a more general one if it fails its checks.

    A `method` other than "auto" names the only filter that may be used.
    """

    stepper: TracedStep
    memory: Memory
    method: str = AUTO
    options: Mapping[str, object] = field(default_factory=dict)
    _answers: dict[tuple[int, int, int], Answer] = field(default_factory=dict, init=False)

    @cached_property
    def rungs(self) -> list[str]:
        """The names of the filters that suit this program, in the order in which they are tried."""
        if self.method != AUTO:
            return [self.method]
        space = self.stepper.space
        refuse_discrete(site for site in space.sites if site.name in space.parameters)
        if space.parameter_dim > MAX_PARAMETERS:
            raise ValueError(
                f"The program has {space.parameter_dim} static parameters; the limit is {MAX_PARAMETERS}. "
                "Use `sample`."
            )
        if self.stepper.linear:
            if space.parameter_dim:
                return ["gaussian", GUIDE]
            return ["transport" if space.state_dim + space.noise_dim <= 2 * MAX_STATE else "gaussian"]
        refuse_carried(space)
        if not count_residuals(self.stepper):
            return ["many particles", GUIDE]
        general = ["gaussian", "many particles", GUIDE]
        return ["particles", *general] if space.state_dim <= _SMALL_STATE else general

    @cached_property
    def engine(self) -> Engine:
        """The filter in use, which at first is the cheapest one that suits the program."""
        return self.make(self.rungs[0])

    @cached_property
    def default(self) -> "Ladder":
        """The filters of method="auto" on the same data, against which a user's chosen method is checked."""
        return Ladder(self.stepper, self.memory)

    @property
    def needs_check(self) -> bool:
        """True if the user chose the method, which then doesn't check itself.

        The exact Kalman filter is the exception, since it needs no check.
        """
        kalman = self.method == "transport" and "data_rank" not in self.options and self.stepper.affine
        return self.method != AUTO and not kalman

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood of all the data so far. `sample` gives it if no filter passed."""
        if self.engine.name == GUIDE:
            return self.sampled(DEFAULT_DRAWS, 0).log_evidence
        return float(np.sum(self.engine.log_evidence))

    @one_blas_thread()
    def follow(self) -> None:
        """Assimilate the new steps. If the filter fails its checks, the next one starts from step 0."""
        reasons = []
        for name in self.rungs[self.rungs.index(self.engine.name) :]:
            try:
                engine = self.engine if name == self.engine.name else self.make(name)
                engine.follow()
                self.engine = engine
                return
            except Lost as reason:
                logger.info("The Assimilator gives up its engine %r, since %s.", name, reason)
                reasons.append(str(reason))
        raise ValueError(
            f"The data was refused, since no filter can follow it: {'; '.join(dict.fromkeys(reasons))}. "
            "Pass NaN for a reading that is wrong, narrow the priors, or use `sample` on the whole record."
        )

    def make(self, name: str) -> Engine:
        """Build the filter called `name`, which has yet to assimilate any data."""
        stepper, space = self.stepper, self.stepper.space
        common = name, space, self.memory.rows, self.memory.settings["seed"]
        if name == "gaussian":
            return ParameterBank(*common, space.kernels.once(name, lambda: Gaussians(stepper)))
        if name in _ALLOWANCES:
            members = space.kernels.once("bank of particles", lambda: Particles(space))
            bank = ParameterBank if space.parameter_dim else Islands
            return bank(*common, members, _ALLOWANCES[name])
        if name != GUIDE:
            return NamedFilter(*common, name, self.options)
        # The transport maps refuse discrete latents, bounded readings and steps without derivatives.
        with suppress(ValueError), if_differentiable():
            return NamedFilter(*common, "transport", {})
        raise Lost("transport maps don't apply")

    def sample(self, rows: Arrays, draws: int, seed: int) -> Answer:
        """Draw the posterior given all of `rows` at once. Raises `SamplingError` if it fails its checks."""
        model = partial(self.stepper.model, **self.stepper.constants)
        each = max(-(-draws // _CHAINS), _LEAST_DRAWS)
        try:
            idata = sample(model, rows, draws=each, chains=_CHAINS, seed=seed, progress=False)
        except SamplingError as error:
            raise SamplingError(
                "The Assimilator's filters failed their checks, and so did `sample` on its record. It "
                f"still holds all its data. {error}",
                error.idata,
                error.failed,
            ) from error
        kept = np.divmod(np.random.default_rng(seed).permutation(_CHAINS * each)[:draws], each)
        values = {str(name): site.values[kept] for name, site in idata["posterior"].items()}
        return Answer(values, float(idata["sample_stats"].get(layout.LOG_EVIDENCE, np.nan)))

    def sampled(self, draws: int, seed: int) -> Answer:
        """Run `sample` on all the data. The latest answer is kept, for callers who ask again."""
        key = len(self.memory.rows), draws, seed
        if key not in self._answers:
            self._answers = {key: self.sample(self.memory.series(), draws, seed)}
        return self._answers[key]

    def branch(self, memory: Memory) -> "Ladder":
        """Return an independent copy that goes on filtering with `memory`, which is a copy of the data."""
        other, engine = replace(self, memory=memory), self.engine
        records, log_evidence = list(engine.records), list(engine.log_evidence)
        other.engine = replace(engine, rows=memory.rows, records=records, log_evidence=log_evidence)
        return other
