"""Grouping draws of an uncertain start and uncertain parameters, so that one error band covers each group."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np
import xarray as xr

from ppl_rom.results.layout import CHAIN, DRAW, LOG_WEIGHTS
from ppl_rom.rom.states import BatchLabels

POOLED = (CHAIN, DRAW, "sample")


def pool(
    states: np.ndarray, batch: BatchLabels, others: Sequence[object]
) -> tuple[np.ndarray, BatchLabels, BatchLabels]:
    """Group flat states (B, n) so that each group holds the draws of one start, along the dims in `POOLED`.

    Returns the states (groups, draws, n), their labels in that order, and the labels of the groups alone. The
    states are repeated along any of those dims that only the labelled values in `others` have.
    """
    labels = xr.Dataset(coords=batch.coords)
    numbers = xr.Variable(batch.dims, np.arange(len(states)).reshape(batch.shape))
    sizes = dict(numbers.sizes)
    for value in others:
        if isinstance(value, xr.DataArray):
            sizes |= {dim: size for dim, size in value.sizes.items() if dim in POOLED and dim not in sizes}
    kept = tuple(dim for dim in sizes if dim not in POOLED)
    dims = (*kept, *(dim for dim in sizes if dim in POOLED))
    numbers = numbers.set_dims({dim: sizes[dim] for dim in dims})
    groups = BatchLabels(kept, numbers.shape[: len(kept)], labels.drop_dims(POOLED, errors="ignore").coords)
    members = numbers.values.reshape(prod(groups.shape), -1)
    return states[members], BatchLabels(dims, numbers.shape, labels.coords), groups


def refuse_weighted(*given: object) -> None:
    """Raise ValueError if any of these starts or parameters are weighted particles."""
    if any(isinstance(each, Mapping) and LOG_WEIGHTS in each for each in given):
        raise ValueError("Bands take equally weighted draws: pass the posterior group, not the particles.")
