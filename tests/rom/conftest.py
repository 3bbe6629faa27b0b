from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr
from threadpoolctl import threadpool_limits

DIMS = ("chain", "draw", "experiment", "time", "cell")


def trajectories(spectrum, cells=None, draws=12, experiments=4, times=5, noise=0.3, seed=0):
    """(draw, experiment, time, cell) from a stable linear system with about these singular values."""
    rng = np.random.default_rng(seed)
    size = len(spectrum)
    rates = rng.uniform(0.5, 0.95, size) * rng.choice([-1, 1], size)
    states = [rng.standard_normal((draws, experiments, size))]
    for _ in range(times - 1):
        states.append(rates * states[-1] + noise * rng.standard_normal(states[0].shape))
    embedding = np.linalg.qr(rng.standard_normal((cells or size, size)))[0].T
    return (np.stack(states, axis=2) * spectrum) @ embedding


def results(x, log_weights=None, **groups):
    """A tree laid out like `sample`'s, with particles if there are weights."""
    coords = {dim: np.arange(size) for dim, size in zip(DIMS, x[None].shape, strict=True)}
    draws = xr.Dataset({"x": (DIMS, x[None])}, coords)
    if log_weights is None:
        return xr.DataTree.from_dict({"posterior": draws, **groups})
    particles = draws.assign(log_weights=(DIMS[:3], log_weights[None]))
    return xr.DataTree.from_dict({"posterior": draws.isel(draw=[0]), "particles": particles, **groups})


def rows(x, log_weights=None):
    """The paper's weighted snapshot matrix, transposed."""
    weights = np.ones(x.shape[:2]) if log_weights is None else np.exp(log_weights)
    weights = weights / weights.sum(axis=0) / x.shape[1]
    return (np.sqrt(weights)[..., None, None] * x).reshape(-1, x.shape[-1])


def optimal_map(a, b, rank, cutoff=1e-13):
    """u = p pᵀ b a⁺, for snapshots in rows."""
    inverse = np.linalg.pinv(a.T, rcond=cutoff)
    p = np.linalg.svd(b.T @ inverse @ a.T, full_matrices=False)[0][:, :rank]
    return p @ p.T @ b.T @ inverse


def operator(rom):
    """A DMD model's n x n matrix."""
    return rom.predict(np.eye(rom.basis.shape[-1]), 1).values[:, 0].T


@pytest.fixture(scope="module", autouse=True)
def one_blas_thread():
    """Small factorisations crawl when several test processes each start a thread for every core."""
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session")
def dense():
    """Test data, and closed forms by dense linear algebra."""
    return SimpleNamespace(
        trajectories=trajectories, results=results, rows=rows, optimal_map=optimal_map, operator=operator
    )
