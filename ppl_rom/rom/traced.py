"""States to and from flat vectors under JAX, which POD and DMD load for nothing else."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from ppl_rom.rom.states import StateLayout


def is_traced(state: Any) -> bool:
    jax = sys.modules.get("jax")
    values = state.values() if isinstance(state, Mapping) else [state]
    return jax is not None and any(isinstance(value, jax.core.Tracer) for value in values)


def as_jax(array: Any) -> Any:
    import jax.numpy as jnp

    return jnp.asarray(array.values if isinstance(array, xr.DataArray) else array)


def flatten(layout: StateLayout, state: Any) -> Any:
    """(*batch, n), from an array (*batch, *state) or a dict of them."""
    import jax.numpy as jnp

    if len(layout.fields) > 1 and not (isinstance(state, Mapping) and set(layout.fields) <= set(state)):
        raise ValueError(f"This ROM's state is a dict of the variables {list(layout.fields)}.")
    parts = []
    for name, field in layout.fields.items():
        values, shape = as_jax(state[name] if isinstance(state, Mapping) else state), field.template.shape
        outer = values.shape[: max(values.ndim - len(shape), 0)]
        if values.shape != (*outer, *shape):
            raise ValueError(f"{name!r} has shape {values.shape}, which must end in the state's: {shape}.")
        cells = values.reshape(*outer, -1)
        parts.append(cells[..., field.live] if field.masked else cells)
    return jnp.concatenate(parts, axis=-1)


def unflatten(layout: StateLayout, vectors: Any) -> Any:
    """The inverse of `flatten`, with NaN in masked cells."""
    import jax.numpy as jnp

    outer, arrays = vectors.shape[:-1], {}
    for name, field in layout.fields.items():
        cells = vectors[..., field.columns]
        if field.masked:
            cells = (
                jnp.full((*outer, field.template.size), np.nan, cells.dtype).at[..., field.live].set(cells)
            )
        arrays[name] = cells.reshape(*outer, *field.template.shape)
    return arrays if len(arrays) > 1 else arrays.popitem()[1]
