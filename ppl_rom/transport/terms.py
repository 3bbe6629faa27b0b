"""The polynomial terms that a triangular map is made of, and the tables that evaluate them.

Component k of the map is a shift cₖ, plus an integral over its own variable t of the slope hₖ² + ε. Both cₖ
and hₖ are sums of products of the normalised Hermite polynomials ψₙ = Heₙ / √n!.

A term ``(k, variables)`` belongs to component k. `variables` is a sorted tuple of indices up to k, with one
entry for each degree: (0, 0, 2) stands for ψ₂(x₀) ψ₁(x₂). A term without k itself is part of cₖ. One that
names k, m times, is part of hₖ, with the factor ψₘ₋₁(t). So the order of a term, ``len(variables)``, is the
degree that it has in the map near the identity.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import combinations_with_replacement
from math import comb, factorial, sqrt

import jax
import numpy as np
from numpy.polynomial.hermite_e import herme2poly

from ppl_rom.device import namespace
from ppl_rom.types import Array, SameArray

Term = tuple[int, tuple[int, ...]]

RADIUS = 6.0  # earlier variables are clipped here, except in linear shifts; part of the file format
MAX_TERMS = 100_000
MAX_WEIGHTS = 20_000_000  # entries of the matrix that takes the products to every cₖ and hₖ

_TOO_LARGE = (
    "a triangular map with {:,} terms in {:,} dimensions is too large: "
    "lower the order, give a sparsity pattern, or use a lazy map"
)


def hermite_table(x: SameArray, degree: int, radius: float = RADIUS) -> SameArray:
    """Tabulate Hermite polynomials of x ``(d, N)``, as the stacked rows 1, x, ψ₁(x̄), …, ψ_degree(x̄).

    The polynomials ψₙ are orthonormal under N(0, 1), and x̄ is x clipped to ±radius.
    """
    xp = namespace(x)
    psi = [1.0, xp.clip(x, -radius, radius)]
    for n in range(1, degree):
        lower, current = psi[-2:]
        scale = 1 / sqrt(n + 1)
        psi.append((psi[1] * current - sqrt(n) * lower) * scale)
    return xp.concatenate([xp.ones_like(x[:1]), x, *psi[1 : degree + 1]])


def table_rows(variables: Sequence[int], dim: int) -> tuple[int, ...]:
    """List the rows of `hermite_table` whose product is the multivariate polynomial that `variables` names.

    An index appears once for each degree: (0, 0, 2) is of degree 2 in variable 0 and degree 1 in variable 2.
    """
    return tuple(1 + variables.count(j) * dim + j for j in dict.fromkeys(variables))


def shift_rows(variables: Sequence[int], dim: int) -> tuple[int, ...]:
    """List the rows of `hermite_table` whose product is the multivariate polynomial that `variables` names.

    Unlike in `table_rows`, a linear term uses the unclipped variable, so that it keeps growing in the tails.
    """
    return (1 + variables[0],) if len(variables) == 1 else table_rows(variables, dim)


def padded(rows: Sequence[Sequence[int]], fill: int = 0) -> np.ndarray:
    """Make lists of unequal lengths into one integer array, at least one column wide."""
    width = max(1, *map(len, rows))
    return np.array([(*row, *[fill] * (width - len(row))) for row in rows])


def products(table: SameArray, factors: Array) -> SameArray:
    """For each of the M rows of `factors`, multiply the rows of `table` that it names, giving ``(M, N)``."""
    first = factors[:, 0]
    result = table[first]
    for column in range(1, factors.shape[1]):
        rows = factors[:, column]
        result *= table[rows]
    return result  # type: ignore[return-value]


def up_to_order(variables: Sequence[int], order: int) -> list[tuple[int, ...]]:
    """List the products of `variables` of each degree from 0 to `order`, as sorted tuples with repeats."""
    return [used for n in range(order + 1) for used in combinations_with_replacement(variables, n)]


@jax.tree_util.register_static
class Terms:
    """The ordered polynomial terms of a triangular map in `dim` dimensions.

    Each component of the map is a shift plus the integral of a squared polynomial h in its own variable. Term
    i adds its coefficient, times the Hermite product of earlier variables numbered `feature[i]`, to `part[i]`
    of `component[i]`. Part 0 is the shift, and part m > 0 is h's coefficient of the Hermite polynomial of
    degree m - 1. An instance is hashable, and static under `jit`.
    """

    live: Array | None = None  # False at terms that only fill space; see `PaddedTerms`

    def __init__(self, dim: int, terms: Iterable[Term]) -> None:
        self.dim = dim
        self.terms = tuple(dict.fromkeys((k, tuple(sorted(variables))) for k, variables in terms))
        for k, variables in self.terms:
            if not 0 <= k < dim or (variables and not 0 <= variables[0] <= variables[-1] <= k):
                raise ValueError(
                    f"the term {(k, variables)} isn't triangular in {dim} dimensions: "
                    "component k may use the variables 0 to k"
                )
        if dim < 1 or not set(self.terms).issuperset((k, (k,)) for k in range(dim)):
            raise ValueError("a map needs at least one component, and each component k the term (k, (k,))")

        features: dict[tuple[int, ...], int] = {}
        layout = []
        for k, variables in self.terms:
            part = variables.count(k)
            earlier = variables[: len(variables) - part]
            rows = table_rows(earlier, dim) if part else shift_rows(earlier, dim)
            layout.append((part, k, features.setdefault(rows, len(features))))
        self.part, self.component, self.feature = np.array(layout).T
        self.factors = padded(list(features))
        self.parts = int(self.part.max()) + 1
        self.table_degree = max(int(self.factors.max()) - 1, 0) // dim
        if self.parts * dim * len(features) > MAX_WEIGHTS:
            raise ValueError(_TOO_LARGE.format(len(self), dim))

    @classmethod
    def total_order(cls, dim: int, order: int, sparsity: np.ndarray | None = None) -> "Terms":
        """List all terms up to `order`. Component k uses an earlier variable j only if ``sparsity[k, j]``."""
        if order < 1:
            raise ValueError(f"the order of a map is at least 1, not {order}")
        if sparsity is not None and np.shape(sparsity) != (dim, dim):
            raise ValueError(f"sparsity must have the shape {(dim, dim)}, not {np.shape(sparsity)}")
        inputs: list[Sequence[int]] = [range(k + 1) for k in range(dim)]
        if sparsity is not None:
            inputs = [[*np.flatnonzero(row[:k]).tolist(), k] for k, row in enumerate(sparsity)]
        if (count := sum(comb(len(used) + order, order) for used in inputs)) > MAX_TERMS:
            raise ValueError(_TOO_LARGE.format(count, dim))
        return cls(dim, ((k, variables) for k in range(dim) for variables in up_to_order(inputs[k], order)))

    @classmethod
    def diagonal(cls, dim: int) -> "Terms":
        """List the terms of a map that only shifts and scales each variable."""
        return cls(dim, ((k, variables) for k in range(dim) for variables in [(), (k,)]))

    @property
    def order(self) -> int:
        """The highest degree of any term."""
        return max(len(variables) for _, variables in self.terms)

    @cached_property
    def slots(self) -> np.ndarray:
        """A lookup table of the index of the term at each ``(part, component, feature)``.

        A part is a component's shift or one degree of its slope's square root, and a feature is a Hermite
        product of earlier variables. The entry is len(self) where there is no such term.
        """
        slots = np.full((self.parts, self.dim, len(self.factors)), len(self), np.int32)
        slots[self.part, self.component, self.feature] = np.arange(len(self))
        return slots

    @cached_property
    def by_component(self) -> tuple[np.ndarray, np.ndarray]:
        """The lookup tables cut down to the M Hermite products that each component uses, for inverting a map.

        They are `factors` ``(dim, M, ·)``, the rows of `hermite_table` that make each product, and `slots`
        ``(parts, dim, M)``, the indices of the terms that use it.
        """
        is_used = self.slots.min(axis=0) < len(self)
        used = padded([np.flatnonzero(row).tolist() for row in is_used], -1)
        slots = np.take_along_axis(self.slots, used[None], axis=-1)
        real = used >= 0
        return self.factors[used] * real[..., None], np.where(real, slots, len(self))

    @cached_property
    def to_powers(self) -> np.ndarray:
        """The matrix ``(parts, parts)`` that converts Hermite coefficients to coefficients of plain powers.

        It acts on the polynomial whose square is a component's slope. Entry 0, the shift, is left alone.
        """
        matrix = np.eye(self.parts)
        for n in range(self.parts - 1):
            powers = herme2poly(np.eye(n + 1)[n])  # of Heₙ
            matrix[1 : n + 2, n + 1] = powers / sqrt(factorial(n))
        return matrix

    def __len__(self) -> int:
        return len(self.terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Terms) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __repr__(self) -> str:
        return f"Terms(dim={self.dim}, order={self.order}, count={len(self)})"
