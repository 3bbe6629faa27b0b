"""The first stage of delayed acceptance: short Markov chains on a cheap density π̃, and their tuning.

The chains make preconditioned Crank-Nicolson (pCN) moves about Gaussians at the modes of π̃.
"""

from functools import partial
from math import ceil
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtri

from ppl_rom.device import jit
from ppl_rom.diagnostics.weights import pick
from ppl_rom.samplers.job import Job
from ppl_rom.samplers.mcmc.metropolis import crank_nicolson, metropolis, tune_angle
from ppl_rom.samplers.mcmc.surrogate import latent_offsets
from ppl_rom.samplers.proposal import refit_gaussian
from ppl_rom.transport.gaussian import Gaussian, standard_normal_log_density
from ppl_rom.transport.target import Density, Target
from ppl_rom.types import Array, PyTree, Scalar

_ACCEPTANCE = 0.35
_CORRELATION = 0.1  # A subchain's end may keep this much correlation with its start.
_LONGEST, _PILOT_WALKS = 64, 400
_STRETCHED_SHARE = 0.2  # the share of the proposal's draws that have a coordinate in a stretched tail
_SHORT_SHARE, _SHORTER = 0.2, 0.25  # Some moves are short, to get into and out of the tails.


class MixtureProposal(NamedTuple):
    """A preconditioned Crank-Nicolson (pCN) proposal, reversible for a Gaussian mixture with heavier tails.

    A chain that strayed where the target has a heavier tail than the mixture would stay there for long. So
    past an edge that few draws cross, each whitened coordinate is stretched exponentially.
    """

    gaussians: list[Gaussian]
    log_shares: Array  # the log of each Gaussian's mixture weight
    angle: Scalar  # π/2 gives independent draws.

    def whiten(self, z: Array) -> tuple[Array, Array]:
        """Find, for each mixture component, the standard normal point that it maps to z (dim,).

        Returns those points (components, dim), and each component's log density at z plus its log weight.
        """
        u = jnp.stack([gaussian.inv(z) for gaussian in self.gaussians])
        edge = _edge(len(z))
        log_stretch = jnp.log1p(edge * jnp.maximum(abs(u) - edge, 0))
        normal = jnp.clip(u, -edge, edge) + jnp.sign(u) * log_stretch / edge
        log_dets = jnp.stack([gaussian.log_det for gaussian in self.gaussians]) + log_stretch.sum(axis=1)
        return normal, standard_normal_log_density(normal) - log_dets + self.log_shares

    def propose(self, key: Array, z: Array) -> Array:
        """Propose a point from z, by a Crank-Nicolson step in a mixture component's whitened coordinates.

        The component is drawn by its probability of having produced z. Half of the time the same one maps the
        result back, and otherwise one drawn by weight does, which can reach another mode.
        """
        noise = jax.random.normal(key, (len(z) + 4,), z.dtype)
        short, here, stay, there = jax.scipy.special.ndtr(noise[-4:])
        normal, log_parts = self.whiten(z)
        edge = _edge(len(z))
        source = pick(jax.nn.softmax(log_parts), here)
        angle = self.angle * jnp.where(short < _SHORT_SHARE, _SHORTER, 1)
        normal = crank_nicolson(normal[source], angle, noise[:-4])
        beyond = jnp.expm1(edge * jnp.maximum(jnp.abs(normal) - edge, 0)) / edge
        u = jnp.clip(normal, -edge, edge) + jnp.sign(normal) * beyond
        destination = jnp.where(stay < 0.5, source, pick(jax.nn.softmax(self.log_shares), there))
        return jnp.stack([gaussian(u) for gaussian in self.gaussians])[destination]


def _edge(dim: int) -> float:
    """Return the number of standard deviations beyond which the proposal's tails are stretched."""
    return float(-ndtri(_STRETCHED_SHARE / (2 * dim)))


class SubchainEnd(NamedTuple):
    """Where a short Markov chain on the cheap density ended, and how many of its moves it accepted."""

    z: np.ndarray
    log_densities: np.ndarray  # (2,): at the start and at z, of the density for which the walk is reversible
    accepted: int


