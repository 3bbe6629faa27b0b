"""A posterior that a failing simulator cuts off is refused. One that merely has an edge is not."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import ppl_rom

SD = np.sqrt(0.5)  # of the posterior in `cut_off`, were there no failures


def cut_off(limit, failure="nan", ruled_out=False):
    def model(y):
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("allowed", jnp.where(ruled_out & (x > limit), -jnp.inf, 0))
        numpyro.sample("y", dist.Normal(jnp.where(x > limit, float(failure), x)), obs=y)

    return ppl_rom.sample(model, {"y": 0.0}, progress=False)


@pytest.mark.parametrize("failure", ["nan", "inf"])
def test_failures_that_cut_off_a_tenth_of_the_posterior_are_refused(failure):
    with pytest.raises(ppl_rom.SamplingError, match="simulator fails") as raised:
        cut_off(1.28 * SD, failure)
    assert 0.03 < raised.value.idata["sample_stats"]["failed_solves"] < 0.25


def test_failures_far_out_are_harmless():
    assert abs(cut_off(4 * SD)["posterior"]["x"].mean()) < 4 * SD / np.sqrt(500)


def test_a_region_that_the_program_rules_out_is_no_failure():
    idata, exact = cut_off(0.0, ruled_out=True), stats.halfnorm(scale=SD)
    assert idata["sample_stats"]["failed_solves"] == 0
    assert abs(idata["posterior"]["x"].mean() + exact.mean()) < 4 * exact.std() / np.sqrt(500)


def test_the_edge_of_a_readings_support_is_no_failure():
    def model(y):
        numpyro.sample("y", dist.Uniform(0, numpyro.sample("top", dist.LogNormal())), obs=y)

    idata = ppl_rom.sample(model, {"y": np.array([1.0, 2.0, 3.0])}, progress=False)
    assert idata["sample_stats"]["failed_solves"] == 0


def test_failures_between_two_modes_cut_nothing_off():
    def model(y):
        numpyro.sample("y", dist.Normal(jnp.sqrt(numpyro.sample("x", dist.Normal()) ** 2 - 1), 0.03), obs=y)

    assert ppl_rom.sample(model, {"y": 0.4}, progress=False)["sample_stats"]["failed_solves"] > 0


def test_a_solver_that_goes_unstable_within_the_posterior_is_refused():
    def heat(y):
        number = numpyro.sample("number", dist.Uniform(0.1, 0.8))  # explicit steps are stable up to 0.5

        def step(_, u):
            return u + number * jnp.diff(jnp.pad(u, 1), 2)

        end = jax.lax.fori_loop(0, 400, step, jnp.sin(np.pi * np.arange(1, 21) / 21))
        numpyro.sample("y", dist.Normal(end[10], 0.004), obs=y)

    with pytest.raises(ppl_rom.SamplingError, match="simulator fails"):
        ppl_rom.sample(heat, {"y": 0.011}, progress=False)  # what the stable limit gives
    ppl_rom.sample(heat, {"y": 0.1}, progress=False)


def test_particle_filters_whose_paths_die_at_an_edge_warn():
    def model(y):
        def step(x, y_t):
            x = numpyro.sample("x", dist.Normal(jnp.sqrt(x), 0.3))
            numpyro.sample("y", dist.Normal(x, 0.3), obs=y_t)
            return x, None

        scan(step, 1.0, y)

    with pytest.warns(UserWarning, match="simulator fails"):
        ppl_rom.sample(model, {"y": np.zeros(5)}, method="smc", draws=100, progress=False)
