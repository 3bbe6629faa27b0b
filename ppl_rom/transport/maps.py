"""The base class of transport maps, and the maps that are linear or made of other maps.

A map T takes reference points x ~ N(0, I) to target points z. NumPy arrays in give NumPy arrays out, with
nothing compiled; if the points or the map's own arrays are JAX's, so is the result.
"""

from collections.abc import Callable, Sequence

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.transforms import Transform

from ppl_rom.device import namespace, precise
from ppl_rom.transport.gaussian import Gaussian, standard_normal_log_density
from ppl_rom.transport.storage import StoredMap
from ppl_rom.types import Array, FilePath, PyTree, SameArray, Scalar

Mapped = tuple[SameArray, SameArray]  # points (..., dim), and the log-determinant (...) of the map at each


class Map(Transform):
    """A transport map T: a smooth bijection of R^dim, from reference points x ~ N(0, I) to target points z.

    Points have the shape ``(..., dim)``, and log-determinants ``(...)``.
    """

    domain = codomain = dist.constraints.real_vector
    dim: int
    leaves: tuple[str, ...] = ()  # the attributes that JAX traces

    def forward(self, x: SameArray) -> Mapped[SameArray]:
        """Map reference points x to target points z = T(x), and give log |det ∇T(x)| too."""
        return self._checked_apply(x, 1)

    def inverse(self, z: SameArray) -> Mapped[SameArray]:
        """Map target points z back to reference points x = T⁻¹(z), and give log |det ∇T⁻¹(z)| too.

        That is minus the log-determinant of `forward` at x.
        """
        return self._checked_apply(z, -1)

    @precise
    def _checked_apply(self, points: Array, power: int) -> Mapped:
        if points.shape[-1:] != (self.dim,):
            raise ValueError(f"this map takes points of shape (..., {self.dim}), not {points.shape}")
        return self._apply(points, power)

    def _apply(self, points: Array, power: int) -> Mapped:
        """Apply the map if `power` is 1, or its inverse if it is -1. Each kind of map defines this."""
        raise NotImplementedError

    def pull_gradient(self, x: Array, gradient: Array) -> Array:
        """Turn the `gradient` of a log density f at the mapped points T(x) into that of its pull-back at x.

        The result is ∇ₓ[f(T(x)) + log |det ∇T(x)|]. All arrays are ``(N, dim)``.
        """
        raise NotImplementedError(f"{type(self).__name__} has no gradient written out: use jax.grad")

    def log_prob(self, z: Array) -> Array:
        """Evaluate at z the log density of the distribution to which this map takes N(0, I)."""
        x, log_det = self.inverse(z)
        return standard_normal_log_density(x) + log_det

    def push_forward(self) -> dist.Distribution:
        """Make the NumPyro distribution of standard normal draws that have been sent through this map."""
        return dist.TransformedDistribution(dist.Normal().expand([self.dim]).to_event(1), self)

    def pull_back(self, log_density: Callable[[SameArray], SameArray]) -> Callable[[SameArray], SameArray]:
        """Turn a log density of the map's outputs into that of its inputs, by a change of variables."""

        def pulled_back(x: SameArray) -> SameArray:
            z, log_det = self.forward(x)
            return log_density(z) + log_det  # type: ignore[return-value]

        return pulled_back

    def save(self, path: FilePath) -> None:
        """Write a netCDF file for `load_map`. A failed save leaves whatever was there whole."""
        self._stored().write(path)

    def _stored(self) -> StoredMap:
        """Describe this map in the terms of the file format."""
        raise TypeError(f"the file format has no place for a {type(self).__name__}")

    def __call__(self, x: SameArray) -> SameArray:
        return self.forward(x)[0]

    def _inverse(self, y: SameArray) -> SameArray:
        return self.inverse(y)[0]

    def call_with_intermediates(self, x: SameArray) -> Mapped[SameArray]:
        return self.forward(x)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: Array | None = None) -> Array:
        return self.forward(x)[1] if intermediates is None else intermediates

    def tree_flatten(self) -> tuple[PyTree, PyTree]:
        return tuple(getattr(self, name) for name in self.leaves), (self.leaves, {"dim": self.dim})


def _with_log_det(points: Array, log_det: float) -> Mapped:
    """Pair the images of a linear map with its one log-determinant, repeated for each."""
    return points, namespace(log_det, points).zeros(points.shape[:-1], points.dtype) + log_det


