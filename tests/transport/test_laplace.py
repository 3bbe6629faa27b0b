import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppl_rom.transport.gaussian import Gaussian
from ppl_rom.transport.laplace import DENSE_LIMIT, laplace_fits
from ppl_rom.transport.target import Density, Target


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("dim", "gauss_newton"), [(6, True), (6, False), (DENSE_LIMIT + 1, False)])
def test_a_linear_problem_is_fitted_exactly(dim, gauss_newton):
    rng = np.random.default_rng(0)
    sensors, y = rng.normal(size=(4, dim)) * np.geomspace(1, 300, 4)[:, None], rng.normal(size=4)

    def residuals(z, _):
        return y - sensors @ z

    def log_density(z, _):
        return -(z @ z + residuals(z, _) @ residuals(z, _)) / 2

    target = Target(Density(log_density, dim, 32, residuals if gauss_newton else None))
    (fit,) = laplace_fits(target, rng.normal(size=(3, dim)))
    precision = np.eye(dim) + sensors.T @ sensors
    np.testing.assert_allclose(fit.gaussian.mean, np.linalg.solve(precision, sensors.T @ y), atol=1e-6)
    np.testing.assert_allclose(fit.gaussian.stretch(precision, 2), np.eye(dim), atol=1e-4)


def test_each_mode_is_found_once_and_the_heavier_comes_first():
    target = Target.of(lambda z: -((z[0] ** 2 - 4) ** 2) + z[0] / 4, 1)
    fits = laplace_fits(target, np.array([[-3.0], [-1.0], [0.5], [4.0]]))
    np.testing.assert_allclose([fit.gaussian.mean[0] for fit in fits], [2, -2], atol=0.02)


@given(st.integers(0, 4), st.integers(0, 100))
def test_gaussian_agrees_with_its_triangular_form(rank, seed):
    rng = np.random.default_rng(seed)
    directions = np.linalg.qr(rng.normal(size=(4, 4)))[0][:, :rank]
    gaussian, u = Gaussian(rng.normal(size=4), directions, rng.lognormal(size=rank)), rng.normal(size=(3, 4))
    factor = gaussian.cholesky()
    np.testing.assert_allclose(gaussian.inv(gaussian(u)), u, atol=1e-10)
    np.testing.assert_allclose(factor @ factor.T, gaussian.stretch(np.eye(4), 2), atol=1e-10)
    assert gaussian.log_det == pytest.approx(np.log(np.diag(factor)).sum(), abs=1e-10)
