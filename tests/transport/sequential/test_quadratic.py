import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq

from ppl_rom.transport.sequential.chain import Move
from ppl_rom.transport.sequential.quadratic import Quadratic, find_mode, maximise, positive_root

with_fixture = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
eliminate, root_of = jax.jit(maximise, static_argnums=1), jax.jit(positive_root)


@with_fixture
@given(seed=st.integers(0, 2**31))
def test_eliminating_variables_gives_the_schur_complement(x64, seed):
    rng = np.random.default_rng(seed)
    parts = [Quadratic(rng.normal(size=5), rng.normal(size=(n, 5)), rng.normal(size=n)) for n in (4, 3)]
    precision = sum(part.root.T @ part.root for part in parts)
    slope = sum(part.gradient - part.residuals @ part.root for part in parts)
    best, inverse = eliminate(parts, 2), np.linalg.inv(precision[:2, :2])
    gain, rest = -inverse @ precision[:2, 2:], best.rest
    np.testing.assert_allclose(best.step, inverse @ slope[:2], atol=1e-9)
    np.testing.assert_allclose(best.gain, gain, atol=1e-9)
    np.testing.assert_allclose(best.scale @ best.scale.T, inverse, atol=1e-9)
    np.testing.assert_allclose(
        rest.root.T @ rest.root, precision[2:, 2:] + precision[2:, :2] @ gain, atol=1e-9
    )
    np.testing.assert_allclose(
        rest.gradient - rest.residuals @ rest.root, slope[2:] + slope[:2] @ gain, atol=1e-9
    )


@with_fixture
@given(seed=st.integers(0, 2**31), rank=st.integers(0, 6))
def test_the_positive_root_is_exact_at_any_rank_and_bounded_otherwise(x64, seed, rank):
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=(rank, 6))
    root = root_of(factor.T @ factor)
    np.testing.assert_allclose(root.T @ root, factor.T @ factor, atol=1e-7)
    indefinite = factor.T @ factor - 3 * np.cov(rng.normal(size=(6, 4)))
    assert ((root_of(indefinite) ** 2).sum(axis=0) <= np.maximum(np.diag(indefinite), 0) + 1e-9).all()


def test_the_mode_is_found_where_a_whole_newton_step_overflows(precision):
    def counts(w):  # 10,000 events at the rate exp(5 w)
        return Move(w, 10_000 * 5 * w[0] - jnp.exp(5 * w[0]), None)

    mode = jax.jit(lambda: find_mode(counts, 1))()
    exact = brentq(lambda w: 50_000 - 5 * np.exp(5 * w) - w, 0, 3)
    assert mode.mean[0] == pytest.approx(exact, abs=1e-4)
    assert mode.scale[0, 0] == pytest.approx((1 + 25 * np.exp(5 * exact)) ** -0.5, rel=1e-2)
