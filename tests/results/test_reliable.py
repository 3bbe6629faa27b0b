"""Draws that failed their checks stay marked, wherever they go."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro.contrib.control_flow import scan

from ppl_rom import build_rom, load_rom, sample

# Importance sampling from the prior copes with vague readings, and collapses on sharp ones.
DATA = xr.Dataset(
    {"y": (("experiment", "time", "cell"), np.ones((2, 3, 2))), "noise": ("experiment", [10.0, 0.001])},
    {"experiment": ["vague", "sharp"]},
)


def walk(y, noise):
    def step(x, y_t):
        x = numpyro.sample("x", dist.Normal(x))
        numpyro.sample("y", dist.Normal(x, noise), obs=y_t)
        return x, None

    scan(step, numpyro.sample("x0", dist.Normal().expand([2])), y)


def doubtful(**options):
    with pytest.warns(UserWarning, match="unreliable"):
        return sample(walk, DATA, method="sis", draws=25, progress=False, **options)


@pytest.fixture(scope="module")
def idata():
    return doubtful(prior_draws=10)


@pytest.mark.parametrize("form", ["memory", "netCDF", "store"])
def test_the_verdict_reaches_a_saved_roms_summary(idata, form, tmp_path):
    source = idata if form == "memory" else tmp_path / "draws"
    if form == "netCDF":
        idata.to_netcdf(str(source))
    results = doubtful(store=source) if form == "store" else idata
    assert results["sample_stats"]["reliable"].values.tolist() == [True, False]
    with pytest.warns(UserWarning, match="unreliable in experiment 'sharp'") as caught:
        build_rom(source, rank=1).save(tmp_path / "rom.nc")
    assert [warning.filename for warning in caught] == [__file__]
    summary = load_rom(tmp_path / "rom.nc").summary()
    assert summary.by_experiment["reliable"].to_dict() == {"vague": True, "sharp": False}
    assert "1 experiment(s) failed their checks" in repr(summary)


def test_only_the_draws_that_are_used_count(idata):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert build_rom(idata.sel(experiment=["vague"]), rank=1).summary()["reliable"].all()
        build_rom(idata, source="prior", rank=1)
    with pytest.warns(UserWarning, match="unreliable"):
        build_rom(idata["posterior"], rank=1)


def test_experiments_that_share_a_site_share_the_verdict():
    assert doubtful(shared="x0", particles=4)["sample_stats"]["reliable"].values.tolist() == [False, False]


@pytest.mark.parametrize("version", [1, 2])
def test_a_kept_store_has_its_verdict(version, tmp_path):
    """Each holds `doubtful()`. Format 1 has the verdict only in its notes."""
    shutil.unpack_archive(
        Path(__file__).parents[1] / "files" / f"store_unreliable_format_{version}.zip", tmp_path
    )
    if version == 1:
        assert doubtful(store=tmp_path)["sample_stats"]["reliable"].values.tolist() == [True, False]
    with pytest.warns(UserWarning, match="unreliable"):
        assert build_rom(tmp_path, rank=1).summary()["reliable"].values.tolist() == [True, False]
