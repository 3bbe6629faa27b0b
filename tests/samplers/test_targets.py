"""Skewed, heavy-tailed, two-mode and awkward posteriors, against closed forms, quadrature and references."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from scipy import stats

import ppl_rom
from ppl_rom.models import posteriors

LEVELS = (0.05, 0.95)


def run(model, data=None, **options):
    return ppl_rom.sample(model, data, progress=False, **{"draws": 1000, "warmup": 200, **options})


def summary_of(distribution):
    return distribution.mean(), distribution.std(), {level: distribution.ppf(level) for level in LEVELS}


def quadrature(log_density, grid):
    """The mean, sd and quantiles of a density on a fine grid, and its log integral."""
    density = np.exp(log_density(grid))
    weights = density / density.sum()
    mean = weights @ grid
    quantiles = {level: grid[np.searchsorted(np.cumsum(weights), level)] for level in LEVELS}
    return (mean, np.sqrt(weights @ (grid - mean) ** 2), quantiles), np.log(
        density.sum() * (grid[1] - grid[0])
    )


def evidence_gap(idata, exact):
    found = idata.sample_stats
    return abs(found.log_marginal_likelihood.item() - exact) / found.log_marginal_likelihood_se.item()


@pytest.mark.parametrize("method", ["smc", "transport", "nuts", "sis"])
def test_skewed_rates_whose_first_latent_is_in_a_plate(method, misfit):
    counts = np.array([0.0, 1.0, 7.0, np.nan])

    def model(counts):
        with numpyro.plate("cell", 4):
            numpyro.sample("counts", dist.Poisson(numpyro.sample("rate", dist.Gamma(1.5, 1.0))), obs=counts)

    idata, seen = run(model, {"counts": counts}, method=method), ~np.isnan(counts)
    exact = stats.gamma(1.5 + np.nan_to_num(counts), scale=1 / (1 + seen))
    assert misfit(idata.posterior.rate, *summary_of(exact)) < 4
    assert evidence_gap(idata, stats.nbinom(1.5, 0.5).logpmf(counts[seen]).sum()) < 4


@pytest.mark.parametrize("method", ["smc", "transport"])
def test_two_unequal_modes(method, misfit, z_score):
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal(0.4, 1)) ** 2, 0.1), obs=y)

    def log_density(x):
        return stats.norm(0.4, 1).logpdf(x) + stats.norm(x**2, 0.1).logpdf(2.0)

    idata, grid = run(model, {"y": 2.0}, method=method), np.linspace(-3, 3, 200_001)
    summary, log_evidence = quadrature(log_density, grid)
    assert misfit(idata.posterior.x, *summary) < 4
    assert evidence_gap(idata, log_evidence) < 4


def test_a_uniform_latent_pressed_against_its_bound(misfit):
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Uniform(0, 1).expand([3])), 0.02), obs=y)

    y = np.array([1.01, 0.02, 0.5])
    idata = run(model, {"y": y}, method="smc")
    assert misfit(idata.posterior.a, *summary_of(stats.truncnorm(-y / 0.02, (1 - y) / 0.02, y, 0.02))) < 4
    assert evidence_gap(idata, np.log(stats.norm(y, 0.02).cdf(1) - stats.norm(y, 0.02).cdf(0)).sum()) < 4


def funnel():
    """Neal's funnel as a bare density: as a prior, non-centring would undo it."""
    v, *x = numpyro.sample("z", dist.ImproperUniform(dist.constraints.real, (), (5,)))
    numpyro.factor(
        "funnel",
        dist.Normal(0, 1.5).log_prob(v) + dist.Normal(0, jnp.exp(v / 2)).log_prob(jnp.array(x)).sum(),
    )


@pytest.mark.parametrize("method", ["smc", "transport"])
def test_funnel(method, misfit):
    idata = run(funnel, method=method)
    v, x = idata.posterior.z.values[..., :1], idata.posterior.z.values[..., 1:]
    assert misfit(np.concatenate([v / 1.5, x * np.exp(-v / 2)], axis=-1), *summary_of(stats.norm())) < 4
    assert evidence_gap(idata, 0) < 4 or abs(idata.sample_stats.log_marginal_likelihood) < 0.02


