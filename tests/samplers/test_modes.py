"""Every route finds the modes that matter, and weights them as quadrature does."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC
from scipy import stats
from scipy.special import logsumexp, softmax

import ppl_rom
from ppl_rom.samplers import path

GRID = np.linspace(-8, 8, 1600)


def run(model, data, **options):
    return ppl_rom.sample(model, data, progress=False, **options)


def kernel_draws(model, data, **options):
    kernel = ppl_rom.TransportKernel(model, **options)
    mcmc = MCMC(kernel, num_warmup=100, num_samples=1000, progress_bar=False)
    mcmc.run(jax.random.key(0), **data)
    return mcmc.get_samples(group_by_chain=True)


def filter_on_grid(first, transition, likelihoods):
    """The last state's probabilities on GRID, and the log evidence."""
    spacing, log_evidence = GRID[1] - GRID[0], 0.0
    belief = first * spacing
    for likelihood in likelihoods:
        belief = belief @ transition * spacing * likelihood
        log_evidence += np.log(belief.sum())
        belief /= belief.sum()
    return belief, log_evidence


def evidence_error(idata, exact):
    found = idata.sample_stats
    return abs(float((found.log_marginal_likelihood - exact) / found.log_marginal_likelihood_se))


def tide(t, y):
    frequency = numpyro.sample("frequency", dist.Uniform(0, 3))

    def step(level, row):
        level = numpyro.sample("level", dist.Normal(level, 0.1))
        numpyro.sample("y", dist.Normal(level + jnp.sin(frequency * row[0]), 0.5), obs=row[1])
        return level, None

    scan(step, 0.0, (t, y))


def test_a_frequency_is_not_left_at_a_side_lobe(misfit):
    """The level can absorb a slow wave, so a broad mode at zero also hides the narrow one."""
    t, rng = np.arange(1.0, 121), np.random.default_rng(0)
    data = {"t": t, "y": np.sin(1.7 * t) + rng.normal(0, 0.1, 120).cumsum() + rng.normal(0, 0.5, 120)}
    grid = np.linspace(0, 3, 12_000)
    readings = stats.multivariate_normal(cov=0.01 * np.minimum.outer(t, t) + 0.25 * np.eye(120))
    weights = softmax(readings.logpdf(data["y"] - np.sin(grid[:, None] * t)))
    mean = weights @ grid
    sd = np.sqrt(weights @ (grid - mean) ** 2)
    for seed, method in enumerate(["auto", "transport", "transport"]):
        assert misfit(run(tide, data, method=method, seed=seed).posterior.frequency, mean, sd) < 4
    assert misfit(kernel_draws(tide, data)["frequency"], mean, sd) < 4


def test_a_frequency_is_found_without_noisy_steps():
    def wave(t, y):
        frequency = numpyro.sample("frequency", dist.Uniform(0, 3))
        height, noise = numpyro.sample("scales", dist.HalfNormal().expand([2]))
        numpyro.sample("y", dist.Normal(height * jnp.sin(frequency * t), noise), obs=y)

    t = np.arange(600.0)
    data = {"t": t, "y": np.sin(1.7 * t) + np.random.default_rng(0).normal(0, 0.5, 600)}
    sd = 0.5 / np.linalg.norm(t * np.cos(1.7 * t))  # by the Fisher information
    for seed in range(3):
        assert abs(run(wave, data, seed=seed).posterior.frequency.mean() - 1.7) < 4 * sd


def test_two_tones_get_both_orders(z_score):
    """By symmetry, each order has half of the posterior."""

    def chord(t, y):
        frequencies = numpyro.sample("frequencies", dist.Uniform(0, 3).expand([2]))
        heights = numpyro.sample("heights", dist.HalfNormal(2).expand([2]))
        numpyro.sample("y", dist.Normal(jnp.sin(frequencies * t[:, None]) @ heights, 0.5), obs=y)

    t = np.arange(150.0)
    data = {"t": t, "y": np.random.default_rng(0).normal(np.sin(0.7 * t) + 0.6 * np.sin(1.9 * t), 0.5)}
    for seed in range(3):
        frequencies = run(chord, data, method="transport", seed=seed).posterior.frequencies.values
        assert z_score(frequencies[..., 0] > frequencies[..., 1], 0.5) < 4
        np.testing.assert_allclose(np.sort(frequencies).mean(axis=(0, 1)), [0.7, 1.9], atol=0.005)


def test_a_sign_that_the_first_state_loses_gets_its_weight(z_score):
    def energy(y):
        def step(x, y_t):
            x = numpyro.sample("x", dist.Normal(x, 0.1).expand([9]))  # too many for a second opinion
            numpyro.sample("y", dist.Normal(x, 0.1), obs=y_t)
            return x, None

        scan(step, jnp.full(9, numpyro.sample("speed", dist.Normal(0.3)) ** 2), y)

    speed = run(energy, {"y": np.full((4, 9), 1.5**2)}).posterior.speed
    assert z_score(speed > 0, softmax(stats.norm(0.3).logpdf([1.5, -1.5]))[0]) < 4


