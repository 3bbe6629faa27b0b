"""`sample` with store=, client= and failing experiments. The plain call's results are the reference."""

import json
import os
import signal
import subprocess
import sys
import threading
import zipfile
from dataclasses import replace
from pathlib import Path

import arviz as az
import cloudpickle
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpyro.contrib.control_flow import scan

import ppl_rom
from ppl_rom.data.records import read_data
from ppl_rom.formats import STORE_FORMAT
from ppl_rom.internals.of_xarray import in_memory
from ppl_rom.results import store, store_writer, write
from ppl_rom.results.labels import Labels
from ppl_rom.results.read import open_groups
from ppl_rom.samplers.auto import choose_sampler
from ppl_rom.sampling.binding import read_experiments
from ppl_rom.sampling.identity import model_digests
from ppl_rom.sampling.plan import Plan

Y = np.random.default_rng(0).normal(size=(3, 4, 2))
Y[0, 1, 0] = np.nan
DATA = xr.Dataset(
    {"y": (("experiment", "time", "sensor"), Y, {"units": "K"}), "noise": ("experiment", [0.5, 0.6, 0.7])},
    {
        "experiment": list("abc"),
        "time": pd.date_range("2020-01-01", periods=4),
        "sensor": ["north", "south"],
        "height": ("sensor", [2.0, 9.0]),
    },
)
BROKEN = DATA.assign(noise=DATA.noise * [1, -1, 1])


def make_model(rate=0.8, gain=(1.0, 2.0)):
    """A closure is pickled by value, so other processes needn't import this file."""

    def model(y, noise):
        def step(x, y_t):
            numpyro.deterministic("x", x)
            numpyro.sample("y", dist.Normal(np.array(gain) * x, noise), obs=y_t)
            return rate * x, None

        scan(step, numpyro.sample("start", dist.Normal().expand([2]).to_event(1)), y)

    return model


def run(data=DATA, model=None, **options):
    options = {"draws": 20, "chains": 2, "dims": {"x": ["sensor"]}, "progress": False, **options}
    return ppl_rom.sample(model or make_model(), data, **options)


def assert_same(found, expected):
    with open_groups(found) as found, open_groups(expected) as expected:
        assert set(found) == set(expected)
        for name, group in expected.items():
            xr.testing.assert_identical(found[name].compute(), group)
            assert [(key, v.dtype) for key, v in found[name].items()] == [
                (k, v.dtype) for k, v in group.items()
            ]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def plain():
    return run()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    path = tmp_path_factory.mktemp("finished") / "draws.zarr"
    run(store=path)
    return path


@pytest.fixture
def ran(monkeypatch):
    """The tasks that are sampled in this process."""
    tasks, original = [], Plan.run
    monkeypatch.setattr(Plan, "run", lambda self, task, *a: tasks.append(task) or original(self, task, *a))
    return tasks


def test_a_finished_store_is_lazy_inference_data(plain, finished, ran):
    before = contents(finished)
    idata = run(store=finished)
    assert not ran and contents(finished) == before
    assert type(idata) is type(plain) and not in_memory(idata.posterior.x.variable)
    assert_same(idata, plain)
    pd.testing.assert_frame_equal(az.summary(idata, var_names="start"), az.summary(plain, var_names="start"))
    xr.testing.assert_equal(xr.open_datatree(finished).posterior.x, plain.posterior.x)
    assert idata.posterior.x.encoding["chunks"] == (2, 20, 1, 4, 2)
    roms = [ppl_rom.build_rom(each, rank=2) for each in (finished, plain)]
    xr.testing.assert_allclose(*(rom.predict(plain.posterior.x[0, 0, 0, 0], 2) for rom in roms))


