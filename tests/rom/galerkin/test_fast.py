"""Galerkin models whose step is free of the program, against the projection written out in NumPy."""

import json
from dataclasses import replace

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from numpyro.contrib.control_flow import scan

from ppl_rom import build_rom, load_rom, right_hand_side
from ppl_rom.models.reaction_diffusion import ReactionDiffusion
from ppl_rom.rom.galerkin import fast_step, operators
from ppl_rom.rom.polynomial import monomial_table

TIMES, DRAWS, H = 6, 8, 0.02
SEA = np.arange(9) != 2
PUSH = np.cos(np.arange(TIMES))


def rates(state, re, force, drag):
    """Cubic in the state, and in 1 / re. u has a cell of land, which holds a 3 that its neighbours feel."""
    v, u = state
    xp = u.__array_namespace__()
    u_rate = xp.roll(u, 1, -1) / re - u * xp.roll(u, -1, -1) / 10 + force * v[..., :1] / 100
    return u[..., 3:] ** 2 * v / 50 - drag * v + force, xp.where(SEA, u_rate, 0)


def heun(rate, state):
    for _ in range(2):
        first = rate(state)
        second = rate(tuple(x + H * k for x, k in zip(state, first, strict=True)))
        state = tuple(x + H / 2 * (a + b) for x, a, b in zip(state, first, second, strict=True))
    return state


def coupled(push, drag):
    u0 = numpyro.sample("u0", dist.Normal(jnp.zeros(9), 1).to_event(1))
    v0 = numpyro.sample("v0", dist.Normal(jnp.zeros(6), 100).to_event(1))
    re = numpyro.sample("re", dist.Uniform(1, 2))

    def step(carry, force):
        numpyro.deterministic("u", jnp.where(SEA, carry[1], jnp.nan))
        numpyro.deterministic("v", carry[0])
        return heun(lambda state: right_hand_side(rates)(state, re, force, drag), carry), None

    scan(step, (v0, jnp.where(SEA, u0, 3)), push)


@pytest.fixture(scope="module")
def coupled_draws():
    rng = np.random.default_rng(0)
    u, v = np.where(SEA, 1 + rng.standard_normal((DRAWS, 9)), 3), 100 * rng.standard_normal((DRAWS, 6))
    re, states = rng.uniform(1, 2, DRAWS), [(v, u)]
    for force in PUSH[:-1]:
        states.append(heun(lambda x, force=force: rates(x, re[:, None], force, 0.5), states[-1]))
    path_v, path_u = (np.stack(each, axis=1) for each in zip(*states, strict=True))
    return xr.Dataset(
        {
            "u": (("draw", "time", "i"), np.where(SEA, path_u, np.nan)),
            "v": (("draw", "time", "j"), path_v),
            **{"u0": (("draw", "i"), u), "v0": (("draw", "j"), v), "re": ("draw", re)},
            **{"push": ("step", PUSH), "drag": np.array(0.5)},
        }
    )


def build_coupled(draws):
    weights = {"u": np.arange(1.0, 10), "v": np.eye(6) + 0.1}
    return build_rom(draws, model=coupled, rank=5, center=True, scales={"v": 50}, inner_product=weights)


@pytest.fixture(scope="module")
def coupled_rom(coupled_draws):
    return build_coupled(coupled_draws)


def full(rom, z):
    state = rom.decode(z)
    return state.v.values, np.where(SEA, state.u.values, 3)


def projected_path(rom, z, re, forces):
    """Heun's method on dz/dt = encode(center + rates(decode(z)))."""
    center, path = rom.center, []

    def rate(state, force):
        v, u = rates(full(rom, state[0]), re, force, 0.5)
        return (rom.encode({"u": center.u.values + u, "v": center.v.values + v}),)

    for force in forces:
        path.append(z := heun(lambda state, force=force: rate(state, force), (z,))[0])
    return np.stack(path, axis=-2)


def test_a_marked_polynomial_with_masks_scales_and_inner_products(coupled_draws, precision, tmp_path):
    built = build_coupled(coupled_draws)
    assert built.summary()["projection"] == "polynomial"
    assert "2 Runge-Kutta steps of 2 stages" in built.summary()["projection_note"].item()
    built.save(tmp_path / "rom.nc")
    rom, rng = load_rom(tmp_path / "rom.nc"), np.random.default_rng(1)
    # Far from the draws; and by NumPy, by the compiled batch and by the compiled single state.
    for each, shape, steps in [(rom, (3,), 2), (rom.truncate(3), (3,), 26), (rom, (), 6)]:
        z, re = 3 * rng.standard_normal((*shape, each.rank)), rng.uniform(-9, -5, shape)
        forces = rng.standard_normal(steps)
        expected = projected_path(each, z, re[..., None], forces)
        found = each.roll_out(z, steps, params={"re": re}, inputs=forces)
        assert_allclose(found, expected, atol=2e-4 if precision == "float32" else 1e-11)


