"""Each test pins what JAX doesn't promise. If one fails after an upgrade, mend `internals/of_jax.py`."""

import gc
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback, sparse

from ppl_rom.internals import of_jax
from ppl_rom.rom.galerkin.analysis.pointwise import OPERATIONS

X = np.float32([0.5, 1.5, -2.0])
MATRIX = np.float32([[2, 1, 0], [1, 3, 1], [0, 1, 4]])
AT = np.array([2, 0])


def last_equation(fn, *args):
    return jax.make_jaxpr(fn)(*args or (X,)).eqns[-1]


def forward_rule():
    double = jax.custom_jvp(lambda x: 2 * x)
    double.defjvps(lambda tangent, *_: 3 * tangent)
    return double


def reverse_rule():
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (3 * cotangent,))
    return double


def test_every_name_in_the_tables_is_a_primitive():
    known = {each.name for each in gc.get_objects() if issubclass(type(each), of_jax.Primitive)}
    tables = of_jax.CALLS, of_jax.IDENTITIES, of_jax.LINEAR, of_jax.FACTORISATIONS, of_jax.LAPACK_WORK
    names = set().union(*tables, of_jax.NEW_REFS, OPERATIONS) - {"trunc"}  # that one is ours
    if jax.__version_info__ >= (0, 12):
        names.remove("closed_call")  # its successor stays opaque, which is safe
    assert sorted(names - known) == []


@pytest.mark.parametrize(
    ("name", "fn", "params"),
    [
        (of_jax.SCAN, lambda x: lax.scan(lambda *c: c, 0, x, reverse=True), {"LENGTH": 3, "REVERSE": True}),
        (
            of_jax.COND,
            lambda x: lax.platform_dependent(x, cpu=abs, default=abs),
            {"PLATFORMS": (("cpu",), None)},
        ),
        (of_jax.NAMED, lambda x: checkpoint_name(x, "mark"), {"LABEL": "mark"}),
        (of_jax.STOP_GRADIENT, lax.stop_gradient, {}),
        (of_jax.DIVIDE, lambda x: 1 / x, {}),
        (of_jax.POWER, lambda x: x**2.0, {}),
        (of_jax.INTEGER_POWER, lambda x: x**3, {"EXPONENT": 3}),
        (of_jax.SQUARE, jnp.square, {}),
        (of_jax.CONVERT, lambda x: x.astype(int), {}),
        (of_jax.IS_FINITE, lax.is_finite, {}),
        (of_jax.EQUALITIES[0], lambda x: x == x, {}),
        (of_jax.EQUALITIES[1], jnp.isnan, {}),
        (of_jax.BILINEAR[0], lambda x: x * x, {}),
        (of_jax.BILINEAR[1], lambda x: x @ x, {}),
        (of_jax.BILINEAR[2], lambda x: jnp.convolve(x, x), {}),
    ],
)
def test_primitives_keep_their_names_and_parameters(name, fn, params):
    found = {eqn.primitive.name: eqn for eqn in of_jax.equations(jax.make_jaxpr(fn)(X).jaxpr)}
    assert {key: found[name].params[getattr(of_jax, key)] for key in params} == params


@pytest.mark.parametrize(
    ("table", "fn"),
    [
        (of_jax.CALLS, jax.jit(lambda x: 2 * x)),
        (of_jax.CALLS, jax.checkpoint(lambda x: 2 * x)),
        (of_jax.CUSTOM_DERIVATIVES, forward_rule()),
        (of_jax.CUSTOM_DERIVATIVES, reverse_rule()),
    ],
)
def test_a_call_holds_its_body_and_can_be_applied_with_its_derivative(table, fn):
    eqn = last_equation(fn)
    assert eqn.primitive.name in table
    (body,) = of_jax.bodies(eqn)
    np.testing.assert_array_equal(of_jax.eval_jaxpr(*of_jax.opened(body), X), [2 * X])
    gradient = jax.grad(lambda x: of_jax.apply_primitive(eqn.primitive, eqn.params, x)[0].sum())(X)
    np.testing.assert_array_equal(gradient, jax.grad(lambda x: fn(x).sum())(X))


def test_a_cond_takes_its_index_first_and_holds_its_branches_in_order():
    eqn = last_equation(lambda x: lax.switch(1, [jnp.sin, jnp.cos], x))
    assert [of_jax.type_of(atom).shape for atom in eqn.invars] == [(), (3,)]
    assert [body.eqns[0].primitive.name for body in of_jax.bodies(eqn)] == ["sin", "cos"]
    assert not of_jax.carry_positions(eqn)


