"""Operator inference, and DMD with parameters, inputs or a constraint, through `build_rom`."""

import tracemalloc

import jax
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

from ppl_rom import build_rom, load_rom

DIMS = ("experiment", "time", "cell")
OPTIONS = {"method": "opinf", "rank": 3, "var_names": "x", "params": ["nu"], "inputs": ["u"]}


def forced_map(seed=0, count=12, times=15):
    """A quadratic map of rank 3 in 7 cells, affine in `nu`. The input at time t drives the step from t."""
    fixed, rng = np.random.default_rng(99), np.random.default_rng(seed)
    linear, slope = 0.8 * np.linalg.qr(fixed.normal(size=(3, 3)))[0], 0.05 * fixed.normal(size=(3, 3))
    quadratic, drive = 0.03 * fixed.normal(size=(3, 3, 3)), 0.2 * fixed.normal(size=(2, 3))
    modes = np.linalg.qr(fixed.normal(size=(7, 3)))[0].T
    nu, u, z = (
        rng.uniform(0, 1, (count, 1)),
        rng.normal(size=(count, times, 2)),
        [rng.normal(size=(count, 3))],
    )
    for time in range(times - 1):
        products = np.einsum("ijl,bj,bl->bi", quadratic, z[-1], z[-1])
        z.append(0.1 + z[-1] @ linear + nu * (z[-1] @ slope + products) + u[:, time] @ drive)
    x = np.stack(z, axis=1) @ modes
    return xr.Dataset({"x": (DIMS, x), "nu": ("experiment", nu[:, 0]), "u": ((*DIMS[:2], "source"), u)})


def forecast(rom, data):
    steps = data.sizes["time"] - 1
    inputs = {"u": data.u.values[:, :steps]} if rom.inputs else None
    return rom.predict(data.x.values[:, 0], steps, params={"nu": data.nu.values}, inputs=inputs).values


def gap(estimate, truth):
    return np.linalg.norm(estimate - truth) / np.linalg.norm(truth)


@pytest.fixture(scope="module")
def exact():
    return build_rom(forced_map(), **OPTIONS)


def test_recovers_a_forced_parametric_quadratic_map(exact):
    new = forced_map(seed=1)
    assert gap(forecast(exact, new), new.x.values[:, 1:]) < 1e-6
    assert (exact.parameters, exact.inputs) == (("nu",), ("u",))
    assert exact.summary()["continuous"] == exact.summary()["input_lead"] == 0


def test_finds_inputs_that_drive_the_step_to_their_time():
    data, new = forced_map(), forced_map(seed=1)
    rom = build_rom(data.assign(u=data.u.roll(time=1)), **OPTIONS)
    assert rom.summary()["input_lead"] == 1
    assert gap(forecast(rom, new), new.x.values[:, 1:]) < 1e-6


def test_reads_arguments_from_constant_data_by_label():
    data = forced_map().assign_coords(experiment=np.arange(12), time=np.arange(15))
    constants = data[["nu", "u"]].isel(experiment=slice(None, None, -1)).transpose("source", "time", ...)
    draws = data[["x"]].isel(time=slice(3, None)).expand_dims(chain=1, draw=2)
    rom = build_rom(xr.DataTree.from_dict({"posterior": draws, "constant_data": constants}), **OPTIONS)
    new = forced_map(seed=1)
    assert gap(forecast(rom, new), new.x.values[:, 1:]) < 1e-6


def test_learns_the_lorenz_flow_to_fourth_order():
    def lorenz(seed, step, times):
        rng, paths = np.random.default_rng(seed), []
        for rho in (rhos := rng.uniform(24, 32, 6)):

            def rate(_, x, rho=rho):
                return [10 * (x[1] - x[0]), x[0] * (rho - x[2]) - x[1], x[0] * x[1] - 8 / 3 * x[2]]

            at, start = step * np.arange(times), rng.normal([0, 0, 25], 6)
            paths.append(solve_ivp(rate, at[[0, -1]], start, "DOP853", at, rtol=1e-10, atol=1e-10).y.T)
        return xr.Dataset({"x": (DIMS, paths), "nu": ("experiment", rhos)})

    errors = []
    for step in (0.02, 0.01):
        rom = build_rom(lorenz(0, step, round(2.4 / step)), method="opinf", rank=3, params="nu")
        new = lorenz(1, step, round(0.4 / step) + 1)
        errors.append(gap(forecast(rom, new), new.x.values[:, 1:]))
        assert rom.summary()["continuous"] == rom.summary()["energy_preserving"] == 1
    assert errors[1] < 1e-4 and errors[0] > 10 * errors[1]


