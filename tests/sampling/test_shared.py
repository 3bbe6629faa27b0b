import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import ppl_rom

RECORDS = [{"y": np.array(y)} for y in ([1.5, 1.2, 0.7], [0.2, np.nan], [2.9, 1.8, 1.1])]


def biased(y):
    bias = numpyro.sample("bias", dist.Normal(0, 2))

    def step(x, y_t):
        numpyro.deterministic("x", x)
        numpyro.sample("y", dist.Normal(x + bias, 0.3), obs=y_t)
        return x / 2, None

    scan(step, numpyro.sample("start", dist.Normal()), y)


@pytest.mark.parametrize("method", ["auto", "nuts"])
def test_a_common_bias_matches_the_joint_gaussian(method, misfit):
    idata = ppl_rom.sample(biased, RECORDS, shared="bias", method=method, warmup=200, progress=False)
    rows = [
        (index, step, y) for index, one in enumerate(RECORDS) for step, y in enumerate(one["y"]) if y == y
    ]
    design, y = (
        np.array([[1, *(np.eye(3)[index] / 2**step)] for index, step, _ in rows]),
        [row[2] for row in rows],
    )
    prior = np.diag([4.0, 1, 1, 1])
    covariance = np.linalg.inv(np.linalg.inv(prior) + design.T @ design / 0.09)
    assert idata.posterior.bias.dims == ("chain", "draw")
    draws = np.concatenate([idata.posterior.bias.values[..., None], idata.posterior.start], axis=-1)
    assert misfit(draws, covariance @ design.T @ y / 0.09, np.sqrt(np.diag(covariance))) < 4
    exact = stats.multivariate_normal(cov=design @ prior @ design.T + 0.09 * np.eye(len(y))).logpdf(y)
    found = idata.sample_stats
    assert (
        abs(found.joint_log_marginal_likelihood - exact) < 4 * found.joint_log_marginal_likelihood_se + 1e-4
    )


def test_a_skewed_prior_counts_once(misfit):
    def model(y):
        rate = numpyro.sample("rate", dist.Gamma(3.0, 1.0))
        numpyro.sample("spare", dist.Normal(rate, 1))
        numpyro.sample("y", dist.Poisson(rate), obs=y)

    idata = ppl_rom.sample(
        model, {"y": [0, 2, 1]}, dims={"y": ["experiment"]}, shared=["rate"], progress=False
    )
    exact = stats.gamma(3 + 3, scale=1 / 4)
    assert misfit(idata.posterior.rate, exact.mean(), exact.std()) < 4


def test_what_cannot_be_shared_is_refused():
    def model(y):
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("b", dist.Normal(numpyro.sample("a", dist.Normal())))), obs=y
        )

    with pytest.raises(ValueError, match="'b' depends on a latent that isn't shared"):
        ppl_rom.sample(model, [{"y": 1.0}, {"y": 2.0}], shared="b")
    with pytest.raises(ValueError, match=r"names \['c'\]"):
        ppl_rom.sample(model, [{"y": 1.0}, {"y": 2.0}], shared="c")


def test_a_common_input_is_cut_to_each_length(z_score):
    def model(u, y):
        numpyro.sample("y", dist.Normal(numpyro.sample("gain", dist.Normal(0, 100)) * u, 0.01), obs=y)

    u, dims = np.arange(1.0, 9), {"u": ["time"], "y": ["experiment", "time"]}
    data = {"u": u, "y": np.stack([2 * u, 2 * u])}
    idata = ppl_rom.sample(model, data, dims=dims, lengths=[3, 8], shared="gain", progress=False)
    assert z_score(idata.posterior.gain, 2) < 4
