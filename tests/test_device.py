"""The accelerator's path, forced on JAX's CPU device: right answers, few transfers, full precision."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.extend import core
from numpyro.contrib.control_flow import scan
from scipy import stats

from ppl_rom import TransportKernel, device, sample
from ppl_rom.samplers.mcmc import moves
from ppl_rom.samplers.mcmc.mixing import Mixer
from ppl_rom.samplers.mcmc.tempering import Walk
from ppl_rom.samplers.proposal import Prior, Proposal
from ppl_rom.transport import Gaussian, Target, Terms, TriangularMap, fit_terms, quasi_monte_carlo
from ppl_rom.transport.modes.laplace import LaplaceFit
from ppl_rom.transport.padding import pad_maps
from ppl_rom.transport.triangular import Linearisation


@pytest.fixture
def fetches(monkeypatch):
    """Forces the accelerator's path, and lists the results that the host fetches."""
    monkeypatch.setenv(device.FORCE, "1")
    fetched, get = [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda tree: fetched.append(type(tree)) or get(tree))
    return fetched


@pytest.mark.parametrize("differentiable", [True, False], ids=["hamiltonian", "crank-nicolson"])
def test_a_stage_of_moves_is_one_call_and_reaches_a_skewed_target(fetches, differentiable):
    # The constant term leaves float32 totals a resolution of 8.
    target = Target.of(lambda z: jnp.append(2 * z - jnp.exp(z), -1e8), 2).near(np.zeros(2))
    proposal = Proposal.mix([LaplaceFit(Gaussian.standard(np.zeros(2)), 0.0)], Prior(np.ones(2, bool)))
    rng = np.random.default_rng(0)
    mixer = Mixer(moves.Setup(target, proposal, rng), lambda: differentiable)
    start = rng.normal(size=(1024, 2)) - 1
    fetches.clear()
    end = mixer.explore(start, 20).population
    assert len(fetches) == 2  # the start's density, and the end
    assert stats.kstest(end.z.ravel(), stats.loggamma(2).cdf).pvalue > 1e-3
    np.testing.assert_allclose(end.log_target, target.log_density(end.z), rtol=0, atol=1e-4)


@pytest.mark.parametrize("move", [moves.independent, moves.differential])
def test_jumps_on_the_device_share_two_modes_out_by_their_mass(move):
    def two_modes(z):
        return jnp.logaddexp(jnp.log(0.2) - (z[0] + 3) ** 2 / 2, jnp.log(0.8) - (z[0] - 3) ** 2 / 2)

    rng = np.random.default_rng(0)
    fits = [LaplaceFit(Gaussian.standard(np.array([mean])), 0.0) for mean in (-3.0, 3.0)]
    proposal = Proposal.mix(fits, Prior(np.zeros(1, bool)))

    @device.jit
    def run(setup, z):
        return device.repeat(jnp, 200, lambda walk: move(setup, walk), Walk(setup.at(z)), setup.rng)

    setup = moves.Setup(Target.of(two_modes, 1), proposal, device.Random(rng))
    z = run(setup, proposal.sample(rng, 2048)[0]).population.z
    assert abs(np.mean(z < 0) - 0.2) < 4 * np.sqrt(0.16 / 2048)


def test_the_map_solver_is_one_call_that_other_terms_reuse(fetches):
    target = Target.of(lambda z: -(z[0] ** 2) / 2 - 2 * (z[1] - z[0] ** 2) ** 2, 2)
    start, points = Gaussian.standard(np.zeros(2)), quasi_monte_carlo(2, 256)
    fit = fit_terms(target, Terms.total_order(2, 2), points, start)
    x = np.random.default_rng(0).normal(size=(50, 2))
    np.testing.assert_allclose(fit.map(x), np.c_[x[:, 0], x[:, 0] ** 2 + x[:, 1] / 2], atol=2e-3)
    assert fetches.count(tuple) == 1 and len(fetches) <= 4  # however many steps the solver takes
    assert fit.evaluations > 2048 + 4 * 256
    with jax.no_tracing():
        assert (
            fit_terms(target, Terms(2, [*Terms.diagonal(2).terms, (1, (0, 0))]), points, start).diagnostic
            < 1e-5
        )


