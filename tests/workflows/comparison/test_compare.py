"""Scores against dense linear algebra, and against Gaussian conditioning on the readings that were kept."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro.contrib.control_flow import scan
from scipy import stats

import ppl_rom
from ppl_rom.models import linear_gaussian

DIMS = ("experiment", "time", "cell")


def compare(*args, **options):
    return ppl_rom.compare_roms(*args, progress=False, **options)


def noisy_paths(experiments, times, seed=0):
    rng = np.random.default_rng(seed)
    matrix = 0.9 * np.linalg.qr(np.random.default_rng(9).standard_normal((5, 5)))[0]
    states = [rng.standard_normal((experiments, 5))]
    for _ in range(times - 1):
        states.append(states[-1] @ matrix.T + 0.2 * rng.standard_normal((experiments, 5)))
    return xr.DataArray(np.stack(states, axis=1) * [5, 3, 2, 1, 0.5], dims=DIMS, name="x")


def pod(x, rank):
    modes = np.linalg.svd(np.reshape(x, (-1, x.shape[-1])), full_matrices=False)[2][:rank]
    return modes.T @ modes


def dmd(x, rank):
    before, after = x[:, :-1].reshape(-1, 5), x[:, 1:].reshape(-1, 5)
    full = np.linalg.lstsq(before, after)[0]
    return full @ pod(before @ full, rank)


def test_each_experiment_is_forecast_by_a_rom_that_lacks_its_fold():
    x = noisy_paths(6, 5)
    methods = {"basis": {"method": "pod"}, "map": {"method": "dmd", "cutoff": 0}}
    result = compare(x, methods=methods, ranks=[4, 2], folds=3, horizon=2).sel(source="posterior")

    x, squares = x.values, np.zeros((6, 2, 2))
    for number, path in enumerate(x):
        others = np.delete(x, [number // 2 * 2, number // 2 * 2 + 1], axis=0)
        for column, rank in enumerate([2, 4]):
            once = path[[0, 2]] @ (step := dmd(others, rank))
            forecast = np.stack([once, once @ step], axis=1).reshape(4, 5)
            estimates = path[1:] @ pod(others, rank), forecast
            squares[number, :, column] = [np.square(each - path[1:]).sum() for each in estimates]
    norms = np.square(x[:, 1:]).sum(axis=(1, 2))
    errors = np.sqrt(squares.sum(axis=0) / norms.sum())
    np.testing.assert_allclose(result["error"], errors, 1e-8)
    np.testing.assert_allclose(result["excess"], errors - errors.min(), atol=1e-8)
    assert result["rank"].values.tolist() == [2, 4]
    assert result.attrs == {"scored_on": "held-out trajectories", "horizon": 2}


def test_standard_errors_match_the_scatter_between_sets_of_experiments():
    training, options = noisy_paths(8, 4), {"methods": "pod", "ranks": [1, 2]}
    result = compare(training, on=noisy_paths(60, 4, seed=1), **options).squeeze()
    x = noisy_paths(60 * 500, 4, seed=2).values[:, 1:].reshape(500, -1, 5)
    norms = np.linalg.norm(x, axis=(1, 2))
    errors = np.array([np.linalg.norm(x - x @ pod(training.values, k), axis=(1, 2)) / norms for k in (1, 2)])
    np.testing.assert_allclose(result["error_se"], errors.std(axis=1), 0.3)
    np.testing.assert_allclose(result["excess_se"], [np.std(errors[0] - errors[1]), 0], 0.3)


def test_one_experiment_holds_out_its_second_half():
    x = noisy_paths(1, 41).isel(experiment=0)
    x[:21, 3:] = x[21:, :3] = 0
    result = compare(x, methods="pod", ranks=3)
    assert result["error"].item() == pytest.approx(1)


def test_the_inner_product_weighs_the_error_and_masks_are_left_out():
    x, areas = noisy_paths(4, 4), np.array([1, 4, 9, 16, 25.0])
    masked = x.pad(cell=(0, 1))
    weighted = compare(masked, ranks=2, methods="pod", inner_product=np.append(areas, 1))
    xr.testing.assert_allclose(weighted, compare(x * areas**0.5, ranks=2, methods="pod"))


def test_a_rom_that_blows_up_scores_infinity():
    growing = xr.DataArray(1e3 ** np.arange(3.0)[:, None] * [1, 2], dims=DIMS[1:])
    calm = xr.DataArray(np.ones((2, 121, 2)), dims=DIMS)
    result = compare(growing, on=calm, methods=["dmd", "pod"], ranks=1, horizon=120).squeeze()
    assert result["error"].values.tolist() == [np.inf, pytest.approx(0.1**0.5)]


def test_a_learnt_rom_gets_its_parameters_and_inputs():
    rng = np.random.default_rng(0)
    rate, push, x = rng.uniform(0.3, 0.9, 8), rng.standard_normal((8, 7)), np.ones((8, 7, 1))
    for t in range(1, 7):
        x[:, t, 0] = rate * x[:, t - 1, 0] + push[:, t]
    data = xr.Dataset({"x": (DIMS, x), "rate": (DIMS[0], rate), "push": (DIMS[:2], push)})
    methods = {"plain": {}, "driven": {"params": "rate", "inputs": "push"}}
    errors = compare(data, methods=methods, ranks=1, var_names="x", folds=2)["error"].squeeze()
    assert errors.sel(rom_method="driven") < 1e-3 < 0.5 < errors.sel(rom_method="plain")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on": "readings"}, "on must be"),
        ({"on": "observations"}, "model="),
        ({"methods": "galerkin"}, "model="),
        ({"methods": {"mine": {"rank": 3}}}, "can't set"),
        ({"sources": "prior"}, "prior_draws="),
        ({"ranks": [0.9]}, "positive integers"),
        ({"ranks": []}, "nothing to compare"),
        ({"folds": 1}, "at least 2"),
        ({"on": noisy_paths(2, 1)}, "nothing to forecast"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        compare(noisy_paths(3, 3), **options)


class Driven:
    """x' = A x + push, from a standard normal start, of which the true system uses the last three cells."""

    noise, times, size = 0.3, 6, 6

    def __init__(self, advance_first):
        rng = np.random.default_rng(0)
        self.advance_first, self.sensors = advance_first, rng.standard_normal((8, self.size))
        self.matrix = np.diag([0.95, 0.9, 0.9, 0.8, 0.8, 0.7]) + np.diag([0, 0, 0, 0.3, -0.3], 1)
        self.kick = np.eye(self.size)[-1]

    def model(self, y, push):
        def step(x, given):
            after = self.matrix @ x + given["push"] * self.kick
            seen = numpyro.deterministic("x", x) if not self.advance_first else after
            numpyro.sample("y", dist.Normal(self.sensors @ seen, self.noise).to_event(1), obs=given["y"])
            return after, after

        start = numpyro.sample("start", dist.Normal(0, 3).expand([self.size]).to_event(1))
        _, path = scan(step, start, {"y": y, "push": push})
        if self.advance_first:
            numpyro.deterministic("x", path)

    def run(self, x, push, projector=None):
        """The states that follow `x`, one for each push."""
        projector, path = np.eye(self.size) if projector is None else projector, []
        for each in np.moveaxis(push, -1, 0):
            path.append(x := (x @ projector @ self.matrix.T + each[..., None] * self.kick) @ projector)
        return np.stack(path, axis=-2)

    def states(self, start, push):
        later = self.run(start, push)
        return later if self.advance_first else np.concatenate([start[:, None], later[:, :-1]], axis=1)

    def simulate(self, experiments, seed):
        rng = np.random.default_rng(seed)
        start = rng.standard_normal((experiments, self.size)) * [0, 0, 0, 2, 3, 3]
        x = self.states(start, push := rng.standard_normal((experiments, self.times)))
        y = x @ self.sensors.T + self.noise * rng.standard_normal((experiments, self.times, 8))
        y[rng.random(y.shape) < 0.2] = np.nan
        variables = {"y": ((*DIMS[:2], "sensor"), y), "push": (DIMS[:2], push), "x": (DIMS, x)}
        return xr.Dataset(variables | {"start": (DIMS[::2], start)})

    def mean_given(self, y, push):
        """The exact posterior mean of one experiment's states."""
        forced = self.states(np.zeros((1, self.size)), push[None])[0]
        free = self.states(np.eye(self.size), np.zeros((self.size, self.times)))
        design, seen = (free @ self.sensors.T)[:, ~np.isnan(y)], (y - forced @ self.sensors.T)[~np.isnan(y)]
        start = np.linalg.solve(design @ design.T + np.eye(self.size) * (self.noise / 3) ** 2, design @ seen)
        return forced + np.tensordot(start, free, 1)


