"""Programs on which it is easy to sample some other density, against closed forms and quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC
from scipy import linalg, stats

import ppl_rom
from ppl_rom.workflows.prior_learning.joint import with_params

DRAWS = 1000


def sample(model, data, **options):
    return ppl_rom.sample(model, data, draws=DRAWS, progress=False, **options)


def assert_moments(draws, mean, sd, ess=DRAWS / 5):
    """Four standard errors at an effective size of `ess`; that of the sd allows for an exponential tail."""
    assert abs(np.mean(draws) - mean) < 4 * sd / ess**0.5
    assert abs(np.std(draws) / sd - 1) < 4 * (2 / ess) ** 0.5


def assert_evidence(idata, expected):
    found = idata["sample_stats"]
    assert abs(found["log_marginal_likelihood"] - expected) < 4 * found["log_marginal_likelihood_se"] + 0.01


def moments(grid, density):
    mean = np.average(grid, weights=density)
    return mean, np.average((grid - mean) ** 2, weights=density) ** 0.5


def test_a_readings_support_bounds_a_latent_whatever_the_validation():
    def model(y):
        numpyro.sample("y", dist.Uniform(0, numpyro.sample("top", dist.Exponential(0.5))), obs=y)

    y, grid = np.array([0.4, 1.7, np.nan, 1.1, 0.2, 1.5]), np.linspace(1.7, 30, 20001)
    with numpyro.validation_enabled(False):
        draws = sample(model, {"y": y})["posterior"]["top"].values
    assert draws.min() >= 1.7 - 1e-6
    assert_moments(draws, *moments(grid, np.exp(-grid / 2) / grid**5))


def test_obs_mask_and_a_likelihood_without_a_support():
    class Squared(dist.Distribution):
        def __init__(self, centre):
            self.centre = centre
            super().__init__(jnp.shape(centre))

        def log_prob(self, value):
            return jax.scipy.stats.norm.logpdf(value, self.centre)

    def model(y, seen, other, counts):
        level = numpyro.sample("level", dist.Normal())
        numpyro.sample("other", Squared(level), obs=other)
        with numpyro.plate("rows", 3):
            numpyro.sample("y", dist.Normal(level), obs=y, obs_mask=seen)
            numpyro.sample("counts", dist.Poisson(4.0), obs=counts, obs_mask=seen)

    data = {"y": np.array([2.0, 9.0, 1.0]), "seen": np.array([True, False, True])}
    idata = sample(model, data | {"other": np.array([np.nan, 3.0, np.nan]), "counts": np.array([3, 0, 5])})
    assert_moments(idata["posterior"]["level"].values, 1.5, 0.5)
    assert_moments(idata["posterior"]["y"].values[..., 1], 1.5, 1.25**0.5)
    assert_moments(idata["posterior"]["counts"].values[..., 1], 4, 2)
    gaussian = stats.multivariate_normal(cov=np.eye(3) + 1).logpdf([2, 1, 3])
    assert_evidence(idata, gaussian + stats.poisson(4).logpmf([3, 5]).sum())


def test_particles_weigh_a_masked_latent_by_its_factor():
    def model(y):
        def step(x, y_t):
            new = numpyro.sample("x", dist.Normal(0, 2).mask(False))
            numpyro.factor("transition", dist.Normal(x + 1).log_prob(new))
            numpyro.sample("y", dist.Normal(new), obs=y_t)
            return new, None

        scan(step, 0.0, y)

    y, prior = np.array([2.0, 3.0]), np.array([[1.0, 1], [1, 2]])
    idata, gain = sample(model, {"y": y}, method="smc"), prior @ np.linalg.inv(prior + np.eye(2))
    assert_moments(idata["posterior"]["x"].values[..., 1], 2 + gain[1].sum(), gain[1, 1] ** 0.5)
    assert_evidence(idata, stats.multivariate_normal([1, 2], prior + np.eye(2)).logpdf(y))


def test_steps_that_are_masked_out_leave_the_posterior_of_the_others():
    def model(y, real):
        def step(x, row):
            with handlers.mask(mask=row[1]):
                x = numpyro.sample("x", dist.Normal(x))
                numpyro.sample("y", dist.Normal(x), obs=row[0])
            return x, None

        scan(step, 0.0, (y, real))

    idata = sample(model, {"y": np.array([2.0, 0, 0]), "real": np.array([True, False, False])})
    assert_moments(idata["posterior"]["x"].values[..., 0], 1, 0.5**0.5)
    assert_evidence(idata, stats.norm(0, 2**0.5).logpdf(2))


@pytest.mark.parametrize("gaps", [[], [2, 9]])
def test_an_ill_conditioned_factor_is_not_squared(gaps):
    places = np.linspace(0, 1, 16)
    factor = np.linalg.cholesky(np.exp(-2 * (places[:, None] - places) ** 2) + 1e-8 * np.eye(16))
    y = 0.7 + factor @ np.random.default_rng(1).normal(size=16)
    y[gaps] = np.nan
    seen = ~np.isnan(y)
    root = np.linalg.qr(factor[seen].T, mode="r").T
    residuals = linalg.solve_triangular(root, y[seen] - 0.5, lower=True)
    expected = stats.norm.logpdf(residuals).sum() - np.log(abs(np.diag(root))).sum()

    @jax.jit
    def log_density(y):
        observe = lambda: numpyro.sample("y", dist.MultivariateNormal(0.5, scale_tril=factor), obs=y)  # noqa: E731
        return numpyro.infer.util.log_density(ppl_rom.mask_missing(observe), (), {}, {})[0]

    # Rounding the data to float32 moves each of the 16 residuals by about 1e-7 / 1e-4.
    assert log_density(y) == pytest.approx(expected, abs=0.05)


def autoregression(y):
    slope = numpyro.sample("slope", dist.Normal(0, 0.7))

    def step(last, y_t):
        numpyro.sample("y", dist.Normal(slope * last, 0.5), obs=y_t)
        return y_t, None

    scan(step, 1.0, y)


def test_a_gap_in_a_reading_that_feeds_the_next_step_is_a_latent():
    y, slope = np.array([0.8, np.nan, 0.9]), np.linspace(-4, 4, 4001)
    density = stats.norm.pdf(slope, 0, 0.7) * stats.norm.pdf(0.8, slope, 0.5)
    density *= stats.norm.pdf(0.9, 0.8 * slope**2, 0.5 * np.hypot(1, slope))
    mcmc = MCMC(
        ppl_rom.TransportKernel(autoregression), num_warmup=100, num_samples=2 * DRAWS, progress_bar=False
    )
    mcmc.run(jax.random.key(0), y)
    draws = mcmc.get_samples()
    assert_moments(draws["slope"], *moments(slope, density))
    assert np.allclose(draws["y_filled"][:, ::2], y[::2])
    gap = np.average(slope * (0.8 + 0.9) / (1 + slope**2), weights=density)
    assert abs(draws["y_filled"][:, 1].mean() - gap) < 4 * 0.5 / (DRAWS / 5) ** 0.5


def test_a_partly_missing_vector_is_filled_in_from_its_other_components():
    covariance = np.array([[1.0, 0.8], [0.8, 1.0]])

    def model(y):
        both = numpyro.sample("y", dist.MultivariateNormal(0, covariance), obs=y)
        numpyro.sample("later", dist.Normal(both[1], 0.6), obs=0.0)

    idata = sample(model, {"y": np.array([2.0, np.nan])})
    assert_moments(idata["posterior"]["y_filled"].values[..., 1], 0.8, 0.18**0.5)
    assert_evidence(idata, stats.norm.logpdf(2) + stats.norm(1.6, 0.72**0.5).logpdf(0))


def test_a_program_that_looks_for_gaps_keeps_its_own_rule():
    def model(y):
        def step(last, y_t):
            y_t = numpyro.sample("y", dist.Normal(last), obs=y_t)
            return jnp.where(jnp.isnan(y_t), last, y_t), None

        scan(step, numpyro.sample("start", dist.Normal()), y)

    posterior = sample(model, {"y": np.array([np.nan, 2.0, 5.0])})["posterior"]
    assert list(posterior) == ["start"]
    assert_moments(posterior["start"].values, 1, 0.5**0.5)


def test_each_sub_step_of_nested_scans_has_its_own_noise():
    def model(y):
        def step(x, y_t):
            x, _ = scan(lambda x, _: (x + numpyro.sample("kick", dist.Normal()), None), x, None, length=3)
            numpyro.sample("y", dist.Normal(numpyro.deterministic("x", x)), obs=y_t)
            return x, None

        scan(step, 0.0, y)

    idata = sample(model, {"y": np.array([2.0, np.nan])}, prior_draws=DRAWS)
    assert_moments(idata["prior"]["x"].values[..., 1], 0, 6**0.5, ess=DRAWS)
    assert_moments(idata["posterior"]["x"].values[..., 0], 1.5, 0.75**0.5)
    assert_moments(idata["posterior"]["kick"].values[..., 0, 2], 0.5, 0.75**0.5)


@pytest.mark.parametrize("method", ["smc", "transport"])
def test_a_site_in_a_scan_may_have_a_sample_shape(method):
    def model(y):
        def step(x, y_t):
            x += numpyro.sample("kick", dist.Normal(), sample_shape=(3,)).sum()
            numpyro.sample("y", dist.Normal(numpyro.deterministic("x", x)), obs=y_t, sample_shape=(2,))
            return x, None

        scan(step, 0.0, y)

    idata = sample(model, {"y": np.array([[2.0, 1.5], [np.nan, np.nan]])}, method=method)
    assert idata["posterior"]["kick"].shape[2:] == (2, 3)
    assert_moments(idata["posterior"]["x"].values[..., 0], 1.5, (3 / 7) ** 0.5)
    replicas = ppl_rom.posterior_predictive(model, idata)["posterior_predictive"]["y"].values
    assert_moments(replicas[..., 0, 0] - replicas[..., 0, 1], 0, 2**0.5)


def test_sampling_is_hidden_from_the_callers_own_handlers():
    data = {"y": np.array([[0.5, 3.0], [1.0, np.nan]])}

    def draws():
        idata = ppl_rom.sample(local_level, data, dims={"y": ["experiment", "time"]}, progress=False)
        return ppl_rom.posterior_predictive(local_level, idata)["posterior_predictive"]["y"].values

    with handlers.trace() as trace, handlers.scale(scale=9.0), handlers.substitute(data={"drift": 5.0}):
        inside = draws()
    assert not trace
    np.testing.assert_array_equal(inside, draws())


def local_level(y):
    spread = numpyro.param("spread", 0.5)

    def step(x, y_t):
        x = numpyro.sample("x", dist.Normal(x + numpyro.sample("drift", dist.Normal()), spread))
        numpyro.sample("y", dist.Normal(x), obs=y_t)
        return x, None

    scan(step, 0.0, y)


def test_an_assimilator_follows_a_model_under_handlers():
    learnt = with_params(local_level, {"spread": np.array(2.0)})
    model = handlers.scope(handlers.seed(handlers.substitute(learnt, {"drift": 1.0}), 0), "level")
    y = np.array([0.5, 3.0])
    expected = stats.multivariate_normal([1, 2], [[5, 4], [4, 9]]).logpdf(y) + 2 * stats.norm.logpdf(1)
    assert ppl_rom.Assimilator(model).extend(y=y) == pytest.approx(expected, abs=1e-3)


def test_steps_that_differ_from_the_whole_program_are_not_used():
    def model(y):
        def step(carry, y_t):
            count = carry[1] + 1  # too large for the float32 that a chain's state is kept in
            x = numpyro.sample("x", dist.Normal(carry[0]))
            numpyro.sample("y", dist.Normal(x + 3 * (count % 2)), obs=y_t)
            return (x, count), None

        scan(step, (0.0, 2**26), y)

    idata = sample(model, {"y": np.array([3.0, 0.0])})
    assert_evidence(idata, stats.multivariate_normal(cov=[[2, 1], [1, 3]]).logpdf([0, 0]))
    with pytest.raises(ValueError, match="NaN"):
        ppl_rom.Assimilator(model, method="smc").extend(y=np.array([3.0, 0.0]))


@pytest.mark.parametrize("loop", [jax.lax.scan, lambda step, x, y: jax.vmap(step, (None, 0))(x, y)])
def test_a_site_inside_a_jax_transformation_is_told_what_to_use(loop):
    def model(y):
        loop(
            lambda x, y_t: (x, numpyro.sample("y", dist.Normal(x), obs=y_t)),
            numpyro.sample("x", dist.Normal()),
            y,
        )

    with pytest.raises(ValueError, match=r"'y'.*numpyro\.contrib\.control_flow\.scan"):
        sample(model, {"y": np.zeros(3)})
