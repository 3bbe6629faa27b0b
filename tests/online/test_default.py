"""The default Assimilator on programs that a single Gaussian or a plain particle filter gets wrong."""

import copy
import json
from pathlib import Path

import h5py
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from jax.experimental.ode import odeint
from numpyro.contrib.control_flow import scan
from scipy import special, stats

from ppl_rom import Assimilator, cgroups
from ppl_rom.models import linear_gaussian

FILES = Path(__file__).parents[1] / "files"
ESS = 100  # about the least that the checks let pass; tolerances are 4 standard errors at it


def chain(step, reading, first=lambda: dist.Normal()):
    def model(y):
        def advance(x, y_t):
            x = numpyro.sample("x", step(x))
            numpyro.sample("y", reading(x), obs=y_t)
            return x, None

        scan(advance, numpyro.sample("x0", first()), y)

    return model


def on_a_grid(grid, first, transition, likelihoods):
    """The filter's and the smoother's probabilities, and the log evidence."""
    first, transition = first / first.sum(), transition / transition.sum(axis=1, keepdims=True)
    ahead, behind = [first], [np.ones_like(grid)]
    for forward, backward in zip(likelihoods, likelihoods[::-1], strict=True):
        ahead.append(ahead[-1] @ transition * forward)
        behind.append(transition @ (backward * behind[-1]))
    both = np.array(ahead[1:]), np.array(ahead[1:]) * behind[-2::-1]
    return *(each / each.sum(axis=1, keepdims=True) for each in both), np.log(ahead[-1].sum())


def assert_follows(draws, grid, probabilities):
    """Draws ``(draw, time)`` have the grid's CDF at each time."""
    found = np.array([np.searchsorted(np.sort(each), grid, "right") for each in draws.T]) / len(draws)
    assert abs(found - probabilities.cumsum(axis=1)).max() < 2 / ESS**0.5


def x_of(idata):
    return idata.posterior["x"].values[0]


def followed(model, y, **options):
    online = Assimilator(model, **options)
    online.extend(y=y)
    return online


WELLS = chain(lambda x: dist.Normal(x + 0.2 * (x - x**3), 0.22), lambda x: dist.Normal(x, 0.2))
SWITCH = np.array([1, *[np.nan] * 16, -1])
LINE = np.linspace(-4, 4, 801)


def test_a_path_that_changes_wells_is_smoothed_and_the_maps_warn():
    transition = stats.norm.pdf(LINE, (LINE + 0.2 * (LINE - LINE**3))[:, None], 0.22) + 1e-300
    likelihoods = np.nan_to_num(stats.norm.pdf(SWITCH[:, None], LINE, 0.2), nan=1)
    filtered, smoothed, log_evidence = on_a_grid(LINE, stats.norm.pdf(LINE), transition, likelihoods)
    online = followed(WELLS, SWITCH)
    assert_follows(x_of(online.smoothed()), LINE, smoothed)
    assert_follows(x_of(online.filtered(history=True)), LINE, filtered)
    assert online.log_evidence == pytest.approx(log_evidence, abs=4 / ESS**0.5)
    with pytest.warns(UserWarning, match=r"unreliable: those of .*'x'.* differ"):
        assert not followed(WELLS, SWITCH, order=1).smoothed().sample_stats["reliable"]


def test_a_jump_far_into_the_steps_tail_is_found():
    model, y = chain(lambda x: dist.StudentT(3, x, 0.1), lambda x: dist.StudentT(3, x, 0.2)), [0, 0, 3, 3, 3]
    transition, likelihoods = stats.t.pdf(LINE, 3, LINE[:, None], 0.1), stats.t.pdf(np.c_[y], 3, LINE, 0.2)
    filtered, _, _ = on_a_grid(LINE, stats.norm.pdf(LINE), transition, likelihoods)
    assert_follows(x_of(followed(model, y).filtered(history=True)), LINE, filtered)


def test_bounded_readings_hold_and_an_impossible_one_changes_nothing():
    model, y = chain(lambda x: dist.Normal(x, 0.3), lambda x: dist.Uniform(x - 0.5, x + 0.5)), [1.0, 2.0, 1.0]
    transition, likelihoods = stats.norm.pdf(LINE, LINE[:, None], 0.3), abs(np.c_[y] - LINE) < 0.5
    _, smoothed, _ = on_a_grid(LINE, stats.norm.pdf(LINE), transition, likelihoods)
    online = followed(model, y)
    paths = x_of(online.smoothed())
    assert_follows(paths, LINE, smoothed)
    with pytest.raises(ValueError, match="step 4 was refused"):
        online.extend(y=[1.0, 1e4])
    assert online.steps == 3
    np.testing.assert_array_equal(x_of(online.smoothed()), paths)


