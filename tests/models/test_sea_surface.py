import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import Predictive

import ppl_rom
from ppl_rom.models import sea_surface
from ppl_rom.models.linear_gaussian import LinearGaussian


@pytest.fixture(scope="module")
def problem():
    return sea_surface.load()


def test_records_are_noisy_gappy_readings_of_the_anomaly(problem):
    records = problem.records
    assert dict(records.x.sizes) == {"time": 54, "latitude": 18, "longitude": 432}
    assert np.nanmax(np.abs(records.x.mean("time"))) < 1e-10
    noise = records.y - records.x.sel(latitude=records.sensor_latitude, longitude=records.sensor_longitude)
    assert noise.shape == (54, 120)
    assert noise.isnull().mean() == pytest.approx(0.2, abs=0.02)  # both tolerances are four standard errors
    assert noise.std() == pytest.approx(0.3, abs=0.012)


def test_prior_is_stationary_with_unit_variance_at_sea(problem):
    draws = Predictive(problem.model, num_samples=400)(jax.random.key(0), length=3)
    x = np.asarray(draws["x"])
    assert_allclose(np.nanmean(x**2, axis=(0, 2, 3)), 1, atol=0.07)
    assert np.nanmean(x[:, 1:] * x[:, :-1]) / np.nanmean(x**2) == pytest.approx(0.85, abs=0.015)


def test_sensors_read_the_field_at_their_own_cells(problem):
    records, coefficients = problem.records, np.random.default_rng(0).standard_normal(144)
    field = records.x[0].copy(data=np.asarray(problem.field(coefficients)))
    at_sensors = field.sel(latitude=records.sensor_latitude, longitude=records.sensor_longitude)
    assert_allclose(problem.sensor_modes @ coefficients, at_sensors, atol=1e-4)
    assert field.isnull().equals(records.x[0].isnull())


def test_the_records_improve_the_rom(problem):
    idata = ppl_rom.sample(problem.model, problem.records, chains=2, draws=25, prior_draws=40, progress=False)
    x = problem.records.x

    def error(source):
        rom = ppl_rom.build_rom(idata, rank=4, source=source)
        return float(np.sqrt(((rom.project(x) - x) ** 2).sum() / (x**2).sum()))

    assert error("posterior") <= 0.37
    assert error("prior") > 0.5

    # The model is linear and Gaussian, so standardised draws have a mean square of one.
    prior_cov, eye = np.diag(problem.scales**2), np.eye(144)
    shock_cov, noise_cov = (1 - 0.85**2) * prior_cov, 0.3**2 * np.eye(120)
    system = LinearGaussian(0.85 * eye, shock_cov, problem.sensor_modes, noise_cov, np.zeros(144), prior_cov)
    exact = system.kalman(problem.records.y)
    squares = (idata.posterior["coefficients"].values - exact.smoothed_mean) ** 2
    assert (squares / np.einsum("tii->ti", exact.smoothed_cov)).mean() == pytest.approx(1, abs=0.03)
