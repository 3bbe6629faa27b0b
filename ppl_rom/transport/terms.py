"""Which Hermite products a triangular map is made of, and the tables that evaluate them.

A term ``(k, variables)`` belongs to component k. `variables` is a sorted tuple of indices up to k, with one
entry for each degree: (0, 0, 2) stands for ψ₂(x₀) ψ₁(x₂), where ψₙ = Heₙ / √n!. A term without k itself is
part of the shift cₖ. One that names k, m times, is part of hₖ, with the factor ψₘ₋₁(t). So the order of a
term, ``len(variables)``, is the degree that it has in the map near the identity.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import combinations_with_replacement
from math import comb, factorial, sqrt

import numpy as np

from ppl_rom.device import Array, namespace

Term = tuple[int, tuple[int, ...]]

MAX_TERMS = 100_000
MAX_WEIGHTS = 20_000_000  # entries of the matrix that takes the products to every cₖ and hₖ


def hermite(x: Array, degree: int) -> list[Array]:
    """ψ₁(x), …, ψ_degree(x), which are orthonormal under N(0, 1)."""
    values = [1.0, x]
    for n in range(1, degree):
        values.append((x * values[n] - sqrt(n) * values[n - 1]) * (1 / sqrt(n + 1)))
    return values[1 : degree + 1]


def hermite_table(x: Array, degree: int, radius: float) -> Array:
    """For x ``(d, N)``, the rows 1, x, ψ₁(x̄), …, ψ_degree(x̄), where x̄ is x clipped to ±radius."""
    xp = namespace(x)
    return xp.concatenate([xp.ones_like(x[:1]), x, *hermite(xp.clip(x, -radius, radius), degree)])


def table_rows(variables: Sequence[int], dim: int) -> tuple[int, ...]:
    """The rows of `hermite_table` whose product is the Hermite product of `variables`."""
    return tuple(1 + variables.count(j) * dim + j for j in dict.fromkeys(variables))


def padded(rows: Sequence[Sequence[int]], fill: int = 0) -> np.ndarray:
    """Lists of unequal lengths as one integer array, at least one column wide."""
    width = max(1, *map(len, rows))
    return np.array([(*row, *[fill] * (width - len(row))) for row in rows])


def products(table: Array, factors: Array) -> Array:
    """``(M, N)``: for each of the M rows of `factors`, the product of the rows of `table` that it names."""
    result = table[factors[:, 0]]
    for column in range(1, factors.shape[1]):
        result *= table[factors[:, column]]
    return result


class Terms:
    """An ordered set of terms in `dim` dimensions. It is hashable, and static under `jit`.

    Term i adds its coefficient times the product `feature[i]` to `part[i]` of `component[i]`. Part 0 is the
    shift, and part m > 0 is the coefficient of ψₘ₋₁(t) in h.
    """

    live = None  # all of them are; see `PaddedTerms`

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
            # Linear shifts take x unclipped, so that they go on into the tails.
            rows = (1 + earlier[0],) if len(earlier) == 1 and not part else table_rows(earlier, dim)
            layout.append((part, k, features.setdefault(rows, len(features))))
        self.part, self.component, self.feature = np.array(layout).T
        self.factors = padded(list(features))
        self.parts = int(self.part.max()) + 1
        self.table_degree = max(int(self.factors.max()) - 1, 0) // dim
        if self.parts * dim * len(features) > MAX_WEIGHTS:
            raise ValueError(_too_large(dim, len(self)))

    @classmethod
    def total_order(cls, dim: int, order: int, sparsity: Array = None) -> "Terms":
        """All terms up to `order`. Component k uses an earlier variable j only where ``sparsity[k, j]``."""
        if order < 1:
            raise ValueError(f"the order of a map is at least 1, not {order}")
        if sparsity is not None and np.shape(sparsity) != (dim, dim):
            raise ValueError(f"sparsity must have the shape {(dim, dim)}, not {np.shape(sparsity)}")
        inputs: list[Sequence[int]] = [
            range(k + 1) if sparsity is None else [*np.flatnonzero(sparsity[k][:k]).tolist(), k]
            for k in range(dim)
        ]
        if (count := sum(comb(len(used) + order, order) for used in inputs)) > MAX_TERMS:
            raise ValueError(_too_large(dim, count))
        return cls(
            dim,
            (
                (k, variables)
                for k, used in enumerate(inputs)
                for degree in range(order + 1)
                for variables in combinations_with_replacement(used, degree)
            ),
        )

    @classmethod
    def diagonal(cls, dim: int) -> "Terms":
        """A shift and a scale for each component."""
        return cls(dim, ((k, variables) for k in range(dim) for variables in [(), (k,)]))

    @property
    def order(self) -> int:
        return max(len(variables) for _, variables in self.terms)

    @cached_property
    def slots(self) -> np.ndarray:
        """``(parts, dim, features)``: the index of each weight's term, or len(self) where there is none."""
        slots = np.full((self.parts, self.dim, len(self.factors)), len(self), np.int32)
        slots[self.part, self.component, self.feature] = np.arange(len(self))
        return slots

    @cached_property
    def by_component(self) -> tuple[np.ndarray, np.ndarray]:
        """`factors` ``(dim, M, ·)`` and `slots` ``(parts, dim, M)`` of each component's own products."""
        used = padded([np.flatnonzero(row).tolist() for row in self.slots.min(axis=0) < len(self)], -1)
        slots = np.take_along_axis(self.slots, used[None], axis=-1)
        return self.factors[used] * (used >= 0)[..., None], np.where(used >= 0, slots, len(self))

    @cached_property
    def to_powers(self) -> np.ndarray:
        """``(parts, parts)``: takes the coefficients of ψₙ(t) in h to those of tⁿ, and leaves the shift."""
        matrix = np.eye(self.parts)
        for n in range(self.parts - 1):
            for m in range(n // 2 + 1):
                count = factorial(n) // (factorial(m) * factorial(n - 2 * m) * 2**m)
                matrix[1 + n - 2 * m, 1 + n] = (-1) ** m * count / sqrt(factorial(n))
        return matrix

    def __len__(self) -> int:
        return len(self.terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Terms) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __repr__(self) -> str:
        return f"Terms(dim={self.dim}, order={self.order}, count={len(self)})"


def _too_large(dim: int, count: int) -> str:
    return (
        f"a triangular map with {count:,} terms in {dim:,} dimensions is too large: "
        "lower the order, give a sparsity pattern, or use a lazy map"
    )
