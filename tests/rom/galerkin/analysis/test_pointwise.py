"""What is read off a graph, against the function itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from ppl_rom.program.jaxpr.degrees import expand
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.jaxpr.nodes import evaluate
from ppl_rom.rom.galerkin.analysis.pointwise import OPERATIONS, CellTracer, run_steps
from ppl_rom.rom.galerkin.analysis.unrolled import Unrolled, Unsupported

X = np.random.default_rng(0).uniform(0.5, 2, (9, 8))


def read(fn):
    step = Unrolled(Graph.trace(fn, X, 0.3), cut=False)
    return step, expand([step.output], step.state, degree=3)


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x, nu: nu * jnp.roll(x, 1) / 2 + x**2.0, {"x nu", "x x"}),
        (lambda x, nu: jnp.fft.ifft(jnp.fft.fft(x) * 1j).real * x.at[0].set(0), {"x", "x x"}),
        (lambda x, nu: jnp.where(X > 1, x**3, nu * nu * x), {"x x x", "x nu nu"}),
        (lambda x, nu: jnp.linalg.solve(np.eye(9) + 0.1, x * x), {"x x"}),
        (lambda x, nu: x / nu + jnp.abs(nu) * x, {"x integer_pow", "x abs"}),
        (lambda x, nu: x**4 + nu * jax.nn.relu(x), {"integer_pow", "nu max"}),
        (lambda x, nu: jnp.where(x > 1e9, 0, x), {"select_n"}),
        (lambda x, nu: jnp.where(nu > 0, x, 0), {"select_n"}),
        (lambda x, nu: jax.lax.fori_loop(0, 10**6, lambda i, y: y + i * jnp.roll(y, 1), x), {"x"}),
        (lambda x, nu: jax.lax.fori_loop(0, 2, lambda i, y: y * x + nu, 0 * X), {"x", "x x", "x nu", "nu"}),
        (lambda x, nu: jax.lax.fori_loop(0, 2, lambda i, y: y * y, x), {"scan"}),
        (lambda x, nu: jax.lax.fori_loop(0, 2, lambda i, y: abs(y) + x, 0 * X), {"scan"}),
        (lambda x, nu: x * jnp.exp(x), {"mul"}),
        (lambda x, nu: x.astype(int) * 1.0, {"convert_element_type"}),
        (lambda x, nu: x[jnp.asarray(nu, int)], {"dynamic_slice"}),
    ],
)
def test_monomials(fn, expected):
    step, monomials = read(fn)
    names = {step.state: "x", step.forcing[0]: "nu"}
    found = {" ".join(names.get(f, f.name) for f in each) for each in monomials[step.output]}
    assert found == expected


def test_each_operation_is_the_primitive_of_its_name():
    x, y = np.float32([0.3, 0.8, 0.6]), np.float32([0.7, 0.8, -0.2])
    arguments = {"acosh": (1 + x,), "clamp": (y - 0.2, x, y + 0.1), "select_n": (x > y, x, y)}
    arguments |= dict.fromkeys(("and", "or"), (x >= y, x <= y)) | {"not": (x > y,)}
    arguments |= dict.fromkeys("add sub mul div pow max min rem atan2 lt le gt ge eq ne".split(), (x, y))  # noqa: SIM905
    given = {name: arguments.get(name, (x,)) for name in OPERATIONS if name != "trunc"}

    @jax.jit
    def both(given):
        named = {name: getattr(jax.lax, name, None) or getattr(jax.lax, f"bitwise_{name}") for name in given}
        return {name: (named[name](*args), OPERATIONS[name](jnp, *args)) for name, args in given.items()}

    for name, (expected, traced) in jax.device_get(both(given)).items():
        assert_allclose([traced, OPERATIONS[name](np, *given[name])], [expected] * 2, rtol=1e-5, err_msg=name)


def test_a_nonlinear_stencil_at_a_few_cells(x64):
    def flux(x, nu):
        walled = jnp.pad(jnp.exp(-nu / x[1:]), ((1, 0), (0, 0)), constant_values=2)
        conductivity = (walled + jnp.roll(walled, 1, axis=1)) * X[:, :1] ** -2
        return conductivity.T * (jnp.cumsum(x, axis=0) - nu).T ** 3

    (step, monomials), cells = read(flux), np.array([0, 3, 9, 17, 40, 71])
    sampler = CellTracer(monomials)
    result = sampler.at(step.output, cells)
    given = {step.state: lambda: X, step.forcing[0]: lambda: 0.3}
    reads = np.concatenate([np.ravel(next(evaluate([node], given)))[at] for node, at in sampler.reads])
    assert len(reads) <= 6 * len(cells)
    found = run_steps(tuple(sampler.steps), reads, sampler.constants, np)[result]
    assert_allclose(found, np.ravel(jax.jit(flux)(X, 0.3))[cells], rtol=1e-12)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x, nu: jnp.exp(jnp.abs(x)), "switches"),
        (lambda x, nu: x / jnp.exp(x).sum(), "reduce_sum"),
        (lambda x, nu: jax.lax.while_loop(lambda x: x[0, 0] < 9, lambda x: 2 * x, x), "while"),
    ],
)
def test_what_a_few_cells_cannot_stand_for(fn, reason):
    step, monomials = read(fn)
    with pytest.raises(Unsupported, match=reason):
        CellTracer(monomials).at(step.output, np.arange(3))
