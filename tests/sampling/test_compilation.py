"""New data of the same shape compiles nothing."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC

from ppl_rom import Assimilator, TransportKernel, sample


@pytest.fixture
def compiled():
    """The names of the functions that XLA compiles, in any thread."""
    names = []

    def listen(event, _, fun_name=None, **others):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


def location(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0, 2.5)), 0.7), obs=y)


def level(y):
    def step(x, y_t):
        x = numpyro.sample("x", dist.Normal(x, 0.6))
        numpyro.sample("y", dist.Normal(x, 0.7), obs=y_t)
        return x, None

    scan(step, 0.0, y)


FIRST, SECOND = np.array([0.3, -0.4, 1.1]), np.array([1.9, np.nan, 0.8])


@pytest.mark.parametrize(
    ("model", "method"),
    [
        *((location, method) for method in ("auto", "smc", "transport", "sis", "nuts")),
        *((level, method) for method in ("auto", "smc", "transport")),
    ],
)
def test_sample(compiled, model, method):
    sample(model, {"y": FIRST}, method=method, progress=False)
    compiled.clear()
    sample(model, {"y": SECOND}, method=method, seed=1, progress=False)
    assert compiled == []


@pytest.mark.parametrize("method", ["transport", "smc"])
def test_assimilator(compiled, method):
    def run(y):
        online = Assimilator(level, method=method)
        online.extend({"y": y})
        online.filtered(), online.smoothed()

    run(FIRST)
    assert compiled
    compiled.clear()
    run(SECOND)
    assert compiled == []


def test_transport_kernel(compiled):
    mcmc = MCMC(
        TransportKernel(location), num_warmup=0, num_samples=20, jit_model_args=True, progress_bar=False
    )
    mcmc.run(jax.random.key(0), FIRST)
    assert compiled
    compiled.clear()
    mcmc.run(jax.random.key(1), SECOND)
    assert set(compiled) <= {"jit(_fori_collect_loop)"}  # NumPyro builds its loop anew at every run
