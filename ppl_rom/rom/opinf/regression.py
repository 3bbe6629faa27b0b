"""Weighted least squares for a model's weights, from sums whose size doesn't grow with the draws."""

from collections.abc import Iterable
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


class NormalEquations(NamedTuple):
    """weights @ (gram + penalty) = cross minimises the weighted mean of ‖target - weights @ features‖²."""

    terms: ModelTerms
    gram: np.ndarray  # (F, F)
    cross: np.ndarray  # (k, F)
    roughness: np.ndarray  # (F, F): the penalty's matrix, before its two sizes

    @classmethod
    def of_map(cls, terms: ModelTerms, chunks: Iterable[SnapshotPairs]) -> "NormalEquations":
        """Set up the fit of y' = f(y), where y' is the next state.

        The penalty is on the mean square of ∂f/∂y, so a disturbance dies out in directions that the draws
        leave open.
        """
        rows = ((terms.features(s.before, s.p, s.u), s.after, s.weights) for s in chunks)
        equations = cls._summed(terms, rows)
        if terms.quadratic:
            return equations._replace(roughness=_slope_products(terms, equations.gram))
        return equations

    @classmethod
    def of_flow(
        cls, terms: ModelTerms, chunks: Iterable[SnapshotPairs], pilot: np.ndarray | None
    ) -> "NormalEquations":
        """Set up the fit of y' - y = ∫ f(y) dt over one step. It needs no derivatives or neighbouring steps.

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

        return cls._summed(terms, ((averaged(s), s.after - s.before, s.weights) for s in chunks))

    @classmethod
    def _summed(cls, terms: ModelTerms, chunks: Iterable[tuple[np.ndarray, ...]]) -> "NormalEquations":
        """Sum chunks of features (F, B), targets (k, B) and weights (B,). The penalty is a plain ridge."""
        size, total = terms.size, 0.0
        gram, cross = np.zeros((size, size)), np.zeros((terms.rank, size))
        for features, targets, weights in chunks:
            roots = np.sqrt(weights)
            features *= roots
            gram += features @ features.T
            cross += (targets * roots) @ features.T
            total += weights.sum()
        return cls(terms, gram / total, cross / total, np.eye(size))

    def penalised(self, linear: float, quadratic: float, anchored: bool) -> tuple[np.ndarray, np.ndarray]:
        """Give `gram` and `cross` under two ridge penalties, which pull f to zero, or if `anchored`, to y."""
        penalties = np.where(self.terms.degrees == 2, quadratic, linear)
        roots = np.sqrt(penalties)
        if self.terms.constant:
            roots[0] = 0
        gram = self.roughness * roots
        gram *= roots[:, None]
        cross = self.cross + gram[self.terms.linear] if anchored else self.cross
        gram += self.gram
        np.fill_diagonal(gram, (1 + ROUNDING) * np.diag(gram) + TINY)
        return gram, cross

    def pseudo_inverse(self, cutoff: float) -> np.ndarray:
        """Invert `gram`, leaving out the features' singular values below `cutoff` times the largest."""
        return np.linalg.pinv(self.gram, rtol=max(cutoff**2, ROUNDING / 100), hermitian=True)


def _slope_products(terms: ModelTerms, gram: np.ndarray) -> np.ndarray:
    """Give E[∇φ·∇ψ] (F, F) for features φ and ψ of one parameter, and a ridge on those without the state."""
    modes = np.where(terms.table <= terms.rank, terms.table, 0)  # an input counts as the constant, 0
    places = np.append(0, terms.linear)
    moments = gram[np.ix_(places, places)]  # of (1, y)
    products = np.diag(modes[0] == 0).astype(float)
    for (i, j), (m, n) in product((modes, modes[::-1]), repeat=2):  # ∂(yᵢyⱼ)/∂yᵢ · ∂(yₘyₙ)/∂yₘ
        products += ((i[:, None] == m) & (m > 0)) * moments[j][:, n]
    return np.kron(np.eye(1 + terms.n_params), products)
