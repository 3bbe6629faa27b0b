"""What every map offers, and the maps that are made of other maps.

A map T takes reference points x ~ N(0, I) to target points z. NumPy arrays in give NumPy arrays out, with
nothing compiled; if the points or the map's own arrays are JAX's, so is the result.
"""

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform

from ppl_rom.device import Array, namespace, precise
from ppl_rom.transport.gaussian import Gaussian, standard_normal_log_density


class Map(Transform):
    """A smooth bijection of R^dim. Points have the shape ``(..., dim)``, and log-determinants ``(...)``."""

    domain = constraints.real_vector
    codomain = constraints.real_vector
    leaves: tuple[str, ...] = ()  # the attributes that JAX traces
    static: tuple[str, ...] = ()  # those that it compiles for

    @property
    def dim(self) -> int:
        raise NotImplementedError

    def forward(self, x: Array) -> tuple[Array, Array]:
        """z = T(x) and log |det ∇T(x)|."""
        raise NotImplementedError

    def inverse(self, z: Array) -> tuple[Array, Array]:
        """x = T⁻¹(z) and log |det ∇T⁻¹(z)|, which is minus the log-determinant of `forward` at x."""
        raise NotImplementedError

    def pull_gradient(self, x: Array, gradient: Array) -> Array:
        """∇ₓ[f(T(x)) + log |det ∇T(x)|], given ∇f at T(x). All are ``(N, dim)``."""
        raise NotImplementedError(f"{type(self).__name__} has no gradient written out: use jax.grad")

    def log_prob(self, z: Array) -> Array:
        """The log density of the push-forward T♯N(0, I)."""
        x, log_det = self.inverse(z)
        return standard_normal_log_density(x) + log_det

    def push_forward(self) -> dist.Distribution:
        """The distribution of T(x) for x ~ N(0, I)."""
        return dist.TransformedDistribution(dist.Normal().expand([self.dim]).to_event(1), self)

    def pull_back(self, log_density: Callable[[Array], Array]) -> Callable[[Array], Array]:
        """The log density of T⁻¹(z), for z of the given log density."""

        def pulled_back(x: Array) -> Array:
            z, log_det = self.forward(x)
            return log_density(z) + log_det

        return pulled_back

    def save(self, path: str | PathLike) -> None:
        """Write a netCDF file for `load_map`. A failed save leaves whatever was there whole."""
        from ppl_rom.transport.storage import write  # xarray is slow to import

        write(jax.tree.map(_unfactored, self, is_leaf=lambda node: isinstance(node, GaussianMap)), path)

    def _check(self, points: Array) -> None:
        if points.shape[-1:] != (self.dim,):
            raise ValueError(f"this map takes points of shape (..., {self.dim}), not {points.shape}")

    def __call__(self, x: Array) -> Array:
        return self.forward(x)[0]

    def _inverse(self, y: Array) -> Array:
        return self.inverse(y)[0]

    def call_with_intermediates(self, x: Array) -> tuple[Array, Array]:
        return self.forward(x)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: Array = None) -> Array:
        return self.forward(x)[1] if intermediates is None else intermediates

    def tree_flatten(self) -> tuple[Any, Any]:
        static = {name: getattr(self, name) for name in self.static}
        return tuple(getattr(self, name) for name in self.leaves), (self.leaves, static)


def load_map(path: str | PathLike) -> Map:
    """Read what `Map.save` wrote, as NumPy arrays."""
    from ppl_rom.transport.storage import read

    return read(path)


def _for_each_point(value: Array, points: Array) -> Array:
    return namespace(value, points).zeros(points.shape[:-1], points.dtype) + value


class AffineMap(Map):
    """z = shift + matrix x, for any invertible matrix ``(d, d)``."""

    leaves = ("shift", "matrix")

    def __init__(self, shift: Array, matrix: Array) -> None:
        self.shift, self.matrix = shift, matrix

    @property
    def dim(self) -> int:
        return len(self.matrix)

    @precise
    def forward(self, x: Array) -> tuple[Array, Array]:
        self._check(x)
        z = self.shift + x @ self.matrix.T
        return z, _for_each_point(namespace(self.matrix).linalg.slogdet(self.matrix)[1], z)

    @precise
    def inverse(self, z: Array) -> tuple[Array, Array]:
        self._check(z)
        linalg = namespace(self.matrix).linalg
        x = (z - self.shift) @ linalg.inv(self.matrix).T
        return x, _for_each_point(-linalg.slogdet(self.matrix)[1], x)

    def pull_gradient(self, x: Array, gradient: Array) -> Array:
        return gradient @ self.matrix


