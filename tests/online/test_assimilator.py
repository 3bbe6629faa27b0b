import logging

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

from ppl_rom import Assimilator, build_rom
from ppl_rom.models import linear_gaussian, lorenz

SYSTEM = linear_gaussian.random_system(correlation=0.6)
RECORDS = SYSTEM.simulate().isel(experiment=0).assign_coords(time=pd.date_range("2020-01-01", periods=20))


def moments(idata, name="x"):
    draws = idata.posterior[name].values[0].astype(float)
    return draws.mean(axis=0), draws.std(axis=0)


def followed(model, data, **options):
    online = Assimilator(model, **options)
    online.extend(data)
    return online


def test_order_one_is_the_kalman_filter_and_smoother(precision):
    online, exact = followed(SYSTEM.model, RECORDS), SYSTEM.kalman(RECORDS.y)
    tolerance = 1e-5 if precision == "float32" else 1e-10
    assert online.log_evidence == pytest.approx(exact.log_evidence, rel=tolerance)
    smoothed = online.smoothed()
    for (mean, sd), expected, cov in (
        (moments(online.filtered(history=True)), exact.filtered_mean, exact.filtered_cov),
        (moments(smoothed), exact.smoothed_mean, exact.smoothed_cov),
        (moments(smoothed, "x0"), exact.x0_mean, exact.x0_cov),
    ):
        np.testing.assert_allclose(mean, expected, atol=tolerance)
        np.testing.assert_allclose(sd**2, np.einsum("...ii->...i", cov), rtol=tolerance)


def test_the_nile_matches_statsmodels(x64, shared_data):
    def model(y):
        def step(level, y_t):
            numpyro.sample("y", dist.Normal(numpyro.deterministic("x", level), 15099**0.5), obs=y_t)
            return numpyro.sample("next", dist.Normal(level, 1469.1**0.5)), None

        scan(step, numpyro.sample("first", dist.Normal(0, 1e7**0.5)), y)

    exact = pd.read_csv(shared_data / "series" / "nile_kalman_statsmodels.csv")
    online = followed(model, {"y": pd.read_csv(shared_data / "series" / "nile.csv").volume.values})
    assert online.log_evidence == pytest.approx(-641.5855784594153, rel=1e-10)
    for name, idata in (("filtered", online.filtered(history=True)), ("smoothed", online.smoothed())):
        mean, sd = moments(idata)
        np.testing.assert_allclose([mean, sd**2], exact[[f"{name}_mean", f"{name}_var"]].T, rtol=1e-8)


def test_online_equals_batch_across_a_save_and_compiles_nothing_on_the_way(tmp_path, caplog):
    batch, online = followed(SYSTEM.model, RECORDS), followed(SYSTEM.model, RECORDS.isel(time=slice(7)))
    online.smoothed(), online.filtered(), online.forecast(2)
    online.save(tmp_path / "state.nc")
    online = Assimilator.load(tmp_path / "state.nc", SYSTEM.model)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for t in range(7, 20):
            online.update(RECORDS.isel(time=t))
        paths, latest, ahead = online.smoothed(), online.filtered(), online.forecast(5)
    assert "Compiling" not in caplog.text
    assert (online.steps, online.log_evidence) == (20, batch.log_evidence)
    assert paths.posterior.identical(batch.smoothed().posterior)
    assert paths.posterior["x"].dims == ("chain", "draw", "time", "state")
    np.testing.assert_allclose(paths.observed_data["y"], RECORDS.y, rtol=1e-6)
    assert list(latest.posterior.data_vars) == ["x"]
    assert latest.posterior["time"] == RECORDS.time[-1]
    assert ahead.posterior["time"][-1] == np.datetime64("2020-01-25")
    assert build_rom(paths, rank=2).rank == 2


def test_a_file_for_another_model_is_refused(tmp_path):
    followed(SYSTEM.model, RECORDS).save(tmp_path / "state.nc")
    with pytest.raises(ValueError, match="another model"):
        Assimilator.load(tmp_path / "state.nc", linear_gaussian.random_system(correlation=0.6, noise=1).model)


