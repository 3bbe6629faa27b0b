import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ppl_rom
from ppl_rom.threads import one_blas_thread, thread_map
from ppl_rom.transport import Gaussian, GaussianMap, load_map
from ppl_rom.transport.modes.laplace import DENSE_LIMIT, DerivativeFree, laplace_fits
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


LARGE = DENSE_LIMIT + 100
SIGNALS = {  # each is linear, and comes with the number of axes that the fit's factor should have
    "independent": (lambda z: z * np.geomspace(1, 30, LARGE), 1),
    "one shared": (lambda z: 2 * z + 3 * z[0], 1),
    "random walk": (lambda z: z.cumsum(), 2),
}


@pytest.mark.parametrize(("signal", "axes"), SIGNALS.values(), ids=SIGNALS)
def test_data_that_informs_every_unknown_is_fitted_in_the_cheapest_form(signal, axes, tmp_path):
    rng = np.random.default_rng(0)
    y, sensors = rng.normal(size=LARGE), np.array([signal(row) for row in np.eye(LARGE)]).T
    target = Target.of(lambda z: -(z @ z + jnp.sum((y - signal(z)) ** 2)) / 2, LARGE, 64)
    (fit,) = laplace_fits(target, rng.normal(size=(2, LARGE)))
    gaussian, precision = fit.gaussian, np.eye(LARGE) + sensors.T @ sensors
    assert gaussian.factor.matrix.ndim == axes and len(gaussian.scales) < 5

    root = gaussian.stretch(np.eye(LARGE)).T
    whitened, offset = root.T @ precision @ root, gaussian.inv(np.linalg.solve(precision, sensors.T @ y))
    divergence = (np.trace(whitened) - LARGE - np.linalg.slogdet(whitened)[1] + offset @ offset) / 2
    assert divergence < 0.05  # the Kullback-Leibler divergence from the exact posterior
    assert gaussian.log_det == pytest.approx(np.linalg.slogdet(root)[1])
    np.testing.assert_allclose(gaussian.pull(y), root.T @ y, atol=1e-9)
    np.testing.assert_allclose(gaussian.stretch(y, 2), root @ root.T @ y, atol=1e-9)
    np.testing.assert_allclose(gaussian.stretch(gaussian.stretch(y, 2), -2), y, atol=1e-6)
    GaussianMap(gaussian).save(tmp_path / "map.nc")
    np.testing.assert_allclose(load_map(tmp_path / "map.nc")(y), gaussian(y), atol=1e-9)


def test_700_gaussian_unknowns_get_nearly_independent_draws():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal().expand([700])), 0.5), obs=y)

    y = np.random.default_rng(1).normal(size=700)
    idata = ppl_rom.sample(model, {"y": y}, progress=False)
    assert idata["sample_stats"]["weight_ess"] > 900  # so the fit was exact, and no chain had to crawl
    errors = (idata["posterior"]["x"].values - 0.8 * y) / np.sqrt(0.2)
    assert abs(errors.mean(axis=(0, 1))).max() < 5 / np.sqrt(900)
    assert errors.var() == pytest.approx(1, abs=4 * np.sqrt(2 / (700 * 900)))


@pytest.mark.parametrize("derivatives", [True, False])
def test_each_mode_is_found_once_and_the_heavier_comes_first(derivatives):
    target = Target.of(lambda z: -((z[0] ** 2 - 4) ** 2) + z[0] / 4, 1)
    target = target if derivatives else DerivativeFree(target.log_density)
    fits = laplace_fits(target, np.array([[-3.0], [-1.0], [0.5], [4.0]]))
    np.testing.assert_allclose([fit.gaussian.mean[0] for fit in fits], [2, -2], atol=0.02)
    assert [fit.reached for fit in fits] == [2, 2]


def test_newton_by_differences_finds_a_far_narrow_and_rough_gaussian():
    mean, cov = np.array([6.0, -3.0]), np.array([[1e-4, 9e-3], [9e-3, 1.0]])

    def rough(z):
        return stats.multivariate_normal(mean, cov).logpdf(z).reshape(-1) + 1e-3 * np.sin(1e6 * z[:, 0])

    (fit,) = laplace_fits(DerivativeFree(rough), np.zeros((1, 2)))
    factor = fit.gaussian.cholesky()
    assert np.abs(np.linalg.solve(factor, fit.gaussian.mean - mean)).max() < 0.1
    np.testing.assert_allclose(np.linalg.eigvals(np.linalg.solve(cov, factor @ factor.T)), 1, atol=0.1)


def test_many_dimensions_are_ascended_past_steps_that_leave_the_support():
    def log_density(z):  # the first unit step from the start goes past the wall at z₀ = 0.5
        return -z @ z / 2 + 20 * z[0] + jnp.log(0.5 - z[0])

    start = np.zeros((1, LARGE))
    (fit,) = laplace_fits(Target.of(log_density, LARGE, 8), start)
    assert fit.gaussian.mean[0] == pytest.approx((20.5 - np.sqrt(19.5**2 + 4)) / 2, abs=0.01)


def test_many_dimensions_are_ascended_all_the_way_from_starts_of_minute_density():
    dim, rng = DENSE_LIMIT + 40, np.random.default_rng(0)
    sensors, counts = 25 * rng.normal(size=(12, dim)) / dim**0.5, rng.poisson(5, 12)
    target = Target.of(lambda z: -z @ z / 2 + counts @ (sensors @ z) - jnp.exp(sensors @ z).sum(), dim, 8)
    starts = np.random.default_rng(1).normal(size=(4, dim))
    assert target.log_density(starts).min() < -1e15
    with one_blas_thread():
        fits = laplace_fits(target, starts)
    assert [fit.reached for fit in fits] == [4]  # the log density is concave


def test_ascents_in_threads_end_where_they_do_alone():
    target = Target.of(lambda z: -z @ z / 2 - 20 * ((z[:2] ** 2 - 1) ** 2).sum(), LARGE, 8)

    def mode(start):
        return laplace_fits(target, start)[0].gaussian.mean

    starts = np.random.default_rng(0).normal(size=(4, 1, LARGE))
    np.testing.assert_allclose(thread_map(mode, starts), list(map(mode, starts)), atol=1e-6)


def test_a_target_without_derivatives_has_no_fit():
    target = Target.of(lambda z: -jax.pure_callback(np.square, z, z, vmap_method="expand_dims").sum(), 2)
    assert laplace_fits(target, np.ones((1, 2))) == []


@given(st.integers(0, 4), st.integers(0, 100))
def test_gaussian_agrees_with_its_triangular_form(rank, seed):
    rng = np.random.default_rng(seed)
    directions = np.linalg.qr(rng.normal(size=(4, 4)))[0][:, :rank]
    gaussian, u = Gaussian(rng.normal(size=4), directions, rng.lognormal(size=rank)), rng.normal(size=(3, 4))
    factor = gaussian.cholesky()
    np.testing.assert_allclose(gaussian.inv(gaussian(u)), u, atol=1e-10)
    np.testing.assert_allclose(factor @ factor.T, gaussian.stretch(np.eye(4), 2), atol=1e-10)
    assert gaussian.log_det == pytest.approx(np.log(np.diag(factor)).sum(), abs=1e-10)
