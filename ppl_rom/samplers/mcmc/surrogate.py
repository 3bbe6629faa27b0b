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
    """A cheap approximate posterior, which takes the likelihood to be Gaussian in the latents themselves.

    It is built from the Laplace `fit` N(m, H⁻¹) in the sampler's coordinates z, whose prior is standard
    normal. Its log density is -½|z|² + m·w - ½ wᵀ(H - I) w. The offset w is z - m, warped by `latent_offsets`
    to be linear in the latents that have uniform priors. The linear term makes m the mode.
    """

    fit: Gaussian
    uniform: Array  # the indices of the uniform latents' coordinates

    def matches(self, z: Array, log_target: Array) -> Array:
        """True if the surrogate is accurate at the posterior draws z (N, dim).

        Its log density must differ from the true one, `log_target`, with a standard deviation under 1.
        """
        return (log_target - self.value_and_grad(z)[0]).std() < 1

    def value_and_grad(self, z: Array) -> tuple[Array, Array]:
        """Return the surrogate's log density (N,) and its gradient (N, dim) at the points z (N, dim)."""
        xp, mode, columns = namespace(z), self.fit.mean, (..., self.uniform)
        w = latent_offsets(z, mode, self.uniform)
        log_slope = (mode[columns] ** 2 - z[columns] ** 2) / 2  # of w, in the uniform latents' coordinates
        slope = put(xp.ones_like(z), columns, xp.exp(log_slope))
        pull = self.fit.stretch(w, -2) - w
        value = xp.vecdot(w, mode - pull / 2) - xp.vecdot(z, z) / 2
        return value, slope * (mode - pull) - z


def latent_offsets(z: Array, centre: Array, uniform: Array) -> Array:
    """Measure how far points z (..., dim) lie from `centre`, on a scale that is linear in uniform latents.

    With c the centre, the offset is z - c. The indices `uniform` are those of latents with uniform priors,
    and there it is (Φ(z) - Φ(c)) / φ(c), for the standard normal CDF Φ and density φ. That is the same to
    first order. At those indices, c is clipped to ±8 so that φ(c) doesn't underflow.
    """
    xp, edge = namespace(z), centre[uniform].clip(-8, 8)
    cdf = (scipy.special if xp is np else jax.scipy.special).ndtr
    side = xp.where(edge > 0, -1, 1)  # Φ keeps its precision in the lower tail.
    rise = side * (cdf(side * z[..., uniform]) - cdf(side * edge))
    density = xp.exp(-(edge**2) / 2) / np.sqrt(2 * np.pi)
    return put(z - centre, (..., uniform), rise / density)