def test_the_step_is_small_and_differentiable_in_its_operators(coupled_rom):
    dynamics, z = coupled_rom._dynamics, np.linspace(-1, 1, 5)

    def total(weights):
        return replace(dynamics, operators={"weights": weights}).step(jnp.asarray(z), {"re": 2}, 0.3).sum()

    weights = dynamics.operators["weights"]
    value, slope = jax.jit(jax.value_and_grad(total))(weights)
    assert_allclose(value, projected_path(coupled_rom, z, 2, [0.3]).sum(), atol=1e-5)
    nudge = 1e-6 * np.random.default_rng(0).standard_normal(weights.shape)
    moved = [
        replace(coupled_rom, _dynamics=replace(dynamics, operators={"weights": weights + sign * nudge}))
        for sign in (1, -1)
    ]
    ends = [rom.roll_out(z, 1, params={"re": 2}, inputs=[0.3]).sum() for rom in moved]
    assert_allclose(np.vdot(slope, nudge), (ends[0] - ends[1]) / 2, rtol=1e-3)


def test_overriding_a_stored_argument_takes_the_program(coupled_rom, tmp_path):
    z, given = np.linspace(-1, 1, 5), {"inputs": [0.3], "params": {"re": 2, "drag": 4.0}}
    v, u = heun(lambda x: rates(x, 2, 0.3, 4.0), full(coupled_rom, z))
    expected = coupled_rom.encode({"u": u, "v": v})
    assert_allclose(coupled_rom.roll_out(z, 1, **given)[0], expected, atol=1e-5)
    traced = jax.jit(lambda drag: coupled_rom.step(z, {"re": 2, "drag": drag}, 0.3))
    assert_allclose(traced(4.0), expected, atol=1e-5)

    coupled_rom.save(tmp_path / "rom.nc")
    alone = load_rom(tmp_path / "rom.nc")
    with pytest.raises(ValueError, match=r"\['drag'\] are part.*load_rom\(path, model="):
        alone.roll_out(z, 1, **given)
    same = alone.roll_out(z, 1, params={"re": 2, "drag": 0.5}, inputs=[0.3])
    assert_allclose(same, projected_path(alone, z, 2, [0.3]), atol=1e-5)


@pytest.mark.parametrize(
    ("part", "damage", "cause"),
    [
        ("steps", lambda steps: [*steps, ["load", [0]]], r"unknown operations \['load'\]"),
        ("steps", lambda steps: [*steps, ["exp", [-1]]], "values that it lacks"),
        ("steps", lambda steps: [*steps, ["exp", [0, 0]]], "exp"),  # NumPy would write to the second
        ("steps", lambda steps: [["read", [0, 99]], *steps[1:]], "values that it lacks"),
        ("outputs", lambda outputs: [[99, size] for _, size in outputs], "operations that it lacks"),
        ("outputs", lambda outputs: [], "variables that it lacks"),
        ("integrator", lambda method: [method[0], 0], "no Runge-Kutta"),
        ("integrator", lambda method: [method[0], 10**12], "no Runge-Kutta"),
        ("integrator", lambda method: [method[0][::-1], 2], "zip"),
        ("integrator", lambda method: "1 + 1", "unpack"),
        ("shortcut", lambda _: [-1, 1, 1], "no Runge-Kutta"),
    ],
)
def test_a_damaged_fast_step_is_refused(coupled_rom, part, damage, cause, tmp_path):
    coupled_rom.save(tmp_path / "rom.nc")
    with h5py.File(tmp_path / "rom.nc", "r+") as file:
        plain = json.loads(file["dynamics"].attrs["fast_step"])
        file["dynamics"].attrs["fast_step"] = json.dumps(plain | {part: damage(plain[part])})
    with pytest.raises(ValueError, match=f"damaged: .*{cause}"):
        load_rom(tmp_path / "rom.nc")


