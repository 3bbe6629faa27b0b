import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from ppl_rom.rom.subspace.linalg import compress_rows, orthonormalise


def graded(rng, rows, columns, decades):
    rank = min(rows, columns)
    left, right = (np.linalg.qr(rng.standard_normal((size, rank)))[0] for size in (rows, columns))
    return (left * np.logspace(0, -decades, rank)) @ right.T


@given(st.integers(0, 999), st.integers(1, 40), st.integers(1, 60), st.integers(0, 30), st.booleans())
def test_new_rows_are_orthonormal_and_lose_nothing(seed, rows, columns, decades, repeated):
    rng = np.random.default_rng(seed)
    old = orthonormalise(graded(rng, 5, columns, 3))
    vectors = graded(rng, rows, columns, decades)
    vectors = np.vstack([vectors, vectors, 0 * vectors, old]) if repeated else vectors
    basis = np.vstack([old, orthonormalise(vectors.copy(), [old])])
    assert_allclose(basis @ basis.T, np.eye(len(basis)), atol=1e-13)
    assert_allclose(vectors @ basis.T @ basis, vectors, atol=1e-14)


@given(st.integers(0, 999), st.integers(0, 20))
def test_compressing_keeps_small_singular_values(seed, decades):
    matrix = graded(np.random.default_rng(seed), 200, 12, decades)
    values = np.linalg.svd(compress_rows(matrix)[0], compute_uv=False)
    assert_allclose(values, np.logspace(0, -decades, 12)[: len(values)], rtol=1e-5, atol=1e-15)