@pytest.mark.parametrize("method", ["smc", "transport"])
def test_student_t(method, misfit):
    def model():
        numpyro.sample("x", dist.MultivariateStudentT(5.0, jnp.ones(4), 2 * jnp.eye(4)))

    assert misfit(run(model, method=method).posterior.x, *summary_of(stats.t(5, 1, 2))) < 4


def test_banana(misfit):
    idata = run(posteriors.banana_density, method="transport")
    u, v = np.moveaxis(idata.posterior.uv.values, 2, 0)
    assert misfit(np.concatenate([u, 2 * (v - u**2)], axis=-1), *summary_of(stats.norm())) < 4
    assert idata.sample_stats.acceptance_rate > 0.8


@pytest.mark.parametrize("name", ["lotka_volterra", "eight_schools_noncentered", "garch11"])
@pytest.mark.parametrize("method", ["transport", "smc"])
def test_reference_posteriors(name, method, posteriordb):
    model, data, worst = posteriordb(name)
    draws = run(model, data, method=method, draws=2000).posterior
    assert worst(draws) < 4
    assert worst({site: draws[site] * 1.1 for site in draws}) > 5  # the check can fail


def test_a_hierarchy_with_strong_data_is_sampled_in_centred_coordinates(misfit):
    y = np.array([-1.2, 0.3, 0.9, 2.5, -0.4, 1.4])

    def model(y):
        tau = numpyro.sample("tau", dist.LogNormal(0, 1))
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("theta", dist.Normal(0, tau).expand([6])), 0.01), obs=y
        )

    def log_density(tau):
        return stats.lognorm(1).logpdf(tau) + stats.norm(0, np.hypot(tau, 0.01)[:, None]).logpdf(y).sum(
            axis=1
        )

    idata = run(model, {"y": y}, method="transport")
    assert misfit(idata.posterior.tau, *quadrature(log_density, np.linspace(0.01, 30, 100_000))[0]) < 4
    assert idata.sample_stats.ess > 1000


def decay_by_ode(rate):
    return odeint(lambda x, _, rate: -rate * x, 1.0, jnp.array([0.0, 1.0]), rate, rtol=1e-6, atol=1e-6)[-1]


def decay_by_callback(rate):
    return jax.pure_callback(lambda r: np.exp(-r), rate, rate, vmap_method="expand_dims")


@pytest.mark.parametrize(
    ("decay", "method"), [(decay_by_ode, "smc"), (decay_by_callback, "smc"), (decay_by_callback, "transport")]
)
def test_simulators_that_lack_derivatives(decay, method, misfit):
    def model(y):
        numpyro.sample("y", dist.Normal(decay(numpyro.sample("rate", dist.Uniform(0, 3))), 0.01), obs=y)

    idata = run(model, {"y": 0.3}, method=method, draws=200, warmup=50)
    summary, _ = quadrature(
        lambda rate: stats.norm(np.exp(-rate), 0.01).logpdf(0.3), np.linspace(0, 3, 100_001)
    )
    assert misfit(idata.posterior.rate, *summary) < 4


def test_a_simulator_that_fails_on_a_part_of_the_prior_that_is_ruled_out(misfit):
    def model(y):
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("defined", jnp.where(x < 0, -jnp.inf, 0))  # without this, the cut is a failed check
        numpyro.sample("y", dist.Normal(jnp.sqrt(x), 0.5), obs=y)

    idata = run(model, {"y": 0.2})
    summary, log_evidence = quadrature(
        lambda x: stats.norm().logpdf(x) + stats.norm(np.sqrt(x), 0.5).logpdf(0.2), np.linspace(0, 6, 200_001)
    )
    assert misfit(idata.posterior.x, *summary) < 4
    assert evidence_gap(idata, log_evidence) < 4


def test_a_reading_fifty_prior_sds_out(misfit):
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal()), 1), obs=y)

    assert misfit(run(model, {"y": 50.0}).posterior.x, 25, np.sqrt(0.5)) < 4
