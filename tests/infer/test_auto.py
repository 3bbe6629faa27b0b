"""The default method: it keeps every mode, moves on where a check fails, and refuses what it can't trust."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats
from scipy.special import logsumexp

import ppl_rom
from ppl_rom.infer import auto


def run(model, data=None, **options):
    return ppl_rom.sample(model, data, progress=False, **options)


def test_a_mode_with_a_small_basin_is_kept(z_score):
    def model():
        x = numpyro.sample("x", dist.Normal().expand([3]))
        bumps = dist.Normal(jnp.array([-0.3, 2.2]), 0.02).log_prob(x[0]) + jnp.array([0.0, 2.0])
        numpyro.factor("bumps", jnp.logaddexp(*bumps) + dist.Normal(0.5, 0.01).log_prob(x[1:]).sum())

    masses = stats.norm(0, np.hypot(1, 0.02)).pdf([-0.3, 2.2]) * np.exp([0, 2])
    for seed in range(5):
        assert z_score(run(model, seed=seed).posterior.x[..., 0] > 1, masses[1] / masses.sum()) < 4


def test_thirty_two_modes_get_their_weights():
    def model(y):
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("x", dist.Normal(0.3, 1).expand([5])) ** 2, 0.2), obs=y
        )

    grid = np.linspace(-4, 4, 8000)
    log_density = stats.norm(0.3).logpdf(grid) + stats.norm(grid**2, 0.2).logpdf(1.5)
    idata = run(model, {"y": np.full(5, 1.5)})
    positive = np.exp(logsumexp(log_density[grid > 0]) - logsumexp(log_density))
    np.testing.assert_allclose((idata.posterior.x > 0).mean(("chain", "draw")), positive, atol=0.05)
    exact, found = 5 * (logsumexp(log_density) + np.log(grid[1] - grid[0])), idata.sample_stats
    assert abs(found.log_marginal_likelihood - exact) < 5 * found.log_marginal_likelihood_se


def test_a_sign_that_the_path_map_cannot_see_is_found_by_filters():
    def model(y):
        loading = numpyro.sample("loading", dist.Normal())

        def step(x, y_t):
            x = numpyro.sample("x", dist.Normal(x / 2, 1))
            numpyro.sample("y", dist.Normal(loading * x, 0.5), obs=y_t)
            return x, None

        scan(step, 0.0, y)

    idata = run(model, {"y": 1.5 * np.random.default_rng(0).normal(size=20)})
    assert abs((idata.posterior.loading > 0).mean() - 0.5) < 2 / np.sqrt(idata.sample_stats.ess)


def test_a_frequency_is_not_left_at_a_side_lobe():
    def model(y, t):
        frequency = numpyro.sample("frequency", dist.Uniform(0.1, 3))

        def step(x, row):
            x = numpyro.sample("x", dist.Normal(x / 2, 0.1))
            numpyro.sample("y", dist.Normal(x + jnp.sin(frequency * row[1]), 0.5), obs=row[0])
            return x, None

        scan(step, 0.0, (y, t))

    t = np.arange(60.0)
    found = run(model, {"y": np.sin(0.7 * t) + np.random.default_rng(0).normal(0, 0.5, 60), "t": t}).posterior
    assert abs(found.frequency.mean() - 0.7) < 4 * found.frequency.std() < 0.02


def level(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal()), 1), obs=y)


def failing_where(test, sampler):
    def doubtful(job):
        draws = sampler(job)
        draws.doubts += ["a planted doubt"] * bool(test(job.experiment.data["y"]))
        return draws

    return doubtful


def test_only_the_experiments_that_fail_move_on(monkeypatch, z_score):
    monkeypatch.setattr(auto, "sample_smc", failing_where(lambda y: y > 0, auto.sample_smc))
    idata = run(level, [{"y": -2.0}, {"y": 2.0}], draws=100, warmup=50)
    assert idata.sample_stats["method"].values.tolist() == ["smc", "nuts"]
    assert z_score(idata.posterior.x, [-1, 1]) < 4


@pytest.mark.usefixtures("x64")
def test_when_no_method_passes_the_error_carries_the_draws():
    def chaotic(y):
        x = numpyro.sample("start", dist.Uniform().expand([3]))
        for _ in range(14):
            x = 4 * x * (1 - x)
        numpyro.sample("y", dist.Normal(x, 1e-3), obs=y)

    with pytest.raises(ppl_rom.SamplingError, match=r"No method passed.*Try more") as raised:
        run(chaotic, {"y": np.full(3, 0.3)}, draws=50)
    assert raised.value.idata.posterior.start.shape == (4, 50, 3)
    assert raised.value.failed == [0]


def squared_drift(y):
    """Two modes in a parameter, mirrored about zero and not about its prior's centre."""
    drift = numpyro.sample("drift", dist.Normal(0.3, 2))

    def step(x, y_t):
        x = numpyro.sample("x", dist.Normal(x / 2 + drift**2, 0.1))
        numpyro.sample("y", dist.Normal(x, 0.1), obs=y_t[0])
        return x, None

    scan(step, 5.0, y)


def unsigned_walk(y):
    """Eight modes in the path, under readings so precise that bootstrap filters lose the track."""

    def step(x, y_t):
        x = numpyro.sample("x", dist.Normal(x, 0.1).to_event(1))
        numpyro.sample("y", dist.Normal(jnp.abs(x), 0.02).to_event(1), obs=y_t)
        return x, None

    scan(step, numpyro.sample("x0", dist.Normal(0.5, 5).expand([3]).to_event(1)), y)


@pytest.mark.parametrize("model", [squared_drift, unsigned_walk])
def test_a_path_map_on_one_of_several_modes_is_not_accepted(model, monkeypatch):
    monkeypatch.setattr(auto, "_ladder", lambda *_: ([("transport", 1)], "only this rung is under test"))
    y = 5 + 0.05 * np.random.default_rng(0).normal(size=(30, 3))
    with pytest.raises(ppl_rom.SamplingError, match="found a mode that the map misses"):
        run(model, {"y": y})
