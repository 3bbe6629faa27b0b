"""`sample` as a user meets it: forms of data, repeatability, compilation and errors."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro.contrib.control_flow import scan

import ppl_rom

Y = np.random.default_rng(0).normal(size=(3, 4, 2))
DIMS = {"y": ("experiment", "time", "sensor")}


def decay(y, noise=0.5):
    def step(x, y_t):
        numpyro.deterministic("x", x)
        numpyro.sample("y", dist.Normal(x, noise).to_event(1), obs=y_t)
        return 0.8 * x, None

    scan(step, numpyro.sample("start", dist.Normal().expand([2]).to_event(1)), y)


def run(model=decay, data=None, **options):
    data = xr.Dataset({"y": (DIMS["y"], Y)}) if data is None else data
    return ppl_rom.sample(model, data, progress=False, **{"draws": 20, **options})


@pytest.fixture
def compilations(caplog):
    def count(action):
        caplog.clear()
        jax.config.update("jax_log_compiles", True)
        try:
            with caplog.at_level(logging.WARNING):
                action()
        finally:
            jax.config.update("jax_log_compiles", False)
        return caplog.text.count("Finished XLA compilation")

    return count


@pytest.mark.parametrize("method", ["smc", "transport", "nuts"])
def test_a_seed_fixes_each_experiment_whatever_the_others(method):
    options = {"method": method, "warmup": 50, "dims": DIMS, "draws": 50}
    first, again, other = (run(data={"y": Y}, seed=seed, **options).posterior.x for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)
    np.testing.assert_array_equal(run(data={"y": Y[:2]}, seed=1, **options).posterior.x, first[:, :, :2])


def test_forms_of_the_same_data_give_the_same_draws():
    gappy = np.where(Y > 1, np.nan, Y)
    dataset = xr.Dataset({"y": (DIMS["y"], gappy), "notes": ("experiment", list("abc"))})
    expected = run(data=dataset).posterior.x.values
    for data, options in [
        ({"y": gappy}, {"dims": DIMS}),
        ({"y": gappy.tolist()}, {"dims": DIMS}),
        ({"y": np.ma.masked_greater(Y, 1)}, {"dims": DIMS}),
        ({"y": dataset.y}, {}),
        (dataset.transpose("time", "sensor", "experiment"), {}),
        ([{"y": y} for y in gappy], {}),
    ]:
        np.testing.assert_array_equal(run(data=data, **options).posterior.x.values, expected)


def test_unequal_lengths_and_new_data_share_one_compilation(compilations):
    def ragged(lengths):
        return lambda: run(data=[{"y": Y[0, :length] + length, "noise": 0.1 * length} for length in lengths])

    assert compilations(ragged([4, 2, 3])) > 0
    assert compilations(ragged([2, 3, 4, 3])) == 0


def test_padded_data_with_lengths_is_the_same_as_a_list():
    padded = run(data={"y": Y}, dims=DIMS, lengths=[4, 2, 3])
    listed = run(data=[{"y": y[:length]} for y, length in zip(Y, [4, 2, 3], strict=True)])
    np.testing.assert_array_equal(padded.posterior.x, listed.posterior.x)
    np.testing.assert_array_equal(padded.observed_data.y, listed.observed_data.y)


def test_a_model_that_uses_its_length_is_not_padded(z_score):
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("level", dist.Normal(len(y), 0.01)), 100), obs=y)

    idata = run(model, [{"y": np.zeros(2)}, {"y": np.zeros(5)}], draws=100)
    assert z_score(idata.posterior["level"], [2, 5]) < 4


def test_a_model_that_looks_at_its_data(z_score):
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("level", dist.Normal()), 1), obs=y[~np.isnan(y)])

    y = np.array([[1.0, np.nan, 2.0], [np.nan, np.nan, 3.0]])
    idata = run(model, {"y": y}, dims={"y": ["experiment", "reading"]}, draws=100)
    assert z_score(idata.posterior["level"], [1, 1.5]) < 4


def test_a_changed_global_is_not_served_from_the_cache(z_score):
    settings = {"scalar": 0.0, "array": np.zeros(2)}

    def model():
        shift = jax.jit(lambda: settings["array"] + 0.0)()
        numpyro.sample("x", dist.Normal(settings["scalar"] + shift, 0.1))

    for change, expected in [({}, 0), ({"scalar": 1.0}, 1), ({"array": np.full(2, 2.0)}, 3)]:
        settings.update(change)
        assert z_score(run(model, {}, draws=100).posterior.x, expected) < 4


def test_auto_says_why_and_the_bar_fills(caplog, capsys):
    with caplog.at_level(logging.INFO, "ppl_rom"):
        idata = ppl_rom.sample(decay, {"y": Y}, dims=DIMS, draws=20)
    assert f"'{idata.posterior.attrs['method']}', since" in caplog.text
    assert "100%" in capsys.readouterr().err


def test_starting_values_reach_a_needle(z_score):
    def model():
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("needle", jnp.where(abs(x - 7) < 0.5, -((x - 7) ** 2) / 2e-4, -jnp.inf))

    with pytest.raises(ValueError, match=r"'needle' is zero or NaN.*init="):
        run(model, {})
    assert z_score(run(model, {}, init={"x": 7.1}, draws=100).posterior.x, 7 / (1 + 1e-4)) < 4


def test_prior_draws(z_score):
    def model(y):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(3.0, 1.0))), obs=y)

    assert z_score(run(model, {"y": np.array([40])}, prior_draws=500).prior.rate, 3) < 4
    assert z_score(run(prior_draws=500).prior.x ** 2, 0.64 ** np.arange(4)[:, None]) < 4


def offset(y):
    numpyro.sample("y", dist.Normal(1e6 + numpyro.sample("x", dist.Normal()), 0.01), obs=y)


def forced(y, force):
    numpyro.sample("y", dist.Normal(force * numpyro.sample("x", dist.Normal()), 1), obs=y)


def shares(y):
    numpyro.sample("y", dist.Dirichlet(numpyro.sample("c", dist.LogNormal().expand([2]))), obs=y)


INFINITE = xr.Dataset({"y": (DIMS["y"], np.where(Y[1, 2, 0] == Y, np.inf, Y))}, {"experiment": list("abc")})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": {"y": np.zeros((4, 3))}}, ValueError, r"'y' is given data of shape \(3,\).*\(2,\)"),
        ({"data": {"y": np.zeros((4, 1))}}, ValueError, r"'y' is given data of shape \(1,\)"),
        ({"data": INFINITE}, ValueError, r"infinite data in experiment 'b', first at index \(2, 0\)"),
        ({"data": {"y": Y[0] * 1j}}, ValueError, "'y' is complex"),
        ({"data": {"y": Y[0], "noise": -1.0}}, ValueError, "likelihood of 'y' is zero or NaN"),
        ({"data": {"Y": Y[0]}}, TypeError, "doesn't fit the model's arguments"),
        ({"data": xr.Dataset({"Y": (DIMS["y"], Y)})}, ValueError, "Rename them"),
        ({"data": Y}, TypeError, "must be a dict"),
        ({"data": [{"y": Y[0]}, {"y": Y[0, :, :1]}]}, ValueError, "only in its length along time"),
        ({"data": {"y": 1.7e9 + Y[0]}}, ValueError, "enable_x64"),
        ({"model": offset, "data": {"y": 1e6}}, ValueError, "enable_x64"),
        ({"model": forced, "data": {"y": 1.0, "force": np.nan}}, ValueError, "'force' holds NaN"),
        ({"model": shares, "data": {"y": np.array([0.3, np.nan])}}, ValueError, "partly missing"),
        ({"draws": 10**10}, MemoryError, r"would take [\d,.]+ GB"),
        ({"draws": 0}, ValueError, "draws= must be"),
        ({"method": "NUTS"}, ValueError, "Unknown method"),
        ({"dims": {"X": ["cell"]}}, ValueError, r"names \['X'\]"),
        ({"dims": {"x": ["cell"]}, "coords": {"cell": [1, 2, 3]}}, ValueError, "'cell' must appear"),
        ({"dims": {"start": ["x"]}}, ValueError, "both a site and a dimension"),
        ({"init": {"x0": 0}}, ValueError, "latent sites are"),
        ({"lengths": [4, 5, 1]}, ValueError, "from 1 to 4"),
    ],
)
def test_bad_input_names_its_cause(options, error, message):
    with pytest.raises(error, match=message):
        run(**options)


def test_a_gap_does_not_hide_that_padding_would_change_the_answer(z_score):
    def model(u, y):
        end = jax.lax.scan(lambda x, push: (x + push, None), 0.0, u)[0]
        numpyro.sample("y", dist.Normal(end + numpyro.sample("shift", dist.Normal()), 1), obs=y)

    records = [{"u": np.ones(length), "y": y} for length, y in [(5, 5.0), (4, np.nan), (2, 4.0)]]
    assert z_score(run(model, records, draws=100).posterior["shift"], [0, 0, 1]) < 4


def test_float32_refuses_times_whose_steps_it_would_lose_but_not_a_constant_step():
    with pytest.raises(ValueError, match="enable_x64"):
        run(forced, {"y": np.zeros(721), "force": 2459000.5 + np.arange(721) / 24})
    idata = run(forced, {"y": np.zeros(10), "force": np.diff(np.linspace(0, 1, 11))})
    assert np.isfinite(idata.posterior.x).all()


def test_records_whose_labels_differ_are_refused():
    records = [
        xr.Dataset({"y": (("time", "sensor"), Y[0])}, {"lat": ("sensor", lat)}) for lat in ([1, 2], [3, 4])
    ]
    with pytest.raises(ValueError, match="other 'lat' labels"):
        run(data=records)