def test_two_modes_of_a_parameter_get_their_weights(z_score):
    def squared_drift(y):
        drift = numpyro.sample("drift", dist.Normal(1, 2))

        def step(x, y_t):
            x = numpyro.sample("x", dist.Normal(x + drift**2, 0.1))
            numpyro.sample("y", dist.Normal(x, 0.1), obs=y_t)
            return x, None

        scan(step, 0.0, y)

    t = np.arange(1.0, 21)
    data, grid = {"y": 2 * t + np.random.default_rng(0).normal(0, 0.1, 20)}, np.linspace(-2, 2, 8000)
    readings = stats.multivariate_normal(cov=0.01 * (np.minimum.outer(t, t) + np.eye(20)))
    log_density = stats.norm(1, 2).logpdf(grid) + readings.logpdf(data["y"] - grid[:, None] ** 2 * t)
    positive, idata = softmax(log_density) @ (grid > 0), run(squared_drift, data)
    assert idata.sample_stats["method"] == "transport"
    assert z_score(idata.posterior.drift > 0, positive) < 4
    assert evidence_error(idata, logsumexp(log_density) + np.log(grid[1] - grid[0])) < 4
    assert z_score(kernel_draws(squared_drift, data, move="pcn")["drift"] > 0, positive) < 4


def some_squared(y, squared):
    """Twelve autoregressions, of which some are read through their squares and so have two signs."""

    def step(x, y_t):
        x = numpyro.sample("x", dist.Normal(0.95 * x, 0.2))
        numpyro.sample("y", dist.Normal(jnp.where(squared, x**2, x), 0.2), obs=y_t)
        return x, None

    scan(step, numpyro.sample("x0", dist.Normal(0.3, 1.5).expand([12])), y)


def readings_of(count):
    squared = np.arange(12) < count
    return {
        "y": np.random.default_rng(0).normal(np.where(squared, 6, 2.5), 0.2, (10, 12)),
        "squared": squared,
    }


def test_signs_among_many_noise_terms_get_their_weights(z_score):
    data, transition = readings_of(2), stats.norm.pdf(GRID, 0.95 * GRID[:, None], 0.2)
    exact = [
        filter_on_grid(
            stats.norm.pdf(GRID, 0.3, 1.5), transition, stats.norm.pdf(y[:, None], GRID ** (1 + squared), 0.2)
        )
        for y, squared in zip(data["y"].T, data["squared"], strict=True)
    ]
    idata = run(some_squared, data)
    assert z_score(idata.posterior.x[:, :, -1, :2] > 0, [last @ (GRID > 0) for last, _ in exact[:2]]) < 4
    assert evidence_error(idata, sum(log_evidence for _, log_evidence in exact)) < 4


def test_too_many_modes_fail_a_named_method_and_the_default(monkeypatch):
    with pytest.warns(UserWarning, match="more modes than"):
        idata = run(some_squared, readings_of(12), method="transport")
    assert not idata.sample_stats["reliable"]
    monkeypatch.setattr("ppl_rom.samplers.particles.sampler._BUDGET", 1)  # so that the filters fail sooner
    with pytest.raises(ppl_rom.SamplingError, match="No method passed"):
        run(some_squared, readings_of(12), draws=50)


def robust_walk(y):
    def step(x, y_t):
        x = numpyro.sample("x", dist.StudentT(3, x, 0.03))
        numpyro.sample("y", dist.StudentT(3, x, 0.1), obs=y_t)
        return x, None

    scan(step, numpyro.sample("x0", dist.Normal()), y)


def test_a_jump_is_told_from_an_outlier_where_no_particle_reaches_either(z_score):
    y = np.random.default_rng(0).normal(0, 0.1, 12) + np.array([0, 0, 0, -6, 0, 0, 0, 0, 0, 6, 6, 6])
    transition, likelihoods = stats.t.pdf(GRID, 3, GRID[:, None], 0.03), stats.t.pdf(y[:, None], 3, GRID, 0.1)
    last, log_evidence = filter_on_grid(stats.norm.pdf(GRID), transition, likelihoods)
    idata = run(robust_walk, {"y": y})
    assert z_score(idata.posterior.x[:, :, -1], last @ GRID) < 4
    assert evidence_error(idata, log_evidence) < 4


def test_filters_notice_a_mode_that_the_search_missed(monkeypatch):
    def one_mode(*args, find=path.find_chain_modes):
        return find(*args)[0][:1], True

    def unsigned(y):
        def step(x, y_t):
            x = numpyro.sample("x", dist.Normal(x, 0.2))
            numpyro.sample("y", dist.Normal(x**2, 0.5), obs=y_t)
            return x, None

        scan(step, numpyro.sample("x0", dist.Normal(0.5, 2)), y)

    data = {"y": np.full(6, 4.0)}
    assert run(unsigned, data, method="transport", chains=1, draws=1).sample_stats["reliable"]
    monkeypatch.setattr(path, "find_chain_modes", one_mode)
    with pytest.warns(UserWarning, match="found a mode that the draws miss"):
        run(unsigned, data, method="transport")
    with pytest.warns(UserWarning, match="found a mode that the draws miss. ppl_rom.sample"):
        kernel_draws(unsigned, data)