@pytest.mark.parametrize("advance_first", [False, True])
def test_readings_are_forecast_from_earlier_readings_alone_and_rank_roms_as_the_truth_does(
    advance_first, monkeypatch
):
    # The errors below have a Monte Carlo sd of 1.4% with the usual 64 starts, and so of 0.35% with these.
    monkeypatch.setattr("ppl_rom.workflows.comparison.held_out.STARTS", 1024)
    system, ranks = Driven(advance_first), [1, 2, 3]
    records, lean = system.simulate(4, seed=0), {"omit": "x"} if advance_first else {}
    idata = ppl_rom.sample(system.model, records, draws=16, prior_draws=512, progress=False, **lean)
    options = {"model": system.model, "ranks": ranks, "methods": "galerkin"}
    sources = ["posterior"] if advance_first else ["posterior", "prior"]
    result = compare(idata, sources=sources, folds=2, sampling=lean | {"draws": 256}, **options)

    y, push = records["y"].values, records["push"].values
    early = np.where(np.arange(6)[:, None] < 3, y, np.nan)
    means = np.array([system.mean_given(*each) for each in zip(early, push, strict=True)])
    starts = idata.posterior["start"].transpose("experiment", ...).values.reshape(4, -1, 6)
    draws = np.array(
        [system.states(start, np.tile(own, (64, 1))) for start, own in zip(starts, push, strict=True)]
    )
    pushes = push[:, 3:] if advance_first else push[:, 2:5]

    def error(states):
        return np.sqrt(np.nansum((states @ system.sensors.T - y[:, 3:]) ** 2) / np.nansum(y[:, 3:] ** 2))

    def galerkin(rank):
        halves = ((slice(2), slice(2, 4)), (slice(2, 4), slice(2)))
        return np.vstack([system.run(means[a, 2], pushes[a], pod(draws[b], rank)) for a, b in halves])

    exact = [error(galerkin(rank)) for rank in ranks]
    np.testing.assert_allclose(result["error"].sel(source="posterior", rom_method="galerkin"), exact, 0.02)
    assert result["program_error"].item() == pytest.approx(error(means[:, 3:]), rel=0.02)
    seen_already = np.array([system.mean_given(*each) for each in zip(y, push, strict=True)])
    assert error(seen_already[:, 3:]) < 0.95 * result["program_error"]

    if not advance_first:
        truth = compare(idata, on=system.simulate(30, seed=1), sources=sources, **options)
        assert stats.spearmanr(result["error"].values.ravel(), truth["error"].values.ravel())[0] > 0.9
        assert result["error"].argmin(...) == truth["error"].argmin(...)


