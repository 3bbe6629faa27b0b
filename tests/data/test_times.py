"""Every kind of time axis goes on in predictions as pandas or xarray would continue it."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from ppl_rom import build_rom, load_rom
from ppl_rom.data.dates import own_form
from ppl_rom.data.records import read_data
from ppl_rom.data.timeline import Timeline

COUNT = 12


def dates(start, freq, **options):
    return pd.date_range(start, periods=COUNT, freq=freq, **options)


def model_dates(start, freq, calendar):
    return xr.date_range(start, periods=COUNT, freq=freq, calendar=calendar, use_cftime=True)


AXES = {
    "years as numbers": pd.Index(1990 + np.arange(COUNT)),
    "durations": pd.timedelta_range(0, periods=COUNT, freq="90min"),
    "nanoseconds": dates("2020-01-01", "7ns"),
    "before 1677": dates("1500-01-01", "YS", unit="s"),
    "month ends": dates("2019-09-30", "ME"),
    "30 days": dates("2020-03-02", "30D"),
    "hours as the clocks change": dates("2021-10-30 20:00", "h", tz="Europe/Paris"),
    "days, and then the clocks change": dates("2021-03-21", "D", tz="Europe/Paris"),
    "days across the change": dates("2021-03-26", "D", tz="Europe/Paris"),
    "24 hours across the change": dates("2021-03-26", "24h", tz="Europe/Paris"),
    "months in a zone": dates("2021-01-01", "MS", tz="America/New_York"),
    "a fixed offset": dates("2021-01-01 00:00+05:30", "6h"),
    "monthly periods": pd.period_range("2019-11", periods=COUNT, freq="M"),
    "fiscal quarters": pd.period_range("2019Q1", periods=COUNT, freq="Q-MAR"),
    "weekly periods": pd.period_range("2019-11-06", periods=COUNT, freq="W"),
    "360-day days": model_dates("0850-02-24", "D", "360_day"),
    "no-leap months": model_dates("2003-10-01", "MS", "noleap"),
    "standard cftime": model_dates("2003-10-31", "ME", "standard"),
}


def halving(axis):
    values = 0.5 ** np.arange(len(axis))[:, None] * [1.0, 2.0]
    return xr.DataArray(values, {"when": axis, "port": ["a", "b"]}, ("when", "port"), "x")


def observes(x):
    numpyro.sample("x", dist.Normal(), obs=x)


def texts(labels):
    return [str(label) for label in labels]


@pytest.mark.parametrize("name", AXES)
def test_predictions_carry_on_after_save_and_load(name, tmp_path):
    x = halving(AXES[name])
    build_rom(x[:6], time_dim="when", rank=1, cutoff=0).save(tmp_path / "rom.nc")
    rom = load_rom(tmp_path / "rom.nc")
    predicted = rom.predict(x[4], 7)
    assert texts(predicted.indexes["when"]) == texts(AXES[name][5:])
    np.testing.assert_allclose(predicted, x[5:])
    assert texts(rom.predict(predicted[3], 3).indexes["when"]) == texts(AXES[name][9:])
    assert texts(rom.predict(x.to_pandas().iloc[8], 3).indexes["when"]) == texts(AXES[name][9:])


@pytest.mark.parametrize("name", AXES)
def test_a_skipped_time_is_refused_and_the_advice_restores_it(name):
    x = halving(AXES[name]).rename(when="time")
    with pytest.raises(ValueError, match="If rows are missing") as refusal:
        read_data(observes, x.drop_isel(time=[2, 7]), {}, {})
    advice = str(refusal.value).split("time_step=")[1].split(",")[0]
    step = advice.strip("'") if "'" in advice else float(advice)
    filled = read_data(observes, x.drop_isel(time=[2, 7]), {}, {}, time_step=step)
    labels = filled.coords["time"]
    assert texts(own_form("time", labels.values, labels.attrs).to_index()) == texts(AXES[name])
    assert np.isnan(filled.arrays["x"][:, 0]).values.nonzero()[0].tolist() == [2, 7]


def test_working_days_go_on_as_working_days():
    days = dates("2021-12-20", "B")
    x = halving(days).rename(when="time")
    data = read_data(observes, x[:7].drop_isel(time=4), {}, {}, time_step="B")
    rom = build_rom(x[:7].assign_coords(data.coords), rank=1, cutoff=0)
    assert texts(rom.predict(x[6], 5).indexes["time"]) == texts(days[7:])


def test_a_stated_step_excuses_jitter_and_yields_to_thinning():
    x = halving(pd.Index(np.arange(COUNT) + np.tile([0, 0.1, 0, -0.1], 3))).rename(when="time")
    x = x.assign_coords(read_data(observes, x, {}, {}, time_step=1).coords)
    for draws, expected in [(x[:9], [9, 10]), (x[:9:2], [10, 12])]:
        np.testing.assert_allclose(build_rom(draws, rank=1, cutoff=0).predict(x[8], 2).time, expected)


@given(st.floats(1e-9, 1e9), st.integers(0, 10**4), st.lists(st.integers(1, 4), min_size=1, max_size=5))
def test_steps_are_counted_in_any_unit_despite_jitter(unit, origin, skips):
    counts = np.array([1] * 6 + skips)
    jitter = 0.002 * np.sin(np.arange(len(counts) + 1.0))
    labels = unit * (origin + np.append(0, np.cumsum(counts)) + jitter)
    np.testing.assert_array_equal(Timeline([labels], {}).counts(labels), counts)


def test_a_step_that_is_slightly_wrong_is_refused():
    x = halving(pd.Index(1.1 * np.arange(COUNT))).rename(when="time")
    with pytest.raises(ValueError, match="not a whole number of steps"):
        read_data(observes, x, {}, {}, time_step=1)


def test_dates_as_text_are_no_axis_for_dynamics():
    with pytest.raises(ValueError, match="holds times as text"):
        build_rom(halving(dates("2020-01-01", "D").astype(str)), time_dim="when")
