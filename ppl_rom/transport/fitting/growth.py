"""Grow a triangular map term by term, for a target that is already roughly N(0, I)."""

from collections.abc import Iterator
from math import ceil

import numpy as np

from ppl_rom.transport.fitting.coverage import TailPenalty, TailPoints
from ppl_rom.transport.fitting.solver import Limits, Problem, TrialMap, minimise
from ppl_rom.transport.points import Points
from ppl_rom.transport.quality import HostDensity, Quality, log_weights
from ppl_rom.transport.terms import Term, Terms, hermite_table, padded, products, table_rows
from ppl_rom.transport.triangular import TriangularMap

MAX_NEW_TERMS = 300  # beyond a shift and a scale for each variable
_BATCH = 512  # training sets are multiples of this
_POINTS_PER_TERM = 8
_WIDE_SHARE, _WIDE_SCALE = 0.3, 2.5
_TAIL_POINTS = 64  # from each round
_CHECK_POINTS = 1024
_MAX_ROUNDS = 12
_MAX_STEPS = 30  # in a round
_PROGRESS = 0.1  # the share by which a round must lower the diagnostic, to count as progress


def grow(
    target: HostDensity, rng: np.random.Generator, tolerance: float, max_order: int
) -> Iterator[TriangularMap]:
    """Fit a triangular map in rounds that each add polynomial terms, and yield the best so far after each.

    It stops once half the variance of the log importance weights, at held-out points, is below `tolerance` or
    stops falling. A round may use one more order than the last. After a round without progress, the training
    points are doubled and the significance test for new terms is relaxed.
    """
    dim, no_tails = target.dim, TailPoints.none(target.dim)
    check = rng.standard_normal((_CHECK_POINTS, dim))
    x = _wide_draws(_BATCH, dim, rng)
    best = current = TriangularMap(Terms.diagonal(dim))
    trial = TrialMap(current, Problem(target, _weighted(x), no_tails))
    tails, quality = trial.tail_points(_BATCH), Quality(np.inf, 1, -np.inf)
    stalls, stalled = 0, False
    for order in range(2, 2 + _MAX_ROUNDS):
        new = _promising_terms(trial, min(order, max_order), tolerance, lenient=stalls > 0)
        terms = Terms(dim, [*current.terms.terms, *new])
        needed = _BATCH * ceil(_POINTS_PER_TERM * len(terms) / _BATCH)
        count = max(needed, 2 * len(x) if stalled else len(x))
        x = np.vstack([x, _wide_draws(count - len(x), dim, rng)])
        can_flatten = any(len(used) > 1 and k in used for k, used in terms.terms)  # constant slopes can't
        problem = Problem(target, _weighted(x), tails if can_flatten else no_tails)
        trial = minimise(current.with_terms(terms), problem, Limits(float(tolerance), _MAX_STEPS, 0.01))
        tails = tails.join(trial.tail_points(_TAIL_POINTS))
        current = _pruned(trial, tolerance)
        reached = Quality.of(log_weights(current, target, check))
        # A map that has given up a tail looks better on its own draws than it is.
        penalty = TailPenalty(current, tails, reached.elbo + trial.divergence).value
        reached = reached._replace(diagnostic=reached.diagnostic + penalty)
        stalled = not reached.beats(quality, _PROGRESS)
        stalls += stalled
        if reached.beats(quality):
            best, quality = current, reached
        yield best
        if quality.diagnostic < tolerance or stalls == 2:
            return


