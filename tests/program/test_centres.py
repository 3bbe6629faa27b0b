import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from ppl_rom.program.centres import centre


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: dist.Gamma(2.0, 4.0), 0.5),
        (lambda: dist.StudentT(1.0, 3.0).expand([2]).to_event(1), 3),
        (lambda: dist.HalfCauchy(2.0), stats.halfcauchy(scale=2).median()),
        (
            lambda: dist.TruncatedCauchy(1.0, 2.0, low=0.0),
            stats.cauchy(1, 2).isf(stats.cauchy(1, 2).sf(0) / 2),
        ),
        (lambda: dist.TransformedDistribution(dist.Cauchy(1.0), dist.transforms.ExpTransform()), np.e),
        (
            lambda: dist.MixtureGeneral(
                dist.Categorical(np.ones(2) / 2), [dist.Normal(1.0), dist.Cauchy(1.0)]
            ),
            1,
        ),
    ],
)
def test_the_centre_is_the_mean_or_else_the_median(make, expected):
    np.testing.assert_allclose(centre(make()), expected, rtol=1e-5)
