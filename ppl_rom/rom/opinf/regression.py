"""Weighted least squares for a model's weights, from sums whose size doesn't grow with the draws."""

from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

import numpy as np

from ppl_rom.rom.opinf.terms import ModelTerms

ROUNDING = 1e-13  # of a Gram matrix, relative to its diagonal
TINY = 1e-60  # for a feature that is zero throughout


class SnapshotPairs(NamedTuple):
    """B time steps, one a column: the scaled states before and after, parameters `p` and inputs `u`."""

    before: np.ndarray  # (k, B)
    after: np.ndarray  # (k, B)
    p: np.ndarray  # (1 + q, B): a one, and then the q standardised parameters
    u: np.ndarray  # (m, B)
    weights: np.ndarray  # (B,)


class NormalEquations(NamedTuple):
    """The normal equations of a penalised regression of k targets on F features.

    The solution of weights @ (gram + penalty) = cross minimises the weighted mean of ‖target - weights @
    features‖², plus the penalty.
    """

    terms: ModelTerms
    gram: np.ndarray  # (F, F)
    cross: np.ndarray  # (k, F)
    roughness: np.ndarray  # (F, F): the penalty's matrix, before the two ridge strengths scale it

    @classmethod
    def of_map(cls, terms: ModelTerms, chunks: Iterable[SnapshotPairs]) -> "NormalEquations":
        """Set up the fit of a discrete-time model y' = f(y), from the state y to the next state y'.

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
        """Set up the fit of a continuous-time model dy/dt = f(y), from each step's change y' - y = ∫ f(y) dt.

        It needs no derivatives or neighbouring steps. Given the weights of a rough `pilot` fit, the integral
        is by Simpson's rule with a Hermite-interpolated midpoint, of order four. Without, it is by the
        midpoint rule.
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
        """Give `gram` and `cross` with a ridge penalty on the `quadratic` terms, and `linear` on the others.

        The constant term has none. The penalties pull the model to zero, or if `anchored`, to the identity
        map.
        """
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
    """Make the matrix (F, F) of a penalty on the mean squared gradient of the model in the state.

    For features φ and ψ that multiply the same parameter, the entry is E[∇φ·∇ψ], from the moments in `gram`.
    Features without the state get a plain ridge.
    """
    modes = np.where(terms.table <= terms.rank, terms.table, 0)  # an input counts as the constant, 0
    places = np.append(0, terms.linear)
    moments = gram[np.ix_(places, places)]  # of (1, y)
    products = np.diag(modes[0] == 0).astype(float)
    for (i, j), (m, n) in product((modes, modes[::-1]), repeat=2):  # ∂(yᵢyⱼ)/∂yᵢ · ∂(yₘyₙ)/∂yₘ
        products += ((i[:, None] == m) & (m > 0)) * moments[j][:, n]
    return np.kron(np.eye(1 + terms.n_params), products)
