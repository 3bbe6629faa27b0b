import jax
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from ppl_rom import build_rom


def pairs(dense, x, log_weights=None):
    return dense.rows(x[:, :, :-1], log_weights), dense.rows(x[:, :, 1:], log_weights)


def orbits(matrix, starts, times):
    return np.stack([starts @ np.linalg.matrix_power(matrix, t).T for t in range(times)], axis=-2)


@given(st.integers(0, 999), st.integers(1, 5), st.sampled_from([0, 0.03]), st.sampled_from([10, 200]))
def test_a_fixed_cutoff_gives_the_closed_form_with_unequal_weights(dense, seed, rank, cutoff, cells):
    x = dense.trajectories(0.6 ** np.arange(10), cells, draws=6, seed=seed)
    log_weights = np.random.default_rng(seed).standard_normal(x.shape[:2])
    rom = build_rom(dense.results(x, log_weights), rank=rank, cutoff=cutoff)
    u = dense.optimal_map(*pairs(dense, x, log_weights), rank, cutoff or 1e-12)
    assert_allclose(dense.operator(rom), u, atol=1e-8)
    assert_allclose(rom.predict(x[0, 0, 0], 6), orbits(u, x[0, 0, 0], 7)[1:], atol=1e-8)


@pytest.mark.parametrize(
    ("spectrum", "cutoff"),
    [(0.85 ** np.arange(400), 1e-12), (1 / np.arange(1, 401), 0.02), (np.arange(1, 401) ** -0.3, 0)],
)
def test_large_problems_are_within_one_percent_of_the_optimum(dense, spectrum, cutoff):
    x = dense.trajectories(spectrum, 500, draws=40)
    a, b = pairs(dense, x)
    rom = build_rom(dense.results(x), rank=10, cutoff=cutoff)
    error = np.linalg.norm(b - a @ dense.operator(rom).T)
    assert error <= 1.01 * np.linalg.norm(b - a @ dense.optimal_map(a, b, 10, cutoff or 1e-12).T)
    assert_allclose(rom.summary()["one_step_error"][-1], error / np.linalg.norm(dense.rows(x)), rtol=1e-4)


def test_a_predictable_part_that_hides_in_noise_is_found(dense):
    rng = np.random.default_rng(0)
    first = rng.standard_normal((400, 4, 20))
    second = 1.3 * first @ np.eye(20, 500, 20) + rng.standard_normal((400, 4, 500))
    x = np.stack([30 * first @ np.eye(20, 500), second], axis=2)
    a, b = pairs(dense, x)
    u = dense.operator(build_rom(dense.results(x), rank=20, cutoff=0.3))
    assert np.linalg.norm(b - a @ u.T) <= 1.001 * np.linalg.norm(b - a @ dense.optimal_map(a, b, 20, 0.3).T)


@pytest.mark.parametrize("cutoff", [None, 0])
def test_has_no_gram_floor(dense, cutoff):
    x = dense.trajectories(0.1 ** np.arange(11), 500, draws=30, noise=0)
    rom = build_rom(dense.results(x), rank=11, cutoff=cutoff)
    assert np.linalg.norm(rom.predict(x[:, :, 0], 4) - x[:, :, 1:]) < 1e-13 * np.linalg.norm(x)
    assert rom.summary()["rollout_error"] < 1e-13


def test_eigenvalues_and_modes_are_those_of_the_system():
    rng = np.random.default_rng(0)
    turn = 0.9 * np.array([[np.cos(0.3), -np.sin(0.3), 0], [np.sin(0.3), np.cos(0.3), 0], [0, 0, -0.5]])
    shapes = rng.standard_normal((30, 3))
    x = xr.DataArray(orbits(turn, np.ones(3), 40) @ shapes.T, dims=("time", "cell"))
    rom = build_rom(x, rank=3)
    assert_allclose(rom.eigenvalues, [0.9 * np.exp(0.3j), 0.9 * np.exp(-0.3j), -0.45], atol=1e-9)
    modes = rom.modes.values
    system = shapes @ turn @ np.linalg.pinv(shapes)
    assert_allclose(modes @ system.T, rom.eigenvalues.values[:, None] * modes, atol=1e-9)
    assert_allclose(np.linalg.norm(modes, axis=1), 1)


