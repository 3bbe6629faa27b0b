from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr

from ppl_rom.transport import (
    AffineMap,
    ComposedMap,
    Gaussian,
    GaussianMap,
    InverseMap,
    LazyMap,
    Terms,
    TriangularMap,
    load_map,
)

X = np.array([[0.5, -1.0, 2.0], [9.0, 3.0, -20.0]])


def every_kind():
    terms = Terms.total_order(2, 3)
    bent = TriangularMap(terms, TriangularMap(terms).coefficients + np.sin(np.arange(len(terms))) / 20)
    basis = np.array([[0.6, 0], [0.8, 0], [0, 1]])
    return ComposedMap(
        [
            LazyMap(basis, bent),
            LazyMap(basis[::-1], InverseMap(bent)),
            GaussianMap(Gaussian(np.arange(3.0), basis, np.array([0.5, 2]))),
            GaussianMap(Gaussian.standard(np.ones(3))),
            AffineMap(np.ones(3), np.tri(3)),
        ]
    )


def test_round_trip_is_exact(tmp_path):
    transport = every_kind()
    transport.save(tmp_path / "map.nc")
    loaded = load_map(tmp_path / "map.nc")
    assert jax.tree.structure(loaded) == jax.tree.structure(transport)
    np.testing.assert_array_equal(loaded(X), transport(X))


def test_format_1_still_means_the_same_map():
    """The file is `every_kind()`, and the figures are what it gave when the file was written."""
    z, log_det = load_map(Path(__file__).parents[1] / "files" / "map_format_1.nc").forward(X)
    np.testing.assert_allclose(
        z,
        [[2.68030324976, 3.84078283511, 10.92656846618], [9.32108434256, 12.874486403, -11.57225248845]],
        rtol=1e-9,
    )
    np.testing.assert_allclose(log_det, [0.055919953711, 0.050537277407], rtol=1e-9)


def test_other_files_are_refused(tmp_path):
    xr.Dataset({"a": 1}).to_netcdf(tmp_path / "other.nc", engine="h5netcdf")
    with pytest.raises(ValueError, match="not a saved transport map"):
        load_map(tmp_path / "other.nc")
