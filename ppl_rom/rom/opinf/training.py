"""The draws' steps in scaled coordinates, and the weights that they give on any basis and in any setting."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ppl_rom.rom.opinf.constraints import fit_conserving, fit_stable
from ppl_rom.rom.opinf.regression import NormalEquations, SnapshotPairs
from ppl_rom.rom.opinf.terms import ModelTerms
from ppl_rom.rom.subspace.linalg import slices
from ppl_rom.rom.subspace.subspace import Spread, Subspace
from ppl_rom.rom.validation.windows import Windows, cut_windows
from ppl_rom.types import Array

CHUNK = 2**17  # feature values held at a time, though never those of under `FEWEST_IN_CHUNK` steps
FEWEST_IN_CHUNK = 512
SAMPLE, SAMPLE_PER_FEATURE = 2048, 8  # a sample has so many steps, or so many a feature if that is more
PILOT, PILOT_PER_FEATURE = 1e-9, 3  # the penalty and the steps of the fit that places each step's midpoint


class Setting(NamedTuple):
    """How a model is fitted. Penalties are on weights in coordinates whose mean square norm is one."""

    linear: float  # the ridge penalty on all but the constant and the quadratic terms
    quadratic: float  # the ridge penalty on the quadratic terms
    continuous: bool = False  # whether f is the state's rate of change, and not the next state
    conserving: bool = False  # whether the quadratic terms must preserve energy
    anchored: bool = False  # whether the penalty pulls a map to the identity, and not to zero

    @property
    def form(self) -> tuple[bool, ...]:
        """All but the sizes of the penalties."""
        return self.continuous, self.conserving, self.anchored

    @property
    def freedom(self) -> tuple[float, ...]:
        """A key that sorts the most constrained settings first."""
        return not self.conserving, -self.quadratic, -self.linear, self.continuous


class ScaledDraws(NamedTuple):
    """What every regression is made from: snapshots y = (coordinates - origin) / scale, and their forcing."""

    subspace: Subspace
    spread: Spread  # its origin and typical distance are that origin and scale
    fold_axes: list[np.ndarray]  # for each fold, the POD modes (l, l) of the others
    p: np.ndarray  # (P, 1 + q): one, and the standardised parameters
    u: np.ndarray  # (P, T - 1, m): the standardised inputs
    cutoff: float | None  # of a pseudo-inverse, which takes the place of the ridge penalties

    def gather(self, axes: np.ndarray, windows: Windows) -> tuple[np.ndarray, ...]:
        """Give the windows' y (1 + H, k, W) on `axes`, p (1 + q, W), u (H, m, W) and weights (H, W)."""
        origin, scale, _ = self.spread
        rows = windows.rows(self.subspace.snapshots.draws).T
        y = np.stack([axes @ (self.subspace.coordinates[at] - origin).T for at in rows])
        u = self.u[windows.trajectory, windows.times[:, 1:].T - 1]
        return y / scale, self.p[windows.trajectory].T, u.swapaxes(1, 2), windows.weights.T


@dataclass(frozen=True)
class Training:
    """The regression on one basis and some of the steps."""

    scaled: ScaledDraws
    terms: ModelTerms
    axes: np.ndarray  # (k, l)
    steps: np.ndarray  # (P, T)
    thorough: bool = False  # whether to use them all, or a sample

    def weights(self, setting: Setting, stable_at: np.ndarray | None = None) -> Array:
        """Solve for the weights (k, F). A linear map is made stable at the parameters `stable_at`."""
        equations, cutoff = self._flow if setting.continuous else self._map, self.scaled.cutoff
        gram, cross = equations.penalised(setting.linear, setting.quadratic, setting.anchored)
        if cutoff is None and stable_at is None and not setting.conserving:
            return np.linalg.solve(gram, cross.T).T
        inverse = np.linalg.inv(gram) if cutoff is None else equations.pseudo_inverse(cutoff)
        if setting.conserving:
            return fit_conserving(self.terms, cross, inverse)
        return cross @ inverse if stable_at is None else fit_stable(self.terms, cross, inverse, stable_at)

    @cached_property
    def _map(self) -> NormalEquations:
        return NormalEquations.of_map(self.terms, self._chunks())

    @cached_property
    def _flow(self) -> NormalEquations:
        few = self._chunks(max(FEWEST_IN_CHUNK, PILOT_PER_FEATURE * self.terms.size))
        gram, cross = NormalEquations.of_flow(self.terms, few, None).penalised(PILOT, PILOT, False)
        return NormalEquations.of_flow(self.terms, self._chunks(), np.linalg.solve(gram, cross.T).T)

    def _chunks(self, most: int | None = None) -> Iterator[SnapshotPairs]:
        """Yield a sample of `most` steps, a few at a time. By default, `thorough` decides how many."""
        if most is None and not self.thorough:
            most = max(SAMPLE, SAMPLE_PER_FEATURE * self.terms.size)
        windows = cut_windows(self.scaled.subspace.snapshots.draws, self.steps, 1, most)
        for some in slices(len(windows.trajectory), max(CHUNK // self.terms.size, FEWEST_IN_CHUNK)):
            (before, after), p, (u,), (weights,) = self.scaled.gather(self.axes, windows.part(some))
            yield SnapshotPairs(before, after, p, u, weights)
