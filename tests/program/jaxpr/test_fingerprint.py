"""Programs share compiled code, and digests, only if they compute the same thing."""

import os
import tempfile
import threading
import traceback
from functools import partial

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from scipy.integrate import ode

from ppl_rom.program.digest import digests
from ppl_rom.program.flat import Program
from ppl_rom.program.jaxpr.closures import sha
from ppl_rom.program.jaxpr.fingerprint import Hasher, exact, rounded
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.transport import AffineMap

DATA = {"y": np.ones(2, np.float32)}


def program(read):
    def model(y):
        numpyro.sample("y", dist.Normal(read(numpyro.sample("a", dist.Normal().expand([2])))), obs=y)

    return Program(model, {}, DATA)


def digest(read):
    return set(digests([(program(read), DATA)])[0].values())


def calling(simulate):
    return lambda x: jax.pure_callback(simulate, x, x, vmap_method="sequential")


def forward_rule(value):
    double = jax.custom_jvp(lambda x: 2 * x)
    double.defjvp(lambda primals, tangents: (2 * primals[0], value * tangents[0]))
    return double


def reverse_rule(value):
    double, slopes = jax.custom_vjp(lambda x: 2 * x), np.full(2, value)
    double.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (slopes * cotangent,))
    return double


def jitted(value):
    diagonal = np.full(2, value)
    return jax.jit(lambda x: diagonal * x)


def in_while_loop(value):
    scale = jitted(value)
    return lambda x: jax.lax.while_loop(lambda x: x.sum() > 9, scale, x)


def in_linear_solve(value):
    operator = jitted(value)
    return lambda x: jax.scipy.sparse.linalg.cg(operator, x)[0]


def in_odeint(value):
    return lambda x: odeint(lambda x, _: -value * x, x, jnp.arange(2.0))[1]


def nested_carries(value):
    def outer(first, _):
        def inner(second, _):
            return second + (first if value == 2 else second) + 1, None

        return jax.lax.scan(inner, 0.0, length=2)[0], None

    return lambda x: x + jax.lax.scan(outer, 0.0, length=2)[0]


@pytest.mark.parametrize(
    "make", [forward_rule, reverse_rule, in_while_loop, in_linear_solve, in_odeint, nested_carries]
)
def test_compiled_code_is_shared_by_equal_programs_alone(make):
    first, again, other = (program(make(value)) for value in (2.0, 2.0, 3.0))
    assert first.compiled is again.compiled and first.compiled is not other.compiled


def test_equal_callbacks_of_two_models_each_run():
    def counting(calls):
        return calling(lambda x: calls.append(1) or x)

    logs = [], []
    for calls in logs:
        program(counting(calls)).inspect(np.zeros(2), DATA)
    assert logs == ([1], [1])


class Solver:
    def __init__(self, limit):
        self.limit, self.calls, self.folder = limit, 0, tempfile.gettempdir() + f"/run{id(self)}"
        self.lock, self.integrator = threading.Lock(), ode(lambda _, x: -x).set_integrator("dopri5")

    def run(self, x):
        self.calls += 1
        return np.minimum(self.integrator.set_initial_value(x).integrate(1), self.limit).astype(x.dtype)


def clip(x, limit):
    return np.minimum(np.asarray(x), limit)


@pytest.mark.parametrize(
    "make",
    [
        lambda limit: lambda x: clip(x, limit),
        lambda limit: lambda x, limit=limit: clip(x, limit),
        lambda limit: partial(clip, limit=limit),
        lambda limit: eval("lambda x: np.minimum(x, LIMIT)", {"np": np, "LIMIT": limit}),
        lambda limit: Solver(limit).run,
    ],
    ids=["closure", "default", "partial", "global", "object"],
)
def test_a_callback_is_known_by_what_it_reads_where_its_answers_agree(make):
    read = calling(make(50.0))
    first = digest(read)
    program(read).inspect(np.ones(2), DATA)  # counters and working state move on
    assert first == digest(read) == digest(calling(make(50.0)))
    assert not first & digest(calling(make(60.0)))


def test_a_callback_that_reads_a_file_is_known_by_its_answers(tmp_path):
    read, file = calling(lambda x: x * np.float32(file.read_text())), tmp_path / "gain"
    file.write_text("2")
    first = digest(read)
    assert digest(cloudpickle.loads(cloudpickle.dumps(read))) == first
    file.write_text("3")
    assert not first & digest(read)


def test_a_traceback_kept_for_error_messages_is_no_part_of_a_callback():
    def checking():
        stack = [os.urandom(16), *traceback.format_stack()]  # as diffrax's checks keep
        return calling(lambda x: x if np.isfinite(x).all() else print(stack))

    assert digest(checking()) == digest(checking())


def test_hashes_stay_those_that_stored_files_hold():
    def fn(x):
        def step(total, row):
            return jax.lax.cond(row > 0, jnp.sin, jax.jit(jnp.cos), total + row), total

        return jax.lax.scan(step, x[0], x * np.float32([1, 2]), reverse=True)

    array = np.append(np.arange(99.0), np.nan)
    assert exact({"a": [array, "b", 1]}).startswith("f94175bb4a90")
    assert rounded(array).endswith("86ab70b 98 0.413013459") and rounded(array[:2]) == "(2,) 0 1"
    assert Graph.trace(fn, np.ones(2, np.float32)).digest().startswith("0af12f936067")


def test_a_class_of_this_package_is_known_by_its_name_as_any_librarys_is():
    assert Hasher().describe(AffineMap) == sha(AffineMap.__module__, "AffineMap")
