"""Factorising a few long vectors with matrix products alone, in place and to full precision.

Householder QR runs several times slower than a product on such shapes, copies its input, and knows no mass
matrix. One Gram matrix would lose half the digits, so whitening is repeated (Stathopoulos and Wu's SVQB).
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ppl_rom.rom.subspace.scratch import release

PANEL = 2**19  # values in one panel's temporary
BLOCK = 2**14  # rows of coordinates that are copied at a time


def panels(rows: int, columns: int) -> Iterator[slice]:
    """Ranges of columns whose temporaries are small."""
    step = max(256, PANEL // max(rows, 1))
    return (slice(start, start + step) for start in range(0, columns, step))


def panels_of(*matrices: np.ndarray) -> Iterator[slice]:
    """The `panels` of matrices with the same columns. Of one on disk, only the current panel is resident."""
    for columns in panels(max(map(len, matrices)), matrices[0].shape[1]):
        yield columns
        release(*matrices)


def row_blocks(count: int) -> Iterator[slice]:
    return (slice(start, start + BLOCK) for start in range(0, max(count, 1), BLOCK))


def add_product(out: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """out += left @ right."""
    for columns in panels_of(out, right):
        out[:, columns] += np.matmul(left, right[:, columns], out=np.empty_like(out[:, columns]))


def inner_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """left @ rightᵀ."""
    total = np.zeros((len(left), len(right)))
    for columns in panels_of(left, right):
        total += left[:, columns] @ right[:, columns].T
    return total


def squared_lengths(rows: np.ndarray) -> np.ndarray:
    """Of short rows, in either memory order."""
    return np.einsum("ij,ij->i", rows, rows)


def orthonormalise(
    vectors: np.ndarray,
    against: Sequence[np.ndarray] = (),
    dual: Callable[[np.ndarray], np.ndarray] = lambda vectors: vectors,
) -> np.ndarray:
    """Orthonormal rows that span what `vectors` (l, n) add to the orthonormal blocks `against`.

    `vectors` is overwritten. Rows are dropped only where they depend on the others exactly.
    """
    for sweep in range(6):
        for block in against:
            add_product(vectors, -inner_products(dual(vectors), block), block)
        values, axes = np.linalg.eigh(inner_products(vectors, dual(vectors)))
        largest = values.max(initial=0)
        if values.min(initial=0) < -1e-8 * max(largest, sweep):
            raise ValueError("inner_product is not positive definite.")
        if largest <= 0:
            return vectors[:0]
        # A sweep lifts weak directions by up to 1e7, so two of them reach the last digit.
        least = 1e-14 * (largest if sweep == 0 else 1)
        kept = values > (1e-8 if sweep >= 2 else -np.inf)
        whitening = (axes[:, kept] / np.sqrt(np.maximum(values[kept], least))).T
        for columns in panels_of(vectors):
            panel = vectors[: len(whitening), columns]
            panel[...] = np.matmul(whitening, vectors[:, columns], out=np.empty_like(panel))
        vectors = vectors[: len(whitening)]
        if sweep > 0 and values[kept].min(initial=1) > 0.1:
            break
    return vectors


def compress_rows(matrix: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
    """Uᵀ times each of the tall matrices (N, l), where U is an orthonormal basis of the first one's columns.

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
            whitening = (axes / np.sqrt(values)).T / lengths
            return [(axes * np.sqrt(values)).T * lengths, *(whitening @ (matrix.T @ each) for each in others)]
    basis = orthonormalise(matrix.T.copy())
    return [basis @ each for each in (matrix, *others)]


def compress_blocks(blocks: Iterable[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """`compress_rows` of matrices that come a block of rows at a time."""
    parts = [compress_rows(*block) for block in blocks]
    return parts[0] if len(parts) == 1 else compress_rows(*map(np.vstack, zip(*parts, strict=True)))
