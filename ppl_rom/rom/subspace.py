"""A subspace that holds the snapshots' leading directions, with every snapshot's coordinates in it.

This is the only part that works on full states. Each extension takes two passes over the snapshots: one to
mix them into new directions, and one for the coordinates. Every ROM is then fitted in those coordinates.
The directions are random, but their seed is fixed and what they miss is measured.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from ppl_rom.memory import require_memory
from ppl_rom.rom.linalg import add_product, compress_rows, orthonormalise, panels, squared_lengths
from ppl_rom.rom.snapshots import Snapshots

SLACK = 0.02  # a squared error this far above the optimum is an error 1% above it
OVERSAMPLING = 26  # directions beyond those wanted
MIXED = 4  # snapshots in each of the first directions
SMALL = 256  # a subspace is complete from the start if that takes no more directions than this


class Subspace:
    """l orthonormal directions Q, which grow on demand, turned to be the weighted POD within their span."""

    def __init__(self, snapshots: Snapshots) -> None:
        self.snapshots = snapshots
        self.weights = snapshots.weights
        self.coordinates = np.empty((snapshots.shape[0], 0))  # (N, l): ⟨x, Q⟩
        self.energies = np.empty(snapshots.shape[0])  # (N,): ‖x‖²
        self.complete = False  # whether nothing but rounding is outside
        self.singular_values = np.empty(0)
        self._blocks: list[np.ndarray] = []  # orthonormal rows, as they were found
        self._turn = np.empty((0, 0))  # Q = turn @ blocks
        self._outside: np.ndarray | None = None
        self._sought = self._drawn = 0  # directions sought from the snapshots; those from all of them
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
        if self._outside is None:
            outside = np.maximum(self.energies - squared_lengths(self.coordinates), 0)
            if max(self.weights @ outside, self.noise_floor**2) < 1e-13 * self.total_energy:
                # The subtraction has fewer digits left than the draws have.
                outside = np.zeros_like(outside) if self.complete else self._measure_outside()
            self._outside = outside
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

    def lift(self, coordinates: np.ndarray, columns: slice = slice(None)) -> np.ndarray:
        """Coordinates (B, l) as working vectors (B, n)."""
        coordinates, blocks = coordinates @ self._turn, [block[:, columns] for block in self._blocks]
        vectors, start = coordinates[:, : len(blocks[0])] @ blocks[0], len(blocks[0])
        for block in blocks[1:]:
            add_product(vectors, coordinates[:, start : start + len(block)], block)
            start += len(block)
        return vectors

    def resolve(self, wanted: Callable[["Subspace"], int], guess: int) -> None:
        """Grow until the leading `wanted(self)` POD modes are within 1% of the optimal error.

        `guess` is how many to allow for at first.
        """
        if not self._sought:
            self._start(_oversampled(guess))
        while not self.complete:
            count = wanted(self)
            if _oversampled(count) > self._sought:
                self.widen(count if count < self.size else max(count, 2 * self._sought - OVERSAMPLING))
                continue
            # By interlacing, the optimum discards at least what is discarded inside Q. That certifies a
            # spectrum that falls fast. A slow one takes random directions, and then block Krylov steps.
            error = self.discarded()[min(count, self.size)]
            if self.covers(error) or count <= self._converged:
                return
            if self._drawn < count + 10:
                self._draw(count + 16 - self._drawn)
                continue
            self.extend(self.weights[:, None] * self.coordinates[:, : count + 10])
            if self.discarded()[min(count, self.size)] >= (1 - SLACK / 10) * error:
                self._converged = count

    def widen(self, count: int) -> None:
        """Grow to hold about `count` leading modes, without checking how well."""
        if not self.complete and _oversampled(count) > self._sought:
            self._draw(max(_oversampled(count) - self._sought, 16))

    def covers(self, squared_error: float) -> bool:
        """Whether all that is outside is too little to matter beside `squared_error`."""
        negligible = max(SLACK / (1 + SLACK) * squared_error, 100 * self.noise_floor**2)
        return self.complete or self.outside_energy <= negligible

    def extend(self, mixing: np.ndarray) -> None:
        """Add the directions mixingᵀ X, for `mixing` of shape (N, added)."""
        self._require_memory(mixing.shape[1])
        mixing = mixing / np.maximum(np.linalg.norm(mixing, axis=0), np.finfo(float).tiny)
        directions = np.zeros((mixing.shape[1], self.snapshots.shape[1]))
        with np.errstate(invalid="ignore", over="ignore"):
            for rows, chunk in self.snapshots:
                add_product(directions, mixing[rows].T, chunk)
        self.snapshots.require_finite(directions)
        self._append(directions)

    def _start(self, size: int) -> None:
        """Signed sums of a few snapshots cost next to nothing, and are often enough."""
        if self._capacity <= max(SMALL, 1.25 * size):
            self._draw(size)
            return
        self._require_memory(size)
        picks = self._rng.choice(len(self.weights), MIXED * size, p=self.weights / self.weights.sum())
        places = np.arange(len(picks)) % size, picks
        signs = self._rng.uniform(0.5, 1, len(picks)) * self._rng.choice([-1, 1], len(picks))
        self._sought = size
        self._append(self.snapshots.combine(sparse.csc_array((signs, places), (size, len(self.weights)))))
        self.complete = self.numerical_rank + 10 <= size and self.covers(0)

    def _draw(self, added: int) -> None:
        """Add random mixtures of all the snapshots. When some of them find nothing new, nothing is left."""
        known = self.numerical_rank if self._blocks else 0
        everything = self._capacity <= max(SMALL, 1.25 * (known + added))
        if everything:  # with some to spare, since a square random matrix is ill-conditioned
            added = self._capacity - known + 10
        self._require_memory(added)
        mixing = self._rng.uniform(-1, 1, (len(self.weights), added))
        mixing *= np.sqrt(self.weights)[:, None]
        self._sought, self._drawn = self._sought + added, self._drawn + added
        self.extend(mixing)
        self.complete |= everything or self.numerical_rank <= known + added - 10

    def _append(self, directions: np.ndarray) -> None:
        geometry, known = self.snapshots.geometry, self.size
        block = orthonormalise(directions, self._blocks, geometry.dual)
        dual = geometry.dual(block)
        by_direction = np.empty((known + len(block), len(self.weights)))  # the faster way round for BLAS
        by_direction[:known] = self.coordinates.T
        with np.errstate(invalid="ignore", over="ignore"):
            for rows, chunk in self.snapshots:
                np.matmul(dual, chunk.T, out=by_direction[known:, rows])
                if not self._blocks:
                    self.energies[rows] = geometry.squared_norms(chunk)
        self.snapshots.require_finite(self.energies)
        if self.total_energy == 0:
            raise ValueError("Every snapshot is zero, or equal to the centre: there is nothing to reduce.")
        self._blocks.append(block)
        (factor,) = compress_rows((by_direction * np.sqrt(self.weights)).T)
        _, self.singular_values, axes = np.linalg.svd(factor, full_matrices=False)
        self.coordinates = by_direction.T @ axes.T
        self._turn = np.hstack([axes[:, :known] @ self._turn, axes[:, known:]])
        self._outside = None

    def _measure_outside(self) -> np.ndarray:
        geometry, outside = self.snapshots.geometry, np.zeros_like(self.energies)
        for rows, chunk in self.snapshots:
            for columns in panels(*chunk.shape) if geometry.coupling is None else [slice(None)]:
                residual = chunk[:, columns] - self.lift(self.coordinates[rows], columns)
                outside[rows] += geometry.squared_norms(residual)
        return outside

    def _require_memory(self, added: int) -> None:
        count, width = self.snapshots.shape
        size = self.size + added
        require_memory(
            8 * (added * width + 4 * count * size + 4 * size**2),
            f"A subspace of {size:,} directions for {count:,} snapshots of {width:,} cells",
            "Ask for a lower rank or energy, or a larger cutoff.",
        )


def _oversampled(count: int) -> int:
    return count + max(OVERSAMPLING, count // 4)