def test_one_noisy_record_is_scored_in_gaps_of_its_second_half():
    system = linear_gaussian.random_system(2, 3, process_noise=0.6, noise=0.2)
    records = system.simulate(length=21).isel(experiment=0)
    posterior = records[["x0", "x"]].expand_dims(["chain", "draw"])  # only its labels are used
    idata = xr.DataTree.from_dict({"posterior": posterior, "observed_data": records[["y"]]})
    options = {"methods": {"map": {"method": "dmd", "cutoff": 0}}, "sampling": {"method": "transport"}}
    result = compare(idata, model=system.model, ranks=2, horizon=2, **options)

    y, hidden = records["y"].values, [11, 12, 15, 16, 19, 20]
    kept = y.copy()
    kept[hidden] = np.nan
    exact = system.kalman(kept).smoothed_mean

    def error(states):
        return np.sqrt(np.nansum((states @ system.sensors.T - y[hidden]) ** 2) / np.nansum(y[hidden] ** 2))

    step = np.linalg.lstsq(exact[:10], exact[1:11])[0]
    once = exact[[10, 14, 18]] @ step
    assert result["program_error"].item() == pytest.approx(error(exact[hidden]), rel=0.1)
    assert result["error"].item() == pytest.approx(
        error(np.hstack([once, once @ step]).reshape(6, 2)), rel=0.1
    )
    assert error(system.kalman(y).smoothed_mean[hidden]) < 0.6 * result["program_error"]


