import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from ppl_rom.transport.sequential.layer import full_layer


def fit(layer, log_density):
    return jax.device_get(jax.jit(lambda: layer.fit(log_density))())


def test_a_banana_given_its_first_variable_is_fitted_exactly(precision):
    layer, x = full_layer(2, 2, given=1), np.random.default_rng(0).normal(size=(50, 2))
    found = fit(layer, lambda y: 0.3 * y[:, 0] - (y[:, 1] - 0.5 * y[:, 0] ** 2) ** 2 / (2 * 0.7**2))
    moved, _ = layer.apply(found.coefficients, x)
    np.testing.assert_allclose(moved, np.c_[x[:, 0], 0.5 * x[:, 0] ** 2 + 0.7 * x[:, 1]], atol=5e-3)
    integral = layer.polynomials(x[:, :1]) @ found.log_integral
    np.testing.assert_allclose(integral, 0.3 * x[:, 0] + np.log(0.7 * np.sqrt(2 * np.pi)), atol=0.02)


def test_a_skewed_density_gets_its_quantiles_and_its_integral():
    layer, x = full_layer(1, 3), np.linspace(-2, 2, 9)
    found = fit(layer, lambda y: 2 * y[:, 0] - 4 * jnp.exp(y[:, 0] / 2))  # y / 2 = log(G / 4), G ~ Gamma(4)
    quantiles = 2 * np.log(stats.gamma(4).ppf(stats.norm.cdf(x)) / 4)
    assert np.abs(quantiles - x).max() > 0.5
    # The fit stops at a KL divergence of 1e-3, which is a shift of 0.045.
    np.testing.assert_allclose(layer.apply(found.coefficients, x[:, None])[0][:, 0], quantiles, atol=0.045)
    assert found.log_integral[0] == pytest.approx(np.log(2 / 4**4) + special.gammaln(4), abs=2e-3)


def test_a_density_that_fails_leaves_the_identity():
    layer = full_layer(1, 3)
    found = fit(layer, lambda y: jnp.log(y[:, 0] + 1))
    np.testing.assert_allclose(found.coefficients, layer.identity, rtol=1e-6)
    assert np.isnan(found.log_integral[0])
