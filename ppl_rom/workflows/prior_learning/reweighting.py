"""Estimate the evidence at new prior parameters by reweighting draws, and maximise it by accelerated EM."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy.optimize import minimize
from scipy.special import logsumexp

from ppl_rom.diagnostics.weights import normalise, weight_ess
from ppl_rom.types import PyTree
from ppl_rom.workflows.prior_learning.joint import LogJoint

_KEPT_RUNS = 4
_BRIDGE_ITERATIONS = 30
_PROBES = 64
_EXPONENTS = (1.0, 0.9, 0.6, 1e-6)  # the values of t in `Ascent`, from the longest step to EM's
_LBFGS = {"maxiter": 100, "ftol": 1e-6, "gtol": 1e-2}
_TRUSTED_SHARE = 0.1  # of one run's draws: the least ESS that a step may rest on


class _Run(NamedTuple):
    """One run of `sample`, under the prior parameters u."""

    u: np.ndarray
    draws: PyTree  # as `LogJoint.prepare` gives them
    log_evidence: np.ndarray  # (experiment,)


class PooledRuns:
    """Posterior draws from the latest runs of `sample`, which can be reweighted to any prior parameters u.

    They are treated as one sample from the mixture of the runs' posteriors. Let ℓ be the log joint density,
    and let run k have the parameters uₖ, the evidence Zₖ and `count` draws. A draw's weight at u is then exp
    ℓ(u) / Σₖ count exp(ℓ(uₖ)) / Zₖ. An experiment's weights sum to its evidence at u, over that of the first
    run.
    """

    def __init__(self, log_joint: LogJoint) -> None:
        self.log_joint = log_joint
        self.runs: list[_Run] = []
        self._origin = np.array(np.nan)  # the samplers' log evidence less ours, once they give one

    def add(self, u: np.ndarray, posterior: xr.Dataset, log_evidence: np.ndarray) -> None:
        """Add the draws of a run at the parameters u, and drop the oldest run if there are too many.

        Where runs overlap, bridge sampling corrects the sampler's `log_evidence`, which may be NaN.
        """
        guess = self.log_evidence(u) if self.runs else 0.0
        self._origin = np.where(np.isnan(self._origin), log_evidence - guess, self._origin)
        guess = np.where(np.isnan(log_evidence), guess, log_evidence - self._origin)
        self.runs = [*self.runs, _Run(u, self.log_joint.prepare(posterior), guess)][-_KEPT_RUNS:]
        joints = np.array([self.values(run.u) for run in self.runs])  # (run, experiment, draw)
        self.count = joints.shape[-1] // len(self.runs)
        evidence = np.array([run.log_evidence for run in self.runs])
        for _ in range(_BRIDGE_ITERATIONS):
            self._log_mixture = logsumexp(joints - evidence[..., None], axis=0) + np.log(self.count)
            self._log_mixture[np.isinf(self._log_mixture)] = np.inf  # draws rounded onto their support's edge
            evidence = logsumexp(joints - self._log_mixture, axis=-1)
        self.runs = [run._replace(log_evidence=own) for run, own in zip(self.runs, evidence, strict=True)]

    def values(self, u: np.ndarray) -> np.ndarray:
        """Return the log joint density (experiment, draw) of every pooled draw at the prior parameters u."""
        return np.concatenate([self.log_joint(u, run.draws) for run in self.runs], axis=1)

    def gradient(self, u: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Differentiate a weighted sum of the pooled draws' log joint densities in the prior parameters u."""
        parts = zip(self.runs, np.split(weights, len(self.runs), axis=1), strict=True)
        return np.sum([self.log_joint.gradient(u, run.draws, own) for run, own in parts], axis=0)

    def log_weights(self, u: np.ndarray) -> np.ndarray:
        """Return the draws' log importance weights (experiment, draw) under the prior parameters u."""
        return self.values(u) - self._log_mixture

    def log_evidence(self, u: np.ndarray) -> np.ndarray:
        """Estimate each experiment's log evidence at the prior parameters u, less that of the first run."""
        return logsumexp(self.log_weights(u), axis=-1)

    def widths(self, u: np.ndarray) -> np.ndarray:
        """Estimate a natural scale for each of the prior parameters u.

        It is 1 over the root mean square, across draws, of the log joint density's derivative in that
        parameter, estimated from sums with random signs. Where the data say nothing, it is the error of an
        estimate from one exact draw.
        """
        rng, roots = np.random.default_rng(0), np.sqrt(normalise(self.log_weights(u)))
        signs = (rng.choice([-1, 1], roots.shape) for _ in range(_PROBES))
        probes = [self.gradient(u, roots * each) for each in signs]
        information = np.square(probes).mean(axis=0) / len(roots)
        return np.where(information > 0, information, 1) ** -0.5