@pytest.mark.filterwarnings("ignore:The draws are unreliable")
@pytest.mark.parametrize(
    "options",
    [
        {"data": DATA.isel(experiment=0), "prior_draws": 3, "omit": "x"},
        {"lengths": [4, 2, 3], "method": "sis", "prior_draws": 3},
        {"shared": "start", "prior_draws": 3},
    ],
    ids=["one", "ragged", "shared"],
)
def test_every_layout_survives_the_store(options, tmp_path, monkeypatch):
    expected = run(**options)
    monkeypatch.setattr(write, "_CHUNK_BYTES", 400)  # so that chunks and slices end unevenly
    monkeypatch.setattr("ppl_rom.samplers.experiment._SLICE_BYTES", 1)
    assert_same(run(store=tmp_path, **options), expected)


def test_a_call_that_stops_at_any_write_resumes(plain, tmp_path, monkeypatch):
    original, allowed = os.replace, [0]

    def replace_or_stop(*paths):
        allowed[0] -= 1
        if allowed[0] < 0:
            raise OSError("No space left")
        original(*paths)

    monkeypatch.setattr(os, "replace", replace_or_stop)  # every file of a store appears by this call
    for writes in (1, 7, 7, 30, 80):
        allowed[0] = writes
        with pytest.raises(OSError, match="No space left"):
            run(store=tmp_path)
        with pytest.raises(ValueError, match="unfinished"):
            ppl_rom.build_rom(tmp_path)
        with pytest.raises((FileNotFoundError, ValueError)):
            xr.open_datatree(tmp_path, engine="zarr")
    monkeypatch.undo()
    assert_same(run(store=tmp_path), plain)


def test_a_killed_process_loses_no_finished_experiment(plain, tmp_path, ran):
    script = """if True:
        import os, pickle, sys, ppl_rom
        from ppl_rom.results.store_writer import StoreWriter
        save = StoreWriter.save
        StoreWriter.save = lambda *args: (save(*args), os.kill(os.getpid(), 9))
        model, data = pickle.load(sys.stdin.buffer)
        ppl_rom.sample(model, data, draws=20, chains=2, dims={"x": ["sensor"]}, store=sys.argv[1])
    """
    parcel = cloudpickle.dumps((make_model(), DATA))
    killed = subprocess.run([sys.executable, "-c", script, tmp_path], input=parcel, capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr.decode()
    done = [int(note.stem) for note in (tmp_path / store.NOTES).glob("*.json")]
    assert_same(run(store=tmp_path), plain)
    assert done and sorted(done + ran) == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": DATA.assign(y=DATA.y.where(Y[2, 3, 1] != Y))}, "number 2 differs in its data"),
        ({"data": DATA.isel(experiment=[0, 1])}, "data's size"),
        ({"data": DATA.assign_coords(sensor=["east", "west"])}, "coords"),
        ({"seed": 1}, r"seed=\[0\], which is now \[1\]"),
        ({"draws": 21}, "draws=20"),
        ({"omit": "x"}, "omit="),
        ({"init": {"start": 0.0}}, "starting values"),
        ({"model": make_model(rate=0.8001)}, "its model"),
        ({"model": make_model(gain=(2.0, 1.0))}, "its model"),
        ({"model": numpyro.handlers.scale(make_model(), 2.0)}, "its model"),
    ],
)
def test_another_calls_store_is_refused_and_left_whole(options, message, finished):
    before = contents(finished)
    with pytest.raises(ValueError, match=message):
        run(store=finished, **options)
    assert contents(finished) == before


def test_a_change_is_seen_beside_a_huge_entry(tmp_path):
    def with_noise(noise):
        scales = np.append(1e12, np.full(99, noise))  # the first sensor is switched off
        return lambda y: numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal()), scales), obs=y)

    options = {"data": {"y": np.zeros(100)}, "dims": {}, "store": tmp_path}
    run(model=with_noise(0.1), **options)
    with pytest.raises(ValueError, match="its model"):
        run(model=with_noise(5.0), **options)


def test_with_shared_sites_any_experiments_data_binds_all(tmp_path, monkeypatch):
    save = store_writer.StoreWriter.save
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(store_writer.StoreWriter, "save", lambda *arguments: (save(*arguments), 1 / 0))
        run(store=tmp_path, shared="start")
    with pytest.raises(ValueError, match="number 0 differs in its data"):
        run(DATA.assign(noise=DATA.noise * [1, 1, 2]), store=tmp_path, shared="start")


