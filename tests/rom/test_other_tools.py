"""Other tools' results and other forms of draws, each against the ROM of the clean form."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from numpyro.contrib.control_flow import scan

from ppl_rom import build_rom

DIMS = ("chain", "draw", "time", "cell")


@pytest.fixture
def clean(dense):
    return xr.DataArray(dense.trajectories(0.7 ** np.arange(6), draws=2, experiments=15), dims=DIMS, name="x")


def assert_same_map(dense, rom, clean, atol=1e-9, cutoff=1e-13):
    x = clean.values.reshape(-1, 1, *clean.shape[-2:]).astype(float)
    u = dense.optimal_map(dense.rows(x[:, :, :-1]), dense.rows(x[:, :, 1:]), rom.rank, cutoff)
    assert_allclose(dense.operator(rom), u, atol=atol)


def test_a_forecast_from_numpyro_with_integer_draws_on_dates(shared_data):
    path = shared_data / "arviz" / "example_flu_forecast_w_dates.nc"
    with pytest.raises(ValueError, match=r"no time axis.*source='posterior_predictive'"):
        build_rom(path)
    counts = xr.load_dataset(path, group="posterior_predictive").obs
    before, after = counts.values[..., :-1].astype(float), counts.values[..., 1:].astype(float)
    for source in (path, az.from_netcdf(path)):
        rom = build_rom(source, source="posterior_predictive")
        assert_allclose(rom.eigenvalues, np.vdot(before, after) / np.vdot(before, before))
    predicted = rom.predict(counts.isel(obs_dim_0=-1), 2)
    assert (predicted.obs_dim_0 == pd.to_datetime(["2023-01-06", "2023-01-07"]).values).all()


def test_pymc_results_need_an_axis_named(shared_data):
    path = shared_data / "arviz" / "centered_eight.nc"
    with pytest.raises(ValueError, match=r"no time axis.*school.*time_dim="):
        build_rom(path)
    for source in ("posterior", "prior"):
        theta = xr.load_dataset(path, group=source).theta.values
        rom = build_rom(path, source=source, time_dim="school", cutoff=0)
        before, after = theta[..., :-1], theta[..., 1:]
        assert_allclose(rom.eigenvalues, np.vdot(before, after) / np.vdot(before, before))


def test_measured_snapshots_with_time_last(dense, shared_data):
    path = shared_data / "fields" / "tower_temperature.nc"
    snapshots = xr.load_dataset(path).Tperturb
    rom = build_rom(path, rank=5, cutoff=1e-6)
    assert_same_map(dense, rom, snapshots.T, cutoff=1e-6)
    assert set(rom.basis.coords) >= {"z", "LAF"}


def test_plain_numpyro_names_each_variable_s_axes_apart():
    def model():
        def step(state, _):
            u, v = numpyro.deterministic("u", state[0]), numpyro.deterministic("v", state[1])
            return (0.9 * u + 0.1 * v, 0.5 * v), None

        start = numpyro.sample("start", dist.Normal().expand([3]))
        scan(step, (start[:2], start[2]), None, length=6)

    draws = numpyro.infer.Predictive(model, num_samples=20)(jax.random.key(0))
    dims = {name: [f"{name}_dim_{axis}" for axis in range(x.ndim - 1)] for name, x in draws.items()}
    group = xr.Dataset(
        {name: (["chain", "draw", *dims[name]], np.array(x[None])) for name, x in draws.items()}
    )
    rom = build_rom(
        xr.DataTree.from_dict({"prior": group}),
        source="prior",
        var_names=["u", "v"],
        time_dim="u_dim_0",
        rank=3,
    )
    assert_allclose(rom.eigenvalues, [0.9, 0.9, 0.5], atol=1e-4)
    with pytest.raises(ValueError, match=r"no time axis named 'u_dim_0' in .*start"):
        build_rom(group, var_names=["u", "start"], time_dim="u_dim_0")


def packed(x):
    stored = (x * 1e8).round().astype(np.int32)
    return stored.assign_attrs(scale_factor=1e-8, add_offset=0.0)


FORMS = {
    "Stan": lambda x: (x.copy(data=np.asfortranarray(x)).rename(time="x_dim_0"), {"time_dim": "x_dim_0"}),
    "table": lambda x: (x.to_series().unstack("cell"), {}),
    "unnamed table": lambda x: (
        pd.DataFrame(x.values.reshape(150, 6), pd.MultiIndex.from_product([range(30), range(5)])),
        {},
    ),
    "stacked": lambda x: (x.stack(sample=("chain", "draw")), {}),
    "JAX": lambda x: (x.copy(data=jnp.asarray(x.values)), {}),
    "big-endian": lambda x: (x.astype(">f8"), {}),
    "float32": lambda x: (x.astype(np.float32), {}),
    "integers": lambda x: ((1e8 * x).round().astype(np.int32), {}),
    "packed": lambda x: (packed(x), {}),
    "dates beside the axis": lambda x: (
        x.rename(time="Time").assign_coords(time=("Time", pd.date_range("2001", periods=5))),
        {},
    ),
    "360-day calendar": lambda x: (
        x.rename(time="t").assign_coords(t=xr.date_range("2001", periods=5, calendar="360_day")),
        {},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_give_the_same_map(dense, clean, form):
    draws, options = FORMS[form](clean)
    assert_same_map(dense, build_rom(draws, rank=3, cutoff=0, **options), clean, atol=1e-5)


@pytest.mark.parametrize("form", ["masked array", "_FillValue", "missing_value", "packed file"])
def test_fill_values_are_a_mask(clean, form, tmp_path):
    clean = clean.round(3).where(clean.cell != 2)
    if form == "masked array":
        draws = xr.DataArray(np.ma.masked_equal(clean.fillna(-9).values, -9), dims=DIMS, name="x")
    elif form == "packed file":
        draws, encoding = tmp_path / "x.nc", {"dtype": "i4", "scale_factor": 1e-3, "_FillValue": -99999}
        clean.to_netcdf(draws, engine="h5netcdf", encoding={"x": encoding})
    else:
        draws = clean.fillna(1e20).assign_attrs({form: 1e20})
    start = clean[0, 0, 0]
    predictions = [build_rom(each, rank=3).predict(start, 2) for each in (draws, clean)]
    xr.testing.assert_allclose(*predictions)


@pytest.mark.parametrize("group", ["posterior_predictive", "predictions"])
def test_weights_reach_predictions_and_repeated_draw_labels(dense, clean, group):
    labelled = clean.assign_coords(draw=np.arange(15) % 5)
    log_weights = xr.where(clean.draw < 8, 0, -np.inf).assign_coords(draw=labelled.draw)
    tree = xr.DataTree.from_dict(
        {group: labelled.to_dataset(), "sample_stats": xr.Dataset({"log_weights": log_weights})}
    )
    assert_same_map(dense, build_rom(tree, source=group, rank=3, cutoff=0), clean[:, :8])


@pytest.mark.parametrize("order", [[0, 2, 1, 3, 4], [0, 1, 1, 2, 3]])
@pytest.mark.parametrize("method", ["dmd", "opinf"])
def test_unsorted_and_repeated_times_are_refused_by_name(clean, order, method):
    dates = pd.date_range("2001", periods=5)[order]
    beside = clean.rename(time="step").assign_coords(date=("step", dates))
    for draws in (clean.assign_coords(time=order), clean.assign_coords(time=dates), beside):
        with pytest.raises(ValueError, match=r"'(time|step)'"):
            build_rom(draws, rank=2, method=method, time_dim=draws.dims[2])


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("options", [{}, {"method": "opinf", "rank": 3}, {"stable": True, "rank": 3}])
def test_scaled_draws_give_the_scaled_rom(clean, options, center):
    clean, start = clean + 1, clean[0, :3, 0] + 1
    plain = build_rom(clean, center=center, **options)
    for scale in (1e-7, 1e5):
        rom = build_rom(scale * clean, center=center, **options)
        assert_allclose(rom.predict(scale * start, 4) / scale, plain.predict(start, 4), atol=1e-6)


@pytest.mark.parametrize("center", [False, True])
def test_scaled_float32_draws_give_the_scaled_basis(clean, center):
    plain = build_rom(clean, center=center, method="pod")
    for scale in (1e-7, 1e5):
        rom = build_rom((scale * clean).astype(np.float32), center=center, method="pod")
        assert_allclose(rom.project(scale * clean) / scale, plain.project(clean), atol=1e-5)


@pytest.mark.parametrize(("center", "scale"), [(False, 1e-7), (True, 1e5)])
def test_a_program_in_other_units_gives_the_scaled_galerkin_rom(center, scale):
    def advance(x):
        return 0.9 * x + 0.1 * x * x[..., ::-1]

    def model():
        def step(x, _):
            return scale * advance(numpyro.deterministic("x", x) / scale), None

        scan(step, scale * numpyro.sample("start", dist.Normal().expand([4])), None, length=3)

    start = np.random.default_rng(0).standard_normal((12, 4))
    x = np.stack([start, advance(start), advance(advance(start))], axis=1)
    draws = xr.Dataset({"x": (DIMS[1:], scale * x), "start": (("draw", "cell"), start)})
    rom = build_rom(draws, model=model, rank=3, center=center)

    mean = center * x.mean(axis=(0, 1))
    modes = np.linalg.svd((x - mean).reshape(-1, 4))[2][:3]

    def project(states):
        return mean + (states - mean) @ modes.T @ modes

    assert_allclose(rom.predict(scale * start, 1)[:, 0] / scale, project(advance(project(start))), atol=1e-4)


def test_files_that_hold_no_draws_are_named(clean, tmp_path):
    clean.to_netcdf(tmp_path / "whole.nc", engine="h5netcdf")
    (tmp_path / "cut.nc").write_bytes((tmp_path / "whole.nc").read_bytes()[:3000])
    (tmp_path / "output.csv").write_text("lp__,x.1.1\n0,1\n")
    for name in ("cut.nc", "output.csv"):
        with pytest.raises(ValueError, match=f"{name} is not a results file"):
            build_rom(tmp_path / name)
    build_rom(clean, rank=2).save(tmp_path / "rom.nc")
    with pytest.raises(ValueError, match="holds a saved ROM, not draws"):
        build_rom(tmp_path / "rom.nc")
    with pytest.raises(ValueError, match="format 99"):
        build_rom(clean.to_dataset().assign_attrs(ppl_rom_layout=99))
    with pytest.raises(FileNotFoundError, match=r"absent.zarr"):
        build_rom(tmp_path / "absent.zarr")


def test_variables_must_count_the_same_trajectories(clean):
    draws = xr.Dataset({"u": clean, "v": clean.expand_dims(experiment=2)})
    with pytest.raises(ValueError, match=r"'v' has dims .* must count trajectories by"):
        build_rom(draws, var_names=["u", "v"])
