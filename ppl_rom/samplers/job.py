"""What a sampler is given for one experiment, and what it gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ppl_rom.samplers.experiment import Experiment

TOO_MANY_MODES = "the posterior has more modes than a map can hold; try method='smc'"


@dataclass(frozen=True)
class Settings:
    chains: int
    draws: int  # per chain
    warmup: int
    particles: int
    init: Mapping[str, Any]


@dataclass(frozen=True)
class Job:
    experiment: Experiment
    settings: Settings
    rng: np.random.Generator  # this experiment's own stream
    advance: Callable[[float], None]  # reports a share of the work as done; raises if the run was stopped
    thorough: bool = True  # False if "auto" will come back to this method with more effort, should it fail


@dataclass
class Draws:
    """A sampler's answer, in the program's coordinates or in those of `sites`."""

    z: np.ndarray  # (chains * draws, dim), equally weighted, chain by chain
    stats: dict[str, Any]  # one figure for the experiment
    draw_stats: dict[str, np.ndarray] = field(default_factory=dict)  # (chains * draws,)
    particles: np.ndarray | None = None  # (N, dim), where weights are unequal
    log_weights: np.ndarray | None = None  # (N,)
    failed_checks: list[str] = field(default_factory=list)  # reasons not to trust the draws
    multimodal: bool = False  # if so, a local sampler's passing its checks would mean nothing
    least_log_evidence: float = -np.inf  # a bound from any unbiased estimate, however poor its ESS
    sites: Callable[[np.ndarray], dict[str, Any]] | None = None  # stands in for `Program.evaluate`

    def evaluate(self, experiment: Experiment, z: np.ndarray) -> dict[str, Any]:
        """What `Program.evaluate` gives, for points in these draws' coordinates."""
        return self.sites(z) if self.sites else experiment.program.evaluate(z, experiment.data)
