from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from ppl_rom import build_rom, load_rom
from ppl_rom.models import burgers

RATE, NOISE = 0.8, np.array([0.1, 0.2, 0.4])


def autoregression(experiments, times, seed=0, draw=lambda rng, shape: rng.standard_normal(shape)):
    """x' = 0.8 x + noise, with another noise level in each of three cells."""
    rng = np.random.default_rng(seed)
    states = [rng.standard_normal((experiments, 3))]
    for _ in range(times - 1):
        states.append(RATE * states[-1] + NOISE * draw(rng, (experiments, 3)))
    return xr.DataArray(np.stack(states, 1), {"time": np.arange(times)}, ("experiment", "time", "cell"), "x")


def exact_sd(steps):
    return np.sqrt(np.cumsum(RATE ** (2 * np.arange(steps))))[:, None] * NOISE


def half_width(bands):
    return ((bands.sel(band="upper") - bands.sel(band="lower")) / 2).values


def coverage(bands, truth):
    return float(((bands.sel(band="lower") <= truth) & (truth <= bands.sel(band="upper"))).mean())


@pytest.fixture(scope="module")
def rom():
    return build_rom(autoregression(300, 8), rank=3)


@pytest.mark.parametrize("prob", [0.5, 0.9])
def test_widths_match_the_closed_form(rom, prob):
    bands = rom.bands(np.array([0.5, -0.5, 0.5]), 5, prob=prob)
    ratio = half_width(bands) / (stats.norm.ppf((1 + prob) / 2) * exact_sd(5))
    # Each lead has 250 to 400 errors, which know a quantile to about 7%; a cell's profile adds 4%.
    assert np.abs(np.log(ratio)).max() < 0.27
    assert abs(np.log(ratio).mean()) < 0.1
    assert bands.dims == ("band", "time", "cell")
    assert_allclose(bands.sel(band="center"), rom.predict(np.array([0.5, -0.5, 0.5]), 5))


def test_an_uncertain_start_adds_its_variance(rom):
    starts = xr.DataArray(
        np.random.default_rng(1).standard_normal((4, 500, 3)), dims=("chain", "draw", "cell")
    )
    total = np.hypot(exact_sd(4), RATE ** np.arange(1, 5)[:, None])
    assert_allclose(half_width(rom.bands(starts, 4)), 1.645 * total, rtol=0.13)


def test_a_start_with_two_modes_spans_both(rom):
    starts = xr.DataArray(np.repeat([[-3.0] * 3, [3.0] * 3], 50, axis=0), dims=("draw", "cell"))
    # The 95% point of an even mixture is the 90% point of its upper half.
    expected = rom.predict(starts[-1], 1)[0] + stats.norm.ppf(0.9) * NOISE
    assert_allclose(rom.bands(starts, 1).sel(band="upper")[0], expected, rtol=0.04)


def test_an_uncertain_parameter_is_pooled_for_each_start():
    rates = xr.DataArray(np.linspace(0.5, 1, 40), dims="experiment")
    x = rates ** xr.DataArray(np.arange(4), dims="time") * autoregression(40, 1).isel(time=0, drop=True)
    rom = build_rom(xr.Dataset({"x": x, "rate": rates}), params="rate", rank=3)
    starts = xr.DataArray([[1.0, 1, 1], [2, 2, 2]], {"site": ["a", "b"]}, ("site", "cell"))
    bands = rom.bands(starts, 2, params={"rate": xr.DataArray(np.linspace(0.6, 0.9, 601), dims="draw")})
    expected = np.outer([0.615**2, 0.75**2, 0.885**2], [1, 2])
    assert_allclose(bands.isel(time=1, cell=0).transpose("band", "site"), expected, rtol=0.01)
    assert rom.parameters == ("rate",)


@pytest.mark.parametrize(
    "draw", [lambda rng, s: rng.standard_t(3, s), lambda rng, s: rng.exponential(1, s) - 1]
)
def test_heavy_tails_and_skew_are_covered(draw):
    rom, new = build_rom(autoregression(300, 6, draw=draw), rank=3), autoregression(1000, 6, 1, draw)
    assert abs(coverage(rom.bands(new.isel(time=0), 5), new[:, 1:].drop_vars("time").values) - 0.9) < 0.04


def test_one_long_record_is_held_out_in_blocks():
    rom = build_rom(autoregression(1, 1000), rank=3)
    bands = rom.bands(np.zeros(3), 400)
    assert bands.calibrated.values.tolist() == [True] * 200 + [False] * 200
    ratio = half_width(bands)[:30] / (1.645 * exact_sd(30))
    assert abs(np.log(ratio).mean()) < 0.15


