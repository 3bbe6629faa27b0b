"""A subspace that holds the snapshots' leading directions, with every snapshot's coordinates in it.

This is the only part that works on full states. Each extension takes two passes over the snapshots: one to
mix them into new directions, and one for the coordinates. Every ROM is then fitted in those coordinates.
The directions are random, but their seed is fixed and what they miss is measured. `RUNGS` and `REFINEMENTS`
bound the number of extensions, whatever the size of the draws.

Throughout `rom`, P trajectories of T times make N snapshots of n cells. The subspace has l directions, and a
ROM keeps k modes. The *energy* of a vector is its squared norm, and that of the snapshots is a weighted sum.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import sqrt
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ppl_rom.memory import require_memory
from ppl_rom.results.read import Trajectories
from ppl_rom.rom.subspace import linalg
from ppl_rom.rom.subspace.geometry import InnerProduct, checked_scales, mass_matrix, weighted_geometry
from ppl_rom.rom.subspace.linalg import row_blocks, squared_lengths
from ppl_rom.rom.subspace.passes import Cluster
from ppl_rom.rom.subspace.scratch import release, zeros_on_disk
from ppl_rom.rom.subspace.snapshots import Snapshots

SLACK = 0.02  # a squared error this far above the optimum is an error 1% above it
OVERSAMPLING = 26  # directions beyond those wanted
MIXED = 4  # snapshots in each of the first directions
SMALL = 256  # a subspace is complete from the start if that takes no more directions than this
RUNGS = (250, 750, 3000)  # subspace sizes tried for an unknown number of modes, before the full rank
REFINEMENTS = 3  # extensions that improve the wanted modes: random directions, and then Krylov steps
RESIDENT = 2**26  # values of the directions that are kept in memory when the draws aren't
# The energy outside the subspace, found by subtraction, is good down to the first of these shares. One
# pass that measures it is good down to the second, and another down to rounding.
RESOLUTIONS = (1e-13, 1e-21)


class Spread(NamedTuple):
    """How far the snapshots lie from the point `origin`. Neither distance is below their rounding errors."""

    origin: np.ndarray  # the point's coordinates
    typical: float  # the root-mean-square distance
    largest: float


@dataclass(frozen=True, eq=False)
class Subspace:
    """An orthonormal basis Q of l directions, with the coordinates in it of all N snapshots.

    The directions are the snapshots' weighted POD modes within their own span. A subspace never changes.
    `resolve`, `widen` and `extend` read the draws and return a larger subspace, and `measure_outside` may
    read them too. Nothing else does.
    """

    snapshots: Snapshots
    coordinates: np.ndarray  # (N, l): ⟨x, Q⟩ for each snapshot x
    singular_values: np.ndarray  # (l,), of the weighted coordinates
    energies: np.ndarray  # (N,): ‖x‖²
    outside: np.ndarray  # (N,): the part of ‖x‖² that Q misses
    frame: np.ndarray  # (l, l): Q = frame @ blocks, so it relates these coordinates to a smaller subspace's
    blocks: tuple[np.ndarray, ...] = ()  # orthonormal rows of n cells, as they were found
    complete: bool = False  # whether nothing but rounding is outside
    sought: int = 0  # random directions that were asked of the snapshots
    drawn: int = 0  # those of them that mix all the snapshots
    converged: int = 0  # leading modes that a Krylov step no longer improved
    resolutions: tuple[float, ...] = RESOLUTIONS  # shares of the energy below which `outside` needs a pass
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))  # copied before use

    @property
    def weights(self) -> np.ndarray:
        return self.snapshots.weights

    @property
    def size(self) -> int:
        return len(self.singular_values)

    @property
    def total_energy(self) -> float:
        return float(self.weights @ self.energies)

    @property
    def outside_energy(self) -> float:
        return float(self.weights @ self.outside)

    @cached_property
    def noise_floor(self) -> float:
        """Singular values below this are rounding, of the stored draws or of the arithmetic."""
        geometry, stored = self.snapshots.geometry, self.total_energy
        if geometry.center is not None:  # the draws were rounded before their centre was taken away
            stored += self.weights.sum() * geometry.squared_norms(geometry.working(0 * geometry.center))
        return 4 * self.snapshots.precision * sqrt(stored)

    @property
    def numerical_rank(self) -> int:
        """The snapshots' numerical rank if the subspace is `complete`, and otherwise a lower bound on it."""
        return int(np.count_nonzero(self.singular_values > self.noise_floor))

    def discarded(self) -> np.ndarray:
        """Give the snapshots' weighted squared error under POD at each rank from 0 to `size`."""
        return linalg.tail_sums(np.append(self.singular_values**2, self.outside_energy))

    def covers(self, squared_error: float) -> bool:
        """Tell whether the snapshots' energy outside the subspace is negligible beside `squared_error`."""
        negligible = max(SLACK / (1 + SLACK) * squared_error, 100 * self.noise_floor**2)
        return self.complete or self.outside_energy <= negligible

    def spread(self, rank: int | None = None, centred: bool = True) -> Spread:
        """Measure the snapshots' typical and largest distance from their mean, or zero if not `centred`.

        Only their leading `rank` coordinates are used.
        """
        shares, points = self.weights / self.weights.sum(), self.coordinates[:, :rank]
        origin = shares @ points if centred else np.zeros(points.shape[1])
        # From the differences, since a large mean would cancel in ‖x‖² - ‖mean‖².
        squares = np.concatenate([squared_lengths(points[rows] - origin) for rows in row_blocks(len(points))])
        typical = max(sqrt(shares @ squares), self.noise_floor)
        return Spread(origin, typical, max(sqrt(squares[shares > 0].max()), typical))

    def lift(self, coordinates: np.ndarray, columns: slice | np.ndarray = slice(None)) -> np.ndarray:
        """Turn coordinates (B, l) in the subspace into centred, scaled states (B, n), or their `columns`."""
        coordinates, start = coordinates @ self.frame, 0
        vectors = np.zeros((len(coordinates), self.blocks[0][:0, columns].shape[1]))
        for block in self.blocks:
            linalg.add_product(vectors, coordinates[:, start : start + len(block)], _columns(block, columns))
            start += len(block)
        return vectors

    def resolve(self, wanted: Callable[["Subspace"], int], guess: int) -> "Subspace":
        """Return a subspace whose leading `wanted(subspace)` POD modes are within 1% of the optimal error.

        `guess` is how many modes to allow for at first.
        """
        grown = (self if self.blocks else self._start(_oversampled(guess))).measure_outside()
        for _ in range(REFINEMENTS):
            while not grown._resolves(count := wanted(grown)) and _oversampled(count) > grown.sought:
                rungs = (max(size - grown.sought, 16) for size in RUNGS if size >= _oversampled(count))
                grown = grown._draw(next(rungs, self._capacity)).measure_outside()
            if grown._resolves(count):
                return grown
            grown = grown._refine(count)
        return replace(grown, converged=max(grown.converged, count))

    def widen(self, count: int) -> "Subspace":
        """Return a subspace that holds about `count` leading modes, without checking how well."""
        missing = _oversampled(count) - self.sought
        return self if self.complete or missing <= 0 else self._draw(max(missing, 16))

    def extend(self, mixing: np.ndarray) -> "Subspace":
        """Return the subspace enlarged by linear combinations of the N snapshots.

        Each column of `mixing` (N, added) holds one combination's coefficients. It is overwritten.
        """
        mixing /= np.maximum(np.sqrt(squared_lengths(mixing.T)), np.finfo(float).tiny)
        directions = self._mixtures(mixing)
        del mixing  # as large as the coordinates to come
        return self._joined(directions)

    def measure_outside(self) -> "Subspace":
        """Return the subspace with each snapshot's squared residual, `outside`, accurate however small.

        That may take a pass over the draws. Until then, as after `widen` or `extend`, it is accurate only to
        1e-13 of the snapshots' total squared norm.
        """
        known = max(self.outside_energy, self.noise_floor**2) / self.total_energy
        if self.complete and known < RESOLUTIONS[0]:
            return replace(self, outside=np.zeros_like(self.outside)) if self.outside.any() else self
        if not self.resolutions or known >= self.resolutions[0]:
            return self
        outside = self.snapshots.residual_energies(self.coordinates @ self.frame, self.blocks)
        known = self.weights @ outside / self.total_energy
        return replace(self, outside=outside, resolutions=tuple(r for r in self.resolutions[1:] if r < known))

    @property
    def _capacity(self) -> int:
        """The highest rank that the snapshots could have."""
        return min(int(np.count_nonzero(self.weights)), self.snapshots.shape[1])

    def _resolves(self, count: int) -> bool:
        """Tell whether the leading `count` POD modes found so far are within 1% of the optimal error.

        By the interlacing of singular values, the optimal modes discard at least what these discard inside
        the subspace. So if little is outside it, that is a proof.
        """
        if self.complete or count <= self.converged:
            return True
        return count < self.size and self.covers(self.discarded()[count])

    def _refine(self, count: int) -> "Subspace":
        """Improve `count` modes of a slowly falling spectrum, by random directions or by a Krylov step."""
        if self.drawn < count + 10:
            return self._draw(count + 16 - self.drawn).measure_outside()
        leading = self.coordinates[:, : count + 10]
        grown = self.extend(self.weights[:, None] * leading).measure_outside()
        before, after = (each.discarded()[min(count, each.size)] for each in (self, grown))
        return replace(grown, converged=count) if after >= (1 - SLACK / 10) * before else grown

    def _start(self, size: int) -> "Subspace":
        """Find the first directions. Signed sums of a few snapshots cost little, and are often enough."""
        if self._capacity <= max(SMALL, 1.25 * size):
            return self._draw(size)
        rng, count = deepcopy(self.rng), len(self.weights)
        picks = rng.choice(count, MIXED * size, p=self.weights / self.weights.sum())
        signs = rng.uniform(0.5, 1, len(picks)) * rng.choice([-1, 1], len(picks))
        mixing = sparse.csr_array((signs, (picks, np.arange(len(picks)) % size)), (count, size))
        grown = self._joined(self._mixtures(mixing)).measure_outside()
        complete = grown.numerical_rank + 10 <= size and grown.covers(0)
        return replace(grown, complete=complete, sought=size, rng=rng)

    def _draw(self, added: int) -> "Subspace":
        """Return the subspace enlarged by `added` random linear combinations of all the snapshots.

        If several of them fail to raise the rank, the snapshots have no directions left, and the result is
        marked `complete`. If the snapshots can't have many more directions, all of them are sought at once.
        """
        known, rng = self.numerical_rank, deepcopy(self.rng)
        everything = self._capacity <= max(SMALL, 1.25 * (known + added))
        if everything:  # with some to spare, since a square random matrix is ill-conditioned
            added = self._capacity - known + 10
        self._require_memory(added)  # before the mixing matrix is made
        grown = self.extend(_random_mixing(rng, self.weights, added))
        complete = everything or grown.numerical_rank <= known + added - 10
        sought, drawn = self.sought + added, self.drawn + added
        return replace(grown, complete=complete, sought=sought, drawn=drawn, rng=rng)

    def _mixtures(self, mixing: np.ndarray | sparse.csr_array) -> np.ndarray:
        """Form the combinations of snapshots that `mixing`'s columns give, in memory or a scratch file."""
        added, width = mixing.shape[1], self.snapshots.shape[1]
        self._require_memory(added)
        return self.snapshots.mix(mixing, zeros_on_disk(added, width) if self._spills(added) else None)

    def _spills(self, added: int) -> bool:
        """Tell whether that many more directions go to disk. A mass matrix needs whole vectors in memory."""
        too_many = (self.size + added) * self.snapshots.shape[1] > RESIDENT
        return too_many and not self.snapshots.in_memory and self.snapshots.geometry.coupling is None

    def _joined(self, directions: np.ndarray) -> "Subspace":
        """Return the subspace with `directions` (m, n) added, and its whole basis rotated to POD modes.

        It reads the draws once, for the new coordinates. `directions` is overwritten.
        """
        block = linalg.orthonormalise(directions, self.blocks, self.snapshots.geometry.dual)
        if self.blocks:
            new, energies, outside = self.snapshots.products(block), self.energies, self.outside
        else:
            new, energies = self.snapshots.products_and_energies(block)
            outside = energies
        if self.weights @ energies == 0:
            raise ValueError("Every snapshot is zero, or equal to the centre: there is nothing to reduce.")

        def both(rows: slice) -> np.ndarray:
            return np.hstack([self.coordinates[rows], new[rows]]) if self.size else new[rows]

        roots = np.sqrt(self.weights)[:, None]
        (factor,) = linalg.compress_blocks([roots[rows] * both(rows)] for rows in row_blocks(len(new)))
        _, values, axes = np.linalg.svd(factor, full_matrices=False)
        coordinates = np.empty((len(new), len(axes)))
        for rows in row_blocks(len(new)):
            np.matmul(both(rows), axes.T, out=coordinates[rows])
        on_old, on_new = np.hsplit(axes, [self.size])
        frame = np.hstack([on_old @ self.frame, on_new])
        outside = np.maximum(outside - squared_lengths(new), 0)
        grown = replace(self, coordinates=coordinates, singular_values=values, energies=energies)
        return replace(grown, outside=outside, frame=frame, blocks=(*self.blocks, block))

    def _require_memory(self, added: int) -> None:
        """Raise if a subspace with `added` more directions wouldn't fit in memory."""
        count, width = self.snapshots.shape
        size, directions = self.size + added, 0 if self._spills(added) else added * width
        require_memory(
            8 * (directions + 3 * count * size + 4 * size**2),
            f"A subspace of {size:,} directions for {count:,} snapshots of {width:,} cells",
            "Ask for a lower rank or energy, or a larger cutoff.",
        )