def test_a_switch_too_rare_for_any_particle_is_found():
    transition, y = np.array([[1 - 1e-7, 1e-7], [1e-7, 1 - 1e-7]]), np.repeat([0.0, 1.0], 3)
    model = chain(
        lambda k: dist.Categorical(jnp.asarray(transition)[k]),
        lambda k: dist.Normal(k, 0.25),
        lambda: dist.Categorical(jnp.array([0.5, 0.5])),
    )
    states = np.arange(2)
    _, smoothed, _ = on_a_grid(states, np.ones(2), transition, stats.norm.pdf(y[:, None], states, 0.25))
    assert_follows(x_of(followed(model, y).smoothed()), states, smoothed)


def level(y):
    scale = numpyro.sample("scale", dist.HalfCauchy())
    chain(lambda x: dist.Normal(x, scale), lambda x: dist.Normal(x, 0.5))(y)


def log_kalman(y, scale=1.0, gain=1.0):
    """The evidence of x ~ N(x, scale²), y ~ N(gain x, 0.5²), for arrays of both."""
    mean, variance, total = 0.0, 1.0, 0.0
    for reading in y:
        variance = variance + scale**2
        spread = gain**2 * variance + 0.25
        total = total + stats.norm.logpdf(reading, gain * mean, np.sqrt(spread))
        mean, variance = mean + gain * variance / spread * (reading - gain * mean), 0.25 * variance / spread
    return total


def test_a_step_size_near_zero_is_learnt_and_saving_changes_nothing(tmp_path):
    rng, grid = np.random.default_rng(0), np.linspace(1e-5, 1, 4001)
    y = 0.02 * rng.normal(size=100).cumsum() + 0.5 * rng.normal(size=100)
    log_joint = stats.halfcauchy.logpdf(grid) + log_kalman(y, grid) + np.log(grid[1] - grid[0])
    online = followed(level, y[:10])
    online.save(tmp_path / "state.nc")
    loaded = Assimilator.load(tmp_path / "state.nc", level)
    assert online.extend(y=y[10:]) == loaded.extend(y=y[10:])
    scale = online.parameters().posterior["scale"].values
    np.testing.assert_array_equal(scale, loaded.parameters().posterior["scale"])
    assert_follows(scale.T, grid, special.softmax(log_joint)[None])
    assert online.log_evidence == pytest.approx(special.logsumexp(log_joint), abs=4 / ESS**0.5)


def test_both_signs_of_a_gain_keep_their_weight():
    def model(y):
        gain = numpyro.sample("gain", dist.Normal(0.3, 2))
        chain(dist.Normal, lambda x: dist.Normal(gain * x, 0.5))(y)

    rng, grid = np.random.default_rng(0), np.linspace(-8, 8, 4001)
    y = 3 * rng.normal(size=150).cumsum() + 0.5 * rng.normal(size=150)
    exact = special.softmax(stats.norm.logpdf(grid, 0.3, 2) + log_kalman(y, gain=grid))
    assert_follows(followed(model, y).parameters().posterior["gain"].values.T, grid, exact[None])


def test_a_frequency_that_only_later_readings_show_is_found():
    def model(t, y):
        frequency = numpyro.sample("frequency", dist.Uniform(0, 3))

        def step(x, row):
            x = numpyro.sample("x", dist.Normal(0 * x, 0.3))
            numpyro.sample("y", dist.Normal(x + jnp.sin(frequency * row[0]), 0.4), obs=row[1])
            return x, None

        scan(step, 0.0, (t, y))

    t, grid = np.arange(100.0), np.linspace(0, 3, 30001)
    y = (t >= 30) * np.sin(1.83 * t) + 0.5 * np.random.default_rng(0).normal(size=100)
    exact = special.softmax(stats.norm.logpdf(y, np.sin(np.outer(grid, t)), 0.5).sum(axis=1))
    online = Assimilator(model)
    online.extend(t=t, y=y)
    assert_follows(online.parameters().posterior["frequency"].values.T, grid, exact[None])


def test_a_gaussian_gives_way_when_a_reading_shows_the_sign_that_it_dropped(caplog):
    model = chain(
        lambda x: dist.Normal(x, 0.05),
        lambda x: dist.Normal(jnp.stack([abs(x[0]), x[0]]), 0.2),
        lambda: dist.Normal(jnp.ones(9), 0.3),
    )
    online = followed(model, np.tile([1, np.nan], (6, 1)))
    with caplog.at_level("INFO", "ppl_rom"):
        online.update(y=np.array([1.0, -1.0]))
    assert "gives up its engine 'gaussian', since a reading fell far out" in caplog.text


