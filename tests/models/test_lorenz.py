import jax
import numpy as np
import pytest
from numpyro.infer import Predictive
from scipy.integrate import solve_ivp

from ppl_rom.models import lorenz, stochastic_volatility


def test_the_ring_tendencies_are_the_published_sums():
    size, width, x = 24, 5, np.random.default_rng(0).normal(size=24)
    offsets = range(-(width // 2), width // 2 + 1)

    def bracket(n):
        terms = (
            x[(n - width + j - i) % size] * x[(n + width + j) % size]
            - x[(n - 2 * width - i) % size] * x[(n - width - j) % size]
            for i in offsets
            for j in offsets
        )
        return sum(terms) / width**2

    np.testing.assert_allclose(
        lorenz.model_two(size, width).tendency(x), [*map(bracket, range(size))] - x + 14
    )
    np.testing.assert_allclose(lorenz.model_two(size, 1, 8).tendency(x), lorenz.lorenz96(size).tendency(x))


def test_the_truth_solves_lorenz_63_and_is_read_every_eight_steps():
    def rates(_, u):
        return 10 * (u[1] - u[0]), u[0] * (28 - u[2]) - u[1], u[0] * u[1] - 8 / 3 * u[2]

    records = lorenz.lorenz63().simulate()
    exact = solve_ivp(rates, (0, 2), records.x0, t_eval=records.time[:199], rtol=1e-10, atol=1e-10)
    np.testing.assert_allclose(records.x[:199], exact.y.T, atol=1e-4)
    read = records.dropna("time")
    np.testing.assert_allclose(read.time, 0.08 * np.arange(1, 125))
    assert np.var(read.y.values - read.x.values[:, 1:]) == pytest.approx(2, abs=4 * 2 * np.sqrt(2 / 248))


def test_predictive_simulates_any_length():
    draws = Predictive(lorenz.lorenz96(8).model, num_samples=2)(jax.random.key(0), np.ones(8), length=3)
    assert (draws["x"].shape, draws["y"].shape) == ((2, 3, 8), (2, 3, 4))
    draws = Predictive(stochastic_volatility.model, num_samples=4000)(jax.random.key(0), length=3)
    standardised = (draws["h"][:, -1] - draws["mu"]) * np.sqrt(1 - draws["phi"] ** 2) / draws["sigma"]
    assert np.std(standardised) == pytest.approx(1, abs=0.05)  # stationary
    assert np.std(draws["y"] / np.exp(draws["h"] / 2)) == pytest.approx(1, abs=0.03)