@pytest.mark.parametrize(("experiments", "times"), [(8, 5), (1, 40)])
def test_the_default_cutoff_resists_noise_that_near_copies_hide(dense, experiments, times):
    """Holding out draws would not show the overfit, as each has near copies among the others."""
    rng = np.random.default_rng(0)
    turn = 0.99 * np.linalg.qr(rng.standard_normal((4, 4)))[0]
    shapes = np.linalg.qr(rng.standard_normal((33, 4)))[0]

    def records(count):
        clean = orbits(turn, rng.standard_normal((count, 4)), times) @ shapes.T
        return clean + 0.02 * rng.standard_normal(clean.shape)

    x = records(experiments) + 1e-5 * rng.standard_normal((20, experiments, times, 33))
    new = records(50)
    errors = [
        np.linalg.norm(rom.predict(new[:, 0], 4) - new[:, 1:5]) / np.linalg.norm(new[:, 1:5])
        for rom in (build_rom(dense.results(x), rank=6, cutoff=cutoff) for cutoff in (None, 0))
    ]
    assert errors[0] < 0.1 < errors[1]


def test_the_default_cutoff_keeps_weak_directions_that_predict(dense):
    rng = np.random.default_rng(0)
    sizes = 0.95 ** np.arange(120)
    shift = np.roll(np.eye(120), 60, axis=0)  # the largest directions next come from the 60th on
    x = (orbits(shift, rng.standard_normal((40, 5, 120)), 3) * sizes) @ np.eye(120, 400)
    summary = build_rom(dense.results(x), rank=15).summary()
    assert summary["directions_kept"] >= 75
    assert summary["one_step_error"][-1] < summary["pod_error"][-1]


def test_the_search_goes_on_while_more_directions_pay(dense):
    rng = np.random.default_rng(0)
    turn = np.linalg.qr(rng.standard_normal((300, 300)))[0]  # every direction feeds the leading ones
    x = (orbits(turn, rng.standard_normal((300, 5, 300)), 2) * 0.98 ** np.arange(300)) @ np.eye(300, 400)
    assert build_rom(dense.results(x), rank=60).summary()["directions_kept"] == 300


def test_the_rank_stays_when_the_cutoff_lowers_the_operator_s(dense):
    rom = build_rom(dense.results(dense.trajectories(0.3 ** np.arange(10))), rank=6, cutoff=0.05)
    assert rom.rank == 6
    assert np.linalg.matrix_rank(dense.operator(rom)) == rom.summary()["directions_kept"] == 3
    assert_allclose(rom.basis.values @ rom.basis.values.T, np.eye(6), atol=1e-12)


def test_snapshots_are_paired_within_a_trajectory_and_its_length(dense):
    x = orbits(0.5 * np.eye(3), np.random.default_rng(0).standard_normal((3, 4, 3)), 6)
    lengths = np.array([6, 2, 1, 4])
    x[:, np.arange(6) >= lengths[:, None]] = np.nan
    constants = xr.Dataset({"n_steps": ("experiment", lengths)})
    for source in ("posterior", "mean"):
        rom = build_rom(dense.results(x, constant_data=constants), rank=3, source=source, cutoff=0)
        assert_allclose(dense.operator(rom), 0.5 * np.eye(3), atol=1e-12)
        assert rom.summary()["rollout_error"] < 1e-12


def test_truncating_equals_building_at_that_rank(dense):
    idata = dense.results(dense.trajectories(0.7 ** np.arange(10)))
    cut, built = build_rom(idata, rank=8, cutoff=0).truncate(3), build_rom(idata, rank=3, cutoff=0)
    assert_allclose(dense.operator(cut), dense.operator(built), atol=1e-12)
    assert_allclose(cut.summary().by_rank, built.summary().by_rank, atol=1e-12)
    assert "rollout_error" not in cut.summary().data


def test_step_is_a_jax_function_that_agrees_with_predict(dense, precision):
    x = dense.trajectories(0.7 ** np.arange(10)) + 1
    rom = build_rom(dense.results(x), rank=4, center=True)
    z = rom.encode(x[0, :, 0])
    stepped = jax.jit(jax.vmap(rom.step))(z)
    assert stepped.dtype == precision
    assert_allclose(rom.decode(stepped), rom.predict(rom.decode(z), 1)[:, 0], atol=1e-5)
    eigenvalues = np.linalg.eigvals(jax.jacobian(rom.step)(z[0]))
    assert_allclose(np.sort_complex(eigenvalues), np.sort_complex(rom.eigenvalues), atol=1e-5)


@pytest.mark.parametrize("scale", [1e-7, 1e5])
def test_units_do_not_matter(dense, scale):
    x = dense.trajectories(0.7 ** np.arange(30))
    plain, scaled = build_rom(dense.results(x)), build_rom(dense.results(scale * x))
    assert_allclose(dense.operator(scaled), dense.operator(plain), atol=1e-9)
