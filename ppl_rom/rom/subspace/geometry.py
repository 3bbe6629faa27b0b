"""How distances between states are measured: a centre, a scale for each variable, and an inner product."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import sparse

from ppl_rom.data import tables
from ppl_rom.rom.states import Field, StateLayout

CellWeights: TypeAlias = ArrayLike | xr.DataArray | sparse.sparray  # or a mass matrix
InnerProduct: TypeAlias = CellWeights | Mapping[str, CellWeights] | None

# As shares of a variable's largest cell weight. In float32, cos(latitude) at a pole is -4e-8.
ROUNDING_BELOW_ZERO, LEAST_WEIGHT = 1e-6, 1e-16
FILL_RATIO = 1e6  # at the least weight, a value this many times the other cells' counts as 1% of theirs


class Geometry(NamedTuple):
    """The centring, scaling and inner product under which states of n cells are compared.

    A state x has the *working coordinates* w = stretch * (x - center), in which ⟨w, w'⟩ = wᵀ coupling w'.

    None stands for zero, one and the identity. `coupling` has a unit diagonal, so units never reach it.
    """

    center: np.ndarray | None = None  # (n,)
    stretch: np.ndarray | None = None  # (n,)
    coupling: sparse.csr_array | None = None  # (n, n)

    @property
    def is_identity(self) -> bool:
        return self.center is None and self.stretch is None

    def working(self, states: np.ndarray) -> np.ndarray:
        """Centre and scale NumPy or JAX states (B, n), in float64, copying only if need be."""
        vectors = states.astype(np.float64, copy=not self.is_identity)
        if self.center is not None:
            vectors -= self.center
        if self.stretch is not None:
            vectors *= self.stretch
        return vectors

    def dual(self, vectors: np.ndarray) -> np.ndarray:
        """Multiply centred, scaled states (B, n) by the inner product's matrix.

        The plain dot product of a resulting row with any w is then the inner product ⟨vector, w⟩.
        """
        return vectors if self.coupling is None else vectors @ self.coupling

    def squared_norms(self, vectors: np.ndarray) -> np.ndarray:
        """Give the squared norms (B,) of centred, scaled states (B, n) in this inner product.

        It takes NumPy or JAX arrays.
        """
        return vectors.__array_namespace__().vecdot(vectors, self.dual(vectors))

    def directions(self, vectors: np.ndarray) -> np.ndarray:
        """Convert scaled vectors (B, n) back to the state's own units, without adding the centre."""
        return vectors if self.stretch is None else vectors / self.stretch

    def functionals(self, vectors: np.ndarray) -> np.ndarray:
        """Give rows f (B, n) that take inner products with scaled `vectors` (B, n) from unscaled states.

        For a state x in its own units, f · (x - center) = ⟨vector, stretch * (x - center)⟩.
        """
        return self.dual(vectors) if self.stretch is None else self.dual(vectors) * self.stretch


def weighted_geometry(
    layout: StateLayout, center: np.ndarray | None, scales: Mapping[str, float], mass: sparse.csr_array | None
) -> Geometry:
    """Make the geometry that divides each variable by its scale, and then applies the matrix `mass`."""
    if mass is None and not scales:
        return Geometry(center)
    roots = np.ones(layout.size) if mass is None else np.sqrt(mass.diagonal())
    stretch = roots.copy()
    for name, scale in scales.items():
        stretch[layout.fields[name].columns] /= scale
    if mass is None or mass.count_nonzero() == layout.size:
        return Geometry(center, stretch)
    shrink = sparse.diags_array(1 / roots)
    return Geometry(center, stretch, (shrink @ mass @ shrink).tocsr())


def checked_scales(layout: StateLayout, scales: Mapping[str, float] | None) -> dict[str, float]:
    """Check the option `scales`, which gives a typical size for some of the state's variables."""
    if scales is None:
        return {}
    if not isinstance(scales, Mapping) or not set(scales) <= set(layout.fields):
        raise ValueError(f"scales must be a dict with keys among {list(layout.fields)}, not {scales!r}.")
    if not all(0 < float(scale) < np.inf for scale in scales.values()):
        raise ValueError(f"scales must be positive and finite, not {dict(scales)}.")
    return {name: float(scale) for name, scale in scales.items()}


def mass_matrix(
    layout: StateLayout, inner_product: InnerProduct, first: Mapping[str, xr.DataArray]
) -> sparse.csr_array | None:
    """Check the option `inner_product`, and give its matrix (n, n) over the cells that aren't masked.

    The `first` snapshot shows whether cells of zero weight hold fill values.
    """
    if inner_product is None:
        return None
    fields = layout.fields
    live = np.concatenate([~np.isnan(field.template.values).ravel() for field in fields.values()])
    if isinstance(inner_product, Mapping):
        if not set(inner_product) <= set(fields):
            raise ValueError(
                f"inner_product has keys {list(inner_product)}, but the state is {list(fields)}."
            )
        weights = dict.fromkeys(fields, 1.0) | dict(inner_product)
        blocks = [_variable_matrix(field, weights[name], first[name]) for name, field in fields.items()]
    elif sparse.issparse(inner_product) and np.shape(inner_product) == (live.size, live.size):
        blocks = [inner_product]
    else:
        blocks = [_variable_matrix(field, inner_product, first[name]) for name, field in fields.items()]
    mass = sparse.csr_array(sparse.block_diag(blocks, dtype=np.float64))[live][:, live]
    if not np.isfinite(mass.data).all() or (mass.diagonal() <= 0).any():
        raise ValueError(
            "inner_product must be finite, and positive on every cell that isn't masked. Of cell weights, "
            "some may be zero."
        )
    if abs(mass - mass.T).max() > 1e-6 * abs(mass).max():
        raise ValueError("inner_product must be a symmetric matrix.")
    return (mass + mass.T) / 2


def _variable_matrix(field: Field, weights: CellWeights, first: xr.DataArray) -> sparse.sparray:
    """Give one variable's inner product over all its cells, from a matrix or from cell weights.

    A weight of zero, as at a pole, becomes a negligible positive one. That cell then has no say in the modes,
    but they still have values there, so it is reconstructed and forecast like the others. Its value in the
    `first` snapshot must not be so large as to make up for that weight.
    """
    template = field.template
    if isinstance(weights, xr.DataArray):
        weights = field.aligned(weights.copy(False, tables.numbers(weights, "inner_product")))
    elif np.shape(weights) == (template.size, template.size):
        return sparse.coo_array(weights)
    try:
        if isinstance(weights, xr.DataArray):
            weights = weights.variable.set_dims(template.sizes).values
        diagonal = np.broadcast_to(np.asarray(weights, np.float64), template.shape).ravel()
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"inner_product has shape {np.shape(weights)}. For {template.name!r} it must be cell weights "
            f"that broadcast to {dict(template.sizes)}, or a {template.size} x {template.size} matrix."
        ) from error
    largest = diagonal[field.live].max()
    is_zero = (diagonal <= 0) & (diagonal >= -ROUNDING_BELOW_ZERO * largest)
    sizes = np.nan_to_num(np.abs(first.values.ravel(), dtype=np.float64))
    if largest > 0 and (fill := sizes[is_zero].max(initial=0)) > FILL_RATIO * (sizes[~is_zero].max() or 1):
        raise ValueError(
            f"{template.name!r} reaches {fill:.3g} in cells of zero weight, which would swamp the others. "
            "If that is a fill value, mask those cells with NaN, as .where(weights > 0) does."
        )
    return sparse.diags_array(np.where(is_zero, LEAST_WEIGHT * largest, diagonal))
