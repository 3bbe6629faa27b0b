"""Tables of monomials, against products that are written out by hand."""

import jax.numpy as jnp
import numpy as np
import pytest

from ppl_rom.rom import polynomial

VARIABLES = np.array([1.0, 2.0, 3.0, 5.0, 7.0])  # 1, three modes and an input: a product names its factors


@pytest.mark.parametrize("xp", [np, jnp])
def test_regression_terms_keep_the_order_of_saved_files(xp):
    table = polynomial.regression_table(3, 1, constant=True, quadratic=True)
    batch = xp.asarray(np.tile(VARIABLES[:, None], (2, 1, 4)))
    found = polynomial.monomials(batch, table, axis=-2)
    assert found.shape == (2, 11, 4)
    assert found[1, :, 3].tolist() == [1, 7, 2, 3, 5, 4, 6, 9, 10, 15, 25]
    assert polynomial.state_degrees(table, 3).tolist() == [0, 0, 1, 1, 1, 2, 2, 2, 2, 2, 2]
    linear = polynomial.regression_table(3, 0, constant=False, quadratic=False)
    assert polynomial.monomials(xp.asarray(VARIABLES), linear).tolist() == [2, 3, 5]


def test_blocks_give_each_monomial_once_and_truncation_drops_those_of_later_modes():
    blocks = [[range(5)], [range(1, 4), range(1, 4)], [range(1, 4), range(4, 5)]]
    table = polynomial.monomial_table(blocks)
    assert polynomial.monomials(VARIABLES, table).tolist() == [1, 2, 3, 5, 7, 4, 6, 10, 14, 9, 15, 21, 25, 35]
    assert polynomial.count_monomials(blocks) == 14
    smaller, kept = polynomial.truncate_table(table, 3, 1)
    assert polynomial.monomials(VARIABLES[[0, 1, 4]], smaller).tolist() == [1, 2, 7, 4, 14]
    assert np.flatnonzero(kept).tolist() == [0, 1, 4, 5, 8]