class AffineMap(Map):
    """The map z = shift + matrix x, for any invertible matrix ``(d, d)``."""

    leaves = ("shift", "matrix")

    def __init__(self, shift: Array, matrix: Array) -> None:
        self.shift, self.matrix, self.dim = shift, matrix, len(matrix)

    def _apply(self, points: Array, power: int) -> Mapped:
        linalg = namespace(self.matrix).linalg
        if power > 0:
            images = self.shift + points @ self.matrix.T
        else:
            images = (points - self.shift) @ linalg.inv(self.matrix).T
        return _with_log_det(images, power * linalg.slogdet(self.matrix)[1])

    def pull_gradient(self, x: Array, gradient: Array) -> Array:
        return gradient @ self.matrix

    def _stored(self) -> StoredMap:
        return StoredMap("affine", {"shift": self.shift, "matrix": self.matrix})


class GaussianMap(Map):
    """The affine map from N(0, I) to a `Gaussian`.

    If the covariance is the identity plus a low-rank matrix, no matrix of the full dimension is formed.
    """

    leaves = ("gaussian",)

    def __init__(self, gaussian: Gaussian) -> None:
        self.gaussian, self.dim = gaussian, gaussian.dim

    def _apply(self, points: Array, power: int) -> Mapped:
        images = self.gaussian(points) if power > 0 else self.gaussian.inv(points)
        return _with_log_det(images, power * self.gaussian.log_det)

    def pull_gradient(self, x: Array, gradient: Array) -> Array:
        return self.gaussian.pull(gradient)

    def _stored(self) -> StoredMap:
        mean, directions, scales = self.gaussian.mean, self.gaussian.directions, self.gaussian.scales
        if factor := self.gaussian.factor:  # the format has no place for it, but as a second map
            inner = GaussianMap(Gaussian(np.zeros_like(mean), directions, scales))
            return ComposedMap([inner, AffineMap(mean, factor.dense)])._stored()
        return StoredMap("gaussian", {"mean": mean, "directions": directions, "scales": scales})


class LazyMap(Map):
    """A map that transforms only a low-dimensional subspace, and is the identity orthogonal to it.

    z = U τ(Uᵀx) + (I - UUᵀ) x, where τ is `inner`, and U = `basis` ``(d, r)`` has orthonormal columns.
    """

    leaves = ("basis", "inner")

    def __init__(self, basis: Array, inner: Map) -> None:
        if basis.shape[1:] != (inner.dim,):
            raise ValueError(f"the basis needs {inner.dim} columns, as the inner map has, not {basis.shape}")
        self.basis, self.inner, self.dim = basis, inner, len(basis)

    def _apply(self, points: Array, power: int) -> Mapped:
        along = points @ self.basis
        moved, log_det = self.inner.forward(along) if power > 0 else self.inner.inverse(along)
        return points + (moved - along) @ self.basis.T, log_det

    def pull_gradient(self, x: Array, gradient: Array) -> Array:
        along = gradient @ self.basis
        return gradient + (self.inner.pull_gradient(x @ self.basis, along) - along) @ self.basis.T

    def _stored(self) -> StoredMap:
        return StoredMap("lazy", {"basis": self.basis}, [self.inner._stored()])


class ComposedMap(Map):
    """The map that applies its `parts` in turn, first to last, as NumPyro's `ComposeTransform` does."""

    leaves = ("parts",)

    def __init__(self, parts: Sequence[Map]) -> None:
        if len({part.dim for part in parts}) != 1:
            raise ValueError(f"give one or more maps of one dimension, not {[part.dim for part in parts]}")
        self.dim = parts[0].dim
        self.parts: tuple[Map, ...] = ()
        for part in parts:
            self.parts += part.parts if isinstance(part, ComposedMap) else (part,)

    def _apply(self, points: Array, power: int) -> Mapped:
        total: Scalar = 0.0
        for part in self.parts[::power]:
            points, log_det = part.forward(points) if power > 0 else part.inverse(points)
            total = total + log_det
        return points, total

    def pull_gradient(self, x: Array, gradient: Array) -> Array:
        first, *later = self.parts
        if later:
            gradient = ComposedMap(later).pull_gradient(first(x), gradient)
        return first.pull_gradient(x, gradient)

    def _stored(self) -> StoredMap:
        return StoredMap("composed", {}, [part._stored() for part in self.parts])


class InverseMap(Map):
    """The inverse of the map `inner`."""

    leaves = ("inner",)

    def __init__(self, inner: Map) -> None:
        self.inner, self.dim = inner, inner.dim

    def _apply(self, points: Array, power: int) -> Mapped:
        return self.inner.inverse(points) if power > 0 else self.inner.forward(points)

    def _stored(self) -> StoredMap:
        return StoredMap("inverse", {}, [self.inner._stored()])
