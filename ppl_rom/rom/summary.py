"""A ROM's diagnostics, and how they print."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

_MEANINGS = {
    "projection_error": "nearest state in the basis",
    "pod_error": "ROM-1*: the best basis of this rank",
    "one_step_error": "ROM-2*: each step from the true state",
    "rollout_error": "the ROM, run from the first state",
    "rollout_bound": "Lemma 1",
    "spectral_radius": "above 1, long roll-outs grow",
    "operator_norm": "most that one step amplifies",
    "cutoff": "of the pseudo-inverse, relative",
    "directions_kept": "by the pseudo-inverse",
}
_RANKS_SHOWN = 10


@dataclass(frozen=True, repr=False)
class Summary:
    """Prints as tables. `summary[name]` is one figure, and `summary.data` holds them all.

    Errors are root-mean-square over the weighted training trajectories, relative to those trajectories'
    norm. A name that ends in `_se` is a Monte Carlo standard error.
    """

    data: xr.Dataset

    def __getitem__(self, name: str) -> xr.DataArray:
        if name not in self.data:
            raise KeyError(f"This summary has no {name!r}; it has {list(self.data)}.")
        return self.data[name]

    @property
    def figures(self) -> pd.DataFrame:
        """Errors and stability at the ROM's own rank."""
        last = self.data.isel(rank=-1)
        rows = {
            name: (float(last[name]), float(last.get(f"{name}_se", np.nan)), meaning)
            for name, meaning in _MEANINGS.items()
            if name in last
        }
        return pd.DataFrame.from_dict(rows, orient="index", columns=["value", "mc_error", "meaning"])

    @property
    def by_rank(self) -> pd.DataFrame:
        return self._along("rank")

    @property
    def by_experiment(self) -> pd.DataFrame:
        return self._along("experiment")

    def _along(self, dim: str) -> pd.DataFrame:
        return self.data[[name for name in self.data if dim in self.data[name].dims]].to_dataframe()

    def __repr__(self) -> str:
        by_rank = self.by_rank
        shown = np.unique(np.geomspace(1, len(by_rank), _RANKS_SHOWN).round().astype(int))
        columns = [name for name in by_rank if name.startswith("variance") or name == "projection_error"]
        tables = [self.figures, by_rank.loc[shown, columns], self.by_experiment]
        texts = [table.to_string(float_format="{:.4g}".format, na_rep="", max_rows=12) for table in tables]
        attrs = self.data.attrs
        return "\n\n".join(
            [f"{attrs['method']} ROM of rank {len(by_rank)}, source {attrs['source']!r}", *texts]
        )

    def truncate(self, rank: int) -> "Summary":
        """Without the figures that hold at the full rank only."""
        stale = [name for name in self.data if not self.data[name].dims and name != "cutoff"]
        return Summary(self.data.drop_vars(stale).isel(rank=slice(rank)))
