"""The default method: it keeps every mode, moves on where a check fails, and refuses what it can't trust."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import logsumexp

import ppl_rom
from ppl_rom import device
from ppl_rom.samplers import auto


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


def test_a_huge_constant_in_the_density_only_shifts_the_evidence_on_an_accelerator(monkeypatch):
    def model(constant):
        x = numpyro.sample("x", dist.Normal(0.3, 1).expand([2]))
        numpyro.sample("y", dist.Normal(x**2, 0.2), obs=np.full(2, 1.5))
        numpyro.factor("constant", constant)

    monkeypatch.setenv(device.FORCE, "1")
    plain, shifted = (run(model, {"constant": constant}).sample_stats for constant in (0.0, -(2.0**25)))
    assert abs(shifted.log_marginal_likelihood + 2.0**25 - plain.log_marginal_likelihood) < 0.01


def level(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal()), 1), obs=y)


def failing_where(test, sampler):
    def doubtful(job):
        draws = sampler(job)
        if test(job.experiment.data["y"]):
            draws.fail("a planted doubt")
        return draws

    return doubtful


def test_only_the_experiments_that_fail_move_on(monkeypatch, z_score):
    monkeypatch.setitem(auto.SAMPLERS, "smc", failing_where(lambda y: y > 0, auto.SAMPLERS["smc"]))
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
