"""What a sampler is given for one experiment, and what it gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ppl_rom.samplers.experiment import Experiment
from ppl_rom.types import Arrays

# From points (N, dim) to the sites' "values" and pointwise "log_likelihood", as `Program.evaluate` gives.
SiteEvaluator = Callable[[np.ndarray], dict[str, Arrays]]


@dataclass(frozen=True)
class Settings:
    """The arguments of `sample` that say how much work a sampler does, and where it starts."""

    chains: int
    draws: int  # in each chain
    warmup: int
    particles: int
    init: Mapping[str, np.ndarray]  # starting values, by site name

    @property
    def total(self) -> int:
        """The number of draws over all chains."""
        return self.chains * self.draws

    @property
    def least_ess(self) -> float:
        """The effective sample size (ESS) that draws need to pass: 100, or 5% of them if that is less."""
        return min(100, 0.05 * self.total)


@dataclass(frozen=True)
class Job:
    """A request to sample the posterior of one experiment, with its settings and its random numbers."""

    experiment: Experiment
    settings: Settings
    rng: np.random.Generator  # this experiment's own stream of random numbers
    advance: Callable[[float], None]  # reports a share of the work as done, and raises if the run was stopped
    thorough: bool = True  # False if "auto" will try this method again with more effort, should it fail

    def without_progress(self) -> "Job":
        """Return the same job, for work that shouldn't move the progress bar but can still be stopped."""
        return replace(self, advance=lambda _: self.advance(0))


@dataclass
class Draws:
    """A sampler's draws for one experiment, with its statistics and the checks that they failed.

    Attributes:
        z: equally weighted points (chains * draws, dim), chain by chain.
        stats: the entries of ``sample_stats`` that have one value for the experiment.
        draw_stats: the entries of ``sample_stats`` that have a value for each draw, (chains * draws,).
        particles: weighted points (N, dim), with their `log_weights` (N,), if the sampler has any.
        failed_checks: reasons not to trust the draws, each as a clause for a warning or an error.
        multimodal: True if several modes are known. A local sampler could then pass its checks and be wrong.
        least_log_evidence: the log of an unbiased estimate of the evidence, however noisy. The true value is
            unlikely to be far below it.
        sites: turns points into sites, if z isn't in the program's own coordinates.
        cross_check: uses another method to look for a mode that the draws miss, and returns True if it does.
    """

    z: np.ndarray
    stats: dict[str, Any]
    draw_stats: Arrays = field(default_factory=dict)
    particles: np.ndarray | None = None
    log_weights: np.ndarray | None = None
    failed_checks: list[str] = field(default_factory=list)
    multimodal: bool = False
    least_log_evidence: float = -np.inf
    sites: SiteEvaluator | None = None
    cross_check: "Callable[[Job, Draws], bool] | None" = None

    def evaluate(self, experiment: Experiment, z: np.ndarray) -> dict[str, Arrays]:
        """Compute the sites' "values" and "log_likelihood" at points z (N, dim) in the draws' coordinates."""
        return self.sites(z) if self.sites else experiment.program.evaluate(z, experiment.data)

    def fail(self, reason: str) -> None:
        """Mark the draws as unreliable. `reason` says which check failed, and what the user can do."""
        self.failed_checks.append(reason)


Sampler = Callable[[Job], Draws]
