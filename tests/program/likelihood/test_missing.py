import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.infer.util import log_density
from scipy import stats

from ppl_rom import mask_missing

COVARIANCE = np.array([[2.0, 0.8, -0.5], [0.8, 1.0, 0.2], [-0.5, 0.2, 1.5]])


def log_likelihood(fn, value):
    return log_density(mask_missing(lambda: numpyro.sample("y", fn, obs=value)), (), {}, {})[0]


traced_log_likelihood = jax.jit(log_likelihood)
readings = st.lists(st.just(np.nan) | st.floats(-3, 3), min_size=3, max_size=3).map(np.array)


@given(readings)
def test_a_correlated_gaussian_is_marginalised(y):
    seen = ~np.isnan(y)
    expected = (
        stats.multivariate_normal(cov=COVARIANCE[np.ix_(seen, seen)]).logpdf(y[seen]) if seen.any() else 0
    )
    assert traced_log_likelihood(dist.MultivariateNormal(0, COVARIANCE), y) == pytest.approx(
        expected, abs=1e-4
    )


@given(readings)
def test_grouping_and_masking_leave_components_separate(y):
    terms = np.nan_to_num(stats.norm.logpdf(y))
    grouped, masked = dist.Normal().expand([3]).to_event(1), dist.Normal().mask(np.array([True, True, False]))
    assert traced_log_likelihood(grouped, y) == pytest.approx(terms.sum(), abs=1e-4)
    assert traced_log_likelihood(masked.to_event(1), y) == pytest.approx(terms[:2].sum(), abs=1e-4)


@pytest.mark.parametrize(
    ("fn", "value", "expected"),
    [
        (dist.LogNormal(), [np.nan, 2.0], stats.lognorm(1).logpdf(2)),
        (dist.Poisson(3.0), [2.0, np.nan], stats.poisson(3).logpmf(2)),
        (dist.Categorical(np.array([0.1, 0.9])), [1.0, np.nan], np.log(0.9)),
        (dist.Dirichlet(np.array([2.0, 3.0])), [[np.nan, np.nan], [0.4, 0.6]], stats.beta(2, 3).logpdf(0.4)),
    ],
)
def test_other_families(fn, value, expected):
    assert traced_log_likelihood(fn, np.array(value)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("bar", [np.nan, 0.0])
def test_a_missing_error_bar_under_a_gap_leaves_the_gradient_finite(bar):
    def density(mean, y, sd):
        return log_likelihood(dist.Normal(mean, sd), y)

    assert jax.jit(jax.grad(density))(0.0, jnp.array([2.0, np.nan]), jnp.array([1.0, bar])) == pytest.approx(
        2
    )
