"""Weighted least squares for a learnt model's operators, from sums whose size doesn't grow with the draws."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ppl_rom.rom.terms import Terms

ROUNDING = 1e-13  # of a Gram matrix, relative to its diagonal
TINY = 1e-60  # for a feature that is zero throughout


class Steps(NamedTuple):
    """B steps in scaled coordinates, one a column."""

    before: np.ndarray  # (k, B)
    after: np.ndarray  # (k, B)
    p: np.ndarray  # (1 + q, B)
    u: np.ndarray  # (m, B)
    weights: np.ndarray  # (B,)


@dataclass(frozen=True)
class NormalEquations:
    """weights @ (gram + penalties) = cross, for the weighted mean of ‖target - weights @ features‖²."""

    terms: Terms
    gram: np.ndarray  # (F, F)
    cross: np.ndarray  # (k, F)
    emphasis: np.ndarray  # (F,): of the penalty on each feature

    @classmethod
    def of_map(cls, terms: Terms, chunks: Iterable[Steps]) -> "NormalEquations":
        """For y' = f(y). The penalty is on the mean square of ∂f/∂y, as if the modes were uncorrelated.

        So in directions that the draws leave open, a disturbance dies out.
        """
        rows = ((terms.features(s.before, s.p, s.u), s.after, s.weights) for s in chunks)
        gram, cross = _mean_products(terms, rows)
        left, right = terms.modes
        variances = np.diag(gram)[terms.degrees == 1][: terms.rank]
        slopes = (variances[left] + variances[right]) * (1 + (left == right))
        return cls(terms, gram, cross, np.where(terms.degrees == 2, slopes, 1))

    @classmethod
    def of_flow(cls, terms: Terms, chunks: Iterable[Steps], pilot: np.ndarray | None) -> "NormalEquations":
        """For y' - y = ∫ f(y) dt over one step, which needs no derivatives and no neighbouring steps.

        With the weights of a `pilot` fit, the midpoint is Hermite's and the rule Simpson's, of order four.
        Without, it is the midpoint rule.
        """

        def averaged(steps: Steps) -> np.ndarray:
            before, after, p, u, _ = steps
            middle = (before + after) / 2
            if pilot is None:
                return terms.features(middle, p, u)
            first, last = terms.features(before, p, u), terms.features(after, p, u)
            features = terms.features(middle + (pilot @ first - pilot @ last) / 8, p, u)
            features *= 4
            features += first
            features += last
            features /= 6
            return features

        rows = ((averaged(s), s.after - s.before, s.weights) for s in chunks)
        return cls(terms, *_mean_products(terms, rows), np.ones(terms.size))

    def solve(self, linear: float, quadratic: float) -> np.ndarray:
        """(k, F): the weights under these two ridge penalties."""
        return np.linalg.solve(self._penalised(linear, quadratic), self.cross.T).T

    def inverse(self, linear: float, quadratic: float) -> np.ndarray:
        return np.linalg.inv(self._penalised(linear, quadratic))

    def pseudo_inverse(self, cutoff: float) -> np.ndarray:
        """Without the features' singular values below `cutoff` times the largest."""
        return np.linalg.pinv(self.gram, rtol=max(cutoff**2, ROUNDING / 100), hermitian=True)

    def _penalised(self, linear: float, quadratic: float) -> np.ndarray:
        penalties = self.emphasis * np.where(self.terms.degrees == 2, quadratic, linear)
        if self.terms.constant:
            penalties[0] = 0
        return self.gram + np.diag(penalties + ROUNDING * np.diag(self.gram) + TINY)


def _mean_products(terms: Terms, chunks: Iterable[tuple[np.ndarray, ...]]) -> tuple[np.ndarray, np.ndarray]:
    """`gram` and `cross`, from chunks of features (F, B), targets (k, B) and weights (B,)."""
    gram, cross, total = np.zeros((terms.size, terms.size)), np.zeros((terms.rank, terms.size)), 0.0
    for features, targets, weights in chunks:
        roots = np.sqrt(weights)
        features = features * roots
        gram += features @ features.T
        cross += (targets * roots) @ features.T
        total += weights.sum()
    return gram / total, cross / total
