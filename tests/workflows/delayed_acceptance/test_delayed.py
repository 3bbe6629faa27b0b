from functools import cache

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS
from scipy import stats

import ppl_rom
from ppl_rom.data.records import read_data
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.samplers.job import Draws, Settings
from ppl_rom.sampling.binding import read_experiments
from ppl_rom.sampling.sample import sample_prior
from ppl_rom.transport.gaussian import Factor, Gaussian
from ppl_rom.workflows.delayed_acceptance import sampler as delayed
from ppl_rom.workflows.delayed_acceptance import subchains
from ppl_rom.workflows.delayed_acceptance.first_stage import from_rom

# Two waves that decay at their own rates, on many cells, of which three are read.
CELLS, STEPS, NOISE = 500, 6, 0.5
GRID = np.arange(CELLS) / CELLS
MODES = np.stack([np.sin(2 * np.pi * GRID), np.cos(4 * np.pi * GRID)])
RATES, SENSORS = np.array([0.9, 0.7]), np.array([60, 170, 410])
Y = np.random.default_rng(0).normal(
    (np.array([1.5, -1]) * RATES ** np.arange(STEPS)[:, None]) @ MODES[:, SENSORS], NOISE
)
Y[2, 1] = np.nan


def advance(x):
    return (MODES @ x * (2 / CELLS) * RATES) @ MODES


def waves(y):
    def step(x, y_t):
        numpyro.deterministic("x", x)
        numpyro.sample("y", dist.Normal(x[SENSORS], NOISE), obs=y_t)
        return advance(x), None

    scan(step, numpyro.sample("a", dist.Normal(np.zeros(2), 2)) @ MODES, y)


def exact_posterior(y):
    design = (RATES ** np.arange(len(y))[:, None, None] * MODES[:, SENSORS].T)[~np.isnan(y)] / NOISE
    covariance = np.linalg.inv(design.T @ design + np.eye(2) / 4)
    return covariance @ design.T @ y[~np.isnan(y)] / NOISE, np.sqrt(np.diag(covariance))


@cache
def rom_with(*rates):
    amplitudes = np.random.default_rng(1).standard_normal((6, 1, 2))
    x = (amplitudes * np.array(rates) ** np.arange(STEPS)[:, None]) @ MODES
    return ppl_rom.build_rom(xr.DataArray(x, dims=("experiment", "time", "cell"), name="x"), rank=2)


def worst_z_score(draws, mean, sd):
    """Of the first two moments, in Monte Carlo errors."""
    scaled = (np.asarray(draws) - mean) / sd
    misfits = [each for column in np.moveaxis(scaled, -1, 0) for each in (column, column**2 - 1)]
    errors = [each.std() / np.sqrt(numpyro.diagnostics.effective_sample_size(each)) for each in misfits]
    return max(abs(each.mean()) / error for each, error in zip(misfits, errors, strict=True))


def run(rom, **options):
    options = {"chains": 2, "draws": 600, "progress": False} | options
    return ppl_rom.delayed_acceptance(waves, {"y": Y}, rom=rom, dims={"x": ["cell"]}, **options)


def test_a_wrong_rom_gives_the_full_models_posterior(x64, monkeypatch):
    wrong = rom_with(0.83, 0.7)
    idata = run(wrong, warmup=0)  # so nothing corrects the ROM
    assert worst_z_score(idata.posterior.a, *exact_posterior(Y)) < 3.5
    assert idata.posterior.x.dims == ("chain", "draw", "time", "cell")
    np.testing.assert_allclose(
        idata.posterior.x[..., 1, :], (idata.posterior.a.values * RATES) @ MODES, atol=1e-9
    )
    assert az.summary(idata, var_names="a").shape[0] == 2

    corrected = run(wrong, omit="x")
    assert worst_z_score(corrected.posterior.a, *exact_posterior(Y)) < 3.5
    assert corrected.sample_stats.acceptance_rate > idata.sample_stats.acceptance_rate + 0.1

    walk = subchains.Subchain.walk  # a second stage that forgets the first stage's ratio
    monkeypatch.setattr(
        subchains.Subchain, "walk", lambda *args, **kw: walk(*args, **kw)._replace(log_densities=np.zeros(2))
    )
    assert worst_z_score(run(wrong, warmup=0).posterior.a, *exact_posterior(Y)) > 5


