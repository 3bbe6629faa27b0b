"""A subspace never changes, and its inner product may give some cells no weight."""

from dataclasses import FrozenInstanceError

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from ppl_rom import build_rom
from ppl_rom.results.read import read_draws
from ppl_rom.rom.subspace.subspace import span


def test_growing_leaves_a_subspace_as_it_was(dense):
    x = dense.trajectories(0.98 ** np.arange(400), draws=25)
    group = xr.Dataset({"x": (("draw", "experiment", "time", "cell"), x)})
    small = span(read_draws({"posterior": group}, "posterior", None, None)).resolve(lambda _: 5, 5)
    coordinates, outside = small.coordinates.copy(), small.outside.copy()
    first, second = small.widen(150), small.widen(150)
    assert first.size > small.size and first.outside_energy < small.outside_energy
    assert_array_equal(first.coordinates, second.coordinates)
    assert_array_equal(small.coordinates, coordinates)
    assert_array_equal(small.outside, outside)
    with pytest.raises(FrozenInstanceError):
        small.complete = True


@pytest.mark.parametrize("at_pole", [0.0, np.cos(np.deg2rad(np.float32(90)))])
def test_a_pole_has_no_say_in_the_modes_but_is_forecast(at_pole):
    rng = np.random.default_rng(0)
    weights = np.append(np.cos(np.deg2rad(np.arange(0, 90, 15))), at_pole)
    noise = xr.DataArray(rng.standard_normal((20, 7)) * [1, 1, 1, 1, 1, 1, 100], dims=("time", "lat"))
    energies = np.linalg.svd(noise[:, :-1] * np.sqrt(weights[:-1]), compute_uv=False) ** 2
    captured = build_rom(noise, method="pod", rank=3, inner_product=weights).summary()["variance_captured"]
    assert_allclose(captured, energies.cumsum()[:3] / energies.sum())

    phases = 0.3 * np.arange(40)[:, None] + rng.uniform(0, 6, 7)
    waves = xr.DataArray(np.cos(phases), dims=("time", "lat"))
    rom = build_rom(waves, inner_product=weights)
    assert_allclose(rom.predict(waves[0], 39), waves[1:], atol=1e-6)
    assert_allclose(rom.bands(waves[0], 3), np.broadcast_to(waves[1:4], (3, 3, 7)), atol=1e-4)

    noisy = waves + 0.1 * rng.standard_normal(waves.shape)
    lower, _, upper = build_rom(noisy, rank=2, inner_product=weights).bands(noisy[0], 3).values
    widths = (upper - lower).mean(axis=0)
    assert 0.3 < widths[-1] / widths[:-1].mean() < 3


def test_weights_that_are_all_zero_are_refused():
    with pytest.raises(ValueError, match="positive on every cell"):
        build_rom(xr.DataArray(np.eye(4), dims=("time", "lat")), inner_product=np.zeros(4))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_weight_of_zero_does_not_pass_for_a_mask(dtype):
    x = xr.DataArray(np.random.default_rng(0).standard_normal((20, 4)).astype(dtype), dims=("time", "cell"))
    weights = np.array([1.0, 2, 1, 0])
    with pytest.raises(ValueError, match="cells of zero weight"):
        build_rom(x.where(x.cell < 3, 1e20), inner_product=weights)
    expected = build_rom(x[:, :3], rank=2, inner_product=weights[:3]).predict(x[0, :3], 3)
    for filled in (x.where(x.cell < 3), x.where(x.cell < 3, -9999)):
        rom = build_rom(filled, rank=2, inner_product=weights)
        assert_allclose(rom.predict(filled[0], 3)[:, :3], expected, atol=1e-5)
