import numpy as np
import pytest
from scipy import stats

from ppl_rom.transport import Terms, fit_samples


def banana_draws(count, pairs, seed):
    u, noise = np.random.default_rng(seed).normal(size=(2, count, pairs))
    return np.stack([u, u**2 + noise / 2], axis=-1).reshape(count, -1)


def banana_log_density(z):
    u, v = z[:, 0::2], z[:, 1::2]
    return (stats.norm.logpdf(u) + stats.norm.logpdf(v, u**2, 0.5)).sum(axis=1)


def test_banana_from_draws():
    fit, z = fit_samples(banana_draws(4000, 3, 0)), banana_draws(20_000, 3, 1)
    # Maximum likelihood leaves a divergence of about terms / 2N = 0.004. A Gaussian leaves 3.3.
    assert np.mean(banana_log_density(z) - fit.map.log_prob(z)) < 0.015
    assert fit.log_score == pytest.approx(banana_log_density(z).mean(), abs=0.25)


def test_weights_are_honoured():
    proposal = stats.norm([0, 1], [1.5, 3])
    draws = proposal.rvs((20_000, 2), random_state=0)
    log_weights = banana_log_density(draws) - proposal.logpdf(draws).sum(axis=1)
    z = banana_draws(20_000, 1, 1)
    for terms in [None, Terms.total_order(2, 2)]:
        assert (
            np.mean(banana_log_density(z) - fit_samples(draws, log_weights, terms=terms).map.log_prob(z))
            < 0.01
        )


def test_gaussian_draws_give_the_sample_moments_and_no_more():
    draws = (
        np.random.default_rng(0).normal(size=(1000, 3)) @ np.array([[1, 2, 0], [0, 1e-3, 1], [0, 0, 5]]) + 100
    )
    expected = stats.multivariate_normal(draws.mean(axis=0), np.cov(draws.T, ddof=0), allow_singular=False)
    np.testing.assert_allclose(fit_samples(draws).map.log_prob(draws), expected.logpdf(draws), atol=0.01)


@pytest.mark.parametrize("shape", ["skewed", "two modes"])
def test_one_dimensional_shapes(shape):
    rng = np.random.default_rng(0)
    if shape == "skewed":
        draws = np.log(rng.gamma(1.0, size=(5000, 1)))
    else:
        draws = rng.normal(size=(5000, 1)) + rng.choice([-2, 2], (5000, 1))
    made = fit_samples(draws).map(rng.normal(size=(20_000, 1)))
    assert stats.ks_2samp(made[:, 0], draws[:, 0]).statistic < 0.03  # a Gaussian has 0.07 or more


@pytest.mark.parametrize(
    ("samples", "log_weights", "message"),
    [
        (np.ones(100), None, "shape"),
        (banana_draws(100, 1, 0), np.zeros(3), "100 numbers"),
        (banana_draws(100, 1, 0), np.full(100, np.nan), "100 numbers"),
        (banana_draws(100, 1, 0), np.arange(100), "effective size is 2"),
        (np.full((100, 2), np.nan), None, "not finite"),
        (banana_draws(100, 1, 0)[:, [0, 0]], None, "subspace"),
        (np.full((100, 1), 0.1), None, "subspace"),
        (banana_draws(1000, 50, 0), None, "give `terms`"),
    ],
)
def test_bad_input_is_named(samples, log_weights, message):
    with pytest.raises(ValueError, match=message):
        fit_samples(samples, log_weights)
