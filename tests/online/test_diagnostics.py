import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import optimize, stats

from ppl_rom import Assimilator


def independent_steps(reading, drift=False):
    """x ~ N(0, 1) anew at each step, so that a step's posterior needs no filter."""

    def model(y):
        offset = numpyro.sample("offset", dist.Normal(0, 1e-3)) if drift else 0.0

        def step(x, y_t):
            x = numpyro.sample("x", dist.Normal(offset + 1e-6 * x, 1))
            numpyro.sample("y", reading(x), obs=y_t)
            return x, None

        scan(step, numpyro.sample("x0", dist.Normal()), y)

    return model


def test_a_particle_filter_reports_its_ess_and_evidence():
    y, noise, count = np.array([0.0, 1.5, np.nan, -2.0]), 0.2, 20_000
    online = Assimilator(independent_steps(lambda x: dist.Normal(x, noise)), method="smc", particles=count)
    online.extend(y=y)
    found = online.diagnostics()

    evidence = stats.norm(0, np.sqrt(1 + noise**2)).pdf(y)
    second_moment = stats.norm(0, np.sqrt(1 + noise**2 / 2)).pdf(y) / (2 * noise * np.sqrt(np.pi))
    assert found["observed"].values.tolist() == [True, True, False, True]
    np.testing.assert_allclose(
        found["weight_ess"] / count, np.nan_to_num(evidence**2 / second_moment, nan=1), 0.1
    )
    np.testing.assert_allclose(found["log_marginal_likelihood"], np.nan_to_num(np.log(evidence)), atol=0.1)


def counts_of_three(steps, order, drift=False):
    online = Assimilator(independent_steps(lambda x: dist.Poisson(jnp.exp(x)), drift), order=order)
    online.extend(y=np.full(steps, 3.0))
    return online.diagnostics()["variance_diagnostic"]


def variance_of_the_laplace_fit():
    mode = optimize.brentq(lambda x: 3 - np.exp(x) - x, 0, 2)
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    x = mode + nodes / np.sqrt(1 + np.exp(mode))
    return np.cov(3 * x - np.exp(x) - x**2 / 2 + nodes**2 / 2, aweights=weights, ddof=0) / 2


def test_a_gaussian_map_reports_the_variance_of_its_log_weights():
    found = counts_of_three(100, order=1, drift=True)
    assert found.mean() == pytest.approx(variance_of_the_laplace_fit(), abs=4 * float(found.std()) / 10)


def test_polynomial_terms_lower_the_variance():
    assert 0 < counts_of_three(10, order=2).median() < variance_of_the_laplace_fit() / 5
