"""Chains on a cheap density π̃: Crank-Nicolson moves about Gaussians at its modes, and their tuning."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtr, ndtri

from ppl_rom.device import jit
from ppl_rom.program.cache import Kernels
from ppl_rom.transport.gaussian import LOG_TWO_PI, Gaussian, standard_normal_log_density
from ppl_rom.transport.target import Target

_ACCEPTANCE = 0.35
_MEMORY = 0.1  # the correlation with its start that a subchain may leave
_LONGEST = 64
_STRETCHED_SHARE = 0.2  # of draws from q, those with a coordinate past the edge
_SHORT_SHARE, _SHORTER = 0.2, 0.25  # some moves are short, to get into and out of tails


class MixtureProposal(NamedTuple):
    """A proposal that is reversible for q: the mixture of `gaussians`, with their tails drawn out.

    A chain that strays where the density has a heavier tail than q would stay for long. So past an edge that
    few draws cross, each whitened coordinate is stretched exponentially.
    """

    gaussians: list[Gaussian]
    log_shares: Any
    angle: Any  # π/2 draws afresh

    def whiten(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For each part of q: the standard normal point that gives z, and its term of log q(z)."""
        u, edge = jnp.stack([gaussian.inv(z) for gaussian in self.gaussians]), _edge(len(z))
        log_stretch = jnp.log1p(edge * jnp.maximum(abs(u) - edge, 0))
        normal = jnp.clip(u, -edge, edge) + jnp.sign(u) * log_stretch / edge
        log_dets = jnp.stack([gaussian.log_det for gaussian in self.gaussians]) + log_stretch.sum(axis=1)
        return normal, standard_normal_log_density(normal) - log_dets + self.log_shares

    def propose(self, key: jax.Array, z: jax.Array) -> jax.Array:
        """Whiten z by a part that may have made it, rotate towards noise, and colour it by any."""
        noise, levels = jnp.split(jax.random.normal(key, (len(z) + 4,), z.dtype), [len(z)])
        short, here, stay, there = jax.scipy.special.ndtr(levels)
        (normal, log_parts), edge = self.whiten(z), _edge(len(z))
        source = _pick(log_parts, here)
        angle = self.angle * jnp.where(short < _SHORT_SHARE, _SHORTER, 1)
        normal = jnp.cos(angle) * normal[source] + jnp.sin(angle) * noise
        beyond = jnp.expm1(edge * jnp.maximum(abs(normal) - edge, 0)) / edge
        u = jnp.clip(normal, -edge, edge) + jnp.sign(normal) * beyond
        destination = jnp.where(stay < 0.5, source, _pick(self.log_shares, there))
        return jnp.stack([gaussian(u) for gaussian in self.gaussians])[destination]


def _edge(dim: int) -> float:
    return float(-ndtri(_STRETCHED_SHARE / (2 * dim)))


def _pick(log_weights: jax.Array, level: jax.Array) -> jax.Array:
    return jnp.sum(level > jnp.cumsum(jax.nn.softmax(log_weights))[:-1])


class DensityCorrection(NamedTuple):
    """An estimate of log π - log π̃ that is linear in `features`."""

    centre: Any
    uniform: Any  # (dim,) bool: coordinates whose latent is linear in Φ(z), as a ROM's error then is too
    slope: Any

    def features(self, z: Any) -> Any:
        """z - centre, to first order. For NumPy or JAX arrays."""
        xp, cdf = (np, ndtr) if isinstance(z, np.ndarray) else (jnp, jax.scipy.special.ndtr)
        side, size = xp.where(self.centre < 0, -1, 1), xp.minimum(abs(self.centre), 8)  # the precise tail
        bent = side * (cdf(-size) - cdf(-side * z)) * xp.exp((size**2 + LOG_TWO_PI) / 2)
        return xp.where(self.uniform, bent, z - self.centre)


class SubchainState(NamedTuple):
    z: np.ndarray
    log_densities: np.ndarray  # (2,): at the start and at z, of the density for which the walk is reversible
    accepted: int


