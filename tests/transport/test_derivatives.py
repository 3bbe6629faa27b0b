import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from jax.extend.core import Primitive

import ppl_rom
from ppl_rom.transport.target import Density, Target

FOREIGN = Primitive("foreign")
FOREIGN.def_abstract_eval(lambda x: x)


def _with_rule(rule):
    sine = jax.custom_jvp(jnp.sin)
    sine.defjvps(rule)
    return sine


def _refuse(error):
    def rule(*_):
        raise error

    return _with_rule(rule)


SIMULATORS = {  # each with whether it has derivatives in forward mode, and in reverse mode
    "callback": (lambda x: jax.pure_callback(np.sin, x, x, vmap_method="expand_dims"), False, False),
    "while loop": (lambda x: jax.lax.while_loop(lambda x: x.sum() < 3, lambda x: x + 1, x), True, False),
    "odeint": (lambda x: odeint(lambda x, _: -x, x, jnp.arange(2.0))[1], False, True),
    "no rule": (FOREIGN.bind, False, False),
    "special function": (lambda x: jax.scipy.special.betainc(1 + x**2, 2.0, 0.5), False, False),
    "own refusal": (_refuse(NotImplementedError()), False, False),
    "library's refusal": (
        _refuse(RuntimeError("This operation cannot be autodifferentiated.")),
        False,
        False,
    ),
}


@pytest.mark.parametrize(("simulate", "forward", "reverse"), SIMULATORS.values(), ids=SIMULATORS)
def test_a_lack_of_derivatives_is_found_in_each_mode(simulate, forward, reverse):
    target = Target(Density(lambda z, _: -(simulate(z) ** 2), 2, 8, lambda z, _: simulate(z)))
    assert (target.least_squares, target.differentiable) == (forward, reverse)


@pytest.mark.parametrize("method", ["auto", "nuts"])
def test_a_bug_in_a_derivative_rule_is_raised(method):
    sine = _with_rule(lambda tangent, _, x: tangent * jnp.cos(x).reshape(7))

    def model(y):
        numpyro.sample("y", dist.Normal(sine(numpyro.sample("x", dist.Normal()))), obs=y)

    with pytest.raises(TypeError, match="cannot reshape"):
        ppl_rom.sample(model, {"y": 0.3}, method=method, progress=False)
