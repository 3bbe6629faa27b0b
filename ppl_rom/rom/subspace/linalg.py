"""Factorising a few long vectors with matrix products alone, in place and to full precision.

Householder QR runs several times slower than a product on such shapes, copies its input, and knows no mass
matrix. One Gram matrix would lose half the digits, so whitening is repeated (Stathopoulos and Wu's SVQB).
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ppl_rom.rom.subspace.scratch import release

PANEL = 2**19  # values in a panel: a range of columns that is worked on at one time
BLOCK = 2**14  # rows of coordinates that are copied at a time


def slices(count: int, step: int) -> Iterator[slice]:
    """Cut the range from 0 to `count` into consecutive slices of length `step`."""
    return (slice(start, start + step) for start in range(0, count, step))


def row_blocks(count: int) -> Iterator[slice]:
    """Cut `count` rows into blocks that are cheap to copy. Even with no rows, there is one block."""
    return slices(max(count, 1), BLOCK)


def panels(rows: int, columns: int, *on_disk: np.ndarray) -> Iterator[slice]:
    """Cut the columns of a matrix of this shape into ranges that are cheap to copy.

    Of the arrays `on_disk` that live in a scratch file, only the current range stays in memory.
    """
    for panel in slices(columns, max(256, PANEL // max(rows, 1))):
        yield panel
        release(*on_disk)


def add_product(out: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """Do ``out += left @ right`` without a temporary of the size of `out`."""
    for columns in panels(max(left.shape), out.shape[1], out, right):
        panel = out[:, columns]
        panel += _product_like(panel, left, right[:, columns])


def inner_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Compute ``left @ right.T`` for long rows, which may be in a scratch file."""
    total = np.zeros((len(left), len(right)))
    for columns in panels(max(total.shape), left.shape[1], left, right):
        total += left[:, columns] @ right[:, columns].T
    return total


def squared_lengths(rows: np.ndarray) -> np.ndarray:
    """Sum the squares in each row, with no temporary. It is quick for short rows in either memory order."""
    return np.einsum("ij,ij->i", rows, rows)


def tail_sums(values: np.ndarray) -> np.ndarray:
    """Sum each entry and all those after it along the last axis. Adding from the end keeps small tails."""
    return np.cumsum(values[..., ::-1], axis=-1)[..., ::-1]


def complement(rows: np.ndarray) -> np.ndarray:
    """Give an orthonormal basis, as columns (l, l - k), of the orthogonal complement of `rows` (k, l)."""
    return np.linalg.qr(rows.T, mode="complete").Q[:, len(rows) :]


def orthonormalise(
    vectors: np.ndarray,
    against: Sequence[np.ndarray] = (),
    dual: Callable[[np.ndarray], np.ndarray] = lambda vectors: vectors,
) -> np.ndarray:
    """Find orthonormal rows that span what `vectors` (l, n) add to the orthonormal blocks of rows `against`.

    `dual` multiplies rows by the inner product's matrix. `vectors` is overwritten. Rows are dropped only
    where they depend on the others exactly.
    """
    for sweep in range(6):
        for block in against:
            add_product(vectors, -inner_products(dual(vectors), block), block)
        values, axes = np.linalg.eigh(inner_products(vectors, dual(vectors)))
        largest = float(values.max(initial=0))
        if values.min(initial=0) < -1e-8 * max(largest, sweep):
            raise ValueError("inner_product is not positive definite.")
        if largest <= 0:
            return vectors[:0]
        # A sweep lifts weak directions by up to 1e7, so two of them reach the last digit.
        least = 1e-14 * (largest if sweep == 0 else 1)
        kept = values > (1e-8 if sweep >= 2 else -np.inf)
        lengths = np.sqrt(values[kept].clip(least))
        whitening = (axes[:, kept] / lengths).T
        for columns in panels(len(vectors), vectors.shape[1], vectors):
            panel = vectors[: len(whitening), columns]
            panel[...] = _product_like(panel, whitening, vectors[:, columns])
        vectors = vectors[: len(whitening)]
        if sweep > 0 and (values[kept] > 0.1).all():
            break
    return vectors


def compress_rows(matrix: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
    """Multiply tall matrices (N, l) by Uᵀ, where U is an orthonormal basis of the first one's columns.

    The first result has the singular values and right singular vectors of `matrix`, in at most l rows.
    """
    if len(matrix) <= matrix.shape[1]:
        return [matrix, *others]
    # Columns that are nearly orthogonal already, whatever their lengths, lose little to one Gram matrix.
    gram = matrix.T @ matrix
    lengths = np.sqrt(np.diag(gram))
    if lengths.all():
        values, axes = np.linalg.eigh(gram / np.outer(lengths, lengths))
        if (values > (1e-3 if others else 1e-8)).all():
            roots = np.sqrt(values)
            whitening = (axes / roots).T / lengths
            return [(axes * roots).T * lengths, *(whitening @ (matrix.T @ each) for each in others)]
    basis = orthonormalise(matrix.T.copy())
    return [basis @ each for each in (matrix, *others)]


def compress_blocks(blocks: Iterable[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Shrink tall matrices by projecting them on the first one's column space, as `compress_rows` does.

    Each item of `blocks` holds the same range of rows of every matrix, so none is ever held whole.
    """
    parts = [compress_rows(*block) for block in blocks]
    return compress_rows(*map(np.vstack, zip(*parts, strict=True)))


def _product_like(panel: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Compute ``left @ right`` in the memory order of `panel`, so that it is quick to write there."""
    out = np.empty_like(panel)
    return np.matmul(left, right, out=out)
