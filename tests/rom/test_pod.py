import tracemalloc

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

from ppl_rom import build_rom

SPECTRA = {
    "geometric": 0.85 ** np.arange(400),
    "algebraic": 1 / np.arange(1, 401),
    "slow": np.arange(1, 401) ** -0.3,
    "noise floor": np.maximum(0.7 ** np.arange(400), 0.01),
    "cliff": np.where(np.arange(400) < 45, 1 - np.arange(400) / 200, 0.02),
}


def projector(rom):
    return rom.basis.values.T @ rom.basis.values


@given(st.integers(0, 999), st.integers(1, 6), st.integers(1, 3), st.sampled_from([8, 90]))
def test_matches_the_dense_svd_with_unequal_weights(dense, seed, rank, experiments, cells):
    x = dense.trajectories(0.7 ** np.arange(8), cells, draws=5, experiments=experiments, seed=seed)
    log_weights = 2 * np.random.default_rng(seed).standard_normal(x.shape[:2]) + 50 * np.arange(experiments)
    rom = build_rom(dense.results(x, log_weights), rank=rank, method="pod")
    _, values, axes = np.linalg.svd(dense.rows(x, log_weights), full_matrices=False)
    assert_allclose(projector(rom), axes[:rank].T @ axes[:rank], atol=1e-8)
    assert_allclose(rom.summary()["variance_captured"], np.cumsum(values**2)[:rank] / np.sum(values**2))


@pytest.mark.parametrize("name", SPECTRA)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_problems_are_within_one_percent_of_the_optimum(dense, name, dtype):
    x = dense.trajectories(SPECTRA[name], 500, draws=30).astype(dtype)
    log_weights = np.random.default_rng(1).standard_normal(x.shape[:2])
    rom = build_rom(dense.results(x, log_weights), rank=20, method="pod")
    c = dense.rows(x, log_weights)
    error = np.linalg.norm(c - c @ projector(rom))
    assert error <= 1.01 * np.linalg.norm(np.linalg.svd(c, compute_uv=False)[20:])
    assert_allclose(rom.summary()["projection_error"][-1], error / np.linalg.norm(c), rtol=1e-6)
    assert_allclose(rom.basis.values @ rom.basis.values.T, np.eye(20), atol=1e-12)


def test_a_rare_direction_is_not_missed():
    x = np.zeros((4000, 2, 400))
    x[..., :20] = np.random.default_rng(0).standard_normal((4000, 2, 20))
    x[1234] = 1e3 * np.eye(400)[-1]
    rom = build_rom(xr.DataArray(x, dims=("draw", "time", "cell")), rank=1, method="pod")
    assert abs(rom.basis[0, -1]) > 0.999


@pytest.mark.parametrize("cells", [60, 600])
def test_has_no_gram_floor(dense, cells):
    x = dense.trajectories(0.5 ** np.arange(60), cells, draws=20)
    rom = build_rom(dense.results(x), rank=40, method="pod")
    values = np.linalg.svd(dense.rows(x), compute_uv=False)
    optimum = np.linalg.norm(values[40:]) / np.linalg.norm(values)
    assert optimum < 2e-12
    assert np.linalg.norm(rom.project(x) - x) / np.linalg.norm(x) < 1.01 * optimum
    assert_allclose(rom.summary()["projection_error"][-1], optimum, rtol=0.01)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("cells", [30, 500])
def test_a_rank_above_the_numerical_rank_is_cut(dense, dtype, cells):
    x = np.repeat(dense.trajectories(np.ones(7), cells, draws=10), 3, axis=0).astype(dtype)
    with pytest.warns(UserWarning, match="numerical rank.* rank 7"):
        assert build_rom(dense.results(x), rank=12, method="pod").rank == 7


@pytest.mark.parametrize("energy", [0.5, 0.9, 0.99])
def test_energy_picks_the_least_rank_that_captures_it(dense, energy):
    x = dense.trajectories(SPECTRA["algebraic"], draws=30)
    squares = np.linalg.svd(dense.rows(x), compute_uv=False) ** 2
    least = 1 + np.searchsorted(np.cumsum(squares) / squares.sum(), energy)
    rom = build_rom(dense.results(x), energy=energy, method="pod")
    assert least <= rom.rank <= least + 1
    assert rom.summary()["variance_captured"][-1] >= energy


def test_the_default_rank_sees_past_a_large_mean(dense):
    x = dense.trajectories(np.array([1, 0.8, 0.5, 1e-3, 1e-4]), 20)
    assert build_rom(dense.results(x), method="pod").rank == 3
    assert build_rom(dense.results(x + 300), method="pod").rank == 4


def test_the_default_rank_is_bounded(dense):
    with pytest.warns(UserWarning, match="falls slowly"):
        rom = build_rom(dense.results(dense.trajectories(np.ones(300), draws=30)), method="pod")
    assert 150 < rom.rank <= 200


def test_centring_removes_the_weighted_mean(dense):
    x = dense.trajectories(0.7 ** np.arange(10)) + 5
    log_weights = np.random.default_rng(0).standard_normal(x.shape[:2])
    rom = build_rom(dense.results(x, log_weights), rank=3, method="pod", center=True)
    weights = np.exp(log_weights) / np.exp(log_weights).sum(axis=0)
    mean = np.einsum("de,detc->c", weights, x) / 4 / 5
    axes = np.linalg.svd(dense.rows(x - mean, log_weights))[2][:3]
    assert_allclose(rom.center, mean)
    assert_allclose(rom.project(x), mean + (x - mean) @ axes.T @ axes, atol=1e-10)


@pytest.mark.parametrize("cells", [12, 400])
@pytest.mark.parametrize("kind", ["areas", "mass matrix"])
def test_inner_products_match_a_change_of_variables(dense, kind, cells):
    x = dense.trajectories(0.5 ** np.arange(12), cells, draws=20)
    areas = np.geomspace(1e-3, 1e3, cells)
    coupling = sparse.diags_array([0.25, 1, 0.25], offsets=[-1, 0, 1], shape=(cells, cells)).toarray()
    mass = np.diag(areas) if kind == "areas" else coupling * np.sqrt(np.outer(areas, areas))
    given = xr.DataArray(areas, dims="cell") if kind == "areas" else sparse.csr_array(mass)
    root = np.linalg.cholesky(mass)

    rom = build_rom(dense.results(x), rank=4, method="pod", inner_product=given)
    axes = np.linalg.svd(dense.rows(x @ root), full_matrices=False)[2][:4]
    assert_allclose(rom.project(x).values @ root, x @ root @ axes.T @ axes, atol=1e-9)
    assert_allclose(rom.basis.values @ mass @ rom.basis.values.T, np.eye(4), atol=1e-10)

    rom = build_rom(dense.results(x), rank=4, cutoff=1e-9, inner_product=given)
    u = dense.optimal_map(dense.rows(x[:, :, :-1] @ root), dense.rows(x[:, :, 1:] @ root), 4, 1e-9)
    assert_allclose(rom.predict(x, 1).values[..., 0, :] @ root, x @ root @ u.T, atol=1e-8)
    assert_allclose(rom.summary()["operator_norm"], np.linalg.norm(u, 2))


@pytest.mark.parametrize("options", [{"method": "pod"}, {"cutoff": 1e-3, "center": True}])
def test_extra_memory_is_under_a_quarter_of_the_draws(dense, options):
    x = dense.trajectories(0.5 ** np.arange(60), 8000, draws=40, experiments=10)
    tracemalloc.start()
    build_rom(dense.results(x), rank=10, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4
