"""Files that earlier versions wrote must open, and files that aren't whole must be refused by name.

The files in `files/` are never written again: a new format gets a new file. Each Assimilator there followed
the first four of `READINGS` in float32. `results_layout_1.nc` holds 8 draws of `decay` given them all.
"""

import shutil
from pathlib import Path

import h5py
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpyro.contrib.control_flow import scan
from scipy import stats

from ppl_rom import Assimilator, build_rom, load_rom
from ppl_rom.transport import AffineMap, load_map

FILES = Path(__file__).parent / "files"
DAYS = pd.date_range("2020-01-01", periods=7)
READINGS = xr.Dataset({"y": ("time", [0.5, -0.2, 0.9, 1.4, 0.8, 1.1])}, {"time": DAYS[:6]})


def walk(y, drift=0.0):
    def step(x, y_t):
        x = numpyro.sample("x", dist.Normal(x + drift))
        numpyro.sample("y", dist.Normal(x), obs=y_t)
        return x, None

    scan(step, numpyro.sample("x0", dist.Normal()), y)


def drifting(y):
    walk(y, numpyro.sample("drift", dist.Normal()))


def decay(y):
    def step(x, y_t):
        numpyro.sample("y", dist.Normal(numpyro.deterministic("x", x)), obs=y_t)
        return 0.8 * x, None

    scan(step, numpyro.sample("x0", dist.Normal()), y)


KINDS = {
    "maps": (walk, {"order": 2}, 1e-3),
    "parameters": (drifting, {}, 0.03),  # the filter is approximate in them
    "particles": (walk, {"method": "smc", "particles": 200}, 0.5),  # 3 standard errors
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_assimilator_goes_on_to_the_exact_evidence(kind, version):
    model, _, tolerance = KINDS[kind]
    online = Assimilator.load(FILES / f"assimilator_{kind}_format_{version}.nc", model)
    online.extend(READINGS.isel(time=slice(4, None)))
    steps = np.arange(1, 7)
    covariance = 1 + np.minimum.outer(steps, steps) + np.eye(6) + np.outer(steps, steps) * (model is drifting)
    exact = stats.multivariate_normal(cov=covariance).logpdf(READINGS.y)
    assert online.log_evidence == pytest.approx(exact, abs=tolerance)
    if kind == "maps":
        assert online.smoothed(8).posterior["time"].to_index().equals(DAYS[:6])


def test_saved_results_give_their_rom():
    rom = build_rom(FILES / "results_layout_1.nc", rank=1)
    predicted = rom.predict(xr.DataArray(1.0, {"time": DAYS[5]}), 1)
    assert (predicted.item(), predicted.time) == (pytest.approx(0.8, rel=1e-5), DAYS[6].to_datetime64())


LOADERS = {
    "rom": load_rom,
    "map": load_map,
    "assimilator": lambda path: Assimilator.load(path, walk),
    "results": lambda path: build_rom(path, rank=1),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    build_rom(FILES / "results_layout_1.nc", rank=1).save(folder / "rom")
    AffineMap(np.zeros(2), np.eye(2)).save(folder / "map")
    shutil.copy(FILES / "assimilator_maps_format_2.nc", folder / "assimilator")
    shutil.copy(FILES / "results_layout_1.nc", folder / "results")
    return folder


@pytest.mark.parametrize("kind", LOADERS)
def test_truncated_foreign_and_newer_files_are_refused(originals, kind, tmp_path):
    path, whole = tmp_path / "file.nc", (originals / kind).read_bytes()
    for content in (b"", whole[:100], whole[: len(whole) // 2], whole[:-1], b"a,b\n1,2\n"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"file\.nc is not a .*truncated, or not netCDF"):
            LOADERS[kind](path)
    for other in LOADERS.keys() - {kind}:
        with pytest.raises(ValueError, match=r"holds a|not written by `save`"):
            LOADERS[kind](originals / other)
    path.write_bytes(whole)
    with h5py.File(path, "r+") as file:
        marked, mark = (
            (file["posterior"], "ppl_rom_layout") if kind == "results" else (file, "ppl_rom_format")
        )
        marked.attrs[mark] = 99
    with pytest.raises(ValueError, match=r"has format 99.*Upgrade"):
        LOADERS[kind](path)


@pytest.mark.parametrize(
    ("kind", "part"),
    [
        ("rom", "basis"),
        ("rom", "time/labels"),
        ("rom", "state/0"),
        ("map", "arrays/shift"),
        ("assimilator", "series"),
        ("assimilator", "records"),
    ],
)
@pytest.mark.parametrize("listed", [True, False], ids=["with its contents listed", "without"])
def test_a_file_with_the_right_marks_that_lacks_a_part_is_refused(originals, kind, part, listed, tmp_path):
    path = shutil.copy(originals / kind, tmp_path / "file.nc")
    with h5py.File(path, "r+") as file:
        del file[part]
        if not listed:
            del file.attrs["ppl_rom_contents"]
    with pytest.raises(ValueError, match=r"file\.nc is damaged"):
        LOADERS[kind](path)


@pytest.mark.parametrize("kind", LOADERS)
def test_a_pickle_is_not_run(kind, tmp_path):
    witness, path = tmp_path / "ran", tmp_path / "file.nc"
    path.write_text(f"cos\nmkdir\n(V{witness}\ntR.")
    with pytest.raises(ValueError, match="not netCDF"):
        LOADERS[kind](path)
    assert not witness.exists()
