"""Find the few directions in which a target density departs from N(0, I), and restrict it to them.

A map that acts only along such directions is called lazy.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ppl_rom.device import namespace, pytree
from ppl_rom.diagnostics.weights import normalise
from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.transport.maps import AffineMap, GaussianMap, Map
from ppl_rom.transport.quality import HostDensity
from ppl_rom.types import Array, SameArray

_BLOCK = 2**17  # NumPy makes full-space points in blocks of about this many numbers
_HESSIANS = 6
_HESSIAN_STEP = 0.05


@pytree("target", "map", static=("dim",))
class PullBack:
    """A target density pulled back through a map T: the density of x, if T(x) follows the target.

    It is N(0, I) if the map is exact.
    """

    def __init__(self, target: HostDensity, transport: Map) -> None:
        self.target, self.map, self.dim, self.offset = target, transport, target.dim, target.offset

    def log_density(self, x: SameArray) -> SameArray:
        return self.map.pull_back(self.target.log_density)(x)

    def value_and_grad(self, x: SameArray) -> tuple[SameArray, SameArray]:
        z, log_det = self.map.forward(x)
        values, gradients = self.target.value_and_grad(z)
        return values + log_det, self.map.pull_gradient(x, gradients)  # type: ignore[return-value]


@pytree("_target", "_axes", "_anchors", "_offsets", static=("dim",))
class Section:
    """A pulled-back density, restricted to the subspace spanned by the orthonormal columns of U = `basis`.

    It is a density of the subspace's coordinates y: the pull-back's at x = U y + x⊥, divided by the standard
    normal density of the orthogonal remainder x⊥. Row n of a batch takes x⊥ from row n mod K of `anchors`
    ``(K, d)``. With standard normal anchors, a map on y has the same log importance weights here as it has on
    the whole space, when extended by the identity.
    """

    def __init__(self, pull_back: PullBack, basis: np.ndarray, anchors: np.ndarray) -> None:
        self.dim, self.offset = basis.shape[1], pull_back.offset
        self._target: HostDensity = pull_back
        self._axes, self._anchors = basis.T, anchors - anchors @ basis @ basis.T
        self._offsets = standard_normal_log_density(np.zeros(self.dim))
        self._offsets -= standard_normal_log_density(self._anchors)
        if isinstance(pull_back.map, AffineMap | GaussianMap):  # applied once here, and not for every batch
            self._target = pull_back.target
            self._axes = pull_back.map(self._axes) - pull_back.map(np.zeros(len(basis)))
            self._anchors, log_det = pull_back.map.forward(self._anchors)
            self._offsets += log_det

    def _lifted(self, y: Array) -> Iterator[Array]:
        """Yield the full-space points for the subspace coordinates y, each with its fixed orthogonal part.

        They come in blocks that stay in the cache, or all at once under a JAX trace.
        """
        count = len(self._anchors)
        size = count * max(_BLOCK // self._anchors.size, 1) if namespace(y) is np else len(y)
        for start in range(0, len(y), size):
            points = y[start : start + size] @ self._axes
            rows = slice(len(points)) if len(points) <= count else np.arange(len(points)) % count
            points += self._anchors[rows]
            yield points

    def log_density(self, y: SameArray) -> SameArray:
        xp, values = namespace(y), list(map(self._target.log_density, self._lifted(y)))
        return xp.concatenate(values) + xp.resize(self._offsets, len(y))

    def value_and_grad(self, y: SameArray) -> tuple[SameArray, SameArray]:
        xp, values, gradients = namespace(y), [], []
        for value, gradient in map(self._target.value_and_grad, self._lifted(y)):
            values.append(value)
            gradients.append(gradient @ self._axes.T)
        return xp.concatenate(values) + xp.resize(self._offsets, len(y)), xp.concatenate(gradients)


class Spectrum(NamedTuple):
    """The matrix H = E[∇r ∇rᵀ], for the log ratio r of a target to N(0, I), kept as H = factorᵀ factor.

    Its leading eigenvectors are the directions in which the target departs most from N(0, I).
    """

    factor: np.ndarray  # (N, d)
    eigenvalues: np.ndarray  # (min(N, d),), falling
    mixtures: np.ndarray  # (N, min(N, d)): eigenvector i is along factorᵀ mixtures[:, i]

    @classmethod
    def of(cls, target: HostDensity, x: np.ndarray, under_target: bool = False) -> "Spectrum":
        """Estimate H = E[∇r ∇rᵀ], where r is the log ratio of the target to N(0, I), and decompose it.

        It takes the gradients at standard normal draws x ``(N, d)``, and forms nothing larger than x. The
        mean is under N(0, I), or with `under_target` by importance weights under the target. Only the second
        makes `bounds` a true bound on the KL divergence, but it needs a target that is close to N(0, I).
        """
        values, gradients = target.value_and_grad(x)
        finite = np.isfinite(values)
        count = max(int(finite.sum()), 1)
        weights = finite / count
        if under_target:
            weights = normalise(values - standard_normal_log_density(x))
        factor = (gradients + x) * np.sqrt(weights)[:, None]
        if len(x) > target.dim:
            mixtures, singular_values, _ = np.linalg.svd(factor, full_matrices=False)
            return cls(factor, singular_values**2, mixtures)
        eigenvalues, mixtures = np.linalg.eigh(factor @ factor.T)
        return cls(factor, eigenvalues[::-1].clip(0), mixtures[:, ::-1])

    @property
    def bounds(self) -> np.ndarray:
        """Bounds on KL(target ‖ map) for the best map that acts on only r directions, for r = 0, 1, …

        Each is the trace bound: half the sum of the eigenvalues after the r largest.
        """
        return np.append(np.cumsum(self.eigenvalues[::-1])[::-1], 0) / 2

    def rank(self, tolerance: float) -> int:
        """Find the fewest directions that a map must act on, to bound its KL divergence by `tolerance`."""
        return int(np.argmax(self.bounds <= tolerance))

    def directions(self, rank: int) -> np.ndarray:
        """Find the `rank` orthonormal directions ``(d, rank)`` in which the target is least like N(0, I)."""
        leading = self.mixtures[:, :rank]
        vectors: np.ndarray = self.factor.T @ leading
        return np.linalg.qr(vectors).Q

    @property
    def diagonal(self) -> np.ndarray:
        """How far each variable is from standard normal, as a vector ``(d,)``.

        It is the mean square of the derivative of log(target / N(0, I)) by that variable.
        """
        return np.einsum("nd,nd->d", self.factor, self.factor)


def separating_rotation(section: HostDensity, rng: np.random.Generator) -> np.ndarray:
    """Find the rotation ``(r, r)`` after which a density is closest to a product of one-dimensional ones.

    The eigenvectors of a `Spectrum` mix directions of similar eigenvalue, and a polynomial map on the mixed
    axes needs O(r³) terms. A product density has diagonal Hessians everywhere, so this jointly diagonalises
    the log density's Hessians at several random points. The least Gaussian axes come first.
    """
    rank = section.dim
    stencil = np.vstack([np.zeros(rank), _HESSIAN_STEP * np.eye(rank)])
    probes = rng.standard_normal((_HESSIANS, 1, rank)) + stencil
    values, gradients = section.value_and_grad(probes.reshape(-1, rank))
    usable = np.isfinite(values).reshape(_HESSIANS, -1).all(axis=1)
    residuals = (gradients.reshape(probes.shape) + probes)[usable]
    hessians = residuals[:, 1:] - residuals[:, :1]
    hessians = hessians + hessians.mT
    rotation = np.linalg.eigh(np.tensordot(rng.standard_normal(len(hessians)), hessians, 1))[1]
    for _ in range(30):
        # Half of each pair's Jacobi angle, all at once, kept orthogonal by Cayley's transform.
        rotated = rotation.T @ hessians @ rotation
        diagonals = np.einsum("kii->ki", rotated)
        gaps = diagonals[:, None, :] - diagonals[:, :, None]
        sines = 4 * (gaps * rotated).sum(axis=0)
        cosines = (gaps**2 - 4 * rotated**2).sum(axis=0)
        turn = np.triu(np.arctan2(sines, cosines), 1) / 16
        turn -= turn.T
        rotation = rotation @ np.linalg.solve(np.eye(rank) - turn, np.eye(rank) + turn)
    departures = np.square(hessians @ rotation).sum(axis=(0, 1))
    return rotation[:, np.argsort(-departures)]