def test_a_scan_takes_constants_then_the_carry_then_its_rows():
    def scanned(gain, first, second, rows):
        return lax.scan(lambda c, row: ((gain * c[0], c[1] + row), row), (first, second), rows)

    jaxpr = jax.make_jaxpr(scanned)(X, X, X, MATRIX).jaxpr
    assert jaxpr.eqns[-1].invars == jaxpr.invars and of_jax.carry_positions(jaxpr.eqns[-1]) == range(1, 3)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[AT],
        lambda x: lax.dynamic_slice(x, [1], [2]),
        lambda x: lax.dynamic_update_slice(x, x[:2], [1]),
        lambda x: x.at[AT].set(x[:2]).at[AT].add(x[:2]).at[AT].subtract(x[:2]).at[AT].multiply(2.0),
        lambda x: lax.select(X > 0, x, -x) / 2,
        lambda x: lax.linalg.triangular_solve(MATRIX, x[:, None], left_side=True),
        lambda x: lax.linalg.tridiagonal_solve(0 * X, X, 0 * X, x[:, None]),
        lambda x: lax.custom_linear_solve(lambda v: X * v, x, lambda _, b: b / X),
        lambda x: sparse.BCOO((X, np.int32([[0, 0], [1, 2], [2, 1]])), shape=(3, 3)) @ x,
        lambda x: sparse.BCSR((X, np.int32([0, 2, 1]), np.int32([0, 1, 2, 3])), shape=(3, 3)) @ x,
    ],
)
def test_linear_primitives_take_their_data_where_the_table_says(fn):
    jaxpr = jax.make_jaxpr(fn)(X).jaxpr
    reached = {id(jaxpr.invars[0])}
    for eqn in jaxpr.eqns:
        if moving := {at for at, atom in enumerate(eqn.invars) if id(atom) in reached}:
            assert moving <= set(range(len(eqn.invars))[of_jax.LINEAR[eqn.primitive.name]]), eqn
            reached.update(map(id, eqn.outvars))


@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("scatter", jax.vmap(lambda row: row.at[0].set(1))),
        ("scatter-apply", lambda x: x.at[0].apply(jnp.sin)),
        (of_jax.SOLVE, lambda x: jnp.linalg.solve(MATRIX, x)),
        ("iterative_solve", lambda x: jax.scipy.sparse.linalg.cg(MATRIX, x)),
    ],
)
def test_uses_that_the_tables_do_not_cover_have_other_names(name, fn):
    assert name in map(of_jax.operation_name, of_jax.equations(jax.make_jaxpr(fn)(MATRIX)))


def test_dead_code_is_found_through_calls_and_loops():
    def fn(x, y):
        return jax.jit(lambda *pair: lax.fori_loop(0, 2, lambda _, c: (2 * c[0], 3 * c[1]), pair))(x, y)

    jaxpr = jax.make_jaxpr(fn)(X, X).jaxpr
    assert of_jax.dce_jaxpr(jaxpr, [True, False])[1] == [True, False]
    assert len(of_jax.dce_jaxpr(jaxpr, [True, False], instantiate=True)[0].invars) == 2


@pytest.mark.parametrize("call", [jax.pure_callback, io_callback])
def test_a_callback_is_a_parameter_that_shows_the_function(call):
    eqn = last_equation(lambda x: call(np.negative, x, x))
    assert of_jax.user_function(eqn.params[of_jax.CALLBACK]) is np.negative


def test_literals_tracers_and_the_state_of_tracing():
    def fn(x):
        assert isinstance(x, of_jax.Tracer) and of_jax.get_opaque_trace_state() != outside
        with of_jax.eval_context():
            assert not isinstance(jnp.negative(X), of_jax.Tracer)
        return x + np.inf

    outside = of_jax.get_opaque_trace_state()
    atoms = of_jax.atoms(jax.make_jaxpr(fn)(X).jaxpr)
    assert [atom.val for atom in atoms if isinstance(atom, of_jax.Literal)] == [np.inf]
    assert of_jax.get_opaque_trace_state() == outside


def test_the_classes_of_bookkeeping_exist():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(("jax.", "jaxlib"))]
    assert not set(of_jax.BOOKKEEPING) - {name for module in modules for name in vars(module)}


def test_an_array_edited_in_place_is_traced_anew_once_it_is_refreshed():
    array = np.ones(3)  # float64, so JAX must convert it
    held = jax.make_jaxpr(lambda x: x * array)(X)
    array[:] = 2
    if weakref.getweakrefcount(array):  # `program/cache.py` takes this to mean that JAX remembers the array
        of_jax.refresh_conversion(array)
    np.testing.assert_array_equal(jax.jit(lambda x: x * array)(X), 2 * X)
    del held


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="later versions need no guard against deadlocks")
def test_the_hooks_against_deadlocks_take_effect(monkeypatch):
    import ppl_rom.device  # noqa: F401

    assert "while" in jax.jit(jnp.linalg.cholesky).lower(np.ones((8, 64, 64))).as_text()
    from jax._src import callback

    for name, call in (("pure_callback_impl", jax.pure_callback), ("io_callback_impl", io_callback)):
        seen = []
        with monkeypatch.context() as patch:
            for each in ("pure_callback_impl", "io_callback_impl"):
                patch.setattr(callback, each, getattr(callback, each))  # so that it is restored
            of_jax.convert_callback_arguments(lambda array, seen=seen: seen.append(array) or array)
            jax.jit(lambda x, call=call: call(np.negative, x, x))(X).block_until_ready()
        assert len(seen) == 1, name
