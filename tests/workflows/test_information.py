"""Directions and variance ratios against Gaussian conditioning."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import eigh

from ppl_rom import uninformed_directions
from ppl_rom.models import rayleigh_benard

DIMS = ("draw", "experiment", "time", "cell")
ROOT = np.random.default_rng(1).standard_normal((5, 5)) + 3 * np.eye(5)
SENSORS = np.random.default_rng(2).standard_normal((3, 5)) * [[3], [1], [0.5]]
PRIOR = ROOT @ ROOT.T
POSTERIOR = np.linalg.inv(np.linalg.inv(PRIOR) + SENSORS.T @ SENSORS)


def results(prior, posterior, dims=DIMS, **extra):
    groups = {"prior": {"x": (dims, prior)}, "posterior": {"x": (dims, posterior), **extra}}
    return xr.DataTree.from_dict({name: xr.Dataset(variables) for name, variables in groups.items()})


def gaussian(draws, seed=0, experiments=3, times=2):
    """Each experiment and time has a mean of its own, far larger than the spread."""
    rng, shape = np.random.default_rng(seed), (experiments, times)
    return [
        rng.multivariate_normal(np.zeros(5), cov, (draws, *shape)) + 30 * rng.standard_normal((*shape, 5))
        for cov in (PRIOR, POSTERIOR)
    ]


def exact_ratios(fields):
    readers = np.linalg.inv(fields.values)
    return np.diag(readers.T @ POSTERIOR @ readers) / np.diag(readers.T @ PRIOR @ readers)


def test_ratios_are_the_generalised_eigenvalues_and_uninformed_fields_are_invisible():
    found = uninformed_directions(results(*gaussian(3000)), 5)
    exact = eigh(POSTERIOR, PRIOR, eigvals_only=True)[::-1]
    assert (abs(found["variance_ratio"] - exact) < 4 * found["variance_ratio_se"]).all()
    assert (found["variance_ratio_se"] < 0.05 * exact).all()
    assert found.dims == ("direction", "cell")
    readings = np.linalg.norm(found.values @ SENSORS.T, axis=1)
    assert readings[:2].max() < 0.1 * readings[2]
    np.testing.assert_allclose(found.values.T @ found.values, PRIOR, atol=0.05 * PRIOR.max())
    np.testing.assert_allclose(found["prior_share"], np.square(found).sum("cell") / np.trace(PRIOR), 0.05)


def test_standard_errors_are_honest_with_few_draws():
    scores = []
    for seed in range(30):
        found = uninformed_directions(results(*gaussian(20, seed, experiments=6)), 5)
        ratio = found["variance_ratio"]
        scores.append(np.log(ratio / exact_ratios(found)) * ratio / found["variance_ratio_se"])
    assert abs(np.mean(scores)) < 0.3
    assert 0.75 < np.std(scores) < 1.3


def test_data_that_said_nothing_seems_to_inform_nothing_however_few_the_draws():
    """In-sample, 400 cells and 100 draws would give ratios from near zero to well above one."""
    prior, posterior = np.random.default_rng(0).standard_normal((2, 100, 1, 4, 400))
    ratios = uninformed_directions(results(prior, posterior))["variance_ratio"]
    assert len(ratios) > 20
    assert ratios.mean() == pytest.approx(1, abs=0.08)
    assert ratios.min() > 0.6


def test_weights_count():
    """The prior's own draws, weighted by one reading of the first cell."""
    prior, proposed = np.random.default_rng(0).standard_normal((2, 4000, 2, 1, 2))
    weights = (DIMS[:2], -1.5 * (proposed[..., 0, 0] - [0.5, -0.5]) ** 2)
    found = uninformed_directions(results(prior, proposed, log_weights=weights))
    np.testing.assert_allclose(found["variance_ratio"], [1, 1 / 4], 0.12)


@settings(max_examples=5)
@given(st.integers(-7, 7), st.integers(-7, 7))
def test_units_of_several_variables_change_only_the_fields(first, second):
    def split(factors):
        tree = results(*gaussian(40))
        parts = {"u": slice(2), "v": slice(2, 5)}
        groups = {
            name: xr.Dataset({n: f * node["x"][..., parts[n]].rename(cell=f"{n}_cell") for n, f in factors})
            for name, node in tree.children.items()
        }
        return uninformed_directions(xr.DataTree.from_dict(groups), 5, var_names=["u", "v"])

    plain, scaled = split([("u", 1), ("v", 1)]), split([("u", 10.0**first), ("v", 10.0**second)])
    np.testing.assert_allclose(scaled["variance_ratio"], plain["variance_ratio"], 1e-6)
    np.testing.assert_allclose(abs(scaled["v"]), abs(plain["v"]) * 10.0**second, 1e-5)


def test_on_convection_it_finds_the_five_modes_that_the_sensors_miss():
    problem, rng = rayleigh_benard.setup("ii"), np.random.default_rng(0)
    seen = problem.observe(problem.modes).reshape(20, -1)
    posterior = np.linalg.inv(np.eye(20) / 12**2 + seen @ seen.T / 4**2)
    amplitudes = [rng.multivariate_normal(np.zeros(20), cov, 200) for cov in (12**2 * np.eye(20), posterior)]
    paths = [problem.solve(problem.first_state(each)) for each in amplitudes]
    found = uninformed_directions(results(*paths, dims=("draw", "time", "field", "s1", "s2")))

    assert (found["variance_ratio"] > 0.5).values.tolist() == [True] * 5 + [False] * 15
    invisible = np.linalg.qr(problem.modes[[7, 8, 9, 17, 18]].reshape(5, -1).T)[0]
    fields = found.values[:5].reshape(5, -1)
    assert (np.linalg.norm(fields @ invisible, axis=1) > 0.99 * np.linalg.norm(fields, axis=1)).all()


def test_too_little_to_go_on_is_refused():
    prior, posterior = gaussian(40)
    with pytest.raises(ValueError, match="prior_draws="):
        uninformed_directions(results(prior, posterior)["posterior"])
    with pytest.raises(ValueError, match=r"posterior draws count for 1\.0"):
        uninformed_directions(results(prior, posterior, log_weights=("draw", -9.0 * np.arange(40))))
    with pytest.raises(ValueError, match="all the same"):
        uninformed_directions(results(prior[[0] * 40], posterior))


def test_the_groups_are_matched_by_label():
    rng, dims = np.random.default_rng(0), ("draw", "time", "row", "column")
    prior, posterior = (
        xr.Dataset({"x": (dims, rng.normal(size=(200, 2, 2, 2)) * sd)}, {"row": [10, 20]})
        for sd in ([[3, 2], [1, 0.5]], [[0.3, 2], [0.5, 0.4]])
    )

    def directions(prior, posterior):
        return uninformed_directions(xr.DataTree.from_dict({"prior": prior, "posterior": posterior}), 4)

    turned = posterior.isel(row=[1, 0]).transpose(..., "column", "row")
    xr.testing.assert_allclose(directions(prior, turned), directions(prior, posterior))
    with pytest.raises(ValueError, match="same times"):
        directions(prior, posterior.isel(time=[0]))
    with pytest.raises(ValueError, match="masks"):
        directions(prior.where(prior.row == 10), posterior.where(prior.row == 20))