def typical_ess(log_weights: np.ndarray) -> float:
    """The harmonic mean of the experiments' effective sample sizes, since their estimates' variances add."""
    return float(1 / np.mean(1 / weight_ess(log_weights)))


@dataclass
class Ascent:
    """Maximises the `training` experiments' log evidence over the prior parameters u, a step at a time.

    The penalty `anchor` · Σ log(1 + v²), with v = (u - start) / widths, holds u near its start.

    Let ℓᵢ be draw i's log joint density, and Wᵢ its normalised weight at the current parameters u₀. A step
    maximises the sum over experiments of log(Σᵢ Wᵢ exp t(ℓᵢ(u) - ℓᵢ(u₀))) / t. As the exponent t → 0 this is
    EM's bound, and t = 1 is the evidence itself, where endless EM steps on reweighted draws would end. Every
    t gives a lower bound that touches at u₀; the largest that keeps enough effective sample size is taken.
    """

    start: np.ndarray
    widths: np.ndarray
    anchor: float
    training: np.ndarray  # (experiment,) bool
    u: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        self.u, self._exponent = self.start, 0.0
        self._last, self._stride = np.zeros_like(self.start), np.ones_like(self.start)

    @property
    def arrived(self) -> bool:
        """True if the last EM step was neither cut short to keep effective sample size, nor lengthened."""
        return self._exponent >= _EXPONENTS[1] and self._stride.max() == 1

    def step(self, pool: PooledRuns) -> None:
        """Update the prior parameters, by the longest EM step that leaves enough effective sample size."""
        for exponent in _EXPONENTS:
            step, trusted = self._maximise(pool, exponent)
            if trusted:
                break
        # A long series leaves no ESS for long steps. Steps that keep repeating themselves are doubled.
        crawling = (step * self._last > self._last**2 / 2) & (exponent < 1)
        self._exponent, self._last = exponent, step
        self._stride = np.where(crawling, 2 * self._stride, 1)
        self.u = self.u + self._stride * step

    def follow(self, leader: "Ascent", pool: PooledRuns) -> None:
        """Take an EM step on this fit's own experiments, with the step-length settings of `leader`'s last.

        New draws are made only at the leader's parameters, so this keeps the fit close enough to reweight
        them.
        """
        self.u = self.u + leader._stride * self._maximise(pool, leader._exponent)[0]

    def _maximise(self, pool: PooledRuns, exponent: float) -> tuple[np.ndarray, bool]:
        """Maximise a penalised lower bound on the log evidence over the prior parameters, by L-BFGS.

        The bound is EM's as `exponent` → 0, and the evidence itself at 1. Returns the change in the
        parameters, and whether the reweighted draws kept enough effective sample size; it stops early if they
        don't.
        """
        before, log_weights = pool.values(self.u), pool.log_weights(self.u)
        log_weights -= logsumexp(log_weights, axis=-1, keepdims=True)
        before[np.isinf(before)] = 0  # these draws have no weight
        tilted = log_weights

        def loss(v: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal tilted
            u = self.start + self.widths * v
            trial = log_weights + exponent * (pool.values(u) - before)
            gains = logsumexp(trial, axis=-1) / exponent
            if not np.isfinite(gains).all():
                # Just above the start's loss: from a huge one, L-BFGS backs off until it seems to be done.
                return self.anchor * np.log1p(here**2).sum() + 1, np.zeros_like(v)
            tilted, weights = trial, normalise(trial) * self.training[:, None]
            slope = np.nan_to_num(pool.gradient(u, weights), posinf=0, neginf=0)
            value = self.anchor * np.log1p(v**2).sum() - gains[self.training].sum()
            return value, self.anchor * 2 * v / (1 + v**2) - slope * self.widths

        def trusted() -> bool:
            ess = typical_ess(tilted[self.training])
            return exponent == _EXPONENTS[-1] or ess > _TRUSTED_SHARE * pool.count

        def watch(_: np.ndarray) -> None:
            if not trusted():
                raise StopIteration

        here = (self.u - self.start) / self.widths
        top = minimize(loss, here, jac=True, method="L-BFGS-B", callback=watch, options=_LBFGS).x
        return self.widths * (top - here), trusted()