def test_refused_data_changes_nothing(counts):
    online = followed(counts.model, {"y": counts.y[:5]}, order=3)
    for call, data, message in (
        (online.update, {"y": np.inf}, "infinite"),
        (online.update, {"y": [1.0, 2.0]}, "shape"),
        (online.update, {"z": 1.0}, "unknown"),
        (online.update, {"y": "many"}, "real numbers"),
        (online.extend, {"y": [1.0, 2.0, -1.0]}, "step 7 was refused"),
    ):
        with pytest.raises(ValueError, match=message):
            call(data)
    for reading in counts.y[5:]:
        online.update() if np.isnan(reading) else online.update(y=reading)
    assert (online.steps, online.log_evidence) == (
        20,
        followed(counts.model, {"y": counts.y}, order=3).log_evidence,
    )


def test_higher_orders_follow_a_skewed_filter(counts):
    online = followed(counts.model, {"y": counts.y}, order=3)
    assert online.log_evidence == pytest.approx(counts.log_evidence, abs=0.02)
    # Order 1 is off by 0.2.
    np.testing.assert_allclose(moments(online.filtered(8000, history=True)), counts.filtered, atol=0.015)
    np.testing.assert_allclose(moments(online.smoothed(8000)), counts.smoothed, atol=0.015)


def test_unknown_variances_are_learnt_online(level, tmp_path):
    followed(level.model, {"y": level.y[:30]}).save(tmp_path / "state.nc")
    online = Assimilator.load(tmp_path / "state.nc", level.model)
    online.extend(y=level.y[30:])
    assert online.log_evidence == pytest.approx(level.log_evidence, abs=0.3)
    parameters, paths = online.parameters(), online.smoothed()
    assert set(parameters.posterior.data_vars) == {"noise", "drift"}
    for found, (mean, sd) in (
        (moments(parameters, "noise"), level.noise),
        (moments(parameters, "drift"), level.drift),
        (np.ravel(moments(online.filtered())), level.last),
        (np.array(moments(paths))[:, -1], level.last),
    ):
        np.testing.assert_allclose(found, (mean, sd), atol=0.2 * sd)
    assert paths.posterior["shocks"].shape == paths.posterior["x"].shape == (1, 1000, 80)
    assert online.filtered(history=True).posterior["drift"].dims == ("chain", "draw", "time")


def test_a_forecast_takes_inputs_and_draws_the_noise_from_its_prior():
    def model(y, push, gain):
        def step(carry, inputs):
            speed = numpyro.sample("speed", dist.Laplace(gain * inputs[1], 0.5))
            position = numpyro.deterministic("position", carry[0] + carry[1])
            numpyro.sample("y", dist.Normal(position, 0.1), obs=inputs[0])
            return (position, speed), None

        scan(step, (0.0, 0.0), (y, push))

    online = Assimilator(model, {"gain": 2.0})
    online.update(y=0, push=1)
    online.update(y=2.1, push=0.5)
    with pytest.raises(ValueError, match=r"\['push'\] is unknown or left out"):
        online.forecast(3)
    with pytest.raises(ValueError, match="refused"):
        online.update(push=np.nan)
    with pytest.raises(ValueError, match="'gain' doesn't match the constants"):
        online.forecast(3, {"push": [1, -1, 3], "gain": [5.0, 5.0, 5.0]})
    ahead = online.forecast(3, {"push": [1, -1, 3]}, draws=4000).posterior
    shocks = ahead["speed"].values[0] - [2, -2, 6]
    assert stats.kstest(shocks.ravel(), stats.laplace(0, 0.5).cdf).pvalue > 0.01
    np.testing.assert_allclose(np.diff(ahead["position"][0]), ahead["speed"][0, :, :2], atol=1e-5)


def test_a_sharp_laplace_reading_is_found_despite_its_lack_of_curvature():
    online = Assimilator(lambda y: walk(y, reading=lambda x: dist.Laplace(x, 0.02)))
    assert online.update(y=2.0) == pytest.approx(stats.norm.logpdf(2), abs=0.1)
    np.testing.assert_allclose(np.ravel(moments(online.filtered())), (2, 0.02 * 2**0.5), atol=0.005)


