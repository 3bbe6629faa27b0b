from math import factorial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.infer import SVI, Trace_ELBO
from scipy import integrate, special, stats

from ppl_rom.transport import (
    AffineMap,
    ComposedMap,
    Gaussian,
    GaussianMap,
    InverseMap,
    LazyMap,
    Terms,
    TriangularMap,
)
from ppl_rom.transport.triangular import Linearisation


def random_map(dim, order, size=0.1, seed=0, sparsity=None):
    identity = TriangularMap(Terms.total_order(dim, order, sparsity))
    noise = np.random.default_rng(seed).normal(size=len(identity.terms))
    damping = np.array([0.25 ** max(len(used) - 1, 0) for _, used in identity.terms.terms])
    return TriangularMap(identity.terms, identity.coefficients + size * damping * noise)


def layered_map():
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(4, 2)))[0]
    return ComposedMap(
        [
            LazyMap(basis, random_map(2, 3)),
            GaussianMap(Gaussian(rng.normal(size=4), basis[::-1], np.array([0.5, 2]))),
            random_map(4, 2),
            AffineMap(rng.normal(size=4), 2 * np.eye(4) + rng.normal(size=(4, 4)) / 2),
        ]
    )


def heavy_tailed(count, dim, seed=1):
    return np.random.default_rng(seed).standard_t(2, size=(count, dim))


def by_definition(transport, x, k):
    """Component k from the documented formula, with SciPy's polynomials and quadrature."""

    def psi(n, value):
        return special.eval_hermitenorm(n, value) / np.sqrt(factorial(n))

    def series(t=None):
        total = 0
        for (component, used), coefficient in zip(transport.terms.terms, transport.coefficients, strict=True):
            if component == k and (k in used) == (t is not None):
                point = x if t is None and len(used) == 1 else x.clip(-6, 6)
                own = 1 if t is None else psi(used.count(k) - 1, np.clip(t, -4, 4))
                total += coefficient * own * np.prod([psi(used.count(j), point[j]) for j in range(k)])
        return total

    return series() + integrate.quad(lambda t: series(t) ** 2 + 1e-3, 0, x[k], points=[-4, 4])[0]


def test_forward_follows_the_formula():
    transport = random_map(3, 4, size=0.5)
    for x in np.array([[0.3, -1.2, 2.0], [-9.0, 5.0, -30.0]]):
        np.testing.assert_allclose(
            transport(x), [by_definition(transport, x, k) for k in range(3)], rtol=1e-9
        )


def test_default_is_the_identity():
    x = heavy_tailed(50, 3)
    z, log_det = TriangularMap(Terms.total_order(3, 3)).forward(x)
    np.testing.assert_allclose(z, x, rtol=1e-14)
    np.testing.assert_allclose(log_det, 0, atol=1e-14)


@pytest.mark.parametrize("order", [1, 2, 3, 5])
@pytest.mark.parametrize("scale", [1, 10, 1e4])
def test_inverts_to_1e_9_far_into_the_tails(order, scale):
    transport = random_map(10 if order <= 3 else 3, order, size=0.03)
    x = scale * np.random.default_rng(0).normal(size=(5000, transport.dim))
    z, log_det = transport.forward(x)
    back, inverse_log_det = transport.inverse(z)
    assert np.abs(back - x).max() < 1e-9 * scale
    np.testing.assert_allclose(inverse_log_det, -log_det, atol=1e-8)


@given(st.integers(1, 4), st.integers(1, 5), st.floats(0.1, 5), st.integers(0, 1000))
def test_any_coefficients_give_a_bijection(dim, order, size, seed):
    """Where h crosses zero the inverse is ill-conditioned, so this checks T(T⁻¹(z)) = z."""
    transport = random_map(dim, order, size, seed)
    z = heavy_tailed(200, dim, seed)
    x, log_det = transport.inverse(z)
    assert np.isfinite(log_det).all()
    size = 1 + np.abs(z).max(axis=1, keepdims=True) + np.abs(transport(x * 0.99)).max(axis=1, keepdims=True)
    assert (np.abs(transport(x) - z) < 1e-9 * size).all()


def test_growth_is_linear_far_out():
    transport, x = random_map(4, 4, size=1), np.random.default_rng(0).normal(size=(100, 4))
    np.testing.assert_allclose(transport(1e12 * x), 100 * transport(1e10 * x), rtol=1e-4)


def test_points_that_are_not_finite_spoil_only_themselves():
    transport, z = random_map(2, 3), np.array([[np.nan, 0], [np.inf, 1], [0.5, 1]])
    with np.errstate(invalid="ignore"):
        x = transport.inv(z)
    assert not np.isfinite(x[:2, 0]).any()
    np.testing.assert_allclose(transport(x[2]), z[2])


def test_log_determinants_and_inverse_derivatives_match_autodiff(x64):
    transport, x = layered_map(), heavy_tailed(40, 4)
    z, log_det = transport.forward(x)
    jacobians = np.asarray(jax.jit(jax.vmap(jax.jacfwd(transport.__call__)))(x))
    inverse_jacobians = jax.jit(jax.vmap(jax.jacrev(transport._inverse)))(z)
    np.testing.assert_allclose(log_det, np.linalg.slogdet(jacobians)[1], atol=1e-9)
    np.testing.assert_allclose(InverseMap(transport).forward(z)[1], -log_det, atol=1e-9)
    np.testing.assert_allclose(np.linalg.inv(jacobians), inverse_jacobians, rtol=1e-7, atol=1e-8)


