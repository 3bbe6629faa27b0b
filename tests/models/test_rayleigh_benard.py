import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from scipy import sparse, stats
from scipy.sparse.linalg import splu

from ppl_rom.models import rayleigh_benard


def next_snapshot(x, prandtl, nu):
    """Equations (38) written with sparse matrices and a direct Poisson solve."""
    n1, n2 = x.shape[1:]
    shift_1 = sparse.kron(np.roll(np.eye(n1), 1, axis=1), sparse.eye(n2), "csr")
    shift_2 = sparse.kron(sparse.eye(n1), sparse.csr_array(np.roll(np.eye(n2), 1, axis=1)), "csr")
    d1, d2 = (shift_1 - shift_1.T) * n1 / 2, (shift_2 - shift_2.T) * n2 / 2
    twice = 2 * sparse.eye(n1 * n2)
    laplacian = (shift_1 + shift_1.T - twice) * n1**2 + (shift_2 + shift_2.T - twice) * n2**2
    poisson = splu(laplacian.tocsc()[1:, 1:])  # ψ is pinned to zero in the first cell
    dt = 2e-4 * (32 / n1) ** 2
    b, tau = x.reshape(2, -1)
    for _ in range(5):
        psi = np.append(0, poisson.solve((b - b.mean())[1:]))
        v1, v2 = d2 @ psi, -d1 @ psi
        b, tau = (
            b + dt * (-v1 * (d1 @ b) - v2 * (d2 @ b) + prandtl * (laplacian @ b + nu * d1 @ tau)),
            tau + dt * (-v1 * (d1 @ tau) - v2 * (d2 @ tau) + laplacian @ tau + d1 @ psi),
        )
    return np.reshape([b, tau], x.shape)


@pytest.mark.parametrize("grid", [(32, 16), (96, 48)])
@pytest.mark.parametrize(("name", "prandtl"), [("iv", 0.0), ("v", 0.03)])
def test_simulator_solves_the_equations(name, prandtl, grid):
    truth = rayleigh_benard.setup(name, grid).simulate(experiments=2).isel(experiment=1)
    expected = next_snapshot(truth.x.values[2], prandtl, float(truth.get("nu", 30)))
    assert_allclose(truth.x[3], expected, atol=1e-9)
    assert truth.y.isel(time=0).size == 512


@pytest.mark.parametrize(("name", "grid"), [("ii", (32, 16)), ("v", (32, 16)), ("v", (96, 48))])
def test_program_agrees_with_the_simulator(name, grid, precision):
    problem = rayleigh_benard.setup(name, grid)
    truth = {name: v.values for name, v in problem.simulate().isel(experiment=0).items()}

    @jax.jit
    def run(parameters):
        trace = handlers.trace(handlers.substitute(problem.model, parameters)).get_trace(
            truth["y"], truth["noise"]
        )
        return trace["x"]["value"], trace["y"]["fn"].mean

    x, y_mean = run({name: truth[name] for name in ("amplitudes", "stray", "nu") if name in truth})

    assert x.dtype == precision
    assert_allclose(x, truth["x"], atol=2000 * np.finfo(precision).eps)
    assert stats.kstest(np.ravel(truth["y"] - y_mean) / truth["noise"], "norm").pvalue > 1e-3


def test_sensors_keep_the_wavenumbers_below_eight():
    problem = rayleigh_benard.setup("iv")
    x = np.random.default_rng(0).standard_normal((2, 32, 16))
    assert_allclose(
        problem.observe(x), np.fft.irfft(np.fft.rfft(x, axis=1)[:, :8], 32, axis=1)[:, ::2], atol=1e-12
    )
    invisible = np.abs(problem.observe(problem.modes)).max(axis=(1, 2, 3)) < 1e-12
    assert np.flatnonzero(invisible).tolist() == [7, 8, 9, 17, 18]


@pytest.mark.parametrize(
    ("name", "shape", "start_rank", "noise_to_peak"),
    [
        ("i", (30, 2), 10, 1e-4),
        ("ii", (30, 2), 10, 0.0501),
        ("iii", (30, 2), 30, 0.0501),
        ("iv", (10, 5), 10, 0.0501),
        ("v", (10, 5), 10, 0.0501),
    ],
)
def test_setups(name, shape, start_rank, noise_to_peak):
    problem = rayleigh_benard.setup(name)
    records = problem.simulate()
    clean = problem.observe(records.x.values)
    assert records.x.shape == (*shape, 2, 32, 16)
    assert np.linalg.matrix_rank(records.x.values[:, 0].reshape(shape[0], -1)) == start_rank
    assert records.noise / np.abs(clean).max() == pytest.approx(noise_to_peak, rel=1e-3)
    assert np.array_equal(records.y, clean) == (name == "i")
    assert np.flatnonzero(records.amplitudes[0]).tolist() == [0, 1, 2, 4, 8, 10, 11, 12, 14, 19]


def test_the_slice_is_uniform_in_a_ball():
    problem = rayleigh_benard.setup("iii")
    stray = problem.draw_parameters(np.random.default_rng(0), 2000)["stray"]
    offsets = problem.first_state(np.zeros((2000, 20)), stray).reshape(2000, -1)
    assert np.linalg.matrix_rank(offsets[:100]) == 40
    volume_inside = (np.linalg.norm(offsets, axis=1) / 0.5) ** 40
    assert_allclose(volume_inside, stats.chi2(40).cdf((stray**2).sum(axis=1)), rtol=1e-9)


@pytest.mark.parametrize(
    ("arguments", "message"), [(("vi",), "choose one of"), (("i", (16, 8)), "can't resolve")]
)
def test_bad_setups_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        rayleigh_benard.setup(*arguments)