@pytest.mark.parametrize("earlier", [False, True])
def test_shared_sites_resume_unless_an_earlier_version_lost_their_prior_draws(earlier, tmp_path, monkeypatch):
    options = {"shared": "start", "prior_draws": 3}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(store_writer.StoreWriter, "finish", lambda *_: 1 / 0)
        if earlier:  # it wrote each experiment's draws of "start" over the last one's
            patch.setattr(Labels, "varies", lambda self, group, name: name not in self.shared)
        run(store=tmp_path, **options)
    if earlier:
        with pytest.raises(ValueError, match="overwrote the prior draws of 'start'"):
            run(store=tmp_path, **options)
    else:
        assert_same(run(store=tmp_path, **options), run(**options))


def test_attributes_change_no_stored_value(tmp_path):
    data = DATA.assign(y=DATA.y.assign_attrs(scale_factor=2.0, _FillValue=-9.0, coordinates="lat lon"))
    data = data.assign_coords(time=("time", np.arange(4.0), {"units": "months since 2000-01-01"}))
    attrs = {
        "x": {"units": "seconds", "add_offset": 1.0, "missing_value": 0.0},
        "start": {"units": "days since 2000-01-01"},
    }
    expected = run(data, attrs=attrs)
    assert_same(run(data, attrs=attrs, store=tmp_path), expected)
    np.testing.assert_array_equal(xr.open_datatree(tmp_path, engine="zarr").posterior.x, expected.posterior.x)


def test_another_precision_is_refused(finished, x64):
    with pytest.raises(ValueError, match="precision"):
        run(store=finished)


def test_the_fingerprint_sees_constants_and_callbacks_but_not_rounding(x64):
    def identity(matrix, offset=0.0):
        def model():
            x = numpyro.sample("x", dist.Normal().expand([40]))
            numpyro.factor("f", jax.jit(lambda x: matrix @ x)(x).sum())
            numpyro.factor("g", jax.pure_callback(lambda x: x + offset, x[0], x[0], vmap_method="sequential"))

        return model_digests(read_experiments(model, read_data(model, None, {}, {})))[0]

    matrix = np.random.default_rng(0).normal(size=(40, 40))
    first, nudged = identity(matrix), matrix.copy()
    nudged[7, 9] += 1e-5
    assert store.agree(first, identity(np.nextafter(matrix, 9)))
    for other in (identity(nudged), identity(matrix.T), identity(2 * matrix), identity(matrix, 0.1)):
        assert not store.agree(first, other)


def test_the_fingerprint_sees_the_wiring_but_not_the_order_of_numpyros_fields(monkeypatch):
    def identity(advance):
        def model(y):
            def step(carry, y_t):
                numpyro.sample("y", dist.Normal(carry[0], 1 + carry[1] ** 2), obs=y_t)
                return advance(*carry), None

            start = numpyro.sample("start", dist.Normal())
            scan(step, (start, start), y)

        return model_digests(read_experiments(model, read_data(model, {"y": Y[1, :, 0]}, {}, {})))[0]

    steps = [
        lambda a, b: (a + b, a * b),
        lambda a, b: (a * b, a + b),
        lambda a, b: (jax.numpy.where(a > 0, a, b), b),
        lambda a, b: (jax.numpy.where(a > 0, b, a), b),
        lambda a, b: jax.lax.cond(a > 0, lambda: (a, b), lambda: (b, a)),
        lambda a, b: jax.lax.cond(a > 0, lambda: (b, a), lambda: (a, b)),
    ]
    digests = [identity(step) for step in steps]
    assert sum(store.agree(a, b) for a in digests for b in digests) == len(steps)
    fields = dist.Normal.gather_pytree_data_fields()  # a set's order, which another process needn't share
    monkeypatch.setattr(dist.Normal, "gather_pytree_data_fields", classmethod(lambda _: fields[::-1]))
    assert identity(steps[0]) == digests[0]