@given(st.integers(1, 4), st.integers(1, 6), st.integers(0, 2**16))
def test_padding_changes_no_value_or_derivative(dim, order, seed):
    rng, terms = np.random.default_rng(seed), Terms.total_order(dim, order)
    plain = TriangularMap(terms, TriangularMap(terms).coefficients + 0.02 * rng.normal(size=len(terms)))
    x, gradient = rng.normal(size=(2, 5, dim))

    def figures(transport):
        local = Linearisation(transport, x)
        return *transport.forward(x), *transport.inverse(x), local.point_gradient(gradient), local

    (*expected, near), (*found, padded) = figures(plain), figures(pad_maps(plain))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-10)
    used, idle = np.split(padded.coefficient_gradient(gradient), [len(terms)])
    np.testing.assert_allclose(used, near.coefficient_gradient(gradient), rtol=1e-8, atol=1e-10)
    assert not idle.any()


def drifting(y):
    drift = numpyro.sample("drift", dist.Normal())

    def step(x, y_t):
        x = numpyro.sample("x", dist.Normal(jnp.ones((1, 1)) @ x + drift, 1.0).to_event(1))
        numpyro.sample("y", dist.Normal(x[0], 1.0), obs=y_t)
        return x, None

    scan(step, jnp.zeros(1), y)


@pytest.mark.parametrize("method", ["transport", "smc", "nuts"])
def test_samplers_on_the_device_match_a_gaussian_posterior(fetches, method):
    y, times = np.array([0.5, 2.5, 2.0, 4.5]), np.arange(1.0, 5)
    covariance = np.outer(times, times) + np.minimum.outer(times, times) + np.eye(4)
    gain = np.linalg.solve(covariance, times)
    mean, sd = gain @ y, np.sqrt(1 - gain @ times)
    idata = sample(drifting, {"y": y}, method=method, draws=128, warmup=100, progress=False)
    drift, found = idata.posterior["drift"].values, idata.sample_stats
    # From n effective draws of a Gaussian, the mean has a standard error of sd / √n, and the sd one of
    # sd / √(2n). The tolerances are four of those at the required n, so worse mixing can't loosen them.
    required = 128  # a quarter of the draws
    assert found["ess"] > required
    assert abs(drift.mean() - mean) < 4 * sd / np.sqrt(required)
    assert abs(drift.std() - sd) < 4 * sd / np.sqrt(2 * required)
    exact = stats.multivariate_normal(cov=covariance).logpdf(y)
    assert abs(found["log_marginal_likelihood"] - exact) < 4 * found["log_marginal_likelihood_se"]


def products(jaxpr):
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("dot_general", "conv_general_dilated"):
            yield eqn.params["precision"]
        for inner in core.jaxprs_in_params(eqn.params):
            yield from products(inner)


def test_every_product_is_at_full_precision_and_the_setting_is_left_alone(fetches):
    def model(y):
        z = numpyro.sample("z", dist.Normal().expand([2]).to_event(1))
        numpyro.sample("y", dist.Normal(jnp.convolve(jnp.ones((2, 2)) @ z, jnp.ones(2)), 1.0), obs=y)

    kernel, arguments = TransportKernel(model, move="nuts"), ((np.zeros(3),), {})
    with jax.default_matmul_precision("bfloat16"):
        state = kernel.init(jax.random.key(0), 10, None, *arguments)
        found = list(products(jax.make_jaxpr(lambda state: kernel.sample(state, *arguments))(state).jaxpr))
        assert jax.config.jax_default_matmul_precision == "bfloat16"
    assert len(found) > 10 and set(found) == {(jax.lax.Precision.HIGHEST,) * 2}
    assert jax.config.jax_default_matmul_precision is None
