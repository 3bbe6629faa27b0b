"""The data of operator inference in scaled coordinates, and the regression that fits weights to them."""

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
    """A regressed model's hyperparameters: its two ridge penalties and its form.

    The penalties are on weights in coordinates whose mean square norm is one.
    """

    linear: float  # the ridge penalty on all but the constant and the quadratic terms
    quadratic: float  # the ridge penalty on the quadratic terms
    continuous: bool = False  # whether f is the state's rate of change, and not the next state
    conserving: bool = False  # whether the quadratic terms must preserve energy
    anchored: bool = False  # whether the penalty pulls a map to the identity, and not to zero

    @property
    def form(self) -> tuple[bool, ...]:
        """The model's structure, without its penalties: (continuous, conserving, anchored)."""
        return self.continuous, self.conserving, self.anchored

    @property
    def freedom(self) -> tuple[float, ...]:
        """A sort key that puts energy-preserving models first, and then those with heavier penalties."""
        return not self.conserving, -self.quadratic, -self.linear, self.continuous


class ScaledDraws(NamedTuple):
    """The data of every regression: snapshots y = (coordinates - origin) / scale, parameters and inputs."""

    subspace: Subspace
    spread: Spread  # its origin and typical distance are that origin and scale
    fold_axes: list[np.ndarray]  # for each fold, the POD modes (l, l) of the others
    p: np.ndarray  # (P, 1 + q): one, and the standardised parameters
    u: np.ndarray  # (P, T - 1, m): the standardised inputs
    cutoff: float | None  # of a pseudo-inverse, which takes the place of the ridge penalties

    def gather(self, axes: np.ndarray, windows: Windows) -> tuple[np.ndarray, ...]:
        """Collect the regression's data along W stretches of trajectory of H steps each.

        Returns the scaled states (1 + H, k, W) on the k `axes`, the parameters below a row of ones
        (1 + q, W), the inputs (H, m, W) and the steps' weights (H, W).
        """
        origin, scale, _ = self.spread
        rows = windows.rows(self.subspace.snapshots.draws).T
        y = np.stack([axes @ (self.subspace.coordinates[at] - origin).T for at in rows])
        u = self.u[windows.trajectory, windows.times[:, 1:].T - 1]
        return y / scale, self.p[windows.trajectory].T, u.swapaxes(1, 2), windows.weights.T


@dataclass(frozen=True)
class Training:
    """The regression of a model's weights on the basis `axes`, from the time steps that `steps` marks."""

    scaled: ScaledDraws
    terms: ModelTerms
    axes: np.ndarray  # (k, l)
    steps: np.ndarray  # (P, T)
    thorough: bool = False  # whether to use all those steps, or a sample

    def weights(self, setting: Setting, stable_at: np.ndarray | None = None) -> Array:
        """Solve for the weights (modes, features), with the form and penalties of `setting`.

        A linear map is made stable at the parameters `stable_at`, if they are given.
        """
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
        """The continuous-time model's normal equations. A rough first fit places each step's midpoint."""
        few = self._chunks(max(FEWEST_IN_CHUNK, PILOT_PER_FEATURE * self.terms.size))
        gram, cross = NormalEquations.of_flow(self.terms, few, None).penalised(PILOT, PILOT, False)
        return NormalEquations.of_flow(self.terms, self._chunks(), np.linalg.solve(gram, cross.T).T)

    def _chunks(self, most: int | None = None) -> Iterator[SnapshotPairs]:
        """Yield the snapshot pairs of at most `most` sampled steps, a few at a time.

        By default it takes all steps if `thorough`, and otherwise a sample that grows with the model's size.
        """
        if most is None and not self.thorough:
            most = max(SAMPLE, SAMPLE_PER_FEATURE * self.terms.size)
        windows = cut_windows(self.scaled.subspace.snapshots.draws, self.steps, 1, most)
        for some in slices(len(windows.trajectory), max(CHUNK // self.terms.size, FEWEST_IN_CHUNK)):
            (before, after), p, (u,), (weights,) = self.scaled.gather(self.axes, windows.part(some))
            yield SnapshotPairs(before, after, p, u, weights)
