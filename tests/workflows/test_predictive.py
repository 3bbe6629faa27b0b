"""Predictive draws and leave-one-out, against the closed forms of linear-Gaussian models."""

from copy import deepcopy
from functools import partial

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro.contrib.control_flow import scan
from scipy import stats

import ppl_rom
from ppl_rom.workflows.predictive import posterior_predictive

STEPS, NOISE, DRAWS = 6, 1.5, 1000
Y = 1 + NOISE * np.random.default_rng(1).normal(size=(2, STEPS, 2))
Y[0, 2] = Y[1, 0, 1] = Y[1, 4:] = np.nan
DATA = xr.Dataset({"y": (("experiment", "time", "sensor"), Y, {"units": "K"})}, {"sensor": ["a", "b"]})
GAIN = np.repeat(0.9 ** np.arange(STEPS), 2)
PRIOR = np.outer(GAIN, GAIN) + NOISE**2 * np.eye(2 * STEPS)  # the covariance of one experiment's readings


def decay(y):
    def step(x, y_t):
        numpyro.sample("y", dist.Normal(x, NOISE), obs=y_t)  # two readings of one number
        return 0.9 * x, None

    scan(step, numpyro.sample("start", dist.Normal()), y)


@pytest.fixture(scope="module")
def idata():
    options = {"draws": DRAWS, "prior_draws": 4 * DRAWS, "lengths": [STEPS, 4], "progress": False}
    return ppl_rom.sample(decay, DATA, **options)


def assert_gaussian(draws, mean, covariance):
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws.reshape(-1, len(mean)) - mean).T)
    error = white.shape[1] ** -0.5
    assert np.abs(white.mean(axis=1)).max() < 4 * error
    assert np.abs(np.cov(white) - np.eye(len(mean))).max() < 4 * 2**0.5 * error


def test_predictions_have_the_exact_joint_law_at_missing_points_too(idata):
    result = posterior_predictive(decay, idata)
    y = result.posterior_predictive.y
    assert y.dims == ("chain", "draw", "experiment", "time", "sensor") and y.attrs["units"] == "K"
    assert y.sensor.values.tolist() == ["a", "b"] and np.isnan(y[:, :, 1, 4:]).all()
    assert not hasattr(idata, "posterior_predictive")
    for experiment, length in enumerate([STEPS, 4]):
        readings, gain = Y[experiment, :length].ravel(), GAIN[: 2 * length]
        seen = ~np.isnan(readings)
        variance = 1 / (1 + gain[seen] @ gain[seen] / NOISE**2)
        mean = variance * gain[seen] @ readings[seen] / NOISE**2
        covariance = variance * np.outer(gain, gain) + NOISE**2 * np.eye(len(gain))
        assert_gaussian(y.values[:, :, experiment, :length], mean * gain, covariance)
    assert abs(np.corrcoef(y[:, :, 0, 0, 0].values.ravel(), y[:, :, 1, 0, 0].values.ravel())[0, 1]) < 0.07


def test_prior_predictions_and_seeds(idata):
    first, again, other = (
        posterior_predictive(decay, idata, source="prior", seed=seed).prior_predictive.y for seed in (1, 1, 2)
    )
    assert_gaussian(first.values[:, :, 0], np.zeros(2 * STEPS), PRIOR)
    assert first.equals(again) and not first.equals(other)


def test_arviz_plots_them(idata):
    result = posterior_predictive(decay, idata.isel(draw=slice(30)))
    (az.plot_ppc if az.__version__.startswith("0.") else az.plot_ppc_dist)(result)
    lines = [line for line in plt.gcf().axes[0].lines if np.isfinite(line.get_ydata()).any()]
    assert len(lines) > 30
    plt.close("all")


def test_leave_one_out_matches_the_closed_form(idata):
    expected = []
    for readings in Y.reshape(2, -1):
        seen = ~np.isnan(readings)
        precision = np.linalg.inv(PRIOR[seen][:, seen])
        sd = np.diag(precision) ** -0.5
        expected += list(stats.norm.logpdf(sd**2 * (precision @ readings[seen]), 0, sd))
    loo = az.loo(idata, pointwise=True)
    found = loo.loo_i if az.__version__.startswith("0.") else loo.elpd_i
    weights = np.exp(-idata.log_likelihood.y)
    error = weights.std(["chain", "draw"]) / weights.mean(["chain", "draw"]) / (4 * DRAWS) ** 0.5
    assert (np.abs(found.values - expected) < 4 * error).all()


def test_counts_that_feed_back_are_simulated_forward():
    def births(y):
        rate = numpyro.sample("rate", dist.Uniform(0.999, 1.001))

        def step(last, y_t):
            return numpyro.sample("y", dist.Poisson(rate * last), obs=y_t), None

        scan(step, 20.0, y)

    idata = ppl_rom.sample(births, {"y": np.array([30.0, 30.0, 30.0])}, progress=False)
    y = posterior_predictive(births, idata).posterior_predictive.y
    np.testing.assert_array_equal(y, y.round())
    np.testing.assert_allclose(y.mean(["chain", "draw"]), 20, atol=4 * (60 / 1000) ** 0.5)
    np.testing.assert_allclose(y.var(["chain", "draw"]), [20, 40, 60], rtol=4 * (2 / 1000) ** 0.5)


def test_a_program_or_data_that_was_not_sampled_is_refused():
    def sensor(y, response=lambda x: x):
        def step(x, y_t):
            numpyro.sample("y", dist.Normal(response(x), 0.1), obs=y_t)
            return 0.5 * x, None

        numpyro.factor("tilt", -3.0)
        scan(step, numpyro.sample("start", dist.Normal()), y)

    def tenfold(x):
        return 10 * x

    y = np.array([8.0, 4.0, np.nan, 1.0])
    idata = ppl_rom.sample(sensor, {"y": y, "response": tenfold}, progress=False)
    bound = partial(sensor, response=tenfold)
    found = posterior_predictive(bound, idata.isel(draw=slice(5, None))).posterior_predictive.y
    np.testing.assert_allclose(found.mean(["chain", "draw"]), [8, 4, 2, 1], atol=0.02)
    strayed = deepcopy(idata)
    strayed.posterior["start"].values[-1, -20:] += 0.1  # a few of the draws, as under chaos
    for model, results in [(sensor, idata), (bound, idata.isel(time=slice(1, None))), (bound, strayed)]:
        with pytest.raises(ValueError, match="they were sampled with"):
            posterior_predictive(model, results)


def test_bad_input(idata):
    with pytest.raises(ValueError, match="among the observed sites"):
        posterior_predictive(decay, idata, var_names="start")
    with pytest.raises(ValueError, match="must be 'posterior' or 'prior'"):
        posterior_predictive(decay, idata, source="mean")
    with pytest.raises(ValueError, match="samples 'more'"):
        posterior_predictive(lambda y: (numpyro.sample("more", dist.Normal()), decay(y)), idata)


def test_float32_data_is_replayed_in_the_precision_that_it_was_sampled_in(x64):
    def model(y):
        rate = numpyro.sample("rate", dist.Uniform())

        def step(x, y_t):
            numpyro.sample("y", dist.Normal(x, 1e-3), obs=y_t)
            return rate * x, None

        scan(step, y[0], y)

    y = np.float32([1, 0.5, 0.25])
    idata = ppl_rom.sample(model, {"y": y}, progress=False)
    predicted = ppl_rom.posterior_predictive(model, idata)["posterior_predictive"]["y"]
    np.testing.assert_allclose(predicted.mean(["chain", "draw"]), y, atol=1e-3)