def test_truncation_is_covered_on_burgers():
    problem = burgers.Burgers(grid=64, length=10)
    rom = build_rom(problem.simulate(0, 150), model=problem.model, rank=6)
    new = problem.simulate(1, 200)
    bands = rom.bands(new.x.isel(time=0), 9, params={"nu": new.nu})
    assert 0.85 < coverage(bands, new.x.values[:, 1:]) < 0.95  # between seeds, the sd is under 0.02


@given(st.floats(0.05, 0.9), st.floats(0.01, 0.09), st.integers(1, 20))
def test_bands_are_nested(rom, prob, more, steps):
    narrow, wide = (rom.bands(np.ones(3), steps, prob=each).values for each in (prob, prob + more))
    assert (np.diff([wide[0], narrow[0], narrow[1], narrow[2], wide[2]], axis=0) >= 0).all()


@pytest.mark.parametrize("unit", [1e-7, 1e5])
def test_bands_follow_the_units(rom, unit):
    scaled = build_rom(autoregression(300, 8) * unit, rank=3)
    assert_allclose(scaled.bands(unit * np.ones(3), 9) / unit, rom.bands(np.ones(3), 9), rtol=1e-4, atol=1e-6)


def test_bands_survive_a_file(rom, tmp_path):
    rom.save(tmp_path / "rom.nc")
    xr.testing.assert_identical(load_rom(tmp_path / "rom.nc").bands(np.ones(3), 9), rom.bands(np.ones(3), 9))


def test_what_has_no_bands_says_why(rom):
    old = load_rom(Path(__file__).parents[2] / "files" / "dmd_format_1.nc")
    for without in (old, rom.truncate(2)):
        with pytest.raises(ValueError, match="Build it again"):
            without.bands(without.center, 1)
    with pytest.raises(ValueError, match="probability"):
        rom.bands(np.ones(3), 1, prob=90)
    with pytest.raises(ValueError, match="equally weighted"):
        rom.bands(xr.Dataset({"x": ("cell", np.ones(3)), "log_weights": 0.0}), 1)


def test_encode_and_lift_can_be_traced():
    x = autoregression(9, 4).where(np.array([True, False, True]) & xr.ones_like(autoregression(9, 4), bool))
    data = xr.Dataset({"x": x, "level": x.isel(cell=0) + 1})
    rom = build_rom(data, var_names=["x", "level"], rank=2, center=True)
    found = jax.jit(lambda state: rom.lift(rom.encode(state)))({name: data[name].values for name in data})
    for name, expected in rom.project(data).items():
        assert_allclose(found[name], expected, atol=1e-5)
    with pytest.raises(TypeError, match="lift"):
        jax.jit(rom.decode)(np.ones(2))


def test_roll_out_is_predict_in_reduced_coordinates(rom):
    start = autoregression(5, 3).isel(time=0)
    xr.testing.assert_allclose(rom.decode(rom.roll_out(rom.encode(start), 4)), rom.predict(start, 4))
    assert_allclose(rom.roll_out(rom.encode(start.values), 4), rom.encode(rom.predict(start, 4)))


def test_galerkin_refuses_shuffled_times():
    problem = burgers.Burgers(grid=64, length=8)
    with pytest.raises(ValueError, match="unsorted or repeated"):
        build_rom(problem.simulate(0, 2).isel(time=[0, 1, 2, 3, 4, 5, 7, 6]), model=problem.model, rank=2)


def test_one_long_experiment_among_many_short_ones():
    lengths = xr.DataArray(np.where(np.arange(600) == 7, 30, 5), dims="experiment")
    rom = build_rom(xr.Dataset({"x": autoregression(600, 30), "n_steps": lengths}), rank=3)
    assert abs(np.log(half_width(rom.bands(np.zeros(3), 4)) / (1.645 * exact_sd(4))).mean()) < 0.15


def test_a_fold_that_blows_up_leaves_useful_bands(shared_data, tmp_path):
    wake = np.loadtxt(shared_data / "cylinder_galerkin" / "vonKarman_a.dat")[:, 1:]
    build_rom(xr.DataArray(wake[:2000], dims=("time", "cell")), method="opinf", rank=9).save(
        tmp_path / "r.nc"
    )
    rom = load_rom(tmp_path / "r.nc")
    assert rom.summary()["held_out_error"] > 1e3
    bands = rom.bands(wake[2200], 200)
    assert coverage(bands, wake[2201:2401]) > 0.9
    assert (half_width(bands) < np.ptp(wake, axis=0)).all()
    for far in (30 * wake[2200], xr.DataArray(30 * wake[2200:2210], dims=("draw", "cell"))):
        lower, _, upper = rom.bands(far, 1).values
        assert np.isneginf(lower).all() and np.isposinf(upper).all()
