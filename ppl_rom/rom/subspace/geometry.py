"""How states are measured: their centre, each variable's scale, and the inner product."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import sparse

from ppl_rom.data import tables
from ppl_rom.rom.states import Field, StateLayout

if TYPE_CHECKING:
    from ppl_rom.rom.subspace.snapshots import Snapshots

CellWeights: TypeAlias = ArrayLike | xr.DataArray | sparse.sparray  # or a mass matrix
InnerProduct: TypeAlias = CellWeights | Mapping[str, CellWeights] | None


@dataclass(frozen=True)
class Geometry:
    """Working coordinates w = stretch * (x - center), in which ⟨w, w'⟩ = wᵀ coupling w'.

    None stands for zero, one and the identity. `coupling` has a unit diagonal, so units never reach it.
    """

    center: np.ndarray | None = None
    stretch: np.ndarray | None = None
    coupling: sparse.csr_array | None = None

    @property
    def is_identity(self) -> bool:
        return self.center is None and self.stretch is None and self.coupling is None

    def dual(self, vectors: np.ndarray) -> np.ndarray:
        """Rows d such that d · w = ⟨vector, w⟩."""
        return vectors if self.coupling is None else vectors @ self.coupling

    def squared_norms(self, vectors: np.ndarray) -> np.ndarray:
        return np.vecdot(vectors, self.dual(vectors))

    def center_energy(self) -> float:
        """The squared norm of what centring took away."""
        if self.center is None:
            return 0.0
        return float(self.squared_norms(self.center * (1 if self.stretch is None else self.stretch)))

    def directions(self, vectors: np.ndarray) -> np.ndarray:
        """Working vectors in the state's own units."""
        return vectors if self.stretch is None else vectors / self.stretch

    def functionals(self, vectors: np.ndarray) -> np.ndarray:
        """Rows f such that f · (x - center) = ⟨vector, w(x)⟩."""
        return self.dual(vectors) if self.stretch is None else self.dual(vectors) * self.stretch


def measure(
    snapshots: "Snapshots", center: bool, scales: Mapping[str, float] | None, inner_product: Any
) -> Geometry:
    """The geometry that `build_rom`'s options describe. Centring and missing scales take a pass each."""
    layout = snapshots.layout
    scales = _checked_scales(layout, scales)
    mass = _mass_matrix(layout, inner_product)
    weights = snapshots.weights / snapshots.weights.sum()
    unscaled = len(scales) < len(layout.fields) > 1
    mean = snapshots.mix(weights[:, None])[0] if center or unscaled else None
    origin = mean if center else None
    if mass is None and not scales and len(layout.fields) == 1:
        return Geometry(origin)

    root = np.ones(layout.size) if mass is None else np.sqrt(mass.diagonal())
    stretch = root.copy()
    if unscaled and mean is not None:
        scales = _spreads(layout, snapshots.variances(mean), mean, root, snapshots.precision) | scales
    for name, scale in scales.items():
        stretch[layout.fields[name].columns] /= scale
    if mass is None or mass.count_nonzero() == layout.size:
        return Geometry(origin, stretch)
    shrink = sparse.diags_array(1 / root)
    return Geometry(origin, stretch, (shrink @ mass @ shrink).tocsr())


def _spreads(
    layout: StateLayout, squares: np.ndarray, mean: np.ndarray, root: np.ndarray, precision: float
) -> dict[str, float]:
    """Each variable's standard deviation: by its size, a temperature in kelvin would hardly seem to vary.

    A constant one keeps its own size, so that its rounding stays small.
    """
    sizes = {}
    for name, field in layout.fields.items():
        cells = field.columns
        size = np.sqrt(np.average(squares[cells], weights=root[cells] ** 2))
        level = np.abs(mean[cells]).max()
        sizes[name] = float(size if size > 100 * precision * level else level or 1)
    return sizes


def _checked_scales(layout: StateLayout, scales: Mapping[str, float] | None) -> dict[str, float]:
    if scales is None:
        return {}
    if not isinstance(scales, Mapping) or not set(scales) <= set(layout.fields):
        raise ValueError(f"scales must be a dict with keys among {list(layout.fields)}, not {scales!r}.")
    if not all(0 < float(scale) < np.inf for scale in scales.values()):
        raise ValueError(f"scales must be positive and finite, not {dict(scales)}.")
    return {name: float(scale) for name, scale in scales.items()}


def _mass_matrix(layout: StateLayout, inner_product: Any) -> sparse.csr_array | None:
    """The inner product's matrix over the live cells."""
    if inner_product is None:
        return None
    fields = layout.fields
    sizes = [field.template.size for field in fields.values()]
    if isinstance(inner_product, Mapping):
        if not set(inner_product) <= set(fields):
            raise ValueError(
                f"inner_product has keys {list(inner_product)}, but the state is {list(fields)}."
            )
        blocks = [_block(field, inner_product.get(name, 1.0)) for name, field in fields.items()]
    elif sparse.issparse(inner_product) and inner_product.shape == (sum(sizes),) * 2:
        blocks = [inner_product]
    else:
        blocks = [_block(field, inner_product) for field in fields.values()]
    starts = np.cumsum([0, *sizes[:-1]])
    live = np.concatenate([start + field.live for start, field in zip(starts, fields.values(), strict=True)])
    mass = sparse.csr_array(sparse.block_diag(blocks, dtype=np.float64))[live][:, live]
    if not np.isfinite(mass.data).all() or (mass.diagonal() <= 0).any():
        raise ValueError("inner_product must be finite, and positive on every cell that isn't masked.")
    if abs(mass - mass.T).max() > 1e-6 * abs(mass).max():
        raise ValueError("inner_product must be a symmetric matrix.")
    return (mass + mass.T) / 2


def _block(field: Field, weights: Any) -> sparse.sparray:
    """One variable's matrix over all its cells, from a matrix or from cell weights."""
    template = field.template
    if np.shape(weights) == (template.size,) * 2 and not isinstance(weights, xr.DataArray):
        return sparse.coo_array(weights)
    if isinstance(weights, xr.DataArray):
        weights = field.aligned(weights.copy(False, tables.numbers(weights, "inner_product")))
    try:
        if isinstance(weights, xr.DataArray):
            weights = weights.variable.set_dims(template.sizes).values
        return sparse.diags_array(np.broadcast_to(np.asarray(weights, np.float64), template.shape).ravel())
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"inner_product has shape {np.shape(weights)}. For {template.name!r} it must be cell weights "
            f"that broadcast to {dict(template.sizes)}, or a {template.size} x {template.size} matrix."
        ) from error
