"""Reading back from results the arguments that a program was sampled with, and the sites of single draws."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import xarray as xr

from ppl_rom.results import layout
from ppl_rom.results.labels import variable_name
from ppl_rom.results.read import Groups, Trajectories, for_draws
from ppl_rom.types import Arrays


@dataclass
class StoredArguments:
    """The arguments that a program was sampled with, by keyword."""

    static: dict[str, object]  # plain Python numbers and strings
    arrays: dict[str, xr.DataArray]
    observed: set[str]  # the keywords that hold readings

    @property
    def split(self) -> set[str]:
        """The names of the arguments that have an experiment dimension, and so may differ between them."""
        return {name for name, array in self.arrays.items() if layout.EXPERIMENT in array.dims}

    def of_experiment(self, number: int) -> Arrays:
        """Give one experiment's array arguments."""
        return {name: in_experiment(array, number) for name, array in self.arrays.items()}

    def make_arrays(self, names: Collection[str]) -> None:
        """Turn the plain numbers among `names` into arrays."""
        for name in [name for name in self.static if name in names]:
            self.arrays[name] = xr.DataArray(self.static.pop(name))


def stored_arguments(groups: Groups, draws: xr.Dataset, keywords: Collection[str]) -> StoredArguments:
    """Read the arguments that `sample` stored. In other tools' results, read those named like `keywords`."""
    holders = {name: groups[name] for name in ("observed_data", "constant_data") if name in groups}
    holders = holders or {"draws": draws.drop_dims([layout.CHAIN, layout.DRAW], errors="ignore")}
    found = StoredArguments({}, {}, set())
    for holder, group in holders.items():
        for name, variable in group.variables.items():
            guessed = name in keywords and name in group.data_vars and layout.VERSION not in group.attrs
            keyword = variable.attrs.get(layout.ARGUMENT, name if guessed else None)
            if keyword is None:
                continue
            if variable.attrs.get(layout.STATIC) and not variable.ndim:  # a float may vary by experiment
                found.static[keyword] = variable.values.item()
                continue
            found.arrays[keyword] = for_draws(group[name], draws)
            if holder == "observed_data":
                found.observed.add(keyword)
    return found


def in_experiment(array: xr.DataArray, number: int) -> np.ndarray:
    """Give one experiment's part of a variable, which is all of it if the experiments share it."""
    return array.isel({layout.EXPERIMENT: number}, missing_dims="ignore").values


def sites_of(draws: Trajectories, trajectory: int, names: Collection[str]) -> Arrays:
    """Return the value of each of the program's sites `names` in the draw numbered `trajectory`."""
    position = draws.position(trajectory)
    sites = {name: draws.group.variables[variable_name(name)] for name in names}
    return {name: site.isel(position, missing_dims="ignore").values for name, site in sites.items()}


def site_names(draws: Trajectories) -> list[str]:
    """List the names that the draws' numeric variables may have as sites of the NumPyro program.

    Results store a scoped site "a/b" as "a.b", so both spellings are listed.
    """
    names = [str(name) for name, variable in draws.group.items() if variable.dtype.kind in "fiub"]
    return list(dict.fromkeys(names + [name.replace(".", "/") for name in names]))


def mean_sites(draws: Trajectories, experiment: int, names: Collection[str]) -> Arrays:
    """Give one experiment's weighted mean of each of the sites `names`."""
    weights = np.where(draws.experiment == experiment, draws.weights * draws.n_experiments, 0)
    labelled = xr.DataArray(weights.reshape(draws.batch_shape), dims=draws.batch_dims)
    sites = {name: draws.group[variable_name(name)].weighted(labelled) for name in names}
    return {name: site.sum(draws.batch_dims).values for name, site in sites.items()}
