"""The posterior that a Gaussian fit implies when the likelihood is Gaussian in the latents' own units.

A uniform latent is Φ(z) up to scale, so near the edge of its range z is skewed even for a linear simulator.
The surrogate keeps that skew, and its gradient costs no solve.
"""

from typing import NamedTuple

import jax.scipy.special
import numpy as np
import scipy.special

from ppl_rom.device import Array, namespace, put
from ppl_rom.transport.gaussian import Gaussian


class Surrogate(NamedTuple):
    """log π(z) ≈ -½|z|² + m·w - ½ wᵀ(H - I) w, for the fit N(m, H⁻¹).

    w is z - m, or (Φ(z) - Φ(m)) / φ(m) for a uniform latent. The linear term makes m the mode.
    """

    fit: Gaussian
    uniform: Array  # the indices of the uniform latents' coordinates

    def matches(self, z: Array, log_target: Array) -> Array:
        """Whether it follows the target, to about one in the log, over points that the target favours."""
        return (log_target - self.value_and_grad(z)[0]).std() < 1

    def value_and_grad(self, z: Array) -> tuple[Array, Array]:
        xp, columns = namespace(z), (slice(None), self.uniform)
        ndtr = (scipy.special if xp is np else jax.scipy.special).ndtr
        mode, edge, own = self.fit.mean, self.fit.mean[self.uniform], z[columns]
        side = xp.where(edge > 0, -1, 1)  # Φ keeps its precision in the lower tail
        rise = side * (ndtr(side * own) - ndtr(side * edge))
        w = put(z - mode, columns, rise * np.sqrt(2 * np.pi) * xp.exp(edge**2 / 2))
        slope = put(xp.ones_like(z), columns, xp.exp((edge**2 - own**2) / 2))
        pull = self.fit.stretch(w, -2) - w
        return xp.vecdot(w, mode - pull / 2) - xp.vecdot(z, z) / 2, slope * (mode - pull) - z
