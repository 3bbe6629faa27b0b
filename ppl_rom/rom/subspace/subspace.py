"""A subspace that holds the snapshots' leading directions, with every snapshot's coordinates in it.

This is the only part that works on full states. Each extension takes two passes over the snapshots: one to
mix them into new directions, and one for the coordinates. Every ROM is then fitted in those coordinates.
The directions are random, but their seed is fixed and what they miss is measured. `RUNGS` and `REFINEMENTS`
bound the number of extensions, whatever the size of the draws.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from ppl_rom.memory import require_memory
from ppl_rom.results.read import Trajectories
from ppl_rom.rom.subspace.geometry import InnerProduct, measure
from ppl_rom.rom.subspace.linalg import (
    add_product,
    compress_blocks,
    orthonormalise,
    row_blocks,
    squared_lengths,
)
from ppl_rom.rom.subspace.scratch import release, zeros_on_disk
from ppl_rom.rom.subspace.snapshots import Snapshots

if TYPE_CHECKING:
    from distributed import Client

SLACK = 0.02  # a squared error this far above the optimum is an error 1% above it
OVERSAMPLING = 26  # directions beyond those wanted
MIXED = 4  # snapshots in each of the first directions
SMALL = 256  # a subspace is complete from the start if that takes no more directions than this
RUNGS = (250, 750, 3000)  # the sizes that are tried for an unknown number of modes, before all directions
REFINEMENTS = 3  # extensions that improve the wanted modes: random directions, and then Krylov steps
RESIDENT = 2**26  # values of Q that are kept in memory when the draws aren't
# Subtracting squared coordinates tells what is outside down to the first of these shares of the energy. One
# pass that measures it is good down to the second, and another down to rounding.
RESOLUTIONS = (1e-13, 1e-21)


class Subspace:
    """l orthonormal directions Q, which grow on demand, turned to be the weighted POD within their span."""

    def __init__(self, snapshots: Snapshots) -> None:
        self.snapshots = snapshots
        self.weights = snapshots.weights
        self.coordinates = np.empty((snapshots.shape[0], 0))  # (N, l): ⟨x, Q⟩
        self.energies = np.empty(snapshots.shape[0])  # (N,): ‖x‖²
        self.complete = False  # whether nothing but rounding is outside
        self.singular_values = np.empty(0)
        self.frame = np.empty((0, 0))  # Q = frame @ blocks, so it relates coordinates to earlier ones
        self.sought = 0  # random directions asked of the snapshots
        self._drawn = 0  # those of them that mix all the snapshots
        self._blocks: list[np.ndarray] = []  # orthonormal rows, as they were found
        self._outside = np.empty(snapshots.shape[0])
        self._resolutions = list(RESOLUTIONS)
        self._converged = 0  # leading modes that a Krylov step no longer improved
        self._capacity = min(int(np.count_nonzero(self.weights)), snapshots.shape[1])
        self._rng = np.random.default_rng(0)

    @property
    def size(self) -> int:
        return len(self.singular_values)

    @property
    def total_energy(self) -> float:
        return float(self.weights @ self.energies)

    @property
    def outside(self) -> np.ndarray:
        """(N,): the part of each snapshot's energy that Q misses."""
        known = max(self.weights @ self._outside, self.noise_floor**2) / self.total_energy
        if self.complete and known < RESOLUTIONS[0]:
            return np.zeros_like(self._outside)
        if self._resolutions and known < self._resolutions[0]:
            self._outside = self.snapshots.residual_energies(self.coordinates @ self.frame, self._blocks)
            known = self.weights @ self._outside / self.total_energy
            self._resolutions = [each for each in self._resolutions[1:] if each < known]
        return self._outside

    @property
    def outside_energy(self) -> float:
        return float(self.weights @ self.outside)

    @property
    def noise_floor(self) -> float:
        """Singular values below this are rounding, of the stored draws or of the arithmetic."""
        stored = self.total_energy + self.weights.sum() * self.snapshots.geometry.center_energy()
        return 4 * self.snapshots.precision * np.sqrt(stored)

    @property
    def numerical_rank(self) -> int:
        """That of the snapshots if `complete`, and otherwise a lower bound."""
        return int(np.count_nonzero(self.singular_values > self.noise_floor))

    def discarded(self) -> np.ndarray:
        """The energy that POD leaves out at ranks 0, 1, 2, …"""
        return np.cumsum(np.append(self.singular_values**2, self.outside_energy)[::-1])[::-1]

    def lift(self, coordinates: np.ndarray, columns: slice | np.ndarray = slice(None)) -> np.ndarray:
        """Coordinates (B, l) as working vectors (B, n), or as those `columns` of them."""
        coordinates, start = coordinates @ self.frame, 0
        vectors = np.zeros((len(coordinates), self._blocks[0][:0, columns].shape[1]))
        for block in self._blocks:
            add_product(vectors, coordinates[:, start : start + len(block)], _columns(block, columns))
            start += len(block)
        return vectors

    def resolve(self, wanted: Callable[["Subspace"], int], guess: int) -> "Subspace":
        """Grow until the leading `wanted(self)` POD modes are within 1% of the optimal error.

        `guess` is how many to allow for at first.
        """
        if not self.sought:
            self._start(_oversampled(guess))
        for _ in range(REFINEMENTS):
            while not self._resolves(count := wanted(self)) and _oversampled(count) > self.sought:
                rungs = (max(size - self.sought, 16) for size in RUNGS if size >= _oversampled(count))
                self._draw(next(rungs, self._capacity))
            if self._resolves(count):
                return self
            self._refine(count)
        self._converged = max(self._converged, count)
        return self

    def widen(self, count: int) -> None:
        """Grow to hold about `count` leading modes, without checking how well."""
        if not self.complete and _oversampled(count) > self.sought:
            self._draw(max(_oversampled(count) - self.sought, 16))

    def covers(self, squared_error: float) -> bool:
        """Whether all that is outside is too little to matter beside `squared_error`."""
        negligible = max(SLACK / (1 + SLACK) * squared_error, 100 * self.noise_floor**2)
        return self.complete or self.outside_energy <= negligible

    def extend(self, mixing: np.ndarray) -> None:
        """Add the directions mixingᵀ X, for `mixing` of shape (N, added), which is overwritten."""
        self._require_memory(mixing.shape[1])
        mixing /= np.maximum(np.sqrt(squared_lengths(mixing.T)), np.finfo(float).tiny)
        directions = self._mixtures(mixing)
        del mixing  # as large as the coordinates to come
        self._append(directions)

    def _resolves(self, count: int) -> bool:
        """By interlacing, the optimum discards at least what is discarded inside Q: a certificate."""
        if self.complete or count <= self._converged:
            return True
        return count < self.size and self.covers(self.discarded()[count])

    def _refine(self, count: int) -> None:
        """For a spectrum that falls slowly: random directions if there are too few, or a Krylov step."""
        if self._drawn < count + 10:
            self._draw(count + 16 - self._drawn)
            return
        error = self.discarded()[min(count, self.size)]
        self.extend(self.weights[:, None] * self.coordinates[:, : count + 10])
        if self.discarded()[min(count, self.size)] >= (1 - SLACK / 10) * error:
            self._converged = count

    def _start(self, size: int) -> None:
        """Signed sums of a few snapshots cost next to nothing, and are often enough."""
        if self._capacity <= max(SMALL, 1.25 * size):
            self._draw(size)
            return
        self._require_memory(size)
        picks = self._rng.choice(len(self.weights), MIXED * size, p=self.weights / self.weights.sum())
        places = picks, np.arange(len(picks)) % size
        signs = self._rng.uniform(0.5, 1, len(picks)) * self._rng.choice([-1, 1], len(picks))
        self.sought = size
        self._append(self._mixtures(sparse.csr_array((signs, places), (len(self.weights), size))))
        self.complete = self.numerical_rank + 10 <= size and self.covers(0)

    def _draw(self, added: int) -> None:
        """Add random mixtures of all the snapshots. When some of them find nothing new, nothing is left."""
        known = self.numerical_rank if self._blocks else 0
        everything = self._capacity <= max(SMALL, 1.25 * (known + added))
        if everything:  # with some to spare, since a square random matrix is ill-conditioned
            added = self._capacity - known + 10
        self._require_memory(added)
        self.sought, self._drawn = self.sought + added, self._drawn + added
        self.extend(self._random_mixing(added))
        self.complete |= everything or self.numerical_rank <= known + added - 10

    def _random_mixing(self, added: int) -> np.ndarray:
        mixing = self._rng.uniform(-1, 1, (len(self.weights), added))
        mixing *= np.sqrt(self.weights)[:, None]
        return mixing

    def _mixtures(self, mixing: np.ndarray | sparse.csr_array) -> np.ndarray:
        added, width = mixing.shape[1], self.snapshots.shape[1]
        return self.snapshots.mix(mixing, zeros_on_disk(added, width) if self._spills(added) else None)

    def _spills(self, added: int) -> bool:
        """Whether that many more directions go to disk. A mass matrix needs whole vectors at once."""
        snapshots = self.snapshots
        too_many = (self.size + added) * snapshots.shape[1] > RESIDENT
        return too_many and not snapshots.in_memory and snapshots.geometry.coupling is None

    def _append(self, directions: np.ndarray) -> None:
        block = orthonormalise(directions, self._blocks, self.snapshots.geometry.dual)
        old, known = self.coordinates, self.size
        if self._blocks:
            new = self.snapshots.products(block)
        else:
            new, self.energies = self.snapshots.products_and_energies(block)
            self._outside = self.energies
        if self.total_energy == 0:
            raise ValueError("Every snapshot is zero, or equal to the centre: there is nothing to reduce.")
        self._blocks.append(block)
        self._outside = np.maximum(self._outside - squared_lengths(new), 0)

        def joined(rows: slice) -> np.ndarray:
            return np.hstack([old[rows], new[rows]]) if known else new[rows]

        roots = np.sqrt(self.weights)[:, None]
        (factor,) = compress_blocks([roots[rows] * joined(rows)] for rows in row_blocks(len(new)))
        _, self.singular_values, axes = np.linalg.svd(factor, full_matrices=False)
        self.coordinates = np.empty((len(new), len(axes)))
        for rows in row_blocks(len(new)):
            np.matmul(joined(rows), axes.T, out=self.coordinates[rows])
        self.frame = np.hstack([axes[:, :known] @ self.frame, axes[:, known:]])

    def _require_memory(self, added: int) -> None:
        count, width = self.snapshots.shape
        size = self.size + added
        require_memory(
            8 * ((0 if self._spills(added) else added * width) + 3 * count * size + 4 * size**2),
            f"A subspace of {size:,} directions for {count:,} snapshots of {width:,} cells",
            "Ask for a lower rank or energy, or a larger cutoff.",
        )


def _columns(block: np.ndarray, columns: slice | np.ndarray) -> np.ndarray:
    """block[:, columns]. Reading from a file maps the neighbouring pages too, so they are released often."""
    if isinstance(columns, slice):
        return block[:, columns]
    chosen = np.empty((len(block), len(columns)))
    for start in range(0, len(columns), 64):
        chosen[:, start : start + 64] = block[:, columns[start : start + 64]]
        release(block)
    return chosen


def _oversampled(count: int) -> int:
    return count + max(OVERSAMPLING, count // 4)


def span(
    draws: Trajectories,
    center: bool = False,
    scales: Mapping[str, float] | None = None,
    inner_product: InnerProduct = None,
    client: "Client | None" = None,
) -> Subspace:
    """Return the draws' subspace, with no directions yet, under `build_rom`'s options of the same names."""
    snapshots = Snapshots(draws, client=client)
    return Subspace(snapshots.with_geometry(measure(snapshots, center, scales, inner_product)))
