"""Which experiments share a program."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro.contrib.control_flow import scan

import ppl_rom


def decay(y, noise):
    def step(x, y_t):
        numpyro.sample("y", dist.Normal(x, noise), obs=y_t)
        return 0.8 * x, None

    scan(step, numpyro.sample("start", dist.Normal()), y)


def test_a_store_resumes_after_mending_the_experiment_that_padding_is_tested_on(tmp_path):
    def sample(noise):
        data = xr.Dataset({"y": (("experiment", "time"), np.ones((2, 3))), "noise": ("experiment", noise)})
        return ppl_rom.sample(decay, data, lengths=[3, 2], store=tmp_path, progress=False)

    with pytest.raises(ppl_rom.SamplingError, match="may be mended") as error:
        sample([0.5, -0.5])
    finished = error.value.idata["posterior"]["start"].values
    resumed = sample([0.5, 0.5])["posterior"]["start"]
    np.testing.assert_array_equal(resumed.isel(experiment=[0]), finished)
