"""Stores and saved filters hold a program's digest, so the package must go on tracing a program as it did.

If one of these changes, files that users hold are refused as being of another model.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan

from ppl_rom.program.digest import digests
from ppl_rom.program.flat import Program

DATA = {"y": np.float32([[0, 1], [np.nan, 2], [1, 1]])}
FAMILIES = {
    "normal": lambda x, scale: dist.Normal(x, scale).to_event(1),
    "laplace": lambda x, scale: dist.Laplace(x, scale).to_event(1),
    "poisson": lambda x, scale: dist.Poisson(jnp.exp(x)).to_event(1),
    "vector": lambda x, scale: dist.MultivariateNormal(x, scale * np.float32([[2, 1], [1, 2]])),
}
CASES = [("normal", "normal"), ("normal", "laplace"), ("laplace", "poisson"), ("vector", "vector")]
# For each version of JAX and of NumPyro, the start of the exact digest of each case.
STORED = {
    ("0.10.2", "0.22.0"): ["96ad281f", "3a53bd72", "57f62ec6", "4575c49a"],
    ("0.12.2", "0.22.0"): ["74433f5f", "f44d3020", "a233b9a8", "9064d65a"],
}


@pytest.mark.parametrize(("noise", "readings"), CASES)
def test_a_program_keeps_the_digest_that_files_hold(noise, readings):
    if (versions := (jax.__version__, numpyro.__version__)) not in STORED:
        pytest.skip("digests are comparable only between the same versions of JAX and NumPyro")

    def model(y):
        scale = numpyro.sample("scale", dist.Uniform(1, 2))

        def step(x, y_t):
            x = numpyro.sample("x", FAMILIES[noise](0.5 * x, scale))
            numpyro.sample("y", FAMILIES[readings](x, scale), obs=y_t)
            return x, None

        scan(step, numpyro.sample("x0", dist.Normal().expand([2]).to_event(1)), y)

    (found,) = digests([(Program(model, {}, DATA), DATA)])
    assert found["exact"][:8] == STORED[versions][CASES.index((noise, readings))]
