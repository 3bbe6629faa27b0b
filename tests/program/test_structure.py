import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental import sparse
from numpyro.contrib.control_flow import scan

from ppl_rom.program.flat import Program
from ppl_rom.program.statespace import StateSpace

MATRIX = np.float32([[0.9, 0.1], [0, 0.8]])
SPARSE = sparse.BCOO((MATRIX[0], np.int32([[0, 0], [1, 0]])), shape=(2, 2))


def outside(x):
    return jax.pure_callback(lambda x: 2 * np.asarray(x), x, x, vmap_method="sequential")


def with_rule(fn, slope):
    fn = jax.custom_jvp(fn)
    fn.defjvps(lambda tangent, _, x: slope(x) * tangent)
    return fn


def is_linear(sensor):
    def model(y):
        def step(x, y_t):
            x = numpyro.sample("x", dist.Normal(x, 1.0).to_event(1))
            numpyro.sample("y", dist.Normal(sensor(x), 0.1).to_event(1), obs=y_t)
            return x, None

        scan(step, numpyro.sample("x0", dist.Normal().expand([2]).to_event(1)), y)

    data = {"y": np.float32([[0, 1], [np.nan, 2]])}
    space = StateSpace(Program(model, {}, data), data)
    return space.is_linear_gaussian(space.args(data))


@pytest.mark.parametrize(
    ("sensor", "linear"),
    [
        (lambda x: 2 * x + 1, True),
        (jnp.square, False),
        (lambda x: x - jnp.where(x > 0, 2.0, -2.0), False),
        (lambda x: x % 3, False),
        (lambda x: x + jnp.floor(x), False),
        (lambda x: x + jax.lax.stop_gradient(x), False),
        (lambda x: jax.lax.cond(x[0] > 0, jnp.negative, jnp.flip, x), False),
        (with_rule(lambda x: jnp.round(x), lambda x: 1), False),
        (with_rule(outside, lambda x: x), False),
    ],
)
def test_a_constant_slope_is_not_enough_to_be_linear(sensor, linear):
    assert is_linear(sensor) == linear


def test_linear_operations_of_every_kind_are_seen_through():
    def sensor(x):
        x = jnp.linalg.solve(MATRIX, SPARSE @ jnp.fft.irfft(jnp.fft.rfft(x) / 2))
        x = jax.lax.fori_loop(0, 3, lambda i, x: i * MATRIX @ x, x)
        x = jax.lax.cond(jnp.sum(MATRIX) > 0, jnp.negative, jnp.flip, x)
        return with_rule(outside, lambda x: 2)(x)

    assert is_linear(sensor)


def test_a_chain_without_derivatives_says_so():
    with pytest.raises(ValueError, match="callbacks do not support JVP"):
        is_linear(outside)
