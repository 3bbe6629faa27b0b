"""The terms of a regressed model, and its step, in scaled coordinates. Works on NumPy and JAX arrays alike.

With the state y, the inputs u and p = (1, parameters), the F features are p ⊗ (1, u, y, yᵢyⱼ for j ≤ i), and
the model is f(y) = weights @ features. States are columns here, (..., k, B), which is quicker for small k.
"""

from dataclasses import dataclass
from functools import cached_property
from math import comb

import numpy as np

from ppl_rom.rom.polynomial import monomials, regression_table, state_degrees
from ppl_rom.types import Array


@dataclass(frozen=True)
class ModelTerms:
    """The terms (features) of a regressed model with `rank` modes, scalar parameters and scalar inputs.

    With the state y, the inputs u and p = (1, parameters), they are p ⊗ (1, u, y, yᵢyⱼ for j ≤ i). The
    products yᵢyⱼ are there only if `quadratic`.
    """

    rank: int
    n_params: int = 0
    n_inputs: int = 0
    quadratic: bool = False

    @property
    def constant(self) -> bool:
        """Whether there is a constant term. Without it the model is strictly linear, as DMD's is."""
        return bool(self.quadratic or self.n_params or self.n_inputs)

    @property
    def size(self) -> int:
        """The number of features, F. It is counted without `table`, which may be too large to make."""
        products = comb(self.rank + 1, 2) if self.quadratic else 0
        return (1 + self.n_params) * (self.constant + self.n_inputs + self.rank + products)

    @cached_property
    def table(self) -> np.ndarray:
        """The monomials in (1, state, inputs), as a table of their factors. Each parameter multiplies all."""
        return regression_table(self.rank, self.n_inputs, constant=self.constant, quadratic=self.quadratic)

    @cached_property
    def degrees(self) -> np.ndarray:
        """Each feature's degree in the state, (F,)."""
        return np.tile(state_degrees(self.table, self.rank), 1 + self.n_params)

    @cached_property
    def linear(self) -> np.ndarray:
        """The positions (rank,) of the features that are the state's own entries, times no parameter."""
        return np.flatnonzero(self.degrees == 1)[: self.rank]

    def features(self, y: np.ndarray, p: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Evaluate all F terms, as (F, B), at B states `y` (k, B) with inputs `u` (m, B).

        `p` (1 + q, B) is a row of ones and then the q parameters.
        """
        plain = monomials(np.concatenate([p[:1], y, u]), self.table)
        if self.n_params:
            plain = p[:, None] * plain
        return np.reshape(plain, (self.size, -1))

    def advance(self, weights: Array, continuous: bool, y: Array, p: Array, u: Array) -> Array:
        """Advance the states `y` by one step of the model f(y) = weights @ features.

        The next state is f(y), or if `continuous`, one Runge-Kutta step of dy/dt = f(y) with the inputs `u`
        held. `p` is a row of ones and then the parameters. `weights` (..., k, F) and `y` (..., k, B) have the
        same axes in front.
        """
        xp, (*outer, rank, count) = y.__array_namespace__(), y.shape
        ones = xp.ones((*outer, 1, count))
        inputs = [ones * u] if self.n_inputs else []
        if self.n_params:
            weights = weights.reshape(*outer, rank * (1 + self.n_params), -1)

        def f(y: Array) -> Array:
            """Evaluate the polynomial model at the states `y` (..., k, B)."""
            variables = xp.concatenate([ones, y, *inputs], axis=-2)
            values = weights @ monomials(variables, self.table, axis=-2)
            if not self.n_params:
                return values
            # Summing over p after the product saves forming all the features.
            by_parameter = values.reshape(*outer, rank, 1 + self.n_params, count)
            return (by_parameter * p[..., None, :, :]).sum(axis=-2)

        first = f(y)
        if not continuous:
            return first
        second = f(y + 0.5 * first)
        third = f(y + 0.5 * second)
        return y + (first + f(y + third) + 2 * (second + third)) / 6

    def matrices(self, weights: Array, p: np.ndarray) -> Array:
        """Give the matrix of the model's linear terms (B, k, k), for each of B values of the parameters.

        `weights` (k, F) are the fitted coefficients, and each column of `p` (1 + q, B) is (1, parameters).
        """
        blocks = weights[:, np.flatnonzero(self.degrees == 1)].reshape(self.rank, -1, self.rank)
        return (p.T @ blocks).swapaxes(0, 1)