def reduce(advance, cells, rank, starts=None):
    """The program x' = advance(x, nu), which must also run in NumPy, and its ROM."""
    rng = np.random.default_rng(0)
    waves = np.cos(np.outer(np.arange(rank), np.linspace(0, 3, cells)))
    states = [rng.standard_normal((DRAWS, rank)) @ waves if starts is None else starts]
    nu = rng.uniform(0.5, 1, DRAWS)
    for _ in range(TIMES - 1):
        states.append(advance(states[-1], nu[:, None]))

    def model():
        x0 = numpyro.sample("x0", dist.Normal(jnp.zeros(cells), 1).to_event(1))
        nu = numpyro.sample("nu", dist.Uniform(0.5, 1))
        scan(lambda x, _: (advance(numpyro.deterministic("x", x), nu), None), x0, None, length=TIMES)

    draws = xr.Dataset({"x": (("draw", "time", "cell"), np.stack(states, axis=1)), "nu": ("draw", nu)})
    return model, build_rom(draws, model=model, rank=rank, center=True)


@pytest.mark.parametrize(
    ("advance", "cells", "kind"),
    [
        (lambda x, nu: nu * x.clip(-50, 50), 80, "exact"),
        (lambda x, nu: nu * x.clip(-50, 50), 7, "deim"),  # at every cell
        (lambda x, nu: abs(nu) * x + 0.01 * nu**2 * x * x, 80, "polynomial"),
    ],
)
def test_what_the_draws_never_show_is_still_right(advance, cells, kind, tmp_path):
    model, rom = reduce(advance, cells, rank=3)
    assert rom.summary()["projection"] == kind
    rom.save(tmp_path / "rom.nc")
    if kind == "exact":
        with pytest.raises(ValueError, match=r"load_rom\(path, model="):
            load_rom(tmp_path / "rom.nc").predict(np.ones(cells), 1, params={"nu": 1})
    rom = load_rom(tmp_path / "rom.nc", model if kind == "exact" else None)
    x = rom.project(np.linspace(-200, 200, cells)).values
    assert_allclose(rom.predict(x, 1, params={"nu": -2})[0], rom.project(advance(x, -2.0)), atol=1e-3)


def test_sub_steps_that_leave_the_basis_keep_the_exact_projection():
    def turn(x):
        return x[..., ::-1] * np.array([-1, 1])

    def half_turn(x, nu):
        """Four steps of 45°, so that snapshots never show the second cell."""
        for _ in range(4):
            x = x + right_hand_side(turn)(x)
        return x

    _, rom = reduce(half_turn, 2, rank=1, starts=np.arange(1.0, DRAWS + 1)[:, None] * [1, 0])
    assert rom.summary()["projection_note"].item().startswith("The step is a polynomial of degree 1")
    assert_allclose(rom.predict([1, 0], 2), [[-4, 0], [16, 0]], atol=1e-5)


def diffuse(x, re):
    """12 Euler steps on 40 cells, stable down to re = 0.03. The cosines of `RINGS` only decay."""
    xp = x.__array_namespace__()
    rate = right_hand_side(lambda x: (xp.roll(x, 1, -1) + xp.roll(x, -1, -1) - 2 * x) / re)
    for _ in range(12):
        x = x + 0.015 * rate(x)
    return x


RINGS = np.cos(2 * np.pi * np.outer([1, 2, 5, 9], np.arange(40)) / 40)


def test_merged_sub_steps_give_way_where_the_system_is_stiffer(tmp_path):
    starts = np.random.default_rng(0).standard_normal((DRAWS, 4)) * [1, 1, 1, 0.1] @ RINGS
    reduce(diffuse, 40, rank=3, starts=starts)[1].save(tmp_path / "rom.nc")
    rom = load_rom(tmp_path / "rom.nc")
    assert "The ROM matches those steps by 1 Runge" in rom.summary()["projection_note"].item()
    z, re = rom.encode(starts[:2]), np.array([0.7, 0.031])

    def expected(re, steps):
        x, path = rom.decode(z).values, []
        for _ in range(12 * steps):
            x = x + 0.015 * (np.roll(x, 1, -1) + np.roll(x, -1, -1) - 2 * x) / re[:, None]
            x = center + (x - center) @ modes.T @ modes
            path.append((x - center) @ modes.T)
        return np.stack(path[11::12], axis=1)

    center, modes = rom.center.values, rom.basis.values
    for steps in (1, 40):  # in NumPy, and compiled
        assert_allclose(rom.roll_out(z, steps, params={"nu": re}), expected(re, steps), atol=0.02)
    totals = jax.vmap(jax.value_and_grad(lambda z, re: rom.step(z, {"nu": re}).sum(), argnums=1))
    values, slopes = jax.jit(totals)(z, re)
    assert_allclose(values, expected(re, 1).sum(axis=(1, 2)), atol=2e-3)
    change = expected(re + 1e-6, 1) - expected(re - 1e-6, 1)
    assert_allclose(slopes, change.sum(axis=(1, 2)) / 2e-6, rtol=0.01)
    # A batched condition would become a select, which takes every sub-step every time.
    assert "cond[" in str(jax.make_jaxpr(totals)(z, re))
    steps = int(rom._dynamics.form.merged.horizon) + 1
    assert_allclose(rom.roll_out(z, steps, params={"nu": re})[:, :2], expected(re, 2), atol=1e-4)


