import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from ppl_rom.diagnostics.errors import lemma_1_constant, relative_error


@given(st.floats(0, 3), st.integers(2, 12))
def test_lemma_1_constant_is_the_paper_s_formula(norm, times):
    sums = [
        sum((1 + 4 * (k - 1)) * norm ** (2 * (k - t)) for k in range(t, times + 1))
        for t in range(2, times + 1)
    ]
    assert_allclose(lemma_1_constant(norm, times), max(sums))


@given(st.integers(0, 999), st.floats(0.1, 2), st.integers(2, 12))
def test_lemma_1_bounds_any_trajectory(seed, size, times):
    rng = np.random.default_rng(seed)
    u, x = size * rng.standard_normal((2, 2)), rng.standard_normal((times, 2)).cumsum(axis=0)
    rollout = [np.linalg.matrix_power(u, t) @ x[0] for t in range(times)]
    bound = lemma_1_constant(np.linalg.norm(u, 2), times) * np.square(x[1:] - x[:-1] @ u.T).sum()
    assert np.square(x - rollout).sum() <= bound


def test_with_equal_norms_the_standard_error_is_that_of_a_mean():
    squares, ones = np.random.default_rng(0).exponential(size=50), np.ones(50)
    error, standard_error = relative_error(squares, ones, ones, np.arange(50))
    assert_allclose(error**2, squares.mean())
    assert_allclose(2 * error * standard_error, squares.std(ddof=1) / np.sqrt(50))
    assert np.isnan(relative_error(squares, ones, ones, np.zeros(50))[1])