@dataclass(frozen=True)
class Subchain:
    """`length` Metropolis steps on π̃, corrected by `errors`."""

    compiled: Callable[..., Any]  # from `compiled_walk`
    args: Any  # its target's, on the device
    moves: MixtureProposal
    errors: DensityCorrection
    length: int = 8

    def walk(self, rng: np.random.Generator, z: np.ndarray, direct: bool = False) -> SubchainState:
        """With `direct`, one move that ignores π̃, and so is reversible for q."""
        seed, length = rng.integers(2**32, dtype=np.uint32), 1 if direct else self.length
        z, log_densities, accepted = jax.device_get(
            self.compiled(self.args, self.moves, self.errors, seed, z, length, direct)
        )
        return SubchainState(z, log_densities.sum(axis=-1, dtype=np.float64), accepted)

    def explore(
        self, rng: np.random.Generator, starts: np.ndarray, count: int
    ) -> tuple["Subchain", np.ndarray, np.ndarray]:
        """Take `count` walks from each start, tuning the angle. Gives their ends, and the density there."""
        tuned, points, log_densities = self, [starts], []
        for _ in range(count):
            walks = [tuned.walk(rng, z) for z in points[-1]]
            points.append(np.array([walk.z for walk in walks]))
            log_densities.append([walk.log_densities[1] for walk in walks])
            rate = np.mean([walk.accepted for walk in walks]) / self.length
            angle = min(tuned.moves.angle * np.exp((rate - _ACCEPTANCE) / 2), np.pi / 2)
            tuned = replace(tuned, moves=tuned.moves._replace(angle=np.float64(angle)))
        return tuned, np.array(points[1:], np.float64), np.array(log_densities)

    def fitted_to(self, points: np.ndarray) -> "Subchain":
        """With a lone Gaussian moved to the mean and spread of what `explore` found."""
        points = points[len(points) // 4 :].reshape(-1, points.shape[-1])
        (fit, *others), (count, dim) = self.moves.gaussians, points.shape
        if others or count < 2 * dim:
            return self
        covariance, trust = np.atleast_2d(np.cov(fit.inv(points).T)), max(1 - 8 * dim / count, 0)
        covariance = trust * covariance + (1 - trust) * np.diag(np.diag(covariance)) + 1e-6 * np.eye(dim)
        fit = Gaussian.from_factor(points.mean(axis=0), fit.stretch(np.linalg.cholesky(covariance).T).T)
        return replace(self, moves=self.moves._replace(gaussians=[fit]))

    def lengthened(self, points: np.ndarray) -> "Subchain":
        """Long enough to forget its start, judged by the ends of successive walks (walk, chain, dim)."""
        centred = points - points.mean(axis=(0, 1))
        with np.errstate(invalid="ignore"):
            lagged = (centred[1:] * centred[:-1]).mean(axis=(0, 1)) / centred.var(axis=(0, 1))
        noise = np.sqrt(2 * np.log(2 * points.shape[-1]) / points[..., 0].size)
        memory = np.clip(np.nan_to_num(lagged, nan=1).max() - noise, _MEMORY, 0.9)
        return replace(self, length=min(round(self.length * np.log(_MEMORY) / np.log(memory)), _LONGEST))

    def tilted(self, slope: np.ndarray) -> "Subchain":
        """With `slope` added to the error model's, and each Gaussian moved to where that takes it."""
        shifts = [gaussian.stretch(slope, 2) for gaussian in self.moves.gaussians]
        pairs = list(zip(self.moves.gaussians, shifts, strict=True))
        moved = [old.centred_at(old.mean + shift) for old, shift in pairs]
        errors = self.errors._replace(slope=self.errors.slope + slope)
        return replace(self, errors=errors, moves=self.moves._replace(gaussians=moved))


def compiled_walk(target: Target, kernels: Kernels) -> Callable[..., Any]:
    """What `Subchain` runs, kept among a program's `kernels` for other data."""
    return kernels.once(("walk", target.density), lambda: jit(partial(_walk, target.density.log_terms)))


def _walk(
    log_terms: Callable[..., jax.Array],
    args: Any,
    moves: MixtureProposal,
    errors: DensityCorrection,
    seed: jax.Array,
    start: jax.Array,
    length: jax.Array,
    direct: jax.Array,
) -> Any:
    def step(index: jax.Array, carry: Any) -> Any:
        """Step 0 only evaluates the start, so that the density is compiled once."""
        (z, terms, log_q), first, accepted = carry
        proposing, accepting = jax.random.split(jax.random.fold_in(jax.random.key(seed), index))
        new = jnp.where(index == 0, z, moves.propose(proposing, z)).astype(z.dtype)
        new_log_q = jax.nn.logsumexp(moves.whiten(new)[1])
        new_terms = jnp.append(log_terms(new, args), errors.slope @ errors.features(new))
        new_terms = jnp.where(jnp.isfinite(new_terms), new_terms, -jnp.inf)
        new_terms = jnp.where(direct, jnp.zeros_like(terms).at[0].set(new_log_q), new_terms)
        log_odds = (new_terms - terms).sum() - (new_log_q - log_q)
        move = (index == 0) | direct | (-jax.random.exponential(accepting) < log_odds)
        state = jax.tree.map(partial(jnp.where, move), (new, new_terms, new_log_q), (z, terms, log_q))
        return state, jnp.where(index == 0, new_terms, first), accepted + move

    terms = jnp.zeros(jax.eval_shape(log_terms, start, args).size + 1, start.dtype)
    (z, last, _), first, accepted = jax.lax.fori_loop(
        0, length + 1, step, ((start, terms, terms[0]), terms, -1)
    )
    return z, jnp.stack([first, last]), accepted