def test_a_source_that_moves_away_from_the_interpolated_cells(tmp_path):
    def heat(x, nu):
        return 0.9 * x + x.__array_namespace__().exp(-((np.linspace(0, 5, 100) - nu) ** 2) * 4)

    model, rom = reduce(heat, 100, rank=4)
    assert rom.summary()["projection"] == "deim"
    rom.save(tmp_path / "rom.nc")
    x, nu = rom.project(np.zeros((2, 100))).values, np.array([0.7, 4])
    for each in (rom, load_rom(tmp_path / "rom.nc", model).truncate(3)):
        expected = each.project(heat(each.project(x).values, nu[:, None]))
        assert_allclose(each.predict(x, 1, params={"nu": nu})[:, 0], expected, atol=2e-3)
    with pytest.warns(UserWarning, match="1 of 2 roll-outs reach states or parameters far from"):
        load_rom(tmp_path / "rom.nc").predict(x, 1, params={"nu": nu})


def test_operators_past_the_size_limit_are_not_built(monkeypatch):
    monkeypatch.setattr(operators, "MOST_WEIGHTS", 20)
    _, rom = reduce(lambda x, nu: nu * x - 0.01 * x * x, 80, rank=3)
    assert rom.summary()["projection"] == "exact"
    assert "the limit is 20" in rom.summary()["projection_note"].item()


def test_wrong_operators_fail_on_fresh_points(monkeypatch):
    right = operators.taylor_weights
    monkeypatch.setattr(operators, "taylor_weights", lambda *args: 1.005 * right(*args))
    _, rom = reduce(lambda x, nu: nu * x - 0.01 * x * x, 7, rank=3)
    assert rom.summary()["projection"] == "exact"
    assert "on fresh points" in rom.summary()["projection_note"].item()


def test_interpolation_on_new_trajectories(tmp_path, monkeypatch):
    monkeypatch.setattr(ReactionDiffusion, "sub_steps", 24)
    problem = ReactionDiffusion(16, length=8)
    draws, new = problem.simulate(0), problem.simulate(1, 6)
    build_rom(draws, model=problem.model, rank=10).save(tmp_path / "rom.nc")
    rom = load_rom(tmp_path / "rom.nc")
    assert rom.summary()["projection"] == "deim"
    assert "at 20 cells. The ROM matches those steps by 1 Runge" in rom.summary()["projection_note"].item()
    for each in (rom, rom.truncate(6)):
        exact = [each.project(new.x.values[:, 0]).values]
        for _ in range(7):
            u = exact[-1]
            for _ in range(24):
                u = u + 0.1 / 24 * problem.rate(u, new.r.values[:, None, None])
            exact.append(each.project(u).values)
        truth, found = new.x.values[:, 1:], each.predict(new.x.isel(time=0), 7, params={"r": new.r}).values
        assert np.linalg.norm(found - truth) < 1.2 * np.linalg.norm(np.stack(exact[1:], axis=1) - truth)

    z = rom.encode(new.x.values[:2, 0])
    rom.roll_out(z[0], 30, params={"r": 1.5})
    compiled = fast_step._compiled_follow()._cache_size()
    load_rom(tmp_path / "rom.nc").roll_out(z[1], 30, params={"r": 1})
    assert fast_step._compiled_follow()._cache_size() == compiled


def test_taylor_weights_of_a_known_polynomial(x64):
    table = monomial_table([[range(4)] * 3, [range(1, 3), range(4, 6)]])
    assert table.shape == (3, 20 + 4)
    weights = np.random.default_rng(0).standard_normal((2, 24))

    def fn(w, weights):
        return weights @ jnp.stack([jnp.prod(w[np.extract(each, each)]) for each in table.T])

    assert_allclose(operators.taylor_weights(fn, weights, table, 2**15), weights, rtol=1e-12)
