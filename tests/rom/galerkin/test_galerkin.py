"""Galerkin models of small programs, against the projected step written out in NumPy."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive

import ppl_rom
from ppl_rom import build_rom, load_rom
from ppl_rom.results.read import open_groups
from ppl_rom.rom.assess import Assessment
from ppl_rom.rom.galerkin.projection import Projection, Projector
from ppl_rom.rom.pod import resolve_rank
from ppl_rom.rom.subspace.snapshots import mean_trajectories
from ppl_rom.rom.subspace.subspace import span

CELLS, TIMES, DRAWS = 7, 5, 12
SITES = ["a", "nu", "sigma", "eps", "x", "u", "v", "reading"]
MIXING = np.random.default_rng(0).standard_normal((CELLS, CELLS)) / 3
PUSH = np.arange(CELLS) / CELLS
Y = np.random.default_rng(1).standard_normal(TIMES)
FORCING = np.random.default_rng(2).standard_normal(TIMES)


def advance(x, nu, force=0.0):
    """With copies, since JAX remembers the precision at which it last saw a NumPy array."""
    return nu * x @ MIXING.copy() + 0.1 * x * x[..., ::-1] + force * PUSH.copy()


def start():
    x0 = numpyro.sample("a", dist.Normal(jnp.zeros(CELLS), 1).to_event(1))
    return x0, numpyro.sample("nu", dist.Uniform(0.5, 1))


def observe(x, y_t):
    numpyro.sample("y", dist.Normal(x[0], numpyro.deterministic("reading", x[1]) ** 2 + 1), obs=y_t)


def before(y, forcing):
    x0, nu = start()

    def step(x, given):
        observe(numpyro.deterministic("x", x), given[0])
        return advance(x, nu, given[1]), None

    scan(step, x0, (y, forcing))


def after(y, forcing):
    x0, nu = start()

    def step(x, given):
        x = numpyro.deterministic("x", advance(x, nu, given["forcing"]))
        observe(x, given["y"])
        return x, None

    scan(step, x0, {"y": y, "forcing": forcing})


def centred(y, forcing):
    x0, nu = start()
    sigma = numpyro.sample("sigma", dist.HalfCauchy(0.01))

    def step(x, given):
        x = numpyro.sample("x", dist.Normal(advance(x, nu, given[1]), sigma).to_event(1))
        observe(x, given[0])
        return x, None

    scan(step, x0, (y, forcing))


def non_centred(y, forcing):
    x0, nu = start()
    sigma = numpyro.sample("sigma", dist.HalfCauchy(0.01))

    def step(x, given):
        eps = numpyro.sample("eps", dist.Normal(jnp.zeros(CELLS), 1).to_event(1))
        x = numpyro.deterministic("x", advance(x, nu, given[1]) + sigma * eps)
        observe(x, given[0])
        return x, None

    scan(step, x0, (y, forcing))


def noise_drawn_first(y, forcing):
    x0, nu = start()
    sigma = numpyro.sample("sigma", dist.HalfCauchy(0.01))
    eps = numpyro.sample("eps", dist.Normal(jnp.zeros((TIMES, CELLS)), 1).to_event(2))

    def step(x, given):
        x = numpyro.deterministic("x", advance(x, nu, given[1]) + sigma * given[2])
        observe(x, given[0])
        return x, None

    scan(step, x0, (y, forcing, eps))


def whole_path(y, forcing):
    x0, nu = start()

    def step(carry, given):
        x = advance(carry[0], carry[1], given[1])
        observe(x, given[0])
        return (x, carry[1]), x

    numpyro.deterministic("x", jnp.vstack([x0, scan(step, (x0, nu), (np.asarray(y), forcing))[1]]))


def prior_results(model, **arguments):
    """Prior draws, laid out as NumPyro's own results are in ArviZ."""
    draws = jax.jit(lambda key: Predictive(model, num_samples=DRAWS, return_sites=SITES)(key, **arguments))
    variables = {}
    for name, values in jax.device_get(draws(jax.random.key(0))).items():
        time = {TIMES: ["time"], TIMES + 1: ["path_time"]}.get(values.shape[1], []) if values.ndim > 2 else []
        time = ["time"] if name == "reading" else time
        inner = [f"{name}_{axis}" for axis in range(values.ndim - 1 - len(time))]
        variables[name] = (["chain", "draw", *time, *inner], values[None])
    data = {name: xr.DataArray(value).rename(name) for name, value in arguments.items()}
    groups = {"posterior": variables, "observed_data": {"y": data.pop("y")}, "constant_data": data}
    return xr.DataTree.from_dict({name: xr.Dataset(group) for name, group in groups.items()})


