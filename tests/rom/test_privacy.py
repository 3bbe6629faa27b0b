"""A saved ROM gives no reading away, even where its dynamics or its labels were taken from the readings."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro.contrib.control_flow import scan

from ppl_rom import build_rom, sample

RATES, DEPTHS = np.array([0.6173, 0.8291]), np.array([1.4142, 2.7183])


def model(rate, depth, y):
    """The rate is observed through a logarithm, and the depths are a coordinate of the state."""
    numpyro.sample("log_rate", dist.Normal(), obs=jnp.log(rate))
    numpyro.sample("sounding", dist.Normal().expand([2]), obs=depth)

    def step(x, y_t):
        numpyro.sample("y", dist.Normal(numpyro.deterministic("x", x)), obs=y_t)
        return rate * x, None

    scan(step, numpyro.sample("x0", dist.Normal().expand([2])), y)


@pytest.fixture(scope="module")
def data():
    y = np.random.default_rng(0).normal(size=(2, 3, 2))
    y[..., 1] = 0.7731  # a sensor that is stuck
    variables = {"y": (("experiment", "time", "cell"), y), "rate": ("experiment", RATES)}
    return xr.Dataset(variables, {"depth": ("cell", DEPTHS)})


@pytest.fixture(scope="module")
def idata(data):
    attrs = {"x": {"actual_range": np.array([data.y.min(), data.y.max()])}}
    return sample(model, data, dims={"x": ["cell"]}, attrs=attrs, draws=25, progress=False)


@pytest.mark.parametrize("method", ["pod", "dmd", "opinf"])
def test_no_number_in_the_file_is_a_reading(data, idata, method, tmp_path):
    options = {} if method == "pod" else {"params": "rate", "inputs": "y"}
    rom = build_rom(idata, method=method, rank=2, **options)
    rom.save(tmp_path / "rom.nc")
    with xr.open_datatree(tmp_path / "rom.nc") as tree:
        found = [v.values for node in tree.subtree for v in node.variables.values() if v.dtype.kind == "f"]
        found += [tree["state/0"]["x"].attrs.get("actual_range", [])]
        if options:  # two values are their mean, plus and minus their spread
            mean, gain = (tree["dynamics"][f"params_{name}"].values for name in ("mean", "gain"))
            found += [mean + 1 / gain, mean - 1 / gain]
            predicted = rom.predict(np.ones(2), 1, params={"rate": RATES[0]}, inputs=data.y[0, :1].values)
            np.testing.assert_allclose(predicted, RATES[0], atol=0.02)
    readings = np.concatenate([RATES, DEPTHS, data.y.values.ravel()])
    assert not np.isclose(np.concatenate(found, axis=None)[:, None], readings, rtol=1e-6, atol=0).any()
