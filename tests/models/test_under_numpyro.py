"""The gallery's models are ordinary programs, so NumPyro's own tools run them."""

import jax
import numpy as np
import pytest
from numpyro import optim
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide, init_to_mean

from ppl_rom import mask_missing
from ppl_rom.models import linear_gaussian, rayleigh_benard, sea_surface


def convection():
    problem = rayleigh_benard.setup("v")
    records = problem.simulate(experiments=1).isel(experiment=0)
    return problem.model, {"y": records.y.values, "noise": float(records.noise)}, records


def sea():
    problem = sea_surface.load()
    records = problem.records.isel(time=slice(4))
    return mask_missing(problem.model), {"y": records.y.values}, records


def linear():
    system = linear_gaussian.random_system(correlation=0.6)
    records = system.simulate(length=8).isel(experiment=0)
    return mask_missing(system.model), {"y": records.y.values}, records


@pytest.mark.parametrize("case", [convection, sea, linear])
def test_predictive_simulates_any_length(case):
    model, _, records = case()
    draws = Predictive(model, num_samples=2)(jax.random.key(0), length=3)
    assert draws["x"].shape == (2, 3, *records.x.shape[1:])
    assert draws["y"].shape == (2, 3, *records.y.shape[1:])
    assert np.isfinite(draws["y"]).all()


@pytest.mark.parametrize("case", [convection, sea, linear])
def test_svi_improves_the_bound(case):
    model, data, _ = case()
    guide = autoguide.AutoNormal(model, init_loc_fn=init_to_mean, init_scale=0.01)
    losses = (
        SVI(model, guide, optim.Adam(0.02), Trace_ELBO())
        .run(jax.random.key(0), 100, progress_bar=False, **data)
        .losses
    )
    assert np.isfinite(losses).all()
    assert losses[-20:].max() < losses[0]


def test_nuts_finds_the_kalman_means():
    model, data, _ = linear()
    exact = linear_gaussian.random_system(correlation=0.6).kalman(data["y"])
    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=1000, progress_bar=False)
    mcmc.run(jax.random.key(0), **data)
    sd = np.sqrt(np.einsum("tii->ti", exact.smoothed_cov))
    # Four standard errors, at an ESS of 200.
    assert np.abs((mcmc.get_samples()["x"].mean(axis=0) - exact.smoothed_mean) / sd).max() < 4 / np.sqrt(200)


@pytest.mark.parametrize("case", [convection, sea])
def test_nuts_runs_on_the_fields(case):
    model, data, records = case()
    mcmc = MCMC(NUTS(model, max_tree_depth=4), num_warmup=30, num_samples=10, progress_bar=False)
    mcmc.run(jax.random.key(0), **data)
    x = np.asarray(mcmc.get_samples()["x"])
    assert np.array_equal(np.isnan(x[-1]), records.x.isnull())
    assert np.nanmax(x.std(axis=0)) > 0