def projected_rollout(rom, x, nu, forces):
    projector, path = rom.basis.values.T @ rom.basis.values, []
    for force in forces:
        x = advance(x @ projector, nu[:, None], force) @ projector
        path.append(x)
    return np.stack(path, axis=1)


@pytest.mark.parametrize("model", [before, after, centred, non_centred, noise_drawn_first, whole_path])
def test_every_way_to_write_the_step_gives_the_projected_dynamics(model, tmp_path):
    idata = prior_results(model, y=Y, forcing=FORCING)
    built = build_rom(idata, model=model, rank=4)
    built.save(tmp_path / "rom.nc")
    rom = load_rom(tmp_path / "rom.nc", model)

    x, nu = idata["posterior"]["x"].values[0], idata["posterior"]["nu"].values[0]
    forces = FORCING[:-1] if model is before else FORCING[1 - x.shape[1] :]
    expected = projected_rollout(rom, x[:, 0], nu, forces)
    assert_allclose(rom.predict(x[:, 0], len(forces), params={"nu": nu}, inputs=forces), expected, atol=1e-5)
    gaps = np.concatenate([(x - rom.project(x).values)[:, :1], x[:, 1:] - expected], axis=1)
    assert_allclose(rom.summary()["rollout_error"], np.linalg.norm(gaps) / np.linalg.norm(x), rtol=1e-4)
    assert Y.tobytes() not in (tmp_path / "rom.nc").read_bytes()


@pytest.fixture(scope="module")
def forced():
    idata = prior_results(before, y=Y, forcing=FORCING)
    return idata["posterior"].to_dataset(), build_rom(idata, model=before, rank=4)


def test_step_runs_under_jit_vmap_and_grad(precision):
    idata = prior_results(before, y=Y.copy(), forcing=FORCING.copy())
    draws, rom = idata["posterior"], build_rom(idata, model=before, rank=4)
    x, nu = draws.x.values[0, :, 0], draws.nu.values[0].astype(float)
    z, modes = rom.encode(x), rom.basis.values
    stepped = jax.jit(jax.vmap(lambda z, nu: rom.step(z, {"nu": nu}, 0.7)))(z, nu)
    tolerance = 1e-5 if precision == "float32" else 1e-12
    assert_allclose(stepped @ modes, projected_rollout(rom, x, nu, [0.7])[:, 0], atol=tolerance)
    slope = jax.jit(jax.grad(lambda nu: rom.step(z, {"nu": nu}, 0.7).sum()))(0.8)
    assert_allclose(slope, (z @ modes @ MIXING @ modes.T).sum(), atol=10 * tolerance)


def test_params_go_by_label_and_inputs_by_name_or_position(forced):
    draws, rom = forced
    draws, rom = draws.assign_coords(draw=np.arange(DRAWS)), rom.truncate(2)
    expected = projected_rollout(rom, draws.x.values[0, :, 0], draws.nu.values[0], FORCING[:2])
    for inputs in ({"forcing": FORCING[:2]}, (None, FORCING[:2]), np.tile(FORCING[:2], (DRAWS, 1))):
        predicted = rom.predict(draws.x.isel(time=0), 2, params=draws.sortby(-draws.draw), inputs=inputs)
        assert_allclose(predicted[0], expected, atol=1e-5)


def test_missing_and_misshapen_params_and_inputs_are_named(forced):
    x, rom, good = np.ones(CELLS), forced[1], {"params": {"nu": 1}, "inputs": np.ones(3)}
    for message, change in {
        r"depends on \['nu'\]": {"params": {"a": x}},
        r"can't set \['mu'\]": {"params": {"nu": 1, "mu": 1}},
        r"'nu' has shape \(2,\)": {"params": {"nu": [1, 2]}},
        "depends on the inputs {'forcing'": {"inputs": None},
        r"needs \(3,\) \(one for each step\)": {"inputs": np.ones(4)},
    }.items():
        with pytest.raises(ValueError, match=message):
            rom.predict(x, 3, **good | change)


def test_a_file_refuses_another_program(forced, tmp_path, monkeypatch):
    forced[1].save(path := tmp_path / "rom.nc")
    monkeypatch.setitem(globals(), "MIXING", 1.1 * MIXING)
    with pytest.raises(ValueError, match="not the program"):
        load_rom(path, before)


