import pickle

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC
from scipy import stats

from ppl_rom import TransportKernel
from ppl_rom.models import linear_gaussian

COUNTS = np.array([0.0, 2.0, 7.0, np.nan])


def rates(counts, shape=1.5):
    with numpyro.plate("cell", 4):
        rate = numpyro.sample("rate", dist.Gamma(shape, 1.0))
        numpyro.deterministic("wait", 1 / rate)
        numpyro.sample("counts", dist.Poisson(rate), obs=counts)


def exact(counts):
    posterior = stats.gamma(1.5 + np.nan_to_num(counts), scale=1 / (1 + ~np.isnan(counts)))
    return posterior.mean(), posterior.std(), {level: posterior.ppf(level) for level in (0.05, 0.95)}


def chains(kernel, **options):
    return MCMC(
        kernel, progress_bar=False, **{"num_warmup": 200, "num_samples": 2000, "num_chains": 2, **options}
    )


@pytest.mark.parametrize(
    ("chain_method", "move"), [("sequential", "auto"), ("parallel", "pcn"), ("vectorized", "nuts")]
)
def test_chain_methods_moves_and_resuming(chain_method, move, misfit):
    mcmc = chains(TransportKernel(rates, move=move), chain_method=chain_method)
    mcmc.run(jax.random.key(0), COUNTS, extra_fields=("accept_prob", "potential_energy"))
    first = mcmc.get_samples(group_by_chain=True)
    assert misfit(first["rate"], *exact(COUNTS)) < 4
    np.testing.assert_allclose(first["wait"] * first["rate"], 1, rtol=1e-5)
    assert not np.array_equal(*first["rate"])
    assert mcmc.get_extra_fields()["accept_prob"].mean() > 0.25

    mcmc.post_warmup_state = mcmc.last_state
    mcmc.run(mcmc.post_warmup_state.rng_key, COUNTS, extra_fields=("accept_prob", "potential_energy"))
    second = mcmc.get_samples(group_by_chain=True)["rate"]
    assert misfit(second, *exact(COUNTS)) < 4
    assert not np.array_equal(second, first["rate"])


def test_new_data_is_used_by_a_compiled_chain_and_refused_by_a_resumed_one(misfit):
    mcmc, other = chains(TransportKernel(rates), chain_method="vectorized", jit_model_args=True), COUNTS + 1
    mcmc.run(jax.random.key(0), COUNTS)
    mcmc.run(jax.random.key(1), other)
    assert misfit(mcmc.get_samples(group_by_chain=True)["rate"], *exact(other)) < 4
    mcmc.post_warmup_state = mcmc.last_state
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="other data"):
        jax.block_until_ready(mcmc.run(jax.random.key(2), COUNTS + 2) or mcmc.get_samples())


def test_arviz_pickle_starting_values_and_a_progress_bar():
    mcmc = MCMC(TransportKernel(rates), num_warmup=0, num_samples=50)
    mcmc.run(jax.random.PRNGKey(0), counts=np.nan_to_num(COUNTS), init_params={"rate": jnp.zeros(4)})
    idata = az.from_numpyro(mcmc)
    assert idata.posterior.rate.shape == (1, 50, 4)
    assert mcmc.sampler.diagnostics["variance_diagnostic"] < 0.2
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(mcmc)).get_samples()["rate"], idata.posterior.rate[0]
    )


def test_latents_in_a_scan_with_gaps(misfit):
    system = linear_gaussian.random_system(states=2)
    y = system.simulate(length=6).y.values[0]
    mcmc, kalman = chains(TransportKernel(system.model), chain_method="vectorized"), system.kalman(y)
    mcmc.run(jax.random.key(0), y)
    sd = np.sqrt(np.diagonal(kalman.smoothed_cov, axis1=1, axis2=2))
    assert misfit(mcmc.get_samples(group_by_chain=True)["x"], kalman.smoothed_mean, sd) < 4


def test_a_dependent_support(posteriordb):
    model, data, worst = posteriordb("garch11")
    mcmc = chains(TransportKernel(model), chain_method="vectorized")
    mcmc.run(jax.random.key(0), **data)
    assert worst(mcmc.get_samples(group_by_chain=True)) < 4


def test_a_simplex_sized_by_an_argument_and_two_modes(z_score):
    def model(size):
        numpyro.sample("p", dist.Dirichlet(jnp.arange(1.0, size + 1)))
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal(0.4, 1)) ** 2, 0.01), obs=2.0)

    mcmc = chains(TransportKernel(model), chain_method="vectorized")
    mcmc.run(jax.random.key(0), 3)
    draws = mcmc.get_samples(group_by_chain=True)
    assert z_score(draws["p"], np.array([1, 2, 3]) / 6) < 4
    assert z_score(draws["x"] > 0, 1 / (1 + np.exp(-0.8 * np.sqrt(2)))) < 4


def discrete():
    numpyro.sample("k", dist.Bernoulli(0.5))


def never_finite():
    numpyro.factor("broken", jnp.log(-1 - numpyro.sample("x", dist.Normal()) ** 2))


@pytest.mark.parametrize(
    ("model", "message"), [(discrete, "'k' is a discrete"), (never_finite, "'broken' is zero")]
)
def test_bad_models(model, message):
    with pytest.raises(ValueError, match=message):
        MCMC(TransportKernel(model), num_warmup=1, num_samples=1).run(jax.random.key(0))