def _wide_draws(count: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    """Draw from N(0, I), with one coordinate of some draws stretched, so that a fit sees all the tails."""
    x = rng.standard_normal((count, dim))
    rows = np.arange(round(_WIDE_SHARE * count))
    x[rows, (rows + rng.integers(dim)) % dim] *= _WIDE_SCALE
    return x


def _weighted(x: np.ndarray) -> Points:
    """Give draws that `_wide_draws` stretched the importance weights with which they stand for N(0, I)."""
    exponents = x**2 * (1 - _WIDE_SCALE**-2) / 2
    ratios = np.exp(exponents).mean(axis=1) / _WIDE_SCALE
    weights = 1 / (1 - _WIDE_SHARE + _WIDE_SHARE * ratios)
    return Points(x, weights / weights.sum())


def _promising_terms(trial: TrialMap, order: int, tolerance: float, lenient: bool) -> list[Term]:
    """Choose the new polynomial terms that promise to improve a map most, among those above sampling noise.

    Let ψ_β be the Hermite product with the degrees β. Near the identity, adding it to component k changes the
    log importance weight ℓ by a multiple of ψ_β with one more degree in xₖ. By Stein's identity, ℓ has the
    coefficient E[∂ₖℓ ψ_β] / √(βₖ + 1) there. So one batch of gradients scores every candidate at once. A
    candidate is a present term, or a low power of one variable, times a variable.
    """
    terms, x = trial.map.terms, trial.problem.points.x.T
    table = hermite_table(x, order + 1)
    gains: dict[Term, float] = {}
    for k, residual in enumerate(_tamed_residuals(trial).T):
        powers = [(j,) * degree for degree in range(min(order, 3)) for j in range(k + 1)]
        present = [used for component, used in terms.terms if component == k and len(used) < order]
        parents = list(dict.fromkeys(powers + present))
        means, squares = _moments(residual, table, parents, k, terms.dim)
        # The squared z-score must top about the largest that noise gives, or if lenient a typical one.
        threshold = 3 if lenient else 1.5 * np.log(terms.dim * means.size)
        significant = len(residual) * means**2 > threshold * (squares - means**2)
        for row, j in np.argwhere(significant).tolist():
            variables = tuple(sorted((*parents[row], j)))
            gains[k, variables] = means[row, j] ** 2 / (2 * variables.count(k) + 2)
    for term in terms.terms:
        gains.pop(term, None)
    ranked = sorted(gains, key=lambda term: -gains[term])
    wanted = 2 * terms.dim if lenient else len(terms)
    room = min(max(wanted, 24), MAX_NEW_TERMS + 2 * terms.dim - len(terms))
    least_gain = tolerance / (10 * len(terms))
    chosen = [term for term in ranked[: max(room, 0)] if gains[term] > least_gain]
    # Off centre, a power needs the one below it, which the larger term hides for now.
    return chosen + [(k, used[1:]) for k, used in chosen if len(set(used)) == 1]


def _tamed_residuals(trial: TrialMap) -> np.ndarray:
    """Centre and weight the log importance weights' gradients ``(N, dim)`` at the training points.

    One wild point would hide every signal, so they are clipped too.
    """
    residuals = trial.residuals()
    residuals -= trial.weights @ residuals
    cap = 4 * np.median(np.abs(residuals), axis=0)
    residuals = residuals.clip(-cap, cap)
    return (residuals - trial.weights @ residuals) * (len(residuals) * trial.weights[:, None])


def _moments(
    residual: np.ndarray, table: np.ndarray, parents: list[tuple[int, ...]], k: int, dim: int
) -> tuple[np.ndarray, np.ndarray]:
    """Find the mean and mean square of `residual` times each candidate term's Hermite product.

    A candidate is one of the products `parents`, with one more degree in one of the variables 0 to k. So both
    results are ``(parents, k + 1)``.
    """
    repeats = [(row, j) for row, parent in enumerate(parents) for j in set(parent)]
    listed = [*parents, *((*parents[row], j) for row, j in repeats)]
    weighted = residual * products(table, padded([table_rows(variables, dim) for variables in listed]))
    base, repeated = np.split(weighted, [len(parents)])
    # A new variable only multiplies the parent's product; a repeated one changes a factor.
    x = table[1 : k + 2].T
    means = base @ x / len(x)
    squares = base**2 @ x**2 / len(x)
    if repeats:
        index = tuple(np.transpose(repeats))
        means[index] = repeated.mean(axis=1)
        squares[index] = (repeated**2).mean(axis=1)
    return means, squares


def _pruned(trial: TrialMap, tolerance: float) -> TriangularMap:
    """Drop the terms of a fitted map that do next to nothing, or no more than fit the sampling noise."""
    transport, terms = trial.map, trial.map.terms
    curvatures = trial.jacobian**2 @ trial.weights + np.diag(trial.penalty.curvature())
    effects = curvatures * transport.coefficients**2 / 2
    noise = 3 * min(trial.divergence, 1) / len(trial.weights)
    least = max(tolerance / (100 * len(terms)), noise)
    pairs = zip(terms.terms, effects < least, strict=True)
    kept = [(k, used) for (k, used), idle in pairs if not idle or used in [(), (k,)]]
    return transport.with_terms(Terms(terms.dim, kept))
