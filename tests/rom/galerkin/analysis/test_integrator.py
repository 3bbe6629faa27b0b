"""Integrators as users write them, against their textbook tableaux."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from ppl_rom import right_hand_side
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.rates import marking
from ppl_rom.rom.galerkin.analysis.integrator import RungeKutta, recover_integrator
from ppl_rom.rom.galerkin.analysis.unrolled import Unrolled, Unsupported

H = 0.125
CLASSIC = (H / 2,), (0, H / 2), (0, 0, H), (H / 6, H / 3, H / 3, H / 6)


@right_hand_side
def rate(x, nu):
    if isinstance(x, jax.Array):  # a loop of its own, which each call traces anew
        x = jax.lax.fori_loop(0, 2, lambda _, y: y[::-1], x.at[0].add(0))
    return nu * x * x[::-1] - np.arange(5.0) * x


def classic(x, nu):
    k1 = rate(x, nu)
    k2 = rate(x + H / 2 * k1, nu)
    k3 = rate(x + H / 2 * k2, nu)
    return x + H * (k1 + 2 * k2 + 2 * k3 + rate(x + H * k3, nu)) / 6


def recovered(step):
    with marking(True):
        return recover_integrator(Unrolled(Graph.trace(step, np.ones(5), 1.0), cut=True))[0]


def flat(rows):
    return [weight for row in rows for weight in row]


@pytest.mark.parametrize(
    "step",
    [
        lambda x, nu: classic(classic(classic(x, nu), nu), nu),
        lambda x, nu: jax.lax.fori_loop(0, 3, lambda _, x: classic(x, nu), x),
        lambda x, nu: jax.lax.scan(lambda x, _: (classic(x, nu),) * 2, x, np.arange(3))[1][-1],
    ],
)
def test_the_classical_method_in_every_kind_of_loop(step):
    method = recovered(step)
    assert method.repeats == 3
    assert_allclose(flat(method.rows), flat(CLASSIC), rtol=1e-6)


def test_marks_leave_no_trace_outside_and_survive_the_cache_of_jit():
    step = jax.jit(classic)
    assert "ppl_rom" not in str(jax.make_jaxpr(step)(np.ones(5), 1.0))
    assert len(recovered(step).rows) == 4
    assert "ppl_rom" not in str(jax.make_jaxpr(step)(np.ones(5), 1.0))
    assert type(classic(np.ones(5), 1.0)) is np.ndarray


@settings(max_examples=8)
@given(st.integers(1, 5), st.integers(1, 4), st.integers(0, 99))
def test_any_tableau_comes_back(stages, repeats, seed):
    rng = np.random.default_rng(seed)
    method = RungeKutta(tuple(tuple(rng.uniform(-1, 1, n + 1).tolist()) for n in range(stages)), repeats)
    found = recovered(lambda x, nu: method.advance(lambda x: rate(x, nu), x))
    assert found.repeats == repeats
    assert_allclose(flat(found.rows), flat(method.rows), rtol=1e-5)


def twice(step):
    return lambda x, nu: jax.lax.fori_loop(0, 2, lambda i, y: step(y, nu, i, x), x)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda y, nu, i, x: jnp.minimum(y + H * rate(y, nu), 1e9), "nonlinear"),
        (lambda y, nu, i, x: y + nu * rate(y, 1.0), "depends on parameters"),
        (lambda y, nu, i, x: y + H * rate(y, nu * i), "differs from call to call"),
        (lambda y, nu, i, x: y + H * rate(y, x), "otherwise than as its first"),
        (lambda y, nu, i, x: 0.9999 * y + H * rate(y, nu), "no Runge-Kutta"),
        (lambda y, nu, i, x: y + H * rate(y, nu).at[3].set(0), "no Runge-Kutta"),
        (lambda y, nu, i, x: y + H * rate(y, nu) + 0.01, "no Runge-Kutta"),
        (lambda y, nu, i, x: y + H * rate(2 * y, nu), "not the whole state"),
    ],
)
def test_near_misses_are_refused(step, reason):
    with pytest.raises(Unsupported, match=reason):
        recovered(twice(step))


def test_a_marked_function_can_be_sent_to_a_worker():
    cloudpickle = pytest.importorskip("cloudpickle")
    assert cloudpickle.loads(cloudpickle.dumps(right_hand_side(lambda x: 2 * x)))(3) == 6


def test_marking_an_unbound_method_is_explained():
    with marking(True), pytest.raises(TypeError, match="mark the bound one"):
        rate(object(), np.ones(5))


@pytest.mark.parametrize("rows", [((H,),), CLASSIC])
def test_merged_steps_agree_to_third_order(rows):
    def gap(scale):
        method = RungeKutta(tuple(tuple(scale * w for w in row) for row in rows), 15)
        ends = [
            each.advance(lambda x: rate(x, 1.0), np.arange(1.0, 6)) for each in (method, method.merged(2))
        ]
        return np.linalg.norm(ends[0] - ends[1])

    assert_allclose(gap(2e-3) / gap(1e-3), 2**4, rtol=0.05)
