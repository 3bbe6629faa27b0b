"""The forms in which a ROM takes a state."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from ppl_rom import build_rom, load_rom

DAYS = pd.date_range("2020-01-01", periods=8, name="time")
VALUES = np.random.default_rng(0).integers(-9, 9, (8, 2, 3)).astype(float)
VALUES[:, 1, 0] = np.nan
GRID = xr.DataArray(VALUES, {"time": DAYS, "lat": [5, -5], "lon": [30, 10, 20]}, name="x")
PORTS = xr.DataArray(VALUES.reshape(8, 6), {"time": DAYS, "port": [7, 3, 9, 1, 4, 2]}, name="x")
WIDE = PORTS.to_pandas()


def reduced(draws, **options):
    return build_rom(draws, rank=3, cutoff=0, **options)


@pytest.fixture(scope="module")
def roms():
    return {"grid": (reduced(GRID), GRID), "ports": (reduced(PORTS), PORTS)}


FORMS = {
    "a frame": ("ports", WIDE),
    "a frame in another order": ("ports", WIDE.sort_index(axis=1)),
    "unnamed columns in another order": ("ports", WIDE.sort_index(axis=1).rename_axis(columns=None)),
    "a transposed frame": ("ports", WIDE.T),
    "a nullable frame": ("ports", WIDE.convert_dtypes()),
    "a long series": ("ports", PORTS.to_series().sort_index()),
    "a long frame": ("ports", PORTS.to_dataframe()),
    "another name for the dim": ("ports", PORTS.sortby("port").rename(port="station")),
    "a long grid": ("grid", GRID.to_series().dropna().reorder_levels([2, 0, 1]).sort_index()),
    "masked integers": ("grid", np.ma.array(np.nan_to_num(VALUES).astype(np.int8), mask=np.isnan(VALUES))),
    "float32, in another order": ("grid", GRID.astype(np.float32).sortby("lat").transpose()),
    "packed": ("grid", (2 * GRID).fillna(-99).astype("i2").assign_attrs(scale_factor=0.5, _FillValue=-99)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_clean_result(roms, form):
    (rom, clean), state = roms[FORMS[form][0]], FORMS[form][1]
    assert_allclose(rom.encode(state), rom.encode(clean))
    assert_allclose(rom.project(state), rom.project(clean))
    assert_allclose(rom.predict(state, 2), rom.predict(clean, 2))


def test_a_row_of_a_frame_starts_at_its_time(roms):
    rom, clean = roms["ports"]
    xr.testing.assert_allclose(rom.predict(WIDE.sort_index(axis=1).iloc[-1], 2), rom.predict(clean[-1], 2))


def test_what_could_be_misread_is_refused(roms):
    rom = roms["ports"][0]
    for message, state in {
        "NaN or inf": np.ma.masked_less(np.nan_to_num(PORTS.values), 0),
        "'port' labels differ": WIDE.rename(columns={7: 8}),
        "holds text": WIDE.astype(str),
    }.items():
        with pytest.raises(ValueError, match=message):
            rom.encode(state)


def test_several_variables_are_paired_by_label():
    both = xr.Dataset({"a": PORTS.isel(port=0, drop=True), "b": PORTS.isel(port=1, drop=True)})
    rom = build_rom(both, var_names=["a", "b"], rank=2, cutoff=0)
    assert_allclose(rom.encode({"a": both.a, "b": both.b[::-1]}), rom.encode(both))
    xr.testing.assert_allclose(rom.predict(both.to_pandas().iloc[-1], 2), rom.predict(both.isel(time=-1), 2))


@pytest.mark.parametrize(
    "draws",
    [GRID.stack(cell=["lat", "lon"]), PORTS.assign_coords(port=pd.CategoricalIndex(list("fedcba")))],
    ids=["MultiIndex", "categories"],
)
def test_labels_of_pandas_own_types_are_saved(draws, tmp_path):
    rom, dim = reduced(draws), draws.dims[1]
    rom.save(tmp_path / "rom.nc")
    loaded = load_rom(tmp_path / "rom.nc")
    assert loaded.basis.indexes[dim].tolist() == draws.indexes[dim].tolist()
    for shuffled in (draws[:, ::-1], draws[:, ::-1].to_pandas()):
        assert_allclose(loaded.project(shuffled), rom.project(draws))


def test_labelled_inputs_go_by_their_time_axis():
    rng, dims = np.random.default_rng(0), ("experiment", "time", "cell")
    push = xr.DataArray(rng.standard_normal((9, 6, 2)), {"time": np.arange(6)}, dims)
    rom = build_rom(
        xr.Dataset({"x": push.cumsum("time"), "push": push}), var_names="x", inputs="push", rank=2
    )
    square = push[0, :2].drop_vars("experiment", errors="ignore")
    expected = rom.predict(np.zeros(2), 2, inputs=square.values)
    xr.testing.assert_allclose(rom.predict(np.zeros(2), 2, inputs={"push": square.T}), expected)
    with pytest.raises(ValueError, match="unsorted or repeated"):
        rom.predict(np.zeros(2), 3, inputs=push[0, [0, 2, 1]])
