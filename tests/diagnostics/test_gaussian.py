import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, stats

from ppl_rom.diagnostics.gaussian import Moments, enhanced_prior, gaussian_kl, observed


def random_gaussian(rng, size):
    root = rng.standard_normal((size, size))
    return Moments(rng.standard_normal(size), root @ root.T + 0.3 * np.eye(size))


def test_kl_matches_quadrature():
    rng = np.random.default_rng(0)
    p, q = random_gaussian(rng, 2), random_gaussian(rng, 2)
    axis = np.linspace(-12, 12, 301)
    log_p, log_q = (
        stats.multivariate_normal(*each).logpdf(np.dstack(np.meshgrid(axis, axis))) for each in (p, q)
    )
    integral = integrate.trapezoid(integrate.trapezoid(np.exp(log_p) * (log_p - log_q), axis), axis)
    assert_allclose(gaussian_kl(p, q), integral, rtol=1e-8)


def test_the_enhanced_prior_is_the_mixture_of_posteriors():
    rng, count = np.random.default_rng(0), 200_000
    truth, prior, sensors = random_gaussian(rng, 3), random_gaussian(rng, 3), rng.standard_normal((2, 3))
    y = rng.multivariate_normal(*truth, count) @ sensors.T + 0.5 * rng.standard_normal((count, 2))
    covariance = np.linalg.inv(np.linalg.inv(prior.covariance) + 4 * sensors.T @ sensors)
    means = (np.linalg.solve(prior.covariance, prior.mean) + 4 * y @ sensors) @ covariance
    draws = means + rng.multivariate_normal(np.zeros(3), covariance, count)
    enhanced = enhanced_prior(truth, prior, sensors, np.eye(2) / 4)
    # Twice the KL of a sample's moments, times its size, is χ² with 9 degrees of freedom.
    assert 2 * count * gaussian_kl(Moments(draws.mean(axis=0), np.cov(draws.T)), enhanced) < 30


@given(st.integers(0, 9999), st.integers(1, 6), st.integers(1, 6), st.floats(0.01, 10))
def test_proposition_1(seed, states, readings, noise):
    rng = np.random.default_rng(seed)
    truth, prior = random_gaussian(rng, states), random_gaussian(rng, states)
    observation = rng.standard_normal((readings, states)), noise * random_gaussian(rng, readings).covariance
    gain = gaussian_kl(observed(truth, *observation), observed(prior, *observation))
    assert gain > 0
    assert gaussian_kl(truth, enhanced_prior(truth, prior, *observation)) <= gaussian_kl(truth, prior) - gain


def test_proposition_1_is_tight_when_what_is_hidden_is_independent():
    truth, prior = Moments(np.array([1.0, 2]), np.diag([0.5, 3])), Moments(np.zeros(2), np.eye(2))
    observation = np.array([[1.0, 0]]), np.array([[1e-10]])
    gain = gaussian_kl(observed(truth, *observation), observed(prior, *observation))
    assert_allclose(
        gaussian_kl(truth, enhanced_prior(truth, prior, *observation)), gaussian_kl(truth, prior) - gain
    )
