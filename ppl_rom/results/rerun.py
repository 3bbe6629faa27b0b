"""Running a program again on the draws and the data of InferenceData, one experiment at a time."""

import inspect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from math import prod

import numpy as np
import xarray as xr

from ppl_rom.results import layout
from ppl_rom.results.arguments import stored_arguments
from ppl_rom.results.layout import DATA_TIME, EXPERIMENT, PATH_TIME, TIME
from ppl_rom.results.read import Groups, for_draws
from ppl_rom.results.replay import Replay
from ppl_rom.results.variables import BATCH_DIMS
from ppl_rom.types import Arrays, Model


class Rerun:
    """Computes the sites `names` of `model` for the draws in `group`. It can be pickled.

    With `replicate`, observed sites are drawn anew.

    Attributes:
        replay: the program as a function of its latents. Each process traces its own.
        sizes: the sizes of the dimensions that count one experiment's draws, such as chain and draw.
        padding: by how many steps each experiment falls short of the time axis.
    """

    def __init__(
        self, model: Model, groups: Groups, group: xr.Dataset, names: Sequence[str], replicate: bool = False
    ) -> None:
        self.latents, self.sizes = latents_of(group), draw_sizes(group)
        self.padding = _padding(groups, group)
        self.arguments = stored_arguments(groups, group, inspect.signature(model).parameters)
        floats = [name for name, value in self.arguments.static.items() if isinstance(value, float)]
        self.arguments.make_arrays(floats)  # they are traced, as they were in sampling
        self.replay = Replay(model, self.arguments.static, names, replicate)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"replay": replace(self.replay)}  # a copy, which has no traces

    def draws(
        self, experiment: int, index: Mapping[Hashable, slice], rng: np.random.Generator | None = None
    ) -> Arrays:
        """Compute the wanted sites, (N, *shape), for the N draws of one experiment that `index` picks.

        They have the experiment's own length in time, with no padding.
        """
        latents = {}
        for name, variable in self.latents.items():
            picked = variable.isel({**index, EXPERIMENT: experiment}, missing_dims="ignore").compute()
            values, n_dims = picked.transpose(*self.sizes, ...).values, len(self.sizes)
            latents[name] = values.reshape(prod(values.shape[:n_dims]), *values.shape[n_dims:])
        return self.at(experiment, latents, rng)

    def at(self, experiment: int, latents: Arrays, rng: np.random.Generator | None = None) -> Arrays:
        """Compute the wanted sites, (N, *shape), from N values of the `latents` and one experiment's data."""
        unpadded = slice(-self.padding[experiment] or None)
        own = {EXPERIMENT: experiment, TIME: unpadded, PATH_TIME: unpadded, DATA_TIME: unpadded}
        arrays = {}
        for name, array in self.arguments.arrays.items():
            arrays[name] = array.variable.isel(own, missing_dims="ignore").values
        try:
            inspect.signature(self.replay.model).bind(**self.arguments.static, **arrays)
        except TypeError as error:
            raise ValueError(
                f"The model doesn't take the data that is stored with the draws: {error}. Pass the program "
                "that was sampled, and bind any arguments that aren't arrays, numbers or strings with "
                "functools.partial."
            ) from None
        return self.replay(latents, arrays, rng)


def latents_of(group: xr.Dataset) -> dict[str, xr.Variable]:
    """Return the variables that aren't marked as deterministic sites, and so may be latents.

    Other tools' results have no such marks, so all their variables are returned.
    """
    names = [name for name in group if group[name].attrs.get(layout.ROLE) != layout.DETERMINISTIC]
    return {str(name): group.variables[name] for name in names}


def draw_sizes(group: xr.Dataset) -> dict[Hashable, int]:
    """Give the sizes of the dimensions that count one experiment's draws."""
    return {dim: group.sizes[dim] for dim in BATCH_DIMS if dim in group.dims and dim != EXPERIMENT}


def _padding(groups: Groups, group: xr.Dataset) -> list[int]:
    """Count, for each experiment, the steps by which it falls short of the results' time axis."""
    count, constants = group.sizes.get(EXPERIMENT, 1), groups.get("constant_data", xr.Dataset())
    if layout.LENGTH not in constants:
        return [0] * count
    sizes = {dim: size for each in groups.values() for dim, size in each.sizes.items()}
    steps = sizes[TIME] if TIME in sizes else sizes[PATH_TIME] - 1
    lengths = for_draws(constants[layout.LENGTH], group).values.astype(int)
    return np.broadcast_to(np.maximum(steps - lengths, 0), count).tolist()