class Subchain:
    """Short Metropolis chains on a cheap density π̃, whose ends are delayed acceptance's proposals.

    The density is multiplied by exp(``features(z) @ slope``) to correct its error.

    The methods that tune it change it in place. Once sampling starts, threads may share it.

    Attributes:
        starts: where each chain stands during tuning, (chains, dim).
        features: z minus a central point, to first order. In a uniform latent they are linear in the latent
            itself, as a ROM's error then nearly is.
        slope: (dim,), fitted so that ``features(z) @ slope`` follows log π - log π̃ for the full density π.
        length: the number of steps in which a chain forgets its start.
    """

    def __init__(self, job: Job, cheap: Target, moves: MixtureProposal, starts: np.ndarray) -> None:
        program, density = job.experiment.program, cheap.density
        self.moves, self.starts = moves, starts
        self.slope, self.length = np.zeros(cheap.dim), 8
        uniform = np.flatnonzero(program.uniform_coordinates)
        self.features = jax.tree_util.Partial(latent_offsets, centre=starts[0], uniform=uniform)
        self._rng, self._dtype = job.rng, program.dtype
        self._args = jax.device_put(cheap.args)
        self._run = program.compiled.kernels.once(("walk", density), lambda: jit(partial(_walk, density)))

    def walk(self, rng: np.random.Generator, z: np.ndarray, length: int, direct: bool = False) -> SubchainEnd:
        """Take `length` Metropolis steps on the corrected cheap density, from the point z.

        `direct` steps ignore that density and are always accepted, so they are reversible for the proposal's
        Gaussian mixture instead.
        """
        seed = rng.integers(2**32, dtype=np.uint32)
        tuned = self._args, self.moves, self.features, self.slope
        z, terms, accepted = jax.device_get(self._run(tuned, seed, z.astype(self._dtype), length, direct))
        return SubchainEnd(z, terms.sum(axis=-1, dtype=np.float64), accepted)

    def explore(self, count: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Advance each chain by `count` subchains on the cheap density, and tune the step size meanwhile.

        By default, about 400 subchains run in all. Returns their ends (count, chains, dim), and the corrected
        cheap log density (count, chains) at each.
        """
        points, log_densities = [], []
        for _ in range(count or ceil(_PILOT_WALKS / len(self.starts))):
            ends = [self.walk(self._rng, z, self.length) for z in self.starts]
            self.starts = np.array([end.z for end in ends], np.float64)
            points.append(self.starts)
            log_densities.append([end.log_densities[1] for end in ends])
            rate = np.mean([end.accepted for end in ends]) / self.length
            self.moves = self.moves._replace(angle=tune_angle(self.moves.angle, (rate - _ACCEPTANCE) / 2))
        return np.array(points), np.array(log_densities)

    def refit(self, points: np.ndarray) -> None:
        """If the proposal has a single Gaussian, refit it to the chains' `points` (count, chains, dim)."""
        if len(self.moves.gaussians) == 1:
            settled = points[len(points) // 4 :].reshape(-1, points.shape[-1])
            fit = refit_gaussian(self.moves.gaussians[0], settled, shrinkage=8, floor=1e-6)
            self.moves = self.moves._replace(gaussians=[fit])

    def lengthen(self, points: np.ndarray) -> None:
        """Lengthen subchains until they forget their start, by the autocorrelation of successive ends.

        `points` (count, chains, dim) are those ends, as `explore` returns them.
        """
        count, chains, dim = points.shape
        centred = points - points.mean(axis=(0, 1))
        products = centred[1:] * centred[:-1]
        with np.errstate(invalid="ignore"):
            lagged = products.mean(axis=(0, 1)) / centred.var(axis=(0, 1))
        chance = np.sqrt(2 * np.log(2 * dim) / (count * chains))  # about the largest that noise would give
        correlation = np.clip(np.nan_to_num(lagged, nan=1).max() - chance, _CORRELATION, 0.9)
        self.length = min(round(self.length * np.log(_CORRELATION) / np.log(correlation)), _LONGEST)

    def tilt(self, slope: np.ndarray) -> None:
        """Add `slope` (dim,) to that of the linear correction to the cheap log density.

        Each Gaussian of the proposal is shifted to match, by its covariance times `slope`.
        """
        moved = [old.centred_at(old.mean + old.stretch(slope, 2)) for old in self.moves.gaussians]
        self.moves = self.moves._replace(gaussians=moved)
        self.slope = self.slope + slope


def _walk(cheap: Density, tuned: PyTree, seed: Array, start: Array, length: Array, direct: Array) -> PyTree:
    """Take `length` Metropolis steps on the corrected `cheap` density from `start`, in JAX.

    Returns the last point, the terms of the log density at the first and last points, and the number of moves
    accepted. If `direct`, every move is accepted, and the density reported is the proposal's mixture.
    """
    args, moves, features, slope = tuned

    def step(index: Array, carry: PyTree) -> PyTree:
        """Step 0 only evaluates the start, so that the density is compiled once."""
        (z, terms, log_q), first, accepted = carry
        proposing, accepting = jax.random.split(jax.random.fold_in(jax.random.key(seed), index))
        new = jnp.where(index == 0, z, moves.propose(proposing, z)).astype(z.dtype)
        new_log_q = jax.nn.logsumexp(moves.whiten(new)[1])
        new_terms = jnp.append(cheap.log_terms(new, args), slope @ features(new))
        new_terms = jnp.where(jnp.isfinite(new_terms), new_terms, -jnp.inf)
        new_terms = jnp.where(direct, jnp.zeros_like(terms).at[0].set(new_log_q), new_terms)
        log_odds = (new_terms - terms).sum() - (new_log_q - log_q)
        log_odds = jnp.where((index == 0) | direct, jnp.inf, log_odds)
        proposed = new, new_terms, new_log_q
        state, moved = metropolis(log_odds, jax.random.exponential(accepting), proposed, carry[0])
        return state, jnp.where(index == 0, new_terms, first), accepted + moved

    terms = jnp.zeros(jax.eval_shape(cheap.log_terms, start, args).size + 1, start.dtype)
    before = (start, terms, terms[0]), terms, -1
    (z, last, _), first, accepted = jax.lax.fori_loop(0, length + 1, step, before)
    return z, jnp.stack([first, last]), accepted
