"""The types that several packages share. Importing them loads neither JAX nor ArviZ."""

import os
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar, Union

import numpy as np

if TYPE_CHECKING:
    import jax
    import xarray as xr

Array: TypeAlias = Union[np.ndarray, "jax.Array"]  # for code that runs in NumPy and under a JAX trace
SameArray = TypeVar("SameArray", bound=Array)  # for a function that returns the kind of array that it takes
Scalar: TypeAlias = float | Array  # one number, which under a trace is an array
Namespace: TypeAlias = ModuleType  # `numpy` or `jax.numpy`
PyTree: TypeAlias = Any  # arrays in any nesting of tuples, lists and dicts, which no annotation can describe
Arrays: TypeAlias = dict[str, np.ndarray]  # by site or by argument

Model: TypeAlias = Callable[..., object]  # a user's NumPyro program
Seed: TypeAlias = Union[int, "jax.Array"]  # an integer or a JAX key
FilePath: TypeAlias = str | os.PathLike[str]


class InferenceData(Protocol):
    """ArviZ's results: its `InferenceData` before ArviZ 1, and an `xarray.DataTree` from then on."""

    def __getitem__(self, group: str, /) -> "xr.Dataset": ...

    def __getattr__(self, name: str, /) -> Any: ...
