"""A folded function against the function itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.workflows.delayed_acceptance.folding import Folded

MODES = np.random.default_rng(0).normal(size=(2, 200)).astype(np.float32)


@pytest.mark.parametrize(
    ("between", "folds"),
    [
        (jax.jit(lambda x: jnp.fft.irfft(jnp.fft.rfft(x) / 2) + 1), True),
        (lambda x: jax.lax.fori_loop(0, 3, lambda _, x: jnp.roll(x, 1) - x, x), True),
        (jnp.tanh, False),
        (lambda x: x + jnp.floor(x), False),  # these two have a constant derivative
        (lambda x: x + jnp.where(x > 0, 1.0, -1.0), False),
    ],
)
def test_only_affine_maps_are_replaced_by_their_matrix(between, folds):
    def readings(gain, z):
        state = between(gain * (jnp.exp(z) @ MODES))
        return state[:3], state.mean()

    gain, z = np.float32(1.5), np.float32([0.3, -0.7])
    graph = Graph.trace(readings, gain, z)
    folded = Folded(graph, limit=3)
    matrices = jax.jit(folded.matrices)(graph.constants, gain)
    cheap = Graph.trace(folded, graph.constants, gain, z, matrices)
    assert (cheap.largest_array() < MODES.shape[1]) == folds
    found, expected = jax.jit(lambda z: (cheap(graph.constants, gain, z, matrices), readings(gain, z)))(z)
    np.testing.assert_allclose(np.hstack(found), np.hstack(expected), atol=1e-4)
