"""Refinement on the roll-out error. Noise on the snapshots biases every one-step fit, and it mends that."""

import numpy as np
import numpyro
import pytest
import xarray as xr
from numpyro.contrib.control_flow import scan
from scipy.optimize import least_squares

from ppl_rom import build_rom

DIMS = ("experiment", "time", "cell")


def roll(matrix, starts, steps):
    return np.stack([starts @ np.linalg.matrix_power(matrix, step + 1) for step in range(steps)], axis=1)


def noisy_rotation(radius, times=12):
    """Clean trajectories of a linear map, and the same with noise on all but the first snapshot."""
    rng = np.random.default_rng(0)
    starts = rng.normal(size=(60, 3))
    later = roll(radius * np.linalg.qr(rng.normal(size=(3, 3)))[0], starts, times - 1)
    clean, noisy = (
        np.concatenate([starts[:, None], each], axis=1)
        for each in (later, later + 0.4 * rng.normal(size=later.shape))
    )
    return clean, xr.DataArray(noisy, dims=DIMS)


def squared_error(rom, x):
    x = np.asarray(x)
    return np.square(rom.predict(x[:, 0], x.shape[1] - 1).values - x[:, 1:]).sum()


@pytest.mark.parametrize("unit", [1e-7, 1e5])
def test_dmd_reaches_the_optimum_of_the_roll_out_error(precision, unit):
    x = noisy_rotation(0.97)[1]
    start = build_rom(x, rank=3).predict(np.eye(3), 1).values.ravel()

    def gaps(flat):
        return (roll(flat.reshape(3, 3), x.values[:, 0], 11) - x.values[:, 1:]).ravel()

    optimum = 2 * least_squares(gaps, start).cost
    rom = build_rom(unit * x, rank=3, refine=True)
    assert rom.summary()["refined"] == 1
    assert squared_error(rom, unit * x) / unit**2 < 1.02 * optimum < 0.6 * np.square(gaps(start)).sum()


def test_opinf_with_a_parameter_and_an_input_is_mended(precision):
    rng = np.random.default_rng(0)
    nu, u, z = (
        rng.uniform(-1, 1, (80, 1)),
        rng.normal(size=(80, 12)),
        [rng.normal(size=(80, 2)).view(complex)],
    )
    for time in range(11):
        z.append((0.85 + 0.5j + 0.1j * nu) * z[-1] + 0.2 * u[:, time, None])
    clean = np.stack(z, axis=1).view(float)
    noisy = clean + 0.4 * rng.normal(size=clean.shape) * (np.arange(12) > 0)[:, None]
    data = xr.Dataset({"x": (DIMS, noisy), "nu": ("experiment", nu[:, 0]), "u": (DIMS[:2], u)})
    errors = []
    for refine in (False, True):
        options = {"params": "nu", "inputs": "u", "var_names": "x", "refine": refine}
        rom = build_rom(data[{"experiment": slice(60)}], method="opinf", rank=2, **options)
        path = rom.predict(clean[60:, 0], 11, params={"nu": nu[60:, 0]}, inputs=u[60:, :11])
        errors.append(np.square(path.values - clean[60:, 1:]).sum())
    assert errors[1] < 0.5 * errors[0]


def test_the_stability_constraint_survives():
    clean, x = noisy_rotation(1.03)
    plain, refined = (build_rom(x, rank=3, stable=True, refine=refine) for refine in (False, True))
    assert np.abs(build_rom(x, rank=3, refine=True).eigenvalues).max() > 1.02
    assert np.abs(refined.eigenvalues).max() <= 1
    assert squared_error(refined, clean) < 0.7 * squared_error(plain, clean)


def test_a_gain_on_the_training_draws_alone_is_not_kept():
    """With process noise, the one-step fit is the efficient one, and roll-outs only overfit."""
    rng = np.random.default_rng(0)
    x = [rng.normal(size=(10, 8))]
    for _ in range(19):
        x.append(0.9 * x[-1] + 0.4 * rng.normal(size=(10, 8)))
    draws = xr.DataArray(np.stack(x, axis=1), dims=DIMS)
    plain, refined = (build_rom(draws, rank=8, refine=refine) for refine in (False, True))
    assert refined.summary()["refined"] == 0
    np.testing.assert_allclose(refined.predict(x[0], 3), plain.predict(x[0], 3), atol=1e-12)


def test_galerkin_makes_up_for_the_modes_that_it_drops():
    matrix = np.array([[0.9, 0.1], [-0.5, 0.2]])

    def model(start):
        def step(x, _):
            numpyro.deterministic("x", x)
            return x @ matrix, None

        scan(step, start, None, length=15)

    starts = np.outer(np.arange(20) // 2 + 1, [0.1, 0]) * (-1) ** np.arange(20)[:, None]
    x = np.concatenate([starts[:, None], roll(matrix, starts, 14)], axis=1)
    data = xr.Dataset({"x": (DIMS, x), "start": (("experiment", "cell"), starts)})
    plain, refined = (build_rom(data, model=model, rank=1, refine=refine) for refine in (False, True))
    z = plain.encode(x)[..., 0]
    best = least_squares(lambda rate: (z[:, :1] * rate ** np.arange(15) - z).ravel(), 0.8).x[0]
    before, after = (float(rom.step(np.ones(1))[0]) for rom in (plain, refined))
    assert abs(after - best) < 0.1 * abs(before - best)
    assert refined.summary()["held_out_error"] == plain.summary()["held_out_error"]


def test_one_step_leaves_nothing_to_hold_out():
    with pytest.raises(ValueError, match="needs steps to hold out"):
        build_rom(xr.DataArray(np.eye(2), dims=DIMS[1:]), refine=True)
