"""Triangular maps whose terms are arrays of a few standard sizes, so that one compilation serves many."""

from typing import Any

import jax
import numpy as np

from ppl_rom.device import pytree
from ppl_rom.transport.terms import Terms
from ppl_rom.transport.triangular import TriangularMap

_LEAST_ORDER = 5
_LEAST_TERMS, _LEAST_FEATURES = 128, 64


def standard_size(size: int, least: int) -> int:
    """The first of `least`, twice that, and so on, that holds `size`."""
    return least << (max(size - 1, 0) // least).bit_length()


def fill(array: np.ndarray, shape: tuple[int, ...], value: Any = 0) -> np.ndarray:
    """`array`, with its leading axes extended to `shape`."""
    widths = [(0, wanted - size) for wanted, size in zip(shape, array.shape, strict=False)]
    return np.pad(array, widths + [(0, 0)] * (array.ndim - len(shape)), constant_values=value)


@pytree(
    *("live", "part", "component", "feature", "factors", "slots", "by_component", "to_powers"),
    static=("dim", "table_degree"),
)
class PaddedTerms:
    """The tables of `Terms`, followed by idle entries. `live` is False at the terms that only fill space."""

    def __init__(self, terms: Terms) -> None:
        size, order = standard_size(len(terms), _LEAST_TERMS), max(terms.order, _LEAST_ORDER)
        self.dim, self.table_degree, self.live = terms.dim, order, np.arange(size) < len(terms)
        self.part, self.component, self.feature = (
            fill(indices, (size,)) for indices in (terms.part, terms.component, terms.feature)
        )

        def widened(factors: np.ndarray, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            features = standard_size(slots.shape[-1], _LEAST_FEATURES)
            return (
                fill(factors, (*factors.shape[:-2], features, order)),
                fill(np.where(slots < len(terms), slots, size), (order + 1, terms.dim, features), size),
            )

        self.factors, self.slots = widened(terms.factors, terms.slots)
        self.by_component = widened(*terms.by_component)
        self.to_powers = fill(terms.to_powers, (order + 1, order + 1))

    def __len__(self) -> int:
        return len(self.live)


class PaddedMap(TriangularMap):
    leaves = ("coefficients", "terms")
    static = ()


def pad_maps(tree: Any) -> Any:
    """`tree`, with each triangular map in it as a `PaddedMap` that computes the same."""

    def pad(node: Any) -> Any:
        if type(node) is not TriangularMap:
            return node
        terms: Any = PaddedTerms(node.terms)
        return PaddedMap(terms, fill(node.coefficients, (len(terms),)))

    return jax.tree.map(pad, tree, is_leaf=lambda node: isinstance(node, TriangularMap))
