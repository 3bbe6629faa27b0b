"""Stores of format 1: the same call takes them over, and another model can't."""

import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro.contrib.control_flow import scan

from ppl_rom import sample
from ppl_rom.sampling.plan import Plan

Y = np.random.default_rng(0).normal(size=(3, 10))
Y[1, 3] = np.nan


def run(store, prior=0.5, rate=0.8, spread=0.5, noise=0.5, gain=2.0, **options):
    """Commit e4aee84 wrote the kept store by this call, and has only experiments 1 and 2 finished."""

    def model(y):
        def step(x, y_t):
            x = numpyro.sample("x", dist.Normal(rate * x, spread))
            numpyro.deterministic("flux", gain * jnp.tanh(x))
            numpyro.sample("y", dist.Normal(x + bias, noise), obs=y_t)
            return x, None

        bias = numpyro.sample("bias", dist.Normal(0, prior))
        scan(step, 0.0, y)

    data = xr.Dataset({"y": (("experiment", "time"), Y)})
    return sample(model, data, lengths=[10, 8, 10], draws=100, store=store, progress=False, **options)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def killed(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "files" / "store_killed_format_1.zip", tmp_path)
    return tmp_path


def test_a_killed_store_resumes_and_is_checked_only_once(killed, monkeypatch):
    chunk = killed / "posterior" / "bias" / "0.0.2"
    before = np.frombuffer(chunk.read_bytes(), np.float32)
    idata = run(killed)
    np.testing.assert_array_equal(idata["posterior"]["bias"][..., 2].values.ravel(), before)
    assert np.isfinite(idata["posterior"]["x"][:, :, 0]).all()
    assert idata["sample_stats"]["reliable"].values.tolist() == [True] * 3
    monkeypatch.delattr(Plan, "run")
    run(killed)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"noise": 0.501}, "its likelihood"),
        ({"gain": 2.01}, "'flux'"),
        ({"prior": 0.7}, "its log evidence"),
        ({"rate": 0.6}, "its log evidence"),
        ({"seed": 1}, "its seed="),
    ],
)
def test_another_call_is_refused(killed, change, cause):
    before = contents(killed)
    with pytest.raises(ValueError, match=f"differs in {cause}.*left as it is"):
        run(killed, **change)
    assert contents(killed) == before


def test_without_an_evidence_the_draws_decide(killed):
    for file in killed.rglob("*.npz"):
        with np.load(file) as saved:
            arrays = dict(saved)
        np.savez(file, **arrays | {"stats/log_marginal_likelihood": np.nan})
    for change in [{"spread": 0.25}, {"prior": 0.2}]:
        with pytest.raises(ValueError, match=r"sampled again, differs in the (posterior|prior density)"):
            run(killed, **change)
    run(killed)
