import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan

from ppl_rom.program.flat import N_STEPS, Program
from ppl_rom.program.markov import NotMarkovError
from ppl_rom.program.statespace import StateSpace

Y = np.array([[0.3, 1.0], [np.nan, 0.2], [np.nan, np.nan], [-0.5, 0.1], [0.4, 0.9]])


def observe(x, y):
    numpyro.sample("y", dist.Normal(x, 0.5).to_event(1), obs=y)


def centred(y):
    scale = numpyro.sample("scale", dist.HalfNormal(1))
    first = numpyro.sample("first", dist.Normal(0, scale).expand([2]).to_event(1))

    def step(x, y):
        x = numpyro.sample("x", dist.Normal(jnp.sin(x), scale).to_event(1))
        observe(x, y)
        return x, None

    scan(step, first, y)


def fed_noise(y, mix=lambda noise: noise):
    scale = numpyro.sample("scale", dist.LogNormal())
    noise = numpyro.sample("noise", dist.Normal().expand([len(y), 2]).to_event(2))

    def step(x, inputs):
        x = numpyro.deterministic("x", jnp.sin(x) + inputs[0])
        observe(x, inputs[1])
        return x, None

    scan(step, jnp.zeros(2), (scale * mix(noise), y))


def heavy_tailed_with_a_counter(y):
    def step(carry, y):
        with handlers.scope(prefix="hidden"), numpyro.plate("sites", 2):
            shock = numpyro.sample("shock", dist.StudentT(4.0))
        level = carry["level"] + shock.sum() * jnp.array([1.0, 0.5])[carry["count"] % 2]
        numpyro.factor("pull", -(level**4) / 100)
        observe(level * jnp.ones(2), y)
        return {"level": level, "count": carry["count"] + 1}, None

    scan(step, {"level": 0.0, "count": 0}, y)


def log_joint(space, theta, first, noise, data):
    chain = space.chain(theta, space.args(data))
    move = chain.start(jnp.zeros(0), first)

    def step(state, inputs):
        move = chain.step(inputs[0], state, inputs[1])
        return move.state, move.log_weight

    weights = jax.lax.scan(step, move.state, (jnp.arange(chain.length), noise))[1]
    return (
        move.log_weight + weights.sum() + sum(dist.Normal().log_prob(u).sum() for u in (theta, first, noise))
    )


@pytest.mark.parametrize(
    ("model", "parameters", "initial", "noise", "steps"),
    [
        (centred, ["scale"], ["first"], ["x"], None),
        (centred, ["scale"], ["first"], ["x"], 2),
        (fed_noise, ["scale"], [], ["noise"], None),
        (heavy_tailed_with_a_counter, [], [], ["hidden/shock"], None),
    ],
)
def test_the_chain_has_the_density_of_the_whole_program(x64, model, parameters, initial, noise, steps):
    data = {"y": Y} | ({N_STEPS: np.int32(steps)} if steps else {})
    program = Program(model, {}, data, stoppable=len(Y) if steps else None)
    space = StateSpace(program, data)
    assert [list(part) for part in (space.parameters, space.initial, space.noise)] == [
        parameters,
        initial,
        noise,
    ]
    z = np.random.default_rng(0).normal(size=program.dim)
    theta, first, rest = np.split(z, np.cumsum([space.parameter_dim, space.start_dim]))
    found = jax.jit(lambda *u: log_joint(space, *u, data))(theta, first, rest.reshape(len(Y), -1))
    assert found == pytest.approx(program.inspect(z, data)["terms"].sum(), rel=1e-12)


def walk(y, first, turn=1.0):
    scan(lambda x, _: (turn * x + numpyro.sample("u", dist.Normal()), None), turn * first, y)


def with_a_later_site(y):
    centred(y)
    numpyro.factor("later", 1.0)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda y: numpyro.sample("a", dist.Normal()), "0 numpyro"),
        (lambda y: walk(y, numpyro.sample("a", dist.Normal()), turn=1j), "real numbers"),
        (
            lambda y: walk(y, numpyro.sample("a", dist.ImproperUniform(dist.constraints.real, (), ()))),
            "drawn",
        ),
        (with_a_later_site, "after its scan"),
        (lambda y: fed_noise(y, lambda noise: noise.cumsum(0)), "other rows"),
    ],
)
def test_other_programs_are_refused(model, reason):
    data = {"y": Y.astype(np.float32)}
    with pytest.raises(NotMarkovError, match=reason):
        StateSpace(Program(model, {}, data), data)
