import json

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal

from ppl_rom.models.linear_gaussian import LinearGaussian, random_system


def dense_joint(system, length):
    """The mean and covariance of (x₀ … x_T, y₁ … y_T) as one vector."""
    n = len(system.transition)
    propagate = np.linalg.inv(np.eye(n * (length + 1)) - np.kron(np.eye(length + 1, k=-1), system.transition))
    observe = np.kron(np.eye(length, length + 1, k=1), system.sensors)
    mix = np.vstack([propagate, observe @ propagate])
    cov = mix @ block_diag(system.x0_cov, *[system.transition_cov] * length) @ mix.T
    cov += block_diag(0 * propagate, *[system.noise_cov] * length)
    return mix[:, :n] @ system.x0_mean, cov


def dense_posterior(system, y):
    """Means (T + 1, n), covariances (T + 1, n, n) and the log evidence, by conditioning the joint."""
    mean, cov = dense_joint(system, len(y))
    n, size = len(system.transition), len(mean) - y.size
    seen = size + np.flatnonzero(~np.isnan(y))
    values, seen_cov = y[~np.isnan(y)], cov[np.ix_(seen, seen)]
    gain = np.linalg.solve(seen_cov, cov[seen, :size]).T
    joint_cov = (cov[:size, :size] - gain @ cov[seen, :size]).reshape(-1, n, len(y) + 1, n)
    log_evidence = multivariate_normal(mean[seen], seen_cov).logpdf(values) if seen.size else 0.0
    means = (mean[:size] + gain @ (values - mean[seen])).reshape(-1, n)
    return means, np.einsum("titj->tij", joint_cov), log_evidence


@given(
    states=st.integers(1, 4),
    sensors=st.integers(1, 3),
    length=st.integers(1, 6),
    correlation=st.sampled_from([0.0, 0.7]),
    missing=st.sampled_from([0.0, 0.4, 1.0]),
    seed=st.integers(0, 100),
)
def test_kalman_matches_a_dense_joint_gaussian(states, sensors, length, correlation, missing, seed):
    system = random_system(states, sensors, correlation=correlation, seed=seed)
    y = system.simulate(seed, length=length, missing=missing).y.values[0]
    kalman = system.kalman(y)

    means, covs, log_evidence = dense_posterior(system, y)
    assert_allclose([kalman.x0_mean, *kalman.smoothed_mean], means, atol=1e-10)
    assert_allclose([kalman.x0_cov, *kalman.smoothed_cov], covs, atol=1e-10)
    assert_allclose(kalman.log_evidence, log_evidence, atol=1e-10)
    for t in range(length):
        means, covs, _ = dense_posterior(system, y[: t + 1])
        assert_allclose(kalman.filtered_mean[t], means[-1], atol=1e-10)
        assert_allclose(kalman.filtered_cov[t], covs[-1], atol=1e-10)


def test_kalman_matches_statsmodels_on_the_nile(shared_data):
    folder = shared_data / "series"
    flow = np.genfromtxt(folder / "nile.csv", delimiter=",", names=True)["volume"]
    expected = np.genfromtxt(folder / "nile_kalman_statsmodels.csv", delimiter=",", names=True)
    published = json.loads((folder / "nile_reference.json").read_text())["published"]
    one, level_var = np.eye(1), published["Q"]
    system = LinearGaussian(
        one, level_var * one, one, published["H"] * one, np.zeros(1), (1e7 - level_var) * one
    )

    kalman = system.kalman(flow[:, None])

    assert_allclose(kalman.filtered_mean.ravel(), expected["filtered_mean"], rtol=1e-8)
    assert_allclose(kalman.filtered_cov.ravel(), expected["filtered_var"], rtol=1e-8)
    assert_allclose(kalman.smoothed_mean.ravel(), expected["smoothed_mean"], rtol=1e-8)
    assert_allclose(kalman.smoothed_cov.ravel(), expected["smoothed_var"], rtol=1e-8)
    assert kalman.log_evidence == pytest.approx(published["loglik_a1_0_P1_1e7"], abs=1e-4)


@pytest.mark.parametrize("correlation", [0.0, 0.7])
def test_program_and_simulator_follow_the_joint_gaussian(correlation, x64):
    system, count = random_system(correlation=correlation), 20_000
    records = system.simulate(experiments=count, length=3, missing=0)
    draws = np.hstack([records[name].values.reshape(count, -1) for name in ("x0", "x", "y")])
    mean, cov = dense_joint(system, 3)

    white = np.linalg.solve(np.linalg.cholesky(cov), (draws - mean).T)
    assert_allclose(white @ white.T / count, np.eye(len(mean)), atol=5 * np.sqrt(2 / count))

    first = {name: jnp.asarray(values.values[0]) for name, values in records.items()}
    value, _ = log_density(system.model, (first.pop("y"),), {}, first)
    assert_allclose(value, multivariate_normal(mean, cov).logpdf(draws[0]), rtol=1e-10)


def test_kalman_refuses_several_experiments():
    system = random_system()
    with pytest.raises(ValueError, match="one experiment"):
        system.kalman(system.simulate().y)