@pytest.mark.parametrize("source", ["posterior", "mean"])
def test_parametric_dmd_is_the_weighted_least_squares_fit(source):
    rng = np.random.default_rng(0)
    x, nu, log_weights = rng.normal(size=(40, 6, 30, 4)), rng.normal(size=(40, 6)), rng.normal(size=(40, 6))
    lengths = np.array([30, 5, 12, 30, 2, 20])
    x[:, np.arange(30) >= lengths[:, None]] = np.nan
    batch = ("draw", "experiment")
    draws = xr.Dataset({"x": (("draw", *DIMS), x), "nu": (batch, nu), "log_weights": (batch, log_weights)})
    tree = xr.DataTree.from_dict(
        {"posterior": draws, "constant_data": xr.Dataset({"n_steps": ("experiment", lengths)})}
    )
    rom = build_rom(tree, rank=4, params=["nu"], cutoff=0.0, source=source)

    weights = np.exp(log_weights) / np.exp(log_weights).sum(axis=0)
    if source == "mean":
        x, nu = np.einsum("de,detc->etc", weights, x)[None], (weights * nu).sum(axis=0)[None]
        weights = np.ones_like(nu)

    def features(states, nu):
        affine = np.insert(states, 0, 1, axis=-1)
        return np.concatenate([affine, affine * nu], axis=-1)

    roots, counted = np.sqrt(weights)[..., None, None], np.isfinite(x[:, :, 1:, 0])
    before, after = roots * features(x[:, :, :-1], nu[..., None, None]), roots * x[:, :, 1:]
    operator = np.linalg.lstsq(before[counted], after[counted])[0]
    starts = rng.normal(size=(5, 4))
    found = rom.predict(starts, 1, params={"nu": 0.7}).values[:, 0]
    np.testing.assert_allclose(found, features(starts, 0.7) @ operator, atol=1e-9)


def test_noisy_dynamics_keep_their_damping():
    """Long runs of the right model die out, though the draws go on: that must not count against it."""
    rng, turn = np.random.default_rng(0), 0.99 * np.exp(0.3j)
    z = [7 * rng.normal(size=(10, 2)).view(complex)]
    for _ in range(399):
        z.append(turn * z[-1] + rng.normal(size=(10, 2)).view(complex))
    rom = build_rom(xr.DataArray(np.stack(z, axis=1).view(float), dims=DIMS), method="opinf", rank=2)
    amplitude = np.linalg.norm(rom.predict(np.array([10.0, 0]), 100).values[-1])
    # The modulus has a standard error of 0.0016 on 4,000 steps, which is 16% after 100 of them.
    assert 0.6 < amplitude / (10 * 0.99**100) < 1.6


def test_growth_is_left_alone_by_default():
    x = np.random.default_rng(0).normal(size=(8, 1, 2)) * 1.1 ** np.arange(10)[:, None]
    rom = build_rom(xr.DataArray(x, dims=DIMS), method="opinf", rank=2)
    np.testing.assert_allclose(rom.predict(x[0, 0], 30)[-1], 1.1**30 * x[0, 0], rtol=1e-4)
    assert rom.summary()["bounded"] == 0


@settings(max_examples=6)
@given(*3 * [st.sampled_from([1e-7, 1.0, 1e5])], st.sampled_from(["dmd", "opinf"]))
def test_units_do_not_matter(state, parameter, drive, method):
    data, new = forced_map(), forced_map(seed=1)
    data["x"] = data.x + 0.02 * np.random.default_rng(0).normal(size=data.x.shape)

    def rescaled(each):
        return each.assign(x=state * each.x, nu=parameter * (each.nu + 273), u=drive * each.u)

    plain, scaled = (build_rom(each, **OPTIONS | {"method": method}) for each in (data, rescaled(data)))
    with jax.enable_x64():  # in float32, nu + 273 has lost digits
        assert gap(forecast(scaled, rescaled(new)) / state, forecast(plain, new)) < 1e-7


@pytest.mark.parametrize("options", [{}, {"stable": True}, {"method": "dmd", "stable": True}])
def test_files_and_jax_steps_agree_with_predict(options, precision, tmp_path):
    rom, new = build_rom(forced_map(), **OPTIONS | options), forced_map(seed=1, times=2)
    rom.save(tmp_path / "rom.nc")
    loaded, expected = load_rom(tmp_path / "rom.nc"), forecast(rom, new)
    np.testing.assert_array_equal(forecast(loaded, new), expected)
    stepped = jax.jit(loaded.step)(rom.encode(new.x.values[:, 0]), {"nu": new.nu.values}, new.u.values[:, 0])
    assert gap(stepped, rom.encode(expected[:, 0])) < (1e-5 if precision == "float32" else 1e-12)


def test_truncation_holds_the_other_modes_at_their_mean(exact):
    mean, z = exact.encode(forced_map().x.values).mean(axis=(0, 1)), np.array([0.3, -0.5])
    forcing = {"params": {"nu": 0.4}, "inputs": np.ones((1, 2))}
    expected = exact.roll_out(np.append(z, mean[2]), 1, **forcing)[:, :2]
    np.testing.assert_allclose(exact.truncate(2).roll_out(z, 1, **forcing), expected)