class GaussianMap(Map):
    """A `Gaussian` as a map. If that is identity-plus-low-rank, nothing is d x d."""

    leaves = ("gaussian",)

    def __init__(self, gaussian: Gaussian) -> None:
        self.gaussian = gaussian

    @property
    def dim(self) -> int:
        return self.gaussian.dim

    def forward(self, x: Array) -> tuple[Array, Array]:
        self._check(x)
        z = self.gaussian(x)
        return z, _for_each_point(self.gaussian.log_det, z)

    def inverse(self, z: Array) -> tuple[Array, Array]:
        self._check(z)
        x = self.gaussian.inv(z)
        return x, _for_each_point(-self.gaussian.log_det, x)

    def pull_gradient(self, x: Array, gradient: Array) -> Array:
        return self.gaussian.pull(gradient)


def _unfactored(node: Any) -> Any:
    """A `GaussianMap` that has a factor, as two maps for which the file format has a place."""
    if not (isinstance(node, GaussianMap) and (factor := node.gaussian.factor)):
        return node
    mean, directions, scales = node.gaussian.mean, node.gaussian.directions, node.gaussian.scales
    outer = AffineMap(mean, factor.matrix if factor.is_dense else np.diag(factor.matrix))
    return ComposedMap([GaussianMap(Gaussian(np.zeros_like(mean), directions, scales)), outer])


class LazyMap(Map):
    """z = U τ(Uᵀx) + (I - UUᵀ) x: τ = `inner` on the orthonormal columns of U = `basis` ``(d, r)``."""

    leaves = ("basis", "inner")

    def __init__(self, basis: Array, inner: Map) -> None:
        if basis.shape[1:] != (inner.dim,):
            raise ValueError(f"the basis needs {inner.dim} columns, as the inner map has, not {basis.shape}")
        self.basis, self.inner = basis, inner

    @property
    def dim(self) -> int:
        return len(self.basis)

    @precise
    def _along_basis(
        self, move: Callable[[Array], tuple[Array, Array]], points: Array
    ) -> tuple[Array, Array]:
        self._check(points)
        along = points @ self.basis
        moved, log_det = move(along)
        return points + (moved - along) @ self.basis.T, log_det

    def forward(self, x: Array) -> tuple[Array, Array]:
        return self._along_basis(self.inner.forward, x)

    def inverse(self, z: Array) -> tuple[Array, Array]:
        return self._along_basis(self.inner.inverse, z)

    def pull_gradient(self, x: Array, gradient: Array) -> Array:
        along = gradient @ self.basis
        return gradient + (self.inner.pull_gradient(x @ self.basis, along) - along) @ self.basis.T


class ComposedMap(Map):
    """The `parts` applied in turn, first to last, as in NumPyro's `ComposeTransform`."""

    leaves = ("parts",)

    def __init__(self, parts: Sequence[Map]) -> None:
        if len({part.dim for part in parts}) != 1:
            raise ValueError(f"give one or more maps of one dimension, not {[part.dim for part in parts]}")
        self.parts: tuple[Map, ...] = tuple(
            piece for part in parts for piece in (part.parts if isinstance(part, ComposedMap) else [part])
        )

    @property
    def dim(self) -> int:
        return self.parts[0].dim

    def forward(self, x: Array) -> tuple[Array, Array]:
        return _chain([part.forward for part in self.parts], x)

    def inverse(self, z: Array) -> tuple[Array, Array]:
        return _chain([part.inverse for part in reversed(self.parts)], z)

    def pull_gradient(self, x: Array, gradient: Array) -> Array:
        inputs = [x]
        for part in self.parts[:-1]:
            inputs.append(part(inputs[-1]))
        for part, points in zip(reversed(self.parts), reversed(inputs), strict=True):
            gradient = part.pull_gradient(points, gradient)
        return gradient


def _chain(moves: Sequence[Callable[[Array], tuple[Array, Array]]], points: Array) -> tuple[Array, Array]:
    total = 0.0
    for move in moves:
        points, log_det = move(points)
        total = total + log_det
    return points, total


class InverseMap(Map):
    """The inverse of `inner`, as a map."""

    leaves = ("inner",)

    def __init__(self, inner: Map) -> None:
        self.inner = inner

    @property
    def dim(self) -> int:
        return self.inner.dim

    def forward(self, x: Array) -> tuple[Array, Array]:
        return self.inner.inverse(x)

    def inverse(self, z: Array) -> tuple[Array, Array]:
        return self.inner.forward(z)
