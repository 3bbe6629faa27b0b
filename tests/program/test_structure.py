import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan

from ppl_rom.program.flat import Program
from ppl_rom.program.statespace import StateSpace
from ppl_rom.program.structure import is_linear_gaussian


@pytest.mark.parametrize(
    ("sensor", "linear"),
    [
        (lambda x: 2 * x + 1, True),
        (jnp.square, False),
        (lambda x: x - jnp.where(x > 0, 2.0, -2.0), False),
        (lambda x: x % 3, False),
        (lambda x: x + jnp.floor(x), False),
    ],
)
def test_a_constant_slope_is_not_enough_to_be_linear(sensor, linear):
    def model(y):
        def step(x, y_t):
            x = numpyro.sample("x", dist.Normal(x, 1.0))
            numpyro.sample("y", dist.Normal(sensor(x), 0.1), obs=y_t)
            return x, None

        scan(step, numpyro.sample("x0", dist.Normal()), y)

    data = {"y": np.array([0.0, np.nan], np.float32)}
    space = StateSpace(Program(model, {}, data), data)
    assert is_linear_gaussian(space.chain, np.zeros(0, np.float32), space.args(data)) == linear