def test_foreign_paths_are_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    for path in (tmp_path, tmp_path / "thesis.tex"):
        with pytest.raises(FileExistsError, match="didn't make it"):
            run(store=path)
    assert list(tmp_path.rglob("*")) == [tmp_path / "thesis.tex"]


def test_a_second_caller_is_turned_away(plain, tmp_path, monkeypatch):
    save, refusals, once = store_writer.StoreWriter.save, [], threading.Lock()

    def save_and_intrude(*arguments):
        save(*arguments)
        if once.acquire(blocking=False):
            with pytest.raises(BlockingIOError, match="Another call") as refusal:
                run(store=tmp_path)
            refusals.append(refusal)

    monkeypatch.setattr(store_writer.StoreWriter, "save", save_and_intrude)
    assert_same(run(store=tmp_path), plain)
    assert refusals


@pytest.mark.parametrize("stored", [False, True])
def test_a_failed_experiment_is_named_and_costs_no_other(stored, plain, tmp_path, ran):
    options = {"store": tmp_path} if stored else {}
    with pytest.raises(ppl_rom.SamplingError, match=r"failed in experiment 'b'.*zero or NaN") as error:
        run(BROKEN, **options)
    others = error.value.idata
    assert error.value.failed == [1]
    xr.testing.assert_identical(others.posterior.x.compute(), plain.posterior.x.sel(experiment=["a", "c"]))
    np.testing.assert_array_equal(others.log_likelihood.y, np.delete(plain.log_likelihood.y, np.s_[7:15], 2))
    assert ppl_rom.build_rom(others, rank=2).rank == 2
    if stored:  # mending its data doesn't make this another call
        ran.clear()
        assert_same(run(**options), plain)
        assert ran == [1]


@pytest.mark.parametrize(("count", "ending"), [(6, r"'g'\. This"), (7, r"'g', …\. This")])
def test_only_a_few_of_many_failed_experiments_are_named(count, ending):
    data = BROKEN.isel(experiment=[0] + [1] * count).assign_coords(experiment=list("abcdefgh")[: count + 1])
    with pytest.raises(ppl_rom.SamplingError, match=f"{count - 1} more too: in experiment 'c', .*{ending}"):
        run(data)


def test_the_longest_experiment_may_fail():
    with pytest.raises(ppl_rom.SamplingError) as error:
        run(BROKEN, lengths=[2, 4, 3])
    assert np.isfinite(error.value.idata.posterior.x[0, 0, :, :, 0]).sum("time").values.tolist() == [2, 3]


def test_unreliable_draws_stay_marked(tmp_path):
    def doubtful(experiments):
        _, sampler = choose_sampler("smc", experiments)
        return "doubtful", lambda job: replace(sampler(job), failed_checks=["of a doubt"])

    for _ in range(2):
        with pytest.warns(UserWarning, match="unreliable in experiment 'a': of a doubt"):
            run(store=tmp_path, method=doubtful)
    with pytest.warns(UserWarning, match="unreliable"):
        ppl_rom.build_rom(tmp_path, rank=1)


