"""The paper's sampler and the error measure behind its figures, both from benchmarks/."""

import importlib
from pathlib import Path

import numpy as np
import pytest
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


def test_the_posterior_beats_the_prior_on_new_trajectories(figures):
    problem = rayleigh_benard.setup("iv")
    idata = ppl_rom.sample(problem.model, problem.simulate(), draws=50, prior_draws=40, progress=False)
    new = problem.simulate(seed=1, experiments=40)

    def errors(source):
        rom = ppl_rom.build_rom(idata, model=problem.model, rank=15, source=source)
        return figures.trajectory_errors(rom, new).mean(axis=1) / figures.frobenius(new.x.values).mean()

    # An independent Gaussian approximation of the posterior gives 0.024, and the prior 0.16.
    (posterior, idealised), (prior, _) = errors("posterior"), errors("prior")
    assert_allclose(posterior, 0.024, rtol=0.25)
    assert idealised <= posterior < prior / 4
