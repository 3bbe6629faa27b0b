"""`sample(method="smc")` on noisy dynamics, against Kalman smoothers, exact sums and quadrature."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats
from scipy.special import logsumexp

import ppl_rom
from ppl_rom.models import growth, hidden_markov, local_level
from ppl_rom.models.linear_gaussian import LinearGaussian
from ppl_rom.samplers.particles import sampler


def smc(model, data, **options):
    return ppl_rom.sample(model, data, method="smc", progress=False, **options)


def evidence_gap(idata, exact):
    found = idata.sample_stats
    return abs(found.log_marginal_likelihood.values - exact) / found.log_marginal_likelihood_se.values


def on_grid(first, transitions, likelihoods):
    """The smoothed probabilities (time, point) and the log evidence of a chain on finitely many points."""
    beliefs, forecasts, log_evidence = [first], [], 0.0
    for transition, likelihood in zip(transitions, likelihoods, strict=True):
        forecasts.append(beliefs[-1] @ transition)
        log_evidence += np.log(forecasts[-1] @ likelihood)
        beliefs.append(forecasts[-1] * likelihood / (forecasts[-1] @ likelihood))
    for t in reversed(range(1, len(forecasts))):
        beliefs[t] *= transitions[t] @ (beliefs[t + 1] / np.maximum(forecasts[t], 1e-300))
    return np.array(beliefs[1:]), log_evidence


def moments(probabilities, grid):
    mean = probabilities @ grid
    return mean, np.sqrt(probabilities @ grid**2 - mean**2)


def level_kalman(y, level_variance=local_level.LEVEL_VARIANCE, noise_variance=local_level.NOISE_VARIANCE):
    one, first = np.eye(1), local_level.FIRST_VARIANCE - local_level.LEVEL_VARIANCE
    system = LinearGaussian(one, level_variance * one, one, noise_variance * one, np.zeros(1), first * one)
    return system.kalman(y[:, None])


@pytest.fixture
def flow(shared_data):
    return np.genfromtxt(shared_data / "series" / "nile.csv", delimiter=",", names=True)["volume"]


def test_the_nile(flow, shared_data, misfit):
    exact = np.genfromtxt(shared_data / "series" / "nile_kalman_statsmodels.csv", delimiter=",", names=True)
    published = json.loads((shared_data / "series" / "nile_reference.json").read_text())["published"]
    idata = smc(local_level.model, {"y": flow})
    level = idata.posterior.x.values
    assert evidence_gap(idata, published["loglik_a1_0_P1_1e7"]) < 4
    assert misfit(level, exact["smoothed_mean"], exact["smoothed_var"] ** 0.5) < 4.5
    assert misfit(level, exact["filtered_mean"], exact["filtered_var"] ** 0.5) > 10
    assert idata.sample_stats.ess > 300


def test_a_reading_50_sd_out(flow, misfit):
    flow[40] += 50 * local_level.NOISE_VARIANCE**0.5
    idata, exact = smc(local_level.model, {"y": flow}), level_kalman(flow)
    assert evidence_gap(idata, exact.log_evidence) < 4
    assert idata.sample_stats.log_marginal_likelihood_se < 0.05
    assert misfit(idata.posterior.x, exact.smoothed_mean[:, 0], exact.smoothed_cov[:, 0, 0] ** 0.5) < 4.5


def test_unknown_noise_levels(flow, misfit):
    y, points = flow[:20], np.linspace(-4.5, 4.5, 46)
    sds = np.exp(np.stack(np.meshgrid(points, points / 3), -1).reshape(-1, 2)) * [50, 100]
    log_joint = [level_kalman(y, *(pair**2)).log_evidence for pair in sds]
    log_joint += stats.norm.logpdf(np.log(sds / [50, 100])).sum(axis=1) + np.log(0.2**2 / 3)
    idata = smc(local_level.model_with_unknown_noise, {"y": y})
    found = np.log(np.stack([idata.posterior.level_sd, idata.posterior.noise_sd], -1))
    assert evidence_gap(idata, logsumexp(log_joint)) < 4
    assert misfit(found, *moments(np.exp(log_joint - logsumexp(log_joint)), np.log(sds))) < 4


def test_discrete_states_with_gaps_and_unequal_lengths():
    chain = hidden_markov.three_regimes()
    records = [{"y": chain.simulate(seed, length).y.values} for seed, length in ((0, 50), (1, 30))]
    idata = smc(chain.model, records)
    exact = [chain.exact(record["y"]) for record in records]
    assert evidence_gap(idata, [one.log_evidence for one in exact]).max() < 4
    for index, one in enumerate(exact):
        k = idata.posterior.k.values[:, :, index, : len(one.smoothed), None]
        error = np.sqrt((one.smoothed * (1 - one.smoothed) + 0.002) / idata.sample_stats.ess.values[index])
        found = (k == np.arange(3)).mean(axis=(0, 1))
        assert (abs(found - one.smoothed) / error).max() < 4 < (abs(found - one.filtered) / error).max()

    records[0]["y"][7] = -1
    with pytest.raises(ppl_rom.SamplingError, match="Every particle"):
        smc(chain.model, records)
    for method in ("nuts", "transport", "sis"):
        with pytest.raises(ValueError, match="'k0' is a discrete"):
            ppl_rom.sample(chain.model, records[1], method=method, progress=False)


def test_the_growth_model_keeps_both_signs():
    records, grid = growth.simulate(seed=2, experiments=3, length=20), np.linspace(-35, 35, 700)
    idata, width = smc(growth.model, records, particles=4000), grid[1] - grid[0]
    means = (growth.drift(grid[:, None], push) for push in records.forcing.values)
    transitions = [width * stats.norm.pdf(grid, mean, growth.PROCESS_SD) for mean in means]
    first = width * stats.norm.pdf(grid, 0, growth.FIRST_SD)
    exact = [on_grid(first, transitions, stats.norm.pdf(y[:, None], grid**2 / 20)) for y in records.y.values]
    positive = np.array([smoothed @ (grid > 0) for smoothed, _ in exact])
    assert (abs(positive - 0.5) < 0.3).any()
    assert abs((idata.posterior.x.values > 0).mean(axis=(0, 1)) - positive).max() < 0.05
    assert evidence_gap(idata, [log_evidence for _, log_evidence in exact]).max() < 4


def mirrored(y):
    def step(previous, y_t):
        x = numpyro.sample("x", dist.Normal(previous, 0.1))
        numpyro.sample("y", dist.Normal(x**2, 1.0), obs=y_t)
        return x, None

    scan(step, numpyro.sample("x0", dist.Normal(0.1, 2)), y)


def test_a_twist_that_loses_a_mode_is_dropped(monkeypatch):
    """The bootstrap filters are made to look too noisy, so that the twisted ones get their turn."""
    verdicts, misses_mass = [], sampler._misses_mass
    monkeypatch.setattr(
        sampler, "_misses_mass", lambda *pools: verdicts.append(misses_mass(*pools)) or verdicts[-1]
    )
    for name, value in {"_WORTH_TWISTING": 0, "_GOOD_ERROR": 0.005, "_BUDGET": 1e6}.items():
        monkeypatch.setattr(sampler, name, value)
    idata = smc(mirrored, {"y": np.full(10, 9.0)})
    assert verdicts and all(verdicts)
    assert abs((idata.posterior.x[..., -1] > 0).mean() - 0.537) < 0.06  # N(3; 0.1, 4) against N(-3; 0.1, 4)


def test_a_second_mode_is_noticed_even_if_the_bootstrap_collapses(monkeypatch):
    monkeypatch.setattr(sampler, "_WORTH_TWISTING", 0)
    monkeypatch.setattr(sampler, "_BUDGET", 1)
    with pytest.warns(UserWarning, match="collapsed"):
        smc(mirrored, {"y": np.repeat([9.0, 40.0], 5)})


def spread(x, gap):
    return gap**0.5 * (0.2 + 0.3 * x**2 / (1 + x**2))


def counts(gap, push, seen, y):
    """Uneven times, an input, a skewed start, and heavy-tailed noise whose size depends on the state."""

    def step(previous, inputs):
        gap, push, seen, y_t = inputs
        shock = numpyro.sample("shock", dist.StudentT(4))
        x = numpyro.deterministic("x", 0.8**gap * previous + push + spread(previous, gap) * shock)
        numpyro.sample("y", dist.Poisson(3 * jax.nn.softplus(x)).mask(seen), obs=y_t)
        return x, None

    scan(step, numpyro.sample("x0", dist.Gamma(3.0, 2.0)), (gap, push, seen, y))


def test_counts_at_uneven_times_whatever_fills_the_gaps(x64, misfit):
    rng, grid = np.random.default_rng(0), np.linspace(-15, 15, 751)
    data = {"gap": rng.uniform(0.3, 3, 15), "push": rng.normal(0.3, 0.5, 15), "seen": rng.random(15) < 0.7}
    y, width, before = rng.poisson(4, 15), grid[1] - grid[0], grid[:, None]
    transitions = [
        width * stats.t.pdf(grid, 4, 0.8**gap * before + push, spread(before, gap))
        for gap, push in zip(data["gap"], data["push"], strict=True)
    ]
    likelihoods = stats.poisson.pmf(y[:, None], 3 * np.logaddexp(grid, 0)) ** data["seen"][:, None]
    smoothed, log_evidence = on_grid(width * stats.gamma.pdf(grid, 3, scale=0.5), transitions, likelihoods)

    idata, other = (
        smc(counts, data | {"y": np.where(data["seen"], y, fill)}, draws=1000) for fill in (np.nan, 1e6)
    )
    assert evidence_gap(idata, log_evidence) < 4
    assert misfit(idata.posterior.x, *moments(smoothed, grid)) < 4
    np.testing.assert_array_equal(other.posterior.x, idata.posterior.x)
    assert other.sample_stats.log_marginal_likelihood == idata.sample_stats.log_marginal_likelihood


def test_collapse_is_reported(monkeypatch):
    """A step without derivatives can't be twisted, and these readings are too sharp for the bootstrap."""

    def model(y):
        def step(previous, y_t):
            x = numpyro.sample("x", dist.Normal(previous, 1))
            shape = jax.ShapeDtypeStruct((), x.dtype)
            read = jax.pure_callback(np.negative, shape, x, vmap_method="expand_dims")
            numpyro.sample("y", dist.Normal(read, 1e-4), obs=y_t)
            return x, None

        scan(step, jnp.zeros(()), y)

    monkeypatch.setattr(sampler, "_WORTH_TWISTING", 0)
    monkeypatch.setattr(sampler, "_BUDGET", 1)
    with pytest.warns(UserWarning, match="collapsed"):
        idata = smc(model, {"y": np.arange(10.0)})
    assert idata.sample_stats.ess < 3
    assert np.isnan(idata.sample_stats.log_marginal_likelihood)
    assert np.isfinite(idata.posterior.x).all()
