"""What we use of xarray beyond its public interface: telling lazy variables from others, and making them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import xarray as xr
from xarray.core import indexing


def in_memory(variable: xr.Variable) -> bool:
    """Tell whether the values are at hand, as opposed to in a file, a Dask graph or a `LazyArray`."""
    return variable._in_memory


@dataclass(eq=False)
class LazyArray(xr.backends.BackendArray):
    """An array whose values are computed when they are read. `read` takes one slice for each axis."""

    read: Callable[[list[slice]], np.ndarray]
    shape: tuple[int, ...]
    dtype: np.dtype

    def as_data(self) -> indexing.LazilyIndexedArray:
        """Wrap the array as the data of an `xarray.Variable`, which can then be indexed unread."""
        return indexing.LazilyIndexedArray(self)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.BASIC, self._at)

    def _at(self, key: tuple[int | slice, ...]) -> np.ndarray:
        values = self.read([at if isinstance(at, slice) else slice(at, at + 1) for at in key])
        return values[tuple(slice(None) if isinstance(at, slice) else 0 for at in key)]
