"""Fit a map to weighted samples, by maximum likelihood: this minimises KL(target ‖ map).

The triangular map that is fitted runs from the standardised samples to the reference.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ppl_rom.diagnostics.weights import normalise, weight_ess
from ppl_rom.transport.gaussian import standard_normal_log_density
from ppl_rom.transport.maps import AffineMap, ComposedMap, InverseMap, Map
from ppl_rom.transport.points import Points
from ppl_rom.transport.terms import Term, Terms, hermite_table, padded, products, table_rows
from ppl_rom.transport.triangular import Linearisation, TriangularMap
from ppl_rom.types import Array

MAX_GROWN_DIM = 32  # there are dim³/6 candidates of order 2
_FOLDS = 5
_MAX_ROUNDS = 10
_CANDIDATE_BLOCK = 256


class SampleFit(NamedTuple):
    """A map that was fitted to samples, with its score on those that were held out."""

    map: Map  # takes N(0, I) to about the samples' distribution
    log_score: float  # the mean log density of held-out samples, before the last refit took them in too


def fit_samples(
    samples: ArrayLike,
    log_weights: ArrayLike | None = None,
    *,
    terms: Terms | None = None,
    max_order: int = 5,
) -> SampleFit:
    """Fit a transport map from N(0, I) to the samples ``(N, dim)``, by maximum likelihood.

    Without `terms`, polynomial terms are added while they raise the likelihood of held-out samples. Samples
    are held out in consecutive runs, so keep a Markov chain's draws, or a particle's copies, side by side.
    """
    points = _checked(samples, log_weights, terms)
    mean = points.weights @ points.x
    centred = (points.x - mean) * np.sqrt(points.weights)[:, None]
    spread = np.linalg.norm(centred, axis=0)
    varies = spread > 1e-14 * np.abs(mean)
    if not varies.all() or np.linalg.matrix_rank(centred / spread) < len(mean):
        raise ValueError("the samples lie in a subspace, so they have no density: drop redundant variables")
    # Given terms keep their meaning only if the variables aren't mixed.
    frame = AffineMap(mean, np.diag(spread) if terms else np.linalg.cholesky(centred.T @ centred))
    standard, log_det = frame.inverse(points.x)
    points = Points(standard, points.weights)

    # Twenty runs of equal weight, of which every fifth is held out.
    midpoints = np.cumsum(points.weights) - points.weights / 2
    held_out = (4 * _FOLDS * midpoints).astype(int) % _FOLDS == 2
    training, check = _subset(points, ~held_out), _subset(points, held_out)
    chosen = _maximise(TriangularMap(terms), training) if terms else _grow(training, check, max_order)
    transport = ComposedMap([InverseMap(_maximise(chosen, points)), frame])
    return SampleFit(transport, _log_score(chosen, check) + float(log_det[0]))


def _checked(samples: ArrayLike, log_weights: ArrayLike | None, terms: Terms | None) -> Points:
    """Check that the samples can support a map, and keep those that have weight."""
    x = np.asarray(samples, np.float64)
    if x.ndim != 2 or not x.size:
        raise ValueError(f"samples must have the shape (N, dim), not {x.shape}")
    log_weights = np.zeros(len(x)) if log_weights is None else np.asarray(log_weights, np.float64)
    if log_weights.shape != (len(x),) or not np.isfinite(log_weights.max()):
        raise ValueError(f"log_weights must be {len(x)} numbers, none NaN or +inf, and not all -inf")
    weights, dim = normalise(log_weights), x.shape[1]
    if not np.isfinite(x[weights > 0]).all():
        raise ValueError("some samples are not finite: drop them, or give them a log weight of -inf")
    if terms and terms.dim != dim:
        raise ValueError(f"the terms have {terms.dim} dimensions, and the samples {dim}")
    if not terms and dim > MAX_GROWN_DIM:
        raise ValueError(
            f"terms are chosen automatically up to {MAX_GROWN_DIM} dimensions, not {dim}: give `terms`"
        )
    needed = max(20, 4 * (np.bincount(terms.component).max() if terms else dim + 1))
    if (ess := weight_ess(log_weights)) < needed or weights.max() > 0.2:
        raise ValueError(f"the samples' effective size is {ess:.0f}, and this map needs {needed} or more")
    return _subset(Points(x, weights), weights > 0)


def _subset(points: Points, chosen: np.ndarray) -> Points:
    return Points(points.x[chosen], points.weights[chosen] / points.weights[chosen].sum())


def _log_score(standardiser: TriangularMap, points: Points) -> float:
    """Find the mean log density of `points`, under the distribution that the map takes to N(0, I)."""
    return float(points.weights @ standardiser.pull_back(standard_normal_log_density)(points.x))


def _maximise(start: TriangularMap, points: Points) -> TriangularMap:
    """Maximise the likelihood of `points` by L-BFGS, in units of each coefficient's Fisher information."""
    from scipy.optimize import minimize  # slow to import

    local = Linearisation(start, points.x)
    units = (local.coefficient_gradient(-local.z) ** 2 @ points.weights + 1e-12) ** -0.5

    def moved(step: np.ndarray) -> TriangularMap:
        return TriangularMap(start.terms, start.coefficients + units * step)

    def loss(step: np.ndarray) -> tuple[float, Array]:
        local = Linearisation(moved(step), points.x)
        values = standard_normal_log_density(local.z) + local.log_det
        return -values @ points.weights, -units * local.mean_coefficient_gradient(-local.z, points.weights)

    options = {"maxiter": 500, "maxcor": 30, "gtol": 5e-4}
    return moved(minimize(loss, np.zeros_like(units), jac=True, method="L-BFGS-B", options=options).x)


