from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from ppl_rom import build_rom, load_rom
from ppl_rom.formats import Format, save_tree

FORMAT_1 = Path(__file__).parents[1] / "files" / "dmd_format_1.nc"


def halving():
    """Two variables, one with land, that halve every day."""
    rng = np.random.default_rng(0)
    decay = xr.DataArray(0.5 ** np.arange(4), {"time": pd.date_range("2020-01-01", periods=4)})
    sst = xr.DataArray(rng.standard_normal((9, 3)), {"port": ["a", "b", "c"]}, ("experiment", "port"))
    sst = (sst.where(sst.port != "b") * decay).assign_attrs(units="K", flag=True, notes={"a": None})
    return xr.Dataset({"sst": sst, "level": xr.DataArray(rng.standard_normal(9), dims="experiment") * decay})


@pytest.mark.parametrize("method", ["pod", "dmd"])
def test_a_loaded_rom_is_the_same(method, tmp_path):
    data = halving()
    rom = build_rom(
        data, var_names=["sst", "level"], method=method, center=True, inner_product={"sst": [1, 2, 3]}
    )
    rom.save(tmp_path / "rom.nc")
    loaded = load_rom(tmp_path / "rom.nc")
    loaded.save(tmp_path / "rom.nc")
    xr.testing.assert_equal(loaded.project(data), rom.project(data))
    xr.testing.assert_identical(loaded.summary().data, rom.summary().data)
    assert (loaded.method, loaded.basis.sst.attrs) == (method, {"units": "K"})
    if method == "dmd":
        xr.testing.assert_equal(loaded.predict(data.isel(time=1), 5), rom.predict(data.isel(time=1), 5))


def test_format_1_still_opens():
    start = halving().isel(time=-1)
    predicted = load_rom(FORMAT_1).predict(start, 2).isel(time=-1)
    assert_allclose(predicted.sst, start.sst / 4)
    assert_allclose(predicted.level, start.level / 4)
    assert predicted.time == np.datetime64("2020-01-06")


def test_a_file_does_not_grow_with_the_draws(dense, tmp_path):
    for draws in (5, 500):
        build_rom(dense.results(dense.trajectories(np.ones(9), draws=draws)), rank=3).save(
            tmp_path / f"{draws}"
        )
    assert (tmp_path / "500").stat().st_size == (tmp_path / "5").stat().st_size


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    path, rom = tmp_path / "rom.nc", load_rom(FORMAT_1)
    path.write_bytes(b"old")

    def run_out_of_space(self, target, **_):
        target.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(xr.DataTree, "to_netcdf", run_out_of_space)
    with pytest.raises(OSError, match="No space"):
        rom.save(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


def test_other_files_are_refused_by_name(tmp_path):
    path = tmp_path / "file.nc"
    writers = {
        "truncated": lambda: path.write_bytes(FORMAT_1.read_bytes()[:2000]),
        "not netCDF": lambda: path.write_text("a,b\n1,2\n"),
        "not written by": lambda: xr.Dataset({"x": 1}).to_netcdf(path, engine="h5netcdf"),
        "holds a map": lambda: save_tree(xr.DataTree(), path, Format("map", 1)),
        "format 99.*Upgrade": lambda: save_tree(xr.DataTree(), path, Format("ROM", 99)),
    }
    for message, write in writers.items():
        write()
        with pytest.raises(ValueError, match=message):
            load_rom(path)
    with pytest.raises(FileNotFoundError):
        load_rom(tmp_path / "absent.nc")


def test_a_file_that_is_open_elsewhere_loads_as_last_saved(tmp_path):
    path, rom = tmp_path / "rom.nc", load_rom(FORMAT_1)
    rom.save(path)
    with xr.open_datatree(path, engine="h5netcdf"):
        rom.truncate(1).save(path)
        assert load_rom(path).rank == 1 < rom.rank


@pytest.mark.parametrize("kind", ["dmd", "opinf", "polynomial", "deim"])
def test_format_2_still_opens(kind):
    """Each was built from 40 runs of x' = roll(x) + rate law(x), with rates near 0.02."""
    laws = {"dmd": lambda x: x, "opinf": lambda x: x, "deim": np.sin, "polynomial": lambda x: x * (1 - x)}
    waves = np.sin(2 * np.pi * np.outer([1, 2], np.arange(80) / 80))
    rom, start = load_rom(FORMAT_1.with_name(f"{kind}_format_2.nc")), 0.3 + [0.1, -0.05] @ waves
    params = {"rate": 0.02} if rom.parameters else None
    lower, centre, upper = rom.bands(start, 3, params=params).isel(time=-1).values
    x = start
    for _ in range(3):
        x = np.roll(x, 1) + 0.02 * laws[kind](x)
    assert_allclose(centre, x, atol=5e-4)
    assert (lower <= centre).all() and (upper - lower < 0.01).all()
    assert kind in (rom.method, rom.summary().notes.get("projection"))
