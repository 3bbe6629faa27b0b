"""Which engine follows a program: the first that passes its checks, on a ladder that its structure gives."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from ppl_rom.online.bank.islands import Islands
from ppl_rom.online.bank.particles import Particles
from ppl_rom.online.bank.population import ParameterBank
from ppl_rom.online.bank.proposal import MAX_PARAMETERS
from ppl_rom.online.bank.sigma_points import Gaussians, count_residuals
from ppl_rom.online.engine import Engine, Lost, Track, follow
from ppl_rom.online.filters import MAX_STATE, Named, refuse_carried
from ppl_rom.online.series import Rows, TracedStep
from ppl_rom.program.sites import refuse_discrete
from ppl_rom.samplers.checks.cross_check import is_linear
from ppl_rom.transport.derivatives import if_differentiable

logger = logging.getLogger("ppl_rom")

AUTO = "auto"
GUIDE = "guide"  # the maps, unchecked: they give each step's evidence, and readers go to `sample`

_ALLOWANCES = {"particles": 2**19, "many particles": 2**21}  # see `Bank`
_SMALL_STATE = 8  # up to here, particles are tried before a Gaussian


class Ladder:
    """The engines of one program, by name. A named `method` is a ladder of one rung."""

    def __init__(self, stepper: TracedStep, seed: int, method: str, options: Mapping[str, Any]) -> None:
        self.stepper, self.space, self.seed, self.options = stepper, stepper.space, seed, options
        self.rungs = self._choose() if method == AUTO else [method]
        self._engines: dict[str, Engine] = {}

    def __getitem__(self, name: str) -> Engine:
        if name not in self._engines:
            self._engines[name] = self._make(name)
        return self._engines[name]

    def follow(self, track: Track | None, rows: Sequence[Rows]) -> Track:
        """`track`, taken on to the end of `rows`. If its engine is lost, the next starts afresh."""
        track, reasons = track or Track(self.rungs[0], None, [], []), []
        for successor in [*self.rungs[self.rungs.index(track.engine) + 1 :], None]:
            try:
                return follow(self[track.engine], track, rows)
            except Lost as reason:
                logger.info("The Assimilator gives up its engine %r, since %s.", track.engine, reason)
                reasons.append(str(reason))
            if successor is None or (successor == GUIDE and not self._has_guide()):
                break
            track = Track(successor, None, [], [])
        raise ValueError(
            f"The data was refused, since no filter can follow it: {'; '.join(dict.fromkeys(reasons))}. "
            "Pass NaN for a reading that is wrong, narrow the priors, or use `sample` on the whole record."
        )

    def is_exact(self, name: str) -> bool:
        """Whether the engine is the Kalman filter, which needs no check."""
        kalman = name == "transport" and "data_rank" not in self.options
        return kalman and not self.space.parameter_dim and self._linear

    @cached_property
    def _linear(self) -> bool:
        """Whether the chain is linear-Gaussian, given θ."""
        discrete = any(site.discrete for site in self.space.sites)
        return not discrete and is_linear(self.space, self.space.args(self.stepper.example))

    def _choose(self) -> list[str]:
        space = self.space
        refuse_discrete(site for site in space.sites if site.name in space.parameters)
        if space.parameter_dim > MAX_PARAMETERS:
            raise ValueError(
                f"The program has {space.parameter_dim} static parameters; the limit is {MAX_PARAMETERS}. "
                "Use `sample`."
            )
        if self._linear:
            if space.parameter_dim:
                return ["gaussian", GUIDE]
            return ["transport" if space.state_dim + space.noise_dim <= 2 * MAX_STATE else "gaussian"]
        refuse_carried(space)
        if not count_residuals(self.stepper):
            return ["many particles", GUIDE]
        return ["particles"] * (space.state_dim <= _SMALL_STATE) + ["gaussian", "many particles", GUIDE]

    def _has_guide(self) -> bool:
        """The maps refuse discrete latents, bounded readings and steps without derivatives."""
        with suppress(ValueError), if_differentiable():
            return bool(self[GUIDE])
        return False

    def _make(self, name: str) -> Engine:
        space, kernels = self.space, self.space.kernels
        if name == "gaussian":
            return ParameterBank(
                space, self.seed, kernels.once(name, lambda: Gaussians(self.stepper, self._linear)), 0
            )
        if name in _ALLOWANCES:
            members = kernels.once("bank of particles", lambda: Particles(self.stepper))
            return (ParameterBank if space.parameter_dim else Islands)(
                space, self.seed, members, _ALLOWANCES[name]
            )
        return Named(self.stepper, self.seed, "transport" if name == GUIDE else name, self.options)
