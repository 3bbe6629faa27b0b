"""If one of these fails, xarray has changed an internal that `ppl_rom/internals/of_xarray.py` uses."""

import numpy as np
import pytest
import xarray as xr

from ppl_rom.internals.of_xarray import LazyArray, in_memory

VALUES = np.arange(24.0).reshape(4, 6)


def test_in_memory_tells_arrays_from_files_and_graphs(tmp_path):
    changed = "xarray.Variable._in_memory has changed"
    held = xr.Dataset({"x": (("a", "b"), VALUES)})
    assert hasattr(held.x.variable, "_in_memory"), changed
    assert in_memory(held.x.variable) and not in_memory(held.chunk().x.variable), changed
    held.to_netcdf(tmp_path / "x.nc", engine="h5netcdf")
    with xr.open_dataset(tmp_path / "x.nc") as opened:
        assert not in_memory(opened.x.variable), changed
        assert in_memory(opened.load().x.variable), changed


@pytest.mark.parametrize(
    ("key", "size"), [(np.s_[1, 2:5], 3), (np.s_[-1, -1], 1), (np.s_[::-2], 12), (np.s_[[2, 1], 0], 2)]
)
def test_a_lazy_array_reads_only_what_is_asked_for(key, size):
    changed, sizes = "xarray.core.indexing has changed", []

    def read(slices):
        assert [type(each) for each in slices] == [slice, slice], changed
        sizes.append(VALUES[tuple(slices)].size)
        return VALUES[tuple(slices)]

    part = xr.Variable(("a", "b"), LazyArray(read, VALUES.shape, VALUES.dtype).as_data())[key]
    assert not sizes and not in_memory(part), changed
    np.testing.assert_array_equal(part.values, VALUES[key], changed)
    assert sizes == [size], changed
