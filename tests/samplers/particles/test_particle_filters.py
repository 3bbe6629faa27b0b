"""The filters themselves, whole and online."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl_rom
from ppl_rom.diagnostics import weights
from ppl_rom.models import hidden_markov, linear_gaussian, local_level
from ppl_rom.program.flat import Program
from ppl_rom.program.statespace import StateSpace
from ppl_rom.samplers.particles.forward import random_bits
from ppl_rom.samplers.particles.pool import FilterPool
from ppl_rom.samplers.particles.runs import Filters, unpack
from ppl_rom.samplers.particles.twisting import fit_twists

SYSTEM = linear_gaussian.random_system(states=2, sensors=1, noise=1.0)
Y = SYSTEM.simulate(seed=3, length=8).y.values[0].astype(np.float32)


@pytest.fixture(scope="module")
def filters():
    space = StateSpace(Program(SYSTEM.model, {}, {"y": Y}), {"y": Y})
    return Filters(space, space.args({"y": Y}), np.random.default_rng(0))


def test_four_particles_are_unbiased_even_with_the_twist_of_other_data(filters):
    twists = fit_twists(filters.space, filters.space.args({"y": Y + 0.4}))
    for twist in (None, twists):
        found = (
            filters.run(np.zeros((40_000, 0)), 4, twists=twist).log_evidence - SYSTEM.kalman(Y).log_evidence
        )
        assert abs(weights.log_mean_weight(found)) < 4 * weights.log_mean_error(found) < -found.mean() / 2


def test_the_ess_is_no_better_than_the_spread_of_independent_answers(filters):
    """Filters of 4 particles give 64 draws each, so nearly all draws are copies."""
    exact, spreads, sizes = SYSTEM.kalman(Y), [], []
    for _ in range(100):
        runs = filters.run(np.zeros((32, 0)), 4, paths=64)
        pool = FilterPool(filters, runs, runs.log_evidence, 1000)
        x0 = unpack(filters.space, pool.draws).states[:, 0]
        spreads.append(np.square(x0 - exact.x0_mean).mean(axis=0) / np.diag(exact.x0_cov))
        sizes.append(pool.ess)
    true_ess = (2 / np.square(np.array(spreads) - 1).mean(axis=0)).min()
    assert true_ess / 3 < np.median(sizes) < 1.2 * true_ess < 200


@given(st.lists(st.integers(0, 9), min_size=6, max_size=6).filter(any), st.floats(0.01, 0.99))
def test_systematic_copies_are_within_one_of_their_share(shares, offset):
    shares, levels = np.array(shares, float), (offset + np.arange(20)) / 20
    for xp in (np, jnp):
        copies = np.bincount(weights.pick(xp.asarray(shares), xp.asarray(levels)), minlength=6)
        assert (abs(copies - 20 * shares / shares.sum()) < 1).all()


def test_assimilating_discrete_states(tmp_path):
    chain = hidden_markov.three_regimes()
    y = chain.simulate(length=30).y.values
    exact, online = chain.exact(y), ppl_rom.Assimilator(chain.model, method="smc", particles=10_000)
    online.extend(y=y[:20])
    online.save(tmp_path / "filter.nc")
    loaded = ppl_rom.Assimilator.load(tmp_path / "filter.nc", chain.model)
    assert loaded.extend(y=y[20:]) == online.extend(y=y[20:])

    def shares(idata):
        return (idata.posterior.k.values[..., None] == np.arange(3)).mean(axis=(0, 1))

    assert online.log_evidence == pytest.approx(exact.log_evidence, abs=0.25)
    np.testing.assert_allclose(shares(online.smoothed(4000)), exact.smoothed, atol=0.05)
    np.testing.assert_allclose(shares(online.filtered(4000))[0], exact.filtered[-1], atol=0.03)
    ahead = exact.filtered[-1] @ chain.transition
    np.testing.assert_allclose(shares(online.forecast(1, draws=4000))[0], ahead, atol=0.03)


def test_what_online_filters_refuse():
    with pytest.raises(ValueError, match="'k0' is a discrete"):
        ppl_rom.Assimilator(hidden_markov.three_regimes().model, method="transport").update(y=1.0)
    with pytest.raises(ValueError, match="static parameters"):
        ppl_rom.Assimilator(local_level.model_with_unknown_noise, method="smc").update(y=1.0)


def test_backward_sampling_keeps_early_times_apart():
    y = np.random.default_rng(0).normal(1000, 130, 400).astype(np.float32)
    online = ppl_rom.Assimilator(local_level.model, method="smc", particles=1000)
    online.extend(y=y)
    # Ancestors alone merge into about ten over this many steps.
    assert len(np.unique(online.smoothed(1000).posterior.x.values[..., 10])) > 100

    with pytest.raises(ValueError, match="collapses the particles"):
        online.update(y=np.float32(1000 + 50 * 123))
    assert online.steps == len(y)


@given(st.integers(0, 2**31 - 1))
def test_the_random_bits_are_jaxs_own(seed):
    key = jax.random.fold_in(jax.random.key(0), seed)
    np.testing.assert_array_equal(random_bits(key, 7), jax.random.bits(key, (7,), "uint32"))
