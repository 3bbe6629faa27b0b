"""Reading the sites that weren't stored: each read runs the program on just the draws that are asked for."""

import json
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
import xarray as xr
from xarray.core import indexing

from ppl_rom.results import layout
from ppl_rom.results.layout import EXPERIMENT
from ppl_rom.results.read import Groups, for_draws
from ppl_rom.results.replay import reproduces
from ppl_rom.results.rerun import Rerun, draw_sizes, latents_of
from ppl_rom.results.write import chunk_shape, padded


def restore(groups: Groups, name: str, model: Callable[..., Any] | None) -> xr.Dataset:
    """The group `name` with the omitted sites, lazily indexed, with dims (experiment, chain, draw, ...)."""
    group, examples = groups[name], groups[layout.OMITTED]
    sketches = {str(key): examples[key] for key in examples if layout.SITE_DIMS in examples[key].attrs}
    source = _Source(model, groups, group, sketches)
    batch = {dim: group.sizes[dim] for dim in [EXPERIMENT] if dim in group.dims} | draw_sizes(group)
    variables, coords = {}, dict[str, xr.Variable]()
    for key, stored in sketches.items():
        attrs = dict(stored.attrs)
        dims, dtype = json.loads(attrs.pop(layout.SITE_DIMS)), np.dtype(attrs.pop(layout.SITE_DTYPE))
        sizes = batch | {dim: examples.sizes[dim] for dim in dims}
        chunks = dict(zip(sizes, chunk_shape(sizes, dtype), strict=True)) | {dim: sizes[dim] for dim in dims}
        values = indexing.LazilyIndexedArray(_Recomputed(source, key, sizes, len(batch), dtype))
        variables[key] = xr.Variable(tuple(sizes), values, attrs, {"preferred_chunks": chunks})
        coords |= {dim: examples[dim].variable for dim in dims}
    clock = {key: value for key, value in examples.attrs.items() if key == layout.TIME_DIM}
    return group.assign_coords(coords).assign(variables).assign_attrs(clock)


class _Source:
    """Runs the program, once it has reproduced the example that `sample` kept of that experiment."""

    def __init__(
        self,
        model: Callable[..., Any] | None,
        groups: Groups,
        group: xr.Dataset,
        sketches: dict[str, xr.DataArray],
    ) -> None:
        self.x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
        self.rerun = None if model is None else Rerun(model, groups, group, list(sketches))
        self.sketches = {name: for_draws(sketch, group) for name, sketch in sketches.items()}
        examples = groups[layout.OMITTED]
        self.examples = {name: for_draws(examples[name], group) for name in latents_of(examples)}
        self._checked: set[int] = set()
        self._last: tuple[Any, dict[str, np.ndarray]] = None, {}  # one run gives every omitted site

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_checked": set(), "_last": (None, {})}  # another process has its own program

    def read(self, experiment: int, index: dict[Hashable, slice]) -> dict[str, np.ndarray]:
        if self.rerun is None:
            raise ValueError(
                f"{list(self.sketches)} was omitted from these draws. Pass the program that was sampled as "
                "model=, so that it can be recomputed."
            )
        key, values = self._last
        if key != (experiment, index):
            with jax.enable_x64(self.x64):  # a worker's own setting may differ
                self._check(self.rerun, experiment)
                values = self.rerun.draws(experiment, index)
            self._last = (experiment, index), values
        return values

    def _check(self, rerun: Rerun, experiment: int) -> None:
        if experiment in self._checked and rerun.frozen:
            return

        def own(array: xr.DataArray) -> np.ndarray:
            return array.isel({EXPERIMENT: experiment}, missing_dims="ignore").values

        found = rerun.at(experiment, {name: own(array)[None] for name, array in self.examples.items()})
        for name, sketch in self.sketches.items():
            if not reproduces(found[name][0], own(sketch), sketch.attrs[layout.SITE_DTYPE]):
                raise ValueError(
                    f"This model doesn't give the {name!r} that was sampled. Pass the same program with the "
                    "same constants, in the same precision, and keep the results' data and time axis whole."
                )
        self._checked.add(experiment)


class _Recomputed(xr.backends.BackendArray):
    """One site. The first `n_batch` of its dimensions count draws."""

    def __init__(
        self, source: _Source, name: str, sizes: dict[Hashable, int], n_batch: int, dtype: np.dtype
    ) -> None:
        self.source, self.name, self.sizes, self.n_batch = source, name, sizes, n_batch
        self.shape, self.dtype = tuple(sizes.values()), dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.BASIC, self._read)

    def _read(self, key: tuple[int | slice, ...]) -> np.ndarray:
        ranges = [part if isinstance(part, slice) else slice(part, part + 1) for part in key]
        shape = [len(range(size)[part]) for size, part in zip(self.shape, ranges, strict=True)]
        index = dict(zip(self.sizes, ranges[: self.n_batch], strict=False))
        experiments = range(self.sizes.get(EXPERIMENT, 1))[index.pop(EXPERIMENT, slice(None))]
        result = np.empty(shape, self.dtype)
        if result.size:
            for rows, experiment in zip(result.reshape(len(experiments), -1), experiments, strict=True):
                values = self.source.read(experiment, index)[self.name]
                values = padded(values, (len(values), *self.shape[self.n_batch :]))
                values = values[(slice(None), *ranges[self.n_batch :])]
                rows.reshape(values.shape)[...] = values
        return result[tuple(slice(None) if isinstance(part, slice) else 0 for part in key)]