def test_format_1_still_opens():
    rom = load_rom(Path(__file__).parents[2] / "files" / "galerkin_format_1.nc", before)
    expected = projected_rollout(rom, PUSH[None], np.array([0.8]), FORCING)
    assert_allclose(rom.predict(PUSH, TIMES, params={"nu": 0.8}, inputs=FORCING), expected[0], atol=1e-5)


def without(idata, *sites):
    idata = idata.copy()
    idata["posterior"] = idata["posterior"].to_dataset().drop_vars(sites)
    return idata


def test_draws_need_only_the_sites_that_the_step_uses():
    idata = prior_results(centred, y=Y, forcing=FORCING)
    rom, draws = build_rom(without(idata, "a", "sigma"), model=centred, rank=4), idata["posterior"]
    x, nu = draws.x.values[0, :, 0], draws.nu.values[0]
    expected = projected_rollout(rom, x, nu, FORCING[1:])
    assert_allclose(rom.predict(x, TIMES - 1, params={"nu": nu}, inputs=FORCING[1:]), expected, atol=1e-5)
    with pytest.raises(ValueError, match=r"lack its sites \['nu'\]"):
        build_rom(without(idata, "a", "nu"), model=centred, rank=4)


def oscillator(y, dt, record=("u", "v")):
    """A dict carry with a clock and a running total; the record of u has land where the carry has ones."""
    x0, nu = start()
    sea = np.arange(3) > 0

    def step(carry, y_t):
        u, v, t = carry["u"], carry["v"], carry["t"]
        for name in record:
            numpyro.deterministic(name, jnp.where(sea, u, jnp.nan) if name == "u" else v)
        observe(u, y_t)
        u, v = jnp.where(sea, u + dt * v, 1), v - dt * nu * u.sum() + jnp.sin(t)
        return {"u": u, "v": v, "t": t + 1, "total": carry["total"] + u.sum()}, None

    scan(step, {"u": jnp.where(sea, x0[:3], 1), "v": x0[3:6], "t": 0, "total": 0.0}, y)


def test_a_dict_carry_with_a_clock_a_mask_and_a_constant():
    idata = without(prior_results(oscillator, y=Y, dt=np.array(0.3)), "a")  # so u and v must be told apart
    rom, draws = build_rom(idata, model=oscillator, rank=5), idata["posterior"].to_dataset()
    assert rom.summary()["rollout_error"] < 1e-5
    predicted = rom.predict(draws.isel(time=1), 3, params=draws, inputs={"t": np.arange(1, 4)})
    xr.testing.assert_allclose(predicted, draws[["u", "v"]].isel(time=slice(2, None)), atol=1e-5)
    frozen = rom.predict(draws.isel(time=1), 1, params={"nu": 1, "dt": 0}, inputs=[0])
    assert_allclose(frozen.v[:, :, 0], draws.v[:, :, 1], atol=1e-5)


def test_variables_that_are_not_the_carry_are_refused_with_both_names():
    idata = prior_results(oscillator, y=Y, dt=np.array(0.3))
    with pytest.raises(ValueError, match=r"'reading': \(\).*'u': \(3,\).*\['reading'\] equal none"):
        build_rom(idata, model=oscillator, var_names="reading")
    with pytest.raises(ValueError, match=r"also depends on \['v'\]"):
        build_rom(idata, model=oscillator, var_names="u")
    with pytest.raises(ValueError, match="the program that was sampled"):
        build_rom(idata, model=lambda y, dt: oscillator(y, 2 * dt))
    with pytest.raises(ValueError, match=r"functools\.partial"):
        build_rom(idata, model=before)
    with pytest.raises(ValueError, match="has none"):
        build_rom(idata, model=lambda y, dt: start())


def decay(y, rate, gain):
    with numpyro.handlers.scope(prefix="start"):
        x0 = numpyro.sample("x0", dist.Normal(jnp.zeros(2), 1).to_event(1))

    def step(x, y_t):
        numpyro.sample("y", dist.Normal(numpyro.deterministic("x", x), 0.1).to_event(1), obs=y_t)
        return gain * rate * x, None

    scan(step, x0, y)


