"""A program run again on the draws and the data of InferenceData, one experiment at a time."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from ppl_rom.results import layout
from ppl_rom.results.arguments import stored_arguments
from ppl_rom.results.layout import EXPERIMENT, PATH_TIME, TIME
from ppl_rom.results.read import Groups, for_draws
from ppl_rom.results.replay import Replay
from ppl_rom.results.variables import BATCH_DIMS

_ALONG_TIME = (TIME, PATH_TIME, "data_time")


class Rerun:
    """The variables `names` of `model`, for the draws in `group`. It can be pickled.

    Attributes:
        sizes: of the dimensions that count one experiment's draws, such as chain and draw.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        groups: Groups,
        group: xr.Dataset,
        names: Sequence[str],
        replicate: bool = False,
    ) -> None:
        self.model, self.names, self.replicate = model, names, replicate
        self.latents, self.sizes = latents_of(group), draw_sizes(group)
        self.arguments = stored_arguments(groups, group, inspect.signature(model).parameters)
        self.padding = _padding(groups, group)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_replay"}

    @cached_property
    def _replay(self) -> Replay:
        # Floats stay arguments, as they were in sampling.
        fixed = {name: value for name, value in self.arguments.static.items() if not isinstance(value, float)}
        return Replay(self.model, fixed, self.names, self.replicate)

    @property
    def frozen(self) -> bool:
        """See `Replay`."""
        return self._replay.frozen

    def draws(
        self, experiment: int, index: Mapping[Hashable, Any], rng: np.random.Generator | None = None
    ) -> dict[str, np.ndarray]:
        """Values ``(N, *shape)``, at the experiment's own length, for the draws that `index` picks."""
        sizes = {dim: np.arange(size)[index.get(dim, slice(None))].size for dim, size in self.sizes.items()}
        latents = {}
        for name, variable in self.latents.items():
            picked = variable.isel({**index, EXPERIMENT: experiment}, missing_dims="ignore").compute()
            values = picked.transpose(*sizes, ...).values
            latents[name] = values.reshape(prod(sizes.values()), *values.shape[len(sizes) :])
        return self.at(experiment, latents, rng)

    def at(
        self, experiment: int, latents: Mapping[str, np.ndarray], rng: np.random.Generator | None = None
    ) -> dict[str, np.ndarray]:
        """The same for any `latents` ``(N, *shape)``."""
        arrays = {name: np.asarray(v) for name, v in self.arguments.static.items() if isinstance(v, float)}
        own = dict.fromkeys(_ALONG_TIME, slice(-self.padding[experiment] or None)) | {EXPERIMENT: experiment}
        for name, array in self.arguments.arrays.items():
            arrays[name] = array.variable.isel(own, missing_dims="ignore").values
        try:
            inspect.signature(self.model).bind(**(self.arguments.static | arrays))
        except TypeError as error:
            raise ValueError(
                f"The model doesn't take the data that is stored with the draws: {error}. Pass the program "
                "that was sampled, and bind any arguments that aren't arrays, numbers or strings with "
                "functools.partial."
            ) from None
        return self._replay(latents, arrays, rng)


def latents_of(group: xr.Dataset) -> dict[str, xr.Variable]:
    """The variables that may be latents. Other tools' results don't say which are."""
    return {
        str(name): array.variable
        for name, array in group.items()
        if array.attrs.get(layout.ROLE) != layout.DETERMINISTIC
    }


def draw_sizes(group: xr.Dataset) -> dict[Hashable, int]:
    return {dim: group.sizes[dim] for dim in BATCH_DIMS if dim in group.dims and dim != EXPERIMENT}


def _padding(groups: Groups, group: xr.Dataset) -> list[int]:
    """By how many steps each experiment falls short of the time axis."""
    count, constants = group.sizes.get(EXPERIMENT, 1), groups.get("constant_data", xr.Dataset())
    if layout.LENGTH not in constants:
        return [0] * count
    sizes = {dim: size for each in groups.values() for dim, size in each.sizes.items()}
    steps = sizes[TIME] if TIME in sizes else sizes[PATH_TIME] - 1
    lengths = for_draws(constants[layout.LENGTH], group).values.astype(int)
    return np.broadcast_to(np.maximum(steps - lengths, 0), count).tolist()