@pytest.mark.parametrize(
    ("observe", "message"),
    [
        (lambda x, y: numpyro.sample("y", dist.Normal(0, jnp.exp(x)), obs=y), "don't depend on"),
        (lambda x, y: numpyro.sample("log_y", dist.Normal(x), obs=jnp.log(y)), "as it is"),
    ],
)
def test_readings_that_cannot_score_a_forecast_are_refused(observe, message):
    def model(y):
        def step(x, y_t):
            observe(numpyro.deterministic("x", x), y_t)
            return x / 2, None

        scan(step, numpyro.sample("start", dist.Normal()), y)

    start = xr.DataArray([[1.0, 2.0]], dims=("chain", "draw"))
    draws = xr.Dataset({"start": start, "x": start * xr.DataArray(0.5 ** np.arange(4), dims="time")})
    idata = xr.DataTree.from_dict(
        {"posterior": draws, "observed_data": xr.Dataset({"y": ("time", np.ones(4))})}
    )
    with pytest.raises(ValueError, match=message):
        compare(idata, model=model)


def test_a_full_rank_rom_of_an_awkward_program_scores_as_the_program_does():
    """Two variables, a mask, a counter, a shared bias, whole-number counts, and records of unequal length."""

    def model(level, count):
        bias = numpyro.sample("bias", dist.Normal(0, 0.5))
        start = numpyro.sample("start", dist.Normal().expand([2]).to_event(1))

        def step(carry, readings):
            u, v, t = carry
            u, v = u.at[:2].multiply(0.9) + 0.2 * v, 0.8 * v - 0.1 * u[0]
            numpyro.deterministic("u", jnp.where(np.arange(3) < 2, u, jnp.nan))
            numpyro.deterministic("v", v)
            with numpyro.handlers.mask(mask=readings[0] > -99):
                numpyro.sample("level", dist.Normal(u[0] + bias + 0.1 * t, 0.1), obs=readings[0])
            numpyro.sample("count", dist.Poisson(jnp.exp(3 + 0.3 * v)), obs=readings[1])
            return (u.at[2].set(0), v, t + 1), None

        scan(step, (jnp.array([start[0], 1, 0]), start[1], 0), (level, count))

    records = []
    for seed, length in enumerate([8, 8, 6]):
        program = numpyro.handlers.seed(numpyro.handlers.condition(model, {"bias": 0.4}), seed)
        made = numpyro.handlers.trace(program).get_trace(np.zeros(length), np.zeros(length, int))
        level, count = (
            np.array(made[name]["fn"].sample(jax.random.key(seed))) for name in ("level", "count")
        )
        records.append({"level": np.where(np.arange(length) == length - 2, -999, level), "count": count})
    idata = ppl_rom.sample(model, records, shared="bias", draws=16, progress=False)
    result = compare(idata, model=model, methods={"map": {"method": "dmd", "cutoff": 0}}, ranks=3, folds=2)
    assert result["error"].item() == pytest.approx(result["program_error"].item(), rel=1e-3)
    assert result["program_error"] < 0.4


