"""Draws on disk, in Dask and on a device: the same ROM as in memory, in a bounded number of passes."""

import os
import subprocess
import sys
import tempfile
import tracemalloc
from collections import Counter
from types import SimpleNamespace

import dask
import dask.array as da
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from numpyro.contrib.control_flow import scan
from scipy import sparse

from ppl_rom import build_rom
from ppl_rom.results.read import read_draws
from ppl_rom.rom.subspace import linalg, passes, snapshots, subspace, tiles
from ppl_rom.rom.subspace.geometry import Geometry

DIMS = ("draw", "experiment", "time", "lat", "lon")
SPECTRA = {"fast": 0.7 ** np.arange(100), "slow": np.arange(1, 401) ** -0.5}


def field(dense, spectrum="slow", draws=25):
    """500 snapshots of 400 cells, of which a corner is land: too many for a subspace that is complete."""
    x = dense.trajectories(SPECTRA[spectrum], 400, draws=draws).reshape(draws, 4, 5, 20, 20)
    x[..., :10, :4] = np.nan
    log_weights = np.random.default_rng(0).standard_normal((draws, 4))
    log_weights[3], x[3] = -np.inf, np.inf
    return xr.Dataset({"x": (DIMS, x), "log_weights": (DIMS[:2], log_weights)})


def assert_same(rom, expected, data):
    starts = data.x.isel(draw=0, time=0).compute()
    xr.testing.assert_allclose(rom.project(starts), expected.project(starts), atol=1e-9)
    xr.testing.assert_allclose(rom.predict(starts, 2), expected.predict(starts, 2), atol=1e-9)
    assert_allclose(rom.summary()["rollout_error"], expected.summary()["rollout_error"], rtol=1e-8)


@pytest.fixture
def small_tiles(monkeypatch):
    for name, size in {"ROWS": 128, "WIDTH": 128, "SMALLEST": 1, "USUAL": 2**15, "LARGEST": 2**16}.items():
        monkeypatch.setattr(tiles, name, size)
    monkeypatch.setattr(passes, "WIDTH", 128)


class CountingStore(zarr.storage.MemoryStore):
    """Counts how often each chunk of x is fetched."""

    reads = Counter()  # noqa: RUF012  (xarray opens a read-only copy)

    async def get(self, key, *args, **kwargs):
        if key.startswith("x/") and key[2].isdigit():
            self.reads[key] += 1
        return await super().get(key, *args, **kwargs)


def counted(data, chunks):
    store = CountingStore()
    data.to_zarr(store, encoding={"x": {"chunks": chunks, "compressors": None}}, zarr_format=2)
    lazy = xr.open_zarr(store, chunks=None)
    store.reads.clear()
    return lazy, store.reads


@given(st.data())
def test_passes_match_dense_products_whatever_the_chunks(data):
    rng = np.random.default_rng(data.draw(st.integers(0, 999)))
    x = rng.standard_normal((5, 2, 3, 4, 3)).astype(data.draw(st.sampled_from(["f4", "f8"])))
    land = rng.random((4, 3)) < 0.4
    land[0, 0] = False
    x[..., land] = np.nan
    array = xr.DataArray(x, dims=DIMS).transpose(*data.draw(st.permutations(DIMS))).copy()
    if data.draw(st.booleans()):
        array = array.chunk({dim: data.draw(st.integers(2, 5)) for dim in DIMS})
    draws = read_draws({"posterior": array.to_dataset(name="x")}, "posterior", None, None)
    rows = array.transpose(*draws.batch_dims, "time", ...).values.reshape(30, -1).astype(float)
    rows = rows[:, ~np.isnan(rows[0])]
    center, stretch, vectors = (
        rng.random(rows.shape[1]),
        rng.random(rows.shape[1]),
        rng.random((2, rows.shape[1])),
    )
    rows, mixing = (rows - center) * stretch, rng.random((30, 4)) * (rng.random((30, 4)) < 0.2)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("USUAL", "LARGEST"):
            patch.setattr(tiles, name, data.draw(st.integers(20, 100)))
        patch.setattr(passes, "WIDTH", 3)
        stream = snapshots.Snapshots(draws).with_geometry(Geometry(center, stretch))
        assert_allclose(stream.mix(mixing), mixing.T @ rows, atol=1e-12)
        assert_allclose(stream.mix(sparse.csr_array(mixing)), mixing.T @ rows, atol=1e-12)
        assert_allclose(stream.products(vectors), rows @ vectors.T, atol=1e-12)
        residual = stream.residual_energies(mixing[:, :2], [vectors[:1], vectors[1:]])
        assert_allclose(residual, np.square(rows - mixing[:, :2] @ vectors).sum(axis=1))


