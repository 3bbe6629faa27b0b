"""A flat graph against the function that it was traced from."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from ppl_rom.program.jaxpr import nodes
from ppl_rom.program.jaxpr.graph import Graph

X = np.float32([0.5, -1.5, 2.0])


def test_values_and_custom_derivatives_are_the_functions_own():
    tripled = jax.custom_jvp(lambda x: 2 * x)
    tripled.defjvps(lambda tangent, *_: 3 * tangent)

    def fn(x, key):
        total, squares = jax.lax.scan(lambda total, row: (total + row, row**2), 0.0, tripled(x))
        shifted = jax.checkpoint(jax.jit(lambda x: X * jax.lax.stop_gradient(x) + x))(x)
        return total + (squares * shifted * jax.random.normal(key, (3,))).sum()

    key = jax.random.key(0)
    graph = Graph.trace(fn, X, key)
    flat = nodes.FlatGraph(graph.without_constants(), (nodes.Level.STATE, nodes.Level.CONSTANT))
    found = jax.jit(jax.value_and_grad(lambda x: flat(graph.constants, x, key)))(X)
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, rtol=1e-5), found, jax.jit(jax.value_and_grad(fn))(X, key)
    )


def test_an_operation_with_several_results_runs_once():
    calls = []

    def fn(x):
        return jax.pure_callback(lambda x: calls.append(1) or (x, -x), (x, x), x)

    assert_allclose(nodes.FlatGraph(Graph.trace(fn, X))(X), [X, -X])
    assert calls == [1]


def test_writes_to_a_mutable_array_are_followed():
    def fn(x):
        total = jax.new_ref(jnp.zeros(3))
        total[...] = X * x
        jax.lax.fori_loop(0, 2, lambda at, _: jax.ref.addupdate(total, at, 1.0), None)
        return total[...]

    flat = nodes.FlatGraph(graph := Graph.trace(fn, X), nodes.Level.STATE)
    assert flat.outputs[0].level == nodes.Level.STATE
    assert_allclose(flat(graph.constants, X), X * X + [1, 1, 0])


def in_scan(x, y):
    def step(carry, row):  # the marked value takes two steps to reach the test
        return (row, carry[0], jnp.isnan(carry[1]) * 1.0), None

    return jax.lax.scan(step, (y[0], y[0], y[0]), x)[0]


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x, y: jnp.nan_to_num(2 * x), True),
        (lambda x, y: jnp.isfinite(x + y), True),
        (lambda x, y: jax.lax.cond(y[0] > 0, jnp.isnan, jnp.signbit, x), True),
        (in_scan, True),
        (lambda x, y: x * jnp.isnan(y), False),
        (lambda x, y: x != y, False),
        (lambda x, y: jax.nn.softplus(x), False),
        (lambda x, y: jnp.isnan(jax.lax.scan(lambda _, rows: (None, rows), None, (x, 2 * y))[1][1]), False),
    ],
)
def test_a_test_for_nan_counts_only_if_the_marked_argument_reaches_it(fn, expected):
    assert nodes.tests_for_nan(Graph.trace(fn, X, X), [True, False]) == expected
