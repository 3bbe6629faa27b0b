"""The paper's sampler and the error measure behind its figures, both from benchmarks/."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import ppl_rom
from ppl_rom.models import rayleigh_benard

INVISIBLE = [7, 8, 9, 17, 18]


@pytest.fixture
def figures(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "benchmarks")
    return importlib.import_module("paper_figures")


def test_without_noise_the_proposal_recovers_what_the_sensors_see(figures):
    problem = rayleigh_benard.setup("i")
    records = problem.simulate(experiments=3)
    particles = figures.paper_method.sample(problem, records, seed=5)["particles"]

    assert np.abs(particles.amplitudes - records.amplitudes).drop_sel(start_mode=INVISIBLE).max() < 1e-9
    unseen = particles.amplitudes.values[..., INVISIBLE].ravel()
    assert stats.kstest(unseen, stats.uniform(-20, 40).cdf).pvalue > 1e-3
    assert (np.isfinite(particles.log_weights).sum("draw") == 1).all()


def linearised_posterior(problem, records, seed, draws=200):
    """Trajectories from the Gaussian posterior of the amplitudes, with the solver linearised at the truth."""
    rng, experiments = np.random.default_rng(seed), []
    prior_precision = np.eye(20) * 3 / rayleigh_benard.MAX_AMPLITUDE**2  # that of the uniform prior
    for truth, y in zip(records.amplitudes.values, records.y.values, strict=True):
        nearby = problem.first_state(np.vstack([truth, truth + 1e-4 * np.eye(20)]))
        readings = problem.observe(problem.solve(nearby)).reshape(21, -1) / float(records.noise)
        slopes, misfit = (readings[1:] - readings[0]) / 1e-4, y.ravel() / float(records.noise) - readings[0]
        covariance = np.linalg.inv(prior_precision + slopes @ slopes.T)
        mean = covariance @ slopes @ (misfit + truth @ slopes)
        experiments.append(
            problem.solve(problem.first_state(rng.multivariate_normal(mean, covariance, draws)))
        )
    return xr.Dataset({"x": (("experiment", "draw", *records.x.dims[1:]), experiments)}, records.x.coords)


def test_the_posterior_beats_the_prior_on_new_trajectories(figures):
    problem = rayleigh_benard.setup("iv")
    records, new = problem.simulate(), problem.simulate(seed=1, experiments=40)
    idata = ppl_rom.sample(problem.model, records, draws=50, prior_draws=40, progress=False)

    def errors(draws, source="posterior"):
        rom = ppl_rom.build_rom(draws, model=problem.model, rank=15, source=source)
        return figures.trajectory_errors(rom, new).mean(axis=1) / figures.frobenius(new.x.values).mean()

    (posterior, idealised), (prior, _) = errors(idata), errors(idata, "prior")
    # Over seeds, the reference's error has an sd of 1.4%, and ours has as many draws but a lower ESS.
    assert_allclose(posterior, errors(linearised_posterior(problem, records, seed=0))[0], rtol=0.1)
    assert idealised <= posterior < prior / 4
