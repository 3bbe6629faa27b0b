import logging

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan

import ppl_rom
from ppl_rom.models import linear_gaussian, lorenz


def sample(model, data, **options):
    return ppl_rom.sample(model, data, method="transport", progress=False, **options)


def test_the_map_is_exact_for_linear_gaussian_experiments_of_unequal_length(precision, misfit):
    system = linear_gaussian.random_system(4, 2, noise=0.01, correlation=0.5)  # far sharper than the prior
    y = system.simulate(experiments=2, length=60).y.values
    records = [{"y": y[0]}, {"y": y[1, :35]}]
    idata = sample(system.model, records)
    assert idata.sample_stats["variance_diagnostic"].max() < (1e-7 if precision == "float32" else 1e-20)
    for index, record in enumerate(records):
        exact, x = system.kalman(record["y"]), idata.posterior["x"][:, :, index, : len(record["y"])]
        evidence = float(idata.sample_stats["log_marginal_likelihood"][index])
        assert evidence == pytest.approx(exact.log_evidence, rel=1e-5 if precision == "float32" else 1e-10)
        assert misfit(x, exact.smoothed_mean, np.sqrt(np.einsum("tii->ti", exact.smoothed_cov))) < 5


def test_counts_match_a_grid(counts, misfit, monkeypatch):
    monkeypatch.setattr("ppl_rom.samplers.path.POOR_DIAGNOSTIC", 0)  # The affine map is tried too, and loses.
    idata = sample(counts.model, {"y": counts.y}, draws=2000)
    stats = idata.sample_stats
    assert stats["variance_diagnostic"] < 0.03  # 0.27 without the polynomial terms
    assert (
        abs(stats["log_marginal_likelihood"] - counts.log_evidence) < 4 * stats["log_marginal_likelihood_se"]
    )
    assert misfit(idata.posterior["x"], *counts.smoothed) < 4.5


def test_unknown_variances_match_a_grid(level, misfit):
    idata = sample(level.model, {"y": level.y}, draws=2000)
    posterior, stats = idata.posterior, idata.sample_stats
    assert stats["acceptance_rate"] > 0.7
    assert (
        abs(stats["log_marginal_likelihood"] - level.log_evidence) < 4 * stats["log_marginal_likelihood_se"]
    )
    assert misfit(posterior["noise"], *level.noise) < 4
    assert misfit(posterior["drift"], *level.drift) < 4
    assert misfit(posterior["x"][..., -1], *level.last) < 4
    walk = posterior["x0"].values[..., None] + posterior["drift"].values[..., None] * posterior[
        "shocks"
    ].values.cumsum(-1)
    np.testing.assert_allclose(posterior["x"], walk, atol=0.01)


def test_a_long_chaotic_path_keeps_its_precision_in_float32():
    problem = lorenz.lorenz63()
    records = problem.simulate(seed=7, length=3000)  # 27 Lyapunov times: open-loop errors would grow by 5e11
    idata = sample(problem.model, records, draws=50)
    assert idata.sample_stats["variance_diagnostic"] < 0.01
    x = idata.posterior["x"]
    assert np.sqrt(((x.mean(["chain", "draw"]) - records.x) ** 2).mean()) < 0.6
    shocks = (
        x.values[..., 1:, :] - x.values[..., :-1, :] - problem.dt * problem.tendency(x.values[..., :-1, :])
    )
    assert shocks.var() == pytest.approx(lorenz.PROCESS_VARIANCE, rel=0.1)


def without_noise(y):
    scan(lambda x, y: (x, numpyro.sample("y", dist.Normal(x), obs=y)), numpyro.sample("x", dist.Normal()), y)


def without_derivatives(y):
    def step(x, y):
        x = numpyro.sample("x", dist.Normal(jax.pure_callback(np.sin, x, x, vmap_method="expand_dims")))
        return x, numpyro.sample("y", dist.Normal(x), obs=y)

    scan(step, jnp.zeros(()), y)


@pytest.mark.parametrize(("model", "reason"), [(without_noise, "no noise"), (without_derivatives, "forward")])
def test_other_programs_are_left_to_the_flat_fit(model, reason, caplog):
    with caplog.at_level(logging.INFO, "ppl_rom"):
        sample(model, {"y": np.ones(4)}, draws=50, warmup=20)
    assert "not as a path" in caplog.text and reason in caplog.text
