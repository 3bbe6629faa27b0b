import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppl_rom.diagnostics import weights
from ppl_rom.diagnostics.chains import worst_ess

log_weights = st.lists(st.floats(-50, 50) | st.just(-np.inf), max_size=20).map(lambda w: np.array([*w, 0.0]))


@given(log_weights, st.floats(-1e4, 1e4))
def test_figures_ignore_the_weights_scale(log_w, shift):
    assert 1 - 1e-9 <= weights.weight_ess(log_w) <= len(log_w) + 1e-9
    assert weights.weight_ess(log_w + shift) == pytest.approx(weights.weight_ess(log_w))
    assert weights.log_mean_weight(log_w + shift) == pytest.approx(
        np.log(np.exp(log_w).mean()) + shift, abs=1e-9
    )


@given(log_weights, st.integers(1, 100), st.integers(0, 100))
def test_systematic_resampling_is_within_one_copy_of_each_weight(log_w, count, seed):
    chosen = weights.resample(np.random.default_rng(seed), log_w, count)
    assert np.isfinite(log_w[chosen]).all()
    assert (
        np.abs(np.bincount(chosen, minlength=len(log_w)) - count * weights.normalise(log_w)).max() < 1 + 1e-9
    )


@pytest.mark.parametrize("shape", [0.3, 0.9])
def test_pareto_k_recovers_a_known_tail(shape):
    log_w = shape * np.random.default_rng(0).standard_exponential(100_000)
    assert weights.pareto_k(log_w) == pytest.approx(
        shape, abs=4 * (1 + shape) / np.sqrt(3 * np.sqrt(len(log_w)))
    )
    assert weights.well_covered(log_w, 0.5) == (shape < 0.5)


def test_worst_ess_finds_one_repeating_coordinate_among_many():
    z = np.random.default_rng(0).normal(size=(2000, 300))
    z[:, 123] = np.repeat(z[:100, 123], 20)
    assert 50 < worst_ess(z, chains=2) < 200
