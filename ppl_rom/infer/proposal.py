"""Where samplers start: Gaussian fits at the posterior's modes, mixed with the prior."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_rom.diagnostics.weights import normalise
from ppl_rom.infer.experiments import zero_density_error
from ppl_rom.infer.job import Job
from ppl_rom.transport.gaussian import Gaussian, standard_normal_log_density
from ppl_rom.transport.laplace import LaplaceFit, laplace_fits
from ppl_rom.transport.target import Target

PRIOR_SHARE = 0.05
_STARTS = 4
_CANDIDATES = (16, 1024)  # prior draws searched for starts: at first, and if too few are feasible


@dataclass(frozen=True)
class Prior:
    """The prior of z, where that is N(0, I). Other coordinates get Student's t₂, whose tails cover theirs."""

    normal: np.ndarray  # (dim,) bool

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        z = rng.standard_normal((count, len(self.normal)))
        z[:, ~self.normal] /= np.sqrt(rng.standard_exponential((count, np.sum(~self.normal))))
        return z

    def log_prob(self, z: np.ndarray) -> np.ndarray:
        heavy = -1.5 * np.log(2 + z[:, ~self.normal] ** 2).sum(axis=-1)
        return standard_normal_log_density(z[:, self.normal]) + heavy

    def score(self, z: np.ndarray) -> np.ndarray:
        return -z * np.where(self.normal, 1, 3 / (2 + z**2))


@dataclass(frozen=True)
class Proposal:
    """A mixture of Gaussians, heaviest first, and the prior."""

    gaussians: list[Gaussian]
    prior: Prior
    shares: np.ndarray  # of each Gaussian, then of the prior

    @classmethod
    def mix(cls, fits: list[LaplaceFit], prior: Prior) -> "Proposal":
        """Modes share by their Laplace evidence, flattened since that can be far out for a skewed mode."""
        if not fits:
            return cls([], prior, np.ones(1))
        evidence = np.array([fit.log_evidence for fit in fits])
        fits = [fit for fit in fits if fit.log_evidence > evidence.max() - 30]
        shares = 0.8 * normalise([fit.log_evidence for fit in fits]) + 0.2 / len(fits)
        return cls([fit.gaussian for fit in fits], prior, np.append(shares * (1 - PRIOR_SHARE), PRIOR_SHARE))

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        chosen = rng.choice(len(self.shares), count, p=self.shares)
        z = rng.standard_normal((count, len(self.prior.normal)))
        for index, gaussian in enumerate(self.gaussians):
            z[chosen == index] = gaussian(z[chosen == index])
        from_prior = chosen == len(self.gaussians)
        z[from_prior] = self.prior.sample(rng, from_prior.sum())
        return z

    def log_prob(self, z: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce(self._log_parts(z), axis=-1)

    def score(self, z: np.ndarray) -> np.ndarray:
        """The gradient of `log_prob`."""
        scores = [gaussian.stretch(gaussian.mean - z, -2) for gaussian in self.gaussians] + [
            self.prior.score(z)
        ]
        return np.einsum("nk,knd->nd", normalise(self._log_parts(z)), scores)

    def _log_parts(self, z: np.ndarray) -> np.ndarray:
        parts: list[Any] = [*self.gaussians, self.prior]
        return np.stack([part.log_prob(z) for part in parts], axis=-1) + np.log(self.shares)


def find_starts(job: Job, target: Target, count: int) -> np.ndarray:
    """`count` feasible points: the user's `init`, or prior draws in mirrored pairs, the best pair first.

    Mirroring finds both modes of a symmetric posterior.
    """
    program, init = job.experiment.program, job.settings.init
    for candidates in _CANDIDATES:
        noise = job.rng.standard_normal((max(candidates, count), 1, program.dim)) * np.array([[1], [-1]])
        z = noise.reshape(-1, program.dim)
        if init or program.centred:
            z = program.locate(z, init, job.experiment.data)
        values = target.log_density(z).reshape(-1, 2)
        best = values.max(axis=1).argmax()
        values, z = np.roll(values, -best, axis=0), np.roll(z.reshape(-1, 2, program.dim), -best, axis=0)
        if values[0, 1] > values[0, 0]:
            values, z = values[:, ::-1], z[:, ::-1]
        feasible = z[np.isfinite(values)]
        if len(feasible) >= count:
            break
    if not len(feasible):
        raise zero_density_error(job.experiment, z.reshape(-1, program.dim))
    return np.resize(feasible, (count, program.dim))


def fit_proposal(job: Job, target: Target) -> Proposal:
    fits = laplace_fits(target, find_starts(job, target, _STARTS))
    if fits and job.experiment.program.dtype == np.float32:
        _check_resolution(job, target, fits[0].gaussian)
    return Proposal.mix(fits, Prior(job.experiment.program.normal_coordinates))


def _check_resolution(job: Job, target: Target, gaussian: Gaussian) -> None:
    """Refuse a posterior so narrow that rounding, not the model, shapes its density.

    Along lines through the fit, third differences of the log density vanish unless it is noisy or a staircase.
    """
    directions = job.rng.standard_normal((4, 1, gaussian.dim))
    lines = np.linspace(-1, 1, 8)[:, None] * directions / np.linalg.norm(directions, axis=-1, keepdims=True)
    values = target.log_density(gaussian(lines.reshape(-1, gaussian.dim))).reshape(4, -1)
    spacing = np.spacing(np.abs(gaussian.mean).astype(np.float32)) * job.rng.choice([-1, 1], gaussian.dim)
    rough = np.isfinite(values).all() and np.median(np.abs(np.diff(values, 3))) > 1
    if rough or np.linalg.norm(gaussian.stretch(spacing, -1)) > 1:
        raise ValueError(
            f"The posterior{job.experiment.where} is too narrow for float32 to resolve. Call "
            "numpyro.enable_x64() first."
        )