def test_two_skewed_modes_get_their_weights_though_the_surrogate_cuts_one_off():
    def response(x):
        return x**2 + 0.3 * x**3 * (x > 0)

    def full(y):
        numpyro.sample("y", dist.Normal(response(numpyro.sample("x", dist.Normal(0.3, 1))), 0.4), obs=y)

    def cheap(y):
        x = numpyro.sample("x", dist.Normal(0.3, 1))
        numpyro.sample("y", dist.Normal(jnp.where(x < -1.3, jnp.nan, x**2), 0.5), obs=y)

    idata = ppl_rom.delayed_acceptance(
        full, {"y": 1.5}, surrogate=cheap, draws=1500, chains=2, progress=False
    )
    grid = np.linspace(-4, 4, 4001)
    mass = stats.norm.pdf(grid, 0.3) * stats.norm.pdf(1.5, response(grid), 0.4)
    for edge in (-1.3, 0, 1):
        below = (idata.posterior.x.values < edge).astype(float)
        error = below.std() / np.sqrt(numpyro.diagnostics.effective_sample_size(below))
        assert below.mean() == pytest.approx(mass[grid < edge].sum() / mass.sum(), abs=3.5 * error)


def test_a_mode_that_the_first_stage_makes_light_gets_its_weight():
    def program(penalty, y):
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("penalty", -penalty * (x < 0))
        numpyro.sample("y", dist.Normal(x**2, 0.1), obs=y)

    idata = ppl_rom.delayed_acceptance(
        lambda y: program(0, y), {"y": 1.5}, surrogate=lambda y: program(14, y), progress=False
    )
    assert idata.sample_stats.ess > 80
    assert (idata.posterior.x < 0).mean() == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize("triangular", [False, True])
def test_a_linear_error_is_recovered_in_any_frame(triangular):
    """Past 600 latents a Laplace fit has a triangular factor, whose inverse isn't its inverse transpose."""
    rng = np.random.default_rng(0)
    lower = np.eye(3) + np.tril(rng.normal(size=(3, 3)), -1)
    frame = Gaussian.from_factor(np.zeros(3), lower)
    if triangular:
        frame = Gaussian.standard(np.zeros(3), Factor(lower, np.linalg.inv(lower)))
    features, slope = frame(rng.normal(size=(50, 3))), np.array([1.0, -2.0, 0.5])
    np.testing.assert_allclose(delayed.whitened_ridge(frame, features, features @ slope), slope, atol=0.01)


@given(st.integers(0, 2**31), st.floats(0.7, 1.5))
@settings(max_examples=3)
def test_moves_leave_their_own_mixture_unchanged(seed, angle):
    """Ends of a walk from q are scored by importance sampling against a normal, whose mass must be 1."""
    rng = np.random.default_rng(seed)
    factors = np.eye(2) + 0.2 * rng.standard_normal((3, 2, 2))
    gaussians = [Gaussian.from_factor(rng.normal(0, 2, 2), factor) for factor in factors]
    moves = subchains.MixtureProposal(gaussians, np.log(rng.dirichlet(np.full(3, 10.0))), angle)
    z, log_q = walk_on_mixture(moves, jax.random.key(seed))
    ratios = np.exp(stats.norm.logpdf(z, gaussians[0].mean, 1.5).sum(axis=1) - log_q)
    assert ratios.mean() == pytest.approx(1, abs=4 * ratios.std() / np.sqrt(len(z)))


@jax.jit
def walk_on_mixture(moves, key):
    def end(key):
        z = jax.lax.fori_loop(0, 60, lambda i, z: moves.propose(jax.random.fold_in(key, i), z), jnp.zeros(2))
        return z, jax.nn.logsumexp(moves.whiten(z)[1])

    return jax.vmap(end)(jax.random.split(key, 4000))


def forced(y, push):
    """Advances before it observes, through a nonlinear sensor, with a parameter, an input and a counter."""
    gain = numpyro.sample("gain", dist.LogNormal(0, 0.2))

    def step(carry, now):
        x = numpyro.deterministic("x", gain * advance(carry[1]) + now[1] * MODES[0])
        numpyro.sample("y", dist.Normal(jnp.tanh(x[SENSORS]) + carry[0] / 10, NOISE), obs=now[0])
        return (carry[0] + 1, x), None

    scan(step, (0, jnp.exp(numpyro.sample("a", dist.Normal(np.zeros(2)))) @ MODES), (y, push))


