"""The protocol that ROM methods follow, and the one score of their roll-outs."""

import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from ppl_rom import build_rom
from ppl_rom.rom.assess import Assessment
from ppl_rom.rom.dmd.dmd import LowRankMap
from ppl_rom.rom.dmd.dynamics import LinearDynamics
from ppl_rom.rom.fitting import Fit, RomMethod, polish
from ppl_rom.rom.methods import ROM_METHODS, MethodEntry
from ppl_rom.rom.validation.folds import held_out_axes
from ppl_rom.rom.validation.windows import squared_errors


class Persistence(RomMethod):
    """Tomorrow is like today."""

    def __init__(self, *_):
        pass

    def fit(self, subspace, rank):
        assessment = Assessment(subspace, np.eye(rank, subspace.size))
        dynamics = LinearDynamics(assessment.basis, assessment.basis.encoder)
        held_out = [LowRankMap(axes[:rank], axes[:rank]) for axes in held_out_axes(subspace)]
        return polish(Fit(assessment, dynamics, {}, held_out), refine=False)


def test_a_new_method_is_one_class_and_one_line(monkeypatch):
    monkeypatch.setitem(ROM_METHODS, "persistence", MethodEntry(Persistence, ()))
    rng = np.random.default_rng(0)
    still = rng.standard_normal((20, 1, 3)) @ rng.standard_normal((3, 8))
    x = xr.DataArray(still.repeat(6, axis=1), dims=("experiment", "time", "cell"))
    rom = build_rom(x, method="persistence")
    assert rom.rank == 3 and rom.summary()["held_out_error"] < 1e-12
    assert_allclose(rom.predict(x[0, 0], 5), x[0, 1:])
    assert_allclose(rom.bands(x[0, 0], 5), np.broadcast_to(x[0, 1:], (3, 5, 8)), atol=1e-9)
    with pytest.raises(ValueError, match="cutoff belongs to method='dmd', not 'persistence'"):
        build_rom(x, method="persistence", cutoff=0.1)


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_blow_up_scores_the_most_unless_it_has_no_weight(xp):
    forecasts = xp.asarray([[3, 4], [np.nan, 0], [np.inf, 0], [np.nan, np.inf], [30, 40]])
    weights = xp.asarray([2.0, 1, 1, 0, 1])
    assert squared_errors(forecasts, xp.zeros(2), weights).tolist() == [50, np.inf, np.inf, 0, 2500]
    assert squared_errors(forecasts, xp.zeros(2), weights, most=100).tolist() == [50, 100, 100, 0, 100]