def _grow(training: Points, check: Points, max_order: int) -> TriangularMap:
    """Add terms to a linear map, until two rounds in a row haven't raised the likelihood of `check`.

    The maps are fitted to `training`, and the one that scores best on the held-out `check` is returned.
    """
    dim = training.x.shape[1]
    best = current = _maximise(TriangularMap(Terms.total_order(dim, 1)), training)
    stalls = 0
    for order in range(2, 2 + _MAX_ROUNDS):
        if new := _significant_terms(current, training, min(order, max_order)):
            current = _maximise(current.with_terms(Terms(dim, [*current.terms.terms, *new])), training)
        if _log_score(current, check) > _log_score(best, check):
            best, stalls = current, 0
        elif (stalls := stalls + 1) == 2:
            break
    return best


def _significant_terms(standardiser: TriangularMap, points: Points, order: int) -> list[Term]:
    """Choose up to two new polynomial terms for each of a map's components, by Rao's score test.

    A term is chosen only if the test shows clearly that it would raise the likelihood of `points`.
    """
    dim, root = standardiser.dim, np.sqrt(points.weights)
    # One term of full order, with a zero coefficient, gives us derivatives for every degree of the slopes.
    roomy = Terms(dim, [*standardiser.terms.terms, (0, (0,) * order)])
    local = Linearisation(standardiser.with_terms(roomy), points.x)
    by_part, table = local.part_gradient(-local.z) * root, hermite_table(points.x.T, order)

    def scores(k: int, listed: list[tuple[int, ...]]) -> np.ndarray:
        factors = padded([table_rows([j for j in used if j < k], dim) for used in listed])
        return by_part[[used.count(k) for used in listed], k] * products(table, factors)

    found = []
    for k in range(dim):
        present = [used for component, used in standardiser.terms.terms if component == k]
        # Two degrees at once, since a symmetric density has no use for the degree between.
        grown = [(*used, j) for used in present for j in range(k + 1)]
        grown += [(*used, j, j) for used in present for j in {*used, k}]
        grown += [(j, j, k) for j in range(k)]
        candidates = sorted({tuple(sorted(used)) for used in grown if len(used) <= order}.difference(present))
        span = np.linalg.qr(scores(k, present).T)[0]
        statistics = []
        for start in range(0, len(candidates), _CANDIDATE_BLOCK):
            novel = scores(k, candidates[start : start + _CANDIDATE_BLOCK])
            novel -= novel @ span @ span.T
            statistics += ((novel @ root) ** 2 / (novel**2 @ points.weights + 1e-300)).tolist()
        ranked = sorted(zip(statistics, candidates, strict=True), reverse=True)[:2]
        threshold = 2 * np.log(dim * max(len(candidates), 1)) + 4
        found += [(k, used) for statistic, used in ranked if statistic > threshold]
    return found
