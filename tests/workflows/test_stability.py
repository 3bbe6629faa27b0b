"""The bootstrap against perturbation theory: E sin²θ = Σⱼ λ₁ λⱼ / (n (λ₁ - λⱼ)²) for the first mode."""

import numpy as np
import pytest
import xarray as xr
from scipy.linalg import subspace_angles

from ppl_rom import basis_stability, build_rom

VARIANCES = np.array([9, 4, 1, 0.25])


def gaussian(dims, *shape, seed=0):
    values = np.random.default_rng(seed).standard_normal((*shape, 4)) * VARIANCES**0.5
    return xr.DataArray(values, dims=(*dims, "cell"), name="x")


def first_angle(count):
    first, others = VARIANCES[0], VARIANCES[1:]
    return np.degrees(np.sqrt(np.sum(first * others / (first - others) ** 2) / count))


def test_independent_experiments_follow_perturbation_theory():
    result = basis_stability(gaussian(("experiment", "time"), 2000, 1), 1, replicates=400).squeeze()
    assert result["resampled"] == "experiments"
    assert result["angle"] == pytest.approx(first_angle(2000), rel=0.2)
    extra = np.sum(VARIANCES[0] * VARIANCES[1:] / (VARIANCES[0] - VARIANCES[1:])) / 2000
    assert result["lost"] == pytest.approx(extra / VARIANCES[1:].sum() / 2, rel=0.3)


def test_angles_at_every_rank_match_those_between_fresh_data_sets():
    result = basis_stability(gaussian(("experiment", "time"), 1000, 2), 4).squeeze()
    fresh = gaussian(("set", "snapshot"), 200, 2000, seed=1).values
    modes = np.linalg.eigh(fresh.mT @ fresh)[1][..., ::-1]
    angles = [[subspace_angles(each[:, :k], np.eye(4, k))[0] for k in (1, 2, 3, 4)] for each in modes]
    np.testing.assert_allclose(result["angle"], np.degrees(np.mean(np.square(angles), 0) ** 0.5), 0.25, 1e-6)


def test_copies_of_a_draw_and_draws_of_no_weight_do_not_pass_for_new_ones():
    x = gaussian(("draw", "experiment", "time"), 200, 10, 1)
    copies = x.isel(draw=np.arange(200).repeat(10))
    weights = xr.DataArray(np.tile([0, -np.inf], 200), dims="draw")
    padded = xr.Dataset({"x": gaussian(x.dims[:3], 400, 10, 1), "log_weights": weights})
    for each in (copies, padded):
        angle = basis_stability(each, 1, replicates=400)["angle"].sel(resampled="draws")
        assert angle == pytest.approx(first_angle(2000), rel=0.25)


def test_draws_that_agree_leave_all_the_doubt_to_the_experiments():
    x = gaussian(("experiment", "time"), 8, 2).expand_dims(draw=4)
    angles = basis_stability(x, 2, replicates=20)["angle"]
    assert angles.sel(resampled="draws").max() < 1e-5 < 5 < angles.sel(resampled="experiments").min()


def test_one_experiment_resamples_blocks_of_time():
    results = [basis_stability(gaussian(("time",), 500, seed=seed), 1, replicates=50) for seed in range(20)]
    assert results[0]["resampled"].values.tolist() == ["times"]
    angles = np.array([each["angle"].item() for each in results])
    assert np.mean(angles**2) ** 0.5 == pytest.approx(first_angle(500), rel=0.25)


def test_standard_errors_match_the_scatter_between_seeds():
    x = gaussian(("experiment", "time"), 100, 1)
    results = xr.concat([basis_stability(x, 1, replicates=50, seed=seed) for seed in range(40)], "seed")
    for name in ("angle", "lost"):
        assert results[f"{name}_se"].mean() == pytest.approx(float(results[name].std()), rel=0.35)


def test_centring_is_repeated_in_each_replicate():
    """Of two experiments, a replicate has one. About its own mean, each varies along the second cell."""
    x = xr.DataArray([[[5, 1], [5, -1]], [[-5, 1], [-5, -1.0]]], dims=("experiment", "time", "cell"))
    assert basis_stability(x + 100, 1, center=True, replicates=5)["angle"].item() == pytest.approx(90)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="nothing to resample"):
        basis_stability(gaussian(("time",), 1))
    with pytest.raises(ValueError, match="replicates="):
        basis_stability(gaussian(("time",), 9), replicates=1)


def test_a_list_may_name_its_time_axis():
    paths = gaussian(("experiment", "time"), 6, 5)
    listed = basis_stability(list(paths.rename(time="tick")), 2, time_dim="tick", replicates=5)
    xr.testing.assert_allclose(listed, basis_stability(paths, 2, replicates=5))


def test_the_warning_about_the_rank_points_at_the_call():
    paths = gaussian(("experiment", "time"), 6, 5)
    with pytest.warns(UserWarning, match="numerical rank") as caught:
        basis_stability(paths, 9, replicates=2)
        build_rom(paths, rank=9)
    assert [each.filename for each in caught] == [__file__, __file__]
