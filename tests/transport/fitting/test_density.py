import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

from ppl_rom.diagnostics.weights import log_mean_weight, normalise, resample, variance_diagnostic
from ppl_rom.transport import (
    Gaussian,
    GaussianMap,
    LazyMap,
    Spectrum,
    Target,
    Terms,
    fit_map,
    fit_terms,
    gauss_hermite,
    laplace_fits,
    log_weights,
    monte_carlo,
    quasi_monte_carlo,
)


def banana(z):
    u, v = z[0::2], z[1::2]
    return -u @ u / 2 - 2 * jnp.sum((v - u**2) ** 2)


def fresh(dim, count=20_000):
    return np.random.default_rng(12345).normal(size=(count, dim))


def fresh_diagnostic(fit, target, count=20_000):
    return variance_diagnostic(log_weights(fit.map, target, fresh(target.dim, count)))


def test_gaussian_is_fitted_under_1e_6_from_a_wrong_start(x64):
    rng = np.random.default_rng(0)
    mean, factor = rng.normal(size=5), np.tril(rng.normal(size=(5, 5)), -1) + np.diag([0.3, 1, 2, 0.5, 1])
    precision = np.linalg.inv(factor @ factor.T)
    target, start = (
        Target.of(lambda z: -(z - mean) @ precision @ (z - mean) / 2, 5),
        Gaussian.standard(0 * mean),
    )
    for fit in [
        fit_map(target),
        fit_map(target, start, tolerance=1e-6),
        fit_terms(target, Terms.total_order(5, 1), gauss_hermite(5, 3), start),
    ]:
        assert fresh_diagnostic(fit, target) < 1e-6
        np.testing.assert_allclose(fit.map(np.eye(5)), mean + factor.T, atol=1e-3)


def test_banana_is_fitted_under_1e_6_with_just_its_own_terms(precision):
    target = Target.of(banana, 10)
    for seed in range(5):
        fit = fit_map(target, seed=seed)
        weights = log_weights(fit.map, target, fresh(10))
        assert max(fit.diagnostic, variance_diagnostic(weights)) < 1e-6
        assert log_mean_weight(weights) == pytest.approx(5 * np.log(np.pi), abs=1e-4)
        bends = set(fit.map.parts[0].terms.terms) - set(Terms.diagonal(10).terms)
        assert bends == {(k + 1, (k, k)) for k in range(0, 10, 2)}


def test_banana_from_a_start_off_its_mode(x64):
    target, start = Target.of(banana, 4), Gaussian.standard(np.array([0.1, 0.3, -0.2, 0]))
    assert fresh_diagnostic(fit_map(target, start, tolerance=1e-6), target) < 1e-6


def test_banana_with_effects_before_causes():
    target = Target.of(lambda z: banana(z[::-1]), 6)
    assert fresh_diagnostic(fit_map(target), target) < 1e-6


def test_every_kind_of_points_fits_the_banana(x64):
    target = Target.of(banana, 2)
    for points in [gauss_hermite(2, 7), quasi_monte_carlo(2, 500), monte_carlo(2, 500)]:
        assert fresh_diagnostic(fit_terms(target, Terms.total_order(2, 2), points), target) < 1e-6


def test_order_1_fit_is_the_best_gaussian(x64):
    """For exp(3z - eᶻ), the Gaussian of least KL has the variance 1/3 and the mean log 3 - 1/6."""
    target = Target.of(lambda z: jnp.sum(3 * z - jnp.exp(z)), 1)
    low, high = fit_terms(target, Terms.total_order(1, 1), gauss_hermite(1, 30)).map(np.array([[0.0], [1]]))[
        :, 0
    ]
    np.testing.assert_allclose([low, (high - low) ** 2], [np.log(3) - 1 / 6, 1 / 3], atol=2e-3)


def test_diagnostic_drives_the_order_on_a_skewed_target(x64):
    """The exact map of a log-gamma variable is its quantile function."""
    target = Target.of(lambda z: jnp.sum(2 * z - jnp.exp(z)), 1)
    loose, tight = fit_map(target, tolerance=0.02), fit_map(target, tolerance=1e-5, max_order=7)
    assert loose.map.parts[0].terms.order < tight.map.parts[0].terms.order
    assert loose.diagnostic < 0.02 and tight.diagnostic < 1e-5
    x = np.linspace(-3, 3, 13)[:, None]
    np.testing.assert_allclose(
        tight.map(x), np.log(special.gammaincinv(2, special.ndtr(x))), atol=0.02
    )  # Laplace: 1.5