@pytest.mark.parametrize("chunks", [(1, 4, 5, 20, 20), (25, 4, 5, 3, 7), (7, 3, 2, 9, 20)])
def test_a_pass_fetches_each_chunk_once(dense, small_tiles, chunks):
    data = field(dense, "fast")
    lazy, reads = counted(data.rename(experiment="run"), chunks)
    rom = build_rom(lazy.rename(run="experiment"), rank=10, method="pod")
    assert max(reads.values()) == 3  # the first snapshot, for the mask, and two passes
    assert_allclose(abs(rom.basis), abs(build_rom(data, rank=10, method="pod").basis), atol=1e-9)


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"method": "pod", "rank": 10}, 8),
        ({"method": "pod", "energy": 0.99}, 16),
        ({"method": "opinf", "rank": 3}, 8),
        pytest.param({}, 22, marks=pytest.mark.filterwarnings("ignore:The spectrum falls slowly")),
        ({"rank": 10, "center": True}, 15),
        ({"rank": 10, "cutoff": 0.1}, 24),
        ({"source": "mean", "rank": 5}, 1),
    ],
)
def test_passes_are_bounded_on_a_slow_spectrum(dense, options, most):
    lazy, reads = counted(field(dense), (5, 4, 5, 20, 20))
    build_rom(lazy, **options)
    assert 1 <= max(count for key, count in reads.items() if not key.startswith("x/0.")) <= most


def test_galerkin_takes_two_passes():
    rates = np.linspace(0.5, 0.9, 6)

    def model():
        def step(x, _):
            return rates * numpyro.deterministic("x", x), None

        scan(step, numpyro.sample("start", dist.Normal().expand([6])), None, length=4)

    start = np.random.default_rng(0).standard_normal((12, 6))
    x = start[:, None] * rates ** np.arange(4)[:, None]
    data = xr.Dataset({"x": (("draw", "time", "cell"), x), "start": (("draw", "cell"), start)})
    lazy, reads = counted(data, (2, 4, 6))
    rom = build_rom(lazy, model=model, rank=6)
    assert 2 * 6 <= reads.total() <= 2 * 6 + 3  # and the first snapshot, and a trajectory for the checks
    assert_allclose(rom.predict(start, 3), x[:, 1:], atol=1e-5)


def test_refinement_stops_even_if_it_never_converges(dense, monkeypatch):
    monkeypatch.setattr(subspace, "SLACK", -1e-3)
    lazy, reads = counted(field(dense), (5, 4, 5, 20, 20))
    build_rom(lazy, method="pod", rank=10)
    assert max(reads.values()) == 1 + 8


@pytest.mark.parametrize("height", [1.2, 2, 3])
def test_bounded_steps_find_modes_just_above_a_floor(height):
    values = np.append(height * np.linspace(1.5, 1, 10), np.linspace(1, 0, 590) ** 0.5)
    rng = np.random.default_rng(0)
    x = np.linalg.qr(rng.standard_normal((600, 600)))[0] * values
    rom = build_rom(xr.DataArray(x, dims=("time", "cell")), rank=10, method="pod")
    assert np.linalg.norm(x - rom.project(x)) < 1.01 * np.linalg.norm(values[10:])


