import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpyro.contrib.control_flow import scan
from scipy import optimize, stats
from tqdm import tqdm

import ppl_rom
from ppl_rom.program.flat import Program
from ppl_rom.workflows.prior_learning.em import _take_rounds
from ppl_rom.workflows.prior_learning.joint import with_params
from ppl_rom.workflows.prior_learning.reweighting import Ascent, PooledRuns

POSITIVE = dist.constraints.positive
COUNT, NOISE, GUESS = 15, 0.5, 10.0


def hierarchy(y):
    centre = numpyro.param("centre", 0.0)
    scales = numpyro.param("scales", np.full(3, GUESS), constraint=POSITIVE)
    x = numpyro.sample("x", dist.Normal(centre * np.array([1.0, 0, 0]), scales))
    numpyro.sample("y", dist.Normal(x, NOISE), obs=y)


def readings():
    """Of a direction with spread, one with none, and one that no sensor sees."""
    rng = np.random.default_rng(0)
    y = rng.normal([4, 0, 0], [1.0, 0, 1], (COUNT, 3)) + NOISE * rng.standard_normal((COUNT, 3))
    y[:, 1] *= 0.9 * NOISE / np.sqrt(np.mean(y[:, 1] ** 2))  # so its likeliest scale is exactly zero
    y[:, 2] = np.nan
    return xr.Dataset({"y": (("experiment", "direction"), y)})


def exact_fit(y):
    centre = np.array([y[:, 0].mean(), 0])
    return centre, np.sqrt(np.maximum(np.mean((y[:, :2] - centre) ** 2, axis=0) - NOISE**2, 0))


def exact_evidence(y, centre, scales):
    return stats.norm.logpdf(y[:, :2], centre, np.hypot(scales, NOISE)).sum()


def test_gaussian_hierarchy_reaches_type_ii_maximum_likelihood(x64, monkeypatch):
    y, scores, follow = readings().y.values, [], Ascent.follow

    def follow_and_score(fit, *args):
        follow(fit, *args)
        scores.append(exact_evidence(y[~fit.training], [fit.u[0], 0], np.exp(fit.u[1:3])))

    monkeypatch.setattr(Ascent, "follow", follow_and_score)
    learnt = ppl_rom.learn_prior(hierarchy, readings(), anchor=0, progress=False)
    centre, scales = exact_fit(y)
    assert learnt.params["centre"] == pytest.approx(centre[0], abs=0.04)  # its standard error is 0.3
    assert learnt.params["scales"][0] == pytest.approx(scales[0], rel=0.04)
    assert learnt.params["scales"][1] < 0.35 * NOISE

    held_out = np.reshape(scores, (-1, 5)).sum(axis=1) - exact_evidence(y, 0, GUESS)
    np.testing.assert_allclose(learnt.history.total_gain[1:], held_out, atol=0.7)
    in_sample = exact_evidence(y, centre, scales) - exact_evidence(y, 0, GUESS)
    assert in_sample > held_out.max() + 1.5  # so scoring on the training experiments would fail above
    assert not learnt.history.sampled.all()


def test_unseen_direction_keeps_its_scale():
    learnt = ppl_rom.learn_prior(hierarchy, readings(), progress=False)
    seen, empty, unseen = learnt.params["scales"]
    assert seen == pytest.approx(exact_fit(readings().y.values)[1][0], rel=0.1)
    assert empty < 0.6 * NOISE
    assert unseen == pytest.approx(GUESS, rel=0.3)

    fresh = learnt.draw(6000).prior.x
    np.testing.assert_allclose(fresh.std(["chain", "draw", "experiment"]), learnt.params["scales"], rtol=0.04)


def test_a_prior_that_is_already_right_is_kept():
    right = with_params(hierarchy, {"centre": np.array(4.0), "scales": np.array([1.0, 0.01, 1.0])})
    learnt = ppl_rom.learn_prior(right, readings(), params="centre", draws=64, progress=False)
    assert learnt.history.kept[0]
    assert learnt.params == {"centre": 4}


def test_gamma_poisson_matches_the_negative_binomial_fit(x64):
    def model(y):
        shape = numpyro.param("shape", 8.0, constraint=POSITIVE)
        mean = numpyro.param("mean", 1.0, constraint=POSITIVE)
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(shape, shape / mean))), obs=y)

    def loss(logs):
        shape, mean = np.exp(logs)
        return -stats.nbinom.logpmf(y, shape, shape / (shape + mean)).sum()

    y = np.array([0, 1, 1, 2, 3, 3, 4, 5, 7, 9, 12, 21.0])
    best = optimize.minimize(loss, np.zeros(2))
    learnt = ppl_rom.learn_prior(model, {"y": y}, dims={"y": ["experiment"]}, anchor=0, progress=False)
    assert loss(np.log([learnt.params["shape"], learnt.params["mean"]])) < best.fun + 0.05