def test_a_linear_state_too_large_for_the_maps_has_its_kalman_evidence():
    model = chain(
        lambda x: dist.Normal(x, 0.3), lambda x: dist.Normal(x[0], 0.5), lambda: dist.Normal(jnp.zeros(1024))
    )
    assert followed(model, [1.0]).log_evidence == pytest.approx(log_kalman([1.0], 0.3), abs=1e-3)


def test_a_forcing_is_not_biased_by_the_curvature_of_many_states():
    """Readings see a sum of squared states, whose mean is far from its value at their mode."""
    size, sd, noise = 12, 0.2, np.hypot(0.4, 0.3)

    def model(y):
        forcing = numpyro.sample("forcing", dist.Normal())

        def step(carry, y_t):
            total = numpyro.sample("total", dist.Normal(forcing + carry[0] @ carry[0], 0.4))
            numpyro.sample("y", dist.Normal(carry[1], 0.3), obs=y_t)
            return (numpyro.sample("x", dist.Normal(jnp.zeros(size), sd).to_event(1)), total), None

        scan(step, (jnp.zeros(size), 0.0), y)

    rng, grid = np.random.default_rng(0), np.linspace(-1, 2, 601)
    extra = sd**2 * stats.chi2.ppf((np.arange(200) + 0.5) / 200, size)
    y = np.append([np.nan] * 2, 0.5 + rng.choice(extra, 40) + noise * rng.normal(size=40))
    each = stats.norm.pdf(y[2:, None, None], grid[:, None] + extra, noise).mean(axis=2)
    exact = special.softmax(stats.norm.logpdf(grid) + np.log(each).sum(axis=0))
    found = followed(model, y).parameters().posterior
    assert found.attrs["method"] == "online gaussian"
    assert_follows(found["forcing"].values.T, grid, exact[None])


def test_particles_go_on_from_a_file_or_a_copy_as_if_they_had_not_stopped(tmp_path):
    y = np.tile(SWITCH, 2)
    whole, first = followed(WELLS, y), followed(WELLS, y[:30])
    first.save(tmp_path / "state.nc")
    for other in (copy.copy(first), Assimilator.load(tmp_path / "state.nc", WELLS)):
        for reading in y[30:]:
            other.update(y=reading)
        assert (other.log_evidence, first.steps) == (whole.log_evidence, 30)
        np.testing.assert_array_equal(x_of(other.filtered()), x_of(whole.filtered()))


def test_a_record_that_is_smoothed_in_segments_gives_the_same_paths(monkeypatch):
    online = followed(WELLS, SWITCH)
    at_once = x_of(online.smoothed())
    monkeypatch.setattr("ppl_rom.online.bank.bank._HISTORY_BYTES", 1)
    np.testing.assert_array_equal(x_of(online.smoothed()), at_once)


def decay(advance):
    def model(y):
        def step(x, y_t):
            numpyro.sample("y", dist.Normal(numpyro.deterministic("x", x), 0.3), obs=y_t)
            return advance(x), None

        scan(step, numpyro.sample("x0", dist.Normal()), y)

    return model


def test_a_step_without_forward_derivatives_is_followed():
    rates = np.exp(-0.2 * np.arange(4))
    online = followed(decay(lambda x: odeint(lambda x, _: -0.2 * x, x, jnp.arange(2.0))[1]), rates)
    precision = 1 + rates @ rates / 0.3**2
    exact = stats.norm.pdf(LINE, 1 - 1 / precision, precision**-0.5)
    assert_follows(x_of(online.smoothed())[:, :1], LINE, exact[None] / exact.sum())


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("digest", [True, False], ids=["by its digest", "by its behaviour"])
def test_a_file_of_other_dynamics_is_refused(tmp_path, steps, digest):
    own, other = decay(lambda x: 0.9 * x), decay(lambda x: -0.5 * x)
    followed(own, np.ones(steps)).save(path := tmp_path / "state.nc")
    if not digest:
        with h5py.File(path, "r+") as file:
            file.attrs["program"] = json.dumps({"versions": {}, "digests": {}})
    assert Assimilator.load(path, own).steps == steps
    with pytest.raises(ValueError, match="another model"):
        Assimilator.load(path, other)


