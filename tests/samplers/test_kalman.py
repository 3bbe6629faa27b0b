"""Every method against a Kalman smoother, on records with gaps."""

import numpy as np
import pytest

import ppl_rom
from ppl_rom.models import linear_gaussian

SYSTEM = linear_gaussian.random_system(states=2, sensors=2, noise=1.0, correlation=0.6)
RECORDS = SYSTEM.simulate(seed=1, experiments=2, length=5, missing=0.3)
SETTINGS = {"smc": {}, "transport": {}, "nuts": {"warmup": 200}, "sis": {"particles": 100_000}}


def worst_gaps(idata, misfit, records=RECORDS):
    """The worst z-scores of the smoothed moments and of the evidence."""
    moments, evidence = [], []
    for index, y in enumerate(records.y.values):
        exact = SYSTEM.kalman(y)
        sd = np.sqrt(np.diagonal(exact.smoothed_cov, axis1=1, axis2=2))
        moments.append(misfit(idata.posterior.x.isel(experiment=index), exact.smoothed_mean, sd))
        stats = idata.sample_stats.isel(experiment=index)
        error = float(stats.log_marginal_likelihood_se)
        assert error < 0.05
        evidence.append(abs(float(stats.log_marginal_likelihood) - exact.log_evidence) / error)
    return max(moments), max(evidence)


@pytest.mark.parametrize("method", SETTINGS)
def test_moments_and_evidence(method, precision, misfit):
    gaps = np.isnan(RECORDS.y.values).sum(axis=-1)
    assert (gaps == 1).any()  # half-seen pairs need the marginal of the correlated noise
    idata = ppl_rom.sample(
        SYSTEM.model, RECORDS, method=method, draws=500, progress=False, **SETTINGS[method]
    )
    assert idata.posterior.x.dtype == precision
    assert max(worst_gaps(idata, misfit)) < 4


def test_the_check_fails_if_gaps_are_read_as_zeros(misfit):
    idata = ppl_rom.sample(SYSTEM.model, RECORDS.fillna(0.0), draws=500, progress=False)
    assert min(worst_gaps(idata, misfit)) > 8


def test_sis_weights_are_corrected_for_a_proposal_that_saw_precise_first_data():
    system = linear_gaussian.random_system(states=2, sensors=2, noise=1e-3)
    y = system.simulate(length=1, missing=0).y.values[0]
    idata = ppl_rom.sample(system.model, {"y": y}, method="sis", particles=4000, progress=False)
    exact, particles = system.kalman(y), idata.particles.isel(chain=0, time=0)
    weights = np.exp(particles.log_weights.values - particles.log_weights.values.max())
    variance = np.average((particles.x.values - exact.smoothed_mean[0]) ** 2, axis=0, weights=weights)
    assert idata.sample_stats.weight_ess > 3000
    # Counting y twice, as the paper's footnote does, would halve the variance.
    np.testing.assert_allclose(variance, np.diag(exact.smoothed_cov[0]), rtol=4 * np.sqrt(2 / 3000))


def test_collapsed_weights_are_reported_and_give_no_evidence():
    y = SYSTEM.simulate(length=60).y.values[0]
    with pytest.warns(UserWarning, match="collapsed"):
        idata = ppl_rom.sample(SYSTEM.model, {"y": y}, method="sis", particles=40, progress=False)
    assert np.isnan(idata.sample_stats.log_marginal_likelihood)


@pytest.mark.parametrize("method", ["smc", "nuts"])
def test_unequal_lengths(method, misfit):
    lengths = [5, 2]
    records = [{"y": y[:length]} for y, length in zip(RECORDS.y.values, lengths, strict=True)]
    idata = ppl_rom.sample(SYSTEM.model, records, method=method, draws=500, warmup=200, progress=False)
    assert idata.constant_data.n_steps.values.tolist() == lengths
    assert np.isnan(idata.posterior.x.values[:, :, 1, 2:]).all()
    for index, record in enumerate(records):
        exact, stats = SYSTEM.kalman(record["y"]), idata.sample_stats.isel(experiment=index)
        sd = np.sqrt(np.diagonal(exact.smoothed_cov, axis1=1, axis2=2))
        assert misfit(idata.posterior.x.values[:, :, index, : lengths[index]], exact.smoothed_mean, sd) < 4
        assert abs(stats.log_marginal_likelihood - exact.log_evidence) < 4 * stats.log_marginal_likelihood_se