@pytest.mark.parametrize("source", ["posterior", "mean"])
def test_sampled_experiments_of_unequal_length_keep_their_own_constants(sampled, source):
    rom = build_rom(sampled, model=decay, source=source, rank=2)
    assert rom.summary()["rollout_error"] < 1e-5
    assert list(rom.summary().by_experiment) == ["weight_ess", "reliable", "ess", "kl", "kl_se"]
    assert_allclose(rom.predict([1, 2], 1, params={"rate": 0.5}), [[0.45, 0.9]], rtol=1e-5)
    with pytest.raises(ValueError, match=r"depends on \['rate'\]"):
        rom.predict([1, 2], 1)


def test_projecting_on_the_means_leaves_the_forcing_of_the_draws_alone(sampled):
    with open_groups(sampled) as groups:
        projection = Projection(decay, groups, "posterior", None, None)
    means = mean_trajectories(projection.draws, None)
    subspace, _ = resolve_rank(span(means, False, None, None, None), 2)
    projector, assessment = Projector(projection, subspace.snapshots), Assessment(subspace, np.eye(2))
    projector.project(assessment.basis, assessment)
    first_two = np.arange(2)
    assert projector.forcing(first_two).params["rate"].tolist() == [1, 0.5]
    assert projection.forcing(first_two).params["rate"].tolist() == [1, 1]


@pytest.fixture(scope="module")
def sampled():
    records = [
        {"y": np.outer((0.9 * rate) ** np.arange(length), x0), "rate": np.array(rate), "gain": 0.9}
        for rate, length, x0 in [(1.0, 4, [1, -1]), (0.5, 6, [1, 2])]
    ]
    return ppl_rom.sample(decay, records, draws=50, chains=2, progress=False)


@pytest.mark.parametrize("source", ["posterior", "mean"])
def test_a_shared_parameter_and_a_float_for_each_experiment(source):
    def model(y, rate):
        decay(y, rate, numpyro.sample("gain", dist.Normal(0.8, 0.1)))

    records = [{"y": np.outer((0.9 * rate) ** np.arange(4), [1, rate]), "rate": rate} for rate in (1.0, 0.5)]
    idata = ppl_rom.sample(model, records, shared="gain", draws=50, chains=2, progress=False)
    rom, draws = build_rom(idata, model=model, source=source, rank=2), idata["posterior"]
    assert rom.summary()["rollout_error"] < (1e-5 if source == "posterior" else 0.01)
    predicted = rom.predict(draws.x.isel(time=0), 3, params={"gain": draws.gain, "rate": [1.0, 0.5]})
    assert_allclose(predicted, draws.x[:, :, :, 1:], atol=1e-5)


def test_a_counter_may_not_index_past_the_end():
    def model(y, forcing):
        x0, nu = start()

        def step(carry, _):
            observe(numpyro.deterministic("x", carry["x"]), y[carry["t"] + 2])
            return {"x": advance(carry["x"], nu, forcing[carry["t"]]), "t": carry["t"] + 1}, None

        scan(step, {"x": x0, "t": 0}, None, length=TIMES)

    rom = build_rom(prior_results(model, y=jnp.array(Y), forcing=jnp.array(FORCING)), model=model, rank=4)
    expected = projected_rollout(rom, PUSH[None], np.array([0.8]), FORCING)
    predicted = rom.predict(PUSH, TIMES, params={"nu": 0.8}, inputs=np.arange(TIMES))
    assert_allclose(predicted, expected[0], atol=1e-5)
    with pytest.raises(ValueError, match=r"{'t': 5}.*past its end"):
        rom.predict([PUSH, PUSH], 2, params={"nu": [0.8, 0.9]}, inputs=[[0, 1], [4, 5]])


def test_an_input_scaled_by_a_parameter_is_not_taken_for_the_data(tmp_path):
    def model(y, forcing):
        after(y, numpyro.sample("sigma", dist.Uniform(2, 3)) * forcing)

    build_rom(prior_results(model, y=Y, forcing=FORCING), model=model, rank=4).save(tmp_path / "rom.nc")
    rom = load_rom(tmp_path / "rom.nc", model)
    for inputs in (FORCING, {"forcing": FORCING}):
        with pytest.raises(ValueError, match=r"from \['sigma'\] before the scan"):
            rom.predict(PUSH, TIMES, params={"nu": 0.8, "sigma": 2}, inputs=inputs)
    predicted = rom.predict(PUSH, TIMES, params={"nu": 0.8}, inputs={"xs['forcing']": 2 * FORCING})
    assert_allclose(predicted, projected_rollout(rom, PUSH[None], np.array([0.8]), 2 * FORCING)[0], atol=1e-5)