def test_first_stage_of_an_exact_rom_is_the_density_and_holds_no_state(x64):
    records = [{"y": Y[:length], "push": np.linspace(0, 1, length)} for length in (STEPS, 4)]
    draws = sample_prior(forced, records[0], draws=12)
    rom = ppl_rom.build_rom(draws, source="prior", model=forced, rank=2)
    experiments = read_experiments(forced, read_data(forced, records, {}, {}))
    stage, z = from_rom(rom, experiments[0]), np.random.default_rng(0).standard_normal((5, 3))
    for experiment in experiments:
        target = stage(experiment.data)
        np.testing.assert_allclose(target.log_density(z), experiment.target.log_density(z), rtol=1e-7)
    work = Graph.trace(target.density.log_terms, z[0], target.args).select(lambda terms: terms).work()
    assert work < STEPS * CELLS


def driven(y, push):
    """The records have an entry for the first state, so the scan's inputs start at their second."""
    gain = numpyro.sample("gain", dist.Normal(0.7, 0.1))

    def step(x, now):
        x = gain * x + now[1] * MODES[0]
        numpyro.sample("y", dist.Normal(x[SENSORS], NOISE), obs=now[0])
        return x, x

    first = numpyro.sample("a", dist.Normal(np.zeros(2))) @ MODES
    numpyro.deterministic("x", jnp.vstack([first, scan(step, first, (y[1:], push[1:]))[1]]))


def test_a_learnt_rom_gets_its_params_and_inputs_and_the_draws_go_to_a_store(x64, tmp_path):
    rng = np.random.default_rng(0)
    records = [{"y": Y[:length], "push": rng.normal(size=length)} for length in (STEPS, 4, STEPS, STEPS)]
    dims = {"y": ["time", "sensor"], "push": ["time"], "x": ["time", "cell"]}
    draws = sample_prior(driven, records, draws=8, dims=dims)
    rom = ppl_rom.build_rom(draws, source="prior", method="opinf", params=["gain"], inputs=["push"], rank=2)
    options = {"rom": rom, "dims": dims, "omit": "x", "chains": 2, "draws": 100, "progress": False}
    stored = ppl_rom.delayed_acceptance(driven, records[:2], store=tmp_path / "run", **options)
    assert (stored.sample_stats.first_stage_error < 0.01).all()
    assert (stored.sample_stats.acceptance_rate > 0.9).all()
    in_memory = ppl_rom.delayed_acceptance(driven, records[:2], **options)
    np.testing.assert_array_equal(stored.posterior.a, in_memory.posterior.a)


def test_a_rom_is_the_dynamics_of_a_new_program():
    rom = rom_with(*RATES)

    def reduced(y):
        def step(z, y_t):
            numpyro.sample("y", dist.Normal(rom.lift(z)[SENSORS], NOISE), obs=y_t)
            return rom.step(z), None

        scan(step, rom.encode(numpyro.sample("a", dist.Normal(np.zeros(2), 2)) @ MODES), y)

    ours = ppl_rom.sample(reduced, {"y": Y}, progress=False)
    assert worst_z_score(ours.posterior.a, *exact_posterior(Y)) < 3.5
    nuts = MCMC(NUTS(ppl_rom.mask_missing(reduced)), num_warmup=200, num_samples=800, progress_bar=False)
    nuts.run(jax.random.key(0), Y)
    assert worst_z_score(nuts.get_samples(group_by_chain=True)["a"], *exact_posterior(Y)) < 3.5


def test_chains_that_have_not_mixed_are_reported():
    z = np.random.default_rng(0).standard_normal((2, 200, 1))

    def failed_checks(z):
        draws = Draws(z.reshape(-1, 1), {"acceptance_rate": 0.5})
        return delayed.check_mixing(draws, Settings(2, 200, 0, 0, {})).failed_checks

    assert not failed_checks(z)
    assert "R-hat" in failed_checks(z + np.array([[[0]], [[3]]]))[0]


def noisy(y):
    scan(lambda x, y_t: (numpyro.sample("x", dist.Normal(x)), None), np.zeros(CELLS), y)


def static(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal())), obs=y)


def short(y):
    scan(lambda x, y_t: (x, None), numpyro.sample("a", dist.Normal(np.zeros(2))), y)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (noisy, {}, "a ROM's step has no noise"),
        (static, {}, "has no numpyro.contrib.control_flow.scan"),
        (short, {}, "must be one leaf of the scan's carry"),
        (waves, {"rom": None}, "either rom= or surrogate="),
        (waves, {"rom": None, "surrogate": static}, "must have the model's latent sites"),
        (waves, {"subchain": 0}, "subchain="),
        (waves, {"method": "nuts"}, "can't take method="),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(ValueError, match=message):
        ppl_rom.delayed_acceptance(model, {"y": Y}, **{"rom": rom_with(*RATES)} | options)
