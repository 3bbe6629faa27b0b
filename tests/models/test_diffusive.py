"""Burgers and reaction-diffusion, against closed forms."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers

from ppl_rom.models.burgers import INTERVAL, Burgers
from ppl_rom.models.reaction_diffusion import ReactionDiffusion


def test_burgers_converges_to_a_cole_hopf_solution(x64):
    def exact(s, t, nu=0.05):
        wave = 0.9 * np.exp(-nu * (2 * np.pi) ** 2 * t)
        return 4 * np.pi * nu * wave * np.sin(2 * np.pi * s) / (1 + wave * np.cos(2 * np.pi * s))

    def error(grid):
        s = np.arange(grid) / grid
        return np.abs(Burgers(grid).advance(exact(s, 0), 0.05) - exact(s, INTERVAL)).max()

    assert_allclose(error(256) / error(512), 4, rtol=0.1)


def test_a_faint_wave_in_the_population_grows_at_the_linear_rate():
    problem, s = ReactionDiffusion(64), np.arange(64) / 64
    u = 1e-6 * np.cos(2 * np.pi * (s[:, None] + 2 * s))
    assert_allclose(problem.rate(u, 1.5), (1 - 0.005 * (2 * np.pi) ** 2) * u, atol=1e-9)
    assert_allclose(problem.rate(np.full((64, 64), 2.0), 1.5), 0, atol=1e-12)  # the balance is at 2r - 1


@pytest.mark.parametrize(
    ("problem", "program"),
    [(Burgers(64), "model"), (Burgers(64), "learnable_model"), (ReactionDiffusion(16), "model")],
)
def test_the_program_repeats_the_simulation(problem, program):
    records = problem.simulate(experiments=1).isel(experiment=0)
    sites = {name: records[name].values for name in ("amplitudes", "nu", "r") if name in records}
    model = handlers.substitute(handlers.seed(getattr(problem, program), 0), sites)
    x = jax.jit(lambda y: handlers.trace(model).get_trace(y)["x"]["value"])(records.y.values)
    assert_allclose(x, records.x, atol=1e-4)
    assert np.count_nonzero(records.amplitudes) == 4
    assert_allclose((records.y.values - problem.observe(x)).std(), 0.05, rtol=0.15)