def test_funnel_leaves_the_mode_in_its_neck(precision):
    target = Target.of(lambda z: -(z[0] ** 2) / 18 - z[1:] @ z[1:] * jnp.exp(-z[0]) / 2 - 2.5 * z[0], 6)
    fit = fit_map(target)
    divergence = np.log(3) + 3 * np.log(2 * np.pi) - log_weights(fit.map, target, fresh(6)).mean()
    assert 0 < divergence < 0.3  # the best Gaussian has ½ log(1 + 9 · 5 / 2) = 1.58
    assert fit.diagnostic < 0.3


def test_a_hard_tail_is_not_given_up():
    """Eight schools, where the prior is N(0, I). KL(map ‖ target) alone drops 1 to 7% of it, at large τ."""
    y, sigma = np.array([[28, 8, -3, 7, -1, 1, 18, 12.0], [15, 10, 16, 11, 9, 11, 10, 18]])

    def log_density(z):
        tau = 5 * jnp.tan(np.pi / 2 * jax.scipy.special.ndtr(z[1]))
        return -(z @ z + jnp.sum(((y - 5 * z[0] - tau * z[2:]) / sigma) ** 2)) / 2

    target, prior = Target.of(log_density, 10), fresh(10, 50_000)
    log_likelihood = target.log_density(prior) - stats.norm.logpdf(prior).sum(axis=1)
    z = prior[resample(np.random.default_rng(0), log_likelihood, 5000)]
    for seed in range(3):
        fit = fit_map(target, seed=seed)
        excess = target.log_density(z) - log_mean_weight(log_likelihood) - fit.map.log_prob(z)
        assert fit.diagnostic < 0.1 and np.mean(excess > np.log(50)) < 0.0025


def test_two_overlapping_modes():
    def log_density(z):
        return jnp.logaddexp(-((z[0] - 1.5) ** 2) / 2, -((z[0] + 1.5) ** 2) / 2 - 0.5)

    z = fit_map(Target.of(log_density, 1), tolerance=1e-3, max_order=7).map(fresh(1))
    heavier = special.expit(0.5)
    assert np.mean(z > 0) == pytest.approx(special.ndtr([1.5, -1.5]) @ [heavier, 1 - heavier], abs=0.03)


def test_region_of_no_density_is_reported():
    target = Target.of(lambda z: jnp.where(z[0] > -1, banana(z), jnp.nan), 2)
    fit = fit_map(target)
    weights = log_weights(fit.map, target, fresh(2))
    assert fit.diagnostic < 0.05
    assert 0.05 < fit.outside == pytest.approx(np.mean(weights == -np.inf), abs=0.03)
    assert log_mean_weight(weights) == pytest.approx(np.log(np.pi * special.ndtr(1)), abs=0.03)


@pytest.mark.parametrize(
    "log_density",
    [
        lambda z: -jnp.sum(jnp.log1p(z**2)),
        lambda z: -z @ z / 2 + 3 * jnp.sum(jnp.cos(20 * z)),
        lambda z: -((z @ z - 9) ** 2),
        lambda z: -jnp.sum(jnp.exp(z**6)),
        lambda z: jnp.where(z @ z < 1e-6, 0.0, -jnp.inf),
        lambda z: z[0],
    ],
    ids=["cauchy", "rough", "ring", "overflowing", "pinhole", "improper"],
)
@pytest.mark.filterwarnings("error")
def test_hard_targets_end_within_budget_and_no_worse_than_the_start(x64, log_density):
    target, start = Target.of(log_density, 2), Gaussian.standard(np.zeros(2))
    fit = fit_map(target, start, max_evaluations=20_000)
    unfitted = fit_map(target, start, max_layers=0)
    assert fit.evaluations < 60_000
    assert fit.diagnostic <= unfitted.diagnostic or fit.outside < unfitted.outside
    assert np.isfinite(fit.map(fresh(2, 100))).all()