def test_a_file_of_another_version_opens_though_its_last_state_is_skewed(tmp_path):
    """The Gaussian filter goes on at this misfit, but gives no draws."""
    model = chain(
        lambda x: dist.Normal(x + 0.2 * x**2, 0.1),
        lambda x: dist.Normal(x[0], 3),
        lambda: dist.Normal(jnp.zeros(9)),
    )
    followed(model, [0.0]).save(path := tmp_path / "state.nc")
    with h5py.File(path, "r+") as file:
        file.attrs["program"] = json.dumps({"versions": {}, "digests": {}})
    assert Assimilator.load(path, model).steps == 1


def test_released_particles_with_heavy_tailed_steps_open_for_their_own_model_alone():
    """The file holds 100 particles of this model after 0.5, -0.2, 0.9 and 1.4, in format 2."""

    def model(memory):
        return chain(lambda x: dist.StudentT(3, memory * x, 0.5), dist.Normal)

    assert Assimilator.load(FILES / "assimilator_student_format_2.nc", model(1.0)).steps == 4
    with pytest.raises(ValueError, match="another model"):
        Assimilator.load(FILES / "assimilator_student_format_2.nc", model(0.9))


def test_a_constant_keeps_its_value_whatever_its_units(tmp_path):
    def model(dt, y):
        decay(lambda x: x * jnp.exp(-0.1 * dt))(y)

    online = Assimilator(model, xr.Dataset({"dt": ((), 2.0, {"units": "hours"})}))
    online.update(y=1.0)
    online.save(tmp_path / "state.nc")
    ahead = x_of(Assimilator.load(tmp_path / "state.nc", model).forecast(2))
    np.testing.assert_allclose(ahead.mean(axis=0), np.exp([-0.2, -0.4]) / 1.09, rtol=1e-4)


def test_a_kept_file_of_format_3_goes_on():
    y = np.array([0.5, -0.2, 0.9, 1.4, 0.8, 1.1])
    online = Assimilator.load(FILES / "assimilator_bank_format_3.nc", level)
    online.extend(y=y[4:])
    grid = np.linspace(1e-4, 20, 4001)
    exact = special.logsumexp(stats.halfcauchy.logpdf(grid) + log_kalman(y, grid)) + np.log(grid[1] - grid[0])
    assert online.log_evidence == pytest.approx(exact, abs=4 / ESS**0.5)


def test_readers_turn_to_sample_when_every_filter_is_lost():
    """Twenty sharp readings leave no particle, and aren't quite Gaussian."""
    size, y = 20, np.linspace(-1, 1, 40).reshape(2, 20)
    model = chain(
        lambda x: dist.Normal(0 * x),
        lambda x: dist.StudentT(300, x, 0.1),
        lambda: dist.Normal(jnp.zeros(size)),
    )
    online = followed(model, y)
    exact = stats.norm.pdf(LINE) * stats.t.pdf(y[1, :, None], 300, LINE, 0.1)
    latest = online.filtered()
    assert latest.posterior.attrs["method"] == "online sample"
    assert_follows(x_of(latest)[:, 0], LINE, exact / exact.sum(axis=1, keepdims=True))
    assert x_of(online.smoothed()).shape == (1000, 2, size)
    with pytest.raises(ValueError, match="its history would take"):
        online.filtered(history=True)


@pytest.mark.parametrize("unknown", ["parameter", "state"])
def test_a_simulator_that_fails_matters_only_beside_the_posterior(unknown):
    def model(y):
        size = numpyro.sample("size", dist.Normal())

        def step(x, y_t):
            x = jnp.sqrt(size if unknown == "parameter" else x) ** 2
            numpyro.sample("y", dist.Uniform(x - 0.5, x + 0.5), obs=y_t)
            return x, None

        scan(step, size if unknown == "state" else 0.0, y)

    with pytest.raises(ValueError, match="presses against a region where the simulator"):
        followed(model, [0.1])
    exact = stats.norm.pdf(LINE) * (abs(LINE - 1) < 0.5)
    assert_follows(
        followed(model, [1.0]).smoothed().posterior["size"].values.T, LINE, exact[None] / exact.sum()
    )


def test_a_record_that_cannot_fit_in_memory_is_refused_before_it_starts(monkeypatch):
    monkeypatch.setattr(cgroups, "memory_left", lambda: 10**8)
    online = Assimilator(linear_gaussian.random_system(200, 1).model)
    with pytest.raises(MemoryError, match="Filtering 500 step"):
        online.extend(y=np.zeros((500, 1)))
    assert online.steps == 0
