"""An Assimilator must follow any form of the same data as it follows the clean form."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpyro.contrib.control_flow import scan
from scipy import stats

from ppl_rom import Assimilator

SENSORS = ["s2", "s10", "s1"]
DAYS = pd.date_range("2021-03-25", periods=6, tz="Europe/Paris", name="time")  # the clocks change on the 28th
Y = np.arange(18.0).reshape(6, 3) ** 2 % 7
Y[1, 2] = Y[3] = np.nan
WIDE = pd.DataFrame(Y, DAYS, pd.Index(SENSORS, name="sensor"))
CLEAN = xr.Dataset({"y": WIDE})


def walk(y, dt=None):
    def step(x, row):
        x = numpyro.sample("x", dist.Normal(x, 1 if dt is None else row[1] ** 0.5))
        numpyro.sample("y", dist.Normal(x * np.array([1, 2, 3])).to_event(1), obs=row[0])
        return x, None

    scan(step, 0.0, (y, dt))


def followed(*batches, **options):
    online = Assimilator(walk, **options)
    for batch in batches:
        online.extend(batch)
    return online


def assert_same(online, expected):
    assert online.log_evidence == expected.log_evidence
    found, wanted = online.smoothed(8), expected.smoothed(8)
    xr.testing.assert_equal(found.posterior["x"], wanted.posterior["x"])
    np.testing.assert_array_equal(found.observed_data["y"], wanted.observed_data["y"])


@pytest.fixture(scope="module")
def clean():
    return followed(CLEAN)


FORMS = {
    "wide, nullable": ([{"y": WIDE.convert_dtypes()}], {}),
    "long": ([WIDE.stack().rename("y")], {}),
    "another name and order": ([CLEAN.rename(time="date").transpose()], {}),
    "unsorted": ([CLEAN.isel(time=[1, 0]), CLEAN.isel(time=[5, 2, 4, 3])], {}),
    "skipped within a batch": ([CLEAN.drop_isel(time=3)], {"time_step": "1D"}),
    "skipped between batches": ([{"y": WIDE[:3]}, {"y": WIDE[4:]}], {"time_step": "1D"}),
    "the model's order": ([CLEAN.sortby("sensor")], {"coords": {"sensor": SENSORS}}),
    "a later order": (
        [CLEAN.isel(time=[0]), {"y": WIDE[1:].sort_index(axis=1).rename_axis(columns=None)}],
        {},
    ),
    "a sensor left out": ([{"y": WIDE[:1]}, {"y": WIDE.iloc[1:2, :2]}, {"y": WIDE[2:]}], {}),
    "masked, with no times": ([{"y": WIDE[:2]}, {"y": np.ma.masked_invalid(Y[2:])}], {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_clean_result(clean, form):
    batches, options = FORMS[form]
    assert_same(followed(*batches, **options), clean)


def test_rows_one_by_one_across_a_save(clean, tmp_path):
    online = Assimilator(walk, time_step=pd.offsets.Day())
    for _, row in WIDE[:3].iterrows():
        online.update(y=row)
    online.save(tmp_path / "online.nc")
    online = Assimilator.load(tmp_path / "online.nc", walk)
    online.update(y=WIDE.iloc[4].sort_index())
    online.update(CLEAN.rename(time="date").isel(date=5))
    assert_same(online, clean)
    time = online.forecast(2, draws=8).posterior["time"]
    local = time.to_index().tz_localize("UTC").tz_convert(time.attrs["time_zone"])
    assert list(map(str, local)) == ["2021-03-31 00:00:00+02:00", "2021-04-01 00:00:00+02:00"]


def test_months_of_a_model_calendar_go_on_after_loading(tmp_path):
    months = xr.date_range("2003-10-01", periods=9, freq="MS", calendar="noleap", use_cftime=True)
    followed(CLEAN.assign_coords(time=months[:6])).save(tmp_path / "online.nc")
    ahead = Assimilator.load(tmp_path / "online.nc", walk).forecast(3, draws=8)
    assert ahead.posterior["time"].values.tolist() == months[6:].tolist()


def test_what_could_be_misread_is_refused_and_changes_nothing(clean):
    online = followed({"y": WIDE[:3]})
    for message, y in {
        r"from 2021-03-27 .* to 2021-03-29 .*time_step='1D'": WIDE[4:],
        "'time' is repeated": WIDE.iloc[[3, 3]],
        "Times must increase": WIDE[2:],
        "with a time zone": WIDE[3:].tz_localize(None),
        r"\['s3'\], which are not in the earlier labels": WIDE[3:].rename(columns={"s1": "s3"}),
        "holds times as text": WIDE[3:].set_axis(DAYS[3:].astype(str)),
        "one experiment": CLEAN.y[3:].expand_dims(run=3),
    }.items():
        with pytest.raises(ValueError, match=message):
            online.extend(y=y)
    online.extend(y=WIDE[3:])
    assert_same(online, clean)


def test_whole_numbers_of_a_dataset_are_readings_or_constants():
    def counts(n, trials):
        def step(x, n_t):
            x = numpyro.sample("x", dist.Normal(x))
            numpyro.sample("n", dist.Normal(trials * x), obs=n_t)
            return x, None

        scan(step, 0.0, n)

    data, online = xr.Dataset({"n": ("time", [2, 1]), "trials": 3}), Assimilator(counts)
    online.extend(data.isel(time=[0]))
    online.update(data.isel(time=1))
    assert online.log_evidence == pytest.approx(
        stats.multivariate_normal(cov=[[10, 9], [9, 19]]).logpdf([2, 1])
    )


def test_a_model_that_takes_the_steps_lengths_may_skip():
    uneven = CLEAN.assign(dt=("time", [1.0, 1, 1, np.nan, 2, 1])).assign_coords(time=np.arange(6))
    online = Assimilator(walk)
    for time in (0, 1, 2, 4, 5):
        online.update(uneven.sel(time=time))
    assert online.log_evidence == pytest.approx(followed(CLEAN).log_evidence, rel=1e-5)
