"""The terms of a learnt model, and its step, in scaled coordinates. Works on NumPy and JAX arrays alike.

With the state y, the inputs u and p = (1, parameters), the features are p ⊗ (1, u, y, yᵢyⱼ for j ≤ i), and
f(y) = weights @ features. States are columns here, (..., k, B), which suits small k.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ModelTerms:
    rank: int
    n_params: int = 0
    n_inputs: int = 0
    quadratic: bool = False

    @cached_property
    def constant(self) -> bool:
        """Without it the model is linear in the strict sense, as DMD's is."""
        return bool(self.quadratic or self.n_params or self.n_inputs)

    @property
    def size(self) -> int:
        products = self.quadratic * self.rank * (self.rank + 1) // 2
        return (1 + self.n_params) * (self.constant + self.n_inputs + self.rank + products)

    @cached_property
    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The modes i and j of each quadratic term."""
        return np.tril_indices(self.rank if self.quadratic else 0)

    @cached_property
    def modes(self) -> np.ndarray:
        """(2, size): the modes that each feature multiplies, with -1 for none."""
        before = np.full(self.constant + self.n_inputs, -1)
        linear = np.concatenate([before, np.arange(self.rank)])
        return np.tile(np.hstack([[linear, np.full_like(linear, -1)], self.pairs]), 1 + self.n_params)

    @cached_property
    def degrees(self) -> np.ndarray:
        """(size,): each feature's degree in the state."""
        return (self.modes >= 0).sum(axis=0)

    @cached_property
    def linear(self) -> np.ndarray:
        """(k,): where y itself is among the features."""
        return self.constant + self.n_inputs + np.arange(self.rank)

    def features(self, y: np.ndarray, p: np.ndarray, u: np.ndarray) -> np.ndarray:
        """(size, B), from y (k, B), p (1 + q, B) and u (m, B)."""
        plain = self._plain(self._stateless(y, u, np), y, np)
        return (p[:, None] * plain).reshape(self.size, -1) if self.n_params else plain

    def advance(self, weights: Any, continuous: bool, y: Any, p: Any, u: Any, xp: Any = np) -> Any:
        """The next state: f(y), or if `continuous`, one Runge-Kutta step of dy/dt = f(y) with u held.

        `weights` (..., k, size) and `y` have the same axes in front. `xp` is NumPy or `jax.numpy`.
        """
        stateless, split = self._stateless(y, u, xp), (*y.shape[:-1], 1 + self.n_params, y.shape[-1])
        if self.n_params:  # summing over p after the product saves forming p ⊗ features
            weights, p = (
                weights.reshape(*y.shape[:-2], self.rank * (1 + self.n_params), -1),
                p[..., None, :, :],
            )

        def f(y: Any) -> Any:
            values = weights @ self._plain(stateless, y, xp)
            return (values.reshape(split) * p).sum(axis=-2) if self.n_params else values

        first = f(y)
        if not continuous:
            return first
        second = f(y + 0.5 * first)
        third = f(y + 0.5 * second)
        return y + (first + f(y + third) + 2 * (second + third)) / 6

    def matrices(self, weights: Any, p: np.ndarray) -> Any:
        """(B, k, k): the linear part at the parameters p (1 + q, B)."""
        blocks = weights[:, np.flatnonzero(self.degrees == 1)].reshape(self.rank, -1, self.rank)
        return (p.T @ blocks).swapaxes(0, 1)

    def _stateless(self, y: Any, u: Any, xp: Any) -> Any:
        """The features (1, u), beside y."""
        ones = xp.ones((*y.shape[:-2], int(self.constant), y.shape[-1]))
        return xp.concatenate([ones, ones * u], axis=-2) if self.n_inputs else ones

    def _plain(self, stateless: Any, y: Any, xp: Any) -> Any:
        """The features that go with p's leading 1."""
        left, right = self.pairs
        return xp.concatenate([stateless, y, y.take(left, axis=-2) * y.take(right, axis=-2)], axis=-2)
