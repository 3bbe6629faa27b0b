"""Convert states to and from flat vectors under JAX. It is imported late, since POD and DMD don't need it."""

import sys
from collections.abc import Mapping

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from ppl_rom.data.snapshots import check_state_shape
from ppl_rom.rom.states import StateLayout
from ppl_rom.types import Array


def is_traced(state: object) -> bool:
    """Return True if JAX is tracing the state, or one of its variables."""
    jax = sys.modules.get("jax")
    values = state.values() if isinstance(state, Mapping) else [state]
    return jax is not None and any(isinstance(value, jax.core.Tracer) for value in values)


def as_jax(array: ArrayLike) -> Array:
    import jax.numpy as jnp

    return jnp.asarray(array.values if isinstance(array, xr.DataArray) else array)


def flatten(layout: StateLayout, state: ArrayLike | Mapping[str, ArrayLike]) -> Array:
    """Turn an array (*batch, *state), or a dict of them, into flat vectors of the unmasked cells, in JAX."""
    import jax.numpy as jnp

    variables, parts = layout.by_name(state), []
    for name, field in layout.fields.items():
        values = as_jax(variables[name])
        check_state_shape(values.shape, field.template)
        cells = values.reshape(*values.shape[: values.ndim - field.template.ndim], -1)
        parts.append(cells[..., field.live] if field.masked else cells)
    return jnp.concatenate(parts, axis=-1)


def unflatten(layout: StateLayout, vectors: Array) -> Array | dict[str, Array]:
    """Turn flat vectors into an array (*batch, *state), or a dict of them, with NaN in masked cells."""
    import jax.numpy as jnp

    outer, arrays = vectors.shape[:-1], {}
    for name, field in layout.fields.items():
        cells = vectors[..., field.columns]
        if field.masked:
            blank = jnp.full((*outer, field.template.size), np.nan, cells.dtype)
            cells = blank.at[..., field.live].set(cells)
        arrays[name] = cells.reshape(*outer, *field.template.shape)
    return arrays if len(arrays) > 1 else arrays.popitem()[1]