def test_a_store_of_format_1_opens_and_a_newer_one_is_refused(tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[1] / "files" / "store_format_1.zip") as archive:
        archive.extractall(tmp_path)
    posterior = store.open_store(tmp_path).posterior
    assert posterior.start.shape == (2, 20, 3, 2) and posterior.experiment.values.tolist() == list("abc")
    rom = ppl_rom.build_rom(tmp_path, model=make_model(), method="dmd", rank=2)  # its "x" is omitted
    np.testing.assert_allclose(rom.predict(np.array([1.0, 2.0]), 1), [[0.8, 1.6]], rtol=1e-4)
    written = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    assert_same(run(omit="x", store=tmp_path), tmp_path)
    with pytest.raises(ValueError, match="another model"):
        run(model=make_model(rate=0.801), omit="x", store=tmp_path)
    assert written == {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    (tmp_path / ".zattrs").write_text(json.dumps({store.FORMAT: STORE_FORMAT.version + 1}))
    with pytest.raises(ValueError, match="Upgrade ppl_rom"):
        ppl_rom.build_rom(tmp_path)


@given(st.lists(st.integers(1, 3000), min_size=4, max_size=6))
def test_chunks_are_bounded_runs_of_one_experiment(shape):
    sizes = dict(zip(["chain", "draw", "experiment", "time", "row", "column"], shape, strict=False))
    chunks = dict(zip(sizes, write.chunk_shape(sizes, np.dtype(np.float32)), strict=True))
    assert chunks.pop("experiment") == 1
    size, cut = 4 * np.prod(list(chunks.values())), [dim for dim in chunks if chunks[dim] < sizes[dim]]
    assert size <= 2**24 and (not cut or size > 2**22)
    assert all(chunks[dim] == 1 for dim in cut[:-1])


def test_the_memory_refusal_counts_the_ways_out(monkeypatch):
    def field(y):
        level = numpyro.sample("level", dist.Normal())
        numpyro.deterministic("x", level * jax.numpy.ones(10**6))
        numpyro.sample("y", dist.Normal(level), obs=y)

    monkeypatch.setattr("ppl_rom.sampling.plan.CORES", 2)
    data = xr.Dataset({"y": ("experiment", np.zeros(100))})
    with pytest.raises(
        MemoryError, match=r"40,80\d\.\d GB.* 80\d\.\d GB with store=.* 0\.\d GB with omit=\['x'\]"
    ):
        ppl_rom.sample(field, data, draws=25_000)


@pytest.mark.parametrize("shared", [(), "start"])
def test_too_large_a_job_is_refused_before_a_sampler_is_chosen(shared):
    with pytest.raises(MemoryError, match="fewer draws"):
        run(draws=10**12, shared=shared, method=lambda _: pytest.fail("The choice may compile the program."))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"store": "s3://bucket/draws"}, ValueError, "on a file system"),
        ({"client": "cluster"}, TypeError, "distributed.Client"),
        ({"omit": "start"}, ValueError, r"only deterministic sites.*\['x'\]"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        run(**options)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "find_spec", lambda name: None)
    for options in ({"store": tmp_path}, {"client": object()}):
        with pytest.raises(ImportError, match=r"\[scale\]"):
            run(**options)


def test_workers_give_the_same_draws_in_the_callers_precision(client, x64, tmp_path, ran):
    def campaigns_read():
        from ppl_rom.sampling.executors import _unpack

        return _unpack.cache_info().misses

    before = client.run(campaigns_read)
    with pytest.raises(ppl_rom.SamplingError, match="failed in experiment 'b'"):
        run(BROKEN, client=client, store=tmp_path)
    assert all(count - before[worker] <= 1 for worker, count in client.run(campaigns_read).items())
    idata = run(client=client, store=tmp_path)
    assert not ran and idata.posterior.x.dtype == np.float64
    assert_same(idata, run())


def test_the_test_cluster_takes_a_free_local_port(client):
    ((host, port),) = {each.getsockname() for each in client.cluster.scheduler.http_server._sockets.values()}
    assert host == "127.0.0.1" and port != 8787


def test_a_killed_worker_loses_nothing(client, x64, tmp_path):
    model, flag, caller = make_model(), tmp_path / "killed", os.getpid()

    def fatal_once(y, noise):
        if os.getpid() != caller and not flag.exists():
            flag.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        model(y, noise)

    assert_same(run(model=fatal_once, client=client), run())
    assert flag.exists()
    client.wait_for_workers(2)


def test_a_worker_with_another_model_is_refused(client):
    caller = os.getpid()
    here, there = make_model(), make_model(rate=0.9)
    with pytest.raises(ValueError, match="A worker differs from the caller in its model"):
        run(model=lambda y, noise: (here if os.getpid() == caller else there)(y, noise), client=client)
