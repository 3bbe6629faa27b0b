"""Find the few directions in which a target departs from N(0, I), and see the target along them alone."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ppl_rom.device import namespace, pytree
from ppl_rom.diagnostics.weights import normalise
from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.transport.maps import AffineMap, GaussianMap, Map
from ppl_rom.transport.quality import HostDensity
from ppl_rom.types import Array, SameArray

_BLOCK = 2**17  # NumPy lifts about this many numbers at a time
_HESSIANS = 6
_HESSIAN_STEP = 0.05


@pytree("target", "map", static=("dim",))
class PullBack:
    """The density that x has if T(x) has the target's. It is N(0, I) if the map T is exact."""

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
    """A pull-back, seen along the orthonormal columns of U = `basis` alone.

    It is a density of y: the pull-back's at x = U y + x⊥, divided by the reference density of x⊥.
    Row n of a batch takes x⊥ from row n mod K of `anchors` ``(K, d)``. With anchors drawn from the reference,
    a map on y has the same log weights here as its lazy map has on the whole space.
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
        """Yield the points U y + x⊥: in blocks that stay in the cache, or under a trace all at once."""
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
        """Estimate H from the gradients at draws x ``(N, d)`` of N(0, I). Nothing larger than x is formed.

        The mean is under N(0, I), or with `under_target` by importance weights under the target. Only
        the second makes `bounds` a bound, but it needs a target that is close to the reference.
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
        """½ Σ_{i ≥ r} λᵢ for r = 0, 1, …: the trace bound on KL(target ‖ the best lazy map of rank r)."""
        return np.append(np.cumsum(self.eigenvalues[::-1])[::-1], 0) / 2

    def rank(self, tolerance: float) -> int:
        """Find the least rank of a lazy map whose bound on the KL divergence is within `tolerance`."""
        return int(np.argmax(self.bounds <= tolerance))

    def directions(self, rank: int) -> np.ndarray:
        """Find the leading eigenvectors ``(d, rank)`` of H."""
        leading = self.mixtures[:, :rank]
        vectors: np.ndarray = self.factor.T @ leading
        return np.linalg.qr(vectors).Q

    @property
    def diagonal(self) -> np.ndarray:
        """The diagonal ``(d,)`` of H, which says how far each variable is from standard normal."""
        return np.einsum("nd,nd->d", self.factor, self.factor)


def separating_rotation(section: HostDensity, rng: np.random.Generator) -> np.ndarray:
    """Find the rotation ``(r, r)`` after which a density is closest to a product of one-dimensional ones.

    A `Spectrum`'s eigenvectors mix directions of like eigenvalue, and a map on the mixture needs O(r³)
    terms. The Hessians of a product are all diagonal, so this diagonalises several jointly. Less Gaussian
    axes come first.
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
