"""What `build_rom` and a ROM accept, what survives to the output, and what they refuse."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import sparse

from ppl_rom import build_rom
from ppl_rom.rom.subspace import tiles


@pytest.fixture
def x(dense):
    return dense.trajectories(0.7 ** np.arange(12))


@pytest.fixture
def field(x):
    """A float32 field with land, units and coordinates."""
    coords = {"time": 0.1 * np.arange(5), "lat": [-10.0, 0, 10], "lon": ("lon", np.arange(4), {"units": "°"})}
    dims = ("draw", "experiment", "time", "lat", "lon")
    sst = xr.DataArray(x.reshape(12, 4, 5, 3, 4).astype(np.float32), coords, dims, "sst", {"units": "K"})
    return sst.where((sst.lat != 0) | (sst.lon > 1))


def test_labels_and_land_survive(dense, x, field):
    rom = build_rom(field, rank=3, cutoff=0)
    predicted = rom.predict(field.isel(time=0), 4)
    xr.testing.assert_identical(predicted.isnull(), field.isel(time=slice(1, None)).isnull())
    assert (predicted.dtype, predicted.attrs, predicted.lon.attrs) == (
        np.float32,
        field.attrs,
        field.lon.attrs,
    )
    assert rom.basis.dims == ("mode", "lat", "lon")
    sea = field[0, 0, 0].notnull().values
    plain = build_rom(dense.results(x[..., sea.ravel()]), rank=3, cutoff=0)
    assert_allclose(predicted.values[..., sea], plain.predict(x[:, :, 0, sea.ravel()], 4), atol=1e-5)
    xr.testing.assert_allclose(rom.decode(rom.encode(field)), rom.project(field))
    assert_allclose(rom.predict(field.isel(time=-1), 2).time, [0.5, 0.6])


def test_states_go_by_label(field):
    rom = build_rom(field, rank=3)
    shuffled = field.isel(lat=[2, 0, 1]).transpose("lon", ..., "lat")
    xr.testing.assert_allclose(rom.project(shuffled), rom.project(field))
    other_order = build_rom(field.transpose("lat", "time", "experiment", "lon", "draw"), rank=3)
    xr.testing.assert_allclose(other_order.project(field), rom.project(field), atol=1e-5)
    with pytest.raises(ValueError, match="'lat' labels differ"):
        rom.project(field.assign_coords(lat=[1.0, 2, 3]))


def test_several_variables_count_equally_unless_scaled(dense, x):
    dims = ("draw", "experiment", "time")
    data = xr.Dataset({"u": ((*dims, "a"), x[..., :8]), "p": ((*dims, "mode"), 1e9 * x[..., 8:])})
    sizes = np.sqrt([part.var(axis=(0, 1, 2)).mean() for part in (x[..., :8], x[..., 8:])])
    for scales, divisors in [(None, np.repeat(sizes, [8, 4])), ({"u": 1, "p": 1e9}, 1)]:
        rom = build_rom(data, var_names=["u", "p"], rank=3, cutoff=0, scales=scales)
        expected = build_rom(dense.results(x / divisors), rank=3, cutoff=0).predict(x[:, :, 0] / divisors, 2)
        predicted = rom.predict(data.isel(time=0), 2)
        assert_allclose(np.concatenate([predicted.u, predicted.p / 1e9], -1), expected * divisors, atol=1e-9)
    assert rom.basis.p.dims == ("rom_mode", "mode")


@pytest.mark.parametrize("rows", [3, 7, 50])
def test_chunks_and_files_give_the_same_rom(dense, x, rows, monkeypatch, tmp_path):
    idata = dense.results(x, np.random.default_rng(0).standard_normal(x.shape[:2]))
    expected = dense.operator(build_rom(idata, rank=4, center=True))
    idata.to_netcdf(tmp_path / "draws.nc", engine="h5netcdf")
    monkeypatch.setattr(tiles, "LARGEST", 12 * rows)
    for source in (idata, tmp_path / "draws.nc"):
        assert_allclose(dense.operator(build_rom(source, rank=4, center=True)), expected, atol=1e-10)


def test_sources_and_other_tools_weights(dense, x):
    log_weights = np.random.default_rng(0).standard_normal(x.shape[:2])
    stats = xr.Dataset({"log_weights": (("chain", "draw", "experiment"), log_weights[None])})
    idata = dense.results(x, sample_stats=stats, prior=dense.results(x[::2])["posterior"].to_dataset())
    weights = np.exp(log_weights) / np.exp(log_weights).sum(axis=0)
    means = np.einsum("de,detc->etc", weights, x)[None]
    for source, (y, w) in {
        "posterior": (x, log_weights),
        "prior": (x[::2], None),
        "mean": (means, None),
    }.items():
        u = dense.optimal_map(dense.rows(y[:, :, :-1], w), dense.rows(y[:, :, 1:], w), 3)
        assert_allclose(dense.operator(build_rom(idata, source=source, rank=3, cutoff=0)), u, atol=1e-9)


def test_a_draw_of_zero_weight_may_be_broken(dense, x):
    log_weights = np.zeros(x.shape[:2])
    x[0], log_weights[0] = np.nan, -np.inf
    with_it, without = build_rom(dense.results(x, log_weights)), build_rom(dense.results(x[1:]))
    assert_allclose(dense.operator(with_it), dense.operator(without), atol=1e-9)


def test_the_state_is_preferred_to_its_noise_but_not_a_reading_to_the_state(dense, x):
    draws = dense.results(x)["posterior"].to_dataset()
    latent, computed = draws.x.assign_attrs(role="step_latent"), draws.x.assign_attrs(role="deterministic")
    assert (
        build_rom(
            xr.Dataset({"eps": latent, "u": computed, "nu": latent[..., 0, 0].drop_vars(["time", "cell"])})
        ).basis.name
        == "u"
    )
    with pytest.raises(ValueError, match=r"\['u', 'energy'\].*var_names="):
        build_rom(xr.Dataset({"u": latent, "energy": computed.sum("cell", keep_attrs=True)}))


MONTHS = pd.date_range("2003-07-01", periods=13, freq="MS")


@pytest.mark.parametrize(
    "dates",
    [
        MONTHS[:-1],
        MONTHS[:-1] + pd.Timedelta(days=14),
        MONTHS[:-1] + (MONTHS[1:] - MONTHS[:-1]) / 2,
        *(pd.date_range("2003-07-02", periods=12, freq=step) for step in ("ME", "QE", "YS", "30D", "6h")),
    ],
)
def test_dates_continue_past_the_draws(field, dates):
    dated = field.assign_coords(time=dates[:5])
    rom = build_rom(dated, rank=2, cutoff=0.01)
    predicted = rom.predict(dated.isel(time=3), 8)
    assert (predicted.time == dates[4:].values).all()
    assert (rom.predict(predicted.isel(time=3), 4).time == dates[8:].values).all()


def test_months_are_even_but_other_gaps_are_not(field):
    months = pd.date_range("2001-01-01", periods=5, freq="MS")
    dated = field.rename(time="date").assign_coords(date=months)
    assert (build_rom(dated).predict(dated.isel(date=0), 3).date == months[1:4]).all()
    for times in (
        [0, 1, 2, 4, 5],
        [4, 3, 2, 1, 0],
        months.delete(2).append(months[-1:] + pd.Timedelta("31D")),
    ):
        with pytest.raises(ValueError, match="even, increasing time steps"):
            build_rom(field.assign_coords(time=times))
        assert build_rom(field.assign_coords(time=times), method="pod", rank=2).rank == 2
    clocks = np.outer([1, 1, 2, 1], np.arange(5.0))
    with pytest.raises(ValueError, match=r"from 0\.0 to 2\.0"):
        build_rom(field.assign_coords(step_times=(("experiment", "time"), clocks)))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("where", [(0, 0, 0), (17, 2, 3)])
@pytest.mark.parametrize("options", [{}, {"center": True}, {"source": "mean"}])
def test_a_non_finite_draw_is_named(dense, value, where, options):
    x = dense.trajectories(np.ones(3), 300, draws=20)
    x[(*where, 5)] = value
    with pytest.raises(
        ValueError, match="'x' is not finite at .*draw={}, experiment={}, time={}".format(*where)
    ):
        build_rom(dense.results(x), **options)


BAD_DATA = {
    "no time axis": lambda field: field.isel(time=0),
    "Several variables": lambda field: xr.Dataset({"a": field, "b": field}),
    "complex": lambda field: field * 1j,
    "two or more times": lambda field: field.isel(time=[0]),
    "nothing to reduce": lambda field: field * 0,
    "is empty": lambda field: field.isel(draw=[]),
    "count trajectories": lambda field: field.isel(draw=0).rename(experiment="campaign"),
    "Label a plain array": lambda field: field.values,
    "can't be normalised": lambda field: field.assign_coords(log_weights=("draw", np.full(12, -np.inf))),
}
BAD_OPTIONS = {
    "positive integer": {"rank": 0.9},
    "not both": {"rank": 2, "energy": 0.9},
    r"in \(0, 1\]": {"energy": 99},
    "must be one of": {"method": "svd"},
    "model=": {"method": "galerkin"},
    "cutoff belongs": {"method": "pod", "cutoff": 0.1},
    "relative to": {"cutoff": 2},
    "prior_draws=": {"source": "prior"},
    "among these draws": {"var_names": "x"},
    "no time axis named 'date'": {"time_dim": "date"},
    "keys among": {"scales": {"x": 1}},
    "positive and finite": {"scales": {"sst": 0}},
    "broadcast to": {"inner_product": np.ones(5)},
    "positive on every cell": {"inner_product": np.arange(4) - 1},
    "symmetric": {"inner_product": sparse.csr_array(np.triu(np.ones((12, 12))))},
    "positive definite": {"inner_product": 2 * np.ones((12, 12)) - np.eye(12)},
}


@pytest.mark.parametrize("message", [*BAD_DATA, *BAD_OPTIONS])
def test_bad_input_is_named(field, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build_rom(BAD_DATA.get(message, lambda field: field)(field), **BAD_OPTIONS.get(message, {}))


def test_bad_calls_of_a_rom_are_named(field):
    rom, start = build_rom(field, rank=3), field[0, 0, 0]
    calls = {
        "must end in the state's": lambda: rom.encode(np.zeros((4, 3))),
        "needs the dims": lambda: rom.encode(start.isel(lat=0)),
        "NaN or inf": lambda: rom.project(start * np.nan),
        "ROM's rank, 3": lambda: rom.decode(np.zeros(4)),
        "positive integer": lambda: rom.predict(start, 0),
        "takes no params": lambda: rom.predict(start, 1, params={"nu": 1}),
        "from 1 to 3": lambda: rom.truncate(4),
        "basis alone": lambda: build_rom(field, method="pod").predict(start, 1),
        "Only method='dmd'": lambda: build_rom(field, method="pod").eigenvalues,
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(MemoryError, match=r"1,000,000,000,000 states would take 96,000\.0 GB"):
        rom.predict(start, 10**12)


def test_a_subspace_that_cannot_fit_is_refused_with_its_size():
    huge = np.broadcast_to(np.float32(1), (1000, 1000, 10**6))
    with pytest.raises(MemoryError, match=r"subspace of .* would take [\d,.]+ GB"):
        build_rom(xr.DataArray(huge, dims=("draw", "time", "cell")), rank=10**5)


def test_a_variable_in_kelvin_keeps_its_variation_beside_a_trace_gas():
    noise, dims = np.random.default_rng(0).standard_normal((2, 20, 5, 4)), ("experiment", "time", "cell")
    draws = xr.Dataset({"heat": (dims, 285 + noise[0]), "gas": (dims, 1e-7 * noise[1])}).astype(np.float32)
    rom = build_rom(draws, method="pod", var_names=["heat", "gas"])
    assert abs(rom.project(draws).heat - draws.heat).max() < 1e-3
