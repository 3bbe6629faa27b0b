"""The terms of a polynomial ROM, as a table of monomials. Galerkin and operator inference share them.

A polynomial is ``weights @ monomials(variables, table)``. Variable 0 is the constant 1, variables 1 to k are
the reduced state, and the rest are whatever else the step reads, such as parameters and inputs. Each column
of a table (D, F) names the D variables whose product is one of F monomials. A lower degree is padded with
zeros: the columns (0, 0), (0, 2) and (1, 2) stand for 1, z₂ and z₁z₂.

Saved weights follow the order of a table's columns, so that order is part of the file format.
This module doesn't import JAX.
"""

from collections import Counter
from collections.abc import Iterable
from functools import reduce
from itertools import combinations_with_replacement, product
from math import comb, prod
from operator import mul
from typing import TypeAlias

import numpy as np

from ppl_rom.types import Array

MonomialBlock: TypeAlias = list[range]  # all monomials that take one variable from each range


def monomials(variables: Array, table: Array, axis: int = 0) -> Array:
    """Evaluate monomials in NumPy or JAX, replacing the variables along `axis` by their products.

    Each column of `table` (degree, monomials) lists the indices of the variables in one product.
    """
    if isinstance(variables, np.ndarray):
        return reduce(mul, [variables.take(row, axis) for row in table])
    leading = (slice(None),) * (axis % variables.ndim)
    factors = [variables.at[*leading, row] for row in table]
    # Without these options, each look-up would compile to a check of its indices as well.
    return reduce(mul, [each.get(mode="promise_in_bounds", wrap_negative_indices=False) for each in factors])


def monomial_table(blocks: list[MonomialBlock]) -> np.ndarray:
    """List the distinct monomials of the `blocks` as a table (degree, monomials) of variable indices.

    A block is all monomials that take one variable from each of its ranges. Columns go by rising degree and
    then by variable, and a lower degree is padded with index 0, the constant 1.
    """
    degree, columns = max(map(len, blocks)), set()
    for block in blocks:
        padding = (0,) * (degree - len(block))
        choices = [combinations_with_replacement(each, n) for each, n in Counter(block).items()]
        columns |= {tuple(sorted(sum(parts, padding))) for parts in product(*choices)}
    return np.array(sorted(columns), np.int32).T.copy()


def count_monomials(blocks: Iterable[MonomialBlock]) -> int:
    """Count the monomials of the `blocks` without listing them. One that is in two blocks counts twice.

    A block is all monomials that take one variable from each of its ranges.
    """
    powers = [Counter(block).items() for block in blocks]
    return sum(prod(comb(len(each) + n - 1, n) for each, n in block) for block in powers)


def regression_table(rank: int, n_inputs: int, *, constant: bool, quadratic: bool) -> np.ndarray:
    """Make the table of operator inference's terms: 1, the inputs u, the reduced state z, and zᵢzⱼ for j ≤ i.

    Each column lists one term's factors, as indices into (1, z, u). There are two rows if `quadratic`, and
    otherwise one. The first row holds each linear term's variable.
    """
    state, inputs = 1 + np.arange(rank), 1 + rank + np.arange(n_inputs)
    affine = np.concatenate([np.zeros(int(constant), int), inputs, state])
    if not quadratic:
        return affine[None]
    return np.hstack([[affine, np.zeros_like(affine)], 1 + np.array(np.tril_indices(rank))])


def state_degrees(table: np.ndarray, rank: int) -> np.ndarray:
    """Return the degree in the reduced state, of `rank` modes, of each monomial (column) of `table`."""
    return np.sum((table >= 1) & (table <= rank), axis=0)


def truncate_table(table: np.ndarray, rank: int, new_rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Drop from a table of monomials those that involve a mode after `new_rank`.

    Returns the table with its variables renumbered, and a mask of the columns that were kept.
    """
    kept = state_degrees(table, rank) == state_degrees(table, new_rank)
    renumbered = np.where(table > rank, table - (rank - new_rank), table)
    return renumbered[:, kept], kept
