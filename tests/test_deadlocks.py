"""Programs that once left every worker of XLA's pools waiting. A process of their own can be timed out."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ppl_rom.device  # noqa: F401

SOLVES = """
import jax.numpy as jnp, numpy as np, numpyro, numpyro.distributions as dist, ppl_rom

def model(y):
    level = numpyro.sample("level", dist.Normal())
    matrices = [(scale + level**2) * np.eye(48) for scale in (1, 2, 3)]  # each solve can hold a worker
    field = sum(jnp.linalg.solve(matrix, matrix @ jnp.full(48, level)) for matrix in matrices) / 3
    numpyro.sample("y", dist.Normal(field.mean(), 0.5), obs=y)

idata = ppl_rom.sample(model, [{"y": 1.0}] * 6, draws=200, particles=1000, progress=False)
print(float(idata["posterior"]["level"].mean()))
"""

CALLBACK = """
import jax, jax.numpy as jnp, numpy as np
from ppl_rom.transport import Target

def log_density(z):
    return jax.pure_callback(lambda x: np.asarray(x).mean(-1), z[0], jnp.tanh(z), vmap_method="expand_dims")

print(Target.of(log_density, 4001, block=32).log_density(np.ones((2000, 4001))).mean())
"""


def _printed_by(program, workers):
    environment = os.environ | {"PJRT_NPROC": str(workers)}  # the size of XLA's pools, whatever the machine
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    return float(done.stdout)


def test_experiments_with_dense_solves_finish():
    # The posterior is N(0.8, 0.2), and its 4,800 draws are worth over 1,000.
    assert _printed_by(SOLVES, workers=2) == pytest.approx(0.8, abs=4 * np.sqrt(0.2 / 1000))


def test_a_callback_with_large_arguments_finishes_on_one_core():
    assert _printed_by(CALLBACK, workers=1) == pytest.approx(np.tanh(1), abs=1e-4)


@pytest.mark.usefixtures("x64")
def test_batches_that_are_cut_into_chunks_agree_with_numpy():
    roots = np.random.default_rng(0).normal(size=(7, 11, 12, 12))
    matrices = roots @ roots.mT + np.eye(12)

    def factor(linalg, a):
        singular_values = linalg.svd(a[..., :5], compute_uv=False)
        return linalg.inv(a), linalg.cholesky(a), linalg.eigvalsh(a), singular_values, linalg.qr(a)[0]

    ours = jax.jit(lambda a: factor(jnp.linalg, a))(matrices)
    for found, expected in zip(ours, factor(np.linalg, matrices), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-9)