def span(
    draws: Trajectories,
    center: bool = False,
    scales: Mapping[str, float] | None = None,
    inner_product: InnerProduct = None,
    client: Cluster = None,
) -> Subspace:
    """Return the draws' subspace, with no directions yet, under `build_rom`'s options of the same names.

    Centring takes one pass over the draws. If one of several variables has no scale, finding it takes two.
    """
    snapshots = Snapshots(draws, client)
    layout, shares = snapshots.layout, snapshots.weights / snapshots.weights.sum()
    scales, mass = checked_scales(layout, scales), mass_matrix(layout, inner_product, snapshots.first)
    lacks_scale = len(layout.fields) > max(len(scales), 1)
    mean = snapshots.mix(shares[:, None])[0] if center or lacks_scale else None
    if lacks_scale and mean is not None:
        cell_weights = np.ones(layout.size) if mass is None else mass.diagonal()
        scales = snapshots.deviations(mean, cell_weights) | scales
    snapshots = snapshots.with_geometry(weighted_geometry(layout, mean if center else None, scales, mass))
    zeros = np.zeros_like(shares)
    return Subspace(snapshots, np.empty((len(shares), 0)), np.empty(0), zeros, zeros, np.empty((0, 0)))


def _random_mixing(rng: np.random.Generator, weights: np.ndarray, added: int) -> np.ndarray:
    """Draw coefficients (snapshots, added) for random combinations, scaled by the weights' square roots."""
    mixing = rng.uniform(-1, 1, (len(weights), added))
    mixing *= np.sqrt(weights)[:, None]
    return mixing


def _columns(block: np.ndarray, columns: slice | np.ndarray) -> np.ndarray:
    """Take block[:, columns]. Reading a file maps the neighbouring pages too, so they are released often."""
    if isinstance(columns, slice):
        return block[:, columns]
    chosen = np.empty((len(block), len(columns)))
    for some in linalg.slices(len(columns), 64):
        chosen[:, some] = block[:, columns[some]]
        release(block)
    return chosen


def _oversampled(count: int) -> int:
    """Give the number of random directions to draw in order to capture `count` modes."""
    return count + max(OVERSAMPLING, count // 4)