def decay(y, gain=1.0):
    noise = numpyro.param("noise", 3.0, constraint=POSITIVE)
    spread = numpyro.param("spread", 0.5, constraint=POSITIVE)

    def step(x, y_t):
        numpyro.deterministic("x", x)
        numpyro.sample("y", dist.Normal(gain * x, noise), obs=y_t)
        return 0.8 * x, None

    scan(step, numpyro.sample("start", dist.Normal(0, spread)), y)


def test_sensor_noise_is_learnt_from_gappy_records_of_unequal_length(x64):
    def loss(logs):
        noise, spread = np.exp(logs)
        shapes = [(0.8 ** np.arange(len(y)))[~np.isnan(y)] for y in series]
        covariances = [spread**2 * np.outer(h, h) + noise**2 * np.eye(len(h)) for h in shapes]
        pairs = zip(series, covariances, strict=True)
        return -sum(stats.multivariate_normal.logpdf(y[~np.isnan(y)], cov=cov) for y, cov in pairs)

    rng = np.random.default_rng(1)
    series = [rng.normal(0, 4) * 0.8 ** np.arange(n) + rng.normal(0, 0.3, n) for n in (6, 9, 9, 6, 9, 6)]
    series[1][2] = np.nan
    records = [xr.Dataset({"y": ("time", y)}, {"time": 10 + np.arange(len(y)) / 2}) for y in series]
    learnt = ppl_rom.learn_prior(decay, records, anchor=0, progress=False)
    found = np.log([learnt.params["noise"], learnt.params["spread"]])
    assert loss(found) < optimize.minimize(loss, np.zeros(2)).fun + 0.3

    fresh = learnt.draw(60, steps=14)
    np.testing.assert_allclose(fresh.prior.time, 10 + np.arange(14) / 2)
    assert fresh.prior.x.notnull().all()
    rom = ppl_rom.build_rom(fresh, source="prior")
    np.testing.assert_allclose(rom.eigenvalues, 0.8)


def test_a_factor_on_error_bars_is_learnt_though_a_gaps_bar_is_nan():
    def model(y, bars):
        factor = numpyro.param("factor", 5.0, constraint=POSITIVE)
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal()), factor * bars), obs=y)

    def loss(factor):
        rows = [row[~np.isnan(row)] for row in y]
        return -sum(stats.multivariate_normal.logpdf(r, cov=1 + factor**2 * np.eye(len(r))) for r in rows)

    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(size=(6, 1)), 0.5, (6, 8))
    y[0, 1] = np.nan
    dims = {name: ["experiment", "sensor"] for name in ("y", "bars")}
    learnt = ppl_rom.learn_prior(model, {"y": y, "bars": 1 + 0 * y}, dims=dims, anchor=0, progress=False)
    best = optimize.minimize_scalar(loss, bounds=(0.1, 5)).x
    assert learnt.params["factor"] == pytest.approx(best, rel=0.03)  # its standard error is 11%


def test_process_noise_and_memory_match_the_dense_evidence():
    def model(y):
        memory, noise = numpyro.param("memory", 0.3), numpyro.param("noise", 2.0, constraint=POSITIVE)

        def step(x, y_t):
            x = numpyro.sample("x", dist.Normal(memory * x, noise))
            numpyro.sample("y", dist.Normal(x, NOISE), obs=y_t)
            return x, None

        scan(step, 0.0, y)

    def covariance(length, memory, noise):
        response = noise * np.tril(memory ** abs(np.arange(length)[:, None] - np.arange(length)))
        return response @ response.T + NOISE**2 * np.eye(length)

    def loss(values):
        return -sum(stats.multivariate_normal.logpdf(y, cov=covariance(len(y), *values)) for y in series)

    rng = np.random.default_rng(0)
    series = [rng.multivariate_normal(np.zeros(n), covariance(n, 0.8, 0.6)) for n in (20, 14, 20, 14, 20)]
    records = [xr.Dataset({"y": ("time", y)}) for y in series]
    learnt = ppl_rom.learn_prior(model, records, anchor=0, progress=False)
    best = optimize.minimize(loss, [0.5, 1], bounds=[(0, 1), (0.1, 3)])
    assert loss([learnt.params["memory"], learnt.params["noise"]]) < best.fun + 0.2


def test_new_values_compile_nothing():
    def fingerprint(centre):
        values = {"centre": np.array(centre, np.float32), "scales": np.full(3, centre, np.float32)}
        return Program(with_params(hierarchy, values), {}, {"y": np.zeros(3, np.float32)}).graph.key

    assert fingerprint(1.0) == fingerprint(2.0)


