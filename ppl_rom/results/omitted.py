"""Reading the sites that weren't stored: each read runs the program on just the draws that are asked for."""

import json
from collections.abc import Hashable
from functools import partial

import jax
import numpy as np
import xarray as xr

from ppl_rom.internals.of_xarray import LazyArray
from ppl_rom.results import layout
from ppl_rom.results.arguments import in_experiment
from ppl_rom.results.layout import EXPERIMENT
from ppl_rom.results.read import Groups, for_draws
from ppl_rom.results.rerun import Rerun, draw_sizes, latents_of
from ppl_rom.results.sketches import reproduces
from ppl_rom.results.write import chunk_shape, padded
from ppl_rom.types import Arrays, Model


def restore(groups: Groups, name: str, model: Model | None) -> xr.Dataset:
    """Add the omitted sites to the group `name`, as lazy variables (experiment, chain, draw, ...)."""
    group, examples = groups[name], groups[layout.OMITTED]
    source = _Recomputed(model, groups, group)
    for key, sketch in source.sketches.items():
        attrs = dict(sketch.attrs)
        own = {dim: examples.sizes[dim] for dim in json.loads(attrs.pop(layout.SITE_DIMS))}
        sizes, dtype = source.batch | own, np.dtype(attrs.pop(layout.SITE_DTYPE))
        shape = tuple(sizes.values())
        chunks = dict(zip(sizes, chunk_shape(sizes, dtype), strict=True))
        values = LazyArray(partial(source.read, key, shape, dtype), shape, dtype).as_data()
        group = group.assign_coords({dim: examples[dim].variable for dim in own})
        group[key] = xr.Variable(tuple(sizes), values, attrs, {"preferred_chunks": chunks | own})
    if layout.TIME_DIM in examples.attrs:
        return group.assign_attrs({layout.TIME_DIM: examples.attrs[layout.TIME_DIM]})
    return group


class _Recomputed:
    """Recomputes, from one group's stored latents, the sites that `sample` was told to omit.

    Before the program is trusted with an experiment, it must reproduce the checksums that `sample` kept of
    that experiment's first draw.
    """

    def __init__(self, model: Model | None, groups: Groups, group: xr.Dataset) -> None:
        examples = groups[layout.OMITTED]
        names = [str(name) for name in examples if layout.SITE_DIMS in examples[name].attrs]
        self.sketches = {name: for_draws(examples[name], group) for name in names}
        self.latents = {name: for_draws(examples[name], group) for name in latents_of(examples)}
        self.batch = {dim: size for dim, size in group.sizes.items() if dim == EXPERIMENT} | draw_sizes(group)
        self.rerun = None if model is None else Rerun(model, groups, group, names)
        self.x64 = jax.config.read("jax_enable_x64")
        self._checked: set[int] = set()
        self._last: tuple[object, Arrays] = None, {}  # one run gives every omitted site

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_checked": set(), "_last": (None, {})}  # another process has its own program

    def read(self, name: str, shape: tuple[int, ...], dtype: np.dtype, slices: list[slice]) -> np.ndarray:
        """Recompute the `slices` of the omitted site `name`, whose values in all draws have this `shape`."""
        result = np.empty(np.broadcast_to(0, shape)[*slices].shape, dtype)
        if not result.size:
            return result
        index, n_batch = dict(zip(self.batch, slices, strict=False)), len(self.batch)
        experiments = range(self.batch.get(EXPERIMENT, 1))[index.pop(EXPERIMENT, slice(None))]
        for rows, experiment in zip(result.reshape(len(experiments), -1), experiments, strict=True):
            values = self._run(experiment, index)[name]
            whole = padded(values, (len(values), *shape[n_batch:]))
            part = whole[:, *slices[n_batch:]]
            rows.reshape(part.shape)[...] = part
        return result

    def _run(self, experiment: int, index: dict[Hashable, slice]) -> Arrays:
        """Compute all omitted sites for the draws of one experiment that `index` picks."""
        if self.rerun is None:
            raise ValueError(
                f"{list(self.sketches)} was omitted from these draws. Pass the program that was sampled as "
                "model=, so that it can be recomputed."
            )
        key, values = self._last
        if key != (experiment, index):
            with jax.enable_x64(self.x64):  # a worker's own setting may differ
                if experiment not in self._checked or not self.rerun.replay.frozen:
                    self._check(self.rerun, experiment)
                values = self.rerun.draws(experiment, index)
            self._last = (experiment, index), values
        return values

    def _check(self, rerun: Rerun, experiment: int) -> None:
        """Raise ValueError unless the program reproduces the checksums of one experiment's first draw."""
        latents = {name: in_experiment(each, experiment)[None] for name, each in self.latents.items()}
        found = rerun.at(experiment, latents)
        for name, sketch in self.sketches.items():
            expected = in_experiment(sketch, experiment)
            if not reproduces(found[name][0], expected, sketch.attrs[layout.SITE_DTYPE]):
                raise ValueError(
                    f"This model doesn't give the {name!r} that was sampled. Pass the same program with the "
                    "same constants, in the same precision, and keep the results' data and time axis whole."
                )
        self._checked.add(experiment)
