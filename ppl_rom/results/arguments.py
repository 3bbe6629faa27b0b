"""The arguments that a program was sampled with, and the sites of single draws."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from ppl_rom.results import layout
from ppl_rom.results.labels import variable_name
from ppl_rom.results.read import Groups, Trajectories, for_draws


@dataclass(frozen=True)
class StoredArguments:
    """By keyword."""

    static: dict[str, Any]  # plain Python numbers and strings
    arrays: dict[str, xr.DataArray]
    observed: set[str]

    @property
    def split(self) -> set[str]:
        return {name for name, array in self.arrays.items() if layout.EXPERIMENT in array.dims}

    def of_experiment(self, number: int) -> dict[str, np.ndarray]:
        position = {layout.EXPERIMENT: number}
        return {name: a.isel(position, missing_dims="ignore").values for name, a in self.arrays.items()}


def stored_arguments(groups: Groups, draws: xr.Dataset, keywords: Collection[str]) -> StoredArguments:
    """What `sample` stored. In other data, variables that are named like one of the program's `keywords`."""
    holders = {name: groups[name] for name in ("observed_data", "constant_data") if name in groups}
    holders = holders or {"draws": draws.drop_dims([layout.CHAIN, layout.DRAW], errors="ignore")}
    static, arrays, observed = {}, {}, set()
    for holder, group in holders.items():
        for name in group.variables:
            variable = group[name]
            guessed = name in keywords and name in group.data_vars and layout.VERSION not in group.attrs
            keyword = variable.attrs.get(layout.ARGUMENT, name if guessed else None)
            if keyword is None:
                continue
            if variable.attrs.get(layout.STATIC) and not variable.ndim:  # a float may vary by experiment
                static[keyword] = variable.values.item()
                continue
            arrays[keyword] = for_draws(variable, draws)
            if holder == "observed_data":
                observed.add(keyword)
    return StoredArguments(static, arrays, observed)


def sites_of(draws: Trajectories, trajectory: int, names: Collection[str]) -> dict[str, np.ndarray]:
    """One draw's value of each of these sites."""
    position, variables = draws.position(trajectory), draws.group.variables
    return {
        name: variables[variable_name(name)].isel(position, missing_dims="ignore").values for name in names
    }


def site_names(draws: Trajectories) -> list[str]:
    """What the draws' numeric variables may be called in the program, where a scope gives "a/b"."""
    names = [str(name) for name, variable in draws.group.items() if variable.dtype.kind in "fiub"]
    return list(dict.fromkeys(names + [name.replace(".", "/") for name in names]))


def mean_sites(draws: Trajectories, experiment: int, names: Collection[str]) -> dict[str, np.ndarray]:
    """One experiment's weighted mean of each of these sites."""
    weights = np.where(draws.experiment == experiment, draws.weights * draws.n_experiments, 0)
    labelled = xr.DataArray(weights.reshape(draws.batch_shape), dims=draws.batch_dims)
    sites = {name: draws.group[variable_name(name)].weighted(labelled) for name in names}
    return {name: site.sum(draws.batch_dims).values for name, site in sites.items()}
