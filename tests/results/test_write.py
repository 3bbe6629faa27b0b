"""The layout of what `sample` returns, and that ArviZ can use it."""

import arviz as az
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import stats

import ppl_rom

Y = np.random.default_rng(0).normal(size=(2, 4, 2))
Y[0, 1, 0] = Y[1, 3] = np.nan
DAYS = pd.date_range("2020-01-01", periods=4)
RECORDS = xr.Dataset(
    {
        "y": (("experiment", "time", "sensor"), Y, {"units": "K", "checked": True}),
        "gain": ("experiment", [1.0, 2.0]),
    },
    {"experiment": ["a", "b"], "time": DAYS, "sensor": ["north", "south"], "height": ("sensor", [2.0, 9.0])},
)


def decay(y, gain=1.0):
    start = numpyro.sample("start", dist.Normal().expand([2]).to_event(1))

    def step(x, y_t):
        x = numpyro.deterministic("x", 0.8 * x)
        numpyro.sample("reading", dist.Normal(gain * x, 2.0), obs=y_t)
        return x, x

    numpyro.deterministic("track", jnp.vstack([start, scan(step, start, y)[1]]))


@pytest.fixture(scope="module", params=["smc", "nuts", "sis"])
def idata(request):
    labels = {"dims": {"x": ["sensor"], "track": ["sensor"]}, "attrs": {"x": {"units": "K"}}}
    options = {"draws": 100, "warmup": 100, "chains": 2, "prior_draws": 7, "progress": False}
    return ppl_rom.sample(decay, RECORDS, method=request.param, **labels, **options)


def test_dims_coordinates_and_roles(idata):
    posterior = idata.posterior
    assert posterior.x.dims == ("chain", "draw", "experiment", "time", "sensor")
    assert posterior.track.dims[3] == "path_time"
    assert pd.DatetimeIndex(posterior.path_time.values).equals(pd.date_range("2019-12-31", periods=5))
    assert ppl_rom.build_rom(idata, var_names="x", rank=1).basis.height.values.tolist() == [2, 9]
    assert posterior.x.attrs == {"units": "K", "time_dim": "time", "role": "deterministic"}
    assert posterior.start.attrs["role"] == "parameter"
    assert idata.prior.x.shape == (1, 7, 2, 4, 2)
    assert idata.constant_data.gain.values.tolist() == [1, 2]
    np.testing.assert_array_equal(idata.observed_data.reading, Y)
    assert hasattr(idata, "particles") == (posterior.attrs["method"] == "sis")
    if posterior.attrs["method"] == "nuts":
        assert idata.sample_stats.diverging.dims == ("chain", "draw")
        assert idata.sample_stats.diverging_by_experiment.shape == (2, 100, 2)


def test_log_likelihood_has_the_observed_points_alone(idata):
    mean = idata.posterior.x.values * np.array([1, 2])[:, None, None]
    expected = stats.norm(mean, 2).logpdf(Y)
    np.testing.assert_allclose(idata.log_likelihood.reading, expected[..., ~np.isnan(Y)], rtol=1e-5)
    np.testing.assert_allclose(
        idata.sample_stats.total_log_likelihood, np.nansum(expected, (3, 4)), rtol=1e-5
    )


def test_arviz_and_netcdf(idata, tmp_path):
    assert len(az.summary(idata, var_names=["start", "x"])) == 2 * (2 + 8)
    assert np.isfinite(az.loo(idata).se)
    idata.to_netcdf(str(tmp_path / "draws.nc"))
    loaded = az.from_netcdf(str(tmp_path / "draws.nc"))
    for group in ("posterior", "sample_stats", "observed_data", "constant_data", "log_likelihood", "prior"):
        for name, variable in idata[group].data_vars.items():
            xr.testing.assert_identical(loaded[group][name], variable)
    if idata.posterior.attrs["method"] == "nuts":  # the layout with the most in it
        az.plot_trace(idata, var_names=["start"])
        az.plot_pair(idata, var_names=["start"], coords={"start_dim_0": [0]})
        assert len(plt.get_fignums()) == 2
        plt.close("all")


def test_the_scan_axis_is_time_whatever_the_data_calls_it():
    one = RECORDS.isel(experiment=0).rename(time="day")
    one["x"] = (("day", "cell"), np.zeros((4, 2)), {"units": "m"})  # lends its labels to the site
    x = ppl_rom.sample(decay, one, draws=10, progress=False).posterior.x
    assert x.dims == ("chain", "draw", "time", "cell")
    assert x.attrs["units"] == "m"
    np.testing.assert_array_equal(x.time, DAYS)


def test_experiments_on_their_own_clocks_keep_their_times():
    late = RECORDS.isel(experiment=1, time=slice(1, None))
    idata = ppl_rom.sample(decay, [RECORDS.isel(experiment=0), late], draws=10, progress=False)
    posterior = idata.posterior
    assert posterior.experiment.values.tolist() == ["a", "b"]
    np.testing.assert_array_equal(idata.constant_data.step_times[1, :3], DAYS[1:])
    assert np.isfinite(posterior.track[0, 0, 1, :, 0]).values.tolist() == [True] * 4 + [False]


def test_scoped_sites_can_be_stored():
    idata = ppl_rom.sample(handlers.scope(decay, "cell"), {"y": Y[0]}, draws=10, progress=False)
    assert set(idata.posterior.data_vars) == {"cell.start", "cell.x", "cell.track"}


def test_a_longer_axis_is_labelled_by_what_the_steps_observe():
    def observes_first(y):
        def step(x, y_t):
            numpyro.sample("y", dist.Normal(x), obs=y_t)
            return x / 2, x / 2

        start = numpyro.sample("start", dist.Normal())
        numpyro.deterministic("x", jnp.append(start, scan(step, start, y)[1]))

    data = xr.Dataset({"y": ("time", [1.0, 2.0, 3.0])}, {"time": [2000, 2001, 2002]})
    idata = ppl_rom.sample(observes_first, data, draws=10, progress=False)
    assert idata.posterior.path_time.values.tolist() == [2000, 2001, 2002, 2003]
    for part, years in [(slice(-1), [2000, 2001]), (slice(1, None), [2001, 2002])]:
        idata = ppl_rom.sample(
            lambda y, part=part: observes_first(y[part]), data[["y"]], draws=10, progress=False
        )
        assert idata.observed_data.time.values.tolist() == years