@pytest.mark.parametrize("form", ["zarr", "netcdf", "compressed netcdf", "dask", "large dask"])
def test_stored_draws_give_the_same_rom(dense, small_tiles, monkeypatch, tmp_path, form):
    data, chunks = field(dense, "fast"), (7, 3, 5, 9, 20)
    tree, source = xr.DataTree.from_dict({"posterior": data}), tmp_path / "draws"
    if form == "zarr":
        tree.to_zarr(source, encoding={"/posterior": {"x": {"chunks": chunks}}}, zarr_format=2)
    elif form.endswith("netcdf"):
        encoding = {"chunksizes": chunks, "zlib": True} if form.startswith("compressed") else {}
        tree.to_netcdf(source, engine="h5netcdf", encoding={"/posterior": {"x": encoding}})
    else:
        source = data.chunk(dict(zip(DIMS, chunks, strict=True)))
        monkeypatch.setattr(snapshots, "LARGEST_PER_THREAD", 0 if form == "large dask" else 2**23)
    options = {"rank": 5, "center": True, "cutoff": 1e-3}
    assert_same(build_rom(source, **options), build_rom(data, **options), data)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_mass_matrix_joins_variables_that_are_chunked_differently(dense, small_tiles, lazy):
    x = dense.trajectories(0.7 ** np.arange(12), draws=20)
    data = xr.Dataset({"u": ((*DIMS[:3], "a"), x[..., :8]), "v": ((*DIMS[:3], "b"), x[..., 8:])})
    data = data.assign(u=data.u.chunk(a=3), v=data.v.chunk(draw=7)) if lazy else data
    mass = sparse.diags_array([0.25, 1, 0.25], offsets=[-1, 0, 1], shape=(12, 12))
    options = {"var_names": ["u", "v"], "scales": {"u": 1, "v": 1}, "inner_product": mass}
    rom = build_rom(data, method="pod", rank=4, **options)
    values = np.linalg.svd(dense.rows(x @ np.linalg.cholesky(mass.toarray())), compute_uv=False)
    assert_allclose(rom.summary()["variance_captured"], np.cumsum(values**2)[:4] / np.sum(values**2))


def test_blocks_of_rows_give_the_same_rom(dense, monkeypatch):
    data = field(dense)
    expected = build_rom(data, rank=5, cutoff=0.3)
    monkeypatch.setattr(linalg, "BLOCK", 70)
    assert_same(build_rom(data, rank=5, cutoff=0.3), expected, data)


def test_long_directions_go_to_a_scratch_file(dense, monkeypatch, tmp_path):
    cells = 24_000  # so that the directions, 38 MB, dwarf the 7 MB of working space
    x = dense.trajectories(SPECTRA["slow"][:300], cells, draws=20)
    data = xr.Dataset({"x": ((*DIMS[:3], "cell"), x)})
    data.to_netcdf(tmp_path / "draws.nc", engine="h5netcdf")
    expected = build_rom(data, rank=5)
    for module, name in [(subspace, "RESIDENT"), (tiles, "USUAL"), (linalg, "PANEL")]:
        monkeypatch.setattr(module, name, 2**18)
    monkeypatch.setattr(passes, "WIDTH", 512)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    original, peaks = subspace.Subspace.widen, []

    def widen(self, count):
        tracemalloc.start()
        wider = original(self, count)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        return wider

    monkeypatch.setattr(subspace.Subspace, "widen", widen)
    monkeypatch.setattr(tiles, "LARGEST", 2**18)
    assert_same(build_rom(tmp_path / "draws.nc", rank=5), expected, data)
    assert peaks[0] < 8 * 200 * cells / 2
    assert [path.name for path in tmp_path.iterdir()] == ["draws.nc"]

    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(OSError, match=r"scratch space.*TMPDIR"):
        build_rom(tmp_path / "draws.nc", rank=30)


@pytest.mark.parametrize("options", [{"center": True, "cutoff": 0.3}, {"source": "mean", "cutoff": 0.01}])
def test_a_cluster_gives_the_same_rom_from_a_store(dense, small_tiles, client, tmp_path, options):
    data = field(dense, "fast")
    data.to_zarr(tmp_path / "draws", encoding={"x": {"chunks": (13, 4, 5, 10, 20)}}, zarr_format=2)
    rom = build_rom(tmp_path / "draws", rank=5, client=client, **options)
    assert_same(rom, build_rom(data, rank=5, **options), data)