class NormalScale:
    """The log joint density of x ~ N(0, exp u), with no data, so that the evidence is 1 at every u."""

    def prepare(self, draws):
        return draws

    def __call__(self, u, draws):
        return stats.norm.logpdf(draws, 0, np.exp(u))


@given(st.floats(-1, 1), st.floats(-2, 2))
def test_bridging_corrects_a_samplers_evidence(u, error):
    pool, rng = PooledRuns(NormalScale()), np.random.default_rng(0)
    pool.add(0.0, rng.normal(0, 1, (2, 2000)), np.zeros(2))
    pool.add(u, rng.normal(0, np.exp(u), (2, 2000)), np.array([error, np.nan]))
    np.testing.assert_allclose(pool.log_evidence(u), pool.log_evidence(0.0), atol=0.08)


def test_a_draw_with_no_density_has_no_weight():
    pool, draws = PooledRuns(NormalScale()), np.random.default_rng(0).normal(size=(2, 2000))
    draws[0, 0] = np.inf
    pool.add(0.0, draws, np.zeros(2))
    np.testing.assert_allclose(pool.log_evidence(-0.2), 0, atol=0.02)


class LongSeries:
    """The log joint density of 1,000 values x ~ N(0, exp u), from each draw's Σx²."""

    def prepare(self, squares):
        return squares

    def __call__(self, u, squares):
        return -1000 * u - squares * np.exp(-2 * u) / 2

    def gradient(self, u, squares, weights):
        return np.atleast_1d(np.sum(weights * (squares * np.exp(-2 * u) - 1000)))


def test_a_first_run_with_no_evidence_leaves_later_ones_on_its_scale():
    """The last run overlaps no other, so only the samplers' figures can place it."""
    rng, pool = np.random.default_rng(0), PooledRuns(LongSeries())
    for u, log_evidence in [(0.0, np.nan), (0.01, -300), (1.0, -300)]:
        pool.add(u, np.exp(2 * u) * rng.chisquare(1000, (2, 400)), np.full(2, log_evidence))
    np.testing.assert_allclose(pool.log_evidence(1.0), pool.log_evidence(0.0), atol=0.1)


def test_steps_are_stretched_where_ess_keeps_them_short():
    """With noise of sd 1 on a signal of sd 0.5, plain EM needs about 40 rounds to come this close."""
    rng, pool = np.random.default_rng(0), PooledRuns(LongSeries())
    y = rng.normal(0, np.hypot(1, 0.5), (6, 1000))

    def sample_at(u):
        share = 1 / (1 + np.exp(-2 * u))
        squares = share * rng.noncentral_chisquare(1000, share * (y**2).sum(1, keepdims=True), (6, 400))
        pool.add(u, squares, stats.norm.logpdf(y, 0, np.hypot(1, np.exp(u))).sum(axis=1))

    sample_at(np.log([3.0]))
    best, history = _take_rounds(pool, sample_at, np.log([3.0]), 1.0, 20, tqdm(disable=True))
    assert np.exp(best) == pytest.approx(np.sqrt(np.mean(y**2) - 1), abs=0.03)  # its standard error is 0.023
    assert len(history) < 14


def bounded(y):
    bound = numpyro.param("bound", 5.0, constraint=POSITIVE)
    numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Uniform(-bound, bound))), obs=y)


def stretched(y):
    stretch = dist.transforms.AffineTransform(0, numpyro.param("bound", 5.0, constraint=POSITIVE))
    x = numpyro.sample("x", dist.TransformedDistribution(dist.Uniform(-1, 1), stretch))
    numpyro.sample("y", dist.Normal(x), obs=y)


def plain(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal())), obs=y)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (bounded, {}, "support of 'x' depends on"),
        (stretched, {}, "support of 'x' depends on"),
        (plain, {}, "no numpyro.param sites"),
        (lambda y: (numpyro.param("idle", 1.0), plain(y)), {}, "No density depends on"),
        (lambda y: (numpyro.param("p", 0.0, constraint=POSITIVE), plain(y)), {}, "strictly inside"),
        (hierarchy, {"params": ["scale"]}, "param sites are"),
        (hierarchy, {"shared": "x"}, "can't take shared="),
        (hierarchy, {"anchor": -1}, "anchor="),
        (hierarchy, {"rounds": 0}, "rounds="),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(ValueError, match=message):
        ppl_rom.learn_prior(model, readings(), **options)


def test_one_experiment_is_refused():
    with pytest.raises(ValueError, match="two or more experiments"):
        ppl_rom.learn_prior(hierarchy, readings().isel(experiment=0))
