import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental import sparse
from numpyro.contrib.control_flow import scan

from ppl_rom.program.flat import Program
from ppl_rom.program.jaxpr.degrees import is_affine
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.jaxpr.nodes import FlatGraph, Level
from ppl_rom.program.statespace import StateSpace
from ppl_rom.rom.galerkin.analysis.unrolled import Unrolled

MATRIX = np.float32([[0.9, 0.1], [0, 0.8]])
SPARSE = sparse.BCOO((MATRIX[0], np.int32([[0, 0], [1, 0]])), shape=(2, 2))


def outside(x):
    return jax.pure_callback(lambda x: 2 * np.asarray(x), x, x, vmap_method="sequential")


def with_rule(fn, slope):
    fn = jax.custom_jvp(fn)
    fn.defjvps(lambda tangent, _, x: slope(x) * tangent)
    return fn


def solved_roughly(b):
    def descend(matvec, b):
        def step(_, x):
            residual = b - matvec(x)
            return x + residual * (residual @ residual) / (residual @ matvec(residual))

        return jax.lax.fori_loop(0, 1, step, jnp.zeros(2))

    return jax.lax.custom_linear_solve(lambda x: MATRIX @ MATRIX.T @ x, b, descend, symmetric=True)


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
        (with_rule(lambda x: x + x * x * x, lambda x: 1), False),
        (with_rule(lambda x: outside(x) / x, lambda x: 1), False),
        (with_rule(lambda x: outside(x * x), lambda x: 1), False),
        (solved_roughly, False),
        (lambda x: jax.scipy.sparse.linalg.cg(lambda v: MATRIX @ MATRIX.T @ v, x, maxiter=1)[0], False),
        (lambda x: jnp.linalg.solve(MATRIX + jnp.diag(x), x), False),
        (lambda x: x[jnp.argsort(x)], False),
        (lambda x: x.at[0].multiply(x[1]), False),
        (lambda x: jnp.abs(jnp.fft.fft(x)), False),
        (lambda x: jax.lax.scan(lambda product, row: (product * row,) * 2, 1.0, x)[1], False),
    ],
)
def test_a_constant_slope_is_not_enough_to_be_linear(sensor, linear):
    assert is_linear(sensor) == linear


def test_linear_operations_of_every_kind_are_seen_through():
    def sensor(x):
        x = jnp.linalg.solve(MATRIX, SPARSE @ jnp.fft.irfft(jnp.fft.rfft(x) / 2))
        x = jax.lax.fori_loop(0, 3, lambda i, x: i * MATRIX @ x, x)
        x = jax.lax.cond(jnp.sum(MATRIX) > 0, jnp.negative, jnp.flip, x)
        return with_rule(lambda x: outside(x[np.arange(2)]), lambda x: 2)(x.at[0].set(x[1]))

    assert is_linear(sensor)


def with_diagnostic(x):
    numpyro.deterministic("diagnostic", outside(x))
    return x


@pytest.mark.parametrize("sensor", [outside, with_diagnostic])
def test_a_chain_without_derivatives_says_so(sensor):
    with pytest.raises(ValueError, match="callbacks do not support JVP"):
        is_linear(sensor)


def test_a_scatter_that_applies_a_function_does_more_than_move_entries():
    graph = Graph.trace(lambda x: x.at[0].apply(jnp.sin), MATRIX)
    assert not is_affine(FlatGraph(graph, Level.STATE).outputs)


def test_galerkin_takes_an_iterative_solve_as_linear():
    graph = Graph.trace(solved_roughly, MATRIX[0])
    assert is_affine(Unrolled(graph, cut=False).outputs)
