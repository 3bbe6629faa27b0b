"""A second model, or a changed one, never gets what was compiled or stored for the first."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC
from scipy.stats import norm

import ppl_rom
from ppl_rom.results.omitted import restore
from ppl_rom.results.read import open_groups

QUICK = {"progress": False, "chains": 1, "draws": 200}


def reading(read):
    """With y = 1 and a `read` that multiplies by g, a is 1 / g within 0.01 / g."""

    def model(y):
        numpyro.sample("y", dist.Normal(read(numpyro.sample("a", dist.Normal(0, 10))), 0.01), obs=y)

    return model


def gain_seen_by(model):
    return 1 / float(ppl_rom.sample(model, {"y": np.ones(2)}, **QUICK).posterior.a.mean())


def walk(read):
    """After y = 2 at the first step, x is N(8 g / (1 + 4 g²), 1 / (1 + 4 g²)) if `read` multiplies by g."""

    def model(y):
        def step(x, y_t):
            x = numpyro.sample("x", dist.Normal(x, 1.0))
            numpyro.sample("y", dist.Normal(read(x), 0.5), obs=y_t)
            return x, None

        scan(step, 0.0, y)

    return model


def run_kernel(kernel, *args, draws=400, **options):
    mcmc = MCMC(kernel, num_warmup=50, num_samples=draws, progress_bar=False, **options)
    mcmc.run(jax.random.key(0), *args)
    return mcmc.get_samples()


def test_an_array_that_is_edited_in_place_is_read_again():
    gains = np.ones(2)
    model = reading(lambda a: a * gains)
    held = jax.make_jaxpr(lambda a: a * gains)(1.0)  # while it lives, JAX reuses its copy of the array
    for gain in (1.0, 4.0):
        gains[:] = gain
        assert gain_seen_by(model) == pytest.approx(gain, rel=0.01) and held


def test_a_function_that_jax_has_traced_before_sees_its_new_globals():
    def scale(a, _):
        return gain * a, None

    model = reading(lambda a: jax.lax.scan(scale, a, length=1)[0])
    for gain in (1.0, 4.0):
        assert gain_seen_by(model) == pytest.approx(gain, rel=0.01)


class Sensor:
    def __init__(self):
        self.settings = np.ones(2)
        self.compiled = jax.jit(self.read)

    def read(self, a):
        return self.settings.prod() * a

    @partial(jax.jit, static_argnums=0)
    def static(self, a):
        return self.read(a)

    def rate(self, x, _, a):
        return self.read(a)


@pytest.mark.parametrize(
    "read",
    [Sensor.static, lambda s, a: s.compiled(a), lambda s, a: odeint(s.rate, 0.0, jnp.arange(2.0), a)[1]],
    ids=["static self", "jitted method", "odeint"],
)
def test_a_method_that_jax_has_traced_before_sees_its_edited_object(read):
    sensor = Sensor()
    for gain in (2.0, 4.0):
        read(sensor, jnp.ones(()))  # the user's own call leaves a trace too
        sensor.settings[0] = gain
        assert gain_seen_by(reading(partial(read, sensor))) == pytest.approx(gain, rel=0.01)


def test_a_derivative_rule_sees_the_new_globals_of_a_jitted_function():
    inner = jax.jit(lambda a: gain * a)
    scale = jax.custom_jvp(lambda a: inner(a))
    scale.defjvp(lambda primals, tangents: (inner(*primals), inner(*tangents)))
    for gain in (1.0, 4.0):
        online = ppl_rom.Assimilator(walk(scale), method="transport")
        online.extend(y=np.array([2.0]))
        assert online.log_evidence == pytest.approx(norm.logpdf(2, scale=np.hypot(gain, 0.5)), abs=1e-3)


def test_a_changed_model_leaves_the_users_compiled_functions_alone():
    traces = []
    own = jax.jit(lambda x: traces.append(x) or x)
    model = reading(jax.jit(lambda a: gain * a))
    for gain in (1.0, 4.0):
        assert gain_seen_by(model) == pytest.approx(gain, rel=0.01)
        own(1.0)
    assert len(traces) == 1


def test_a_corrected_derivative_rule_is_used():
    for slope in (0.5, 2.0):
        double = jax.custom_jvp(lambda x: 2 * x)
        double.defjvp(lambda primals, tangents, slope=slope: (2 * primals[0], slope * tangents[0]))
        online = ppl_rom.Assimilator(walk(double), method="transport")
        online.extend(
            y=np.array([2.0 if slope == 2 else np.nan])
        )  # a gap, so that the wrong rule is harmless
    assert online.log_evidence == pytest.approx(norm.logpdf(2, scale=4.25**0.5), abs=1e-3)


def test_each_path_model_has_its_own_chain():
    for gain, y in ((1.0, [2.0]), (3.0, [2.0, np.nan])):
        kernel = ppl_rom.TransportKernel(walk(lambda x, gain=gain: gain * x), move="pcn")
        x, variance = run_kernel(kernel, np.array(y))["x"], 1 / (1 + 4 * gain**2)
        assert x.shape == (400, len(y))
        assert x[:, 0].mean() == pytest.approx(8 * gain * variance, abs=5 * (variance / 400) ** 0.5)


def test_chains_in_turn_share_the_fit_of_a_callback():
    def model(y):
        a, gain = numpyro.sample("a", dist.Normal(0, 10)), 2.0
        read = jax.pure_callback(lambda a: gain * np.asarray(a), a, a, vmap_method="expand_dims")
        numpyro.sample("y", dist.Normal(read, 0.01), obs=y)

    a = run_kernel(ppl_rom.TransportKernel(model), 1.0, draws=20, num_chains=2, chain_method="sequential")[
        "a"
    ]
    assert a.shape == (40,) and a.mean() == pytest.approx(0.5, abs=0.005)


def test_the_kernel_lets_odeint_close_over_whole_numbers():
    def model(y, dose):
        reading(lambda a: odeint(lambda x, _, a: dose * a + 0 * x, 0.0, jnp.arange(2.0), a)[1])(y)

    a = run_kernel(ppl_rom.TransportKernel(model, move="nuts"), 1.0, 4, draws=50)["a"]
    assert a.mean() == pytest.approx(0.25, abs=0.002)


def test_a_derivative_rule_may_close_over_data():
    def model(y, dose):
        scale = jax.custom_jvp(lambda a: dose * a)
        scale.defjvp(lambda primals, tangents: (dose * primals[0], dose * tangents[0]))
        reading(scale)(y)

    idata = ppl_rom.sample(model, {"y": 1.0, "dose": np.array(4)}, **QUICK)
    assert float(idata.posterior.a.mean()) == pytest.approx(0.25, abs=0.002)


def test_omitted_sites_are_refused_once_their_callback_has_changed():
    def model(y):
        a = numpyro.sample("a", dist.Normal())
        numpyro.deterministic(
            "x", jax.pure_callback(lambda a: gain * np.asarray(a), a, a, vmap_method="expand_dims")
        )
        numpyro.sample("y", dist.Normal(a), obs=y)

    gain = 2.0
    with open_groups(ppl_rom.sample(model, {"y": 1.0}, omit="x", **QUICK)) as groups:
        draws = restore(groups, "posterior", model)
        np.testing.assert_allclose(draws.x[0, :3], 2 * draws.a[0, :3], rtol=1e-6)
        gain = 3.0
        with pytest.raises(ValueError, match="doesn't give the 'x'"):
            draws.x[0, 3:].load()


SIMULATOR = """
import os, jax, numpy as np, numpyro, numpyro.distributions as dist, ppl_rom

