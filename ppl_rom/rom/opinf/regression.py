"""Weighted least squares for a learnt model's operators, from sums whose size doesn't grow with the draws."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from ppl_rom.rom.opinf.terms import ModelTerms

ROUNDING = 1e-13  # of a Gram matrix, relative to its diagonal
TINY = 1e-60  # for a feature that is zero throughout


class SnapshotPairs(NamedTuple):
    """B steps in scaled coordinates, one a column."""

    before: np.ndarray  # (k, B)
    after: np.ndarray  # (k, B)
    p: np.ndarray  # (1 + q, B)
    u: np.ndarray  # (m, B)
    weights: np.ndarray  # (B,)


@dataclass(frozen=True)
class NormalEquations:
    """weights @ (gram + penalty) = cross, for the weighted mean of ‖target - weights @ features‖²."""

    terms: ModelTerms
    gram: np.ndarray  # (F, F)
    cross: np.ndarray  # (k, F)
    roughness: np.ndarray  # (F, F): the penalty's matrix, before its two sizes

    @classmethod
    def of_map(cls, terms: ModelTerms, chunks: Iterable[SnapshotPairs]) -> "NormalEquations":
        """For y' = f(y). The penalty is on the mean square of ∂f/∂y.

        So in directions that the draws leave open, a disturbance dies out.
        """
        rows = ((terms.features(s.before, s.p, s.u), s.after, s.weights) for s in chunks)
        gram, cross = _mean_products(terms, rows)
        return cls(
            terms, gram, cross, _slope_products(terms, gram) if terms.quadratic else np.eye(terms.size)
        )

    @classmethod
    def of_flow(
        cls, terms: ModelTerms, chunks: Iterable[SnapshotPairs], pilot: np.ndarray | None
    ) -> "NormalEquations":
        """For y' - y = ∫ f(y) dt over one step, which needs no derivatives and no neighbouring steps.

        With the weights of a `pilot` fit, the midpoint is Hermite's and the rule Simpson's, of order four.
        Without, it is the midpoint rule.
        """

        def averaged(steps: SnapshotPairs) -> np.ndarray:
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
        return cls(terms, *_mean_products(terms, rows), np.eye(terms.size))

    def penalised(self, linear: float, quadratic: float, anchored: bool) -> tuple[np.ndarray, np.ndarray]:
        """`gram` and `cross` under two ridge penalties, which pull f to zero, or if `anchored`, to y."""
        terms = self.terms
        roots = np.sqrt(np.where(terms.degrees == 2, quadratic, linear))
        if terms.constant:
            roots[0] = 0
        gram = self.roughness * roots
        gram *= roots[:, None]
        cross = self.cross + gram[terms.linear] if anchored else self.cross
        gram += self.gram
        np.fill_diagonal(gram, (1 + ROUNDING) * np.diag(gram) + TINY)
        return gram, cross

    def pseudo_inverse(self, cutoff: float) -> np.ndarray:
        """Without the features' singular values below `cutoff` times the largest."""
        return np.linalg.pinv(self.gram, rtol=max(cutoff**2, ROUNDING / 100), hermitian=True)


def _slope_products(terms: ModelTerms, gram: np.ndarray) -> np.ndarray:
    """E[∇φ·∇ψ] for the features φ and ψ of one parameter, and a plain ridge on those without the state."""
    blocks = 1 + terms.n_params
    modes, places = terms.modes[:, : terms.size // blocks], np.append(terms.linear, 0)
    moments = gram[np.ix_(places, places)]  # of (y, 1), so that the mode -1 is the constant
    products = np.diag((modes[0] < 0).astype(float))
    for (i, j), (m, n) in product((modes, modes[::-1]), repeat=2):  # ∂(yᵢyⱼ)/∂yᵢ · ∂(yₘyₙ)/∂yₘ
        products += ((i[:, None] == m) & (m >= 0)) * moments[j][:, n]
    return np.kron(np.eye(blocks), products)


def _mean_products(
    terms: ModelTerms, chunks: Iterable[tuple[np.ndarray, ...]]
) -> tuple[np.ndarray, np.ndarray]:
    """`gram` and `cross`, from chunks of features (F, B), targets (k, B) and weights (B,)."""
    gram, cross, total = np.zeros((terms.size, terms.size)), np.zeros((terms.rank, terms.size)), 0.0
    for features, targets, weights in chunks:
        roots = np.sqrt(weights)
        features = features * roots
        gram += features @ features.T
        cross += (targets * roots) @ features.T
        total += weights.sum()
    return gram / total, cross / total
