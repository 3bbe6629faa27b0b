"""Attributes are text: whatever xarray would make of them, a file gives back the values that it was given.

`files/*_awkward_*.nc` hold `halving` and `decay` under the attributes that their tests list.
"""

from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from numpyro.contrib.control_flow import scan

from ppl_rom import Assimilator, build_rom, load_rom, sample

FILES = Path(__file__).parent / "files"
UNITS = {
    "seconds": {"units": "seconds"},
    "months": {"units": "months since 1960-01-01"},
    "days": {"units": "days since 2000-01-01"},
    "calendar": {"units": "days since 2000-01-01 00:00:00", "calendar": "noleap", "bounds": "start"},
}
ENCODINGS = {
    "scale": {"scale_factor": 2.0, "add_offset": 1.0},
    "fill": {"_FillValue": 1, "missing_value": 2},
    "unsigned": {"_Unsigned": "true"},
    "bool": {"dtype": "bool", "coordinates": "start", "_Encoding": "utf-8", "NAME": "a"},
    "duration": {"units": "days", "dtype": "timedelta64[s]"},
    "prefixed": {"ppl_rom_inert_units": "K"},
}
TIMES = {
    "dates": pd.date_range("2020-01-01", periods=3, freq="90min"),
    "durations": pd.to_timedelta([0, 36, 72], "h"),
    "cftime": xr.date_range("2001-02-28", periods=3, calendar="360_day"),
}
TRUTH = np.array([5.0, 3.0]) * 0.5 ** np.arange(3)[:, None]


def halving():
    starts = np.random.default_rng(0).normal(size=(5, 1, 3))
    return xr.DataArray(starts * 0.5 ** np.arange(3)[:, None], dims=("experiment", "time", "cell"), name="x")


def decay(y, rate=0.5):
    def step(x, y_t):
        numpyro.sample("y", dist.Normal(numpyro.deterministic("x", x), 0.01), obs=y_t)
        return rate * x, None

    scan(step, numpyro.sample("x0", dist.Normal(0, 10).expand([2])), y)


def labelled(attrs):
    coords = {
        "cell": ("cell", [-1, 1, 2], attrs),
        "age": ("cell", [1.0, 2, 3], attrs),
        "start": ((), 2, attrs),
    }
    return halving().assign_coords(coords)


def assert_halves(rom, x):
    start = x.isel(experiment=0, time=0, drop=True)
    predicted = rom.predict(start.values, 1).isel(time=0, drop=True)
    assert_allclose(predicted, start / 2)
    xr.testing.assert_identical(predicted, start.copy(data=predicted.values))
    assert all(predicted[name].dtype == start[name].dtype for name in start.coords)


@pytest.mark.parametrize("name", UNITS | ENCODINGS)
def test_a_saved_rom_keeps_its_values_and_attributes(name, tmp_path):
    attrs = (UNITS | ENCODINGS)[name]
    x = labelled(attrs).assign_attrs({} if name in ("scale", "fill", "unsigned") else attrs)
    rom = build_rom(x, rank=3)
    for _ in range(2):
        rom.save(tmp_path / "rom.nc")
        rom = load_rom(tmp_path / "rom.nc")
    assert_halves(rom, x)


@pytest.mark.parametrize("name", TIMES)
def test_a_saved_rom_keeps_dates_and_durations(name, tmp_path):
    attrs = {"units": "UTC", "calendar": "a note"}
    x = halving().assign_coords(cell=("cell", TIMES[name], attrs), start=TIMES[name][1])
    build_rom(x, rank=3).save(tmp_path / "rom.nc")
    modes = load_rom(tmp_path / "rom.nc").basis
    xr.testing.assert_identical(modes.cell, x.cell)


@pytest.mark.parametrize("version", [2, 3])
def test_kept_roms_with_awkward_attributes_open(version):
    x = halving().assign_attrs(UNITS["seconds"])
    x = x.assign_coords(
        cell=("cell", [1, 2, 3], {"units": "days"}),
        age=("cell", [1.0, 2, 3], ENCODINGS["scale"] | UNITS["days"] | {"calendar": "noleap"}),
        start=((), 3.0, UNITS["months"]),
    )
    rom = load_rom(FILES / f"rom_awkward_format_{version}.nc")
    for name in TIMES:
        assert (rom.basis[name].values == np.array(TIMES[name])).all()
    assert_allclose(rom.predict(np.ones(3), 1), 0.5)
    xr.testing.assert_identical(rom.center.drop_vars(TIMES), xr.zeros_like(x[0, 0]))


@pytest.mark.parametrize("version", [1, 2])
def test_kept_results_with_awkward_attributes_open(version):
    """Their x had the packing attributes of a template, and their times are in months since 1960."""
    path = FILES / f"results_awkward_layout_{version}.nc"
    with xr.open_datatree(path, decode_cf=False) as undecoded:
        for source in (undecoded, path):
            rom = build_rom(source, rank=2, center=True)
            assert_allclose(rom.center, TRUTH.mean(axis=0), atol=0.01)
    assert rom.predict(xr.DataArray(TRUTH[0], {"time": 2.0}, "cell"), 1).time.item() == 3