def test_true_trajectories_must_have_the_draws_time_step():
    paths = noisy_paths(6, 9).assign_coords(time=0.1 * np.arange(9))
    with pytest.raises(ValueError, match="not the draws' time step"):
        compare(paths, ranks=2, on=paths[:, ::2])
    later, bare = paths.assign_coords(time=paths.time + 5), paths.drop_vars("time")
    xr.testing.assert_allclose(compare(paths, ranks=2, on=later), compare(paths, ranks=2, on=bare))


def test_each_experiment_with_times_of_its_own_must_have_that_step_too():
    paths = noisy_paths(4, 9)

    def runs(*steps):
        clocks = [100 * at + step * np.arange(9) for at, step in enumerate(steps)]
        return [path.assign_coords(time=clock) for path, clock in zip(paths, clocks, strict=True)]

    expected = compare(paths, ranks=2, on=paths)
    for draws in (paths.assign_coords(time=0.5 * np.arange(9)), runs(0.5, 0.5, 0.5, 0.5)):
        xr.testing.assert_allclose(compare(draws, ranks=2, on=runs(0.5, 0.5, 0.5, 0.5)), expected)
        for wrong in (runs(1, 1, 1, 1), runs(0.5, 0.5, 0.5, 1)):
            with pytest.raises(ValueError, match="not the draws' time step"):
                compare(draws, ranks=2, on=wrong)


def test_a_list_of_true_arrays_needs_no_name():
    paths = noisy_paths(4, 9).rename("height")
    listed = compare(paths, ranks=2, on=list(paths.rename(None)))
    xr.testing.assert_allclose(listed, compare(paths, ranks=2, on=paths))


def test_gaps_in_another_variable_leave_the_state_whole():
    paths = noisy_paths(4, 9)
    other = paths.rename(cell="probe").expand_dims(depth=2, axis=-1)
    data = xr.Dataset({"x": paths, "other": other.where(paths.time < 5 + paths.experiment)})
    xr.testing.assert_allclose(compare(data, ranks=2, var_names="x"), compare(paths, ranks=2))
    xr.testing.assert_allclose(compare(paths, ranks=2, on=data), compare(paths, ranks=2, on=paths))


def test_a_fold_is_the_same_experiments_in_every_group():
    paths = noisy_paths(6, 9).assign_coords(experiment=list("abcdef"))
    lengths = paths.experiment.copy(data=[9, 8, 7, 9, 6, 5]).to_dataset(name="n_steps")
    chosen = {"experiment": list("fdba")}

    def scores(constants):
        groups = {"posterior": paths.sel(chosen).to_dataset(), "constant_data": constants}
        return compare(xr.DataTree.from_dict(groups), ranks=2, folds=2)

    xr.testing.assert_allclose(scores(lengths), scores(lengths.sel(chosen)))


def test_an_input_with_no_first_value_drives_the_step_to_its_time():
    push = xr.DataArray(np.random.default_rng(0).normal(size=(6, 9)), dims=DIMS[:2])
    truth = xr.Dataset({"x": push.cumsum("time").expand_dims(cell=1, axis=-1), "push": push})
    draws, driven = truth.assign(push=push.where(push.time > 0)), {"driven": {"inputs": "push"}}
    assert compare(draws, on=truth, var_names="x", ranks=1, methods=driven)["error"].item() < 1e-5


def test_a_list_of_unlabelled_true_runs_takes_the_draws_step():
    paths = noisy_paths(4, 9).drop_vars("time", errors="ignore")
    draws = paths.assign_coords(time=0.1 * np.arange(9))
    xr.testing.assert_allclose(compare(draws, ranks=2, on=list(paths)), compare(draws, ranks=2, on=draws))
