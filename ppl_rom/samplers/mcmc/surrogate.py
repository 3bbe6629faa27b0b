"""A cheap stand-in for a posterior whose latents have uniform priors, which guides Hamiltonian moves.

Up to scale, a uniform latent is Φ(z), where Φ is the standard normal CDF and z is its coordinate. So near the
edge of the latent's range, z is skewed even if the simulator is linear. The surrogate keeps that skew, and
its gradient costs no simulation.
"""

from typing import NamedTuple

import jax.scipy.special
import numpy as np
import scipy.special

from ppl_rom.device import namespace, put
from ppl_rom.transport.gaussian import Gaussian
from ppl_rom.types import Array


class Surrogate(NamedTuple):
    """The posterior that a Laplace fit N(m, H⁻¹) implies if the likelihood is Gaussian in the latents.

    It is log π(z) ≈ -½|z|² + m·w - ½ wᵀ(H - I) w, where w is `latent_offsets` from m. The linear term makes
    m the mode.
    """

    fit: Gaussian
    uniform: Array  # the indices of the uniform latents' coordinates

    def matches(self, z: Array, log_target: Array) -> Array:
        """True if it follows the target's log density to within about 1, over posterior draws z (N, dim)."""
        return (log_target - self.value_and_grad(z)[0]).std() < 1

    def value_and_grad(self, z: Array) -> tuple[Array, Array]:
        """Return the log density (N,) and its gradient (N, dim)."""
        xp, mode, columns = namespace(z), self.fit.mean, (..., self.uniform)
        w = latent_offsets(z, mode, self.uniform)
        log_slope = (mode[columns] ** 2 - z[columns] ** 2) / 2  # of w, in the uniform latents' coordinates
        slope = put(xp.ones_like(z), columns, xp.exp(log_slope))
        pull = self.fit.stretch(w, -2) - w
        value = xp.vecdot(w, mode - pull / 2) - xp.vecdot(z, z) / 2
        return value, slope * (mode - pull) - z


def latent_offsets(z: Array, centre: Array, uniform: Array) -> Array:
    """Measure how far points z (..., dim) lie from `centre`, on a scale that is linear in uniform latents.

    The offset is z - c, or (Φ(z) - Φ(c)) / φ(c) at the indices `uniform`, which is the same to first order.
    There, c is clipped to ±8 so that φ(c) doesn't underflow.
    """
    xp, edge = namespace(z), centre[uniform].clip(-8, 8)
    cdf = (scipy.special if xp is np else jax.scipy.special).ndtr
    side = xp.where(edge > 0, -1, 1)  # Φ keeps its precision in the lower tail.
    rise = side * (cdf(side * z[..., uniform]) - cdf(side * edge))
    density = xp.exp(-(edge**2) / 2) / np.sqrt(2 * np.pi)
    return put(z - centre, (..., uniform), rise / density)
