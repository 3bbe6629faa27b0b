from pathlib import Path

import jax
import matplotlib
import pytest
from hypothesis import settings

matplotlib.use("Agg")
jax.config.update("jax_num_cpu_devices", 2)  # for chains that run in parallel
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def _with_precision(x64):
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", x64)
    yield "float64" if x64 else "float32"
    jax.config.update("jax_enable_x64", before)


@pytest.fixture
def x64():
    yield from _with_precision(True)


@pytest.fixture(params=[False, True], ids=["float32", "float64"])
def precision(request):
    yield from _with_precision(request.param)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the outside data in ../shared/data is absent")
    return folder


@pytest.fixture(scope="session")
def client():
    """Two one-thread worker processes. It isn't Dask's default client, so other tests don't use it."""
    from distributed import Client, LocalCluster

    # The scheduler serves HTTP even without a dashboard, on port 8787 unless it is given another.
    http = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "scheduler_kwargs": http}
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client