def test_hand_written_gradients_match_autodiff(x64):
    x, slope = heavy_tailed(60, 4), np.random.default_rng(2).normal(size=(60, 4))

    def objective(transport, x, slope):
        z, log_det = transport.forward(x)
        return z @ slope + log_det

    gradients = jax.jit(jax.vmap(jax.grad(objective, (0, 1)), (None, 0, 0)))
    single = random_map(4, 4, size=0.5)
    by_map, by_point = gradients(single, x, slope)
    np.testing.assert_allclose(single.pull_gradient(x, slope), by_point, rtol=1e-8, atol=1e-9)
    by_hand = Linearisation(single, x).coefficient_gradient(slope).T
    np.testing.assert_allclose(by_hand, by_map.coefficients, rtol=1e-8, atol=1e-9)
    layered = layered_map()
    np.testing.assert_allclose(layered.pull_gradient(x, slope), gradients(layered, x, slope)[1], rtol=1e-8)


def test_jit_agrees_with_numpy_for_any_batch_shape(precision):
    transport, x = layered_map(), np.random.default_rng(0).normal(size=(3, 5, 4)) * 2
    z, log_det = transport.forward(x)
    assert isinstance(z, np.ndarray) and log_det.shape == (3, 5)
    there, back = jax.jit(lambda transport, x, z: (transport.forward(x), transport.inverse(z)))(
        transport, x, z
    )
    for found, expected in zip([*there, *back], [z, log_det, x, -log_det], strict=True):
        assert found.dtype == precision
        np.testing.assert_allclose(found, expected, atol=2e-4 if precision == "float32" else 1e-10)
    assert transport.inverse(z[0, 0])[1].shape == ()
    assert transport.forward(x[:0])[0].shape == (0, 5, 4)


def test_sparsity_shows_in_the_jacobian():
    band = np.abs(np.subtract.outer(np.arange(6), np.arange(6))) <= 1
    transport, x = random_map(6, 3, sparsity=band), np.full(6, 0.7)
    np.testing.assert_array_equal(
        (transport(x + np.eye(6)) != transport(np.tile(x, (6, 1)))).T, np.tril(band)
    )
    np.testing.assert_allclose(transport.inv(transport(x)), x)


def exact_banana():
    """u ~ N(0, 1) and v ~ N(u², 0.5²)."""
    terms = Terms(2, [(0, (0,)), (1, (1,)), (1, ()), (1, (0, 0))])
    return TriangularMap(terms, np.sqrt([0.999, 0.499, 1, 2]))


def banana_log_density(z):
    return stats.norm.logpdf(z[..., 0]) + stats.norm.logpdf(z[..., 1], z[..., 0] ** 2, 0.5)


def test_push_forward_and_pull_back(precision):
    transport = exact_banana()
    distribution = transport.push_forward()
    draws = jax.jit(lambda key: distribution.sample(key, (4000,)))(jax.random.key(0))
    z = np.asarray(draws, np.float64)
    assert stats.kstest((z[:, 1] - z[:, 0] ** 2) / 0.5, "norm").pvalue > 1e-3
    np.testing.assert_allclose(jax.jit(distribution.log_prob)(draws), banana_log_density(z), atol=1e-4)
    np.testing.assert_allclose(transport.log_prob(z), banana_log_density(z), atol=1e-12)
    x = z.clip(-5, 5)
    np.testing.assert_allclose(transport.pull_back(banana_log_density)(x), stats.norm.logpdf(x).sum(axis=1))


def test_serves_as_an_svi_guide():
    identity = TriangularMap(Terms.total_order(2, 2))

    def model():
        z = numpyro.sample("z", dist.Normal().expand([2]).to_event(1).mask(False))
        numpyro.factor(
            "banana", dist.Normal(jnp.array([0, z[0] ** 2]), jnp.array([1, 0.5])).log_prob(z).sum()
        )

    def guide():
        coefficients = numpyro.param("coefficients", identity.coefficients)
        numpyro.sample("z", TriangularMap(identity.terms, coefficients).push_forward())

    optimiser = numpyro.optim.Adam(lambda step: 0.03 * 0.998**step)
    result = SVI(model, guide, optimiser, Trace_ELBO(64)).run(jax.random.key(0), 2000, progress_bar=False)
    fitted = TriangularMap(identity.terms, np.asarray(result.params["coefficients"]))
    z = fitted(np.random.default_rng(0).normal(size=(4000, 2)))
    assert np.mean(fitted.log_prob(z) - banana_log_density(z)) < 0.02  # the best Gaussian has 0.56


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Terms(2, [(0, (0,)), (1, (1,)), (0, (1,))]), "isn't triangular"),
        (lambda: Terms(2, [(0, (0,))]), "each component"),
        (lambda: Terms.total_order(2, 0), "at least 1"),
        (lambda: Terms.total_order(3, 2, np.ones((2, 2))), "sparsity must"),
        (lambda: Terms.total_order(4096, 3), "lazy map"),
        (lambda: TriangularMap(Terms.diagonal(2), np.ones(3)), r"shape \(4,\)"),
        (lambda: random_map(2, 2)(np.ones((2, 3))), r"shape \(\.\.\., 2\)"),
        (lambda: ComposedMap([random_map(2, 1), random_map(3, 1)]), "one dimension"),
        (lambda: LazyMap(np.eye(4, 3), random_map(2, 1)), "2 columns"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