def test_a_cluster_reduces_chunks_where_they_are(dense, client, monkeypatch):
    x = dense.trajectories(SPECTRA["fast"][:20], 1000, draws=400, experiments=2).astype(np.float32)
    data = xr.DataArray(x, dims=(*DIMS[:3], "cell"), name="x")
    expected = build_rom(data, method="pod", rank=4)
    halves = zip(np.split(x, 2), client.scheduler_info()["workers"], strict=True)
    held = [client.scatter(half, workers=[worker], hash=False) for half, worker in halves]
    spread = data.copy(
        data=da.concatenate([da.from_delayed(each, (200, 2, 5, 1000), x.dtype) for each in held])
    )

    def sent():
        logs = client.run(lambda dask_worker: [each["total"] for each in dask_worker.transfer_outgoing_log])
        return sum(map(sum, logs.values()))

    before = sent()
    rom = build_rom(spread, method="pod", rank=4, client=client)
    assert 0 < sent() - before < x.nbytes / 4
    assert_allclose(abs(rom.basis), abs(expected.basis), atol=1e-6)


@pytest.mark.parametrize("given_as", ["argument", "Dask's scheduler"])
def test_workers_read_the_draws_and_their_faults_are_named(dense, client, given_as):
    data, caller = field(dense, "fast", draws=10).chunk(draw=5), os.getpid()

    def build(where, value):
        def read(block, block_id):
            if block_id[0] == 1:
                assert os.getpid() != caller
                block = block.copy()
                block[where] = value
            return block

        broken = data.assign(x=data.x.copy(data=data.x.data.map_blocks(read, meta=data.x.data)))
        if given_as == "argument":
            return build_rom(broken, rank=3, client=client)
        with dask.config.set(scheduler=client):
            return build_rom(broken, rank=3)

    with pytest.raises(ValueError, match="'x' is not finite at draw=7, experiment=1, time=3"):
        build((2, 1, 3, 15, 15), np.nan)
    with pytest.raises(ValueError, match="'x' is not finite at draw=0, experiment=0, time=0"):
        build((2, 1, 3, 0, 0), 1.0)


def test_the_device_gives_the_same_rom_in_float64(dense, monkeypatch, precision):
    data = field(dense, "fast").astype(np.float32)
    options = {"rank": 5, "center": True, "cutoff": 1e-3}
    expected = build_rom(data, **options)
    monkeypatch.setenv("PPL_ROM_FORCE_ACCELERATOR", "1")
    monkeypatch.setattr(snapshots, "ACCELERATED", 0)
    monkeypatch.setattr(tiles, "LARGEST", 100 * 400)
    add_at, downloads = passes.add_at, []
    monkeypatch.setattr(passes, "add_at", lambda *args: downloads.append(add_at(*args)))

    stream = snapshots.Snapshots(read_draws({"posterior": data}, "posterior", None, None))
    stream.mix(np.ones((500, 2)))
    assert len(downloads) == 1  # for five tiles
    rom = build_rom(data, **options)
    assert_allclose(rom.eigenvalues, expected.eigenvalues, rtol=1e-10)
    assert_allclose(rom.summary()["projection_error"], expected.summary()["projection_error"], rtol=1e-10)
    assert jax.numpy.zeros(1).dtype == precision


def test_large_draws_on_a_cpu_import_neither_jax_nor_dask():
    program = """
import importlib.util, sys, numpy as np, xarray as xr, ppl_rom.rom.subspace.snapshots
ppl_rom.rom.subspace.snapshots.ACCELERATED = 0
ppl_rom.build_rom(xr.DataArray(np.eye(9), dims=("time", "cell")), rank=2, method="pod")
assert "jax" not in sys.modules or importlib.util.find_spec("jax_plugins")
assert "ppl_rom.rom.subspace.cluster" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
