"""Forecasts from dated starts, against the recurrence x' = 0.8 x + push."""

import warnings
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from numpyro.contrib.control_flow import scan

from ppl_rom import build_rom, compare_roms, load_rom, right_hand_side
from ppl_rom.rom.summary import Summary

LENGTHS = [12, 9, 11, 10]
TIMES = pd.date_range("2023-09-01", periods=12, freq="6h", name="time")
PUSH = xr.DataArray(np.random.default_rng(1).normal(size=12), {"time": TIMES}, name="push")


def run(push, lead, first=1.0):
    states = [np.full(push.shape[:-1], first)]
    for step in range(push.shape[-1] - 1):
        states.append(0.8 * states[-1] + push[..., step + lead])
    return np.stack(states, axis=-1)[..., None]


def truth(lead):
    return xr.DataArray(run(PUSH.values, lead), {"time": TIMES}, ("time", "cell"), "x")


def campaigns(lead):
    """As `sample` lays out experiments with their own dates and lengths."""
    dims, coords = ("experiment", "time"), {"experiment": np.arange(4), "time": np.arange(12)}
    counted = np.arange(12) < np.array(LENGTHS)[:, None]
    push = np.where(counted, np.random.default_rng(0).normal(size=(4, 12)), np.nan)
    dates = TIMES.values - np.arange(1, 5)[:, None] * np.timedelta64(30, "D")
    constants = {
        "push": (dims, push, {"argument": "push"}),
        "hours": (dims, np.where(counted, 6.0 * np.arange(12), np.nan), {"argument": "hours"}),
        "step_times": (dims, np.where(counted, dates, np.datetime64("NaT", "s")), {"role": "coordinate"}),
        "n_steps": ("experiment", LENGTHS),
    }
    x = np.where(counted[..., None], run(push, lead), np.nan)
    first = (x[:, 0, 0] - lead * push[:, 0]) / 0.8**lead
    draws = xr.Dataset({"x": ((*dims, "cell"), x), "first": ("experiment", first)}, coords)
    groups = {
        "posterior": draws.expand_dims(chain=[0], draw=[0]),
        "constant_data": xr.Dataset(constants, coords),
    }
    return xr.DataTree.from_dict(groups)


def program(lead):
    def model(push, hours):
        def step(x, push_t):
            after = 0.8 * x + push_t
            numpyro.deterministic("x", after if lead else x)
            return after, None

        scan(step, numpyro.sample("first", dist.Normal())[None], push)

    return model


@pytest.fixture(scope="module", params=[("dmd", 0), ("dmd", 1), ("galerkin", 0), ("galerkin", 1)], ids=str)
def case(request, tmp_path_factory):
    method, lead = request.param
    options = {"inputs": "push"} if method == "dmd" else {"model": program(lead)}
    path = tmp_path_factory.mktemp("rom") / "rom.nc"
    build_rom(campaigns(lead), rank=1, **options).save(path)
    return load_rom(path), lead


def test_rows_are_picked_by_label(case):
    rom, lead = case
    x, frame = truth(lead), PUSH.to_dataframe()
    forms = [PUSH, PUSH[3 + lead : 7 + lead], PUSH.rename(time="date"), PUSH.to_series(), frame]
    for inputs in [*forms, {"push": frame.rename(columns={"push": "q"})}]:
        xr.testing.assert_allclose(rom.predict(x[3], 4, inputs=inputs), x[4:8], atol=1e-3)
    assert_allclose(rom.bands(x[3], 4, inputs=PUSH).sel(band="center"), x[4:8], atol=1e-3)
    assert_allclose(rom.decode(rom.roll_out(rom.encode(x[3]), 4, inputs=PUSH)), x[4:8], atol=1e-3)
    assert_allclose(rom.predict(x[:4], 4, inputs=PUSH)[:, -1], x[4:8], atol=1e-3)


def test_wrong_rows_are_refused(case):
    rom, lead = case
    for message, inputs in {
        "'push' has no row for 2023-09-0": PUSH[4 - lead : 8 - lead],
        "run the other way": PUSH[3 + lead : 7 + lead][::-1],
        "'push' holds NaN": PUSH.where(PUSH.time != TIMES[5]),
    }.items():
        for forecast in (rom.predict, rom.bands):
            with pytest.raises(ValueError, match=message):
                forecast(truth(lead)[3], 4, inputs=inputs)


def test_a_rom_without_its_lead_takes_only_the_rows_of_its_steps(case):
    rom, lead = case
    old, x = replace(rom, _summary=Summary(rom.summary().data.drop_vars("input_lead"))), truth(lead)
    assert_allclose(old.predict(x[3], 4, inputs=PUSH[3 + lead : 7 + lead]), x[4:8], atol=1e-3)
    for inputs in (PUSH, PUSH[:4]):
        with pytest.raises(ValueError, match="can't pick rows by label"):
            old.predict(x[3], 4, inputs=inputs)


def test_each_experiment_goes_on_from_its_own_end(case):
    rom, lead = case
    idata = campaigns(lead)
    data = idata.constant_data
    with pytest.raises(ValueError, match=r"3 of the 4 states of 'x' are all NaN.*n_steps - 1"):
        rom.predict(idata.posterior.x.isel(time=-1), 2, inputs=np.ones(2))
    x = idata.posterior.x.assign_coords(step_times=data.step_times)
    last = x.isel(time=data.n_steps - 1)
    expected = last.step_times.values[:, None] + np.timedelta64(6, "h") * np.arange(1, 3)
    for forecast in (rom.predict, rom.bands):
        assert (forecast(last, 2, inputs=np.ones(2)).step_times.values == expected).all()
    earlier = rom.predict(x.isel(time=data.n_steps - 3), 2, inputs=data.push[::-1])
    assert_allclose(earlier.isel(time=-1), last, atol=1e-3)


def test_ignored_forcing_is_named_and_compared_roms_use_it():
    idata = campaigns(0)
    with pytest.warns(UserWarning, match=r"pass inputs=\['push'\]\. "):
        build_rom(idata, rank=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*vary along time")
        build_rom(idata, rank=1, inputs=[])
        assert compare_roms(idata, ranks=1, folds=2, progress=False).error.item() < 1e-3


def test_a_missing_parameter_is_refused():
    rates = xr.DataArray(np.linspace(0.5, 0.9, 6), dims="experiment")
    data = xr.Dataset({"x": rates ** xr.DataArray(np.arange(6), dims="time"), "rate": rates})
    rom = build_rom(data.assign(x=data.x.expand_dims("cell", -1)), params="rate", rank=1)
    with pytest.raises(ValueError, match="parameter 'rate' holds NaN"):
        rom.roll_out(np.ones(1), 2, params={"rate": np.nan})


def test_the_note_says_why_a_mark_is_not_used():
    rate = right_hand_side(lambda x: -0.2 * x)

    def model():
        def step(x, _):
            return numpyro.sample("x", dist.LogNormal(jnp.log(x + rate(x)), 0.05).to_event(1)), None

        scan(step, jnp.ones(1), None, length=8)

    noise = np.random.default_rng(0).normal(np.log(0.8), 0.05, (1, 6, 8, 1))
    draws = xr.Dataset({"x": (("chain", "draw", "time", "cell"), np.exp(noise.cumsum(axis=2)))})
    note = build_rom(draws, model=model, rank=1).summary().notes["projection_note"]
    assert "right_hand_side isn't used: for the right-hand side, " in note