@pytest.mark.parametrize("time", [*TIMES, "months", "calendar"])
def test_results_give_one_rom_from_memory_netcdf_and_a_store(time, tmp_path):
    stored = np.rint((TRUTH - 4) / 0.01).astype("i2")
    packed = ("time", "cell"), stored, {"scale_factor": 0.01, "add_offset": 4.0}
    times = ("time", TIMES[time], {"units": "UTC"}) if time in TIMES else ("time", [0, 1, 2], UNITS[time])
    coords = {
        "time": times,
        "cell": ("cell", [1, 2], ENCODINGS["scale"]),
        "age": ("cell", [3, 4], UNITS["days"]),
    }
    data = xr.Dataset({"y": packed, "x": packed}, coords)
    attrs = {"x": UNITS["calendar"] | ENCODINGS["fill"] | ENCODINGS["unsigned"] | {"dtype": "bool"}}
    options = {"attrs": attrs, "draws": 25, "progress": False}
    idata = sample(decay, data, **options)
    idata.to_netcdf(str(tmp_path / "draws.nc"))
    sample(decay, data, store=tmp_path / "store", **options)
    start = idata["posterior"]["x"].isel(chain=0, draw=0, time=0)
    for source in (idata, tmp_path / "draws.nc", tmp_path / "store"):
        rom = build_rom(source, rank=2)
        predicted = rom.predict(rom.predict(start, 1)[0], 1)[0]
        assert_allclose(predicted, TRUTH[2], atol=0.02)  # 8 posterior standard deviations
        assert predicted.time.values == data.time.values[2]
        assert (predicted.cell.values.tolist(), predicted.age.values.tolist()) == ([1, 2], [3, 4])
        assert predicted.attrs == UNITS["calendar"]


@pytest.mark.parametrize("dtype", ["i4", "f4"])
def test_results_that_the_user_packs_are_unpacked(dtype, tmp_path):
    idata = sample(decay, {"y": TRUTH}, draws=25, progress=False)
    posterior = xr.Dataset(idata["posterior"].data_vars, attrs=idata["posterior"].attrs)
    posterior.x.encoding = {"dtype": dtype, "scale_factor": 1e-4, "_FillValue": -1}
    xr.DataTree.from_dict({"posterior": posterior}).to_netcdf(tmp_path / "draws.nc", engine="h5netcdf")
    assert_allclose(build_rom(tmp_path / "draws.nc", rank=2, center=True).center, TRUTH.mean(0), atol=0.01)


@pytest.mark.parametrize("writer", ["to_netcdf", "to_zarr"])
@pytest.mark.parametrize("units", ["months", "days"])
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_another_tools_state_is_numbers_and_its_times_are_dates_if_they_can_be(units, writer, tmp_path):
    x = halving().assign_attrs(UNITS[units]).assign_coords(time=("time", [0, 1, 2], UNITS[units]))
    getattr(x, writer)(tmp_path / "draws")
    first, second = (0, 1) if units == "months" else pd.date_range("2000-01-01", periods=2).values
    predicted = build_rom(tmp_path / "draws", rank=3).predict(x[0, 0].assign_coords(time=first), 1)
    assert_allclose(predicted[0], x[0, 1])
    assert predicted.time.values[0] == second


def test_packed_inputs_and_unsigned_states_are_unpacked():
    rng = np.random.default_rng(0)
    push, x = rng.integers(0, 100, (9, 4)), np.zeros((9, 4), int)
    x[:, 0] = rng.integers(0, 100, 9)
    for t in range(3):
        x[:, t + 1] = x[:, t] + 2 * push[:, t]
    dims = ("experiment", "time")
    state = (dims, (x + 40_000).astype("u2").view("i2"), {"_Unsigned": "true"})
    data = xr.Dataset({"x": state, "push": (dims, push, {"scale_factor": 2.0})})
    rom = build_rom(data, var_names="x", inputs="push", rank=1, cutoff=0)
    for inputs in (data.push[0, :3], 2.0 * push[0, :3]):
        assert_allclose(rom.predict(data.x[0, 0], 3, inputs=inputs), x[0, 1:] + 40_000)


def test_a_saved_assimilator_keeps_its_constants_and_readings(tmp_path):
    def noisy(y, rate):
        def step(x, y_t):
            numpyro.sample("y", dist.Normal(numpyro.deterministic("x", x), 0.01), obs=y_t)
            return numpyro.sample("next", dist.Normal(rate * x, 0.01)), None

        scan(step, numpyro.sample("x0", dist.Normal(0, 10)), y)

    online = Assimilator(noisy, xr.Dataset({"rate": ((), 0.5, {"units": "hours"})}))
    online.extend(y=xr.DataArray(TRUTH[:2, 0], dims="time", attrs=UNITS["months"]))
    online.save(tmp_path / "online.nc")
    forecast = Assimilator.load(tmp_path / "online.nc", noisy).forecast(1)["posterior"]["x"]
    assert forecast.mean().item() == pytest.approx(TRUTH[2, 0], abs=0.01)  # about one draw's spread