def test_stable_roll_outs_stay_bounded_from_anywhere(exact):
    rom, new = build_rom(forced_map(), **OPTIONS, stable=True), forced_map(seed=1)
    assert gap(forecast(rom, new), new.x.values[:, 1:]) < 1e-6
    starts = np.random.default_rng(0).normal(size=(20, 3)) * np.geomspace(1, 1e6, 20)[:, None]
    forcing = {"params": {"nu": 30.0}, "inputs": np.ones((500, 2))}
    assert not np.isfinite(exact.roll_out(starts, 500, **forcing)).all()
    sizes = np.linalg.norm(rom.roll_out(starts, 500, **forcing), axis=-1).max(axis=1)
    assert (sizes < np.linalg.norm(starts, axis=-1) + 30).all()


def test_stable_dmd_moves_only_the_unstable_eigenvalues():
    values = np.array([1.03 * np.exp(0.4j), 0.7 * np.exp(1j)])
    x = np.random.default_rng(0).normal(size=(30, 1, 4)).view(complex) * values ** np.arange(8)[:, None]
    rom = build_rom(xr.DataArray(x.view(float), dims=DIMS), rank=4, stable=True)
    assert np.abs(rom.eigenvalues).max() <= 1 and np.abs(rom.truncate(3).eigenvalues).max() <= 1
    np.testing.assert_allclose(rom.eigenvalues[::2], [np.exp(0.4j), values[1]], atol=5e-3)


@pytest.mark.parametrize("columns", [[0, 1, 8], list(range(9))], ids=["three", "nine"])
def test_cylinder_wake_grows_and_settles_on_its_limit_cycle(shared_data, columns):
    table = np.loadtxt(shared_data / "cylinder_galerkin" / "vonKarman_a.dat")
    data = xr.DataArray(table[:, 1:][:, columns], {"time": table[:, 0]}, ("time", "coefficient"))
    rom = build_rom(data[data.time < 200], method="opinf")
    path = rom.predict(data.sel(time=50), 2500).sel(time=slice(250, 300)).values
    pair = path[:, 0] + 1j * path[:, 1]
    assert np.abs(pair).mean() == pytest.approx(2.304, rel=0.02)
    assert abs(np.diff(np.unwrap(np.angle(pair))).mean()) / 0.1 == pytest.approx(1.125, rel=0.02)


def test_memory_does_not_grow_as_snapshots_times_features():
    x = np.random.default_rng(0).normal(size=(10, 10, 400, 20)).cumsum(axis=2)
    tracemalloc.start()
    build_rom(xr.DataArray(x, dims=("draw", *DIMS)), method="opinf", rank=20, stable=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.8 * x[..., 0].nbytes * 231  # 231 features


@pytest.mark.parametrize("times", [2, 3])
def test_the_fewest_snapshots_give_a_model(times):
    x = np.random.default_rng(0).normal(size=(times, 5))
    rom = build_rom(xr.DataArray(x, dims=DIMS[1:]), method="opinf")
    assert np.isfinite(rom.predict(x[0], 3)).all()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"params": ["mu"]}, r"names 'mu', but .* hold only \['nu', 'u'\]"),
        ({}, {"params": ["u"]}, "belongs in inputs="),
        ({}, {"inputs": ["nu"]}, "belongs in params="),
        ({}, {"inputs": ["x"]}, "part of the state"),
        ({}, {"stable": "yes"}, "stable must be"),
        ({"nu": 0.1}, {}, "the same in all the draws"),
        ({"u": lambda data: data.u.where(data.time != 4)}, {}, "'u' has missing"),
        ({"nu": (("experiment", "cell_2"), np.tile(np.eye(12), 40))}, {}, "the limit is 1,500"),
    ],
)
def test_bad_options_are_named(change, options, message):
    with pytest.raises(ValueError, match=message):
        build_rom(forced_map().assign(change), **OPTIONS | options)


def test_rank_limit_and_missing_values_are_named(exact):
    noise = xr.DataArray(np.random.default_rng(0).normal(size=(100, 60)), dims=DIMS[1:])
    with pytest.raises(ValueError, match="a rank of at most 53"):
        build_rom(noise, method="opinf", rank=54)
    with pytest.raises(ValueError, match="nu"):
        exact.predict(np.ones(7), 1, inputs=np.ones((1, 2)))
    with pytest.raises(ValueError, match="inputs"):
        exact.predict(np.ones(7), 1, params={"nu": 0.5})


def test_a_file_holds_no_draws_of_the_params(tmp_path):
    data = forced_map()
    rom = build_rom(data, **OPTIONS | {"method": "dmd", "stable": True})
    rom.save(tmp_path / "first.nc")
    load_rom(tmp_path / "first.nc").save(tmp_path / "rom.nc")
    secrets = np.append(data.nu, (data.nu - data.nu.mean()) / data.nu.std())
    for name in ("first.nc", "rom.nc"):
        for array in xr.load_dataset(tmp_path / name, group="dynamics").values():
            assert not np.isclose(array.values[..., None], secrets, rtol=1e-9, atol=0).any()
        with pytest.raises(ValueError, match="Truncate before saving"):
            load_rom(tmp_path / name).truncate(2)
