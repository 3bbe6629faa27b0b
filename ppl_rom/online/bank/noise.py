"""The mixture proposal from which the online particle filters draw a time step's noise.

Its main component, the *bulk*, is the noise's prior. One particle in 16 draws from the much wider `Tails`
instead. When a step is tried again, every second one draws from an `Aim`, a Gaussian fitted to the noise of
the heaviest particles.
"""

from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ppl_rom.diagnostics.weights import normalise
from ppl_rom.online.bank.proposal import moments
from ppl_rom.program.statespace import StateSpace
from ppl_rom.transport.gaussian import LOG_TWO_PI, standard_normal_log_density

_EVERY = 16  # one particle in so many draws from the tails
_NORMAL_REACH, _HEAVY_REACH = 8.0, 3000.0  # of the tails, for normal noise and for any other
_LARGEST_AIMED = 16  # components of noise


class Tails(NamedTuple):
    """A wide proposal for a time step's noise, which lets a few particles follow a sudden jump.

    Its coordinates are independent. A discrete one is uniform on its support. A continuous one u is standard
    normal, except that with a chance of one over the number of coordinates, 1 + |u| is log-uniform up to 1 +
    `reach`.
    """

    reach: np.ndarray
    lowest: np.ndarray
    values: np.ndarray  # how many a discrete coordinate has; zero for the others
    student: np.ndarray  # whether the coordinate's prior is Student's t

    @classmethod
    def of(cls, space: StateSpace, shapes: dict[str, tuple[int, ...]]) -> "Tails | None":
        """Build the wide proposal for the latents in `shapes`.

        Returns None if there are none, or if a discrete one's support isn't known.
        """
        sites, columns = {site.name: site for site in space.sites}, []
        for name, shape in shapes.items():
            site = sites[name]
            support = site.values if site.discrete else range(0)
            if support is None:
                return None
            reach = _NORMAL_REACH if site.normal else _HEAVY_REACH
            student = site.family is dist.StudentT and not site.normal
            columns += [(reach, support.start, len(support), student)] * prod(shape)
        return cls(*np.array(columns).T) if columns else None

    @property
    def can_aim(self) -> bool:
        """True if the noise is continuous, and has few enough components to fit a Gaussian proposal to."""
        return len(self.reach) <= _LARGEST_AIMED and not self.values.any()

    @property
    def stands_in(self) -> bool:
        """True if most particles draw their noise from a quicker stand-in for its prior, `log_stand_in`.

        JAX draws Student's t far more slowly than a normal. So where no other latent needs JAX's draws, NumPy
        draws a t of four degrees of freedom, and the weights allow for that.
        """
        return bool(self.student.any() and (self.student == (self.reach > _NORMAL_REACH)).all())

    def log_stand_in(self, noise: jax.Array) -> jax.Array:
        """The log density at `noise` of a stand-in for its prior that is quicker to draw from.

        Coordinates whose prior is Student's t get four degrees of freedom, and the others are N(0, 1).
        """
        student = np.log(3 / 8) - 2.5 * jnp.log1p(noise**2 / 4)
        return jnp.where(self.student, student, -(noise**2 + LOG_TWO_PI) / 2).sum()

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw noise ``(count, dim)`` from this wide proposal."""
        shape = count, len(self.reach)
        normal, levels = rng.standard_normal(shape), rng.random(shape)
        far = np.copysign((1 + self.reach) ** levels - 1, normal)
        continuous = np.where(rng.random(shape) * shape[1] < 1, far, normal)
        return np.where(self.values > 0, self.lowest + np.floor(levels * self.values), continuous)

    def log_density(self, noise: jax.Array) -> jax.Array:
        """This wide proposal's log density at one draw of the noise ``(dim,)``."""
        chance = 1 / len(self.reach)
        far = (abs(noise) < self.reach) / (2 * (1 + abs(noise)) * np.log1p(self.reach))
        continuous = chance * far + (1 - chance) * jnp.exp(-(noise**2 + LOG_TWO_PI) / 2)
        discrete = (noise < self.lowest + self.values) / np.maximum(self.values, 1)
        return jnp.log(jnp.where(self.values > 0, discrete, continuous)).sum()


class Aim(NamedTuple):
    """A Gaussian proposal for the noise, from which a `share` of the particles draws: none, or half."""

    share: np.ndarray
    mean: np.ndarray
    factor: np.ndarray
    inverse: np.ndarray  # of the factor, which is lower triangular

    @classmethod
    def none(cls, dim: int, dtype: np.dtype) -> "Aim":
        """Return a placeholder proposal from which no particle draws, for the first try at a time step."""
        identity = np.eye(dim, dtype=dtype)
        return cls(np.zeros((), dtype), np.zeros(dim, dtype), identity, identity)

    @classmethod
    def at(cls, noise: np.ndarray, log_weights: np.ndarray) -> "Aim":
        """Fit a widened Gaussian proposal to the particles' `noise` ``(N, dim)``, by their squared weights.

        The largest squared weights show where the last proposal put too few particles.
        """
        squares = normalise(2 * log_weights.astype(float))
        count = min(16 * noise.shape[1] + int(4 / (squares @ squares)), len(noise))
        heavy = np.argpartition(log_weights, -count)[-count:]
        mean, factor = moments(noise[heavy].astype(float), squares[heavy] / squares[heavy].sum())
        parts = 0.5, mean, 2 * factor, np.linalg.inv(2 * factor)
        return cls(*(np.asarray(part, noise.dtype) for part in parts))


def propose(
    tails: Tails | None, aim: Aim, shape: tuple[int, int], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw the particles' noise ``(*shape, dim)`` for one time step, from a mixture proposal.

    Also returns a mask of the draws that come from the wide proposal `tails` or the fitted Gaussian `aim`.
    The rest are antithetic pairs of standard normals, rescaled to Student's t if ``tails.stands_in``.
    """
    half = rng.standard_normal((shape[0], shape[1] // 2, len(aim.mean)), np.float32)
    noise, wide = np.hstack([half, -half], dtype=aim.mean.dtype), np.zeros(shape, bool)
    if tails is not None:
        first = rng.integers(_EVERY)
        wide[:, first::_EVERY] = True
        noise[wide] = tails.draw(rng, prod(shape) // _EVERY)
        if aim.share:
            aimed = np.s_[:, 1 - first % 2 :: 2]
            wide[aimed], noise[aimed] = True, aim.mean + noise[aimed] @ aim.factor.T
        if tails.stands_in:
            heavy = ~wide[..., None] & (tails.student > 0)
            noise[heavy] /= np.sqrt(rng.chisquare(4, heavy.sum()) / 4)
    return noise, wide


def log_density_ratio(tails: Tails, aim: Aim, noise: jax.Array, log_bulk: jax.Array) -> jax.Array:
    """Return the log of the mixture proposal's density at `noise` over that of its main component.

    The main component, of log density `log_bulk`, is the prior or a stand-in for it. The others are the wide
    proposal `tails` and the fitted Gaussian `aim`.
    """
    ratio = 1 - aim.share + (jnp.exp(tails.log_density(noise) - log_bulk) - 1) / _EVERY
    if tails.can_aim:
        log_aim = standard_normal_log_density(aim.inverse @ (noise - aim.mean))
        log_height = jnp.log(aim.share) + jnp.log(jnp.diag(aim.inverse)).sum()
        ratio += jnp.exp(log_height + log_aim - log_bulk)
    return jnp.log(ratio)