def test_lazy_updates_are_exact_at_the_rank_of_the_data_and_not_below():
    system = linear_gaussian.random_system(8, 2)
    y = system.simulate().y[0].values
    errors = [
        abs(followed(system.model, {"y": y}, data_rank=n).log_evidence - system.kalman(y).log_evidence)
        for n in (2, 1)
    ]
    assert errors[0] < 1e-4 < 0.1 < errors[1]


@pytest.mark.parametrize(
    "options", [{"rank": 1}, {"sparsity": np.eye(6, dtype=bool)}], ids=["lazy", "sparse"]
)
def test_lazy_and_sparse_maps_find_the_one_skewed_component(counts, options):
    def model(y):
        def step(x, y_t):
            x = numpyro.sample(
                "x", dist.Normal(0.6 * x + 0.3 * jnp.sin(x) * (jnp.arange(6) == 4), 0.6).to_event(1)
            )
            numpyro.sample("y", dist.Poisson(jnp.exp(x[4])), obs=y_t)
            return x, None

        scan(step, numpyro.sample("x0", dist.Normal().expand([6]).to_event(1)), y)

    online = followed(model, {"y": counts.y}, order=3, **options)
    assert online.log_evidence == pytest.approx(counts.log_evidence, abs=0.03)
    np.testing.assert_allclose(np.array(moments(online.smoothed(8000)))[..., 4], counts.smoothed, atol=0.02)


def test_a_dataset_gives_its_own_constants():
    problem = lorenz.lorenz96(size=8)
    records = problem.simulate(length=200)
    online = followed(problem.model, records.isel(time=slice(100)))
    with pytest.raises(ValueError, match="doesn't match the constants"):
        online.extend(records.isel(time=slice(100, None)).assign(guess=records.guess + 1))
    with pytest.raises(ValueError, match="Times must increase"):
        online.extend(records)
    online.extend(records.isel(time=slice(100, None)))
    assert np.sqrt(((moments(online.smoothed())[0] - records.x) ** 2).mean()) < 0.7


def walk(y, first=lambda y: 0.0, inputs=lambda y: 0 * y, reading=dist.Normal):
    def step(x, row):
        x = numpyro.sample("x", dist.Normal(x + row[1]))
        return x, numpyro.sample("y", reading(x), obs=row[0])

    scan(step, first(y), (y, inputs(y)))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda y: walk(y, first=lambda y: y[0]), "in another way"),
        (lambda y: walk(y, inputs=lambda y: jnp.arange(len(y)) >= 5000), "their place"),
        (lambda y: walk(y, inputs=lambda y: y * (jnp.arange(len(y)) >= 10)), "their place"),
        (lambda y: walk(y, inputs=lambda y: y - y.mean()), "other steps"),
        (lambda y: walk(y[1:]), "runs for 1008"),
        (lambda y: numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal())), obs=y), "scan"),
    ],
)
def test_programs_that_would_be_followed_wrongly_are_refused(model, message):
    with pytest.raises(ValueError, match=message):
        Assimilator(model).update(y=1.0)


def test_the_maps_refuse_bounded_readings():
    online = Assimilator(lambda y: walk(y, reading=lambda x: dist.Uniform(x - 1, x + 1)), method="transport")
    with pytest.raises(ValueError, match="method='smc'"):
        online.update(y=1.0)


def test_a_scale_in_the_carry_and_a_constant_that_varies_are_refused():
    def carried(y, gain=1.0):
        def step(carry, y_t):
            x = numpyro.sample("x", dist.Normal(*carry))
            numpyro.sample("y", dist.Normal(gain * x, 0.1), obs=y_t)
            return (x, carry[1]), None

        scan(step, (0.0, numpyro.sample("scale", dist.LogNormal())), y)

    with pytest.raises(ValueError, match=r"\['scale'\] ride in the scan's carry"):
        Assimilator(carried).extend(y=np.zeros(3))
    with pytest.raises(ValueError, match="'gain' doesn't match"):
        Assimilator(carried, {"gain": 1.0}).extend(y=np.zeros(2), gain=np.array([1.0, 2.0]))
