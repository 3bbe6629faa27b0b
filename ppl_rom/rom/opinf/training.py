"""The draws' steps in scaled coordinates, and a learnt model's weights on any basis and part of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ppl_rom.rom.opinf.constraints import fit_conserving, fit_stable
from ppl_rom.rom.opinf.regression import NormalEquations, SnapshotPairs
from ppl_rom.rom.opinf.terms import ModelTerms
from ppl_rom.rom.subspace.subspace import Subspace
from ppl_rom.rom.validation.windows import Windows, cut_windows

CHUNK = 2**17  # feature values held at a time, though never those of under `FEWEST_IN_CHUNK` steps
FEWEST_IN_CHUNK = 512
SAMPLE, SAMPLE_PER_FEATURE = 2048, 8  # a sample has so many steps, or so many a feature if that is more
PILOT, PILOT_PER_FEATURE = 1e-9, 3  # the penalty and the steps of the fit that places each step's midpoint


class Setting(NamedTuple):
    """How a model is fitted. Penalties are on weights in coordinates whose mean square norm is one."""

    linear: float  # the ridge penalty on all but the constant and the quadratic terms
    quadratic: float
    continuous: bool = False
    conserving: bool = False
    anchored: bool = False  # whether the penalty pulls a map to the identity, and not to zero


def extent(subspace: Subspace, centred: bool) -> tuple[np.ndarray, float, float]:
    """The `origin`, `scale` and `farthest` of `Scaled`."""
    weights = subspace.weights / subspace.weights.sum()
    origin = centred * (weights @ subspace.coordinates)
    squares = np.zeros_like(weights)  # mode by mode, since a large mean would cancel in ‖x‖² - ‖mean‖²
    for coordinate, middle in zip(subspace.coordinates.T, origin, strict=True):
        squares += np.square(coordinate - middle)
    scale = max(float(np.sqrt(weights @ squares)), float(subspace.noise_floor))
    return origin, scale, max(float(np.sqrt(squares[weights > 0].max())) / scale, 1)


@dataclass(frozen=True)
class Scaled:
    """Snapshots as y = (coordinates - origin) / scale, beside their standardised parameters and inputs."""

    subspace: Subspace
    origin: np.ndarray  # (l,)
    scale: float
    farthest: float  # the largest ‖y‖
    p: np.ndarray  # (P, 1 + q)
    u: np.ndarray  # (P, T - 1, m)

    @classmethod
    def of(cls, subspace: Subspace, centred: bool, p: np.ndarray, u: np.ndarray) -> "Scaled":
        return cls(subspace, *extent(subspace, centred), p, u)

    def states(self, axes: np.ndarray, windows: Windows) -> np.ndarray:
        """(H + 1, k, W), on the basis `axes` (k, l)."""
        rows = windows.snapshots(self.subspace.snapshots.draws).T
        return np.stack([axes @ (self.subspace.coordinates[at] - self.origin).T for at in rows]) / self.scale

    def forcing(self, windows: Windows) -> tuple[np.ndarray, np.ndarray]:
        """p (1 + q, W) and u (H, m, W)."""
        inputs = self.u[windows.trajectory[:, None], windows.steps()]
        return self.p[windows.trajectory].T, inputs.transpose(1, 2, 0)


@dataclass(frozen=True)
class Training:
    """The regression on one basis and some of the steps."""

    scaled: Scaled
    terms: ModelTerms
    axes: np.ndarray  # (k, l)
    wanted: np.ndarray  # (P, T - 1): the steps
    thorough: bool  # whether to use them all, or a sample
    cutoff: float | None  # in place of the ridge

    def weights(self, setting: Setting, stable_at: np.ndarray | None = None) -> np.ndarray:
        """(k, F). A linear map is made stable at the parameters `stable_at`."""
        equations = self._flow if setting.continuous else self._map
        gram, cross = equations.penalised(setting.linear, setting.quadratic, setting.anchored)
        if self.cutoff is None and stable_at is None and not setting.conserving:
            return np.linalg.solve(gram, cross.T).T
        inverse = np.linalg.inv(gram) if self.cutoff is None else equations.pseudo_inverse(self.cutoff)
        if setting.conserving:
            return fit_conserving(self.terms, cross, inverse)
        return cross @ inverse if stable_at is None else fit_stable(self.terms, cross, inverse, stable_at)

    @cached_property
    def _map(self) -> NormalEquations:
        return NormalEquations.of_map(self.terms, self._steps())

    @cached_property
    def _flow(self) -> NormalEquations:
        few = self._chunks(max(FEWEST_IN_CHUNK, PILOT_PER_FEATURE * self.terms.size))
        gram, cross = NormalEquations.of_flow(self.terms, few, None).penalised(PILOT, PILOT, False)
        return NormalEquations.of_flow(self.terms, self._steps(), np.linalg.solve(gram, cross.T).T)

    def _steps(self) -> Iterator[SnapshotPairs]:
        return self._chunks(None if self.thorough else max(SAMPLE, SAMPLE_PER_FEATURE * self.terms.size))

    def _chunks(self, most: int | None) -> Iterator[SnapshotPairs]:
        windows = cut_windows(self.scaled.subspace.snapshots.draws, self.wanted, 1, most)
        size = max(CHUNK // self.terms.size, FEWEST_IN_CHUNK)
        for start in range(0, len(windows.trajectory), size):
            part = Windows(*(each[start : start + size] for each in windows))
            (before, after), (p, u) = self.scaled.states(self.axes, part), self.scaled.forcing(part)
            yield SnapshotPairs(before, after, p, u[0], part.weights[:, 0])
