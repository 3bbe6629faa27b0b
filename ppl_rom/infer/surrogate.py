"""The posterior that a Gaussian fit implies when the likelihood is Gaussian in the latents' own units.

A uniform latent is Φ(z) up to scale, so near the edge of its range z is skewed even for a linear simulator.
The surrogate keeps that skew, and its gradient costs no solve.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from ppl_rom.transport.gaussian import Gaussian


class Surrogate(NamedTuple):
    """log π(z) ≈ -½|z|² + m·w - ½ wᵀ(H - I) w, for the fit N(m, H⁻¹).

    w is z - m, or (Φ(z) - Φ(m)) / φ(m) for a uniform latent. The linear term makes m the mode.
    """

    fit: Gaussian
    uniform: np.ndarray  # (dim,) bool

    def matches(self, z: np.ndarray, log_target: np.ndarray) -> bool:
        """Whether it follows the target, to about one in the log, over points that the target favours."""
        return bool(np.std(log_target - self.value_and_grad(z)[0]) < 1)

    def value_and_grad(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mode, edge, own = self.fit.mean, self.fit.mean[self.uniform], z[:, self.uniform]
        w, slope = z - mode, np.ones_like(z)
        side = np.where(edge > 0, -1, 1)  # Φ keeps its precision in the lower tail
        w[:, self.uniform] = (
            side * (ndtr(side * own) - ndtr(side * edge)) * np.sqrt(2 * np.pi) * np.exp(edge**2 / 2)
        )
        slope[:, self.uniform] = np.exp((edge**2 - own**2) / 2)
        pull = self.fit.stretch(w, -2) - w
        return np.vecdot(w, mode - pull / 2) - np.vecdot(z, z) / 2, slope * (mode - pull) - z
