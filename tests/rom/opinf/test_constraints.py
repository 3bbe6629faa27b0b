"""Constrained fits and the pieces of the regression, against dense algebra and a general optimiser."""

from itertools import product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import null_space
from scipy.optimize import minimize

from ppl_rom.rom.opinf.constraints import fit_conserving, fit_stable
from ppl_rom.rom.opinf.regression import NormalEquations, SnapshotPairs
from ppl_rom.rom.opinf.terms import ModelTerms


def random_steps(terms, count, seed):
    rng = np.random.default_rng(seed)
    before, after = rng.normal(0.3, 1, (2, terms.rank, count))
    p = np.insert(rng.uniform(-1, 1, (terms.n_params, count)), 0, 1, axis=0)
    return SnapshotPairs(before, after, p, rng.normal(size=(terms.n_inputs, count)), rng.uniform(size=count))


def test_conserving_fit_is_the_constrained_optimum():
    terms = ModelTerms(3, n_params=1, n_inputs=1, quadratic=True)
    equations = NormalEquations.of_map(terms, [random_steps(terms, 60, 0)])
    found = fit_conserving(terms, equations.cross, np.linalg.inv(equations.gram))

    y, _, p, u, _ = random_steps(terms, 200, 1)
    products = terms.features(y, p, u) * (terms.degrees == 2)[:, None]
    free = null_space(np.einsum("ib,fb->bif", y, products).reshape(200, -1))  # of y·H(y, y) at 200 points
    reduced = free.T @ np.kron(np.eye(3), equations.gram) @ free
    expected = free @ np.linalg.solve(reduced, free.T @ equations.cross.ravel())
    np.testing.assert_allclose(found.ravel(), expected, atol=1e-10)


def test_a_maps_penalty_is_its_mean_square_jacobian():
    terms = ModelTerms(3, quadratic=True)
    y, _, p, u, weights = steps = random_steps(terms, 50, 0)
    operator = np.random.default_rng(1).normal(size=(3, terms.size))
    operator[:, 0] = 0
    slopes = [
        (terms.advance(operator, False, y + shift, p, u) - terms.advance(operator, False, y - shift, p, u))
        / 2
        for shift in np.eye(3)[..., None]
    ]
    expected = np.average(np.square(slopes).sum(axis=(0, 1)), weights=weights)
    roughness = NormalEquations.of_map(terms, [steps]).roughness
    np.testing.assert_allclose(np.vdot(operator @ roughness, operator), expected)


@given(st.integers(0, 100), st.integers(1, 6), st.integers(0, 2), st.floats(0.5, 3))
def test_stable_fit_is_stable_at_every_point(seed, rank, n_params, size):
    terms, rng = ModelTerms(rank, n_params), np.random.default_rng(seed)
    points = np.array([(1, *corner) for corner in product((-1.0, 1.0), repeat=n_params)]).T
    gram = NormalEquations.of_map(terms, [random_steps(terms, 40, seed)]).gram
    weights = fit_stable(
        terms, size * rng.normal(size=(rank, terms.size)) @ gram, np.linalg.inv(gram), points
    )
    assert np.abs(np.linalg.eigvals(terms.matrices(weights, points))).max() <= 1


def test_stable_fit_is_near_the_constrained_optimum():
    terms, rng = ModelTerms(3), np.random.default_rng(0)
    gram = NormalEquations.of_map(terms, [random_steps(terms, 6, 0)]).gram
    free = rng.normal(size=(3, 3))
    free *= 1.05 / np.abs(np.linalg.eigvals(free)).max()

    def excess(matrix):
        change = matrix.reshape(3, 3) - free
        return np.vdot(change @ gram, change)

    inside = {"type": "ineq", "fun": lambda flat: 1 - np.abs(np.linalg.eigvals(flat.reshape(3, 3))).max()}
    optimum = minimize(excess, free.ravel() / 1.05, constraints=inside, tol=1e-12).fun
    found = excess(fit_stable(terms, free @ gram, np.linalg.inv(gram), np.ones((1, 1))))
    assert found < 1.1 * optimum < 0.6 * excess(free / 1.05)