def ridges(dim, counts):
    """N(0, I) times Poisson counts, whose log rates are the coordinates along some orthonormal axes."""
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(dim, len(counts))))[0]
    return axes, Target.of(lambda z: -z @ z / 2 + jnp.sum(counts * (z @ axes) - 4 * jnp.exp(z @ axes)), dim)


def test_lazy_layer_separates_skewed_directions_of_equal_eigenvalue(precision):
    counts = np.array([1.0] * 5 + [3.0] * 5)
    axes, target = ridges(700, counts)
    start = laplace_fits(target, np.zeros((1, 700)))[0].gaussian
    fit, x = fit_map(target, start), fresh(700, 4000)
    layer = fit.map.parts[0]
    assert isinstance(layer, LazyMap) and layer.inner.dim == 10 and len(layer.inner.terms) < 50
    weights = log_weights(fit.map, target, x)
    assert (
        variance_diagnostic(weights)
        < 0.02
        < 0.2
        < variance_diagnostic(log_weights(GaussianMap(start), target, x))
    )

    def moment(count, power):
        return integrate.quad(lambda t: t**power * np.exp(-t * t / 2 + count * t - 4 * np.exp(t)), -12, 6)[0]

    means = [moment(count, 1) / moment(count, 0) for count in counts]
    np.testing.assert_allclose((fit.map(x) @ axes).mean(axis=0), means, atol=0.04)  # the modes are 0.09 away
    np.testing.assert_allclose(normalise(weights) @ fit.map(x) @ axes, means, atol=0.04)


def test_greedy_layers_take_what_the_first_leaves(monkeypatch):
    monkeypatch.setattr("ppl_rom.transport.fitting.density.MAX_RANK", 2)
    _, target = ridges(20, np.array([0.0, 0, 1, 1]))
    one, several = (fit_map(target, tolerance=1e-3, max_layers=layers) for layers in [1, 4])
    assert len(several.map.parts) > len(one.map.parts) == 2
    assert fresh_diagnostic(several, target) < fresh_diagnostic(one, target) / 3


@pytest.mark.parametrize("dim", [3, 2000])
def test_spectrum_of_a_gaussian_update(dim):
    """With the precision 1 + a along an axis, H has a² there under the reference and a² / (1 + a) under π."""
    excess = np.array([2.0, 0.5])
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(dim, 2)))[0]
    target, x = Target.of(lambda z: -(z @ z + excess @ (z @ axes) ** 2) / 2, dim), fresh(dim, 1000)
    spectrum, weighted = Spectrum.of(target, x), Spectrum.of(target, x, under_target=True)
    np.testing.assert_allclose(spectrum.eigenvalues[:2], excess**2, rtol=0.15)
    np.testing.assert_allclose(weighted.eigenvalues[:2], excess**2 / (1 + excess), rtol=0.15)
    np.testing.assert_allclose(np.abs(spectrum.directions(2).T @ axes), np.eye(2), atol=0.05)
    assert [spectrum.rank(tolerance) for tolerance in [10, 0.5, 1e-3]] == [0, 1, 2]
    left_out = (np.log1p(excess) - excess / (1 + excess)) / 2  # KL(π ‖ ρ) along each axis
    assert (weighted.bounds[:2] > [left_out.sum(), left_out[1]]).all()


def test_a_fit_compiles_nothing_but_the_target():
    target = Target.of(banana, 4)
    laplace_fits(target, np.zeros((1, 4)))
    with jax.no_tracing():
        z, log_det = fit_map(target).map.forward(fresh(4, 10))
    assert type(z) is type(log_det) is np.ndarray


def test_bad_input_is_named():
    target = Target.of(lambda z: jnp.log(z[0] - 1), 2)
    with pytest.raises(ValueError, match="give `start`"):
        fit_map(target)
    with pytest.raises(ValueError, match="start has 3"):
        fit_map(target, Gaussian.standard(np.zeros(3)))
    with pytest.raises(ValueError, match="tolerance > 0"):
        fit_map(target, tolerance=0)
    with pytest.raises(ValueError, match="one dimension"):
        fit_terms(target, Terms.diagonal(3), monte_carlo(2, 10))
    with pytest.raises(ValueError, match="quasi_monte_carlo"):
        gauss_hermite(30, 5)
