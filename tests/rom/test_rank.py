import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from ppl_rom import build_rom
from ppl_rom.results.read import read_draws
from ppl_rom.rom.pod import held_out_loss, resolve_rank
from ppl_rom.rom.subspace.subspace import span
from ppl_rom.rom.validation.folds import step_folds


def rotations(own_size, experiments=10, times=12, cells=250):
    """Two rotations that all experiments share, and a still pattern that is each one's own."""
    rng = np.random.default_rng(0)
    turning = np.exp(1j * np.arange(times)[:, None] * [np.pi / 6, np.pi / 3]) * np.exp(
        6.3j * rng.random((experiments, 1, 2))
    )
    shared = np.concatenate([turning.real, turning.imag], axis=-1) @ rng.standard_normal((4, cells))
    own = own_size * rng.standard_normal((experiments, 1, cells))
    return xr.DataArray(shared + own, dims=("experiment", "time", "cell"), name="x")


@pytest.mark.parametrize("method", ["pod", "dmd", "opinf"])
def test_modes_that_serve_only_their_own_experiment_are_left_out(method):
    x = rotations(own_size=0.3)
    assert build_rom(x, method="pod", energy=0.999).rank == 14
    assert build_rom(x, method=method).rank == 4


def test_a_weak_shared_mode_is_kept():
    x = rotations(own_size=0)
    weak = 0.1 * np.cos(np.arange(10))[:, None, None] * np.cos(np.arange(250))
    assert build_rom(x + weak).rank == 5


def test_the_held_out_loss_is_that_of_refitting():
    x = rotations(own_size=0.3)
    subspace = span(read_draws({"posterior": x.to_dataset()}, "posterior", None, None))
    subspace, _ = resolve_rank(subspace, 6)
    expected = 0
    for fold in np.split(np.arange(10), 5):
        seen, unseen = (part.reshape(-1, 250) for part in (np.delete(x.values, fold, 0), x.values[fold]))
        modes = np.linalg.svd(seen, full_matrices=False)[2][:6]
        expected += np.square(unseen - unseen @ modes.T @ modes).sum() / 10
    assert_allclose(held_out_loss(subspace)[6], expected)


def test_draws_of_one_experiment_share_a_fold():
    x = rotations(0).expand_dims(draw=3)
    folds = step_folds(read_draws({"posterior": x.to_dataset()}, "posterior", None, None))
    assert sorted(np.bincount(folds.ravel())) == [2 * 3 * 12] * 5
    one = step_folds(read_draws({"posterior": x[:, :1].to_dataset()}, "posterior", None, None))
    assert (one == one[0]).all() and (np.diff(one[0]) >= 0).all() and one.max() == 4


def test_poor_dynamics_do_not_starve_the_basis():
    """A level that no linear map predicts, beside three weak patterns that the basis should still hold."""
    rng = np.random.default_rng(0)
    weak = 0.1 * rng.standard_normal((40, 1, 3)) * 0.9 ** np.arange(6)[:, None]
    x = np.concatenate([rng.standard_normal((40, 6, 1)), weak], axis=-1)
    assert build_rom(xr.DataArray(x, dims=("experiment", "time", "cell"))).rank == 4