RATE, calls = 0.5, []

def simulate(start, t):
    calls.append(1)
    assert np.diff(t).min() > 0, "these are not the user's times"
    return (np.asarray(start)[..., None] * np.exp(-RATE * np.asarray(t))).astype(t.dtype)

def model(t, y):
    start = numpyro.sample("start", dist.Normal())
    x = jax.pure_callback(simulate, t, start, t, vmap_method="expand_dims")
    numpyro.sample("y", dist.Normal(x, 1.0), obs=y)

def run(store):
    data, dims = {"t": np.arange(2.0), "y": np.ones((2, 2))}, {"y": ["experiment", "time"], "t": ["time"]}
    options = {"method": "sis", "chains": 1, "draws": 400, "progress": False}
    return ppl_rom.sample(model, data, dims=dims, store=store, **options)
"""
KILL = """
replace = os.replace
os.replace = lambda old, new: (replace(old, new), str(new).endswith("_ppl_rom/0.json") and os._exit(9))
"""


def test_a_killed_store_resumes_in_another_process_unless_the_simulator_changed(tmp_path):
    store, own = tmp_path / "draws.zarr", {"__name__": "__main__"}
    assert subprocess.run([sys.executable, "-c", f"{SIMULATOR}{KILL}run({str(store)!r})"]).returncode == 9
    exec(SIMULATOR, own)
    own["RATE"] = 0.6
    with pytest.raises(ValueError, match="differs in its model"):
        own["run"](store)
    own["RATE"], gains = 0.5, np.exp([0, -0.5])
    variance, start = 1 / (1 + gains @ gains), own["run"](store).posterior.start
    np.testing.assert_allclose(
        start.mean(["chain", "draw"]), variance * gains.sum(), atol=5 * (variance / 400) ** 0.5
    )
