"""Triangular maps whose terms are arrays of a few standard sizes, so that one compilation serves many."""

from typing import cast

import jax
import numpy as np

from ppl_rom.device import pytree
from ppl_rom.transport.terms import Terms
from ppl_rom.transport.triangular import TriangularMap
from ppl_rom.types import Array, PyTree

_LEAST_ORDER = 5
_LEAST_TERMS, _LEAST_FEATURES = 128, 64
_TABLES = "live", "part", "component", "feature", "factors", "slots", "by_component", "to_powers"


def standard_size(size: int, least: int) -> int:
    """Round `size` up to the first of `least`, twice that, and so on, that holds it."""
    return least << (max(size - 1, 0) // least).bit_length()


def fill(array: Array, shape: tuple[int, ...], value: float = 0) -> np.ndarray:
    """Extend the leading axes of `array` to `shape`, with `value` in the new entries."""
    filled = np.full(shape + array.shape[len(shape) :], value, array.dtype)
    filled[tuple(map(slice, array.shape))] = array
    return filled


@pytree(*_TABLES, static=("dim", "table_degree"))
class PaddedTerms:
    """The index tables of a triangular map's `Terms`, padded to standard sizes with unused entries.

    `live` is False at the padding. JAX traces these tables as arrays, whereas it would compile anew for each
    `Terms`.
    """

    def __init__(self, terms: Terms) -> None:
        size, order = standard_size(len(terms), _LEAST_TERMS), max(terms.order, _LEAST_ORDER)
        self.dim, self.table_degree = terms.dim, order
        self.live = np.arange(size) < len(terms)
        self.part = fill(terms.part, (size,))
        self.component = fill(terms.component, (size,))
        self.feature = fill(terms.feature, (size,))

        def widened(factors: np.ndarray, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Pad the tables of Hermite products and of term indices to a standard count and order."""
            features = standard_size(slots.shape[-1], _LEAST_FEATURES)
            slots = np.where(slots < len(terms), slots, size)  # the new index of "no term"
            slots = fill(slots, (order + 1, terms.dim, features), size)
            return fill(factors, (*factors.shape[:-2], features, order)), slots

        self.factors, self.slots = widened(terms.factors, terms.slots)
        self.by_component = widened(*terms.by_component)
        self.to_powers = fill(terms.to_powers, (order + 1, order + 1))

    def __len__(self) -> int:
        return len(self.live)


def pad_maps(tree: PyTree) -> PyTree:
    """Pad the terms of each triangular map in `tree` to a standard size, so that compiled code is reused.

    The padded maps compute the same values.
    """

    def pad(node: PyTree) -> PyTree:
        if not isinstance(node, TriangularMap) or isinstance(node.terms, PaddedTerms):
            return node
        terms = cast(Terms, PaddedTerms(node.terms))
        return TriangularMap(terms, fill(node.coefficients, (len(terms),)))

    return jax.tree.map(pad, tree, is_leaf=lambda node: isinstance(node, TriangularMap))
