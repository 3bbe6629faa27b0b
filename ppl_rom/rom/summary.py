"""A ROM's diagnostics, and how they print."""

from dataclasses import dataclass
from html import escape

import numpy as np
import pandas as pd
import xarray as xr

from ppl_rom.results.layout import RELIABLE

_MEANINGS = {
    "projection_error": "nearest state in the basis",
    "pod_error": "ROM-1*: the best basis of this rank",
    "one_step_error": "ROM-2*: each step from the true state",
    "rollout_error": "the ROM, run from the first state",
    "held_out_error": "the same, on draws that it hadn't seen",
    "held_out_steps": "the longest of those roll-outs",
    "rollout_bound": "Lemma 1",
    "spectral_radius": "above 1, long roll-outs grow",
    "operator_norm": "most that one step amplifies",
    "cutoff": "of the pseudo-inverse, relative",
    "directions_kept": "by the pseudo-inverse",
    "ridge": "penalty on the linear terms",
    "quadratic_ridge": "penalty on the quadratic terms",
    "continuous": "1: a rate, stepped by Runge-Kutta; 0: a map",
    "energy_preserving": "1: the quadratic term conserves energy",
    "bounded": "1: long roll-outs stayed near the draws",
    "long_run_mismatch": "of their means and spreads, over the draws' spread",
    "input_lead": "1: an input drives the step to its time; 0: from it",
    "refined": "1: refinement was kept",
    "refinement_gain": "held-out error after it, over that before",
    "refinement_iterations": "of L-BFGS",
}
_RANKS_SHOWN = 10
_FORMAT: dict = {"float_format": "{:.4g}".format, "na_rep": "", "max_rows": 20}
_SETTINGS = ("cutoff", "projection", "input_lead")  # still true of a truncated ROM


@dataclass(frozen=True, repr=False)
class Summary:
    """A ROM's diagnostics, which print as tables. `summary[name]` is one figure, and `data` holds all.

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
    def notes(self) -> dict[str, str]:
        """The diagnostics that are text, such as which Galerkin projection is in use or that draws failed."""
        texts = [name for name, each in self.data.items() if each.dtype.kind in "OUT" and not each.dims]
        notes = {str(name): str(self.data[name].item()) for name in texts}
        if RELIABLE in self.data and (failed := int((~self.data[RELIABLE]).sum())):
            notes["unreliable"] = f"the draws of {failed} experiment(s) failed their checks"
        return notes

    @property
    def by_rank(self) -> pd.DataFrame:
        """The variance captured and the errors at each rank up to the ROM's own."""
        return self._along("rank")

    @property
    def by_experiment(self) -> pd.DataFrame:
        """The effective number of draws, and what else the results say of each experiment."""
        return self._along("experiment")

    def _along(self, dim: str) -> pd.DataFrame:
        return self.data[[name for name in self.data if dim in self.data[name].dims]].to_dataframe()

    def __repr__(self) -> str:
        heading = "\n".join([self._title(), *self._note_lines()])
        tables = [table.to_string(**_FORMAT) for table in self._tables()]
        return "\n\n".join([heading, *tables])

    def _repr_html_(self) -> str:
        return self.to_html(self._title())

    def to_html(self, title: str, brief: bool = False) -> str:
        """Give the notes and the tables under `title`. If `brief`, the only table is that of `figures`."""
        heading = "<br>".join([f"<b>{escape(title)}</b>", *map(escape, self._note_lines())])
        tables = [self.figures] if brief else self._tables()
        return f"<p>{heading}</p>" + "".join(table.to_html(**_FORMAT) for table in tables)

    def _note_lines(self) -> list[str]:
        return [f"{name}: {text}" for name, text in self.notes.items()]

    def _title(self) -> str:
        attrs = self.data.attrs
        return f"{attrs['method']} ROM of rank {self.data.sizes['rank']}, source {attrs['source']!r}"

    def _tables(self) -> list[pd.DataFrame]:
        by_rank = self.by_rank
        shown = np.unique(np.geomspace(1, len(by_rank), _RANKS_SHOWN).round().astype(int))
        columns = [name for name in by_rank if name.startswith("variance") or name == "projection_error"]
        return [self.figures, by_rank.loc[shown, columns], self.by_experiment]

    def truncate(self, rank: int) -> "Summary":
        """Give the summary up to `rank`, without the figures that hold only at the full rank."""
        stale = [name for name in self.data if not self.data[name].dims and name not in _SETTINGS]
        return Summary(self.data.drop_vars(stale).isel(rank=slice(rank)))
