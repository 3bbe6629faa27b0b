"""Omitted sites, recomputed from the latents. The reference is the same call with nothing omitted."""

import pickle
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpyro.contrib.control_flow import scan

import ppl_rom
from ppl_rom.results.read import open_groups
from ppl_rom.rom.subspace.recompute import with_omitted
from ppl_rom.samplers.job import Draws

DATA = xr.Dataset(
    {"y": (("experiment", "time"), np.random.default_rng(0).normal(size=(3, 5))), "push": 0.25},
    {"experiment": list("abc"), "time": 0.5 * np.arange(5), "cell": [10, 20, 30]},
)


def decay(y, push, rate=0.8):
    def step(x, y_t):
        numpyro.deterministic("x", x)
        numpyro.sample("y", dist.Normal(x.sum(), 0.5), obs=y_t)
        return rate * jnp.roll(x, 1) + push, None

    scan(step, numpyro.sample("start", dist.Normal().expand([3]).to_event(1)), y)


def run(**options):
    labels = {"dims": {"x": ["cell"]}, "attrs": {"x": {"units": "K"}}, "lengths": [5, 3, 5]}
    return ppl_rom.sample(decay, DATA, draws=10, chains=2, prior_draws=4, progress=False, **labels, **options)


def restored(idata, model=decay):
    with open_groups(idata) as groups:
        return with_omitted(groups, model)


@pytest.fixture(scope="module")
def whole():
    return run()


@pytest.fixture(scope="module")
def slim():
    return run(omit=["x"])


def test_the_site_comes_back_with_its_labels(whole, slim, tmp_path):
    assert list(slim.posterior.data_vars) == list(slim.prior.data_vars) == ["start"]
    slim.to_netcdf(str(tmp_path / "draws.nc"))
    with open_groups(tmp_path / "draws.nc") as saved:
        for groups in (
            restored(slim),
            with_omitted(saved, decay),
            pickle.loads(pickle.dumps(restored(slim))),
        ):
            for name in ("posterior", "prior"):
                expected = whole[name].x
                xr.testing.assert_allclose(
                    groups[name].x.compute().transpose(*expected.dims), expected, atol=1e-6
                )
                assert groups[name].x.attrs == expected.attrs


def positions(size):
    """xarray itself fails on an empty slice that runs backwards."""
    return st.integers(-size, size - 1) | st.slices(size).filter(
        lambda s: (s.step or 1) > 0 or range(size)[s]
    )


@given(index=st.tuples(*map(positions, (3, 2, 10, 5, 3))))
def test_any_part_can_be_read(whole, slim, index):
    x = restored(slim)["posterior"].x
    np.testing.assert_allclose(x[index], whole.posterior.x.transpose(*x.dims)[index], atol=1e-6)


def test_draws_and_experiments_may_be_selected_first(whole, slim):
    picks = {"experiment": [2, 1], "chain": 1, "draw": slice(3, 8)}
    with open_groups(slim) as groups:
        x = with_omitted(groups | {"posterior": groups["posterior"].isel(picks)}, decay)["posterior"].x
    np.testing.assert_allclose(x, whole.posterior.x.isel(picks).transpose(*x.dims), atol=1e-6)


@pytest.mark.parametrize("method", ["pod", "dmd", "galerkin", "opinf"])
def test_every_method_gives_the_same_rom(whole, slim, method):
    start = np.array([1.0, -2.0, 0.5])
    roms = [ppl_rom.build_rom(idata, model=decay, method=method, rank=2) for idata in (whole, slim)]
    answers = [rom.project(start) if method == "pod" else rom.predict(start, 3) for rom in roms]
    xr.testing.assert_allclose(*map(xr.DataArray, answers), atol=1e-3)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (None, r"\['x'\] was omitted.*model="),
        (lambda y, push: decay(y, push, rate=0.81), "doesn't give the 'x' that was sampled"),
        (numpyro.handlers.scope(decay, "other"), "the program that was sampled"),
        (lambda y, push, grid: None, "missing a required.*'grid'"),
    ],
)
def test_another_model_is_refused(slim, model, message):
    with pytest.raises(ValueError, match=message):
        ppl_rom.build_rom(slim, model=model, method="pod")


def test_what_the_latents_do_not_fix_is_not_omitted(monkeypatch):
    evaluate = Draws.evaluate

    def last_draw_strays(self, experiment, z):  # chaos may spare all the others
        outputs = evaluate(self, experiment, z)
        outputs["values"]["x"] = x = np.array(outputs["values"]["x"])
        x[1:][-1:] *= 1.01
        return outputs

    monkeypatch.setattr(Draws, "evaluate", last_draw_strays)
    with pytest.raises(ValueError, match="'x' can't be omitted in experiment 'a'"):
        run(omit="x")


def test_other_results_pass_through_without_jax():
    script = """if True:
        import sys
        from ppl_rom.rom.subspace.recompute import with_omitted
        groups = {"posterior": None}
        assert with_omitted(groups, None) is groups and "jax" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_replay_leaves_no_trace_in_the_other_precision(x64):
    sensors = np.array([0, 2])

    def model(y):
        x = numpyro.deterministic("x", numpyro.sample("a", dist.Normal()) * jnp.arange(3.0))
        numpyro.deterministic("seen", x[sensors])
        numpyro.sample("y", dist.Normal(x[sensors]), obs=y)

    for wide in (True, False):
        numpyro.enable_x64(wide)
        idata = ppl_rom.sample(model, {"y": np.ones(2)}, omit=["x", "seen"], draws=10, progress=False)
        assert idata.posterior.a.dtype == (np.float64 if wide else np.float32)
