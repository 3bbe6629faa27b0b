import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

from ppl_rom import build_rom


@pytest.fixture(scope="module")
def case(dense):
    x = dense.trajectories(0.7 ** np.arange(10)) + np.random.default_rng(1).standard_normal((4, 1, 10)) / 3
    log_weights = np.random.default_rng(2).standard_normal(x.shape[:2])
    return x, log_weights, build_rom(dense.results(x, log_weights), rank=4, cutoff=0)


def test_errors_match_direct_computation(dense, case):
    x, log_weights, rom = case
    summary, u = rom.summary(), dense.operator(rom)

    def size(gaps):
        return np.linalg.norm(dense.rows(gaps, log_weights)) / np.linalg.norm(dense.rows(x, log_weights))

    values = np.linalg.svd(dense.rows(x, log_weights), compute_uv=False)
    expected = {
        "projection_error": size(x - rom.project(x).values),
        "pod_error": np.linalg.norm(values[4:]) / np.linalg.norm(values),
        "one_step_error": size(x[:, :, 1:] - x[:, :, :-1] @ u.T),
        "rollout_error": size(x[:, :, 1:] - rom.predict(x[:, :, 0], 4).values),
        "spectral_radius": np.abs(np.linalg.eigvals(u)).max(),
        "operator_norm": np.linalg.norm(u, 2),
    }
    assert_allclose(summary.figures["value"][list(expected)], list(expected.values()))
    assert summary["rollout_error"] <= summary["rollout_bound"]
    assert all(name in repr(summary) for name in [*expected, "variance_in_spread", "weight_ess"])


def test_the_variance_splits_into_means_and_spread(dense, case):
    x, log_weights, rom = case
    weights = np.exp(log_weights) / np.exp(log_weights).sum(axis=0)
    means = np.einsum("de,detc->etc", weights, x)
    total = np.square(dense.rows(x, log_weights)).sum()
    for name, part in {
        "variance_in_means": np.broadcast_to(means, x.shape),
        "variance_in_spread": x - means,
    }.items():
        squares = np.square(dense.rows(part, log_weights) @ rom.basis.values.T).sum(axis=0)
        assert_allclose(rom.summary()[name], np.cumsum(squares) / total)
    assert_allclose(rom.summary()["weight_ess"], 1 / np.square(weights).sum(axis=0))


@pytest.mark.parametrize(("experiments", "draws", "copies"), [(20, 5, 1), (1, 100, 1), (1, 100, 10)])
def test_the_monte_carlo_error_is_the_scatter_between_repeats(experiments, draws, copies):
    rng, figures = np.random.default_rng(0), []
    for _ in range(60):
        x = rng.standard_normal((draws, experiments, 2, 3)) + rng.standard_normal((experiments, 1, 3)) * (
            experiments > 1
        )
        x = xr.DataArray(
            np.repeat(x * [5, 1, 1], copies, axis=0), dims=("draw", "experiment", "time", "cell")
        )
        figures.append(build_rom(x, rank=1, method="pod").summary().figures.iloc[0, :2].to_numpy(float))
    errors, reported = np.transpose(figures)
    assert 0.7 < reported.mean() / errors.std() < 1.4  # 60 repeats know a scatter to 9%


def test_kl_matches_the_conjugate_closed_form(dense):
    """x ~ N(0, 1) and y ~ N(x, 0.5²), by importance sampling from the prior."""
    y, x = np.array([0.3, -1.5]), np.random.default_rng(0).standard_normal((20_000, 2))
    log_likelihood = stats.norm.logpdf(y, x, 0.5)
    evidence = {
        "log_marginal_likelihood": ("experiment", stats.norm.logpdf(y, 0, np.sqrt(1.25))),
        "log_marginal_likelihood_se": ("experiment", np.zeros(2)),
    }
    idata = dense.results(x[..., None, None], log_likelihood, sample_stats=xr.Dataset(evidence))
    idata["particles"]["total_log_likelihood"] = idata["particles"]["log_weights"]
    summary = build_rom(idata, method="pod").summary()
    exact = (0.2 + (0.8 * y) ** 2 - 1 - np.log(0.2)) / 2
    assert (np.abs(summary["kl"] - exact) < 4 * summary["kl_se"]).all()
    assert (summary["kl_se"] < 0.03).all()


def test_names_stay_text_in_html():
    name = "<script>alert(1)</script>"
    x = xr.DataArray(np.random.default_rng(0).standard_normal((2, 4, 3)), dims=("experiment", "time", name))
    rom = build_rom(x.rename(f"<b>{name}").assign_coords(experiment=[name, "a&b"]), rank=2)
    for page in (rom._repr_html_(), rom.summary()._repr_html_()):
        assert "<script" not in page and "&lt;script&gt;" in page and "rollout_error" in page
