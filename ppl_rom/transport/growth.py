"""Grow a triangular map term by term, for a target that is already roughly N(0, I)."""

from collections.abc import Callable

import numpy as np

from ppl_rom.transport.points import Points
from ppl_rom.transport.quality import HostDensity, Quality, log_weights
from ppl_rom.transport.solver import Trial, minimise
from ppl_rom.transport.terms import Term, Terms, hermite_table, padded, products, table_rows
from ppl_rom.transport.triangular import RADIUS, TriangularMap

MAX_GROWN_TERMS = 800
_BATCH = 512  # training sets are multiples of this
_POINTS_PER_TERM = 8
_CHECK_POINTS = 1024
_MAX_ROUNDS = 12
_PROGRESS = 0.1  # the share by which a round must lower the diagnostic, to count as progress


def grow(
    target: HostDensity,
    rng: np.random.Generator,
    tolerance: float,
    max_order: int,
    exhausted: Callable[[], bool],
) -> TriangularMap:
    """Add terms and refit, until the diagnostic on held-out points is below `tolerance` or stops falling.

    Each round may use one more order than the last. A round without progress doubles the training points.
    """
    check = rng.standard_normal((_CHECK_POINTS, target.dim))
    best = TriangularMap(Terms.diagonal(target.dim))
    quality = Quality.of(log_weights(best, target, check))
    x = rng.standard_normal((_BATCH, target.dim))
    trial = Trial(best, target, Points.equal(x))
    stalls = 0
    for order in range(2, 2 + _MAX_ROUNDS):
        if stalls == 2 or exhausted():
            break
        terms = trial.map.terms
        new = _promising_terms(trial, min(order, max_order), tolerance)
        terms = Terms(target.dim, [*terms.terms, *new])
        count = max(_BATCH * -(-_POINTS_PER_TERM * len(terms) // _BATCH), len(x) * (2 if stalls else 1))
        x = np.vstack([x, rng.standard_normal((count - len(x), target.dim))])
        trial = minimise(Trial(trial.map.with_terms(terms), target, Points.equal(x)), 30, 0.03)
        candidate = _pruned(trial, tolerance)
        reached = Quality.of(log_weights(candidate, target, check))
        stalls += not reached.beats(quality, _PROGRESS)
        if reached.beats(quality):
            best, quality = candidate, reached
        if quality.diagnostic < tolerance:
            break
    return best


def _promising_terms(trial: Trial, order: int, tolerance: float) -> list[Term]:
    """The absent terms that promise most, among those that stand out from the sampling noise.

    Near the identity, the term (k, β) changes the log weight ℓ by a multiple of ψ_β with one more degree in
    xₖ. By Stein's identity, ℓ has the coefficient E[∂ₖℓ ψ_β] / √(βₖ + 1) there. So each gradient tells of
    every candidate at once. A candidate is a present term, or a low power of one variable, times a variable.
    """
    terms, x = trial.map.terms, trial.points.x.T
    table = hermite_table(x, order + 1, RADIUS)
    parents: list[dict] = [
        dict.fromkeys((j,) * degree for degree in range(min(order, 3)) for j in range(k + 1))
        for k in range(terms.dim)
    ]
    for k, variables in terms.terms:
        if len(variables) < order:
            parents[k][variables] = None

    gains: dict[Term, float] = {}
    for k, residual in enumerate(trial.residuals().T):
        for variables, mean in _significant_projections(residual, table, list(parents[k]), k, terms.dim):
            gains[k, variables] = mean**2 / (2 * variables.count(k) + 2)
    present = set(terms.terms)
    ranked = sorted((term for term in gains if term not in present), key=lambda term: -gains[term])
    room = min(max(len(terms), 24), MAX_GROWN_TERMS - len(terms))
    return [term for term in ranked[:room] if gains[term] > tolerance / (10 * len(terms))]


def _significant_projections(
    residual: np.ndarray, table: np.ndarray, parents: list[tuple[int, ...]], k: int, dim: int
) -> list[tuple[tuple[int, ...], float]]:
    """(β, E[residual ψ_β]) wherever that mean is clearly not zero, for β = a parent and one of x₀, …, xₖ."""
    count = len(residual)
    residual = residual - residual.mean()
    repeats = [(row, j) for row, parent in enumerate(parents) for j in set(parent)]
    listed = [*parents, *((*parents[row], j) for row, j in repeats)]
    weighted = residual * products(table, padded([table_rows(variables, dim) for variables in listed]))
    base, repeated = weighted[: len(parents)], weighted[len(parents) :]
    # A new variable only multiplies the parent's product; a repeated one changes a factor.
    x = table[1 : k + 2].T
    means, squares = base @ x / count, base**2 @ x**2 / count
    if repeats:
        index = tuple(np.transpose(repeats))
        means[index], squares[index] = repeated.mean(axis=1), (repeated**2).mean(axis=1)
    threshold = (
        2 * np.log(dim * means.size) + 2
    )  # on the squared z-score: beyond the largest of as many nulls
    rows, columns = np.nonzero(count * means**2 > threshold * (squares - means**2))
    found = zip(rows.tolist(), columns.tolist(), strict=True)
    return [(tuple(sorted((*parents[row], j))), means[row, j]) for row, j in found]


def _pruned(trial: Trial, tolerance: float) -> TriangularMap:
    """The map without the terms that do next to nothing."""
    transport, terms = trial.map, trial.map.terms
    with np.errstate(over="ignore"):
        effects = transport.coefficients**2 * (trial.jacobian**2 @ trial.weights) / 2
    idle = effects < tolerance / (100 * len(terms))
    kept = [
        (k, used) for (k, used), drop in zip(terms.terms, idle, strict=True) if not drop or used in [(), (k,)]
    ]
    return transport.with_terms(Terms(terms.dim, kept))
