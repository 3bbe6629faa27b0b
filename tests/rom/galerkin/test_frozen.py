"""A Galerkin ROM keeps the step that it was built with, and its file holds no readings."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive

from ppl_rom import build_rom, load_rom
from ppl_rom.program.cache import refresh_constants

Y = np.array([1.11, 1.33, 1.57, 1.79, 1.93])


def program(advance, cells=2, observe=lambda x, y_t: numpyro.sample("read", dist.Normal(x[0]), obs=y_t)):
    def model(y, **others):
        def step(x, y_t):
            observe(numpyro.deterministic("x", x), y_t)
            return advance(x, y=y, y_t=y_t, **others), None

        scan(step, numpyro.sample("a", dist.Normal(1, 0.1)) * jnp.ones(cells), y)

    return model


def build(model, **arguments):
    """From prior draws, with the arguments as `sample` stores those that no site observes as they are."""
    sites = jax.jit(lambda key: Predictive(model, num_samples=6)(key, **arguments))(jax.random.key(0))
    draws = {
        name: (["chain", "draw", "time", "cell"][: value.ndim + 1], np.asarray(value)[None])
        for name, value in sites.items()
        if name in ("a", "x", "noise")
    }
    data = {
        name: (
            ["time"][: np.ndim(value)],
            value,
            {"argument": name, "static": int(not np.ndim(value))},
        )
        for name, value in arguments.items()
    }
    tree = xr.DataTree.from_dict({"posterior": xr.Dataset(draws), "constant_data": xr.Dataset(data)})
    return build_rom(tree, model=model, rank=1, var_names="x")


def test_later_globals_and_edits_do_not_reach_a_rom():
    speed, gains = 0.3, np.ones(80)
    scale = jax.jit(lambda x: gains * x)
    rom = build(program(lambda x, **_: scale(x) - speed * jnp.abs(x), cells=80), y=Y)
    assert rom.summary()["projection"] == "exact"
    speed, gains[:] = 0.9, 2
    refresh_constants(scale)  # as sampling the next model would
    assert_allclose(rom.predict(np.ones((700, 80)), 1), 0.7, rtol=1e-5)
    assert_allclose(jax.grad(lambda z: rom.step(z)[0])(rom.encode(np.ones(80))), 0.7, rtol=1e-5)
    with jax.enable_x64(), pytest.raises(ValueError, match="changed since this ROM was built"):
        rom.predict(np.ones(80), 1)


def test_a_callback_gets_real_inputs_and_is_refused_once_it_changes():
    spans, seen, limit = np.stack([np.arange(5.0), np.arange(1.0, 6)], axis=1), [], 50

    def simulate(x, span, rate):
        seen.append([*span, rate])
        return np.minimum(np.asarray(x) * np.exp(-rate * (span[1] - span[0])), limit).astype(x.dtype)

    def model():
        a = numpyro.sample("a", dist.Uniform(0.49, 0.51))

        def step(x, span):
            x = jax.pure_callback(
                simulate, x, numpyro.deterministic("x", x), span, a, vmap_method="sequential"
            )
            return x + a * numpyro.sample("noise", dist.Normal(0, 1e-3)), None

        scan(step, a * jnp.ones(2), spans)

    rom = build(model)
    assert all(end - start == 1 and 0.49 < rate < 0.51 for start, end, rate in seen)
    predict = partial(rom.predict, np.ones(2), 1, params={"a": 0.5}, inputs=spans[:1])
    assert_allclose(predict(), np.exp(-0.5), rtol=1e-5)
    assert_allclose(
        jax.jit(lambda z: rom.step(z, {"a": 0.5}, spans[0]))(rom.encode(np.ones(2))),
        rom.encode(predict())[0],
        atol=1e-5,
    )
    limit = 0.55
    with pytest.raises(ValueError, match="calls Python code that has changed"):
        predict()


def test_noise_without_a_mean_is_taken_at_its_centre():
    for advance in (
        lambda x, **_: numpyro.sample("noise", dist.Cauchy(0.8 * x, 1e-3)),
        lambda x, **_: 0.8 * x + numpyro.sample("noise", dist.StudentT(1.0, 0, 1e-3)),
    ):
        rom = build(program(advance, cells=1), y=Y)
        assert_allclose(rom.predict(np.ones(1), 1), 0.8, rtol=1e-5)


def through_log(x, y_t):
    numpyro.sample("read", dist.Normal(x[0]), obs=jnp.log(y_t))


def in_a_factor(x, y_t):
    numpyro.factor("misfit", -((x[0] - y_t) ** 2))


@pytest.mark.parametrize("observe", [through_log, in_a_factor])
def test_readings_that_the_step_uses_are_asked_for_and_not_stored(observe, tmp_path):
    model = program(lambda x, y, **_: x + 0.2 * (y.mean() - x), observe=observe)
    build(model, y=Y).save(tmp_path / "rom.nc")
    rom = load_rom(tmp_path / "rom.nc")
    with pytest.raises(ValueError, match=r"depends on \['y'\]"):
        rom.predict(np.ones(2), 1)
    assert_allclose(rom.predict(np.ones(2), 1, params={"y": 2 * Y}), 0.8 + 0.4 * Y.mean(), rtol=1e-5)
    with xr.open_datatree(tmp_path / "rom.nc") as tree:
        numbers = np.concatenate([np.ravel(v) for v in tree["dynamics"].data_vars.values()])
    assert not np.isclose(numbers[:, None], [*Y, Y.mean()], rtol=1e-5).any()


def test_a_lone_reading_is_not_stored(tmp_path):
    def model(y, first, count):
        numpyro.sample("first", dist.Normal(), obs=first / 2)
        numpyro.sample("count", dist.Poisson(3.0), obs=count)
        program(lambda x, **_: x / 2)(y)

    build(model, y=Y, first=1.2345, count=6789).save(tmp_path / "rom.nc")
    with xr.open_datatree(tmp_path / "rom.nc") as tree:
        assert not any(text in str(tree["dynamics"].attrs) for text in ("1.2345", "6789"))


def test_readings_that_would_be_built_into_the_step_are_refused():
    relaxing = program(lambda x, y, **_: x + 0.2 * (jnp.mean(y) - x))
    with pytest.raises(ValueError, match="readings that the program closes over"):
        build(partial(relaxing, Y))

    def model(y):
        program(lambda x, **_: x + 0.2 * (np.log(y).mean() - x))(np.log(y))

    with pytest.raises(ValueError, match="data 'y', which a ROM can't store"):
        build(model, y=Y)


def test_no_interpolated_term_records_the_range_of_the_readings():
    rom = build(program(lambda x, y_t, **_: 0.5 * x + 0.1 * jnp.tanh(y_t - x), cells=80), y=Y)
    assert (
        rom.summary()["projection"] == "exact" and "takes readings" in rom.summary()["projection_note"].item()
    )
